"""Arranges what the kernels compute for a set of values, or says which node stands in the way."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from gemmsmith._epilogue import columns as cutting
from gemmsmith._epilogue.columns import NO_PATTERN, ColumnMap, Piece, first_group
from gemmsmith._epilogue.elements import Elements, Load, Reduced, Seam, Unfusable
from gemmsmith._epilogue.index import Index, Irregular, Term, ravel, unravel
from gemmsmith._epilogue.reductions import Folder, Spread, check_even, spread
from gemmsmith._epilogue.scalar import Unsupported, Value, walk
from gemmsmith._epilogue.weave import woven
from gemmsmith._ir import Program
from gemmsmith._problem import Layout, Problem

Span = tuple[int, int]  # the first group, and how many


def loads(values: Iterable[Value]) -> list[Load]:
    return [value.source for value in walk(values) if isinstance(value.source, Load)]


@dataclass(frozen=True)
class Segment:
    """What is computed from groups `first` to `first + count`."""

    first: int
    count: int
    pieces: tuple[Piece, ...]
    spreads: tuple[Spread, ...]

    @property
    def values(self) -> list[Value]:
        return [*(piece.value for piece in self.pieces), *(term for part in self.spreads for term in part.terms)]


@dataclass(frozen=True)
class Arrangement:
    columns: ColumnMap
    segments: tuple[Segment, ...]
    finals: tuple[Piece, ...]  # the second kernel's, with each value seen as a single row


def arrange(
    program: Program, problem: Problem, memory: Mapping[int, Layout], wanted: Sequence[int], reduced: Collection[int]
) -> Arrangement:
    """Those of `wanted` that are in `reduced` are made of reductions' results, and not of `acc` itself."""
    elements, flat = Elements(program, memory, problem.rows, problem.n), Elements(program, memory, 1, problem.n)
    finals = {index: _cut(flat, index) for index in wanted if index in reduced}
    sources = {index: _reductions(found) for index, found in finals.items()}
    cuts = {index: _cut(elements, index) for index in wanted if index not in reduced}
    terms = {i: _cut(elements, program.nodes[i].args[0].node, i) for found in sources.values() for i in found}
    columns, fitted = _fit(elements, problem, [cuts, terms])
    folder = Folder(elements, columns if problem.pairs else None, problem.m)

    def span(piece: Piece) -> Span:
        return (first_group(piece.reads, piece.count, columns) or 0) if problem.pairs else 0, piece.count

    def resolved(values: Sequence[Value], piece: Piece) -> list[Value]:
        steps = (index.along("column") for index in piece.position)
        interleaved = any(term.unit == 1 < term.stride for digits in steps for term in digits)
        return folder.resolve(values, *span(piece), interleaved)

    pieces = [(span(p), replace(p, value=resolved([p.value], p)[0])) for found in fitted[0].values() for p in found]
    spreads: dict[int, dict[tuple[Span, Index], Spread]] = {}
    for index, found in fitted[1].items():
        joined = spreads[index] = {}
        for piece in found:
            try:
                part = spread(elements, index, piece)
            except Unsupported as error:
                raise Unfusable(str(error), index) from None
            earlier = joined.get((span(piece), part.key))
            joined[span(piece), part.key] = replace(
                part, terms=(*(earlier.terms if earlier else ()), *resolved(part.terms, piece))
            )

    for index in list(finals):
        for source in sources[index]:
            if done := _within_tile(folder, index, source, spreads[source], finals[index]):
                pieces += done
                del finals[index]
                break
    needed = dict.fromkeys(source for index in finals for source in sources[index])
    for source in needed:
        check_even(list(spreads[source].values()), problem.rows, math.prod(program.nodes[source].shape))
    parts = [(where, part) for source in needed for (where, _), part in spreads[source].items()]
    segments = tuple(
        Segment(*where, tuple(p for at, p in pieces if at == where), tuple(p for at, p in parts if at == where))
        for where in dict.fromkeys(where for where, _ in (*pieces, *parts))
    )
    if not problem.pairs:
        columns = ColumnMap(max([problem.n, *(segment.count for segment in segments)]), 1)
    return Arrangement(columns, segments, tuple(piece for found in finals.values() for piece in found))


