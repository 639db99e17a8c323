"""What `explain` says of a choice of Hopper kernels."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from gemmsmith._backends.hopper.choose import Choice
from gemmsmith._backends.hopper.rank import Candidate
from gemmsmith._backends.hopper.task import Task

SHOWN_CANDIDATES = 6


PATHS = {
    "RowVector": "one value a row, staged in shared memory",
    "ColumnVector": "one value a column, staged in shared memory",
    "BulkMatrix": "loaded ahead into shared memory by the copy engine",
    "GatheredMatrix": "copied ahead into shared memory, row by row",
    "Scattered": "read element by element, which is slow",
    "BulkOutput": "stored by the copy engine",
    "ShiftedOutput": "stored by the threads in whole sectors, as its rows are not 16-byte aligned",
    "CoarseOutput": "stored once for each block that is reduced",
    "ScatteredOutput": "stored element by element, as its rows are not dense",
}


def summary(candidate: Candidate) -> str:
    config = candidate.config
    schedule = "ping-pong" if config.pingpong else "cooperative" if config.consumers > 1 else "one consumer"
    cluster = f"{config.cluster_m}x{config.cluster_n}"
    split = f", split {config.split_k}" if config.split_k > 1 else ""
    flipped = ", flipped" * config.flipped
    return f"{config.block_m}x{config.block_n} {schedule}, cluster {cluster}, {config.stages} stages{split}{flipped}"


def traffic(task: Task) -> Iterator[str]:
    for name, operand in zip("ABCD", task.operands.sides, strict=False):
        major = "K" if operand.k_major else "M" if name in "AC" else "N"
        copied = f", from a copy made at each call because {operand.copy.reason}" if operand.copy else ""
        yield f"Operand {name} is loaded {major}-major{copied}."
    moved = [(access.node, access.path) for access in task.reads + task.writes if access.node is not None]
    yield from dict.fromkeys(f"%{task.plan.origins[node]} is {PATHS[path]}." for node, path in moved)


def candidates(choice: Choice) -> list[str]:
    candidates = choice.candidates
    lines = [f"{'config':66}{'tiles':>8}{'waves':>7}{'estimate':>13}  bound by"]
    for one in candidates[:SHOWN_CANDIDATES]:
        lines.append(f"{summary(one):66}{one.tiles:8}{one.waves:7}{one.microseconds:10.1f} us  {one.bound}")
    if len(candidates) > SHOWN_CANDIDATES:
        lines.append(f"and {len(candidates) - SHOWN_CANDIDATES} slower ones")
    return lines


def selection(choice: Choice, pinned: Any, why: str | None) -> Iterator[str]:
    is_first = choice.candidates[0] in (choice.chosen, *choice.spilled)
    among = "of all" if is_first else "of the few that serve every row count"
    among += f" with config={dict(pinned)}" if pinned else ""
    yield f"Chosen: {summary(choice.chosen)}. {why or f'The cost model gives it the least time {among}.'}"
    for candidate in choice.spilled:
        yield f"Passed over, as it ran out of registers: {summary(candidate)}."
    yield f"config={choice.chosen.config.fields}"
    binary = choice.kernels[0].binary
    usage = f"{binary.spill_bytes} bytes spilled" if binary else "not compiled, as NVRTC is not installed"
    yield f"{choice.chosen.staging.shared_bytes} bytes of shared memory; {usage}."
    if choice.scratch:
        yield f"Each call allocates {sum(choice.scratch):,} bytes of scratch memory."
