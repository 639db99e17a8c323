"""The gradients of a product's operands, given that of the product. Each is one product, in its operand's own order."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from gemmsmith._problem import ALIGNMENT
from gemmsmith._request import Signature

OFFSETS = 2  # their place among a grouped product's operands


class Multiply(Protocol):
    """As `matmul`, for two axes or more, or as `grouped_matmul` where offsets follow them."""

    def __call__(self, *operands: Tensor, out_dtype: torch.dtype | None = None) -> Tensor: ...


class Operand(NamedTuple):
    """What is remembered of an operand, as the user gave it, that needs a gradient."""

    shape: tuple[int, ...]
    column_major: bool

    @staticmethod
    def of(tensor: Tensor) -> Operand:
        is_matrix = tensor.ndim > 1 and tensor.shape[-2] > 1 and tensor.shape[-1] > 1
        return Operand(tuple(tensor.shape), is_matrix and 0 < tensor.stride(-2) < tensor.stride(-1))


def partners(signature: Signature, wanted: Sequence[Operand | None]) -> list[int]:
    """The places of the operands that the backward reads."""
    return [place ^ 1 for place, operand in enumerate(wanted) if operand] + [OFFSETS] * signature.grouped


def operand_gradients(
    signature: Signature,
    d_acc: Tensor,
    operands: Sequence[Tensor | None],
    wanted: Sequence[Operand | None],
    multiply: Multiply,
) -> list[Tensor | None]:
    """The gradient of each operand that is `wanted`, for which its `partners` must be in `operands`.

    Operands and gradients are shaped as the user gave them, and `d_acc` as `acc` is. It has the operands' dtype.
    """
    gradients: list[Tensor | None] = [None] * len(wanted)
    for place, operand in enumerate(wanted):
        if operand is not None:
            partner = operands[place ^ 1]
            assert partner is not None
            if signature.grouped and (offsets := operands[OFFSETS]) is not None:
                gradients[place] = _grouped(d_acc, partner, offsets, operand, bool(place), multiply)
            else:
                gradients[place] = _gradient(d_acc, partner, operand, bool(place % 2), signature.transposed, multiply)
    return gradients


def group_sums(terms: Tensor, offsets: Tensor, dtype: torch.dtype, multiply: Multiply) -> Tensor:
    """`terms` of `[T, ...]`, summed over each group's rows, as a product with a row of ones."""
    flat = terms.reshape(len(terms), math.prod(terms.shape[1:]))
    ones = flat.new_ones(len(flat), ALIGNMENT // flat.itemsize)[:, :1].T  # a layout that kernels take with no copy
    return multiply(ones, flat, offsets, out_dtype=dtype).view(len(offsets), *terms.shape[1:])


def _grouped(
    d_acc: Tensor, partner: Tensor, offsets: Tensor, operand: Operand, is_right: bool, multiply: Multiply
) -> Tensor:
    """A gradient that has the ragged axis has it outermost, whatever its operand's order: only rows can be ragged."""
    if d_acc.ndim == 3:
        return multiply(partner.mT, d_acc, offsets) if is_right else multiply(partner, d_acc.mT, offsets).mT
    if not is_right:
        return multiply(d_acc, partner.mT, offsets)
    return multiply(d_acc.mT, partner, offsets).mT if operand.column_major else multiply(partner.mT, d_acc, offsets)


def _gradient(
    d_acc: Tensor, partner: Tensor, operand: Operand, is_right: bool, transposed: bool, multiply: Multiply
) -> Tensor:
    is_vector, meets_vector = len(operand.shape) == 1, partner.ndim == 1
    if is_vector if is_right else meets_vector:
        d_acc = d_acc.unsqueeze(-1)
    if meets_vector if is_right else is_vector:
        d_acc = d_acc.unsqueeze(-2)
    if is_right:
        a = partner[None] if meets_vector else partner
        left, right = (d_acc.mT, a) if transposed or is_vector else (a.mT, d_acc)
    else:
        left, right = d_acc, partner[None] if meets_vector else partner if transposed else partner.mT

    batch = d_acc.shape[:-2]
    own = (1,) * (len(batch) - len(operand.shape[:-2])) + operand.shape[:-2]
    if summed := [axis for axis, size in enumerate(batch) if size != own[axis]]:
        left, right = _folded(left.mT, batch, summed).mT, _folded(right, batch, summed)
    product = multiply(right.mT, left.mT).mT if operand.column_major else multiply(left, right)
    return product if product.shape == operand.shape else product.reshape(operand.shape)


def _folded(x: Tensor, batch: Sequence[int], summed: Sequence[int]) -> Tensor:
    """`x` of `[..., depth, width]`, with the `summed` axes of the batch made part of its depth.

    Where that takes a copy, the axis that was dense stays so.
    """
    x = x[(None,) * (len(batch) + 2 - x.ndim)] if x.ndim < len(batch) + 2 else x
    if any(x.shape[axis] != batch[axis] for axis in summed):
        x = x.expand(*(size if axis in summed else -1 for axis, size in enumerate(batch)), -1, -1)
    kept = [axis for axis in range(len(batch)) if axis not in summed]
    outer, depth = [x.shape[axis] for axis in kept], math.prod(batch[axis] for axis in summed) * x.shape[-2]
    if 0 < x.stride(-2) < x.stride(-1):
        return x.permute(*kept, -1, *summed, -2).reshape(*outer, x.shape[-1], depth).mT
    return x.permute(*kept, *summed, -2, -1).reshape(*outer, depth, x.shape[-1])
