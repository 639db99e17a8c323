"""Decides which part of a program the kernels compute, and which is left to PyTorch, and why."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from gemmsmith._epilogue.columns import ColumnMap, Piece
from gemmsmith._epilogue.decompose import decompose
from gemmsmith._epilogue.elements import Unfusable, has_rule, value_operands
from gemmsmith._epilogue.reductions import SPANS_TILES
from gemmsmith._epilogue.segments import Arrangement, Segment, arrange, loads
from gemmsmith._ir import HALF_DTYPES, VIEWS, Line, Program, held
from gemmsmith._problem import Layout, Problem, contiguous_strides
from gemmsmith._torch import schema

__all__ = ["SPANS_TILES", "Plan", "Unfused", "plan"]

aten = torch.ops.aten

PATIENCE = 24  # refusals of one node each; after that, planning gives up half of what is left at a time
MAX_CHAINED = 32  # reductions that each read the one before: a kernel repeats all earlier work for each
SLIGHT = 64  # times smaller than acc


@dataclass(frozen=True)
class Unfused:
    """An operation left to PyTorch."""

    name: str
    line: Line | None
    reason: str | None  # None where it merely follows, or feeds, another such operation


@dataclass(frozen=True)
class Plan:
    """PyTorch computes the head, the kernels the stored values, and PyTorch the tail. Both ends are usually empty.

    The first kernel computes the segments. Where those leave partial results, a second folds them into the finals.
    """

    program: Program  # decomposed
    columns: ColumnMap
    segments: tuple[Segment, ...]
    finals: tuple[Piece, ...]
    head: tuple[int, ...]
    loaded: tuple[int, ...]  # inputs, and values of the head
    stored: Mapping[int, torch.dtype]
    tail: tuple[int, ...]
    unfused: tuple[Unfused, ...]
    numbers: tuple[float, ...] = ()  # they follow the trace's
    origins: tuple[int, ...] = ()  # for each node, the one that it came from in the program that was planned


def plan(program: Program, problem: Problem, inputs: Sequence[Layout]) -> Plan:
    """Plans a program whose `acc` is not empty.

    An op that fuses only in part is left whole, since PyTorch's own is faster, unless the part left over is slight.
    """
    whole: dict[int, str | None] = {}
    while True:
        parts = decompose(program, whole)
        planner = _Planner(parts.program, problem, inputs)
        made = planner.plan()
        broken = [
            i
            for i in (*made.head, *made.tail)
            if parts.program.nodes[i].op is not program.nodes[parts.origins[i]].op
            and not (planner.is_view(i) or planner.is_slight(i))
            and parts.origins[i] not in whole
        ]
        if not broken:
            planner.reasons |= {i: why for i, origin in enumerate(parts.origins) if (why := whole.get(origin))}
            return replace(made, unfused=planner.unfused(made), numbers=parts.numbers, origins=parts.origins)
        for i in broken:
            whole[parts.origins[i]] = whole.get(parts.origins[i]) or planner.reason(i)


class _Planner:
    def __init__(self, program: Program, problem: Problem, inputs: Sequence[Layout]) -> None:
        self.program, self.nodes, self.problem = program, program.nodes, problem
        self.memory = {i: inputs[node.args[0]] for i, node in enumerate(self.nodes) if node.kind == "input"}
        self.reasons: dict[int, str] = {}
        self.operands: dict[int, list[int]] = {}
        # Random ops stay together in the tail, so that they draw in the order written.
        self.random = [i for i, node in enumerate(self.nodes) if node.op is not None and schema(node.op).is_random]
        # What cannot be computed before the kernel. With no product, that is everything.
        self.from_acc = {0, *self.random, *(() if problem.pairs else range(len(self.nodes)))}
        # Values that hold reductions' results and not acc itself, with the size of what was reduced.
        self.reduced: dict[int, int] = {}
        chained: list[int] = []
        for i, node in enumerate(self.nodes):
            chained.append(max((chained[ref] for ref in node.refs()), default=0) + (node.kind == "reduce"))
            if not self.from_acc.isdisjoint(node.refs()):
                self.from_acc.add(i)
            if not has_rule(node, program):
                if self.is_view(i) and self.nodes[node.args[0].node].kind == "input":
                    self.from_acc.discard(i)
                self.refuse(i, "no kernel computes it")
                continue
            operands = self.operands[i] = value_operands(node, program)
            if node.kind == "reduce" and i not in self.from_acc:
                self.refuse(i, "it reduces captures alone")
            elif node.kind == "reduce" and operands[0] in self.reduced:
                self.refuse(i, "it reduces the results of another reduction")
            elif node.kind == "reduce" and chained[i] > MAX_CHAINED:
                self.refuse(i, f"it follows a chain of {MAX_CHAINED} other reductions")
            elif node.kind == "reduce":
                self.reduced[i] = math.prod(self.nodes[operands[0]].shape)
            elif math.prod(node.shape) < (size := max((self.reduced.get(j, 0) for j in operands), default=0)):
                others = [j for j in operands if j in self.from_acc and j not in self.reduced]
                if not (others and problem.pairs):
                    self.reduced[i] = size

    def refuse(self, index: int, reason: str) -> None:
        """What does not depend on `acc` can run first, and then the kernel loads it like a capture."""
        self.reasons[index] = reason
        node = self.nodes[index]
        if index not in self.from_acc and node.dtype is not None:
            self.memory[index] = Layout(held(node.dtype), contiguous_strides(node.shape))

    def arrangement(self) -> Arrangement:
        attempts = 0
        while True:
            early = self.early()
            wanted = [
                i for i in self.needed(self.program.outputs, early, True) if i in early and self.is_worth_storing(i)
            ]
            try:
                return arrange(self.program, self.problem, self.memory, wanted, self.reduced)
            except Unfusable as unfusable:
                assert unfusable.node is not None
                blamed = {unfusable.node}
                if unfusable.reason == SPANS_TILES:
                    blamed = self.feeding_back(unfusable.node) & early or blamed
                attempts += 1
                if attempts > PATIENCE:
                    later = [i for i in sorted(early) if self.nodes[i].kind not in ("acc", "input")]
                    blamed.update(later[len(later) // 2 :])
                for index in blamed:
                    self.refuse(index, unfusable.reason)

    def early(self) -> set[int]:
        """The values made from `acc` that owe nothing to a refused node."""
        late: set[int] = set()
        for i in sorted(self.from_acc):
            if i in self.reasons or not late.isdisjoint(self.operands[i]):
                late.add(i)
        return self.from_acc - late

    def is_worth_storing(self, index: int) -> bool:
        """A view of an input is left as a view."""
        while self.nodes[index].kind in VIEWS:
            index = self.nodes[index].args[0].node
        return self.nodes[index].kind != "input"

    def feeding_back(self, reduction: int) -> set[int]:
        """The first nodes at which a reduction's result meets full-sized values again."""
        carrying = {reduction}
        found: set[int] = set()
        for i in range(reduction, len(self.nodes)):
            if not carrying.isdisjoint(self.operands.get(i, ())):
                (carrying if i in self.reduced else found).add(i)
        return found

    def plan(self) -> Plan:
        arranged = self.arrangement()
        pieces = [*(piece for segment in arranged.segments for piece in segment.pieces), *arranged.finals]
        stored = {piece.node for piece in pieces}
        read = loads(
            [*(v for segment in arranged.segments for v in segment.values), *(p.value for p in arranged.finals)]
        )
        loaded = sorted({one.node for load in read for one in (load, *load.id_loads()) if one.node is not None})
        head = self.needed(loaded, ())
        tail = self.needed((*self.program.outputs, *self.random), {*stored, *loaded})
        computed = (i for i in tail if self.nodes[i].kind not in VIEWS)
        read_by_tail = self.needed((ref for i in computed for ref in self.nodes[i].refs()), stored, True)
        dtypes = {i: self.dtype(i, unrounded=i in read_by_tail) for i in sorted(stored)}
        return Plan(
            self.program, arranged.columns, arranged.segments, arranged.finals, head, tuple(loaded), dtypes, tail, ()
        )

    def needed(self, roots: Iterable[int], given: Collection[int], with_given: bool = False) -> tuple[int, ...]:
        """The roots and what they are computed from, in order, going back no further than `given`."""
        found = set(roots)
        for i in reversed(range(len(self.nodes))):
            if i in found and i not in given:
                found.update(self.nodes[i].refs())
        return tuple(i for i in sorted(found) if self.nodes[i].kind != "input" and (with_given or i not in given))

    def dtype(self, index: int, unrounded: bool) -> torch.dtype:
        dtype = self.nodes[index].dtype
        assert dtype is not None
        return held(dtype) if unrounded else dtype

    def unfused(self, made: Plan) -> tuple[Unfused, ...]:
        """One entry for each call of the user's, however many ops PyTorch made of it."""
        calls: dict[tuple[str, Line | None], str | None] = {}
        for i in sorted({*made.head, *made.tail}):
            node = self.nodes[i]
            if not self.is_view(i):
                call = (node.name or node.kind, node.line)
                apart = (
                    "it does not depend on the product"
                    if i in self.program.outputs and i not in self.from_acc
                    else None
                )
                calls[call] = calls.get(call) or self.reason(i) or apart
        return tuple(Unfused(name, line, reason) for (name, line), reason in calls.items())

    def reason(self, index: int) -> str | None:
        """Why the node was refused, or else a view that it reads."""
        views = (ref for ref in self.nodes[index].refs() if self.is_view(ref))
        return self.reasons.get(index) or next(filter(None, map(self.reason, views)), None)

    def is_view(self, index: int) -> bool:
        """Whether PyTorch needs no kernel for the node. A 16-bit float would be rounded before its bits were shown."""
        node = self.nodes[index]
        if node.kind == "bitcast":
            return self.nodes[node.args[0].node].dtype not in HALF_DTYPES and not has_rule(node, self.program)
        return node.kind in VIEWS or node.op in (aten.view_as_real.default, aten.detach.default)

    def is_slight(self, index: int) -> bool:
        """Whether the node and all that it reads are far smaller than `acc`, as a loss for each row is."""
        sizes = (math.prod(self.nodes[i].shape) for i in (index, *self.nodes[index].refs()))
        return SLIGHT * max(sizes) <= math.prod(self.nodes[0].shape)
