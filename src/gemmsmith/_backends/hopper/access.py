"""Picks the path by which each capture is read and each output is written. The names are those of the C++ types."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import torch

from gemmsmith._epilogue.columns import Piece
from gemmsmith._epilogue.elements import Load, Lookup
from gemmsmith._epilogue.index import Index, Term, dot
from gemmsmith._epilogue.plan import Plan
from gemmsmith._epilogue.segments import Segment, loads
from gemmsmith._problem import ALIGNMENT, Layout, Problem

STEP_WIDTHS = (64, 32, 16)  # groups in one step of the epilogue
SWIZZLE_BYTES = 128  # the longest row of a window
MAX_VECTORS = 8  # each holds registers through the main loop
MAX_MATRIX_BYTES = 16  # for each group, over all captures staged as matrices
MAX_SPAN_BYTES = 768  # the same, for all the groups that a reduction joins

Path = Literal[
    "RowVector",
    "ColumnVector",
    "BulkMatrix",
    "FlippedMatrix",
    "GatheredMatrix",
    "Scattered",
    "BulkOutput",
    "FlippedOutput",
    "ShiftedOutput",
    "ScatteredOutput",
    "CoarseOutput",
]
MATRICES: tuple[Path, ...] = ("BulkMatrix", "FlippedMatrix", "GatheredMatrix")
BULK_OUTPUTS: tuple[Path, ...] = ("BulkOutput", "FlippedOutput")
FULL_OUTPUTS: tuple[Path, ...] = ("BulkOutput", "ShiftedOutput", "ScatteredOutput")  # fastest first
SLOT_BYTES = 8  # for each group, over the outputs that are stored together


@dataclass(frozen=True)
class Access:
    """One element of a tensor for each row and group, or two neighbouring ones."""

    path: Path
    node: int | None  # None for positions, which are in no tensor
    dtype: torch.dtype
    address: Index
    count: int  # of groups
    members: tuple[Load, ...] | tuple[Piece, ...]
    lookup: Lookup | None = None
    widest_step: int = STEP_WIDTHS[0]
    as_if_uneven: bool = False

    @property
    def group_bytes(self) -> int:
        return len(self.members) * self.dtype.itemsize

    @property
    def width(self) -> int:
        """The elements from a row's first to its last."""
        return Index(0, self.address.along("column")).last + len(self.members)

    @property
    def is_uneven(self) -> bool:
        """Whether its rows may end within 16 bytes."""
        return self.as_if_uneven or self.width * self.dtype.itemsize % ALIGNMENT > 0


@dataclass(frozen=True)
class Traffic:
    """What one segment reads and writes."""

    segment: Segment
    reads: tuple[Access, ...]
    writes: tuple[Access, ...]

    def bulk_batches(self) -> list[list[Access]]:
        """The outputs that share a slot. The swizzle wants each window aligned to its size: largest first."""
        batches: list[list[Access]] = []
        for access in sorted((a for a in self.writes if a.path in BULK_OUTPUTS), key=lambda a: -a.group_bytes):
            if not batches or sum(a.group_bytes for a in (*batches[-1], access)) > SLOT_BYTES:
                batches.append([])
            batches[-1].append(access)
        return batches


class RowMap(NamedTuple):
    """Rows as the copy engine can see them: `period` of them, which then repeat, in each of `batches`."""

    period: int
    stride: int
    batches: int
    batch_stride: int


def route(problem: Problem, plan: Plan, layouts: Mapping[int, Layout], joined: int) -> tuple[Traffic, ...]:
    """`layouts` describes each node that the kernel loads or stores, and reductions join `joined` groups."""
    routed = []
    vectors = matrix_bytes = 0
    for segment in plan.segments:
        reads: list[Access] = []
        for access in _reads(problem, segment, layouts):
            vectors += access.path in ("RowVector", "ColumnVector")
            matrix_bytes += access.group_bytes if access.path in MATRICES else 0
            full = (
                matrix_bytes > min(MAX_MATRIX_BYTES, MAX_SPAN_BYTES / joined)
                if access.path in MATRICES
                else vectors > MAX_VECTORS
            )
            reads += (
                [_single("Scattered", load, segment) for load in access.members if isinstance(load, Load)]
                if full
                else [access]
            )
        routed.append(Traffic(segment, tuple(reads), tuple(_writes(problem, segment, layouts))))
    return tuple(routed)


def row_map(problem: Problem, address: Index) -> RowMap | None:
    terms, is_aligned = address.along("row"), problem.batches == 1 and not problem.has_ragged_rows
    if is_aligned and len(terms) == 1 and terms[0].unit == 1 and terms[0].size % 16 == 0:
        return RowMap(terms[0].size, terms[0].stride, 1, 0)  # a window's 16 rows never wrap
    row = terms[0].stride if terms and problem.m > 1 else 0
    batch = (
        terms[-1].stride * problem.m // terms[-1].unit if terms and terms[-1].unit * terms[-1].size > problem.m else 0
    )
    plain = Index.of(0, [Term("row", 1, problem.m, row), Term("row", problem.m, problem.batches, batch)])
    is_plain = plain.terms == terms and (row > 0 or problem.m == 1)
    return RowMap(problem.m, row, problem.batches if batch else 1, batch) if is_plain else None


