"""Runs the steps of a layer. Each is made ready at its first call, for tensors laid out as they are then."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from gemmsmith import _run, _target, _warn
from gemmsmith._backends.hopper import nvrtc
from gemmsmith._backends.hopper.choose import Kernel
from gemmsmith._bounded import Bounded
from gemmsmith._call import multiplier
from gemmsmith._formats import Format
from gemmsmith._moe.programs import Traced
from gemmsmith._prepare import Settings, Work
from gemmsmith._product_gradients import Multiply
from gemmsmith._quantized import convert
from gemmsmith._quantized.tensor import QuantizedTensor, wrap
from gemmsmith._request import Options
from gemmsmith._tables import scope
from gemmsmith._tuner import online

MAX_STAMPS = 4  # a backward may run under another table than its forward did

Run = Callable[[Sequence[Tensor], Sequence[Tensor]], list[Tensor]]


class Engine:
    """All that a layer asks of a device. `explain` has one that only takes notes, under each step's title."""

    def __init__(self, device: torch.device, options: Options) -> None:
        self.device, self.target, self._multiply = device, _target.of_device(device), multiplier(options)

    def multiplier(self, title: str) -> Multiply:
        return self._multiply

    def runner(self, title: str, work: Work) -> _run.Runner:
        return online.runner(work)

    def quantized(self, title: str, x: Tensor, format: Format) -> QuantizedTensor:
        return wrap(convert.narrow(x, format), x.dtype)

    def launcher(self, title: str, kernel: Kernel) -> Callable[..., None]:
        """A function of the kernel's tensors."""
        if kernel.binary is None:
            raise RuntimeError(nvrtc.MISSING)
        from gemmsmith._backends.hopper.launch import Launch  # it imports the driver

        launch = Launch(kernel, self.device.index)
        return lambda *tensors: launch(list(map(Tensor.data_ptr, tensors)), b"")


class Step:
    """One program. With `warns`, it holds the user's activation, and says what of that is not fused."""

    def __init__(self, engine: Engine, title: str, traced: Traced, settings: Settings, warns: bool = False) -> None:
        self.engine, self.title, self.traced, self.settings, self.warns = engine, title, traced, settings, warns
        self.ready: Bounded[Run] = Bounded(MAX_STAMPS)

    def __call__(self, operands: Sequence[Tensor], inputs: Sequence[Tensor]) -> list[Tensor]:
        key = (scope.stamp,)
        run = self.ready.get(key) or scope.remembered(self.ready, key, lambda: self._prepare(operands, inputs))
        return run(operands, inputs)

    def _prepare(self, operands: Sequence[Tensor], inputs: Sequence[Tensor]) -> Run:
        program, numbers, constants = self.traced
        work = Work(program, operands, [*inputs, *constants], self.engine.device, self.settings, numbers=numbers)
        runner = self.engine.runner(self.title, work)
        notice = _warn.Notice(runner.unfused) if self.warns and runner.unfused else None
        bare = _run.bare(runner, inputs, numbers)

        def run(operands: Sequence[Tensor], inputs: Sequence[Tensor]) -> list[Tensor]:
            if bare:
                tensors = (*operands, *inputs)
                return bare(tensors, list(map(Tensor.data_ptr, tensors)))
            if notice:
                notice.give()
            return runner(operands, [*inputs, *constants], numbers)

        return run
