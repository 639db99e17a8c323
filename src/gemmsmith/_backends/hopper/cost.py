"""Estimates the times of many kernels at once, from their shapes and the epilogue's weight, with no timing.

Costs are in nanoseconds. The constants are a least-squares fit, in logarithms, to timings on an H100 of about a
hundred products of many shapes and epilogues, each with the configs that could be its best, replayed from CUDA graphs
on cold inputs. Several stand for more than their names say, so they hold only together.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy import ceil, floor, maximum, minimum, where
from numpy.typing import NDArray

from gemmsmith._backends.hopper.config import Config, boxes, cluster_room, slab_rows
from gemmsmith._backends.hopper.demand import Demand
from gemmsmith._backends.hopper.schedule import is_helped
from gemmsmith._backends.hopper.staging import Staging, registers
from gemmsmith._backends.hopper.task import Task

Array = NDArray[np.float64]

LAUNCH = 1000.0
FIRST_STAGE = 2.41  # what a tile's lines add at the start, each
CLUSTER_LAUNCH = 430.0
# For each stage. A line is 128 bytes of a row of A or a column of B.
CYCLE = 0.435  # of the tensor cores
HEAT = 0.324  # what the clock loses with every multiprocessor busy
OPERAND_READ = 0.383  # by wgmma, for each line
STAGE = 11.7
LONE_CONSUMER = 1.36
RECEIVED_LINE = 0.712  # landing here, whoever asked
REQUESTED_LINE = 0.0188  # asked of L2 by this block, with every multiprocessor busy
CROWDED_LINE = 3.11  # on top of that, where other blocks ask for it too
CLUSTERED_LINE = 3.87  # in place of that, where they are in other clusters
SHARING = 0.367  # the power of their number by which either falls
STRADDLING_LINE = 1.52  # on top, where it is not one cache line
FILLED_LINE = 0.568  # past the last column
REQUEST = 1.91  # to the copy engine
LATENCY = 988.0  # of a load, which the stages in flight must cover
CLUSTER_LATENCY = 69.5
CAPTURE_LATENCY = 24.3  # for each byte of a group that the other consumer reads meanwhile
DRIFT = 0.0572  # what blocks that share no loads lose, as they fall out of step over a long sum
# For each epilogue of a warp.
TILE = 223.0
WINDOW = 102.0
FLIPPED_WINDOW = 200.0
INSTRUCTION = 0.835  # by itself
CONTENDED_INSTRUCTION = 1.27  # while the other consumer keeps the tensor cores busy
SPECIAL = 5.49
LATE_LOAD = 117.0
LATE_BYTE = 10.4
MOVED_LINE = 3.39
CONTENDED_LINE = 0.557  # what it takes from the main loop's loads
INTERFERENCE = 0.0583  # the part of a hidden epilogue that shows
# For a shared sum.
HANDOVER = 811.0
GIVEN_LINE = 0.128
GATHERED_LINE = 1.03
GATHERING = 150.0  # for each round of loads
HELPING = 3070.0
# For the whole kernel.
MEMORY = 0.869  # the time of the bytes moved, over the least
NARROW_STREAM = 0.135  # what that loses in each multiprocessor that takes no part
BLEND = 6.28  # how sharply the larger of two costs hides the smaller
MEMORY_BLEND = 2.74
HIDING_BLEND = 1.78
# Not fitted: the margins by which a kernel must lead, of kinds whose times stray furthest above their estimates.
SPILL = 1.3
SHARING_CODE = 1.015
NARROW_STEPS = 1.05  # of 16 groups, in a large tile
NARROW_BOXES = 1.02  # of a B whose columns are neighbours in memory
TALL_RAGGED = 1.12  # in a group's last tile, one consumer often has all the rows
STACKED_RAGGED = 1.06  # and where four consumers share the rows of a cluster, some often have none
PROMOTED_RAGGED = 0.2  # the power of a promoted tile's width: a lone consumer hides none of its additions
WIDE_GROUPED = 1.1  # of decoded weights, ragged or in a list: 256 columns
PAIRED_GROUPED = 1.03  # and a cluster
GATHERED_ROW = 1.9  # what a line adds where lanes copy it
SHIFTED = 1.5  # an epilogue that nothing hides, where lanes shift its rows into line
SHIFTED_ROW = 8.0  # what each row of such a tile adds, for the sectors that it shares with its neighbours
QUADS = 1.05  # clusters of four
SHALLOW = 1.02  # three stages or two, with no captures to make room for
# Fitted by themselves, to some 30 quantized products.
PROMOTION = 45.8
PROMOTED_SUM = 0.525
DECODE = 0.848  # of 64 terms of a column
DECODE_BLEND = 1.47
SWAPPED_STAGE = 72.2
LISTED_STAGE = 36.0  # in its place for a list, chosen by the timings of 34 lists
SWAPPED_TILE = 977.0
TRANSPOSED_SUM = 0.0175


class Sizes(NamedTuple):
    """A product, as far as it bears on speed. Any field may be an array. Ragged groups count as a batch of equals."""

    m: int
    groups: int
    depth: int  # in lines of A
    batches: int
    a_straddles: bool
    b_straddles: bool
    multiprocessors: int
    bytes_per_ns: float

    @staticmethod
    def of(task: Task) -> Sizes:
        operands, target = task.operands, task.target
        straddles = (operand.pitch * operand.itemsize % 128 > 0 for operand in (operands.a, operands.b))
        m, depth, batches = task.problem.m, task.depth, task.problem.batches
        if (ragged := task.problem.ragged) and ragged.axis == "rows":
            batches = min(ragged.groups, m)
            m = -(-m // batches)
        elif ragged:
            depth = 1 + operands.a.k // (64 * batches)
        sizes = (m, operands.groups, depth, batches)
        return Sizes(*sizes, *straddles, target.multiprocessors, target.bytes_per_ns)  # type: ignore[call-arg]

    def seen_by(self, k: Kernels) -> Sizes:
        """A flipped kernel's rows are the product's columns."""
        pairs = {"m": "groups", "groups": "m", "a_straddles": "b_straddles", "b_straddles": "a_straddles"}
        own: dict[str, Any] = self._asdict()
        own |= {name: where(k.flipped, own[other], own[name]) for name, other in pairs.items()}
        return Sizes(**own)


class Kernels(NamedTuple):
    """Each field has one row for each kernel."""

    block_m: Array
    block_n: Array
    wgmma_n: Array
    slab_rows: Array
    lines: Array  # of each row of A, in a stage
    pingpong: Array
    cluster_m: Array
    cluster_n: Array
    stages: Array
    consumers: Array
    accumulators: Array
    a_box: Array
    b_box: Array
    step_groups: Array
    load_steps: Array
    unroll: Array
    registers: Array
    flipped: Array
    a_k_major: Array
    b_k_major: Array
    config: Array  # a number, which those share that differ only in their staging

    @staticmethod
    def of(ways: Sequence[tuple[Config, Staging]], demand: Demand) -> Kernels:
        numbers: dict[Config, int] = {}
        rows = [
            (
                *(c.block_m, c.block_n, c.wgmma_n, slab_rows(c, demand), c.line_bytes[0] / 128),
                *(c.pingpong, c.cluster_m, c.cluster_n, c.stages),
                *(c.consumers, c.accumulators, *boxes(c, own)),
                *(s.step_groups, s.load_steps, s.unroll, registers(c, own, s)),
                *(c.flipped, own.a_k_major, own.b_k_major, numbers.setdefault(c, len(numbers))),
            )
            for c, s in ways
            if (own := demand.flipped if c.flipped else demand)
        ]
        return Kernels(*np.array(rows, dtype=float).T[:, :, None])

    def some(self, rows: Sequence[int]) -> Kernels:
        return Kernels(*(column[list(rows)] for column in self))


class Estimates(NamedTuple):
    nanoseconds: Array
    splits: Array
    band: Array
    tiles: Array
    waves: Array
    down: Array  # in clusters
    across: Array
    bounds: dict[str, Array]  # the time that each resource would take by itself


def estimate(k: Kernels, demand: Demand, sizes: Sizes, split_k: Array, split_all: bool) -> Estimates:
    """Each kernel's time with each `split_k`. The jobs are dealt as `schedule` deals them."""
    sizes, cluster, groups = sizes.seen_by(k), k.cluster_m * k.cluster_n, k.block_n / demand.parts
    down, across = ceil(sizes.m / (k.block_m * k.cluster_m)), ceil(sizes.groups / (groups * k.cluster_n))
    products, b_share = _products(k, demand), demand.feed.bits[1] / demand.feed.bits[0]
    if demand.ragged == "rows":  # a group's last tile is half full on average, and its empty slabs are skipped
        filling, slabs = sizes.m / (k.block_m * k.cluster_m), k.block_m / k.slab_rows
        down = maximum(filling + 0.5 + 0.5 * np.exp(-2 * filling), 1)  # some groups are well above the mean
        if demand.feed.is_swapped:
            used = minimum(maximum(sizes.m / k.slab_rows + 0.5, down) / (down * slabs), 1)
        else:
            used = minimum(1 - (0.5 - 0.5 / slabs) / (down * k.cluster_m), ceil(sizes.m / k.slab_rows + 0.5) / slabs)
        products = products * used
    elif demand.listed:  # so are those of a member's last tile
        slabs, last_rows = k.block_m / k.slab_rows, sizes.m - (down - 1) * k.block_m * k.cluster_m
        products = products * (down - 1 + minimum(ceil(last_rows / k.slab_rows) / slabs, 1)) / down
    if demand.feed.is_swapped:
        stage = LISTED_STAGE if demand.listed else SWAPPED_STAGE
        products = _blend(products, DECODE * k.block_n, sharpness=DECODE_BLEND) + stage / k.lines
    count, room = down * across * sizes.batches, cluster_room(sizes.multiprocessors, cluster)
    whole = 0 * count if split_all else floor(count / room)
    rest = count - whole * room
    splits = minimum(
        minimum(split_k, ceil(sizes.depth / k.lines)), room if split_all else floor(room / maximum(rest, 1))
    )
    last = ceil(rest / floor(room / splits))  # waves
    rows = minimum(k.block_m, sizes.m)

    band = _band(k, demand, sizes)
    height = minimum(down, maximum(band, room / across))
    sharers = (minimum(across, maximum(room / height, 1)), height)
    filled = (across * groups * k.cluster_n - sizes.groups) * demand.parts / k.cluster_n
    alone, contended = _epilogues(k, demand)

    def wave(depth: Array | int, busy: Array | int) -> tuple[Array, Array, Array, Array]:
        """A tile's time in mid-kernel and at the kernel's end, and its products' and its loads' own times."""
        multiplying = depth * products * (1 + HEAT * busy)
        loading = depth * _loads(k, demand, sizes, rows, sharers, busy, filled / where(whole, across, 1))
        lines = rows * groups * (demand.read_bytes + demand.written_bytes) / 128 * busy
        main, epilogue = _blend(multiplying, loading), _blend(alone, lines * MOVED_LINE)
        beside = _blend(multiplying, loading + lines * CONTENDED_LINE)
        hidden = _blend(beside, contended, sharpness=HIDING_BLEND) + INTERFERENCE * contended
        return where(k.pingpong, hidden, main + epilogue), main + epilogue, multiplying, loading

    steady, final, multiplying, loading = wave(sizes.depth, 1)
    busy = minimum(rest * splits / room, 1)
    last_steady, last_final, last_multiplying, last_loading = wave(sizes.depth / splits, busy)
    sharing = where(splits > 1, _sharing(k, rows, splits), 0)
    ends = where(last > 0, (last - 1) * last_steady + last_final + last * sharing, final - steady)

    operand_bytes = 128 * sizes.depth * (sizes.m + sizes.groups * demand.parts * b_share)
    moved = sizes.batches * (operand_bytes + sizes.m * sizes.groups * (demand.read_bytes + demand.written_bytes))
    memory = moved / sizes.bytes_per_ns * (MEMORY + NARROW_STREAM * (1 - where(whole, 1, busy)))
    drift = 1 + DRIFT * (cluster == 1) * minimum(sizes.depth / 128, 1) * minimum(whole / 8, 1) * loading / steady
    total = _blend(whole * steady * drift + ends, memory + sharing / 2, sharpness=MEMORY_BLEND)
    total = total + LAUNCH + FIRST_STAGE * (rows + k.block_n) + CLUSTER_LAUNCH * (cluster > 1)
    total = total + SHIFTED_ROW * bool(demand.ring_bytes) * rows * (whole + last)
    total = total * where(cluster > 2, QUADS, 1) * where(k.registers > 226, SPILL, 1)
    total = total * where(split_k > 1, SHARING_CODE, 1)
    total = total * where((k.step_groups == 16) & (k.accumulators > 64), NARROW_STEPS, 1)
    total = total * where(k.b_k_major, 1, where(k.b_box < 64, NARROW_BOXES, 1))
    total = total * where((k.stages < 4) & (demand.read_bytes == 0), SHALLOW, 1)
    if demand.feed.is_swapped and (demand.ragged or demand.listed):
        total = total * where(k.block_n == 256, WIDE_GROUPED, 1) * where(cluster > 1, PAIRED_GROUPED, 1)
    elif demand.ragged == "rows":
        total = total * where(k.block_m == 256, TALL_RAGGED, 1)
        total = total * where((k.cluster_m > 1) & (k.pingpong == 0), STACKED_RAGGED, 1)
        total = total * maximum(k.block_n / 128, 1) ** (PROMOTED_RAGGED * (demand.feed.kind == "promoted"))
    bounds = {
        "tensor cores": whole * multiplying + last * last_multiplying,
        "loads from L2": whole * loading + last * last_loading,
        "the epilogue": (whole + last) * where(k.pingpong, contended, alone),
        "device memory": memory,
    }
    return Estimates(total, splits, band, count * cluster, whole + last, down, across, bounds)


