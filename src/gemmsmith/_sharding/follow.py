"""Follows a sharded axis through a program."""

from __future__ import annotations

import math
from collections.abc import Sequence

from gemmsmith._epilogue import rows, shapes
from gemmsmith._epilogue.builder import Shape
from gemmsmith._ir import Node, Program, Ref

# How a tensor lies along one dimension of the mesh: the axis that is sharded, None for replicas, or SUMMED.
Cut = int | None
SUMMED = -1  # each rank has a term of a sum

# Each line of the result, along `dim`, comes from the same line of each operand.
_BY_LINE = rows.REDUCTIONS | shapes.names(
    "_softmax _log_softmax _safe_softmax cumsum cumprod cummax cummin logcumsumexp sort topk flip roll gather"
)
_NORMS = ("native_layer_norm", "_fused_rms_norm")


def shape_of(nodes: Sequence[Node], position: int) -> Shape:
    """For an op with several results, that of the first which is used."""
    if nodes[position].dtype is not None:
        return nodes[position].shape
    return next((n.shape for n in nodes[position:] if n.kind == "item" and n.args[0].node == position), ())


def sources(nodes: Sequence[Node], position: int, axis: int, ways: int) -> list[Cut] | None:
    """How each of a node's `refs` must be cut for it to give one of `ways` shards along `axis`. None if it cannot."""
    node, shape = nodes[position], shape_of(nodes, position)
    given, name, size = [shape_of(nodes, ref) for ref in node.refs()], rows.name_of(node), shape[axis]
    if node.kind == "reshape":
        (source,) = given
        before = math.prod(shape[:axis])
        dim = next((d for d, n in enumerate(source) if n > 1 and math.prod(source[:d]) == before), None)
        return None if dim is None or (source[dim] != size and (source[dim] % ways or size % ways)) else [dim]
    if node.kind == "permute":
        return [node.args[1][axis]]
    if node.kind == "slice" and node.args[1] == axis:  # interleaved columns, if each shard starts with the first
        return [axis] if given[0][axis] == size * node.args[3] and size % ways == 0 else None
    if node.kind == "cat" and node.args[1] == axis:
        return None
    if node.kind in ("slice", "cat", "item", "input"):
        return [axis] * len(given) if all(source[axis : axis + 1] == (size,) for source in given) else None
    if name in ("detach", "alias", "clone") or rows.is_elementwise(node, nodes):
        back = axis - len(shape)
        return [len(source) + back if len(source) >= -back and source[back] == size else None for source in given]
    if name in _BY_LINE:
        found = [_line(node, nodes, ref, shape, axis) for ref in node.refs()]
        return None if None in found else found
    if name in _NORMS and axis < len(shape) - len(node.args[1]):
        return [axis, *[None] * (len(given) - 1)]
    if name == "constant_pad_nd" and not any(node.args[1][2 * (len(shape) - 1 - axis) :][:2]):
        return [axis]
    if name == "mm":
        return [None, 1] if axis else [0, None]
    if _is_row_lookup(node, nodes):
        return [None, axis] if axis < len(given[1]) else [axis - len(given[1]) + 1, None]
    return None


def _line(node: Node, nodes: Sequence[Node], ref: int, result: Shape, axis: int) -> Cut:
    source, along = nodes[ref].shape, rows.along(node, nodes, ref)
    if along is None:
        return None
    dim = axis if len(source) == len(result) else [d for d in range(len(source)) if d not in along][axis]
    return None if dim in along or source[dim] != result[axis] else dim


def _is_row_lookup(node: Node, nodes: Sequence[Node]) -> bool:
    name = rows.name_of(node)
    if name == "index":
        return len(node.args[1]) == 1 and isinstance(node.args[1][0], Ref)
    return name == "embedding" or (
        name == "index_select" and node.args[1] == 0 and bool(nodes[node.args[2].node].shape)
    )


def followed(program: Program, axis: int, ways: int) -> dict[int, Cut] | None:
    """How each node that comes from `acc` is cut, where that is cut along `axis`. None if shards would have to meet."""
    nodes = program.nodes
    cuts: dict[int, Cut] = {0: axis}  # None where the shards have met
    for position, node in enumerate(nodes):
        refs = list(node.refs())
        if not (inherited := {place: cuts[ref] for place, ref in enumerate(refs) if ref in cuts}):
            continue
        cuts[position] = None
        if None in inherited.values() or SUMMED in inherited.values():
            continue
        for dim, size in enumerate(shape_of(nodes, position)):
            needed = sources(nodes, position, dim, ways) if size > 1 else None
            if needed is not None and all(needed[place] == cut for place, cut in inherited.items()):
                cuts[position] = dim
        if rows.name_of(node) == "sum" and inherited[0] in (rows.along(node, nodes, refs[0]) or ()):
            cuts[position] = SUMMED
    return None if any(cuts.get(output) is None for output in program.outputs) else cuts
