"""How the main loop reaches each operand: by the copy engine where that can see it, and otherwise by pointers."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal

import torch

from gemmsmith._backends.triton.config import Config, tile_groups
from gemmsmith._backends.triton.parameters import LARGEST_INT32, Descriptor, Parameters, Pointer
from gemmsmith._backends.triton.paths import WORD, Scales, scales_of
from gemmsmith._backends.triton.task import Task, power_of_two
from gemmsmith._problem import ALIGNMENT, Layout, Pair, contiguous_strides

Way = Literal["pointers", "K-major", "line-major"]
MAX_BOX = 256  # elements along an axis of what the copy engine takes at once
MAX_STRIDE_BYTES = 2**40
SOURCES = Pointer(3, torch.int32)


@dataclass(frozen=True)
class Operand:
    """`size` lines, which are rows of A or columns of B, each `k` deep. Those of 4-bit codes are seen as words."""

    place: int
    layout: Layout
    size: int
    k: int
    lines: int  # in a tile
    dealt: bool  # a tile takes a strip for each part, and not one range of lines
    descriptor: Descriptor | None
    way: Way
    scales: Scales | None

    @property
    def name(self) -> str:
        return "abcd"[self.place]


def comes_in_runs(config: Config, task: Task) -> bool:
    """Whether one range of B's columns holds a tile's parts, each in several whole runs."""
    run, parts = task.plan.columns.run, task.plan.columns.parts
    are_whole = run == power_of_two(run) and tile_groups(config, task) % run == 0
    return parts == task.strips > 1 and are_whole and not task.problem.second_half


def arrange(config: Config, task: Task) -> list[Operand]:
    problem = task.problem
    found: list[Operand] = []
    dealt = task.strips > 1 and not comes_in_runs(config, task)
    source_rows = problem.ragged.source_rows if problem.ragged else 0
    for pair in problem.pairs:
        b, b_k = stored_b(pair, task)
        for side in (
            (pair.a, source_rows or problem.m, pair.k, config.block_m, False),
            (b, problem.n, b_k, config.block_n, dealt),
        ):
            place = len(found)
            described = _described(config, task, place, *side) if task.has_copy_engine else None
            descriptor, way = described or (None, "pointers")
            found.append(Operand(place, *side, descriptor, way, scales_of(problem, place % 2)))
    return found


def stored_b(pair: Pair, task: Task) -> tuple[Layout, int]:
    """Its layout and depth, in the elements that are loaded."""
    if not task.problem.codings[1].packed:
        return pair.b, pair.k
    strides = (stride // WORD.itemsize for stride in pair.b.strides[:-1])
    return Layout(WORD, (*strides, 1), pair.b.misalignment), -(-pair.k // 32) * 4


def _described(
    config: Config, task: Task, place: int, layout: Layout, size: int, k: int, lines: int, dealt: bool
) -> tuple[Descriptor, Way] | None:
    *batch, across, along_k = layout.strides
    itemsize, run, ragged = layout.dtype.itemsize, task.plan.columns.run, task.problem.ragged
    # The copy engine cannot stop at a group's last term, pick rows, or start a line off a multiple of 16 bytes.
    if ragged and (ragged.axis == "depth" or (place == 0 and (ragged.source_rows or along_k != 1))):
        return None
    if place and task.problem.second_half:  # a block comes from one tensor
        return None
    # Each axis: its size, its stride, and how much of it a step takes.
    axes = [(size, across, lines)]
    if dealt:
        if run * task.plan.columns.parts != size and run % tile_groups(config, task):
            return None
        axes = [(size // run, run * across, task.strips), (run, across, lines // task.strips)]
    way: Way
    if along_k == 1 or (k == 1 and across != 1):
        deep = config.block_k // 8 if task.problem.codings[place % 2].packed else config.block_k
        way, axes = "K-major", [*axes, (k, 1, deep)]
    elif across == 1 and itemsize == 2 and not dealt:  # the tensor cores take any other block K-major only
        way, axes = "line-major", [(k, along_k, config.block_k), *axes]
    else:
        return None
    if unit := math.gcd(*batch):  # all batch axes become one, on which each product lies at some multiple of this
        last = sum((count - 1) * stride for count, stride in zip(task.batch, batch, strict=True))
        axes.insert(0, (last // unit + 1, unit, 1))
    strides = [stride if count > 1 else ALIGNMENT for count, stride, _ in axes[:-1]]
    shape, _, block = zip(*axes, strict=True)
    if layout.misalignment or max(block) > MAX_BOX or max(shape) > LARGEST_INT32:
        return None
    if not all(0 < stride * itemsize < MAX_STRIDE_BYTES and stride * itemsize % ALIGNMENT == 0 for stride in strides):
        return None
    return Descriptor(Pointer(place, layout.dtype, is_fp8=task.path == "fp8"), shape, (*strides, 1), block), way


def spell(operand: Operand, config: Config, task: Task, parameters: Parameters) -> list[str]:
    """Lines that set `a_tile`, or its like, to what `fetch` takes, for the tile at `batch`, `row` and `group`."""
    name, layout, parts, ragged = operand.name, operand.layout, task.plan.columns.parts, task.problem.ragged
    batch = list(layout.strides[:-2])
    vector = ALIGNMENT // layout.dtype.itemsize
    if operand.place and task.problem.second_half:
        return _joined(operand, task.problem.second_half, parameters)
    run = parameters.integer("run", task.plan.columns.run, 16, 8, 4) if operand.dealt else ""
    if operand.descriptor:
        unit = math.gcd(*batch)
        outer = [" + ".join(_batch_digits(task, [stride // unit for stride in batch], parameters))] if unit else []
        lines = [f"group // {run} * {parts}", f"group % {run}"] if operand.dealt else [_first_line(operand, task)]
        before, after = ([*outer, *lines], []) if operand.way == "K-major" else (outer, lines)
        return [f"{name}_tile = {parameters.descriptor(name, operand.descriptor)}, {_tuple(before)}, {_tuple(after)}"]

    pointer = Pointer(operand.place, layout.dtype, is_fp8=task.path == "fp8")
    start = parameters.pointer(name, pointer, layout.misalignment)
    start = " + ".join([start, *_batch_digits(task, batch, parameters, vector)])
    lines = numbered(operand, task, parameters)
    pitch, step = _strides(name, layout, operand.size, operand.k, parameters)
    start += f" + begin * {step}" if ragged and ragged.axis == "depth" else ""
    return [*lines, f"{name}_tile = {start} + {name}_lines * {pitch}, {name}_exist, {step}"]


def _strides(name: str, layout: Layout, size: int, k: int, parameters: Parameters) -> list[str]:
    """From line to line, and from term to term."""
    vector = ALIGNMENT // layout.dtype.itemsize
    return [
        "1" if value == 1 else parameters.integer(f"{name}_{stem}", value, vector, wide=value * count > LARGEST_INT32)
        for stem, value, count in zip(("pitch", "step"), layout.strides[-2:], (size, k), strict=True)
    ]


def _joined(operand: Operand, second: Layout, parameters: Parameters) -> list[str]:
    """Each of a tile's two strips points into its own half of B."""
    starts, steps, half = [], [], operand.size // 2
    for place, (name, layout) in enumerate((("left", operand.layout), ("right", second)), 1):
        pitch, step = _strides(name, layout, half, operand.k, parameters)
        start = parameters.pointer(name, Pointer(place, layout.dtype), layout.misalignment)
        starts.append(f"{start} + b_lines * {pitch}")
        steps.append(step)
    is_alike = operand.layout.strides[-1] == second.strides[-1]
    step = steps[0] if is_alike else f"tl.where(b_is_left, {', '.join(steps)})[None, :]"
    return [
        "b_lines = group + tl.arange(0, BLOCK_N) % (BLOCK_N // 2)",
        "b_is_left = tl.arange(0, BLOCK_N) < BLOCK_N // 2",
        f"b_exist = b_lines < {parameters.integer('part_groups', half, 16, 8, 4)}",
        f"b_tile = tl.where(b_is_left, {', '.join(starts)}), b_exist, {step}",
    ]


