"""Compiles the best kernel for a task that has registers enough."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from gemmsmith._backends.hopper import nvrtc, partials
from gemmsmith._backends.hopper.config import CHOICES, Config, check_fields, clusters, conflict, oriented, tile_groups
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
    return among(Ranking(task, pinned) if task.problem.pairs else None, task, pinned, partial(sources, task))


def among(
    ranking: Ranking | None, task: Task, pinned: Mapping[str, Any], write: Callable[[Candidate], Iterable[Source]]
) -> Choice:
    tried = []
    for candidate in _ever_leaner(ranking) if ranking else _pointwise(task, pinned):
        kernels = tuple(_compiled(source, task) for source in write(candidate))
        tiled = (kernel.binary for kernel in kernels if kernel.binary and kernel.source.config)
        faults = sum(binary.spill_bytes + len(binary.notes) for binary in tiled)
        tried.append((faults, candidate, kernels))
        if not faults:
            break
    _, chosen, kernels = min(tried, key=lambda attempt: attempt[0])
    spilled = tuple(attempt[1] for attempt in tried if attempt[1] is not chosen)
    return Choice(ranking, chosen, spilled, kernels, scratch(task, chosen))


def sources(task: Task, candidate: Candidate) -> Iterator[Source]:
    task = oriented(task, candidate.config)
    buffers = _buffers(task, candidate)
    yield (first := emit(task, candidate.config, candidate.staging, buffers))
    if task.plan.finals:
        yield emit_finish(task, buffers, first.arguments.tensors)


def scratch(task: Task, candidate: Candidate) -> tuple[int, ...]:
    task = oriented(task, candidate.config)
    config, sizes = candidate.config, [buffer.bytes for buffer in _buffers(task, candidate).values()]
    return (*sizes, workspace_bytes(config, schedule(config, task))) if needs_workspace(config, task) else tuple(sizes)


def _buffers(task: Task, candidate: Candidate) -> dict[int, partials.Buffer]:
    return partials.buffers(task, tile_groups(candidate.config, task), candidate.staging.step_groups)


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
        yield replace(candidate, staging=candidate.staging._replace(recomputes=True))
