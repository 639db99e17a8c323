"""Splits a joint program into a forward, which also returns what must be saved, and a backward.

Both are pure functions of the `Joint`. Neither holds a tensor or the value of a number.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch

from gemmsmith._epilogue import saving
from gemmsmith._epilogue.builder import Builder, Origin, Shape, mapped
from gemmsmith._ir import ACC, Joint, Node, Program, Ref

aten = torch.ops.aten


class Saved(NamedTuple):
    """A tensor that the backward reads: an input of the forward by its slot, or an output by its place."""

    kind: Literal["input", "output"]
    place: int
    dtype: torch.dtype
    node: int  # what the backward wants, in the joint program
    holder: int  # that node, or a rearrangement of it


class Gradient(NamedTuple):
    """One of the backward's inputs and then outputs, by its place among them all, and the views to take of it."""

    target: int
    place: int
    views: tuple[Node, ...]  # each a reshape or a permute


@dataclass(frozen=True)
class Forward:
    """`program` takes the trace's inputs. It returns the user's outputs, then those that only the backward reads."""

    program: Program
    numbers: tuple[int, ...]  # for each of its numbers, the slot in the joint program
    saved: tuple[Saved, ...]


@dataclass(frozen=True)
class Backward:
    """`program` has no product, and may have no outputs. A target that is not in `gradients` gets None."""

    program: Program
    numbers: tuple[int, ...]
    inputs: tuple[int, ...]  # for each slot, a place in the forward's `saved` followed by its outputs' gradients
    gradients: tuple[Gradient, ...]


@functools.lru_cache(maxsize=256)
def forward(joint: Joint) -> Forward:
    nodes, outputs = joint.program.nodes, list(joint.program.outputs[: len(joint.seeds)])
    # An output also holds whatever it is merely a rearrangement of.
    returned: dict[int, int] = {}
    for place, node in enumerate(outputs):
        while returned.setdefault(node, place) == place and nodes[node].kind in ("reshape", "permute"):
            node = nodes[node].args[0].node
    builder = _builder(nodes[0].shape, nodes[0].dtype, joint)
    builder.nodes = list(nodes)
    saved = []
    for node in saving.choose(joint, returned) if joint.saved is None else joint.saved:
        dtype = nodes[node].dtype
        assert dtype is not None
        if nodes[node].kind == "input":
            saved.append(Saved("input", nodes[node].args[0], dtype, node, node))
        elif node in returned:
            saved.append(Saved("output", returned[node], dtype, node, outputs[returned[node]]))
        else:
            saved.append(Saved("output", len(outputs), saving.saved_dtype(nodes[node]), node, node))
            outputs.append(_cast(builder, node, saved[-1].dtype))
    program, numbers, _ = builder.finish(outputs, {})
    return Forward(program, numbers, tuple(saved))


@functools.lru_cache(maxsize=256)
def backward(joint: Joint, arrived: tuple[bool, ...], dtype: torch.dtype, columns: int) -> Backward:
    """The backward when only the outputs marked in `arrived` have gradients.

    `dtype` is the operands', in which the gradient of `acc` is wanted. The product has that many `columns`.
    """
    nodes, saved = joint.program.nodes, forward(joint).saved
    shape = nodes[0].shape
    builder = _builder(shape if shape[-1:] == (columns,) else (*shape, 1), nodes[0].dtype, joint)
    moved = {entry.node: _restored(builder, nodes, slot, entry) for slot, entry in enumerate(saved)}
    seeds = {slot: place for place, slot in enumerate(joint.seeds) if slot is not None}
    absent = _absent(nodes, {slot: arrived[place] for slot, place in seeds.items()})
    wanted = dict(zip(joint.targets, joint.program.outputs[len(arrived) :], strict=True))
    wanted = {target: node for target, node in wanted.items() if node not in absent}

    live = set(wanted.values())
    for i in reversed(range(len(nodes))):
        if i in live and i not in moved and i not in absent:
            live.update(saving.reads(nodes[i]))
    for i in sorted(live - moved.keys()):
        node = nodes[i]
        builder.origin = Origin(node.name, node.line)
        if i in absent:
            moved[i] = _full(builder, node, 0)
        elif node.kind == "input":
            assert node.dtype is not None
            moved[i] = builder.input(len(saved) + seeds[node.args[0]], node.shape, node.dtype)
        elif (same := _unchanged_operand(nodes, node, absent)) is not None:
            moved[i] = moved[same]
        else:
            moved[i] = _copied(builder, node, moved)
    results = {target: moved[i] for target, i in wanted.items()}
    if ACC in wanted:
        shared = [target for target in joint.by_group if wanted.get(target) == wanted[ACC]]
        results |= dict.fromkeys((ACC, *shared), _cast(builder, results[ACC], dtype))
    return _finished(builder, results)


