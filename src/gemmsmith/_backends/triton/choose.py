"""Compiles the best config for a task, or a leaner one if the compiler finds it too large for the card."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from gemmsmith._backends.triton import compiler
from gemmsmith._backends.triton.config import Config, conflict
from gemmsmith._backends.triton.emit import emit
from gemmsmith._backends.triton.rank import Candidate, rank
from gemmsmith._backends.triton.source import Source
from gemmsmith._backends.triton.task import Task
from gemmsmith._target import Target

ATTEMPTS = 3  # at a kernel that does not spill; each costs seconds
REGISTER_FILE, RESERVED_SHARED_BYTES = 65536, 1024


@dataclass(frozen=True)
class Kernel:
    source: Source
    binary: compiler.Binary | None  # None where there is no compiler


@dataclass(frozen=True)
class Choice:
    task: Task
    pinned: Mapping[str, Any]
    candidates: tuple[Candidate, ...]  # fastest first
    config: Config
    passed_over: tuple[tuple[Config, str], ...]  # each with why
    kernels: tuple[Kernel, ...]
    scratch: tuple[int, ...]  # the bytes of each buffer that passes from one kernel to the next


def choose(task: Task, pinned: Mapping[str, Any]) -> Choice:
    return among(tuple(rank(task, pinned)), task, pinned, functools.partial(emit, task))


def among(
    candidates: tuple[Candidate, ...],
    task: Task,
    pinned: Mapping[str, Any],
    write: Callable[[Config], tuple[list[Source], tuple[int, ...]]],
) -> Choice:
    target = task.target
    refused: list[tuple[Config, str]] = []
    fitting: list[tuple[int, Choice]] = []
    for tile in _ever_leaner(candidates, task, pinned):
        for config in _ever_shallower(tile, task, pinned):
            if _pipeline_bytes(config, task) > target.shared_bytes:
                refused.append((config, f"its stages overflow {target.shared_bytes} bytes of shared memory"))
                continue
            sources, scratch = write(config)
            kernels = tuple(_compiled(source, target) for source in sources)
            binaries = [kernel.binary for kernel in kernels if kernel.binary]
            if (shared := max((binary.shared_bytes for binary in binaries), default=0)) > target.shared_bytes:
                refused.append(
                    (config, f"it takes {shared} bytes of shared memory, and there are {target.shared_bytes}")
                )
                continue
            spilled = max((binary.spill_bytes for binary in binaries), default=0)
            fitting.append((spilled, Choice(task, pinned, candidates, config, (), kernels, scratch)))
            if not spilled or len(fitting) == ATTEMPTS:
                return _least_spilled(fitting, refused)
            break
    if fitting:
        return _least_spilled(fitting, refused)
    config, why = refused[-1]
    fields = f"block_m={config.block_m}, block_n={config.block_n}, block_k={config.block_k} and stages={config.stages}"
    raise ValueError(f"config {dict(pinned)} fits no kernel on {target.name}: with {fields}, {why}.")


def _least_spilled(fitting: Sequence[tuple[int, Choice]], refused: Sequence[tuple[Config, str]]) -> Choice:
    _, best = min(fitting, key=lambda attempt: attempt[0])
    spilled = [(other.config, f"it spills {count} bytes") for count, other in fitting if other is not best]
    return replace(best, passed_over=(*refused, *spilled))


def _pipeline_bytes(config: Config, task: Task) -> int:
    """The least that the stages can take, which saves compiling what cannot fit."""
    if not task.problem.pairs:
        return 0
    return max(1, config.stages - 1) * task.stage_bytes(config.block_m, config.block_n, config.block_k)


def _ever_leaner(candidates: Sequence[Candidate], task: Task, pinned: Mapping[str, Any]) -> Iterator[Config]:
    """The best config, the same with narrower slices, which take fewer registers, and then the others."""
    best = candidates[0].config
    yield best
    narrower = replace(best, slices=2 * best.slices)
    if task.problem.pairs and "slices" not in pinned and not task.batch_invariant and not conflict(narrower, task):
        yield narrower
    yield from (candidate.config for candidate in candidates[1:])


def _ever_shallower(config: Config, task: Task, pinned: Mapping[str, Any]) -> Iterator[Config]:
    """The config, and then others of the same tile that take less shared memory."""
    yield config
    while config.stages > 3 and "stages" not in pinned:
        yield (config := replace(config, stages=config.stages - 1))
    if config.persistent and "persistent" not in pinned:  # the epilogue can then reuse the stages' memory
        yield (config := replace(config, persistent=False))
    if config.stages > 2 and "stages" not in pinned:
        yield (config := replace(config, stages=2))
    while "block_k" not in pinned and config.block_k > 16 and not task.batch_invariant:
        if not conflict(config := replace(config, block_k=config.block_k // 2), task):
            yield config


def _compiled(source: Source, target: Target) -> Kernel:
    binary = compiler.build(source, target) if compiler.version() else None
    if source.config.get("persistent"):
        resident = 1
        if binary:
            by_memory = (target.shared_bytes + RESERVED_SHARED_BYTES) // (binary.shared_bytes + RESERVED_SHARED_BYTES)
            resident = max(1, min(by_memory, REGISTER_FILE // (binary.registers * source.warps * target.lanes)))
        source = replace(source, grid=(min(source.grid[0], resident * target.multiprocessors), 1))
    return Kernel(source, binary)
