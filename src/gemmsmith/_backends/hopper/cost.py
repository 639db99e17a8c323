"""Estimates a kernel's time from its shape and its epilogue's weight, with no timing.

Costs are in cycles of a multiprocessor. The constants are a least-squares fit to timings of many configs on an H100.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from gemmsmith._backends.hopper.config import Config, boxes, clusters, tile_groups
from gemmsmith._backends.hopper.staging import Staging, registers
from gemmsmith._backends.hopper.task import Task

CYCLES_PER_MICROSECOND = 1700
LAUNCH = 3000.0
# For each stage of the main loop. A line is 128 bytes of a row of A or a column of B.
STAGE = 10.0
REQUESTED_LINE = 1.5  # asked of L2 by this block, with every multiprocessor busy
RECEIVED_LINE = 1.0  # landing here, whoever asked
REQUEST = 10.0  # to the copy engine
STRADDLING = 1.6  # how much more a line costs that is not one cache line
LATENCY = 1200.0  # of a load, which the stages in flight must cover
DRIFT = 0.1  # what blocks that share no B lose, as they fall out of step over a long sum
# For each epilogue of a warp.
TILE = 300.0
WINDOW = 150.0
INSTRUCTION = 1.5  # by itself
CONTENDED_INSTRUCTION = 3.0  # while the other consumer keeps the tensor cores busy
SINGLE_SLOT = 50.0
LATE_LOAD = 600.0
MOVED_LINE = 4.0
MEMORY = 1.1  # bytes moved, over the least
BLEND = 6.0  # how sharply the larger of two costs hides the smaller
SPILL = 1.3


@dataclass(frozen=True)
class Estimate:
    microseconds: float
    tiles: int
    waves: int
    bound: str  # what takes most of the time


def band(config: Config, task: Task) -> int:
    """L2 serves a line faster when many blocks ask at once. So a wave should hold few different tiles of the operand
    that a cluster does not share: of A, unless B is too large to stay in L2 from one band to the next."""
    if config.cluster_m == 1:
        return 2048 // config.block_m
    b_bytes = task.problem.n * task.depth * 128
    return 8 if b_bytes > 64 << 20 else 4 if b_bytes > 8 << 20 or not config.pingpong else 2


def _waves(config: Config, task: Task) -> tuple[int, int]:
    tiles = math.prod(clusters(config, task)) * task.problem.batches * config.cluster
    return tiles, math.ceil(tiles / (task.target.multiprocessors // config.cluster * config.cluster))


def _products(config: Config) -> float:
    """A narrow wgmma waits for shared memory, since it reads A anew."""
    return config.block_m / 16 * max(config.block_n / 2, 16 + config.block_n / 4)


def floor(config: Config, task: Task) -> float:
    """No estimate for the config is lower, in microseconds."""
    return (LAUNCH + _waves(config, task)[1] * task.depth * _products(config)) / CYCLES_PER_MICROSECOND


def _overlapped(*costs: float) -> float:
    return float(sum(cost**BLEND for cost in costs) ** (1 / BLEND))


def estimate(config: Config, staging: Staging, task: Task) -> Estimate:
    tiles, waves = _waves(config, task)
    memory = MEMORY * task.least_bytes / task.target.bytes_per_ns * CYCLES_PER_MICROSECOND / 1e3
    if not task.problem.pairs:
        return Estimate((LAUNCH + memory) / CYCLES_PER_MICROSECOND, tiles, waves, "device memory")

    busy = tiles / waves / task.target.multiprocessors
    moved = config.block_m * tile_groups(config, task) * task.group_bytes / 128 * MOVED_LINE * busy
    products, loads = task.depth * (_products(config) + STAGE), task.depth * _loads(config, task, busy)
    alone, contended = _epilogues(config, staging, task)
    if config.pingpong:
        main = _overlapped(products, loads + moved * (waves - 1) / waves)
        cycles = main + (waves - 1) * _overlapped(main, contended) + _overlapped(alone, moved)
        bounds = {"tensor cores": products, "loads from L2": loads, "the epilogue": contended if waves > 1 else alone}
    else:
        cycles = waves * (_overlapped(products, loads) + _overlapped(alone, moved))
        bounds = {"tensor cores": products, "loads from L2": loads, "the epilogue": alone}
    bounds["device memory"] = memory / waves
    cycles = LAUNCH + _overlapped(cycles, memory) * (SPILL if registers(config, task, staging) > 226 else 1)
    return Estimate(cycles / CYCLES_PER_MICROSECOND, tiles, waves, max(bounds, key=bounds.__getitem__))


def _loads(config: Config, task: Task, busy: float) -> float:
    """What it takes to fill one stage."""
    a, b = task.operands.a, task.operands.b
    lines = (config.block_m / config.cluster_n, config.block_n / config.cluster_m)
    cost = RECEIVED_LINE * (config.block_m + config.block_n)
    for operand, count, box in zip((a, b), lines, boxes(config, task), strict=True):
        narrow = 1 if operand.k_major else 64 / box
        each = REQUESTED_LINE * math.sqrt(busy) * (STRADDLING if operand.pitch % 64 else 1) * math.sqrt(narrow)
        cost += count * each + REQUEST * count / box
    if config.cluster_m == 1:
        cost *= 1 + DRIFT * min(task.depth / 64, 2) ** 2 * min(task.problem.rows * task.problem.n / 2**25, 1)
    return _overlapped(cost, LATENCY / (config.stages - 1))


def _epilogues(config: Config, staging: Staging, task: Task) -> tuple[float, float]:
    """A tile's epilogue with the multiprocessor to itself, and beside the other consumer's products."""
    elements = config.accumulators / task.plan.columns.parts
    steps = elements * 2 / staging.step_groups
    slots, special = task.mean_arithmetic
    slots += 0 if staging.unroll else task.plan.columns.parts
    waits = TILE + steps * task.windows * (WINDOW + SINGLE_SLOT * (staging.store_slots == 1))
    if staging.load_bytes:
        waits += LATE_LOAD * (steps / staging.load_steps - 1)
    sharing = 1 if config.pingpong else 2  # warps on one scheduler
    alone = waits + elements * _overlapped(sharing * slots * INSTRUCTION, sharing * special * 8)
    return alone, waits + elements * _overlapped(slots * CONTENDED_INSTRUCTION, special * 8)
