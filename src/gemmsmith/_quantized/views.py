"""The ops that keep a tensor quantized."""

from __future__ import annotations

from typing import Any

import torch

from gemmsmith._quantized.tensor import QuantizedTensor, implements, wrap

aten = torch.ops.aten


@implements(aten.detach.default, aten.alias.default)
def _alias(q: QuantizedTensor) -> QuantizedTensor:
    return wrap(q._parts, q.dtype, q._transposed, q.ndim == 1)


@implements(aten.t.default)
def _t(q: QuantizedTensor) -> Any:
    return _transpose(q, 0, -1) if q.ndim <= 2 else NotImplemented


@implements(aten.transpose.int)
def _transpose(q: QuantizedTensor, first: int, second: int) -> Any:
    dims = list(range(q.ndim))
    dims[first], dims[second] = dims[second], dims[first]
    return _permute(q, dims)


@implements(aten.permute.default)
def _permute(q: QuantizedTensor, dims: list[int]) -> Any:
    dims, same = [dim % q.ndim for dim in dims], list(range(q.ndim))
    if dims == same:
        return _alias(q)
    if dims == [*same[:-2], *same[:-3:-1]]:
        return wrap(q._parts, q.dtype, not q._transposed)
    return NotImplemented
