"""Runs a prepared call: allocates, launches, and computes whatever is left to PyTorch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gemmsmith._backends import reference
from gemmsmith._backends.hopper import nvrtc
from gemmsmith._ir import Program, held
from gemmsmith._prepare import Prepared
from gemmsmith._request import Request, matrices

Numbers = Sequence[bool | int | float]


def finish(
    program: Program,
    nodes: Sequence[int],
    values: dict[int, Any],
    inputs: Sequence[Tensor],
    numbers: Numbers,
    device: torch.device,
) -> list[Tensor]:
    """Computes `nodes` in PyTorch, and returns the program's outputs in their own dtypes."""
    captured = [i for i in program.outputs if program.nodes[i].kind == "input"]
    reference.evaluate(program, [*captured, *nodes], values, inputs, numbers, device)
    return [values[i].to(program.nodes[i].dtype) for i in program.outputs]


class TorchRunner:
    def __init__(self, request: Request, prepared: Prepared) -> None:
        self.signature, self.program = request.signature, prepared.program

    def __call__(self, a: Tensor, b: Tensor, inputs: Sequence[Tensor], numbers: Numbers) -> list[Tensor]:
        acc = self.program.nodes[0]
        assert acc.dtype is not None
        product = reference.product(*matrices(self.signature, a, b)).reshape(acc.shape).to(held(acc.dtype))
        return finish(self.program, range(1, len(self.program.nodes)), {0: product}, inputs, numbers, a.device)


class KernelRunner:
    def __init__(self, request: Request, prepared: Prepared) -> None:
        assert prepared.task and prepared.choice and prepared.plan
        if prepared.choice.binary is None:
            raise RuntimeError(nvrtc.MISSING)
        from gemmsmith._backends.hopper.launch import Launch  # imports the CUDA driver's bindings

        self.task, self.plan, self.device = prepared.task, prepared.plan, request.a.device
        self.launch = Launch(prepared.task, prepared.choice, self.device.index)
        self.copies = prepared.task.operands.a.copy, prepared.task.operands.b.copy
        self.nodes = nodes = prepared.program.nodes
        self.results = [(nodes[i].shape, dtype) for i, dtype in self.plan.stored.items()]
        # Nothing runs before or after the kernel, whose results are the outputs in order.
        self.is_bare = not (self.plan.head or any(self.copies)) and tuple(self.plan.stored) == prepared.program.outputs

    def __call__(
        self, a: Tensor, b: Tensor, inputs: Sequence[Tensor], numbers: Numbers, outs: Sequence[Tensor | None] = ()
    ) -> list[Tensor]:
        plan, program = self.plan, self.plan.program
        values: dict[int, Any] = {}
        if plan.head:
            reference.evaluate(program, plan.head, values, inputs, numbers, self.device, keep=plan.loaded)
        tensors = [copy(operand) if copy else operand for copy, operand in zip(self.copies, (a, b), strict=True)]
        tensors += [self.load(i, values, inputs) for i in plan.loaded]
        given = {i: out for i, out in zip(program.outputs, outs, strict=False) if out is not None}
        for i, (shape, dtype) in zip(plan.stored, self.results, strict=True):
            values[i] = given[i] if i in given else a.new_empty(shape, dtype=dtype)
            tensors.append(values[i])
        self.launch([tensor.data_ptr() for tensor in tensors], self.launch.pack_numbers(numbers))
        return finish(program, [i for i in plan.tail if i not in values], values, inputs, numbers, self.device)

    def load(self, index: int, values: dict[int, Any], inputs: Sequence[Tensor]) -> Tensor:
        """A tensor with the layout that the kernel was promised."""
        node, layout = self.nodes[index], self.task.layouts[index]
        if node.kind == "input" and inputs[node.args[0]].device == self.device:
            return inputs[node.args[0]]
        value = reference.on_device(inputs[node.args[0]], self.device) if node.kind == "input" else values[index]
        if value.dtype == layout.dtype and value.is_contiguous() and value.storage_offset() == 0:
            return value
        return value.new_empty(node.shape, dtype=layout.dtype).copy_(value)

    def updates_in_place(self, output: int, slot: int) -> bool:
        """Whether the warp that reads each element of an input is the one that stores that element of an output."""
        if self.plan.head:
            return False
        for traffic in self.task.traffic:
            written = [
                (w.address, w.dtype, len(w.members))
                for w in traffic.writes
                if w.node == self.plan.program.outputs[output]
            ]
            for read in traffic.reads:
                if read.lookup and slot in (self.nodes[read.node].args[0], self.nodes[read.lookup.ids.node].args[0]):
                    return False
                if (
                    self.nodes[read.node].args[0] == slot
                    and (read.address, read.dtype, len(read.members)) not in written
                ):
                    return False
        return True
