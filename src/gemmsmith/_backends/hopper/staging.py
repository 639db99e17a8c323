"""How an epilogue passes through the shared memory that the pipeline's stages leave over."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gemmsmith._backends.hopper.access import STEP_WIDTHS, Access
from gemmsmith._backends.hopper.config import MAX_STAGES, Config
from gemmsmith._backends.hopper.demand import Demand
from gemmsmith._backends.hopper.task import Task
from gemmsmith._epilogue.scalar import CARRIER

SHARED_BYTES = 227 * 1024
USABLE_REGISTERS = 224  # of 240, by the guess below
UNROLLED_INSTRUCTIONS = 4096  # past this an epilogue loops, to keep its code and its compile time small
MAX_LOAD_STEPS = 8
MAX_SPAN = 16
TICKET_BYTES = 16
QUEUE_BYTES = TICKET_BYTES + 4 * (32 + 16)  # four jobs, each with two barriers


class Staging(NamedTuple):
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
    queue_bytes: int
    transposed_bytes: int  # through which a swapped sum passes
    recomputes: bool = False  # each pass over a span starts from acc, and keeps nothing else of the one before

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
    def transposed_at(self) -> int:
        return self.exchange_at + self.exchange_bytes

    @property
    def barriers_at(self) -> int:
        return self.transposed_at + self.transposed_bytes

    @property
    def load_barriers_at(self) -> int:
        return self.barriers_at + 16 * MAX_STAGES

    @property
    def queue_at(self) -> int:
        return self.load_barriers_at + 8 * self.warps * MAX_SPAN

    @property
    def shared_bytes(self) -> int:
        return self.queue_at + self.queue_bytes


def window_bytes(access: Access, step_groups: int) -> int:
    return 16 * step_groups * access.group_bytes


def vector_bytes(access: Access, config: Config, task: Task) -> int:
    length = config.consumer_rows if access.path == "RowVector" else config.held_n // task.demand.parts
    return length * CARRIER[access.dtype].itemsize


def stagings(config: Config, demand: Demand) -> Iterator[Staging]:
    """For each width of step, widest first, the roomiest staging that fits beside the config's stages."""
    groups, allowed = config.held_n // demand.parts, STEP_WIDTHS[:2] if config.flipped else STEP_WIDTHS
    widths = [width for width in allowed if width <= demand.widest_step and groups % width == 0]
    for width in widths:
        least = _least(config, demand, width)
        steps = min(config.consumer_rows // 64 * groups // width, max(MAX_LOAD_STEPS, least.span))
        room = (SHARED_BYTES - least.shared_bytes) // least.warps
        if room < 0 or (width != widths[-1] and registers(config, demand, least) > USABLE_REGISTERS):
            continue
        # A second step of loads is worth more than a second slot for stores, and that more than further loads.
        slots, ahead = 1, least.span
        for is_store in (False, True, *[False] * steps):
            size = least.store_bytes if is_store else least.load_bytes
            if size <= room and (is_store or ahead < steps):
                slots, ahead, room = slots + is_store, ahead + (not is_store), room - size
        yield least._replace(store_slots=slots, load_steps=ahead)


def _least(config: Config, demand: Demand, width: int) -> Staging:
    groups, folds = config.held_n // demand.parts, demand.folds
    together = math.lcm(width, *(groups if fold.ends_at else fold.groups for fold in folds))
    tall = [together // 4 if fold.groups == 1 else together // fold.groups + 1 for fold in folds if fold.rows > 16]
    return Staging(
        warps=4 * config.consumers,
        step_groups=width,
        span=together // width,
        unroll=demand.instructions * config.accumulators / demand.parts <= UNROLLED_INSTRUCTIONS,
        stores_at=config.stages * config.stage_bytes,
        store_slots=1,
        store_bytes=16 * width * _aligned_room(demand.stored_bytes) // 2,
        load_steps=together // width,
        load_bytes=16 * width * _aligned_room([demand.loaded_bytes]) // 2,
        ring_bytes=16 * width * demand.ring_bytes,
        vector_bytes=config.consumer_rows * demand.row_vector_bytes + groups * demand.column_vector_bytes,
        exchange_bytes=8 * 4 * 8 * max(tall, default=0),  # eight warps, four lanes, and states of up to 8 bytes
        queue_bytes=QUEUE_BYTES if demand.ragged else 0,
        transposed_bytes=min(config.block_m, 128) * 256 * config.feed.is_swapped,
    )


def _aligned_room(batches: Sequence[tuple[int, ...]]) -> int:
    """Room for any one batch of windows, in half windows of one-byte groups.

    A swizzle repeats every half window, and each batch must start where it does.
    """
    repeat = max((size for batch in batches for size in batch), default=1)
    return -(-2 * max(map(sum, batches), default=0) // repeat) * repeat


def registers(config: Config, demand: Demand, staging: Staging) -> float:
    """A guess at what a consumer thread holds at once, out of 240. The compiler has the last word."""
    per_element = demand.element_registers + (0 if staging.unroll else demand.parts * staging.span)
    held = config.accumulators * demand.has_product + per_element * staging.step_groups / 2 + demand.live_values
    if config.consumers == 1:
        return held - 15  # it has 255
    return held + (demand.producer_registers - 24) / 2
