"""A kernel's tile and pipeline, and the rules that they obey."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from gemmsmith._backends.triton.paths import PROMOTED_TERMS
from gemmsmith._backends.triton.task import Task

MAX_SPLITS = 256
MAX_ACCUMULATORS = 128  # in each thread; the main loop and the epilogue need the rest of its 255 registers


@dataclass(frozen=True)
class Config:
    """The fields that `config=` may pin."""

    block_m: int
    block_n: int
    block_k: int
    split_k: int = 1
    stages: int = 1
    warps: int = 4
    slices: int = 1  # the epilogue takes a tile's columns in so many turns, to need fewer registers
    persistent: bool = False  # a block takes many tiles, and loads for the next during the epilogue


_POWERS = "as Triton's blocks are powers of two"
# The values of each field that some kernel can take, and why.
CHOICES: dict[str, tuple[Collection[int], str]] = {
    "block_m": ((16, 32, 64, 128, 256), f"16, 32, 64, 128 or 256, {_POWERS}"),
    "block_n": ((16, 32, 64, 128, 256, 512), f"16, 32, 64, 128, 256 or 512, {_POWERS}"),
    "block_k": ((16, 32, 64, 128, 256), f"16, 32, 64, 128 or 256, {_POWERS}"),
    "split_k": (range(1, MAX_SPLITS + 1), f"from 1 to {MAX_SPLITS}"),
    "stages": (range(1, 9), "from 1 to 8"),
    "warps": ((1, 2, 4, 8, 16), "1, 2, 4, 8 or 16"),
    "slices": ((1, 2, 4, 8, 16), "1, 2, 4, 8 or 16"),
    "persistent": ((False, True), "True or False"),
}


def field_fault(pinned: Mapping[str, Any]) -> str | None:
    for name, value in pinned.items():
        if name not in CHOICES:
            return f"config has no field {name!r} on the Triton back end. The fields are {', '.join(CHOICES)}."
        allowed, why = CHOICES[name]
        if not isinstance(value, int) or (isinstance(value, bool) and name != "persistent") or value not in allowed:
            return f"config: {name}={value!r} is not possible. It must be {why}."
    return None


def conflict(config: Config, task: Task) -> str | None:
    """Why these fields, each of them valid, cannot go together."""
    if task.listed and config.persistent:
        return "persistent=True is not possible, as each tile of a list has a block of its own"
    if (task.problem.ragged or task.listed) and config.split_k > 1:
        return "split_k must be 1: the sums of a grouped product are not split"
    if config.block_n < (least := task.strips * task.least_slots):
        return f"block_n must be at least {least}, to hold the columns that meet in this epilogue"
    if config.block_m < task.least_rows:
        return f"block_m={config.block_m} would cut through a reduction over {task.least_rows} rows"
    if config.slices > (most := 1 if task.is_uneven else config.block_n // least):
        return f"slices={config.slices} would part columns that meet: block_n={config.block_n} allows {most}"
    if task.dtype == torch.int8 and config.block_k < 32:
        return f"block_k={config.block_k} is too few: the tensor cores take 32 int8 terms at a time"
    if task.path != "plain" and config.block_k < 32:
        return f"block_k={config.block_k} is too few: codes are read 32 terms at a time"
    if task.is_promoted and config.block_k > PROMOTED_TERMS:
        return f"block_k={config.block_k} is too many: sums of fp8 are promoted every {PROMOTED_TERMS} terms"
    each = config.block_m * config.block_n // (config.warps * task.target.lanes)
    if each > MAX_ACCUMULATORS:
        return (
            f"block_m={config.block_m} by block_n={config.block_n} with warps={config.warps} takes {each} registers "
            f"a thread, and {MAX_ACCUMULATORS} can be spared"
        )
    if config.warps == 16 and each > MAX_ACCUMULATORS // 2 and task.target.capability:
        return f"warps=16 leaves a thread too few registers for block_m={config.block_m} by block_n={config.block_n}"
    if config.persistent and config.split_k > 1:
        return f"persistent=True cannot go with split_k={config.split_k}: each share of a sum has a block of its own"
    return None


def slots(config: Config, task: Task) -> int:
    """The columns of each part in one slice."""
    return config.block_n // (task.strips * config.slices)


def slice_groups(config: Config, task: Task) -> int:
    """The slots that are used: fewer than all where a reduction's width is no power of two."""
    return slots(config, task) // task.joined_groups * task.joined_groups


def tile_groups(config: Config, task: Task) -> int:
    return slice_groups(config, task) * config.slices


def tiles(config: Config, task: Task) -> tuple[int, int]:
    """Down and across one product. With ragged rows, the most that any offsets can make of all groups."""
    problem = task.problem
    partial = min(problem.m, task.batch[0] + 1) if problem.has_ragged_rows else 1  # the spare rows have a last tile too
    down = (problem.m + partial * (config.block_m - 1)) // config.block_m
    return down, -(-task.groups // tile_groups(config, task))
