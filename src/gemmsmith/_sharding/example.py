"""What stands for a product of DTensors while Dynamo traces its epilogue."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.experimental import register_sharding

from gemmsmith import _dynamo
from gemmsmith._epilogue.groups import group_ids
from gemmsmith._ir import Node, Program, Trace
from gemmsmith._request import Signature
from gemmsmith._sharding import layout, tensors
from gemmsmith._sharding.layout import Placed
from gemmsmith._sharding.tensors import Mesh


@register_sharding(group_ids)  # type: ignore[untyped-decorator]
def _group_ids(offsets: Any, rows: int) -> Any:
    return [([Replicate()], [Replicate(), None])]


def placed(tensor: Tensor, mesh: Mesh) -> Placed:
    """At the sizes now being compiled for."""
    return Placed(tuple(map(_dynamo.example, tensor.shape)), tensors.cuts_of(tensor, mesh))


def acc(
    signature: Signature, operands: Sequence[Tensor], bias: Tensor | None, shape: Sequence[int], dtype: torch.dtype
) -> Tensor | None:
    """It is placed as the bare product would be. None if no tensor is a DTensor."""
    if (mesh := tensors.mesh_of([*operands, bias])) is None:
        return None
    node = Node("acc", (), tuple(map(_dynamo.example, shape)), dtype)
    bare = Trace(Program((node,), (0,)), (), (), 0, None, False)
    grid = tensors.grid_of(mesh)
    cuts = layout.choose(signature, [placed(x, mesh) for x in operands], bare, [], grid.sizes).product
    trained = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in (*operands, bias))
    part = torch.zeros(grid.shape(tuple(shape), cuts), dtype=dtype, device=operands[0].device, requires_grad=trained)
    return tensors.spread(part.clone(), mesh, cuts, shape)
