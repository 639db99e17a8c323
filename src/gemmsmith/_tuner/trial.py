"""Runs a call's kernels on tensors of its own making, to check and to time them.

What PyTorch computes before and after the kernels is the same for every config, and is never run. So no random number
is drawn from PyTorch's generator, and no op of the user's is called.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gemmsmith import _run, _timing
from gemmsmith._epilogue.groups import group_ids
from gemmsmith._epilogue.plan import Plan
from gemmsmith._ir import held
from gemmsmith._prepare import Prepared
from gemmsmith._tables.calls import Blank, Call
from gemmsmith._tables.table import Config

L2_FILLS = 3
MAX_BYTES = 2 << 30  # of rotated copies: a narrow view of a wide tensor takes all of that tensor's memory
REST = 0.5
SUM_NOISE = 2e-4  # of the largest value: what another order of an epilogue's sums may change
COMPARED = 1 << 24  # elements at a time
SPREADS = {torch.int8: 64, torch.uint8: 4}  # the usual size of random codes, of 8 bits and of 4

Runner = _run.KernelRunner | _run.TorchRunner


class Tensors(NamedTuple):
    operands: list[Tensor]
    inputs: list[Tensor]
    head: dict[int, Tensor]
    outs: dict[int, Tensor]


def is_all_kernel(plan: Plan) -> bool:
    """Whether the kernels compute just what the torch back end would, so that the two can be raced."""
    return not plan.head and not plan.tail and sorted(plan.stored) == sorted(plan.program.outputs)


class Trial:
    def __init__(self, call: Call, default: Prepared, device: torch.device) -> None:
        assert default.plan
        self.call, self.plan, self.device = call, default.plan, device
        self.work, self.numbers = call.work()._replace(device=device), (*call.numbers, *default.plan.numbers)
        self.generator = torch.Generator(device).manual_seed(0)
        nodes, outputs = self.plan.program.nodes, self.plan.program.outputs
        self.head = {
            i: Blank.dense(held(dtype), nodes[i].shape)
            for i in self.plan.loaded
            if nodes[i].kind != "input" and (dtype := nodes[i].dtype)
        }
        given = zip(outputs, call.outs, strict=False) if is_all_kernel(self.plan) else ()
        self.outs = {i: out for i, out in given if out}
        self.ragged = default.problem.ragged
        searches = ((nodes[node.args[0].node], node.args[1]) for node in nodes if node.op is group_ids)
        self.totals = {offsets.args[0]: rows for offsets, rows in searches if offsets.kind == "input"}  # by slot
        self.exact = self.tensors(exact=True)
        self.expected = self.run(self.load(default), self.exact._replace(outs=self.new_outs()))

    def load(self, prepared: Prepared) -> Runner:
        return _run.runner_of(self.work, prepared)

    def agrees(self, runner: Runner) -> bool:
        """Whether it gives the default's results."""
        results = self.run(runner, self.exact)
        is_right = all(map(close, results, self.expected))
        # The next candidate gets this memory, and must not pass by leaving it as it is.
        for result in results if isinstance(runner, _run.KernelRunner) else self.exact.outs.values():
            spoil(result)
        return is_right

    def race(self, runners: Mapping[Config, Runner], seconds: float) -> dict[Config, float]:
        calls: dict[Config, Callable[[Tensors], object]]
        calls = {config: functools.partial(self.run, runner) for config, runner in runners.items()}
        return _timing.race(calls, self._rotated, self.device, seconds, REST)

    @functools.cached_property
    def _rotated(self) -> list[Tensors]:
        return [tensors for (tensors,) in rotated([self])]

    def run(self, runner: Runner, tensors: Tensors) -> list[Tensor]:
        if isinstance(runner, _run.KernelRunner):
            values = dict(tensors.head)
            runner.launch(tensors.operands, tensors.inputs, self.numbers, values, tensors.outs)
        else:
            outputs = self.plan.program.outputs
            outs = [tensors.outs.get(i) for i in outputs] if tensors.outs else ()
            values = dict(zip(outputs, runner(tensors.operands, tensors.inputs, self.call.numbers, outs), strict=True))
        return [values[i] for i in self.plan.stored]

    def tensors(self, exact: bool) -> Tensors:
        matrices, settings = self.call.matrices, self.call.settings
        sides = self.call.operands[: 2 if self.ragged else len(matrices)]
        is_scaled = any(settings.formats)
        rights = () if is_scaled else (1, len(sides) - 1)
        operands = [self._operand(one, place in rights, exact) for place, one in enumerate(sides)]
        if self.ragged:
            a, _, offsets, *sources = matrices
            total = sources[0].shape[0] if sources else a.shape[self.ragged.axis == "depth"]
            operands.append(self._offsets(offsets, total))
            operands += [one.over(self._memory(one).random_(a.shape[0], generator=self.generator)) for one in sources]
        # One scale brings the product of codes down to about one: b's own, or else the last that the program applies.
        size = (
            2.0 ** -round(math.log2(math.prod(SPREADS.get(one.dtype, 1) for one in sides) * sides[0].shape[-1] ** 0.5))
            if is_scaled
            else 1.0
        )
        blocks = iter(self.call.operands[len(matrices) :])
        for coding, own in zip(settings.codings, (1.0, size), strict=True):
            operands += [self._by_block(next(blocks), own, exact) for _ in range(coding.tensors)]
        head = {i: self._capture(one) for i, one in self.head.items()}
        inputs = [
            self._offsets(one, self.totals[slot]) if slot in self.totals else self._capture(one)
            for slot, one in enumerate(self.call.inputs)
        ]
        applied = [node.args[0] for node in self.call.program.nodes[: settings.unscaled] if node.kind == "input"]
        if is_scaled and not settings.codings[1].block:
            last = max(slot for slot in applied if inputs[slot].is_floating_point())
            inputs[last] = self._by_block(self.call.inputs[last], size, exact)
        return Tensors(operands, inputs, head, self.new_outs())

    def _offsets(self, blank: Blank, total: int) -> Tensor:
        """About as a fair router would deal out the rows. Always the same, as a product and its epilogue must agree."""
        groups, generator = blank.shape[0], torch.Generator("cpu").manual_seed(0)
        means = torch.full((groups,), total / groups, dtype=torch.float64, device="cpu")
        ends = (torch.poisson(means, generator) + 1e-6).cumsum(0)
        return blank.over(self._memory(blank)).copy_((ends / ends[-1] * total).round())

    def new_outs(self) -> dict[int, Tensor]:
        return {i: spoil(one.over(self._memory(one))) for i, one in self.outs.items()}

    def _memory(self, blank: Blank, dtype: torch.dtype | None = None) -> Tensor:
        return torch.empty(blank.length, dtype=dtype or blank.dtype, device=self.device)

    def _operand(self, blank: Blank, is_right: bool, exact: bool) -> Tensor:
        """Exact ones give the same product in any order of summing, so that no comparison or rounding falls two ways.

        They would not do for timing: a card draws less power on few distinct values, and so runs faster.
        """
        memory = self._memory(
            blank, torch.float16 if blank.dtype.is_floating_point and blank.dtype.itemsize == 1 else None
        )
        scale = 2.0 ** -round(math.log2(blank.shape[-2]) / 2) if is_right else 1.0
        if not blank.dtype.is_floating_point:
            memory.random_(*(-127, 128) if blank.dtype.is_signed else (0, 256), generator=self.generator)
        elif exact:
            memory.random_(-2, 3, generator=self.generator).mul_(scale)
        else:
            memory.normal_(std=scale, generator=self.generator)
        return blank.over(memory.to(blank.dtype))

    def _by_block(self, blank: Blank, size: float, exact: bool) -> Tensor:
        """Scales near `size`, which are powers of two if `exact`, or zero points near the middle code."""
        if not blank.dtype.is_floating_point:
            return blank.over(self._memory(blank).random_(6, 11, generator=self.generator))
        memory = self._memory(blank, torch.float32).uniform_(0.5, 2.5, generator=self.generator)
        least = torch.finfo(blank.dtype).smallest_normal
        return blank.over((memory.round_() if exact else memory).clamp_(min=1).mul_(max(size, least)).to(blank.dtype))

    def _capture(self, blank: Blank) -> Tensor:
        """Floats are near one, where most functions are defined. Integers may be indices, so they are zero."""
        if not blank.dtype.is_floating_point:
            return blank.over(self._memory(blank).fill_(blank.dtype == torch.bool))
        memory = self._memory(blank, blank.dtype if blank.dtype.itemsize > 1 else torch.float16)
        return blank.over(memory.uniform_(0.5, 1.5, generator=self.generator).to(blank.dtype))


