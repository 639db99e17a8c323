"""Ranks the configs that suit a task, and compiles the best one."""

from __future__ import annotations

import itertools
import math
import statistics
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from gemmsmith._backends.hopper import nvrtc, partials
from gemmsmith._backends.hopper.config import CHOICES, Config, conflict, tile_groups
from gemmsmith._backends.hopper.cost import Estimate, band, estimate, floor
from gemmsmith._backends.hopper.emit import emit
from gemmsmith._backends.hopper.emit_finish import emit_finish
from gemmsmith._backends.hopper.schedule import schedule, workspace_bytes
from gemmsmith._backends.hopper.source import Source
from gemmsmith._backends.hopper.staging import SHARED_BYTES, Staging, registers, stagings
from gemmsmith._backends.hopper.task import Task

SEARCHED = ("block_m", "block_n", "pingpong", "cluster_m", "cluster_n")
USEFUL_STAGES = 8
POINTWISE_GROUPS, POINTWISE_STEP = 64, 32
LISTED = 1.3  # how much slower than the best a candidate may be, at the least, and still be estimated


@dataclass(frozen=True)
class Candidate:
    config: Config
    staging: Staging
    estimate: Estimate


@dataclass(frozen=True)
class Kernel:
    source: Source
    binary: nvrtc.Binary | None  # None where there is no compiler


@dataclass(frozen=True)
class Choice:
    candidates: tuple[Candidate, ...]  # fastest first
    chosen: Candidate
    spilled: tuple[Candidate, ...]  # tried first, and short of registers
    kernels: tuple[Kernel, ...]
    scratch: tuple[int, ...] = ()  # the bytes of each buffer that passes from one kernel to the next


def check_fields(pinned: Mapping[str, Any]) -> None:
    for name, value in pinned.items():
        if name not in CHOICES:
            raise ValueError(f"config has no field {name!r}. The fields are {', '.join(CHOICES)}.")
        allowed, why = CHOICES[name]
        if (
            not isinstance(value, int)
            or (isinstance(value, bool) and name not in ("pingpong", "split_all"))
            or value not in allowed
        ):
            raise ValueError(f"config: {name}={value!r} is not possible. It must be {why}.")


def rank(task: Task, pinned: Mapping[str, Any], slack: float = LISTED) -> list[Candidate]:
    check_fields(pinned)
    if not task.problem.pairs:
        return _pointwise(task)
    configs, reasons = [], []
    for values in itertools.product(*([pinned[name]] if name in pinned else CHOICES[name][0] for name in SEARCHED)):
        config = Config(**{**pinned, **dict(zip(SEARCHED, values, strict=True))})
        if reason := conflict(config, task):
            reasons.append(reason)
        else:
            configs.append((floor(config, task), len(configs), config))
    found: list[Candidate] = []
    best = math.inf
    for least, _, config in sorted(configs):
        if least > slack * best:
            break
        config = config if "band" in pinned else replace(config, band=band(config, task))
        if options := [Candidate(*way, estimate(*way, task)) for way in _ways(config, task, "stages" in pinned)]:
            found.append(min(options, key=_time))
            best = min(best, _time(found[-1]))
        else:
            reasons.append(
                f"stages={config.stages} and the epilogue's buffers overflow {SHARED_BYTES[config.resident]} bytes of shared memory"
            )
    if not found:
        # The reason that most combinations share lies in the pinned fields.
        raise ValueError(
            f"config {dict(pinned)} fits no kernel: {reasons[-1] if configs else statistics.mode(reasons)}."
        )
    return sorted(found, key=_time)


def _time(candidate: Candidate) -> float:
    return candidate.estimate.microseconds


def _ways(config: Config, task: Task, pinned: bool) -> Iterator[tuple[Config, Staging]]:
    """The deepest pipeline that leaves the epilogue room, and one that leaves it more."""
    most = min(USEFUL_STAGES, SHARED_BYTES[config.resident] // config.stage_bytes)
    fitting = 0
    for stages in [config.stages] if pinned else range(most, 1, -1):
        deep = replace(config, stages=stages)
        ways = [(deep, staging) for staging in itertools.islice(stagings(deep, task), 2)]
        yield from ways
        fitting += bool(ways)
        if fitting == 2:
            return


def _pointwise(task: Task) -> list[Candidate]:
    """Narrow tiles, so that several blocks share a multiprocessor."""
    found = []
    for width in sorted(CHOICES["block_n"][0], key=lambda width: (width < POINTWISE_GROUPS, width % 32, width)):
        config = Config(128, width, False, stages=0, band=1)
        if not conflict(config, task):
            ways = sorted(stagings(config, task), key=lambda staging: staging.step_groups > POINTWISE_STEP)
            found += [Candidate(config, staging, estimate(config, staging, task)) for staging in ways[:1]]
    return found[:1]


def choose(task: Task, pinned: Mapping[str, Any]) -> Choice:
    candidates = tuple(rank(task, pinned))
    tried = []
    for candidate in _ever_leaner(candidates[0], task, pinned):
        config, staging = candidate.config, candidate.staging
        buffers = partials.buffers(task, tile_groups(config, task), staging.step_groups)
        kernel = _compiled(emit(task, config, staging, buffers))
        faults = kernel.binary.spill_bytes + len(kernel.binary.notes) if kernel.binary else 0
        tried.append((faults, candidate, kernel, buffers))
        if not faults:
            break
    _, chosen, kernel, buffers = min(tried, key=lambda attempt: attempt[0])
    kernels: tuple[Kernel, ...] = (kernel,)
    if task.plan.finals:
        kernels += (_compiled(emit_finish(task, buffers, kernel.source.arguments.tensors)),)
    scratch = [buffer.bytes for buffer in buffers.values()]
    if chosen.config.split_k > 1:
        scratch.append(workspace_bytes(chosen.config, schedule(chosen.config, task)))
    spilled = tuple(attempt[1] for attempt in tried if attempt[1] is not chosen)
    return Choice(candidates, chosen, spilled, kernels, tuple(scratch))


def _compiled(source: Source) -> Kernel:
    return Kernel(source, nvrtc.build(source.text) if nvrtc.version() else None)


def _ever_leaner(candidate: Candidate, task: Task, pinned: Mapping[str, Any]) -> Iterator[Candidate]:
    """The best candidate, and after each the fastest that needs clearly fewer registers."""
    yield candidate
    others = [
        Candidate(other.config, staging, estimate(other.config, staging, task))
        for other in rank(task, pinned, math.inf)
        for staging in stagings(other.config, task)
    ]
    needed = registers(candidate.config, task, candidate.staging)
    least = min(registers(other.config, task, other.staging) for other in others)
    for saving in (8, 40, 80):
        if needed <= least:
            return
        limit = max(needed - saving, least)
        leaner = min((other for other in others if registers(other.config, task, other.staging) <= limit), key=_time)
        needed = registers(leaner.config, task, leaner.staging)
        yield leaner
