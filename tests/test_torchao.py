"""`compat.torchao` gives torchao's bits. Where torchao is wrong, float64 or a round trip is the oracle."""

import inspect

import pytest
import torch
from harness import assert_close
from hypothesis import given, settings
from hypothesis import strategies as st

import gemmsmith as gs
from gemmsmith.compat import _torchao_groups
from gemmsmith.compat import torchao as ours
from gemmsmith.compat.torchao import MappingType, ZeroPointDomain

pytestmark = pytest.mark.filterwarnings("error::gemmsmith.FusionWarning", "error::gemmsmith.RetraceWarning")

BF16, FP16, FP32 = FLOATS = torch.bfloat16, torch.float16, torch.float32
INT, FLOAT, NONE = ZeroPointDomain
floats, bits = st.sampled_from(FLOATS), st.integers(1, 8)
some = settings(max_examples=60)


@pytest.fixture(scope="module")
def theirs():
    return pytest.importorskip("torchao.quantization.utils")


@st.composite
def values(draw, shape):
    """Some have ties, one sign or other strides. None is so small that torchao's fp16 fails."""
    shape, random = draw(shape), torch.Generator().manual_seed(draw(st.integers(0, 999)))
    x = torch.randn(shape, generator=random)
    x = draw(st.sampled_from([x, x * 300, (x * 8).round() / 2, x.abs() + 1, -x.abs()]))
    x = (x + x.sign()).to(draw(floats))
    return x.mT.contiguous().mT if x.dim() == 2 and draw(st.booleans()) else x


weights = values(st.tuples(st.integers(1, 5), st.sampled_from([8, 32, 96])))
tokens = values(st.sampled_from([(7,), (1, 33), (5, 16), (2, 3, 9)]))
groups = st.sampled_from([8, 32, 128])


def assert_same(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)


def agree(theirs, name, *args):
    """Calls both with torchao's own enum members, checks that the bits are the same, and returns them."""
    args = [
        getattr(theirs, type(a).__name__)[a.name] if isinstance(a, MappingType | ZeroPointDomain) else a for a in args
    ]
    got = getattr(ours, name)(*args)
    assert_same(got, getattr(theirs, name)(*args))
    return got


def assert_within_steps(back, w, scales, steps):
    error = (back.double() - w.double()).abs().view(*scales.shape[:2], -1)
    assert (error <= steps * scales.double().view(*scales.shape[:2], 1)).all()


def test_every_name_has_torchaos_signature(theirs):
    def described(value):
        if isinstance(value, type) and hasattr(value, "__members__"):
            return [(member.name, member.value) for member in value]
        return [(p.name, p.kind, str(p.default)) for p in inspect.signature(value).parameters.values()]

    names = [name for name in ours.__all__ if callable(getattr(ours, name))]

    assert set(theirs.__all__) < set(names)
    assert {n: described(getattr(ours, n)) for n in names} == {n: described(getattr(theirs, n)) for n in names}


@some
@given(tokens, floats, st.sampled_from([FP32, torch.int32]), st.sampled_from([None, 0.05]))
def test_tokens_are_quantized_as_in_torchao(theirs, x, scale_dtype, zero_dtype, eps):
    agree(theirs, "_quantize_activation_per_token_absmax", x)
    agree(theirs, "per_token_dynamic_quant", x, scale_dtype, zero_dtype, eps)


RANGES = [(-128, 127, torch.int8), (-8, 7, torch.int8), (0, 255, torch.uint8), (None, None, torch.uint4)]


@some
@given(weights, st.sampled_from(RANGES), floats)
def test_channels_are_quantized_as_in_torchao(theirs, w, codes, dtype):
    q, scales, zeros = agree(theirs, "dynamically_quantize_per_channel", w, *codes)
    for zero in zeros, None:
        agree(theirs, "dequantize_per_channel", q, scales, zero, dtype)
    for zero in zeros[0], None:
        agree(theirs, "dequantize_per_tensor", q[None], scales[0], zero, dtype)


