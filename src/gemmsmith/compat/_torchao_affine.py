"""Affine quantization along the last axis, rounded step by step as torchao rounds it.

Arithmetic stays in the arguments' own dtypes, since a wider one would choose other codes near a tie.
"""

from __future__ import annotations

import math
import re
from dataclasses import dataclass

import torch
from torch import Tensor

from gemmsmith.compat._torchao_types import ArgumentError, MappingType, ZeroPointDomain


@dataclass(frozen=True)
class Codes:
    """The least and greatest code, and the dtype that holds them."""

    low: float
    high: float
    dtype: torch.dtype

    @property
    def middle(self) -> float:
        return (self.low + self.high + 1) / 2


def codes_of_width(bits: int, *, signed: bool, most: int = 8) -> Codes:
    if not 1 <= bits <= most:
        raise ArgumentError(f"n_bit must be from 1 to {most}, not {bits}")
    half = 2 ** (bits - 1)
    return Codes(-half, half - 1, torch.int8) if signed else Codes(0, 2 * half - 1, torch.int32)


def codes_in(dtype: torch.dtype, low: float | None, high: float | None) -> Codes:
    """An end that is None is the dtype's own."""
    if narrow := re.fullmatch(r"torch\.uint([1-7])", str(dtype)):  # these dtypes have no ops, so a byte holds each
        room = Codes(0, 2 ** int(narrow[1]) - 1, torch.uint8)
    else:
        limits = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
        room = Codes(limits.min, limits.max, dtype)
    low, high = room.low if low is None else low, room.high if high is None else high
    if not room.low <= low < high <= room.high:
        raise ArgumentError(
            f"codes from {low} to {high} are no range of {dtype}, which holds {room.low} to {room.high}"
        )
    return Codes(low, high, room.dtype)


def fit(
    x: Tensor,
    codes: Codes,
    mapping: MappingType,
    eps: float | None,
    *,
    domain: ZeroPointDomain = ZeroPointDomain.INT,
    span_zero: bool = True,
) -> tuple[Tensor, Tensor]:
    """A scale of at least `eps` and a zero for each run along the last axis, both in x's dtype."""
    _check_values(x)
    least, greatest = x.detach().amin(-1), x.detach().amax(-1)
    if span_zero:
        least, greatest = least.clamp(max=0), greatest.clamp(min=0)

    if mapping is MappingType.ASYMMETRIC:
        scale = (greatest - least) / float(codes.high - codes.low)
    elif mapping is MappingType.SYMMETRIC:
        scale = torch.maximum(-least, greatest) / ((codes.high - codes.low) / 2)
    else:
        scale = torch.maximum(least / float(codes.low), greatest / float(codes.high))
    scale = scale.clamp(min=torch.finfo(x.dtype).smallest_normal if eps is None else eps)

    if mapping is not MappingType.ASYMMETRIC:
        return scale, torch.full_like(scale, int(codes.middle))
    if domain is ZeroPointDomain.FLOAT:
        return scale, least + scale * codes.middle
    return scale, (codes.low - (least / scale).round()).clamp(codes.low, codes.high)


def float_zero(scale: Tensor, zero: Tensor, codes: Codes) -> Tensor:
    """The `FLOAT` zero that means what this `INT` one does. It rounds as `decode` does, so 0 comes back exactly."""
    return (codes.middle - zero).to(scale.dtype) * scale


def encode(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None,
    codes: Codes,
    domain: ZeroPointDomain = ZeroPointDomain.INT,
    *,
    round_last: bool = False,
) -> Tensor:
    """With `round_last`, an `INT` zero is added before rounding rather than after, which settles ties otherwise."""
    _check_values(x)
    x, scale = x.detach(), _per_run(scale, x, "scales").detach()
    if domain is ZeroPointDomain.NONE:
        nearest = _steps(x, scale).round()
    elif zero is None:
        raise ArgumentError(f"{domain} needs zeros. Without them, pass ZeroPointDomain.NONE")
    else:
        zero = _per_run(zero, x, "zeros").detach()
        if domain is ZeroPointDomain.FLOAT:
            nearest = ((x - (zero - scale * codes.middle)) / scale).round()
        else:
            nearest = (_steps(x, scale) + zero).round() if round_last else _steps(x, scale).round() + zero
    if max(-codes.low, codes.high) > 256:  # a bound such as 32767 would round up, and wrap
        nearest = nearest.double()
    return nearest.clamp(codes.low, codes.high).to(codes.dtype)


def decode(q: Tensor, scale: Tensor, zero: Tensor | None, dtype: torch.dtype) -> Tensor:
    """The values of codes with an `INT` zero, or none."""
    steps = q.to(dtype) if zero is None else q.to(dtype) - _per_run(zero, q, "zeros").to(dtype)
    return (steps * _per_run(scale, q, "scales")).to(dtype)


def decode_float(q: Tensor, scale: Tensor, zero: Tensor | None, codes: Codes) -> Tensor:
    """The values of codes with a `FLOAT` zero, in the scale's dtype."""
    centred = decode(q - codes.middle, scale, None, scale.dtype)
    return centred if zero is None else (centred + _per_run(zero, q, "zeros")).to(scale.dtype)


def _steps(x: Tensor, scale: Tensor) -> Tensor:
    inverse = 1.0 / scale
    if scale.dtype != torch.float16:
        return x * inverse
    # The inverse of an fp16 scale under 2**-16 is infinite, and a block of zeros may have a scale of zero.
    return torch.where(inverse.isinf(), (x / scale).masked_fill(scale == 0, 0), x * inverse)


def _per_run(parameter: Tensor, x: Tensor, name: str) -> Tensor:
    runs = x.shape[:-1]
    if parameter.numel() != math.prod(runs):
        wanted = f"{math.prod(runs)} {name}, one for every {x.shape[-1]} values"
        raise ArgumentError(f"expected {wanted}, not a shape of {tuple(parameter.shape)}")
    return parameter.reshape(*runs, 1)


def _check_values(x: Tensor) -> None:
    if not x.is_floating_point() or x.element_size() < 2:
        raise ArgumentError(f"only floats of 16 bits or more can be quantized, not {x.dtype}")
    if x.dim() == 0 or x.shape[-1] == 0:
        raise ArgumentError(f"a tensor of shape {tuple(x.shape)} has no values along a last axis to quantize")
