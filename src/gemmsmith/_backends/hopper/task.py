"""All that a kernel must do, before any tile is chosen."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from gemmsmith._backends.hopper.access import Access, Path, Traffic, route
from gemmsmith._backends.hopper.operands import Operands, arrange
from gemmsmith._epilogue import scalar
from gemmsmith._epilogue.plan import Plan
from gemmsmith._problem import Layout, Problem
from gemmsmith._target import Target


@dataclass(frozen=True)
class Task:
    target: Target
    problem: Problem
    plan: Plan
    layouts: Mapping[int, Layout]  # of each node that is loaded or stored
    fast_math: bool

    @cached_property
    def operands(self) -> Operands:
        return arrange(self.problem, self.plan.columns)

    @cached_property
    def traffic(self) -> tuple[Traffic, ...]:
        return route(self.problem, self.plan, self.layouts)

    @cached_property
    def reads(self) -> list[Access]:
        return [access for traffic in self.traffic for access in traffic.reads]

    @cached_property
    def writes(self) -> list[Access]:
        return [access for traffic in self.traffic for access in traffic.writes]

    def by_path(self, *paths: Path) -> list[Access]:
        return [access for access in self.reads + self.writes if access.path in paths]

    @property
    def depth(self) -> int:
        """In stages."""
        return sum(math.ceil(pair.k / 64) for pair in self.problem.pairs)

    @cached_property
    def in_place(self) -> set[tuple[int, int]]:
        """The stored nodes and input slots that may be one tensor: each element is read by the warp that stores it."""
        plan, nodes = self.plan, self.plan.program.nodes
        if plan.head:
            return set()
        pairs = {(node, nodes[i].args[0]) for node in plan.stored for i in plan.loaded}
        for traffic in self.traffic:
            for read in traffic.reads:
                same = {
                    w.node for w in traffic.writes if (w.address, w.group_bytes) == (read.address, read.group_bytes)
                }
                for source in (read.node, read.lookup.ids.node) if read.lookup else (read.node,):
                    pairs -= {(node, nodes[source].args[0]) for node in plan.stored if read.lookup or node not in same}
        return pairs

    @cached_property
    def arithmetic(self) -> list[tuple[float, float]]:
        """For each segment, the instructions that one group takes, and the special functions among them."""
        return [scalar.cost(piece.value for piece in segment.pieces) for segment in self.plan.segments]

    @cached_property
    def live_values(self) -> int:
        return max(scalar.live(piece.value for piece in segment.pieces) for segment in self.plan.segments)
