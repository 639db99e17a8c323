"""Counts the ops that each module of a model runs, for one thread at a time."""

from __future__ import annotations

import functools
from typing import Any

from torch import Tensor, nn

from gemmsmith._torch import DispatchMode

_fqn_to_op_to_shape_to_count: dict[str | None, dict[str, dict[str, int]]] = {}
_last_entered: str | None = None


def _enter(name: str, module: nn.Module, inputs: Any) -> None:
    global _last_entered
    _last_entered = name


def _apply_logging_hook(model: nn.Module) -> None:
    """Has `LoggingTensorMode` count each op under the name of the module that was last entered."""
    for name, module in model.named_modules():
        module.register_forward_pre_hook(functools.partial(_enter, name))


class LoggingTensorMode(DispatchMode):
    """Counts ops into `_fqn_to_op_to_shape_to_count`, by module, op and the shapes of positional tensors."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        shapes = ", ".join(str(list(arg.shape)) for arg in args if isinstance(arg, Tensor))
        ops = _fqn_to_op_to_shape_to_count.setdefault(_last_entered, {})
        counts = ops.setdefault(f"{func.__module__}.{func.__name__}", {})
        counts[shapes] = counts.get(shapes, 0) + 1
        return result
