"""Quantized products under PyTorch's own operators and `torch.compile`, and in a layer of experts."""

import contextlib
import warnings

import experts
import grouped_checks
import pytest
import torch
import torch.nn.functional as F
from epilogues import swiglu
from functorch.compile import make_boxed_func
from paper import without_compilers
from quantized_checks import BF16, FP32, act_order, assert_near, check, exact, operand, operands, weight
from torch import nn
from torch._dynamo.backends.common import aot_autograd

import gemmsmith as gs

pytestmark = [pytest.mark.filterwarnings("error::gemmsmith.FusionWarning"), pytest.mark.usefixtures("values_only")]

OPERATORS = {
    "linear": lambda x, w, bias: F.linear(x, w, bias),
    "linear of a vector": lambda x, w, bias: F.linear(x[0, 0], w, bias),
    "linear of scattered rows": lambda x, w, bias: F.linear(x.transpose(0, 1), w, bias),
    "@": lambda x, w, bias: x @ w.T,
    "mm": lambda x, w, bias: torch.mm(x[0], w.t()),
    "addmm": lambda x, w, bias: torch.addmm(bias, x[0], w.T),
    "addmm with factors": lambda x, w, bias: torch.addmm(bias, x[0], w.T, alpha=0.5, beta=2),
    "addmm with no beta": lambda x, w, bias: torch.addmm(bias * torch.nan, x[0], w.T, beta=0),
    "bmm": lambda x, w, bias: torch.bmm(x, w.T.expand(2, -1, -1)),
    "baddbmm": lambda x, w, bias: torch.baddbmm(bias, x, w.T.expand(2, -1, -1)),
}


def in_one_line_each(graph, inputs):
    """On a GPU, Inductor writes each node into a comment, where a line break would start a line of code."""
    assert all(node.format_node().isprintable() for node in graph.graph.nodes)
    return make_boxed_func(graph)


def compiled(function, backend="aot_eager"):
    torch.compiler.reset()
    backend = aot_autograd(fw_compiler=in_one_line_each) if backend == "aot_eager" else backend
    return torch.compile(function, backend=backend, fullgraph=True, dynamic=True)


@pytest.mark.parametrize("name", OPERATORS)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode], ids=["trained", "inference"])
def test_pytorchs_products_run_ours(lowered, name, mode):
    x, w, bias = operand(lowered, None, 2, 5, 256).requires_grad_(), weight(lowered, "int4", 32, 256), lowered.randn(32)
    wide = exact(x).detach().requires_grad_()
    want = OPERATORS[name](wide, exact(w), exact(bias))

    with mode(), gs.record() as workload:
        got = OPERATORS[name](x, w, bias)

    assert ["int4" in line for line in str(workload).splitlines()] == [True]
    assert_near(got, want)
    if got.requires_grad:
        seed = torch.randn_like(got)
        assert_near(torch.autograd.grad(got, x, seed)[0], torch.autograd.grad(want, wide, seed.double())[0])


def test_pytorchs_errors_stay_its_own(plain):
    x, w = operands(plain, (None, "int8"), 4, 16, 32)

    for fault in (lambda: x @ w, lambda: x.float() @ w.T, lambda: torch.mm(x[None], w.T)):
        with pytest.raises(RuntimeError):
            fault()


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.thorough)])
def test_a_compiled_linear_layer_runs_our_product(lowered, backend):
    layer = nn.Linear(256, 32, dtype=BF16, device=lowered.device)
    layer.weight = nn.Parameter(weight(lowered, "nvfp4", 32, 256), requires_grad=False)
    run = compiled(layer, backend)

    for rows in (5, 9):
        x = operand(lowered, None, 2, rows, 256).requires_grad_()
        with gs.record() as workload:
            y = run(x)
        y.backward(seed := torch.randn_like(y))

        assert "nvfp4" in str(workload)
        assert_near(y, F.linear(exact(x), exact(layer.weight), exact(layer.bias)))
        assert_near(x.grad, seed.double() @ exact(layer.weight))


