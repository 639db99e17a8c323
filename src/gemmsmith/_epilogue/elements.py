"""Follows one element of a value back through views, to the elements of `acc` and of captures that it is made of."""

from __future__ import annotations

import math
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass

import torch

from gemmsmith._epilogue.index import Index, Irregular, Term, dot, ravel, unravel
from gemmsmith._epilogue.lower import is_pointwise, lower, operands
from gemmsmith._epilogue.scalar import Value, leaf
from gemmsmith._ir import VIEWS, Node, Number, Program, Ref
from gemmsmith._problem import Layout

Position = tuple[Index, ...]
aten = torch.ops.aten
NUMBER_DTYPES = {float: torch.float32, int: torch.int64, bool: torch.bool}


@dataclass(frozen=True)
class Product:
    """The element of `acc` in the current row and this column."""

    column: Index


@dataclass(frozen=True)
class Lookup:
    """Adds `ids * stride` to an address, where `ids` is a load that is the same along a row."""

    ids: Load
    size: int
    stride: int
    wraps: bool  # negative ids count from the end


@dataclass(frozen=True)
class Load:
    """An element of the tensor that holds `node`."""

    node: int
    dtype: torch.dtype
    address: Index
    lookup: Lookup | None = None


class Unfusable(Exception):
    """The kernel cannot compute `node`, or None for the value that was asked for."""

    def __init__(self, reason: str, node: int | None = None) -> None:
        super().__init__(reason)
        self.reason, self.node = reason, node


class Seam(Exception):
    """The columns that were asked for lie on both sides of a seam of `cat`: it is where this digit reaches `at`."""

    def __init__(self, digit: Term, at: int) -> None:
        self.digit, self.at = digit, at


def _lookup_operands(node: Node) -> tuple[Ref, Ref] | None:
    """The table and the ids, if the node picks rows of a table."""
    if node.op is aten.embedding.default:
        return node.args[0], node.args[1]
    if node.op is aten.index_select.default and node.args[1] == 0 and node.shape:
        return node.args[0], node.args[2]
    if node.op is aten.index.Tensor and len(node.args[1]) == 1:
        return node.args[0], node.args[1][0]
    return None


def has_rule(node: Node, program: Program) -> bool:
    return node.kind in (*VIEWS, "acc", "input", "cat") or bool(_lookup_operands(node)) or is_pointwise(node, program)


class Elements:
    """Scalar expressions for the elements of a program's values. Equal requests share one expression."""

    def __init__(self, program: Program, memory: Mapping[int, Layout]) -> None:
        self.program, self.memory = program, memory
        self._known: dict[tuple[int, Position], Value] = {}
        self._leaves: dict[object, Value] = {}

    def at(self, node: int, position: Position, rows: Index, columns: int) -> Value:
        """The element at `position`, where `acc` is seen as `rows` of `columns`."""
        # A stack of generators stands in for recursion, since epilogues may be deeper than Python's stack.
        stack = [((node, position), self._expand(node, position, rows, columns))]
        answer: Value | None = None
        while stack:
            request, steps = stack[-1]
            try:
                needed = next(steps) if answer is None else steps.send(answer)
            except StopIteration as done:
                answer = self._known[request] = done.value
                stack.pop()
            except Irregular:
                raise Unfusable("its view does not keep rows and columns apart", request[0]) from None
            else:
                answer = self._known.get(needed)
                if answer is None:
                    stack.append((needed, self._expand(*needed, rows, columns)))
        assert answer is not None
        return answer

    def _leaf(self, source: Product | Load | Number, dtype: torch.dtype) -> Value:
        if source not in self._leaves:
            self._leaves[source] = leaf(source, dtype)
        return self._leaves[source]

    def _expand(
        self, index: int, position: Position, rows: Index, columns: int
    ) -> Generator[tuple[int, Position], Value, Value]:
        nodes = self.program.nodes
        node = nodes[index]
        assert node.dtype is not None
        if memory := self.memory.get(index):
            return self._leaf(Load(index, memory.dtype, dot(position, memory.strides)), node.dtype)
        if node.kind == "acc":
            row, column = divmod(ravel(position, node.shape), columns)
            if row != rows or column.along("row"):
                raise Unfusable("it moves elements from one row to another")
            return self._leaf(Product(column), node.dtype)
        if node.kind in VIEWS:
            source = node.args[0].node
            return (yield source, _through_view(node, nodes[source].shape, position))
        if node.kind == "cat":
            return (yield _through_cat(index, nodes, position))
        if pair := _lookup_operands(node):
            table, ids = (operand.node for operand in pair)
            size, split = nodes[table].shape[0], len(position) - len(nodes[table].shape) + 1
            chosen = yield ids, _broadcast(position[:split], nodes[ids].shape)
            entry = yield table, (Index.counting("id", size), *position[split:])
            if load := _looked_up(entry.source, chosen.source, size, wraps=node.op is aten.index.Tensor):
                return self._leaf(load, node.dtype)
            raise Unfusable("only a captured table can be indexed, by one captured id for each row", index)

        values: dict[Ref, Value] = {}
        for source in value_operands(node, self.program):
            values[Ref(source)] = yield source, _broadcast(position, nodes[source].shape)

        def operand(argument: Ref | Number) -> Value:
            return (
                self._leaf(argument, NUMBER_DTYPES[argument.kind]) if isinstance(argument, Number) else values[argument]
            )

        return lower(node, operand, self.program)


def _looked_up(entry: object, ids: object, size: int, wraps: bool) -> Load | None:
    if not (isinstance(entry, Load) and isinstance(ids, Load)) or entry.lookup or ids.lookup:
        return None
    by_id = entry.address.along("id")
    if ids.address.along("column") or ids.dtype not in (torch.int32, torch.int64) or any(t.size != size for t in by_id):
        return None
    rest = Index(entry.address.offset, entry.address.along("column") + entry.address.along("row"))
    return Load(entry.node, entry.dtype, rest, Lookup(ids, size, by_id[0].stride if by_id else 0, wraps))


def value_operands(node: Node, program: Program) -> list[int]:
    """The operands whose values a node with a rule reads."""
    pointwise = node.kind in ("op", "item") and node.dtype is not None and not _lookup_operands(node)
    return [ref.node for ref in operands(node, program)] if pointwise else list(node.refs())


def _broadcast(position: Position, shape: Sequence[int]) -> Position:
    kept = position[len(position) - len(shape) :]
    return tuple(index if size > 1 else Index() for index, size in zip(kept, shape, strict=True))


def _through_view(node: Node, source_shape: Sequence[int], position: Position) -> Position:
    if node.kind == "reshape":
        return unravel(ravel(position, node.shape), source_shape)
    if node.kind == "expand":
        return _broadcast(position, source_shape)
    if node.kind == "permute":
        return tuple(position[node.args[1].index(dim)] for dim in range(len(position)))
    _, dim, start, step = node.args
    return (*position[:dim], position[dim] * step + start, *position[dim + 1 :])


def _through_cat(index: int, nodes: Sequence[Node], position: Position) -> tuple[int, Position]:
    parts, dim = nodes[index].args
    along = position[dim]
    for part in parts:
        size = nodes[part.node].shape[dim]
        if along.last < size:
            return part.node, (*position[:dim], along, *position[dim + 1 :])
        if along.offset < size:
            digit = max(along.terms, key=lambda term: term.stride)
            if digit.axis != "column":
                raise Unfusable("it joins rows", index)
            raise Seam(digit, min(math.ceil((size - along.offset) / digit.stride), digit.size - 1))
        along += -size
    raise AssertionError("a position lies inside its tensor")
