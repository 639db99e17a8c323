"""The dtypes that autocast would give to calls in an epilogue. It does nothing for meta tensors by itself."""

from __future__ import annotations

import torch

from gemmsmith._torch import has_cuda_autocast_rule

# As in the op reference of torch.amp, by the names that a function mode sees, and what PyTorch composes of those.
_PRODUCTS = """
    linear matmul __matmul__ __rmatmul__ mm bmm addmm addbmm baddbmm einsum linalg_vecdot conv1d conv2d conv3d prelu
"""
_LOSSES = """
    binary_cross_entropy_with_logits cdist cross_entropy huber_loss kl_div l1_loss mse_loss nll_loss poisson_nll_loss
    prod smooth_l1_loss soft_margin_loss
"""
_CUDA_FP32 = """
    __pow__ __rpow__ __rdiv__ __rtruediv__ acos asin cosh cosine_similarity cumprod cumsum dist erfinv exp expm1
    group_norm layer_norm log log10 log1p log2 log_softmax logsumexp norm normalize pow reciprocal renorm rsqrt sinh
    softmax softmin softplus sum tan
    square arccos arcsin linalg_norm linalg_vector_norm
    special_erfinv special_expm1 special_log1p special_log_softmax special_logsumexp special_softmax
"""
_CUDA_FP32 += " rms_norm" * has_cuda_autocast_rule("rms_norm")  # not in every release
_NARROWED = {"cpu": set(_PRODUCTS.split()), "cuda": {*_PRODUCTS.split(), "mv", "addmv", "addr"}}
_WIDENED = {"cpu": {*_LOSSES.split(), "quantile", "trace"}, "cuda": {*_LOSSES.split(), *_CUDA_FP32.split()}}


def autocast_dtype(name: str, device_type: str) -> torch.dtype | None:
    """What the floating-point arguments of the call `name` are cast to now, if anything."""
    if name in _NARROWED.get(device_type, ()) and torch.is_autocast_enabled(device_type):
        return torch.get_autocast_dtype(device_type)
    if name in _WIDENED.get(device_type, ()) and torch.is_autocast_enabled(device_type):
        return torch.float32
    return None
