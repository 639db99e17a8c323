"""Compares a product of quantized operands with the user's own function of their dequantized values, in float64."""

import contextlib
import warnings
from unittest import mock

import pytest
import torch
from gradient_checks import eager
from harness import double
from torch.utils._pytree import tree_leaves

import gemmsmith as gs
from gemmsmith import _call, _list_call, _prepare, _run, _target
from gemmsmith._bounded import Bounded

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
NAMED = ["int8", "fp8", "fp8_tensor", "fp8_1x128", "fp8_128x128", "int4", "nvfp4", "mxfp4", "mxfp8"]
# Of the result's norm. Operands may be rounded to their dtype, and Hopper sums fp8 with some 14 bits.
TOLERANCE = {BF16: 6e-3, FP16: 1e-3, FP32: 5e-4}
LEAST_NORM = 4.0  # errors follow the sizes of the terms, which a result of a few elements may lie far below by luck

# Each Triton kernel takes seconds to compile, and test_quantized_triton.py covers them.
not_on_triton = pytest.mark.parametrize("machine", ["hopper", "torch"], indirect=True)


@contextlib.contextmanager
def lowered_for_torch():
    """Products are lowered as for a GPU, and then the torch back end decodes them. It needs no kernel."""
    with (
        mock.patch.object(_target, "of_device", lambda device: _target.TARGETS["b200"]),
        mock.patch.object(_prepare, "backend_for", lambda *_: ("torch", "a test says so")),
        mock.patch.object(_call, "_ready", Bounded()),
        mock.patch.object(_list_call, "_ready", Bounded()),
        mock.patch.object(_run, "_runners", Bounded()),
    ):
        yield


def operand(machine, format, *shape, dtype=BF16, scale=1.0):
    """Its rows, and its runs of 16 columns, differ in size, so that a scale from the wrong block shows."""
    sizes = 2 ** torch.rand(*shape[:-1], 1).mul(2).sub(1) * 2 ** torch.rand(-(-shape[-1] // 16)).mul(2).sub(1)
    values = torch.randn(shape) * sizes.repeat_interleave(16, -1)[..., : shape[-1]] * scale
    values = values.to(machine.device, dtype)
    return values if format is None else gs.quantize(values, format)


def operands(machine, formats, m, n, k, dtype=BF16):
    x_format, w_format = formats
    return operand(machine, x_format, m, k, dtype=dtype), weight(machine, w_format, n, k, dtype=dtype)


def weight(machine, format, *shape, dtype=BF16):
    return operand(machine, format, *shape, dtype=dtype, scale=max(shape[-1], 1) ** -0.5)


def act_order(q):
    """The same codes, with their columns dealt to the groups at random. Each matrix has an order of its own."""
    g_idx = torch.rand(*q.shape[:-2], q.shape[-1], device=q.device).argsort() // q.format.block[1]
    return gs.QuantizedTensor.from_parts(q.codes, q.scales, q.format, q.zero_points, g_idx=g_idx, dtype=q.dtype)


def exact(x):
    return x.detach().dequantize(FP32).double() if isinstance(x, gs.QuantizedTensor) else double(x)


def assert_near(got, want, dtype=BF16, slack=1):
    assert got.shape == want.shape
    if want.numel():
        want, tolerance = want.double(), TOLERANCE[dtype] * slack
        assert (got.double() - want).norm() <= tolerance * max(want.norm(), LEAST_NORM)
        torch.testing.assert_close(
            got.double(), want, rtol=tolerance, atol=2 * tolerance * max(want.abs().max().item(), 1.0)
        )


def check(machine, given, epilogue=None, *args, op=gs.linear, bias=None, run=None, slack=1, **options):
    """Compares values, and the gradients of whatever requires one."""
    tensors = [*given, *args, bias]
    wide = [t if t is None else exact(t).detach().requires_grad_(t.requires_grad) for t in tensors]
    want = tree_leaves(eager(op, wide[: len(given)], epilogue, *wide[len(given) : -1], bias=wide[-1]))
    with warnings.catch_warnings():
        warnings.simplefilter("error", gs.FusionWarning)
        warnings.simplefilter("error", gs.RetraceWarning)
        got = tree_leaves((run or op)(*given, epilogue, *args, bias=bias, **{"backend": machine.backend, **options}))
        for mine, right in zip(got, want, strict=True):
            assert_near(mine, right, given[0].dtype, slack)
        if places := [place for place, t in enumerate(tensors) if t is not None and t.requires_grad]:
            seeds = [torch.randn_like(y) for y in got]
            found = torch.autograd.grad(got, [tensors[place] for place in places], seeds)
            expected = torch.autograd.grad(want, [wide[place] for place in places], list(map(double, seeds)))
            for place, mine, right in zip(places, found, expected, strict=True):
                assert (type(mine), mine.dtype) == (torch.Tensor, tensors[place].dtype)
                assert_near(mine, right, given[0].dtype, 2 * slack)
    return got[0] if len(got) == 1 else got
