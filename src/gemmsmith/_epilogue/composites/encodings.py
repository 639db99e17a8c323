"""Rules for dtypes that no register holds: a complex number is two floats, and an e8m0 scale is a byte."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TypeAlias

import torch

from gemmsmith._epilogue.composites.graph import Array, Graph, apply, aten, cat, compare, rewrites, where
from gemmsmith._ir import VIEWS, Ref
from gemmsmith._torch import unobserved

E8M0 = torch.float8_e8m0fnu
Parts: TypeAlias = tuple[Array, Array]  # real and imaginary

_COPIES = (aten.clone.default, aten.detach.default, aten.alias.default)
_CONJUGATES = (aten._conj.default, aten._conj_physical.default, aten.conj_physical.default)
_DEEPEST = 64  # ops that a complex value is followed through. Each takes frames of Python's stack.


def _same_view(view: Array, x: Array) -> Array:
    """The view that `view` is of its source, taken of `x`."""
    node = view.node
    return Array(x.graph, x.graph.add(node.kind, (Ref(x.index), *node.args[1:]), node.shape, x.dtype))


def _halves(pairs: Array) -> Parts:
    real, imaginary = (pairs.slice(pairs.ndim - 1, at, 1).reshape(pairs.shape[:-1]) for at in (0, 1))
    return real, imaginary


@rewrites("view_as_real")
def view_as_real(graph: Graph, z: Array) -> Array | None:
    """Computes `z` from real numbers. Whatever only it needed is then dropped."""

    @functools.cache
    def parts(index: int, depth: int) -> Parts:
        x = Array(graph, index)
        if found := depth and _computed(x, lambda ref: parts(ref.node, depth - 1)):
            return found[0].expand(x.shape), found[1].expand(x.shape)
        return _halves(Array(graph, graph.add("op", (Ref(index),), (*x.shape, 2), torch.float32, graph.original.op)))

    found = _computed(z, lambda ref: parts(ref.node, _DEEPEST))
    return found and cat([part.expand(z.shape).unsqueeze(z.ndim) for part in found], z.ndim)


def _computed(z: Array, parts: Callable[[Ref], Parts]) -> Parts | None:
    """The parts of `z`, from the `parts` of its complex operands."""
    graph, node = z.graph, z.node
    given = [Array(graph, ref) for ref in node.refs()]
    if node.op is aten.view_as_complex.default:
        return _halves(given[0])
    if node.op is aten.complex.default:
        return given[0], given[1]
    if node.op is aten.polar.default:
        return given[0] * apply(aten.cos.default, given[1]), given[0] * apply(aten.sin.default, given[1])
    if not given or given[0].dtype != z.dtype or any(x.dtype not in (z.dtype, torch.float32) for x in given):
        return None
    if node.kind in VIEWS:
        a, b = parts(node.args[0])
        return _same_view(z, a), _same_view(z, b)
    if node.kind == "cat":
        a, b = (cat(side, node.args[1]) for side in zip(*map(parts, node.args[0]), strict=True))
        return a, b
    if node.op in (*_COPIES, *_CONJUGATES, aten.neg.default):
        a, b = parts(node.args[0])
        return -a if node.op is aten.neg.default else a, b if node.op in _COPIES else -b
    is_binary = node.op in (aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor) and not node.kwargs
    if not is_binary or len(given) != 2:
        return None
    a, b = parts(node.args[0])
    if given[1].dtype != z.dtype:
        return apply(node.op, a, given[1]), b * given[1] if node.op is aten.mul.Tensor else b
    c, d = parts(node.args[1])
    if node.op is aten.mul.Tensor:
        return a * c - b * d, a * d + b * c
    return apply(node.op, a, c), apply(node.op, b, d)


def _bits(x: Array, dtype: torch.dtype) -> Array:
    """Where `x` is a view of what was reinterpreted from `dtype`, that is viewed instead."""
    if x.node.kind in VIEWS:
        return _same_view(x, _bits(Array(x.graph, x.node.args[0].node), dtype))
    if x.node.op in _COPIES:
        return _bits(Array(x.graph, x.node.args[0].node), dtype)
    is_undone = x.node.kind == "bitcast" and x.graph.nodes[x.node.args[0].node].dtype == dtype
    return Array(x.graph, x.node.args[0].node if is_undone else x.graph.bitcast(x.index, dtype))


def _reinterpreted(x: Array, dtype: torch.dtype) -> Array:
    return Array(x.graph, x.graph.bitcast(x.index, dtype))


def convert_scale(graph: Graph, x: Array) -> Array | None:
    """A cast or a bit view, to or from e8m0."""
    dtype = graph.result_dtype
    if graph.original.kind == "bitcast":
        return _bits(x, dtype) if x.dtype == E8M0 else None
    if x.dtype == E8M0:
        byte = _bits(x, torch.uint8).to(torch.int32)
        # 2^-127 is subnormal, and 255 stands for NaN: both have the highest bit of the fraction set.
        is_end = apply(aten.logical_or.default, compare(aten.eq, byte, 0), compare(aten.eq, byte, 255))
        return _reinterpreted(byte * 2**23 + is_end.to(torch.int32) * 2**22, torch.float32)
    bits = apply(aten.bitwise_and.Scalar, _reinterpreted(x.to(torch.float32), torch.int32), 2**31 - 1)
    bits = apply(aten.clamp_max.default, bits, 255 * 2**23)
    # As in PyTorch, a fraction of one half or more rounds up, except at the subnormal 2^-127.
    is_least = compare(aten.eq, bits, 2**22) if _rounds_subnormals_up() else compare(aten.lt, bits, 3 * 2**21)
    byte = where(is_least, 0, apply(aten.__rshift__.Scalar, bits + 2**22, 23))
    return _reinterpreted(byte.to(torch.uint8), E8M0)


@functools.cache
def _rounds_subnormals_up() -> bool:
    """Whether a cast takes all that is above 2^-127 up to 2^-126, as in torch 2.14. Torch 2.16 takes the nearer."""
    with unobserved():
        just_above = torch.tensor(2**22 + 1, dtype=torch.int32, device="cpu").view(torch.float32)
        return bool(just_above.to(E8M0).view(torch.uint8))
