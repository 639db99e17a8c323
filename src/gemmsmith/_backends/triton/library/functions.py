"""Scalar functions for epilogues. Those named half_* have errors that vanish in a 16-bit float; fast_* may show."""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from gemmsmith._backends.triton.library.hardware import quick_exp2, quick_inverse, quick_log2, quick_tanh, stop_if


@triton.jit
def real(NUMBER: tl.constexpr):
    return tl.full((), NUMBER, tl.float32)


@triton.jit
def from_bits(BITS: tl.constexpr):
    return tl.full((), BITS, tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def larger(x, y):
    return tl.maximum(x, y, tl.PropagateNan.ALL)


@triton.jit
def smaller(x, y):
    return tl.minimum(x, y, tl.PropagateNan.ALL)


@triton.jit
def copysign(x, y):
    bits = (x.to(tl.int32, bitcast=True) & 0x7FFFFFFF) | (y.to(tl.int32, bitcast=True) & -0x80000000)
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def half_divide(x, y):
    """A power of two brings y near 1, where its inverse neither overflows nor is flushed."""
    exponent = tl.minimum(y.to(tl.int32, bitcast=True) & 0x7F800000, 0x7E000000)
    scale = (0x7E800000 - exponent).to(tl.float32, bitcast=True)
    return (x * scale) * quick_inverse(y * scale)


@triton.jit
def fast_exp(x):
    return quick_exp2(x * 1.44269504)


@triton.jit
def half_exp(x):
    root = quick_exp2(x * 0.72134752)  # squaring is the cheapest way to reach subnormal results
    return root * root


@triton.jit
def half_expm1(x):
    """The hardware's error is absolute near a function's zero, so this and the next two use a series there."""
    return tl.where(tl.abs(x) < 0.125, x * (1.0 + x * (1 / 2 + x * (1 / 6 + x * (1 / 24)))), fast_exp(x) - 1.0)


@triton.jit
def half_log1p(x):
    series = x * (1.0 + x * (-1 / 2 + x * (1 / 3 + x * (-1 / 4))))
    return tl.where(tl.abs(x) < 0.0625, series, quick_log2(1.0 + x) * 0.693147181)


@triton.jit
def half_tanh(x):
    direct = 1.0 - 2.0 * quick_inverse(1.0 + quick_exp2(x * 2.88539008))
    return tl.where(tl.abs(x) < 0.0625, x * (1.0 - x * x * (1 / 3)), direct)


@triton.jit
def fast_sigmoid(x):
    return quick_tanh(x * 0.5) * 0.5 + 0.5


@triton.jit
def half_sigmoid(x):
    return quick_inverse(1.0 + quick_exp2(x * -1.44269504))


@triton.jit
def sigmoid(x):
    return 0.25 * quick_inverse(libdevice.exp(x * -1.0) * 0.25 + 0.25)  # the quarter keeps subnormal results


@triton.jit
def gelu_cubic(x, FACTOR: tl.constexpr):
    """FACTOR * sqrt(8 / pi) * (x + 0.044715 * x**3)"""
    return x * (x * x * (FACTOR * 1.59576912 * 0.044715) + FACTOR * 1.59576912)


@triton.jit
def fast_tanh_cdf(x):
    return quick_tanh(gelu_cubic(x, 0.5)) * 0.5 + 0.5


@triton.jit
def half_tanh_cdf(x):
    return quick_inverse(1.0 + quick_exp2(gelu_cubic(x, -1.44269504)))


@triton.jit
def half_normal_cdf(x):
    """Within 3e-7, from a minimax fit to the log2 of the tail. The fit falls without end, so x needs no clamp."""
    t = tl.abs(x)
    high = 7.46298013e-3 + t * (-4.21110443e-4 + t * (-7.66237718e-5 + t * (1.78002998e-5 + t * -1.13930664e-6)))
    tail = quick_exp2(-1.0 + t * (-1.15111713 + t * (-0.459105243 + t * (-0.0527926789 + t * high))))
    return tl.where(x > 0.0, 1.0 - tail, tail)


@triton.jit
def quotient(x, y):
    """Rounds towards zero. Elements past a tensor's edge divide by zero, and the lowest integer over -1 overflows."""
    return tl.where(y == -1, 0 - x, x // tl.where((y == 0) | (y == -1), 1, y))


@triton.jit
def integer_power(base, exponent):
    square, bits = tl.broadcast(base, exponent)
    result = square * 0 + 1
    for _ in range(base.dtype.primitive_bitwidth):
        result = tl.where((bits & 1) != 0, result * square, result)
        square *= square
        bits = bits >> 1
    return tl.where((exponent < 0) & (base != 1) & (base != -1), 0, result)


@triton.jit
def shift_left(x, count):
    """As in PyTorch, a count that is negative or too large shifts everything out."""
    most: tl.constexpr = x.dtype.primitive_bitwidth - 1
    return tl.where((count >= 0) & (count <= most), x << (count & most), 0)


@triton.jit
def shift_right(x, count):
    most: tl.constexpr = x.dtype.primitive_bitwidth - 1
    return x >> tl.where((count >= 0) & (count <= most), count, most)


@triton.jit
def table_row(ids, size, wanted, WRAPS: tl.constexpr):
    """An id outside its table stops the kernel, as it stops PyTorch's."""
    if WRAPS:
        ids = tl.where(ids < 0, ids + size, ids)
    outside = (ids < 0) | (ids >= size)
    stop_if(outside & wanted)
    return tl.where(outside, 0, ids)
