"""What the readers of all formats share.

A reader works in two steps. It checks a layer's tensors by their headers, and returns a function that reads and decodes
them. So whatever is missing or misshapen shows before any weight is read.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from gemmsmith._checkpoints.files import FLOATS, INTEGERS, Entry, Shape, Tensors
from gemmsmith._formats import E4M3, E8M0, Format, scales_shape
from gemmsmith._quantized import outside, parts
from gemmsmith._quantized.tensor import QuantizedTensor, wrap

# The tensors that only a quantized layer has, in any format.
MARKS = frozenset(
    {"weight_packed", "weight_shape", "weight_scale", "weight_zero_point", "weight_g_idx", "weight_global_scale"}
    | {"input_scale", "input_zero_point", "input_global_scale", "activation_scale"}
    | {"weight_scale_inv", "weight_scale_2", "qweight", "qzeros", "scales", "g_idx"}
)
FP8 = {"F8_E4M3": "e4m3", "F8_E5M2": "e5m2"}
_SCALE_DTYPES = {E4M3: ("F8_E4M3", "U8"), E8M0: ("U8", "F8_E8M0")}


class Decoded(NamedTuple):
    """A weight `[.., N, K]`, and how the layer's input is quantized."""

    weight: Tensor
    activations: Format | None = None
    scale: Tensor | None = None
    zero_point: Tensor | None = None


Decode = Callable[[], Decoded]


