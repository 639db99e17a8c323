"""The sizes and layouts of a product, with its batch axes reduced to as few as they can be."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

ALIGNMENT = 16  # bytes: what vector loads and the copy engine ask of addresses


@dataclass(frozen=True)
class Layout:
    """What a kernel may assume of a tensor."""

    dtype: torch.dtype
    strides: tuple[int, ...]
    misalignment: int = 0  # of its first element, in bytes

    @staticmethod
    def of(tensor: torch.Tensor) -> Layout:
        return Layout(tensor.dtype, tensor.stride(), tensor.data_ptr() % ALIGNMENT)


@dataclass(frozen=True)
class Problem:
    """`[*batch, m, k]` times `[*batch, n, k]`, transposed. A broadcast axis has a stride of zero."""

    batch: tuple[int, ...]
    m: int
    n: int
    k: int
    a: Layout
    b: Layout

    @property
    def batches(self) -> int:
        return math.prod(self.batch)

    @staticmethod
    def of(a: torch.Tensor, b: torch.Tensor) -> Problem:
        """The problem `a @ b`, for operands of two axes or more that are known to fit."""
        batch = broadcast(a.shape[:-2], b.shape[:-2])
        assert batch is not None
        (m, k), n = a.shape[-2:], b.shape[-1]
        a, b = a.expand(*batch, m, k), b.mT.expand(*batch, n, k)
        # Rows are one more axis along which b is broadcast, so a batch with a shared b joins them.
        axes: list[tuple[int, int, int]] = []
        for size, along_a, along_b in zip((*batch, m), a.stride()[:-1], (*b.stride()[:-2], 0), strict=True):
            if size == 1:
                continue
            if axes and axes[-1][1:] == (size * along_a, size * along_b):
                size *= axes.pop()[0]
            axes.append((size, along_a, along_b))
        m, along_m, _ = axes.pop() if axes and axes[-1][2] == 0 else (1, 0, 0)
        return Problem(
            tuple(axis[0] for axis in axes),
            m,
            n,
            k,
            Layout(a.dtype, (*(axis[1] for axis in axes), along_m, a.stride(-1)), a.data_ptr() % ALIGNMENT),
            Layout(b.dtype, (*(axis[2] for axis in axes), *b.stride()[-2:]), b.data_ptr() % ALIGNMENT),
        )


def broadcast(first: Sequence[int], second: Sequence[int]) -> tuple[int, ...] | None:
    """The shape that both broadcast to, if any. `torch.broadcast_shapes` would import sympy, which takes 0.3 s."""
    rank = max(len(first), len(second))
    pairs = list(zip(*((1,) * (rank - len(shape)) + tuple(shape) for shape in (first, second)), strict=True))
    if any(x != y and 1 not in (x, y) for x, y in pairs):
        return None
    return tuple(y if x == 1 else x for x, y in pairs)


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
