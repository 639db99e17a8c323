"""`quantize` inside an epilogue is part of the product's kernel, and gives what it gives outside."""

import collections
import warnings

import pytest
import torch
from epilogues import swiglu
from formats import assert_kept, assert_same, assert_same_parts, label
from harness import assert_compiles_cleanly

import gemmsmith as gs

pytestmark = pytest.mark.filterwarnings("error::gemmsmith.FusionWarning", "error::gemmsmith.RetraceWarning")

FP32, thorough = torch.float32, pytest.mark.thorough
BLOCKS = [("fp8_1x128", None), ("fp8_128x128", None), ("mxfp8", None), ("mxfp4", None), ("int4", None), ("nvfp4", 0.5)]
OTHERS = [("fp8_tensor", 0.5), ("int8", 2.0), (gs.Format("int4", (1, 64), torch.float16, "float"), None)]
Pair = collections.namedtuple("Pair", "quantized norm")


def gate(acc):
    """Exact on whole numbers, as `swiglu` is not."""
    first, second = acc.chunk(2, -1)
    return first.clamp(min=0) * second


def whole_numbers(machine, m, n):
    """Their product, gated or not, is exact in bf16."""
    return machine.integers(m, 8, bound=1), machine.integers(n, 8, bound=2)


@pytest.mark.parametrize(("format", "scale"), BLOCKS + OTHERS[:1], ids=label)
def test_it_is_one_kernel_after_swiglu(format, scale, request):
    compiles = format == "fp8_1x128" or request.config.getoption("--interpret-all")
    if not compiles:
        request.getfixturevalue("values_only")
    x, w = (torch.empty(size, 256, dtype=torch.bfloat16, device="meta") for size in (512, 1024))
    report = gs.explain(gs.linear, x, w, lambda acc: gs.quantize(swiglu(acc), format, scale=scale), target="h100")

    assert (report.unfused, len(report.kernels)) == ([], 1)
    if compiles:
        assert_compiles_cleanly(report)


@pytest.mark.parametrize(
    ("format", "scale"),
    [case if case[0] == "nvfp4" else pytest.param(*case, marks=thorough) for case in BLOCKS + OTHERS],
    ids=label,
)
def test_kernels_store_the_parts_that_quantize_gives(machine, values_only, format, scale):
    x, w = whole_numbers(machine, 256 if format == "fp8_128x128" else 70, 512)
    x[3] = 0
    got = machine.linear(x, w, lambda acc: gs.quantize(gate(acc), format, scale=scale))
    want = gs.quantize(gate(x @ w.T), format, scale=scale)

    if got.format.element == "e4m3":  # a kernel's quick division may fall on the other side of a tie
        assert_same(got.scales.float(), want.scales.float())
        torch.testing.assert_close(got.dequantize(), want.dequantize(), rtol=2**-3, atol=0)
        assert (got.dequantize() != want.dequantize()).float().mean() < 0.05
    else:
        assert_same_parts(got, want)
        assert_kept(got, want)
    assert not got.dequantize()[3].any() and got.scales.float().isfinite().all()
    assert got.format.block[0] != 1 or got.scales.stride(0) == 1


def test_nvfp4_scales_near_a_tie_are_those_that_quantize_gives(card, values_only):
    x, w = whole_numbers(card, 70, 512)
    for scale in (1 / 3, 20 / 2688):
        got = card.linear(x, w, lambda acc, scale: gs.quantize(gate(acc), "nvfp4", scale=scale), scale)

        assert_same_parts(got, gs.quantize(gate(x @ w.T), "nvfp4", scale=scale))


@pytest.mark.parametrize(("format", "scale"), BLOCKS + OTHERS, ids=label)
def test_what_is_not_finite_stays_so(plain, format, scale):
    x, w = whole_numbers(plain, 128, 256)
    bias = torch.zeros(128, 256, dtype=x.dtype, device=x.device)
    bias[1, 5], bias[2, 200], bias[3, 130] = torch.nan, torch.inf, -torch.inf
    got = gs.linear(x, w, lambda acc: gs.quantize(acc, format, scale=scale), bias=bias).dequantize()

    assert got[~bias.isfinite()].isnan().all()
    assert format == "fp8_128x128" or got[4:].isfinite().all()


@pytest.mark.parametrize(
    ("format", "columns"), [("int8", 512), ("fp8_tensor", 64), ("nvfp4", 64), ("int4", 333), ("fp8_128x128", 300)]
)
def test_formats_that_no_tile_holds_work_unfused(plain, format, columns):
    x, w = whole_numbers(plain, 130, columns)
    with pytest.warns(gs.FusionWarning):
        got = gs.linear(x, w, lambda acc: gs.quantize(acc, format))

    assert_same_parts(got, gs.quantize(x @ w.T, format))


def test_a_partial_last_block_fuses_where_it_is_aligned(card, values_only):
    x, w = whole_numbers(card, 20, 2 * 192)
    got = card.linear(x, w, lambda acc: gs.quantize(gate(acc), "int4"))

    assert_same_parts(got, gs.quantize(gate(x @ w.T), "int4"))


