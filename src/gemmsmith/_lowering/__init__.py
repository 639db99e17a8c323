"""Turns a product of quantized tensors into one of plain tensors: codes and scales, or values that were widened."""
