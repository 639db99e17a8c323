"""Takes a call on lists apart, into the dense call that each member stands for. Dynamo traces this too."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from gemmsmith._epilogue.by_group import PerGroup

Member = tuple[tuple[Any, Any], Any, tuple[Any, ...], Any, Any]  # the operands, epilogue, arguments, bias and `out`


def is_list(a: Any, b: Any) -> bool:
    return isinstance(a, (list, tuple)) or isinstance(b, (list, tuple))


def members(
    a: Any, b: Any, offsets: Any, epilogue: Any, args: tuple[Any, ...], bias: Any, options: dict[str, Any]
) -> tuple[list[Member], dict[str, Any]]:
    """The members, and the options that they share."""
    if not isinstance(a, (list, tuple)) or not isinstance(b, (list, tuple)):
        raise TypeError(f"a is a {type(a).__name__} and b is a {type(b).__name__}. Both must be lists, or neither.")
    if offsets is not None:
        hint = " Pass the epilogue after None, or by name." if callable(offsets) else ""
        raise TypeError(f"offsets must be None where a and b are lists.{hint}")
    count, out = len(a), options.get("out")
    if not isinstance(out, (list, tuple)) and out is not None:
        raise TypeError(f"out must be a list with an entry for each pair, not a {type(out).__name__}.")
    is_shared = not isinstance(bias, (list, tuple)) and not (isinstance(bias, Tensor) and bias.ndim > 1)
    if isinstance(bias, Tensor) and bias.ndim > 2:
        raise ValueError(f"bias is {list(bias.shape)}. It must be a list, or have a row for each pair, or be one row.")
    biases = [bias] * count if is_shared else _entries("bias", bias, count)
    outs = [None] * count if out is None else _entries("out", out, count)
    columns = [
        _entries(f"the epilogue's argument {place + 1} after acc, marked by per_group,", arg.tensor, count)
        if isinstance(arg, PerGroup)
        else [arg] * count
        for place, arg in enumerate(args)
    ]
    rights, given = _entries("b", b, count), list(zip(*columns, strict=True)) if args else [()] * count
    shared = {name: value for name, value in options.items() if name != "out"}
    return [((a[g], rights[g]), epilogue, given[g], biases[g], outs[g]) for g in range(count)], shared


def _entries(name: str, value: Any, count: int) -> Sequence[Any]:
    if isinstance(value, Tensor):
        if value.ndim == 0 or value.shape[0] != count:
            raise ValueError(f"{name} is {list(value.shape)}. Its first axis must be the {count} pairs.")
        return value.unbind()
    if len(value) != count:
        raise ValueError(f"{name} has {len(value)} entries, and a has {count}.")
    return list(value)
