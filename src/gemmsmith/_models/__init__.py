"""Whole models: quantized layers, `quantize_` and its report, and saving."""