def _blend(*costs: Array | float, sharpness: float | None = None) -> Array:
    power = sharpness or BLEND
    return np.asarray(sum(cost**power for cost in costs) ** (1 / power))


def _band(k: Kernels, demand: Demand, sizes: Sizes) -> Array:
    """L2 serves a line faster when many blocks ask at once. So a wave should hold few different tiles of the operand
    that a cluster does not share: of A, unless B is too large to stay in L2 from one band to the next."""
    b_bytes = sizes.groups * demand.parts * sizes.depth * 128 * demand.feed.bits[1] / demand.feed.bits[0]
    shared = where(b_bytes >= 64 << 20, 8, where((b_bytes > 8 << 20) | (k.pingpong == 0), 4, 2))
    return where(k.cluster_m == 1, floor(2048 / k.block_m), shared)


def _products(k: Kernels, demand: Demand) -> Array:
    """For one line of A. A narrow wgmma waits for shared memory, since it reads A anew."""
    if demand.feed.is_swapped:
        return np.asarray(k.block_n / 64 * 2 * CYCLE * k.block_m)
    passes = k.block_m / 64 * k.block_n / k.wgmma_n
    issuing = STAGE + LONE_CONSUMER * ((k.consumers == 1) | (k.pingpong > 0))
    each = _blend(2 * CYCLE * k.wgmma_n, OPERAND_READ * (64 + k.wgmma_n))
    if demand.feed.kind == "promoted":  # a consumer waits for its products, and then adds them
        each = _blend(each, (each + PROMOTION + PROMOTED_SUM * k.wgmma_n) / k.consumers)
    return np.asarray(passes * each + issuing)


