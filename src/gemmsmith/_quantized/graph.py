"""What stands for `quantize` in Dynamo's graph. Importing this imports Dynamo, which calls these and traces none."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gemmsmith._formats import parsed
from gemmsmith._quantized import fused
from gemmsmith._quantized.call import quantized, shown
from gemmsmith._quantized.tensor import QuantizedTensor


def quantize(x: Tensor, format: str, scale: Any, zero_point: Any) -> QuantizedTensor:
    made = quantized(x, parsed(format), scale, zero_point)
    if isinstance(made, QuantizedTensor):
        made._export = fused.export_of(x, made.format, scale, made.outer_scale)
    return made


def exported(export: str, trained: bool, q: Tensor) -> list[Tensor]:
    return fused.exported(export, trained, q)


def joined(export: str, tensors: Sequence[Tensor]) -> QuantizedTensor:
    return fused.joined(export, tensors)


torch.compiler.allow_in_graph([quantize, exported, joined, shown])

# The names that a compiled epilogue has for them.
STEPS: dict[str, Callable[..., Any]] = {"quantize": quantize, "quantized_outputs": exported}


@dataclass(frozen=True)
class Outputs:
    """A quantized result, on its way out of the graph of an epilogue."""

    export: str
    tensors: list[Tensor]


def leaving(result: Tensor) -> Tensor | Outputs:
    """Copies, as an epilogue's graph returns them. Dynamo traces this."""
    if isinstance(result, QuantizedTensor):
        if result._export:
            return Outputs(result._export, list(map(leaving, exported(result._export, result.requires_grad, result))))  # type: ignore[arg-type]
        result = result * 1  # of a view, the tracer has only the values, which have no `dequantize`
    return result.clone(memory_format=torch.contiguous_format)


def arriving(result: Tensor | Outputs) -> Tensor:
    return joined(result.export, result.tensors) if isinstance(result, Outputs) else result
