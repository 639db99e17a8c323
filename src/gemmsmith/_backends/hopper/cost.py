"""Estimates a kernel's time from its shape and its epilogue's weight, with no timing."""

from __future__ import annotations

import math
from dataclasses import dataclass

from gemmsmith._backends.hopper.config import Config, Staging, boxes, clusters, tile_groups
from gemmsmith._backends.hopper.task import Task

CYCLES_PER_NS = 1.6


@dataclass(frozen=True)
class Estimate:
    microseconds: float
    tiles: int
    waves: int
    bound: str  # what takes most of the time


def estimate(config: Config, staging: Staging, task: Task) -> Estimate:
    problem = task.problem
    down, across = clusters(config, task)
    tiles = down * across * problem.batches * config.cluster
    waves = math.ceil(tiles / (task.target.multiprocessors // config.cluster * config.cluster))
    depth = task.depth
    loaded = (config.block_m / config.cluster_n + config.block_n / config.cluster_m) * 128
    stage = max(config.block_m * max(config.block_n, 64) / 32, loaded / 45) + loaded / 300 + 600 / config.stages**2
    stage += 10 * config.block_n / boxes(config, task)[1]
    each = config.block_m * tile_groups(config, task) / 128
    epilogue = each * (2 + sum(s for s, _ in task.arithmetic)) + config.block_m * config.block_n / 20
    main = depth * stage
    total = waves * max(main, (main + epilogue) / 2) + epilogue if config.pingpong else waves * (main + epilogue)
    return Estimate(2 + total / CYCLES_PER_NS / 1e3, tiles, waves, "tensor cores")
