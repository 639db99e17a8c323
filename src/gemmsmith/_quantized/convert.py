"""Quantizes and widens plain tensors, with no gradients."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from gemmsmith._formats import Format
from gemmsmith._quantized import definition
from gemmsmith._quantized.parts import Parts, arranged, in_order


def narrow(x: Tensor, format: Format, scale: Tensor | float | None = None, zero_point: Tensor | None = None) -> Parts:
    """Takes what `definition.encode` does, or a number for a scale."""
    if isinstance(scale, float):
        scale = x.new_full((), scale, dtype=torch.float32)
    return arranged(in_order(definition.encode(x, format, scale, zero_point), woven=True))


def widen(parts: Parts, dtype: torch.dtype) -> Tensor:
    """The values, as a contiguous tensor of `parts.shape`."""
    return definition.decode(parts).to(dtype).contiguous()


def widen_all(listed: Sequence[Parts], dtype: torch.dtype) -> list[Tensor]:
    """As `widen`. On a GPU, a short list in one format takes one launch."""
    return [widen(parts, dtype) for parts in listed]
