"""The plain tensors behind a quantized one, and how they lie in memory. This is the same on every device."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from gemmsmith._formats import E4M3, E5M2, E8M0, ELEMENTS, Format, has_outer_scale, scales_shape, zero_point_dtype
from gemmsmith._problem import ALIGNMENT, contiguous_strides

RUN = 32  # rows of 4-bit codes are padded to runs of this many, which are 16 bytes
TENSORS = ("codes", "scales", "zero_points", "outer", "order")


class Parts(NamedTuple):
    """Matrices `[.., N, K]`. Their values are `(code - zero point) * scale * outer`, computed in that order in fp32.

    4-bit codes are uint8 `[.., N, ceil(K / 32) * 16]`, and int4 ones are unsigned. In the *woven* order, a run of 32 is
    four little-endian words, and nibble `j + 4h` of word `q` holds element `8j + 2q + h`: what one thread feeds the
    tensor cores is then one word. In the plain order, which an epilogue makes, even elements are low nibbles.

    Rows of codes are dense. The other parts may have any strides, though `empty` gives those that kernels like best.
    """

    format: Format
    shape: tuple[int, ...]
    codes: Tensor
    scales: Tensor  # [.., blocks of rows, blocks of columns]
    zero_points: Tensor | None = None  # shaped as the scales
    outer: Tensor | None = None  # fp32 [.., 1, 1] or [.., N, 1], where the scales are e4m3
    order: Tensor | None = None  # int64 [.., 1, K]: column j of the codes is column order[j] of the matrix
    woven: bool = False

    @property
    def tensors(self) -> dict[str, Tensor]:
        """Those that exist, by name."""
        return {name: tensor for name, tensor in zip(TENSORS, self[2:7], strict=True) if tensor is not None}

    def mapped(self, function: Callable[[Tensor], Tensor], shape: tuple[int, ...] | None = None) -> Parts:
        codes, scales, zero_points, outer, order = (None if t is None else function(t) for t in self[2:7])
        assert codes is not None and scales is not None
        return Parts(self.format, shape or self.shape, codes, scales, zero_points, outer, order, self.woven)


def assembled(format: Format, shape: tuple[int, ...], tensors: Sequence[Tensor], woven: bool) -> Parts:
    """From the values of `Parts.tensors`, in their order."""
    codes, scales, *rest = tensors
    zero_points = rest.pop(0) if rest and format.zero_point != "none" else None
    outer = rest.pop(0) if rest and has_outer_scale(format) else None
    return Parts(format, shape, codes, scales, zero_points, outer, next(iter(rest), None), woven and format.bits == 4)


def layout_key(parts: Parts) -> tuple[Any, ...]:
    """Equal for parts that differ only in their addresses and values."""
    key: tuple[Any, ...] = parts.format._text, parts.shape, parts.woven, parts.scales.dtype, parts.codes.device
    for tensor in parts[2:7]:
        key += (None,) if tensor is None else (tensor.stride(), tensor.data_ptr() % ALIGNMENT)
    return key if parts.outer is None else (*key, parts.outer.shape)


def codes_shape(format: Format, shape: tuple[int, ...]) -> tuple[int, ...]:
    return shape if format.bits == 8 else (*shape[:-1], (shape[-1] + RUN - 1) // RUN * (RUN // 2))


def is_column_major(format: Format, shape: tuple[int, ...]) -> bool:
    """Whether scales of this shape are best stored so: a kernel then reads one group's for many rows at once."""
    return format.block[0] == 1 and shape[-1] > 1


