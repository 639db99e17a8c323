"""Conversions of e4m3 on NVIDIA cards of compute capability 8.9 and up. Triton refuses the type on older ones."""

import triton
import triton.language as tl


@triton.jit
def to_e4m3(x):
    return x.to(tl.float8e4nv).to(tl.uint8, bitcast=True)


@triton.jit
def from_e4m3(code):
    return code.to(tl.float8e4nv, bitcast=True).to(tl.float32)


@triton.jit
def e4m3_pairs(codes, DTYPE: tl.constexpr):
    return from_e4m3(codes).to(DTYPE)
