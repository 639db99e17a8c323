"""Reads the operands of `F.scaled_mm` as quantized tensors that share their memory. Dynamo traces this too."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from gemmsmith._formats import E4M3, E5M2, E8M0, FLOATS
from gemmsmith._quantized.call import shown

# By the value of torch's `ScalingType`: the recipe's name, its block, and the dtype of its scales.
_RECIPES = (
    ("TensorWise", (-1, -1), torch.float32),
    ("RowWise", (1, -1), torch.float32),
    ("BlockWise1x16", (1, 16), E4M3),
    ("BlockWise1x32", (1, 32), E8M0),
    ("BlockWise1x128", (1, 128), torch.float32),
    ("BlockWise128x128", (128, 128), torch.float32),
)
_TENSOR, _ROW, _NVFP4, _GROUP = 0, 1, 2, 4
_ELEMENTS = {E4M3: "e4m3", E5M2: "e5m2", torch.float4_e2m1fn_x2: "e2m1"}


def operands(given: dict[str, Any], wanted: torch.dtype) -> tuple[Tensor, Tensor]:
    """`given` has the arguments by name, and `wanted` is the product's dtype."""
    a, b = given["mat_a"], given["mat_b"]
    for name, x in (("mat_a", a), ("mat_b", b)):
        if not isinstance(x, Tensor) or x.ndim != 2 or x.dtype not in _ELEMENTS:
            raise RuntimeError(
                f"scaled_mm's {name} must be a matrix of float8_e4m3fn, float8_e5m2 or float4_e2m1fn_x2."
            )
    if a.shape[1] != b.shape[0] or (a.dtype == torch.float4_e2m1fn_x2) != (b.dtype == torch.float4_e2m1fn_x2):
        raise RuntimeError(f"scaled_mm cannot multiply {list(a.shape)} of {a.dtype} by {list(b.shape)} of {b.dtype}.")
    # bfloat16 holds a code times an 8-bit scale exactly, at any size.
    scales = [*_listed(given["scale_a"]), *_listed(given["scale_b"])]
    is_exact = all(isinstance(one, Tensor) and one.dtype in (E4M3, E8M0) for one in scales)
    dtype = torch.bfloat16 if is_exact or wanted not in FLOATS else wanted
    # A code times its scale may leave float16's range. On the 8-bit tensor cores, a wider dtype costs nothing.
    is_direct = a.dtype != torch.float4_e2m1fn_x2 and _GROUP not in _numbers("scale_recipe_b", given, len(_RECIPES))
    dtype = torch.float32 if dtype == torch.float16 and is_direct else dtype
    return _operand("a", a, given, dtype), _operand("b", b.T, given, dtype).T


def _listed(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, (list, tuple)) else [value]


def _numbers(name: str, given: dict[str, Any], count: int) -> list[int]:
    """The values of torch's enums."""
    found = [one if isinstance(one, int) else getattr(one, "value", None) for one in _listed(given.get(name))]
    if not all(isinstance(one, int) and 0 <= one < count for one in found):
        raise RuntimeError(f"scaled_mm's {name} must be one of torch's enums for it, or a list of them.")
    return found  # type: ignore[return-value]


def _operand(side: str, codes: Tensor, given: dict[str, Any], dtype: torch.dtype) -> Tensor:
    """`codes` has the summed axis last."""
    name, scales = f"scale_{side}", _listed(given[f"scale_{side}"])
    if not scales or not all(isinstance(one, Tensor) for one in scales):
        raise RuntimeError(f"scaled_mm's {name} must be a tensor, or a list of two for NVFP4.")
    recipes = _numbers(f"scale_recipe_{side}", given, len(_RECIPES)) or [_TENSOR if scales[0].numel() == 1 else _ROW]
    if len(recipes) != len(scales) or (len(recipes) > 1 and recipes != [_NVFP4, _TENSOR]):
        raise RuntimeError(
            f"scaled_mm's {name} needs one recipe, or else two scales with BlockWise1x16 and TensorWise."
        )
    recipe, block, scale_dtype = _RECIPES[recipes[0]]
    element, tensor, is_swizzled = _ELEMENTS[codes.dtype], scales[0], any(_numbers(f"swizzle_{side}", given, 2)[:1])
    lines, depth = codes.shape[0], codes.shape[1] * (2 if element == "e2m1" else 1)
    down, across = (
        (size + step - 1) // step if step > 0 else 1 for size, step in ((lines, block[0]), (depth, block[1]))
    )

    if is_swizzled:
        count = (down + 127) // 128 * 128 * ((across + 3) // 4 * 4)
        fits, needed = tensor.numel() == count, f"{count} swizzled elements"
    elif block[0] == 128:  # torch has these transposed, and padded along the summed axis
        padded = (across + 3) // 4 * 4
        fits = tensor.ndim == 2 and across <= tensor.shape[0] <= padded and tensor.shape[1] == down
        tensor, needed = tensor[:across].T if fits else tensor, f"a shape of {[padded, down]}"
    else:
        fits = tensor.numel() == down * across and (across == 1 or tensor.ndim == 1 or tensor.shape[0] == down)
        tensor, needed = tensor.reshape(down, across) if fits else tensor, f"a shape of {[down, across]}"
    if not fits or tensor.dtype != scale_dtype:
        found = f"{list(scales[0].shape)} of {tensor.dtype}"
        raise RuntimeError(f"scaled_mm's {name} is {found}, and {recipe} needs {needed}, of {scale_dtype}.")
    if len(scales) > 1 and (scales[1].numel() != 1 or scales[1].dtype != torch.float32):
        raise RuntimeError(f"scaled_mm's second {name} must be one float32.")
    outer = scales[1].reshape(1, 1) if len(scales) > 1 else None
    show = _in_graph if is_dynamo_compiling() else shown
    return show(codes, tensor, element, block, outer, is_swizzled, dtype)


def _in_graph(*arguments: Any) -> Tensor:
    from gemmsmith._quantized import graph  # imports Dynamo, which takes a second

    return graph.shown(*arguments)  # type: ignore[attr-defined]
