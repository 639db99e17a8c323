"""The kernels that quantize and widen give the bits of the plain definition. With no GPU, they are interpreted."""

import contextlib
import dataclasses
from unittest import mock

import pytest
import torch
from formats import CUSTOM, FORMATS, NAMES, assert_same, assert_same_parts, label, uneven
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import gemmsmith as gs
from gemmsmith import _target
from gemmsmith._backends.triton import compiler
from gemmsmith._bounded import Bounded
from gemmsmith._formats import as_format
from gemmsmith._quantized import kernels
from gemmsmith._quantized.parts import in_order
from gemmsmith._quantized.tensor import wrap

pytest.importorskip("triton")

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
on_gpu = pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
WITH_KERNELS = [format for format in FORMATS if format != gs.Format("int4", (3, 7), zero_point="int")]
WITH_KERNELS += [gs.Format("int4", (3, 96), zero_point="int"), gs.Format("int8", (5, 24), BF16, "float")]


@contextlib.contextmanager
def launches(card="h100"):
    """Yields the names of the kernels that are launched."""
    names, extents, real_address, real_launcher = [], {}, torch.Tensor.data_ptr, kernels._launcher

    def address(tensor):
        last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        extents[real_address(tensor)] = (last + 1) * tensor.itemsize
        return real_address(tensor)

    def launcher(source, target, device):
        def launch(addresses, numbers):
            names.append(source.name)
            if ON_GPU:
                return real(addresses, numbers)
            import interpreter

            interpreter._run_kernel(source, addresses, numbers, [extents[one] for one in addresses])

        real = real_launcher(source, target, device) if ON_GPU else None
        launch.pack_numbers = real.pack_numbers if ON_GPU else tuple
        return launch

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.multiple(kernels, _launcher=launcher, _narrows=Bounded(), _widens=Bounded()))
        if not ON_GPU:
            small = dataclasses.replace(_target.TARGETS[card], multiprocessors=1)
            stack.enter_context(mock.patch.object(kernels, "_target_of", lambda device: small))
            stack.enter_context(mock.patch.object(torch.Tensor, "data_ptr", address))
        yield names


def moved(value):
    return value.cpu() if isinstance(value, torch.Tensor) else value


def check(x, format, scale=None, zero_point=None, card="h100"):
    """Returns the names of the kernels that quantized."""
    want = gs.quantize(x.cpu(), format, scale=moved(scale), zero_point=moved(zero_point))
    with launches(card) as names:
        got = wrap(kernels.narrow(x, as_format(format), scale, zero_point), x.dtype)
        (values,) = kernels.widen([got._parts], x.dtype)
    if want.dequantize(FP32).isfinite().all():
        assert_same_parts(got, want)
        assert torch.equal(got._parts.codes.view(torch.uint8).cpu(), want._parts.codes.view(torch.uint8))
    assert got.scales.stride() == want.scales.stride()
    assert_same(got.cpu(), want)
    assert_same(values, want)
    assert names[-1] == "widen"
    return names[:-1]


def awkward(*shape, dtype=BF16):
    """With zeros of both signs, ties, and rows at both ends of the range."""
    x = uneven(*shape, dtype=FP32)
    x[..., 0, :], x[..., 1, ::2], x[..., 2, :] = 0, -0.0, torch.randint(-24, 25, shape[-1:]) / 4
    x[..., 3, :] *= torch.finfo(dtype).smallest_normal * 4
    x[..., 4, :] *= 1e3 if dtype == FP16 else 1e30
    x[..., 5, :] = x[..., 5, :].abs() + 9
    return x.to(dtype).to(DEVICE)


@pytest.mark.parametrize("format", WITH_KERNELS, ids=label)
def test_each_format_gives_the_bits_of_its_definition(format):
    check(awkward(2, 18, 300), format, card="a100" if as_format(format).block[1] == 128 else "h100")
    if ON_GPU and format in NAMES:
        check(awkward(500, 4096, dtype=FP32 if format in ("fp8", "nvfp4") else BF16), format)


@pytest.mark.parametrize("format", ["int8", "fp8_1x128", "int4", "nvfp4", "mxfp4", CUSTOM[0]], ids=label)
@pytest.mark.thorough(format=["int8", "fp8_1x128", "mxfp4"])
def test_what_is_not_finite_spoils_the_same_blocks(format):
    x = uneven(5, 260, dtype=FP32, device=DEVICE)
    x[0, 3], x[1, 200], x[2, 259] = torch.nan, torch.inf, -torch.inf
    check(x, format)
    if as_format(format).zero_point == "none":
        check(x, format, 0.01)


@pytest.mark.parametrize(
    ("format", "shape", "passes"),
    [
        ("fp8", (2, 28672), 1),
        ("int8", (2, 33000), 2) if ON_GPU else ("int8", (1, 33000), 2),
        ("fp8_tensor", (1, 4096), 1),
        ("fp8_tensor", (2, 70, 300), 2),
        ("nvfp4", (3, 1, 2050), 2),
        (gs.Format("int4", (-1, -1), FP32, "float"), (130, 257), 2),
    ],
    ids=label,
)
@pytest.mark.thorough(format=["int8", "fp8"])
def test_only_a_scale_that_spans_more_than_a_tile_takes_two_passes(format, shape, passes):
    assert len(check(uneven(*shape, dtype=FP16, device=DEVICE) + 20, format)) == passes


