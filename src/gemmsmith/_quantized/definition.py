"""What quantizing and dequantizing mean, in plain PyTorch ops that an epilogue can fuse. Kernels give the same bits.

A block that holds NaN or infinity gets a scale of NaN, and its codes and zero point mean nothing. No scale is zero.
"""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from gemmsmith._formats import (
    E4M3,
    E8M0,
    ELEMENTS,
    Format,
    block_shape,
    has_outer_scale,
    scales_shape,
    zero_point_dtype,
)
from gemmsmith._quantized.parts import Parts

# Adding this rounds a float to a whole number, ties to even, and leaves that in the sum's lowest bits.
ROUNDER = 1.5 * 2**23
LEAST_SCALE = {torch.float32: 2.0**-126, torch.bfloat16: 2.0**-126, torch.float16: 2.0**-24, E4M3: 2.0**-6}
LEAST_OUTER = LEAST_SCALE[torch.float32] / LEAST_SCALE[E4M3]
LARGEST_E4M3 = ELEMENTS["e4m3"].peak
_BLOCK = (-3, -1)  # the axes of a block, in `_blocks`


def encode(x: Tensor, format: Format, scale: Tensor | None = None, zero_point: Tensor | None = None) -> Parts:
    """Quantizes `x` of two axes or more. 4-bit codes come loose, one to an int32.

    A given `scale` broadcasts to the scales, or is the outer scale if the format has one.
    """
    shape, element = tuple(x.shape), ELEMENTS[format.element]
    scale_dtype, sizes = format.scale_dtype or x.dtype, scales_shape(format, shape)
    x = x.float()
    outer = None
    if has_outer_scale(format):
        outer, scale = outer_scale(x, element.peak, scale), None
    blocks = _blocks(x, format, repeat=format.zero_point == "float")
    low = None
    if scale is not None:
        wanted = _by_block(scale.float().expand(sizes))
    elif format.zero_point == "none":
        wanted = _divided(blocks.abs().amax(_BLOCK, keepdim=True), element.peak)
    else:
        low, high = blocks.amin(_BLOCK, keepdim=True), blocks.amax(_BLOCK, keepdim=True)
        if format.zero_point == "int":  # zero must have a code
            low, high = low.clamp(max=0.0), high.clamp(min=0.0)
        wanted = _divided(high * 0.5 - low * 0.5, (2**element.bits - 1) / 2)  # high - low could overflow

    if outer is not None:
        relative = wanted / _by_block(outer)  # a kernel divides exactly where the quotient is compared
        relative = torch.where(relative < LEAST_SCALE[E4M3], LEAST_SCALE[E4M3], relative).clamp(max=LARGEST_E4M3)
        scales = torch.where(wanted < math.inf, relative, math.nan).to(E4M3)
        step = scales.float() * _by_block(outer)
    else:
        scales = _rounded(wanted, scale_dtype)
        step = scales.float()

    zeros = None
    if zero_point is not None:
        zeros = _by_block(zero_point.expand(sizes)).to(zero_point_dtype(format, scale_dtype), copy=True)
    elif low is not None:
        zeros = _zero_points(low, step, format, scale_dtype)
    centred = blocks - zeros.float() if zeros is not None and format.zero_point == "float" else blocks
    if scale_dtype == E8M0:  # 2^-127 is subnormal, and quick divisions take that for zero
        scaled = centred * ((254 - scales.view(torch.uint8).int()) << 23).view(torch.float32)
    else:
        scaled = centred / step
    codes = _codes(scaled, format, zeros.float() if zeros is not None and format.zero_point == "int" else None)

    if scale is not None and element.dtype.is_floating_point:  # a given scale saturates, which must not hide infinity
        codes = torch.where(blocks.abs() < math.inf, codes, math.nan)
    elif scale is not None:
        is_finite = blocks.abs().amax(_BLOCK, keepdim=True) < math.inf
        scales = _rounded(torch.where(is_finite, wanted, math.nan), scale_dtype)
    codes = _matrices(codes if element.bits == 4 else codes.to(element.dtype), shape)
    return Parts(format, shape, codes, scales.reshape(sizes), None if zeros is None else zeros.reshape(sizes), outer)


def decode(parts: Parts) -> Tensor:
    """The values of parts with loose codes, in fp32."""
    format, shape, element = parts.format, parts.shape, ELEMENTS[parts.format.element]
    values = _blocks(_from_e2m1(parts.codes) if format.element == "e2m1" else parts.codes.float(), format)
    zeros = None if parts.zero_points is None else _by_block(parts.zero_points.float())
    if zeros is not None and format.zero_point == "int":
        values = values - zeros
    elif element.middle:
        values = values - element.middle
    values = values * _by_block(parts.scales.float())
    if zeros is not None and format.zero_point == "float":
        values = values + zeros
    values = _matrices(values, shape)
    if parts.outer is not None:
        values = values * parts.outer
    return values if parts.order is None else torch.zeros_like(values).scatter(-1, parts.order.expand(shape), values)


