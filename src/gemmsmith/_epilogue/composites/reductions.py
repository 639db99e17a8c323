"""Rules for reductions, softmaxes and normalisations, and for their gradients."""

from __future__ import annotations

import math
from typing import Any, TypeAlias

import torch

from gemmsmith._epilogue.builder import Shape
from gemmsmith._epilogue.composites.graph import MEAN, Array, Graph, Scalar, apply, aten, compare, rewrites, where
from gemmsmith._ir import Reducer

Dims: TypeAlias = int | Shape | None


def _register_plain(reducer: Reducer, *names: str) -> None:
    @rewrites(*names)
    def rule(graph: Graph, x: Array, dim: Dims = None, **_: Any) -> Array:
        x = x if reducer in ("argmax", "argmin") else x.to(graph.result_dtype)
        return x.reduce(reducer, x.dims(dim))


_register_plain("sum", "sum")
_register_plain("prod", "prod")
_register_plain("amax", "amax", "max.default")
_register_plain("amin", "amin", "min.default")
_register_plain("argmax", "argmax")
_register_plain("argmin", "argmin")
_register_plain("logsumexp", "logsumexp")


@rewrites("max.dim")
def max_with_position(graph: Graph, x: Array, dim: int, **_: Any) -> tuple[Array, Array]:
    return x.reduce("amax", x.dims(dim)), x.reduce("argmax", x.dims(dim))


@rewrites("min.dim")
def min_with_position(graph: Graph, x: Array, dim: int, **_: Any) -> tuple[Array, Array]:
    return x.reduce("amin", x.dims(dim)), x.reduce("argmin", x.dims(dim))


@rewrites("aminmax")
def aminmax(graph: Graph, x: Array, dim: Dims, **_: Any) -> tuple[Array, Array]:
    return x.reduce("amin", x.dims(dim)), x.reduce("amax", x.dims(dim))


@rewrites("nansum")
def nansum(graph: Graph, x: Array, dim: Dims, **_: Any) -> Array:
    if x.dtype.is_floating_point:
        x = where(apply(aten.isnan.default, x, dtype=torch.bool), 0, x)
    return x.to(graph.result_dtype).sum(x.dims(dim))


@rewrites("mean")
def mean(graph: Graph, x: Array, dim: Dims = None, **_: Any) -> Array:
    return x.to(graph.result_dtype).mean(x.dims(dim))


# Unlike the other reductions, any and all take an empty list for no dimension.
@rewrites("any")
def any_(graph: Graph, x: Array, dim: Dims = None, **_: Any) -> Array:
    return x.to(torch.bool).reduce("amax", () if dim == () else x.dims(dim))


@rewrites("all")
def all_(graph: Graph, x: Array, dim: Dims = None, **_: Any) -> Array:
    return x.to(torch.bool).reduce("amin", () if dim == () else x.dims(dim))


@rewrites("count_nonzero")
def count_nonzero(graph: Graph, x: Array, dim: Dims) -> Array:
    return x.to(torch.bool).to(torch.int64).sum(x.dims(dim))


@rewrites("var_mean.correction")
def var_mean(graph: Graph, x: Array, dim: Dims, correction: float | None, **_: Any) -> tuple[Array, Array]:
    dims = x.dims(dim)
    centre = x.mean(dims)
    freedom = max(x.count(dims) - (1 if correction is None else correction), 0)
    return _square(x - centre).sum(dims) / graph.number(float(freedom)), centre


@rewrites("std_mean.correction")
def std_mean(graph: Graph, x: Array, **options: Any) -> tuple[Array, Array]:
    variance, centre = var_mean(graph, x, **options)
    return apply(aten.sqrt.default, variance), centre


@rewrites("var.correction")
def var(graph: Graph, x: Array, **options: Any) -> Array:
    return var_mean(graph, x, **options)[0]


@rewrites("std.correction")
def std(graph: Graph, x: Array, **options: Any) -> Array:
    return std_mean(graph, x, **options)[0]


@rewrites("linalg_vector_norm")
def vector_norm(graph: Graph, x: Array, ord: float, dim: Dims, **_: Any) -> Array:
    x, dims = x.to(graph.result_dtype), x.dims(dim)
    if ord == 0:
        return x.to(torch.bool).to(x.dtype).sum(dims)
    size = apply(aten.abs.default, x)
    if ord == 1 or x.count(dims) == 1:
        return size.sum(dims)
    if ord == 2:
        return apply(aten.sqrt.default, _square(x).sum(dims))
    if math.isinf(ord):
        return size.reduce("amax" if ord > 0 else "amin", dims)
    return apply(aten.pow.Tensor_Scalar, apply(aten.pow.Tensor_Scalar, size, ord).sum(dims), 1 / ord)


@rewrites("norm")
def norm(graph: Graph, x: Array, p: float | None, dim: Dims = None, **_: Any) -> Array:
    return vector_norm(graph, x, 2 if p is None else p, dim)


def _square(x: Array) -> Array:
    return x * x


def _exp(x: Array) -> Array:
    return apply(aten.exp.default, x)


