"""Prepares a call with the first config of its entries that fits, or else as the cost model would."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from gemmsmith._backends.hopper.rank import Ranking
from gemmsmith._backends.triton import compiler
from gemmsmith._backends.triton.rank import rank
from gemmsmith._epilogue.lines import user_line
from gemmsmith._prepare import Prepared, Work, backend_for, prepare
from gemmsmith._tables import scope
from gemmsmith._tables.key import Key
from gemmsmith._tables.table import FOREIGN, Config
from gemmsmith._target import Target

STALE = "it was tuned for other kernel source"


class Selection(NamedTuple):
    prepared: Prepared
    chosen_by: str
    account: tuple[str, ...] = ()  # for `explain`


def select(work: Work, target: Target) -> Selection:
    account: list[str] = []
    for _, prepared in fitting(work, target, account):
        return Selection(prepared, "table", tuple(account))
    prepared = prepare(work, target)
    is_pinned = work.settings.config and prepared.backend != "torch"
    return Selection(prepared, "config" if is_pinned else "heuristic", tuple(account))


def fitting(work: Work, target: Target, account: list[str]) -> Iterator[tuple[Config, Prepared]]:
    """The configs that fit, of the best entries that have any. What is passed over on the way goes in `account`."""
    if not target.runs_triton or (use := scope.in_force()) is None:
        return
    if work.settings.config:
        account.append("No table applies to a call that has a config.")
        return
    name, found = use.table._name, False
    for _, equals in itertools.groupby(use.table._serving(Key.of(work), target), lambda pair: pair[1].key.rank):
        for place, entry in equals:
            account.append(f"In {name}, entries[{place}] matches: {entry.key}.")
            for config in entry.configs:
                if use.check_hash and config.is_stale:
                    account.append(f"Passed over {config}: {STALE}.")
                    _warn_of_stale(use, place, entry.key, config)
                    continue
                try:
                    prepared = fitted(work, target, config)
                except ValueError as error:
                    account.append(f"Passed over {config}: {error}")
                else:
                    found = True
                    yield config, replace(prepared, why="the table names it") if config.backend else prepared
        if found:
            return


def fitted(work: Work, target: Target, config: Config) -> Prepared:
    """The call with `config` pinned. A `ValueError` says why it cannot be."""
    settings = work.settings
    if config.backend == FOREIGN:
        raise ValueError("no back end of ours stands for it.")
    if settings.backend and config.backend not in (None, settings.backend):
        raise ValueError(f"the call asks for backend={settings.backend!r}.")
    if config.backend == "triton" and work.device.type == "cuda" and compiler.version() is None:
        raise ValueError("Triton is not installed.")
    pinned = settings._replace(backend=config.backend or settings.backend, config=config.fields)
    prepared = prepare(work._replace(settings=pinned), target)
    if settings.batch_invariant and not _sums_as_usual(work, target, prepared):
        raise ValueError("it would sum in another order than other row counts do, and the call is batch-invariant.")
    return prepared


def _sums_as_usual(work: Work, target: Target, prepared: Prepared) -> bool:
    """Whether this is a kernel that the cost model could choose too. All of those give the same bits."""
    pinned = dict(work.settings.config)
    if prepared.backend != backend_for(work.settings.backend, prepared.problem, target)[0]:
        return False
    if prepared.triton:
        task = prepared.triton.task
        own = {name: value for name, value in pinned.items() if hasattr(prepared.triton.config, name)}
        usual = [replace(one.config, stages=1, persistent=False) for one in rank(task, own)]
        return replace(prepared.triton.config, stages=1, persistent=False) in usual
    if prepared.task and prepared.choice:
        chosen = prepared.choice.chosen.config
        if not work.operands:
            default = prepare(work, target).choice
            return default is not None and chosen == default.chosen.config
        return all(getattr(chosen, name) == value for name, value in Ranking(prepared.task, pinned).pinned.items())
    return True


def miss(work: Work, target: Target) -> list[str]:
    """If no entry of the table in force serves the call, what the nearest differs in."""
    if not target.runs_triton or (use := scope.in_force()) is None:
        return []
    if use.table._serving(call := Key.of(work), target):
        return []
    misses = [list(entry.key.differences(call, target)) for entry in use.table]
    lines = [f"No entry of {use.table._name} matches {call}."]
    if misses:
        entries = list(use.table)

        def distance(place: int) -> tuple[int, ...]:
            key = entries[place].key
            return key.op != call.op, len(misses[place]), min(abs(end - call.m[0]) for end in key.m)

        place = min(range(len(misses)), key=distance)
        fields = "; ".join(f"{field} (it has {mine}, the call {theirs})" for field, mine, theirs in misses[place])
        lines.append(f"The nearest, entries[{place}], differs in {fields}.")
    return lines


def _warn_of_stale(use: scope.Use, place: int, key: Key, config: Config) -> None:
    """A back end's configs go stale together, so one warning speaks for all."""
    if config.backend not in use.warned:
        message = (
            f"{use.table._name}: entries[{place}] ({key}) has a stale source hash: {STALE}. That config is skipped, "
            f"as is any other stale one for {config.backend}. Tune again, or pass check_hash=False to use_table."
        )
        line = user_line()
        warnings.warn_explicit(message, UserWarning, *((line.file, line.number) if line else ("<unknown>", 0)))
        use.warned.add(config.backend)
