"""Checks codes and scales that were made elsewhere, and brings them into our storage."""

from __future__ import annotations

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gemmsmith._formats import (
    ELEMENTS,
    FLOATS,
    Format,
    block_shape,
    has_outer_scale,
    scales_shape,
    zero_point_dtype,
)
from gemmsmith._quantized import parts as stored
from gemmsmith._quantized.parts import Parts
from gemmsmith._torch import has_own_dispatch

_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
_SIZES = (int, torch.SymInt)


def check_plain(name: str, value: object, device: torch.device | None = None) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, not a value of type {type(value).__name__}.")
    if value.layout != torch.strided or value.is_nested or value.is_quantized:
        raise TypeError(f"{name} must be a plain, dense tensor, not one laid out as {value.layout}.")
    if is_wrapper(value):
        raise TypeError(f"{name} must be a plain tensor, not a {type(value).__name__}. Pass the values that it holds.")
    if device is not None and value.device != device:
        raise ValueError(f"{name} is on {value.device}, and must be on {device}.")


def is_wrapper(tensor: Tensor) -> bool:
    """Whether it only holds other tensors, as a DTensor does."""
    return has_own_dispatch(tensor) and hasattr(tensor, "__tensor_flatten__")


def _has_values(tensor: Tensor) -> bool:
    return not tensor.is_meta and not has_own_dispatch(tensor)


def fitted(name: str, given: Tensor, *shapes: tuple[int, ...]) -> Tensor:
    """A view that broadcasts to the first of `shapes` that it can. Trailing axes of size 1 may have been left out."""
    for shape in shapes:
        for missing in (2, 1):
            if given.shape == shape[:-missing] and all(size == 1 for size in shape[-missing:]):
                return given.reshape(shape)
        sizes = zip(given.shape[::-1], shape[::-1], strict=False)
        if given.ndim <= len(shape) and all(size == 1 or size == whole for size, whole in sizes):
            return given
    wanted = " or ".join(str(list(shape)) for shape in shapes)
    raise ValueError(f"{name} is {list(given.shape)}, and this format and shape need {wanted}.")


def outer_shapes(shape: tuple[int, ...]) -> tuple[tuple[int, ...], ...]:
    return (*shape[:-2], 1, 1), (*shape[:-1], 1)


def adopt(
    codes: Tensor,
    scales: Tensor,
    format: Format,
    zero_points: Tensor | None,
    outer_scale: Tensor | float | None,
    g_idx: Tensor | None,
    shape: Sequence[int] | None,
    packed: bool | None,
    blocked_scales: bool,
    repack: bool = True,
) -> Parts:
    """See `QuantizedTensor.from_parts`. Without `repack`, parts stay as they lie, which suits a single product."""
    check_plain("codes", codes)
    if isinstance(outer_scale, float | Real):
        outer_scale = torch.full((), float(outer_scale), dtype=torch.float32, device=codes.device)
    optional = {"zero_points": zero_points, "outer_scale": outer_scale, "g_idx": g_idx}
    for name, part in {"scales": scales, **{k: v for k, v in optional.items() if v is not None}}.items():
        check_plain(name, part, codes.device)
    if codes.ndim < 2:
        raise ValueError(f"codes must have two axes or more, and is {list(codes.shape)}.")
    codes, shape = _codes(codes.detach(), format, shape, packed)
    sizes = scales_shape(format, shape)
    scales = _scales(scales.detach(), format)
    scales = _unblocked(scales, sizes) if blocked_scales else _per_block("scales", scales, sizes)
    order = None if g_idx is None else _order(g_idx, format, shape)
    if order is not None:
        codes = stored.gathered(codes, format, order.expand(shape))
    zero_points = _zero_points(zero_points, format, scales)
    parts = Parts(format, shape, codes, scales, zero_points, _outer(outer_scale, format, shape, codes.device), order)
    if not repack:
        return parts if codes.stride(-1) == 1 else parts._replace(codes=codes.contiguous())
    return stored.arranged(stored.in_order(parts, woven=True))


