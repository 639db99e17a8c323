"""The layer as PyTorch ops around two public products. It takes any activation that those take, but saves more."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from gemmsmith._grouped import grouped_matmul
from gemmsmith._moe.arguments import Tensors, checked_hidden
from gemmsmith._quantized.entry import quantize_as


def layer(
    tensors: Tensors, activation: Callable[..., Any], args: tuple[Any, ...], options: Mapping[str, Any]
) -> Tensor:
    x, ids, weights, w_in, w_out, bias_in, bias_out = tensors
    shared = product_options(options)
    offsets, order, _, places = sort(ids, w_in.shape[0])
    format = options.get("activations")
    # No two rows come from one slot, so the order in which their gradients arrive cannot show.
    values = x if format is None else quantize_as(x, format).dequantize()
    rows = values[:, None].expand(-1, ids.shape[1], -1).flatten(0, 1).index_select(0, order)
    hidden = grouped_matmul(rows, w_in.mT, offsets, activation, *args, bias=bias_in, **shared)
    hidden = checked_hidden(hidden, rows.shape[0], w_out.shape, x.dtype)
    hidden = hidden if format is None else quantize_as(hidden, format)
    rows = grouped_matmul(hidden, w_out.mT, offsets, bias=bias_out, **shared)
    return combine(rows, places, weights, options.get("out_dtype") or x.dtype)


def product_options(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name not in ("out", "out_dtype", "activations")}


def sort(ids: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Sorts the slots by expert, stably. A slot is one of a token's choices, and those that name no expert go last.

    Returns, in int32: the offsets; each sorted row's slot, and its token; and each slot's row or -1, shaped as `ids`.
    """
    is_real = (ids >= 0) & (ids < experts)
    keys, order = torch.where(is_real, ids, experts).int().flatten().sort(stable=True)
    bins, rows = (torch.arange(count, dtype=torch.int32, device=ids.device) for count in (experts, ids.numel()))
    offsets = torch.searchsorted(keys, bins, right=True, out_int32=True)
    places = torch.where(is_real, rows.scatter(0, order, rows).view(ids.shape), -1).contiguous()
    return offsets, order.int(), order.int() // max(ids.shape[1], 1), places


def combine(rows: Tensor, places: Tensor, weights: Tensor | None, dtype: torch.dtype) -> Tensor:
    """The sum of each token's rows, in the order of its slots."""
    terms = rows[places].float()
    terms = terms if weights is None else terms * weights[:, :, None]
    terms = torch.where(places[:, :, None] >= 0, terms, 0.0)
    first, *others = terms.unbind(1) or (terms.sum(1),)
    for term in others:
        first = first + term
    return first.to(dtype)
