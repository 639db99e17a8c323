"""The `out` option: what it must fit, and what it may share memory with."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gemmsmith._overlap import overlaps, overlaps_itself
from gemmsmith._quantized.tensor import QuantizedTensor
from gemmsmith._request import Request, Signature, check_tensor


def _name(place: int, count: int) -> str:
    return f"out[{place}]" if count > 1 else "out"


def check_fit(request: Request, results: Sequence[tuple[tuple[int, ...], Any]]) -> None:
    """Checks `out` against each result's shape and dtype."""
    outs = request.outs
    if request.options.out is not None and len(outs) != len(results):
        raise ValueError(f"out has {len(outs)} entries, and the call has {len(results)} results.")
    for place, (out, (shape, dtype)) in enumerate(zip(outs, results, strict=False)):
        name = _name(place, len(outs))
        if out is None:
            continue
        check_tensor(name, out, request.device)
        if out.shape != shape:
            raise ValueError(f"{name} is {list(out.shape)}, and its result is {list(shape)}.")
        if out.dtype != dtype:
            raise TypeError(
                f"{name} has dtype {out.dtype}, and its result has {dtype}. Set out_dtype, or cast in an epilogue."
            )
        if overlaps_itself(out):
            raise ValueError(f"{name} has elements that share memory, as an expanded tensor does.")


def check_memory(signature: Signature, operands: Sequence[Tensor], outs: Sequence[Tensor | None]) -> None:
    """What can differ between calls with equal shapes and strides."""
    if not outs:
        return
    others = [(name, part) for name, x in zip(signature.operands, operands, strict=True) for part in stored(x)]
    for place, out in enumerate(outs):
        if out is None:
            continue
        name = _name(place, len(outs))
        if out.is_inference() and not torch.is_inference_mode_enabled():
            raise ValueError(f"{name} was made in inference mode, and cannot be written outside it.")
        for other_name, other in others:
            if overlaps(out, other):
                raise ValueError(
                    f"{name} overlaps {other_name} in memory. Only a captured tensor may be written in place."
                )
        others.append((name, out))


def stored(tensor: Tensor) -> Sequence[Tensor]:
    """The plain tensors that hold its memory."""
    return list(tensor._parts.tensors.values()) if isinstance(tensor, QuantizedTensor) else (tensor,)


def deliver(results: Sequence[Tensor], outs: Sequence[Tensor | None]) -> list[Tensor]:
    """Copies finished results into `outs`. A result may be a view of a capture that an `out` is about to overwrite."""
    given = [out for out in outs if out is not None]
    kept = [result.clone() if any(overlaps(result, out) for out in given) else result for result in results]
    return [result if out is None else out.copy_(result) for result, out in zip(kept, outs, strict=True)]
