"""Writes a program again at one rank's sizes, as a graph that `Replay` runs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from gemmsmith._compile import encode
from gemmsmith._compile.replay import Json
from gemmsmith._epilogue.builder import Shape
from gemmsmith._ir import Node, Number, Program, Ref, Trace
from gemmsmith._sharding import follow
from gemmsmith._sharding.follow import SUMMED, Cut
from gemmsmith._torch import schema

Cuts = tuple[Cut, ...]  # one for each dimension of the mesh


class Split(NamedTuple):
    """An epilogue along one dimension of the mesh."""

    cuts: Mapping[int, Cut]  # as `followed` gives them; empty where every rank computes it all
    ways: int  # shards of that axis of acc, over all the dimensions that cut it


class Grid(NamedTuple):
    """The mesh's shape, and this rank's place in it."""

    sizes: Sequence[int]
    place: Sequence[int]

    def span(self, size: int, axis: int, cuts: Cuts) -> tuple[int, int]:
        """Where this rank's part of an axis starts, and its size. Shards are as `torch.chunk` makes them."""
        start = 0
        for cut, ranks, rank in zip(cuts, self.sizes, self.place, strict=True):
            if cut == axis:
                step = -(-size // ranks)
                skipped = min(step * rank, size)
                start, size = start + skipped, min(step, size - skipped)
        return start, size

    def shape(self, whole: Shape, cuts: Cuts) -> list[int]:
        return [self.span(size, axis, cuts)[1] for axis, size in enumerate(whole)]


class Need(NamedTuple):
    """How a node is computed where some cut of it is read."""

    made: Cuts  # less cut than it is read, if its op cannot give a shard. It is then sliced
    refs: list[Cuts]


def cuts_of(position: int, splits: Sequence[Split]) -> Cuts:
    return tuple(split.cuts.get(position) for split in splits)


def needs(program: Program, splits: Sequence[Split], constants: range) -> dict[tuple[int, Cuts], Need]:
    """Each cut of each node that the outputs need, in the order they run. `constants` are slots that are never cut."""
    nodes = program.nodes
    wanted: list[dict[Cuts, None]] = [{} for _ in nodes]  # ordered sets, so that all ranks agree
    for output in program.outputs:
        wanted[output][cuts_of(output, splits)] = None
    found = {}
    for position in range(len(nodes) - 1, 0, -1):
        refs = list(nodes[position].refs())
        for cuts in wanted[position]:
            made, columns = [], []
            for cut, split in zip(cuts, splits, strict=True):
                column: list[Cut] | None = None
                if cut == SUMMED:
                    column = [split.cuts[refs[0]]]
                elif cut is not None and _may_be_cut(nodes, position, cut, split.ways, constants):
                    column = follow.sources(nodes, position, cut, split.ways)
                made.append(None if column is None else cut)
                columns.append(column or [None] * len(refs))
            need = Need(tuple(made), [tuple(column[place] for column in columns) for place in range(len(refs))])
            found[position, cuts] = need
            for ref, needed in zip(refs, need.refs, strict=True):
                wanted[ref][needed] = None
    return dict(reversed(found.items()))


def _may_be_cut(nodes: Sequence[Node], position: int, axis: int, ways: int, constants: range) -> bool:
    node = nodes[position]
    if node.kind == "input":
        return node.args[0] not in constants
    # Several results cannot be sliced as one.
    return node.kind != "item" or (
        follow.sources(nodes, position, axis, ways) is not None
        and (follow.sources(nodes, node.args[0].node, axis, ways) is not None)
    )


def constants_of(found: Trace) -> range:
    return range(len(found.inputs) - found.constants, len(found.inputs))


def inputs_of(found: Trace, needed: Mapping[tuple[int, Cuts], Need]) -> list[tuple[int, Cuts]]:
    """The slot and the cuts of each tensor that the graph takes after acc."""
    nodes, constants = found.program.nodes, constants_of(found)
    slots = ((nodes[position].args[0], cuts) for position, cuts in needed if nodes[position].kind == "input")
    return list(dict.fromkeys((slot, cuts) for slot, cuts in slots if slot not in constants))


def graph(
    found: Trace, splits: Sequence[Split], grid: Grid, device: torch.device
) -> tuple[Json, list[tuple[int, Cuts]]]:
    """A graph that returns a tuple, and its inputs."""
    nodes, needed = found.program.nodes, needs(found.program, splits, constants_of(found))
    inputs = inputs_of(found, needed)
    steps: list[Json] = []
    values: dict[tuple[int, Cuts], Json] = {(0, cuts_of(0, splits)): {"value": 0}}

    def add(node: Node, name: str, args: list[Json], kwargs: dict[str, Json]) -> Json:
        steps.append([name, args, kwargs, node.line and [node.line.file, node.line.number]])
        return {"value": len(inputs) + len(steps)}

    for (position, cuts), need in needed.items():
        node = nodes[position]
        if node.kind != "input":
            refs = [values[pair] for pair in zip(node.refs(), need.refs, strict=True)]
            value = add(node, *_step(node, refs, found.numbers, grid.shape(node.shape, need.made), device))
        elif node.args[0] in constants_of(found):
            options = encode.argument({"dtype": node.dtype, "device": device}, {})["dict"]
            value = add(node, "torch.tensor", [encode.argument(found.inputs[node.args[0]].tolist(), {})], options)
        else:
            value = {"value": 1 + inputs.index((node.args[0], cuts))}
        for axis in sorted({cut for cut, made in zip(cuts, need.made, strict=True) if cut is not None and cut != made}):
            value = add(node, ".narrow", [value, axis, *grid.span(node.shape[axis], axis, cuts)], {})
        values[position, cuts] = value
    results = [values[output, cuts_of(output, splits)] for output in found.program.outputs]
    return {"steps": steps, "result": {"tuple": results}}, inputs


def _step(
    node: Node, refs: list[Json], numbers: Sequence[Any], shape: list[int], device: torch.device
) -> tuple[str, list[Json], dict[str, Json]]:
    """The call that is traced as this node. `refs` are the values of its own, and `shape` is the local one."""
    unread = iter(refs)

    def written(argument: Any) -> Json:
        if isinstance(argument, tuple):
            return list(map(written, argument))
        if isinstance(argument, Ref):
            return next(unread)
        return encode.argument(numbers[argument.slot] if isinstance(argument, Number) else argument, {})

    args, kwargs = written(node.args), {name: written(value) for name, value in node.kwargs}
    match node.kind:
        case "reshape" | "expand":
            return f".{node.kind}", [*args, shape], {}
        case "permute":
            return ".permute", args, {}
        case "slice":
            _, dim, start, step = args
            return "ops.aten.slice.Tensor", [args[0], dim, start, start + shape[dim] * step, step], {}
        case "cat":
            return "torch.cat", args, {}
        case "cast":  # only `to` counts as a cast that the user wrote
            return ".to" if args[1] else "ops.aten._to_copy.default", args[:1], {"dtype": written(node.dtype)}
        case "bitcast":
            return ".view", [*args, written(node.dtype)], {}
        case "item":
            return "operator.getitem", args, {}
    if schema(node.op).is_factory:
        kwargs.setdefault("device", written(device))
    return f"ops.{node.op}", args, kwargs
