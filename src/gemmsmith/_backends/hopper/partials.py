"""The partial results of reductions that span tiles, as a warp makes them."""

from __future__ import annotations

from gemmsmith._backends import partials
from gemmsmith._backends.hopper.task import Task
from gemmsmith._backends.partials import Buffer, Digit

__all__ = ["Buffer", "Digit", "buffers"]

WARP_ROWS = 16


def buffers(task: Task, tile_groups: int, step_groups: int) -> dict[int, Buffer]:
    return partials.buffers(task.plan, task.problem, WARP_ROWS, tile_groups, step_groups)