def test_given_scales_and_zero_points():
    x = awkward(2, 3, 7, 70)
    by_row = torch.rand(3, 7, 1, device=DEVICE).double() + 0.01

    assert check(uneven(70, 600, device=DEVICE), "fp8_tensor", 1e-3) == ["quantize"]
    assert check(x, "nvfp4", torch.tensor(0.01, device=DEVICE)) == ["quantize"]
    check(x, "nvfp4", by_row)
    check(x, "fp8", by_row[0].bfloat16())
    check(x, "mxfp4", 0.3)
    check(x, gs.Format("int8", (-1, -1), zero_point="int"), 1e-38, torch.tensor(-7, device=DEVICE))


@settings(max_examples=8, phases=[Phase.generate])  # shrinking would compile a kernel at each step
@given(st.sampled_from(WITH_KERNELS), st.integers(1, 20), st.integers(1, 290), st.integers(0, 3))
def test_any_size_and_strides(format, height, depth, kind):
    x = uneven(2, 2, height + 1, depth + 1, device=DEVICE)
    check([x[0, 0, 1:, 1:], x[:, 0, :1], x[0, 1].T, x.transpose(0, 1)[..., :1, ::2]][kind], format)


@pytest.mark.parametrize("format", ["int4", "nvfp4", "fp8_128x128"])
def test_a_list_widens_in_one_launch(format):
    first, second = (gs.quantize(uneven(2, rows, 288), format).to(DEVICE) for rows in (5, 20))
    tensors = [first, second[1, 3:], first[0, :0], torch.cat([first[1], second[0]])[:, :128], first[1, :1]]
    listed = [q._parts for q in tensors if q.format == format]
    with launches() as names:
        made = kernels.widen(listed, FP32) + kernels.widen([in_order(second._parts, woven=False)], FP32)

    assert names == ["widen"] * 2
    for got, q in zip(made, [*(q for q in tensors if q.format == format), second], strict=True):
        assert_same(got, q.cpu().dequantize(FP32))


def test_every_code_and_scale_widens_in_any_order_of_columns():
    codes = torch.arange(256, dtype=torch.uint8).repeat(2, 4, 1)
    scales = torch.arange(256, dtype=torch.uint8).repeat(2)[torch.randperm(512)]
    g_idx = torch.stack([torch.randperm(512) // 16 for _ in range(2)])
    for q in (
        gs.QuantizedTensor.from_parts(codes, scales[:256].view(2, 4, 32), "nvfp4", outer_scale=0.3, g_idx=g_idx),
        gs.QuantizedTensor.from_parts(codes, scales.view(2, 4, 64), gs.Format("e4m3", (1, 4), torch.float8_e8m0fnu)),
        gs.QuantizedTensor.from_parts(codes, torch.rand(2, 2, 86), gs.Format("e5m2", (3, 3))),
    ):
        with launches("a100"):
            assert_same(kernels.widen([q.to(DEVICE)._parts], FP32)[0], q.dequantize(FP32))


def sources(format, target):
    x = torch.empty(4096, 14336, dtype=BF16, device="meta")
    made, narrowing, _ = kernels.narrowing(x, as_format(format), None, None, target)
    return [*narrowing, kernels.widening([made] * (3 if format == "nvfp4" else 1), BF16, target)]


QUICK = {"h100": ["nvfp4"], "a100": ["fp8"], "mi300x": ["int4"]}


@pytest.mark.parametrize("card", ["h100", "a100", "l4", "b200", "rtx5090", "mi300x"])
def test_they_compile_for_every_card_with_no_spills(card, pytestconfig):
    """All formats with --interpret-all."""
    target, formats = _target.TARGETS[card], NAMES if pytestconfig.getoption("--interpret-all") else QUICK.get(card)
    if not formats:
        pytest.skip("needs --interpret-all")
    for source in (source for format in formats for source in sources(format, target)):
        assert compiler.build(source, target).spill_bytes == 0, source.name


@on_gpu
@pytest.mark.parametrize("format", NAMES)
def test_a_cuda_graph_follows_its_input(format):
    x = uneven(64, 4096, device=DEVICE)
    gs.quantize(x, format).dequantize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        values = gs.quantize(x * 2, format).dequantize()
    x.copy_(uneven(64, 4096))
    graph.replay()

    assert_same(values, gs.quantize(x.cpu() * 2, format))


@on_gpu
@pytest.mark.parametrize("format", ["fp8", "int4"])
def test_the_last_rows_past_two_to_the_31_elements(format):
    x = torch.zeros(2**19 + 16, 4096, dtype=BF16, device=DEVICE)
    x[-16:] = uneven(16, 4096)

    assert_same(gs.quantize(x, format).dequantize()[-16:], gs.quantize(x[-16:].cpu(), format))
