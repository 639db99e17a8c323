"""A trial of a list: each member has the tensors of a trial of its own, and they share the launches."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from gemmsmith import _timing
from gemmsmith._list_run import ListRunner
from gemmsmith._prepare import Prepared, Work
from gemmsmith._run import KernelRunner
from gemmsmith._tables.calls import Call
from gemmsmith._tables.table import Config
from gemmsmith._tuner.trial import REST, Tensors, Trial, close, rotated, spoil


class ListTrial:
    def __init__(self, call: Call, default: Prepared, device: torch.device) -> None:
        pairs = enumerate(zip(call.members, default.members, strict=True))
        self.trials = {place: Trial(own, one, device) for place, (own, one) in pairs if one.choice or one.triton}
        self.work = Work.of_list([member._replace(device=device) for member in call.work().members])
        self.exact = [trial.exact for trial in self.trials.values()]
        fresh = [trial.exact._replace(outs=trial.new_outs()) for trial in self.trials.values()]
        self.expected = self._run(self.load(default), fresh)

    def load(self, prepared: Prepared) -> ListRunner:
        return ListRunner(self.work, prepared)

    def agrees(self, runner: ListRunner) -> bool:
        results = self._run(runner, self.exact)
        is_right = all(map(close, results, self.expected))
        for result in results if runner.launches else (out for own in self.exact for out in own.outs.values()):
            spoil(result)
        return is_right

    def race(self, runners: Mapping[Config, ListRunner], seconds: float) -> dict[Config, float]:
        calls = {config: functools.partial(self._run, runner) for config, runner in runners.items()}
        return _timing.race(calls, self._rotated, self.work.device, seconds, REST)

    @functools.cached_property
    def _rotated(self) -> list[list[Tensors]]:
        return rotated(list(self.trials.values()))

    def _run(self, runner: ListRunner, given: Sequence[Tensors]) -> list[Tensor]:
        results, tensors = [], {}
        for (place, trial), own in zip(self.trials.items(), given, strict=True):
            if isinstance(member := runner.members[place], KernelRunner):
                values = dict(own.head)
                tensors[place] = member.tensors(own.operands, own.inputs, values, own.outs)
                results += [values[i] for i in trial.plan.stored]
            else:
                results += trial.run(member, own)
        runner.launch(tensors, {place: trial.numbers for place, trial in self.trials.items()})
        return results
