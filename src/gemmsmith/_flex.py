"""`flex_gemm`: PyTorch's private interface of that name, translated into a call of one of our products."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gemmsmith import _scaled_mm
from gemmsmith._formats import FLOATS
from gemmsmith._grouped import grouped_matmul
from gemmsmith._products import matmul
from gemmsmith._torch import GROUPED_MM_OPS, runs_while_compiling

Translated = tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]  # a product, its arguments and its options

# Each op's name, the rank of its operands, and its arguments.
_MM, _BMM = ("mm", 2, ("input", "mat2")), ("bmm", 3, ("input", "mat2"))
_ADDMM, _BADDBMM = ("addmm", 2, ("input", "mat1", "mat2")), ("baddbmm", 3, ("input", "batch1", "batch2"))
_OPS: dict[Any, tuple[str, int, tuple[str, ...]]] = {
    op: described
    for described in (_MM, _ADDMM, _BMM, _BADDBMM)
    for op in (getattr(torch, described[0]), getattr(torch.ops.aten, described[0]).default)
}
_GROUPED = (F.grouped_mm, *GROUPED_MM_OPS)
_SCALED: tuple[str, ...] = (
    "mat_a",
    "mat_b",
    "scale_a",
    "scale_recipe_a",
    "scale_b",
    "scale_recipe_b",
    "swizzle_a",
    "swizzle_b",
    "bias",
)
_SCALED += ("output_dtype", "contraction_dim", "use_fast_accum")
_BACKENDS = ("TRITON", "QUACK", "NVGEMM")
_SWITCHES = ("tuned", "autotune", "fast_math")
_FIELDS = {
    "tile_m": "block_m",
    "tile_n": "block_n",
    "pingpong": "pingpong",
    "cluster_m": "cluster_m",
    "cluster_n": "cluster_n",
}


def flex_gemm(
    gemm_op: Callable[..., Any],
    gemm_args: Sequence[Tensor],
    epilogue_fn: Callable[[Tensor], Any],
    *,
    gemm_kwargs: Mapping[str, Any] | None = None,
    kernel_options: Mapping[str, Any] | None = None,
) -> Any:
    """Computes `epilogue_fn(gemm_op(*gemm_args, **gemm_kwargs))` in one kernel, eagerly or compiled, with gradients.

    `gemm_op` is `torch.mm`, `addmm`, `bmm` or `baddbmm`, or the `default` overload of one in `torch.ops.aten`.
    `gemm_kwargs` may hold `alpha` and `beta`. `gemm_op` may also be `F.grouped_mm`, with `offs` and `out_dtype` in
    `gemm_kwargs`, or `F.scaled_mm`, with `(a, b, scale_a, scale_b)` in `gemm_args` and its other arguments in
    `gemm_kwargs`. `epilogue_fn` is any epilogue that `matmul` takes.

    Kernel options:
        backend: "TRITON", "QUACK" or "NVGEMM". Each means the best of ours.
        tuned, autotune, fast_math: as `tuned` and `fast_math` of `matmul`.
        config: any of QuACK's `tile_m`, `tile_n`, `pingpong`, `cluster_m` and `cluster_n`, which are pinned. `swap_ab`
            has no effect, as the tile's rows are always the result's. Other fields are ignored, with a warning.
    """
    product, args, options = translated(gemm_op, gemm_args, epilogue_fn, gemm_kwargs, kernel_options)
    return product(*args, **options)


def translated(
    gemm_op: Any, gemm_args: Any, epilogue_fn: Any, gemm_kwargs: Any = None, kernel_options: Any = None
) -> Translated:
    if not callable(epilogue_fn):
        raise RuntimeError(f"epilogue_fn must be a function, not {type(epilogue_fn).__name__}.")
    options = _options(kernel_options)
    if any(gemm_op is op for op in _GROUPED):
        return _grouped(gemm_args, epilogue_fn, _mapping("gemm_kwargs", gemm_kwargs), options)
    if gemm_op is F.scaled_mm:
        return _of_codes(gemm_args, epilogue_fn, _mapping("gemm_kwargs", gemm_kwargs), options)
    name, rank, parameters = _described(gemm_op)
    _check_tensors(name, parameters, gemm_args)
    _check_shapes(name, rank, parameters, gemm_args)
    factors = _factors(name, ("alpha", "beta") if len(parameters) == 3 else (), gemm_kwargs)

    a, b = gemm_args[-2], gemm_args[-1]
    addend = gemm_args[0] if len(parameters) == 3 else None
    if addend is None or not factors:
        return matmul, (a, b, epilogue_fn), {"bias": addend, **options}
    alpha, beta = factors.get("alpha", 1.0), factors.get("beta", 1.0)
    if beta != 0:
        return matmul, (a, b, _blended, epilogue_fn, alpha, beta, addend), options
    # The sum of none of its elements reads no NaN, and gives the input a gradient of zeros.
    nothing = addend[None][:0].sum() if addend.requires_grad and torch.is_grad_enabled() else None
    return matmul, (a, b, _scaled, epilogue_fn, alpha), {"bias": nothing, **options}


def _grouped(args: Any, epilogue: Any, given: Mapping[str, Any], options: dict[str, Any]) -> Translated:
    _check_tensors("grouped_mm", ("mat_a", "mat_b"), args)
    for key, value in given.items():
        if key not in ("offs", "out_dtype") and (key != "bias" or value is not None):
            raise RuntimeError(f"unsupported gemm_kwargs {key!r}: grouped_mm takes offs and out_dtype.")
    (a, b), offsets, options = args, given.get("offs"), {"out_dtype": given.get("out_dtype"), **options}
    if a.ndim not in (2, 3) or b.ndim not in (2, 3) or a.shape[-1] != b.shape[-2]:
        raise RuntimeError(f"gemm_args: shapes {list(a.shape)} and {list(b.shape)} cannot be multiplied by grouped_mm.")
    if (offsets is None) != (a.ndim == b.ndim == 3):
        raise RuntimeError("gemm_kwargs: grouped_mm needs offs if an operand is a matrix, and takes none otherwise.")
    if offsets is None:
        _check_shapes("grouped_mm", 3, ("mat_a", "mat_b"), args)
        return matmul, (a, b, epilogue), options
    if a.ndim == 3:  # the columns are ragged
        return grouped_matmul, (b.mT, a.mT, offsets, _transposed, epilogue), options
    return grouped_matmul, (a, b, offsets, epilogue), options


def _of_codes(args: Any, epilogue: Any, keywords: Mapping[str, Any], options: dict[str, Any]) -> Translated:
    """`args` may also be those of `F.scaled_mm` itself, with the recipes among them."""
    if not isinstance(args, (tuple, list)) or not (len(args) == 4 or 6 <= len(args) <= len(_SCALED)):
        raise RuntimeError("gemm_args must be a tuple of scaled_mm's mat_a, mat_b, scale_a and scale_b.")
    given = dict(zip(("mat_a", "mat_b", "scale_a", "scale_b") if len(args) == 4 else _SCALED, args, strict=False))
    for key, value in keywords.items():
        if key not in _SCALED or key in given:
            known = ", ".join(name for name in _SCALED if name not in given)
            raise RuntimeError(f"unsupported gemm_kwargs {key!r}: scaled_mm takes {known}.")
        if isinstance(value, Tensor):
            raise RuntimeError(f"gemm_kwargs must not contain tensors, and {key} is one. Capture it in epilogue_fn.")
    given = {"output_dtype": torch.bfloat16, **given, **keywords}
    if tuple(given.get("contraction_dim") or (1, 0)) not in ((1, 0), (-1, -2)):
        raise RuntimeError("gemm_kwargs: scaled_mm sums only over the columns of mat_a and the rows of mat_b.")
    a, b = _scaled_mm.operands(given, given["output_dtype"])
    dtype = given["output_dtype"] or given["mat_a"].dtype
    options = {"bias": given.get("bias"), **options, **({"fast_math": True} if given.get("use_fast_accum") else {})}
    if dtype in FLOATS:
        return matmul, (a, b, epilogue), {"out_dtype": dtype, **options}
    return matmul, (a, b, _cast, epilogue, dtype), options


def _cast(acc: Tensor, epilogue: Callable[[Tensor], Any], dtype: torch.dtype) -> Any:
    return epilogue(acc.to(dtype))


def _transposed(acc: Tensor, epilogue: Callable[[Tensor], Any]) -> Any:
    return epilogue(acc.mT.contiguous())


def _blended(acc: Tensor, epilogue: Callable[[Tensor], Any], alpha: float, beta: float, addend: Tensor) -> Any:
    return epilogue((acc * alpha).add_(addend * beta))  # in place, which keeps acc's dtype


def _scaled(acc: Tensor, epilogue: Callable[[Tensor], Any], alpha: float) -> Any:
    return epilogue(acc * alpha)


def _described(gemm_op: Any) -> tuple[str, int, tuple[str, ...]]:
    if callable(gemm_op) and gemm_op in _OPS:
        return _OPS[gemm_op]
    name = getattr(gemm_op, "__name__", repr(gemm_op))
    raise RuntimeError(
        f"unsupported GEMM op {name}. gemm_op must be torch.mm, addmm, bmm or baddbmm, "
        "the default overload of one in torch.ops.aten, F.grouped_mm or F.scaled_mm."
    )


def _check_tensors(name: str, parameters: tuple[str, ...], args: Any) -> None:
    if not isinstance(args, (tuple, list)):
        raise RuntimeError(f"gemm_args must be a tuple or a list, not {type(args).__name__}.")
    if len(args) != len(parameters):
        raise RuntimeError(f"gemm_args has {len(args)} entries, and {name} takes {', '.join(parameters)}.")
    for parameter, tensor in zip(parameters, args, strict=True):
        if not isinstance(tensor, Tensor):
            raise RuntimeError(f"gemm_args: {name}'s {parameter} must be a tensor, not {type(tensor).__name__}.")
        if not tensor.is_floating_point():
            raise RuntimeError(f"gemm_args: {name}'s {parameter} must be floating point, not {tensor.dtype}.")


def _check_shapes(name: str, rank: int, parameters: tuple[str, ...], args: Sequence[Tensor]) -> None:
    for parameter, tensor in zip(parameters[-2:], args[-2:], strict=True):
        if tensor.ndim != rank:
            kind = "a matrix" if rank == 2 else "a 3D tensor"
            raise RuntimeError(f"gemm_args: {name}'s {parameter} must be {kind}, and it is {list(tensor.shape)}.")
    a, b = args[-2].shape, args[-1].shape
    if a[-1] != b[-2] or a[:-2] != b[:-2]:
        raise RuntimeError(f"gemm_args: shapes {list(a)} and {list(b)} cannot be multiplied by {name}.")
    if len(args) == 3:
        shape, given = (*a[:-1], b[-1]), args[0].shape
        if len(given) > rank or any(given[-i] != shape[-i] and given[-i] != 1 for i in range(1, len(given) + 1)):
            raise RuntimeError(f"gemm_args: {name}'s input is {list(given)}, which does not expand to {list(shape)}.")


def _mapping(name: str, value: Any) -> Mapping[str, Any]:
    if value is not None and not isinstance(value, Mapping):
        raise RuntimeError(f"{name} must be a dict, not {type(value).__name__}.")
    return {} if value is None else value


def _factors(name: str, known: tuple[str, ...], gemm_kwargs: Any) -> dict[str, float]:
    """As floats, so that 2 and 2.5 share a kernel."""
    factors = {}
    for key, value in _mapping("gemm_kwargs", gemm_kwargs).items():
        if isinstance(value, Tensor):
            raise RuntimeError(f"gemm_kwargs must not contain tensors, and {key} is one. Capture it in epilogue_fn.")
        if key not in known:
            raise RuntimeError(f"unsupported gemm_kwargs {key!r}: {name} takes {' and '.join(known) or 'none'}.")
        if not isinstance(value, (int, float)):
            raise RuntimeError(f"gemm_kwargs: {key} must be a real number, not {type(value).__name__}.")
        factors[key] = value * 1.0
    return factors


def _options(kernel_options: Any) -> dict[str, Any]:
    options: dict[str, Any] = {}
    for key, value in _mapping("kernel_options", kernel_options).items():
        if key == "backend":
            if value not in _BACKENDS:
                raise RuntimeError(f"unsupported backend {value!r} in kernel_options. Choose {', '.join(_BACKENDS)}.")
        elif key == "config":
            options["config"] = _config(_mapping("kernel_options: config", value))
        elif key not in _SWITCHES:
            raise RuntimeError(
                f"unsupported kernel_options {key!r}. Choose from backend, config, {', '.join(_SWITCHES)}."
            )
        elif not isinstance(value, bool):
            raise RuntimeError(f"kernel_options: {key} must be True or False, not {value!r}.")
        elif value:
            options["tuned" if key == "autotune" else key] = True
    return options


def _config(given: Mapping[str, Any]) -> dict[str, Any]:
    fields = {field: value for field, value in given.items() if value is not None and field != "swap_ab"}
    if ignored := [str(field) for field in fields if field not in _FIELDS]:
        _warn_of(", ".join(ignored))
    return {_FIELDS[field]: value for field, value in fields.items() if field in _FIELDS}


@runs_while_compiling
def _warn_of(ignored: str) -> None:
    warnings.warn(f"flex_gemm ignores {ignored} in config. It takes {', '.join(_FIELDS)} and swap_ab.", stacklevel=6)
