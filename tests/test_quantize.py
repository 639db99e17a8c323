"""What `quantize` and `from_parts` give: torchao's values, errors within a step, and nothing silently wrong."""

import gc
import itertools
import math
from fractions import Fraction
from unittest import mock

import pytest
import torch
from formats import FORMATS, NAMES, assert_kept, assert_same, assert_same_parts, label, uneven
from hypothesis import given, settings
from hypothesis import strategies as st

import gemmsmith as gs
from gemmsmith._quantized import bands

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
E4M3, E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu
E2M1_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
every_format = pytest.mark.parametrize("format", FORMATS, ids=label)
from_parts = gs.QuantizedTensor.from_parts


def torchao(module):
    return pytest.importorskip(f"torchao.{module}")


def nibbles(codes):
    return torch.stack([codes & 15, codes >> 4], -1).flatten(-2)


def spread(q, by_block):
    """A value for each element, from one for each block."""
    rows, columns = (torch.arange(n) // (b if b > 0 else n) for n, b in zip(q.shape[-2:], q.format.block, strict=True))
    return by_block.double()[..., rows[:, None], columns]


@pytest.mark.parametrize(("format", "element"), [("mxfp8", E4M3), ("mxfp4", torch.float4_e2m1fn_x2)])
def test_mx_formats_have_torchaos_bits(format, element):
    mx, x = torchao("prototype.mx_formats.mx_tensor"), uneven(64, 256)
    x[0] = 0
    scales, codes = mx.to_mx(x, element, 32, mx.ScaleCalculationMode.RCEIL)
    q = gs.quantize(x, format)

    assert torch.equal(q.scales.view(torch.uint8), scales.view(torch.uint8))
    assert torch.equal(q.codes.view(torch.uint8), codes.view(torch.uint8))
    assert_kept(from_parts(codes, scales, format), mx.to_dtype(codes, scales, element, 32, BF16))


def test_nvfp4_has_torchaos_scales_and_reads_its_blocked_ones():
    nv, x = torchao("prototype.mx_formats.nvfp4_tensor"), uneven(130, 160, dtype=FP32)
    x[0] *= 1e-6
    outer = nv.per_tensor_amax_to_scale(x.abs().max())
    scales, codes = nv.nvfp4_quantize(x, 16, outer)
    blocked = torchao("prototype.mx_formats.utils").to_blocked(scales)
    q = gs.quantize(x, "nvfp4")

    assert_same_parts(from_parts(codes, blocked, "nvfp4", outer_scale=outer, blocked_scales=True, dtype=FP32), q)
    torch.testing.assert_close(q.dequantize(), nv.NVFP4Tensor.to_nvfp4(x, per_tensor_scale=outer).dequantize(FP32))


@pytest.mark.parametrize(
    ("format", "block"),
    [("fp8", [1, 256]), ("fp8_tensor", [256, 256]), ("fp8_1x128", [1, 128]), ("fp8_128x128", [128, 128])],
)
def test_fp8_has_torchaos_bits(format, block):
    ao, x = torchao("quantization.quant_primitives"), uneven(256, 256, dtype=FP32)
    scales = ao._choose_scale_float8(x, block)

    assert_same_parts(
        from_parts(ao._quantize_affine_float8(x, scales), scales, format, dtype=FP32), gs.quantize(x, format)
    )


@pytest.mark.parametrize(
    ("format", "mapping", "low", "high"),
    [
        (gs.Format("int8"), "SYMMETRIC", -127, 127),
        (gs.Format("int8", zero_point="int"), "ASYMMETRIC", -128, 127),
        (gs.Format("int4", (1, 128), None, "int"), "ASYMMETRIC", 0, 15),
        (gs.Format("int4", (1, 128)), "SYMMETRIC", 0, 15),
    ],
    ids=label,
)
def test_integers_have_torchaos_scales_and_values(format, mapping, low, high):
    ao, x = torchao("quantization.quant_primitives"), uneven(64, 128, dtype=FP32)
    kind = (1, 128), torch.int32, low, high
    scales, zeros = ao.choose_qparams_affine(x, getattr(ao.MappingType, mapping), *kind)
    codes = ao.quantize_affine(x, kind[0], scales, zeros, *kind[1:])
    q = gs.quantize(x, format)
    theirs = from_parts(codes, scales, format, None if mapping == "SYMMETRIC" else zeros, dtype=FP32)

    assert_same(q.scales.flatten(), scales)
    assert_kept(theirs, ao.dequantize_affine(codes, kind[0], scales, zeros, *kind[1:]))
    # torchao multiplies by the scale's reciprocal, which moves a value that is half a step from a code.
    moved = (theirs.dequantize() != q.dequantize()) & (((x / q.scales).frac().abs() - 0.5).abs() > 1e-4)
    assert not moved.any()


def test_float_zero_points_are_tinygemms():
    ao, x = torchao("quantization.quant_primitives"), uneven(64, 128, dtype=FP32)
    scales, zeros = ao._choose_qparams_affine_tinygemm(x, ao.MappingType.ASYMMETRIC, (1, 64), torch.int32, 0, 15)
    codes = ao._quantize_affine_tinygemm(x, (1, 64), scales, zeros, torch.int32, 0, 15)
    format = gs.Format("int4", (1, 64), FP32, "float")

    assert_same_parts(from_parts(codes, scales, format, zeros, dtype=FP32), gs.quantize(x, format))


def test_e2m1_rounds_ties_to_the_even_code_and_saturates():
    x = torch.tensor([[0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 7, 0.2500001, 2.5000003, -5.000001, -1e9]])
    q = gs.quantize(x, gs.Format("e2m1"), scale=1.0)

    assert q.tolist() == [[0, 1, 1, 2, 2, 4, 4, 6, 0.5, 3, -6, -6]]


def test_woven_codes_lie_as_kernels_read_them():
    codes = torch.randint(16, (2, 64))
    words = from_parts(codes, torch.ones(2, 1), gs.Format("int4"))._parts.codes.view(torch.int32)
    for element in range(64):
        run, j, q, h = element // 32, element % 32 // 8, element % 8 // 2, element % 2
        assert torch.equal(words[:, 4 * run + q] >> 4 * (j + 4 * h) & 15, codes[:, element])


@st.composite
def formats(draw):
    element = draw(st.sampled_from(["int8", "int4", "e4m3", "e5m2", "e2m1"]))
    zero_point = draw(st.sampled_from(["none", "int", "float"])) if "int" in element else "none"
    scale_dtype = draw(st.sampled_from([FP32, BF16, FP16, None, *([E4M3, E8M0] if zero_point == "none" else [])]))
    return gs.Format(element, draw(st.tuples(*[st.sampled_from([1, -1, 3, 16, 32])] * 2)), scale_dtype, zero_point)


@settings(max_examples=300)
@given(formats(), st.integers(1, 40), st.integers(1, 70), st.sampled_from([BF16, FP16, FP32]), st.floats(-9, 9))
def test_values_are_what_the_parts_say_and_within_a_step(format, rows, columns, dtype, shift):
    x = uneven(2, rows, columns, dtype=dtype) + shift
    q = gs.quantize(x, format)
    step = spread(q, q.scales.float()) * (1 if q.outer_scale is None else q.outer_scale.double())
    codes = nibbles(q.codes)[..., :columns].long() if format.bits == 4 else q.codes.float()
    codes = (E2M1_VALUES[codes] if format.element == "e2m1" else codes).double()
    zeros = 0 if q.zero_points is None else spread(q, q.zero_points)
    centre = zeros if format.zero_point == "int" else 8 * (format.element == "int4")
    want = (codes - centre) * step + (zeros if format.zero_point == "float" else 0)
    # Half a gap between codes, and what rounding a scale or a float zero point may clip.
    size = x.double().abs()
    gap = {"e4m3": size / 16 + step / 2**10, "e5m2": size / 8 + step / 2**17, "e2m1": (size + step) / 4}
    rounding = {FP32: 2**-20, FP16: 2**-10, BF16: 2**-7, E4M3: 2**-4, E8M0: 0}[q.scales.dtype]
    clipped = rounding * size.max() * 2 + (2**-25 * 57344 if q.scales.dtype == FP16 else 0)

    torch.testing.assert_close(q.dequantize(FP32).double(), want, rtol=1e-6, atol=2e-6)
    assert ((want - x).abs() <= gap.get(format.element, step / 2) * 1.0001 + clipped).all()
    again = from_parts(q.codes, q.scales, format, q.zero_points, outer_scale=q.outer_scale, shape=x.shape, dtype=dtype)
    assert_same_parts(again, q)
    assert again._key == q._key != q.mT._key


@every_format
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_blocks_of_zeros_have_finite_scales(format, dtype):
    x = uneven(2, 256, 160, dtype=dtype)
    x[0], x[1, :128], x[1, 128] = 0, 0, x[1, 128] * 1e-7
    q = gs.quantize(x, format)

    assert q.scales.float().isfinite().all() and (q.scales.float() > 0).all() and q.dequantize().isfinite().all()
    assert not q.dequantize()[0].any()
    if not (q.format.block[0] == -1 and q.format.zero_point == "float"):  # there, zero has no code of its own
        assert not q.dequantize()[1, :126].any()


@every_format
@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_what_is_not_finite_never_becomes_a_number(format, bad):
    x = uneven(2, 140, 140)
    x[0, 139, 139] = bad
    q = gs.quantize(x, format)
    zero_point = None if q.zero_points is None else torch.tensor(1)

    for made in (q, gs.quantize(x, format, scale=0.01, zero_point=zero_point)):
        values = made.dequantize()
        assert values[0, 139, 139].isnan() and values[1].isfinite().all()
        assert q.format.block == (-1, -1) or values[0, :128, :128].isfinite().all() or q.format.block[1] == -1


@every_format
def test_empty_tensors_and_vectors(format, device):
    device = device if format in NAMES else "cpu"
    for shape in ((0, 64), (4, 0), (0, 3, 8), (0,)):
        q = gs.quantize(torch.empty(shape, device=device), format)
        assert q.shape == q.dequantize().shape == shape and q.scales.float().isfinite().all()
    x = uneven(1, 70, device=device)
    assert_kept(gs.quantize(x[0], format), gs.quantize(x, format).dequantize()[0])


def test_a_format_takes_its_packed_bytes_and_equals_its_name():
    w = torch.empty(256, 1024, dtype=BF16, device="meta")
    bits = [8 * gs.quantize(w, name).nbytes / w.numel() for name in NAMES]

    assert bits == pytest.approx([8.031, 8.031, 8, 8.25, 8.002, 4.1875, 4.5, 4.25, 8.25], abs=1e-3)
    assert gs.Format("e4m3", [1, 128]) == "fp8_1x128" == str(gs.quantize(w, "fp8_1x128").format)
    assert {"fp8": 1}[gs.Format("e4m3")] == 1 and gs.Format("e5m2").name is None


def test_a_given_scale_is_copied_and_saturates():
    x, scale = torch.tensor([[1.0, -3.0, 1000.0]]), torch.tensor(0.5)
    q = gs.quantize(x, "fp8_tensor", scale=scale)
    scale += 1

    assert q.tolist() == [[1, -3, 224]] and q.scales.tolist() == [[0.5]]
    assert gs.quantize(x, "int8", scale=torch.tensor([0.5])).tolist() == [[1, -3, 63.5]]
    assert gs.quantize(x, "nvfp4", scale=0.25).outer_scale.tolist() == [[0.25]]


def test_scales_and_zero_points_may_be_any_numbers_or_scalars_on_the_cpu(device):
    x, format = torch.tensor([[1.0, -3.0, 1000.0]], device=device), gs.Format("int4", zero_point="int")

    for scale, zero_point in ((Fraction(1, 2), 4), (torch.tensor(0.5), torch.tensor(4))):
        assert gs.quantize(x, format, scale=scale, zero_point=zero_point).tolist() == [[1, -2, 5.5]]
        assert gs.quantize(x.to("meta"), format, scale=scale, zero_point=zero_point).zero_points.is_meta


def test_a_compiled_zero_point_that_is_no_code_spoils_its_block(device, fresh_compiler):
    def values(x, zero_point):
        return gs.quantize(x, "int4", scale=0.5, zero_point=zero_point).dequantize()

    x, compiled = torch.ones(3, 8, device=device), torch.compile(values, backend="aot_eager", fullgraph=True)

    assert_same(compiled(x, torch.tensor([-1, 3, 16], device=device))[:, 0], torch.tensor([math.nan, 1, math.nan]))
    assert [compiled(x, number)[0, 0].item() for number in (3, 14)] == [1, 0.5]


@settings(max_examples=60)
@given(formats(), st.sampled_from([(50, 70), (2, 35, 40), (9, 2, 1, 33)]), st.booleans())
def test_large_tensors_are_taken_in_bands_with_the_same_bits(format, shape, is_calibrated):
    x, options = uneven(*shape), {}
    if is_calibrated:
        like = gs.quantize(x * 2, format)
        options = {"scale": like.scales.float() if like.outer_scale is None else like.outer_scale}
        options["zero_point"] = like.zero_points
    x.view(-1)[-1] = math.inf
    whole = gs.quantize(x, format, **options)

    with mock.patch.object(bands, "ELEMENTS_IN_A_BAND", 400):
        banded = gs.quantize(x, format, **options)
        values = whole.dequantize()

    assert_kept(banded, whole)
    assert_same(values, whole)
    assert banded.scales.stride() == whole.scales.stride()


def peak_bytes(function):
    gc.collect()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        function()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events if event.name() == "[memory]"))


