"""Writes positions in tensors as Triton."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from gemmsmith._backends.triton.expression import Statements, widen
from gemmsmith._backends.triton.parameters import LARGEST_INT32, Parameters, Pointer
from gemmsmith._backends.triton.task import Task
from gemmsmith._epilogue.elements import Load
from gemmsmith._epilogue.index import Index, Term
from gemmsmith._problem import ALIGNMENT


@dataclass(frozen=True)
class Grid:
    """The names of a column of row numbers and a row of column numbers, and of the masks of those that exist."""

    r: str
    rows_exist: str
    x: str
    columns_exist: str
    count: int  # of columns
    fixed: bool = True  # the sizes of a column number's digits, such as a head's, do not change with the rows
    is_tile: bool = True  # the rows are a tile's, and so share a group if they are ragged

    def mask(self, rows: object, columns: object) -> str | None:
        return " & ".join([self.rows_exist] * bool(rows) + [self.columns_exist] * bool(columns)) or None


class Addresses:
    def __init__(self, task: Task, parameters: Parameters) -> None:
        self.task, self.parameters = task, parameters
        self.tensors = {node: task.problem.operands + place for place, node in enumerate(task.layouts)}

    def scratch(self, place: int, dtype: torch.dtype, offset: int = 0) -> Pointer:
        return Pointer(self.task.problem.operands + len(self.tensors) + place, dtype, offset * dtype.itemsize)

    def pointer(self, node: int, offset: int) -> Pointer:
        dtype = self.task.layouts[node].dtype
        return Pointer(self.tensors[node], dtype, offset * dtype.itemsize)

    def size(self, value: int) -> str:
        return self.parameters.integer(self.parameters.fresh("size"), value)

    def stride(self, value: int, wide: bool, vector: int = 1) -> str:
        return self.parameters.integer(self.parameters.fresh("stride"), value, vector, wide=wide)

    def digit(self, number: str, term: Term, count: int, fixed: bool, wide: bool, vector: int = 1) -> str:
        size = str if fixed else self.size
        text = number + (f" // {size(term.unit)}" if term.unit > 1 else "")
        text += f" % {size(term.size)}" if term.unit * term.size < count else ""
        return text if term.stride == 1 else f"{text} * {self.stride(term.stride, wide, vector)}"

    def offsets(self, address: Index, grid: Grid, vector: int = 1, wide: bool = False) -> list[str]:
        """What the row and the column add. Strides are 64-bit wherever a product with one might not fit in 32."""
        wide |= address.last - address.offset > LARGEST_INT32
        rows = [self.digit(grid.r, t, self.task.problem.rows, False, wide, vector) for t in address.along("row")]
        return rows + [self.digit(grid.x, t, grid.count, grid.fixed, wide, vector) for t in address.along("column")]

    def vector(self, node: int, address: Index) -> int:
        """How many neighbouring elements one instruction could move."""
        is_dense = any((term.unit, term.stride) == (1, 1) for term in address.along("column"))
        return ALIGNMENT // self.task.layouts[node].dtype.itemsize if is_dense else 1

    def element(self, node: int, address: Index, grid: Grid) -> str:
        stem = "output" if node in self.task.plan.stored else "capture"
        pointer, misalignment = self.pointer(node, address.offset), self.task.layouts[node].misalignment
        start = self.parameters.pointer(self.parameters.fresh(stem), pointer, misalignment)
        return " + ".join([start, *self.offsets(address, grid, self.vector(node, address))])

    def fetch(self, load: Load, grid: Grid, statements: Statements) -> str:
        """The load's elements as they are stored."""
        if grid.is_tile and self.task.is_tiles_group(load):
            return "batch"
        address, lookup, chosen = load.address, load.lookup, []
        if lookup:
            wanted = grid.rows_exist if any(map(self.task.differs_by_row, load.id_loads())) else "True"
            row = f"table_row({statements.name(lookup.ids)}, {self.size(lookup.size)}, {wanted}, {lookup.wraps})"
            vector = 1 if load.node is None else self.vector(load.node, address)
            chosen = [f"{statements.let(row)} * {self.stride(lookup.stride, True, vector)}"]
        if load.node is None or load.groups:
            place = f"({' + '.join([self.size(address.offset), *self.offsets(address, grid), *chosen])}).to(tl.int32)"
            if load.node is None:
                return place
            offsets = self.parameters.pointer(self.parameters.fresh("offsets"), self.pointer(load.node, 0), None)
            return f"group_ids({offsets}, {self.size(load.groups)}, {place})"
        pointers = " + ".join([self.element(load.node, address, grid), *chosen])
        mask = grid.mask(self.task.differs_by_row(load), address.along("column"))
        return f"tl.load({pointers}, {mask}, 0)" if mask else f"tl.load({pointers})"

    def read(self, load: Load, grid: Grid, statements: Statements) -> str:
        return widen(self.fetch(load, grid, statements), load.dtype)
