"""What a quantized format is, and the ones that have names."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

E4M3, E5M2, E8M0 = torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e8m0fnu
FLOATS = (torch.bfloat16, torch.float16, torch.float32)


class Element(NamedTuple):
    bits: int
    dtype: torch.dtype  # of stored codes
    peak: float  # what a symmetric block's largest magnitude is scaled to
    codes: tuple[int, int] | None = None  # an integer's lowest and highest code
    middle: int = 0  # the code of zero, where no integer zero point names another


ELEMENTS = {
    "int8": Element(8, torch.int8, 127.0, (-128, 127)),
    "int4": Element(4, torch.uint8, 7.5, (0, 15), 8),  # a peak of 7 would leave one code in sixteen unused
    "e4m3": Element(8, E4M3, 448.0),
    "e5m2": Element(8, E5M2, 57344.0),
    "e2m1": Element(4, torch.uint8, 6.0),
}
SCALE_DTYPES = (*FLOATS, E4M3, E8M0)
_SCALE_WORDS = {dtype: str(dtype or "same").removeprefix("torch.") for dtype in (None, *SCALE_DTYPES)}
ZERO_POINTS = ("none", "int", "float")


@dataclass(frozen=True, eq=False, repr=False)
class Format:
    """How a tensor is quantized. A named format equals its name.

    Attributes:
        element: "int8", "int4", "e4m3", "e5m2" or "e2m1".
        block: the rows and columns that share a scale. -1 is the whole axis. A last block may be partial.
        scale_dtype: float32, bfloat16 or float16; None for the dtype of the tensor being quantized; float8_e8m0fnu for
            powers of two, rounded up; or float8_e4m3fn, which brings an outer float32 scale with it.
        zero_point: "none"; "int" for `(code - zero) * scale`; "float" for `code * scale + zero`, with a signed code.
    """

    element: str
    block: tuple[int, int] = (1, -1)
    scale_dtype: torch.dtype | None = torch.float32
    zero_point: str = "none"
    _text: str = field(init=False)  # stands for the format in keys, compiled graphs and saved tensors

    def __post_init__(self) -> None:
        if not isinstance(self.element, str) or self.element not in ELEMENTS:
            raise ValueError(f"element={self.element!r} is not one of {', '.join(map(repr, ELEMENTS))}.")
        block: Any = self.block
        if not isinstance(block, tuple | list) or len(block) != 2 or any(type(size) is not int for size in block):
            raise TypeError(f"block={block!r} must be two integers: the rows and the columns that share a scale.")
        if any(size < 1 and size != -1 for size in block):
            raise ValueError(f"block={block!r} must have positive sizes, or -1 for a whole axis.")
        object.__setattr__(self, "block", (block[0], block[1]))
        if self.scale_dtype is not None and self.scale_dtype not in SCALE_DTYPES:
            known = ", ".join(map(str, SCALE_DTYPES))
            raise ValueError(f"scale_dtype={self.scale_dtype!r} is not one of {known}, or None for the tensor's dtype.")
        if self.zero_point not in ZERO_POINTS:
            raise ValueError(f"zero_point={self.zero_point!r} is not one of {', '.join(map(repr, ZERO_POINTS))}.")
        if self.zero_point != "none" and ELEMENTS[self.element].codes is None:
            raise ValueError(f"zero_point={self.zero_point!r} needs an integer element, not {self.element!r}.")
        if self.zero_point != "none" and self.scale_dtype in (E4M3, E8M0):
            raise ValueError(f"zero_point={self.zero_point!r} needs scales of 16 or 32 bits, not {self.scale_dtype}.")
        text = f"{self.element} {block[0]} {block[1]} {_SCALE_WORDS[self.scale_dtype]} {self.zero_point}"
        object.__setattr__(self, "_text", text)

    @property
    def name(self) -> str | None:
        """None for a custom format."""
        return _NAMES.get(self._text)

    @property
    def bits(self) -> int:
        """Of one code."""
        return ELEMENTS[self.element].bits

    def __eq__(self, other: object) -> bool:
        if isinstance(other, str):
            return self.name == other
        return self._text == other._text if isinstance(other, Format) else NotImplemented

    def __hash__(self) -> int:
        return hash(self.name or self._text)

    def __repr__(self) -> str:
        scales = f"scale_dtype={self.scale_dtype}, zero_point={self.zero_point!r}"
        return f"Format(element={self.element!r}, block={self.block}, {scales})"

    def __str__(self) -> str:
        return self.name or repr(self)


@functools.lru_cache(maxsize=256)
def parsed(text: str) -> Format:
    """The format whose `_text` this is."""
    element, rows, columns, scales, zero_point = text.split()
    dtypes: dict[str, Any] = {word: dtype for dtype, word in _SCALE_WORDS.items()}
    return Format(element, (int(rows), int(columns)), dtypes.get(scales, scales), zero_point)


NAMED = {
    "int8": Format("int8"),
    "fp8": Format("e4m3"),
    "fp8_tensor": Format("e4m3", (-1, -1)),
    "fp8_1x128": Format("e4m3", (1, 128)),
    "fp8_128x128": Format("e4m3", (128, 128)),
    "int4": Format("int4", (1, 128), None, "int"),
    "nvfp4": Format("e2m1", (1, 16), E4M3),
    "mxfp4": Format("e2m1", (1, 32), E8M0),
    "mxfp8": Format("e4m3", (1, 32), E8M0),
}
_NAMES = {format._text: name for name, format in NAMED.items()}


def as_format(given: Any, argument: str = "format") -> Format:
    if isinstance(given, Format):
        return given
    if not isinstance(given, str):
        raise TypeError(f"{argument} must be a name or a gemmsmith.Format, not a value of type {type(given).__name__}.")
    if given not in NAMED:
        raise ValueError(f"{argument}={given!r} is not known. Choose from {', '.join(NAMED)}, or pass a Format.")
    return NAMED[given]


def has_outer_scale(format: Format) -> bool:
    return format.scale_dtype == E4M3


def zero_point_dtype(format: Format, scale_dtype: torch.dtype) -> torch.dtype | None:
    return {"none": None, "int": ELEMENTS[format.element].dtype, "float": scale_dtype}[format.zero_point]


def scales_shape(format: Format, shape: tuple[int, ...]) -> tuple[int, ...]:
    """For a tensor of two axes or more."""
    counts = (1 if block == -1 else (n + block - 1) // block for n, block in zip(shape[-2:], format.block, strict=True))
    return (*shape[:-2], *counts)


def block_shape(format: Format, shape: tuple[int, ...]) -> tuple[int, int]:
    """The rows and columns of a whole block, in a tensor that may be smaller than one."""
    rows, columns = (max(1, n if b == -1 else min(n, b)) for n, b in zip(shape[-2:], format.block, strict=True))
    return rows, columns
