"""Rewrites a program so that its composite ops become views, cat, pointwise ops, "reduce" and "iota"."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from gemmsmith._epilogue.builder import Shape, mapped
from gemmsmith._epilogue.composites import encodings, moves, picks, reductions  # noqa: F401 (they fill COMPOSITES)
from gemmsmith._epilogue.composites.graph import COMPOSITES, Array, Graph, Rule, apply, aten
from gemmsmith._epilogue.scalar import CARRIER
from gemmsmith._ir import HALF_DTYPES, VIEWS, Node, Program, Ref
from gemmsmith._torch import Op, schema

_MERGEABLE = ("sum", "prod", "amax", "amin", "logsumexp")


@dataclass(frozen=True)
class Decomposed:
    """`program` runs with the numbers `(*trace.numbers, *numbers)`: the new ones have negative slots."""

    program: Program
    origins: tuple[int, ...]  # for each node, the node of the original that it came from
    numbers: tuple[float | int, ...] = ()


def decompose(program: Program, keep: Collection[int] = ()) -> Decomposed:
    """Nodes in `keep` stay whole. What an op with several results becomes has that op as its origin, not its items."""
    rules = _rules(program, keep)
    graph = Graph(program.nodes[0])
    moved = {0: 0}
    results: dict[int, Any] = {}
    returned = {_viewed(program.nodes, output) for output in program.outputs}
    for position, node in enumerate(program.nodes[1:] if rules else (), 1):
        graph.position, graph.original = position, node
        if position in rules and (result := _rewrite(graph, rules[position], moved)) is not None:
            results[position] = result
            if isinstance(result, Array):
                moved[position] = _conformed(result, node, position in returned)
        elif node.kind == "item" and node.args[0].node in results:
            graph.position = node.args[0].node
            moved[position] = _conformed(results[graph.position][node.args[1]], node, position in returned)
        elif node.kind == "reshape" and position not in keep:
            moved[position] = graph.reshape(moved[node.args[0].node], node.shape)
        else:
            args, kwargs = _renumbered((node.args, node.kwargs), moved)
            moved[position] = graph.add(node.kind, args, node.shape, node.dtype, node.op, kwargs)
    if not results:
        return Decomposed(program, tuple(range(len(program.nodes))))

    outputs = [moved[output] for output in program.outputs]
    _merge_reductions(graph, outputs)
    live = graph.live(outputs)
    positions = {old: new for new, old in enumerate(live)}
    nodes = []
    for node in (graph.nodes[old] for old in live):
        args, kwargs = _renumbered((node.args, node.kwargs), positions)
        nodes.append(Node(node.kind, args, node.shape, node.dtype, node.op, kwargs, node.name, node.line))
    rewritten = Program(tuple(nodes), tuple(positions[output] for output in outputs))
    return Decomposed(rewritten, tuple(graph.origins[old] for old in live), tuple(reversed(graph.numbers)))


@functools.cache
def _rule(op: Op) -> Rule | None:
    namespace, _, overload = str(op).partition(".")
    return COMPOSITES.get(overload, COMPOSITES.get(schema(op).name)) if namespace == "aten" else None


def _rules(program: Program, keep: Collection[int]) -> dict[int, Rule]:
    """The rule of each op that may be rewritten."""
    nodes, rules = program.nodes, {}
    for position, node in enumerate(nodes):
        if node.kind == "op" and (rule := _rule(node.op)) and position not in keep:
            tensors = [nodes[ref] for ref in node.refs()] + ([node] if node.dtype else [])
            if _are_taken(node, tensors):
                rules[position] = rule
        elif node.kind in ("cast", "bitcast") and position not in keep and 0 not in node.shape:
            others = {node.dtype, nodes[node.args[0].node].dtype} - {encodings.E8M0}
            if len(others) == 1 and others <= {torch.float32, *HALF_DTYPES, torch.uint8}:
                rules[position] = encodings.convert_scale
        elif node.kind == "item" and (position in keep or not _is_ordinary(node)):
            rules.pop(node.args[0].node, None)
    return rules


def _are_taken(node: Node, tensors: Sequence[Node]) -> bool:
    """Whether the op's rule is written for its operands and its result."""
    if node.op is aten.view_as_real.default or node.op is aten.slice_backward.default:
        return _is_ordinary(node)
    return all(map(_is_ordinary, tensors))


