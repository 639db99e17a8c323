"""The part of a layer's call that Dynamo traces, and what becomes of the graph that it makes.

That graph has two parts: the activation alone, between two marks, and then the composed layer. Where the activation
fits our own layer, the first part describes it to an op. Otherwise the second part runs.
"""

from __future__ import annotations

import copy
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from gemmsmith import _dynamo
from gemmsmith._compile.body import Body, accumulator, layout, read
from gemmsmith._compile.capture import fixed_options
from gemmsmith._compile.replay import Replay
from gemmsmith._moe import composed, ops, programs
from gemmsmith._moe.arguments import Tensors, check, check_out, narrowed
from gemmsmith._moe.call import call
from gemmsmith._torch import is_distributed


def captured(given: Sequence[Any], activation: Any, args: tuple[Any, ...], options: dict[str, Any]) -> Tensor:
    """What `call` returns, as one node of the graph."""
    if any(is_distributed(t) for t in given):
        from gemmsmith._sharding import tensors

        tensors.check_operands(Tensors._fields, given)
        settings = {name: value for name, value in options.items() if name != "out"}
        result = tensors.replicated(captured([tensors.whole(t) for t in given], activation, args, settings), given)
        return result if options.get("out") is None else options["out"].copy_(result)
    (result,) = _layer(_body, narrowed(given)[0], activation, fixed_options(options))
    if (out := options.get("out")) is None:
        return result  # type: ignore[no-any-return]
    try:
        check_out(out, result)
    except (TypeError, ValueError):
        _dynamo.graph_break(
            msg="gemmsmith: out must be like the result, and cannot be used where a gradient is needed."
        )
        return _eager(given, activation, args, options)  # type: ignore[no-any-return]
    return out.copy_(result)  # type: ignore[no-any-return]


def _body(tensors: Tensors, activation: Any, options: dict[str, Any]) -> tuple[Tensor]:
    present = tuple(t for t in tensors if t is not None)
    z = _start(ops.name_of(tensors), present, None, options)
    hidden = activation(z)
    if isinstance(hidden, Tensor):
        _end(hidden.clone())
    if not isinstance(hidden, Tensor) or hidden.shape != (z.shape[0], tensors.w_out.shape[2]):
        _dynamo.graph_break(msg="gemmsmith: the activation must return one tensor, as wide as w_out's last axis.")
    return (composed.layer(tensors, activation, (), options),)


def _start(name: str, present: Sequence[Any], _: None, options: dict[str, Any]) -> Tensor:
    """Stands for the first product, as `accumulator` does, whose arguments it has."""
    tensors = narrowed(ops.unpacked(name, present)[0])[0]
    try:
        described = [layout(t) for t in tensors]
        _dynamo.outside(lambda: check(Tensors(*(made() for made in described)), callable, options))
    except (TypeError, ValueError) as error:
        # Dynamo takes this as a reason to break the graph, and the eager call raises the error itself.
        raise NotImplementedError(str(error)) from error
    return tensors.x.new_zeros(tensors.expert_ids.numel(), tensors.w_in.shape[1])


def _end(hidden: Tensor) -> Tensor:
    return hidden.new_empty(0)


torch.compiler.allow_in_graph([_start, _end])


class _Parts(NamedTuple):
    body: Body
    activation: Replay | None  # None where it cannot be written down
    composed: fx.GraphModule


_parts: weakref.WeakKeyDictionary[fx.GraphModule, _Parts] = weakref.WeakKeyDictionary()


def _split(module: fx.GraphModule, inputs: Sequence[Any]) -> _Parts:
    first, second = graphs = [copy.deepcopy(module.graph) for _ in range(2)]
    for graph in graphs:
        nodes = [node for node in graph.nodes if node.op != "placeholder"]
        start, end = (next(i for i, node in enumerate(nodes) if node.target is mark) for mark in (_start, _end))
        if graph is first:
            nodes[start].target, nodes[-1].args = accumulator, (nodes[end].args,)
        # The second part may share sizes and numbers with the first.
        for node in reversed(nodes[end:-1] if graph is first else nodes[start : end + 1]):
            if not node.users:
                graph.erase_node(node)
    body = read(fx.GraphModule(module, first), inputs)
    if body.graph:
        (body.graph["result"],) = body.graph["result"]["tuple"]
    return _Parts(body, body.graph and Replay(body.graph), fx.GraphModule(module, second))


def _run(module: Any, *inputs: Any) -> Sequence[Tensor]:
    """Where Dynamo could not trace the activation, and may break the graph, the call is an eager one."""
    if not isinstance(module, fx.GraphModule):
        tensors, activation, options = inputs
        return (call(tensors, activation, (), options),)
    if module not in _parts:
        _parts[module] = _split(module, inputs)
    body, activation, fallback = _parts[module]
    if activation is not None:
        tensors = narrowed(ops.unpacked(body.name, [inputs[place] for place in body.operands])[0])[0]
        captured, sizes = ([inputs[place] for place in places] for places in (body.tensors, body.sizes))
        floats = [value.item() if isinstance(value := inputs[place], Tensor) else value for place in body.floats]
        if not _dynamo.is_stand_in(tensors.x):
            return (call(tensors, activation, (*captured, *sizes, *floats), body.options),)
        try:
            return (ops.emit(body, tensors, captured, sizes, floats),)
        except programs.Unfit:
            pass
    results: Sequence[Tensor] = fx.Interpreter(fallback).run(*inputs)
    return results


_eager = torch.compiler.disable(call)
_layer = _dynamo.graph_operator("gemmsmith_moe", torch.compiler.disable(_run))