def test_it_mixes_with_other_results_batches_and_captured_formats(plain):
    def epilogue(acc, scale):
        q = gs.quantize(acc, format, scale=scale)
        return Pair(q, (q.dequantize() - acc).float().abs().amax(-1))

    x, w = whole_numbers(plain, 6, 64)
    scale = torch.tensor(0.25, device=x.device)
    for format in (gs.Format("e2m1", (1, 16), torch.float8_e4m3fn), gs.Format("e5m2", (-1, -1))):  # noqa: B007
        for rows in (x.view(2, 3, 8), x[0], x[:0]):
            got, want = gs.linear(rows, w, epilogue, scale), epilogue(rows @ w.T, scale.clone())
            scale *= 2  # as delayed scaling does
            assert type(got) is Pair
            assert_kept(got.quantized, want.quantized)
            assert_same(got.norm, want.norm)


def test_out_is_refused(plain):
    x, w = whole_numbers(plain, 6, 64)
    with pytest.raises(ValueError, match="returns a quantized tensor"):
        gs.linear(x, w, lambda acc: gs.quantize(acc, "mxfp8"), out=x @ w.T)


def test_ops_on_it_see_its_values(plain):
    def epilogue(acc):
        q = gs.quantize(acc, gs.Format("int4", (1, 32)))
        return q * 2, q.scales, q.dequantize(FP32)

    x, w = whole_numbers(plain, 6, 64)
    for got, want in zip(gs.linear(x, w, epilogue), epilogue(x @ w.T), strict=True):
        assert type(got) is torch.Tensor
        assert_same(got, want)


@pytest.mark.parametrize(("format", "scale"), [("mxfp4", None), ("int4", None), ("nvfp4", [0.5, 1.0, 0.125])])
def test_grouped_products_quantize_their_rows_and_zero_the_spare_ones(plain, format, scale):
    x, w = whole_numbers(plain, 40, 3 * 256)
    w, offsets = w.view(3, 256, 8), torch.tensor([9, 9, 30], device=x.device)
    x[30:] = torch.nan
    scales = torch.tensor(scale or [1.0] * 3, device=x.device)[:, None]

    def epilogue(acc, given):
        return gs.quantize(gate(acc), format, scale=given if scale else None)

    warnings.filterwarnings("ignore", ".*getitem is not fused")  # a row's own outer scale is looked up beforehand
    got = gs.grouped_matmul(x, w.mT, offsets, epilogue, gs.per_group(scales))

    assert_kept(got[:9], epilogue(x[:9] @ w[0].T, scales[0]))
    assert_kept(got[9:30], epilogue(x[9:30] @ w[2].T, scales[2]))
    assert not got[30:].dequantize().any()


def gradients(function, x, w):
    x, w = x.clone().requires_grad_(), w.clone().requires_grad_()
    result = function(x, w)
    weights = torch.linspace(-1, 2, result.numel(), device=x.device).view(result.shape)
    return result, *torch.autograd.grad((result * weights).sum(), (x, w))


@pytest.mark.parametrize("kind", ["returned", "dequantized", "hooked"])
def test_gradients_pass_straight_through(plain, kind):
    def epilogue(acc):
        if kind == "hooked" and acc.requires_grad:  # its backward cannot be traced
            acc.register_hook(torch.clone)
        q = gs.quantize(gate(acc), "mxfp4")
        return q.dequantize() if kind == "dequantized" else q

    x, w = (t.float() for t in whole_numbers(plain, 6, 128))
    with warnings.catch_warnings():
        if kind == "hooked":
            warnings.simplefilter("ignore")
        got = gradients(lambda x, w: gs.linear(x, w, epilogue), x, w)

    assert isinstance(got[0], gs.QuantizedTensor) == (kind != "dequantized")
    assert_same(got[0], gs.quantize(gate(x @ w.T), "mxfp4"))
    torch.testing.assert_close(got[1:], gradients(lambda x, w: gate(x @ w.T), x, w)[1:])


@pytest.mark.parametrize(("format", "scale", "backend"), [("nvfp4", 0.5, "aot_eager"), ("mxfp8", None, "eager")])
@pytest.mark.thorough(backend=["eager"])
def test_it_compiles_to_the_same_op(plain, fresh_compiler, format, scale, backend):
    def function(x, w):
        q, _ = gs.linear(x, w, lambda acc: (gs.quantize(gate(acc), format, scale=scale), acc * 2))
        return q

    compiled = torch.compile(function, backend=backend, fullgraph=True)
    for rows in (6, 9):
        x, w = whole_numbers(plain, rows, 512)
        assert_same_parts(compiled(x, w), function(x, w))
    got, want = (gradients(f, x.float(), w.float()) for f in (compiled, function))
    assert_same_parts(got[0], want[0])
    torch.testing.assert_close(got[1:], want[1:])
