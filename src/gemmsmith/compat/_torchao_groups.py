"""torchao's functions for a weight `[N, K]` with a scale for each group of columns in a row."""

from __future__ import annotations

import torch
from torch import Tensor

from gemmsmith.compat import _torchao_affine as affine
from gemmsmith.compat._torchao_types import ArgumentError, MappingType, ZeroPointDomain, member


def get_groupwise_affine_qparams(
    w: Tensor,
    n_bit: int = 4,
    groupsize: int = 128,
    dtype: torch.dtype = torch.bfloat16,
    zero_point_domain: ZeroPointDomain = ZeroPointDomain.FLOAT,
    preserve_zero: bool = False,
    eps: float | None = None,
) -> tuple[Tensor, Tensor]:
    """Scales and zeros `[N, G]` for unsigned codes. `INT` zeros are int32, and the rest has `dtype`.

    With `preserve_zero`, some code stands for exactly 0. Without it, an `INT` zero clips a group of one sign.
    """
    domain, codes = member(ZeroPointDomain, zero_point_domain), affine.codes_of_width(n_bit, signed=False)
    span_zero = preserve_zero or domain is ZeroPointDomain.NONE
    scales, zeros = affine.fit(
        _grouped(w, groupsize),
        codes,
        MappingType.ASYMMETRIC,
        1e-6 if eps is None else eps,
        domain=ZeroPointDomain.INT if span_zero else domain,
        span_zero=span_zero,
    )
    scales = scales.to(dtype)
    if domain is ZeroPointDomain.FLOAT and preserve_zero:
        zeros = affine.float_zero(scales, zeros, codes)
    return scales, zeros.to(torch.int32 if domain is ZeroPointDomain.INT else dtype)


