"""What a task asks of any tile, whatever its sizes. Tasks with equal demands can share all reckoning about tiles."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from gemmsmith._backends.hopper.access import BULK_OUTPUTS, MATRICES, STEP_WIDTHS, Access, Path, Traffic
from gemmsmith._backends.hopper.feed import Feed
from gemmsmith._backends.hopper.operands import Operands
from gemmsmith._epilogue import scalar
from gemmsmith._epilogue.plan import Plan
from gemmsmith._epilogue.reductions import Fold
from gemmsmith._problem import Ragged

WINDOWED = (*MATRICES, *BULK_OUTPUTS, "ShiftedOutput", "ScatteredOutput")
# The instructions that it takes to move one element.
MOVING: dict[Path, float] = {
    "RowVector": 0.1,
    "ColumnVector": 0.3,
    "BulkMatrix": 1.3,
    "FlippedMatrix": 1.3,
    "GatheredMatrix": 4,
    "Scattered": 12,
    "BulkOutput": 0.7,
    "FlippedOutput": 0.7,
    "ShiftedOutput": 8,
    "ScatteredOutput": 10,
    "CoarseOutput": 0.2,
}


@dataclass(frozen=True)
class Demand:
    """Bytes and instructions are for one group of one row."""

    has_product: bool
    feed: Feed
    ragged: str | None  # the axis
    gathers: bool
    a_k_major: bool
    b_k_major: bool
    parts: int
    interleaved: bool
    repeating_run: int
    folds: tuple[Fold, ...]
    widest_step: int
    # Of shared memory.
    stored_bytes: tuple[tuple[int, ...], ...]  # of each batch of outputs that share a slot
    loaded_bytes: tuple[int, ...]
    ring_bytes: int
    row_vector_bytes: int
    column_vector_bytes: int
    # Of registers and code, over all segments.
    instructions: float
    element_registers: float  # what the windows of one step take in a thread, for each of its elements
    live_values: int
    # Of time, in the mean over the groups of a row.
    slots: float  # instructions
    special: float  # those of them that take the special-function unit
    windows: float  # how many times a step waits for shared memory
    read_bytes: float  # vectors aside
    written_bytes: float
    listed: bool = False  # it is a member of a list
    flipped: Demand | None = None  # what the transposed product asks, where a kernel can compute that instead

    @property
    def copies(self) -> bool:
        """Whether two warps copy what the copy engine cannot."""
        return self.gathers or any(self.feed.scale_bytes)

    @property
    def producer_registers(self) -> int:
        """For each thread of the warpgroup that loads. Every 16 more take 8 from each consumer's threads."""
        if self.gathers or (self.listed and self.feed.is_swapped and all(self.feed.scale_bytes)):
            return 56
        return 40 if self.ragged or self.listed or self.feed.kind != "plain" else 24


def demand(
    plan: Plan,
    operands: Operands,
    feed: Feed,
    ragged: Ragged | None,
    traffic: Sequence[Traffic],
    folds: Sequence[Fold],
    batch_invariant: bool,
) -> Demand:
    accesses = [access for one in traffic for access in one.reads + one.writes]
    terms = sum(len(spread.terms) for segment in plan.segments for spread in segment.spreads)
    arithmetic = [_arithmetic(plan, one) for one in traffic]

    def sizes(some: Iterable[Access], *paths: Path) -> tuple[int, ...]:
        return tuple(access.group_bytes for access in some if access.path in paths)

    def carried(path: Path) -> int:
        return sum(scalar.CARRIER[access.dtype].itemsize for access in accesses if access.path == path)

    def mean(per_segment: Iterable[float]) -> float:
        return sum(t.segment.count * value for t, value in zip(traffic, per_segment, strict=True)) / operands.groups

    slots = [sizes(batch, *BULK_OUTPUTS) for one in traffic for batch in one.bulk_batches()]
    waiting: tuple[Path, ...] = ("ShiftedOutput", "ScatteredOutput", "GatheredMatrix")
    # A step's width orders the terms of a reduction, and only the narrowest suits every layout and row count.
    is_ordered = batch_invariant and bool(terms or folds)
    return Demand(
        has_product=bool(operands.sides),
        feed=feed,
        ragged=ragged.axis if ragged else None,
        gathers=bool(ragged and ragged.source_rows),
        a_k_major=not operands.sides or operands.a.k_major,
        b_k_major=not operands.sides or operands.b.k_major,
        parts=plan.columns.parts,
        interleaved=operands.interleaved,
        repeating_run=operands.repeating_run,
        folds=tuple(folds),
        widest_step=STEP_WIDTHS[-1] if is_ordered else min([STEP_WIDTHS[0], *(a.widest_step for a in accesses)]),
        stored_bytes=(*slots, *((size,) for size in sizes(accesses, "ScatteredOutput"))),
        loaded_bytes=sizes(accesses, *MATRICES),
        ring_bytes=2 * sum(sizes(accesses, "ShiftedOutput")),
        row_vector_bytes=carried("RowVector"),
        column_vector_bytes=carried("ColumnVector"),
        instructions=sum(count for count, _ in arithmetic),
        element_registers=sum(sizes(accesses, *WINDOWED, "ColumnVector", "Scattered")) / 4 + terms + len(folds),
        live_values=max(scalar.live(segment.values) for segment in plan.segments),
        slots=mean(count for count, _ in arithmetic),
        special=mean(special for _, special in arithmetic),
        windows=mean(len(one.bulk_batches()) + len(sizes(one.reads + one.writes, *waiting)) for one in traffic),
        read_bytes=mean(sum(sizes(one.reads, *WINDOWED)) for one in traffic),
        written_bytes=mean(sum(sizes(one.writes, *WINDOWED)) for one in traffic),
    )


def _arithmetic(plan: Plan, traffic: Traffic) -> tuple[float, float]:
    """The instructions that one group of a segment takes, and the special functions among them."""
    count, special = scalar.cost(traffic.segment.values)
    for spread in traffic.segment.spreads:
        is_soft = plan.program.nodes[spread.node].args[1] == "logsumexp"
        count, special = count + len(spread.terms) * (5 if is_soft else 1), special + len(spread.terms) * is_soft
    return count + sum(MOVING[a.path] * len(a.members) for a in traffic.reads + traffic.writes), special