def _builder(shape: Shape, dtype: torch.dtype | None, joint: Joint) -> Builder:
    """Each of its numbers is that number's own slot, so `finish` says where the ones that remain came from."""
    assert dtype is not None
    builder = Builder(shape, dtype)
    builder.numbers = list(range(joint.numbers))
    return builder


def _cast(builder: Builder, node: int, dtype: torch.dtype) -> int:
    builder.origin = Origin(builder.nodes[node].name, builder.nodes[node].line)
    return builder.cast(node, dtype)


def _restored(builder: Builder, nodes: Sequence[Node], slot: int, saved: Saved) -> int:
    """Reads a saved tensor, and undoes the views that lead from the node that is wanted to the one that was saved."""
    builder.origin = Origin("saved", None)
    holder, dtype = saved.holder, nodes[saved.node].dtype
    assert dtype is not None
    value = builder.input(slot, nodes[holder].shape, saved.dtype)
    while holder != saved.node:
        view, holder = nodes[holder], nodes[holder].args[0].node
        if view.kind == "permute":
            value = builder.permute(value, tuple(map(view.args[1].index, range(len(view.shape)))))
        else:
            value = builder.reshape(value, nodes[holder].shape)
    return builder.cast(value, dtype)


def _absent(nodes: Sequence[Node], arrived: dict[int, bool]) -> set[int]:
    """The nodes that come only from gradients that did not arrive. Eager PyTorch would not compute them."""
    present: set[int] = set()
    absent: set[int] = set()
    for i, node in enumerate(nodes):
        if node.kind == "input" and node.args[0] in arrived:
            (present if arrived[node.args[0]] else absent).add(i)
        elif not present.isdisjoint(node.refs()):
            present.add(i)
        elif not absent.isdisjoint(node.refs()):
            absent.add(i)
    return absent


def _unchanged_operand(nodes: Sequence[Node], node: Node, absent: set[int]) -> int | None:
    """The operand of a copy, or of a sum with nothing."""
    if node.op in saving.COPIES:
        return next(node.refs())
    if node.op is aten.add.Tensor and not node.kwargs:
        for kept, other in (node.args, node.args[::-1]):
            is_lone = isinstance(kept, Ref) and isinstance(other, Ref) and other.node in absent
            if is_lone and (nodes[kept.node].shape, nodes[kept.node].dtype) == (node.shape, node.dtype):
                return int(kept.node)
    return None


def _full(builder: Builder, node: Node, value: object) -> int:
    return builder.add("op", (node.shape, value), node.shape, node.dtype, aten.full.default)


def _copied(builder: Builder, node: Node, moved: dict[int, int]) -> int:
    if (value := saving.filling(node)) is not None:
        return _full(builder, node, value)

    def renumber(argument: Any) -> Any:
        return Ref(moved[argument.node]) if isinstance(argument, Ref) else argument

    args, kwargs = mapped(renumber, (node.args, node.kwargs))
    match node.kind:
        case "reshape":
            return builder.reshape(args[0].node, node.shape)
        case "permute":
            return builder.permute(args[0].node, args[1])
    return builder.add(node.kind, args, node.shape, node.dtype, node.op, kwargs)


def _finished(builder: Builder, results: dict[int, int]) -> Backward:
    """Views at the end are left to the caller, so that a gradient which only passes through costs no kernel."""
    nodes = builder.nodes
    roots: dict[int, tuple[int, tuple[Node, ...]]] = {}
    for target, root in results.items():
        views: list[Node] = []
        while nodes[root].kind in ("reshape", "permute"):
            views.insert(0, nodes[root])
            root = nodes[root].args[0].node
        # A kernel stores its results in the order that is wanted.
        while nodes[root].kind != "input" and any(view.kind == "permute" for view in views):
            root = nodes.index(views.pop(0), root)
        roots[target] = root, tuple(views)
    outputs = list(dict.fromkeys(root for root, _ in roots.values() if nodes[root].kind != "input"))
    used = builder.finish([root for root, _ in roots.values()], {})[0].nodes
    inputs = [node.args[0] for node in used if node.kind == "input"]
    program, numbers, _ = builder.finish(outputs, {old: new for new, old in enumerate(inputs)})

    def place(root: int) -> int:
        return inputs.index(nodes[root].args[0]) if nodes[root].kind == "input" else len(inputs) + outputs.index(root)

    gradients = tuple(Gradient(target, place(root), views) for target, (root, views) in roots.items())
    return Backward(program, numbers, tuple(inputs), gradients)
