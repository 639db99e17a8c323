"""Finds groups from their offsets, a chunk of offsets at a time, so that one kernel serves any number of groups.

Offsets may hold anything. One that falls makes an empty group, and none counts for more than `total`.
"""

import triton
import triton.language as tl

from gemmsmith._backends.triton.library.functions import larger


@triton.jit
def chunk_places():
    return tl.arange(0, 512)


@triton.jit
def clamped(offsets, least, total):
    return tl.maximum(tl.minimum(offsets, total), least).to(tl.int32)


@triton.jit
def merge_searches(count, begin, before, end, other_count, other_begin, other_before, other_end):
    return count + other_count, larger(begin, other_begin), larger(before, other_before), tl.minimum(end, other_end)


@triton.jit
def find_rows(offsets, groups, total, tile_row, passed, begin, before, BLOCK_M: tl.constexpr):
    """Passes the groups that come before a row of tiles. The spare rows are one more group, after the last.

    A search goes on from `passed` groups, which hold `begin` rows in `before` rows of tiles. It returns those three,
    and the row at which the next group ends. If there is no such row of tiles, `begin` reaches `total`.
    """
    places, end, searching = chunk_places(), total, begin < total
    while searching:
        number = passed + places
        earlier = tl.load(offsets + number - 1, (number > 0) & (number <= groups), 0)
        begins = tl.associative_scan(clamped(tl.where(number > groups, total, earlier), begin, total), 0, larger)
        ends = clamped(tl.load(offsets + number, number < groups, total), begins, total)
        reached = before + tl.cumsum(tl.cdiv(ends - begins, BLOCK_M))
        gone = reached <= tile_row
        found = tl.where(gone, ends, begin), tl.where(gone, reached, before), tl.where(gone, total, ends)
        count, begin, before, end = tl.reduce((gone.to(tl.int32),) + found, 0, merge_searches)  # noqa: RUF005
        passed += count
        searching = (count == places.shape[0]) & (begin < total)
    return passed, begin, before, end


@triton.jit
def find_terms(offsets, total, wanted, passed, begin):
    """The first term of the group `wanted`, and how many it has. The first `passed` groups hold `begin` terms."""
    places, end = chunk_places(), tl.load(offsets + wanted)
    peaks = tl.zeros_like(places) + begin
    for first in range(passed, wanted, places.shape[0]):
        peaks = clamped(tl.load(offsets + first + places, first + places < wanted, 0), peaks, total)
    begin = tl.max(peaks)
    return begin, clamped(end, begin, total) - begin


@triton.jit
def group_ids(offsets, groups, rows):
    """For each of `rows`, the first group whose offset lies past it, or else -1."""
    rows += tl.zeros((1, 1), tl.int32)
    # The block first finds the groups of its lowest and highest rows. Few lie between, and each row tries them all.
    places, lowest, highest = chunk_places(), tl.min(rows), tl.max(rows)
    first, last, passed = groups, groups, 0
    while (last == groups) & (passed < groups):
        number = tl.minimum(passed + places, groups - 1)
        ends = tl.load(offsets + number)
        first = tl.min(tl.where(ends > lowest, tl.minimum(number, first), first))
        last = tl.min(tl.where(ends > highest, number, groups))
        passed += places.shape[0]
    ids = tl.full(rows.shape, -1, tl.int32)
    for tried in range(first, tl.minimum(last + 1, groups)):
        ids = tl.where((ids < 0) & (tl.load(offsets + tried) > rows), tried, ids)
    return ids
