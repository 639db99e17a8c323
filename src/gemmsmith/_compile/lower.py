"""Turns Dynamo's graph of one call into our ops."""

from __future__ import annotations

import json
import weakref
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from gemmsmith import _dynamo, _warn
from gemmsmith._call import autocast, call, without_quantized_vectors
from gemmsmith._compile import differentiable, encode, ops, saved
from gemmsmith._compile.body import Body, accumulator, example_request, layout, read
from gemmsmith._compile.recipe import SIGNATURES
from gemmsmith._compile.replay import Json, Replay
from gemmsmith._epilogue.plan import Unfused
from gemmsmith._epilogue.trace import NeedsValues, trace
from gemmsmith._ir import Line, Trace
from gemmsmith._quantized.tensor import QuantizedTensor
from gemmsmith._request import Signature
from gemmsmith._torch import is_distributed, schema

_BARE: Json = {"steps": [], "result": {"tuple": [{"value": 0}]}}
_bare = Replay(_BARE)

_bodies: weakref.WeakKeyDictionary[fx.GraphModule, tuple[Body, Replay | None]] = weakref.WeakKeyDictionary()


class Untraced(Exception):
    """The epilogue's backward could not be traced."""


class Arguments(NamedTuple):
    operands: Sequence[Tensor]
    bias: Tensor | None
    tensors: list[Tensor]
    sizes: list[Any]
    floats: list[Any]


class Described(NamedTuple):
    """What an op is given, and what gives its results their gradients."""

    text: str
    inputs: Sequence[Tensor]
    numbers: Sequence[Tensor]
    sizes: list[Any]
    tags: dict[str, bool]
    trained: tuple[Signature, Trace, Sequence[Tensor]] | None  # with examples of the operands

    def apply(self, made: Sequence[Tensor] | None = None) -> Sequence[Tensor]:
        """`made` is what its forward op would return, if a list's has already."""
        if self.trained:
            return differentiable.apply(
                self.text, *self.trained, self.inputs, self.numbers, self.sizes, self.tags, made
            )
        with torch.no_grad():
            return made or ops.product(self.text, [*self.inputs, *self.numbers], self.sizes, **self.tags)


def body_of(module: fx.GraphModule, inputs: Sequence[Any]) -> tuple[Body, Replay | None]:
    if module not in _bodies:
        found = read(module, inputs)
        _bodies[module] = found, found.graph and Replay(found.graph)
    return _bodies[module]


def run(module: fx.GraphModule, inputs: Sequence[Any]) -> Sequence[Tensor]:
    """Called once as a back end traces the graph, or on every call by one that only runs it."""
    results = _run(module, inputs)
    if any(map(is_distributed, results)):
        from gemmsmith._compile import sharded

        return sharded.as_traced(results, module)
    return results


def _run(module: fx.GraphModule, inputs: Sequence[Any]) -> Sequence[Tensor]:
    body, epilogue = body_of(module, inputs)
    unwritable = body.unwritable
    if not unwritable:
        try:
            return _call(body, epilogue, inputs)
        except encode.Unwritable as error:
            unwritable = error
        except Untraced as error:
            return _inline(module, inputs, body, "the epilogue", None, f"its backward cannot be traced ({error})")
        except NeedsValues as needs:
            reason = "its result's shape is not known until it runs"
            return _inline(module, inputs, body, needs.name, needs.line, reason)
    return _inline(module, inputs, body, unwritable.name, unwritable.line, "torch.compile cannot keep it in our op")


def _inline(
    module: fx.GraphModule, inputs: Sequence[Any], body: Body, name: str, line: Line | None, reason: str
) -> Sequence[Tensor]:
    """Leaves the whole epilogue to the compiler, after our bare product."""
    (marker,) = (node for node in module.graph.nodes if node.target is accumulator)
    if SIGNATURES[body.name].grouped and inputs[body.operands[1]].ndim == 3:
        raise NotImplementedError(
            f"{line or encode.line_of(marker)}: {name} cannot be compiled in an epilogue of ragged rows: {reason}. "
            "The compiler would not keep spare rows out of the results. Put the call under torch.compiler.disable."
        )
    reason += ", so all of the epilogue is rounded as PyTorch rounds it"
    _warn.Notice([Unfused(name, line or encode.line_of(marker), reason)]).give()
    product = replace(body, graph=_BARE, tensors=(), sizes=(), floats=())
    (acc,) = _call(product, _bare, inputs)
    if is_distributed(acc):
        from gemmsmith._compile import sharded

        acc = sharded.like(acc, marker)
    known = {marker: acc, **dict(zip(encode.placeholders(module), inputs, strict=True))}
    results: Sequence[Tensor] = fx.Interpreter(module).run(initial_env=known)
    return results


def bare(signature: Signature, a: Tensor, b: Tensor, bias: Tensor | None, options: dict[str, Any]) -> Tensor:
    """A product with no epilogue, for a call that Dynamo never saw as ours."""
    body = Body(signature.name, (0, 1), None if bias is None else 2, options, (), (), (), _BARE, None)
    return _call(body, _bare, (a, b, bias))[0]


def _local(
    signature: Signature, operands: Sequence[Tensor], epilogue: Replay, args: Sequence[Any], bias: Any, options: Any
) -> Sequence[Tensor]:
    """As `call`, on stand-ins. `args` are tensors, then sizes, then floats."""
    body = Body(signature.name, (), None, options, (), (), (), epilogue.graph, None)
    tensors = [arg for arg in args if isinstance(arg, Tensor)]
    floats = [arg for arg in args if isinstance(arg, float | torch.SymFloat)]
    sizes = list(args[len(tensors) : len(args) - len(floats)])
    return described(body, Arguments(operands, bias, tensors, sizes, floats)).apply()