@settings(max_examples=120)
@given(weights, bits, groups, floats, st.sampled_from([(FLOAT, False), (INT, False), (INT, True), (NONE, False)]))
def test_groups_are_quantized_as_in_torchao(theirs, w, n_bit, size, dtype, kind):
    domain, preserve_zero = kind
    scales, zeros = agree(theirs, "get_groupwise_affine_qparams", w, n_bit, size, dtype, domain, preserve_zero, 1e-3)
    if domain is NONE:  # torchao's quantizer raises, but a zero of 0 means the same
        q = theirs.groupwise_affine_quantize_tensor_from_qparams(
            w, scales, 0 * zeros, n_bit, size, theirs.ZeroPointDomain.INT
        )
        assert_same(ours.groupwise_affine_quantize_tensor_from_qparams(w, scales, zeros, n_bit, size, NONE), q)
        zeros = None
    else:
        q = agree(theirs, "groupwise_affine_quantize_tensor_from_qparams", w, scales, zeros, n_bit, size, domain)
    agree(theirs, "groupwise_affine_dequantize_tensor_from_qparams", q, scales, zeros, n_bit, size, domain)


@some
@given(weights, bits, groups, floats, st.booleans())
def test_packed_groups_are_torchaos_on_either_kind_of_device(theirs, w, n_bit, size, dtype, as_on_cuda):
    with pytest.MonkeyPatch.context() as patch:
        if nibbles := as_on_cuda and n_bit <= 4:
            patch.setattr(theirs, "_is_device", lambda kind, device: kind == "cuda")
            patch.setattr(_torchao_groups, "_takes_nibbles", lambda q, bits: True)
        q, packed = agree(theirs, "groupwise_affine_quantize_tensor", w, n_bit, size, dtype)
        agree(theirs, "groupwise_affine_dequantize_tensor", q, packed, n_bit, size)
    scales, zeros = agree(theirs, "unpack_tinygemm_scales_and_zeros", packed[None])

    assert q.dtype == (torch.uint8 if nibbles else torch.int32)
    assert agree(theirs, "pack_tinygemm_scales_and_zeros", scales[..., 0], zeros[..., 0], dtype).is_contiguous()


@some
@given(weights, bits, groups, floats, st.sampled_from(MappingType))
def test_signed_groups_are_quantized_as_in_torchao(theirs, w, n_bit, size, dtype, mapping):
    agree(theirs, "get_group_qparams_symmetric", w, n_bit, size, dtype, mapping)
    agree(theirs, "group_quantize_tensor_symmetric", w, 4, size, dtype, mapping)


@some
@given(tokens, floats, floats, st.none() | floats, st.sampled_from([1, 3, 16]))
def test_int8_products_are_torchaos(theirs, x, scale_dtype, out_dtype, bias_dtype, columns):
    w = torch.randint(-128, 128, (columns, x.shape[-1]), dtype=torch.int8).T
    scales = (torch.rand(columns) / 100).to(scale_dtype)
    bias = bias_dtype and torch.randn(columns).to(bias_dtype)
    q, x_scales = ours._quantize_activation_per_token_absmax(x)

    agree(theirs, "_quant_int8_dynamic_per_token_linear", x, w, scales, bias, out_dtype)
    agree(theirs, "_quant_int8_per_token_matmul", q, x_scales.flatten()[0], w, scales[0], out_dtype)


@pytest.mark.parametrize("m, n, k", [(1, 3, 37), (130, 257, 1040), (0, 8, 16)])
def test_the_int8_linear_is_one_product_of_ours(plain, m, n, k):
    x, w = plain.randn(m, k, dtype=FP16), plain.integers(n, k, dtype=torch.int8, bound=127).T
    scales, bias = plain.randn(n, dtype=FP32, scale=0.01), plain.randn(n, dtype=FP32)
    q, x_scales = ours._quantize_activation_per_token_absmax(x)

    with gs.record() as workload:
        y = ours._quant_int8_dynamic_per_token_linear(x, w, scales, bias, FP32)

    assert len(workload) == 1 or m == 0
    assert_close(y, q.double() @ w.double() * x_scales.double()[:, None] * scales.double() + bias.double())


def test_the_kernel_rounds_each_bf16_step_as_eager_does(plain):
    x, w = plain.randn(2, 9, 72), plain.integers(72, 40, dtype=torch.int8, bound=127)
    scales, bias = plain.randn(40, scale=0.01), plain.randn(40)
    q, x_scales = ours._quantize_activation_per_token_absmax(x)

    y = ours._quant_int8_dynamic_per_token_linear(x, w, scales, bias, BF16)

    assert_same(y, (q.double() @ w.double()).to(BF16) * x_scales[..., None] * scales + bias)


