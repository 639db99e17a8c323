"""What the rules for composite ops are written with: their table, and tensors that add nodes when operated on."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import torch

from gemmsmith._epilogue.builder import Builder, Shape, resized
from gemmsmith._ir import Kind, Node, Number, Reducer, Ref

aten = torch.ops.aten

Scalar: TypeAlias = Number | bool | int | float
Operand: TypeAlias = "Array | Scalar"
Rule: TypeAlias = "Callable[..., Array | tuple[Array | None, ...] | None]"
Function = TypeVar("Function", bound=Rule)

COMPOSITES: dict[str, Rule] = {}

MEAN = 1  # as the `reduction` of a loss, where 0 is none and 2 is the sum


def rewrites(*names: str) -> Callable[[Function], Function]:
    """Registers a rule for all overloads of an op ("sum"), or for one ("max.dim").

    A rule takes the graph, the op's first argument, and the others by ATen's names. What it returns is reshaped and
    cast to match the op's results, so it may ignore `keepdim`. It returns None to leave the op whole.
    """

    def register(function: Function) -> Function:
        COMPOSITES.update(dict.fromkeys(names, function))
        return function

    return register


@dataclass(frozen=True)
class Box:
    """A strided view of a flat tensor, as a slice of each dimension once that tensor is seen as `grid`."""

    grid: Shape
    starts: Shape
    sizes: Shape
    order: Shape  # the view's dimensions, outermost in memory first


class Graph(Builder):
    """A builder that knows which node of the original program it is working on."""

    def __init__(self, acc: Node) -> None:
        self.nodes, self.numbers = [acc], []
        self.origins = [0]
        self.position, self.original = 0, acc
        self.fed_back: set[int] = set()  # the nodes that depend on a reduction
        self.log_softmaxes: dict[int, tuple[Array, int]] = {}  # for the result of each, its logits and dimension
        self.known_sums: dict[tuple[int, Shape], Array] = {}  # of rows with one element that is not zero
        self.ranges: dict[int, range] = {}  # the values of each `arange`
        self.boxes: dict[int, Box] = {}  # the positions that each strided view of an `arange` holds

    def add(
        self,
        kind: Kind,
        args: tuple[Any, ...],
        shape: Shape,
        dtype: torch.dtype | None,
        op: Any = None,
        kwargs: tuple[tuple[str, Any], ...] = (),
    ) -> int:
        node = Node(kind, args, shape, dtype, op, kwargs, self.original.name, self.original.line)
        if kind == "reduce" or not self.fed_back.isdisjoint(node.refs()):
            self.fed_back.add(len(self.nodes))
        self.nodes.append(node)
        self.origins.append(self.position)
        return len(self.nodes) - 1

    def number(self, value: bool | int | float) -> Number:
        """A number that is no part of the kernel's source, as anything that may depend on the row count must be."""
        self.numbers.append(value)
        return Number(-len(self.numbers), type(value))

    def live(self, outputs: Sequence[int]) -> list[int]:
        """The nodes that `outputs` need, in order."""
        return self._live(outputs)

    @property
    def result_dtype(self) -> torch.dtype:
        assert self.original.dtype is not None
        return self.original.dtype

    def full(self, shape: Shape, value: Scalar, dtype: torch.dtype) -> Array:
        return Array(self, self.add("op", (shape, value), shape, dtype, aten.full.default))

    def iota(self, shape: Shape, dim: int) -> Array:
        """Each element's position along `dim`, which broadcasts to `shape`."""
        return Array(self, self.add("iota", (), resized((1,) * len(shape), dim, shape[dim]), torch.int64))


