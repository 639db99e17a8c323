"""Every private PyTorch name that gemmsmith uses, so that a new release is checked in one place."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any, TypeAlias, cast

import torch
from torch.utils._device import DeviceContext, _device_constructors
from torch.utils._python_dispatch import TorchDispatchMode

_C: Any = torch._C  # its stubs leave out much of what is used here

Op: TypeAlias = torch._ops.OpOverload  # type: ignore[type-arg]
Guard: TypeAlias = Callable[[], AbstractContextManager[None]]

no_autocast: Guard = _C._DisableAutocast
no_dispatch_modes: Guard = _C._DisableTorchDispatch
no_function_modes: Guard = _C.DisableTorchFunction


@dataclass(frozen=True)
class Parameter:
    """One parameter in an op's schema."""

    name: str
    type: str  # such as "Tensor", "number" or "Optional[float]"
    default: Any
    keyword: bool
    written: bool
    out: bool


@dataclass(frozen=True)
class Schema:
    """What an op takes, and how its results relate to that."""

    name: str  # with no namespace or overload
    text: str
    parameters: tuple[Parameter, ...]
    written: tuple[Parameter, ...]
    returns: tuple[str | None, ...]  # for each result, the written parameter that it is, if any
    is_view: bool
    is_aten: bool
    is_factory: bool  # it is told the dtype and device of its result

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """Every argument by name, defaults included."""
        return {
            p.name: args[i] if i < len(args) else kwargs.get(p.name, p.default) for i, p in enumerate(self.parameters)
        }


@functools.cache
def schema(op: Op) -> Schema:
    native: Any = op._schema
    parameters, owners = [], {}
    for argument in native.arguments:
        written = argument.alias_info is not None and argument.alias_info.is_write
        parameters.append(
            Parameter(
                argument.name, str(argument.type), argument.default_value, argument.kwarg_only, written, argument.is_out
            )
        )
        if written:
            owners[frozenset(argument.alias_info.before_set)] = argument.name
    return Schema(
        name=native.name.partition("::")[2],
        text=str(native),
        parameters=tuple(parameters),
        written=tuple(p for p in parameters if p.written),
        returns=tuple(r.alias_info and owners.get(frozenset(r.alias_info.before_set)) for r in native.returns),
        is_view=op.is_view,
        is_aten=op.namespace == "aten",
        is_factory=op.namespace == "aten" and {"dtype", "device"} <= {p.name for p in parameters if p.keyword},
    )


class DispatchMode(TorchDispatchMode):
    """A mode whose first use does not import Dynamo, which takes a second."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


@contextmanager
def only_dispatch_mode(mode: DispatchMode) -> Iterator[None]:
    """Runs under `mode` alone. `with mode:` would leave outer modes watching, and sets flags that threads share."""
    outer = [_C._pop_torch_dispatch_stack(None) for _ in range(_C._len_torch_dispatch_stack())]
    _C._push_on_torch_dispatch_stack(mode)
    try:
        yield
    finally:
        _C._pop_torch_dispatch_stack(None)
        for other in reversed(outer):
            _C._push_on_torch_dispatch_stack(other)


def dispatch_state() -> Guard:
    """A way back to the present dispatch keys. Inside a mode's handler, autograd's are switched off."""
    keys = _C._dispatch_tls_local_include_set(), _C._dispatch_tls_local_exclude_set()
    return functools.partial(_C._ForceDispatchKeyGuard, *keys)


def has_own_dispatch(tensor: torch.Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is not _C._disabled_torch_dispatch_impl


def is_factory(function: Callable[..., Any]) -> bool:
    """Whether `function` puts its result on the default device unless told otherwise."""
    return function in _device_constructors()


def default_device() -> torch.device:
    """As `torch.get_default_device`, which makes a tensor to find the index and so may start CUDA."""
    for position in reversed(range(_C._len_torch_function_stack())):
        mode = _C._get_function_stack_at(position)
        if isinstance(mode, DeviceContext):
            return cast(torch.device, mode.device)
    return torch.device("cpu")
