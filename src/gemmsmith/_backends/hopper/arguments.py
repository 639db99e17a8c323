"""The kernel's one argument, `Params`: its C++ fields, and the bytes that fill them."""

from __future__ import annotations

import ctypes
import functools
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from gemmsmith._ir import Number

MAP_BYTES = 128
RUN = struct.Struct("<IIi")


@dataclass(frozen=True)
class TensorMap:
    """What the copy engine is told of a tensor. Axes run from the innermost, and distances are in bytes."""

    tensor: int  # its place among the kernel's tensors
    offset: int
    itemsize: int
    sizes: tuple[int, ...]
    strides: tuple[int, ...]  # of all axes but the first
    box: tuple[int, ...]
    is_used: bool = True  # or else it only holds its place, and is given no address

    @property
    def on_cache_lines(self) -> bool:
        return self.strides[0] % 128 == 0


@dataclass
class Arguments:
    """Grows as source is written: each method returns the C++ that reads what it was given.

    Sizes and strides are arguments, not constants, so that one kernel serves many shapes. The fields that change from
    call to call come straight after the maps.
    """

    tensors: int  # the operands, then those that are loaded, then those that are stored
    shape: tuple[int, ...]  # the fields of `Shape`
    maps: list[TensorMap]  # of the operands, then of outputs
    numbers: dict[Number, str] = field(default_factory=dict)
    distances: list[int] = field(default_factory=list)
    counts: list[int] = field(default_factory=list)

    def number(self, number: Number) -> str:
        if number not in self.numbers:
            place = sum(_is_real(other) == _is_real(number) for other in self.numbers)
            self.numbers[number] = f"p.reals[{place}]" if _is_real(number) else f"p.integers[{place}]"
        return self.numbers[number]

    def distance(self, elements: int) -> str:
        self.distances.append(elements)
        return f"p.distances[{len(self.distances) - 1}]"

    def count(self, count: int) -> str:
        self.counts.append(count)
        return f"p.counts[{len(self.counts) - 1}]"

    def declaration(self) -> list[str]:
        reals = sum(map(_is_real, self.numbers))
        arrays = [
            ("TensorMap maps", len(self.maps)),
            ("void* tensors", self.tensors),
            ("i64 integers", len(self.numbers) - reals),
            ("float reals", reals + reals % 2),
            ("i64 distances", len(self.distances)),
            ("u32 counts", len(self.counts)),
        ]
        fields = [f"{name}[{size}]" for name, size in arrays if size] + ["Shape shape"] * bool(self.shape)
        return ["struct Params {", *(f"  {field};" for field in fields), "};"]

    @property
    def number_bytes(self) -> int:
        reals = sum(map(_is_real, self.numbers))
        return 8 * (len(self.numbers) - reals // 2)

    def pack_numbers(self, values: Sequence[float]) -> bytes:
        """They follow the tensors' addresses."""
        # ctypes wraps integers and takes a huge float to infinity, as PyTorch's casts do.
        integers = [ctypes.c_int64(int(values[number.slot])) for number in self.numbers if not _is_real(number)]
        reals = [ctypes.c_float(values[number.slot]) for number in self.numbers if _is_real(number)]
        return b"".join([*map(bytes, integers), *map(bytes, reals)]) + bytes(len(reals) % 2 * 4)

    def pack_sizes(self) -> bytes:
        """They follow the numbers."""
        words = (*self.counts, *self.shape)
        return struct.pack(f"<{len(self.distances)}q{len(words)}I", *self.distances, *words)

    def pack_fixed(self) -> bytes:
        """The whole struct, with zeros for the maps, addresses and numbers."""
        packed = bytes(len(self.maps) * MAP_BYTES + 8 * self.tensors + self.number_bytes) + self.pack_sizes()
        return packed + bytes(-len(packed) % self.alignment)

    @property
    def alignment(self) -> int:
        return MAP_BYTES if self.maps else 8

    def placed_maps(self) -> list[tuple[int, TensorMap]]:
        """Each with its offset in the struct."""
        return [(place * MAP_BYTES, described) for place, described in enumerate(self.maps)]

    def filler(self, buffer: Any, start: int) -> Callable[..., None]:
        """A function of the addresses and then the packed numbers, which writes them to the struct at `start`."""
        changing = struct.Struct(f"<{self.tensors}Q{self.number_bytes}s")
        return functools.partial(changing.pack_into, buffer, start + len(self.maps) * MAP_BYTES)


class Run(NamedTuple):
    """Some jobs of a list's member, which has two runs at most."""

    first: int  # by the member's own count
    jobs: int
    work: float = 0  # of each, in any unit


class ListArguments(Arguments):
    """A `List` of the members' `Params`. Its tensors are each member's in turn, and its numbers are interleaved."""

    def __init__(self, members: Sequence[Arguments], runs: Sequence[tuple[int, Run]], capacity: int) -> None:
        """Each run comes with its member."""
        self.members, self.runs, self.capacity = members, runs, capacity
        self.each, self.size = members[0].tensors, len(members[0].pack_fixed())
        maps = [replace(one, tensor=one.tensor + i * self.each) for i, own in enumerate(members) for one in own.maps]
        super().__init__(self.each * len(members), (), maps)

    @staticmethod
    def most(member: Arguments, room: int) -> int:
        """The largest capacity that takes no more than so many bytes."""
        return (room - room % member.alignment - 4) // (len(member.pack_fixed()) + 2 * RUN.size)

    def pack_numbers(self, values: Sequence[float]) -> Any:
        return [own.pack_numbers(values[i :: len(self.members)]) for i, own in enumerate(self.members)]

    def pack_sizes(self) -> bytes:
        return b"".join(own.pack_sizes() for own in self.members)

    def pack_fixed(self) -> bytes:
        members = b"".join(own.pack_fixed() for own in self.members).ljust(self.capacity * self.size, b"\0")
        end, runs = 0, b""
        for member, run in self.runs:
            runs += RUN.pack(end + run.jobs, member, end - run.first)
            end += run.jobs
        packed = members + struct.pack("<I", end) + runs.ljust(2 * self.capacity * RUN.size, b"\0")
        return packed + bytes(-len(packed) % self.alignment)

    def placed_maps(self) -> list[tuple[int, TensorMap]]:
        offsets = (i * self.size + at for i, own in enumerate(self.members) for at, _ in own.placed_maps())
        return list(zip(offsets, self.maps, strict=True))

    def filler(self, buffer: Any, start: int) -> Callable[..., None]:
        fillers = [
            (own.filler(buffer, start + i * self.size), slice(i * self.each, (i + 1) * self.each))
            for i, own in enumerate(self.members)
        ]

        def fill(*given: Any) -> None:
            for (fill_member, own), numbers in zip(fillers, given[-1], strict=True):
                fill_member(*given[own], numbers)

        return fill


def _is_real(number: Number) -> bool:
    return number.kind is float
