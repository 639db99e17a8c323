"""What a stage holds, and so how the tensor cores are fed: the same for every tile of a task.

plain      both operands go to wgmma as they are: 16-bit ones, int8, and fp8 under `fast_math`
promoted   fp8, whose sum is added up in fp32 after each stage, with any block scales
swapped    B is decoded in registers, and takes the place of wgmma's left operand
"""

from __future__ import annotations

import math
from typing import Literal, NamedTuple

import torch

from gemmsmith._backends.hopper.expression import STORAGE
from gemmsmith._epilogue.columns import ColumnMap
from gemmsmith._problem import ALIGNMENT, UNCODED, Layout, NoDirectPath, Problem

PROMOTED_TERMS = 128
WHOLE_ROW = 2**30  # the terms of a block that no sum outgrows
SCALE_TYPES = {**STORAGE, torch.float8_e8m0fnu: "e8m0"}


class Feed(NamedTuple):
    kind: Literal["plain", "promoted", "swapped"] = "plain"
    bits: tuple[int, int] = (16, 16)  # of an element of A, and of B
    # The itemsizes of the two tensors that travel with a stage, or 0: the scales of A and B, or else B's and its zeros.
    scale_bytes: tuple[int, int] = (0, 0)
    scale_terms: int = PROMOTED_TERMS
    scale_run: int = 128  # promoted: so many columns of a strip, at least, share a scale

    @property
    def terms(self) -> int:
        """In 128 bytes of a row of A."""
        return 1024 // self.bits[0]

    @property
    def is_swapped(self) -> bool:
        return self.kind == "swapped"


def feed(problem: Problem, columns: ColumnMap, fast_math: bool) -> Feed:
    if not problem.pairs:
        return Feed()
    pair, (left, right) = problem.pairs[0], problem.codings
    a, b = pair.a.dtype, pair.b.dtype
    if problem.codings == UNCODED and a.itemsize == b.itemsize:
        is_plain = a.itemsize == 2 or a == torch.int8 or fast_math
        return Feed("plain" if is_plain else "promoted", (8 * a.itemsize,) * 2)
    if problem.batch or len(problem.pairs) > 1:
        raise NoDirectPath("the Hopper kernels decode and scale single products, not batches")
    if any(_extent(problem, layout) >= 2**31 for layout in problem.scales):
        raise NoDirectPath("a matrix has 2**31 scales or more")
    # The tile's columns come in strips that start on multiples of this.
    strip = 128 if columns.parts == 1 or columns == ColumnMap(1, 2) else math.gcd(columns.run, 128)
    if strip < 16 and right.block:
        raise NoDirectPath(f"the epilogue joins columns that lie {columns.run} apart, which is no multiple of 16")
    sizes = [layout.dtype.itemsize for layout in problem.scales]
    if a.itemsize == 1:
        is_fp8 = a.is_floating_point and b.is_floating_point and not right.has_zero_points
        are_square = all(not side.block or side.block[1] == PROMOTED_TERMS for side in (left, right))
        if not (is_fp8 and are_square and set(sizes) == {4} and (not right.block or right.block[0] % 128 == 0)):
            raise NoDirectPath("8-bit tensor cores take fp32 scales for 128 terms of fp8, and for 128 columns of b")
        return Feed("promoted", (8, 8), (4 * bool(left.block), 4 * bool(right.block)), scale_run=strip)

    lines, terms = right.block or (1, WHOLE_ROW)
    terms = WHOLE_ROW if terms >= pair.k and terms > 32 else terms
    if terms % 64 and terms not in (16, 32):
        raise NoDirectPath(f"blocks of {terms} terms are neither 16, 32 nor a multiple of 64")
    if not all(_comes_in_pieces(problem, layout, lines, terms) for layout in problem.scales):
        raise NoDirectPath("scales and zero points narrower than fp32 must be column-major and 16-byte aligned")
    first, second, *_ = *sizes, 0, 0
    return Feed("swapped", (16, 4 if right.packed else 8), (first, second), terms)


def _extent(problem: Problem, layout: Layout) -> int:
    """No less than the distance from a matrix's first scale to its last."""
    lines = max(problem.n, problem.m, problem.ragged.source_rows if problem.ragged else 0)
    return lines * layout.strides[1] + problem.pairs[0].k // 16 * layout.strides[2]


def _comes_in_pieces(problem: Problem, layout: Layout, lines: int, terms: int) -> bool:
    between_groups, along_lines, between_blocks = layout.strides
    strides = between_groups * bool(problem.ragged), between_blocks * (terms < problem.pairs[0].k)
    is_aligned = not layout.misalignment and not any(stride * layout.dtype.itemsize % ALIGNMENT for stride in strides)
    return layout.dtype.itemsize == 4 or (lines == 1 and (along_lines == 1 or problem.n == 1) and is_aligned)


def operands_type(problem: Problem, own: Feed) -> str:
    """The C++ type that loads and multiplies a stage."""
    if own.kind == "plain":
        return "PlainOperands<>"
    if own.kind == "promoted":
        return f"PromotedOperands<{', '.join('float' if size else 'None' for size in own.scale_bytes)}>"
    pair, packed = problem.pairs[0], problem.codings[1].packed
    code = {"int4": "i4", "e2m1": "e2m1"}[packed] if packed else STORAGE[pair.b.dtype]
    scale, zero, *_ = *(SCALE_TYPES[layout.dtype] for layout in problem.scales), "None", "None"
    return f"SwappedOperands<{STORAGE[pair.a.dtype]}, {code}, {scale}, {zero}>"
