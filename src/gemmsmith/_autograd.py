"""Runs a call that needs gradients: a forward that also stores what must be saved, and later its backward."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from gemmsmith import _run
from gemmsmith._backends import reference
from gemmsmith._bounded import Bounded
from gemmsmith._epilogue import gradient
from gemmsmith._epilogue.plan import Unfused
from gemmsmith._ir import ACC, VIEWS, Program, Trace
from gemmsmith._prepare import Settings, Work
from gemmsmith._problem import ALIGNMENT
from gemmsmith._product_gradients import Multiply, Operand, group_sums, operand_gradients, partners
from gemmsmith._request import Signature, check_tensor, matrices
from gemmsmith._tables import scope
from gemmsmith._torch import arrived, is_batched, is_pending, is_transformed, is_zero_tensor, no_autocast
from gemmsmith._tuner import online

SECOND_DERIVATIVE = (
    "A second derivative through this epilogue is not supported. Call the product with no epilogue, and apply the "
    "function to its result."
)
MAX_BACKWARDS = 64  # layouts of saved tensors and gradients, for one forward


class Step:
    """A differentiable call, for tensors laid out as these are. It keeps none of them alive.

    `work` is the call as it would run without gradients, and `operands` are as the user gave them.
    """

    def __init__(
        self,
        signature: Signature,
        operands: Sequence[Tensor],
        found: Trace,
        work: Work,
        multiply: Multiply,
        alone: bool = True,
    ) -> None:
        """Unless it is `alone`, it is a member of a list, which runs its forward for it."""
        assert found.joint is not None
        self.signature, self.joint, self.multiply = signature, found.joint, multiply
        self.device, self.settings = work.device, backward_settings(work.settings)
        self.dtype, self.columns = operands[0].dtype, work.operands[1].shape[-1]
        self.devices = [tensor.device for tensor in found.inputs]
        self.joint_numbers, self.results = found.joint_numbers, len(self.joint.seeds)
        self.wanted = wanted_operands(operands, found)
        self.partners = partners(signature, self.wanted)
        self.by_group = {slot: found.inputs[slot].dtype for slot in self.joint.by_group}

        forward = gradient.forward(self.joint)
        self.saved, self.numbers = forward.saved, [found.joint_numbers[slot] for slot in forward.numbers]
        self.program, self.once = forward.program, self.joint.once
        self.shows_input = [_shows_input(forward.program, output) for output in forward.program.outputs]
        self.constant = [place for place, seed in enumerate(self.joint.seeds) if seed is None]
        self.backwards: Bounded[_Backward] = Bounded(MAX_BACKWARDS)
        if alone:
            self.runner = runner = online.runner(self.work(work))
            self.bare = _run.bare(runner, found.inputs, self.numbers)
            # What it takes to save a value is not the user's concern.
            plain = work._replace(settings=Settings("torch"))
            self.unfused: tuple[Unfused, ...] = runner.unfused and online.runner(plain).unfused

    def work(self, plain: Work) -> Work:
        """The forward, which also stores what must be saved."""
        return plain._replace(program=self.program, numbers=self.numbers)

    def __call__(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        """Takes the operands and then the trace's inputs."""
        return fused(self, *tensors)[: self.results]

    def forward(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        if self.bare:
            return self.bare(tensors, [tensor.data_ptr() for tensor in tensors])
        count = len(self.wanted)
        return self.detached(self.runner(matrices(self.signature, tensors[:count]), tensors[count:], self.numbers))

    def detached(self, results: list[Tensor]) -> list[Tensor]:
        # Autograd tells outputs apart by identity, and forbids writes to any that is a view. Once they are detached it
        # cannot know which of them share memory, so none of the user's may.
        seen = set()
        for place, result in enumerate(results):
            if not self.shows_input[place]:
                memory = result.untyped_storage().data_ptr()
                results[place] = result.clone() if memory in seen and place < self.results else result.detach()
                seen.add(memory)
        return results

    def kept(self, tensors: Sequence[Tensor], results: Sequence[Tensor]) -> list[Tensor]:
        """What the backward reads of the forward's tensors and results."""
        count = len(self.wanted)
        saved = [results[one.place] if one.kind == "output" else tensors[count + one.place] for one in self.saved]
        return saved + [tensors[place] for place in self.partners]

    def backward(self, saved: Sequence[Tensor], seeds: Sequence[Tensor | None]) -> list[Tensor | None]:
        """The gradients of the operands and of the inputs. `saved` are the backward's tensors, then the partners."""
        d_acc, inputs = self.epilogue_backward(saved, seeds)
        operands: list[Tensor | None] = [None] * len(self.wanted)
        if d_acc is not None:
            for place, partner in zip(self.partners, saved[len(self.saved) :], strict=True):
                operands[place] = partner
            operands = operand_gradients(self.signature, d_acc, operands, self.wanted, self.multiply)
        return operands + inputs

    def epilogue_backward(
        self, saved: Sequence[Tensor], seeds: Sequence[Tensor | None]
    ) -> tuple[Tensor | None, list[Tensor | None]]:
        """The gradients of `acc` and of the inputs."""
        tensors: list[Any] = [*saved[: len(self.saved)], *seeds]
        try:
            key = (scope.stamp, *[t if t is None else _layout(t) for t in tensors])
        except RuntimeError:
            _check_gradients(seeds)
            raise
        if (backward := self.backwards.get(key)) is None:
            if any(map(is_pending, seeds)):
                return self.epilogue_backward(saved, list(map(arrived, seeds)))
            _check_gradients(seeds)
            backward = scope.remembered(self.backwards, key, functools.partial(_Backward, self, tensors))
        found = backward(tensors)

        for slot, dtype in self.by_group.items():
            if slot in found:
                found[slot] = group_sums(found[slot], saved[-1], dtype, self.multiply)
        d_acc = reference.on_device(found[ACC], self.device) if ACC in found else None
        return d_acc, [found[slot].to(to) if slot in found else None for slot, to in enumerate(self.devices)]


def refuse_transforms(tensors: Sequence[Tensor | None]) -> None:
    if any(is_transformed(tensor) or is_batched(tensor) for tensor in tensors):
        raise NotImplementedError(
            "The product cannot run under torch.vmap or another torch.func transform, nor take batched gradients: "
            "those tensors have no memory that a kernel could read. Give the operands batch axes, and use backward() "
            "or torch.autograd.grad."
        ) from None


def backward_settings(settings: Settings) -> Settings:
    """`config` was meant for the forward's product."""
    return settings._replace(config=())


def wanted_operands(operands: Sequence[Tensor], found: Trace) -> list[Operand | None]:
    reached = found.joint is not None and ACC in found.joint.targets
    wanted = [Operand.of(operand) if reached and operand.requires_grad else None for operand in operands]
    if found.joint and found.joint.batch_invariant:  # in a transposed product, the rows would be columns
        wanted[::2] = [left and left._replace(column_major=False) for left in wanted[::2]]
    return wanted


def _check_gradients(seeds: Sequence[Tensor | None]) -> None:
    refuse_transforms(seeds)
    for seed in seeds:
        if seed is not None:
            check_tensor("a result's gradient", seed)


def _layout(t: Tensor) -> Hashable:
    return t.stride(), t.dtype, t.device, type(t), t.is_neg(), is_zero_tensor(t), t.data_ptr() % ALIGNMENT


def _shows_input(program: Program, index: int) -> bool:
    while program.nodes[index].kind in VIEWS:
        index = program.nodes[index].args[0].node
    return program.nodes[index].kind == "input"


def _in_memory(tensor: Tensor) -> Tensor:
    """Autograd passes on tensors whose memory lacks their sign, and zeros that have no memory at all."""
    if not is_zero_tensor(tensor):
        return tensor.resolve_neg()
    return torch.zeros((), dtype=tensor.dtype, device=tensor.device).expand(tensor.shape)


class _Backward:
    """The epilogue's backward, for one choice of outputs that have gradients, and one layout of each tensor."""

    def __init__(self, step: Step, tensors: Sequence[Any]) -> None:
        seeded = tuple(seed is not None for seed in tensors[len(step.saved) :])
        self.device, self.split = step.device, gradient.backward(step.joint, seeded, step.dtype, step.columns)
        self.numbers = [step.joint_numbers[slot] for slot in self.split.numbers]
        self.invariant = step.settings.batch_invariant
        inputs = [_in_memory(tensors[place]) for place in self.split.inputs]
        self.in_memory = all(x is tensors[place] for x, place in zip(inputs, self.split.inputs, strict=True))
        work = Work(self.split.program, (), inputs, step.device, step.settings, numbers=self.numbers)
        self.runner = online.runner(work) if work.program.outputs else None

    def __call__(self, tensors: Sequence[Any]) -> dict[int, Tensor]:
        values, program = [tensors[place] for place in self.split.inputs], self.split.program
        if not self.in_memory:
            values = list(map(_in_memory, values))
        if self.runner and torch.is_grad_enabled():  # PyTorch's ops can be differentiated again
            nodes = range(1, len(program.nodes))
            values += _run.finish(program, nodes, {}, values, self.numbers, self.device, self.invariant)
        elif self.runner:
            values += self.runner((), values, self.numbers)
        found = {}
        for target, place, views in self.split.gradients:
            value = values[place]
            for view in views:
                value = value.permute(view.args[1]) if view.kind == "permute" else value.reshape(view.shape)
            found[target] = value
        return found


class _Fused(torch.autograd.Function):
    """What only the backward reads is an output too. A second derivative then finds its way here, and is refused."""

    @staticmethod
    def forward(ctx: Any, step: Step, *tensors: Tensor) -> tuple[Tensor, ...]:
        results = step.forward(tensors)
        saved = step.kept(tensors, results)
        if step.once:
            results.append(torch.empty(0, dtype=torch.float32, device=tensors[0].device))
            saved.append(results[-1])
        ctx.step = step
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)
        if step.constant:
            ctx.mark_non_differentiable(*(results[place] for place in step.constant))
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *seeds: Tensor | None) -> tuple[Tensor | None, ...]:
        step: Step = ctx.step
        if any(seed is not None for seed in seeds[step.results :]):
            raise NotImplementedError(SECOND_DERIVATIVE)
        saved, seeds = ctx.saved_tensors, seeds[: step.results]
        if not step.once:
            with no_autocast():
                return None, *step.backward(saved, seeds)
        with no_autocast(), torch.no_grad():
            gradients = step.backward(saved[:-1], seeds)
        if torch.is_grad_enabled():
            gradients = [None if g is None else _Final.apply(g, saved[-1], *seeds) for g in gradients]
        return None, *gradients


fused: Callable[..., Sequence[Tensor]] = _Fused.apply  # takes a step, and its tensors


class _Final(torch.autograd.Function):
    """A gradient that cannot be differentiated, though it depends on the other arguments."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, *_: Tensor | None) -> Tensor:
        return value.detach()

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> None:
        raise NotImplementedError(SECOND_DERIVATIVE)
