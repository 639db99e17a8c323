"""A kernel's tile and pipeline, the rules that they obey, and the use of shared memory that follows from them."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from gemmsmith._backends.hopper.access import STEP_WIDTHS, Access
from gemmsmith._backends.hopper.task import Task
from gemmsmith._epilogue.scalar import CARRIER

SHARED_BYTES = 227 * 1024
CONSUMER_WARPS = 8
MAX_ACCUMULATORS = 208  # of a consumer thread's 240 registers
MAX_STAGES = 16
UNROLLED_INSTRUCTIONS = 4096  # past this an epilogue loops, to keep its code and its compile time small


@dataclass(frozen=True)
class Config:
    """The fields that `config=` may pin."""

    block_m: int
    block_n: int
    pingpong: bool
    cluster_m: int = 1
    cluster_n: int = 1
    stages: int = 2
    band: int = 8
    upright: bool = False
    block_k: int = 64
    split_k: int = 1

    @property
    def cluster(self) -> int:
        return self.cluster_m * self.cluster_n

    @property
    def consumer_rows(self) -> int:
        return self.block_m if self.pingpong else self.block_m // 2

    @property
    def accumulators(self) -> int:
        return self.consumer_rows * self.block_n // 128

    @property
    def stage_bytes(self) -> int:
        return (self.block_m + self.block_n) * self.block_k * 2


# The values of each field that some kernel can take, and why.
CHOICES: dict[str, tuple[range | tuple[int, ...], str]] = {
    "block_m": ((64, 128, 192, 256), "64, 128, 192 or 256, as the tensor cores take 64 rows at a time"),
    "block_n": (range(16, 257, 16), "a multiple of 16, up to the tensor cores' limit of 256"),
    "pingpong": ((False, True), "True or False"),
    "cluster_m": ((1, 2), "1 or 2, as blocks share loads in pairs"),
    "cluster_n": ((1, 2), "1 or 2, as blocks share loads in pairs"),
    "stages": (range(2, MAX_STAGES + 1), f"from 2 to {MAX_STAGES}"),
    "band": (range(1, 1025), "from 1 to 1024"),
    "upright": ((False, True), "True or False"),
    "block_k": ((64,), "64, as a stage holds 128 bytes of each row"),
    "split_k": ((1,), "1, as this back end does not split sums"),
}


@dataclass(frozen=True)
class Staging:
    """How the epilogue passes through shared memory. Sizes are in bytes, and `_at` is an offset."""

    step_groups: int
    store_slots: int  # for each warp
    load_steps: int
    unroll: bool
    store_bytes: int  # of one slot
    load_bytes: int  # of one step of one warp
    ring_bytes: int  # of one warp
    vector_bytes: int  # of one consumer
    stores_at: int

    @property
    def loads_at(self) -> int:
        return self.stores_at + CONSUMER_WARPS * self.store_slots * self.store_bytes

    @property
    def rings_at(self) -> int:
        return self.loads_at + CONSUMER_WARPS * self.load_steps * self.load_bytes

    @property
    def vectors_at(self) -> int:
        return self.rings_at + CONSUMER_WARPS * self.ring_bytes

    @property
    def barriers_at(self) -> int:
        return self.vectors_at + 2 * self.vector_bytes

    @property
    def shared_bytes(self) -> int:
        return self.barriers_at + 16 * MAX_STAGES


def conflict(config: Config, task: Task) -> str | None:
    """Why these fields, each of them valid, cannot go together."""
    parts = task.plan.columns.parts
    if config.block_n % (16 * parts):
        return f"block_n must be a multiple of {16 * parts}: {parts} parts of acc meet, and each takes a multiple of 16"
    if config.consumer_rows % 64:
        return f"block_m={config.block_m} needs pingpong=True: two warpgroups cannot each take whole slabs of 64 rows"
    if config.accumulators > MAX_ACCUMULATORS:
        return (
            f"block_m={config.block_m} by block_n={config.block_n} with pingpong={config.pingpong} takes "
            f"{config.accumulators} registers a thread, and {MAX_ACCUMULATORS} can be spared"
        )
    return None


def tile_groups(config: Config, task: Task) -> int:
    return config.block_n // task.plan.columns.parts


def window_bytes(access: Access, step_groups: int) -> int:
    return 16 * step_groups * access.group_bytes


def vector_bytes(access: Access, config: Config, task: Task) -> int:
    length = config.consumer_rows if access.path == "RowVector" else tile_groups(config, task)
    return length * CARRIER[access.dtype].itemsize


def stagings(config: Config, task: Task) -> Iterator[Staging]:
    """The ways that fit beside the config's stages, best first."""
    groups = tile_groups(config, task)
    matrices = task.by_path("Matrix")
    widest = min(access.widest_step for access in task.reads + task.writes)
    vectors = sum(vector_bytes(access, config, task) for access in task.by_path("RowVector", "ColumnVector"))
    instructions = sum(slots for slots, _ in task.arithmetic) + 8 * len(task.by_path("Scattered"))
    unroll = instructions * config.accumulators / task.plan.columns.parts <= UNROLLED_INSTRUCTIONS
    widths = [width for width in STEP_WIDTHS if width <= widest and groups % width == 0]
    widths = [width for width in widths if _has_registers(config, task, width, unroll)] or widths[-1:]
    for width in widths:
        steps = config.consumer_rows // 64 * groups // width
        for slots, ahead in ((4, 4), (3, 4), (2, 4), (2, 3), (2, 2)):
            loads = sum(window_bytes(access, width) for access in matrices)
            staging = Staging(
                width,
                slots,
                min(ahead, steps),
                unroll,
                max((window_bytes(access, width) for access in task.by_path("BulkOutput", "ScatteredOutput")), default=0),
                loads,
                sum(2 * window_bytes(access, width) for access in task.by_path("ShiftedOutput")),
                vectors,
                config.stages * config.stage_bytes,
            )
            if staging.shared_bytes <= SHARED_BYTES:
                yield staging


def _has_registers(config: Config, task: Task, step_groups: int, unroll: bool) -> bool:
    """A guess. The compiler has the last word."""
    per_element = sum(access.group_bytes for access in task.reads + task.writes if access.path != "RowVector") / 4
    per_element += 0 if unroll else task.plan.columns.parts
    return config.accumulators + per_element * step_groups / 2 + task.live_values <= 224


def boxes(config: Config, task: Task) -> tuple[int, int]:
    """How many rows of A, and columns of B, one request to the copy engine takes."""
    operands = task.operands
    strip = config.block_n if operands.interleaved else math.gcd(tile_groups(config, task), operands.repeating_run)
    a = config.block_m // config.cluster_n if operands.a.k_major else 64
    return a, math.gcd(strip, config.block_n // config.cluster_m if operands.b.k_major else 64)


def clusters(config: Config, task: Task) -> tuple[int, int]:
    """The clusters of tiles down and across one product."""
    down = math.ceil(task.problem.m / (config.block_m * config.cluster_m))
    return down, math.ceil(task.operands.groups / (tile_groups(config, task) * config.cluster_n))
