"""All that a kernel must do, before any tile is chosen."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

from gemmsmith._backends.hopper.access import MATRICES, STEP_WIDTHS, Access, Path, Traffic, route
from gemmsmith._backends.hopper.operands import Operands, arrange
from gemmsmith._epilogue import scalar
from gemmsmith._epilogue.elements import Load
from gemmsmith._epilogue.plan import Plan
from gemmsmith._epilogue.reductions import Fold, folds
from gemmsmith._epilogue.segments import loads
from gemmsmith._problem import Layout, Problem
from gemmsmith._target import Target

WINDOWED = (*MATRICES, "BulkOutput", "ShiftedOutput", "ScatteredOutput")
# The instructions that it takes to move one element.
MOVING: dict[Path, float] = {
    "RowVector": 0.1,
    "ColumnVector": 0.3,
    "BulkMatrix": 1.3,
    "GatheredMatrix": 4,
    "Scattered": 12,
    "BulkOutput": 0.7,
    "ShiftedOutput": 8,
    "ScatteredOutput": 10,
    "CoarseOutput": 0.2,
}


@dataclass(frozen=True)
class Task:
    target: Target
    problem: Problem
    plan: Plan
    layouts: Mapping[int, Layout]  # of each node that is loaded or stored
    fast_math: bool
    batch_invariant: bool = False
    only_if: int | None = None  # a loaded node, one bool: where it is false, the first kernel ends at once

    @cached_property
    def operands(self) -> Operands:
        return arrange(self.problem, self.plan.columns)

    @cached_property
    def traffic(self) -> tuple[Traffic, ...]:
        joined = max(
            [
                math.lcm(16, *(fold.groups for fold in self.folds if not fold.ends_at)),
                *(fold.ends_at for fold in self.folds),
            ]
        )
        return route(self.problem, self.plan, self.layouts, joined)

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
    def widest_step(self) -> int:
        return min((access.widest_step for access in self.reads + self.writes), default=STEP_WIDTHS[0])

    @cached_property
    def arithmetic(self) -> list[tuple[float, float]]:
        """For each segment, the instructions that one group takes, and the special functions among them."""
        found = []
        for traffic in self.traffic:
            slots, special = scalar.cost(traffic.segment.values)
            for spread in traffic.segment.spreads:
                is_soft = self.plan.program.nodes[spread.node].args[1] == "logsumexp"
                slots, special = (
                    slots + len(spread.terms) * (5 if is_soft else 1),
                    special + len(spread.terms) * is_soft,
                )
            found.append(
                (slots + sum(MOVING[a.path] * len(a.members) for a in traffic.reads + traffic.writes), special)
            )
        return found

    @cached_property
    def instructions(self) -> float:
        return sum(slots for slots, _ in self.arithmetic)

    @cached_property
    def element_registers(self) -> float:
        """What the windows of one step take in a thread, for each of its elements."""
        moved = sum(
            access.group_bytes
            for access in self.reads + self.writes
            if access.path not in ("RowVector", "CoarseOutput")
        )
        return (
            moved / 4
            + sum(len(spread.terms) for segment in self.plan.segments for spread in segment.spreads)
            + len(self.folds)
        )

    @cached_property
    def live_values(self) -> int:
        return max(scalar.live(segment.values) for segment in self.plan.segments)

    def _mean(self, per_segment: Iterable[float]) -> float:
        """Over the groups of a row."""
        counts = (segment.count for segment in self.plan.segments)
        return sum(count * value for count, value in zip(counts, per_segment, strict=True)) / self.operands.groups

    @cached_property
    def mean_arithmetic(self) -> tuple[float, float]:
        return self._mean(slots for slots, _ in self.arithmetic), self._mean(special for _, special in self.arithmetic)

    @cached_property
    def windows(self) -> float:
        """How many times a step waits for shared memory."""
        others = ("ShiftedOutput", "ScatteredOutput", "GatheredMatrix")
        return self._mean(
            len(t.bulk_batches()) + sum(a.path in others for a in t.reads + t.writes) for t in self.traffic
        )

    @cached_property
    def group_bytes(self) -> float:
        """What the epilogue reads and writes for one group, vectors aside."""
        return self._mean(sum(a.group_bytes for a in t.reads + t.writes if a.path in WINDOWED) for t in self.traffic)

    @cached_property
    def least_bytes(self) -> float:
        """What must cross device memory."""
        nodes = self.plan.program.nodes
        tensors = sum(math.prod(nodes[i].shape) * layout.dtype.itemsize for i, layout in self.layouts.items())
        copies = (
            math.prod(n for n, s in zip(self.operands.batch, x.batch_strides, strict=True) if s)
            for x in self.operands.sides
        )
        return tensors + sum(2 * x.size * x.k * count for x, count in zip(self.operands.sides, copies, strict=True))
