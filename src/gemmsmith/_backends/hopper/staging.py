"""How an epilogue passes through the shared memory that the pipeline's stages leave over."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from gemmsmith._backends.hopper.access import MATRICES, STEP_WIDTHS, Access
from gemmsmith._backends.hopper.config import MAX_STAGES, Config, tile_groups
from gemmsmith._backends.hopper.task import Task
from gemmsmith._epilogue.scalar import CARRIER

SHARED_BYTES = {1: 227 * 1024, 2: 113 * 1024}  # for each block, by how many are resident
UNROLLED_INSTRUCTIONS = 4096  # past this an epilogue loops, to keep its code and its compile time small
MAX_LOAD_STEPS = 8
MAX_SPAN = 16


@dataclass(frozen=True)
class Staging:
    """Sizes are in bytes, and `_at` is an offset."""

    warps: int
    step_groups: int
    span: int  # the steps that are computed together, because reductions join them
    unroll: bool
    stores_at: int
    store_slots: int  # for each warp
    store_bytes: int  # of one slot
    load_steps: int
    load_bytes: int  # of one step of one warp
    ring_bytes: int  # of one warp
    vector_bytes: int  # of one consumer
    exchange_bytes: int

    @property
    def loads_at(self) -> int:
        return self.stores_at + self.warps * self.store_slots * self.store_bytes

    @property
    def rings_at(self) -> int:
        return self.loads_at + self.warps * self.load_steps * self.load_bytes

    @property
    def vectors_at(self) -> int:
        return self.rings_at + self.warps * self.ring_bytes

    @property
    def exchange_at(self) -> int:
        return self.vectors_at + self.warps // 4 * self.vector_bytes

    @property
    def barriers_at(self) -> int:
        return self.exchange_at + self.exchange_bytes

    @property
    def load_barriers_at(self) -> int:
        return self.barriers_at + 16 * MAX_STAGES

    @property
    def shared_bytes(self) -> int:
        return self.load_barriers_at + 8 * self.warps * MAX_SPAN


def window_bytes(access: Access, step_groups: int) -> int:
    return 16 * step_groups * access.group_bytes


def vector_bytes(access: Access, config: Config, task: Task) -> int:
    length = config.consumer_rows if access.path == "RowVector" else tile_groups(config, task)
    return length * CARRIER[access.dtype].itemsize


def stagings(config: Config, task: Task) -> Iterator[Staging]:
    """For each width of step, widest first, the roomiest staging that fits beside the config's stages."""
    groups = tile_groups(config, task)
    widths = [width for width in STEP_WIDTHS if width <= task.widest_step and groups % width == 0]
    for width in widths:
        least = _least(config, task, width)
        steps = min(config.consumer_rows // 64 * groups // width, max(MAX_LOAD_STEPS, least.span))
        room = (SHARED_BYTES[config.resident] - least.shared_bytes) // least.warps
        if room < 0 or (width != widths[-1] and not _has_registers(config, task, least)):
            continue
        # A second step of loads is worth more than a second slot for stores, and that more than further loads.
        slots, ahead = 1, least.span
        for is_store in (False, True, *[False] * steps):
            size = least.store_bytes if is_store else least.load_bytes
            if size <= room and (is_store or ahead < steps):
                slots, ahead, room = slots + is_store, ahead + (not is_store), room - size
        yield replace(least, store_slots=slots, load_steps=ahead)


def _least(config: Config, task: Task, width: int) -> Staging:
    groups = tile_groups(config, task)
    together = math.lcm(width, *(groups if fold.ends_at else fold.groups for fold in task.folds))
    tall = [together // 4 if fold.groups == 1 else together // fold.groups + 1 for fold in task.folds if fold.rows > 16]
    slots = [batch for traffic in task.traffic for batch in traffic.bulk_batches()]
    slots += [[access] for access in task.by_path("ScatteredOutput")]
    return Staging(
        warps=4 * config.consumers,
        step_groups=width,
        span=together // width,
        unroll=task.instructions * config.accumulators / task.plan.columns.parts <= UNROLLED_INSTRUCTIONS,
        stores_at=config.stages * config.stage_bytes,
        store_slots=1,
        store_bytes=_aligned_room(slots, width),
        load_steps=together // width,
        load_bytes=_aligned_room([task.by_path(*MATRICES)], width),
        ring_bytes=sum(2 * window_bytes(access, width) for access in task.by_path("ShiftedOutput")),
        vector_bytes=sum(vector_bytes(access, config, task) for access in task.by_path("RowVector", "ColumnVector")),
        exchange_bytes=8 * 4 * 8 * max(tall, default=0),  # four lanes, and states of up to 8 bytes
    )


def _aligned_room(batches: list[list[Access]], width: int) -> int:
    """Room for any one batch of windows. A swizzle repeats every 8 rows, and each batch must start where it does."""
    sizes = [[window_bytes(access, width) for access in batch] for batch in batches if batch]
    repeat = max(map(max, sizes), default=2) // 2
    return -(-max(map(sum, sizes), default=0) // repeat) * repeat


def registers(config: Config, task: Task, staging: Staging) -> float:
    """A guess at what a consumer thread holds at once. The compiler has the last word."""
    per_element = task.element_registers + (0 if staging.unroll else task.plan.columns.parts * staging.span)
    return config.accumulators * bool(task.problem.pairs) + per_element * staging.step_groups / 2 + task.live_values


def _has_registers(config: Config, task: Task, staging: Staging) -> bool:
    return registers(config, task, staging) <= config.registers - 16
