"""Quantizing and widening. These give the bits that `_quantized/definition.py` does.

Tiles are seen as [blocks, rows, blocks, columns], and what belongs to a block has the shape [blocks, 1, blocks, 1].
"""

import triton
import triton.language as tl

from gemmsmith._backends.triton.library.codes import code_value
from gemmsmith._backends.triton.library.functions import larger, real, smaller
from gemmsmith._backends.triton.library.hardware import rounded_divide, to_e4m3, to_e5m2


@triton.jit
def overlap_neighbours():
    """Lets the next kernel set itself up, and waits for the last one to end. From compute capability 9.0."""
    tl.inline_asm_elementwise("griddepcontrol.launch_dependents; // $0", "=r", [], tl.int32, False, 1)
    tl.inline_asm_elementwise("griddepcontrol.wait; // $0", "=r", [], tl.int32, False, 1)


@triton.jit
def spaced(tile, BLOCKS: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr):
    """The positions in a tile's blocks, each padded to a power of two with positions that lie outside any tensor."""
    place = tl.arange(0, BLOCKS * PADDED)
    if SIZE == PADDED:
        return tile * (BLOCKS * SIZE) + place
    else:
        return tl.where(place % PADDED < SIZE, (tile * BLOCKS + place // PADDED) * SIZE + place % PADDED, 0x7FFFFFFF)


@triton.jit
def highest(x):
    return tl.reduce(tl.reduce(x, 3, larger, keep_dims=True), 1, larger, keep_dims=True)


@triton.jit
def lowest(x):
    return tl.reduce(tl.reduce(x, 3, smaller, keep_dims=True), 1, smaller, keep_dims=True)


@triton.jit
def one(x):
    """The only element, as a scalar, which suits any layout."""
    return tl.sum(tl.reshape(x, (1,)), 0)


@triton.jit
def valid(scale):
    return tl.where((scale >= 0) & (scale < float("inf")), scale, float("nan"))


@triton.jit
def float_scale(wanted, LEAST: tl.constexpr, DTYPE: tl.constexpr):
    scale = larger(valid(wanted), real(LEAST)).to(DTYPE).to(tl.float32)
    return valid(scale) if tl.float16 == DTYPE else scale


@triton.jit
def e4m3_scale(wanted, outer):
    relative = smaller(larger(rounded_divide(wanted, outer), real(2.0**-6)), real(448.0))
    return to_e4m3(tl.where(wanted < float("inf"), relative, float("nan")))


@triton.jit
def e8m0_scale(wanted):
    bits = wanted.to(tl.int32, bitcast=True)
    upward = tl.where(bits > 0x400000, (bits + 0x7FFFFF) >> 23, 0)
    return tl.where((wanted >= 0) & (wanted <= real(2.0**126)), upward, 255)


@triton.jit
def over_e8m0(x, byte):
    return x * ((254 - byte) << 23).to(tl.float32, bitcast=True)


@triton.jit
def over(x, step, BOUNDED: tl.constexpr):
    """x / step, rounded correctly wherever a code could show it, in four instructions for each x.

    With the correctly rounded inverse, one correction by the exact remainder suffices. A power of two keeps that
    remainder from underflowing, and the signs are such that -0 stays -0. Unless BOUNDED, the quotient could overflow.
    """
    unit = tl.where(step < real(2.0**-60), real(2.0**64), tl.where(step > real(2.0**60), real(2.0**-64), real(1.0)))
    step = step * unit
    minus_inverse = rounded_divide(tl.full(step.shape, -1.0, tl.float32), step)
    minus_x = x * (unit * -1.0)
    if not BOUNDED:
        minus_x = smaller(larger(minus_x, step * -(2.0**20)), step * 2.0**20)
    guess = minus_x * minus_inverse
    excess = tl.fma(guess, tl.broadcast_to(step, x.shape), minus_x)
    return tl.fma(excess, tl.broadcast_to(minus_inverse, x.shape), guess)


@triton.jit
def whole(scaled, offset, LOW: tl.constexpr, HIGH: tl.constexpr):
    """As a float that is 1.5 * 2^23 too large, and so has the code in its low bits."""
    return tl.minimum(tl.maximum((scaled + 12582912.0) + offset, 12582912.0 + LOW), 12582912.0 + HIGH)


@triton.jit
def to_e2m1(scaled):
    size = tl.abs(scaled)
    lines = tl.minimum(tl.minimum(tl.fma(size, 2.0, 12582912.0), size + 12582914.0), tl.fma(size, 0.5, 12582916.0))
    count = tl.minimum(lines, 12582919.0).to(tl.int32, bitcast=True) & 7
    return count | ((scaled.to(tl.int32, bitcast=True) >> 28) & 8)


@triton.jit
def to_code(scaled, zero, ELEMENT: tl.constexpr):
    if ELEMENT == "int8":
        return whole(scaled, zero, -128, 127).to(tl.int32, bitcast=True).to(tl.int8)
    elif ELEMENT == "int4":
        return whole(scaled, zero, 0, 15).to(tl.int32, bitcast=True) & 15
    elif ELEMENT == "e4m3":
        return to_e4m3(scaled)  # it saturates
    elif ELEMENT == "e5m2":
        return to_e5m2(smaller(larger(scaled, real(-57344.0)), real(57344.0)))
    else:
        return to_e2m1(scaled)


@triton.jit
def from_code(code, ELEMENT: tl.constexpr):
    if ELEMENT == "int4":
        return (code | 0x4B000000).to(tl.float32, bitcast=True) - 8388608.0  # quicker than a conversion
    elif ELEMENT == "e2m1":  # at the low end of fp32's exponent, its one subnormal code is a subnormal too
        return (((code & 7) << 22) | ((code & 8) << 28)).to(tl.float32, bitcast=True) * real(2.0**126)
    else:
        return code_value(code, ELEMENT, tl.float32)


@triton.jit
def quarters(RUNS: tl.constexpr):
    """The first eight columns of each run."""
    return (tl.arange(0, RUNS) * 32)[None, :, None] + tl.arange(0, 8)[None, None, :]


@triton.jit
def whole_runs(first, second, third, fourth):
    """What is joined stays in its thread."""
    return tl.permute(tl.join(tl.join(first, second), tl.join(third, fourth)), (0, 1, 4, 3, 2))


@triton.jit
def woven_shifts():
    """Where element 8j + 2q + h of a run lies in word q, along the axes [row, run, j, q, h]."""
    return (tl.arange(0, 4)[:, None, None] * 4 + tl.arange(0, 2)[None, None, :] * 16)[None, None, :, :, :]


@triton.jit
def weave(codes, ROWS: tl.constexpr, RUNS: tl.constexpr):
    shifted = tl.reshape(codes, (ROWS, RUNS, 4, 4, 2)) << woven_shifts()
    return tl.reshape(tl.sum(tl.sum(shifted, 4), 2), (ROWS, RUNS * 4))


@triton.jit
def nibbles(words, ROWS: tl.constexpr, RUNS: tl.constexpr, WOVEN: tl.constexpr):
    if WOVEN:
        return tl.reshape(tl.reshape(words, (ROWS, RUNS, 1, 4, 1)) >> woven_shifts(), (ROWS, RUNS * 32)) & 15
    else:
        return tl.reshape(words[:, :, None] >> (tl.arange(0, 8) * 4)[None, None, :], (ROWS, RUNS * 32)) & 15
