"""Rules for ops that only count or move elements, and for the gradients of views."""

from __future__ import annotations

import math
from typing import Any

import torch

from gemmsmith._epilogue.builder import Shape, resized
from gemmsmith._epilogue.composites.graph import Array, Box, Graph, Scalar, apply, aten, cat, compare, rewrites, where

# A flip takes a slice for each element, and a kernel has code for each of those.
_LONGEST_FLIP = 8


@rewrites("arange.default")
def arange_to(graph: Graph, end: float, **_: Any) -> Array | None:
    return arange(graph, 0, end)


@rewrites("arange.start", "arange.start_step")
def arange(graph: Graph, start: float, end: float, step: float = 1, **_: Any) -> Array | None:
    shape, dtype = graph.original.shape, graph.result_dtype
    whole = isinstance(start, int) and isinstance(step, int)
    if not whole and not dtype.is_floating_point:
        return None
    x = graph.iota(shape, 0).to(torch.int64 if whole else torch.float32)
    x = x if step == 1 else x * graph.number(step)
    x = (x if start == 0 else x + graph.number(start)).to(dtype)
    if dtype in (torch.int32, torch.int64):
        graph.ranges[x.index] = range(int(start), int(start + shape[0] * step), int(step))
    return x


def _triangle(x: Array, side: Any, diagonal: int) -> Array:
    offset = x.graph.iota(x.shape, x.ndim - 2) + x.graph.number(diagonal)
    return where(compare(side, x.graph.iota(x.shape, x.ndim - 1), offset), x, 0)


@rewrites("tril")
def tril(graph: Graph, x: Array, diagonal: int) -> Array:
    return _triangle(x, aten.le, diagonal)


@rewrites("triu")
def triu(graph: Graph, x: Array, diagonal: int) -> Array:
    return _triangle(x, aten.ge, diagonal)


@rewrites("constant_pad_nd")
def constant_pad(graph: Graph, x: Array, pad: Shape, value: Scalar) -> Array:
    for dim, before, after in zip(reversed(range(x.ndim)), pad[::2], pad[1::2], strict=False):
        x = x.slice(dim, max(-before, 0), x.shape[dim] + min(before, 0) + min(after, 0))
        first, last = (graph.full(resized(x.shape, dim, max(size, 0)), value, x.dtype) for size in (before, after))
        x = cat([first, x, last], dim)
    return x


@rewrites("repeat")
def repeat(graph: Graph, x: Array, repeats: Shape) -> Array:
    pairs = list(zip(repeats, (1,) * (len(repeats) - x.ndim) + x.shape, strict=True))
    return x.reshape(tuple(n for _, size in pairs for n in (1, size))).expand(tuple(n for pair in pairs for n in pair))


@rewrites("roll")
def roll(graph: Graph, x: Array, shifts: Shape, dims: Shape) -> Array:
    x = x if dims and x.ndim else x.reshape((math.prod(x.shape),))
    for shift, dim in zip(shifts, dims or (0,), strict=True):
        seam = -shift % x.shape[dim]
        x = cat([x.slice(dim, seam, x.shape[dim] - seam), x.slice(dim, 0, seam)], dim)
    return x


@rewrites("flip")
def flip(graph: Graph, x: Array, dims: Shape) -> Array | None:
    for dim in dims if x.ndim else ():
        if x.shape[dim] > _LONGEST_FLIP:
            return None
        x = cat([x.slice(dim, at, 1) for at in reversed(range(x.shape[dim]))], dim)
    return x


def splice(old: Array, new: Array, dim: int, start: int, step: int = 1) -> Array:
    """`old`, with `new` in place of a slice."""
    size, length = new.shape[dim], old.shape[dim]
    if step == 1 or size == 1:
        return cat(
            [old.slice(dim, 0, start), new.to(old.dtype), old.slice(dim, start + size, length - start - size)], dim
        )
    # Among whole groups of `step` elements, the slice is one position in each.
    first = start - start % step
    if first + size * step > length:
        old = splice(old, new.slice(dim, 0, size - 1), dim, start, step)
        return splice(old, new.slice(dim, size - 1, 1), dim, start + (size - 1) * step)
    groups = old.slice(dim, first, size * step).reshape(resized(old.shape, dim, size, step))
    groups = splice(groups, new.unsqueeze(dim + 1), dim + 1, start - first)
    return splice(old, groups.reshape(resized(old.shape, dim, size * step)), dim, first)


@rewrites("slice_scatter")
def slice_scatter(graph: Graph, x: Array, src: Array, dim: int, start: int | None, end: int | None, step: int) -> Array:
    return splice(x, src, dim, range(x.shape[dim])[start:end].start, step)


@rewrites("select_scatter")
def select_scatter(graph: Graph, x: Array, src: Array, dim: int, index: int) -> Array:
    return splice(x, src.unsqueeze(dim), dim, index % x.shape[dim])


@rewrites("slice_backward")
def slice_backward(graph: Graph, grad: Array, input_sizes: Shape, dim: int, start: int, end: int, step: int) -> Array:
    zeros = graph.full(input_sizes, 0, grad.dtype)
    return zeros if 0 in grad.shape else slice_scatter(graph, zeros, grad, dim, start, end, step)


@rewrites("select_backward")
def select_backward(graph: Graph, grad: Array, input_sizes: Shape, dim: int, index: int) -> Array:
    return select_scatter(graph, graph.full(input_sizes, 0, grad.dtype), grad, dim % len(input_sizes), index)


def _box(count: int, shape: Shape, strides: Shape, offset: int) -> Box | None:
    order = tuple(sorted(range(len(shape)), key=lambda dim: -strides[dim]))
    levels = [*((shape[dim], strides[dim]) for dim in order if shape[dim] > 1), (1, 1)]
    grid, starts = [], []
    for size, stride in levels:
        if not stride or count % stride or offset // stride + size > count // stride:
            return None
        grid.append(count // stride)
        starts.append(offset // stride)
        count, offset = stride, offset % stride
    return Box(tuple(grid), tuple(starts), tuple(size for size, _ in levels), order)


# Autograd spells the gradient of a write to a view with as_strided, which the tracer applies to a flat tensor.
@rewrites("as_strided")
def as_strided(graph: Graph, flat: Array, size: Shape, stride: Shape, storage_offset: int) -> Array | None:
    box = _box(flat.shape[0], size, stride, storage_offset)
    if box is None:
        return None
    x = flat.reshape(box.grid)
    for dim, (start, length) in enumerate(zip(box.starts, box.sizes, strict=True)):
        x = x.slice(dim, start, length)
    x = x.reshape(tuple(size[dim] for dim in box.order)).permute(tuple(map(box.order.index, range(len(size)))))
    if graph.ranges.get(flat.index) == range(flat.shape[0]):
        graph.boxes[x.index] = box
    return x


def fill_box(flat: Array, box: Box, values: Array) -> Array:
    """`flat`, with `values` in place of a strided view."""

    def fill(old: Array, dim: int) -> Array:
        if dim == old.ndim:
            return values.permute(box.order).reshape(box.sizes)
        return splice(old, fill(old.slice(dim, box.starts[dim], box.sizes[dim]), dim + 1), dim, box.starts[dim])

    return fill(flat.reshape(box.grid), 0)


@rewrites("glu_backward")
def glu_backward(graph: Graph, grad: Array, self: Array, dim: int) -> Array:
    half = grad.shape[dim]
    gate = apply(aten.sigmoid.default, self.slice(dim, half, half))
    return cat([grad * gate, apply(aten.sigmoid_backward.default, grad * self.slice(dim, 0, half), gate)], dim)
