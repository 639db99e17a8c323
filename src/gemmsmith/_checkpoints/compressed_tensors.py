"""Reads the layout of compressed-tensors, which llmcompressor writes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from gemmsmith._checkpoints import stored
from gemmsmith._checkpoints.files import FLOATS, INTEGERS, Entry
from gemmsmith._checkpoints.patterns import matcher
from gemmsmith._checkpoints.settings import Settings
from gemmsmith._checkpoints.stored import FP8, Decode, Decoded, Layer, Reader
from gemmsmith._formats import E4M3, E8M0, Format, has_outer_scale, scales_shape
from gemmsmith._quantized.parts import packed

# The elements that each layout holds.
LAYOUTS = {
    "pack-quantized": ("int4", "int8"),
    "int-quantized": ("int4", "int8"),
    "float-quantized": ("e4m3",),
    "naive-quantized": ("int4", "int8", "e4m3"),
    "nvfp4-pack-quantized": ("e2m1",),
    "mxfp4-pack-quantized": ("e2m1",),
    "mxfp8-quantized": ("e4m3",),
}
_SCALES = {"nvfp4-pack-quantized": E4M3, "mxfp4-pack-quantized": E8M0, "mxfp8-quantized": E8M0}
_WEIGHT_STRATEGIES = ("tensor", "channel", "group", "block", "tensor_group")
_INPUT_STRATEGIES = ("tensor", "token", "group", "block", "tensor_group")
_Targets = dict[str, Callable[[str], bool] | None]  # each name, class or pattern, with a pattern's matcher


@dataclass(frozen=True)
class _Scheme:
    layout: str
    weights: Format
    is_reordered: bool
    activations: Format | None
    is_static: bool  # of a format with an outer scale, that one alone


def reader(settings: Settings) -> Reader:
    if settings.get("transform_config", dict, {}):
        raise settings.error("transform_config", "is not empty. Rotated weights cannot be read.")
    if settings.get("sparsity_config", dict, {}):
        settings.section("sparsity_config").choice("format", ["dense"], "dense")
    settings.choice("format", [*LAYOUTS, "mixed-precision", "dense"], None)
    ignored, targets = _targets(settings, "ignore"), _Targets()
    schemes: dict[str, _Scheme] = {}
    if settings.has("config_groups") or not settings.has("kv_cache_scheme"):
        groups = settings.section("config_groups")
        for group in map(groups.section, groups.values):
            if group.has("weights") or group.has("input_activations"):
                targets |= (own := _targets(group, "targets"))
                schemes |= dict.fromkeys(own, _scheme(group, settings))
    if schemes:
        settings.choice("quantization_status", ["compressed", "frozen"], "compressed")  # early releases say frozen

    def read(layer: Layer) -> Decode:
        if _match(replace(layer, alias=layer.name), ignored):  # `re:.*gate` does not cover Mixtral's w1
            raise settings.error("ignore", f"covers {layer.name}, which is stored quantized.")
        if (target := _match(layer, targets)) is None:
            raise settings.error("config_groups", f"has no targets that cover {layer.name}, which is stored quantized.")
        return _layer(layer, schemes[target])

    return read


def _targets(settings: Settings, field: str) -> _Targets:
    names = settings.names(field)
    return {name: matcher(name[3:], settings, field) if name.startswith("re:") else None for name in names}


def _match(layer: Layer, targets: _Targets) -> str | None:
    """A name comes first, then a pattern, then a class. Patterns are tried in sorted order, as their writer does."""
    for name in (layer.name, layer.alias):
        if name in targets:
            return name
    for pattern, matches in sorted(pair for pair in targets.items() if pair[1]):
        if matches and (matches(layer.name) or matches(layer.alias)):
            return pattern
    return next((name for name in layer.classes if name in targets), None)


def _scheme(group: Settings, top: Settings) -> _Scheme:
    if group.has("output_activations"):
        raise group.error("output_activations", "is set. Only weights and inputs can be quantized.")
    owner = group if group.has("format") else top
    layout = owner.choice("format", LAYOUTS)
    weights = group.section("weights")
    format = _format(weights, _WEIGHT_STRATEGIES, _SCALES.get(layout))
    if format.element not in LAYOUTS[layout]:
        raise owner.refusal(
            "format", f"It cannot hold the {format.element} that {weights.prefix}num_bits and type name."
        )
    order = weights.values.get("actorder")
    is_reordered = (
        order if isinstance(order, bool) else weights.get("actorder", str, "").lower() in ("group", "dynamic")
    )
    if not group.has("input_activations"):
        return _Scheme(layout, format, is_reordered, None, False)
    inputs = group.section("input_activations")
    activations = _format(inputs, _INPUT_STRATEGIES, None)
    is_local = inputs.values.get("dynamic") == "local"
    is_static = has_outer_scale(activations) if is_local else not inputs.get("dynamic", bool, False)
    if activations.scale_dtype is None:
        activations = replace(activations, scale_dtype=torch.float32) if activations.bits == 8 else activations
    if is_static and activations.block != (-1, -1) and not has_outer_scale(activations):
        raise inputs.refusal("strategy", 'A static scale serves a whole input, so this must be "tensor".')
    return _Scheme(layout, format, is_reordered, activations, is_static)


def _format(args: Settings, strategies: tuple[str, ...], scale_dtype: torch.dtype | None) -> Format:
    bits, symmetric = args.choice("num_bits", [4, 8], 8), args.get("symmetric", bool, True)
    size = args.get("group_size", int, 0)
    strategy = args.choice("strategy", strategies, "tensor" if not size else "channel" if size == -1 else "group")
    if strategy == "block":
        block = args.block("block_structure")
    elif strategy in ("group", "tensor_group"):
        block = 1, args.size("group_size")
    else:
        block = -1 if strategy == "tensor" else 1, -1
    if args.choice("type", ["int", "float"], "int") == "int":
        return stored.integer_format(bits, block, symmetric)
    if not symmetric:
        raise args.refusal("symmetric", "Only integers have zero points.")
    if strategy == "tensor_group":
        scale_dtype = scale_dtype or E4M3
    elif args.get("scale_dtype", str, "").endswith(("uint8", "e8m0fnu")) or (bits, block) == (4, (1, 32)):
        scale_dtype = scale_dtype or E8M0
    return Format("e4m3" if bits == 8 else "e2m1", block, scale_dtype or torch.float32)


def _layer(layer: Layer, scheme: _Scheme) -> Decode:
    format, (rows, depth), device = scheme.weights, layer.shape, layer.device
    if scheme.layout == "pack-quantized":
        codes = layer.take("weight_packed", ["I32"], (rows, stored.words(depth, format.bits)))
    elif format.element == "e2m1":
        codes = layer.take("weight_packed", ["U8"], (rows, (depth + 1) // 2))
    else:
        codes = layer.take("weight", list(FP8) if format.element == "e4m3" else ["I8"], layer.shape)
        format = replace(format, element=FP8.get(codes.dtype, format.element))
    if scheme.layout == "pack-quantized" or layer.has("weight_shape"):
        entry = layer.take("weight_shape", INTEGERS, (2,))
        if (shape := entry.read(torch.device("cpu")).tolist()) != [rows, depth]:
            raise entry.error(f"holds {shape}, and the config calls for {[rows, depth]}.")
    scales = layer.scales("weight_scale", format)
    outer = layer.scalar("weight_global_scale") if has_outer_scale(format) else None
    g_idx = layer.g_idx("weight_g_idx", scheme.is_reordered and format.block[1] != -1)
    zeros = _zeros_entry(layer, format) if format.zero_point == "int" or layer.has("weight_zero_point") else None

    activations, input_scale, input_zero = scheme.activations, None, None
    if activations is not None and has_outer_scale(activations):
        is_calibrated = scheme.is_static or layer.has("input_global_scale")
        input_scale = layer.scalar("input_global_scale") if is_calibrated else None
    elif activations is not None and scheme.is_static:
        input_scale = layer.scalar("input_scale")
        if activations.zero_point == "int" or layer.has("input_zero_point"):
            input_zero = layer.scalar("input_zero_point", (*INTEGERS, *FP8, *FLOATS))

    def decode() -> Decoded:
        if codes.dtype == "I32":
            values = stored.packed_codes(codes.read(device), format.bits)
        else:
            values = packed(_signed(codes, format, device)) if format.element == "int4" else codes.read(device)
        zero_points = None if zeros is None else _zero_points(zeros, format, layer)
        inverse = None if outer is None else layer.calibrated(outer, inverse=True)
        weight = layer.weight(values, scales, format, zero_points, outer=inverse, g_idx=g_idx)
        if activations is None or input_scale is None:
            return Decoded(weight, activations)
        scale = layer.calibrated(input_scale, inverse=has_outer_scale(activations))
        zero = None if input_zero is None else _zero_points(input_zero, activations, layer)
        return Decoded(weight, activations, scale, None if zero is None else zero.reshape(()))

    return decode


def _zeros_entry(layer: Layer, format: Format) -> Entry:
    entry = layer.tensors.take(f"{layer.name}.weight_zero_point")
    if entry.dtype != "I32":
        return layer.per_block("weight_zero_point", ("I8", *FP8, *FLOATS, "U8"), format)
    down, across = scales_shape(format, layer.shape)
    return entry.checked(["I32"], (stored.words(down, format.bits), across))


def _zero_points(entry: Entry, format: Format, layer: Layer) -> Tensor | None:
    """None for a symmetric format, whose zeros early releases store all the same."""
    if entry.dtype == "I32" and entry.name.endswith("weight_zero_point"):
        down = scales_shape(format, layer.shape)[0]
        unsigned = stored.fields(entry.read(layer.device).mT, format.bits)[:, :down].mT
        if format.zero_point == "int":
            return stored.zero_points(unsigned, format.bits)
        is_centred = (unsigned == 1 << format.bits - 1).all()
    elif format.zero_point == "int":
        return _signed(entry.checked(INTEGERS), format, layer.device)
    else:
        is_centred = (entry.read(layer.device).float() == 0).all()
    if not is_centred:
        raise entry.error("is not zero, though the config says symmetric.")
    return None


def _signed(entry: Entry, format: Format, device: torch.device) -> Tensor:
    """Signed integers, one to an element, as our codes count."""
    values, half = entry.read(device), 1 << format.bits - 1
    least, most = map(int, values.aminmax())
    if least < -half or most >= half:
        raise entry.error(f"runs from {least} to {most}, which {format.bits} bits cannot hold.")
    return (values + 8).to(torch.uint8) if format.bits == 4 else values.to(torch.int8)
