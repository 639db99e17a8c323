"""Runs the definition on bands of rows, where there is no kernel. Its fp32 temporaries then stay small."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from gemmsmith._formats import ELEMENTS, Format, block_shape, has_outer_scale, scales_shape
from gemmsmith._quantized import definition, rows
from gemmsmith._quantized.parts import Parts, arranged, empty, in_order, loosened, tightened

ELEMENTS_IN_A_BAND = 2**19

Band = tuple[slice, ...]  # of each axis but the last


def narrow(x: Tensor, format: Format, scale: Tensor | None, zero_point: Tensor | None) -> Parts:
    """Takes what `definition.encode` does."""
    if x.numel() <= ELEMENTS_IN_A_BAND:
        return arranged(_encoded(x, format, scale, zero_point))
    shape = tuple(x.shape)
    made, tall = empty(format, shape, format.scale_dtype or x.dtype, x.device), block_shape(format, shape)[0]
    if has_outer_scale(format):
        made = made._replace(outer=_outer(x, format, scale))
    sizes = scales_shape(format, shape)
    for band in _bands(shape, tall):
        blocks = (*band[:-1], slice(band[-1].start // tall, -(-band[-1].stop // tall)))
        target = _cut(made, band)
        given, zero = (None if t is None else t.expand(sizes)[blocks] for t in (scale, zero_point))
        found = _encoded(x[band], format, given if target.outer is None else target.outer, zero)
        for name, tensor in found._replace(outer=None).tensors.items():
            target.tensors[name].copy_(tensor)
    return made


def widen(parts: Parts, dtype: torch.dtype) -> Tensor:
    if math.prod(parts.shape) <= ELEMENTS_IN_A_BAND:
        return definition.decode(loosened(parts)).to(dtype).contiguous()
    made = parts.codes.new_empty(parts.shape, dtype=dtype)
    tall = 1 if parts.format.block[0] == -1 else block_shape(parts.format, parts.shape)[0]
    for band in _bands(parts.shape, tall):
        made[band] = definition.decode(loosened(_cut(parts, band)))
    return made


def _encoded(x: Tensor, format: Format, scale: Tensor | None, zero_point: Tensor | None) -> Parts:
    return in_order(tightened(definition.encode(x, format, scale, zero_point)), woven=True)


def _outer(x: Tensor, format: Format, given: Tensor | None) -> Tensor:
    peaks = x.new_zeros((*x.shape[:-1], 1), dtype=torch.float32)
    for band in _bands(tuple(x.shape), 1) if given is None else ():
        peaks[band] = x[band].abs().nan_to_num(0.0, 0.0).amax(-1, keepdim=True)
    outer = definition.outer_scale(peaks, ELEMENTS[format.element].peak, given)
    return outer.clone(memory_format=torch.contiguous_format)


def _bands(shape: tuple[int, ...], tall: int) -> Iterator[Band]:
    """None cuts a block of `tall` rows."""
    steps = [max(1, ELEMENTS_IN_A_BAND // math.prod(shape[axis + 1 :])) for axis in range(len(shape) - 1)]
    steps[-1] = -(-steps[-1] // tall) * tall
    axes = zip(shape[:-1], steps, strict=True)
    return itertools.product(*([slice(at, min(at + step, size)) for at in range(0, size, step)] for size, step in axes))


def _cut(parts: Parts, band: Band) -> Parts:
    """A view."""
    for dim, piece in enumerate(band, -len(parts.shape)):
        found = rows.sliced(parts, dim, piece.start, piece.stop, 1)
        assert found is not None
        parts = found[0]
    return parts
