"""Reads the layouts with float codes: DeepSeek's fp8, ModelOpt's, and gpt-oss's MXFP4 experts."""

from __future__ import annotations

from dataclasses import replace

import torch

from gemmsmith._checkpoints.files import Shape, Tensors
from gemmsmith._checkpoints.settings import Settings
from gemmsmith._checkpoints.stored import FP8, Decode, Decoded, Layer, Reader, adopted, read_scales
from gemmsmith._formats import NAMED, Format


def fp8(settings: Settings) -> Reader:
    block = settings.block("weight_block_size") if settings.has("weight_block_size") else (-1, -1)
    is_static = settings.choice("activation_scheme", ["dynamic", "static"], "dynamic") == "static"

    def read(layer: Layer) -> Decode:
        # Despite its name, `weight_scale_inv` multiplies.
        scale = "weight_scale" if layer.has("weight_scale") else "weight_scale_inv"
        if not is_static:
            return _fp8_layer(layer, block, scale, Format("e4m3", (1, block[1])), None)
        calibrated = "activation_scale" if layer.has("activation_scale") else "input_scale"
        return _fp8_layer(layer, block, scale, NAMED["fp8_tensor"], calibrated)

    return read


def modelopt(settings: Settings) -> Reader:
    if settings.choice("quant_algo", ["FP8", "NVFP4"]) == "FP8":
        return lambda layer: _fp8_layer(layer, (-1, -1), "weight_scale", NAMED["fp8_tensor"], "input_scale")
    format = replace(NAMED["nvfp4"], block=(1, settings.size("group_size", 16)))

    def read(layer: Layer) -> Decode:
        codes = layer.take("weight", ["U8"], (layer.shape[0], (layer.shape[1] + 1) // 2))
        scales = layer.scales("weight_scale", format)
        outer, input_scale = layer.scalar("weight_scale_2"), layer.scalar("input_scale")

        def decode() -> Decoded:
            weight = layer.weight(codes.read(layer.device), scales, format, outer=layer.calibrated(outer))
            return Decoded(weight, format, layer.calibrated(input_scale))

        return decode

    return read


def _fp8_layer(layer: Layer, block: tuple[int, int], scale: str, inputs: Format, calibrated: str | None) -> Decode:
    codes = layer.take("weight", list(FP8), layer.shape)
    format = Format(FP8[codes.dtype], block)
    scales = layer.scales(scale, format)
    input_scale = None if calibrated is None else layer.scalar(calibrated)

    def decode() -> Decoded:
        weight = layer.weight(codes.read(layer.device), scales, format)
        return Decoded(weight, inputs, None if input_scale is None else layer.calibrated(input_scale))

    return decode


def mxfp4_experts(tensors: Tensors, name: str, shape: Shape, dtype: torch.dtype, device: torch.device) -> Decode:
    """For a stack `[E, N, K]`."""
    format, (*rows, depth) = NAMED["mxfp4"], shape
    groups = (*rows, (depth + 31) // 32)
    blocks = tensors.take(f"{name}_blocks").checked(["U8"], (*groups, 16))
    scales = tensors.take(f"{name}_scales").checked(["U8", "F8_E8M0"], groups)

    def decode() -> Decoded:
        codes = blocks.read(device).flatten(-2)
        return Decoded(adopted(codes, read_scales(scales, format, device), format, shape, dtype))

    return decode
