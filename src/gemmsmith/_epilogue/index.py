"""Positions in a tensor, as sums of the digits of a row number and a column number."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

Axis = str  # "row", "column", or a name for the ids that pick rows of a table


class Irregular(Exception):
    """The position is no sum of digits."""


class Term(NamedTuple):
    """`(number // unit % size) * stride`, where the number is that of the row or the column."""

    axis: Axis
    unit: int
    size: int
    stride: int


@dataclass(frozen=True)
class Index:
    """`offset` plus the terms. Equal positions compare equal, since neighbouring digits are always joined."""

    offset: int = 0
    terms: tuple[Term, ...] = ()

    @staticmethod
    def of(offset: int, terms: Iterable[Term]) -> Index:
        joined: list[Term] = []
        for term in sorted([term for term in terms if term.size > 1 and term.stride]):
            last = joined[-1] if joined else None
            if last and (last.axis, last.unit * last.size, last.stride * last.size) == (*term[:2], term.stride):
                joined[-1] = last._replace(size=last.size * term.size)
            else:
                joined.append(term)
        return Index(offset, tuple(joined))

    @staticmethod
    def counting(axis: Axis, count: int) -> Index:
        """The row or column number itself, below `count`."""
        return Index.of(0, [Term(axis, 1, count, 1)])

    def __add__(self, other: Index | int) -> Index:
        if isinstance(other, int):
            return Index(self.offset + other, self.terms)
        join = Index.of if self.terms and other.terms else Index
        return join(self.offset + other.offset, self.terms + other.terms)

    def __mul__(self, factor: int) -> Index:
        scaled = [Term(axis, unit, size, stride * factor) for axis, unit, size, stride in self.terms if factor]
        return Index(self.offset * factor, tuple(scaled))  # digits that were apart stay apart

    def __divmod__(self, divisor: int) -> tuple[Index, Index]:
        high, low = [], []
        for axis, unit, size, stride in self.terms:
            if stride % divisor == 0:
                high.append(Term(axis, unit, size, stride // divisor))
            elif divisor % stride == 0 and size % (base := divisor // stride) == 0:
                high.append(Term(axis, unit * base, size // base, 1))
                low.append(Term(axis, unit, base, stride))
            else:
                low.append(Term(axis, unit, size, stride))
        remainder = Index.of(self.offset % divisor, low)
        if remainder.last >= divisor:
            raise Irregular
        return Index.of(self.offset // divisor, high), remainder

    @property
    def last(self) -> int:
        """The largest value. The smallest is `offset`."""
        return self.offset + sum((term.size - 1) * term.stride for term in self.terms)

    def along(self, axis: Axis) -> tuple[Term, ...]:
        return tuple(term for term in self.terms if term.axis == axis)

    def gaps(self, axis: Axis, count: int) -> list[tuple[int, int]]:
        """The unit and size of each digit, of a number below `count`, that the position does not depend on."""
        starts = [1, *(term.unit * term.size for term in self.along(axis))]
        ends = [*(term.unit for term in self.along(axis)), count]
        return [(start, end // start) for start, end in zip(starts, ends, strict=True) if end > start]

    def lowest_gap(self, axis: Axis, count: int) -> int:
        """How many neighbouring rows, or columns, share each position."""
        return next((size for unit, size in self.gaps(axis, count) if unit == 1), 1)

    def image(self) -> Index:
        """Equal for indices that reach the same set of positions."""
        return Index.of(self.offset, (Term("", term.stride, term.size, term.stride) for term in self.terms))

    def at_columns(self, columns: Index) -> Index:
        """The same position, with `columns` in place of the column number."""
        result = Index(self.offset, self.along("row"))
        for _, unit, size, stride in self.along("column"):
            result += divmod(divmod(columns, unit)[0], size)[1] * stride
        return result


def dot(position: Sequence[Index], strides: Sequence[int]) -> Index:
    return sum((index * stride for index, stride in zip(position, strides, strict=True)), Index())


def ravel(position: Sequence[Index], shape: Sequence[int]) -> Index:
    """The row-major number of an element."""
    flat = Index()
    for index, size in zip(position, shape, strict=True):
        flat = flat * size + index
    return flat


def unravel(flat: Index, shape: Sequence[int]) -> tuple[Index, ...]:
    position = []
    for size in reversed(shape):
        flat, index = divmod(flat, size)
        position.append(index)
    return tuple(reversed(position))
