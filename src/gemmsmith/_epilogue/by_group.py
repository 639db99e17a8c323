"""Gives each of a product's ragged rows its group's bias, and its group's entry of what `per_group` marks."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from gemmsmith._epilogue.groups import group_ids


class PerGroup:
    """What `per_group` returns."""

    __slots__ = ("tensor",)

    def __init__(self, tensor: Any) -> None:
        self.tensor = tensor

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> NoReturn:
        raise ValueError("per_group(t) must be passed to grouped_matmul after the epilogue, as an argument of its own.")

    __getitem__ = __torch_function__


class ByGroup:
    """The epilogue of ragged rows, around the user's. `marked` has a bit for each argument that is per group.

    It runs only when it is traced, so its checks cost a warm call nothing. Guards follow the user's function alone.
    """

    __slots__ = ("epilogue", "marked")
    OWN_ARGUMENTS = 2

    def __init__(self, epilogue: Callable[..., Any] | None, marked: int) -> None:
        self.epilogue, self.marked = epilogue, marked

    def __call__(self, acc: Tensor, offsets: Tensor, bias: Any, *args: Any) -> Any:
        ids = group_ids(offsets, acc.shape[0])
        if bias is not None:
            _check_bias(bias, acc, offsets)
            acc = acc.add_(bias if bias.ndim == 1 else _spread(bias, ids))  # in place, which keeps acc's dtype
        given = list(args)
        for place, table in enumerate(args):
            if self.marked >> place & 1:
                _check_table(f"the epilogue's argument {place + 1} after acc, marked by per_group,", table, offsets)
                given[place] = _spread(table, ids)
        return acc if self.epilogue is None else self.epilogue(acc, *given)


def _spread(table: Tensor, ids: Tensor) -> Tensor:
    """A spare row's id is -1, so it gets the last entry, which there must be."""
    return (table if table.shape[0] else torch.cat([table, table.new_zeros(1, *table.shape[1:])]))[ids]


def _check_table(name: str, table: Tensor, offsets: Tensor) -> None:
    if not isinstance(table, Tensor):
        raise TypeError(f"{name} must be a tensor. It may be a list only where the operands are.")
    if table.device != offsets.device:
        raise ValueError(f"{name} is on {table.device}, but the product is on {offsets.device}.")
    if table.ndim == 0 or table.shape[0] != offsets.shape[0]:
        raise ValueError(f"{name} is {list(table.shape)}. Its first axis must be the {offsets.shape[0]} groups.")


def _check_bias(bias: Any, acc: Tensor, offsets: Tensor) -> None:
    if not isinstance(bias, Tensor):
        raise TypeError(f"bias must be a tensor, not a value of type {type(bias).__name__}.")
    if bias.device != offsets.device:
        raise ValueError(f"bias is on {bias.device}, but the product is on {offsets.device}.")
    shape = [offsets.shape[0], acc.shape[1]]
    if list(bias.shape) != (shape[1:] if bias.ndim == 1 else shape):
        raise ValueError(f"bias is {list(bias.shape)}. It must be {shape}, a row for each group, or else {shape[1:]}.")
    if bias.is_complex() or (bias.is_floating_point() and not acc.is_floating_point()):
        raise TypeError(f"bias has dtype {bias.dtype}, which a product of {acc.dtype} cannot take. See out_dtype.")
