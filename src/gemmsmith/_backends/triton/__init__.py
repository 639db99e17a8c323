"""Kernels written in Triton, for any GPU that it supports. Only `compiler` and `launch` import Triton, and late."""
