"""Copies that keep a tensor quantized, and the one way to change it in place: `copy_` from its like."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from gemmsmith._formats import FLOATS
from gemmsmith._quantized import parts as stored
from gemmsmith._quantized import rows
from gemmsmith._quantized.parts import Parts, arranged, as_bits
from gemmsmith._quantized.tensor import QuantizedTensor, implements, values, wrap
from gemmsmith._quantized.views import checked_dim, stored_dim

aten = torch.ops.aten


def _like(q: QuantizedTensor, parts: Parts, dtype: torch.dtype | None = None) -> QuantizedTensor:
    return wrap(parts, dtype or q.dtype, q._transposed, q.ndim == 1)


@implements(aten._to_copy.default, aten.clone.default)
def _to_copy(
    q: QuantizedTensor,
    *,
    dtype: torch.dtype | None = None,
    layout: torch.layout | None = None,
    device: torch.device | None = None,
    memory_format: torch.memory_format | None = None,
    **_: Any,
) -> Any:
    """Another dtype changes only what values are rounded to."""
    kept = (None, torch.preserve_format, *([] if q._transposed else [torch.contiguous_format]))
    if dtype not in (None, *FLOATS) or layout not in (None, torch.strided) or memory_format not in kept:
        return NotImplemented
    return _like(q, arranged(q._parts, device, copy=True), dtype)


@implements(aten._pin_memory.default)
def _pin_memory(q: QuantizedTensor, device: torch.device | None = None) -> QuantizedTensor:
    return _like(q, q._parts.mapped(Tensor.pin_memory))


@implements(aten.is_pinned.default)
def _is_pinned(q: QuantizedTensor, device: torch.device | None = None) -> bool:
    return q._parts.codes.is_pinned()


@implements(aten.record_stream.default)
def _record_stream(q: QuantizedTensor, stream: Any) -> None:
    for tensor in q._parts.tensors.values():
        tensor.record_stream(stream)


@implements(aten.cat.default)
def _cat(tensors: Sequence[Any], dim: int = 0) -> Any:
    first = tensors[0]
    if not all(isinstance(q, QuantizedTensor) and q.ndim == first.ndim > 1 for q in tensors):
        return NotImplemented
    dim = checked_dim(dim, first.ndim)
    kinds = [(q.dtype, q.device, q._transposed, q.shape[:dim], q.shape[dim + 1 :]) for q in tensors]
    if any(kind != kinds[0] for kind in kinds) or stored_dim(first, dim) == -1:
        return NotImplemented
    parts = rows.joined([q._parts for q in tensors], stored_dim(first, dim))
    return NotImplemented if parts is None else _like(first, parts)


@implements(aten.stack.default)
def _stack(tensors: Sequence[Any], dim: int = 0) -> Any:
    return _cat([tensor.unsqueeze(dim) for tensor in tensors], dim)


@implements(aten.index_select.default)
def _index_select(q: Any, dim: int, index: Tensor) -> Any:
    if not isinstance(q, QuantizedTensor) or index.ndim != 1 or q.ndim == 1 or stored_dim(q, dim) == -1:
        return NotImplemented
    return _like(q, rows.selected(q._parts, stored_dim(q, dim), index))


@implements(aten.index.Tensor)
def _index(q: Any, indices: Sequence[Tensor | None]) -> Any:
    *skipped, index = indices
    if index is None or any(other is not None for other in skipped):
        return NotImplemented
    if index.dtype == torch.bool and index.shape == (q.shape[len(skipped)],):
        index = index.nonzero()[:, 0]
    if index.dtype not in (torch.int32, torch.int64):
        return NotImplemented
    dim, index = len(skipped), index.to(q.device)
    picked = _index_select(q, dim, torch.where(index < 0, index + q.shape[dim], index).flatten())
    return picked if picked is NotImplemented else picked.reshape(*q.shape[:dim], *index.shape, *q.shape[dim + 1 :])


@implements(aten.embedding.default)
def _embedding(q: Any, ids: Tensor, *_: Any) -> Any:
    """Widens only the rows that are looked up."""
    picked = _index_select(q, 0, ids.flatten()) if q.ndim == 2 else NotImplemented
    return picked if picked is NotImplemented else values(picked, q.dtype).view(*ids.shape, q.shape[1])


@implements(aten.copy_.default)
def _copy(target: Any, source: Any, non_blocking: bool = False) -> Any:
    if not isinstance(target, QuantizedTensor):
        return NotImplemented
    if not target._writable:
        raise RuntimeError(
            "This view of a QuantizedTensor shares scales with the rest. Only its clone can be written to."
        )
    advice = "Quantize the source alike, or replace the tensor, as load_state_dict(..., assign=True) does."
    if not isinstance(source, QuantizedTensor):
        raise RuntimeError(f"A plain tensor cannot be copied into a QuantizedTensor. {advice}")
    own, given = target._parts, source._parts
    if own.format.block[0] == 1:
        given = rows.by_row(given)
    new = stored.in_order(given, own.woven).tensors
    if own.order is not None:
        new["order"] = rows.column_order(given)
    fits = (own.shape, target.shape, target._transposed) == (given.shape, source.shape, source._transposed)
    fits &= replace(own.format, scale_dtype=own.scales.dtype) == replace(given.format, scale_dtype=given.scales.dtype)
    if not fits:
        raise RuntimeError(f"{source!r} cannot be copied into {target!r}: they are stored differently. {advice}")
    for name, tensor in new.items():
        if name not in own.tensors or tensor.shape[-2] > own.tensors[name].shape[-2] > 0:
            what = "an order of its columns" if name == "order" else "an outer scale for each row"
            raise RuntimeError(f"{source!r} has {what}, for which the target has no room. {advice}")
    for name, tensor in own.tensors.items():
        tensor.copy_(new[name], non_blocking)
    return target


@implements(aten.new_zeros.default)
def _new_zeros(q: QuantizedTensor, size: Sequence[int], **options: Any) -> Any:
    """FSDP makes room for a shard so, and copies its rows there. Any other size gives a plain tensor."""
    is_shard = len(size) == q.ndim > 1 and tuple(size[1:]) == q.shape[1:] and size[0] > 0 and len(q) % size[0] == 0
    is_alike = options.get("dtype") in (None, q.dtype) and options.get("device") in (None, q.device)
    if q._transposed or not (is_shard and is_alike and len(q)):
        return q._parts.codes.new_zeros(size, **{**options, "dtype": options.get("dtype") or q.dtype})
    parts, block = q._parts, q.format.block[0]
    if q.ndim == 2:
        parts = rows.outer_by_row(rows.by_row(parts) if block == -1 or size[0] % block else parts)
    shard = rows.sliced(parts, -q.ndim, 0, size[0], 1)
    assert shard is not None
    made = arranged(shard[0], copy=True)
    for name, tensor in made.tensors.items():
        if name != "order":
            as_bits(tensor).zero_()
    if made.format.element == "int4" and made.zero_points is None:
        made.codes.fill_(0x88)
    return _like(q, made)
