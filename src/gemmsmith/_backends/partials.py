"""Lays out the partial results of reductions that span tiles. Each reduction has a buffer of [chunks, its size]."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch

from gemmsmith._epilogue.index import Index
from gemmsmith._epilogue.plan import Plan
from gemmsmith._epilogue.reducers import COMBINERS, Combiner, state_dtype
from gemmsmith._epilogue.reductions import Spread
from gemmsmith._problem import Problem


@dataclass(frozen=True)
class Digit:
    """One digit of a chunk's number: `(number + lead) % period // unit`, which stays below `size`."""

    axis: str
    lead: int
    period: int | None
    unit: int
    size: int


@dataclass(frozen=True)
class Chunks:
    """A spread is combined in blocks of `rows` by `groups`. Each block's result goes to a chunk from `first` on."""

    rows: int
    groups: int
    clipped: bool
    digits: tuple[Digit, ...]  # lowest first
    first: int


@dataclass(frozen=True)
class Buffer:
    combiner: Combiner
    dtype: torch.dtype
    size: int
    chunks: int
    writers: dict[tuple[int, Spread], Chunks]  # by the segment's first group

    @property
    def bytes(self) -> int:
        return self.chunks * self.size * self.dtype.itemsize


def buffers(plan: Plan, problem: Problem, block_rows: int, tile_groups: int, step_groups: int) -> dict[int, Buffer]:
    """By "reduce" node. A kernel combines up to `block_rows` by `tile_groups` terms, `step_groups` at a time."""
    by_node: dict[int, list[tuple[int, Spread]]] = {}
    for segment in plan.segments:
        for spread in segment.spreads:
            by_node.setdefault(spread.node, []).append((segment.first, spread))
    made = {}
    for index, spreads in by_node.items():
        node = plan.program.nodes[index]
        # Spreads that reach different elements must make equal numbers of chunks, wherever they start.
        taken: dict[Index, int] = {spread.key.image(): 0 for _, spread in spreads}
        aligned = math.gcd(tile_groups, *(first for first, _ in spreads))
        writers = {}
        for first, spread in spreads:
            rows, by_rows = _rows(problem, block_rows, spread)
            clipped = spread.count == spread.key.lowest_gap("column", spread.count) > 1
            clipped &= len(taken) == 1 or aligned == tile_groups
            if clipped:
                lead = first % tile_groups
                groups, by_groups = (
                    tile_groups,
                    [Digit("column", lead, None, tile_groups, -(-(lead + spread.count) // tile_groups))],
                )
            else:
                groups = math.gcd(spread.key.lowest_gap("column", spread.count), aligned)
                groups = groups if groups % step_groups == 0 else math.gcd(groups, step_groups)
                by_groups = _digits("column", spread.key.gaps("column", spread.count), groups)
            digits = (*by_groups, *by_rows)
            writers[first, spread] = Chunks(rows, groups, clipped, digits, taken[spread.key.image()])
            taken[spread.key.image()] += math.prod(digit.size for digit in digits)
        (chunks,) = set(taken.values())
        made[index] = Buffer(COMBINERS[node.args[1]], state_dtype(node), math.prod(node.shape), chunks, writers)
    return made


def _rows(problem: Problem, block_rows: int, spread: Spread) -> tuple[int, list[Digit]]:
    m, gaps = problem.m, spread.key.gaps("row", problem.rows)
    together = spread.key.lowest_gap("row", problem.rows)
    if together == 1 or together % m:
        rows = math.gcd(together, m, block_rows)
        return rows, _digits("row", gaps, rows)
    # Tiles start afresh in each product of a batch, so each has its own last, partial block.
    batches = [(m, together // m)] if together > m else []
    return block_rows, [Digit("row", 0, m, block_rows, -(-m // block_rows)), *_digits("row", batches + gaps[1:], 1)]


def _digits(axis: str, gaps: list[tuple[int, int]], block: int) -> list[Digit]:
    return [Digit(axis, 0, unit * size, max(unit, block), unit * size // max(unit, block)) for unit, size in gaps]
