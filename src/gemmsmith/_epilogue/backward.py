"""Traces an epilogue's backward, by running autograd on the stand-ins that its forward left behind."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import torch
from torch import Tensor

from gemmsmith._epilogue import shapes
from gemmsmith._epilogue.builder import Origin
from gemmsmith._epilogue.calls import Calls
from gemmsmith._epilogue.recorder import Call, Recorder
from gemmsmith._epilogue.rows import Rows
from gemmsmith._epilogue.spare import RaggedBuilder
from gemmsmith._ir import ACC, Joint, Trace
from gemmsmith._torch import (
    function_arguments_swapped,
    graph_leaves,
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
        self.by_group: list[int] = []
        self.ragged = recorder.builder if isinstance(recorder.builder, RaggedBuilder) else None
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
        if not all(leaf is self.leaf or recorder.is_traced(leaf) for leaf in graph_leaves(outputs)):
            recorder.obstacle = "it passes a capture to a Function's apply that was bound beforehand"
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
        with self._following_rows(), calls:
            found = dict(zip(leaves, vjp(seeded, seeds, tuple(leaves.values())), strict=True))
        for target, gradient in found.items():
            if gradient is not None and (target != ACC or self.acc_gradient):
                self.gradients[target] = recorder.node(recorder.stand_in(gradient))
        if self.ragged:
            self._clear_spare_rows(self.ragged)
        if self.bias is not None and (gradient := found[ACC]) is not None:
            bias, origin = recorder.inputs[self.bias], Origin("bias", None)
            recorder.call, recorder.builder.origin = Call(origin), origin
            summed = recorder.node(recorder.stand_in(gradient).sum_to_size(bias.shape))
            self.gradients[self.bias] = recorder.builder.cast(summed, bias.dtype)

    def _following_rows(self) -> ExitStack:
        """A gradient holds rows where its value does. Its own data flow may not show that, as after a sum of rows."""
        hooks, ragged = ExitStack(), self.ragged
        for tensor, node in self.recorder.holding(ragged.rows, ragged.mixed) if ragged else ():
            if ragged and tensor.requires_grad and node in ragged.rows:
                hooks.enter_context(tensor.register_hook(functools.partial(self._with_rows, ragged, ragged.rows[node])))
        return hooks

    def _with_rows(self, ragged: RaggedBuilder, rows: Rows, gradient: Tensor | None) -> Tensor | None:
        if gradient is None or ragged.rows.get(self.recorder.node(self.recorder.stand_in(gradient))) == rows:
            return None
        gradient = gradient.clone()
        ragged.rows[self.recorder.node(gradient)] = rows
        return gradient

    def _clear_spare_rows(self, ragged: RaggedBuilder) -> None:
        for target in [target for target in self.gradients if target != ACC]:
            if (terms := ragged.by_row(self.gradients[target], self.gradients.get(ACC))) is None:
                self.gradients[target] = ragged.cleared(self.gradients[target])
            else:
                self.gradients[target] = terms
                self.by_group.append(target)

    def _seed(self, place: int, output: Tensor) -> Tensor:
        """The stand-in for an output's gradient. Its slot is negative until the number of inputs is known."""
        node = self.recorder.builder.input(~place, tuple(output.shape), output.dtype)
        if self.ragged:
            self.ragged.gradients.add(node)
            if rows := self.ragged.rows.get(self.recorder.node(output)):
                self.ragged.rows[node] = rows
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
            by_group=tuple(slots.get(target, target) for target in self.by_group),
        )
        return replace(found, joint=joint, joint_numbers=numbers)
