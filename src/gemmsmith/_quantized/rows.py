"""Picks, regroups and joins the rows and matrices of stored parts. No value ever changes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from gemmsmith._formats import block_shape
from gemmsmith._quantized.parts import RUN, Parts, arranged, as_bits, in_order


def by_row(parts: Parts) -> Parts:
    """With scales and zero points repeated for each row of a block, so that rows can be taken apart."""
    if parts.format.block[0] == 1:
        return parts
    blocks = torch.arange(parts.shape[-2], device=parts.codes.device) // block_shape(parts.format, parts.shape)[0]
    return parts._replace(
        format=replace(parts.format, block=(1, parts.format.block[1])),
        scales=_selected(parts.scales, -2, blocks),
        zero_points=None if parts.zero_points is None else _selected(parts.zero_points, -2, blocks),
    )


def outer_by_row(parts: Parts) -> Parts:
    return parts if parts.outer is None else parts._replace(outer=parts.outer.expand(*parts.shape[:-1], 1))


def _selected(tensor: Tensor, dim: int, index: Tensor) -> Tensor:
    return as_bits(tensor).index_select(dim, index).view(tensor.dtype)


def _resized(parts: Parts, dim: int, size: int) -> tuple[int, ...]:
    return (*parts.shape[:dim], size, *parts.shape[dim:][1:])


def _cut(tensor: Tensor, dim: int, start: int, end: int, step: int = 1) -> Tensor:
    cut: Tensor = torch.ops.aten.slice.Tensor(tensor, dim, start, end, step)
    return cut


def sliced(parts: Parts, dim: int, start: int, end: int, step: int) -> tuple[Parts, bool] | None:
    """The slice, and whether writing to it changes just that slice of `parts`. None if it would split a row's blocks.

    `dim` is negative, and `0 <= start <= end <= size`.
    """
    size = parts.shape[dim]
    shape = _resized(parts, dim, (end - start + step - 1) // step)
    if dim < -2:
        return parts.mapped(lambda t: _cut(t, dim, start, end, step), shape), True
    block = parts.format.block[dim]
    on_block = block in (1, -1) or (start % block == 0 and step == 1)
    codes = start, end, step
    if dim == -1:
        run = RUN if parts.format.bits == 4 else 1
        if not on_block or step > 1 or start % run or parts.order is not None:
            return None
        if run > 1:
            codes = start // 2, (end + RUN - 1) // RUN * (RUN // 2), 1
        own = end == size or end % run == 0
    elif not on_block:
        piece = sliced(by_row(parts), dim, start, end, step)
        assert piece is not None
        return _with_scales_arranged(piece[0]), False
    else:
        own = parts.order is None

    def blocks(tensor: Tensor) -> Tensor:
        return tensor if block == -1 else _cut(tensor, dim, start // block, (end + block - 1) // block, step)

    outer = parts.outer
    outer_is_cut = outer is not None and dim == -2 and outer.shape[-2] == size
    made = parts._replace(
        shape=shape,
        codes=_cut(parts.codes, dim, *codes),
        scales=blocks(parts.scales),
        zero_points=None if parts.zero_points is None else blocks(parts.zero_points),
        outer=_cut(outer, dim, start, end, step) if outer is not None and outer_is_cut else outer,
    )
    return made, own and block != -1 and (end == size or end % block == 0) and (outer is None or outer_is_cut)


def _with_scales_arranged(parts: Parts) -> Parts:
    """The codes stay a view."""
    return arranged(parts._replace(codes=parts.codes[..., :0]))._replace(codes=parts.codes)


def selected(parts: Parts, dim: int, index: Tensor) -> Parts:
    """A copy of the rows or matrices that a vector names. `dim` is negative."""
    shape = _resized(parts, dim, index.shape[0])
    if dim < -2:
        return arranged(parts.mapped(lambda t: _selected(t, dim, index), shape))
    if parts.format.block[0] != 1:
        parts = by_row(parts)
    shared = {"order": parts.order}
    if parts.outer is not None and parts.outer.shape[-2] == 1:
        shared["outer"] = parts.outer
    rest = parts._replace(**dict.fromkeys(shared)).mapped(lambda t: _selected(t, dim, index), shape)  # type: ignore[arg-type]
    return arranged(rest._replace(**{name: t.clone() for name, t in shared.items() if t is not None}))  # type: ignore[arg-type]


def reshaped(parts: Parts, shape: tuple[int, ...]) -> Parts | None:
    """The same rows in other matrices. None if the rows of one would need different orders."""
    if shape[-2] == parts.shape[-2]:
        return parts.mapped(lambda t: t.reshape(*shape[:-2], *t.shape[-2:]), shape)
    batch, is_one = shape[:-2], math.prod(parts.shape[:-2]) == 1
    if parts.order is not None and not is_one:
        return None
    shared = {"order": parts.order}
    if is_one and parts.outer is not None and parts.outer.shape[-2] == 1:
        shared["outer"] = parts.outer
    block = parts.format.block[0]
    if block == -1 or parts.shape[-2] % block or shape[-2] % block:
        parts, block = by_row(parts), 1
    rest = outer_by_row(parts._replace(**dict.fromkeys(shared)))  # type: ignore[arg-type]
    tensors = {
        name: t.reshape(*batch, shape[-2] // (block if name in ("scales", "zero_points") else 1), t.shape[-1])
        for name, t in rest.tensors.items()
    }
    tensors |= {name: t.reshape(1, -1).expand(*batch, 1, -1) for name, t in shared.items() if t is not None}
    return rest._replace(shape=shape, **tensors)  # type: ignore[arg-type]


def joined(listed: Sequence[Parts], dim: int) -> Parts | None:
    """A copy of all, along rows or a batch axis. None if no format can hold that. `dim` is negative."""
    if dim == -2:
        block = listed[0].format.block[0]
        if block == -1 or any(parts.shape[-2] % block for parts in listed[:-1]):
            listed = list(map(by_row, listed))
    if len({parts.format.block[0] for parts in listed}) > 1:
        listed = list(map(by_row, listed))
    if dim == -2 or len({parts.outer.shape[-2] for parts in listed if parts.outer is not None}) > 1:
        listed = list(map(outer_by_row, listed))
    if any(parts.format != listed[0].format or parts.scales.dtype != listed[0].scales.dtype for parts in listed):
        listed = list(map(_with_wide_scales, listed))
    first = listed[0]
    if any(parts.format != first.format for parts in listed):
        return None
    order = None
    if any(parts.order is not None for parts in listed):
        orders = list(map(column_order, listed))
        if dim == -2 and not all(other is orders[0] or _are_equal(other, orders[0]) for other in orders):
            return None
        order = orders[0].clone() if dim == -2 else torch.cat(orders, dim)
    pieces = [in_order(parts._replace(order=None), woven=True).tensors for parts in listed]
    tensors = {
        name: torch.cat([as_bits(piece[name]) for piece in pieces], dim).view(tensor.dtype)
        for name, tensor in pieces[0].items()
    }
    shape = _resized(first, dim, sum(parts.shape[dim] for parts in listed))
    return arranged(Parts(first.format, shape, **tensors, order=order, woven=first.format.bits == 4))


def _are_equal(first: Tensor, second: Tensor) -> bool:
    """False where there are no values to compare."""
    return type(first) is Tensor and not first.is_meta and torch.equal(first, second)


def _with_wide_scales(parts: Parts) -> Parts:
    if parts.scales.dtype.itemsize == 1:
        return parts
    zeros = parts.zero_points
    return parts._replace(
        format=replace(parts.format, scale_dtype=torch.float32),
        scales=parts.scales.float(),
        zero_points=zeros.float() if zeros is not None and zeros.is_floating_point() else zeros,
    )


def column_order(parts: Parts) -> Tensor:
    """`parts.order`, or the one that moves nothing."""
    if parts.order is not None:
        return parts.order
    return torch.arange(parts.shape[-1], device=parts.codes.device).expand(*parts.shape[:-2], 1, -1)
