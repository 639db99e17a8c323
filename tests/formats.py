"""Formats and checks that the tests of quantizing share."""

import torch

import gemmsmith as gs

NAMES = ["int8", "fp8", "fp8_tensor", "fp8_1x128", "fp8_128x128", "int4", "nvfp4", "mxfp4", "mxfp8"]
CUSTOM = [
    gs.Format("int4", (1, 64), torch.float16, "float"),
    gs.Format("int4", (1, 32), torch.bfloat16),
    gs.Format("int8", (1, -1), zero_point="int"),
    gs.Format("int8", (-1, -1), torch.float16, "float"),
    gs.Format("e5m2", (32, 64), torch.float8_e8m0fnu),
    gs.Format("int4", (3, 7), zero_point="int"),
    gs.Format("e4m3", (-1, 1)),
]
FORMATS = NAMES + CUSTOM


def label(value):
    """A short id for a test."""
    return value._text.replace(" ", ",") if isinstance(value, gs.Format) else None


def uneven(*shape, dtype=torch.bfloat16, device="cpu"):
    """Rows and columns of unlike sizes, so that a scale in the wrong place shows."""
    rows, columns = (2 ** (3 * torch.rand(size)) for size in (shape[:-1], shape[-1:]))
    return (torch.randn(shape) * rows[..., None] * columns / 8).to(dtype).to(device)


def assert_same(got, want):
    """The same values. NaN equals NaN."""
    got, want = (t.dequantize() if isinstance(t, gs.QuantizedTensor) else t for t in (got, want))
    torch.testing.assert_close(got.cpu(), want.cpu(), rtol=0, atol=0, equal_nan=True)


def assert_kept(got, want):
    assert isinstance(got, gs.QuantizedTensor)
    assert_same(got, want)


def assert_same_parts(got, want):
    """Bit for bit. For tensors that are all finite."""
    assert (got.format, got.shape, got.dtype) == (want.format, want.shape, want.dtype)
    for name in ("codes", "scales", "zero_points", "outer_scale"):
        ours, theirs = getattr(got, name), getattr(want, name)
        assert (ours is None) == (theirs is None)
        if ours is not None:
            assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
            bits = {1: torch.uint8, 2: torch.int16, 4: torch.int32}[ours.dtype.itemsize]
            assert torch.equal(ours.view(bits).cpu(), theirs.view(bits).cpu()), name