def _loads(
    k: Kernels,
    demand: Demand,
    sizes: Sizes,
    rows: Array,
    sharers: tuple[Array, Array],
    busy: Array | int,
    filled: Array,
) -> Array:
    """What it takes to fill one stage: the slowest of this multiprocessor's port, L2, and the wait for a load."""
    columns = k.block_n * demand.feed.bits[1] / demand.feed.bits[0]  # as lines
    landing = RECEIVED_LINE * (rows + columns) + GATHERED_ROW * rows * demand.gathers
    landing = landing + FILLED_LINE * minimum(filled, k.block_n / k.cluster_m) * k.b_k_major
    serving, cluster = 0 * landing, k.cluster_m * k.cluster_n
    sides = (
        (rows, k.block_m, k.cluster_n, k.a_box, k.a_k_major, sizes.a_straddles, sharers[0]),
        (columns, k.block_n, k.cluster_m, k.b_box, k.b_k_major, sizes.b_straddles, sharers[1]),
    )
    for lines, size, halves, box, k_major, straddles, readers in sides:
        crowded = where(cluster > halves, CLUSTERED_LINE, CROWDED_LINE) * minimum(readers - 1, 1) / readers**SHARING
        each = (REQUESTED_LINE + crowded + STRADDLING_LINE * straddles) * where(k_major, 1, (64 / box) ** 0.5)
        serving = serving + lines / halves * each * busy
        landing = landing + REQUEST * size / where(k_major, halves, 1) / box
    latency = LATENCY + CLUSTER_LATENCY * (cluster > 1) + CAPTURE_LATENCY * demand.read_bytes * k.pingpong
    in_flight = k.stages - (1.75 if demand.feed.is_swapped else 1)  # which keeps a stage until the next one is decoded
    return _blend(landing, serving, latency / in_flight / k.lines)


