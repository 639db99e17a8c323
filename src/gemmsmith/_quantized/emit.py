"""What the Triton kernels that quantize and widen have in common: how they see tensors, and their frame."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gemmsmith._backends.triton.parameters import Parameters
from gemmsmith._backends.triton.source import Source, assemble
from gemmsmith._problem import ALIGNMENT
from gemmsmith._target import Target

TILE = 16, 256  # rows and columns, where no block asks for more
ONE_ROW = 1, 1024
SMALL_TILE, SMALL_ELEMENTS = (8, 128), 2**21  # so few take the time of one program, which a smaller tile shortens
LONGEST = 2**31 - 2**16  # of an axis, so that positions in a last tile fit an int32. Addresses are 64-bit.


class Stack(NamedTuple):
    """A tensor seen as `[matrices, rows, columns]`. An axis of size 1 has a stride of 0."""

    dtype: torch.dtype
    strides: tuple[int, ...]
    misalignment: int


def stack(tensor: Tensor) -> Stack | None:
    """None if no one stride leads from matrix to matrix."""
    axes = [(size, stride if size > 1 else 0) for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]
    batch = [axis for axis in axes[:-2] if axis[0] > 1]
    if any(outer != size * inner for (_, outer), (size, inner) in itertools.pairwise(batch)):
        return None
    return Stack(tensor.dtype, (batch[-1][1] if batch else 0, axes[-2][1], axes[-1][1]), tensor.data_ptr() % ALIGNMENT)


def three(shape: Sequence[int]) -> tuple[int, int, int]:
    return math.prod(shape[:-2]), shape[-2], shape[-1]


def power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


def stride(parameters: Parameters, name: str, value: int, is_vector: bool = False) -> str:
    """Steps of 0 and 1 are compiled in. Only where whole vectors move does a multiple matter."""
    return str(value) if value in (0, 1) else parameters.integer(name, value, *((16, 8, 4) if is_vector else ()))


def source(
    name: str,
    constants: Mapping[str, Any],
    parameters: Parameters,
    body: Sequence[str],
    programs: int,
    elements: int,
    target: Target,
) -> Source:
    """For tiles of so many `elements`."""
    start = ["overlap_neighbours()"] * ((target.capability or (0, 0)) >= (9, 0))
    text, own = assemble(name, constants, parameters, [*start, *body], target, "convert")
    warps = min(max(elements // (32 * 32), 4), 16) * 32 // target.lanes
    return Source(name, text, own, tuple(parameters.listed.values()), {}, (programs, 1), warps, 1, contracts=False)