def _codes(
    codes: Tensor, format: Format, shape: Sequence[int] | None, packed: bool | None
) -> tuple[Tensor, tuple[int, ...]]:
    """The codes in the plain order, and the shape of their matrices."""
    element = ELEMENTS[format.element]
    if codes.dtype == torch.float4_e2m1fn_x2 and format.element == "e2m1":
        codes = codes.view(torch.uint8)
    if packed is None:
        packed = element.bits == 4 and codes.dtype == torch.uint8
    if packed and (element.bits == 8 or codes.dtype != torch.uint8):
        raise TypeError(f"Packed codes are 4-bit ones in uint8, not {format.element} in {codes.dtype}.")
    whole = (*codes.shape[:-1], codes.shape[-1] * (2 if packed else 1))
    if shape is not None and not (isinstance(shape, Sequence) and all(isinstance(n, _SIZES) for n in shape)):
        raise TypeError(f"shape={shape!r} must be a sequence of integers.")
    shape = whole if shape is None else tuple(shape)
    if shape != whole and not (packed and shape == (*whole[:-1], whole[-1] - 1)):
        how = "two to a byte" if packed else "one to an element"
        raise ValueError(f"codes is {list(codes.shape)}, {how}, which does not fit shape={list(shape)}.")
    if packed:
        spare = stored.codes_shape(format, shape)[-1] - codes.shape[-1]
        return F.pad(codes, (0, spare)) if spare else codes, shape
    if element.dtype.is_floating_point:
        if codes.dtype not in (element.dtype, torch.uint8):
            raise TypeError(f"codes has dtype {codes.dtype}. {format.element} codes are {element.dtype}.")
        return codes.view(element.dtype), shape
    codes = integers("codes", codes, format)
    return stored.packed(codes) if element.bits == 4 else codes, shape


def code_range(format: Format) -> tuple[int, int]:
    """Of an integer element, or of the bits of an e2m1 one."""
    return ELEMENTS[format.element].codes or (0, 15)


def integers(name: str, given: Tensor, format: Format) -> Tensor:
    element, (low, high) = ELEMENTS[format.element], code_range(format)
    if given.dtype not in _INTEGERS:
        raise TypeError(f"{name} has dtype {given.dtype}. It must hold integers from {low} to {high}.")
    if given.numel() and _has_values(given) and not (given.dtype == element.dtype == torch.int8):
        least, most = map(int, given.aminmax())
        if least < low or most > high:
            hint = "Add 8 to signed ones." if element.bits == 4 else "Subtract 128 from unsigned ones."
            raise ValueError(f"{name} runs from {least} to {most}, and must lie from {low} to {high}. {hint}")
    return given.to(element.dtype)


def _scales(scales: Tensor, format: Format) -> Tensor:
    wanted = format.scale_dtype
    if wanted is not None and wanted.itemsize == 1 and scales.dtype == torch.uint8:
        return scales.view(wanted)
    if scales.dtype == wanted or (scales.dtype in FLOATS and wanted in (None, torch.float32)):
        return scales.to(wanted or scales.dtype)
    raise TypeError(
        f"scales has dtype {scales.dtype}, and {format} has {wanted or 'bfloat16, float16 or float32'}. "
        "Cast them, or pass a Format with that scale_dtype."
    )


def _per_block(name: str, given: Tensor, sizes: tuple[int, ...]) -> Tensor:
    """One value may serve all blocks. Other broadcasting would hide a wrong block size."""
    view = fitted(name, given, sizes)
    if view.numel() not in (1, math.prod(sizes)) or (view.numel() == 1 and sizes[-1] > 1):
        raise ValueError(f"{name} is {list(given.shape)}, and this format and shape need {list(sizes)}.")
    return view.expand(sizes)