def _epilogues(k: Kernels, demand: Demand) -> tuple[Array, Array]:
    """A tile's epilogue with the multiprocessor to itself, and beside the other consumer's products."""
    elements = k.accumulators / demand.parts
    steps = elements * 2 / k.step_groups
    slots = demand.slots + (1 - k.unroll) * demand.parts
    waits = TILE + steps * demand.windows * where(k.flipped, FLIPPED_WINDOW, WINDOW)
    waits = waits + (LATE_LOAD * (demand.read_bytes > 0) + LATE_BYTE * demand.read_bytes) * (steps / k.load_steps - 1)
    warps = where(k.pingpong + (k.block_m <= 64), 1, k.consumers)  # on one scheduler
    waits = waits + (SWAPPED_TILE + TRANSPOSED_SUM * k.block_m * k.block_n) * demand.feed.is_swapped
    alone = waits + elements * warps * _blend(slots * INSTRUCTION, demand.special * SPECIAL)
    alone = alone * (SHIFTED if demand.ring_bytes else 1)
    return alone, waits + elements * _blend(slots * CONTENDED_INSTRUCTION, demand.special * SPECIAL)


def _sharing(k: Kernels, rows: Array, splits: Array) -> Array:
    """From the end of the shares' products to the start of their epilogue."""
    lines = rows * k.block_n / 32
    rounds = k.accumulators / maximum(208 - k.accumulators, 8)
    gathered = GATHERED_LINE * lines + GATHERING * rounds
    adding = where(is_helped(rows, k.block_n, splits), HELPING + 2 * gathered, (splits - 1) * gathered)
    return np.asarray(HANDOVER + GIVEN_LINE * lines + adding)