@dataclass(frozen=True)
class Layer:
    """One matrix of a checkpoint."""

    tensors: Tensors
    name: str  # in the files
    alias: str  # in the model
    classes: tuple[str, ...]
    shape: tuple[int, int]
    dtype: torch.dtype
    device: torch.device

    def has(self, part: str) -> bool:
        return f"{self.name}.{part}" in self.tensors.entries

    def take(self, part: str, dtypes: Sequence[str], *shapes: Shape) -> Entry:
        return self.tensors.take(f"{self.name}.{part}").checked(dtypes, *shapes)

    def per_block(self, part: str, dtypes: Sequence[str], format: Format) -> Entry:
        down, across = scales_shape(format, self.shape)
        shorter: list[Shape] = [(down,)] * (across == 1) + [()] * (down == across == 1)
        return self.take(part, dtypes, (down, across), *shorter)

    def scales(self, part: str, format: Format) -> Entry:
        dtypes = _SCALE_DTYPES.get(format.scale_dtype or torch.float32, (*FLOATS[:3], "F8_E8M0"))
        return self.per_block(part, dtypes, format)

    def scalar(self, part: str, dtypes: Sequence[str] = FLOATS) -> Entry:
        return self.take(part, dtypes, (1,), (), (1, 1))

    def g_idx(self, part: str, required: bool) -> Entry | None:
        return self.take(part, INTEGERS, self.shape[1:]) if required or self.has(part) else None

    def weight(
        self,
        codes: Tensor,
        scales: Entry,
        format: Format,
        zero_points: Tensor | None = None,
        *,
        outer: Tensor | None = None,
        g_idx: Entry | None = None,
        transposed: bool = False,
    ) -> QuantizedTensor:
        """4-bit codes come two to a byte. `transposed` is said of the scales."""
        sizes = scales_shape(format, self.shape)
        values = read_scales(scales, format, self.device)
        values = values.mT if transposed else values.reshape(sizes)
        if format.scale_dtype is None and values.dtype != self.dtype:
            format = Format(format.element, format.block, values.dtype, format.zero_point)
        zero_points = None if zero_points is None else zero_points.reshape(sizes)
        order = None if g_idx is None else self._order(g_idx, format)
        return adopted(codes, values, format, self.shape, self.dtype, zero_points, outer, order)

    def _order(self, entry: Entry, format: Format) -> Tensor | None:
        """The columns, sorted by group. None if they are so already."""
        groups, depth = entry.read(self.device).long(), self.shape[1]
        size = depth if format.block[1] == -1 else format.block[1]
        if (groups == -1).all():  # what early compressed-tensors stores for columns in order
            return None
        ordered, order = groups.sort(stable=True)
        if not torch.equal(ordered, torch.arange(depth, device=self.device) // size):
            raise entry.error(f"must count groups from 0, and give each {size} columns. The last may have fewer.")
        return None if torch.equal(ordered, groups) else order[None]

    def calibrated(self, entry: Entry, inverse: bool = False) -> Tensor:
        """One positive number in fp32, with no axes."""
        stored = entry.read(torch.device("cpu")).reshape(())
        value = (1 / stored.double() if inverse else stored).float()
        with contextlib.suppress(KeyError, ValueError):  # `save_pretrained` notes the last bit that inverting loses
            exact = value.new_tensor(float(entry.notes[f"{entry.name}.reciprocal"]))
            value = exact if inverse and 1 / exact == stored else value
        if not 0 < value.item() < math.inf:
            raise entry.error(f"is {stored.item()}. It must be positive and finite.")
        return value.to(self.device)


Reader = Callable[[Layer], Decode]


def adopted(
    codes: Tensor,
    scales: Tensor,
    format: Format,
    shape: Shape,
    dtype: torch.dtype,
    zero_points: Tensor | None = None,
    outer: Tensor | None = None,
    order: Tensor | None = None,
) -> QuantizedTensor:
    """As `QuantizedTensor.from_parts`, which takes eight times the codes' room. This repacks them where they lie."""
    codes = codes[..., : (shape[-1] * format.bits + 7) // 8]
    plain = outside.adopt(codes, scales, format, zero_points, outer, None, shape, None, False, repack=False)
    plain = parts.arranged(plain)
    if format.bits == 4 or order is not None:
        for rows in strips(plain.codes.flatten(0, -2)):
            moved = rows if order is None else parts.gathered(rows, format, order.expand(len(rows), -1))
            rows.copy_(parts.in_order(plain._replace(codes=moved), woven=True).codes)
    return wrap(plain._replace(order=order, woven=format.bits == 4), dtype)


def strips(matrix: Tensor) -> Sequence[Tensor]:
    """Views of a few rows each. Large temporaries between lasting weights would leave the CPU's heap full of holes."""
    size = 2**17 if matrix.is_cpu else 2**22
    return list(matrix.split(max(1, size // max(1, matrix.shape[1] * matrix.itemsize))))


def read_scales(entry: Entry, format: Format, device: torch.device) -> Tensor:
    scales, wanted = entry.read(device), format.scale_dtype
    if wanted is not None and wanted.itemsize == 1:
        scales = scales.view(wanted)
    elif scales.dtype == E8M0:
        scales = scales.float()
    if not all(rows.float().isfinite().all() for rows in strips(torch.atleast_2d(scales).flatten(0, -2))):
        raise entry.error("holds NaN or infinity.")
    return scales


def integer_format(bits: int, block: tuple[int, int], symmetric: bool) -> Format:
    """Scales of groups keep their dtype. The others are few, and take the named formats' fp32."""
    scale_dtype = None if bits == 4 or block[1] != -1 else torch.float32
    return Format(f"int{bits}", block, scale_dtype, "none" if symmetric else "int")


def words(count: int, bits: int) -> int:
    return (count * bits + 31) // 32


def packed_codes(packed: Tensor, bits: int) -> Tensor:
    """Unsigned fields of int32 words, lowest first along the last axis, as we hold codes. It uses `packed` up."""
    codes = packed.contiguous().flatten().view(torch.uint8).view(*packed.shape[:-1], -1)
    return codes if bits == 4 else codes.bitwise_xor_(0x80).view(torch.int8)


def fields(packed: Tensor, bits: int) -> Tensor:
    """The same fields, unsigned, one to an int32."""
    shifts = torch.arange(0, 32, bits, dtype=torch.int32, device=packed.device)
    return (packed[..., None] >> shifts).bitwise_and_((1 << bits) - 1).flatten(-2)


def zero_points(unsigned: Tensor, bits: int) -> Tensor:
    """Our 4-bit codes are unsigned, and our 8-bit ones signed."""
    return unsigned if bits == 4 else unsigned - 128
