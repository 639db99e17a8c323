"""`gs.explain`: checks its arguments, and picks the kind of report."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from gemmsmith import _flex, _grouped, _target
from gemmsmith._explain import layer, lists, product
from gemmsmith._explain.report import Report
from gemmsmith._list_members import is_list
from gemmsmith._moe import rehearsal
from gemmsmith._moe.entry import moe


def explain(op: Callable[..., Any], *args: Any, target: str | None = None, **options: Any) -> Report:
    """Says how `op(*args, **options)` would run, where `op` is one of the products, such as `linear`.

    Meta tensors will do. If any tensor requires a gradient, the report covers the backward too.
    `target` is one of h100, h200, a100, l4, b200, rtx5090 and mi300x. By default it is the operands' GPU, or else h100.
    """
    if op is _flex.flex_gemm:
        op, args, options = _flex.translated(*args, **options)
    if not any(op is known for known in (*product.SIGNATURES, moe)):
        raise TypeError(
            f"op must be gemmsmith's matmul, linear, mm_plus_mm, grouped_matmul, moe or flex_gemm, not {op!r}."
        )
    if target is not None and target not in list(_target.TARGETS):
        raise ValueError(f"target={target!r} is not known. The targets are {', '.join(_target.TARGETS)}.")
    if op is moe:
        return layer.explain(rehearsal.bind(*args, **options), target)
    if op is _grouped.grouped_matmul and is_list(*(*args, options.get("a"), options.get("b"))[:2]):
        return lists.explain(lists.bind(*args, **options), target)
    return product.explain(*product.bind(op, *args, **options), target)
