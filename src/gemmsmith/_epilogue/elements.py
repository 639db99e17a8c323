"""Follows one element of a value back through views, to the elements of `acc`, captures and reductions that make it."""

from __future__ import annotations

import math
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass

import torch

from gemmsmith._epilogue import reducers
from gemmsmith._epilogue.groups import group_ids
from gemmsmith._epilogue.index import Index, Irregular, Term, dot, ravel, unravel
from gemmsmith._epilogue.lower import is_pointwise, lower, operands
from gemmsmith._epilogue.scalar import Value, cast, leaf, walk
from gemmsmith._ir import VIEWS, Node, Number, Program, Ref
from gemmsmith._problem import Layout

Position = tuple[Index, ...]
aten = torch.ops.aten
NUMBER_DTYPES = {float: torch.float32, int: torch.int64, bool: torch.bool}
MAX_ELEMENTS = 20_000  # followed for one plan; an epilogue that shifts columns again and again doubles them each time


@dataclass(frozen=True)
class Product:
    """The element of `acc` in the current row and this column."""

    column: Index


@dataclass(frozen=True)
class Lookup:
    """Adds `ids * stride` to an address, where `ids` is the same all along a row."""

    ids: Value
    size: int
    stride: int
    wraps: bool  # negative ids count from the end


@dataclass(frozen=True)
class Load:
    """An element of the tensor that holds `node`. With no node, it is the address itself."""

    node: int | None
    dtype: torch.dtype
    address: Index
    lookup: Lookup | None = None
    groups: int = 0  # where not 0, the tensor has so many offsets, and this is the `group_ids` of the row `address`

    def is_own_group(self, rows: int) -> bool:
        """Whether this is the group of the current row, which a tile of ragged rows knows."""
        return self.groups > 0 and not self.lookup and self.address == Index.counting("row", rows)

    def id_loads(self) -> list[Load]:
        return [
            value.source for value in walk([self.lookup.ids] if self.lookup else []) if isinstance(value.source, Load)
        ]


@dataclass(frozen=True)
class Reduced:
    """An element of a "reduce" node, as its reducer leaves it."""

    node: int
    position: Position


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
    if node.kind in (*VIEWS, "acc", "input", "cat", "reduce", "iota"):
        return True
    if node.op is group_ids:
        offsets: Node = program.nodes[node.args[0].node]
        return offsets.kind == "input" and offsets.shape != (0,)
    return bool(_lookup_operands(node)) or is_pointwise(node, program)


def value_operands(node: Node, program: Program) -> list[int]:
    """The operands whose values a node with a rule reads."""
    moves = node.op is group_ids or _lookup_operands(node)
    pointwise = node.kind in ("op", "item") and node.dtype is not None and not moves
    return [ref.node for ref in operands(node, program)] if pointwise else list(node.refs())


