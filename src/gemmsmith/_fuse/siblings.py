"""Makes one list of the quantized layers that read the same few rows, as query, key and value do in decoding."""

from __future__ import annotations

import functools
import json
import math
import operator
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from gemmsmith._compile import lists, quantized  # noqa: F401 (`lists` defines the op)
from gemmsmith._fuse.flow import Node, shape, value
from gemmsmith._fuse.written import added
from gemmsmith._target import Target

MOST_ROWS = 32
# Measured with int4, in microseconds: what a kernel takes beyond its main loop, and a term of a tile's sum.
LAUNCH, TERM, TILE = 5.0, 0.0025, 128


class Layer(NamedTuple):
    node: Node
    weight: list[Any]  # as `quantized.apart` describes it
    recipe: dict[str, Any]
    columns: int


def families(graph: fx.Graph) -> list[list[Layer]]:
    found: dict[Hashable, list[Layer]] = defaultdict(list)
    for node in graph.find_nodes(op="call_function", target=torch.ops.gemmsmith.product.default):
        if layer := _layer(node):
            kind = json.dumps([layer.weight[1:], layer.recipe["options"], layer.recipe["bias"]])
            found[node.args[1], kind].append(layer)
    return [family for family in found.values() if len(family) > 1]


def _layer(node: Node) -> Layer | None:
    """If it is a bare linear layer with no gradient, all of whose other tensors exist from the graph's start."""
    text, x, others, _ = args = tuple[Any, ...](node.args)
    if not text.startswith(quantized.MARK):
        return None
    text, described = quantized.read(text)
    recipe, sizes = json.loads(text), (*value(x).shape, *value(node)[0].shape, *args[3])
    is_bare = recipe["product"] == "linear" and [step[0] for step in recipe["epilogue"]["steps"]] == [".clone"]
    is_usual = recipe["training"] is None and not any(recipe["options"]["dict"].values())
    if not (is_bare and is_usual and all(type(size) is int for size in sizes) and value(x).is_contiguous()):
        return None
    (place, count, *_, rank), *more = described
    has_only_weights = (place, rank, more, len(others)) == (1, 2, [], count + recipe["bias"]) and len(args[3]) == 1
    if not has_only_weights or any(other.op != "placeholder" for other in others):
        return None
    if recipe["bias"] and value(others[-1]).shape != value(node)[0].shape[-1:]:
        return None
    is_read_plainly = all(user.target is operator.getitem and user.args[1] == 0 for user in node.users)
    is_few = 0 < math.prod(shape(x)[:-1]) <= MOST_ROWS and value(node)[0].numel()
    return Layer(node, described[0], recipe, value(node)[0].shape[-1]) if is_read_plainly and is_few else None


def gain(family: Sequence[Layer], target: Target) -> float:
    """In microseconds. A list splits no sum, so its last wave may leave multiprocessors idle."""
    if not target.is_hopper:
        return 0.0
    waves = sum(-(-layer.columns // TILE) for layer in family) / target.multiprocessors
    return LAUNCH * (len(family) - 1) - TERM * _sizes(family)[-1] * (-waves % 1)


def _sizes(family: Sequence[Layer]) -> tuple[int, ...]:
    return shape(family[0].node.all_input_nodes[0])


def substitute(graph: fx.Graph, family: Sequence[Layer]) -> str:
    """Returns a line for the report."""
    first, (*rows, depth) = family[0].node, _sizes(family)
    call = functools.partial(added, graph, first.all_input_nodes[0])
    with graph.inserting_before(first):
        x = call(torch.ops.aten.view.default, first.args[1], [math.prod(rows), depth])
        tensors = [tensor for layer in family for tensor in (x, *layer.node.args[2])]  # type: ignore[misc]
        text = quantized.marked(list(_weights(family)), json.dumps(list(map(_member, family))))
        made = call(torch.ops.gemmsmith.list_product.default, text, x, tensors[1:], [depth] * len(family))
        results = [call(operator.getitem, made, 0)]
        rest = call(operator.getitem, made, 1)
        results += [call(operator.getitem, rest, place) for place in range(len(family) - 1)]
        for layer, result in zip(family, results, strict=True):
            whole = call(torch.ops.aten.view.default, result, [*rows, layer.columns])
            for user in list(layer.node.users):
                user.replace_all_uses_with(whole)
                graph.erase_node(user)
    for layer in family:
        graph.erase_node(layer.node)
    return f"listed {math.prod(rows)} x {'+'.join(str(layer.columns) for layer in family)} x {depth}: quantized layers"


def _member(layer: Layer) -> list[Any]:
    """Its text, and how many tensors and sizes it takes."""
    return [json.dumps({**layer.recipe, "product": "matmul"}), 2 + layer.recipe["bias"], 0]


def _weights(family: Sequence[Layer]) -> Iterator[list[Any]]:
    """A list takes each weight transposed."""
    start = 0
    for layer in family:
        place, *kind, is_transposed, rank = layer.weight
        yield [start + place, *kind, not is_transposed, rank]
        start += _member(layer)[1]
