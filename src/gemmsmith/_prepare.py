"""From a program and its tensors' layouts to a back end and kernels. Nothing here touches a device."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gemmsmith._backends.hopper import choose
from gemmsmith._backends.hopper.task import Task
from gemmsmith._epilogue.plan import Plan, plan
from gemmsmith._ir import HALF_DTYPES, Program, held
from gemmsmith._problem import Layout, Problem, contiguous_strides
from gemmsmith._target import Target

MAX_SIZE = 2**31 - 1024  # rows, columns and depth are 32-bit in a kernel, and tiles overhang them


class Settings(NamedTuple):
    """The options that decide which kernel runs."""

    backend: str | None = None
    config: tuple[tuple[str, Any], ...] = ()
    fast_math: bool = False
    batch_invariant: bool = False  # nothing that orders a sum may depend on the number of rows


class Work(NamedTuple):
    """A program, and tensors like those that it will run on.

    `operands` are (a, b) or (a, b, c, d), and `acc` is `a @ b + c @ d` in node 0's shape. With no operands, no node reads
    node 0: its shape only says how a kernel should see the values, as rows of its last axis.
    """

    program: Program
    operands: Sequence[Tensor]
    inputs: Sequence[Tensor]
    device: torch.device
    settings: Settings = Settings()
    outs: Sequence[Tensor | None] = ()


@dataclass(frozen=True)
class Prepared:
    problem: Problem
    plan: Plan | None  # None where acc is empty
    backend: str
    why: str
    task: Task | None = None
    choice: choose.Choice | None = None
    writes_out: bool = False  # the kernels store straight into `outs`


def prepare(work: Work, target: Target) -> Prepared:
    program, settings, shape = work.program, work.settings, work.program.nodes[0].shape
    problem = Problem.of(work.operands) if work.operands else Problem.without_product(shape)
    choose.check_fields(dict(settings.config))
    inputs = [_input_layout(tensor, work.device) for tensor in work.inputs]
    planned = plan(program, problem, inputs) if math.prod(shape) else None

    if settings.backend == "torch":
        return Prepared(problem, planned, "torch", "it was asked for")
    if obstacle := _obstacle(problem, target):
        if settings.backend == "hopper":
            raise ValueError(f"backend='hopper' cannot take this product: {obstacle}.")
        return Prepared(problem, planned, "torch", obstacle)
    if planned is None or not planned.stored or not all(pair.k for pair in problem.pairs):
        return Prepared(problem, planned, "torch", "a kernel would have nothing to do")

    nodes, outputs = planned.program.nodes, planned.program.outputs
    layouts = {}
    for index in planned.loaded:
        node = nodes[index]
        assert node.dtype is not None
        fresh = Layout(held(node.dtype), contiguous_strides(node.shape))
        layouts[index] = inputs[node.args[0]] if node.kind == "input" else fresh
    layouts |= {i: Layout(dtype, contiguous_strides(nodes[i].shape)) for i, dtype in planned.stored.items()}
    writes_out = bool(work.outs) and sorted(outputs) == sorted(planned.stored) and not planned.tail
    if writes_out:
        layouts |= {i: Layout.of(out) for i, out in zip(outputs, work.outs, strict=True) if out is not None}
    task = Task(target, problem, planned, layouts, settings.fast_math, settings.batch_invariant)
    why = "it was asked for" if settings.backend else "the device has Hopper's tensor cores"
    return Prepared(problem, planned, "hopper", why, task, choose.choose(task, dict(settings.config)), writes_out)


def _input_layout(tensor: Tensor, device: torch.device) -> Layout:
    """One that lies elsewhere is brought over as a fresh tensor."""
    return Layout.of(tensor) if tensor.device == device else Layout(tensor.dtype, contiguous_strides(tensor.shape))


def _obstacle(problem: Problem, target: Target) -> str | None:
    if not target.is_hopper:
        return f"the kernels need a GPU of compute capability 9.0, and the device is {target.name}"
    if problem.pairs and (dtype := problem.pairs[0].a.dtype) not in HALF_DTYPES:
        return f"the kernels take bfloat16 and float16 operands, not {dtype}"
    if max(problem.rows, problem.n, sum(pair.k for pair in problem.pairs)) > MAX_SIZE:
        return f"the kernels take up to {MAX_SIZE} rows, columns and terms"
    return None
