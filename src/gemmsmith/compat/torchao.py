"""Stands in for `torchao.quantization.utils` of torchao 0.18, with the enums and granularities that it takes."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from gemmsmith import _torch
from gemmsmith._products import matmul as _matmul
from gemmsmith.compat import _torchao_affine as _affine
from gemmsmith.compat._torchao_groups import (
    get_group_qparams_symmetric,
    get_groupwise_affine_qparams,
    group_quantize_tensor_symmetric,
    groupwise_affine_dequantize_tensor,
    groupwise_affine_dequantize_tensor_from_qparams,
    groupwise_affine_quantize_tensor,
    groupwise_affine_quantize_tensor_from_qparams,
    pack_tinygemm_scales_and_zeros,
    unpack_tinygemm_scales_and_zeros,
)
from gemmsmith.compat._torchao_logging import LoggingTensorMode, _apply_logging_hook, _fqn_to_op_to_shape_to_count
from gemmsmith.compat._torchao_types import ArgumentError as _ArgumentError
from gemmsmith.compat._torchao_types import (
    Granularity,
    MappingType,
    PerAxis,
    PerBlock,
    PerGroup,
    PerRow,
    PerTensor,
    PerToken,
    ZeroPointDomain,
    get_block_size,
)

__all__ = [
    "Granularity",
    "LoggingTensorMode",
    "MappingType",
    "PerAxis",
    "PerBlock",
    "PerGroup",
    "PerRow",
    "PerTensor",
    "PerToken",
    "ZeroPointDomain",
    "_apply_logging_hook",
    "_fp8_mm_compat",
    "_fqn_to_op_to_shape_to_count",
    "_quant_int8_dynamic_per_token_linear",
    "_quant_int8_per_token_matmul",
    "_quantize_activation_per_token_absmax",
    "compute_error",
    "dequantize_per_channel",
    "dequantize_per_tensor",
    "dynamically_quantize_per_channel",
    "get_block_size",
    "get_group_qparams_symmetric",
    "get_groupwise_affine_qparams",
    "group_quantize_tensor_symmetric",
    "groupwise_affine_dequantize_tensor",
    "groupwise_affine_dequantize_tensor_from_qparams",
    "groupwise_affine_quantize_tensor",
    "groupwise_affine_quantize_tensor_from_qparams",
    "pack_tinygemm_scales_and_zeros",
    "per_token_dynamic_quant",
    "recommended_inductor_config_setter",
    "unpack_tinygemm_scales_and_zeros",
]


def compute_error(x: Tensor, y: Tensor) -> Tensor:
    """The ratio of the signal `x` to the noise `x - y`, in decibels."""
    both_half = x.dtype == y.dtype == torch.float16
    x, y = (t.float() if t.dtype == torch.float16 else t for t in (x, y))  # a norm soon passes 65504
    decibels = 20 * torch.log10(torch.linalg.vector_norm(x) / torch.linalg.vector_norm(x - y))
    return decibels.half() if both_half else decibels


def dynamically_quantize_per_channel(
    x: Tensor, quant_min: int | None, quant_max: int | None, target_dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor]:
    """A matrix's symmetric codes, with a scale and an int64 zero for each row."""
    _check_matrix(x, "x")
    codes = _affine.codes_in(target_dtype, quant_min, quant_max)
    scales, zeros = _affine.fit(x, codes, MappingType.SYMMETRIC, torch.finfo(torch.float32).smallest_normal)
    zeros = zeros.long()
    return _affine.encode(x, scales, zeros, codes), scales, zeros


def dequantize_per_tensor(
    int_repr: Tensor, scale: Tensor, zero_point: Tensor | None, out_dtype: torch.dtype = torch.float32
) -> Tensor:
    """`(int_repr - zero_point) * scale`, where those two hold one element each."""
    return _affine.decode(int_repr.flatten(), scale, zero_point, out_dtype).reshape(int_repr.shape)


def dequantize_per_channel(
    int_repr: Tensor, scales: Tensor, zero_points: Tensor | None, out_dtype: torch.dtype = torch.float32
) -> Tensor:
    """`(int_repr - zero_points) * scales`, where those two hold an element for each row of the matrix."""
    _check_matrix(int_repr, "int_repr")
    return _affine.decode(int_repr, scales, zero_points, out_dtype)


