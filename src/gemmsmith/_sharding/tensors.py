"""From DTensors to their local tensors and back, with gradients."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from gemmsmith._problem import contiguous_strides
from gemmsmith._sharding.follow import SUMMED
from gemmsmith._sharding.local import Cuts, Grid
from gemmsmith._torch import arrived, is_distributed, replicates_plain_tensors

Mesh = DeviceMesh | None  # None where no tensor is a DTensor, and some are still on their way from a collective


def mesh_of(tensors: Iterable[Any]) -> Mesh:
    if not (meshes := [t.device_mesh for t in tensors if isinstance(t, DTensor)]):
        return None
    first, *others = meshes
    for other in others:
        if other != first:
            raise ValueError(f"The DTensors of one call must share a mesh, and these are on {first} and {other}.")
    return first


def grid_of(mesh: Mesh) -> Grid:
    if mesh is None:
        return Grid((), ())
    if (place := mesh.get_coordinate()) is None:
        raise ValueError(f"This rank is not in {mesh}. Only the ranks of a mesh may call a product on it.")
    return Grid(tuple(mesh.shape), tuple(place))


def check_placed(name: str, tensor: Any, mesh: Mesh) -> None:
    """As in PyTorch, a plain tensor may be this rank's own, so it is not taken for a replica unless it is a scalar."""
    is_plain = isinstance(tensor, Tensor) and not isinstance(tensor, DTensor) and tensor.numel() != 1
    if mesh is not None and is_plain and not replicates_plain_tensors():
        raise RuntimeError(
            f"{name} is a plain tensor of {list(tensor.shape)}, mixed with DTensors. "
            "Say how it is placed, with DTensor.from_local or distribute_tensor."
        )


def check_operands(names: Sequence[str], given: Sequence[Any], others: Sequence[Any] = ()) -> None:
    """Indices may be plain, and are then the same on every rank."""
    mesh = mesh_of([*given, *others])
    for name, tensor in zip(names, given, strict=True):
        if name not in ("offsets", "expert_ids", "target"):
            check_placed(name, tensor, mesh)


def cuts_of(tensor: Tensor, mesh: Mesh) -> Cuts:
    if mesh is None or not isinstance(tensor, DTensor):
        return (None,) * (mesh.ndim if mesh else 0)
    return tuple(p.dim if type(p) is Shard else None if p.is_replicate() else SUMMED for p in tensor.placements)


def placements(cuts: Cuts) -> tuple[Placement, ...]:
    return tuple(Replicate() if cut is None else Partial() if cut == SUMMED else Shard(cut) for cut in cuts)


def local(tensor: Tensor, mesh: Mesh, cuts: Cuts, work: Cuts) -> Tensor:
    """This rank's part. Where the `work` is cut and the tensor is not, each rank has a term of its gradient."""
    if not isinstance(tensor, DTensor):
        plain: Tensor = arrived(tensor)
        if mesh is None or not (plain.requires_grad or any(cut is not None for cut in cuts)):
            return plain
        tensor = DTensor.from_local(plain, mesh, placements((None,) * mesh.ndim))
    gradient = tuple(SUMMED if cut is None and done is not None else cut for cut, done in zip(cuts, work, strict=True))
    placed = moved(tensor, placements(cuts))
    part: Tensor = arrived(placed.to_local(grad_placements=placements(gradient)))
    return _WithGradient.apply(part) if placed is not tensor and part.requires_grad else part


class _WithGradient(torch.autograd.Function):
    """Gives zeros where no gradient arrives. The backward of `redistribute` fails on a missing one."""

    @staticmethod
    def forward(ctx: Any, part: Tensor) -> Tensor:
        return part.view_as(part)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


def moved(tensor: DTensor, wanted: Sequence[Placement]) -> DTensor:
    """`redistribute` would also sum a replica's gradient at once, which PyTorch's own ops leave until it is needed."""
    return tensor if tensor.placements == tuple(wanted) else tensor.redistribute(placements=wanted)


def spread(part: Tensor, mesh: Mesh, cuts: Cuts, shape: Sequence[int]) -> Tensor:
    """The tensor of `shape` that this rank has a `part` of."""
    if mesh is None:
        return part
    strides = tuple(contiguous_strides(tuple(shape)))
    return DTensor.from_local(part.contiguous(), mesh, placements(cuts), shape=torch.Size(shape), stride=strides)


def whole(value: Any) -> Any:
    """All of a DTensor, for work that every rank repeats. Anything else is returned as it is."""
    if not is_distributed(value):
        return value
    mesh = mesh_of([value])
    nowhere = (None,) * (mesh.ndim if mesh else 0)
    return local(value, mesh, nowhere, nowhere)


def replicated(result: Tensor, like: Sequence[Any]) -> Tensor:
    """A result that every rank has computed, on the mesh of the call's tensors."""
    mesh = mesh_of(like)
    return result if mesh is None else DTensor.from_local(result, mesh, placements((None,) * mesh.ndim))


torch.compiler.allow_in_graph([whole, replicated])