@dataclass(frozen=True)
class Array:
    """The result of a node. Python numbers that meet it become constants, and never change its dtype."""

    graph: Graph
    index: int

    @property
    def node(self) -> Node:
        return self.graph.nodes[self.index]

    @property
    def shape(self) -> Shape:
        return self.node.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> torch.dtype:
        assert self.node.dtype is not None
        return self.node.dtype

    def to(self, dtype: torch.dtype | None) -> Array:
        """A cast that does not round."""
        return self if dtype is None else Array(self.graph, self.graph.cast(self.index, dtype))

    def reshape(self, shape: Shape) -> Array:
        return Array(self.graph, self.graph.reshape(self.index, shape))

    def expand(self, shape: Shape) -> Array:
        return Array(self.graph, self.graph.expand(self.index, shape))

    def permute(self, dims: Shape) -> Array:
        return Array(self.graph, self.graph.permute(self.index, dims))

    def slice(self, dim: int, start: int, size: int, step: int = 1) -> Array:
        return Array(self.graph, self.graph.slice(self.index, dim, start, size, step))

    def unsqueeze(self, dim: int) -> Array:
        return self.reshape((*self.shape[:dim], 1, *self.shape[dim:]))

    def dims(self, given: int | Iterable[int] | None) -> Shape:
        """The dimensions that an op's `dim` names. None and an empty list name them all."""
        named = {dim % max(self.ndim, 1) for dim in ([given] if isinstance(given, int) else given or ())}
        return tuple(dim for dim in range(self.ndim) if dim in named or not named)

    def count(self, dims: Shape) -> int:
        return math.prod(self.shape[dim] for dim in dims)

    def reduce(self, reducer: Reducer, dims: Shape, *ids: Array) -> Array:
        """Keeps `dims`, with size 1. Bools, narrow integers and 8-bit floats are widened meanwhile."""
        dims = tuple(dim for dim in dims if self.shape[dim] > 1)
        is_position = reducer in ("argmax", "argmin")
        if not dims:
            return self.graph.full(self.shape, 0, torch.int64) if is_position else self
        if self.dtype.is_floating_point:
            x = self.to(torch.float32) if self.dtype.itemsize == 1 else self
        else:
            x = self.to(torch.int32) if self.dtype.itemsize < 4 else self
        shape = tuple(1 if dim in dims else size for dim, size in enumerate(self.shape))
        args = (Ref(x.index), reducer, dims, *(Ref(i.index) for i in ids))
        result = Array(self.graph, self.graph.add("reduce", args, shape, torch.int64 if is_position else x.dtype))
        return result if is_position else result.to(self.dtype)

    def sum(self, dims: Shape) -> Array:
        return self.graph.known_sums.get((self.index, dims)) or self.reduce("sum", dims)

    def mean(self, dims: Shape) -> Array:
        return self.sum(dims) / self.graph.number(float(self.count(dims)))

    def __add__(self, other: Operand) -> Array:
        return apply(aten.add.Tensor, self, other)

    def __sub__(self, other: Operand) -> Array:
        return apply(aten.sub.Tensor, self, other)

    def __mul__(self, other: Operand) -> Array:
        return apply(aten.mul.Tensor, self, other)

    def __truediv__(self, other: Operand) -> Array:
        return apply(aten.div.Tensor, self, other)

    def __neg__(self) -> Array:
        return apply(aten.neg.default, self)


def apply(op: Any, *operands: Operand, dtype: torch.dtype | None = None) -> Array:
    """A pointwise op. Its dtype is that to which its tensors promote, unless given."""
    arrays = [operand for operand in operands if isinstance(operand, Array)]
    ndim = max(array.ndim for array in arrays)
    shape = tuple(map(max, zip(*((1,) * (ndim - array.ndim) + array.shape for array in arrays), strict=True)))
    dtype = dtype or functools.reduce(torch.promote_types, (array.dtype for array in arrays))
    args = tuple(Ref(operand.index) if isinstance(operand, Array) else operand for operand in operands)
    return Array(arrays[0].graph, arrays[0].graph.add("op", args, shape, dtype, op))


def compare(op: Any, x: Array, y: Operand) -> Array:
    """`op` is such as `aten.lt`, with no overload."""
    return apply(op.Tensor if isinstance(y, Array) else op.Scalar, x, y, dtype=torch.bool)


def where(mask: Array, x: Operand, y: Operand) -> Array:
    """The result has the dtype of the first of `x` and `y` that is a tensor."""
    dtype = next(side.dtype for side in (x, y) if isinstance(side, Array))
    sides = [side.to(dtype) if isinstance(side, Array) else mask.graph.full((), side, dtype) for side in (x, y)]
    return apply(aten.where.self, mask, *sides, dtype=dtype)


def cat(parts: Sequence[Array], dim: int) -> Array:
    """Joins those of `parts` that are not empty."""
    graph = parts[0].graph
    return Array(graph, graph.cat([part.index for part in parts if part.shape[dim]], dim))
