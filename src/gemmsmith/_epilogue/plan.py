"""Decides which part of a program the kernel computes, and which is left to PyTorch, and why."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch

from gemmsmith._epilogue.columns import NO_PATTERN, ColumnMap, Cutter, Piece
from gemmsmith._epilogue.elements import Elements, Load, Unfusable, has_rule, value_operands
from gemmsmith._epilogue.scalar import walk
from gemmsmith._ir import VIEWS, Line, Program, held
from gemmsmith._problem import Layout, Problem, contiguous_strides

NO_RULE = "no kernel computes it"


@dataclass(frozen=True)
class Unfused:
    """An operation left to PyTorch."""

    name: str
    line: Line | None
    reason: str | None  # None where it merely follows, or feeds, another such operation


@dataclass(frozen=True)
class Segment:
    """The pieces that are computed from groups `first` to `first + count`."""

    first: int
    count: int
    pieces: tuple[Piece, ...]

    def loads(self) -> list[Load]:
        return [value.source for value in walk(p.value for p in self.pieces) if isinstance(value.source, Load)]


@dataclass(frozen=True)
class Plan:
    """PyTorch computes the head, the kernel the stored values, and PyTorch the tail. Both ends are usually empty."""

    program: Program
    columns: ColumnMap
    segments: tuple[Segment, ...]
    head: tuple[int, ...]
    loaded: tuple[int, ...]  # inputs, and values of the head
    stored: Mapping[int, torch.dtype]
    tail: tuple[int, ...]
    unfused: tuple[Unfused, ...]
    numbers: tuple[float, ...] = ()  # they follow the trace's


def plan(program: Program, problem: Problem, inputs: Sequence[Layout]) -> Plan:
    """Plans a program whose `acc` is not empty."""
    return _Planner(program, problem.n, inputs).plan()


class _Planner:
    def __init__(self, program: Program, columns: int, inputs: Sequence[Layout]) -> None:
        self.program, self.nodes, self.columns = program, program.nodes, columns
        self.memory = {i: inputs[node.args[0]] for i, node in enumerate(self.nodes) if node.kind == "input"}
        self.reasons: dict[int, str] = {}
        self.from_acc = {0}
        for i, node in enumerate(self.nodes):
            if not self.from_acc.isdisjoint(node.refs()):
                self.from_acc.add(i)
            if not has_rule(node, program):
                self.refuse(i, NO_RULE)

    def refuse(self, index: int, reason: str) -> None:
        """What does not depend on `acc` can run first, and then the kernel loads it like a capture."""
        self.reasons[index] = reason
        node = self.nodes[index]
        if index not in self.from_acc and node.dtype is not None:
            self.memory[index] = Layout(held(node.dtype), contiguous_strides(node.shape))

    def plan(self) -> Plan:
        while not (fitted := self.attempt()):
            pass
        columns, pieces = fitted
        spans: dict[tuple[int, int], list[Piece]] = {}
        for piece in pieces:
            spans.setdefault((piece.first_group(columns) or 0, piece.count), []).append(piece)
        segments = tuple(Segment(*span, tuple(members)) for span, members in spans.items())

        stored = {piece.node for piece in pieces}
        loads = [load for segment in segments for load in segment.loads()]
        loads += [load.lookup.ids for load in loads if load.lookup]
        loaded = tuple(sorted({load.node for load in loads}))
        head = self.needed(loaded, set())
        tail = self.needed(self.program.outputs, stored)
        computed = [i for i in sorted({*head, *tail}) if self.nodes[i].kind not in VIEWS]
        read_by_tail = self.needed((ref for i in computed if i in tail for ref in self.nodes[i].refs()), stored, True)
        dtypes = {i: self.dtype(i, unrounded=i in read_by_tail) for i in sorted(stored)}
        return Plan(self.program, columns, segments, head, loaded, dtypes, tail, self.unfused(computed))

    def attempt(self) -> tuple[ColumnMap, list[Piece]] | None:
        """The pieces of the last values that the kernel can compute, or None after refusing one more node."""
        cutter = Cutter(
            Elements(self.program, self.memory), math.prod(self.nodes[0].shape) // self.columns, self.columns
        )
        wanted: dict[int, list[Piece]] = {}
        for index in self.frontier():
            try:
                wanted[index] = cutter.pieces(index)
            except Unfusable as unfusable:
                self.refuse(index if unfusable.node is None else unfusable.node, unfusable.reason)
                return None

        misfits = []
        for columns in cutter.maps([piece for pieces in wanted.values() for piece in pieces]):
            fitted, failed = [], []
            for index, pieces in wanted.items():
                try:
                    fitted += [part for piece in pieces for part in cutter.fit(piece, columns)]
                except Unfusable:
                    failed.append(index)
            if not failed:
                return columns, fitted
            if 0 not in failed:
                misfits.append(failed)
        self.refuse(min(misfits, key=len)[-1], NO_PATTERN)
        return None

    def frontier(self) -> list[int]:
        """The values made from `acc` that are outputs, or are read by what the kernel cannot compute."""
        late: set[int] = set()
        for i in sorted(self.from_acc):
            if i in self.reasons or not late.isdisjoint(value_operands(self.nodes[i], self.program)):
                late.add(i)
        early = self.from_acc - late
        return [i for i in self.needed(self.program.outputs, early, True) if i in early]

    def needed(self, roots: Iterable[int], given: set[int], with_given: bool = False) -> tuple[int, ...]:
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

    def unfused(self, computed: Sequence[int]) -> tuple[Unfused, ...]:
        """One entry for each call of the user's, however many ops PyTorch made of it."""
        calls: dict[tuple[str, Line | None], str | None] = {}
        for i in computed:
            node = self.nodes[i]
            call = (node.name or node.kind, node.line)
            calls[call] = calls.get(call) or self.reason(i)
        return tuple(Unfused(name, line, reason) for (name, line), reason in calls.items())

    def reason(self, index: int) -> str | None:
        """Why the node was refused, or else a view that it reads."""
        views = (ref for ref in self.nodes[index].refs() if self.nodes[ref].kind in VIEWS)
        return self.reasons.get(index) or next(filter(None, map(self.reason, views)), None)
