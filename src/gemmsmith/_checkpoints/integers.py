"""Reads GPTQ and AWQ, which store a weight's transpose as unsigned fields of int32 words."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from gemmsmith._checkpoints import stored
from gemmsmith._checkpoints.files import FLOATS, Entry
from gemmsmith._checkpoints.patterns import matcher
from gemmsmith._checkpoints.settings import Settings
from gemmsmith._checkpoints.stored import Decode, Decoded, Layer, Reader
from gemmsmith._formats import Format, scales_shape
from gemmsmith._quantized import parts

_AWQ_NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)  # the nibble of a word that holds each of its columns


def gptq(settings: Settings) -> Reader:
    if settings.get("is_marlin_format", bool, False):
        raise settings.refusal("is_marlin_format", "Weights that were repacked for Marlin cannot be read.")
    field = "checkpoint_format" if settings.has("checkpoint_format") else "format"
    offset = int(settings.choice(field, ["gptq", "gptq_v2"], "gptq") == "gptq")
    _gptq_scheme(settings)
    overrides = _overrides(settings)

    def read(layer: Layer) -> Decode:
        own = next((own for matches, own in overrides if matches(layer.name)), settings)
        format, is_reordered = _gptq_scheme(own)
        bits, (rows, depth) = format.bits, layer.shape
        codes = layer.take("qweight", ["I32"], (stored.words(depth, bits), rows))
        scales, zeros = _per_group(layer, format)
        g_idx = layer.g_idx("g_idx", is_reordered and scales.shape[0] > 1)

        def decode() -> Decoded:
            unsigned = (stored.fields(zeros.read(layer.device), bits)[:, :rows].mT + offset) % (1 << bits)
            if format.zero_point == "none" and (unsigned == 1 << bits - 1).all():
                held, zero_points = format, None
            else:
                held, zero_points = stored.integer_format(bits, format.block, False), stored.zero_points(unsigned, bits)
            values = stored.packed_codes(codes.read(layer.device).mT, bits)
            return Decoded(layer.weight(values, scales, held, zero_points, g_idx=g_idx, transposed=True))

        return decode

    return read


def _gptq_scheme(settings: Settings) -> tuple[Format, bool]:
    block = 1, settings.size("group_size", -1)
    format = stored.integer_format(settings.choice("bits", [4, 8]), block, settings.get("sym", bool, True))
    return format, settings.get("desc_act", bool, False)


def _overrides(settings: Settings) -> list[tuple[Callable[[str], bool], Settings]]:
    """GPTQModel's settings for single layers. Patterns that start with `-:` name dense ones."""
    if not settings.has("dynamic"):
        return []
    dynamic, found = settings.section("dynamic"), []
    for pattern in dynamic.values:
        if not pattern.startswith("-:"):
            own, matches = dynamic.section(pattern), matcher(pattern.removeprefix("+:"), settings, "dynamic")
            found.append((matches, Settings(own.file, settings.values | own.values, own.prefix)))
    return found


def awq(settings: Settings) -> Reader:
    settings.choice("bits", [4], 4)
    settings.choice("version", ["gemm"], "gemm")
    settings.choice("format", ["gemm"], "gemm")  # as transformers 5 names the version
    format = stored.integer_format(4, (1, settings.size("group_size")), symmetric=False)
    has_zeros = settings.get("zero_point", bool, True)

    def read(layer: Layer) -> Decode:
        rows, depth = layer.shape
        codes = layer.take("qweight", ["I32"], (depth, stored.words(rows, 4)))
        if not has_zeros and not layer.has("qzeros"):
            raise settings.refusal("zero_point", f"{layer.name} has no qzeros, which the GEMM layout needs.")
        scales, zeros = _per_group(layer, format)

        def decode() -> Decoded:
            values = _awq_codes(codes.read(layer.device))[:rows]
            zero_points = _awq_columns(zeros.read(layer.device))[:rows]
            return Decoded(layer.weight(values, scales, format, zero_points, transposed=True))

        return decode

    return read


def _awq_codes(packed: Tensor) -> Tensor:
    """From `[K, N / 8]` words to `[N, K / 2]` bytes."""
    width = -(-len(packed) // parts.RUN) * parts.RUN // 2
    codes = packed.new_empty((packed.shape[1] * 8, width), dtype=torch.uint8)
    strips = stored.strips(packed.mT)
    for words, rows in zip(strips, codes.split(8 * len(strips[0])), strict=True):
        rows.copy_(parts.packed(_awq_columns(words.mT)))
    return codes


def _awq_columns(packed: Tensor) -> Tensor:
    """From `[K, N / 8]` words to `[N, K]` bytes."""
    words = packed.mT.contiguous()
    columns = words.new_empty((words.shape[0], 8, words.shape[1]), dtype=torch.uint8)
    for column, nibble in enumerate(_AWQ_NIBBLES):
        columns[:, column] = (words >> 4 * nibble).bitwise_and_(15)
    return columns.flatten(0, 1)


def _per_group(layer: Layer, format: Format) -> tuple[Entry, Entry]:
    rows, groups = scales_shape(format, layer.shape)
    scales = layer.take("scales", FLOATS[:3], (groups, rows))
    return scales, layer.take("qzeros", ["I32"], (groups, stored.words(rows, format.bits)))
