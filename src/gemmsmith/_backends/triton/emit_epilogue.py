"""Writes the Triton for a plan's segments: the captures' loads, the arithmetic, and the outputs' stores."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TypeVar

import torch

from gemmsmith._backends.partials import Buffer, Digit
from gemmsmith._backends.triton.addresses import Addresses, Grid
from gemmsmith._backends.triton.blocks import Blocks, identity
from gemmsmith._backends.triton.config import Config, slice_groups, slots
from gemmsmith._backends.triton.expression import Statements, widen
from gemmsmith._backends.triton.operands import MAX_BOX, MAX_STRIDE_BYTES
from gemmsmith._backends.triton.parameters import LARGEST_INT32, Descriptor, Parameters
from gemmsmith._backends.triton.source import indent
from gemmsmith._backends.triton.task import Task
from gemmsmith._epilogue.columns import Piece
from gemmsmith._epilogue.elements import Load, Product
from gemmsmith._epilogue.index import Index, Term, dot
from gemmsmith._epilogue.reducers import Combiner
from gemmsmith._epilogue.reductions import Fold, Spread
from gemmsmith._epilogue.scalar import CARRIER, Value, accuracies
from gemmsmith._epilogue.segments import Segment, loads
from gemmsmith._ir import Number
from gemmsmith._problem import ALIGNMENT

Member = TypeVar("Member", bound=Load | Piece)
VECTORS = (16, 8, 4)  # elements that one instruction moves, of one dtype or another


class SegmentWriter:
    """Its lines run once for each slice of a tile, given `start`, the slice's first group, and `part0` and so on."""

    def __init__(
        self,
        task: Task,
        config: Config,
        segment: Segment,
        buffers: dict[int, Buffer],
        parameters: Parameters,
        bulk: bool,
    ) -> None:
        """`bulk` lets the copy engine store what it can."""
        self.task, self.config, self.segment, self.buffers, self.parameters = task, config, segment, buffers, parameters
        self.bulk, self.addresses = bulk, Addresses(task, parameters)
        self.slots, self.step = slots(config, task), slice_groups(config, task)
        terms = [term for spread in segment.spreads for term in spread.terms]
        dtypes = [*(task.layouts[piece.node].dtype for piece in segment.pieces), *(term.dtype for term in terms)]
        self.statements = Statements(accuracies(segment.values, dtypes, task.fast_math), self.given, parameters.fresh)
        self.let, self.fetched = self.statements.let, dict[Load, str]()
        self.count = parameters.integer(parameters.fresh("count"), segment.count, *VECTORS)
        self.first = parameters.integer(parameters.fresh("first"), segment.first, *VECTORS) if segment.first else None
        self.start = self.let(f"start - {self.first}", "start") if self.first else "start"

    def write(self) -> list[str]:
        segment = self.segment
        # Loads come first, so that their latencies overlap.
        for address, members in self.paired([(load.address, load) for load in loads(segment.values)]):
            self.fetch(address, members)
        pieces = [(dot(piece.position, self.task.layouts[piece.node].strides), piece) for piece in segment.pieces]
        stores = [self.store(address, members) for address, members in self.paired(pieces)]
        stores += [self.partial(spread) for spread in segment.spreads]
        # A thread may store an element that another thread reads.
        lines = [*self.statements.lines, *["tl.debug_barrier()"] * bool(self.task.in_place), *stores]
        if segment.count == self.task.groups:
            return lines
        if self.first:
            return [f"if (start + {self.step} > {self.first}) & (start < {self.first} + {self.count}):", *indent(lines)]
        return [f"if start < {self.count}:", *indent(lines)]

    def grid(self, rows: int = 1, groups: int = 1, ways: int = 1) -> Grid:
        """The first element of each block of `rows` by `groups`. With two `ways`, each group has two columns."""

        def numbers(first: str, count: int, step: int, axes: str) -> str:
            return f"{first} + tl.arange(0, {count // step})[{axes}]" + f" * {step}" * (step > 1)

        row = self.let(numbers("row", self.config.block_m, rows, ":, None"), "rows")
        r = self.let(f"batch * m + {row}", "rows") if self.task.problem.batch else row
        start, count = (self.start, self.count) if ways == 1 else (f"{ways} * {self.start}", f"{ways} * {self.count}")
        x = self.let(numbers(start, ways * self.slots, groups, "None, :"), "columns")
        bounds = [f"{x} < {count}", *[f"{x} >= 0"] * bool(self.segment.first % self.step)]
        bounds += [f"{x} < {start} + {ways * self.step}"] * (self.step < self.slots)
        exist = bounds[0] if len(bounds) == 1 else " & ".join(f"({bound})" for bound in bounds)
        return Grid(r, self.let(f"{row} < m", "exist"), x, self.let(exist, "exist"), ways * self.segment.count)

    def whole(self, value: str) -> str:
        return f"tl.broadcast_to({value}, (BLOCK_M, {self.slots}))"

    def paired(self, accesses: list[tuple[Index, Member]]) -> Iterator[tuple[Index, list[Member]]]:
        """Joins those that take the even and the odd elements of the same rows, which together are dense."""
        waiting = sorted(accesses, key=lambda access: access[0].offset)
        while waiting:
            address, member = waiting.pop(0)
            columns = address.along("column")
            odd = [entry for entry in waiting if entry[0] == address + 1 and _may_pair(member, entry[1])]
            if odd and columns and (columns[0].unit, columns[0].stride) == (1, 2):
                waiting.remove(odd[0])
                doubled = [Term("column", 1, 2, 1), *(term._replace(unit=2 * term.unit) for term in columns)]
                yield Index.of(address.offset, [*address.along("row"), *doubled]), [member, odd[0][1]]
            else:
                yield address, [member]

    def fetch(self, address: Index, members: list[Load]) -> None:
        if members[0] in self.fetched:  # as the ids of another
            return
        grid = self.grid(ways=len(members))
        text = self.addresses.fetch(replace(members[0], address=address), grid, self.statements)
        names = [self.parameters.fresh("loaded") for _ in members]
        self.statements.lines.append(f"{', '.join(names)} = {text if len(members) == 1 else f'evens_and_odds({text})'}")
        self.fetched |= dict(zip(members, names, strict=True))

    def given(self, value: Value, operands: Sequence[str]) -> str:
        source = value.source
        if isinstance(source, Number):
            return self.parameters.number(source)
        if isinstance(source, Product):
            part = f"part{self.task.plan.columns.locate(source.column.offset)[1]}"
            return f"{part}.to(tl.float32)" if self.task.dtype == torch.int8 and value.dtype.is_floating_point else part
        if isinstance(source, Load):
            self.fetch(source.address, [source])
            return widen(self.fetched[source], source.dtype)
        assert isinstance(source, Fold)
        return self.fold(source, operands, CARRIER[value.dtype])

    def blocks(self, rows: int, groups: int, how: Combiner) -> Blocks:
        return Blocks.of((self.config.block_m, self.slots), (rows, groups), how, self.task.batch_invariant)

    def reduced(self, terms: Sequence[str], blocks: Blocks, dtype: torch.dtype, mask: str | None) -> str:
        """One result for each block of the terms. What lies outside `mask` does not count."""

        def folded(term: str) -> str:
            return blocks.fold(self.whole(f"tl.where({mask}, {term}, {identity(blocks.how, dtype)})" if mask else term))

        # Merging is cheap, and so comes first, except where it takes a logarithm.
        total, *others = map(folded, terms) if blocks.how == "LogSumExp" else terms
        for other in others:
            total = self.let(f'merge({total}, {other}, "{blocks.how}")')
        return self.let(total if blocks.how == "LogSumExp" else folded(total))

    def fold(self, fold: Fold, terms: Sequence[str], dtype: torch.dtype) -> str:
        whole_product = fold.rows == self.task.problem.m > 1
        uneven = not fold.ends_at and self.slots % fold.groups
        groups = self.slots if fold.ends_at else 1 if uneven else fold.groups
        blocks = self.blocks(self.config.block_m if whole_product else fold.rows, groups, fold.combiner)
        result = self.reduced(terms, blocks, dtype, self.grid().mask(whole_product, fold.ends_at))
        if len(blocks.shape) > 2:
            result = f"repeat({result}, {blocks.shape}, (BLOCK_M, {self.slots}))"
        if not uneven:
            return result
        by_row = self.blocks(1, self.slots, fold.combiner)
        return f"fold_uneven({self.whole(result)}, {identity(fold.combiner, dtype)}, {fold.groups}, {by_row})"

    def store(self, address: Index, pieces: list[Piece]) -> str:
        node, (rows, groups) = pieces[0].node, pieces[0].grain
        values = [self.statements.stored(piece.value, self.task.layouts[node].dtype) for piece in pieces]
        value = values[0] if len(values) == 1 else f"tl.interleave({', '.join(map(self.whole, values))})"
        if (rows, groups) == (1, 1) and (line := self.bulk_store(node, address, value, len(pieces))):
            return line
        # A reduction's result is repeated over its block. It is thinned out where blocks are regular, or else masked.
        thin_rows = math.gcd(rows, self.config.block_m) if rows < self.task.problem.m else 1
        thin_groups = math.gcd(groups, self.slots, self.step, self.segment.first)
        grid = self.grid(thin_rows, thin_groups, len(pieces))
        if thin_rows * thin_groups > 1:
            value = f"thin({value}, {thin_rows}, {thin_groups})"
        masks = [grid.rows_exist, grid.columns_exist]
        masks += [f"({grid.r} % {self.addresses.size(rows)} == 0)"] * (thin_rows < rows) if rows > 1 else []
        masks += [f"({grid.x} % {groups} == 0)"] * (thin_groups < groups)
        return f"store({self.addresses.element(node, address, grid)}, {value}, {' & '.join(masks)})"

    def bulk_store(self, node: int, address: Index, value: str, ways: int) -> str | None:
        """A store by the copy engine, if each slice of this output is a box in a tensor that it can see."""
        problem, segment, layout = self.task.problem, self.segment, self.task.layouts[node]
        rows, columns, width = address.along("row"), address.along("column"), ways * self.slots
        if not (self.bulk and rows and columns) or self.step < self.slots or segment.first % self.slots:
            return None
        pitch, batch = rows[0].stride, sum(problem.m // term.unit % term.size * term.stride for term in rows)
        plain = Index.of(0, [Term("row", 1, problem.m, pitch), Term("row", problem.m, problem.batches, batch)])
        extent, itemsize = Index(0, columns).last + 1, layout.dtype.itemsize
        # The copy engine clips a row only to a whole 16 bytes.
        jumps = [address.offset, extent, pitch, batch, *(term.stride for term in columns[1:])]
        if (
            plain.terms != rows
            or (columns[0].unit, columns[0].stride) != (1, 1)
            or (len(columns) > 1 and columns[0].size % width)
            or math.gcd(layout.misalignment, *(jump * itemsize for jump in jumps)) % ALIGNMENT
            or max(pitch, batch) * itemsize >= MAX_STRIDE_BYTES
            or extent > LARGEST_INT32
            or itemsize > 4
            or width > MAX_BOX
        ):
            return None
        start, value = (self.start, self.whole(value)) if ways == 1 else (f"{ways} * {self.start}", value)
        column = " + ".join(self.addresses.digit(start, t, ways * segment.count, True, False) for t in columns)
        axes = [(problem.batches, batch, 1, "batch")] * (problem.batches > 1)
        axes += [(problem.m, pitch, self.config.block_m, "row"), (extent, 1, width, column)]
        shape, strides, block, at = zip(*axes, strict=True)
        described = Descriptor(self.addresses.pointer(node, address.offset), shape, strides, block)
        name = self.parameters.descriptor(self.parameters.fresh("output"), described)
        return f"{name}.store([{', '.join(at)}], {f'tl.reshape({value}, {block})' if len(axes) > 2 else value})"

    def partial(self, spread: Spread) -> str:
        """Stores what this slice adds to a reduction that the last kernel finishes."""
        buffer, segment, m = self.buffers[spread.node], self.segment, self.task.problem.m
        chunks = buffer.writers[segment.first, spread]
        groups = self.slots if chunks.clipped else chunks.groups
        clips_rows = chunks.rows > 1 and spread.key.lowest_gap("row", self.task.problem.rows) % m == 0
        clips_groups = chunks.clipped and math.gcd(segment.first, segment.count, self.step) % self.slots
        terms, mask = list(map(self.statements.name, spread.terms)), self.grid().mask(clips_rows, clips_groups)
        value = self.reduced(terms, self.blocks(chunks.rows, groups, buffer.combiner), buffer.dtype, mask)
        value = f"tl.reshape({value}, {self.config.block_m // chunks.rows, self.slots // groups})"

        grid = self.grid(chunks.rows, groups)
        if chunks.clipped:  # the segment may start inside this slice
            grid = replace(grid, x=f"tl.maximum({grid.x}, 0)", columns_exist=f"({grid.x} < {self.count})")
        offset, wide = chunks.first * buffer.size + spread.key.offset, buffer.chunks * buffer.size > LARGEST_INT32
        pointer = self.addresses.scratch(list(self.buffers).index(spread.node), buffer.dtype, offset)
        place = [self.parameters.pointer(self.parameters.fresh("partials"), pointer, None)]
        place += self.addresses.offsets(spread.key, grid, wide=wide)
        stride = buffer.size
        for digit in chunks.digits:
            place.append(f"{self.digit(digit, grid)} * {self.addresses.stride(stride, wide)}")
            stride *= digit.size
        return f"store({' + '.join(place)}, {value}, {grid.mask(True, True)})"

    def digit(self, digit: Digit, grid: Grid) -> str:
        if digit.axis == "row":
            assert digit.period is not None
            return f"{grid.r} % {self.addresses.size(digit.period)} // {self.addresses.size(digit.unit)}"
        number = f"({grid.x} + {self.addresses.size(digit.lead)})" if digit.lead else grid.x
        return f"{number} % {digit.period} // {digit.unit}" if digit.period else f"{number} // {digit.unit}"


def _may_pair(even: Load | Piece, odd: Load | Piece) -> bool:
    if isinstance(even, Load) and isinstance(odd, Load):
        return even.node == odd.node is not None and (even.lookup, even.groups) == (odd.lookup, odd.groups)
    return (
        isinstance(even, Piece)
        and isinstance(odd, Piece)
        and even.node == odd.node
        and even.grain == odd.grain == (1, 1)
    )
