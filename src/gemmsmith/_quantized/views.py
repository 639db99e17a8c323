"""Views that keep a tensor quantized. Any other is a view of a dequantized copy."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from gemmsmith._quantized import rows
from gemmsmith._quantized.parts import Parts
from gemmsmith._quantized.tensor import QuantizedTensor, implements, wrap

aten = torch.ops.aten


def _view(
    q: QuantizedTensor, parts: Parts, transposed: bool, flat: bool = False, writable: bool = True
) -> QuantizedTensor:
    made = wrap(parts, q.dtype, transposed, flat)
    if not (writable and q._writable):
        made._writable = False
    return made


def checked_dim(dim: int, count: int) -> int:
    """Counted from the start. The error is PyTorch's."""
    if not -count <= dim < count:
        raise IndexError(f"Dimension out of range (expected to be in range of [{-count}, {count - 1}], but got {dim})")
    return dim % count


def stored_dim(q: QuantizedTensor, dim: int) -> int:
    """The axis of `q._parts` that `dim` shows, counted from the end."""
    dim = checked_dim(dim, q.ndim) - q.ndim
    return -3 - dim if q._transposed and dim >= -2 else dim


@implements(aten.detach.default, aten.alias.default)
def _alias(q: QuantizedTensor) -> QuantizedTensor:
    return _view(q, q._parts, q._transposed, q.ndim == 1)


@implements(aten.t.default)
def _t(q: QuantizedTensor) -> Any:
    return _view(q, q._parts, not q._transposed) if q.ndim == 2 else NotImplemented


@implements(aten.transpose.int)
def _transpose(q: QuantizedTensor, first: int, second: int) -> Any:
    dims, first, second = list(range(q.ndim)), checked_dim(first, q.ndim), checked_dim(second, q.ndim)
    dims[first], dims[second] = dims[second], dims[first]
    return _permute(q, dims)


@implements(aten.permute.default)
def _permute(q: QuantizedTensor, dims: list[int]) -> Any:
    same = list(range(q.ndim))
    dims = [checked_dim(dim, q.ndim) for dim in dims]
    if dims == same:
        return _alias(q)
    return _view(q, q._parts, not q._transposed) if dims == [*same[:-2], *same[:-3:-1]] else NotImplemented


@implements(aten.slice.Tensor)
def _slice(q: QuantizedTensor, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> Any:
    size = q.size(dim)
    start, end = (min(max(at + size if at < 0 else at, 0), size) for at in (start or 0, size if end is None else end))
    if start == 0 and end == size and step == 1:
        return _alias(q)
    piece = rows.sliced(q._parts, stored_dim(q, dim), start, max(start, end), step) if q.ndim > 1 and step > 0 else None
    return NotImplemented if piece is None else _view(q, piece[0], q._transposed, writable=piece[1])


@implements(aten.split_with_sizes.default)
def _split_with_sizes(q: QuantizedTensor, sizes: Sequence[int], dim: int = 0) -> Any:
    if sum(sizes) != q.size(dim) or any(size < 0 for size in sizes):
        return NotImplemented
    starts = [sum(sizes[:place]) for place in range(len(sizes))]
    return _all([_slice(q, dim, start, start + size) for start, size in zip(starts, sizes, strict=True)])


@implements(aten.split.Tensor)
def _split(q: QuantizedTensor, size: int, dim: int = 0) -> Any:
    if size <= 0:
        return NotImplemented
    return _all([_slice(q, dim, start, start + size) for start in range(0, max(q.size(dim), 1), size)])


def _all(pieces: list[Any]) -> Any:
    return NotImplemented if any(piece is NotImplemented for piece in pieces) else pieces


@implements(aten.select.int)
def _select(q: QuantizedTensor, dim: int, index: int) -> Any:
    axis, size, parts = stored_dim(q, dim), q.shape[dim], q._parts
    if not -size <= index < size:
        raise IndexError(f"index {index} is out of bounds for dimension {dim} with size {size}")
    if axis < -2:
        shape = (*parts.shape[:axis], *parts.shape[axis + 1 :])
        return _view(q, parts.mapped(lambda t: t.select(axis, index), shape), q._transposed)
    if axis == -1 or q.ndim > 2:
        return NotImplemented
    row = rows.sliced(parts, -2, index % size, index % size + 1, 1)
    assert row is not None
    return _view(q, row[0], False, flat=True, writable=row[1])


@implements(aten.unbind.int)
def _unbind(q: QuantizedTensor, dim: int = 0) -> Any:
    return _all([_select(q, dim, index) for index in range(q.size(dim))])


@implements(aten.view.default, aten._unsafe_view.default)
def _reshape(q: QuantizedTensor, sizes: Sequence[int]) -> Any:
    known = math.prod(size for size in sizes if size != -1)
    shape = [q.numel() // known if size == -1 and known else size for size in sizes]
    if shape == list(q.shape):
        return _alias(q)
    if not shape or math.prod(shape) != q.numel() or not q.numel() or any(size < 0 for size in shape):
        return NotImplemented
    parts = q._parts
    if len(shape) == 1:
        return NotImplemented if q._transposed else _view(q, parts, False, flat=True)
    if q._transposed:
        shape[-2:] = shape[:-3:-1]
    if shape[-1] != parts.shape[-1] or (q._transposed and shape[-2] != parts.shape[-2]):
        return NotImplemented
    made = rows.reshaped(parts, tuple(shape))
    is_true_view = len(shape) == len(parts.shape) + 1 and tuple(shape[-2:]) == parts.shape[-2:]
    return NotImplemented if made is None else _view(q, made, q._transposed, writable=is_true_view)


@implements(aten.unsqueeze.default)
def _unsqueeze(q: QuantizedTensor, dim: int) -> Any:
    dim = checked_dim(dim, q.ndim + 1)
    return _reshape(q, (*q.shape[:dim], 1, *q.shape[dim:]))


@implements(aten.squeeze.dim)
def _squeeze(q: QuantizedTensor, dim: int) -> Any:
    return _select(q, dim, 0) if q.size(dim) == 1 else _alias(q)


@implements(aten.squeeze.default)
def _squeeze_all(q: QuantizedTensor) -> Any:
    if q.ndim > 2 and len(q) == 1:
        return _select(q, 0, 0).squeeze()
    return NotImplemented if 1 in q.shape else _alias(q)


@implements(aten.expand.default)
def _expand(q: QuantizedTensor, sizes: Sequence[int], *, implicit: bool = False) -> Any:
    """`matmul` expands its operands along their batch axes, mostly to the shapes they have."""
    own = (*[1] * (len(sizes) - q.ndim), *q.shape)
    shape = tuple(known if size == -1 else size for size, known in zip(sizes, own, strict=False))
    if shape == q.shape:
        return _alias(q)
    if q.ndim == 1 or len(shape) != len(own) or shape[-2:] != own[-2:]:
        return NotImplemented
    parts = q._parts.mapped(lambda t: t.expand(*sizes[:-2], -1, -1), (*shape[:-2], *q._parts.shape[-2:]))
    return _view(q, parts, q._transposed, writable=False)


@implements(aten.as_strided.default)
def _as_strided(q: QuantizedTensor, sizes: Sequence[int], strides: Sequence[int], offset: int | None = None) -> Any:
    return _alias(q) if (tuple(sizes), tuple(strides), offset or 0) == (q.shape, q.stride(), 0) else NotImplemented
