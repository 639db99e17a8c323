"""What a kernel makes of codes, for the torch back end: a table may send it a product that was lowered for kernels."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from gemmsmith._formats import ELEMENTS, Format
from gemmsmith._problem import UNCODED, Coding, Codings
from gemmsmith._quantized import convert
from gemmsmith._quantized.parts import Parts

_EIGHT_BIT = {element.dtype: name for name, element in ELEMENTS.items() if element.bits == 8}


def decoded(operands: Sequence[Tensor], codings: Codings) -> Sequence[Tensor]:
    """Plain operands of one dtype, with the same product."""
    a, b, *others = operands
    if b.itemsize > 1 or a.dtype == b.dtype == torch.int8:
        return operands
    count = len(others) - sum(coding.tensors for coding in codings)
    left, right = others[count : count + codings[0].tensors], others[count + codings[0].tensors :]
    dtype = a.dtype if a.itemsize > 1 else torch.bfloat16 if codings == UNCODED else torch.float32
    if a.itemsize == 1:
        a = _values(a, a.shape[-1], codings[0], left, dtype)
    return a, _values(b.mT, a.shape[-1], codings[1], right, dtype).mT, *others[:count]


def _values(codes: Tensor, depth: int, coding: Coding, tensors: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    if coding == Coding():
        return codes.to(dtype)
    scales, *zeros = tensors or [codes.new_ones((*codes.shape[:-2], 1, 1), dtype=torch.float32)]
    zeros = [zero.float() if zero.is_floating_point() else zero for zero in zeros]
    kind = "none" if not zeros else "float" if zeros[0].is_floating_point() else "int"
    format = Format(coding.packed or _EIGHT_BIT[codes.dtype], coding.block or (-1, -1), torch.float32, kind)
    shape = (*codes.shape[:-1], depth)
    parts = Parts(format, shape, codes, scales.float(), next(iter(zeros), None), woven=coding.packed is not None)
    return convert.widen(parts, dtype)
