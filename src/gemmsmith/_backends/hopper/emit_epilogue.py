"""Writes the C++ for a plan's segments: where each capture and output lies, and the arithmetic between them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

import torch

from gemmsmith._backends.hopper.access import BULK_OUTPUTS, MATRICES, Access, Traffic, is_tile_group, row_map
from gemmsmith._backends.hopper.addresses import Addresses
from gemmsmith._backends.hopper.arguments import Arguments, TensorMap
from gemmsmith._backends.hopper.config import Config, fold_rows, tile_groups
from gemmsmith._backends.hopper.expression import STORAGE, carried, statements
from gemmsmith._backends.hopper.partials import Buffer, Digit
from gemmsmith._backends.hopper.staging import Staging, vector_bytes, window_bytes
from gemmsmith._backends.hopper.task import Task
from gemmsmith._epilogue.columns import Piece
from gemmsmith._epilogue.elements import Load, Product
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
        self.addresses = Addresses(task, arguments, in_tile=True)
        self.places: list[str] = []
        self.members: dict[str, str] = {}  # each one's type
        self.names: dict[str, int] = {}
        self.offsets: dict[int, int] = {}  # of each access's buffer, within its part of shared memory
        step = staging.step_groups
        self.lay_out(task.by_path(*MATRICES), lambda access: window_bytes(access, step))
        self.lay_out(task.by_path("ShiftedOutput"), lambda access: 2 * window_bytes(access, step))
        self.lay_out(task.by_path("RowVector", "ColumnVector"), lambda access: vector_bytes(access, config, task))
        for batch in (batch for traffic in task.traffic for batch in traffic.bulk_batches()):
            self.lay_out(batch, lambda access: window_bytes(access, step))

    def lay_out(self, accesses: Iterable[Access], size: Callable[[Access], int]) -> None:
        """The largest come first, which keeps each aligned."""
        end = 0
        for access in sorted(accesses, key=size, reverse=True):
            self.offsets[id(access)], end = end, end + size(access)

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
            name = self.name("capture")
            self.members[name] = self.kind(name, access, span)
            for way, load in enumerate(access.members):
                spelled[load], fetched[load] = f"{name}.values[{way}][e]", name

        results: list[Assignment] = []
        names, before = {}, []
        for access in traffic.writes:
            name = names[id(access)] = self.name("output")
            before.append(f"{self.kind(name, access, span)} {name};")
            for way, piece in enumerate(access.members):
                assert isinstance(piece, Piece)
                results.append((f"{name}.values[{way}][e]", piece.value, access.dtype))
        store = "store_flipped" if self.task.flip else "store_in_bulk"
        after = [
            f"{store}(p, step, thread, {', '.join(names[id(a)] for a in batch)});" for batch in traffic.bulk_batches()
        ]
        after += [f"{names[id(a)]}.store(p, step, thread);" for a in traffic.writes if a.path not in BULK_OUTPUTS]
        for spread in segment.spreads:
            name = self.partial(spread, segment.first, span)
            results += [(f"{name}.values[{way}][e]", term, term.dtype) for way, term in enumerate(spread.terms)]
            after.append(f"{name}.store(p, step, thread);")
        needs = accuracies([value for _, value, _ in results], [dtype for _, _, dtype in results], self.task.fast_math)

        zeros: list[str] = []

        def spell(leaf: Value) -> str:
            if isinstance(leaf.source, Product):
                text = f"acc[s][{self.task.plan.columns.locate(leaf.source.column.offset)[1]}][e]"
                return f"disguised({text}, {zeros[-1]})" if zeros else text
            if isinstance(leaf.source, Number):
                return self.arguments.number(leaf.source)
            if isinstance(leaf.source, Load) and is_tile_group(self.task.problem, leaf.source):
                return "step.batch"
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
                terms, [], [f"{name}.add(step, s, thread.lane, {', '.join(span)});" for name in ready.values()]
            )
            lines += [f"{name}.finish(thread);" for name in ready.values()]
            spelled |= {fold: f"{name}.result(s, thread.lane, e)" for fold, name in ready.items()}
            zeros += [self.arguments.count(0)] if self.staging.recomputes else []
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

    def kind(self, name: str, access: Access, span: tuple[str, str]) -> str:
        """The C++ type that moves an access's elements."""
        details, extras = [self.offsets[id(access)]] if id(access) in self.offsets else [], []
        if isinstance(piece := access.members[0], Piece) and access.path == "CoarseOutput":
            details += piece.grain
        if access.path in ("BulkMatrix", "BulkOutput"):
            rows, size, ways = row_map(self.task.problem, access.address), access.dtype.itemsize, len(access.members)
            assert rows is not None and access.node is not None
            details.append(len(self.arguments.maps))
            width = access.width
            if access.path == "BulkOutput":
                details.append(int(access.is_uneven))
                width -= width % (ALIGNMENT // size)
            self.arguments.maps.append(
                TensorMap(
                    self.addresses.tensors[access.node],
                    access.address.offset * size,
                    size,
                    (width, rows.period, rows.batches),
                    (rows.stride * size or ALIGNMENT, rows.batch_stride * size or ALIGNMENT),
                    (self.staging.step_groups * ways, 16, 1),
                )
            )
            if access.path == "BulkMatrix":
                wrapped = f"r % {self.arguments.count(rows.period)}" if rows.period < self.task.problem.m else "r"
                extras = [
                    f"DEVICE static int row_in_map(const Params& p, u32 r) {{ return {wrapped}; }}",
                    f"static constexpr bool BATCHED = {str(rows.batches > 1).lower()};",
                ]
        if access.path in ("FlippedMatrix", "FlippedOutput"):
            details.append(len(self.arguments.maps))
            self.arguments.maps.append(self.flipped_map(access))
        first = access.members[0]
        row = self.addresses.row(
            access.node, access.address, access.lookup, first.groups if isinstance(first, Load) else 0
        )
        any_stride = bool(self.task.member) and access.path in ("ColumnVector", "Scattered", "ScatteredOutput")
        column = self.addresses.column(access.address, access.count, any_stride)
        place = self.place(name, access.dtype, len(access.members), span, row, column, extras)
        return f"{access.path}<{', '.join([place, *map(str, details)])}>"

    def flipped_map(self, access: Access) -> TensorMap:
        """In memory, the kernel's rows are neighbours, and its columns lie far apart."""
        assert access.node is not None
        pitch = next((2 * term.stride for term in access.address.along("column")), ALIGNMENT)
        sizes = (self.task.problem.m, self.task.problem.n, 1)
        tensor, step = self.addresses.tensors[access.node], self.staging.step_groups
        box = (64, step // 4, 1) if access.path == "FlippedOutput" else (16, step, 1)
        return TensorMap(tensor, 2 * access.address.offset, 2, sizes, (pitch, ALIGNMENT), box)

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

    def place(
        self,
        member: str,
        dtype: torch.dtype,
        ways: int,
        span: tuple[str, str],
        row: str,
        column: str,
        extras: Sequence[str] = (),
    ) -> str:
        name = member.capitalize()
        self.places += [
            f"struct {name} {{",
            f"  using Type = {STORAGE[dtype]};",
            f"  static constexpr int WAYS = {ways};",
            f"  DEVICE static int first(const Params& p) {{ return {span[0]}; }}",
            f"  DEVICE static int count(const Params& p) {{ return {span[1]}; }}",
            f"  DEVICE static auto row(const Params& p, u32 r, int batch) {{ return {row}; }}",
            f"  DEVICE static i64 column(const Params& p, u32 x) {{ return {column}; }}",
            *indent(extras),
            "};",
            "",
        ]
        return name
