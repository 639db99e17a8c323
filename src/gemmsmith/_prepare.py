"""From a traced call to a back end and a kernel. Nothing here touches a device."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from gemmsmith._backends.hopper import choose
from gemmsmith._backends.hopper.task import Task
from gemmsmith._epilogue.plan import Plan, plan
from gemmsmith._epilogue.trace import trace
from gemmsmith._ir import HALF_DTYPES, Program, Trace, held
from gemmsmith._problem import Layout, Problem, contiguous_strides
from gemmsmith._request import Request
from gemmsmith._target import Target

MAX_SIZE = 2**31 - 1024  # rows, columns and depth are 32-bit in a kernel, and tiles overhang them


@dataclass(frozen=True)
class Prepared:
    problem: Problem
    program: Program
    plan: Plan | None  # None for an empty product
    backend: str
    why: str
    task: Task | None = None
    choice: choose.Choice | None = None
    writes_out: bool = False  # the kernel stores straight into `out`


def traced(request: Request, captures: Sequence[Tensor], **values: object) -> Trace:
    """The trace's inputs are the captures, then the bias, then whatever else the epilogue turned out to read."""
    # A bias that is also captured now may not be in the next call, so it must not share the capture's slot.
    bias = None if request.bias is None else request.bias.view(request.bias.shape)
    known = [*captures, *([] if bias is None else [bias])]
    where = request.shape, request.dtype, request.a.device
    return trace(request.epilogue, request.args, known, *where, bias, **values)  # type: ignore[arg-type]


def input_layout(tensor: Tensor, device: torch.device) -> Layout:
    """One that lies elsewhere is brought over as a fresh tensor."""
    return Layout.of(tensor) if tensor.device == device else Layout(tensor.dtype, contiguous_strides(tensor.shape))


def prepare(request: Request, found: Trace, target: Target, with_out: bool = True) -> Prepared:
    program, options = found.program, request.options
    problem = Problem.of(request.a, request.b)
    choose.check_fields(options.config or {})
    inputs = [input_layout(tensor, request.a.device) for tensor in found.inputs]
    planned = plan(program, problem.n, inputs) if math.prod(request.shape) else None

    if options.backend == "torch":
        return Prepared(problem, program, planned, "torch", "it was asked for")
    if obstacle := _obstacle(problem, target):
        if options.backend == "hopper":
            raise ValueError(f"backend='hopper' cannot take this product: {obstacle}.")
        return Prepared(problem, program, planned, "torch", obstacle)
    if planned is None or problem.k == 0 or not planned.stored:
        return Prepared(problem, program, planned, "torch", "there is nothing to multiply")

    layouts = {}
    for index in planned.loaded:
        node = program.nodes[index]
        assert node.dtype is not None
        fresh = Layout(held(node.dtype), contiguous_strides(node.shape))
        layouts[index] = inputs[node.args[0]] if node.kind == "input" else fresh
    layouts |= {i: Layout(dtype, contiguous_strides(program.nodes[i].shape)) for i, dtype in planned.stored.items()}
    writes_out = (
        with_out and bool(request.outs) and sorted(program.outputs) == sorted(planned.stored) and not planned.tail
    )
    if writes_out:
        layouts |= {i: Layout.of(out) for i, out in zip(program.outputs, request.outs, strict=True) if out is not None}
    task = Task(target, problem, planned, layouts, options.fast_math)
    why = "it was asked for" if options.backend else "the device has Hopper's tensor cores"
    return Prepared(
        problem, program, planned, "hopper", why, task, choose.choose(task, options.config or {}), writes_out
    )


def _obstacle(problem: Problem, target: Target) -> str | None:
    if not target.is_hopper:
        return f"the kernels need a GPU of compute capability 9.0, and the device is {target.name}"
    if problem.a.dtype not in HALF_DTYPES:
        return f"the kernels take bfloat16 and float16 operands, not {problem.a.dtype}"
    if max(problem.batches * problem.m, problem.n, problem.k) > MAX_SIZE:
        return f"the kernels take up to {MAX_SIZE} rows, columns and terms"
    return None
