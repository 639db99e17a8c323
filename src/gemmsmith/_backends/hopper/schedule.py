"""How a product's tiles, and shares of their sums, are dealt to the blocks."""

from __future__ import annotations

import math
from dataclasses import dataclass

from gemmsmith._backends.hopper.config import Config, clusters
from gemmsmith._backends.hopper.task import Task

LEAD = 0
PREFETCHED_BYTES = 64 << 10


@dataclass(frozen=True)
class Schedule:
    """A job is one cluster's tiles, or one share of their sums."""

    unsplit: int  # clusters of tiles
    split: int
    splits: int
    clusters: int  # of blocks
    divided: int  # stages
    prefetched: int  # stages

    @property
    def jobs(self) -> int:
        return self.unsplit + self.split * self.splits


def schedule(config: Config, task: Task) -> Schedule:
    tiles = math.prod(clusters(config, task)) * task.problem.batches
    if not task.problem.pairs:
        return Schedule(tiles, 0, 1, tiles, 0, 0)
    room = task.target.multiprocessors // config.cluster
    split = tiles if config.split_all else tiles % room
    splits = min(config.split_k, task.depth, room if config.split_all else room // max(split, 1))
    split *= splits > 1
    # The shares of a tile must fall in one wave, so that its last block waits for none with a higher number.
    blocks = min(tiles + split * (splits - 1), room // splits * splits if config.split_all else room)
    divided = max(task.depth - LEAD, splits)
    return Schedule(tiles - split, split, splits, blocks, divided, PREFETCHED_BYTES // config.stage_bytes)


def workspace_bytes(config: Config, dealt: Schedule) -> int:
    warps = dealt.split * config.cluster * (4 if config.pingpong else 4 * config.consumers)
    return max(warps * (dealt.splits - 1), 1) * (config.accumulators + 1) * 128