@rewrites("_softmax")
def softmax(graph: Graph, x: Array, dim: int, **_: Any) -> Array:
    return _softmax(x, x.dims(dim))[0]


@rewrites("_safe_softmax")
def safe_softmax(graph: Graph, x: Array, dim: int, **_: Any) -> Array:
    weights, peak = _softmax(x.to(graph.result_dtype), x.dims(dim))
    return where(compare(aten.eq, peak, -math.inf), 0, weights)


def _softmax(x: Array, dims: Shape) -> tuple[Array, Array]:
    """The softmax and the largest logit. In `exp(x - logsumexp(x))`, a large x would swallow the logarithm."""
    peak = x.reduce("amax", dims)
    weights = _exp(x - peak)
    return weights * apply(aten.reciprocal.default, weights.sum(dims)), peak


@rewrites("_log_softmax")
def log_softmax(graph: Graph, x: Array, dim: int, **_: Any) -> Array:
    x, dims = x.to(graph.result_dtype), x.dims(dim)
    shifted = x - x.reduce("amax", dims)
    result = shifted - apply(aten.log.default, _exp(shifted).sum(dims))
    graph.log_softmaxes[result.index] = x, dim
    return result


@rewrites("_softmax_backward_data")
def softmax_backward(graph: Graph, grad: Array, output: Array, dim: int, **_: Any) -> Array:
    return (grad - (grad * output).sum(grad.dims(dim))) * output


@rewrites("_log_softmax_backward_data")
def log_softmax_backward(graph: Graph, grad: Array, output: Array, dim: int, **_: Any) -> Array:
    return grad - _exp(output) * grad.sum(grad.dims(dim))


def _last(x: Array, shape: Shape) -> Shape:
    return tuple(range(x.ndim - len(shape), x.ndim))


def _inverse_rms(x: Array, dims: Shape, eps: Scalar) -> Array:
    return apply(aten.rsqrt.default, _square(x).mean(dims) + eps)


def _affine(x: Array, weight: Array | None, bias: Array | None = None) -> Array:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


@rewrites("native_layer_norm")
def layer_norm(
    graph: Graph, x: Array, normalized_shape: Shape, weight: Array | None, bias: Array | None, eps: Scalar
) -> tuple[Array, Array, Array]:
    dims = _last(x, normalized_shape)
    centre = x.mean(dims)
    centred = x - centre
    scale = _inverse_rms(centred, dims, eps)
    return _affine(centred * scale, weight, bias), centre, scale


def _normalised_backward(grad: Array, normalised: Array, scale: Array, dims: Shape) -> Array:
    return (grad - grad.mean(dims) - normalised * (grad * normalised).mean(dims)) * scale


@rewrites("native_layer_norm_backward")
def layer_norm_backward(
    graph: Graph,
    grad: Array,
    input: Array,
    normalized_shape: Shape,
    mean: Array,
    rstd: Array,
    weight: Array | None,
    **_: Any,
) -> tuple[Array, Array, Array]:
    dims, others = _last(input, normalized_shape), tuple(range(input.ndim - len(normalized_shape)))
    normalised = (input - mean) * rstd
    for_input = _normalised_backward(_affine(grad, weight), normalised, rstd, dims)
    return for_input, (grad * normalised).sum(others), grad.sum(others)


def _grouped(x: Array, groups: int) -> Array:
    """As [batch, group, channel in the group, the rest]."""
    return x.reshape((x.shape[0], groups, x.shape[1] // groups, math.prod(x.shape[2:])))


def _by_channel(x: Array | None, groups: int) -> Array | None:
    return None if x is None else x.reshape((groups, x.shape[0] // groups, 1))


@rewrites("native_group_norm")
def group_norm(
    graph: Graph, x: Array, weight: Array | None, bias: Array | None, group: int, eps: Scalar, **_: Any
) -> tuple[Array, Array, Array]:
    x = _grouped(x, group)
    return layer_norm(graph, x, x.shape[2:], _by_channel(weight, group), _by_channel(bias, group), eps)


@rewrites("native_group_norm_backward")
def group_norm_backward(
    graph: Graph, grad: Array, input: Array, mean: Array, rstd: Array, weight: Array | None, group: int, **_: Any
) -> tuple[Array, Array, Array]:
    grad, mean, rstd = _grouped(grad, group), mean.reshape((*mean.shape, 1, 1)), rstd.reshape((*rstd.shape, 1, 1))
    normalised = (_grouped(input, group) - mean) * rstd
    for_input = _normalised_backward(_affine(grad, _by_channel(weight, group)), normalised, rstd, (2, 3))
    return for_input, (grad * normalised).sum((0, 3)), grad.sum((0, 3))


@rewrites("mse_loss")
def mse_loss(graph: Graph, x: Array, target: Array, reduction: int) -> Array:
    losses = _square(x - target)
    return losses.mean(losses.dims(None)) if reduction == MEAN else losses.sum(losses.dims(None) if reduction else ())


@rewrites("mse_loss_backward")
def mse_loss_backward(graph: Graph, grad: Array, self: Array, target: Array, reduction: int) -> Array:
    return (self - target) * (grad * graph.number(2 / (math.prod(self.shape) if reduction == MEAN else 1)))
