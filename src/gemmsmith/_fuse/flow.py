"""Sorts the nodes of an ATen graph by who can compute them, and predicts which values Inductor would store."""

from __future__ import annotations

import functools
import math
import operator
from collections import defaultdict
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols, statically_known_true, sym_eq

from gemmsmith import _dynamo
from gemmsmith._epilogue import lower  # noqa: F401 (it fills RULES)
from gemmsmith._epilogue.rules import RULES
from gemmsmith._torch import Op, schema

Node = fx.Node
# Of an opaque node: the longest chain of such nodes that ends in it, its bytes and its place. Ancestors compare lower.
Stage = tuple[int, int, int]
START: Stage = (0, 0, 0)


class Kind(Enum):
    VIEW = auto()
    POINTWISE = auto()
    REDUCTION = auto()
    LOOP = auto()  # Inductor fuses it with its neighbours, and we do not
    NUMBER = auto()
    OPAQUE = auto()  # it reads and writes memory


RESHAPES = {"aten.view.default", "aten.reshape.default", "aten._unsafe_view.default"}
CAST, FULL, CLONE = "prims.convert_element_type.default", "aten.full.default", "aten.clone.default"
FMA = "prims.fma.default"
_KINDS = {
    **dict.fromkeys(RESHAPES, Kind.VIEW),
    **dict.fromkeys(("aten.permute", "aten.expand", "aten.slice", "aten.select", "aten.alias"), Kind.VIEW),
    **dict.fromkeys(("aten.squeeze", "aten.unsqueeze", "aten.split", "aten.split_with_sizes"), Kind.VIEW),
    **dict.fromkeys((CAST, FULL, CLONE, FMA, "aten.cat"), Kind.POINTWISE),
    **dict.fromkeys(("aten.sum.dim_IntList", "aten.mean.dim", "aten.amax", "aten.amin"), Kind.REDUCTION),
    **dict.fromkeys(("aten.index", "aten.embedding", "aten.gather", "aten.constant_pad_nd"), Kind.LOOP),
    **dict.fromkeys(("aten.slice_scatter", "aten.select_scatter", "aten.repeat", "prims.iota"), Kind.LOOP),
    **dict.fromkeys(("prims.inductor_random", "prims.inductor_lookup_seed", "prims.inductor_seeds"), Kind.LOOP),
    "prims.prepare_softmax_online": Kind.LOOP,
}


@functools.cache
def _kind_of_op(op: Op) -> Kind:
    name = str(op)
    if found := _KINDS.get(name) or _KINDS.get(name.rpartition(".")[0]):
        return found
    if torch.Tag.pointwise in op.tags:
        has_rule = schema(op).is_aten and (name.partition(".")[2] in RULES or schema(op).name in RULES)
        return Kind.POINTWISE if has_rule and not schema(op).is_random else Kind.LOOP
    return Kind.LOOP if torch.Tag.reduction in op.tags else Kind.OPAQUE


def value(node: Node) -> Any:
    return node.meta.get("val")


def shape(node: Node) -> tuple[int, ...]:
    """At the sizes now being compiled for."""
    return tuple(map(_dynamo.example, value(node).shape))


def strides(node: Node) -> tuple[int, ...]:
    return tuple(map(_dynamo.example, value(node).stride()))


def have_one_shape(x: Node, y: Node) -> bool:
    """At every size that the graph may be run with."""
    return statically_known_true(sym_eq(tuple(value(x).shape), tuple(value(y).shape)))


class Flow:
    """A node's *stage* is its last opaque ancestor: the kernel after which it can first be computed.

    Views are looked through: `sources` and `readers` hold none.
    """

    def __init__(self, graph: fx.Graph) -> None:
        self.place = {node: place for place, node in enumerate(graph.nodes)}
        self.kind: dict[Node, Kind] = {}
        self.stage: dict[Node, Stage] = {}
        self.elements: dict[Node, int] = {}
        self.bytes: dict[Node, int] = {}
        self.sources: dict[Node, list[Node]] = {}
        self.readers: dict[Node, list[Node]] = defaultdict(list)
        self.members: dict[Stage, list[Node]] = defaultdict(list)
        self.fixed: set[Node] = set()  # from the first write in place on, nothing may move
        for node in self.place:
            self._add(node)
        self.stored: set[Node] = set()
        self.due: dict[Node, set[Stage]] = {}  # the stages whose kernels compute it
        for node in reversed(self.place):
            self._schedule(node)

    def _add(self, node: Node) -> None:
        if self.fixed or (isinstance(node.target, Op) and schema(node.target).written):
            self.fixed.add(node)
        is_tensor = isinstance(value(node), Tensor) and value(node).layout == torch.strided
        self.elements[node] = math.prod(shape(node)) if is_tensor else 0
        self.bytes[node] = self.elements[node] * value(node).itemsize if is_tensor else 0
        kind = self.kind[node] = self._kind(node)
        inputs = node.all_input_nodes
        found = (source for x in inputs for source in (self.sources[x] if self.kind[x] is Kind.VIEW else [x]))
        self.sources[node] = list(dict.fromkeys(found))
        stage = max((self.stage[x] for x in inputs), default=START)
        if kind is Kind.OPAQUE and inputs and node.target is not operator.getitem:
            stage = (stage[0] + 1, self.bytes[node], self.place[node])
        self.stage[node] = stage
        if kind is not Kind.VIEW:
            self.members[stage].append(node)
            for source in self.sources[node]:
                self.readers[source].append(node)

    def _kind(self, node: Node) -> Kind:
        if node in self.fixed or self.is_unsized(node):
            return Kind.OPAQUE
        if isinstance(value(node), int | torch.SymInt):
            return Kind.NUMBER
        if node.target is operator.getitem:
            whole = self.kind[node.all_input_nodes[0]]
            return whole if whole in (Kind.VIEW, Kind.OPAQUE) else Kind.LOOP
        if not isinstance(node.target, Op):
            return Kind.OPAQUE
        kind = _kind_of_op(node.target)
        if kind in (Kind.POINTWISE, Kind.REDUCTION) and not self._is_plain(node):
            return Kind.LOOP
        return kind

    def _is_plain(self, node: Node) -> bool:
        """Whether it makes one tensor, from sizes and from tensors on the same device."""
        return bool(self.elements[node]) and all(
            self.kind[x] is Kind.NUMBER or (self.elements[x] and value(x).device == value(node).device)
            for x in node.all_input_nodes
        )

    def _schedule(self, node: Node) -> None:
        """A value that one kernel reads is computed there. Any other is stored as soon as it can be."""
        if self.kind[node] is Kind.VIEW:
            return
        readers = self.readers[node]
        due = {stage for reader in readers if self.is_fused(reader) for stage in self.due[reader]}
        is_inlined = self.kind[node] in (Kind.POINTWISE, Kind.LOOP) and all(map(self.is_fused, readers))
        if not is_inlined or len(due) != 1:
            self.stored.add(node)
            due = {self.stage[node]}
        self.due[node] = due

    def is_fused(self, node: Node) -> bool:
        """Whether Inductor generates its kernel."""
        return self.kind[node] in (Kind.POINTWISE, Kind.REDUCTION, Kind.LOOP)

    @staticmethod
    def is_unsized(node: Node) -> bool:
        """Whether its sizes depend on data."""
        return isinstance(value(node), Tensor | torch.SymInt) and has_free_unbacked_symbols(value(node))
