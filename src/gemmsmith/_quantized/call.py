"""One call of `quantize`: checks its arguments, and goes on eagerly or as part of an epilogue."""

from __future__ import annotations

import math
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any, cast

import torch
from torch import Tensor

from gemmsmith._backends.reference import on_device
from gemmsmith._bounded import Bounded
from gemmsmith._epilogue.trace import active_recorder
from gemmsmith._formats import FLOATS, Format, has_outer_scale, scales_shape
from gemmsmith._quantized import convert, fused, outside
from gemmsmith._quantized.tensor import QuantizedTensor, straight_through, wrap
from gemmsmith._torch import dispatch_mode_count, is_transformed

_keys: Bounded[str] = Bounded()


def quantized(x: Tensor, format: Format, scale: Any, zero_point: Any) -> QuantizedTensor:
    if type(x) is not Tensor or x.layout != torch.strided or x.is_nested:
        if isinstance(x, QuantizedTensor):
            x = x.dequantize()
        elif not (isinstance(x, Tensor) and outside.is_wrapper(x) and torch.compiler.is_compiling()):
            outside.check_plain("x", x)
    if x.dtype not in FLOATS or not x.ndim:
        raise TypeError(
            f"x is {list(x.shape)} of {x.dtype}. It must have an axis, and be bfloat16, float16 or float32."
        )
    if is_transformed(x):
        raise NotImplementedError("quantize does not work under vmap or torch.func. It takes batches as they are.")
    if scale is not None or zero_point is not None:
        scale, zero_point = _calibration(x, format, scale, zero_point)
    if dispatch_mode_count() and (recorder := active_recorder()):
        return fused.traced(recorder, x, format, scale, zero_point)  # type: ignore[return-value]
    if x.requires_grad and torch.is_grad_enabled():
        return straight_through(x, lambda: quantized(x.detach(), format, scale, zero_point))
    if x.ndim == 1:
        return wrap(convert.narrow(x[None], format, scale, zero_point), x.dtype, flat=True)
    made = wrap(convert.narrow(x, format, scale, zero_point), x.dtype)
    if scale is None and convert.is_real(x):  # fresh parts always lie alike, and a product is about to ask how
        kind = format._text, x.shape, x.dtype, x.device
        made._key = _keys.get(kind) or _keys.remember(kind, made._key)
    return made


def _calibration(x: Tensor, format: Format, scale: Any, zero_point: Any) -> tuple[convert.Scale, Tensor | None]:
    """The given scale and zero point, as `convert.narrow` takes them."""
    if (zero_point is not None) != (scale is not None and format.zero_point != "none"):
        raise ValueError(f"zero_point goes with scale, in a format that has zero points. The format is {format}.")
    shape = (1, *x.shape) if x.ndim == 1 else tuple(x.shape)
    shapes: Sequence[tuple[int, ...]] = [scales_shape(format, shape)]
    if has_outer_scale(format):
        shapes = outside.outer_shapes(shape)[: 2 if format.block[0] == 1 else 1]

    def checked(name: str, given: Any) -> Tensor:
        if isinstance(given, torch.SymFloat | torch.SymInt):
            dtype = torch.float32 if isinstance(given, torch.SymFloat) else torch.int64
            return torch.ones((), dtype=dtype, device=x.device) * cast(float, given)
        if not isinstance(given, Tensor):
            raise TypeError(f"{name} must be a number or a tensor, not a value of type {type(given).__name__}.")
        given = given.detach() if given.requires_grad else given
        if given.is_cpu and not given.ndim and given.device != x.device:  # PyTorch lets these meet any device
            given = on_device(given, x.device) if convert.is_real(given) else given.to(x.device)
        outside.check_plain(name, given, x.device)
        if given.is_complex():
            raise TypeError(f"{name} has dtype {given.dtype}. It must be real.")
        return outside.fitted(name, given, *shapes)

    if not isinstance(scale, Real):
        scale = checked("scale", scale)
    elif not 0 < (scale := float(scale)) <= torch.finfo(torch.float32).max:
        raise ValueError(f"scale={scale} must be positive and finite in float32.")
    if zero_point is None:
        return scale, None
    if isinstance(zero_point, Real):
        return scale, _number_as_zero_point(zero_point, format, x.device)
    zero_point = checked("zero_point", zero_point)
    return _with_valid_codes(x, format, scale, zero_point) if format.zero_point == "int" else scale, zero_point


def _number_as_zero_point(number: Any, format: Format, device: torch.device) -> Tensor:
    if format.zero_point == "float":
        return torch.full((), float(number), dtype=torch.float32, device=device)
    low, high = outside.code_range(format)
    if not isinstance(number, Integral) or not low <= int(number) <= high:
        raise ValueError(f"zero_point={number} must be an integer from {low} to {high}, as the codes of {format} are.")
    return torch.full((), int(number), dtype=torch.int32, device=device)


def _with_valid_codes(x: Tensor, format: Format, scale: convert.Scale, zero_point: Tensor) -> convert.Scale:
    """The scale. Where a zero point that is no code cannot be seen without waiting, it is NaN."""
    if zero_point.is_floating_point():
        raise TypeError(f"zero_point has dtype {zero_point.dtype}, and {format} has integer ones.")
    if zero_point.is_cpu and convert.is_real(zero_point):
        outside.integers("zero_point", zero_point, format)
        return scale
    (low, high), wide = outside.code_range(format), zero_point.long()
    return torch.where((wide >= low) & (wide <= high), cast(Tensor, convert.as_tensor(scale, x)), math.nan)


def shown(
    codes: Tensor,
    scales: Tensor,
    element: str,
    block: tuple[int, int],
    outer: Tensor | None,
    blocked: bool,
    dtype: torch.dtype,
) -> QuantizedTensor:
    """As `from_parts`, for codes that come anew with each product: to widen them costs no more than to repack them."""
    format = Format(element, block, scales.dtype)
    return wrap(outside.adopt(codes, scales, format, None, outer, None, None, None, blocked, repack=False), dtype)