def test_the_cpu_needs_little_more_room_than_the_result(monkeypatch):
    monkeypatch.setattr(bands, "ELEMENTS_IN_A_BAND", 2**14)
    w = uneven(1024, 1024)
    q = gs.quantize(w, "nvfp4")

    assert q.nbytes <= peak_bytes(lambda: gs.quantize(w, "nvfp4")) < 0.6 * w.nbytes
    assert w.nbytes <= peak_bytes(q.dequantize) < 1.2 * w.nbytes


def test_act_order_columns_keep_their_groups():
    codes, scales, zeros = torch.randint(16, (2, 5, 70)), torch.rand(2, 5, 3), torch.randint(16, (2, 5, 3))
    g_idx, format = torch.randperm(70) // 32, gs.Format("int4", (1, 32), FP32, "int")
    q = from_parts(codes, scales, format, zeros, g_idx=g_idx, dtype=FP32)

    assert_kept(q, (codes - zeros[..., g_idx]) * scales[..., g_idx])
    assert torch.equal(nibbles(q.codes), codes) and torch.equal(q[1].g_idx, g_idx)
    assert from_parts(codes, scales, format, zeros, g_idx=g_idx.sort()[0]).g_idx is None


X, CODES, SCALES = torch.ones(4, 256), torch.zeros(4, 128, dtype=torch.uint8), torch.ones(4, 2)


