"""A kernel's parameters: their Triton types, what the compiler may assume of them, and what fills them."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch

from gemmsmith._ir import Number
from gemmsmith._problem import ALIGNMENT

LARGEST_INT32 = 2**31 - 1


class Storage(NamedTuple):
    signature: str
    name: str  # in triton.language


# Not every card has types for fp8, so those travel as bytes, as bools do.
STORAGE = {
    torch.float64: Storage("fp64", "float64"),
    torch.float32: Storage("fp32", "float32"),
    torch.bfloat16: Storage("bf16", "bfloat16"),
    torch.float16: Storage("fp16", "float16"),
    torch.int64: Storage("i64", "int64"),
    torch.int32: Storage("i32", "int32"),
    torch.int16: Storage("i16", "int16"),
    torch.int8: Storage("i8", "int8"),
    torch.uint32: Storage("u32", "uint32"),
    torch.uint16: Storage("u16", "uint16"),
    **dict.fromkeys((torch.uint8, torch.bool, torch.float8_e4m3fn, torch.float8_e5m2), Storage("u8", "uint8")),
    torch.float8_e8m0fnu: Storage("u8", "uint8"),
}
_FP8 = {torch.float8_e4m3fn: "fp8e4nv", torch.float8_e5m2: "fp8e5"}


@dataclass(frozen=True)
class Pointer:
    tensor: int  # its place among the operands, then what is loaded, what is stored, and the scratch buffers
    dtype: torch.dtype
    offset: int = 0  # in bytes
    is_fp8: bool = False  # it has Triton's type for its fp8, which the tensor cores can then read from shared memory

    @property
    def signature(self) -> str:
        return _FP8[self.dtype] if self.is_fp8 else STORAGE[self.dtype].signature


@dataclass(frozen=True)
class Descriptor:
    """What the copy engine is told of a tensor. Strides count elements, and the last is 1."""

    start: Pointer
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    block: tuple[int, ...]


@dataclass(frozen=True)
class Parameter:
    name: str
    type: str
    value: int | Pointer | Descriptor | Number
    multiple: int = 1  # it is known to be a multiple of this


class Parameters:
    """Grows as source is written: each method returns the name that the kernel knows its argument by.

    Sizes and strides are parameters, not constants, so that one kernel serves many shapes.
    """

    def __init__(self) -> None:
        self.listed: dict[str, Parameter] = {}
        self._numbers: dict[Number, str] = {}
        self._counters: defaultdict[str, Iterator[int]] = defaultdict(itertools.count)

    def fresh(self, stem: str) -> str:
        """A name that no other parameter or variable has."""
        return f"{stem}{next(self._counters[stem])}"

    def _add(self, parameter: Parameter) -> str:
        known = self.listed.setdefault(parameter.name, parameter)
        assert known == parameter
        return parameter.name

    def integer(self, name: str, value: int, *multiples: int, wide: bool = False) -> str:
        """The compiler is told the first of `multiples` that divides it. Each that may do so is one more kernel."""
        multiple = next((multiple for multiple in multiples if value % multiple == 0), 1)
        return self._add(Parameter(name, "i64" if wide or value > LARGEST_INT32 else "i32", value, multiple))

    def pointer(self, name: str, pointer: Pointer, misalignment: int | None = 0) -> str:
        """With no `misalignment`, nothing is promised, and so the kernel is the same at any offset."""
        aligned = misalignment is not None and (misalignment + pointer.offset) % ALIGNMENT == 0
        multiple = ALIGNMENT if aligned else pointer.dtype.itemsize
        return self._add(Parameter(name, f"*{pointer.signature}", pointer, multiple))

    def descriptor(self, name: str, described: Descriptor) -> str:
        kind = f"tensordesc<{described.start.signature}{list(described.block)}>"
        return self._add(Parameter(name, kind, described))

    def number(self, number: Number) -> str:
        if number not in self._numbers:
            self._numbers[number] = self.fresh("number")
        name = self._add(Parameter(self._numbers[number], "fp32" if number.kind is float else "i64", number))
        return f"({name} != 0)" if number.kind is bool else name