def is_tile_group(problem: Problem, load: Load) -> bool:
    return problem.has_ragged_rows and load.is_own_group(problem.rows)


def _is_same_in_tile(problem: Problem, load: Load) -> bool:
    """Whether all rows of a tile read the same elements."""
    by_group = all(is_tile_group(problem, ids) for ids in load.id_loads())
    return by_group and all(term.unit % problem.m == 0 for term in load.address.along("row"))


def _single(path: Path, load: Load, segment: Segment) -> Access:
    return Access(path, load.node, load.dtype, load.address, segment.count, (load,), load.lookup)


def _reads(problem: Problem, segment: Segment, layouts: Mapping[int, Layout]) -> list[Access]:
    found, matrices = [], []
    for load in loads(segment.values):
        if is_tile_group(problem, load):
            continue
        if not load.address.along("column"):
            found.append(_single("RowVector", load, segment))
        elif _is_same_in_tile(problem, load):
            found.append(_single("ColumnVector", load, segment))
        elif load.node is None or load.groups:
            found.append(_single("Scattered", load, segment))
        else:
            matrices.append(_single("GatheredMatrix", load, segment))
    for access in _pair_up(matrices):
        if step := _vector_step(access, segment, layouts):
            is_bulk = not access.lookup and row_map(problem, access.address)
            found.append(replace(access, path="BulkMatrix" if is_bulk else access.path, widest_step=step))
        else:
            found += [_single("Scattered", load, segment) for load in access.members if isinstance(load, Load)]
    return found


def _writes(problem: Problem, segment: Segment, layouts: Mapping[int, Layout]) -> list[Access]:
    found: list[Access] = []
    singles: list[Access] = []
    for piece in segment.pieces:
        layout = layouts[piece.node]
        access = Access(
            "CoarseOutput", piece.node, layout.dtype, dot(piece.position, layout.strides), piece.count, (piece,)
        )
        (singles if piece.grain == (1, 1) else found).append(access)
    for access in _pair_up(singles):
        ways = (fitted(replace(access, path=path), path, problem, segment, layouts) for path in FULL_OUTPUTS)
        found.append(next(filter(None, ways)))
    return found


def fitted(
    access: Access, path: Path, problem: Problem, segment: Segment, layouts: Mapping[int, Layout]
) -> Access | None:
    """The access by that path, if it can take it."""
    first, ways, step = access.members[0], len(access.members), 0
    if isinstance(first, Load):
        if path in MATRICES and access.path != "Scattered" and first.node is not None:
            is_regular = path == "GatheredMatrix" or (not access.lookup and row_map(problem, access.address))
            step = _vector_step(access, segment, layouts) if is_regular else 0
        elif ways == 1 and (path == "Scattered" or (path == "ColumnVector" and _is_same_in_tile(problem, first))):
            step = STEP_WIDTHS[0]
    elif access.path == "CoarseOutput":
        pass
    elif path == "BulkOutput":
        is_regular = row_map(problem, access.address) and segment.count * access.group_bytes >= ALIGNMENT
        step = _vector_step(access, segment, layouts) if is_regular else 0
    elif path == "ShiftedOutput":
        is_dense = access.address.along("column") == (Term("column", 1, segment.count, ways),)
        step = _dividing(64 // access.group_bytes) if is_dense else 0
    else:
        step = _dividing(SWIZZLE_BYTES // access.group_bytes)
    return replace(access, path=path, widest_step=step) if step else None


def _pair_up(accesses: Sequence[Access]) -> list[Access]:
    """Joins those that take the even and the odd elements of the same rows."""
    waiting = sorted(accesses, key=lambda access: (access.node or 0, access.address.offset))
    joined = []
    while waiting:
        access = waiting.pop(0)
        columns = access.address.along("column")
        if columns and columns[0].stride == 2 and 2 * access.dtype.itemsize * STEP_WIDTHS[-1] <= SWIZZLE_BYTES:
            wanted = (access.node, access.lookup, access.address + 1)
            if odd := next((other for other in waiting if (other.node, other.lookup, other.address) == wanted), None):
                waiting.remove(odd)
                access = replace(access, members=(*access.members, *odd.members))
        joined.append(access)
    return joined


def _vector_step(access: Access, segment: Segment, layouts: Mapping[int, Layout]) -> int:
    """The widest step whose rows are each one aligned stretch of memory, or 0."""
    columns = access.address.along("column")
    if access.node is None or not columns or (columns[0].unit, columns[0].stride) != (1, len(access.members)):
        return 0
    size = access.dtype.itemsize
    jumps = [term.stride * size for term in (*columns[1:], *access.address.along("row"))]
    jumps += [
        layouts[access.node].misalignment + access.address.offset * size,
        access.lookup.stride * size if access.lookup else 0,
    ]
    if math.gcd(*jumps) % ALIGNMENT:
        return 0
    stretch = columns[0].size if columns[0].size < segment.count else 0
    return _dividing(SWIZZLE_BYTES // access.group_bytes, segment.first, stretch)


def _dividing(*numbers: int) -> int:
    return next((step for step in STEP_WIDTHS if math.gcd(*numbers) % step == 0), 0)
