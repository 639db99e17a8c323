"""Turns a pointwise node into scalar values, with PyTorch's type promotion."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce
from typing import Any

import torch

from gemmsmith._epilogue import activations, arithmetic  # noqa: F401 (they fill RULES)
from gemmsmith._epilogue.rules import RULES, Rule
from gemmsmith._epilogue.scalar import CARRIER, Unsupported, Value, as_value, bitcast, cast, citing, leaf
from gemmsmith._ir import Node, Number, Program, Ref

_NUMBER_DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float32}

# These say where a result lives and how it is typed, which the node already records.
_PLACEMENT = frozenset({"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking"})


def is_pointwise(node: Node, program: Program) -> bool:
    """Whether `lower` takes this node, with its dtypes and options.

    Of an op with several results, `lower` takes the "item" nodes; the op counts as pointwise if it has rules for them.
    """
    try:
        if node.kind == "op" and node.dtype is None:
            _rule(node, "[0]")
        else:
            operands(node, program)
    except Unsupported:
        return False
    return True


def operands(node: Node, program: Program) -> list[Ref]:
    """The tensors whose elements `lower` asks for: `zeros_like(x)` has no need of x's."""
    asked: dict[Ref | Number, Value] = {}
    lower(node, lambda argument: asked.setdefault(argument, leaf(argument, _dtype(argument, program))), program)
    return [argument for argument in asked if isinstance(argument, Ref)]


def lower(node: Node, operand: Callable[[Ref | Number], Value], program: Program) -> Value:
    """One element of the node's result. `operand` gives the matching element of an argument."""
    dtype = _computable(node.dtype)
    with citing(node.line):
        if node.kind == "op":
            return _apply(_rule(node), node, dtype, operand, program)
        if node.kind == "item":
            call = program.nodes[node.args[0].node]
            return _apply(_rule(call, f"[{node.args[1]}]"), call, dtype, operand, program)
        if node.kind not in ("cast", "bitcast"):
            raise Unsupported(f"{node.kind} is not pointwise")
        source = _dtype(node.args[0], program)
        if source == torch.float64 and (node.kind == "bitcast" or not dtype.is_floating_point):
            raise Unsupported("float64 is read as float32, which has too few bits for this")
        x = operand(node.args[0])
        if node.kind == "cast":
            return cast(x, dtype, rounds=node.args[1])
        return bitcast(cast(x, source), dtype)


def _rule(node: Node, item: str = "") -> Rule:
    namespace, _, overload = str(node.op).partition(".")
    rule = RULES.get(overload + item) or RULES.get(overload.partition(".")[0] + item)
    if namespace != "aten" or rule is None:
        raise Unsupported(f"{node.op} is not pointwise")
    return rule


def _apply(
    rule: Rule, node: Node, result: torch.dtype, operand: Callable[[Ref | Number], Value], program: Program
) -> Value:
    if rule.computes_in == "promoted":
        common = _computable(_promoted(node.args, program))
    else:
        common = torch.bool if rule.computes_in == "bool" else result

    def convert(argument: Any, dtype: torch.dtype) -> Any:
        if argument is None or isinstance(argument, str):
            return argument
        if _dtype(argument, program) == torch.float64 and not dtype.is_floating_point:
            raise Unsupported("float64 is read as float32, which has too few bits for this")
        if isinstance(argument, Ref | Number):
            return cast(operand(argument), dtype)
        constant = as_value(argument, dtype)
        return constant if dtype.is_floating_point else cast(constant, dtype)

    args = [
        convert(argument, torch.bool if position == rule.mask else common)
        for position, argument in enumerate(node.args)
        if position not in rule.unread
    ]
    kwargs = {name: convert(argument, common) for name, argument in node.kwargs if name not in _PLACEMENT}
    return cast(rule.function(*args, **kwargs), result)


def _computable(dtype: torch.dtype | None) -> torch.dtype:
    if dtype is None or dtype not in CARRIER or dtype == torch.float64:
        raise Unsupported(f"kernels do not compute in {dtype}")
    return dtype


def _dtype(argument: Any, program: Program) -> torch.dtype:
    if isinstance(argument, Ref):
        dtype = program.nodes[argument.node].dtype
    else:
        dtype = _NUMBER_DTYPES.get(argument.kind if isinstance(argument, Number) else type(argument))
    if dtype is None or dtype not in CARRIER:
        raise Unsupported(f"kernels cannot read {dtype or argument}")
    return dtype


def _promoted(arguments: tuple[Any, ...], program: Program) -> torch.dtype:
    """As torch.result_type: a 0-d tensor, and after it a number, counts only if it is of a higher category."""

    def rank(argument: Any) -> tuple[int, int]:
        dtype = _dtype(argument, program)
        category = 2 if dtype.is_floating_point else int(dtype != torch.bool)
        return category, (2 if program.nodes[argument.node].shape else 1) if isinstance(argument, Ref) else 0

    highest = max(map(rank, arguments))
    dtypes = {_dtype(argument, program) for argument in arguments if rank(argument) == highest}
    return reduce(torch.promote_types, dtypes)
