"""Finds which columns of `acc` meet, and cuts each stored value into pieces that follow that one pattern."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from gemmsmith._epilogue.elements import Elements, Product, Seam, Unfusable
from gemmsmith._epilogue.index import Index, Irregular, unravel
from gemmsmith._epilogue.scalar import Value, walk

MAX_PARTS = 8
MAX_PIECES = 32  # of one stored value
NO_PATTERN = "its columns meet in no one pattern that a tile can hold"


@dataclass(frozen=True)
class ColumnMap:
    """`acc`'s columns come in runs, dealt in turn to `parts` parts. The parts' j-th columns meet, as *group* j.

    A chunked gate has two runs in all, an interleaved one has runs of 1, and RoPE has runs of half a head.
    """

    run: int
    parts: int

    def spread(self, count: int) -> Index:
        """The first part's column, for each of `count` groups from the start of a run."""
        groups = Index.counting("column", count)
        runs, within = divmod(groups, self.run)
        return runs * (self.run * self.parts) + within

    def locate(self, column: int) -> tuple[int, int]:
        """A column's group and part."""
        runs, within = divmod(column, self.run)
        return runs // self.parts * self.run + within, runs % self.parts


@dataclass(frozen=True)
class Piece:
    """`count` columns of a value, seen as rows like `acc`'s. Its indices number those columns from 0."""

    node: int
    count: int
    column: Index  # in the value
    position: tuple[Index, ...]  # the same, in the value's own shape
    value: Value

    @cached_property
    def reads(self) -> list[Index]:
        """The columns of `acc` that it is made of."""
        return [value.source.column for value in walk([self.value]) if isinstance(value.source, Product)]

    def first_group(self, columns: ColumnMap) -> int | None:
        """The group of its first column, if each of its columns reads the next group and nothing else."""
        try:
            terms = columns.spread(self.count).terms
        except Irregular:
            return None
        firsts = {columns.locate(read.offset)[0] for read in self.reads} or {0}
        if len(firsts) > 1 or any(read.terms != terms for read in self.reads):
            return None
        (first,) = firsts
        return first if first % columns.run + min(self.count, columns.run) <= columns.run else None


class Cutter:
    """Cuts the values of one program."""

    def __init__(self, elements: Elements, rows: int, columns: int) -> None:
        self.elements, self.rows, self.columns = elements, rows, columns

    def pieces(self, node: int) -> list[Piece]:
        """The value, cut at the seams of any `cat`."""
        width, left_over = divmod(math.prod(self.elements.program.nodes[node].shape), self.rows)
        if left_over or not width:
            raise Unfusable("it does not keep the product's rows")
        return _at_most(self._evaluate(node, width, Index.counting("column", width)))

    def maps(self, pieces: list[Piece]) -> list[ColumnMap]:
        """The patterns worth trying for these pieces, simplest first."""
        found = [ColumnMap(self.columns, 1)]
        for piece in pieces:
            if not piece.reads:
                continue
            first = piece.reads[0]
            apart = math.gcd(*(read.offset - first.offset for read in piece.reads))
            if first.terms and first.terms[-1].stride > 1:
                run, period = first.terms[-1].unit, first.terms[-1].stride
            else:
                run, period = math.gcd(apart, self.columns), self.columns
            if period % run == 0 and self.columns % period == 0 and period // run <= MAX_PARTS:
                found.append(ColumnMap(run, period // run))
        return list(dict.fromkeys(found))

    def fit(self, piece: Piece, columns: ColumnMap) -> list[Piece]:
        """The piece, cut further until each part of it follows the map."""
        return _at_most(self._fit(piece, columns))

    def _fit(self, piece: Piece, columns: ColumnMap) -> Iterator[Piece]:
        groups, period = self.columns // columns.parts, columns.run * columns.parts
        if piece.first_group(columns) is not None and piece.count <= groups:
            yield piece
            return
        if len(piece.reads) > 1 or any(
            read.terms != Index.counting("column", piece.count).terms for read in piece.reads
        ):
            raise Unfusable(NO_PATTERN)
        start = piece.reads[0].offset if piece.reads else 0
        if start % period or piece.count < period:
            spans = _cut(piece.count, columns.run - start % columns.run)
        elif piece.count % period:
            spans = _cut(piece.count, piece.count - piece.count % period)
        elif columns.parts > 1:
            spans = _deal(piece.count, columns)
        else:
            spans = _cut(piece.count, groups)
        for part in self._divide(piece.node, piece.column, spans):
            yield from self._fit(part, columns)

    def _evaluate(self, node: int, count: int, column: Index) -> Iterator[Piece]:
        shape, rows = self.elements.program.nodes[node].shape, Index.counting("row", self.rows)
        try:
            position = unravel(rows * (math.prod(shape) // self.rows) + column, shape)
            value = self.elements.at(node, position, rows, self.columns)
        except Irregular:
            raise Unfusable("it does not keep the product's rows") from None
        except Seam as seam:
            _, unit, size, _ = seam.digit
            if unit * size == count:
                spans = _cut(count, seam.at * unit)
            else:
                common = math.gcd(seam.at, size)
                spans = _deal(count, ColumnMap(unit * common, size // common))
        else:
            yield Piece(node, count, column, position, value)
            return
        yield from self._divide(node, column, spans)

    def _divide(self, node: int, column: Index, spans: list[tuple[int, Index]]) -> Iterator[Piece]:
        for count, span in spans:
            try:
                within = column.at_columns(span)
            except Irregular:
                raise Unfusable(NO_PATTERN) from None
            yield from self._evaluate(node, count, within)


def _cut(count: int, at: int) -> list[tuple[int, Index]]:
    return [(at, Index.counting("column", at)), (count - at, Index.counting("column", count - at) + at)]


def _deal(count: int, columns: ColumnMap) -> list[tuple[int, Index]]:
    if columns.parts > MAX_PARTS:
        raise Unfusable(NO_PATTERN)
    each = count // columns.parts
    return [(each, columns.spread(each) + part * columns.run) for part in range(columns.parts)]


def _at_most(pieces: Iterator[Piece]) -> list[Piece]:
    found = []
    for piece in pieces:
        found.append(piece)
        if len(found) > MAX_PIECES:
            raise Unfusable(f"it is joined from more than {MAX_PIECES} pieces")
    return found
