"""Quantized tensors. `parts` says how they are stored, and `tensor` what a product may ask of one."""
