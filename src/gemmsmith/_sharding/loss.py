"""`linear_cross_entropy` of DTensors. Each rank takes some of the rows, and all of the vocabulary."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gemmsmith._compile.replay import summed
from gemmsmith._sharding import tensors
from gemmsmith._sharding.follow import SUMMED
from gemmsmith._sharding.local import Cuts
from gemmsmith._sharding.tensors import Mesh


def loss(
    run: Callable[..., Tensor],
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    ignore_index: int,
    reduction: str,
    options: dict[str, Any],
) -> Tensor:
    """`run` is the loss of plain tensors. Dynamo traces this."""
    head = [x, weight, target, *([] if bias is None else [bias])]
    rows, matrix, ids, *addend = _local(head)
    each = "none" if reduction == "none" else "sum"
    found = run(
        rows, matrix, ids, bias=addend[0] if addend else None, ignore_index=ignore_index, reduction=each, **options
    )
    if reduction == "none":
        return _rows(found, head)
    if reduction == "sum":
        return _total(found, head)
    total, count = _total(found, head), _total((ids != ignore_index).sum(), head)
    # With no row that counts the loss is NaN, and its gradients are zero.
    return (total / count.clamp(min=1)).masked_fill(count == 0, math.nan)


def _cuts(head: list[Tensor]) -> tuple[Mesh, Cuts]:
    """Rows stay where they are. Ranks that shared the depth or the vocabulary share the longest leading axis."""
    x, weight = head[:2]
    mesh, axes = tensors.mesh_of(head), range(x.ndim - 1)
    longest = max(axes, key=x.shape.__getitem__, default=None)
    pairs = zip(tensors.cuts_of(x, mesh), tensors.cuts_of(weight, mesh), strict=True)
    return mesh, tuple(
        own if own in axes else None if own is None and other is None else longest for own, other in pairs
    )


def _local(head: list[Tensor]) -> list[Tensor]:
    tensors.check_operands(("x", "weight", "target", "bias")[: len(head)], head)
    mesh, cuts = _cuts(head)
    return [tensors.local(t, mesh, (None,) * len(cuts) if place % 2 else cuts, cuts) for place, t in enumerate(head)]


def _rows(losses: Tensor, head: list[Tensor]) -> Tensor:
    return tensors.spread(losses, *_cuts(head), head[2].shape)


def _total(term: Tensor, head: list[Tensor]) -> Tensor:
    mesh, cuts = _cuts(head)
    total: Tensor = summed(tensors.spread(term, mesh, tuple(None if cut is None else SUMMED for cut in cuts), ()))
    return total


torch.compiler.allow_in_graph([_local, _rows, _total])
