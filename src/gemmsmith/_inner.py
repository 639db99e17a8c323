"""Runs the library's own epilogues, which may do what a user's cannot: have no product, or be skipped by the device."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gemmsmith import _run
from gemmsmith._bounded import Bounded
from gemmsmith._epilogue import captures
from gemmsmith._epilogue.trace import trace
from gemmsmith._invariance import state
from gemmsmith._ir import Program
from gemmsmith._prepare import Settings, Work
from gemmsmith._problem import Problem

# A program, its numbers and its constants.
_programs: Bounded[tuple[Program, Sequence[bool | int | float], Sequence[Tensor]]] = Bounded()


def run(
    function: Callable[..., Any],
    *args: Any,
    operands: Sequence[Tensor] = (),
    outs: Sequence[Tensor | None] = (),
    only_if: Tensor | None = None,
) -> list[Tensor]:
    """`function(a @ b, *args)` with an fp32 `acc`. With no operands, `acc` is shaped as `args[0]` and not read.

    `only_if` is a 0-d bool among `args` that the function reads. Where it is false, the results may be left unwritten.
    """
    device = (operands or args)[0].device
    reads, tensors = captures.read(function, args)
    assert reads is not None, captures.doubt(function, args)
    key = (reads, device, *((x.shape, x.stride()) for x in operands), *((t.shape, t.dtype) for t in tensors))
    if (known := _programs.get(key)) is None:
        problem = Problem.of(operands) if operands else None
        shape = (*problem.batch, problem.m, problem.n) if problem else tuple(args[0].shape)
        found = trace(function, args, tensors, shape, torch.float32, device)
        known = _programs.remember(key, (found.program, found.numbers, found.inputs[len(tensors) :]))
    program, numbers, constants = known
    inputs = [*tensors, *constants]
    slot = next((slot for slot, tensor in enumerate(tensors) if tensor is only_if), None)
    work = Work(program, operands, inputs, device, Settings(batch_invariant=state.on, only_if=slot), outs, numbers)
    return _run.runner(work)(operands, inputs, numbers, outs)
