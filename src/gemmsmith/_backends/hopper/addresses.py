"""Writes positions in tensors as C++."""

from __future__ import annotations

from gemmsmith._backends.hopper.access import is_tile_group
from gemmsmith._backends.hopper.arguments import Arguments
from gemmsmith._backends.hopper.expression import STORAGE, statements
from gemmsmith._backends.hopper.task import Task
from gemmsmith._epilogue.elements import Load, Lookup
from gemmsmith._epilogue.index import Index, Term
from gemmsmith._epilogue.scalar import Value
from gemmsmith._ir import Number


class Addresses:
    """The row's number is `r`, and the column's or group's is `x`. In a tile, `batch` is the tile's."""

    def __init__(self, task: Task, arguments: Arguments, in_tile: bool = False) -> None:
        self.task, self.arguments, self.in_tile = task, arguments, in_tile
        self.tensors = {node: task.problem.operands + place for place, node in enumerate(task.layouts)}

    def start(self, node: int | None, offset: int = 0, groups: int = 0) -> str:
        base = (
            "Counting()"
            if node is None
            else f"({STORAGE[self.task.layouts[node].dtype]}*)p.tensors[{self.tensors[node]}]"
        )
        if groups:
            base = f"group_ids({base}, {self.arguments.count(groups)})"
        return f"{base} + {self.arguments.distance(offset)}" if offset else base

    def scratch(self, place: int, element: str) -> str:
        return f"({element}*)p.tensors[{self.task.problem.operands + len(self.tensors) + place}]"

    def digits(self, name: str, terms: tuple[Term, ...], count: int) -> str:
        """Terms to append to a sum. Their sizes are arguments, so that a new row count needs no new kernel."""
        text = ""
        if self.task.member and not terms:  # another member's may have a term that a lone row lacks
            return f" + {name} * {self.arguments.distance(0)}"
        for _, unit, size, stride in terms:
            digit = name + (f" / {self.arguments.count(unit)}" if unit > 1 else "")
            digit += f" % {self.arguments.count(size)}" if unit * size < count else ""
            text += f" + {digit} * {self.arguments.distance(stride)}"
        return text

    def row(self, node: int | None, address: Index, lookup: Lookup | None = None, groups: int = 0) -> str:
        text = self.start(node, address.offset, groups) + self.digits("r", address.along("row"), self.task.problem.rows)
        if lookup is None:
            return text
        lines, (chosen,) = statements([lookup.ids], self._spell_id, [lookup.ids.dtype], fast_math=False)
        computed = " ".join(line for line in lines if not line.startswith("//"))
        size, stride = map(self.arguments.distance, (lookup.size, lookup.stride))
        chosen = f"[&] {{ {computed} return {chosen}; }}()"
        return f"{text} + table_row<{str(lookup.wraps).lower()}>({chosen}, {size}) * {stride}"

    def column(self, address: Index, count: int, any_stride: bool = False) -> str:
        """Sizes within a row, such as a head's, are constants: they are divided by at every step."""
        parts = []
        if any_stride and not address.along("column"):
            return f"x * {self.arguments.distance(0)}"
        for _, unit, size, stride in address.along("column"):
            digit = "x" + (f" / {unit}" if unit > 1 else "") + (f" % {size}" if unit * size < count else "")
            parts.append(digit if stride == 1 and not any_stride else f"{digit} * {self.arguments.distance(stride)}")
        return " + ".join(parts) or "0"

    def _spell_id(self, leaf: Value) -> str:
        if isinstance(leaf.source, Number):
            return self.arguments.number(leaf.source)
        assert isinstance(leaf.source, Load)
        if self.in_tile and is_tile_group(self.task.problem, leaf.source):
            return "batch"
        return f"widen(*({self.row(leaf.source.node, leaf.source.address, groups=leaf.source.groups)}))"
