"""Has PyTorch's own products run ours where an operand is quantized. Autograd and autocast have been there before."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from gemmsmith._call import call
from gemmsmith._quantized.tensor import QuantizedTensor, implements
from gemmsmith._request import LINEAR, MATMUL, Signature
from gemmsmith._torch import has_own_dispatch

aten = torch.ops.aten


def _product(signature: Signature, a: Tensor, b: Tensor, bias: Tensor | None = None, **options: Any) -> Any:
    """Operands that do not fit are left to PyTorch, whose errors its callers expect."""
    given = [x for x in (a, b) if isinstance(x, QuantizedTensor)]
    if not given or isinstance(bias, QuantizedTensor) or not a.ndim or not b.ndim:
        return NotImplemented
    depth = b.shape[-1 if signature.transposed or b.ndim == 1 else -2]
    if a.shape[-1] != depth or any(x is not None and (x.dtype, x.device) != (a.dtype, a.device) for x in (b, bias)):
        return NotImplemented
    with torch.no_grad():
        if has_own_dispatch(given[0]._parts.codes):  # a compiler's stand-ins
            from gemmsmith._compile.lower import bare  # imports Dynamo, which takes a second

            return bare(signature, a, b, bias, options)
        return call(signature, (a, b), None, (), bias, options)


@implements(aten.matmul.default)
def _matmul(a: Tensor, b: Tensor) -> Any:
    return _product(MATMUL, a, b)


@implements(aten.linear.default)
def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    return _product(LINEAR, x, weight, bias) if weight.ndim == 2 else NotImplemented


def _register(plain: Any, with_addend: Any, ranks: tuple[int, int]) -> None:
    def product(a: Tensor, b: Tensor, bias: Tensor | None = None, **options: Any) -> Any:
        fits = (a.ndim, b.ndim) == ranks and a.shape[:-2] == b.shape[:-2]
        return _product(MATMUL, a, b, bias, **options) if fits else NotImplemented

    def added(addend: Tensor, a: Tensor, b: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Any:
        if alpha == 1 and beta == 1:
            return product(a, b, addend)
        if addend.dtype != a.dtype or (acc := product(a, b, out_dtype=torch.float32)) is NotImplemented:
            return NotImplemented
        addend = addend.expand(acc.shape)
        return (acc * alpha + addend.float() * beta if beta else acc * alpha).to(a.dtype)

    implements(plain.default)(product)
    implements(with_addend.default)(added)


_register(aten.mm, aten.addmm, (2, 2))
_register(aten.bmm, aten.baddbmm, (3, 3))
