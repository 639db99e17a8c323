"""An H100 on paper: kernels are chosen and written, but PyTorch does their arithmetic and a formula gives their times.

Nothing is compiled, so a test may try hundreds of configs.
"""

import contextlib
from unittest import mock

import torch

from gemmsmith import _call, _run, _target, _timing
from gemmsmith._backends import grouped, reference
from gemmsmith._backends.hopper import nvrtc
from gemmsmith._backends.triton import compiler
from gemmsmith._bounded import Bounded
from gemmsmith._ir import held
from gemmsmith._lowering.decoding import decoded
from gemmsmith._problem import is_grouped
from gemmsmith._tuner import online

H100 = _target.TARGETS["h100"]


class Card:
    def __init__(self):
        self.launched = []  # a config for each launch, with its back end and whether it has a product
        self.races = []  # the configs in each
        self.microseconds = lambda config: 100.0
        self.spoils = lambda config: False
        self.skips = lambda config: False

    def race(self, contenders, input_sets, *_):
        configs = {}
        for name, call in contenders.items():
            count = len(self.launched)
            call(input_sets[0])
            configs[name] = self.launched.pop() if len(self.launched) > count else {"backend": "torch"}
        self.races.append(list(configs.values()))
        return {name: self.microseconds(config) for name, config in configs.items()}


@contextlib.contextmanager
def without_compilers():
    with mock.patch.object(nvrtc, "version", lambda: None), mock.patch.object(compiler, "version", lambda: None):
        yield


@contextlib.contextmanager
def as_h100():
    card = Card()

    class KernelRunner(_run.KernelRunner):
        def __init__(self, work, prepared):
            self.plan, self.device, self.invariant = prepared.plan, work.device, work.settings.batch_invariant
            self.unfused, self.writes_out, self.codings = self.plan.unfused, False, work.settings.codings
            config = (prepared.choice or prepared.triton).kernels[0].source.config
            self.config = {"backend": prepared.backend, "product": bool(work.operands), **config}

        def bare(self, *_):
            return None

        def launch(self, operands, inputs, numbers, values, given):
            card.launched.append(self.config)
            program, found = self.plan.program, dict(values)
            if operands:
                operands = decoded(operands, self.codings)
                pairs = map(reference.product, operands[::2], operands[1::2])
                acc = grouped.product(reference.product, *operands) if is_grouped(operands) else sum(pairs)
                found[0] = acc.reshape(program.nodes[0].shape).to(held(program.nodes[0].dtype))
            needed = set(self.plan.stored)
            for i in reversed(range(len(program.nodes))):
                if i in needed and i not in found:
                    needed.update(program.nodes[i].refs())
            reference.evaluate(program, sorted(needed - set(found)), found, inputs, numbers, self.device, needed)
            for i, dtype in self.plan.stored.items():
                values[i] = given[i] if i in given else torch.empty(found[i].shape, dtype=dtype)
                if not card.skips(self.config):
                    values[i].copy_(found[i])
                if card.spoils(self.config):
                    values[i].view(-1)[-1] += 1

    real = _target.of_device
    with (
        without_compilers(),
        mock.patch.object(_target, "of_device", lambda device: H100 if device.type == "cpu" else real(device)),
        mock.patch.object(_call, "_ready", Bounded()),
        mock.patch.object(online, "_outcomes", Bounded()),
        mock.patch.object(_timing, "race", card.race),
        mock.patch.multiple(_run, _runners=Bounded(), KernelRunner=KernelRunner),
    ):
        yield card
