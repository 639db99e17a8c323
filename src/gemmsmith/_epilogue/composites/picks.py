"""Rules for ops that read or write one element of each row, or a range that `arange` names."""

from __future__ import annotations

import math
from typing import Any, TypeAlias

import torch

from gemmsmith._epilogue.builder import Shape, mapped, resized
from gemmsmith._epilogue.composites.graph import MEAN, Array, Graph, Operand, Scalar, aten, compare, rewrites, where
from gemmsmith._epilogue.composites.moves import fill_box, splice
from gemmsmith._epilogue.lower import is_pointwise, operands
from gemmsmith._ir import Program, Ref
from gemmsmith._torch import schema

Indices: TypeAlias = tuple[Array | None, ...]

_ZEROS = ("zeros", "zeros_like", "new_zeros")

# How many ops a pick is moved past. Each takes a frame of Python's stack.
_DEEPEST_PICK = 32


def pick(x: Array, dim: int, ids: Array, depth: int = 0) -> Array:
    """`x.gather(dim, ids)`. It moves past ops that apply a reduction's result, so that this need not be fed back."""
    graph, node, ids = x.graph, x.node, ids.to(torch.int64)
    if x.index not in graph.fed_back or x.shape[dim] == 1 or depth == _DEEPEST_PICK:
        return x.reduce("pick", (dim,), ids)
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
    return x.reduce("pick", (dim,), ids)


def _one_per_row(x: Array, dim: int, ids: Array) -> bool:
    return x.ndim > 0 and ids.shape == resized(x.shape, dim, 1)


@rewrites("gather")
def gather(graph: Graph, x: Array, dim: int, index: Array, **_: Any) -> Array | None:
    return pick(x, dim, index) if _one_per_row(x, dim, index) else None


def _put(old: Array, dim: int, ids: Array, new: Operand, adds: bool) -> Array:
    """`old`, with `new` written or added to one element of each row."""
    if old.node.op is not None and schema(old.node.op).name in _ZEROS and isinstance(new, Array):
        return _one_hot(old.shape, dim, ids, new)
    hit = compare(aten.eq, old.graph.iota(old.shape, dim), ids)
    return where(hit, old + new if adds else new, old)


def _one_hot(shape: Shape, dim: int, ids: Array, values: Array) -> Array:
    graph = ids.graph
    result = where(compare(aten.eq, graph.iota(shape, dim), ids), values, 0)
    graph.known_sums[result.index, (dim,)] = values.expand(ids.shape)
    return result


@rewrites("scatter.src", "scatter.value")
def scatter(
    graph: Graph, x: Array, dim: int, index: Array, src: Array | None = None, value: Scalar = 0
) -> Array | None:
    if not _one_per_row(x, dim, index) or (src is not None and src.shape != index.shape):
        return None
    return _put(x, dim, index, value if src is None else src, adds=False)


@rewrites("scatter_add")
def scatter_add(graph: Graph, x: Array, dim: int, index: Array, src: Array) -> Array | None:
    return _put(x, dim, index, src, adds=True) if _one_per_row(x, dim, index) and src.shape == index.shape else None


def _by_row(x: Array, indices: Indices) -> tuple[int, Array] | None:
    """The dimension and the ids, if the indices are as in `x[torch.arange(M), ids]`."""
    given = [index for index in indices if index is not None and index.dtype in (torch.int32, torch.int64)]
    for dim in reversed(range(x.ndim if len(given) == x.ndim > 1 else 0)):
        rows, ids = resized(x.shape, dim), given[dim]
        counts = all(_counts_along(index, rows, at) for at, index in enumerate(given[:dim] + given[dim + 1 :]))
        fits = all(size in (1, whole) for size, whole in zip(ids.shape[::-1], rows[::-1], strict=False))
        if counts and fits and ids.ndim <= len(rows):
            ids = ids.to(torch.int64).expand(rows).unsqueeze(dim)
            return dim, where(compare(aten.lt, ids, 0), ids + x.graph.number(x.shape[dim]), ids)
    return None


def _counts_along(index: Array, shape: Shape, dim: int) -> bool:
    aligned = (1,) * (len(shape) - index.ndim) + index.shape == resized((1,) * len(shape), dim, shape[dim])
    return aligned and _range(index) == range(shape[dim])


