"""Finds which columns of `acc` meet, and cuts each stored value into pieces that follow that one pattern."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from gemmsmith._epilogue.elements import Elements, Product, Seam, Unfusable
from gemmsmith._epilogue.index import Index, Irregular, ravel, unravel
from gemmsmith._epilogue.scalar import Value, walk

MAX_PARTS = 16
MAX_PIECES = 32  # of one stored value
NO_PATTERN = "its columns meet in no one pattern that a tile can hold"
NO_ROWS = "it does not keep the product's rows"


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
    position: tuple[Index, ...]
    value: Value
    grain: tuple[int, int] = (1, 1)  # a reduction's result is one element for so many rows and groups

    @cached_property
    def reads(self) -> list[Index]:
        return reads([self.value])


def reads(values: Iterable[Value]) -> list[Index]:
    """The columns of `acc` that values are made of."""
    return [value.source.column for value in walk(values) if isinstance(value.source, Product)]


def first_group(columns_read: Sequence[Index], count: int, columns: ColumnMap) -> int | None:
    """The group that the first of `count` columns reads, if each reads the next group and nothing else."""
    try:
        terms = columns.spread(count).terms
    except Irregular:
        return None
    firsts = {columns.locate(read.offset)[0] for read in columns_read} or {0}
    if len(firsts) > 1 or any(read.terms != terms for read in columns_read):
        return None
    (first,) = firsts
    return first if first % columns.run + min(count, columns.run) <= columns.run else None


def pieces(elements: Elements, node: int) -> list[Piece]:
    """A value, cut at the seams of any `cat`."""
    shape, rows = elements.program.nodes[node].shape, elements.rows
    width, left_over = divmod(math.prod(shape), rows)
    failures = []
    for order in _orders(shape, rows) if width and not left_over else ():
        try:
            ordered = unravel(
                Index.counting("row", rows) * width + Index.counting("column", width), [shape[d] for d in order]
            )
            return _at_most(_evaluate(elements, node, width, tuple(ordered[order.index(d)] for d in range(len(shape)))))
        except Irregular:
            continue
        except Unfusable as unfusable:
            failures.append(unfusable)
    raise failures[0] if failures else Unfusable(NO_ROWS)


def _orders(shape: Sequence[int], rows: int) -> Iterator[tuple[int, ...]]:
    """Orders of the axes that may put the rows first, as [B, H, T, D] needs B and T."""
    axes = [axis for axis, size in enumerate(shape) if size > 1]
    leading = (chosen for count in (1, 2) for chosen in itertools.permutations(axes, count))
    fronts = [(), *(chosen for chosen in leading if math.prod(shape[axis] for axis in chosen) == rows)]
    orders = [(*front, *(axis for axis in range(len(shape)) if axis not in front)) for front in fronts]
    # One that already starts with whole axes of rows is right more often than one that splits an axis.
    return iter(dict.fromkeys(sorted(orders, key=lambda order: rows not in _running_products(shape, order))))


def _running_products(shape: Sequence[int], order: Sequence[int]) -> Iterator[int]:
    return itertools.accumulate((shape[axis] for axis in order), lambda x, y: x * y, initial=1)


def maps(found: Iterable[Piece], columns: int) -> list[ColumnMap]:
    """The patterns worth trying for these pieces, simplest first."""
    tried = [ColumnMap(columns, 1)]
    for piece in found:
        if not piece.reads:
            continue
        first = piece.reads[0]
        apart = math.gcd(*(read.offset - first.offset for read in piece.reads))
        if first.terms and first.terms[-1].stride > 1:
            run, period = first.terms[-1].unit, first.terms[-1].stride
        else:
            run, period = math.gcd(apart, columns), columns
        within = [(term.unit, term.stride) for term in first.terms[:-1] if term.stride > term.unit]
        for size, span in [*within, (run, period)]:
            if span % size == 0 and columns % span == 0 and span // size <= MAX_PARTS:
                tried.append(ColumnMap(size, span // size))
    return list(dict.fromkeys(tried))


def fit(elements: Elements, piece: Piece, columns: ColumnMap) -> list[Piece]:
    """The piece, cut further until each part of it follows the map, or does so but for groups that it skips."""
    return _at_most(_fit(elements, piece, columns))


def _fit(elements: Elements, piece: Piece, columns: ColumnMap) -> Iterator[Piece]:
    groups, period = elements.columns // columns.parts, columns.run * columns.parts
    if first_group(piece.reads, piece.count, columns) is not None and piece.count <= groups:
        yield piece
        return
    plain = Index.counting("column", piece.count)
    read = piece.reads[0] if piece.reads else plain
    if _skips(piece, columns):
        yield piece
        return
    if len(read.terms) > 1 and read.terms[0].size > columns.run and read.terms[0].size % columns.run == 0:
        runs = read.terms[0].size // columns.run
        spans = _deal(piece.count, ColumnMap(columns.run, runs if runs % columns.parts else columns.parts))
    elif any(other.terms != plain.terms for other in piece.reads):
        raise Unfusable(NO_PATTERN)
    elif len(piece.reads) > 1:
        if (rest := columns.run - read.offset % columns.run) >= piece.count or period < elements.columns:
            raise Unfusable(NO_PATTERN)
        spans = _cut(piece.count, rest)
    elif read.offset % period or piece.count < period:
        spans = _cut(piece.count, columns.run - read.offset % columns.run)
    elif piece.count % period:
        spans = _cut(piece.count, piece.count - piece.count % period)
    elif columns.parts > 1:
        spans = _deal(piece.count, columns)
    else:
        spans = _cut(piece.count, groups)
    for part in _divide(elements, piece.node, piece.position, spans):
        yield from _fit(elements, part, columns)


def evened(elements: Elements, found: Sequence[Piece]) -> list[Piece]:
    """Pieces that take turns within a head, cut to one width, so that a reduction over the head sees them alike."""
    places = [ravel(piece.position, elements.program.nodes[piece.node].shape).along("column") for piece in found]
    even = []
    for piece, terms in zip(found, places, strict=True):
        if len(terms) < 2:
            even.append(piece)
            continue
        width = math.gcd(*(other[-1].unit for other in places if len(other) > 1 and other[-1][2:] == terms[-1][2:]))
        parts = terms[-1].unit // width
        spans = _deal(piece.count, ColumnMap(width, parts)) if 1 < parts <= MAX_PARTS else []
        even += _divide(elements, piece.node, piece.position, spans) if spans else [piece]
    return even


def _skips(piece: Piece, columns: ColumnMap) -> bool:
    """Whether the piece reads a stretch of several runs of groups, and then the like at even distances."""
    if not piece.reads or not piece.reads[0].terms or any(read.terms != piece.reads[0].terms for read in piece.reads):
        return False
    size, stride = piece.reads[0].terms[-1].unit, piece.reads[0].terms[-1].stride
    stretches = [Index(read.offset, read.terms[:-1]) for read in piece.reads]
    is_sparse = size > columns.run and stride > size * columns.parts and stride % (columns.run * columns.parts) == 0
    return is_sparse and first_group(stretches, size, columns) is not None


def _evaluate(elements: Elements, node: int, count: int, position: tuple[Index, ...]) -> Iterator[Piece]:
    try:
        value = elements.at(node, position)
    except Seam as seam:
        _, unit, size, _ = seam.digit
        if unit * size == count:
            spans = _cut(count, seam.at * unit)
        else:
            common = math.gcd(seam.at, size)
            spans = _deal(count, ColumnMap(unit * common, size // common))
    else:
        piece = Piece(node, count, position, value)
        gaps = [set(read.gaps("column", count)) for read in piece.reads]
        # Columns that repeat one another, as after `expand`, are each stored from the group that they show.
        if not gaps or not (repeats := set.intersection(*gaps)):
            yield piece
            return
        spans = _deal(count, ColumnMap(*min(repeats)))
    yield from _divide(elements, node, position, spans)


def _divide(
    elements: Elements, node: int, position: Sequence[Index], spans: list[tuple[int, Index]]
) -> Iterator[Piece]:
    for count, span in spans:
        try:
            within = tuple(index.at_columns(span) for index in position)
        except Irregular:
            raise Unfusable(NO_PATTERN) from None
        yield from _evaluate(elements, node, count, within)


def _cut(count: int, at: int) -> list[tuple[int, Index]]:
    return [(at, Index.counting("column", at)), (count - at, Index.counting("column", count - at) + at)]


def _deal(count: int, columns: ColumnMap) -> list[tuple[int, Index]]:
    if columns.parts > MAX_PARTS:
        raise Unfusable(NO_PATTERN)
    each = count // columns.parts
    return [(each, columns.spread(each) + part * columns.run) for part in range(columns.parts)]


def _at_most(parts: Iterator[Piece]) -> list[Piece]:
    found = []
    for piece in parts:
        found.append(piece)
        if len(found) > MAX_PIECES:
            raise Unfusable(f"it is joined from more than {MAX_PIECES} pieces")
    return found