@some
@given(tokens, st.sampled_from([BF16, FP32]))
def test_the_error_is_torchaos(theirs, x, dtype):
    agree(theirs, "compute_error", x.to(dtype), (x * 1.02).to(BF16))


def test_the_error_does_not_overflow_in_fp16(device):
    x = (torch.randn(64, 64, device=device) * 5000).half()
    y = x * 1.01
    error = ours.compute_error(x, y)

    assert error.dtype == FP16
    assert_close(error, 20 * (x.double().norm() / (x.double() - y.double()).norm()).log10())


@some
@given(weights, bits, groups, st.sampled_from(ZeroPointDomain), st.booleans())
def test_packed_groups_come_back_in_every_domain(device, w, n_bit, size, domain, preserve_zero):
    w = w.float().to(device)
    w[0, 0] = 0
    q, packed = ours.groupwise_affine_quantize_tensor(w, n_bit, size, FP32, domain, preserve_zero)
    back = ours.groupwise_affine_dequantize_tensor(q, packed, n_bit, size)

    assert_within_steps(back, w, packed[..., 0].T, 0.501)
    assert back[0, 0] == 0 or (domain is FLOAT and not preserve_zero)


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_float_zero_that_preserves_zero_means_what_any_float_zero_does(device, dtype):
    w = torch.randn(16, 64, device=device).to(dtype)
    w[:, ::8] = 0
    scales, zeros = ours.get_groupwise_affine_qparams(w, 4, 32, dtype, FLOAT, True)
    q = ours.groupwise_affine_quantize_tensor_from_qparams(w, scales, zeros, 4, 32)
    back = ours.groupwise_affine_dequantize_tensor_from_qparams(q, scales, zeros, 4, 32)

    assert_within_steps(back, w, scales, 0.65)  # bf16 rounds 15 steps to a sixteenth of one, several times
    assert not back[:, ::8].any()


@pytest.mark.parametrize("n_bit", range(2, 9))
def test_signed_codes_fill_their_width(device, n_bit):
    w = torch.linspace(-1, 1, 512, device=device)[None]
    q, scales, _ = ours.group_quantize_tensor_symmetric(w, n_bit, 512, FP32, MappingType.SYMMETRIC_NO_CLIPPING_ERR)

    assert q.max() == -q.min() == 2 ** (n_bit - 1) - 1
    assert_within_steps(q * scales, w, scales, 0.501)