@pytest.mark.parametrize("backend", ["eager", "aot_eager", pytest.param("inductor", marks=pytest.mark.thorough)])
@pytest.mark.parametrize("trains", [False, True], ids=["inference", "training"])
@pytest.mark.thorough(backend=["eager"])
@pytest.mark.thorough(trains=[False])
def test_a_compiled_block_gives_the_eager_bits_at_any_rows(lowered, backend, trains):
    up, down = weight(lowered, "fp8_128x128", 256, 200), act_order(weight(lowered, "int4", 200, 128 * 2)[:, :256])
    gain = lowered.randn(200).requires_grad_(trains)

    def block(x, up, down):
        hidden = gs.linear(gs.quantize(x, "fp8_1x128"), up, lambda acc: gs.quantize(F.silu(acc), "fp8_1x128"))
        return gs.linear(hidden, down, lambda acc: acc * gain + x)

    run = compiled(block, backend)
    for rows in (5, 9):
        x = operand(lowered, None, 2, rows, 200).requires_grad_(trains)
        with torch.compiler.set_stance("fail_on_recompile" if rows == 9 else "default"):
            got, want = run(x, up, down), block(x, up, down)

        assert torch.equal(got, want)
        if trains:
            for mine, right in zip(
                *(torch.autograd.grad(y, (x, gain), want.detach()) for y in (got, want)), strict=True
            ):
                assert_near(mine, right.double())


@pytest.mark.thorough
def test_a_compiled_call_tells_formats_apart_and_trains_through_quantize(lowered):
    run = compiled(gs.linear)

    for format in ("int4", "mxfp4", None):
        x, w = operands(lowered, (None, format), 5, 32, 128)
        check(lowered, (x.requires_grad_(), w), swiglu, run=run, slack=1.5)

    x, w = (t.detach().requires_grad_() for t in (x, w))
    y = compiled(lambda x, w: gs.linear(gs.quantize(x, "int8"), gs.quantize(w, "int8")))(x, w)
    y.backward(seed := torch.randn_like(y))
    assert_near(w.grad, seed.double().T @ exact(gs.quantize(x, "int8")))


def test_compiled_autocast_and_groups_and_lists(lowered):
    x, w = operand(lowered, None, 12, 128, dtype=FP32).requires_grad_(), weight(lowered, "int4", 2, 32, 128, dtype=FP32)
    offsets = grouped_checks.offsets_of(lowered, [5, 7])

    def all_three(x, w):
        with torch.autocast(x.device.type, BF16):
            listed = gs.grouped_matmul([x[:5], x[5:]], [w[0].T, w[1].T])
            return gs.grouped_matmul(x, w.mT, offsets), torch.cat(listed), gs.linear(x[3], w[0])

    got = compiled(all_three)(x, w)

    want = torch.cat([exact(x[:5]) @ exact(w[0]).T, exact(x[5:]) @ exact(w[1]).T])
    for mine, right in zip(got, (want, want, want[3]), strict=True):
        assert mine.dtype == BF16
        assert_near(mine, right)
    (gradient,) = torch.autograd.grad(got[0].sum() + got[1].sum(), x)
    assert_near(gradient, 2 * exact(w).sum(1).repeat_interleave(offsets.diff(prepend=offsets.new_zeros(1)), 0))


LAYERS = [("int4", None), ("fp8_128x128", "fp8_1x128"), ("fp8", "fp8"), ("int8", "int8"), ("mxfp4", "mxfp8")]
LAYERS += [("nvfp4", "nvfp4"), ("fp8_tensor", "fp8_tensor"), (None, "fp8")]


def quantized_layer(machine, format, **sizes):
    given = experts.layer(machine, **{"experts": 3, "width": 256, "inner": 256, "biases": True, **sizes})
    return given | ({name: gs.quantize(given[name], format) for name in ("w_in", "w_out")} if format else {})


