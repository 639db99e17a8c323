"""Stacks experts that are stored one by one."""

from __future__ import annotations

import warnings
from collections.abc import Sequence

import torch
from torch import Tensor

from gemmsmith._checkpoints.stored import Decode, Decoded
from gemmsmith._quantized.tensor import QuantizedTensor


def stacked(name: str, experts: Sequence[Sequence[Decode]], interleaved: bool) -> Decoded:
    """Each expert is one matrix, or a gate and an up. Every one keeps its own scales, whatever the blocks."""
    weights, formats = [], set()
    is_quantized = False
    for pieces in experts:
        decoded = [piece() for piece in pieces]
        formats |= {piece.activations for piece in decoded}
        is_quantized |= any(isinstance(piece.weight, QuantizedTensor) for piece in decoded)
        weights.append(_joined([piece.weight for piece in decoded], interleaved))
    weight = torch.stack(weights)
    if is_quantized and not isinstance(weight, QuantizedTensor):
        message = f"{name} is loaded dense: its matrices differ in format, or a gate and its up in column order."
        warnings.warn(message, stacklevel=2)
    return Decoded(weight, formats.pop() if len(formats) == 1 else None)


def _joined(pieces: list[Tensor], interleaved: bool) -> Tensor:
    if len(pieces) == 1:
        return pieces[0]
    whole = torch.cat(pieces)
    return whole[torch.arange(len(whole), device=whole.device).view(2, -1).T.flatten()] if interleaved else whole
