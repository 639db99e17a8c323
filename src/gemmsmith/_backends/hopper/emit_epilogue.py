"""Writes the C++ for a plan: where each capture and output lies, and the arithmetic between them."""

from __future__ import annotations

from collections.abc import Iterable

from gemmsmith._backends.hopper.access import Access, Traffic, batch_strides
from gemmsmith._backends.hopper.arguments import Arguments, TensorMap
from gemmsmith._backends.hopper.config import Config, Staging, vector_bytes, window_bytes
from gemmsmith._backends.hopper.expression import STORAGE, statements
from gemmsmith._backends.hopper.task import Task
from gemmsmith._epilogue.columns import Piece
from gemmsmith._epilogue.elements import Load, Lookup, Product
from gemmsmith._epilogue.index import Index
from gemmsmith._epilogue.scalar import Value
from gemmsmith._ir import Number
from gemmsmith._problem import ALIGNMENT


def _indent(lines: Iterable[str]) -> list[str]:
    return [f"  {line}" if line else line for line in lines]


class EpilogueWriter:
    def __init__(self, task: Task, config: Config, staging: Staging, arguments: Arguments) -> None:
        self.task, self.config, self.staging, self.arguments = task, config, staging, arguments
        self.tensors = {node: len(task.operands.sides) + place for place, node in enumerate(task.layouts)}
        self.places: list[str] = []
        self.captures: dict[str, str] = {}  # each member's type
        self.outputs = 0
        # The swizzle wants each window aligned to its size, so the largest come first.
        self.offsets: dict[int, int] = {}
        end = 0
        for access in sorted(task.by_path("Matrix"), key=lambda access: -access.group_bytes):
            self.offsets[id(access)], end = end, end + window_bytes(access, staging.step_groups)
        end = 0
        for access in task.by_path("ShiftedOutput"):
            self.offsets[id(access)], end = end, end + 2 * window_bytes(access, staging.step_groups)
        end = 0
        for access in task.by_path("RowVector", "ColumnVector"):
            self.offsets[id(access)], end = end, end + vector_bytes(access, config, task)

    def write(self) -> list[str]:
        step = [line for traffic in self.task.traffic for line in self.segment(traffic)]
        visits = "".join(f" visit({name});" for name in self.captures)
        members = [
            *(f"{kind} {name};" for name, kind in self.captures.items()),
            f"DEVICE void captures(auto visit) {{{visits} }}",
            "",
            "DEVICE void step(const Params& p, Step step, Thread& thread, const Parts& acc) {",
            *_indent(step),
            "}",
        ]
        return [*self.places, "struct Epilogue {", *_indent(members), "};"]

    def segment(self, traffic: Traffic) -> list[str]:
        segment = traffic.segment
        whole = segment.count == self.task.operands.groups
        span = ("0" if whole else self.arguments.count(segment.first), self.arguments.count(segment.count))
        captures = [self.capture(access, span) for access in traffic.reads]
        outputs = [self.output(access, span) for access in traffic.writes]
        elements = {
            member: f"{name}.values[{way}][e]"
            for name, access in zip(
                captures + [name for name, _ in outputs], traffic.reads + traffic.writes, strict=True
            )
            for way, member in enumerate(access.members)
        }

        def spell(leaf: Value) -> str:
            source = leaf.source
            if isinstance(source, Product):
                return f"acc[{self.task.plan.columns.locate(source.column.offset)[1]}][e]"
            if isinstance(source, Number):
                return self.arguments.number(source)
            assert isinstance(source, Load | Piece)
            return elements[source]

        stored = [self.task.layouts[piece.node].dtype for piece in segment.pieces]
        arithmetic, results = statements([piece.value for piece in segment.pieces], spell, stored, self.task.fast_math)
        arithmetic += [f"{elements[piece]} = {result};" for piece, result in zip(segment.pieces, results, strict=True)]
        lines = [
            *(f"{name}.fetch(p, step, thread);" for name in captures),
            *(f"{kind} {name};" for name, kind in outputs),
            "#pragma unroll",
            "for (int e = 0; e < ELEMENTS; ++e) {",
            *_indent(arithmetic),
            "}",
            *(f"{name}.store(p, step, thread);" for name, _ in outputs),
        ]
        return lines if whole else [f"if (step.overlaps({span[0]}, {span[1]})) {{", *_indent(lines), "}"]

    def capture(self, access: Access, span: tuple[str, str]) -> str:
        name = f"capture{len(self.captures)}"
        place = self.place(name, access, span)
        at = f", {self.offsets[id(access)]}" if id(access) in self.offsets else ""
        self.captures[name] = f"{access.path}<{place}{at}>"
        return name

    def output(self, access: Access, span: tuple[str, str]) -> tuple[str, str]:
        name = f"output{self.outputs}"
        self.outputs += 1
        place = self.place(name, access, span)
        if access.path == "ShiftedOutput":
            return name, f"{access.path}<{place}, {self.offsets[id(access)]}>"
        if access.path != "BulkOutput":
            return name, f"{access.path}<{place}>"
        problem, size, ways = self.task.problem, access.dtype.itemsize, len(access.members)
        strides = batch_strides(problem, access.address)
        assert strides is not None
        self.arguments.maps.append(
            TensorMap(
                self.tensors[access.node],
                access.address.offset * size,
                size,
                (Index(0, access.address.along("column")).last + ways, problem.m, problem.batches),
                tuple(stride * size or ALIGNMENT for stride in strides),
                (self.staging.step_groups * ways, 16, 1),
            )
        )
        return name, f"{access.path}<{place}, {len(self.arguments.maps) - 1}>"

    def place(self, member: str, access: Access, span: tuple[str, str]) -> str:
        name = member.capitalize()
        row = self.row(access.node, access.address, access.lookup)
        self.places += [
            f"struct {name} {{",
            f"  using Type = {STORAGE[access.dtype]};",
            f"  static constexpr int WAYS = {len(access.members)};",
            f"  DEVICE static int first(const Params& p) {{ return {span[0]}; }}",
            f"  DEVICE static int count(const Params& p) {{ return {span[1]}; }}",
            f"  DEVICE static Type* row(const Params& p, u32 r) {{ return {row}; }}",
            f"  DEVICE static i64 column(const Params& p, u32 x) {{ return {self.column(access)}; }}",
            "};",
            "",
        ]
        return name

    def row(self, node: int, address: Index, lookup: Lookup | None = None) -> str:
        """Sizes along rows are arguments, so that a new row count needs no new kernel."""
        arguments, rows = self.arguments, self.task.problem.m * self.task.problem.batches
        parts = [f"({STORAGE[self.task.layouts[node].dtype]}*)p.tensors[{self.tensors[node]}]"]
        if address.offset:
            parts.append(arguments.distance(address.offset))
        for _, unit, size, stride in address.along("row"):
            digit = "r" + (f" / {arguments.count(unit)}" if unit > 1 else "")
            digit += f" % {arguments.count(size)}" if unit * size < rows else ""
            parts.append(f"{digit} * {arguments.distance(stride)}")
        if lookup:
            chosen = f"*({self.row(lookup.ids.node, lookup.ids.address)})"
            checked = f"table_row<{str(lookup.wraps).lower()}>({chosen}, {arguments.distance(lookup.size)})"
            parts.append(f"{checked} * {arguments.distance(lookup.stride)}")
        return " + ".join(parts)

    def column(self, access: Access) -> str:
        """Sizes within a row, such as a head's, are constants: they are divided by at every step."""
        (count,) = {t.segment.count for t in self.task.traffic if any(access is a for a in t.reads + t.writes)}
        parts = []
        for _, unit, size, stride in access.address.along("column"):
            digit = "x" + (f" / {unit}" if unit > 1 else "") + (f" % {size}" if unit * size < count else "")
            parts.append(digit if stride == 1 else f"{digit} * {self.arguments.distance(stride)}")
        return " + ".join(parts) or "0"
