"""A grouped product as plain PyTorch ops."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from gemmsmith._epilogue.groups import group_ids

Multiply = Callable[[Tensor, Tensor], Tensor]  # of two matrices, giving their product as it is held


def product(multiply: Multiply, a: Tensor, b: Tensor, offsets: Tensor, sources: Tensor | None = None) -> Tensor:
    """`acc` as it is held.

    The host may read offsets on the CPU only. Elsewhere each group takes a whole product, of which it selects its part:
    that is slow, but needs memory for only one more such product.
    """
    a = a if sources is None else a[sources]
    dtype = torch.int32 if a.dtype == torch.int8 else torch.float32
    acc = a.new_zeros((len(a), b.shape[2]) if b.ndim == 3 else (len(offsets), len(a), b.shape[1]), dtype=dtype)
    (sliced if offsets.is_cpu else selected)(multiply, a, b, offsets, acc)
    return acc


def sliced(multiply: Multiply, a: Tensor, b: Tensor, offsets: Tensor, acc: Tensor) -> None:
    parts = _slices(offsets, len(a), "rows") if b.ndim == 3 else _slices(offsets, len(b), "terms")
    for group, part in enumerate(parts):
        if b.ndim == 3:
            acc[part] = multiply(a[part], b[group])
        else:
            acc[group] = multiply(a[:, part], b[part])


def selected(multiply: Multiply, a: Tensor, b: Tensor, offsets: Tensor, acc: Tensor) -> None:
    ids = group_ids(offsets, len(a if b.ndim == 3 else b))[:, None]
    for group in range(len(offsets)):
        own = ids == group
        if b.ndim == 3:
            torch.where(own, multiply(a, b[group]), acc, out=acc)
        else:
            acc[group] = multiply(a.where(own.mT, 0), b.where(own, 0))


def _slices(offsets: Tensor, total: int, unit: str) -> Iterator[slice]:
    for group, (start, end) in enumerate(itertools.pairwise([0, *offsets.tolist()])):
        if end < start:
            raise ValueError(f"offsets[{group}] is {end}, below {start}. Offsets are running ends, and never fall.")
        if end > total:
            raise ValueError(f"offsets[{group}] is {end}, past the end of the {total} {unit}.")
        yield slice(start, end)
