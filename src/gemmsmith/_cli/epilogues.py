"""The epilogues that the command line knows by name, and the loading of the user's own."""

import functools
import importlib.util
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gemmsmith._cli.errors import UsageError, describe


@dataclass(frozen=True)
class Epilogue:
    name: str
    function: Callable[..., Any] | None
    args: tuple[str, ...] = ()  # its tensor arguments, each spelled as for --arg


def gelu_tanh(acc: Tensor) -> Tensor:
    return F.gelu(acc, approximate="tanh")


def gelu(acc: Tensor) -> Tensor:
    return F.gelu(acc)


def relu(acc: Tensor) -> Tensor:
    return F.relu(acc)


def silu(acc: Tensor) -> Tensor:
    return F.silu(acc)


def swiglu(acc: Tensor) -> Tensor:
    gate, up = acc.chunk(2, dim=-1)
    return F.silu(gate) * up


def swiglu_interleaved(acc: Tensor) -> Tensor:
    return F.silu(acc[..., 0::2]) * acc[..., 1::2]


def swiglu_saved(acc: Tensor) -> tuple[Tensor, Tensor]:
    return swiglu(acc), acc


def geglu(acc: Tensor) -> Tensor:
    gate, up = acc.chunk(2, dim=-1)
    return F.gelu(gate, approximate="tanh") * up


def softcap(acc: Tensor) -> Tensor:
    return 30 * (acc / 30).tanh()


def residual(acc: Tensor, skip: Tensor) -> Tensor:
    return acc + skip


def residual_squares(acc: Tensor, skip: Tensor) -> tuple[Tensor, Tensor]:
    total = acc + skip
    return total, total.float().square().sum(-1)


def rope(acc: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    low, high = acc.unflatten(-1, (-1, 128)).chunk(2, dim=-1)
    return torch.cat((low * cos - high * sin, high * cos + low * sin), dim=-1).flatten(-2)


def logsumexp(acc: Tensor) -> Tensor:
    return acc.float().logsumexp(-1)


def nearest(acc: Tensor, norms: Tensor) -> Tensor:
    return (norms - 2 * acc).amin(-1)


_UNARY = (relu, gelu, gelu_tanh, silu, softcap, swiglu, swiglu_interleaved, swiglu_saved, geglu, logsumexp)
BUILT_IN = {
    "none": Epilogue("none", None),
    **{function.__name__: Epilogue(function.__name__, function) for function in _UNARY},
    "residual": Epilogue("residual", residual, ("BxMxN",)),
    "residual_squares": Epilogue("residual_squares", residual_squares, ("BxMxN",)),
    "rope": Epilogue("rope", rope, ("Mx1x64", "Mx1x64")),
    "nearest": Epilogue("nearest", nearest, ("N",)),
}


def find(name: str, args: tuple[str, ...]) -> Epilogue:
    """A built-in epilogue, or the user's `file.py:function` or `module:function` with `args` for its arguments."""
    if name in BUILT_IN:
        return BUILT_IN[name]
    source, _, attribute = name.rpartition(":")
    if not source or not attribute:
        raise UsageError(
            f"unknown epilogue {name!r}: give file.py:function, module:function or one of {', '.join(BUILT_IN)}"
        )
    try:
        function = _names_in(source).get(attribute)
    except (Exception, SystemExit) as error:
        raise UsageError(f"cannot load {source}: {describe(error)}") from error
    if not callable(function):
        raise UsageError(f"{source} has no function named {attribute!r}")
    return Epilogue(attribute, function, args)


def _names_in(source: str) -> dict[str, Any]:
    # As with `python file.py` and `python -m module`, the code can import its neighbours.
    if not source.endswith(".py"):
        sys.path.insert(0, str(Path.cwd()))
        return vars(importlib.import_module(source))
    path = Path(source).expanduser().resolve(strict=True)
    sys.path.insert(0, str(path.parent))
    return vars(_import_file(path))


@functools.cache
def _import_file(path: Path) -> ModuleType:
    # torch.compile looks a function's module up in sys.modules. The suffix keeps `random.py` from replacing `random`.
    name = f"{re.sub(r'[^0-9A-Za-z]', '_', path.stem)}_{len(sys.modules)}"
    loader = SourceFileLoader(name, str(path))
    module = sys.modules[name] = importlib.util.module_from_spec(ModuleSpec(name, loader, origin=str(path)))
    module.__file__ = str(path)
    loader.exec_module(module)
    return module
