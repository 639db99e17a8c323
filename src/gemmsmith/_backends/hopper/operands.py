"""How the copy engine sees the operands, and the one copy that an operand needs when it cannot be seen as it is."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import torch

from gemmsmith._epilogue.columns import ColumnMap
from gemmsmith._problem import ALIGNMENT, Layout, Problem, contiguous_strides

BATCH_AXES = 2  # of a tensor map
VECTOR = ALIGNMENT // 2  # elements of 16 bits, which alone may be dense across K
WOVEN_TERMS = 32  # in 16 bytes of packed codes


@dataclass(frozen=True)
class Copy:
    """Reads an operand through one view, and writes a fresh buffer through another."""

    reason: str
    shape: tuple[int, ...]
    source_strides: tuple[int, ...]
    strides: tuple[int, ...]
    elements: int

    def __call__(self, operand: torch.Tensor) -> torch.Tensor:
        view = operand.new_empty(self.elements).as_strided(self.shape, self.strides)
        return view.copy_(operand.detach().as_strided(self.shape, self.source_strides))


@dataclass(frozen=True)
class Operand:
    """`size` rows of A, or columns of B, each `k` elements deep. An element of packed codes is a byte."""

    itemsize: int
    size: int
    k: int
    k_major: bool
    pitch: int
    batch_strides: tuple[int, ...]  # outer, inner; zero where it is broadcast
    copy: Copy | None = None

    @property
    def bytes(self) -> int:
        """Of one matrix."""
        return self.itemsize * self.size * self.k


@dataclass(frozen=True)
class Operands:
    sides: tuple[Operand, ...]  # a, b, and then c and d or b's second half, which are major as they are
    batch: tuple[int, ...]  # outer, inner
    columns: ColumnMap  # of b, after any copy
    groups: int

    @property
    def interleaved(self) -> bool:
        return self.columns == ColumnMap(1, 2)

    @property
    def a(self) -> Operand:
        return self.sides[0]

    @property
    def b(self) -> Operand:
        return self.sides[1]

    @property
    def repeating_run(self) -> int:
        """The length of a run where each part has several, as in RoPE, and otherwise 0."""
        return 0 if self.interleaved or self.columns.run == self.groups else self.columns.run


def arrange(problem: Problem, columns: ColumnMap, a_order: bool | None = None, b_order: bool | None = None) -> Operands:
    """An order says whether that operand must be K-major."""
    groups, rows = problem.n // columns.parts, problem.m
    # A box starts on a 16-byte boundary, so a ragged axis cannot be the dense one.
    if (ragged := problem.ragged) and ragged.axis == "rows":
        problem, a_order, rows = replace(problem, batch=(ragged.groups,)), True, ragged.source_rows or rows
    elif ragged:
        a_order = b_order = False
    depths = [pair.k for pair in problem.pairs]
    if problem.codings[1].packed:
        depths = [-(-k // WOVEN_TERMS) * ALIGNMENT for k in depths]
    if any(pair.b.dtype.itemsize == 1 for pair in problem.pairs):
        a_order = b_order = True
    columns_of_b = [(pair.b, problem.n, k) for pair, k in zip(problem.pairs, depths, strict=True)]
    lefts = _alike(problem, [(pair.a, rows, pair.k) for pair in problem.pairs], a_order)
    batch = _padded(problem.batch if len(problem.batch) <= BATCH_AXES else (problem.batches,), 1)
    if problem.second_half:
        halves = [(half, groups, depths[0]) for half in (problem.pairs[0].b, problem.second_half)]
        return Operands((*lefts, *_alike(problem, halves, b_order)), batch, columns, groups)
    rights = _alike(problem, columns_of_b, b_order)
    # A box holds one part only, and starts on a 16-byte boundary.
    if columns.parts == 1 or columns == ColumnMap(1, 2):
        loadable = True
    elif columns.run == groups:
        loadable = groups % VECTOR == 0 or rights[0].k_major
    else:
        loadable = columns.run % 16 == 0
    if not loadable:
        rights = [_copied(problem, *matrix, b_order is not False, columns) for matrix in columns_of_b]
        columns = ColumnMap(groups, columns.parts)
    sides = tuple(side for pair in zip(lefts, rights, strict=True) for side in pair)
    return Operands(sides, batch, columns, groups)


def _alike(problem: Problem, matrices: list[tuple[Layout, int, int]], k_major: bool | None) -> list[Operand]:
    """One wgmma serves all pairs, so they take the order of the deepest. A copy that transposes is the slower kind."""
    seen = [
        _as_it_is(problem, layout, size, k)
        or _copied(problem, layout, size, k, size == 1 or layout.strides[-1] <= layout.strides[-2])
        for layout, size, k in matrices
    ]
    if k_major is None:
        k_major = bool(seen) and max(seen, key=lambda operand: operand.k).k_major
    return [
        x if x.k_major == k_major else _copied(problem, *matrix, k_major)
        for x, matrix in zip(seen, matrices, strict=True)
    ]


def _padded(batch: tuple[int, ...], filler: int) -> tuple[int, ...]:
    return (filler,) * (BATCH_AXES - len(batch)) + batch


def _as_it_is(problem: Problem, layout: Layout, size: int, k: int) -> Operand | None:
    *batch, across, along_k = layout.strides
    itemsize, vector = layout.dtype.itemsize, ALIGNMENT // layout.dtype.itemsize
    if layout.misalignment or len(batch) > BATCH_AXES or any(stride % vector for stride in batch):
        return None
    for k_major, (length, step), (lines, pitch) in (
        (True, (k, along_k), (size, across)),
        (False, (size, across), (k, along_k)),
    ):
        if lines == 1:
            pitch = _pitch(length, itemsize)  # never used, but it must be a legal one
        if (step == 1 or length == 1) and pitch > 0 and pitch % vector == 0:
            return Operand(itemsize, size, k, k_major, pitch, _padded(tuple(batch), 0))
    return None


def _pitch(length: int, itemsize: int) -> int:
    """Long lines start on a cache line, and short ones waste little."""
    multiple = (128 if length * itemsize > 512 else ALIGNMENT) // itemsize
    return math.ceil(length / multiple) * multiple


def _copied(
    problem: Problem, layout: Layout, size: int, k: int, k_major: bool, regroup: ColumnMap | None = None
) -> Operand:
    *batch_strides, across, along_k = layout.strides
    joined = len(problem.batch) > BATCH_AXES
    batch = tuple(n if stride or joined else 1 for n, stride in zip(problem.batch, batch_strides, strict=True))
    parts = regroup.parts if regroup else 1
    part = size // parts + (0 if k_major or not regroup else -(size // parts) % VECTOR)  # each starts a box
    pitch = _pitch(k if k_major else part * parts, layout.dtype.itemsize)
    matrix, step = (pitch * size, pitch) if k_major else (pitch * k, 1)
    strides = tuple(matrix * stride if n > 1 else 0 for n, stride in zip(batch, contiguous_strides(batch), strict=True))

    # Each axis of the copy: its size, and its strides before and after.
    if regroup:
        reason = "the columns that meet lie too close together for the copy engine"
        run = regroup.run
        axes = [
            (size // (run * parts), across * run * parts, step * run),
            (parts, across * run, step * part),
            (run, across, step),
        ]
    else:
        reason = (
            f"it has more than {BATCH_AXES} batch strides"
            if joined
            else "its lines are not dense, 16-byte aligned and in the kernel's order"
        )
        axes = [(size, across, step)]
    axes = [*zip(batch, batch_strides, strides, strict=True), *axes, (k, along_k, 1 if k_major else pitch)]
    shape, before, after = zip(*axes, strict=True)
    copy = Copy(reason, shape, before, after, matrix * math.prod(batch))
    batch_strides_after = _padded((matrix,) if joined else strides, 0)
    return Operand(layout.dtype.itemsize, part * parts, k, k_major, pitch, batch_strides_after, copy)
