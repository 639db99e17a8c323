"""Turns Dynamo's graph of one call into our ops."""

from __future__ import annotations

import dataclasses
import json
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from gemmsmith import _dynamo, _warn
from gemmsmith._call import autocast, call
from gemmsmith._compile import encode, ops
from gemmsmith._compile.body import Body, accumulator, example_request, layout, read
from gemmsmith._compile.recipe import SIGNATURES
from gemmsmith._compile.replay import Json, Replay
from gemmsmith._epilogue.plan import Unfused
from gemmsmith._epilogue.trace import NeedsValues, trace
from gemmsmith._ir import Line, Trace
from gemmsmith._torch import no_autocast, schema

_BARE: Json = {"steps": [], "result": {"tuple": [{"value": 0}]}}

_bodies: weakref.WeakKeyDictionary[fx.GraphModule, tuple[Body, Replay | None]] = weakref.WeakKeyDictionary()


def run(module: fx.GraphModule, inputs: Sequence[Any]) -> Sequence[Tensor]:
    """Called once as a back end traces the graph, or on every call by one that only runs it."""
    if module not in _bodies:
        found = read(module, inputs)
        _bodies[module] = found, found.graph and Replay(found.graph)
    body, epilogue = _bodies[module]
    if body.unwritable:
        return _inline(module, inputs, body, body.unwritable.name, body.unwritable.line, "torch.compile cannot save it")
    try:
        return _call(body, epilogue, inputs)
    except NeedsValues as needs:
        return _inline(module, inputs, body, needs.name, needs.line, "its result's shape is not known until it runs")


def _inline(
    module: fx.GraphModule, inputs: Sequence[Any], body: Body, name: str, line: Line | None, reason: str
) -> Sequence[Tensor]:
    """Leaves the whole epilogue to the compiler, after our bare product."""
    _warn.Notice([Unfused(name, line, f"{reason}, so all of the epilogue is rounded as PyTorch rounds it")]).give()
    bare = dataclasses.replace(body, graph=_BARE, tensors=(), sizes=(), floats=())
    (acc,) = _call(bare, _bare, inputs)
    (marker,) = (node for node in module.graph.nodes if node.target is accumulator)
    known = {marker: acc, **dict(zip(encode.placeholders(module), inputs, strict=True))}
    results: Sequence[Tensor] = fx.Interpreter(module).run(initial_env=known)
    return results


_bare = Replay(_BARE)


def _call(body: Body, epilogue: Replay | None, inputs: Sequence[Any]) -> Sequence[Tensor]:
    operands, bias = [inputs[place] for place in body.operands], None if body.bias is None else inputs[body.bias]
    tensors, sizes = ([inputs[place] for place in places] for places in (body.tensors, body.sizes))
    floats = [value.item() if isinstance(value := inputs[place], Tensor) else value for place in body.floats]
    if _dynamo.is_stand_in(operands[0]):
        return _emit(body, operands, bias, tensors, sizes, floats)
    results = call(SIGNATURES[body.name], operands, epilogue, (*tensors, *sizes, *floats), bias, body.options)
    return ops.fresh(results, tensors)


def _emit(
    body: Body,
    operands: Sequence[Tensor],
    bias: Tensor | None,
    tensors: list[Tensor],
    sizes: list[Any],
    floats: list[Any],
) -> Sequence[Tensor]:
    device = operands[0].device
    operands, narrow = autocast(operands)
    # A compiled graph runs with autocast off.
    ambient = (device.type, narrow) if isinstance(narrow, torch.dtype) else None
    found = _example_trace(body, Replay(body.graph, ambient), operands, bias, (*tensors, *sizes, *floats))
    program = found.program
    fields = {
        "product": body.name,
        "options": encode.argument(body.options, {}),
        "bias": bias is not None,
        "epilogue": body.graph,
        "autocast": encode.argument(ambient, {}),
        "sizes": len(sizes),
        "floats": [_dynamo.example(value) for value in floats],
        "dtype": encode.argument(program.nodes[0].dtype, {}),
        "results": encode.argument(tuple(program.nodes[i].dtype for i in program.outputs), {}),
    }
    random = any(node.op is not None and schema(node.op).is_random for node in program.nodes)
    on_host = bool(floats or found.constants) or any(tensor.device != device for tensor in tensors)
    if random:  # or two draws from equal inputs would be merged into one
        sizes = [*sizes, _dynamo.place_in_graph()]
    with no_autocast():
        everything = [*operands, *([] if bias is None else [bias]), *tensors, *map(_as_tensor, floats)]
        return ops.product(json.dumps(fields), everything, sizes, random=random, on_host=on_host)


def _example_trace(
    body: Body, epilogue: Replay, operands: Sequence[Tensor], bias: Tensor | None, args: tuple[Any, ...]
) -> Trace:
    checked = example_request(body.name, operands, bias, body.options)
    described, device, with_gradient = list(map(layout, args)), operands[0].device, torch.is_grad_enabled()

    def example() -> Trace:
        values = tuple(made() for made in described)
        known = [value for value in (*values, checked.bias) if isinstance(value, Tensor)]
        with torch.set_grad_enabled(with_gradient):
            return trace(epilogue, values, known, checked.shape, checked.dtype, device, checked.bias)

    return _dynamo.outside(example)


def _as_tensor(number: Any) -> Tensor:
    """AOTAutograd compiles again for each value of a float, unless it sees a tensor multiplied by that very float."""
    one = torch.ones((), dtype=torch.float64, device="cpu")
    result: Tensor = one * number
    for source in _dynamo.float_inputs(number) if isinstance(number, torch.SymFloat) else ():
        result = torch.stack([result, one * source])[0]
    return result