def scales_strides(format: Format, shape: tuple[int, ...]) -> tuple[int, ...]:
    """Column-major scales have the rows of all matrices in one line, so that batch axes can join the rows."""
    if not is_column_major(format, shape):
        return contiguous_strides(shape)
    return (*contiguous_strides(shape[:-1]), (math.prod(shape[:-1]) + 15) // 16 * 16)


def empty(format: Format, shape: tuple[int, ...], scale_dtype: torch.dtype, device: torch.device) -> Parts:
    """Unwritten codes, scales and zero points."""
    codes = torch.empty(codes_shape(format, shape), dtype=ELEMENTS[format.element].dtype, device=device)
    sizes, zero_dtype = scales_shape(format, shape), zero_point_dtype(format, scale_dtype)
    strides = scales_strides(format, sizes)
    scales = torch.empty_strided(sizes, strides, dtype=scale_dtype, device=device)
    zero_points = None if zero_dtype is None else torch.empty_strided(sizes, strides, dtype=zero_dtype, device=device)
    return Parts(format, shape, codes, scales, zero_points, woven=format.bits == 4)


def as_bits(tensor: Tensor) -> Tensor:
    """Many of PyTorch's ops refuse 8-bit floats, though they would only move them."""
    return tensor.view(torch.uint8) if tensor.dtype.itemsize == 1 else tensor


def from_bits(parts: Parts) -> Parts:
    """With codes and scales that are bytes seen as the format's 8-bit floats."""

    def seen(tensor: Tensor, dtype: torch.dtype | None) -> Tensor:
        return tensor.view(dtype) if tensor.dtype == torch.uint8 and dtype in (E4M3, E5M2, E8M0) else tensor

    codes = seen(parts.codes, ELEMENTS[parts.format.element].dtype)
    return parts._replace(codes=codes, scales=seen(parts.scales, parts.format.scale_dtype))


def arranged(parts: Parts, device: torch.device | None = None, copy: bool = False) -> Parts:
    """With the strides that `empty` gives. Unless `copy`, a part that has them already is kept."""
    moved = {}
    for name, tensor in parts.tensors.items():
        shape, target = tuple(tensor.shape), device or tensor.device
        by_block = name in ("scales", "zero_points")
        strides = scales_strides(parts.format, shape) if by_block else contiguous_strides(shape)
        if copy or target != tensor.device or tensor.stride() != strides:
            tensor = torch.empty_strided(shape, strides, dtype=tensor.dtype, device=target).copy_(tensor)
        moved[name] = tensor
    return parts._replace(**moved)  # type: ignore[arg-type]


def packed(nibbles: Tensor) -> Tensor:
    """Codes from 0 to 15, two to a byte in the plain order."""
    if spare := -nibbles.shape[-1] % RUN:
        nibbles = F.pad(nibbles, (0, spare))
    return (nibbles[..., ::2] | (nibbles[..., 1::2] << 4)).to(torch.uint8)


def unpacked(codes: Tensor) -> Tensor:
    return torch.stack((codes & 15, codes >> 4), -1).flatten(-2)


def in_order(parts: Parts, woven: bool) -> Parts:
    """With 4-bit codes in the woven order or the plain one."""
    if parts.format.bits == 8 or parts.woven == woven:
        return parts
    runs = unpacked(parts.codes).unflatten(-1, (parts.codes.shape[-1] // (RUN // 2), RUN))
    # Elements are in the order (j, q, h), and woven nibbles in the order (q, h, j).
    runs = runs.unflatten(-1, (4, 8) if woven else (8, 4)).mT.flatten(-3)
    return parts._replace(codes=packed(runs), woven=woven)


def loosened(parts: Parts) -> Parts:
    """With one code to an element, as the definition takes and gives them."""
    if parts.format.bits == 8:
        return parts
    return parts._replace(codes=unpacked(in_order(parts, woven=False).codes)[..., : parts.shape[-1]], woven=False)


def tightened(loose: Parts) -> Parts:
    return loose if loose.format.bits == 8 else loose._replace(codes=packed(loose.codes))


def gathered(codes: Tensor, format: Format, columns: Tensor) -> Tensor:
    """The `columns` of each row of codes in the plain order."""
    if format.bits == 4:
        return packed(unpacked(codes).gather(-1, columns))
    return as_bits(codes).gather(-1, columns).view(codes.dtype)


def plain_codes(parts: Parts) -> Tensor:
    """As users see them: in the matrix's own order, with no padding."""
    codes = in_order(parts, woven=False).codes
    if parts.order is not None:
        codes = gathered(codes, parts.format, parts.order.argsort().expand(parts.shape))
    return codes if parts.format.bits == 8 else codes[..., : (parts.shape[-1] + 1) // 2].contiguous()
