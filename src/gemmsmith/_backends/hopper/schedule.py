"""How a product's tiles, and shares of their sums, are dealt to the blocks."""

from __future__ import annotations

import math
from dataclasses import dataclass

from gemmsmith._backends.hopper.config import Config, clusters
from gemmsmith._backends.hopper.task import Task

LEAD = 0
PREFETCHED_BYTES = 48 << 10  # by each block
MAX_PREFETCHED = 32  # stages
HELPED_BYTES = 5 << 16  # of shares, which the last block reads in the time that a round of helpers takes


@dataclass(frozen=True)
class Schedule:
    """A job is one cluster's tiles, or one share of their sums."""

    unsplit: int  # clusters of tiles
    split: int
    splits: int
    clusters: int  # of blocks
    divided: int  # stages
    helpers: int
    prefetched: int  # stages

    @property
    def jobs(self) -> int:
        return self.unsplit + self.split * self.splits


def schedule(config: Config, task: Task) -> Schedule:
    tiles = math.prod(clusters(config, task)) * task.problem.batches
    if not task.problem.pairs:
        return Schedule(tiles, 0, 1, tiles, 0, 0, 0)
    room = task.target.multiprocessors // config.cluster
    split = tiles if config.split_all else tiles % room
    splits = min(config.split_k, task.depth, room if config.split_all else room // max(split, 1))
    split *= splits > 1
    # The shares of a tile must fall in one wave, so that its last block waits for none with a higher number.
    blocks = min(tiles + split * (splits - 1), room // splits * splits if config.split_all else room)
    divided = max(task.depth - LEAD, splits)
    rows = min(config.block_m, task.problem.m)
    helpers = (
        min(splits - 1, config.accumulators // 4, 32) if (splits - 2) * rows * config.block_n * 4 > HELPED_BYTES else 0
    )
    down, across = clusters(config, task)
    own_bytes = 128 * (rows / config.cluster_n / across + config.block_n / config.cluster_m / down)
    prefetched = min(round(PREFETCHED_BYTES / own_bytes), MAX_PREFETCHED)
    return Schedule(tiles - split, split, splits, blocks, divided, helpers, prefetched)


def workspace_bytes(config: Config, dealt: Schedule) -> int:
    warps = dealt.split * config.cluster * (4 if config.pingpong else 4 * config.consumers)
    return max(warps * (dealt.splits - 1), 1) * (config.accumulators + 1) * 128
