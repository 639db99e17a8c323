"""The sizes and layouts of a product, with its batch axes reduced to as few as they can be."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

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
class Pair:
    """`[*batch, m, k]` times `[*batch, n, k]`, transposed. A broadcast axis has a stride of zero."""

    k: int
    a: Layout
    b: Layout


@dataclass(frozen=True)
class Ragged:
    """How offsets on the device cut a product into groups. Their dense tensor is the third operand.

    Along "rows", the problem has no batch, but its layouts start with a stride from group to group, which is zero for
    `a`. Rows that are in no group have an `acc` of zero. Along "depth", the groups are the batch, and both of its
    strides are zero. Bad offsets mean what `_epilogue.groups.ends` says.
    """

    axis: Literal["rows", "depth"]
    groups: int
    dtype: torch.dtype  # of the offsets
    # Where not 0, `a` has this many rows, and a fourth operand, of dense int32, names one for each row of the product.
    source_rows: int = 0


class Coding(NamedTuple):
    """How a kernel reads an operand of codes. Scales that are the same all along the sum are the epilogue's concern.

    A packed `b` is uint8 `[.., bytes, n]`, in the woven order. Scales and zero points are `[.., lines, blocks]`, where
    a line is a row of `a` or a column of `b`. They follow all other operands: `a`'s scales, `b`'s, and its zero points.
    """

    packed: Literal["int4", "e2m1"] | None = None  # or else the operand's dtype is that of its codes
    block: tuple[int, int] | None = None  # the lines, and the terms, that share a scale
    has_zero_points: bool = False

    @property
    def tensors(self) -> int:
        return (self.block is not None) + self.has_zero_points


Codings = tuple[Coding, Coding]  # of a and b
UNCODED: Codings = (Coding(), Coding())


class NoDirectPath(ValueError):
    """The back end's kernels cannot read these codes as they are. The operand must be widened first."""


@dataclass(frozen=True)
class Problem:
    """The sum of the pairs' products."""

    batch: tuple[int, ...]
    m: int
    n: int
    pairs: tuple[Pair, ...]
    ragged: Ragged | None = None
    codings: Codings = UNCODED
    scales: tuple[Layout, ...] = ()  # and zero points, as `Coding` orders them. Each has a stride between groups
    second_half: Layout | None = None  # of the columns of `b`, where they lie in a third operand

    @property
    def has_ragged_rows(self) -> bool:
        return self.ragged is not None and self.ragged.axis == "rows"

    @property
    def operands(self) -> int:
        """How many there are. They come first among a kernel's tensors."""
        others = 1 + bool(self.ragged.source_rows) if self.ragged else bool(self.second_half)
        return 2 * len(self.pairs) + others + len(self.scales)

    @property
    def batches(self) -> int:
        return math.prod(self.batch)

    @property
    def rows(self) -> int:
        return self.batches * self.m

    @staticmethod
    def without_product(shape: Sequence[int]) -> Problem:
        return Problem((), math.prod(shape[:-1]), math.prod(shape[-1:]), ())

    @staticmethod
    def of(operands: Sequence[torch.Tensor], codings: Codings = UNCODED) -> Problem:
        """The problem `a @ b + c @ d`, for operands of two axes or more that are known to fit, or a grouped one."""
        if codings != UNCODED:
            count = len(operands) - sum(coding.tensors for coding in codings)
            scales = (Layout(x.dtype, (0, *x.stride())[-3:], x.data_ptr() % ALIGNMENT) for x in operands[count:])
            return replace(Problem.of(operands[:count]), codings=codings, scales=tuple(scales))
        if is_grouped(operands):
            return _grouped(*operands)
        if is_joined(operands):
            first, second = (Problem.of((operands[0], half)) for half in operands[1:])
            return replace(first, n=2 * first.n, second_half=second.pairs[0].b)
        batch = broadcast(*(operand.shape[:-2] for operand in operands))
        assert batch is not None
        m, n = operands[0].shape[-2], operands[1].shape[-1]
        sides = [(x.mT if place % 2 else x).expand(*batch, -1, -1) for place, x in enumerate(operands)]
        # Rows are one more axis along which b is broadcast, so a batch with a shared b joins them.
        strides = [(*x.stride()[:-2], 0 if place % 2 else x.stride(-2)) for place, x in enumerate(sides)]
        axes: list[tuple[int, list[int]]] = []
        for size, *along in zip((*batch, m), *strides, strict=True):
            if size == 1:
                continue
            if axes and axes[-1][1] == [size * stride for stride in along]:
                size *= axes.pop()[0]
            axes.append((size, along))
        m, along_m = axes.pop() if axes and not any(axes[-1][1][1::2]) else (1, [0] * len(sides))
        layouts = [
            Layout(
                x.dtype,
                (*(along[place] for _, along in axes), x.stride(-2) if place % 2 else along_m[place], x.stride(-1)),
                x.data_ptr() % ALIGNMENT,
            )
            for place, x in enumerate(sides)
        ]
        pairs = map(Pair, (a.shape[-1] for a in operands[::2]), layouts[::2], layouts[1::2])
        return Problem(tuple(size for size, _ in axes), m, n, tuple(pairs))


def is_grouped(operands: Sequence[torch.Tensor]) -> bool:
    """Whether two matrices are followed by offsets."""
    return len(operands) > 2 and operands[2].ndim == 1


def is_joined(operands: Sequence[torch.Tensor]) -> bool:
    """Whether `a` is followed by the two halves of the columns of `b`. Scales must have been left out."""
    return len(operands) == 3 and operands[2].ndim == 2


def _grouped(a: torch.Tensor, b: torch.Tensor, offsets: torch.Tensor, sources: torch.Tensor | None = None) -> Problem:
    left, right = (Layout(x.dtype, (0, *x.stride())[-3:], x.data_ptr() % ALIGNMENT) for x in (a, b.mT))
    groups, pairs = len(offsets), (Pair(a.shape[1], left, right),)
    if b.ndim == 2:
        return Problem((groups,), len(a), b.shape[1], pairs, Ragged("depth", groups, offsets.dtype))
    ragged = Ragged("rows", groups, offsets.dtype, 0 if sources is None else len(a))
    return Problem((), len(a if sources is None else sources), b.shape[2], pairs, ragged)


def broadcast(*shapes: Sequence[int]) -> tuple[int, ...] | None:
    """The shape that all broadcast to, if any. `torch.broadcast_shapes` would import sympy, which takes 0.3 s."""
    rank = max(map(len, shapes))
    axes = [set(sizes) - {1} for sizes in zip(*((1,) * (rank - len(s)) + tuple(s) for s in shapes), strict=True)]
    return None if any(len(sizes) > 1 for sizes in axes) else tuple(max(sizes, default=1) for sizes in axes)


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
