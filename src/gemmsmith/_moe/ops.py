"""The custom ops that stand for a layer in a compiled graph. Both run the eager `Layer`.

Their tensors are those of `Tensors` that are present, the activation's captures, and its floats. The backward's go on
with what was kept, and the result's gradient.
"""

from __future__ import annotations

import functools
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gemmsmith import _dynamo
from gemmsmith._compile import encode, ops
from gemmsmith._compile.body import Body, layout
from gemmsmith._compile.lower import as_tensor
from gemmsmith._compile.replay import Replay, decode
from gemmsmith._moe import programs
from gemmsmith._moe.arguments import Tensors, format_in, narrowed
from gemmsmith._moe.call import ready
from gemmsmith._moe.layer import Layer, keeps_hidden
from gemmsmith._product_gradients import Operand
from gemmsmith._torch import no_autocast

_CHANGED = "At these sizes the activation no longer fits the compiled layer. Compile this call with dynamic=False."


class Recipe(NamedTuple):
    name: str
    options: dict[str, Any]
    activation: Replay
    captures: int
    floats: int
    trained: list[bool]  # for each tensor that is present
    flipped: list[bool]  # its gradient is column-major


def name_of(tensors: Tensors) -> str:
    """It says which biases there are."""
    return "moe" + " bias_in" * (tensors.bias_in is not None) + " bias_out" * (tensors.bias_out is not None)


def unpacked(name: str, tensors: Sequence[Any]) -> tuple[Tensors, list[Any]]:
    """The layer's own tensors, and those that follow them."""
    rest = iter(tensors)
    fields: list[Any] = [next(rest) if "bias" not in field or field in name else None for field in Tensors._fields]
    return Tensors(*fields), list(rest)


def emit(body: Body, tensors: Tensors, captured: list[Tensor], sizes: list[Any], floats: list[Any]) -> Tensor:
    """Raises `Unfit`."""
    present, narrow = [t for t in tensors if t is not None], narrowed(tensors)[1]
    # A compiled graph runs with autocast off.
    ambient = (tensors.x.device.type, narrow) if isinstance(narrow, torch.dtype) else None
    trains = torch.is_grad_enabled() and any(t.requires_grad for t in (*present, *captured))
    described = [layout(value) for value in (*present, *captured, *sizes, *floats)]

    def example() -> tuple[Tensors, programs.Activation]:
        examples, args = unpacked(body.name, [made() for made in described])
        with torch.set_grad_enabled(trains):
            activation = Replay(body.graph, ambient)
            return examples, programs.activation_of(
                examples, activation, tuple(args), args[: len(captured)], trains, format_in(body.options)
            )

    examples, found = _dynamo.outside(example)
    if programs.is_random(found.first.program):
        raise programs.Unfit("it is random")
    weights = examples.w_in, examples.w_out
    fields = {
        "name": body.name,
        "options": encode.argument(body.options, {}),
        "activation": body.graph,
        "autocast": encode.argument(ambient, {}),
        "captures": len(captured),
        "floats": len(floats),
        "trained": [trains and t.requires_grad for t in present],
        "flipped": [any(t is w for w in weights) and Operand.of(t).column_major for t in examples if t is not None],
    }
    on_host = bool(floats or found.first.constants or any(t.device != tensors.x.device for t in captured))
    text, inputs = json.dumps(fields), [*present, *captured, *map(as_tensor, floats)]
    if trains and any(t.requires_grad for t in present):
        return _Trained.apply((text, sizes, on_host), *inputs)  # type: ignore[no-any-return]
    with torch.no_grad():
        return _forward_op(text, inputs, sizes, random=False, on_host=on_host)[0]


