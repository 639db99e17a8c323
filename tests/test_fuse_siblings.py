"""The compile back end runs quantized layers that share a few rows as one list."""

import contextlib

import pytest
import torch
from functorch.compile import make_boxed_func
from harness import assert_close
from tiny_models import tiny
from torch._dynamo.backends.common import aot_autograd

import gemmsmith as gs
from gemmsmith._fuse.choose import Policy, fuse

pytestmark = pytest.mark.usefixtures("fresh_compiler")


def compiled(function, reports, policy=None):
    def compiler(module, _):
        reports.extend(fuse(module.graph, policy or Policy(always=True)).splitlines())
        module.graph.lint()
        module.recompile()
        return make_boxed_func(module.forward)

    return torch.compile(function, backend=aot_autograd(fw_compiler=compiler), fullgraph=True, dynamic=False)


def weights(machine, depth, *widths, format="int4"):
    return [gs.quantize(machine.randn(width, depth, scale=depth**-0.5), format) for width in widths]


@pytest.mark.parametrize(("shape", "format"), [((1, 1, 128), "int4"), ((2, 3, 128), "nvfp4"), ((128,), "int8")])
def test_each_layer_keeps_its_values_and_its_bias(plain, shape, format):
    x, biases, reports = plain.randn(*shape), [plain.randn(width) for width in (96, 40, 40)], []
    each = weights(plain, 128, 96, 40, 40, format=format)

    def layers(x):
        q, k, v = (gs.linear(x, weight, bias=bias) for weight, bias in zip(each, biases, strict=True))
        return q * 2, k, v

    with torch.no_grad():
        got, want = compiled(layers, reports)(x), layers(x)

    assert reports == [f"listed {x.numel() // 128} x 96+40+40 x 128: quantized layers"]
    for mine, right in zip(got, want, strict=True):
        assert_close(mine, right, noise=2**-7)


OTHERS = {
    "another input": lambda x, w: gs.linear(x + 1, w),
    "an epilogue": lambda x, w: gs.linear(x, w, torch.relu),
    "another dtype": lambda x, w: gs.linear(x, w, out_dtype=torch.float32),
    "a weight made later": lambda x, w: gs.linear(x, gs.quantize(w.dequantize() * x[0], "int4")),
}


@pytest.mark.parametrize("name", [*OTHERS, "many rows", "a gradient", "batch invariance"])
def test_what_stays_apart(plain, name):
    x, reports = plain.randn(33 if name == "many rows" else 2, 128).requires_grad_(name == "a gradient"), []
    first, second = weights(plain, 128, 64, 64)
    run = compiled(lambda x: (gs.linear(x, first), OTHERS.get(name, gs.linear)(x, second)), reports)

    with gs.batch_invariant() if name == "batch invariance" else contextlib.nullcontext():
        run(x)

    assert not reports


@pytest.mark.parametrize("shapes", [[(64,), None], [(1, 1, 64)] * 2, [(3, 64)] * 2])
def test_so_do_layers_whose_biases_differ_in_kind_or_have_rows(plain, shapes):
    x, reports = plain.randn(2, 3, 128), []
    layers = list(zip(weights(plain, 128, 64, 64), [shape and plain.randn(*shape) for shape in shapes], strict=True))

    compiled(lambda x: [gs.linear(x, weight, bias=bias) for weight, bias in layers], reports)(x)

    assert not reports


@pytest.mark.backend("hopper")
@pytest.mark.parametrize(("depth", "is_listed"), [(1024, True), (16384, False)])
def test_long_sums_keep_the_kernels_that_can_split_them(plain, depth, is_listed):
    (first, second), reports = weights(plain, depth, 16, 16), []

    compiled(lambda x: (gs.linear(x, first), gs.linear(x, second)), reports, Policy("h100"))(plain.randn(1, depth))

    assert bool(reports) == is_listed


@pytest.mark.thorough
def test_a_quantized_llama_decodes_with_two_lists_to_a_layer(device, capsys):
    model, token = tiny("llama", torch.bfloat16, device, num_hidden_layers=1), torch.ones(1, 1, device=device).long()
    gs.quantize_(model, "int4")

    with torch.no_grad():
        got = torch.compile(model, backend="gemmsmith", options={"report": True, "always": True})(
            token, use_cache=False
        )
        want = model(token).logits.float()

    assert (got.logits - want).norm() < 0.03 * want.norm()
    assert capsys.readouterr().out.count("listed 1 x ") == 2