def arguments(body: Body, inputs: Sequence[Any]) -> Arguments:
    operands, bias = [inputs[place] for place in body.operands], None if body.bias is None else inputs[body.bias]
    tensors, sizes = ([inputs[place] for place in places] for places in (body.tensors, body.sizes))
    tensors = [t.dequantize() if isinstance(t, QuantizedTensor) else t for t in tensors]
    floats = [value.item() if isinstance(value := inputs[place], Tensor) else value for place in body.floats]
    return Arguments(operands, bias, tensors, sizes, floats)


def _call(body: Body, epilogue: Replay | None, inputs: Sequence[Any]) -> Sequence[Tensor]:
    operands, bias, tensors, sizes, floats = given = arguments(body, inputs)
    if _dynamo.is_stand_in(operands[0]) and any(map(is_distributed, inputs)):
        from gemmsmith._compile import sharded  # imports DTensor, which takes a second

        try:
            return sharded.product(_local, body, given)
        except sharded.LeftToPyTorch as left:
            raise Untraced(left.unfused.reason) from None
    if _dynamo.is_stand_in(operands[0]):
        return described(body, given).apply()
    results = call(SIGNATURES[body.name], operands, epilogue, (*tensors, *sizes, *floats), bias, body.options)
    return results if is_distributed(results[0]) else ops.fresh(results, tensors)


def described(body: Body, given: Arguments) -> Described:
    operands, bias, tensors, sizes, floats = given
    device = operands[0].device
    operands, narrow = autocast(operands)
    operands = without_quantized_vectors(operands)
    # A compiled graph runs with autocast off.
    ambient = (device.type, narrow) if isinstance(narrow, torch.dtype) else None
    inputs, args = [*operands, *tensors, *([] if bias is None else [bias])], (*tensors, *sizes, *floats)
    trained = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs)
    examples, found = _example(body, Replay(body.graph, ambient), operands, bias, args, trained)
    if found.obstacle:
        raise Untraced(found.obstacle)
    training, nodes = None, found.program.nodes
    if found.joint and found.joint.targets:
        log = saved.ShapeLog(nodes[0].shape)
        found = _example(body, Replay(body.graph, ambient, log), operands, bias, args, trained)[1]
        assert found.joint is not None
        joint = replace(found.joint, batch_invariant=body.options["batch_invariant"])
        joint = replace(joint, saved=saved.choose(joint, log))
        found, nodes = replace(found, joint=joint), joint.program.nodes
        training = differentiable.description(joint, log, inputs, examples)
    fields = {
        "product": body.name,
        "options": encode.argument(body.options, {}),
        "bias": bias is not None,
        "epilogue": body.graph,
        "autocast": encode.argument(ambient, {}),
        "sizes": len(sizes),
        "floats": [_dynamo.example(value) for value in floats],
        "dtype": encode.argument(nodes[0].dtype, {}),
        "results": encode.argument(tuple(found.program.nodes[i].dtype for i in found.program.outputs), {}),
        "training": encode.argument(training, {}),
    }
    moves = any(tensor.device != device for tensor in tensors) or any("device" in dict(node.kwargs) for node in nodes)
    tags = {
        "random": any(node.op is not None and schema(node.op).is_random for node in nodes),
        "on_host": bool(floats or found.constants or moves),
    }
    if training:
        sizes = [*sizes, *(size for tensor in inputs for size in tensor.shape)]
    if tags["random"]:  # or two draws from equal inputs would be merged into one
        sizes = [*sizes, _dynamo.place_in_graph()]
    for_backward = (SIGNATURES[body.name], found, examples) if training else None
    return Described(json.dumps(fields), inputs, list(map(as_tensor, floats)), sizes, tags, for_backward)


def _example(
    body: Body, epilogue: Replay, operands: Sequence[Tensor], bias: Tensor | None, args: tuple[Any, ...], trained: bool
) -> tuple[Sequence[Tensor], Trace]:
    """The operands and the trace at the sizes now being compiled for."""
    checked = example_request(body.name, operands, bias, body.options)
    described, device = list(map(layout, (*operands, *args))), operands[0].device
    acc_gradient = any(operand.requires_grad for operand in operands) if trained else None

    def example() -> tuple[Sequence[Tensor], Trace]:
        values = tuple(made() for made in described)
        sides, given = values[: len(operands)], values[len(operands) :]
        known = [value for value in (*given, checked.bias) if isinstance(value, Tensor)]
        with torch.set_grad_enabled(trained):
            product = checked.shape, checked.dtype, device, checked.bias
            ragged = checked.has_ragged_rows
            return sides, trace(epilogue, given, known, *product, acc_gradient=acc_gradient, ragged_rows=ragged)

    return _dynamo.outside(example)


def as_tensor(number: Any) -> Tensor:
    """AOTAutograd compiles again for each value of a float, unless it sees a tensor multiplied by that very float."""
    one = torch.ones((), dtype=torch.float64, device="cpu")
    result: Tensor = one * number
    for source in _dynamo.float_inputs(number) if isinstance(number, torch.SymFloat) else ():
        result = torch.stack([result, one * source])[0]
    return result