@pytest.mark.parametrize(
    ("error", "message", "call"),
    [
        (ValueError, "element='int3'", lambda: gs.Format("int3")),
        (TypeError, "two integers", lambda: gs.Format("int4", 128)),
        (ValueError, "positive sizes", lambda: gs.Format("int4", (0, 32))),
        (ValueError, "scale_dtype", lambda: gs.Format("int4", scale_dtype=torch.int8)),
        (ValueError, "zero_point=True", lambda: gs.Format("int4", zero_point=True)),
        (ValueError, "integer element", lambda: gs.Format("e4m3", zero_point="int")),
        (ValueError, "16 or 32 bits", lambda: gs.Format("int4", scale_dtype=E8M0, zero_point="float")),
        (ValueError, "'fp4' is not known.*nvfp4", lambda: gs.quantize(X, "fp4")),
        (TypeError, "name or a gemmsmith.Format", lambda: gs.quantize(X, torch.int8)),
        (TypeError, "must be a tensor", lambda: gs.quantize([1.0], "int8")),
        (TypeError, "int32", lambda: gs.quantize(X.int(), "int8")),
        (TypeError, "an axis", lambda: gs.quantize(X.sum(), "int8")),
        (TypeError, "dense", lambda: gs.quantize(X.to_sparse(), "int8")),
        (ValueError, "positive and finite", lambda: gs.quantize(X, "fp8", scale=0)),
        (ValueError, r"need \[4, 1\]", lambda: gs.quantize(X, "fp8", scale=torch.ones(3))),
        (ValueError, "scale is on meta", lambda: gs.quantize(X, "fp8", scale=torch.ones(4, device="meta"))),
        (ValueError, "zero_point goes with scale", lambda: gs.quantize(X, "int4", scale=1.0)),
        (ValueError, "finite in float32", lambda: gs.quantize(X, "fp8", scale=1e300)),
        (TypeError, "must be real", lambda: gs.quantize(X, "fp8", scale=torch.tensor(1j))),
        (TypeError, "a number or a tensor", lambda: gs.quantize(X, "fp8", scale="1")),
        (ValueError, "integer from 0 to 15", lambda: gs.quantize(X, "int4", scale=1.0, zero_point=16)),
        (ValueError, "Add 8", lambda: gs.quantize(X, "int4", scale=1.0, zero_point=torch.tensor(-1))),
        (TypeError, "scale must be a plain", lambda: gs.quantize(X, "fp8", scale=gs.quantize(X[:, :1], "fp8"))),
        (TypeError, "scales must be a plain", lambda: from_parts(CODES, gs.quantize(SCALES, "fp8"), "int4")),
        (TypeError, "codes must be a plain", lambda: from_parts(gs.quantize(X, "fp8"), SCALES, "fp8_1x128")),
        (TypeError, "sequence of integers", lambda: from_parts(CODES, SCALES, "int4", shape=256)),
        (TypeError, "from_parts", lambda: gs.QuantizedTensor(X)),
        (ValueError, "needs zero_points", lambda: from_parts(CODES, SCALES, "int4")),
        (ValueError, r"need \[4, 2\]", lambda: from_parts(CODES, SCALES[:, :1], "int4", CODES[:, :2])),
        (ValueError, "Add 8", lambda: from_parts(X.int() - 2, SCALES, "int4", CODES[:, :2])),
        (TypeError, "scales has dtype", lambda: from_parts(CODES, torch.ones(4, 16), "nvfp4")),
        (ValueError, "have 2048", lambda: from_parts(CODES, CODES[:, :16], "nvfp4", blocked_scales=True)),
        (ValueError, "has none", lambda: from_parts(CODES, CODES[:, :8], "mxfp4", outer_scale=2.0)),
        (ValueError, "does not fit", lambda: from_parts(CODES, CODES[:, :8], "mxfp4", shape=(4, 128))),
        (ValueError, "give each 32", lambda: from_parts(CODES, CODES[:, :8], "mxfp4", g_idx=torch.arange(256) // 16)),
        (TypeError, "codes has dtype", lambda: from_parts(X, SCALES, "fp8_1x128")),
    ],
)
def test_bad_arguments_are_named(error, message, call):
    with pytest.raises(error, match=message):
        call()
