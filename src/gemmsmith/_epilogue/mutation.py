"""Finds, for an op that writes to its arguments, a twin that returns the new values instead."""

from __future__ import annotations

import functools
import re
import threading
from typing import Any

import torch
from torch import Tensor

from gemmsmith._epilogue.builder import leaves, mapped
from gemmsmith._torch import Op, schema

_defining = threading.Lock()


@functools.cache
def pure_twin(op: Op) -> Op:
    """An op that takes `op`'s arguments, less any `out`. It returns `op`'s new results, then each written tensor."""
    if schema(op).is_aten:
        name = schema(op).name
        base = f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")
        wanted = [(p.type, p.keyword) for p in schema(op).parameters if not p.out]
        # A factory's `out` form takes these from `out`.
        implied = {"dtype", "layout", "device", "pin_memory"} - {p.name for p in schema(op).parameters}
        for packet in (getattr(torch.ops.aten, candidate, None) for candidate in (base, f"{base}_functional")):
            for twin in [getattr(packet, overload) for overload in packet.overloads()] if packet else []:
                given = [(p.type, p.keyword) for p in schema(twin).parameters if p.name not in implied]
                if given == wanted and not schema(twin).written and not schema(twin).is_view:
                    return twin  # type: ignore[no-any-return]
    with _defining:
        return _define_twin(op)


def takes_out(twin: Op) -> bool:
    """Whether `twin` was defined here, and so takes every argument of the op that it stands for."""
    return twin.namespace == "gemmsmith_pure"


@functools.cache
def _define_twin(op: Op) -> Op:
    described = schema(op)
    written = {p.name for p in described.written}

    def copy(argument: Any) -> Any:
        return argument.clone() if isinstance(argument, Tensor) else argument

    def run(*args: Any, **kwargs: Any) -> list[Tensor]:
        bound = {k: mapped(copy, v) if k in written else v for k, v in described.bind(args, kwargs).items()}
        result = op(**bound)
        results = result if len(described.returns) > 1 else [result]
        new = [value for value, owner in zip(results, described.returns, strict=False) if owner is None]
        return [t for t in leaves([new, [bound[p.name] for p in described.written]]) if isinstance(t, Tensor)]

    name = re.sub(r"\W+", "_", op.name())
    parameters = described.text[described.text.index("(") : described.text.rindex(" -> ")]
    parameters = re.sub(r"(?<=Tensor)\([^)]*\)", "", parameters)
    torch.library.define(f"gemmsmith_pure::{name}", f"{parameters} -> Tensor[]")
    torch.library.impl(f"gemmsmith_pure::{name}", "CompositeImplicitAutograd", run)
    return getattr(torch.ops.gemmsmith_pure, name).default  # type: ignore[no-any-return]