def pack_tinygemm_scales_and_zeros(scales: Tensor, zeros: Tensor, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    """Joins two tensors `[..., N, G]` of `dtype` into one `[..., G, N, 2]`."""
    if scales.dtype != dtype or zeros.dtype != dtype:
        raise ArgumentError(f"scales and zeros must both have dtype {dtype}, not {scales.dtype} and {zeros.dtype}")
    if scales.shape != zeros.shape or scales.dim() < 2:
        raise ArgumentError(f"scales and zeros must both be [N, G], not {tuple(scales.shape)} and {tuple(zeros.shape)}")
    return torch.stack((scales.mT, zeros.mT), dim=-1).contiguous()


def unpack_tinygemm_scales_and_zeros(scales_and_zeros: Tensor) -> tuple[Tensor, Tensor]:
    """The scales and zeros in `[..., G, N, 2]`, as views `[..., N, G, 1]`."""
    if scales_and_zeros.dim() < 3 or scales_and_zeros.shape[-1] != 2:
        raise ArgumentError(f"scales_and_zeros must be [G, N, 2], not {tuple(scales_and_zeros.shape)}")
    pairs = scales_and_zeros.transpose(-3, -2)
    return pairs[..., :1], pairs[..., 1:]


def groupwise_affine_quantize_tensor_from_qparams(
    w: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    n_bit: int = 4,
    groupsize: int = 128,
    zero_point_domain: ZeroPointDomain = ZeroPointDomain.FLOAT,
) -> Tensor:
    """Unsigned codes, as int32 `[N, K]`. `NONE` ignores `zeros`, so it clips negative values to 0.

    Off the CPU, with up to 4 bits and an even K, they are uint8 `[N, K/2]`, the even column in the high nibble.
    """
    domain, codes = member(ZeroPointDomain, zero_point_domain), affine.codes_of_width(n_bit, signed=False, most=31)
    q = affine.encode(_grouped(w, groupsize), scales, zeros, codes, domain).flatten(1)
    if _takes_nibbles(q, n_bit) and q.shape[1] % 2 == 0:
        return (q[:, 0::2] * 16 + q[:, 1::2]).to(torch.uint8)
    return q


def groupwise_affine_dequantize_tensor_from_qparams(
    w_int4x8: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    n_bit: int = 4,
    groupsize: int = 128,
    zero_point_domain: ZeroPointDomain = ZeroPointDomain.FLOAT,
) -> Tensor:
    """The values of what `groupwise_affine_quantize_tensor_from_qparams` gave, in the scales' dtype."""
    domain, codes = member(ZeroPointDomain, zero_point_domain), affine.codes_of_width(n_bit, signed=False, most=31)
    q = w_int4x8
    if _takes_nibbles(q, n_bit) and q.dtype == torch.uint8:
        q = torch.stack((q >> 4, q & 15), dim=-1).flatten(-2)
    q = _grouped(q, groupsize)
    if domain is ZeroPointDomain.FLOAT:
        return affine.decode_float(q, scales, zeros, codes).flatten(1)
    return affine.decode(q, scales, zeros if domain is ZeroPointDomain.INT else None, scales.dtype).flatten(1)


def groupwise_affine_quantize_tensor(
    w: Tensor,
    n_bit: int = 4,
    groupsize: int = 128,
    dtype: torch.dtype = torch.bfloat16,
    zero_point_domain: ZeroPointDomain = ZeroPointDomain.FLOAT,
    preserve_zero: bool = False,
) -> tuple[Tensor, Tensor]:
    """Codes, and packed scales and zeros, which `groupwise_affine_dequantize_tensor` reads whatever the domain.

    The packed zeros are therefore always `FLOAT` ones. `INT`, `NONE` and `preserve_zero` each keep 0 exact.
    """
    domain = member(ZeroPointDomain, zero_point_domain)
    exact_zero = preserve_zero or domain is not ZeroPointDomain.FLOAT
    domain = ZeroPointDomain.INT if exact_zero else domain
    scales, zeros = get_groupwise_affine_qparams(w, n_bit, groupsize, dtype, domain, exact_zero)
    q = groupwise_affine_quantize_tensor_from_qparams(w, scales, zeros, n_bit, groupsize, domain)
    if exact_zero:
        zeros = affine.float_zero(scales, zeros, affine.codes_of_width(n_bit, signed=False))
    return q, pack_tinygemm_scales_and_zeros(scales, zeros, dtype)


def groupwise_affine_dequantize_tensor(
    w_int4x8: Tensor, scales_and_zeros: Tensor, n_bit: int = 4, groupsize: int = 128
) -> Tensor:
    """The values of what `groupwise_affine_quantize_tensor` gave."""
    scales, zeros = unpack_tinygemm_scales_and_zeros(scales_and_zeros)
    return groupwise_affine_dequantize_tensor_from_qparams(w_int4x8, scales, zeros, n_bit, groupsize)


def get_group_qparams_symmetric(
    w: Tensor,
    n_bit: int = 4,
    groupsize: int = 128,
    precision: torch.dtype = torch.float32,
    mapping_type: MappingType = MappingType.SYMMETRIC,
    eps: float | None = None,
) -> tuple[Tensor, Tensor]:
    """Scales and `INT` zeros `[N, G]` for signed codes, both of dtype `precision`."""
    codes = affine.codes_of_width(n_bit, signed=True)
    scales, zeros = affine.fit(_grouped(w, groupsize), codes, member(MappingType, mapping_type), eps)
    return scales.to(precision), zeros.to(precision)


def group_quantize_tensor_symmetric(
    w: Tensor,
    n_bit: int = 4,
    group_size: int = 128,
    precision: torch.dtype = torch.float32,
    mapping_type: MappingType = MappingType.SYMMETRIC,
) -> tuple[Tensor, Tensor, Tensor]:
    """Signed codes of `n_bit` bits as int8 `[N, K]`, with their scales and zeros."""
    scales, zeros = get_group_qparams_symmetric(w, n_bit, group_size, precision, mapping_type)
    codes = affine.codes_of_width(n_bit, signed=True)
    return affine.encode(_grouped(w, group_size), scales, zeros, codes, round_last=True).flatten(1), scales, zeros


def _grouped(w: Tensor, size: int) -> Tensor:
    """`[N, G, size]`. A row that is shorter than a group is one group."""
    if w.dim() != 2 or w.shape[1] == 0:
        raise ArgumentError(f"expected a matrix with at least one column, not a shape of {tuple(w.shape)}")
    width = w.shape[1]
    if size < 2 or width % min(size, width):
        raise ArgumentError(f"the group size must be at least 2 and divide the {width} columns, which {size} does not")
    return torch.unflatten(w, 1, (max(width // size, 1), min(size, width)))


def _takes_nibbles(q: Tensor, bits: int) -> bool:
    return bits <= 4 and q.device.type != "cpu"