class Elements:
    """Scalar expressions for the elements of a program's values, where `acc` is `rows` by `columns`.

    Equal requests share one expression.
    """

    def __init__(self, program: Program, memory: Mapping[int, Layout], rows: int, columns: int) -> None:
        self.program, self.memory, self.rows, self.columns = program, memory, rows, columns
        self._known: dict[tuple[int, Position], Value] = {}
        self._leaves: dict[object, Value] = {}
        self._lookups: dict[str, Lookup] = {}  # by the axis that stands for the ids in a position

    def at(self, node: int, position: Position) -> Value:
        # A stack of generators stands in for recursion, since epilogues may be deeper than Python's stack.
        answer = self._known.get((node, position))
        stack = [] if answer else [((node, position), self._expand(node, position))]
        while stack:
            request, steps = stack[-1]
            try:
                needed = next(steps) if answer is None else steps.send(answer)
            except StopIteration as done:
                answer = self._known[request] = done.value
                stack.pop()
                if len(self._known) > MAX_ELEMENTS:
                    raise Unfusable("it is made of too many elements of acc", request[0]) from None
            except Irregular:
                raise Unfusable("its view does not keep rows and columns apart", request[0]) from None
            else:
                answer = self._known.get(needed)
                if answer is None:
                    stack.append((needed, self._expand(*needed)))
        assert answer is not None
        return answer

    def term(self, index: int, position: Position, element: Value | None = None) -> Value:
        """What one element of its operand adds to a "reduce" node. `element` is that one, if it is at hand."""
        node, nodes = self.program.nodes[index], self.program.nodes
        source, reducer, dims, *ids = node.args
        shape = nodes[source.node].shape
        place = ravel([position[dim] for dim in dims], [shape[dim] for dim in dims])
        chosen = None
        if ids:
            kept = tuple(Index() if dim in dims else at for dim, at in enumerate(position))
            lookup = _by_row(self.at(ids[0].node, kept), shape[dims[0]], wraps=False, node=index)
            chosen = self._load(None, torch.int32, Index(), lookup)
        element = element or self.at(source.node, position)
        return reducers.enter(reducer, element, lambda: self.counted(index, place), chosen)

    def leaf(self, source: Product | Load | Number | Reduced, dtype: torch.dtype) -> Value:
        if (source, dtype) not in self._leaves:
            self._leaves[source, dtype] = leaf(source, dtype)
        return self._leaves[source, dtype]

    def _load(
        self, node: int | None, dtype: torch.dtype, address: Index, lookup: Lookup | None = None, groups: int = 0
    ) -> Value:
        by_id = [term for term in address.terms if term.axis in self._lookups]
        if by_id:
            whole = self._lookups[by_id[0].axis]
            if len(by_id) > 1 or by_id[0].size != whole.size:
                raise Irregular
            lookup = Lookup(whole.ids, whole.size, by_id[0].stride, whole.wraps)
            address = Index(address.offset, address.along("column") + address.along("row"))
        nominal = dtype if node is None or groups else self.program.nodes[node].dtype
        assert nominal is not None
        return self.leaf(Load(node, dtype, address, lookup, groups), nominal)

    def counted(self, index: int, place: Index) -> Value:
        """The value of `place` itself, which the node `index` needs."""
        if place.last >= 2**31:
            raise Unfusable("it counts past 2**31", index)
        return self._load(None, torch.int32, place)

    def _expand(self, index: int, position: Position) -> Generator[tuple[int, Position], Value, Value]:
        nodes = self.program.nodes
        node = nodes[index]
        assert node.dtype is not None
        if memory := self.memory.get(index):
            return self._load(index, memory.dtype, dot(position, memory.strides))
        if node.kind == "acc":
            row, column = divmod(ravel(position, node.shape), self.columns)
            if row != Index.counting("row", self.rows) or column.terms != column.along("column"):
                raise Unfusable("it moves elements from one row to another")
            return self.leaf(Product(column), node.dtype)
        if node.kind in VIEWS:
            source = node.args[0].node
            return (yield source, _through_view(node, nodes[source].shape, position))
        if node.kind == "cat":
            return (yield _through_cat(index, nodes, position))
        if node.kind == "iota":
            return cast(self.counted(index, ravel(position, node.shape)), node.dtype)
        if node.kind == "reduce":
            folded = self.leaf(Reduced(index, position), reducers.state_dtype(node))
            return reducers.leave(node, folded)
        if node.op is group_ids:
            offsets = node.args[0].node
            return self._load(offsets, torch.int32, position[0], groups=nodes[offsets].shape[0])
        if pair := _lookup_operands(node):
            table, ids = (operand.node for operand in pair)
            size, split = nodes[table].shape[0], len(position) - len(nodes[table].shape) + 1
            chosen = yield ids, _broadcast(position[:split], nodes[ids].shape)
            axis = f"id{len(self._lookups)}"
            self._lookups[axis] = _by_row(chosen, size, node.op is aten.index.Tensor, index)
            return (yield table, (Index.counting(axis, size), *position[split:]))

        values: dict[Ref, Value] = {}
        for source in value_operands(node, self.program):
            values[Ref(source)] = yield source, _broadcast(position, nodes[source].shape)

        def operand(argument: Ref | Number) -> Value:
            return (
                self.leaf(argument, NUMBER_DTYPES[argument.kind]) if isinstance(argument, Number) else values[argument]
            )

        return lower(node, operand, self.program)


def _by_row(ids: Value, size: int, wraps: bool, node: int) -> Lookup:
    for source in (value.source for value in walk([ids])):
        varies = isinstance(source, Load) and (source.lookup or source.address.along("column"))
        if varies or isinstance(source, Product | Reduced) or ids.dtype not in (torch.int32, torch.int64):
            raise Unfusable("its ids are not integers that come from captures, one for each row", node)
    return Lookup(ids, size, 1, wraps)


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
