"""Gives the members of a list the same ways to memory, so that their sources are equal and one kernel serves all.

A lone row makes a vector of what is a matrix in the others, and an odd width keeps an output from the copy engine.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace

from gemmsmith._backends.hopper.access import Access, Path, Traffic, fitted
from gemmsmith._backends.hopper.task import Member, Task
from gemmsmith._epilogue.segments import loads

Place = tuple[int, bool, tuple[int, ...]]  # the segment, whether it is written, and which of its loads or pieces
# From the fastest to the one that serves any layout.
READS: tuple[Path, ...] = ("ColumnVector", "BulkMatrix", "GatheredMatrix", "Scattered")
WRITES: tuple[Path, ...] = ("ShiftedOutput", "ScatteredOutput")


def alike(tasks: Sequence[Task]) -> list[Task]:
    """The same tasks, as members of one list."""
    orders = _usual_order(tasks, 0), _usual_order(tasks, 1)
    members = []
    kinds: dict[Hashable, list[int]] = defaultdict(list)
    accesses = list(map(_accesses, tasks))
    for place, task in enumerate(tasks):
        # A transposing copy of a whole matrix would cost more than a launch of its own.
        a, b = (
            order if x.copy or min(x.size, x.k) == 1 else None
            for x, order in zip(task.operands.sides, orders, strict=True)
        )
        members.append(Member((a, b)))
        kinds[frozenset(accesses[place])].append(place)
    for places in kinds.values():
        joined = {at: _joined([(tasks[i], accesses[i][at]) for i in places], at) for at in accesses[places[0]]}
        for turn, i in enumerate(places):
            members[i] = replace(members[i], traffic=_traffic(tasks[i], {at: one[turn] for at, one in joined.items()}))
    return [replace(task, member=member) for task, member in zip(tasks, members, strict=True)]


def _usual_order(tasks: Sequence[Task], side: int) -> bool:
    """Whether most elements of that operand are K-major."""
    elements = Counter[bool]()
    for x in (task.operands.sides[side] for task in tasks):
        elements[x.k_major] += x.size * x.k * (min(x.size, x.k) > 1)
    return max(elements, key=elements.__getitem__)


def _accesses(task: Task) -> dict[Place, Access]:
    found: dict[Place, Access] = {}
    for number, traffic in enumerate(task.traffic):
        read, written = loads(traffic.segment.values), traffic.segment.pieces
        found |= {(number, False, tuple(map(read.index, one.members))): one for one in traffic.reads}  # type: ignore[arg-type]
        found |= {(number, True, tuple(map(written.index, one.members))): one for one in traffic.writes}
    return found


def _joined(given: Sequence[tuple[Task, Access]], at: Place) -> list[Access]:
    """One access of each member, all by the fastest path that each can take."""
    accesses = [access for _, access in given]
    for path in (WRITES if at[1] else READS) if len({access.path for access in accesses}) > 1 else ():
        taken = [fitted(one, path, task.problem, task.plan.segments[at[0]], task.layouts) for task, one in given]
        if all(taken):
            accesses = list(filter(None, taken))
            break
    step, uneven = min(one.widest_step for one in accesses), any(one.is_uneven for one in accesses)
    return [replace(one, widest_step=step, as_if_uneven=uneven) for one in accesses]


def _traffic(task: Task, accesses: dict[Place, Access]) -> tuple[Traffic, ...]:
    def some(*start: int) -> tuple[Access, ...]:
        return tuple(accesses[at] for at in sorted(accesses) if at[:2] == start)

    return tuple(Traffic(one, some(i, False), some(i, True)) for i, one in enumerate(task.plan.segments))
