"""Goes through a layer's call on meta tensors, and notes each step in place of running it."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from gemmsmith import _run, _target
from gemmsmith._backends.hopper.choose import Kernel
from gemmsmith._backends.triton.choose import Kernel as TritonKernel
from gemmsmith._call import multiplier, traced, work_of
from gemmsmith._epilogue import captures
from gemmsmith._epilogue.plan import Unfused
from gemmsmith._epilogue.shapes import META, empty
from gemmsmith._formats import Format
from gemmsmith._lowering.describe import compiled, like
from gemmsmith._moe.arguments import Tensors, check, format_in, narrowed, with_format
from gemmsmith._moe.call import build
from gemmsmith._moe.composed import product_options
from gemmsmith._moe.engine import Engine
from gemmsmith._moe.entry import moe
from gemmsmith._moe.programs import Unfit
from gemmsmith._prepare import Work
from gemmsmith._product_gradients import Multiply
from gemmsmith._quantized.kernels import narrowing
from gemmsmith._quantized.tensor import QuantizedTensor
from gemmsmith._request import Options, request
from gemmsmith._torch import no_autocast


class Call(NamedTuple):
    tensors: Tensors
    activation: Callable[..., Any]
    options: dict[str, Any]


class Product(NamedTuple):
    """What the composed layer passes to `grouped_matmul`."""

    args: tuple[Any, ...]
    options: dict[str, Any]


class Noted(NamedTuple):
    title: str
    stage: Literal["forward", "backward"]
    step: Work | Kernel | TritonKernel | Product


def bind(*args: Any, **options: Any) -> Call:
    bound = inspect.signature(moe).bind(*args, **options)
    bound.apply_defaults()
    given = bound.arguments
    options = given["options"] if given["activations"] is None else with_format(given["options"], given["activations"])
    return Call(narrowed([given[name] for name in Tensors._fields])[0], given["activation"], options)


def rehearse(call: Call, target: _target.Target) -> tuple[list[str], list[Noted]]:
    """Some lines on the whole layer, and the steps that have kernels of ours."""
    tensors, activation, _ = call
    checked, (tokens, top_k) = check(*call), tensors.expert_ids.shape
    lines = [f"moe on {target.name}: {tokens} tokens, each sent to {top_k} of {len(tensors.w_in)} experts"]
    engine = _Notes(checked, target)
    try:
        layer = build(engine, tensors, activation, (), checked, format_in(call.options))
    except Unfit as reason:
        lines.append(f"PyTorch sorts, gathers and sums the rows, because of the activation: {reason}.")
        return lines, _composed(call)
    given = [None if t is None else like(t) for t in (*tensors, *captures.read(activation, ())[1])]
    with no_autocast(), torch.no_grad():
        result, *kept = layer.forward(given)
        if layer.trains:
            engine.stage = "backward"
            layer.backward(given, kept, result)
            lines.append(f"The backward keeps {sum(t.nbytes for t in kept)} bytes beyond the call's arguments.")
    if not any(note.title == "Sort" for note in engine.notes):
        lines.append("PyTorch sorts the rows, on the device.")
    return lines, engine.notes


def _composed(call: Call) -> list[Noted]:
    x, ids, _, w_in, w_out, bias_in, bias_out = call.tensors
    rows = x.new_empty(ids.numel(), w_in.shape[2]).requires_grad_(x.requires_grad)
    read = (x, w_in, bias_in, *captures.read(call.activation, ())[1])
    hidden = x.new_empty(ids.numel(), w_out.shape[2]).requires_grad_(
        any(t.requires_grad for t in read if t is not None)
    )
    offsets, options = x.new_empty(len(w_in), dtype=torch.int32), product_options(call.options)
    return [
        Noted(
            "First product", "forward", Product((rows, w_in.mT, offsets, call.activation), options | {"bias": bias_in})
        ),
        Noted("Second product", "forward", Product((hidden, w_out.mT, offsets), options | {"bias": bias_out})),
    ]


class _Notes(Engine):
    stage: Literal["forward", "backward"] = "forward"

    def __init__(self, options: Options, target: _target.Target) -> None:
        self.device, self.target, self.options, self.notes = META, target, options, list[Noted]()

    def runner(self, title: str, work: Work) -> _run.Runner:
        self.notes.append(Noted(title, self.stage, work))
        return _Blanks(work)

    def quantized(self, title: str, x: Tensor, format: Format) -> QuantizedTensor:
        planned = narrowing(x.contiguous(), format, None, None, self.target) if x.numel() else None
        self.notes += (Noted(title, self.stage, compiled(one, self.target)) for one in (planned[1] if planned else ()))
        return super().quantized(title, x, format)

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
