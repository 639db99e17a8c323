"""Reductions over blocks of a tile. HOW is Sum, Prod, Max, Min or LogSumExp.

A tile is seen in a SHAPE in which its blocks lie along AXES. Those axes are kept, with size 1: a result that lost them
would, when broadcast, lead Triton to give every thread a copy of the whole tile.
"""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from gemmsmith._backends.triton.library.functions import fast_exp, larger, smaller


@triton.jit
def times(x, y):
    return x * y


@triton.jit
def either(x, y):
    return x


@triton.jit
def finite_base(peak):
    """An infinite peak would give inf - inf."""
    return tl.where(tl.abs(peak) == float("inf"), 0.0, peak)


@triton.jit
def merge(x, y, HOW: tl.constexpr):
    if HOW == "Sum":
        return x + y
    elif HOW == "Prod":
        return x * y
    elif HOW == "Max":
        return larger(x, y)
    elif HOW == "Min":
        return smaller(x, y)
    else:
        peak = larger(x, y)
        return peak + libdevice.log1p(fast_exp(smaller(x, y) - finite_base(peak)))


@triton.jit
def along(x, AXES, HOW: tl.constexpr):
    for i in tl.static_range(len(AXES)):
        if HOW == "Sum":
            x = tl.sum(x, AXES[i], keep_dims=True)
        elif HOW == "Prod":
            x = tl.reduce(x, AXES[i], times, keep_dims=True)
        elif HOW == "Max":
            x = tl.reduce(x, AXES[i], larger, keep_dims=True)
        else:
            x = tl.reduce(x, AXES[i], smaller, keep_dims=True)
    return x


@triton.jit
def fold(x, SHAPE, AXES, HOW: tl.constexpr):
    x = tl.reshape(x, SHAPE)
    if HOW == "LogSumExp":
        base = finite_base(along(x, AXES, "Max"))
        # Terms far below the peak hardly count, so the hardware's exp2 is good to the last bits of the result.
        return base + libdevice.log(along(fast_exp(x - base), AXES, "Sum"))
    else:
        return along(x, AXES, HOW)


@triton.jit
def repeat(result, SHAPE, TILE):
    """Gives each block's result to all of the block."""
    return tl.reshape(tl.broadcast_to(result, SHAPE), TILE)


@triton.jit
def thin(x, ROWS: tl.constexpr, GROUPS: tl.constexpr):
    """One element for each block of ROWS by GROUPS, all of whose elements are equal."""
    if GROUPS > 1 and x.shape[1] > 1:
        x = tl.reduce(tl.reshape(x, (x.shape[0], x.shape[1] // GROUPS, GROUPS)), 2, either)
    if ROWS > 1 and x.shape[0] > 1:
        x = tl.reduce(tl.reshape(x, (x.shape[0] // ROWS, ROWS, x.shape[1])), 1, either)
    return x


@triton.jit
def fold_uneven(x, identity, GROUPS: tl.constexpr, SHAPE, AXES, HOW: tl.constexpr):
    """Triton's axes are powers of two. Blocks of another width are taken one at a time, with the rest masked."""
    block = tl.arange(0, x.shape[1])[None, :] // GROUPS
    for number in range(x.shape[1] // GROUPS):
        result = fold(tl.where(block == number, x, identity), SHAPE, AXES, HOW)
        x = tl.where(block == number, repeat(result, SHAPE, x.shape), x)
    return x


@triton.jit
def merge_chunks(first, wanted, stride, count, identity, SHARES: tl.constexpr, HOW: tl.constexpr):
    """Each element of the row `first` has `count` partial results, `stride` apart. This leaves it SHARES of them."""
    chunk, first = tl.arange(0, SHARES)[:, None], tl.broadcast_to(first, wanted.shape)
    state = tl.load(first + chunk * stride, wanted & (chunk < count), identity)
    for done in tl.range(SHARES, count, SHARES, loop_unroll_factor=4):
        state = merge(state, tl.load(first + (done + chunk) * stride, wanted & (done + chunk < count), identity), HOW)
    return state