@pytest.mark.parametrize(
    "n_bit, k, packed", [(4, 32, True), (2, 2, True), (5, 32, False), (4, 1, False), (4, 3, False)]
)
def test_off_the_cpu_only_codes_that_fit_share_a_byte(n_bit, k, packed):
    q, parameters = ours.groupwise_affine_quantize_tensor(torch.empty(6, k, device="meta"), n_bit)

    assert (q.dtype, q.shape) == ((torch.uint8, (6, k // 2)) if packed else (torch.int32, (6, k)))
    assert ours.groupwise_affine_dequantize_tensor(q, parameters, n_bit).shape == (6, k)


def test_the_even_column_is_the_high_nibble(device):
    w, one = torch.tensor([[1.0, 2, 15, 0]], device=device), torch.ones(1, 1, device=device)
    q = ours.groupwise_affine_quantize_tensor_from_qparams(w, one, None, zero_point_domain=NONE)

    assert q.tolist() == ([[1, 2, 15, 0]] if device.type == "cpu" else [[0x12, 0xF0]])
    assert_same(ours.groupwise_affine_dequantize_tensor_from_qparams(q, one, None, zero_point_domain=NONE), w)


@pytest.mark.parametrize("dtype", FLOATS)
def test_zeros_and_small_rows_come_back_and_nan_stays(device, dtype):
    w = torch.linspace(-1, 1, 33, device=device) * torch.tensor([[0], [1e-3], [torch.nan]], device=device)
    w = w.to(dtype)
    for back in (
        ours.dequantize_per_channel(*ours.dynamically_quantize_per_channel(w, -128, 127, torch.int8)),
        ours.per_token_dynamic_quant(w),
        ours.groupwise_affine_dequantize_tensor(*ours.groupwise_affine_quantize_tensor(w, 8, 33, dtype, INT), 8),
    ):
        assert not back[0].any()
        torch.testing.assert_close(back.float(), w.float(), rtol=0, atol=4e-5, equal_nan=True)


def test_the_greatest_int16_code_does_not_wrap(device):
    w = torch.tensor([[-1.0, 1.0]], dtype=BF16, device=device)

    assert ours.dynamically_quantize_per_channel(w, None, None, torch.int16)[0].tolist() == [[-32768, 32767]]


@pytest.mark.parametrize("shape", [(8, 12), (2, 4, 6)])
def test_block_sizes_are_torchaos_for_either_librarys_granularities(theirs, shape):
    kinds = [("PerTensor",), ("PerToken",), ("PerRow",), ("PerRow", 0), ("PerAxis", 0), ("PerAxis", -1)]
    for name, *fields in [*kinds, ("PerGroup", 3), ("PerBlock", (4, 2)), ("PerBlock", (6,))]:
        want = theirs.get_block_size(shape, getattr(theirs, name)(*fields))
        assert [ours.get_block_size(shape, getattr(module, name)(*fields)) for module in (ours, theirs)] == [want] * 2


def test_shapes_suit_fp8_as_in_torchao(theirs):
    shapes = (16, 32), (3, 16, 16), (16, 24), (8, 16)

    assert [agree(theirs, "_fp8_mm_compat", torch.empty(shape)) for shape in shapes] == [True, True, False, False]


def test_ops_are_counted_as_in_torchao(theirs):
    for module in ours, theirs:
        model, x = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.ReLU()), torch.ones(2, 4)
        module._fqn_to_op_to_shape_to_count.clear()
        module._apply_logging_hook(model)
        with module.LoggingTensorMode():
            model(x), model(x), torch.zeros(1)

    assert ours._fqn_to_op_to_shape_to_count == theirs._fqn_to_op_to_shape_to_count
    assert ours._fqn_to_op_to_shape_to_count["1"]["torch._ops.aten.relu.default"] == {"[2, 3]": 2}


def test_inductor_gets_torchaos_settings(theirs):
    config = torch._inductor.config
    switches = {name: False for name, value in config.get_config_copy().items() if value is True or value is False}

    def turned_on(module):
        with config.patch(switches):
            module.recommended_inductor_config_setter()
            return {name for name in switches if getattr(config, name)}

    assert turned_on(ours) == turned_on(theirs) >= {"coordinate_descent_tuning"}


W, Q, S = torch.ones(4, 8), torch.ones(4, 8, dtype=torch.int8), torch.ones(4)


@pytest.mark.parametrize(
    "function, args, cause",
    [
        (ours.get_groupwise_affine_qparams, (W, 4, 3), "divide the 8 columns"),
        (ours.get_groupwise_affine_qparams, (W, 9), "n_bit must be from 1 to 8"),
        (ours.get_groupwise_affine_qparams, (W[0],), "a matrix"),
        (ours.get_groupwise_affine_qparams, (W, 4, 8, BF16, "int"), "expected a ZeroPointDomain"),
        (ours.groupwise_affine_quantize_tensor_from_qparams, (W, S, S, 4, 4), "expected 8 scales"),
        (ours.groupwise_affine_quantize_tensor_from_qparams, (W, S, None), "needs zeros"),
        (ours.pack_tinygemm_scales_and_zeros, (W, W), "dtype torch.bfloat16"),
        (ours.unpack_tinygemm_scales_and_zeros, (W,), r"\[G, N, 2\]"),
        (ours.dynamically_quantize_per_channel, (W, 0, 255, torch.int8), "holds -128 to 127"),
        (ours.per_token_dynamic_quant, (Q,), "not torch.int8"),
        (ours.dequantize_per_tensor, (Q, S, None), "expected 1 scales"),
        (ours._quant_int8_per_token_matmul, (W, S, Q.T, S), "must be int8"),
        (ours._quant_int8_per_token_matmul, (Q, S.half(), Q.T, S), "fp32 or bf16"),
        (ours._quant_int8_per_token_matmul, (Q, S, Q.T, S[:3]), "each column"),
        (ours.get_block_size, ((4, 8), ours.PerGroup(3)), "does not divide"),
        (ours.get_block_size, ((8,), ours.PerBlock((1, 8))), "does not divide"),
        (ours.get_block_size, ((4, 8), ours.Granularity()), "expected PerTensor"),
    ],
)
def test_bad_input_names_its_cause_and_is_caught_as_torchaos_is(function, args, cause):
    with pytest.raises(ValueError, match=cause) as error:
        function(*args)

    assert isinstance(error.value, AssertionError)
