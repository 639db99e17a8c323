"""Collects a program's nodes, folding views that cancel, and drops the nodes that no output needs."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from gemmsmith._epilogue.lines import refusal
from gemmsmith._ir import Kind, Line, Node, Number, Program, Ref
from gemmsmith._torch import schema

MAX_NODES = 2000

Shape = tuple[int, ...]


class Origin(NamedTuple):
    """The user's call that nodes are put down to."""

    name: str
    line: Line | None


def resized(shape: Shape, dim: int, *sizes: int) -> Shape:
    """`shape`, with `sizes` in place of one dimension."""
    return (*shape[:dim], *sizes, *shape[dim + 1 :])


class Builder:
    """Each method takes and returns positions in `nodes`."""

    def __init__(self, shape: Shape, dtype: torch.dtype) -> None:
        self.nodes = [Node("acc", (), shape, dtype, name="acc")]
        self.numbers: list[bool | int | float] = []
        self.origin = Origin("", None)
        self.is_limited = False  # a trace is. What is derived from one may be a little longer

    def add(
        self,
        kind: Kind,
        args: tuple[Any, ...],
        shape: Shape,
        dtype: torch.dtype | None,
        op: Any = None,
        kwargs: tuple[tuple[str, Any], ...] = (),
    ) -> int:
        if self.is_limited and len(self.nodes) >= MAX_NODES:
            raise refusal(
                self.origin.line,
                f"has more than {MAX_NODES} operations",
                "Python loops are unrolled. Work on whole tensors, or move the loop out of the epilogue.",
            )
        self.nodes.append(Node(kind, args, shape, dtype, op, kwargs, *self.origin))
        return len(self.nodes) - 1

    def input(self, slot: int, shape: Shape, dtype: torch.dtype) -> int:
        self.nodes.append(Node("input", (slot,), shape, dtype, name="input"))
        return len(self.nodes) - 1

    def number(self, value: bool | int | float) -> Number:
        self.numbers.append(value)
        return Number(len(self.numbers) - 1, type(value))

    def reshape(self, x: int, shape: Shape) -> int:
        if self.nodes[x].kind == "reshape" and self.nodes[x].shape != shape:
            x = self.nodes[x].args[0].node
        node = self.nodes[x]
        return x if node.shape == shape else self.add("reshape", (Ref(x),), shape, node.dtype)

    def permute(self, x: int, dims: Shape) -> int:
        if self.nodes[x].kind == "permute":
            source, first = self.nodes[x].args
            x, dims = source.node, tuple(first[d] for d in dims)
        node = self.nodes[x]
        if dims == tuple(range(len(dims))):
            return x
        return self.add("permute", (Ref(x), dims), tuple(node.shape[d] for d in dims), node.dtype)

    def expand(self, x: int, shape: Shape) -> int:
        node = self.nodes[x]
        return x if node.shape == shape else self.add("expand", (Ref(x),), shape, node.dtype)

    def slice(self, x: int, dim: int, start: int, size: int, step: int = 1) -> int:
        node = self.nodes[x]
        if size == node.shape[dim]:
            return x
        if size == 0:
            start, step = 0, 1
        elif node.kind == "slice" and node.args[1] == dim:
            source, _, first, stride = node.args
            return self.slice(source.node, dim, first + start * stride, size, step * stride)
        elif node.kind == "cat" and node.args[1] == dim and step == 1:
            # This is what frees a buffer that was filled piece by piece from its uninitialised start.
            pieces = []
            for part in node.args[0]:
                length = self.nodes[part.node].shape[dim]
                low, high = max(start, 0), min(start + size, length)
                if low < high:
                    pieces.append(self.slice(part.node, dim, low, high - low))
                start -= length
            return self.cat(pieces, dim)
        return self.add("slice", (Ref(x), dim, start, step), resized(node.shape, dim, size), node.dtype)

    def cat(self, xs: Sequence[int], dim: int) -> int:
        """Joins nodes of one dtype, none of them empty."""
        if len(xs) == 1:
            return xs[0]
        first = self.nodes[xs[0]]
        shape = resized(first.shape, dim, sum(self.nodes[x].shape[dim] for x in xs))
        return self.add("cat", (tuple(map(Ref, xs)), dim), shape, first.dtype)

    def cast(self, x: int, dtype: torch.dtype, written: bool = False) -> int:
        """`written` says that the user asked for this cast: only those round."""
        node = self.nodes[x]
        if node.dtype == dtype:
            return x
        assert node.dtype is not None
        narrows = dtype.itemsize < node.dtype.itemsize or dtype.itemsize == node.dtype.itemsize == 2
        return self.add("cast", (Ref(x), written and narrows), node.shape, dtype)

    def bitcast(self, x: int, dtype: torch.dtype) -> int:
        node = self.nodes[x]
        return x if node.dtype == dtype else self.add("bitcast", (Ref(x),), node.shape, dtype)

    def finish(self, outputs: Sequence[int], slots: Mapping[int, int]) -> tuple[Program, tuple[Any, ...], list[int]]:
        """The program, its numbers, and each node's position in `nodes`. `slots` renumbers inputs."""
        live = self._live(outputs)
        if len(live) == len(self.nodes) and not slots:
            return Program(tuple(self.nodes), tuple(outputs)), tuple(self.numbers), live
        positions = {old: new for new, old in enumerate(live)}
        numbers: list[bool | int | float] = []

        def renumber(argument: Any) -> Any:
            if isinstance(argument, Ref):
                return Ref(positions[argument.node])
            if isinstance(argument, Number):
                numbers.append(self.numbers[argument.slot])
                return Number(len(numbers) - 1, argument.kind)
            return argument

        nodes = []
        for old in live:
            n = self.nodes[old]
            args = (slots.get(n.args[0], n.args[0]),) if n.kind == "input" else mapped(renumber, n.args)
            nodes.append(Node(n.kind, args, n.shape, n.dtype, n.op, mapped(renumber, n.kwargs), n.name, n.line))
        return Program(tuple(nodes), tuple(positions[x] for x in outputs)), tuple(numbers), live

    def _live(self, outputs: Sequence[int]) -> list[int]:
        live = {0, *outputs}
        draws_later = False
        for position in range(len(self.nodes) - 1, 0, -1):
            node = self.nodes[position]
            draws = node.op is not None and schema(node.op).is_random
            # An unused draw still decides which numbers the later ones get.
            if position in live or (draws and draws_later):
                live.add(position)
                live.update(node.refs())
                draws_later |= draws
        return sorted(live)


def preceded(program: Program, first: Sequence[Node]) -> Program:
    """The program after other nodes, of which the last takes the place of its `acc`."""

    def moved(argument: Any) -> Any:
        return Ref(argument.node + len(first) - 1) if isinstance(argument, Ref) else argument

    rest = (replace(n, args=mapped(moved, n.args), kwargs=mapped(moved, n.kwargs)) for n in program.nodes[1:])
    return Program((*first, *rest), tuple(output + len(first) - 1 for output in program.outputs))


def mapped(function: Callable[[Any], Any], argument: Any) -> Any:
    """Applies `function` inside nested lists and tuples, which all become tuples."""
    if isinstance(argument, (list, tuple)):
        return tuple([mapped(function, item) for item in argument])
    return function(argument)


def leaves(argument: Any) -> list[Any]:
    """What nested lists and tuples hold, in order."""
    if not isinstance(argument, (list, tuple)):
        return [argument]
    found = []
    for item in argument:
        if isinstance(item, (list, tuple)):
            found += leaves(item)
        else:
            found.append(item)
    return found
