"""The enums and granularities that torchao's utilities take. torchao's own are recognised by their names."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from typing import Any, TypeVar

Choice = TypeVar("Choice", bound=enum.Enum)


class ArgumentError(ValueError, AssertionError):
    """torchao asserts, so code that comes from it catches `AssertionError`."""


class MappingType(enum.Enum):
    """Which range of values the codes cover."""

    SYMMETRIC = 1  # from minus the peak to the peak
    SYMMETRIC_NO_CLIPPING_ERR = 2  # the least that clips neither end, with zero in the middle
    ASYMMETRIC = 3  # from the least value to the greatest


class ZeroPointDomain(enum.Enum):
    """What a code `q` stands for."""

    INT = 1  # (q - zero) * scale
    FLOAT = 2  # (q - 2**(bits - 1)) * scale + zero
    NONE = 3  # q * scale


def member(kind: type[Choice], given: Any) -> Choice:
    if type(given).__name__ != kind.__name__ or given.name not in kind.__members__:
        raise ArgumentError(f"expected a {kind.__name__} ({', '.join(kind.__members__)}), not {given!r}")
    return kind[given.name]


@dataclass(frozen=True)
class Granularity:
    """Says which elements share a scale."""


@dataclass(frozen=True)
class PerTensor(Granularity):
    """All of them."""


@dataclass(frozen=True)
class PerAxis(Granularity):
    """Those with the same index along `axis`."""

    axis: int


@dataclass(frozen=True)
class PerGroup(Granularity):
    """Runs of `group_size` along the last axis."""

    group_size: int


@dataclass(frozen=True)
class PerRow(Granularity):
    """Those whose indices differ only along `dim`."""

    dim: int = -1


@dataclass(frozen=True)
class PerToken(Granularity):
    """Those whose indices differ only along the last axis."""


@dataclass(frozen=True)
class PerBlock(Granularity):
    """Blocks of `block_size` over the last axes."""

    block_size: tuple[int, ...]


def get_block_size(input_shape: tuple[int, ...], granularity: Granularity) -> tuple[int, ...]:
    """The shape of the elements that share a scale, in a tensor of `input_shape`."""
    given: Any = granularity
    kinds = {base.__name__ for base in type(given).__mro__}
    rank = len(input_shape)

    def position(axis: int) -> int:
        if not -rank <= axis < rank:
            raise IndexError(f"{given} names an axis that the shape {tuple(input_shape)} lacks")
        return axis % rank

    def tiled(block: tuple[int, ...]) -> tuple[int, ...]:
        whole = block if len(block) == rank else (*[1] * (rank - len(block)), *block)
        if len(whole) > rank or any(side < 1 or size % side for size, side in zip(input_shape, whole, strict=True)):
            raise ArgumentError(f"{given} does not divide the shape {tuple(input_shape)}")
        return whole

    if "PerTensor" in kinds:
        return input_shape
    if "PerAxis" in kinds:
        kept = position(given.axis)
        return tuple(1 if axis == kept else size for axis, size in enumerate(input_shape))
    if kinds & {"PerRow", "PerToken"}:
        spanned = position(given.dim if "PerRow" in kinds else -1)
        return tuple(size if axis == spanned else 1 for axis, size in enumerate(input_shape))
    if "PerGroup" in kinds:
        return tiled((given.group_size,))
    if "PerBlock" in kinds:
        return tiled(given.block_size)
    raise ArgumentError(f"expected PerTensor, PerAxis, PerGroup, PerRow, PerToken or PerBlock, not {given!r}")
