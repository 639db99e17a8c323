"""Places reductions in a kernel: whole within a tile, or as partial results that a second kernel folds."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from gemmsmith._epilogue.columns import MAX_PARTS, ColumnMap, Piece, first_group, reads
from gemmsmith._epilogue.elements import Elements, Reduced, Seam, Unfusable
from gemmsmith._epilogue.index import Index, Irregular, ravel, unravel
from gemmsmith._epilogue.reducers import COMBINERS, Combiner
from gemmsmith._epilogue.scalar import FOLD, Unsupported, Value, walk

TILE_COLUMNS, TILE_ROWS = 256, 128  # the most that can meet within a kernel
SPANS_TILES = "it feeds back a reduction that no tile holds whole"


@dataclass(frozen=True)
class Fold:
    """The source of a FOLD value: its operands, combined over aligned blocks of `rows` by `groups`."""

    combiner: Combiner
    rows: int
    groups: int
    ends_at: int = 0  # where not 0, its one block of groups is unaligned, and a tile must reach from group 0 to here

    def fits(self, width: int) -> bool:
        """Whether tiles of so many groups hold every block whole."""
        return self.ends_at <= width if self.ends_at else width % self.groups == 0


@dataclass(frozen=True)
class Spread:
    """Terms of a "reduce" node that is finished later. Those at each row and group go to its element `key`."""

    node: int
    count: int
    key: Index
    terms: tuple[Value, ...]


def folds(values: Iterable[Value]) -> list[Value]:
    return [value for value in walk(values) if value.op is FOLD]


class Folder:
    """Turns the reductions that pieces read into folds within the tile."""

    def __init__(self, elements: Elements, columns: ColumnMap | None, rows_of_one: int) -> None:
        """`columns` is None where there is no product, and `rows_of_one` is the rows in one product of the batch."""
        self.elements, self.columns, self.rows_of_one = elements, columns, rows_of_one
        self.widths = list(range(16, TILE_COLUMNS // (columns.parts if columns else 1) + 1, 16))
        self._rebuilt: dict[tuple[int, int], dict[Value, Value]] = {}

    def resolve(self, values: Sequence[Value], first: int, count: int, interleaved: bool = False) -> list[Value]:
        """The values, as computed for `count` groups from `first`, with no `Reduced` left in them."""
        rebuilt = self._rebuilt.setdefault((first, count), {})
        for value in walk(values):
            if value in rebuilt:
                continue
            if isinstance(value.source, Reduced):
                rebuilt[value] = self._fold(value, value.source, first, count, interleaved)
            else:
                args = tuple(rebuilt[operand] for operand in value.args)
                rebuilt[value] = value if args == value.args else replace(value, args=args)
        return [rebuilt[value] for value in values]

    @contextmanager
    def trying(self) -> Iterator[None]:
        """Forgets what was resolved inside, and what that asked of the tile's width, if it fails."""
        before = self.widths, {span: dict(rebuilt) for span, rebuilt in self._rebuilt.items()}
        try:
            yield
        except Exception:
            self.widths, self._rebuilt = before
            raise

    def _fold(self, leaf: Value, reduced: Reduced, first: int, count: int, interleaved: bool) -> Value:
        """The terms lie along whatever digits of the row and group the position leaves out."""
        nodes = self.elements.program.nodes
        node = nodes[reduced.node]
        source, reducer, dims = node.args[:3]
        sizes = [nodes[source.node].shape[dim] for dim in dims]
        key = ravel(reduced.position, node.shape)
        free_rows, free_groups = key.lowest_gap("row", self.elements.rows), key.lowest_gap("column", count)
        for rows, groups in dict.fromkeys([(free_rows, free_groups), (1, free_groups), (free_rows, 1)]):
            parts, left_over = divmod(math.prod(sizes), rows * groups)
            unaligned = groups == count > 1 and (first % groups or groups % 16)
            fold = Fold(COMBINERS[reducer], rows, groups, first + count if unaligned else 0)
            widths = [width for width in self.widths if fold.fits(width)]
            if (
                left_over
                or parts > MAX_PARTS
                or not widths
                or not self._holds(rows)
                or (first % groups and not unaligned)
            ):
                continue
            for places in _places(rows, groups, parts, interleaved):
                try:
                    terms = [self._term(reduced, dims, unravel(place, sizes)) for place in places]
                except (Irregular, Seam, Unfusable, Unsupported):
                    continue
                if not (self.columns and reads(terms)) or first_group(reads(terms), count, self.columns) == first:
                    self.widths = widths
                    return Value(
                        FOLD, tuple(self.resolve(terms, first, count, interleaved)), leaf.dtype, fold, node.line
                    )
        raise Unfusable(SPANS_TILES, reduced.node)

    def _term(self, reduced: Reduced, dims: Sequence[int], along: Sequence[Index]) -> Value:
        chosen = dict(zip(dims, along, strict=True))
        return self.elements.term(reduced.node, tuple(chosen.get(d, at) for d, at in enumerate(reduced.position)))

    def _holds(self, rows: int) -> bool:
        """Blocks of rows tile a product by halves, or there is only one."""
        return rows <= TILE_ROWS and (rows == self.rows_of_one or self.rows_of_one % rows == TILE_ROWS % rows == 0)


def _places(rows: int, groups: int, parts: int, interleaved: bool) -> Iterator[list[Index]]:
    """The ways in which a block's terms may be numbered, with each part's columns together or apart."""
    row, group = Index.counting("row", rows) * (groups * parts), Index.counting("column", groups)
    for alternating in (interleaved, not interleaved) if parts > 1 else (False,):
        yield [row + (group * parts + part if alternating else group + part * groups) for part in range(parts)]


def spread(elements: Elements, index: int, piece: Piece) -> Spread:
    """What a piece of its operand gives to a "reduce" node."""
    node = elements.program.nodes[index]
    kept = [Index() if dim in node.args[2] else at for dim, at in enumerate(piece.position)]
    try:
        return Spread(index, piece.count, ravel(kept, node.shape), (elements.term(index, piece.position, piece.value),))
    except (Irregular, Seam):
        raise Unfusable("its ids do not follow the product's rows", index) from None


def check_even(spreads: Sequence[Spread], rows: int, size: int) -> None:
    """Each of a result's `size` elements must get as many partial results as any other."""
    shares: dict[Index, Counter[object]] = {}
    for part in spreads:
        gaps = (*part.key.gaps("row", rows), *part.key.gaps("column", part.count))
        shares.setdefault(part.key.image(), Counter())[gaps] += 1
    covered = sum(math.prod(term.size for term in image.terms) for image in shares)
    first, *others = shares.values()
    if covered != size or any(other != first for other in others):
        raise Unfusable("its groups are not alike across the seams of a cat", spreads[0].node)
