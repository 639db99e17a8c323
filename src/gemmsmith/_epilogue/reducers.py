"""Says each kind of reduction as one of a few that a kernel can combine, with arithmetic before it and after."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal

import torch

from gemmsmith._epilogue import scalar
from gemmsmith._epilogue.scalar import CARRIER, Value, bitcast, cast, select
from gemmsmith._ir import Node, Reducer

Combiner = Literal["Sum", "Prod", "Max", "Min", "LogSumExp"]
COMBINERS: dict[Reducer, Combiner] = {
    "sum": "Sum",
    "prod": "Prod",
    "amax": "Max",
    "amin": "Min",
    "logsumexp": "LogSumExp",
    "argmax": "Max",
    "argmin": "Max",
    "pick": "Sum",
}
_LARGEST = 2**31 - 1


def state_dtype(node: Node) -> torch.dtype:
    """The dtype in which a "reduce" node's terms are combined."""
    assert node.dtype is not None
    return torch.int32 if node.dtype == torch.bool else CARRIER[node.dtype]


def enter(reducer: Reducer, x: Value, place: Callable[[], Value], chosen: Value | None) -> Value:
    """The term for `x`, which lies at `place()` among the elements that are reduced together."""
    x = cast(x, torch.int32 if x.dtype == torch.bool else CARRIER[x.dtype])
    if chosen is not None:
        return select(scalar.equal(place(), chosen), x, 0)
    if reducer not in ("argmax", "argmin"):
        return x
    # The largest key has the best value and, among equals, the first place.
    rank = cast(_rank(x, descending=reducer == "argmin"), torch.int64)
    return scalar.shift_left(rank, 32) | cast(_LARGEST - place(), torch.int64)


def leave(node: Node, folded: Value) -> Value:
    assert node.dtype is not None
    if node.args[1] in ("argmax", "argmin"):
        return _LARGEST - (folded & _LARGEST)
    return cast(folded, node.dtype)


def _rank(x: Value, descending: bool) -> Value:
    """An int32 that sorts as `x` does. As in PyTorch, a NaN wins either way, and the two zeros tie."""
    if x.dtype == torch.int32:
        return ~x if descending else x
    if x.dtype != torch.float32:
        raise scalar.Unsupported("an int64 and its place do not fit in one key")
    bits = bitcast(0.0 - x if descending else x + 0.0, torch.int32)
    return select(scalar.is_nan(x), _LARGEST, bits ^ (scalar.shift_right(bits, 31) & _LARGEST))