def check_layer(given, activations, names=(), run=gs.moe, activation=experts.swiglu, **options):
    def rounded(x):
        return x if activations is None else x + (exact(gs.quantize(x.float(), activations)) - x).detach()

    ours = {name: t.detach().requires_grad_(name in names) for name, t in given.items()}
    wide = {name: exact(t).detach().requires_grad_(name in names) for name, t in given.items()}
    x, ids, weights, w_in, w_out, bias_in, bias_out = wide.values()
    is_real = (ids >= 0) & (ids < len(w_in))
    own = ids.where(is_real, 0)
    z = torch.einsum("th,tknh->tkn", rounded(x), w_in[own]) + bias_in[own]
    hidden = rounded(activation(z).where(is_real[..., None], 0).flatten(0, 1)).unflatten(0, ids.shape)
    rows = torch.einsum("tki,tkhi->tkh", hidden, w_out[own]) + bias_out[own]
    want = (rows * (weights * is_real)[..., None]).sum(1)

    got = run(**ours, activation=activation, activations=activations, **options)

    # A hidden value near the middle of two codes may fall either way.
    slack = {None: 2, "int8": 2.5, "nvfp4": 12}.get(activations, 5)
    assert_near(got, want, slack=slack)
    if names:
        seed = torch.randn_like(got)
        found = torch.autograd.grad(got, [ours[name] for name in names], seed)
        for mine, right in zip(found, torch.autograd.grad(want, [wide[n] for n in names], seed.double()), strict=True):
            assert_near(mine, right, slack=slack)
    return got


@pytest.mark.parametrize(("weights", "activations"), LAYERS)
def test_a_layer_of_quantized_experts_and_its_gradients(decoder, weights, activations):
    given = quantized_layer(decoder, weights, tokens=11)

    check_layer(given, activations, ("x", "expert_weights", "w_in", "w_out", "bias_in"))


@pytest.mark.parametrize(("weights", "activations"), LAYERS[:6])
@pytest.mark.thorough(weights=[weights for weights, _ in LAYERS if weights != "fp8_128x128"])
def test_kernels_run_a_layer_and_widen_no_expert(card, widenings, weights, activations):
    given = quantized_layer(card, weights, tokens=11)
    gs.moe(**given, activations=activations)
    assert all(len(shape) == 2 for launch in widenings for shape in launch)

    check_layer(given, activations)
    if card.device.type == "cuda":
        check_layer(given, activations, ("x", "expert_weights"))


def test_the_routers_gradient_is_that_of_the_quantized_hidden_rows(lowered):
    given = quantized_layer(lowered, "int8", tokens=11)
    weights = given["expert_weights"] = given["expert_weights"].float().requires_grad_()

    y = gs.moe(**given, activations="mxfp4", out_dtype=FP32)
    y.backward(seed := torch.randn_like(y).to(BF16).float())

    # The layer is linear in them. Hidden rows that were not quantized would be off by a tenth.
    assert_near((weights.grad * weights).sum(1), (y * seed).sum(1).double(), slack=2)


def test_gathered_rows_take_act_order_experts_and_any_activation(decoder):
    given, gain = quantized_layer(decoder, "int4", tokens=11), decoder.randn(256).requires_grad_()
    given |= {name: act_order(given[name]) for name in ("w_in", "w_out")}

    check_layer(given, None, ("x",))
    check_layer(given, "int8", ("x",), activation=lambda z: experts.swiglu(z) * gain)


@pytest.mark.parametrize(("names", "composed"), [((), False), (("x", "expert_weights"), False), (("x",), True)])
@pytest.mark.thorough(names=[(), ("x",)])
def test_a_compiled_layer_takes_quantized_experts(lowered, names, composed):
    gain = lowered.randn(256).requires_grad_(composed)
    run = compiled(gs.moe)

    def activation(z):
        return experts.swiglu(z) * gain

    with contextlib.nullcontext() if names else torch.no_grad():
        for tokens in (11, 7):
            check_layer(quantized_layer(lowered, "fp8_128x128", tokens=tokens), "fp8_1x128", names, run, activation)


