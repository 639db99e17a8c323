"""Compiles the best kernel for a task that has registers enough."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from gemmsmith._backends.hopper import nvrtc, partials
from gemmsmith._backends.hopper.config import CHOICES, Config, check_fields, clusters, conflict, tile_groups
from gemmsmith._backends.hopper.cost import LAUNCH
from gemmsmith._backends.hopper.emit import emit
from gemmsmith._backends.hopper.emit_finish import emit_finish
from gemmsmith._backends.hopper.rank import Candidate, Ranking
from gemmsmith._backends.hopper.schedule import needs_workspace, schedule, workspace_bytes
from gemmsmith._backends.hopper.source import Source
from gemmsmith._backends.hopper.staging import registers, stagings
from gemmsmith._backends.hopper.task import Task


@dataclass(frozen=True)
class Kernel:
    source: Source
    binary: nvrtc.Binary | None  # None where there is no compiler


@dataclass(frozen=True)
class Choice:
    ranking: Ranking | None  # None where there is no product
    chosen: Candidate
    spilled: tuple[Candidate, ...]  # tried first, and short of registers
    kernels: tuple[Kernel, ...]
    scratch: tuple[int, ...]  # the bytes of each buffer that passes between kernels, or between blocks

    @cached_property
    def candidates(self) -> list[Candidate]:
        """Fastest first."""
        return list(self.ranking.all()) if self.ranking else [self.chosen]


def choose(task: Task, pinned: Mapping[str, Any]) -> Choice:
    check_fields(pinned)
    ranking = Ranking(task, pinned) if task.problem.pairs else None
    tried = []
    for candidate in _ever_leaner(ranking) if ranking else _pointwise(task, pinned):
        config, staging = candidate.config, candidate.staging
        buffers = partials.buffers(task, tile_groups(config, task), staging.step_groups)
        kernel = _compiled(emit(task, config, staging, buffers), task)
        faults = kernel.binary.spill_bytes + len(kernel.binary.notes) if kernel.binary else 0
        tried.append((faults, candidate, kernel, buffers))
        if not faults:
            break
    _, chosen, kernel, buffers = min(tried, key=lambda attempt: attempt[0])
    kernels = [kernel]
    if task.plan.finals:
        kernels.append(_compiled(emit_finish(task, buffers, kernel.source.arguments.tensors), task))
    scratch = [buffer.bytes for buffer in buffers.values()]
    if needs_workspace(chosen.config, task):
        scratch.append(workspace_bytes(chosen.config, schedule(chosen.config, task)))
    spilled = tuple(attempt[1] for attempt in tried if attempt[1] is not chosen)
    return Choice(ranking, chosen, spilled, tuple(kernels), tuple(scratch))


def _compiled(source: Source, task: Task) -> Kernel:
    """Which operations a compiler joins may differ from tile to tile, so under batch invariance it joins none."""
    return Kernel(source, nvrtc.build(source.text, contract=not task.batch_invariant) if nvrtc.version() else None)


def _pointwise(task: Task, pinned: Mapping[str, Any]) -> Iterator[Candidate]:
    """One tile, with ever narrower steps."""
    demand = task.demand
    moved = demand.read_bytes + demand.written_bytes
    # Narrow tiles let several blocks share a multiprocessor. But device memory serves many tensors at once 15% faster
    # in long runs of each.
    is_wide = moved >= 8 and task.problem.n >= 2048 and not task.needs_fixed_width
    groups, step = (256, 64) if is_wide else (64, 32)
    microseconds = (LAUNCH + task.problem.m * task.problem.n * moved / task.target.bytes_per_ns) / 1e3
    widths = [pinned["block_n"]] if "block_n" in pinned else CHOICES["block_n"][0]
    for width in sorted(widths, key=lambda width: (width < groups, width % 32, abs(width - groups))):
        config = Config(128, width, False, stages=0, band=1)
        if ways := [] if conflict(config, demand) else [s for s in stagings(config, demand) if s.step_groups <= step]:
            tiles = math.prod(clusters(config, task))
            waves = math.ceil(tiles / task.target.multiprocessors)
            yield from (Candidate(config, staging, microseconds, tiles, waves, "device memory") for staging in ways)
            return
    raise ValueError(f"config {dict(pinned)} fits no kernel without a product.")


def _ever_leaner(ranking: Ranking) -> Iterator[Candidate]:
    """The best candidate, after each the fastest that needs clearly fewer registers, and last one that recomputes."""
    yield (candidate := ranking.best())
    demand, least = ranking.task.demand, ranking.space.kernels.registers.min()
    for saving in (8, 40, 80):
        if (needed := registers(candidate.config, demand, candidate.staging)) > least:
            yield (candidate := next(ranking.all(max(needed - saving, least))))
    if demand.folds:
        yield replace(candidate, staging=replace(candidate.staging, recomputes=True))
