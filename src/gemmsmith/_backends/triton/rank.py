"""Lists the configs that suit a task, fastest first. The model's rates are roughly an H100's, and only rank."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from gemmsmith._backends.triton import operands
from gemmsmith._backends.triton.config import MAX_ACCUMULATORS, MAX_SPLITS, Config, conflict, tiles
from gemmsmith._backends.triton.paths import PROMOTED_TERMS
from gemmsmith._backends.triton.task import Task, power_of_two
from gemmsmith._problem import ALIGNMENT

# Few tiles, because a changing row count compiles each that it comes to. Beside each, its share of the peak rate.
TILES = {(128, 256): 1.0, (128, 128): 0.88, (64, 128): 0.65, (16, 64): 0.15}
PLAIN_TILES = {(128, 64): 1.0, (64, 64): 0.8, (16, 64): 0.4}  # fp32 without the tensor cores
PROMOTED_TILES = {(128, 128): 0.7, (64, 128): 0.6, (16, 64): 0.15}  # each holds two sums
# These are wide, or `a` would take more bytes than the codes.
WEIGHT_TILES = {(128, 128): 0.88, (64, 128): 0.8, (32, 128): 0.6, (16, 128): 0.4}
STREAMING_BLOCKS = 3  # on a multiprocessor, so that some decode while others wait
LINE_BYTES = 128  # of each row of A and column of B in a stage
POINTWISE_ELEMENTS, POINTWISE_GROUPS = 4096, 128
POINTWISE_FIELDS = ("block_m", "block_n", "warps")
LEAST_SHARE = 4  # steps: fewer would not fill the pipeline
MANY_GROUPS = 2048  # with more, a block that searched the offsets for only one tile would do little else

# For one multiprocessor, in a nanosecond.
BYTE_PRODUCTS = 5400  # multiply-adds on the tensor cores, times the bytes of an operand
PLAIN_PRODUCTS = 120
CACHE_BYTES, MEMORY_BYTES = 70, 23
INSTRUCTIONS = 160
DECODED = 50  # elements of a weight
TILE_NS, KERNEL_NS = 700, 2500
SEARCH_NS = 1500  # a grouped tile waits for the offsets, and only then for its first operands


@dataclass(frozen=True)
class Candidate:
    config: Config
    tiles: int
    microseconds: float


def rank(task: Task, pinned: Mapping[str, Any], members: Sequence[Task] = ()) -> list[Candidate]:
    """With `members`, the times are those of that list, for which `task` stands in all else."""
    if not task.problem.pairs:
        return [Candidate(config := _pointwise(task, pinned), math.prod(tiles(config, task)), 0.0)]
    found: dict[Config, Candidate] = {}
    reasons = []
    for (block_m, block_n), efficiency in _tiles(task).items():
        whole = _completed(task, {"block_m": block_m, "block_n": block_n, **pinned})
        if reason := conflict(whole, task):
            reasons.append(reason)
            continue
        for config in _splits(whole, task, pinned):
            found.setdefault(config, _estimate_all(config, members or [task], efficiency))
    if not found:
        raise ValueError(f"config {dict(pinned)} fits no kernel: {reasons[-1]}.")
    return sorted(found.values(), key=lambda candidate: candidate.microseconds)


def _tiles(task: Task) -> dict[tuple[int, int], float]:
    """The usual tiles, widened to hold what must meet."""
    usual = TILES if task.on_tensor_cores else PLAIN_TILES
    if task.path == "weight-only" or task.is_promoted:
        usual = PROMOTED_TILES if task.is_promoted else WEIGHT_TILES
    if task.batch_invariant:  # a small tile takes other instructions, which need not round alike
        usual = {tile: efficiency for tile, efficiency in usual.items() if tile[0] >= 64}
    if task.problem.has_ragged_rows and task.strips > 1 and task.target.capability and not task.has_copy_engine:
        usual = {tile: efficiency for tile, efficiency in usual.items() if tile != (128, 256)}  # it would spill
    least = task.strips * task.least_slots
    found: dict[tuple[int, int], float] = {}
    for (block_m, block_n), efficiency in reversed(usual.items()):
        # Each uneven block costs a pass over the whole slice.
        block_n = max(least, 64 if task.is_uneven else block_n)
        stage_bytes = task.stage_bytes(block_m, block_n, LINE_BYTES // task.dtype.itemsize)
        if task.target.capability and 3 * stage_bytes > task.target.shared_bytes and found:
            continue
        found[max(block_m, task.least_rows), block_n] = efficiency
    return dict(reversed(found.items()))


def _completed(task: Task, given: Mapping[str, Any]) -> Config:
    """Fills in the fields that follow from the tile."""
    block_m, block_n, target = given["block_m"], given["block_n"], task.target
    line = LINE_BYTES if task.on_tensor_cores else LINE_BYTES // 2
    is_small = block_m <= 32 and block_n <= 128 if task.path == "weight-only" else block_m + block_n <= 80
    if is_small and _is_in_vectors(task) and not task.batch_invariant:
        line *= 2  # a small tile needs more bytes in flight, but loaded one by one they would not fit in registers
    block_k = given.get("block_k", PROMOTED_TERMS if task.is_promoted else line // task.dtype.itemsize)

    # How wide a slice is orders the sums along a row, so under batch invariance it does not follow the tile.
    is_light = task.read_bytes == 0 and task.written_bytes <= 2 and task.strips == 1 and not task.batch_invariant
    is_light &= not task.listed  # its selected arguments take registers
    width = max(task.least_slots, 128 if is_light else 64 // task.strips if task.batch_invariant else 64)
    slices = 1 if task.is_uneven else max(1, block_n // (task.strips * width))
    slices = min(slices, 16)
    # Four warps leave registers for a second block, unless a slice is so large that each thread's share would spill.
    is_large = block_m * block_n // slices >= 128 * 128 and not is_light
    warps = max(8 if is_large else 4, block_m * block_n // (MAX_ACCUMULATORS * 32))
    if task.is_promoted or task.path == "weight-only":  # a step's product, or its decoded weight, takes registers too
        warps = max(warps, min(8, 2 * block_m * block_n // (MAX_ACCUMULATORS * 32)))
    config = Config(**{"block_k": block_k, "warps": min(warps, 16), "slices": slices, **given})

    stage_bytes = task.stage_bytes(block_m, block_n, block_k)
    if not target.capability:
        stages = 2  # AMD's pipeline passes through registers
    elif block_m * block_n == 128 * 128 and target.shared_bytes < 7 * stage_bytes + 32768:
        stages = 3  # two blocks then share a multiprocessor, and one multiplies during the other's epilogue
    else:
        stages = max(2, min(4, target.shared_bytes // stage_bytes))
    config = replace(config, stages=given.get("stages", stages))
    if "persistent" in given or conflict(config, task):
        return config
    if task.problem.ragged:
        return replace(config, persistent=task.problem.ragged.groups > MANY_GROUPS)
    by_copy_engine = all(operand.descriptor for operand in operands.arrange(config, task))
    is_plain = config.split_k == 1 and not task.has_inner_branches and task.path != "weight-only"
    return replace(config, persistent=by_copy_engine and is_plain and block_m * block_n > 128 * 128)


def _is_in_vectors(task: Task) -> bool:
    """Whether every operand can be loaded 16 bytes at a time along K."""
    if task.problem.ragged and task.problem.ragged.axis == "depth":  # a group starts at any term
        return False
    sides = [side for pair in task.problem.pairs for side in ((pair.a, pair.k), operands.stored_b(pair, task))]
    sides += [(task.problem.second_half, task.k)] if task.problem.second_half else []
    return all(
        side.strides[-1] == 1
        and not side.misalignment
        and math.gcd(k, *side.strides[:-1]) * side.dtype.itemsize % ALIGNMENT == 0
        for side, k in sides
    )


def _blocks_of_a_group(average: float, block: int) -> float:
    """Groups differ in size, so a group's last block is half full on average."""
    return max(1, average / block + 0.5)


