"""Traces an epilogue's backward, by running autograd on the stand-ins that its forward left behind."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor

from gemmsmith._epilogue import shapes
from gemmsmith._epilogue.builder import Origin
from gemmsmith._epilogue.calls import Calls
from gemmsmith._epilogue.recorder import Call, Recorder
from gemmsmith._ir import ACC, Joint, Trace
from gemmsmith._torch import (
    function_arguments_swapped,
    no_autocast,
    only_dispatch_mode,
    replayed_views,
    unobserved,
    vjp,
)


def gist(error: BaseException) -> str:
    """The first sentence of an error's message."""
    return str(error).partition("\n")[0].partition(". ")[0].removesuffix(".") or type(error).__name__


class Backward:
    """The backward's part in one trace."""

    def __init__(self, recorder: Recorder, acc_gradient: bool, bias: int | None) -> None:
        self.recorder, self.acc_gradient = recorder, acc_gradient
        self.bias = bias if bias is not None and recorder.inputs[bias].requires_grad else None
        self.boundary = 0
        self.seeded: list[bool] = []
        self.gradients: dict[int, int] = {}  # nodes, by target
        recorder.differentiates = True
        product = recorder.builder.nodes[0]
        assert product.dtype is not None
        with unobserved():
            self.leaf = shapes.empty(product.shape, product.dtype).requires_grad_(acc_gradient or self.bias is not None)

    @contextmanager
    def watching(self) -> Iterator[None]:
        with function_arguments_swapped(self.recorder.stand_in), replayed_views():
            yield

    def start(self, node: int) -> Tensor:
        """The stand-in for `acc + bias`. It is no leaf, since the epilogue may change it in place."""
        with unobserved():
            return self.recorder.own(self.leaf.clone(), node, self.recorder.device)

    def record(self, outputs: Sequence[Tensor]) -> None:
        """A failure is only noted. Eager PyTorch might cope, and would not fail until the backward is asked for."""
        recorder = self.recorder
        self.boundary, self.seeded = len(recorder.builder.nodes), [output.requires_grad for output in outputs]
        if recorder.obstacle is not None:
            return
        recorder.in_backward = True
        calls = Calls(recorder)
        try:
            with only_dispatch_mode(recorder), no_autocast():
                self._differentiate(outputs, calls)
        except Exception as error:
            recorder.stopped_by = recorder.stopped_by or error
        if recorder.stopped_by is not None:
            recorder.obstacle = gist(recorder.stopped_by)
        recorder.stopped_by, calls.failure = None, None  # each closes a reference cycle

    def _differentiate(self, outputs: Sequence[Tensor], calls: Calls) -> None:
        recorder = self.recorder
        leaves = ({ACC: self.leaf} if self.leaf.requires_grad else {}) | recorder.leaves()
        seeds = tuple(self._seed(place, output) for place, output in enumerate(outputs) if output.requires_grad)
        if not seeds or not leaves:
            return
        seeded = tuple(output for output in outputs if output.requires_grad)
        with calls:
            found = dict(zip(leaves, vjp(seeded, seeds, tuple(leaves.values())), strict=True))
        for target, gradient in found.items():
            if gradient is not None and (target != ACC or self.acc_gradient):
                self.gradients[target] = recorder.node(recorder.stand_in(gradient))
        if self.bias is not None and (gradient := found[ACC]) is not None:
            bias, origin = recorder.inputs[self.bias], Origin("bias", None)
            recorder.call, recorder.builder.origin = Call(origin), origin
            summed = recorder.node(recorder.stand_in(gradient).sum_to_size(bias.shape))
            self.gradients[self.bias] = recorder.builder.cast(summed, bias.dtype)

    def _seed(self, place: int, output: Tensor) -> Tensor:
        """The stand-in for an output's gradient. Its slot is negative until the number of inputs is known."""
        node = self.recorder.builder.input(~place, tuple(output.shape), output.dtype)
        with unobserved():
            return self.recorder.own(shapes.empty(output.shape, output.dtype), node, self.recorder.device)

    def added_to(self, found: Trace, outputs: Sequence[int], slots: Mapping[int, int]) -> Trace:
        """`outputs` and `slots` are what `Builder.finish` was given for `found`."""
        if self.recorder.obstacle is not None:
            return replace(found, obstacle=self.recorder.obstacle)
        count = len(found.inputs)
        seed_slots = {~place: count + place for place in range(len(outputs))}
        program, numbers, positions = self.recorder.builder.finish(
            [*outputs, *self.gradients.values()], {**slots, **seed_slots}
        )
        joint = Joint(
            program,
            numbers=len(numbers),
            boundary=sum(position < self.boundary for position in positions),
            seeds=tuple(count + place if seeded else None for place, seeded in enumerate(self.seeded)),
            targets=tuple(slots.get(target, target) for target in self.gradients),
            once=found.own_gradient or any(node.op is torch.ops.aten.detach.default for node in found.program.nodes),
        )
        return replace(found, joint=joint, joint_numbers=numbers)
