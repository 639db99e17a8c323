"""One call of `quantize`: checks its arguments, and goes on eagerly or as part of an epilogue."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

from gemmsmith._bounded import Bounded
from gemmsmith._epilogue.trace import active_recorder
from gemmsmith._formats import FLOATS, Format, has_outer_scale, scales_shape
from gemmsmith._quantized import convert, fused, outside
from gemmsmith._quantized.tensor import QuantizedTensor, straight_through, wrap
from gemmsmith._torch import dispatch_mode_count, has_own_dispatch, is_transformed

_keys: Bounded[str] = Bounded()


def quantized(x: Tensor, format: Format, scale: Any, zero_point: Any) -> QuantizedTensor:
    if type(x) is not Tensor or x.layout != torch.strided or x.is_nested:
        outside.check_plain("x", x)
        if isinstance(x, QuantizedTensor):
            x = x.dequantize()
        elif has_own_dispatch(x) and not torch.compiler.is_compiling() and hasattr(x, "__tensor_flatten__"):
            raise TypeError(f"x must be a plain tensor, not a {type(x).__name__}. Quantize what it holds.")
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
        outside.check_plain(name, given, x.device)
        return outside.fitted(name, given.detach() if given.requires_grad else given, *shapes)

    if zero_point is not None:
        zero_point = checked("zero_point", zero_point)
        if format.zero_point == "int" and zero_point.is_floating_point():
            raise TypeError(f"zero_point has dtype {zero_point.dtype}, and {format} has integer ones.")
    if isinstance(scale, torch.SymFloat):
        return torch.ones((), dtype=torch.float32, device=x.device) * cast(float, scale), zero_point
    if not isinstance(scale, int | float):
        return checked("scale", scale), zero_point
    if not 0 < scale < math.inf:
        raise ValueError(f"scale={scale} must be positive and finite.")
    return float(scale), zero_point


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