def _steps(config: Config, task: Task) -> int:
    problem = task.problem
    if problem.ragged and problem.ragged.axis == "depth":
        return round(_blocks_of_a_group(problem.pairs[0].k / problem.ragged.groups, config.block_k))
    return sum(math.ceil(pair.k / config.block_k) for pair in problem.pairs)


def _count(config: Config, task: Task) -> int:
    """How many tiles there are, if ragged rows fall into groups at random."""
    problem, (down, across) = task.problem, tiles(config, task)
    if problem.has_ragged_rows:
        (groups,) = task.batch
        used = groups * (1 - (1 - 1 / groups) ** problem.m)
        down = min(down, round(used * _blocks_of_a_group(problem.m / used, config.block_m)))
    return problem.batches * down * across


def _residents(config: Config, task: Task) -> int:
    """How many blocks it takes to keep a multiprocessor busy."""
    return STREAMING_BLOCKS if (task.path == "weight-only" or task.problem.scales) and config.block_m <= 64 else 1


def _splits(config: Config, task: Task, pinned: Mapping[str, Any]) -> Iterator[Config]:
    yield config
    if "split_k" in pinned or pinned.get("persistent") or task.batch_invariant or task.problem.ragged or task.listed:
        return
    for residents in range(1, _residents(config, task) + 1):
        blocks = residents * task.target.multiprocessors
        splits = min(blocks // _count(config, task), _steps(config, task) // LEAST_SHARE, MAX_SPLITS)
        if splits > 1 and config.block_m * config.block_n < 128 * 128:
            yield replace(config, split_k=splits, persistent=False)


def _estimate_all(config: Config, tasks: Sequence[Task], efficiency: float) -> Candidate:
    """The mean over the tiles of the time that it would take if all were like that one."""
    counts = [_count(config, task) for task in tasks]
    total = sum(counts)
    times = (
        count / total * _estimate(config, one, efficiency, total) for one, count in zip(tasks, counts, strict=True)
    )
    return Candidate(config, total, sum(times))


def _estimate(config: Config, task: Task, efficiency: float, count: int) -> float:
    target, itemsize, area = task.target, task.dtype.itemsize, config.block_m * config.block_n
    rate = efficiency * (BYTE_PRODUCTS / itemsize if task.on_tensor_cores else PLAIN_PRODUCTS)
    term = area / rate + (config.block_n / DECODED if task.path == "weight-only" else 0)
    step = config.block_k * max(term, task.stage_bytes(config.block_m, config.block_n, 1) / CACHE_BYTES)
    main = step * math.ceil(_steps(config, task) / config.split_k)
    moved = task.read_bytes / MEMORY_BYTES + task.written_bytes / CACHE_BYTES
    epilogue = TILE_NS + area / task.strips * (moved + task.instructions / INSTRUCTIONS)
    epilogue += SEARCH_NS if task.problem.ragged else 0
    waves = math.ceil(count * config.split_k / target.multiprocessors)
    main *= max(1, (1 + _residents(config, task) / waves) / 2)
    overlaps = area <= 128 * 128 and waves > 1
    time = waves * (max(main, epilogue) + min(main, epilogue) / 3 if overlaps else main + epilogue)
    if config.split_k > 1:
        shares = config.split_k * task.problem.rows * task.problem.n * 4
        time += KERNEL_NS + 2 * shares / (CACHE_BYTES * target.multiprocessors / 2)
    return (time + KERNEL_NS) / 1000


def _pointwise(task: Task, pinned: Mapping[str, Any]) -> Config:
    width = max(task.least_slots, min(POINTWISE_GROUPS, power_of_two(task.groups)))
    config = Config(max(task.least_rows, POINTWISE_ELEMENTS // width), width, block_k=0, warps=8)
    config = replace(config, **{name: pinned[name] for name in POINTWISE_FIELDS if name in pinned})
    if config.block_m < task.least_rows or config.block_n < task.least_slots:
        raise ValueError(f"config {dict(pinned)} fits no kernel: it would cut through a reduction.")
    return config