def per_token_dynamic_quant(
    input: Tensor,
    scale_dtype: torch.dtype = torch.float32,
    zero_point_dtype: torch.dtype = torch.float32,
    eps: float | None = None,
) -> Tensor:
    """`input` after a round trip through asymmetric int8, with a scale for each run along the last axis."""
    codes = _affine.codes_of_width(8, signed=True)
    scales, zeros = _affine.fit(input, codes, MappingType.ASYMMETRIC, eps)
    scales, zeros = scales.to(scale_dtype), zeros.to(zero_point_dtype)
    return _affine.decode(_affine.encode(input, scales, zeros, codes), scales, zeros, input.dtype)


def _quantize_activation_per_token_absmax(t: Tensor) -> tuple[Tensor, Tensor]:
    """int8 codes within 127 of zero, and scales of shape `t.shape[:-1]`. Those of fp16 values are fp32."""
    codes = _affine.Codes(-127, 127, torch.int8)
    scales, _ = _affine.fit(t, codes, MappingType.SYMMETRIC, 1e-5)
    scales = scales.float() if t.dtype == torch.float16 else scales
    return _affine.encode(t, scales, None, codes, ZeroPointDomain.NONE), scales


def _quant_int8_dynamic_per_token_linear(
    x: Tensor, w_vals_int8_t: Tensor, w_scales: Tensor, bias: Tensor | None, out_dtype: torch.dtype
) -> Tensor:
    """Quantizes each token of `x` to int8, and multiplies by a weight `[K, N]` that has a scale for each column."""
    return _scaled_product(*_quantize_activation_per_token_absmax(x), w_vals_int8_t, w_scales, bias, out_dtype)


def _quant_int8_per_token_matmul(
    x_vals_int8: Tensor,
    x_scales: Tensor,
    w_vals_int8_t: Tensor,
    w_scales: Tensor,
    output_dtype: torch.dtype = torch.float32,
) -> Tensor:
    """The product of int8 `[..., K]` and `[K, N]`, times a scale for each token and one for each column."""
    return _scaled_product(x_vals_int8, x_scales, w_vals_int8_t, w_scales, None, output_dtype)


def _fp8_mm_compat(weight: Tensor) -> bool:
    """Whether PyTorch's fp8 product takes a weight of this shape."""
    if weight.dim() not in (2, 3):
        raise _ArgumentError(f"weight must have 2 or 3 axes, not a shape of {tuple(weight.shape)}")
    return all(size % 16 == 0 for size in weight.shape[-2:])


def recommended_inductor_config_setter() -> None:
    """Turns on, for the whole process, the settings of TorchInductor that torchao advises for quantized models."""
    config = _torch.inductor_config()
    config.coordinate_descent_tuning = config.coordinate_descent_check_all_directions = True
    config.force_fuse_int_mm_with_mul = config.fx_graph_cache = config.triton.unique_kernel_names = True


def _scaled_product(
    x: Tensor, x_scales: Tensor, w: Tensor, w_scales: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    _check_matrix(w, "the weight")
    if x.dtype != torch.int8 or w.dtype != torch.int8:
        raise _ArgumentError(f"both operands must be int8, not {x.dtype} and {w.dtype}")
    if x_scales.dtype not in (torch.float32, torch.bfloat16):  # the sum is cast to it, and would overflow fp16
        raise _ArgumentError(f"the tokens' scales must be fp32 or bf16, not {x_scales.dtype}")
    x_scales = _spread(x_scales, (*x.shape[:-1], 1), "token")
    if isinstance(w_scales, Tensor) and w_scales.dim():  # a scalar has no say in the dtype, and must stay one
        w_scales = _spread(w_scales, (w.shape[1],), "column")
    y: Tensor = _matmul(x, w, _rescale, x_scales, w_scales, bias, dtype)
    return y


def _rescale(acc: Tensor, x_scales: Tensor, w_scales: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    y = _rounded(acc.float().to(x_scales.dtype) * x_scales)
    y = _rounded(y * w_scales).to(dtype)
    return y if bias is None else _rounded(y) + bias


def _rounded(value: Tensor) -> Tensor:
    """An epilogue keeps 16-bit values in fp32. torchao stores each one, and this cast gives the same bits."""
    return value.float().to(value.dtype) if value.dtype in (torch.bfloat16, torch.float16) else value


def _spread(scales: Tensor, shape: tuple[int, ...], owner: str) -> Tensor:
    if scales.numel() == 1:
        return scales.reshape(1)
    if scales.numel() != math.prod(shape):
        raise _ArgumentError(f"expected one scale, or {math.prod(shape)}: one for each {owner}. Got {scales.numel()}")
    return scales.reshape(shape)


def _check_matrix(t: Tensor, name: str) -> None:
    if t.dim() != 2:
        raise _ArgumentError(f"{name} must be a matrix, not of shape {tuple(t.shape)}")
