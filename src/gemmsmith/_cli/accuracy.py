"""Judges a result against the user's own function in float64."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gemmsmith._cli.case import Case, Inputs, product
from gemmsmith._cli.errors import UsageError

_NUDGE = 2.0**-11  # well above an fp32 sum's error, for products whose values are standard normal
_HOPELESS = 0.2  # a typical error this large leaves no gap between a right result and a wrong one


@dataclass(frozen=True)
class Error:
    """Distance from the exact output. Each element's is relative to its own size plus the mean size, and at most 1."""

    typical: float  # the root mean square
    worst: float


@dataclass(frozen=True)
class Reference:
    exact: tuple[Tensor, ...]
    eager: tuple[Tensor, ...]  # kept, or a kernel that skipped a tile could find the answer left in its memory
    limits: tuple[Error, ...]


def reference(case: Case, inputs: Inputs) -> Reference:
    """The exact outputs, and how far from them rounding alone can put a result.

    That depends on the epilogue: a comparison or an argmax jumps where the product moves by a hair. So the limit is
    measured, as twice the larger of eager PyTorch's error and that of a slightly nudged product, plus one rounding.
    """
    eager = _outputs(case.eager(inputs))
    acc = product(inputs.x.double(), inputs.weight.double(), None if inputs.bias is None else inputs.bias.double())
    args = tuple(arg.double() if arg.is_floating_point() else arg for arg in inputs.args)
    nudged = _outputs(case.finish(torch.randn_like(acc).mul_(_NUDGE).add_(acc), args))
    exact = _outputs(case.finish(acc, args))

    limits = []
    for want, *honest in zip(exact, eager, nudged, strict=True):
        errors = [_error(got, want) for got in honest]
        typical, worst = max(error.typical for error in errors), max(error.worst for error in errors)
        if typical > _HOPELESS:
            raise UsageError("no result can be checked: the epilogue is random, or means something else in float64")
        rounding = torch.finfo(honest[0].dtype).eps if honest[0].is_floating_point() else 0.0
        limits.append(Error(2 * typical + rounding, 2 * worst + rounding))
    return Reference(exact, eager, tuple(limits))


def fault(result: Any, reference: Reference) -> str | None:
    """What is wrong with `result`, or None if it is right."""
    outputs = _outputs(result)
    found = [(tuple(output.shape), output.dtype) for output in outputs]
    expected = [(tuple(output.shape), output.dtype) for output in reference.eager]
    if found != expected:
        return f"the outputs are {found}, not {expected}"
    for index, (got, want, limit) in enumerate(zip(outputs, reference.exact, reference.limits, strict=True)):
        error = _error(got, want)
        if error.typical > limit.typical or error.worst > limit.worst:
            return (
                f"output {index} is off by {error.typical:.1e} typically and {error.worst:.1e} at worst, "
                f"where rounding explains {limit.typical:.1e} and {limit.worst:.1e}"
            )
    return None


def _outputs(result: Any) -> tuple[Tensor, ...]:
    outputs = tuple(result) if isinstance(result, tuple | list) else (result,)
    if not all(isinstance(output, Tensor) for output in outputs):
        raise UsageError("the epilogue must return a tensor or a tuple of tensors")
    return outputs


def _error(got: Tensor, want: Tensor) -> Error:
    if got.shape != want.shape:
        return Error(1.0, 1.0)
    if want.numel() == 0:
        return Error(0.0, 0.0)
    got, want = got.double(), want.double()
    size = want.abs().nan_to_num_(nan=0.0, posinf=0.0)
    errors = (got - want).abs_().div_(size.add_(size.mean())).nan_to_num_(nan=1.0).clamp_(max=1.0)
    errors.masked_fill_((got == want) | (got.isnan() & want.isnan()), 0.0)
    worst = float(errors.max())
    return Error(float(errors.square_().mean()) ** 0.5, worst)
