"""Joins pieces that take turns along the groups, as the rotated and the plain part of each head do.

A kernel computes a value over one unbroken range of groups. So it computes every turn's expression at every group, and
a `select` keeps the one whose turn it is.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

from gemmsmith._epilogue.columns import NO_PATTERN, ColumnMap, Piece, first_group
from gemmsmith._epilogue.elements import Elements, Load, Product, Reduced, Unfusable
from gemmsmith._epilogue.index import Index, Irregular, Term, ravel, unravel
from gemmsmith._epilogue.scalar import Value, cast, select, walk

MAX_TURNS = 16


@dataclass(frozen=True)
class _Turn:
    """A piece's share of the groups: `size` of them from `start`, in each of `repeats` periods from group `base`."""

    base: int
    period: int
    repeats: int
    start: int
    size: int

    def repeated(self, index: Index) -> Index:
        """An index of the piece, for all the groups. Out of turn it stays among the elements that the piece reads."""
        digits = [Term("column", 1, self.size, 1), Term("column", self.period, self.repeats, self.size)]
        return index.at_columns(Index.of(0, digits))

    def continued(self, index: Index) -> Index:
        """The same in its turn. Out of turn it runs on at the same pace."""
        index = self.repeated(index)
        pace = sum(term.size * term.stride for term in index.along("column") if term.unit * term.size == self.size)
        return index + Index.of(
            -pace * (self.start // self.size), [Term("column", self.size, self.period // self.size, pace)]
        )


def woven(elements: Elements, pieces: Sequence[Piece], columns: ColumnMap) -> list[Piece]:
    """Pieces of one value, with those that skip groups joined into ones that do not."""
    whole = [piece for piece in pieces if first_group(piece.reads, piece.count, columns) is not None]
    sparse = [piece for piece in pieces if first_group(piece.reads, piece.count, columns) is None]
    try:
        families: dict[Hashable, list[tuple[_Turn, Piece]]] = {}
        for turn, piece in _turns(sparse, columns):
            place = turn.continued(ravel(piece.position, elements.program.nodes[piece.node].shape))
            families.setdefault((turn.base, turn.period, turn.repeats, place), []).append((turn, piece))
        shared: dict[Hashable, Value] = {}
        return [*whole, *(_joined(elements, family, columns, shared) for family in families.values())]
    except Irregular:
        raise Unfusable(NO_PATTERN) from None


def _turns(pieces: Sequence[Piece], columns: ColumnMap) -> list[tuple[_Turn, Piece]]:
    found: list[tuple[_Turn, Piece]] = []
    for piece in sorted(pieces, key=lambda piece: columns.locate(piece.reads[0].offset)[0]):
        _, size, repeats, stride = piece.reads[0].terms[-1]
        first, period = columns.locate(piece.reads[0].offset)[0], stride // columns.parts
        base = found[-1][0].base if found and first - found[-1][0].base < period else first
        if period % size or (first - base) % size or period > MAX_TURNS * size or size * repeats != piece.count:
            raise Irregular
        found.append((_Turn(base, period, repeats, first - base, size), piece))
    return found


def _joined(
    elements: Elements, family: Sequence[tuple[_Turn, Piece]], columns: ColumnMap, shared: dict[Hashable, Value]
) -> Piece:
    last, piece = family[-1]
    if [0, *(turn.start + turn.size for turn, _ in family)] != [*(turn.start for turn, _ in family), last.period]:
        raise Irregular
    within = elements.counted(piece.node, Index.counting("column", last.period))
    value = later = _everywhere(elements, last, piece.value, shared)
    for turn, earlier in reversed(family[:-1]):
        own = _everywhere(elements, turn, earlier.value, shared)
        if own is not later:
            value, later = select(within < turn.start + turn.size, own, value), own
    shape = elements.program.nodes[piece.node].shape
    position = unravel(last.continued(ravel(piece.position, shape)), shape)
    joined = Piece(piece.node, last.period * last.repeats, position, cast(value, piece.value.dtype))
    if first_group(joined.reads, joined.count, columns) != last.base:
        raise Irregular
    return joined


def _everywhere(elements: Elements, turn: _Turn, result: Value, shared: dict[Hashable, Value]) -> Value:
    """A piece's expression for all the groups. What turns have in common is in `shared`, and is computed once."""
    moved: dict[Value, Value] = {}
    for value in walk([result]):
        source = value.source
        if isinstance(source, Product):
            moved[value] = elements.leaf(Product(turn.continued(source.column)), value.dtype)
        elif isinstance(source, Load):
            moved[value] = elements.leaf(replace(source, address=_address(elements, turn, source)), value.dtype)
        elif isinstance(source, Reduced):
            position = tuple(map(turn.repeated, source.position))
            moved[value] = elements.leaf(replace(source, position=position), value.dtype)
        else:
            args = tuple(moved[operand] for operand in value.args)
            key = value.op, args, value.dtype, repr(source)  # -0.0 equals 0.0
            moved[value] = shared.setdefault(key, replace(value, args=args) if args else value)
    return moved[result]


def _address(elements: Elements, turn: _Turn, load: Load) -> Index:
    """A capture that spans all turns, as a bias does, is read once for them all. No read may leave its tensor."""
    repeated, continued = turn.repeated(load.address), turn.continued(load.address)
    if load.node is None or load.lookup or load.groups or len(continued.terms) >= len(repeated.terms):
        return repeated
    sides = zip(elements.program.nodes[load.node].shape, elements.memory[load.node].strides, strict=True)
    is_inside = continued.offset >= 0 and continued.last <= sum((size - 1) * stride for size, stride in sides)
    return continued if is_inside else repeated
