"""Asks the planner whether a region fuses whole, and the cost model what it gains over cuBLAS and Inductor's kernel."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gemmsmith import _dynamo
from gemmsmith._backends.hopper.task import Task
from gemmsmith._call import traced, work_of
from gemmsmith._compile.replay import Json, Replay, invoke
from gemmsmith._epilogue.backward import gist
from gemmsmith._epilogue.shapes import META
from gemmsmith._errors import EpilogueError
from gemmsmith._fuse.flow import Node, shape, strides, value
from gemmsmith._fuse.written import Written
from gemmsmith._prepare import Work, estimated, tf32_allowed
from gemmsmith._request import MATMUL, Signature, request
from gemmsmith._target import Target

# cuBLAS's time over that of our bare product, from the tables in docs/performance.md.
SHORT_SUM, SHORT_SUM_TERMS = 1.03, 4096  # on Hopper, where both operands lie along the sum
FEW_WAVES, FEW_WAVES_ELEMENTS = 0.85, range(2**18, 2**22)  # of acc, with rows enough to fill tiles
TRITON, TRITON_FP32 = 0.95, 0.5
# Not measured. Times are in microseconds.
STREAMING = 0.9  # the share of the memory's speed that a kernel of Inductor's gets
LAUNCH = 2.0
HOST_OURS, HOST_THEIRS = 40.0, 12.0  # for one call, where no CUDA graph hides it
MARGIN = 0.01  # of the product's time
DOUBT = 0.03  # of a joined product's time. It moves fewer bytes, so two kernels must be expected to lead it by more

_STEP = "<step>"


class Described(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    offset: int

    @staticmethod
    def of(node: Node) -> Described:
        return Described(shape(node), strides(node), value(node).dtype, _dynamo.example(value(node).storage_offset()))

    def tensor(self) -> Tensor:
        span = self.offset + 1 + sum((n - 1) * step for n, step in zip(self.shape, self.strides, strict=True))
        return torch.empty(span, dtype=self.dtype, device=META).as_strided(self.shape, self.strides, self.offset)


class Call(NamedTuple):
    """A region at the sizes now being compiled for. Layers that repeat give equal ones."""

    signature: Signature
    tensors: tuple[Described, ...]
    has_bias: bool = False
    epilogue: str | None = None
    sizes: tuple[int, ...] = ()

    @staticmethod
    def of(written: Written) -> Call:
        tensors = tuple(map(Described.of, written.tensors))
        sizes = tuple(_dynamo.example(value(node)) for node in written.sizes)
        return Call(written.signature, tensors, written.has_bias, json.dumps(written.graph), sizes)

    def work(self) -> Work:
        """Each node has the number of its step in place of the user's line."""
        tensors, count = [one.tensor() for one in self.tensors], len(self.signature.operands)
        bias = tensors.pop() if self.has_bias else None
        lines = iter(range(1, 2**31))

        def counted(function: Callable[..., Any], args: Any, kwargs: dict[str, Any], _: Json) -> Any:
            return invoke(function, args, kwargs, (_STEP, next(lines)))

        epilogue = self.epilogue and Replay(json.loads(self.epilogue), through=counted)
        with torch.no_grad():
            checked = request(self.signature, tensors[:count], epilogue, (*tensors[count:], *self.sizes), bias, {})
            return work_of(checked, traced(checked, tensors[count:]))


class Verdict(NamedTuple):
    refused: dict[int, str]  # why, by step
    obstacle: str | None = None
    microseconds: float = 0.0
    task: Task | None = None  # on Hopper


@functools.lru_cache(maxsize=1024)
def judge(call: Call, target: Target, tf32: bool) -> Verdict:
    def ask() -> Verdict:
        work = call.work()
        prepared, time = estimated(work._replace(settings=work.settings._replace(tf32=tf32)), target)
        assert prepared.plan
        if left := prepared.plan.unfused:
            blamed = [entry for entry in left if entry.reason] or left
            refused = {entry.line.number - 1: entry.reason or "no kernel computes it" for entry in blamed if entry.line}
            return Verdict(refused, "its epilogue does not fuse")
        if prepared.task and any(side.copy for side in prepared.task.operands.sides):
            return Verdict({}, "an operand would have to be copied")
        if time is None and target.name != "cpu":
            return Verdict({}, prepared.why)
        return Verdict({}, None, time or 0.0, prepared.task)

    try:
        return _dynamo.outside(ask)
    except (EpilogueError, ValueError) as error:  # the model is right as it is, so this is no fault of the user's
        return Verdict({}, f"no kernel takes it ({gist(error)})")


def times(written: Written, verdict: Verdict, target: Target, graphed: bool) -> tuple[float, float]:
    """The microseconds of our kernel, and of what it replaces."""
    region = written.region
    products = sum(_cublas(Described.of(a), Described.of(b), target) for a, b in region.product.pairs)
    bandwidth = 1e3 * STREAMING * (target.bytes_per_ns or 3000)
    theirs = products + region.saved_bytes / bandwidth + LAUNCH * region.saves_kernel
    if graphed:
        return verdict.microseconds, theirs
    launches = len(region.product.nodes) + region.saves_kernel
    return max(verdict.microseconds, HOST_OURS), max(theirs, HOST_THEIRS * launches)


def _cublas(a: Described, b: Described, target: Target) -> float:
    bare = judge(Call(MATMUL, (a, b)), target, tf32_allowed())
    if bare.task is None:
        return bare.microseconds * (TRITON_FP32 if a.dtype == torch.float32 else TRITON)
    rows, depth = torch.Size(a.shape[:-1]).numel(), a.shape[-1]
    if rows > 256 and rows * b.shape[-1] in FEW_WAVES_ELEMENTS:
        return bare.microseconds * FEW_WAVES
    is_short = depth <= SHORT_SUM_TERMS and a.strides[-1] == b.strides[-2] == 1
    return bare.microseconds * (SHORT_SUM if is_short else 1)
