"""Rules for ops that read one element of each row, and for the gradients that write one."""

from __future__ import annotations

import math
from typing import Any

import torch

from gemmsmith._epilogue.builder import mapped, resized
from gemmsmith._epilogue.composites.graph import Array, Graph, aten, compare, rewrites, where
from gemmsmith._epilogue.lower import is_pointwise, operands
from gemmsmith._ir import Program, Ref

# How many ops a pick is moved past. Each takes a frame of Python's stack.
_DEEPEST_PICK = 32


def pick(x: Array, dim: int, ids: Array, depth: int = 0) -> Array:
    """`x.gather(dim, ids)`. It moves past ops that apply a reduction's result, so that this need not be fed back."""
    graph, node = x.graph, x.node
    if x.index not in graph.fed_back or x.shape[dim] == 1 or depth == _DEEPEST_PICK:
        return x.reduce("pick", (dim,), ids.to(torch.int64))
    logits, along = graph.log_softmaxes.get(x.index, (x, None))
    if along == dim:
        total = logits.reduce("logsumexp", (dim,))
        # One infinite logit makes the whole row of a log_softmax NaN.
        return pick(logits, dim, ids, depth + 1) - where(compare(aten.eq, total, math.inf), math.nan, total)
    if node.kind == "reshape":
        source = Array(graph, node.args[0].node)
        for at, size in enumerate(source.shape):
            if size == x.shape[dim] and math.prod(source.shape[:at]) == math.prod(x.shape[:dim]):
                return pick(source, at, ids.reshape(resized(source.shape, at, 1)), depth + 1).reshape(ids.shape)
    program = Program(tuple(graph.nodes), ())
    if node.kind in ("op", "cast", "bitcast") and is_pointwise(node, program):
        back = x.ndim - dim
        varying = {ref for ref in node.refs() if math.prod(graph.nodes[ref].shape[::-1][back - 1 : back]) > 1}
        source = Array(graph, min(varying, default=x.index))
        if len(varying) == 1 and source.shape == x.shape and Ref(source.index) in operands(node, program):
            swap = {Ref(source.index): Ref(pick(source, dim, ids, depth + 1).index)}
            args, kwargs = mapped(lambda argument: swap.get(argument, argument), (node.args, node.kwargs))
            return Array(graph, graph.add(node.kind, args, ids.shape, node.dtype, node.op, kwargs))
    return x.reduce("pick", (dim,), ids.to(torch.int64))


def _one_per_row(x: Array, dim: int, ids: Array) -> bool:
    return x.ndim > 0 and ids.shape == resized(x.shape, dim, 1)


@rewrites("gather")
def gather(graph: Graph, x: Array, dim: int, index: Array, **_: Any) -> Array | None:
    return pick(x, dim, index) if _one_per_row(x, dim, index) else None
