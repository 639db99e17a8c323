"""Chooses which of the forward's values are saved for the backward. It computes the others again."""

from __future__ import annotations

import math
from collections import defaultdict, deque
from collections.abc import Collection, Iterator

import torch

from gemmsmith._epilogue.elements import has_rule
from gemmsmith._ir import VIEWS, Joint, Node, Program, Ref
from gemmsmith._torch import schema

aten = torch.ops.aten

# These take only a shape or a dtype from their tensor. What is left empty may as well be zero.
FILLS: dict[object, int] = {
    **dict.fromkeys((aten.zeros_like.default, aten.new_zeros.default, aten.zero.default), 0),
    **dict.fromkeys((aten.empty_like.default, aten.new_empty.default, aten.new_empty_strided.default), 0),
    **dict.fromkeys((aten.ones_like.default, aten.new_ones.default), 1),
}
_FILLS_WITH_ARGUMENT = (aten.full_like.default, aten.new_full.default, aten.fill.Scalar)
COPIES = (aten.detach.default, aten.clone.default, aten.alias.default)
_COMMUTE_WITH_ROUNDING = (*COPIES, aten.abs.default, aten.neg.default)

# What a byte costs, in eighths. One that is stored anyway costs less, and one that needs another kernel more.
_AT_HAND, _STORED, _APART = 7, 8, 9


def filling(node: Node) -> object | None:
    """The number that fills the node, if it takes nothing but a shape and a dtype from other nodes."""
    return node.args[-1] if node.op in _FILLS_WITH_ARGUMENT else FILLS.get(node.op)


def reads(node: Node) -> list[int]:
    """The nodes whose values this one needs."""
    return [] if filling(node) is not None else list(node.refs())


def saved_dtype(node: Node) -> torch.dtype:
    """Dropout draws its mask as floats."""
    assert node.dtype is not None
    return torch.bool if node.op is not None and schema(node.op).name == "bernoulli" else node.dtype


def choose(joint: Joint, returned: Collection[int]) -> list[int]:
    """The nodes to save, inputs among them. `returned` are those that the forward's outputs hold anyway.

    This is a minimum cut, by bytes, between what cannot be computed again and what the backward reads.
    """
    program, nodes = joint.program, joint.program.nodes
    forward = {
        i
        for i, node in enumerate(nodes)
        if (node.args[0] not in joint.seeds if node.kind == "input" else i < joint.boundary)
    }
    wanted = set(program.outputs[len(joint.seeds) :])
    backward = _ancestors(program, wanted, forward) - forward
    wanted.update(ref for i in backward for ref in reads(nodes[i]))
    fixed = {i for i in forward if not _is_repeatable(program, i)} | set(_compared(program, backward))
    from_acc = {0}
    for i, node in enumerate(nodes):
        if not from_acc.isdisjoint(reads(node)):
            from_acc.add(i)

    def cost(i: int) -> float:
        node = nodes[i]
        if node.dtype is None or node.kind == "expand":
            return math.inf
        count, rate = math.prod(node.shape), _AT_HAND if node.kind == "input" or i in returned else _STORED
        if joint.batch_invariant and i not in from_acc:  # its size need not grow with the rows, as the others' do
            return 1 if i in fixed else math.inf
        if rate == _STORED and i not in from_acc and i not in fixed:
            if node.kind in VIEWS or 8 * count < math.prod(nodes[0].shape):
                return math.inf
            rate = _APART
        return count * saved_dtype(node).itemsize * rate + 1  # of equal bytes, fewer tensors are better

    # Node i is the edge from 2i to 2i + 1.
    network = _Network()
    candidates = sorted(_ancestors(program, wanted & forward, fixed))
    for i in candidates:
        network.connect(2 * i, 2 * i + 1, cost(i))
        for start in [_SOURCE] if i in fixed else [2 * ref + 1 for ref in reads(nodes[i])]:
            network.connect(start, 2 * i, math.inf)
        if i in wanted:
            network.connect(2 * i + 1, _SINK, math.inf)
    late = network.sink_side()
    return [i for i in candidates if 2 * i + 1 in late and 2 * i not in late]


def _ancestors(program: Program, roots: Collection[int], ends: Collection[int]) -> set[int]:
    found = set(roots)
    for i in reversed(range(len(program.nodes))):
        if i in found and i not in ends:
            found.update(reads(program.nodes[i]))
    return found


def _is_repeatable(program: Program, index: int) -> bool:
    """Whether the backward's kernel can compute the node, element by element, and would get the same again."""
    node = program.nodes[index]
    if node.kind == "item":
        return _is_repeatable(program, node.args[0].node)
    if node.kind in ("acc", "input") or (node.op is not None and schema(node.op).is_random):
        return False
    return not reads(node) or node.op in COPIES or has_rule(node, program)


def _compared(program: Program, backward: Collection[int]) -> Iterator[int]:
    """Forward values that the backward tests for equality, as it does to find which element was the largest.

    Both sides must be rounded alike. One computed again from a rounded `acc` would match nothing.
    """
    nodes, seen = program.nodes, set()
    tests = [nodes[i] for i in backward if nodes[i].op is aten.eq.Tensor]
    pending = [ref for node in tests if all(isinstance(side, Ref) for side in node.args) for ref in node.refs()]
    while pending:
        if (i := pending.pop()) in seen:
            continue
        seen.add(i)
        if i in backward or nodes[i].kind in VIEWS or nodes[i].op in _COMMUTE_WITH_ROUNDING:
            pending += reads(nodes[i])
        elif reads(nodes[i]):
            yield i


_SOURCE, _SINK = -1, -2


class _Network:
    """A flow network, with the room that is left on each edge."""

    def __init__(self) -> None:
        self.room: dict[int, dict[int, float]] = defaultdict(dict)

    def connect(self, start: int, end: int, capacity: float) -> None:
        self.room[start][end] = capacity
        self.room[end].setdefault(start, 0)

    def sink_side(self) -> Collection[int]:
        """What lies beyond the cheapest cut. Of equal cuts this is the latest, which leaves least to compute again."""
        while _SOURCE in (onward := self._routes()):
            path, at = [], _SOURCE
            while at != _SINK:
                path.append((at, at := onward[at]))
            flow = min(self.room[start][end] for start, end in path)
            for start, end in path:
                self.room[start][end] -= flow
                self.room[end][start] += flow
        return onward

    def _routes(self) -> dict[int, int]:
        """For each vertex that can still reach the sink, its next step on a shortest way there."""
        onward, queue = {_SINK: _SINK}, deque([_SINK])
        while queue:
            end = queue.popleft()
            for start in self.room[end]:
                if start not in onward and self.room[start][end] > 0:
                    onward[start] = end
                    queue.append(start)
        return onward
