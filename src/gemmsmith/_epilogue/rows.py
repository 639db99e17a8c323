"""Follows the rows of `acc` through one operation: where they lie in its result, and whether it lets them meet."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from gemmsmith._epilogue import lower, shapes
from gemmsmith._epilogue.builder import Shape, leaves
from gemmsmith._epilogue.saving import COPIES
from gemmsmith._ir import Node, Program, Ref
from gemmsmith._torch import schema

# With no `dim`, these reduce every axis.
REDUCTIONS = shapes.names("""
    sum nansum mean prod amax amin aminmax max min argmax argmin all any logsumexp count_nonzero
    var std var_mean std_mean linalg_vector_norm norm
""")
PRODUCTS = shapes.names("mm bmm addmm baddbmm mv addmv dot")
_LOOKUPS = ("index", "embedding", "index_select")


class Rows(NamedTuple):
    """A value whose elements, in row-major order, are `[any size, number, inner]`, with acc's rows in the middle.

    After a reduction over blocks of rows, `number` is that of the blocks.
    """

    number: int
    inner: int

    def dims(self, shape: Shape) -> range:
        """The axes that hold a part of the row number."""
        if not shape:
            return range(0)
        last = next(dim for dim in range(len(shape)) if self.inner % math.prod(shape[dim + 1 :]) == 0)
        if self.number == 1 < shape[last] and shape[last + 1 : last + 2] == (1,):
            last += math.prod(shape[last + 1 :]) == self.inner
        first = max(dim for dim in range(last + 1) if math.prod(shape[dim:]) % (self.number * self.inner) == 0)
        return range(first, last + 1)

    def moved(self, shape: Shape, result: Shape, to: Callable[[int], int]) -> Rows | None:
        """Where they lie once each axis has gone `to` another, if theirs stay together and keep their sizes."""
        dims = self.dims(shape)
        if not dims:
            return Rows(1, math.prod(result))
        first, end = to(dims[0]), to(dims[0]) + len(dims)
        if list(map(to, dims)) != list(range(first, end)) or result[first:end] != shape[dims[0] : dims.stop]:
            return None
        return Rows(self.number, self.inner // math.prod(shape[dims.stop :]) * math.prod(result[end:]))


def name_of(node: Node) -> str:
    """The name of an ATen op."""
    return schema(node.op).name if node.op is not None and schema(node.op).is_aten else ""


def is_elementwise(node: Node, nodes: Sequence[Node]) -> bool:
    if node.kind != "op":
        return node.kind in ("cast", "bitcast", "expand")
    if shapes.is_pointwise(node.op) or node.op in COPIES or name_of(node).endswith("_like"):
        return True
    return name_of(node) in (*shapes.DRAWS, "_to_copy") or lower.is_pointwise(node, Program(tuple(nodes), ()))


def along(node: Node, nodes: Sequence[Node], source: int) -> Collection[int] | None:
    """The axes of an operand along which its elements meet or move. None where that is not known."""
    name, rank = name_of(node), len(nodes[source].shape)
    if node.kind in ("slice", "cat"):
        return (node.args[1],)
    if node.kind != "op" or is_elementwise(node, nodes):
        return ()
    if name in PRODUCTS:
        depths = zip(node.args[-2:], (rank - 1, max(rank - 2, 0)), strict=True)
        return [dim for side, dim in depths if side == Ref(source)]
    bound = schema(node.op).bind(node.args, dict(node.kwargs)) if name else {}
    if name in _LOOKUPS and node.args[0] != Ref(source):  # ids, which give the result its first axes
        return () if not bound.get("dim") and len(leaves(node.args[1])) == 1 else None
    if name == "select_backward":
        return ()
    dims = [dim % max(rank, 1) for dim in leaves(bound.get("dim", bound.get("dims"))) if dim is not None]
    return dims or (range(rank) if name in REDUCTIONS else None)


def kept(node: Node, nodes: Sequence[Node], source: int, rows: Rows, result: Shape) -> Rows | None:
    """Where an operand's rows lie in a result of a node that does not let them meet."""
    shape, name = nodes[source].shape, name_of(node)
    if node.kind == "reshape":
        return rows
    if node.kind == "permute":
        return rows.moved(shape, result, node.args[1].index)
    dims, added = along(node, nodes, source) or (), len(result) - len(shape)
    if name == "select_backward":
        return rows.moved(shape, result, lambda dim: dim + (dim >= node.args[2] % len(result)))
    if added < 0:
        return rows.moved(shape, result, lambda dim: dim - sum(gone < dim for gone in dims))
    return rows.moved(shape, result, lambda dim: dim if name in _LOOKUPS else dim + added)


def left(node: Node, nodes: Sequence[Node], source: int, rows: Rows, result: Shape) -> Rows | None:
    """What is left of an operand's rows in a result of a node that may let them meet.

    A reduction over neighbouring rows leaves blocks. A scan or a softmax leaves each row in its place, and so is an op
    that we do not know taken to do, if its result starts with the operand's axes.
    """
    shape, name, dims = nodes[source].shape, name_of(node), along(node, nodes, source)
    own = rows.dims(shape)
    if name in REDUCTIONS and dims is not None:
        stop = min((dim for dim in own if dim in dims), default=0)
        inner = math.prod(shape[stop:])
        count, apart = divmod(rows.number * rows.inner, inner)
        if apart or count < 2 or any(dim not in dims for dim in range(stop, own.stop)):
            return None
        reduced = tuple(1 if dim in dims else size for dim, size in enumerate(shape))
        return Rows(count, math.prod(reduced[stop:]))
    if node.kind != "op" or name in PRODUCTS or result[: own.stop] != shape[: own.stop]:
        return None
    return rows.moved(shape, result, lambda dim: dim)
