"""`gemmsmith.quantize`."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from gemmsmith._formats import FLOATS, Format, as_format, has_outer_scale, scales_shape
from gemmsmith._quantized import convert, copies, outside  # noqa: F401  (`copies` registers its rules)
from gemmsmith._quantized.tensor import QuantizedTensor, straight_through, wrap


def quantize(
    x: Tensor, format: Format | str, *, scale: Tensor | float | None = None, zero_point: Tensor | None = None
) -> QuantizedTensor:
    """Quantizes `x`, whose last axis is the one that products sum over. Gradients pass straight through.

    Args:
        format: a `Format`, or one of int8, fp8, fp8_tensor, fp8_1x128, fp8_128x128, int4, nvfp4, mxfp4 and mxfp8.
        scale: a calibrated scale, beyond whose range values saturate. For nvfp4 it is the outer scale.
        zero_point: goes with `scale`, in a format that has zero points.
    """
    format = as_format(format)
    outside.check_plain("x", x)
    if x.dtype not in FLOATS or x.ndim == 0:
        raise TypeError(
            f"x is {list(x.shape)} of {x.dtype}. It must have an axis, and be bfloat16, float16 or float32."
        )
    if isinstance(x, QuantizedTensor):
        x = x.dequantize()
    flat = x.ndim == 1
    matrices = x.detach()[None] if flat else x.detach()
    given = _calibration(matrices, format, scale, zero_point)

    def make() -> QuantizedTensor:
        return wrap(convert.narrow(matrices, format, *given), x.dtype, flat=flat)

    return straight_through(x, make) if x.requires_grad and torch.is_grad_enabled() else make()


def _calibration(x: Tensor, format: Format, scale: Any, zero_point: Any) -> tuple[Tensor | float | None, Tensor | None]:
    """The given scale and zero point, as `convert.narrow` takes them."""
    if (zero_point is not None) != (scale is not None and format.zero_point != "none"):
        raise ValueError(f"zero_point goes with scale, in a format that has zero points. The format is {format}.")
    if scale is None:
        return None, None
    shape = tuple(x.shape)
    shapes = outside.outer_shapes(shape) if has_outer_scale(format) else (scales_shape(format, shape),)
    if zero_point is not None:
        outside.check_plain("zero_point", zero_point, x.device)
        zero_point = outside.fitted("zero_point", zero_point.detach(), *shapes)
    if isinstance(scale, int | float):
        if not 0 < scale < math.inf:
            raise ValueError(f"scale={scale} must be positive and finite.")
        return float(scale), zero_point
    outside.check_plain("scale", scale, x.device)
    return outside.fitted("scale", scale.detach(), *shapes), zero_point
