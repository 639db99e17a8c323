"""`gemmsmith.quantize`."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from gemmsmith._epilogue.trusted import declare_constant, declare_pure
from gemmsmith._formats import Format, as_format, parsed
from gemmsmith._quantized import copies  # noqa: F401 (it registers its rules)
from gemmsmith._quantized.call import quantized
from gemmsmith._quantized.tensor import QuantizedTensor


def quantize(
    x: Tensor, format: Format | str, *, scale: Tensor | float | None = None, zero_point: Tensor | float | None = None
) -> QuantizedTensor:
    """Quantizes `x`, whose last axis is the one that products sum over. Gradients pass straight through.

    Inside an epilogue, a format with blocks of up to 128 rows and 256 columns is made by the product's own kernel.

    Args:
        format: a `Format`, or one of int8, fp8, fp8_tensor, fp8_1x128, fp8_128x128, int4, nvfp4, mxfp4 and mxfp8.
        scale: a calibrated scale, beyond whose range values saturate. For nvfp4 it is the outer scale.
        zero_point: goes with `scale`, in a format that has zero points. An integer one is a code.
    """
    if is_dynamo_compiling():
        return _in_graph(x, as_format(format)._text, scale, zero_point)
    return quantized(x, as_format(format), scale, zero_point)


def quantize_as(x: Tensor, format: str) -> QuantizedTensor:
    """For a format's `_text`."""
    return _in_graph(x, format, None, None) if is_dynamo_compiling() else quantized(x, parsed(format), None, None)


def _in_graph(*arguments: Any) -> QuantizedTensor:
    from gemmsmith._quantized.graph import quantize  # imports Dynamo, which takes a second

    return quantize(*arguments)


declare_pure(quantize, Format)
declare_constant(Format, "{0}._text")
