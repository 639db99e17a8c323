"""How a product's tiles, and shares of their sums, are dealt to the blocks."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from gemmsmith._backends.hopper.arguments import Run
from gemmsmith._backends.hopper.config import Config, cluster_room, clusters, depth, slab_rows
from gemmsmith._backends.hopper.operands import Operand
from gemmsmith._backends.hopper.task import Task

LEAD_CYCLES = 4096  # the last share of a sum works this much longer, while the others are on their way to it
HELPED_BYTES = 6 << 16  # of shares, which the last block reads in the time that a round of helpers takes
READ_ONCE_BYTES = 8 << 20  # a smaller operand is worth keeping in L2 for whatever reads it next
# By each block: what device memory delivers between two kernels where that is the bound, and otherwise a first stage.
STREAM_PREFETCH_BYTES, PREFETCH_BYTES = 48 << 10, 16 << 10
MAX_PREFETCHED = 32  # stages
FIXED_ROWS = 48  # a stage takes as long as if it had so many more: B is loaded, or decoded, however few there are


@dataclass(frozen=True)
class Schedule:
    """A job is one cluster's tiles, or one share of their sums."""

    clusters: int  # of blocks
    unsplit: int  # clusters of tiles
    split: int = 0
    splits: int = 1
    divided: int = 0  # the stages that are shared equally
    helpers: int = 0
    prefetched: int = 0  # stages
    read_once: int = 0  # a bit for A, and one for B

    @property
    def jobs(self) -> int:
        return self.unsplit + self.split * self.splits


def schedule(config: Config, task: Task) -> Schedule:
    down, across = clusters(config, task)
    tiles = down * across * task.problem.batches
    if not task.problem.pairs:
        return Schedule(tiles, tiles)
    room = int(cluster_room(task.target.multiprocessors, config.cluster))
    if task.member:  # the list deals its tiles. B is read once where one row of tiles holds all rows
        is_large = 2 * task.operands.b.size * task.operands.b.k >= READ_ONCE_BYTES // 4
        return Schedule(min(tiles, room), tiles, prefetched=1, read_once=2 * (down == 1 and is_large))
    if ragged := task.problem.ragged:
        is_read_once = task.problem.has_ragged_rows and task.problem.m <= ragged.groups * config.block_m // 2
        is_large = task.operands.b.bytes * min(ragged.groups, task.problem.m) >= READ_ONCE_BYTES
        return Schedule(min(tiles, room), tiles, read_once=2 * (is_read_once and is_large))
    stages = depth(config, task)
    all_split = config.split_all or task.batch_invariant
    split = tiles if all_split else tiles % room
    splits = min(config.split_k, stages, room if all_split else room // max(split, 1))
    if task.batch_invariant:  # other row counts may get clusters, of which half as many fit
        splits = min(splits, max(task.target.multiprocessors // 2, 1))
    split *= splits > 1
    # The shares of a tile must fall in one wave, so that its last block waits for none with a higher number.
    blocks = min(tiles + split * (splits - 1), room // splits * splits if all_split else room)

    rows, fours = min(config.block_m, task.problem.m), config.sums // 4
    helpers = lead = 0
    if task.batch_invariant:
        pass  # the order of a sum follows from split_k and the depth alone
    elif is_helped(rows, config.block_n, splits):
        helpers = min(splits - 1, 32)
        helpers -= helpers % fours if helpers > fours else 0
    else:
        cycles = config.block_m * config.block_n * config.line_bytes[0] // 4096
        lead = min(LEAD_CYCLES // max(cycles, 512), stages // 4) // (1 + 3 * config.feed.is_swapped)

    # Two blocks that read the same lines at the same time count as one reader.
    readers = 2 if tiles <= room else 1
    a, b = (
        _is_streamed(task, x) and count <= readers for x, count in ((task.operands.a, across), (task.operands.b, down))
    )
    a_line, b_line = config.line_bytes
    own_bytes = a_line * rows / config.cluster_n / across + b_line * config.block_n / config.cluster_m / down
    prefetched = min(round((STREAM_PREFETCH_BYTES if a or b else PREFETCH_BYTES) / own_bytes), MAX_PREFETCHED)
    return Schedule(blocks, tiles - split, split, splits, max(stages - lead, splits), helpers, prefetched, a + 2 * b)


def band_height(config: Config, task: Task) -> int:
    return min(config.band, clusters(config, task)[0] - _is_parted(config, task))


def runs(config: Config, task: Task) -> tuple[Run, ...]:
    """A member's jobs, for its list to put in order."""
    if not task.member:
        return ()
    (down, across), full = clusters(config, task), config.block_m * config.cluster_m
    tall, short = (task.depth * (FIXED_ROWS + rows / config.cluster_m) for rows in (full, _last_rows(config, task)))
    if _is_parted(config, task):
        return Run(0, (down - 1) * across, tall), Run((down - 1) * across, across, short)
    return (Run(0, down * across, ((down - 1) * tall + short) / down),)


def _last_rows(config: Config, task: Task) -> int:
    """Those that the last row of clusters multiplies."""
    step = slab_rows(config, task.demand)
    return step * math.ceil(((task.problem.m - 1) % (config.block_m * config.cluster_m) + 1) / step)


def _is_parted(config: Config, task: Task) -> bool:
    """Whether a member's last, short row of tiles is a band and a run of its own. It then reads B from memory again,
    which costs nothing only where B is quantized and the tiles are tall."""
    if not task.member or not config.feed.is_swapped or config.block_m <= 64:
        return False
    return 1 < clusters(config, task)[0] <= config.band + 1 and _last_rows(config, task) < config.block_m


def is_helped(rows: Any, columns: Any, splits: Any) -> Any:
    """Whether other blocks add up the shares of such a tile. The sizes may be arrays."""
    return (splits - 2) * rows * columns * 4 > HELPED_BYTES


def _is_streamed(task: Task, operand: Operand) -> bool:
    is_broadcast = any(
        size > 1 and not stride for size, stride in zip(task.operands.batch, operand.batch_strides, strict=True)
    )
    halves = 2 if task.problem.second_half and operand is task.operands.b else 1
    return not is_broadcast and halves * operand.bytes * task.problem.batches >= READ_ONCE_BYTES


def needs_workspace(config: Config, task: Task) -> bool:
    """For the shares of sums, or for the counters by which ragged jobs are drawn."""
    return config.split_k > 1 or task.problem.ragged is not None


def workspace_bytes(config: Config, dealt: Schedule) -> int:
    warps = dealt.split * config.cluster * (4 if config.pingpong else 4 * config.consumers)
    return max(warps * (dealt.splits - 1), 1) * (config.sums + 1) * 128
