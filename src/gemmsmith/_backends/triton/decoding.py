"""Writes what the main loop is told of an operand of codes: where its scales lie, and how to decode it."""

from __future__ import annotations

import math
from dataclasses import replace

import torch

from gemmsmith._backends.triton import operands
from gemmsmith._backends.triton.config import Config
from gemmsmith._backends.triton.operands import Operand
from gemmsmith._backends.triton.parameters import LARGEST_INT32, STORAGE, Parameters, Pointer
from gemmsmith._backends.triton.paths import LEAST_DEEP, NAMES, Scales
from gemmsmith._backends.triton.task import Task
from gemmsmith._formats import E4M3, E8M0
from gemmsmith._problem import ALIGNMENT

LEAST_COPY_BYTES = 4  # a thread's load is not run ahead of its step unless it is so wide
LEAST_LEFT_ROWS = 64  # Hopper's and Blackwell's fastest instructions take no shorter left operand


def multiply(a: Operand, b: Operand, shares: str, config: Config, task: Task, parameters: Parameters) -> list[str]:
    """The lines of the main loop, given `a_tile` and `b_tile`. `shares` names the split, and how many there are."""
    lines = [line for side in (a, b) for line in _with_scales(side, config, task, parameters)]
    k = parameters.integer("a_k", a.k, ALIGNMENT, ALIGNMENT // task.dtype.itemsize)
    is_swapped = _has_group_products(task) and (task.path == "weight-only" or config.block_m < LEAST_LEFT_ROWS)
    left, right = (b, a) if is_swapped else (a, b)
    given = [f"{left.name}_tile, {right.name}_tile, {k}, {shares}, BLOCK_K"]
    given += [f"({', '.join(_how(side, _held(b, task), config, task))})" for side in (left, right)]
    given.append(f'"{_summing(task)}"')
    call = f"multiply_codes({'tl.trans(acc)' if is_swapped else 'acc'}, {', '.join(given)})"
    return [*lines, f"acc = tl.trans({call})" if is_swapped else f"acc = {call}"]


def _summing(task: Task) -> str:
    """Hopper reads a decoded weight from registers for as long as its product runs, so each step waits for its own.

    Triton would leave products running, and ptxas before 13.3 then decodes the next step into the same registers.
    """
    if task.path == "weight-only" and task.target.capability == (9, 0):
        return "awaited"
    return "promoted" if task.is_promoted else "direct"


def _has_group_products(task: Task) -> bool:
    """Hopper and the B200 read the right operand from shared memory only, so a decoded weight goes on the left."""
    return task.target.capability is not None and task.target.capability[0] in (9, 10)


def _with_scales(operand: Operand, config: Config, task: Task, parameters: Parameters) -> list[str]:
    name, scales = operand.name, operand.scales
    if scales is None:
        return [f"{name}_tile = ({name}_tile,)"]
    # A strip of columns that lies in one block takes one scale, which saves registers and half a promotion's work.
    width = operand.lines // task.strips if operand.dealt else operand.lines
    is_in_block = scales.lines % width == 0 and not (operand.dealt and task.plan.columns.run % width)
    if task.path == "fp8" and operand.place == 1 and is_in_block and not task.is_uneven:
        lines = operands.numbered(replace(operand, lines=operand.lines // width), task, parameters)
    else:
        lines = operands.numbered(operand, task, parameters) if operand.descriptor else []
    block = f"{name}_lines" + (f" // {parameters.integer(f'{name}_block', scales.lines)}" if scales.lines > 1 else "")
    stems = [f"{name}_{kind}" for kind in ("scales", "zeros")[: len(scales.layouts)]]
    for place, (stem, layout) in enumerate(zip(stems, scales.layouts, strict=True), scales.place):
        group, across, along_k = layout.strides
        start = parameters.pointer(f"{stem}_start", Pointer(place, layout.dtype), layout.misalignment)
        vectors = (ALIGNMENT, LEAST_COPY_BYTES) if across == 1 else ()
        if group and task.problem.ragged:
            start += f" + batch * {parameters.integer(f'{stem}_group', group, *vectors, wide=True)}"
        is_wide = max(across * -(-operand.size // scales.lines), along_k * -(-task.k // scales.terms)) > LARGEST_INT32
        pitch = "" if across == 1 else f" * {parameters.integer(f'{stem}_pitch', across, wide=is_wide)}"
        step = parameters.integer(f"{stem}_step", along_k, *vectors, wide=is_wide)
        lines.append(f"{stem} = {start} + {block}{pitch}, {name}_exist, {step}")
    return [*lines, f"{name}_tile = {name}_tile, {', '.join(stems)}"]


def _how(operand: Operand, held: int, config: Config, task: Task) -> list[str]:
    """What `fetch_codes` takes as HOW."""
    way, scales = f'"{operand.way}"', operand.scales
    if task.path == "fp8":
        return [way, '"fp8"', *([str(scales.terms)] if scales else [])]
    if operand.place == 0:
        return [way, '"plain"', str(held)]
    how = [way, f'"{task.element}"', str(held), f"tl.{STORAGE[task.dtype].name}"]
    if scales is None:
        return how
    grain, arithmetic = _grain(scales, config, task), STORAGE[_arithmetic(scales, task.dtype)].name
    how += [f'"{NAMES.get(scales.dtype, "plain")}"', f'"{scales.zero_points}"', str(scales.terms), str(grain)]
    return [*how, f"tl.{arithmetic}", str(task.k % grain != 0)]


def _held(b: Operand, task: Task) -> int:
    """How many neighbouring terms Triton gives a thread of woven codes. It follows the narrowest load.

    A wrong guess costs a pass through shared memory, and changes no value.
    """
    if not task.problem.codings[1].packed or not task.target.capability or _has_group_products(task):
        return 2
    return 8 if b.scales and any(layout.dtype.itemsize == 1 for layout in b.scales.layouts) else 4


def _grain(scales: Scales, config: Config, task: Task) -> int:
    """For how many terms a scale is loaded. Too few scales would leave a thread no load that can run ahead."""
    itemsize = min(layout.dtype.itemsize for layout in scales.layouts)
    grain = math.gcd(scales.terms, config.block_k, 0 if task.k % LEAST_DEEP else task.k)
    if task.target.capability and itemsize < LEAST_COPY_BYTES:
        needed = config.warps * task.target.lanes * LEAST_COPY_BYTES // itemsize
        grain = min(grain, max(LEAST_DEEP, config.block_n * config.block_k // needed))
    return grain


def _arithmetic(scales: Scales, dtype: torch.dtype) -> torch.dtype:
    """Sixteen bits do two values at once, and round only once if they hold the scale and nothing is added."""
    holds = scales.dtype in (dtype, E4M3) or (scales.dtype, dtype) == (E8M0, torch.bfloat16)
    return dtype if holds and scales.zero_points != "float" else torch.float32
