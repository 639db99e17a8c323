"""The tensor subclass.

A product reads three attributes, each at the cost of a look-up:

    _parts       the stored matrices [.., N, K]. A tensor of one axis shows all their elements in a line
    _transposed  whether the tensor shows them as [.., K, N]
    _key         a string that holds all but addresses and values: format, dtype, device, sizes, strides, alignment

`wrap` makes a tensor from parts, and `implements` gives an ATen op a rule. Rules run below autograd.
"""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from gemmsmith import _torch
from gemmsmith._formats import FLOATS, Format, as_format
from gemmsmith._problem import ALIGNMENT, contiguous_strides
from gemmsmith._quantized import convert, outside
from gemmsmith._quantized.parts import Parts, plain_codes

Made = TypeVar("Made", bound=Tensor)
Rule = Callable[..., Any]
_rules: dict[Any, Rule] = {}


class QuantizedTensor(Tensor):
    """A tensor that is stored as codes and scales. `gemmsmith.quantize` and `from_parts` make one.

    It has the shape and dtype of its values. Ops that cannot keep it quantized work on those values, and ops that would
    change them in place are refused. `codes`, `scales` and `zero_points` are as before any transposing.
    """

    _parts: Parts
    _transposed: bool

    __torch_function__ = _torch.no_torch_function

    def __new__(cls, *args: Any, **kwargs: Any) -> QuantizedTensor:
        raise TypeError("Make a QuantizedTensor with gemmsmith.quantize or QuantizedTensor.from_parts.")

    @staticmethod
    def from_parts(
        codes: Tensor,
        scales: Tensor,
        format: Format | str,
        zero_points: Tensor | None = None,
        *,
        outer_scale: Tensor | float | None = None,
        g_idx: Tensor | None = None,
        dtype: torch.dtype | None = None,
        shape: Sequence[int] | None = None,
        packed: bool | None = None,
        blocked_scales: bool = False,
    ) -> QuantizedTensor:
        """Takes data that was quantized elsewhere. Parts that already lie as we store them are not copied.

        Args:
            codes: `[.., N, K]`, or `[.., N, K / 2]` if packed. int4 codes are unsigned, with 8 for a symmetric zero.
            scales: one for each block. e4m3 and e8m0 ones may be given as bytes.
            zero_points: one for each block. Integer ones count as the codes do.
            outer_scale: multiplies e4m3 scales. One for each matrix, or for each row. The default is 1.
            g_idx: the group of each column, for act-order weights.
            dtype: of the values. The default is that of 16-bit scales, or else bfloat16.
            shape: needed only for packed codes with an odd K.
            packed: 4-bit codes lie two to a byte, the even one low. The default is True for uint8 and float4_e2m1fn_x2.
            blocked_scales: the scales lie in the swizzled tiles of 128 by 4 that Blackwell's tensor cores read.
        """
        format = as_format(format)
        parts = outside.adopt(codes, scales, format, zero_points, outer_scale, g_idx, shape, packed, blocked_scales)
        if dtype is None:
            dtype = scales.dtype if scales.dtype.itemsize == 2 else torch.bfloat16
        return wrap(parts, checked_dtype(dtype))

    @property
    def format(self) -> Format:
        return self._parts.format

    @property
    def codes(self) -> Tensor:
        """8-bit codes as they are. 4-bit ones as uint8, two to a byte, with the even one low."""
        return plain_codes(self._parts)

    @property
    def scales(self) -> Tensor:
        """`[.., blocks of rows, blocks of columns]`, often column-major."""
        return self._parts.scales

    @property
    def zero_points(self) -> Tensor | None:
        return self._parts.zero_points

    @property
    def outer_scale(self) -> Tensor | None:
        """What multiplies e4m3 scales: `[.., 1, 1]`, or `[.., N, 1]` once weights are concatenated."""
        return self._parts.outer

    @property
    def g_idx(self) -> Tensor | None:
        """The group of each column, where those are not in order."""
        order, size = self._parts.order, self._parts.format.block[1]
        return None if order is None else (order.argsort().squeeze(-2) // size).int()

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        """Of all the stored parts."""
        return sum(tensor.nbytes for tensor in self._parts.tensors.values())

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """The values as a plain tensor, rounded once to `dtype`, which is this tensor's own by default."""
        dtype = self.dtype if dtype is None else checked_dtype(dtype)
        if self.requires_grad and torch.is_grad_enabled():
            return straight_through(self, lambda: values(self, dtype))
        return values(self, dtype)

    @functools.cached_property
    def _key(self) -> str:
        parts = self._parts
        layouts = [(name, t.dtype, t.shape, t.stride(), t.data_ptr() % ALIGNMENT) for name, t in parts.tensors.items()]
        view = self.dtype, self.device, self.shape, self._transposed
        return sys.intern(repr((parts.format, parts.shape, parts.woven, view, layouts)))

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        notes = [f"format={self.format.name or self.format!r}", f"shape={list(self.shape)}", f"dtype={self.dtype}"]
        notes += [f"device='{self.device}'"] * (not self.is_cpu) + ["requires_grad=True"] * self.requires_grad
        return f"QuantizedTensor({', '.join(notes)})"

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if (rule := _rules.get(func)) and (result := rule(*args, **kwargs)) is not NotImplemented:
            return result
        # In inference mode, composite ops such as `linear` and `reshape` arrive whole.
        if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        described = _torch.schema(func)
        bound = described.bind(args, kwargs)
        written = [bound[parameter.name] for parameter in described.written]
        if any(isinstance(leaf, QuantizedTensor) for leaf in _torch.leaves(written)):
            raise RuntimeError(
                f"{described.name} would change a QuantizedTensor in place. Dequantize it, and quantize the result."
            )
        args, kwargs = _torch.map_only(QuantizedTensor, lambda q: values(q, q.dtype), (args, kwargs))
        return func(*args, **kwargs)


QuantizedTensor.__module__ = "gemmsmith"


def implements(*ops: Any) -> Callable[[Rule], Rule]:
    """Makes a function the rule for these overloads. Where it returns NotImplemented, the op is run on the values."""

    def register(rule: Rule) -> Rule:
        _rules.update(dict.fromkeys(ops, rule))
        return rule

    return register


def wrap(parts: Parts, dtype: torch.dtype, transposed: bool = False, flat: bool = False) -> QuantizedTensor:
    """A tensor that shows `parts`, and shares their memory."""
    shape: tuple[int, ...] = (math.prod(parts.shape),) if flat else parts.shape
    strides = None
    if transposed:
        shape, strides = ((*sizes[:-2], sizes[-1], sizes[-2]) for sizes in (shape, contiguous_strides(shape)))
    made: QuantizedTensor = _torch.wrapper(QuantizedTensor, shape, strides, dtype=dtype, device=parts.codes.device)
    made._parts, made._transposed = parts, transposed
    return made


def values(q: QuantizedTensor, dtype: torch.dtype) -> Tensor:
    """`dequantize` with no gradient."""
    dense = convert.widen(q._parts, dtype)
    return dense.mT if q._transposed else dense.view(-1) if q.ndim == 1 else dense


def checked_dtype(dtype: Any) -> torch.dtype:
    if dtype not in FLOATS:
        raise TypeError(f"dtype={dtype!r} is not one of {', '.join(map(str, FLOATS))}.")
    return dtype  # type: ignore[no-any-return]


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, source: Tensor, make: Callable[[], Tensor]) -> Tensor:
        return make()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


def straight_through(source: Tensor, make: Callable[[], Made]) -> Made:
    """What `make` returns, with its gradient passed on to `source` unchanged."""
    return cast(Made, _StraightThrough.apply(source, make))