def _is_ordinary(node: Node) -> bool:
    return node.dtype in CARRIER and node.dtype != torch.float64 and 0 not in node.shape


def _rewrite(graph: Graph, rule: Rule, moved: dict[int, int]) -> Any:
    def operand(argument: Any) -> Any:
        return Array(graph, moved[argument.node]) if isinstance(argument, Ref) else argument

    node = graph.original
    if node.kind != "op":
        return rule(graph, operand(node.args[0]))
    bound = {name: mapped(operand, value) for name, value in schema(node.op).bind(node.args, dict(node.kwargs)).items()}
    return rule(graph, bound.pop(next(iter(bound))), **bound)


def _viewed(nodes: Sequence[Node], position: int, views: Collection[str] = VIEWS) -> int:
    while nodes[position].kind in views:
        position = nodes[position].args[0].node
    return position


def _conformed(result: Array, node: Node, is_returned: bool) -> int:
    """A rule's result as `node`. If the user gets it, it has memory of its own, even where the op did nothing."""
    graph, result = result.graph, result.to(node.dtype).reshape(node.shape)
    source = _viewed(graph.nodes, result.index, ("reshape",))
    is_view = node.kind == "bitcast" or node.op is aten.view_as_real.default
    if is_returned and not is_view and (graph.nodes[source].kind in VIEWS or graph.origins[source] != graph.position):
        result = apply(aten.clone.default, result)
    return result.index


def _renumbered(arguments: Any, positions: dict[int, int]) -> Any:
    return mapped(lambda argument: Ref(positions[argument.node]) if isinstance(argument, Ref) else argument, arguments)


def _merge_reductions(graph: Graph, outputs: Sequence[int]) -> None:
    """Has a reduction do the work of a later one of its kind, if that is all that reads it."""
    nodes, live = graph.nodes, graph.live(outputs)
    uses = Counter([*outputs, *(ref for position in live for ref in nodes[position].refs())])
    for position in live:
        outer = nodes[position]
        if outer.kind != "reduce" or outer.args[1] not in _MERGEABLE:
            continue
        source = first = outer.args[0].node
        while nodes[first].kind == "reshape" and uses[first] == 1:
            first = nodes[first].args[0].node
        inner = nodes[first]
        if inner.kind != "reduce" or inner.args[1] != outer.args[1] or uses[first] > 1:
            continue
        if more := _same_elements(nodes[source].shape, outer.args[2], inner.shape):
            args = (*inner.args[:2], tuple(sorted((*inner.args[2], *more))))
            shape = tuple(1 if dim in more else size for dim, size in enumerate(inner.shape))
            nodes[first], graph.origins[first] = replace(outer, args=args, shape=shape), graph.origins[position]
            nodes[position] = replace(outer, kind="reshape", args=(Ref(first),))


def _same_elements(shape: Shape, dims: Shape, other: Shape) -> Shape | None:
    """The dimensions of `other` that a reshape turns into `dims` of `shape`, if there are such."""
    # Each dimension spans the strides from its own up to that of the one before. Neighbours join into one span.
    ends: set[int] = set()
    for dim in dims:
        ends ^= {math.prod(shape[dim:]), math.prod(shape[dim + 1 :])}
    strides = [math.prod(other[dim:]) for dim in range(len(other) + 1)]
    if not ends <= set(strides):
        return None
    return tuple(dim for dim, size in enumerate(other) if size > 1 and sum(end >= strides[dim] for end in ends) % 2)