def test_explain_shows_where_a_layer_quantizes(plain):
    given = quantized_layer(plain, "fp8_128x128")
    with without_compilers():
        fused, apart = (str(gs.explain(gs.moe, **given, activations=name)) for name in ("fp8_1x128", "fp8"))
        trained = gs.explain(gs.moe, **given | {"x": given["x"].requires_grad_()}, activations="fp8_1x128")

    assert fused.count("Path: 8-bit") == 2 and "widened" not in fused and "Not fused" not in fused
    assert "Quantizing x" in fused and "Quantizing the hidden rows" not in fused
    assert "Quantizing the hidden rows" in apart
    assert [kernel.stage for kernel in trained.kernels if "widen" in kernel.name] == ["backward"] * 2
    with pytest.raises(ValueError, match="activations='fp9' is not known"):
        gs.moe(**given, activations="fp9")


CAPTURING = {
    "itself": lambda acc, q: acc * q,
    "dequantized": lambda acc, q: acc * q.dequantize(),
    "wider": lambda acc, q: acc * q.dequantize(torch.float32),
    "views and parts": lambda acc, q: acc * q[:1] + q.T.T * q.scales,
    "returned": lambda acc, q: (acc * q, q)[1],
}


@pytest.mark.filterwarnings("ignore::gemmsmith.RetraceWarning")
@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("name", CAPTURING)
@pytest.mark.thorough(is_compiled=[True], name=["itself", "wider", "views and parts"])
def test_an_epilogue_may_capture_a_quantized_tensor(name, is_compiled, device):
    def function(x, residual):
        return gs.linear(x, w, CAPTURING[name], gs.quantize(residual, "int8"))

    torch.compiler.reset()
    run = torch.compile(function, backend="aot_eager", fullgraph=True) if is_compiled else function
    w = torch.randn(48, 32, device=device).bfloat16()
    for _ in range(2):
        leaves = [torch.randn(5, width, device=device).bfloat16().requires_grad_() for width in (32, 48)]
        with warnings.catch_warnings():
            if is_compiled and name in ("wider", "returned"):
                warnings.simplefilter("ignore", gs.FusionWarning)
            got = run(*leaves)
        acc, q = leaves[0].double() @ w.double().T, gs.quantize(leaves[1], "int8")
        want = CAPTURING[name](acc, q)
        gradients = (torch.autograd.grad(y.sum(), leaves, materialize_grads=True) for y in (got, want))

        assert got.dtype == CAPTURING[name](acc.bfloat16(), q).dtype
        for ours, theirs in [(got, want), *zip(*gradients, strict=True)]:
            assert (ours.double() - theirs.double()).norm() <= 0.01 * theirs.double().norm()


def test_a_quantized_capture_fuses_and_is_never_written_or_dequantized_twice(device):
    x, w = (torch.randn(rows, 32, device=device).bfloat16() for rows in (5, 48))
    q = gs.quantize(torch.randn(5, 48, device=device).bfloat16(), "int4")

    with pytest.warns(gs.RetraceWarning, match="QuantizedTensor"):
        assert torch.equal(gs.linear(x, w, lambda acc: acc + q), gs.linear(x, w, torch.add, q.dequantize()))
    assert gs.explain(gs.linear, x, w, torch.add, q, target="h100").unfused == []
    with pytest.raises(gs.EpilogueError, match="writes to a tensor that it captured"):
        gs.linear(x, w, lambda acc: q.add_(acc))
    with pytest.raises(gs.EpilogueError, match="gives its values already"):
        gs.linear(x, w, lambda acc: acc + q[:1].dequantize())
