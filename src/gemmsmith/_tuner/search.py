"""Tunes one call: compiles candidates, checks them, races them, and keeps the default unless one clearly wins."""

from __future__ import annotations

import os
import threading
import warnings
from collections.abc import Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch

from gemmsmith import _target
from gemmsmith._prepare import Prepared, prepare
from gemmsmith._tables import lookup
from gemmsmith._tables.calls import Call
from gemmsmith._tables.key import Key
from gemmsmith._tables.table import Config
from gemmsmith._torch import no_autocast, unobserved
from gemmsmith._tuner import candidates
from gemmsmith._tuner.list_trial import ListTrial
from gemmsmith._tuner.trial import Runner, Trial, is_all_kernel

NOISE = 0.015  # a smaller gain is within what two races of one kernel differ by
RACE_SECONDS = 0.8
FINALISTS = 3

_one_at_a_time = threading.Lock()  # two searches would time each other


@dataclass(frozen=True)
class Outcome:
    config: Config
    microseconds: float
    default_microseconds: float
    timed: int  # how many configs

    def __str__(self) -> str:
        if self.microseconds == self.default_microseconds:
            return f"{self.microseconds:.1f} us; of {self.timed} configs, none clearly beats the default"
        return f"{self.microseconds:.1f} us against the default's {self.default_microseconds:.1f}; {self.timed} timed"


def search(call: Call, device: torch.device, among: Sequence[Config] = ()) -> Outcome | None:
    """None where there is nothing to race. With `among`, only those run, and the first is the default."""
    # A capture writes to tensors of the generator's, which a graph of the user's may have made in inference mode.
    with _one_at_a_time, unobserved(), torch.inference_mode(), no_autocast():
        work, target = call.work(), _target.of_device(device)
        default = lookup.fitted(work, target, among[0]) if among else prepare(work, target)
        plan = default.plan
        if plan is None or (default.backend == "torch" and not (among and is_all_kernel(plan))):
            return None
        field = _Field(call, default, device)
        if among:
            field.enter([config for config in among[1:] if config.backend != "torch" or is_all_kernel(plan)])
            return field.final(list(field.runners))

        pinned = dict(call.settings.config)
        field.enter(candidates.tiles(default, pinned))
        order = field.heat(list(field.runners))
        if varied := field.enter(candidates.variations([field.prepared[config] for config in order], pinned)):
            order = field.heat([*order[:FINALISTS], *varied])
        return field.final(order[:FINALISTS])


class _Field:
    """The configs that compiled and gave the right result."""

    def __init__(self, call: Call, default: Prepared, device: torch.device) -> None:
        self.work, self.target = call.work(), _target.of_device(device)
        kind: Any = ListTrial if call.members else Trial
        self.trial = kind(call, default, device)
        self.default = candidates.config_of(default)
        self.prepared = {self.default: default}
        self.runners: dict[Config, Runner] = {self.default: self.trial.load(default)}
        self.seen: set[Hashable] = {candidates.identity(default)}

    def enter(self, configs: Sequence[Config]) -> list[Config]:
        """Returns those that are new, each with all its fields."""
        entered = []
        pool = ThreadPoolExecutor(min(os.cpu_count() or 1, 32))  # the compilers release the GIL
        try:
            for prepared in pool.map(self._compiled, [config for config in configs if config not in self.prepared]):
                if prepared is None or (identity := candidates.identity(prepared)) in self.seen:
                    continue
                self.seen.add(identity)
                config, runner = candidates.config_of(prepared), self.trial.load(prepared)
                if config in self.prepared:
                    continue
                if self.trial.agrees(runner):
                    self.prepared[config], self.runners[config] = prepared, runner
                    entered.append(config)
                else:
                    message = f"{Key.of(self.work)}: {config} gives other results than the default, so it cannot win."
                    warnings.warn(message, RuntimeWarning, stacklevel=2)
        finally:
            pool.shutdown(cancel_futures=True)
        return entered

    def heat(self, configs: Sequence[Config]) -> list[Config]:
        """Fastest first."""
        return sorted(configs, key=self._race(configs).__getitem__)

    def final(self, configs: Sequence[Config]) -> Outcome:
        """A race of its own, since whatever won among many was partly lucky."""
        times = self._race([self.default, *configs])
        best = min(times, key=times.__getitem__)
        winner = best if times[best] < (1 - NOISE) * times[self.default] else self.default
        return Outcome(winner, times[winner], times[self.default], len(self.runners))

    def _race(self, configs: Sequence[Config]) -> dict[Config, float]:
        return dict(self.trial.race({config: self.runners[config] for config in configs}, RACE_SECONDS))

    def _compiled(self, config: Config) -> Prepared | None:
        try:
            return lookup.fitted(self.work, self.target, config)
        except ValueError:
            return None
