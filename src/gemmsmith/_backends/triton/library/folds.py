"""Reductions over blocks of a tile. HOW is Sum, Prod, Max, Min or LogSumExp.

With ORDERED, terms meet in one fixed tree. Otherwise the order follows the threads' layout, which Triton chooses.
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
def across(x, HOW: tl.constexpr, ORDERED: tl.constexpr):
    """[rows, blocks, terms] to [rows, blocks]."""
    if HOW == "LogSumExp":
        base = finite_base(tl.reduce(x, 2, larger))
        # Terms far below the peak hardly count, so the hardware's exp2 is good to the last bits of the result.
        return base + libdevice.log(across(fast_exp(x - base[:, :, None]), "Sum", ORDERED))
    elif HOW == "Max":
        return tl.reduce(x, 2, larger)
    elif HOW == "Min":
        return tl.reduce(x, 2, smaller)
    elif HOW == "Any":
        return tl.reduce(x, 2, either)
    elif ORDERED and x.shape[2] > 2:
        pairs = tl.permute(tl.reshape(x, (x.shape[0], x.shape[1], 2, x.shape[2] // 2)), (0, 1, 3, 2))
        return across(tl.sum(pairs, 3) if HOW == "Sum" else tl.reduce(pairs, 3, times), HOW, ORDERED)
    elif HOW == "Sum":
        return tl.sum(x, 2)
    else:
        return tl.reduce(x, 2, times)


@triton.jit
def shrink(x, ROWS: tl.constexpr, GROUPS: tl.constexpr, HOW: tl.constexpr, ORDERED: tl.constexpr):
    """One result for each block of ROWS by GROUPS. An axis of size 1 is left as it is."""
    if GROUPS > 1 and x.shape[1] > 1:
        x = across(tl.reshape(x, (x.shape[0], x.shape[1] // GROUPS, GROUPS)), HOW, ORDERED)
    if ROWS > 1 and x.shape[0] > 1:
        x = across(tl.permute(tl.reshape(x, (x.shape[0] // ROWS, ROWS, x.shape[1])), (0, 2, 1)), HOW, ORDERED)
    return x


@triton.jit
def repeat(x, ROWS: tl.constexpr, GROUPS: tl.constexpr):
    """Gives each block's result to all of the block. A lone block is left to broadcasting."""
    if GROUPS > 1 and x.shape[1] > 1:
        wide = tl.broadcast_to(x[:, :, None], (x.shape[0], x.shape[1], GROUPS))
        x = tl.reshape(wide, (x.shape[0], x.shape[1] * GROUPS))
    if ROWS > 1 and x.shape[0] > 1:
        tall = tl.broadcast_to(x[:, None, :], (x.shape[0], ROWS, x.shape[1]))
        x = tl.reshape(tall, (x.shape[0] * ROWS, x.shape[1]))
    return x


@triton.jit
def fold_uneven(x, identity, GROUPS: tl.constexpr, HOW: tl.constexpr, ORDERED: tl.constexpr):
    """Triton's axes are powers of two. Blocks of another width are taken one at a time, with the rest masked."""
    block = tl.arange(0, x.shape[1])[None, :] // GROUPS
    result = x
    for number in range(x.shape[1] // GROUPS):
        alone = tl.where(block == number, x, identity)
        result = tl.where(block == number, shrink(alone, 1, x.shape[1], HOW, ORDERED), result)
    return result


@triton.jit
def fold_chunks(first, wanted, stride, count, identity, SHARES: tl.constexpr, HOW: tl.constexpr, ORDERED: tl.constexpr):
    """Folds the `count` partial results, `stride` apart, of each element in the row `first`."""
    chunk, first = tl.arange(0, SHARES)[:, None], tl.broadcast_to(first, wanted.shape)
    state = tl.load(first + chunk * stride, wanted & (chunk < count), identity)
    for done in tl.range(SHARES, count, SHARES, loop_unroll_factor=4):
        state = merge(state, tl.load(first + (done + chunk) * stride, wanted & (done + chunk < count), identity), HOW)
    return shrink(state, SHARES, 1, HOW, ORDERED)