def rotated(trials: Sequence[Trial]) -> list[list[Tensors]]:
    """Enough sets of tensors, for trials that run together, that each has left L2 by its next turn."""
    blanks = [x for t in trials for x in (*t.call.operands, *t.call.inputs, *t.head.values(), *t.outs.values())]
    used = sum(min(math.prod(one.shape), one.length) * one.dtype.itemsize for one in blanks)
    taken = sum(one.length * one.dtype.itemsize for one in blanks)
    count = min(_timing.input_sets_needed(max(used, 1), trials[0].device, L2_FILLS), MAX_BYTES // max(taken, 1))
    return [[trial.tensors(exact=False) for trial in trials] for _ in range(max(count, 1))]


def spoil(tensor: Tensor) -> Tensor:
    """Sets every bit, which makes a float NaN."""
    tensor.view({1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.itemsize]).fill_(-1)
    return tensor


def close(got: Tensor, want: Tensor) -> bool:
    if not want.is_floating_point():
        return torch.equal(got, want)
    limits = torch.finfo(want.dtype)
    for mine, theirs in zip(got.reshape(-1).split(COMPARED), want.reshape(-1).split(COMPARED), strict=True):
        mine, theirs = mine.float(), theirs.float()
        noise = SUM_NOISE * theirs.nan_to_num(0, 0, 0).abs().max().item() + limits.eps * limits.tiny
        if not torch.allclose(mine, theirs, rtol=2 * limits.eps, atol=noise, equal_nan=True):
            return False
    return True