def _first_line(operand: Operand, task: Task) -> str:
    parts = task.plan.columns.parts
    return "row" if operand.place % 2 == 0 else "group" if parts == 1 else f"group * {parts}"


def numbered(operand: Operand, task: Task, parameters: Parameters) -> list[str]:
    """Lines that set `a_lines`, or its like, to the numbers of the tile's lines, and `a_exist` to which there are."""
    name, parts, ragged = operand.name, task.plan.columns.parts, task.problem.ragged
    if operand.dealt:
        run = parameters.integer("run", task.plan.columns.run, 16, 8, 4)
        width = operand.lines if operand.scales else "BLOCK_N"
        groups = parameters.integer("part_groups", operand.size // parts, 16, 8, 4)
        line = f"dealt_columns(group, {groups}, {run}, {parts}, {operand.lines // task.strips}, {width})"
        lines = [f"{name}_lines, {name}_exist = {line}"]
    elif ragged and ragged.axis == "rows" and operand.place == 0:
        lines = ["a_lines = row + tl.arange(0, BLOCK_M)", "a_exist = a_lines < m"]
        if ragged.source_rows:
            sources = parameters.pointer("sources", SOURCES, None)
            lines.append(f"a_lines = tl.load({sources} + a_lines, a_exist, 0)")
    else:
        # Neighbouring lines are loaded at once only if the edge cannot fall between them.
        vector = ALIGNMENT // operand.layout.dtype.itemsize if operand.layout.strides[-2] == 1 else 1
        size = parameters.integer(
            f"{name}_size", operand.size, *[16, 4] * bool(operand.scales and operand.place), vector
        )
        first = _first_line(operand, task)
        lines = [f"{name}_lines = {first} + tl.arange(0, {operand.lines})", f"{name}_exist = {name}_lines < {size}"]
    return lines


def _batch_digits(task: Task, strides: list[int], parameters: Parameters, vector: int | None = None) -> list[str]:
    """What `batch` adds to a coordinate, or, given `vector`, to a pointer."""
    sizes, digits = task.batch, []
    for axis, (size, unit, stride) in enumerate(zip(sizes, contiguous_strides(sizes), strides, strict=True)):
        if stride:
            digit = "batch" + (f" // {parameters.integer(f'batch_unit{axis}', unit)}" if unit > 1 else "")
            digit += f" % {parameters.integer(f'batch_size{axis}', size)}" if axis else ""
            name = parameters.integer(parameters.fresh("batch_stride"), stride, vector or 1, wide=bool(vector))
            digits.append(f"{digit} * {name}")
    return digits


def _tuple(entries: list[str]) -> str:
    return f"({', '.join(entries)}{',' * (len(entries) == 1)})"
