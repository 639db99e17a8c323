"""Writes the C++ for a plan's segments: where each capture and output lies, and the arithmetic between them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch

from gemmsmith._backends.hopper.access import Access, Traffic, batch_strides
from gemmsmith._backends.hopper.addresses import Addresses
from gemmsmith._backends.hopper.arguments import Arguments, TensorMap
from gemmsmith._backends.hopper.config import Config, fold_rows, tile_groups
from gemmsmith._backends.hopper.expression import STORAGE, carried, statements
from gemmsmith._backends.hopper.partials import Buffer, Digit
from gemmsmith._backends.hopper.staging import Staging, vector_bytes, window_bytes
from gemmsmith._backends.hopper.task import Task
from gemmsmith._epilogue.columns import Piece
from gemmsmith._epilogue.elements import Product
from gemmsmith._epilogue.index import Index
from gemmsmith._epilogue.reductions import Fold, Spread, folds
from gemmsmith._epilogue.scalar import FOLD, Value, accuracies, walk
from gemmsmith._ir import Number
from gemmsmith._problem import ALIGNMENT

Assignment = tuple[str, Value, torch.dtype]  # where a value goes, and the dtype that it has there


def indent(lines: Iterable[str]) -> list[str]:
    return [f"  {line}" if line else line for line in lines]


def _loop(header: str, body: Iterable[str]) -> list[str]:
    return ["#pragma unroll", f"for ({header}) {{", *indent(body), "}"]


class EpilogueWriter:
    def __init__(
        self, task: Task, config: Config, staging: Staging, buffers: dict[int, Buffer], arguments: Arguments
    ) -> None:
        self.task, self.config, self.staging, self.buffers, self.arguments = task, config, staging, buffers, arguments
        self.addresses = Addresses(task, arguments)
        self.places: list[str] = []
        self.members: dict[str, str] = {}  # each one's type
        self.names: dict[str, int] = {}
        # The swizzle wants each window aligned to its size, so the largest come first.
        self.offsets: dict[int, int] = {}
        for paths in (("Matrix",), ("ShiftedOutput",), ("RowVector", "ColumnVector")):
            end = 0
            for access in sorted(task.by_path(*paths), key=lambda access: -access.group_bytes):
                self.offsets[id(access)] = end
                window = window_bytes(access, staging.step_groups)
                end += {"Matrix": window, "ShiftedOutput": 2 * window}.get(access.path) or vector_bytes(
                    access, config, task
                )

    def write(self) -> list[str]:
        body = [line for traffic in self.task.traffic for line in self.segment(traffic)]
        visits = "".join(f" visit({name});" for name in self.members if name.startswith("capture"))
        members = [
            *(f"{kind} {name};" for name, kind in self.members.items()),
            f"DEVICE void captures(auto visit) {{{visits} }}",
            "",
            "DEVICE void span(const Params& p, Step first_step, Thread& thread, const Parts& acc) {",
            *indent(body),
            "}",
        ]
        return [*self.places, "struct Epilogue {", *indent(members), "};"]

    def name(self, stem: str) -> str:
        self.names[stem] = self.names.get(stem, -1) + 1
        return f"{stem}{self.names[stem]}"

    def segment(self, traffic: Traffic) -> list[str]:
        """One pass over the span for each depth of folds, and a last one that stores."""
        segment = traffic.segment
        whole = segment.count == self.task.operands.groups
        span = ("0" if whole else self.arguments.count(segment.first), self.arguments.count(segment.count))
        spelled: dict[object, str] = {}
        fetched: dict[object, str] = {}
        for access in traffic.reads:
            name = self.capture(access, span)
            for way, load in enumerate(access.members):
                spelled[load], fetched[load] = f"{name}.values[{way}][e]", name

        results: list[Assignment] = []
        before, after = [], []
        for access in traffic.writes:
            name, kind = self.output(access, span)
            results += [
                (f"{name}.values[{way}][e]", piece.value, access.dtype)
                for way, piece in enumerate(access.members)
                if isinstance(piece, Piece)
            ]
            before.append(f"{kind} {name};")
            after.append(f"{name}.store(p, step, thread);")
        for spread in segment.spreads:
            name = self.partial(spread, segment.first, span)
            results += [(f"{name}.values[{way}][e]", term, term.dtype) for way, term in enumerate(spread.terms)]
            after.append(f"{name}.store(p, step, thread);")
        needs = accuracies([value for _, value, _ in results], [dtype for _, _, dtype in results], self.task.fast_math)

        def spell(leaf: Value) -> str:
            if isinstance(leaf.source, Product):
                return f"acc[s][{self.task.plan.columns.locate(leaf.source.column.offset)[1]}][e]"
            if isinstance(leaf.source, Number):
                return self.arguments.number(leaf.source)
            return spelled[leaf if leaf.op is FOLD else leaf.source]

        def one_pass(assignments: Sequence[Assignment], before: list[str], after: list[str]) -> list[str]:
            targets, values, dtypes = zip(*assignments, strict=True)
            lines, computed = statements(values, spell, dtypes, self.task.fast_math, needs)
            used = dict.fromkeys(fetched[v.source] for v in walk(values, into_folds=False) if v.source in fetched)
            lines += [f"{target} = {text};" for target, text in zip(targets, computed, strict=True)]
            fetches = [f"{name}.fetch(p, step, thread);" for name in used]
            elements = _loop("int e = 0; e < ELEMENTS; ++e", lines)
            return _loop(
                "int s = 0; s < SPAN; ++s",
                ["const Step step = first_step.after(s);", *fetches, *before, *elements, *after],
            )

        lines: list[str] = []
        waiting = folds(segment.values)
        while waiting:
            ready = {fold: self.name("fold") for fold in waiting if all(other in spelled for other in folds(fold.args))}
            terms = [
                (f"{name}.values[{way}][e]", term, fold.dtype)
                for fold, name in ready.items()
                for way, term in enumerate(fold.args)
            ]
            lines += [
                line for fold, name in ready.items() for line in (f"{self.fold(fold)} {name};", f"{name}.start();")
            ]
            lines += one_pass(
                terms, [], [f"{name}.add(p, step, s, thread.lane, {', '.join(span)});" for name in ready.values()]
            )
            lines += [f"{name}.finish(thread);" for name in ready.values()]
            spelled |= {fold: f"{name}.result(s, thread.lane, e)" for fold, name in ready.items()}
            waiting = [fold for fold in waiting if fold not in ready]
        lines += one_pass(results, before, after)
        if whole or segment.spreads:  # a partial result is written when its block ends, which may be past the segment
            return lines
        return [f"if (first_step.span_overlaps({', '.join(span)})) {{", *indent(lines), "}"]

    def fold(self, value: Value) -> str:
        fold = value.source
        assert isinstance(fold, Fold)
        groups = tile_groups(self.config, self.task) if fold.ends_at else fold.groups
        sizes = f"{len(value.args)}, {fold_rows(fold)}, {groups}, SPAN, {str(bool(fold.ends_at)).lower()}"
        return f"Fold<{fold.combiner}<{carried(value.dtype)}>, {sizes}>"

    def capture(self, access: Access, span: tuple[str, str]) -> str:
        name = self.name("capture")
        at = f", {self.offsets[id(access)]}" if id(access) in self.offsets else ""
        self.members[name] = f"{access.path}<{self.place_of(name, access, span)}{at}>"
        return name

    def output(self, access: Access, span: tuple[str, str]) -> tuple[str, str]:
        name = self.name("output")
        details = [self.place_of(name, access, span)]
        if access.path == "BulkOutput":
            details.append(str(self.tensor_map(access)))
        elif access.path == "ShiftedOutput":
            details.append(str(self.offsets[id(access)]))
        elif access.path == "CoarseOutput":
            assert isinstance(access.members[0], Piece)
            details += map(str, access.members[0].grain)
        return name, f"{access.path}<{', '.join(details)}>"

    def tensor_map(self, access: Access) -> int:
        problem, size, ways = self.task.problem, access.dtype.itemsize, len(access.members)
        strides = batch_strides(problem, access.address)
        assert strides is not None and access.node is not None
        self.arguments.maps.append(
            TensorMap(
                self.addresses.tensors[access.node],
                access.address.offset * size,
                size,
                (Index(0, access.address.along("column")).last + ways, problem.m, problem.batches),
                tuple(stride * size or ALIGNMENT for stride in strides),
                (self.staging.step_groups * ways, 16, 1),
            )
        )
        return len(self.arguments.maps) - 1

    def partial(self, spread: Spread, first: int, span: tuple[str, str]) -> str:
        name, buffer, arguments = self.name("partial"), self.buffers[spread.node], self.arguments
        chunks, element = buffer.writers[first, spread], STORAGE[buffer.dtype]
        row = self.addresses.scratch(list(self.buffers).index(spread.node), element)
        row += f" + {arguments.distance(chunks.first * buffer.size + spread.key.offset)}"
        row += self.addresses.digits("r", spread.key.along("row"), self.task.problem.rows)
        column, stride = self.addresses.column(spread.key, spread.count), buffer.size
        for digit in chunks.digits:
            term = f" + {self.digit(digit)} * {arguments.distance(stride)}"
            row, column = (row + term, column) if digit.axis == "row" else (row, column + term)
            stride *= digit.size
        place = self.place(name, buffer.dtype, len(spread.terms), span, row, column)
        sizes = f"{chunks.rows}, {chunks.groups}, {str(chunks.clipped).lower()}"
        self.members[name] = f"PartialOutput<{place}, {buffer.combiner}<{element}>, {sizes}>"
        return name

    def digit(self, digit: Digit) -> str:
        if digit.axis == "row":
            assert digit.period is not None

            whole = digit.period == self.task.problem.rows
            unit = digit.unit if digit.unit <= 16 else self.arguments.count(digit.unit)
            return f"r / {unit}" if whole else f"r % {self.arguments.count(digit.period)} / {unit}"
        number = f"(x + {self.arguments.count(digit.lead)})" if digit.lead else "x"
        return f"{number} % {digit.period} / {digit.unit}" if digit.period else f"{number} / {digit.unit}"

    def place_of(self, member: str, access: Access, span: tuple[str, str]) -> str:
        row, column = (
            self.addresses.row(access.node, access.address, access.lookup),
            self.addresses.column(access.address, access.count),
        )
        return self.place(member, access.dtype, len(access.members), span, row, column)

    def place(self, member: str, dtype: torch.dtype, ways: int, span: tuple[str, str], row: str, column: str) -> str:
        name = member.capitalize()
        self.places += [
            f"struct {name} {{",
            f"  using Type = {STORAGE[dtype]};",
            f"  static constexpr int WAYS = {ways};",
            f"  DEVICE static int first(const Params& p) {{ return {span[0]}; }}",
            f"  DEVICE static int count(const Params& p) {{ return {span[1]}; }}",
            f"  DEVICE static auto row(const Params& p, u32 r) {{ return {row}; }}",
            f"  DEVICE static i64 column(const Params& p, u32 x) {{ return {column}; }}",
            "};",
            "",
        ]
        return name