def _cut(elements: Elements, index: int, blamed: int | None = None) -> list[Piece]:
    try:
        return cutting.pieces(elements, index)
    except Unfusable as unfusable:
        if unfusable.node is None:
            unfusable.node = index if blamed is None else blamed
        raise


def _reductions(pieces: Iterable[Piece]) -> list[int]:
    sources = (value.source for value in walk(piece.value for piece in pieces))
    return list(dict.fromkeys(source.node for source in sources if isinstance(source, Reduced)))


def _fit(
    elements: Elements, problem: Problem, cuts: list[dict[int, list[Piece]]]
) -> tuple[ColumnMap, list[dict[int, list[Piece]]]]:
    """The simplest column map that all pieces can follow. With no product there is nothing to follow."""
    if not problem.pairs:
        if any(node.kind == "reduce" for node in elements.program.nodes):
            cuts = [{index: cutting.evened(elements, found) for index, found in cut.items()} for cut in cuts]
        return ColumnMap(problem.n, 1), cuts
    misfits = []
    pieces = (piece for cut in cuts for found in cut.values() for piece in found)
    # A strip of a tile is loaded from one tensor.
    for columns in [ColumnMap(problem.n // 2, 2)] if problem.second_half else cutting.maps(pieces, problem.n):
        fitted: list[dict[int, list[Piece]]] = [{} for _ in cuts]
        failed = []
        for cut, done in zip(cuts, fitted, strict=True):
            for index, found in cut.items():
                try:
                    parts = [part for piece in found for part in cutting.fit(elements, piece, columns)]
                    done[index] = woven(elements, parts, columns)
                except Unfusable:
                    failed.append(index)
        if not failed:
            return columns, fitted
        if 0 not in failed:
            misfits.append(failed)
    fewest = min(misfits, key=len)
    raise Unfusable(NO_PATTERN, max(fewest))


def _within_tile(
    folder: Folder, index: int, source: int, spreads: Mapping[tuple[Span, Index], Spread], flat: Sequence[Piece]
) -> list[tuple[Span, Piece]] | None:
    """A value that is elementwise in a local reduction, as pieces that the first kernel can finish and store."""
    elements = folder.elements
    shape, size = elements.program.nodes[index].shape, math.prod(elements.program.nodes[source].shape)
    if math.prod(shape) != size or size != sum(math.prod(term.size for term in key.terms) for _, key in spreads):
        return None
    try:
        with folder.trying():
            return list(_coarse_pieces(folder, index, spreads, _order(elements, source, flat)))
    except (Irregular, Seam, Unfusable):
        return None


def _order(elements: Elements, source: int, flat: Sequence[Piece]) -> tuple[Term, ...]:
    """The digits of a value's elements, each with its stride in the reduction. They differ where it is transposed."""
    shape = elements.program.nodes[source].shape
    sources = (value.source for value in walk(piece.value for piece in flat))
    keys = {ravel(one.position, shape) for one in sources if isinstance(one, Reduced) and one.node == source}
    whole = Index.counting("column", math.prod(shape))
    return (
        keys.pop().terms if len(flat) == len(keys) == 1 and next(iter(keys)).image() == whole.image() else whole.terms
    )


def _coarse_pieces(
    folder: Folder, index: int, spreads: Iterable[tuple[Span, Index]], order: Sequence[Term]
) -> Iterator[tuple[Span, Piece]]:
    elements = folder.elements
    for (first, count), key in spreads:
        grain = key.lowest_gap("row", elements.rows), key.lowest_gap("column", count)
        if math.prod(grain) * math.prod(term.size for term in key.terms) != elements.rows * count:
            raise Irregular
        if grain[0] == folder.rows_of_one > 1:  # a block of all rows would be a new kernel for each row count
            raise Irregular
        place = sum((divmod(divmod(key, term.stride)[0], term.size)[1] * term.unit for term in order), Index())
        position = unravel(place, elements.program.nodes[index].shape)
        (value,) = folder.resolve([elements.at(index, position)], first, count)
        yield (first, count), Piece(index, count, position, value, grain)
