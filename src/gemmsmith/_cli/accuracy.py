"""Judges a result against the user's own function in float64."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gemmsmith._cli.case import Call, Case, Inputs, LossCase, outputs_of, step
from gemmsmith._cli.errors import UsageError

_NUDGE = 2.0**-11  # well above an fp32 sum's error, for products whose values are standard normal
_HOPELESS = 0.2  # a typical error this large leaves no gap between a right result and a wrong one
_LOSS_NOISE = 2.0**-13  # a loss is one number, so the error measured for it may be small by luck
_PIECE = 2**26  # the most logits, or errors, that are held at once


@dataclass(frozen=True)
class Error:
    """Distance from the exact output. Each element's is relative to its own size plus the mean size, and at most 1.

    In a training step its row's mean size is added too: a few rows of a gradient may be far larger than the others.
    """

    typical: float  # the root mean square
    worst: float


@dataclass(frozen=True)
class Reference:
    exact: tuple[Tensor, ...]
    eager: tuple[Tensor, ...]  # kept, or a kernel that skipped a tile could find the answer left in its memory
    limits: tuple[Error, ...]
    by_row: bool


def reference(case: Case, inputs: Inputs) -> Reference:
    """The exact outputs, and how far from them rounding alone can put a result.

    That depends on the epilogue: a comparison or an argmax jumps where the product moves by a hair. So the limit is
    measured, as twice the larger of eager PyTorch's error and that of a slightly nudged product, plus one rounding.
    """

    def in_float64(inputs: Inputs, nudged: bool = False) -> Any:
        return case.exact(inputs, lambda acc: torch.randn_like(acc).mul_(_NUDGE).add_(acc) if nudged else acc)

    def run(forward: Call, inputs: Inputs) -> tuple[Tensor, ...]:
        return (
            _loss_in_pieces(forward, inputs) if isinstance(case, LossCase) else outputs_of(case.whole(forward)(inputs))
        )

    eager, wide = run(case.eager, inputs), inputs.with_floats(Tensor.double)
    nudged, exact = run(lambda inputs: in_float64(inputs, nudged=True), wide), run(in_float64, wide)

    limits = []
    for want, *honest in zip(exact, eager, nudged, strict=True):
        errors = [_error(got, want, case.backward) for got in honest]
        typical, worst = max(error.typical for error in errors), max(error.worst for error in errors)
        if typical > _HOPELESS:
            raise UsageError("no result can be checked: the epilogue is random, or means something else in float64")
        rounding = torch.finfo(honest[0].dtype).eps if honest[0].is_floating_point() else 0.0
        rounding = max(rounding, _LOSS_NOISE) if isinstance(case, LossCase) else rounding
        limits.append(Error(2 * typical + rounding, 2 * worst + rounding))
    return Reference(exact, eager, tuple(limits), case.backward)


def _loss_in_pieces(forward: Call, inputs: Inputs) -> tuple[Tensor, ...]:
    """What `step` gives for a mean over rows, from a few rows at a time."""
    rows, height = len(inputs.x), max(_PIECE // len(inputs.weight), 1)
    wide = torch.promote_types(inputs.x.dtype, torch.float32)
    loss = inputs.x.new_zeros((), dtype=wide)
    dx, *shared = gradients = [torch.zeros_like(tensor, dtype=wide) for tensor in inputs.floats]
    for start in range(0, rows, height):
        piece = slice(start, start + height)
        some = inputs._replace(x=inputs.x[piece], args=(inputs.args[0][piece],))
        some_loss, *found = step(forward, some)
        share = len(some.x) / rows
        loss += some_loss * share
        for total, part in zip((dx[piece], *shared), found, strict=True):
            total.addcdiv_(part, some_loss.clamp(min=1e-30), value=share)  # `step` weights a gradient by its loss
    return loss, *(gradient.mul_(loss).to(inputs.x.dtype) for gradient in gradients)


def fault(result: Any, reference: Reference) -> str | None:
    """What is wrong with `result`, or None if it is right."""
    outputs = outputs_of(result)
    found = [(tuple(output.shape), output.dtype) for output in outputs]
    expected = [(tuple(output.shape), output.dtype) for output in reference.eager]
    if found != expected:
        return f"the outputs are {found}, not {expected}"
    for index, (got, want, limit) in enumerate(zip(outputs, reference.exact, reference.limits, strict=True)):
        error = _error(got, want, reference.by_row)
        if error.typical > limit.typical or error.worst > limit.worst:
            return (
                f"output {index} is off by {error.typical:.1e} typically and {error.worst:.1e} at worst, "
                f"where rounding explains {limit.typical:.1e} and {limit.worst:.1e}"
            )
    return None


def _error(got: Tensor, want: Tensor, by_row: bool) -> Error:
    if got.shape != want.shape:
        return Error(1.0, 1.0)
    if want.numel() == 0:
        return Error(0.0, 0.0)
    count, width = want.numel(), want.shape[-1] if want.ndim > 1 else 1
    pieces = [tensor.reshape(-1, width).split(max(_PIECE // width, 1)) for tensor in (got, want)]
    mean = sum(_sizes(exact).sum() for exact in pieces[1]) / count
    squares, worst = 0.0, 0.0
    for found, exact in zip(*pieces, strict=True):
        found, exact, size = found.double(), exact.double(), _sizes(exact)
        size += mean + size.mean(-1, keepdim=True) if by_row and width > 1 else mean
        errors = (found - exact).abs_().div_(size).nan_to_num_(nan=1.0).clamp_(max=1.0)
        errors.masked_fill_((found == exact) | (found.isnan() & exact.isnan()), 0.0)
        worst = max(worst, float(errors.max()))
        squares += float(errors.square_().sum())
    return Error((squares / count) ** 0.5, worst)


def _sizes(exact: Tensor) -> Tensor:
    return exact.double().abs().nan_to_num_(nan=0.0, posinf=0.0)