def _unblocked(scales: Tensor, sizes: tuple[int, ...]) -> Tensor:
    """From the layout of Blackwell's tensor cores: tiles of 128 by 4, in which rows 32 apart are neighbours."""
    *batch, rows, columns = sizes
    down, across = -(-rows // 128), -(-columns // 4)
    if scales.numel() != (count := math.prod(batch) * down * across * 512):
        raise ValueError(f"scales has {scales.numel()} elements. Blocked scales for {list(sizes)} have {count}.")
    tiles = scales.reshape(*batch, down, across, 32, 4, 4).transpose(-4, -2)
    return tiles.reshape(*batch, down * 128, across * 4)[..., :rows, :columns]


def _zero_points(given: Tensor | None, format: Format, scales: Tensor) -> Tensor | None:
    if given is None and format.zero_point == "none":
        return None
    if given is None:
        raise ValueError(f"{format} needs zero_points. For symmetric codes, pass a Format with zero_point='none'.")
    if format.zero_point == "none":
        raise ValueError(f"zero_points was given, and {format} has none. Pass a Format that says which kind they are.")
    if format.zero_point == "int":
        given = integers("zero_points", given, format)
    elif given.dtype not in FLOATS or scales.dtype not in (given.dtype, torch.float32):
        raise TypeError(f"zero_points has dtype {given.dtype}. Float ones have the scales' dtype, {scales.dtype}.")
    return _per_block("zero_points", given.detach().to(zero_point_dtype(format, scales.dtype)), tuple(scales.shape))


def _outer(given: Tensor | None, format: Format, shape: tuple[int, ...], device: torch.device) -> Tensor | None:
    if not has_outer_scale(format):
        if given is not None:
            raise ValueError(f"outer_scale was given, and {format} has none: only e4m3 scales have one.")
        return None
    if given is None:
        given = torch.ones((), dtype=torch.float32, device=device)
    if given.dtype not in FLOATS:
        raise TypeError(f"outer_scale has dtype {given.dtype}. It must be float32 or narrower.")
    view = fitted("outer_scale", given.detach().float(), *outer_shapes(shape))
    return view.expand(*shape[:-2], view.shape[-2] if view.ndim > 1 else 1, 1)


def _order(g_idx: Tensor, format: Format, shape: tuple[int, ...]) -> Tensor | None:
    """The columns, sorted by group. None if they are so already."""
    if g_idx.dtype not in _INTEGERS:
        raise TypeError(f"g_idx has dtype {g_idx.dtype}. It must hold integers.")
    if g_idx.shape not in (shape[-1:], (*shape[:-2], shape[-1])):
        raise ValueError(f"g_idx is {list(g_idx.shape)}. It must name a group for each of {shape[-1]} columns.")
    groups, order = g_idx.long().sort(stable=True)
    size = block_shape(format, shape)[1]
    if _has_values(g_idx):
        if not torch.equal(groups, (torch.arange(shape[-1], device=g_idx.device) // size).expand_as(groups)):
            raise ValueError(f"g_idx must count groups from 0, and give each {size} columns. The last may have fewer.")
        if torch.equal(groups, g_idx.long()):
            return None
    return order.unsqueeze(-2).expand(*shape[:-2], 1, shape[-1])


def check_stored(parts: Parts) -> None:
    """Raises unless the parts are as `Parts` describes them, so that no kernel leaves their memory."""
    format, shape, scale_dtype = parts.format, parts.shape, parts.scales.dtype
    sizes = [scales_shape(format, shape)]
    expected: dict[str, tuple[Any, Sequence[tuple[int, ...]]]] = {
        "codes": ([ELEMENTS[format.element].dtype], [stored.codes_shape(format, shape)]),
        "scales": ([format.scale_dtype] if format.scale_dtype else FLOATS, sizes),
    }
    if format.zero_point != "none":
        expected["zero_points"] = [zero_point_dtype(format, scale_dtype)], sizes
    if has_outer_scale(format):
        expected["outer"] = [torch.float32], outer_shapes(shape)
    if parts.order is not None:
        expected["order"] = [torch.int64], [(*shape[:-2], 1, shape[-1])]
    if parts.tensors.keys() != expected.keys():
        raise ValueError(f"{format} is stored as {', '.join(expected)}, not as {', '.join(parts.tensors)}.")
    for name, tensor in parts.tensors.items():
        check_plain(name, tensor, parts.codes.device)
        dtypes, shapes = expected[name]
        if tensor.dtype not in dtypes or tensor.shape not in shapes:
            raise ValueError(f"{name} is {list(tensor.shape)} of {tensor.dtype}, unlike {format} of {list(shape)}.")
    if parts.codes.numel() and parts.codes.shape[-1] > 1 and parts.codes.stride(-1) != 1:
        raise ValueError("codes must have dense rows.")
    order = parts.order
    if order is not None and not order.is_meta and (order.sort()[0] != torch.arange(shape[-1]).to(order)).any():
        raise ValueError("order must name each column once.")
