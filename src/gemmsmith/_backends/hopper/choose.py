"""Ranks the configs that suit a task, and compiles the best one."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from gemmsmith._backends.hopper import nvrtc
from gemmsmith._backends.hopper.config import CHOICES, SHARED_BYTES, Config, Staging, conflict, stagings
from gemmsmith._backends.hopper.cost import Estimate, estimate
from gemmsmith._backends.hopper.emit import Source, emit
from gemmsmith._backends.hopper.task import Task

SEARCHED = ("block_m", "block_n", "pingpong", "cluster_m", "cluster_n")
USEFUL_STAGES = 8
MAX_COMPILES = 4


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
            or (isinstance(value, bool) and name not in ("pingpong", "upright"))
            or value not in allowed
        ):
            raise ValueError(f"config: {name}={value!r} is not possible. It must be {why}.")


def rank(task: Task, pinned: Mapping[str, Any]) -> list[Candidate]:
    check_fields(pinned)
    found, reasons = [], []
    for values in itertools.product(*([pinned[name]] if name in pinned else CHOICES[name][0] for name in SEARCHED)):
        config = Config(**{**pinned, **dict(zip(SEARCHED, values, strict=True))})
        if config.cluster > 2 and "cluster_n" not in pinned:
            continue
        if reason := conflict(config, task):
            reasons.append(reason)
        elif fitted := next(_with_stages(config, task, "stages" in pinned), None):
            found.append(Candidate(*fitted, estimate(*fitted, task)))
        else:
            reasons.insert(
                0, f"stages={config.stages} and the epilogue's buffers overflow {SHARED_BYTES} bytes of shared memory"
            )
    if not found:
        raise ValueError(f"config {dict(pinned)} fits no kernel: {reasons[0]}.")
    return sorted(found, key=lambda candidate: candidate.estimate.microseconds)


def _with_stages(config: Config, task: Task, pinned: bool) -> Iterator[tuple[Config, Staging]]:
    most = min(USEFUL_STAGES, SHARED_BYTES // config.stage_bytes)
    for stages in [config.stages] if pinned else range(most, 1, -1):
        deep = replace(config, stages=stages)
        for staging in stagings(deep, task):
            if pinned or stages <= 3 or staging.step_groups > 16 or config.block_n % 32:
                yield deep, staging


def choose(task: Task, pinned: Mapping[str, Any]) -> Choice:
    candidates = tuple(rank(task, pinned))
    tried: list[tuple[int, Candidate, Kernel]] = []
    for candidate in itertools.islice(_ever_leaner(candidates, task), MAX_COMPILES):
        kernel = _compiled(emit(task, candidate.config, candidate.staging))
        faults = kernel.binary.spill_bytes + len(kernel.binary.notes) if kernel.binary else 0
        tried.append((faults, candidate, kernel))
        if not faults:
            break
    _, chosen, kernel = min(tried, key=lambda attempt: attempt[0])
    return Choice(candidates, chosen, tuple(other for _, other, _ in tried if other is not chosen), (kernel,))


def _compiled(source: Source) -> Kernel:
    return Kernel(source, nvrtc.build(source.text) if nvrtc.version() else None)


def _ever_leaner(candidates: tuple[Candidate, ...], task: Task) -> Iterator[Candidate]:
    """The best candidate, then others that need fewer and fewer registers."""
    limit = math.inf
    for candidate in candidates:
        config = candidate.config
        if config.accumulators <= limit:
            yield candidate
            narrower = (other for other in stagings(config, task) if other.step_groups < candidate.staging.step_groups)
            if staging := next(narrower, None):
                yield replace(candidate, staging=staging)
            limit = config.accumulators - 32
