"""The table that maps each pointwise ATen op to a function of scalar values."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, TypeVar

from gemmsmith._epilogue.scalar import Value

Function = TypeVar("Function", bound=Callable[..., Value])

# The dtype that operands are brought to: the result's, the one that they promote to, or bool.
ComputesIn = Literal["result", "promoted", "bool"]


@dataclass(frozen=True)
class Rule:
    """`function` takes the op's arguments, with tensors and numbers as values."""

    function: Callable[..., Value]
    computes_in: ComputesIn
    mask: int | None  # the position of an argument that stays a bool
    unread: tuple[int, ...]  # positions of arguments whose values do not matter; they are left out


RULES: dict[str, Rule] = {}


def lowers(
    *names: str, computes_in: ComputesIn = "result", mask: int | None = None, unread: tuple[int, ...] = ()
) -> Callable[[Function], Function]:
    """Registers a rule for all overloads of an op ("add"), for one ("max.other"), or for one result ("op[0]")."""

    def register(function: Function) -> Function:
        RULES.update(dict.fromkeys(names, Rule(function, computes_in, mask, unread)))
        return function

    return register
