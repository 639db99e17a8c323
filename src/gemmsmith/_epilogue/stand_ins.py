"""Keeps the meta tensors that an epilogue works on, with the node, memory and device behind each."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from gemmsmith._epilogue import shapes, views
from gemmsmith._epilogue.builder import Builder, Shape
from gemmsmith._epilogue.bundles import Bundle
from gemmsmith._epilogue.lines import refusal
from gemmsmith._epilogue.views import Memory, Value
from gemmsmith._torch import function_arguments_swapped, has_own_dispatch, is_distributed, is_transformed, unobserved

aten = torch.ops.aten
CPU = torch.device("cpu")
# Our subclasses that may be captured, each with what gives its values in a dtype. No trace that reads one is kept.
WIDENERS: dict[type, Callable[[Any, torch.dtype], Tensor]] = {}


class StandIns:
    """What each meta tensor in one trace stands for."""

    def __init__(self, builder: Builder, known: Sequence[Tensor], device: torch.device) -> None:
        super().__init__()
        self.builder = builder
        self.device = device
        self.inputs = list(known)
        self.constants: list[int] = []  # slots in `inputs`
        self.differentiates = False  # a stand-in requires a gradient if its tensor does
        self.distributed = False  # a DTensor may be captured, and stands as its whole value
        self.bundles: dict[int, Bundle] = {}  # by the id of a stand-in
        self.widened: dict[tuple[int, torch.dtype], tuple[Tensor, Tensor]] = {}  # captures, and their values
        self.stopped_by: Exception | None = None  # stands even if the epilogue catches it
        self._slots = {id(tensor): slot for slot, tensor in enumerate(known)}
        self._stand_ins: dict[int, Tensor] = {}
        self._values: dict[int, tuple[Tensor, Value]] = {}  # holding a tensor keeps its id from being reused

    def stop(self, error: Exception) -> NoReturn:
        self.stopped_by = self.stopped_by or error
        raise error

    def refuse(self, what: str, advice: str) -> NoReturn:
        self.stop(refusal(self.builder.origin.line, what, advice))

    def refuse_read(self, branches: bool = False) -> NoReturn:
        if branches:
            self.refuse(
                "branches on a tensor's value",
                "That value does not exist until the kernel runs. Compute both sides and choose with torch.where.",
            )
        self.refuse(
            "reads a tensor's value into Python",
            "That value does not exist until the kernel runs. Keep it as a tensor, or read it before the call and "
            "pass the number in.",
        )

    def refuse_mutation(self) -> NoReturn:
        self.refuse(
            "writes to a tensor that it captured",
            "Only acc and what is computed in the epilogue may change in place. Return the new value, and pass the "
            "tensor as `out` to have it stored there.",
        )

    def start(self, shape: Shape, dtype: torch.dtype, node: int) -> Tensor:
        """The stand-in for `acc`."""
        with unobserved():
            return self.own(shapes.empty(shape, dtype), node, self.device)

    def is_traced(self, tensor: Tensor) -> bool:
        return id(tensor) in self._values

    def slot(self, tensor: Tensor) -> int:
        """Where a real tensor is in `inputs`. One that is new is added."""
        slot = self._slots.setdefault(id(tensor), len(self.inputs))
        if slot == len(self.inputs):
            self.inputs.append(tensor)
        return slot

    def stand_in(self, argument: Any) -> Any:
        """The meta tensor that stands for a real one. Anything else is returned as it is."""
        if not isinstance(argument, Tensor) or id(argument) in self._values:
            return argument
        if is_transformed(argument):
            return argument  # it wraps a stand-in, which is what reaches the dispatcher
        if type(argument) in WIDENERS:
            argument = self.values_of(argument, argument.dtype)
        slot = self.slot(argument)
        if slot not in self._stand_ins:
            with unobserved():
                is_foreign = has_own_dispatch(argument) and not (self.distributed and is_distributed(argument))
                if is_foreign or argument.layout != torch.strided or argument.is_nested:
                    kind = type(argument).__name__ if has_own_dispatch(argument) else "sparse or nested tensor"
                    self.refuse(f"uses a {kind}", "Only plain, dense tensors can be captured. Convert it first.")
                # With no GPU, a meta tensor is the only way to describe a capture that would be on one.
                device = self.device if argument.is_meta and self.device != CPU else argument.device
                node = self.builder.input(slot, tuple(argument.shape), argument.dtype)
                made = shapes.like(argument)
                made.requires_grad = self.differentiates and argument.requires_grad  # vmap forbids requires_grad_()
                self._stand_ins[slot] = self.own(made, node, device, captured=True)
        return self._stand_ins[slot]

    def values_of(self, capture: Tensor, dtype: torch.dtype) -> Tensor:
        """A real, plain tensor, which is captured in its place. Its gradient reaches the capture through autograd."""
        if (key := (id(capture), dtype)) not in self.widened:
            with unobserved(), function_arguments_swapped(lambda same: same), torch.enable_grad():
                self.widened[key] = capture, WIDENERS[type(capture)](capture, dtype)
        return self.widened[key][1]

    def leaves(self) -> dict[int, Tensor]:
        """The stand-ins for captures that require gradients, by slot."""
        return {slot: tensor for slot, tensor in sorted(self._stand_ins.items()) if tensor.requires_grad}

    def constant(self, tensor: Tensor, device: torch.device) -> Tensor:
        """The stand-in for a CPU tensor that the epilogue made from Python data."""
        with unobserved():
            if tensor.ndim == 0 and not tensor.is_complex():
                # As a number it needs no copy to the device.
                args, options = (self.builder.number(tensor.item()),), (("dtype", tensor.dtype),)
                node = self.builder.add("op", args, (), tensor.dtype, aten.scalar_tensor.default, options)
            else:
                self.constants.append(len(self.inputs))
                self.inputs.append(tensor.detach())
                node = self.builder.input(self.constants[-1], tuple(tensor.shape), tensor.dtype)
            return self.own(shapes.like(tensor), node, device)

    def own(self, tensor: Tensor, node: int, device: torch.device, captured: bool = False) -> Tensor:
        """Makes the meta `tensor` stand for `node`, in memory of its own."""
        memory = Memory(node, tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()), device, captured)
        self._values[id(tensor)] = tensor, Value(memory)
        return tensor

    def share(self, tensor: Tensor, value: Value) -> None:
        """Makes the meta `tensor` stand for a view."""
        self._values[id(tensor)] = tensor, value

    def is_capture(self, tensor: Tensor) -> bool:
        """Whether `tensor` stands for a real tensor itself, rather than for a view of one."""
        return any(tensor is stand_in for stand_in in self._stand_ins.values())

    def has_views(self, tensor: Tensor) -> bool:
        whole = self.value(tensor)
        return any(value.parent is whole for _, value in self._values.values())

    def holding(self, nodes: Collection[int], shown: Collection[int]) -> list[tuple[Tensor, int]]:
        """The stand-ins whose own memory holds one of `nodes`, and the views that show one of `shown`, with that."""
        found = []
        for tensor, value in self._values.values():
            if value.parent is None and value.memory.node in nodes:
                found.append((tensor, value.memory.node))
            elif value.made_from == value.memory.node and value.node in shown:
                found.append((tensor, value.node))
        return found

    def value(self, tensor: Tensor) -> Value:
        return self._values[id(tensor)][1]

    def node(self, tensor: Tensor) -> int:
        return views.read(self.builder, self._values[id(tensor)][1])

    def device_of(self, tensor: Tensor) -> torch.device:
        entry = self._values.get(id(tensor))
        return self.device if entry is None else entry[1].memory.device
