"""Quantizes and widens plain tensors, with no gradients. A compiler sees one op for each, and so gets the same bits."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from gemmsmith._formats import Format, has_outer_scale, parsed
from gemmsmith._quantized import bands, definition, kernels
from gemmsmith._quantized.parts import Parts, assembled, empty
from gemmsmith._torch import dispatch_mode_count

Scale = Tensor | float | None


def is_real(tensor: Tensor) -> bool:
    """Whether it has memory, and no tracer is watching."""
    return type(tensor) is Tensor and not dispatch_mode_count() and not tensor.is_meta


def narrow(x: Tensor, format: Format, scale: Scale = None, zero_point: Tensor | None = None) -> Parts:
    """Takes what `definition.encode` does, or a number for a scale. 4-bit codes are woven."""
    if is_real(x):
        return _narrow(x, format, scale, zero_point)
    tensors = torch.ops.gemmsmith.quantize(x, format._text, as_tensor(scale, x), zero_point)
    return assembled(format, tuple(x.shape), tensors, woven=True)


def widen(parts: Parts, dtype: torch.dtype) -> Tensor:
    """The values, as a contiguous tensor of `parts.shape`. One kernel on a GPU."""
    return widen_all((parts,), dtype)[0]


def widen_all(listed: Sequence[Parts], dtype: torch.dtype) -> list[Tensor]:
    """As `widen`. On a GPU, a short list in one format takes one launch."""
    if listed and is_real(listed[0].codes):
        return _widen_all(listed, dtype)
    op = torch.ops.gemmsmith.widen
    return [op(list(p.tensors.values()), p.format._text, p.woven, p.shape[-1], dtype) for p in listed]


def as_tensor(scale: Scale, x: Tensor) -> Tensor | None:
    return torch.full((), scale, dtype=torch.float32, device=x.device) if isinstance(scale, float) else scale


def _narrow(x: Tensor, format: Format, scale: Scale, zero_point: Tensor | None) -> Parts:
    if x.is_cuda and (parts := kernels.narrow(x.resolve_neg(), format, scale, zero_point)):
        return parts
    return bands.narrow(x, format, as_tensor(scale, x), zero_point)


def _widen_all(listed: Sequence[Parts], dtype: torch.dtype) -> list[Tensor]:
    if listed[0].codes.is_cuda and (made := kernels.widen(listed, dtype)):
        return made
    return [bands.widen(parts, dtype) for parts in listed]


def _quantize_op(x: Tensor, format: str, scale: Tensor | None, zero_point: Tensor | None) -> list[Tensor]:
    return list(_narrow(x, parsed(format), scale, zero_point).tensors.values())


def _quantize_shapes(x: Tensor, format: str, scale: Tensor | None, zero_point: Tensor | None) -> list[Tensor]:
    known = parsed(format)
    tensors = list(empty(known, tuple(x.shape), known.scale_dtype or x.dtype, x.device).tensors.values())
    if has_outer_scale(known):
        tensors.append(x.new_empty(definition.outer_shape(x, scale), dtype=torch.float32))
    return tensors


def _widen_op(tensors: list[Tensor], format: str, woven: bool, depth: int, dtype: torch.dtype) -> Tensor:
    return _widen_all((assembled(parsed(format), (*tensors[0].shape[:-1], depth), tensors, woven),), dtype)[0]


def _widen_shape(tensors: list[Tensor], format: str, woven: bool, depth: int, dtype: torch.dtype) -> Tensor:
    return tensors[0].new_empty((*tensors[0].shape[:-1], depth), dtype=dtype)


_library = torch.library.Library("gemmsmith", "FRAGMENT")
_library.define("quantize(Tensor x, str format, Tensor? scale, Tensor? zero_point) -> Tensor[]")
_library.define("widen(Tensor[] parts, str format, bool woven, SymInt depth, ScalarType dtype) -> Tensor")
for _name, _run, _shapes in (("quantize", _quantize_op, _quantize_shapes), ("widen", _widen_op, _widen_shape)):
    _library.impl(_name, _run, "CompositeExplicitAutograd")
    _library.impl(_name, _shapes, "Meta")