class _Trained(torch.autograd.Function):
    """Only the compiler runs this, once."""

    @staticmethod
    def forward(ctx: Any, call: tuple[str, list[Any], bool], *inputs: Tensor) -> Tensor:
        text, sizes, on_host = ctx.call = call
        result, *kept = _forward_op(text, inputs, sizes, random=False, on_host=on_host)
        ctx.save_for_backward(*inputs, *kept)
        return result

    @staticmethod
    def backward(ctx: Any, seed: Tensor) -> tuple[Tensor | None, ...]:
        (text, sizes, on_host), saved = ctx.call, ctx.saved_tensors
        recipe = _parse(text)
        made = iter(_backward_op(text, [*saved, seed], sizes, random=False, on_host=on_host))
        gradients = [next(made) if is_trained else None for is_trained in recipe.trained]
        return None, *gradients, *[None] * (recipe.captures + recipe.floats)


@functools.lru_cache(maxsize=1024)
def _parse(text: str) -> Recipe:
    fields = json.loads(text)
    activation = Replay(fields["activation"], decode(fields.pop("autocast")))
    return Recipe(**{**fields, "options": decode(fields["options"]), "activation": activation})


def _layer(recipe: Recipe, tensors: list[Tensor], sizes: list[int]) -> tuple[Layer, list[Any]]:
    """The eager call's, for tensors that require gradients as they did when the graph was compiled."""
    with torch.inference_mode(False), torch.set_grad_enabled(any(recipe.trained)), no_autocast():
        marks = [*recipe.trained, *[False] * (len(tensors) - len(recipe.trained))]
        if any(marks):
            tensors = [t.detach().requires_grad_(mark) for t, mark in zip(tensors, marks, strict=True)]
        given, rest = unpacked(recipe.name, tensors)
        floats = map(Tensor.item, rest[recipe.captures :])
        layer, taken = ready(given, recipe.activation, (*rest[: recipe.captures], *sizes, *floats), recipe.options)
    if layer is None:
        raise RuntimeError(_CHANGED)
    return layer, taken


def _forward(recipe: Recipe, tensors: list[Tensor], sizes: list[int]) -> list[Tensor]:
    layer, taken = _layer(recipe, tensors, sizes)
    with no_autocast():
        results = layer.forward(taken)
    return ops.fresh(results if layer.trains else results[:1], tensors)


def _fake_forward(recipe: Recipe, tensors: list[Tensor], sizes: list[int]) -> list[Tensor]:
    x, ids, _, w_in, w_out, *_ = tensors
    result = x.new_empty(x.shape[0], w_out.shape[1], dtype=recipe.options.get("out_dtype"))
    if not any(recipe.trained):
        return [result]
    routed = [ids.new_empty(shape, dtype=torch.int32) for shape in (w_in.shape[0], ids.numel(), ids.numel(), ids.shape)]
    hidden = [x.new_empty(ids.numel(), w_out.shape[2])] * keeps_hidden(format_in(recipe.options), recipe.trained)
    return [result, *hidden, x.new_empty(ids.numel(), w_in.shape[1]), *routed]


def _backward(recipe: Recipe, tensors: list[Tensor], sizes: list[int]) -> list[Tensor]:
    count = len(recipe.trained) + recipe.captures + recipe.floats
    layer, taken = _layer(recipe, tensors[:count], sizes)
    with no_autocast():
        found = [g for g in layer.backward(taken, tensors[count:-1], tensors[-1]) if g is not None]
    flips = [flip for flip, is_trained in zip(recipe.flipped, recipe.trained, strict=True) if is_trained]
    return _flipped(ops.fresh(_flipped(found, flips), tensors), flips)


def _fake_backward(recipe: Recipe, tensors: list[Tensor], sizes: list[int]) -> list[Tensor]:
    like = _flipped(tensors[: len(recipe.flipped)], recipe.flipped)
    blanks = _flipped([t.new_empty(t.shape) for t in like], recipe.flipped)
    return [blank for blank, is_trained in zip(blanks, recipe.trained, strict=True) if is_trained]


def _flipped(tensors: Sequence[Tensor], flips: Sequence[bool]) -> list[Tensor]:
    return [t.mT if flip else t for t, flip in zip(tensors, flips, strict=True)]


_forward_op = ops.define("moe", _forward, _fake_forward, _parse)
_backward_op = ops.define("moe_backward", _backward, _fake_backward, _parse)
