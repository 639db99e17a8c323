"""Chooses one config for the members of a list, and joins their kernels."""

from __future__ import annotations

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gemmsmith._backends.hopper import choose
from gemmsmith._backends.hopper.arguments import ListArguments
from gemmsmith._backends.hopper.config import check_fields
from gemmsmith._backends.hopper.cost import Estimates, Sizes
from gemmsmith._backends.hopper.emit import MAX_JOBS
from gemmsmith._backends.hopper.rank import WORTH_LEAVING, Candidate, Ranking, invariant
from gemmsmith._backends.hopper.source import Source
from gemmsmith._backends.hopper.task import Task

# Of one launch. The driver allows 32764, but they follow its own constants, and a load that is indexed past the
# first 32 KiB of all those wraps around.
PARAMETER_BYTES = 31 << 10
CAPACITIES = (4, 8)  # and the most that fit. A launch copies all of its argument, and each capacity is a kernel


class ListRanking(Ranking):
    """The first task stands for all in everything but time."""

    def __init__(self, tasks: Sequence[Task], pinned: Mapping[str, Any]) -> None:
        super().__init__(tasks[0], pinned)
        self.members = Counter(map(Sizes.of, tasks))
        self.sizes = self.sizes._replace(batches=len(tasks))

    def best(self) -> Candidate:
        listed, fastest = self._from_menu(), next(self.all())
        return fastest if fastest.microseconds * WORTH_LEAVING < listed.microseconds else listed

    def estimate(self, rows: Sequence[int] | None = None) -> Estimates:
        """The mean over the tiles of the time if all were like that one, and no less than any member's alone."""
        alone = {sizes: self.space.estimate(sizes, rows) for sizes in self.members}
        tiles: Any = sum(count * alone[sizes].tiles for sizes, count in self.members.items())
        time: Any = 0
        bounds: dict[str, Any] = defaultdict(int)
        for sizes, count in self.members.items():
            batches: Any = tiles / alone[sizes].tiles
            found = self.space.estimate(sizes._replace(batches=batches * (1 - 1e-9)), rows)  # never one wave more
            time = time + found.nanoseconds * count / batches
            for name, bound in found.bounds.items():
                bounds[name] = bounds[name] + bound * count / batches
        time = functools.reduce(np.maximum, (one.nanoseconds for one in alone.values()), time)
        return found._replace(nanoseconds=time, tiles=tiles, bounds=bounds)


def choose_all(tasks: Mapping[int, Task], pinned: Mapping[str, Any]) -> dict[int, choose.Choice]:
    """By each member's place in the list. Of those that share a config, the first has the kernels of all."""
    check_fields(pinned)
    kinds: dict[Hashable, dict[int, Task]] = defaultdict(dict)
    for place, task in tasks.items():
        timeless = replace(task.demand, slots=0, special=0, windows=0, read_bytes=0, written_bytes=0)
        kinds[timeless, tuple(invariant(task, pinned).items())][place] = task
    choices = {}
    for kind in kinds.values():
        ranking = ListRanking(list(kind.values()), pinned)
        choice = choose.among(ranking, ranking.task, pinned, functools.partial(_sources, kind))
        for place, task in kind.items():
            choices[place] = choice = replace(choice, scratch=choose.scratch(task, choice.chosen))
            choice = replace(choice, kernels=())
    return choices


def _sources(tasks: Mapping[int, Task], candidate: Candidate) -> Iterator[Source]:
    """The products' kernels, and then those that finish reductions."""
    each = {place: list(choose.sources(task, candidate)) for place, task in tasks.items()}
    room = next(iter(tasks.values())).target.multiprocessors
    for turn, most_blocks in enumerate((room - room % candidate.config.cluster, MAX_JOBS)):
        equal: dict[str, list[int]] = defaultdict(list)
        for place, sources in each.items():
            if turn < len(sources):
                equal[sources[turn].own_text].append(place)
        for places in equal.values():
            most = ListArguments.most(each[places[0]][turn].arguments, PARAMETER_BYTES)
            capacity = next(size for size in (*CAPACITIES, math.inf) if size >= len(places))
            for start in range(0, len(places), most):
                some = {place: each[place][turn] for place in places[start : start + most]}
                yield _joined(some, int(min(capacity, most)), most_blocks)


def _joined(sources: Mapping[int, Source], capacity: int, most_blocks: int) -> Source:
    first, top = next(iter(sources.values())), f"constexpr int CAPACITY = {capacity};\n"
    runs = [(member, run) for member, source in enumerate(sources.values()) for run in source.runs]
    runs.sort(key=lambda one: -one[1].work)
    if (jobs := sum(run.jobs for _, run in runs)) > MAX_JOBS:
        raise ValueError(f"This list has {jobs} tiles, and a kernel can count {MAX_JOBS}. Compute it in parts.")
    return replace(
        first,
        text=top + first.text,
        own_text=top + first.own_text,
        arguments=ListArguments([source.arguments for source in sources.values()], runs, capacity),
        blocks=min(jobs * first.cluster, most_blocks),
        members=tuple(sources),
    )
