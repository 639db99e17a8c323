"""Goes through a layer's call on meta tensors, and notes each step in place of running it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from gemmsmith import _run, _target
from gemmsmith._backends.hopper.choose import Kernel
from gemmsmith._call import multiplier, traced, work_of
from gemmsmith._epilogue import captures
from gemmsmith._epilogue.plan import Unfused
from gemmsmith._epilogue.shapes import META, empty, like
from gemmsmith._moe.arguments import Tensors
from gemmsmith._moe.call import build
from gemmsmith._moe.engine import Engine
from gemmsmith._prepare import Work
from gemmsmith._product_gradients import Multiply
from gemmsmith._request import Options, request
from gemmsmith._torch import no_autocast


class Noted(NamedTuple):
    title: str
    stage: Literal["forward", "backward"]
    step: Work | Kernel


def rehearse(
    tensors: Tensors, activation: Callable[..., Any], options: Options, target: _target.Target
) -> tuple[list[Noted], int]:
    """The steps that have kernels of ours, and the bytes that are kept for the backward. Raises `Unfit`."""
    engine = _Notes(options, target)
    layer = build(engine, tensors, activation, (), options)
    given = [None if t is None else like(t) for t in (*tensors, *captures.read(activation, ())[1])]
    with no_autocast(), torch.no_grad():
        result, *kept = layer.forward(given)
        if layer.trains:
            engine.stage = "backward"
            layer.backward(given, kept, result)
    return engine.notes, sum(tensor.nbytes for tensor in kept) * layer.trains


class _Notes(Engine):
    stage: Literal["forward", "backward"] = "forward"

    def __init__(self, options: Options, target: _target.Target) -> None:
        self.device, self.target, self.options, self.notes = META, target, options, list[Noted]()

    def runner(self, title: str, work: Work) -> _run.Runner:
        self.notes.append(Noted(title, self.stage, work))
        return _Blanks(work)

    def launcher(self, title: str, kernel: Kernel) -> Callable[..., None]:
        return lambda *_: self.notes.append(Noted(title, self.stage, kernel))

    def multiplier(self, title: str) -> Multiply:
        def note(*arguments: Any) -> Tensor:
            product = request(*arguments)
            self.notes.append(Noted(title, self.stage, work_of(product, traced(product, ()))))
            return empty(product.shape, product.dtype)

        return multiplier(self.options, note)


class _Blanks:
    unfused: tuple[Unfused, ...] = ()

    def __init__(self, work: Work) -> None:
        self.results = [work.program.nodes[i] for i in work.program.outputs]

    def __call__(
        self, operands: Sequence[Tensor], inputs: Sequence[Tensor], numbers: _run.Numbers, outs: _run.Outs = ()
    ) -> list[Tensor]:
        return [torch.empty(node.shape, dtype=node.dtype, device=META) for node in self.results]
