"""The private PyTorch names that only `torch.compile` needs. Importing this imports Dynamo."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from typing import Any, TypeVar

import torch
from torch._dynamo import graph_break
from torch._dynamo.variables import higher_order_ops
from torch._functorch.autograd_function import autograd_function_apply
from torch._subclasses.fake_tensor import is_fake as is_stand_in
from torch.amp.autocast_mode import _enter_autocast, _exit_autocast
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils._pytree import tree_leaves

__all__ = ["graph_break", "is_stand_in"]

_C: Any = torch._C
_UNKNOWN_SIZE = 64  # the example for a size that depends on data

Result = TypeVar("Result")

# What Dynamo puts in a graph in place of what the user wrote, with the name that the text of a graph has for it.
SPELLINGS: dict[Any, str] = {
    autograd_function_apply: "function",
    _enter_autocast: "enter_autocast",
    _exit_autocast: "exit_autocast",
    _C._set_grad_enabled: "set_grad_enabled",
    _C._autograd._get_data_attr: "torch.detach",
    torch._refs.tensor: "sym_tensor",
}


def _tensor(data: Any, **options: Any) -> Any:
    is_symbolic = any(isinstance(leaf, torch.SymInt | torch.SymFloat) for leaf in tree_leaves(data))
    make: Any = torch._refs.tensor if is_symbolic else torch.tensor
    return make(data, **options)


# As `math.sqrt` and the like, but they leave a symbolic number symbolic.
SYMBOLIC_MATH = {name.lstrip("_"): value for name, value in vars(torch).items() if name.startswith(("sym_", "_sym_"))}
SYMBOLIC_MATH["sym_tensor"] = _tensor


class _Wrapped(higher_order_ops.WrapHigherOrderVariable):
    """Inputs may be views of one tensor. A write to one is left for our own trace to refuse."""

    supports_aliasing = supports_input_mutation = True


def graph_operator(name: str, run: Callable[..., Any]) -> Callable[..., Any]:
    """An operator `(function, *arguments)` whose function Dynamo traces into a graph of its own.

    It is then called as `run(graph, *everything_the_graph_reads)`, or as it was written if the function cannot be
    traced. Dynamo treats it as it does its own `wrap`. A `BaseHOP` would refuse inputs that are views of one tensor.
    """

    class Operator(torch._ops.HigherOrderOperator):
        def __call__(self, *arguments: Any) -> Any:
            return run(*arguments)

    higher_order_ops._hop_name_to_variable_class[name] = _Wrapped
    return Operator(name)


def inductor() -> SimpleNamespace:
    """What the compile back end needs of Inductor, which takes another second to import."""
    from torch._inductor import config, list_mode_options
    from torch._inductor.compile_fx import compile_fx
    from torch._inductor.custom_graph_pass import CustomGraphPass
    from torch._inductor.fx_passes.post_grad import remove_noop_ops
    from torch._inductor.pattern_matcher import stable_topological_sort

    return SimpleNamespace(
        config=config,
        modes=list_mode_options,
        compile=compile_fx,
        Pass=CustomGraphPass,
        sort=stable_topological_sort,
        tidy=remove_noop_ops,
    )


def outside(function: Callable[[], Result]) -> Result:
    """Runs `function` as plain eager code. The compiler's many modes and dispatch keys all belong to its own thread."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def example(number: Any) -> Any:
    """The value that a symbolic number has in the call being compiled. Asking adds no guard."""
    if not isinstance(number, torch.SymInt | torch.SymFloat):
        return number
    node: Any = number.node
    if node.hint is not None:
        return node.pytype(node.hint)
    known = node.shape_env.backed_var_to_val
    return node.pytype(node.expr.subs({s: known.get(s, _UNKNOWN_SIZE) for s in node.expr.free_symbols}))


def float_inputs(number: Any) -> Iterator[Any]:
    """The compiled function's own floats that a symbolic float was computed from."""
    node = number.node
    for symbol in sorted(node.expr.free_symbols, key=str):
        if not symbol.is_integer and symbol != node.expr and symbol in node.shape_env.backed_var_to_val:
            yield node.shape_env.create_symfloatnode(symbol, hint=float(node.shape_env.backed_var_to_val[symbol]))


def place_in_graph() -> int:
    """A number that differs between the calls in the graph being built, and is the same in every process."""
    mode = get_proxy_mode()
    return 0 if mode is None else len(mode.tracer.graph.nodes)
