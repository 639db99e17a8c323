"""Makes an epilogue out of a graph that was written down as JSON. Nothing in the text is evaluated as Python.

A graph is `{"steps": [[name, args, kwargs, line], ...], "result": argument}`. Its values are numbered: first what it
is called with, then the result of each step. An argument is a JSON number, string, null or list, or `{kind: content}`
for one of the kinds in `decode`. A name is one in `functions()`, ".method", or "ops.namespace.operator.overload".
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from gemmsmith._dynamo import SYMBOLIC_MATH
from gemmsmith._epilogue.trusted import SelfContained, is_pure
from gemmsmith._quantized.graph import STEPS
from gemmsmith._torch import is_distributed

Json = Any
Invoke = Callable[[Callable[..., Any], Any, dict[str, Any], Json], Any]


def invoke(function: Callable[..., Any], args: Any, kwargs: dict[str, Any], line: Json) -> Any:
    """Runs one step, from a frame at the given file and line."""
    return (_caller_at(*line) if line else _caller)(function, args, kwargs)


class Replay(SelfContained):
    """A graph as a function. It makes the calls that the user made, so the tracer sees which casts were written."""

    def __init__(self, graph: Json, autocast: tuple[str, torch.dtype] | None = None, through: Invoke = invoke) -> None:
        self.graph, self.autocast, self.through = graph, autocast, through

    def __call__(self, *inputs: Any) -> Any:
        values = list(inputs)
        with ExitStack() as scopes:
            scopes.enter_context(torch.set_grad_enabled(torch.is_grad_enabled()))
            if self.autocast:
                scopes.enter_context(torch.autocast(*self.autocast))
            for name, args, kwargs, line in self.graph["steps"]:
                function = functools.partial(_enter_autocast, scopes) if name == "enter_autocast" else _function(name)
                keywords = {key: decode(value, values) for key, value in kwargs.items()}
                given = decode(args, values)
                if name == "function":  # its first arguments are graphs
                    given[:2] = (Replay(graph, through=self.through) for graph in given[:2])
                values.append(self.through(function, given, keywords, line))
        return decode(self.graph["result"], values)


def decode(argument: Json, values: Sequence[Any] = ()) -> Any:
    if isinstance(argument, list):
        return [decode(item, values) for item in argument]
    if not isinstance(argument, dict):
        return argument
    ((kind, content),) = argument.items()
    match kind:
        case "value":
            return values[content]
        case "tuple":
            return tuple(decode(content, values))
        case "dict":
            return {key: decode(item, values) for key, item in content.items()}
        case "slice":
            return slice(*decode(content, values))
        case "ellipsis":
            return ...
        case "complex":
            return complex(*content)
        case "device":
            return torch.device(content)
        case "graph":
            return content
        case "torch" if isinstance(constant := vars(torch).get(content), CONSTANTS):
            return constant
    raise ValueError(f"A compiled epilogue has an argument that this release cannot read: {argument}.")


CONSTANTS = (torch.dtype, torch.layout, torch.memory_format)


@functools.cache
def functions() -> Mapping[str, Callable[..., Any]]:
    """All that a step may call by name, but for methods and operators."""
    homes = {"torch": torch, "F": torch.nn.functional, "math": math, "operator": operator}
    homes |= {"special": torch.special, "linalg": torch.linalg, "fft": torch.fft}
    found = {f"{home}.{name}": f for home, module in homes.items() for name, f in vars(module).items() if is_pure(f)}
    found |= SYMBOLIC_MATH | {f.__name__: f for f in (abs, round, min, max, pow, divmod, int, float, operator.setitem)}
    return found | {
        **STEPS,
        "getattr": _attribute,
        "summed": summed,
        "function": _apply_function,
        "set_grad_enabled": torch.set_grad_enabled,
        "exit_autocast": ExitStack.close,
    }


def summed(tensor: Any) -> Any:
    """A DTensor with any pending sum over ranks done. Any other tensor is returned as it is."""
    if not is_distributed(tensor) or not any(p.is_partial() for p in getattr(tensor, "placements", ())):
        return tensor
    replica = torch.distributed.tensor.Replicate()
    return tensor.redistribute(placements=[replica if p.is_partial() else p for p in tensor.placements])


torch.compiler.allow_in_graph(summed)


def _function(name: str) -> Callable[..., Any]:
    if name.startswith("."):
        return functools.partial(_method, name[1:])
    if name.startswith("ops."):
        found: Callable[..., Any] = functools.reduce(getattr, name.split(".")[1:], torch.ops)  # type: ignore[assignment]
        return found
    return functions()[name]


def _method(name: str, owner: Any, /, *args: Any, **kwargs: Any) -> Any:
    if name == "item" and not isinstance(owner, Tensor):
        return owner  # a float that Dynamo passed as a tensor, and that has been read already
    return getattr(owner, name)(*args, **kwargs)


def _attribute(owner: Any, name: str) -> Any:
    if name.startswith("_"):
        raise ValueError(f"A compiled epilogue cannot read the attribute {name}.")
    return getattr(owner, name)


def _enter_autocast(scopes: ExitStack, *args: Any) -> ExitStack:
    scope = scopes.enter_context(ExitStack())
    scope.enter_context(torch.autocast(*args))
    return scope


def _apply_function(forward: Replay, backward: Replay, *args: Any, **marks: Sequence[int]) -> Any:
    """The user's `autograd.Function`. `forward` also returns what it saves, which `backward` takes last."""

    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *inputs: Any) -> Any:
            results, saved = forward(*inputs)
            ctx.save_for_backward(*(value for value in saved if isinstance(value, Tensor)))
            ctx.others = [Tensor if isinstance(value, Tensor) else value for value in saved]
            listed = [results] if isinstance(results, Tensor) else results
            ctx.mark_dirty(*(listed[i] for i in marks.get("dirty_idx", ())))
            ctx.mark_non_differentiable(*(listed[i] for i in marks["non_differentiable_idx"]))
            return results

        @staticmethod
        def backward(ctx: Any, *grads: Any) -> Any:
            tensors = iter(ctx.saved_tensors)
            return backward(*grads, *(next(tensors) if value is Tensor else value for value in ctx.others))

    return Function.apply(*args)


_caller: Any = lambda function, args, kwargs: function(*args, **kwargs)  # noqa: E731  (its code must be one line)


@functools.lru_cache(maxsize=4096)
def _caller_at(file: str, number: int) -> Any:
    """`_caller`, with a frame that claims to be the user's line. Warnings, errors and generated code then cite it."""
    code = _caller.__code__.replace(co_filename=file, co_firstlineno=number, co_name="<epilogue>")
    return FunctionType(code, globals())
