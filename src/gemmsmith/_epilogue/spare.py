"""Builds the program of a product with ragged rows, in which the spare rows, those in no group, reach nothing.

They are computed like any other row, and may hold NaN. A `where` replaces them wherever they would show: in an output,
in a capture's gradient, and before an op that lets rows meet. The products of the backward ignore them by themselves.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import torch

from gemmsmith._epilogue import rows as follow
from gemmsmith._epilogue.builder import Builder, Origin, Shape, mapped
from gemmsmith._epilogue.groups import group_ids
from gemmsmith._epilogue.rows import Rows, name_of
from gemmsmith._epilogue.saving import COPIES
from gemmsmith._epilogue.shapes import names
from gemmsmith._ir import HALF_DTYPES, VIEWS, Kind, Node, Ref

aten = torch.ops.aten

# What an op finds in spare rows, so that they have no effect. Any other op finds zeros.
_NEUTRAL = {
    **dict.fromkeys(names("prod all"), 1.0),
    **dict.fromkeys(names("amax max argmax logsumexp _softmax _safe_softmax _log_softmax"), -math.inf),
    **dict.fromkeys(names("amin min argmin"), math.inf),
}
_LOSSES = names("mse_loss smooth_l1_loss huber_loss")  # their two tensors are matched element by element


class RaggedBuilder(Builder):
    """The epilogue must call `group_ids` first, which shows where the offsets are. A bare product need not."""

    def __init__(self, shape: Shape, dtype: torch.dtype) -> None:
        super().__init__(shape, dtype)
        self.rows: dict[int, Rows] = {0: Rows(*shape)} if 0 not in shape else {}
        self.mixed: set[int] = set()  # operands of ops that may let rows meet
        self.rows_meet = False  # one of those ops is known to
        self.gradients: set[int] = set()  # the nodes that come from the outputs' gradients
        self._ids: int | None = None
        self._reached: set[int] = set()  # the nodes that come from rows, whether or not they still hold any
        self._zeroed = {0}  # the nodes whose spare rows are known to be zero
        self._cleared: dict[int, int] = {}  # what stands for a node from now on
        self._in_a_group: dict[Origin, int] = {}
        self._written: dict[int, tuple[Node, dict[int, Rows]]] = {}  # an op as it came, with its operands' rows

    def add(
        self,
        kind: Kind,
        args: tuple[Any, ...],
        shape: Shape,
        dtype: torch.dtype | None,
        op: Any = None,
        kwargs: tuple[tuple[str, Any], ...] = (),
    ) -> int:
        if kind == "item":
            return self._item(args[0].node, args[1], shape, dtype)
        node = Node(kind, args, shape, dtype, op, kwargs)
        node = _reading(node, {source: self._current(source) for source in node.refs()})
        sources = self._sources(node)
        staying = {} if dtype is None else self._staying(node, sources, shape)
        mixed = [i for i in sources if (i not in staying if dtype else self._mixes(node, i, sources[i]))]
        self.mixed.update(mixed)
        self.rows_meet |= kind == "op" and any(follow.along(node, self.nodes, i) for i in mixed)
        fill = _NEUTRAL.get(name_of(node), 0.0)
        index = self._plain(_reading(node, {i: self._filled(i, sources[i], fill) for i in mixed}))
        self._written[index] = node, sources
        if op is group_ids and self._ids is None:
            self._ids = index
            self.rows |= {index: Rows(shape[0], 1)} if self.rows else {}
        elif dtype is not None:
            self._place(index, node, sources)
        return index

    def output(self, index: int) -> int:
        """As `cleared`. A result that owes nothing to acc shows its rows only by its shape."""
        shape, (total, _) = self.nodes[index].shape, self.nodes[0].shape
        if self.rows and index not in self._reached and len(shape) > 1 and shape[0] == total and 0 not in shape:
            self.rows.setdefault(index, Rows(total, math.prod(shape[1:])))
        return self.cleared(index)

    def cleared(self, index: int) -> int:
        """The node with zeros in its spare rows. Later nodes read that too, so that it can be saved in its stead."""
        index = self._current(index)
        node = self.nodes[index]
        if index not in self.rows or index in self._zeroed:
            return index
        if _passes_zeros(node) and node.args[0].node in self.rows:
            self.cleared(node.args[0].node)
            return self._current(index)
        self.origin = Origin(node.name, node.line)
        self._cleared[index] = self._filled(index, self.rows[index], 0.0)
        return self._cleared[index]

    def by_row(self, gradient: int, acc_gradient: int | None) -> int | None:
        """The gradient of `t[ids]`, if that of `t` is only its sum over each group, and a product can take it."""
        node = self._written.get(gradient, (self.nodes[gradient],))[0]
        if "index_put" not in name_of(node) or self._ids is None or node.args[1] != (Ref(self._ids),):
            return None
        terms = self._uncast(node.args[2].node)
        if acc_gradient is not None and terms == self._uncast(acc_gradient):
            return acc_gradient
        floats = (*HALF_DTYPES, torch.float32)
        return terms if self.nodes[terms].dtype in floats and node.dtype in floats else None

    def _uncast(self, index: int) -> int:
        while self.nodes[index].kind == "cast" or self.nodes[index].op in COPIES:
            index = self.nodes[index].args[0].node
        return index

    def _current(self, index: int) -> int:
        node = self.nodes[index]
        if index not in self._cleared and self._cleared and _passes_zeros(node):
            source = node.args[0].node
            if (current := self._current(source)) != source:
                origin, self.origin = self.origin, Origin(node.name, node.line)
                made = self._cleared[index] = self._plain(_reading(node, {source: current}))
                self.rows |= {made: self.rows[index]} if index in self.rows else {}
                self.origin = origin
        return self._cleared.get(index, index)

    def _plain(self, node: Node) -> int:
        index = super().add(node.kind, node.args, node.shape, node.dtype, node.op, node.kwargs)
        if not self.gradients.isdisjoint(node.refs()):
            self.gradients.add(index)
        if not name_of(node).startswith("new_") and any(i in self.rows or i in self._reached for i in node.refs()):
            self._reached.add(index)
        if _passes_zeros(node) and node.args[0].node in self._zeroed:
            self._zeroed.add(index)
        return index

    def _sources(self, node: Node) -> dict[int, Rows]:
        """The operands that hold rows. A capture does where it is matched with one that does."""
        name = name_of(node)
        found = {} if name.startswith("new_") else {i: self.rows[i] for i in node.refs() if i in self.rows}
        if found and name.removesuffix("_backward") in _LOSSES:
            source, rows = next(iter(found.items()))
            return {i: rows for i in node.refs() if self.nodes[i].shape == self.nodes[source].shape} | found
        if found and name in ("mm", "addmm", "bmm", "baddbmm"):
            a, b = (side.node for side in node.args[-2:])
            depth, columns = self.nodes[b].shape[-2:]
            summed = {a: Rows(depth, 1), b: Rows(depth, columns)}
            if a != b and depth > 1 and columns and any(found.get(i) == rows for i, rows in summed.items()):
                return summed | found
        return found

    def _mixes(self, node: Node, source: int, rows: Rows) -> bool:
        dims = follow.along(node, self.nodes, source)
        return dims is None or any(dim in dims for dim in rows.dims(self.nodes[source].shape))

    def _staying(self, node: Node, sources: dict[int, Rows], shape: Shape) -> dict[int, Rows]:
        """The operands whose rows stay apart, and lie alike in the result, with where that is."""
        apart = {i: rows for i, rows in sources.items() if not self._mixes(node, i, rows) and 0 not in shape}
        found = {i: at for i, rows in apart.items() if (at := follow.kept(node, self.nodes, i, rows, shape))}
        if node.op is aten.add.Tensor and any(i in self.gradients and i not in found for i in node.refs()):
            return {}  # a capture that is also used apart from acc has a gradient in every row
        finest = max(found.values(), default=None)
        return {i: rows for i, rows in found.items() if finest and math.prod(rows) == math.prod(finest)}

    def _place(self, index: int, node: Node, sources: dict[int, Rows]) -> None:
        """In the backward, rows that have met are found again by `Backward`: autograd may have turned them round."""
        shape = self.nodes[index].shape
        found = list(self._staying(node, sources, shape).values())
        if not found and index not in self.gradients and 0 not in shape:
            found = [at for i, rows in sources.items() if (at := follow.left(node, self.nodes, i, rows, shape))]
        if found:
            self.rows[index] = max(found)

    def _item(self, op: int, position: int, shape: Shape, dtype: torch.dtype | None) -> int:
        node, sources = self._written[op]
        if node.op is aten.aminmax.default:  # no one value is neutral to both
            options = dict(node.kwargs)
            args = node.args[0], (options["dim"],) if "dim" in options else (), options.get("keepdim", False)
            return self.add("op", args, shape, dtype, (aten.amin.default, aten.amax.default)[position])
        index = self._plain(Node("item", (Ref(op), position), shape, dtype))
        self._place(index, node, sources)
        return index

    def _filled(self, index: int, rows: Rows, fill: float) -> int:
        if index in self._zeroed and not fill:
            return index
        shape, dtype = self.nodes[index].shape, self.nodes[index].dtype
        assert dtype is not None
        value = self._plain(Node("op", ((), _nearest(fill, dtype)), (), dtype, aten.full.default))
        args = Ref(self._mask(rows, shape)), Ref(index), Ref(value)
        made = self._plain(Node("op", args, shape, dtype, aten.where.self))
        self.rows[made] = rows
        if not fill:
            self._zeroed.add(made)
        return made

    def _mask(self, rows: Rows, shape: Shape) -> int:
        """Whether each element's row is in a group. A block of rows is if its first one is."""
        assert self._ids is not None
        ids = self.nodes[self._ids]
        if self.origin not in self._in_a_group:  # apart, so that a warning names only the user's own calls
            args = Ref(self._plain(ids)), 0
            self._in_a_group[self.origin] = self._plain(Node("op", args, ids.shape, torch.bool, aten.ge.Scalar))
        mask = self.slice(self._in_a_group[self.origin], 0, 0, rows.number, ids.shape[0] // rows.number)
        if rows.number == 1:
            return self.reshape(mask, (1,) * len(shape))
        dims = rows.dims(shape)
        own, inner = shape[dims[0] : dims.stop], rows.inner // math.prod(shape[dims.stop :])
        if math.prod(own) != rows.number:
            outer = math.prod(own) // (rows.number * inner)
            mask = self.expand(self.reshape(mask, (rows.number, 1)), (outer, rows.number, inner))
        return self.reshape(mask, own + (1,) * (len(shape) - dims.stop))


def _passes_zeros(node: Node) -> bool:
    return node.kind in (*VIEWS, "cast", "bitcast") or node.op in COPIES


def _reading(node: Node, others: dict[int, int]) -> Node:
    def swap(argument: Any) -> Any:
        return Ref(others.get(argument.node, argument.node)) if isinstance(argument, Ref) else argument

    return replace(node, args=mapped(swap, node.args), kwargs=mapped(swap, node.kwargs))


def _nearest(fill: float, dtype: torch.dtype) -> bool | int | float:
    if dtype == torch.bool:
        return fill > 0
    if dtype.is_floating_point or dtype.is_complex:
        return fill
    return int(min(max(fill, torch.iinfo(dtype).min), torch.iinfo(dtype).max))
