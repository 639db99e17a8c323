"""What `explain` says of a choice of Triton kernels."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import asdict

import torch

from gemmsmith._backends.triton import operands
from gemmsmith._backends.triton.choose import Choice
from gemmsmith._backends.triton.config import Config
from gemmsmith._backends.triton.paths import NAMES, WHOLE_ROW, scales_of
from gemmsmith._backends.triton.task import Task


def summary(config: Config) -> str:
    split = f", K split {config.split_k} ways" * (config.split_k > 1)
    tile = f"{config.block_m}x{config.block_n}x{config.block_k}"
    return f"{tile}, {config.warps} warps, {config.stages} stages{', persistent' * config.persistent}{split}"


def traffic(choice: Choice) -> Iterator[str]:
    task = choice.task
    for operand in operands.arrange(choice.config, task):
        loader = "the copy engine" if operand.descriptor else "the threads"
        yield f"Operand {operand.name.upper()} is loaded by {loader}."
    if task.path != "plain":
        yield from _codes(task, choice.config)
    if task.problem.pairs and task.dtype == torch.float32:
        yield f"The operands are multiplied {'as TF32, which PyTorch allows' if task.tf32 else 'in full fp32'}."
    if choice.config.split_k > 1:
        yield "A second kernel adds the shares of the sum in a fixed order, and runs the epilogue."


def _codes(task: Task, config: Config) -> Iterator[str]:
    if task.path == "weight-only":
        yield f"B's {task.element} codes are decoded to {_name(task.dtype)} in registers."
    else:
        how = (
            f"promoted to fp32 every {config.block_k} terms"
            if task.is_promoted
            else "not promoted, as fast_math allows"
        )
        yield f"The tensor cores multiply {_name(task.dtype)} by {task.element}. Their sums are {how}."
    for side, (name, lines) in enumerate((("A", "rows"), ("B", "columns"))):
        if scales := scales_of(task.problem, side):
            zeros = {"none": "", "int": " and an integer zero point", "float": " and a float zero point"}
            terms = "all" if scales.terms == WHOLE_ROW else scales.terms
            block = f"{terms} terms of {f'{scales.lines} {lines}' if scales.lines > 1 else f'a {lines[:-1]}'}"
            each = _name(scales.dtype) + zeros[scales.zero_points]
            yield f"The main loop applies {name}'s scales: one {each} for {block}."


def _name(dtype: torch.dtype) -> str:
    return NAMES.get(dtype) or str(dtype).removeprefix("torch.")


def candidates(choice: Choice) -> list[str]:
    lines = [f"{'config':56}{'tiles':>8}{'relative cost':>15}"]
    least = choice.candidates[0].microseconds
    return lines + [
        f"{summary(one.config):56}{one.tiles:8}{one.microseconds / least:15.2f}" for one in choice.candidates
    ]


def selection(choice: Choice, why: str | None) -> Iterator[str]:
    among = f"of those that meet config={dict(choice.pinned)}" if choice.pinned else "of all candidates"
    yield f"Chosen: {summary(choice.config)}. {why or f'It costs the least {among} that fit the card.'}"
    for config, fault in choice.passed_over:
        yield f"Passed over, as {fault}: {summary(config)}."
    yield f"config={asdict(choice.config)}"
    if binary := choice.kernels[0].binary:
        yield f"{binary.shared_bytes} bytes of shared memory; {binary.spill_bytes} bytes spilled."
    else:
        yield "Not compiled, as Triton is not installed."
    if choice.scratch:
        yield f"Each call allocates {sum(choice.scratch):,} bytes of scratch memory."
