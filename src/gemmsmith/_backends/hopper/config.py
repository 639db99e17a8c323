"""A kernel's tile and pipeline, and the rules that they obey."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from gemmsmith._backends.hopper.demand import Demand
from gemmsmith._backends.hopper.task import Task
from gemmsmith._epilogue.reductions import Fold

MAX_ACCUMULATORS = 208  # of a consumer thread's 240 registers
MAX_STAGES = 16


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
    block_k: int = 64
    split_k: int = 1
    split_all: bool = False  # or else only the sums of the last, partial wave of tiles

    @property
    def cluster(self) -> int:
        return self.cluster_m * self.cluster_n

    @property
    def consumers(self) -> int:
        return 2 if self.pingpong or self.block_m > 64 else 1

    @property
    def consumer_rows(self) -> int:
        return self.block_m if self.pingpong else self.block_m // self.consumers

    @property
    def accumulators(self) -> int:
        return self.consumer_rows * self.block_n // 128

    @property
    def stagger(self) -> int:
        """The stages by which one consumer of a shared tile ends ahead of the other. It pays only in large tiles."""
        return min(3, self.stages - 1) if self.consumers == 2 and not self.pingpong and self.accumulators >= 96 else 0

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
    "block_k": ((64,), "64, as a stage holds 128 bytes of each row"),
    "split_k": (range(1, 65), "from 1 to 64"),
    "split_all": ((False, True), "True or False"),
}


def check_fields(pinned: Mapping[str, Any]) -> None:
    for name, value in pinned.items():
        if name not in CHOICES:
            raise ValueError(f"config has no field {name!r}. The fields are {', '.join(CHOICES)}.")
        allowed, why = CHOICES[name]
        is_flag = allowed == (False, True)
        if not isinstance(value, int) or (isinstance(value, bool) and not is_flag) or value not in allowed:
            raise ValueError(f"config: {name}={value!r} is not possible. It must be {why}.")


def conflict(config: Config, demand: Demand) -> str | None:
    """Why these fields, each of them valid, cannot go together."""
    parts = demand.parts
    if config.cluster > 2:
        return "cluster_m and cluster_n cannot both be 2: larger clusters leave multiprocessors idle"
    if (demand.ragged or demand.listed) and config.split_k > 1:
        return "split_k must be 1: the sums of a grouped product are not split"
    if demand.gathers and (config.block_m > 128 or config.cluster_n > 1):
        return "rows that are gathered need cluster_n=1, and a block_m of 64 or 128"
    if config.block_n % (16 * parts):
        return f"block_n must be a multiple of {16 * parts}: {parts} parts of acc meet, and each takes a multiple of 16"
    for fold in demand.folds:
        if not fold.fits(config.block_n // parts):
            return f"block_n={config.block_n} would cut through a reduction over {fold.groups * parts} columns"
        if fold.rows > 64 and (config.block_m, config.pingpong) != (128, False):
            return f"a reduction over {fold.rows} rows needs block_m=128 and pingpong=False"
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


def boxes(config: Config, demand: Demand) -> tuple[int, int]:
    """How many rows of A, and columns of B, one request to the copy engine takes."""
    strip = config.block_n if demand.interleaved else math.gcd(config.block_n // demand.parts, demand.repeating_run)
    a = config.block_m // config.cluster_n if demand.a_k_major else 64
    a = math.gcd(a, 64) if demand.ragged else a  # a group's last tile loads only the boxes that it needs
    return a, math.gcd(strip, config.block_n // config.cluster_m if demand.b_k_major else 64)


def fold_rows(fold: Fold) -> int:
    """A block that is a whole product high is padded to a power of two."""
    return 1 << (fold.rows - 1).bit_length()


def clusters(config: Config, task: Task) -> tuple[int, int]:
    """The clusters of tiles down and across one product. Of ragged rows, the most that there can be."""
    problem, height = task.problem, config.block_m * config.cluster_m
    down = math.ceil(problem.m / height)
    if problem.ragged and problem.has_ragged_rows:
        down = min(down + problem.ragged.groups, problem.m)
    return down, math.ceil(task.operands.groups / (tile_groups(config, task) * config.cluster_n))