def _range(index: Array) -> range | None:
    """The values of an index that `torch.arange` made."""
    return index.graph.ranges.get(index.node.args[0].node if index.node.kind == "reshape" else index.index)


def _by_range(x: Array, indices: Indices) -> tuple[int, range] | None:
    """The dimension and the positions, if the indices amount to a slice."""
    *skipped, index = indices
    if index is None or index.ndim != 1 or any(skipped) or not x.ndim:
        return None
    positions, dim = _range(index), len(skipped)
    return (dim, positions) if positions and 0 <= positions[0] <= positions[-1] < x.shape[dim] else None


@rewrites("index.Tensor")
def index_by(graph: Graph, x: Array, indices: Indices) -> Array | None:
    if sliced := _by_range(x, indices):
        dim, positions = sliced
        return x.slice(dim, positions.start, len(positions), abs(positions.step))
    return pick(x, *found) if (found := _by_row(x, indices)) else None


@rewrites("index_select")
def index_select(graph: Graph, x: Array, dim: int, index: Array) -> Array | None:
    return index_by(graph, x, (*[None] * dim, index)) if _by_range(x, (*[None] * dim, index)) else None


@rewrites("index_put")
def index_put(graph: Graph, x: Array, indices: Indices, values: Array, accumulate: bool) -> Array | None:
    if indices[0] is not None and (box := graph.boxes.get(indices[0].index)) and not accumulate:
        fits = x.shape == (math.prod(box.grid),) and values.shape == indices[0].shape
        return fill_box(x, box, values) if fits else None
    if sliced := _by_range(x, indices):
        dim, positions = sliced
        old = x.slice(dim, positions.start, len(positions), abs(positions.step))
        if values.ndim <= old.ndim:
            new = old + values if accumulate else values.expand(old.shape)
            return splice(x, new, dim, positions.start, abs(positions.step))
    if (found := _by_row(x, indices)) and values.ndim < x.ndim:
        dim, ids = found
        return _put(x, dim, ids, values.expand(resized(x.shape, dim)).unsqueeze(dim), accumulate)
    return None


@rewrites("index_add")
def index_add(graph: Graph, x: Array, dim: int, index: Array, source: Array, alpha: Scalar) -> Array | None:
    indices = (*[None] * dim, index)
    if not x.dtype.is_floating_point or not _by_range(x, indices):
        return None
    return index_put(graph, x, indices, source * alpha, accumulate=True)


def _classes(x: Array, target: Array, weight: Array | None, ignored: int) -> tuple[int, Array, Array, Array | None]:
    """The dimension of the classes, whether each target counts, a valid id for each, and their weights."""
    dim = min(x.ndim - 1, 1)
    target = target.to(torch.int64).reshape(resized(x.shape, dim, 1))
    counted = compare(aten.ne, target, ignored)
    ids = where(counted, target, 0)
    if weight is not None:
        weight = pick(weight.reshape(resized((1,) * x.ndim, dim, x.shape[dim])).expand(x.shape), dim, ids)
    return dim, counted, ids, weight


@rewrites("nll_loss_forward", "nll_loss2d_forward")
def nll_loss(
    graph: Graph, x: Array, target: Array, weight: Array | None, reduction: int, ignore_index: int
) -> tuple[Array, Array]:
    dim, counted, ids, weight = _classes(x, target, weight, ignore_index)
    losses = -pick(x, dim, ids)
    losses = where(counted, losses if weight is None else losses * weight, 0)
    if not reduction and x.ndim > 1:
        return losses, graph.full((), 0, x.dtype)
    total = (counted.to(x.dtype) if weight is None else where(counted, weight, 0)).sum(x.dims(None))
    loss = losses.sum(x.dims(None))
    return loss / total if reduction == MEAN else loss, total


@rewrites("nll_loss_backward", "nll_loss2d_backward")
def nll_loss_backward(
    graph: Graph,
    grad: Array,
    self: Array,
    target: Array,
    weight: Array | None,
    reduction: int,
    ignore_index: int,
    total_weight: Array,
) -> Array:
    dim, counted, ids, weight = _classes(self, target, weight, ignore_index)
    grad = grad / total_weight if reduction == MEAN else grad if reduction else grad.reshape(ids.shape)
    return _one_hot(self.shape, dim, ids, where(counted, -grad if weight is None else -grad * weight, 0))
