"""Describes what the forward saves, so that the description holds at other sizes.

What is cheapest to save depends on the sizes. A compiled graph must promise its tensors in advance, so the choice is
made once, at the sizes first seen. Each saved value needs a name by which a later trace finds it, and a symbolic shape.
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from gemmsmith._compile.encode import Unwritable
from gemmsmith._compile.replay import Json, invoke
from gemmsmith._epilogue import gradient, saving
from gemmsmith._epilogue.builder import leaves
from gemmsmith._ir import VIEWS, Joint, Node

_LOG = "<step>"


def names(joint: Joint) -> list[str]:
    """A name for each node. A view is named after its source, which takes its place where it shows all of it."""
    found: list[str] = []
    counts: collections.Counter[str] = collections.Counter()
    for node in joint.program.nodes:
        if node.kind in VIEWS:
            stem = f"{found[node.args[0].node]}/{node.kind}"
        else:
            stem = f"input {node.args[0]}" if node.kind == "input" else str(node.op or node.kind)
        found.append(f"{stem} {counts[stem]}")
        counts[stem] += 1
    return found


def find(joint: Joint, wanted: Sequence[str]) -> tuple[int, ...] | None:
    nodes = {name: node for node, name in enumerate(names(joint))}
    found = []
    for name in wanted:
        while name and name not in nodes:
            name = name.rpartition("/")[0]
        if not name:
            return None
        found.append(nodes[name])
    return tuple(found)


class ShapeLog:
    """Invokes an epilogue's steps, and notes the shapes that each gives and takes. Entry 0 is that of `acc`.

    A node that is traced meanwhile has its step's entry for a line number.
    """

    def __init__(self, acc: Sequence[int]) -> None:
        self.entries: list[list[Sequence[int]]] = [[acc]]

    def __call__(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any], _: Json) -> Any:
        shapes: list[Sequence[int]] = []
        self.entries.append(shapes)
        result = invoke(function, args, kwargs, (_LOG, len(self.entries) - 1))
        shapes += [value.shape for value in leaves([result, args, list(kwargs.values())]) if isinstance(value, Tensor)]
        return result

    def describe(self, node: Node) -> Json | None:
        """For each of the node's sizes, None if it is 1, or else the entry, tensor and axis that has it."""
        if node.kind in ("slice", "permute"):  # equal sizes would hide which part or axis this is
            return None
        entry = node.line.number if node.line and node.line.file == _LOG else 0
        near = [(e, t, tuple(shape)) for e in (entry, 0) for t, shape in enumerate(self.entries[e])]
        for e, t, shape in near:
            if shape == node.shape:
                return [(e, t, axis) for axis in range(len(shape))]
        # It lies inside one of PyTorch's functions, as a norm's statistics do.
        described: list[Json] = []
        for axis, size in enumerate(node.shape):
            places = [(e, t, at) for e, t, shape in near for at, other in enumerate(shape) if other == size]
            if size != 1 and not places:
                return None
            described.append(None if size == 1 else min(places, key=lambda place: place[2] != axis))
        return described

    def shape(self, described: Json) -> list[int]:
        return [1 if place is None else self.entries[place[0]][place[1]][place[2]] for place in described]


def choose(joint: Joint, log: ShapeLog) -> tuple[int, ...]:
    """What an eager call saves. In place of a view whose shape cannot be described, its source is saved."""
    while True:
        entries, nodes = gradient.forward(joint).saved, joint.program.nodes
        chosen = {entry.node for entry in entries}
        vague = {entry.node for entry in entries if is_extra(joint, entry) and log.describe(nodes[entry.node]) is None}
        if not vague:
            return tuple(entry.node for entry in entries)
        for index in vague:
            if nodes[index].kind not in (*VIEWS, "cat"):
                raise Unwritable(nodes[index].name)
        sources = {source for index in vague for source in saving.reads(nodes[index])}
        joint = replace(joint, saved=tuple(sorted(chosen - vague | sources)))


def is_extra(joint: Joint, entry: gradient.Saved) -> bool:
    """Whether it is stored for the backward alone."""
    return entry.kind == "output" and entry.place >= len(joint.seeds)