def _blocks(x: Tensor, format: Format, repeat: bool = False) -> Tensor:
    """As `[.., blocks, rows, blocks, columns]`, filled up with zeros or by repeating the last row and column."""
    shape = tuple(x.shape)
    (rows, columns), (*batch, down, across) = block_shape(format, shape), scales_shape(format, shape)
    below, beside = down * rows - shape[-2], across * columns - shape[-1]
    if (below or beside) and repeat and x.numel():
        x = torch.cat([x, x[..., -1:, :].expand(*batch, below, -1)], -2)
        x = torch.cat([x, x[..., -1:].expand(*batch, -1, beside)], -1)
    elif below or beside:
        x = F.pad(x, (0, beside, 0, below))
    return x.reshape(*batch, down, rows, across, columns)


def _matrices(blocks: Tensor, shape: tuple[int, ...]) -> Tensor:
    return blocks.flatten(-2).flatten(-3, -2)[..., : shape[-2], : shape[-1]]


def _by_block(scales: Tensor) -> Tensor:
    return scales[..., None, :, None]


def _divided(x: Tensor, number: float) -> Tensor:
    """On a GPU, PyTorch would multiply by a Python number's reciprocal."""
    return x / torch.full((), number, dtype=x.dtype, device=x.device)


def _valid(scale: Tensor) -> Tensor:
    return torch.where((scale >= 0) & (scale < math.inf), scale, math.nan)


def outer_scale(x: Tensor, peak: float, given: Tensor | None) -> Tensor:
    """What is not finite spoils its own block alone."""
    if given is None and x.numel():
        sizes = x.abs()
        given = _divided(torch.where(sizes < math.inf, sizes, 0.0).amax((-2, -1), keepdim=True), peak * LARGEST_E4M3)
    given = torch.ones((), dtype=torch.float32, device=x.device) if given is None else given.float()
    return _valid(given).clamp(min=LEAST_OUTER).expand(outer_shape(x, given))


def outer_shape(x: Tensor, given: Tensor | float | None) -> tuple[int, ...]:
    return (*x.shape[:-2], given.shape[-2] if isinstance(given, Tensor) and given.ndim > 1 else 1, 1)


def _rounded(wanted: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype != E8M0:
        scales = _valid(wanted).clamp(min=LEAST_SCALE[dtype]).to(dtype)
        return _valid(scales) if dtype == torch.float16 else scales  # it may have overflowed
    upward = (wanted.view(torch.int32) + (2**23 - 1)) >> 23
    byte = torch.where((wanted >= 0) & (wanted <= 2.0**126), torch.where(wanted > 2.0**-127, upward, 0), 255)
    return byte.to(torch.uint8).view(E8M0)


def _zero_points(low: Tensor, step: Tensor, format: Format, scale_dtype: torch.dtype) -> Tensor:
    """Those that give `low` the lowest code."""
    element = ELEMENTS[format.element]
    assert element.codes is not None
    if format.zero_point == "float":
        return (low + step * (1 << element.bits - 1)).to(scale_dtype)
    return _whole(-low / step, element.codes[0], format).to(element.dtype)


def _whole(scaled: Tensor, offset: Tensor | int, format: Format) -> Tensor:
    """The integer code nearest to `scaled`, plus `offset`, in the low bits of an int32."""
    element = ELEMENTS[format.element]
    assert element.codes is not None
    low, high = element.codes
    rounded = ((scaled + ROUNDER) + offset).clamp(ROUNDER + low, ROUNDER + high)
    return rounded.view(torch.int32) & ((1 << element.bits) - 1)


def _codes(scaled: Tensor, format: Format, zeros: Tensor | None) -> Tensor:
    """As int32, or as the fp32 that an 8-bit float is cast from."""
    element = ELEMENTS[format.element]
    if element.codes is not None:
        return _whole(scaled, element.middle if zeros is None else zeros, format)
    if element.bits == 8:
        return scaled.clamp(-element.peak, element.peak)  # whether a cast saturates varies
    # Codes count halves up to 2, ones up to 4, and twos from there. The least of the three lines is the one in force.
    size = scaled.abs()
    lines = torch.minimum(torch.minimum(size * 2 + ROUNDER, size + (ROUNDER + 2)), size * 0.5 + (ROUNDER + 4))
    return (lines.clamp(max=ROUNDER + 7).view(torch.int32) & 7) | ((scaled.view(torch.int32) >> 28) & 8)


def _from_e2m1(codes: Tensor) -> Tensor:
    count = (codes & 7).float()
    size = torch.maximum(torch.maximum(count * 0.5, count - 2), count * 2 - 8)
    return torch.where(codes > 7, -size, size)
