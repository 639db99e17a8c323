"""`quantize` inside an epilogue: the definition is traced, and a tensor is made again from what the kernel stores."""

from __future__ import annotations

import functools
import json
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from gemmsmith._epilogue.bundles import Bundle
from gemmsmith._epilogue.stand_ins import StandIns
from gemmsmith._formats import E8M0, FLOATS, Format, has_outer_scale, parsed
from gemmsmith._quantized import convert, definition
from gemmsmith._quantized.parts import RUN, Parts, assembled, loosened, plain_codes, tightened
from gemmsmith._quantized.tensor import QuantizedTensor, straight_through, wrap

WORD = 8  # 4-bit codes in an int32


class Export(NamedTuple):
    """How a quantized result passes through plain, contiguous outputs. As text, it can stand in a compiled graph.

    They are its parts, and then, if it needs a gradient, the unquantized values, which only carry that gradient.
    """

    format: str
    dtype: int  # its place in FLOATS
    depth: int  # of 4-bit codes, whose padding hides it
    flat: bool
    # Given scales owe nothing to the product, but a kernel stores only what has its rows. So these are stored for each.
    repeated: list[str]
    once: bool  # and one row of them stands for all


def export_of(x: Tensor, format: Format, scale: convert.Scale, outer: Tensor | None) -> str:
    repeated, once = [], format.block[0] == -1
    if scale is not None and outer is not None:
        repeated, once = ["outer"], bool(outer.shape[-2] == 1)
    elif scale is not None and format.block in ((1, -1), (-1, -1)):
        repeated = ["scales"] if format.element in ("e4m3", "e5m2") else ["zero_points"]
    depth = int(x.shape[-1]) if format.bits == 4 else 0
    return json.dumps(Export(format._text, FLOATS.index(x.dtype), depth, x.ndim == 1, repeated, once))


@functools.lru_cache(maxsize=256)
def _read(text: str) -> Export:
    return Export(*json.loads(text))


def traced(recorder: StandIns, x: Tensor, format: Format, scale: convert.Scale, zero_point: Tensor | None) -> Tensor:
    """A stand-in for the dequantized values. If the epilogue returns it as it is, the caller gets a QuantizedTensor."""
    matrices = x.detach()[None] if x.ndim == 1 else x.detach()
    loose = _encoded(matrices, format, convert.as_tensor(scale, x), zero_point)
    export = export_of(x, format, scale, loose.outer)
    made = definition.decode(loose).reshape(x.shape).to(x.dtype, copy=True)
    # Where the backward is not traced, autograd runs through the program, and any value may need a gradient.
    trained = torch.is_grad_enabled() and (x.requires_grad or not recorder.differentiates)
    if trained:
        made = made + (x - x.detach())
    tensors = [*_outputs(_read(export), loose, matrices), x]
    join, split = functools.partial(joined, export), functools.partial(exported, export, trained)
    recorder.bundles[id(made)] = Bundle(recorder.node(made), tensors if trained else tensors[:-1], join, split)
    vars(made).update(
        format=format,
        codes=plain_codes(tightened(loose)),
        scales=loose.scales,
        zero_points=loose.zero_points,
        outer_scale=loose.outer,
        g_idx=None,
        dequantize=functools.partial(_dequantized, made.clone(), loose, x),
        _exports=tensors,
    )
    return made


def _encoded(x: Tensor, format: Format, scale: Tensor | None, zero_point: Tensor | None) -> Parts:
    """A partial last block is quantized apart, since no kernel pads the columns of its product."""
    block, depth = format.block[1], x.shape[-1]
    is_separable = (scale is not None) == has_outer_scale(format)
    if not (0 < block < depth and depth % block and is_separable):
        return definition.encode(x, format, scale, zero_point)
    whole, last = (definition.encode(part, format, scale) for part in x.split(depth - depth % block, -1))
    names = whole.tensors.keys() - {"outer"}
    tensors = {name: torch.cat([_movable(p.tensors[name]) for p in (whole, last)], -1) for name in sorted(names)}
    tensors["scales"] = tensors["scales"].view(whole.scales.dtype)
    return whole._replace(shape=tuple(x.shape), **tensors)  # type: ignore[arg-type]


def _movable(tensor: Tensor) -> Tensor:
    """No register holds an e8m0 scale as such."""
    return tensor.view(torch.uint8) if tensor.dtype == E8M0 else tensor


def _dequantized(values: Tensor, loose: Parts, x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    if dtype in (None, x.dtype):
        return values.clone()
    return (definition.decode(loose).reshape(x.shape) + (x - x.detach())).to(dtype)


def exported(export: str, trained: bool, q: Tensor) -> list[Tensor]:
    """The outputs for what `quantize` returned, inside an epilogue or outside."""
    if not isinstance(q, QuantizedTensor):
        tensors: list[Tensor] = vars(q)["_exports"]
        return tensors if trained else tensors[:-1]
    loose = loosened(q._parts)
    return [*_outputs(_read(export), loose, loose.codes), *([q.dequantize()] if trained else [])]


def _outputs(export: Export, loose: Parts, like: Tensor) -> list[Tensor]:
    """`like` has the shape of the matrices."""
    outputs = []
    for name, tensor in loose.tensors.items():
        if name == "codes":
            outputs.append(_words(tensor) if loose.format.bits == 4 else tensor)
            continue
        tensor = _movable(tensor)
        if name in export.repeated:
            tensor = torch.where(torch.ones_like(like[..., :1], dtype=torch.bool), tensor, tensor)
        if name != "outer" and loose.format.block[0] == 1:
            tensor = tensor.movedim(-1, 0)
        outputs.append(tensor.clone(memory_format=torch.contiguous_format))
    return outputs


def _words(codes: Tensor) -> Tensor:
    """A sum packs neighbours. To interleave two slices would be a second pattern of columns, after a gate's."""
    *leading, depth = codes.shape
    shifts = (torch.arange(depth, dtype=torch.int32, device=codes.device) & (WORD - 1)) << 2
    shifted = codes.int() << shifts
    if depth % WORD:
        shifted = F.pad(shifted, (0, -depth % WORD))
    words = shifted.reshape(*leading, (depth + WORD - 1) // WORD, WORD).sum(-1, dtype=torch.int32)
    return F.pad(words, (0, spare)) if (spare := -words.shape[-1] % (RUN // WORD)) else words


def joined(export: str, tensors: Sequence[Tensor]) -> QuantizedTensor:
    """The result, as views of its outputs."""
    text, dtype, depth, flat, repeated, once = _read(export)
    format = parsed(text)
    names = ["scales", *["zero_points"] * (format.zero_point != "none"), *["outer"] * has_outer_scale(format)]
    codes = tensors[0]
    stored = [codes.view(torch.uint8) if format.bits == 4 else codes]
    for name, tensor in zip(names, tensors[1:], strict=False):
        if name != "outer" and format.block[0] == 1:
            tensor = tensor.movedim(0, -1)
        if once and name in repeated:
            tensor = tensor[..., :1, :] if tensor.shape[-2] else tensor.new_ones((*tensor.shape[:-2], 1, 1))
        stored.append(tensor.view(E8M0) if format.scale_dtype == E8M0 else tensor)
    parts = assembled(format, (*codes.shape[:-1], depth) if format.bits == 4 else tuple(codes.shape), stored, False)
    if len(tensors) > len(stored) and tensors[-1].requires_grad:
        return straight_through(tensors[-1], lambda: wrap(parts, FLOATS[dtype], flat=flat))
    return wrap(parts, FLOATS[dtype], flat=flat)
