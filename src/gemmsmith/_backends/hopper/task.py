"""All that a kernel must do, before any tile is chosen."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from gemmsmith._backends.hopper.access import Access, Path, Traffic, route
from gemmsmith._backends.hopper.demand import Demand, demand
from gemmsmith._backends.hopper.feed import Feed, feed
from gemmsmith._backends.hopper.flip import Flip, flip
from gemmsmith._backends.hopper.operands import Operands, arrange
from gemmsmith._epilogue.elements import Load
from gemmsmith._epilogue.plan import Plan
from gemmsmith._epilogue.reductions import Fold, folds
from gemmsmith._epilogue.segments import loads
from gemmsmith._problem import Layout, Problem
from gemmsmith._target import Target


@dataclass(frozen=True)
class Member:
    """What a member of a list does as the others do, though another way might suit it better."""

    k_major: tuple[bool | None, bool | None]  # of A and of B. None leaves it as it is
    traffic: tuple[Traffic, ...] = ()


@dataclass(frozen=True)
class Task:
    target: Target
    problem: Problem
    plan: Plan
    layouts: Mapping[int, Layout]  # of each node that is loaded or stored
    fast_math: bool
    batch_invariant: bool = False
    only_if: int | None = None  # a loaded node, one bool: where it is false, the first kernel ends at once
    member: Member | None = None
    flip: Flip | None = None  # if this is the transpose of the caller's product

    @cached_property
    def feed(self) -> Feed:
        return feed(self.problem, self.plan.columns, self.fast_math)

    @cached_property
    def operands(self) -> Operands:
        if self.flip:
            return self.flip.operands
        return arrange(self.problem, self.plan.columns, *(self.member.k_major if self.member else ()))

    @cached_property
    def traffic(self) -> tuple[Traffic, ...]:
        if given := self.member or self.flip:
            return given.traffic
        joined = max(
            [
                math.lcm(16, *(fold.groups for fold in self.folds if not fold.ends_at)),
                *(fold.ends_at for fold in self.folds),
            ]
        )
        return route(self.problem, self.plan, self.layouts, joined)

    @cached_property
    def flipped(self) -> Task | None:
        if self.member or self.flip or self.batch_invariant or self.folds or self.feed != Feed():
            return None
        found = flip(self.problem, self.operands, self.traffic)
        return found and replace(self, problem=replace(self.problem, m=self.problem.n, n=self.problem.m), flip=found)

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
        """In lines of A, of 128 bytes. A stage holds one, unless B is decoded."""
        return sum(math.ceil(pair.k / self.feed.terms) for pair in self.problem.pairs)

    @property
    def needs_fixed_width(self) -> bool:
        """A tile's width orders the terms of a reduction that spans tiles. It must then not follow the demand's bytes,
        which differ for a lone row: its captures are vectors."""
        return self.batch_invariant and any(segment.spreads for segment in self.plan.segments)

    @cached_property
    def in_place(self) -> set[tuple[int, int]]:
        """The stored nodes and input slots that may be one tensor: each element is read by the warp that stores it."""
        plan, nodes = self.plan, self.plan.program.nodes
        if plan.head:
            return set()
        pairs = {(node, i) for node in plan.stored for i in plan.loaded}
        for traffic in self.traffic:
            for read in traffic.reads:
                same = [w for w in traffic.writes if (w.address, w.group_bytes) == (read.address, read.group_bytes)]
                safe = {w.node for w in same if w.path != "CoarseOutput" and not read.lookup}
                ids = [load.node for load in read.members[0].id_loads()] if isinstance(read.members[0], Load) else []
                pairs -= {(node, i) for node in plan.stored if node not in safe for i in (read.node, *ids)}
        late = {one.node for load in loads(piece.value for piece in plan.finals) for one in (load, *load.id_loads())}
        return {(node, nodes[i].args[0]) for node, i in pairs if i not in late}

    @cached_property
    def folds(self) -> list[Fold]:
        values = folds(value for segment in self.plan.segments for value in segment.values)
        return [value.source for value in values if isinstance(value.source, Fold)]

    @cached_property
    def demand(self) -> Demand:
        product = self.operands, self.feed, self.problem.ragged
        own = demand(self.plan, *product, self.traffic, self.folds, self.batch_invariant)
        return replace(own, listed=bool(self.member), flipped=self.flipped.demand if self.flipped else None)
