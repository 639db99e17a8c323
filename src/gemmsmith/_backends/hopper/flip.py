"""Turns a product into its transpose, whose tiles can follow the number of rows 16 at a time, and not 64.

The operands change places, and so do rows and columns in every address. Nothing moves in memory.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from gemmsmith._backends.hopper.access import Access, Path, Traffic
from gemmsmith._backends.hopper.operands import Operands
from gemmsmith._epilogue.columns import ColumnMap
from gemmsmith._epilogue.elements import Load
from gemmsmith._epilogue.index import Index
from gemmsmith._problem import Problem

NEEDS = (
    "flipped=True needs one product of 16-bit matrices whose first is row-major, an epilogue with no gate, "
    "reduction or table look-up, aligned 16-bit outputs of acc's own shape, and no batch invariance"
)
_PATHS: dict[Path, Path] = {
    "RowVector": "ColumnVector",
    "ColumnVector": "RowVector",
    "BulkMatrix": "FlippedMatrix",
    "BulkOutput": "FlippedOutput",
}


class Flip(NamedTuple):
    operands: Operands
    traffic: tuple[Traffic, ...]


def flip(problem: Problem, operands: Operands, traffic: tuple[Traffic, ...]) -> Flip | None:
    """For operands of 16 bits and an epilogue with no folds. None if anything else stands in the way."""
    if problem.ragged or problem.batches > 1 or len(operands.sides) != 2 or not operands.a.k_major:
        return None
    if operands.columns.parts > 1 or len(traffic) != 1:
        return None
    segment, reads, writes = traffic[0].segment, traffic[0].reads, traffic[0].writes
    if segment.spreads or segment.count != problem.n or not all(_flips(problem, one) for one in reads + writes):
        return None
    flipped = (tuple(_flipped(access, problem.m) for access in some) for some in (reads, writes))
    return Flip(
        Operands(operands.sides[::-1], operands.batch, ColumnMap(problem.m, 1), problem.m),
        (Traffic(replace(segment, count=problem.m), *flipped),),
    )


def _flips(problem: Problem, access: Access) -> bool:
    """Sizes within a row are compiled in, so the old rows must be evenly spaced, or each count would be a kernel."""
    first, rows, columns = access.members[0], access.address.along("row"), access.address.along("column")
    if access.path not in _PATHS or access.lookup or (isinstance(first, Load) and first.groups):
        return False
    if any(term.size != problem.m for term in rows):
        return False
    is_uneven = access.path == "BulkOutput" and access.is_uneven
    is_dense = [(term.size, term.stride) for term in columns] == [(problem.n, 1)] and access.dtype.itemsize == 2
    return access.path.endswith("Vector") or (is_dense and not is_uneven)


def _flipped(access: Access, count: int) -> Access:
    terms = (term._replace(axis="row" if term.axis == "column" else "column") for term in access.address.terms)
    return replace(access, path=_PATHS[access.path], address=Index.of(access.address.offset, terms), count=count)
