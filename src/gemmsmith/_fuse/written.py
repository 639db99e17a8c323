"""Writes a region down as an epilogue, and puts our op in its place."""

from __future__ import annotations

import functools
import json
import operator
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from gemmsmith._compile import encode, ops  # noqa: F401 (it defines the op)
from gemmsmith._compile.replay import Json
from gemmsmith._fuse.flow import CAST, FMA, FULL, RESHAPES, Flow, Kind, Node, shape, strides, value
from gemmsmith._fuse.regions import Region, unshaped
from gemmsmith._request import JOINED, MATMUL, MM_PLUS_MM, Signature

aten = torch.ops.aten


@dataclass(frozen=True)
class Written:
    region: Region
    graph: Json  # it takes acc, the captures, the biases of a joined product, and the sizes
    nodes: list[Node]  # for each step, the one that it computes
    sizes: list[Node]

    @property
    def signature(self) -> Signature:
        product = self.region.product
        return JOINED if product.is_joined else MATMUL if len(product.nodes) == 1 else MM_PLUS_MM

    @property
    def has_bias(self) -> bool:
        """Whether the product adds one itself."""
        return bool(self.region.product.biases) and not self.region.product.is_joined

    @property
    def tensors(self) -> list[Node]:
        product = self.region.product
        return [*product.operands, *self.region.captures, *product.biases.values()]

    def recipe(self) -> str:
        fields = {
            "product": self.signature.name,
            "options": encode.argument({}, {}),
            "bias": self.has_bias,
            "epilogue": self.graph,
            "autocast": None,
            "sizes": len(self.sizes),
            "floats": [],
            "dtype": encode.argument(value(self.region.product.root).dtype, {}),
            "results": encode.argument(tuple(value(node).dtype for node in self.region.outputs), {}),
            "training": None,
        }
        return json.dumps(fields)


def write(flow: Flow, region: Region) -> Written:
    product = region.product
    # Of two products that are added, the last stands for their sum.
    term = next((x for x in product.root.all_input_nodes if unshaped(x) is product.last), product.last)

    def inputs(node: Node) -> list[Node]:
        return [term] if node is product.root else node.all_input_nodes

    computed = {*region.own, *region.inlined} - {*product.nodes}
    pending, numbers = list(computed), set[Node]()
    while pending:
        for source in inputs(pending.pop()):
            if flow.kind[source] is Kind.NUMBER:
                numbers.add(source)
            elif flow.kind[source] is Kind.VIEW and source not in computed:
                computed.add(source)
                pending.append(source)
    sizes = sorted(numbers, key=flow.place.__getitem__)
    biases = product.biases if product.is_joined else {}
    given = [product.last, *region.captures, *biases.values(), *sizes]
    places: dict[Node, Json] = {node: {"value": place} for place, node in enumerate(given)}
    steps: list[Json] = []
    nodes: list[Node] = []

    def step(node: Node, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Json:
        line = encode.line_of(node)
        encoded = encode.argument(list(args), places), encode.argument(kwargs, places)["dict"]
        steps.append([name, *encoded, line and [line.file, line.number]])
        nodes.append(node)
        return {"value": len(given) + len(steps) - 1}

    if product.is_joined:
        places[product.last] = step(product.last, ".unflatten", (product.last, 1, (2, -1)), {})
        places |= {node: step(node, ".select", (product.last, 1, i), {}) for i, node in enumerate(product.nodes)}
        places |= {node: step(node, ".add", (node, bias), {}) for node, bias in biases.items()}
    for node in sorted(computed, key=flow.place.__getitem__):
        if node is product.root:
            places[node] = places[term]
        elif argument := _logistic_argument(node, computed):
            places[node] = step(node, ".sigmoid", (argument,), {})
            if node.target is aten.div.Tensor:
                places[node] = step(node, ".mul", (node, node.args[0]), {})
        else:
            places[node] = step(node, *_spelled(node, product.last))
    results = [
        step(node, ".permute", (node, order), {}) if (order := _order(node)) else places[node]
        for node in region.outputs
    ]
    return Written(region, {"steps": steps, "result": {"tuple": results}}, nodes, sizes)


def _spelled(node: Node, acc: Node) -> tuple[str, Sequence[Any], dict[str, Any]]:
    name, args = str(node.target), node.args
    if node.target is operator.getitem:
        return "operator.getitem", args, {}
    if name in RESHAPES:
        return ".reshape", args, {}
    if name == FULL:
        return ".new_full", (acc, *args), {"dtype": value(node).dtype}
    if name == FMA:
        return "torch.addcmul", (args[2], *args[:2]), {}
    if name != CAST:
        return f"ops.{name}", args, dict(node.kwargs)
    if str(node.meta.get("original_aten")) == "aten._to_copy.default":  # the model's own cast, which rounds
        return ".to", args, {}
    return "ops.aten._to_copy.default", args[:1], {"dtype": args[1]}


def _logistic_argument(node: Node, computed: Collection[Node]) -> Node | None:
    """The x of a division by `exp(-x) + 1`. Inductor spells SiLU so, and a sigmoid takes fewer instructions."""
    if node.target not in (aten.div.Tensor, aten.reciprocal.default):
        return None
    found: Any = node.args[-1]
    for target, others in ((aten.add.Tensor, (1,)), (aten.exp.default, ()), (aten.neg.default, ())):
        if found not in computed or (found.target, found.args[1:], found.kwargs) != (target, others, {}):
            return None
        found = found.args[0]
    return found if isinstance(found, Node) and value(found).dtype == value(node).dtype else None


def _order(node: Node) -> list[int] | None:
    """Its axes as they lie in memory, unless it is contiguous. The op's results are, and readers expect its strides."""
    sizes, steps = shape(node), strides(node)
    order = sorted(range(len(sizes)), key=lambda axis: -steps[axis])
    long = [axis for axis in order if sizes[axis] > 1]
    return None if long == sorted(long) else order


def added(graph: fx.Graph, beside: Node, target: Any, *args: Any) -> Node:
    """A new node, with the fake mode and the source lines of another."""
    node = graph.call_function(target, args)
    examples = fx.map_arg(args, value)
    with value(beside).fake_mode:
        node.meta["val"] = target(*examples)
    node.meta["eager_input_vals"] = examples, {}  # Inductor keeps these strides
    node.stack_trace = beside.stack_trace
    return node


def substitute(graph: fx.Graph, written: Written) -> None:
    """The region's nodes are left unread, and the op may stand before some of its captures."""
    last, (first, *others) = written.region.product.last, written.tensors
    call = functools.partial(added, graph, last)
    with graph.inserting_before(last):
        made = call(torch.ops.gemmsmith.product.default, written.recipe(), first, others, written.sizes)
        results = [call(operator.getitem, made, 0)]
        if count := len(written.region.outputs) - 1:
            rest = call(operator.getitem, made, 1)
            results += [call(operator.getitem, rest, place) for place in range(count)]
        for node, result in zip(written.region.outputs, results, strict=True):
            if order := _order(node):
                result = call(aten.permute.default, result, [order.index(axis) for axis in range(len(order))])
            node.replace_all_uses_with(result)
