"""Chooses how a product and its epilogue are cut along each dimension of the mesh."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

from gemmsmith._epilogue.builder import Shape
from gemmsmith._epilogue.bundles import Bundled
from gemmsmith._ir import Trace
from gemmsmith._request import Signature
from gemmsmith._sharding import follow, local
from gemmsmith._sharding.follow import SUMMED, Cut
from gemmsmith._sharding.local import Cuts, Split


class Placed(NamedTuple):
    """A tensor as it is given. Any placement but a plain shard or a replica counts as SUMMED: it must be moved."""

    shape: Shape
    cuts: Cuts


class Layout(NamedTuple):
    product: Cuts  # of the local products
    operands: list[Cuts]
    splits: list[Split]  # where these cut acc otherwise, it is moved before the epilogue


def choose(
    signature: Signature, operands: Sequence[Placed], found: Trace, inputs: Sequence[Placed], mesh: Sequence[int]
) -> Layout:
    """Moves as little of the operands as it can. Then it prefers one kernel to two, and then to move few captures."""
    shape = found.program.nodes[0].shape
    axes = [] if signature.grouped else [axis for axis, size in enumerate(shape) if size > 1]
    roles = [[] if signature.grouped else _roles(signature, operands, place, shape) for place in range(len(operands))]
    product: list[Cut] = []
    chosen: list[Split] = []
    for dim, ranks in enumerate(mesh):
        splits: dict[Cut, Split] = {None: Split({}, 1)}
        for axis in axes:
            ways = ranks * math.prod(n for n, split in zip(mesh, chosen, strict=False) if split.cuts.get(0) == axis)
            if (cuts := follow.followed(found.program, axis, ways)) and _keeps_codes_whole(found, cuts):
                splits[axis] = Split(cuts, ways)
        captures = {axis: _captures_moved(found, split, inputs, dim) for axis, split in splits.items()}
        costs = {
            cut: (
                sum(_moved(x, dim, _cut(own, cut)) for x, own in zip(operands, roles, strict=True)),
                cut not in splits,
                captures.get(cut, 0),
            )
            for cut in (None, *axes, *([] if signature.grouped else [SUMMED]))
        }
        product.append(best := min(costs, key=costs.__getitem__))
        chosen.append(splits[best if best in splits else min(captures, key=captures.__getitem__)])
    # Dimensions that cut one axis must cut the same nodes, and the last of them has the most shards.
    last = {split.cuts.get(0): split for split in chosen}
    cut_operands = [tuple(_cut(own, cut) for cut in product) for own in roles]
    return Layout(tuple(product), cut_operands, [last[split.cuts.get(0)] for split in chosen])


def _roles(signature: Signature, operands: Sequence[Placed], place: int, acc: Shape) -> list[Cut]:
    """For each axis of an operand, that of acc, or SUMMED, or None where it is broadcast."""
    shape = operands[place].shape
    if len(shape) == 1:
        return [SUMMED]
    batch = len(acc) - sum(len(x.shape) > 1 for x in operands[:2])
    columns = [len(acc) - 1, SUMMED] if signature.transposed else [SUMMED, len(acc) - 1]
    roles = [*range(batch - len(shape) + 2, batch), *(columns if place % 2 else [batch, SUMMED])]
    return [role if role == SUMMED or size == acc[role] else None for role, size in zip(roles, shape, strict=True)]


def _cut(roles: list[Cut], cut: Cut) -> Cut:
    return roles.index(cut) if cut is not None and cut in roles else None


def _moved(tensor: Placed, dim: int, wanted: Cut) -> int:
    return 0 if tensor.cuts[dim] in (None, wanted) else math.prod(tensor.shape)


def _captures_moved(found: Trace, split: Split, inputs: Sequence[Placed], dim: int) -> int:
    needed = local.needs(found.program, [split], local.constants_of(found))
    return sum(_moved(inputs[slot], dim, cut) for slot, (cut,) in local.inputs_of(found, needed))


def _keeps_codes_whole(found: Trace, cuts: dict[int, Cut]) -> bool:
    """A quantized result is joined from its parts, whose rows must be whole."""
    joins: Collection[tuple[object, int, int]] = found.container.joins if isinstance(found.container, Bundled) else ()
    codes = [found.program.outputs[start] for join, start, _ in joins if join]
    return all(cuts[position] != len(found.program.nodes[position].shape) - 1 for position in codes)
