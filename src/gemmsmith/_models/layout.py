"""One quantized matrix in the compressed-tensors layout: its scheme in `config.json`, and its tensors."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gemmsmith._formats import E4M3, E8M0, Format, as_format
from gemmsmith._models.layers import Activations
from gemmsmith._quantized import parts as stored
from gemmsmith._quantized import rows
from gemmsmith._quantized.tensor import QuantizedTensor, wrap

_LEAST_GROUP = 16
_PACKED = "pack-quantized"
_BY_NAME = {"nvfp4": "nvfp4-pack-quantized", "mxfp4": "mxfp4-pack-quantized", "mxfp8": "mxfp8-quantized"}


class Unholdable(ValueError):
    """The message says what the layout has no place for."""


def scheme(q: QuantizedTensor, activations: Activations | None) -> dict[str, Any]:
    """A config group but for its targets."""
    if q._transposed:
        raise Unholdable("blocks that lie along the output's axis")
    format, depth = _held_format(q), q.shape[-1]
    weights = _arguments(format, depth, "channel") | {"dynamic": False, "actorder": None}
    if q._parts.order is not None:
        if format.element not in ("int4", "int8") or format.block[1] == -1:
            raise Unholdable(f"an order of columns in {format}")
        weights["actorder"] = "group"
    if q.outer_scale is not None and (q.outer_scale != q.outer_scale[0]).any():
        raise Unholdable("an outer scale for each row")
    inputs = None if activations is None else input_arguments(activations, depth)
    return {"format": _layout(format, activations), "weights": weights, "input_activations": inputs}


def tensors(q: QuantizedTensor, activations: Activations | None) -> dict[str, Tensor]:
    """By their names within the layer, for a matrix that has a scheme."""
    q = _regrouped(q, _held_format(q))
    format, scales = q.format, q.scales
    made = {"weight_scale": scales.view(torch.uint8) if scales.dtype == E8M0 else scales}
    if format.block == (-1, -1):
        made["weight_scale"] = scales.reshape(1)
    if _layout(format, activations) == _PACKED:
        made |= {"weight_packed": _words(_unsigned(q.codes)), "weight_shape": torch.tensor(q.shape)}
        if q.zero_points is not None:
            zeros = _unsigned(q.zero_points.T)
            zeros = stored.packed(zeros)[:, : (q.shape[0] + 1) // 2] if format.bits == 4 else zeros
            made["weight_zero_point"] = _words(zeros).T
    else:
        made["weight_packed" if format.bits == 4 else "weight"] = q.codes
    if q.outer_scale is not None:
        made["weight_global_scale"] = 1 / q.outer_scale[0]
    if (g_idx := q.g_idx) is not None:
        made["weight_g_idx"] = g_idx
    if activations is not None and activations.scale is not None:
        scale = activations.scale.reshape(1)
        made |= {"input_global_scale": 1 / scale} if activations.format == "nvfp4" else {"input_scale": scale}
        if activations.zero_point is not None:
            made["input_zero_point"] = activations.zero_point.reshape(1).to(torch.int8)
    return made


def reciprocals(q: QuantizedTensor, activations: Activations | None) -> dict[str, str]:
    """Notes for the file's metadata. Global scales are stored inverted, and inverting twice may change the last bit."""
    is_inverted = activations is not None and activations.format == "nvfp4"
    scales = {"weight": q.outer_scale, "input": activations.scale if activations and is_inverted else None}
    exact = {side: scale.flatten()[0].cpu() for side, scale in scales.items() if scale is not None}
    return {f"{side}_global_scale.reciprocal": repr(t.item()) for side, t in exact.items() if 1 / (1 / t) != t}


def _held_format(q: QuantizedTensor) -> Format:
    """One that holds the same values with the same codes, by repeating scales where it must."""
    format, (down, across), depth = q.format, q.format.block, q.shape[-1]
    if format.name in _BY_NAME or (format.element == "e4m3" and down > 1 and across > 1):
        return format
    if format.block == (-1, -1) and format.zero_point == "none":
        return format
    if across != -1 and depth % across and q._parts.order is None:
        shared = math.gcd(depth, across)
        across = depth if depth < across else shared if shared >= _LEAST_GROUP else across
    return replace(format, block=(1, across))


def _regrouped(q: QuantizedTensor, format: Format) -> QuantizedTensor:
    if format == q.format:
        return q
    parts = rows.by_row(q._parts)
    if format.block[1] != -1:
        blocks = torch.arange(0, q.shape[-1], format.block[1], device=q.device) // q.format.block[1]
        zeros = None if parts.zero_points is None else parts.zero_points[:, blocks]
        parts = parts._replace(scales=parts.scales[:, blocks], zero_points=zeros)
    return wrap(parts._replace(format=format), q.dtype)


def _arguments(format: Format, depth: int, for_rows: str) -> dict[str, Any]:
    """What weights and activations have in common."""
    if format.zero_point == "float":
        raise Unholdable("float zero points")
    if format.name not in _BY_NAME and (format.element in ("e5m2", "e2m1") or format.scale_dtype in (E4M3, E8M0)):
        raise Unholdable(str(format))
    kind = "int" if format.element.startswith("int") else "float"
    made: dict[str, Any] = {"num_bits": format.bits, "type": kind, "symmetric": format.zero_point == "none"}
    down, across = format.block
    if across == -1:
        return made | {"strategy": "tensor" if down == -1 else for_rows}
    if down != 1:
        return made | {"strategy": "block", "block_structure": [down, across]}
    if depth % across:
        raise Unholdable(f"groups of {across} in rows of {depth}")
    if format.name in _BY_NAME:
        made["scale_dtype"] = str(E4M3 if format == "nvfp4" else torch.uint8)
    return made | {"strategy": "tensor_group" if format == "nvfp4" else "group", "group_size": across}


def input_arguments(activations: Activations, depth: int) -> dict[str, Any]:
    format, scale = as_format(activations.format), activations.scale
    if format.block[0] != 1 and format.block != (-1, -1):
        raise Unholdable(f"activations in {format}")
    if scale is None and format == "nvfp4":
        raise Unholdable("nvfp4 activations without a calibrated scale")
    if scale is not None and not (format == "nvfp4" or (format.block, format.bits) == ((-1, -1), 8)):
        raise Unholdable(f"a static scale for activations in {format}")
    try:
        return _arguments(format, depth, "token") | {"dynamic": "local" if format == "nvfp4" else scale is None}
    except Unholdable as error:
        raise Unholdable(f"{error}, for activations") from None


def _layout(format: Format, activations: Activations | None) -> str:
    """As llmcompressor chooses."""
    if format.name in _BY_NAME:
        return _BY_NAME[format.name]
    if format.element == "e4m3":
        return "naive-quantized" if activations is None else "float-quantized"
    is_plain = (format.element, format.zero_point) == ("int8", "none")
    return "int-quantized" if is_plain and activations is not None else _PACKED


def _unsigned(codes: Tensor) -> Tensor:
    """The layout stores integers plus half their range, as we do those of 4 bits."""
    return codes.view(torch.uint8) ^ 128 if codes.dtype == torch.int8 else codes


def _words(data: Tensor) -> Tensor:
    """Rows of bytes as little-endian int32, filled up with zeros."""
    padded = F.pad(data, (0, -data.shape[-1] % 4))
    return padded.flatten().view(torch.int32).view(len(data), -1)
