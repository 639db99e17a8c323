"""The compile back end finds epilogues in unchanged models, and changes no result."""

import contextlib
import copy
import re
import subprocess
import sys
import warnings
from importlib.metadata import EntryPoint
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from functorch.compile import make_boxed_func, min_cut_rematerialization_partition
from hypothesis import given, settings
from hypothesis import strategies as st
from torch._dynamo.backends.common import aot_autograd
from torch._inductor.decomposition import select_decomp_table
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves, tree_map

import gemmsmith as gs
from gemmsmith._fuse.choose import Policy, fuse
from gemmsmith._registration import ENTRY

pytestmark = pytest.mark.usefixtures("fresh_compiler")
ALWAYS = Policy(always=True)


@pytest.fixture(autouse=True)
def strict():
    with warnings.catch_warnings():
        warnings.simplefilter("error", gs.FusionWarning)
        yield


def rewritten(function, *inputs, policy=ALWAYS):
    """The function's graph as Inductor would decompose it, after the pass; and the report."""
    with torch.fx.traceback.preserve_node_meta():
        module = make_fx(function, select_decomp_table(), tracing_mode="fake")(*inputs)
    report = fuse(module.graph, policy)
    module.graph.lint()
    module.recompile()
    return module, report


def without_codegen(reports):
    """The back end up to our pass. Inductor's own kernels would take seconds each."""

    def compiler(module, _):
        reports.append(fuse(module.graph, ALWAYS))
        module.recompile()
        return make_boxed_func(module.forward)

    partition = min_cut_rematerialization_partition
    return aot_autograd(fw_compiler=compiler, decompositions=select_decomp_table(), partition_fn=partition)


def fused(report):
    """What each region computes."""
    return re.findall(r"fused .*?: (.*) \(\d+ in", report)


def assert_near(got, want, tolerance=1e-4):
    got, want = tree_leaves(got), tree_leaves(want)
    floor = 1e-2 * max(w.double().norm() for w in want)  # some gradients are zero but for rounding
    for g, w in zip(got, want, strict=True):
        assert g.shape == w.shape
        assert (g.double() - w.double()).norm() <= tolerance * max(w.double().norm(), floor)


def check(function, *inputs, tolerance=1e-4):
    module, report = rewritten(function, *inputs)
    got, eager = module(*inputs), function(*(x.clone() for x in inputs))
    assert_near(got, function(*(x.double() if x.is_floating_point() else x for x in inputs)), tolerance)
    assert tree_map(lambda t: (t.dtype, t.stride()), got) == tree_map(lambda t: (t.dtype, t.stride()), eager)
    return report


def mlp(x, gate, up, down):
    return x + F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down)


def rope(x, w, cos, sin):
    q = F.linear(x, w).unflatten(-1, (-1, cos.shape[-1])).transpose(1, 2)
    first, second = q.chunk(2, -1)
    return q * cos + torch.cat([-second, first], -1) * sin


def randn(*shapes, device="cpu", dtype=torch.float32):
    return [(torch.randn(shape, device=device) / 4).to(dtype) for shape in shapes]


def test_gate_and_up_are_one_product_and_no_weight_is_copied():
    inputs = randn((2, 5, 16), (24, 16), (24, 16), (16, 24))

    report = check(mlp, *inputs)

    assert fused(report) == ["joined, neg, exp, add, div, mul", "add"]
    assert "took 3 of this graph's 3" in report and "10 x 24+24 x 16" in report
    assert not re.search(r"cat|clone|copy|\.mm", re.sub("'.*'", "", rewritten(mlp, *inputs)[0].code))


TWINS = {
    "results that others need": (lambda x, g, u: ((a := x @ g), (b := x @ u), a.relu() * b), ["joined, relu, mul"]),
    "the later is the gate": (lambda x, g, u: x @ g - (x @ u).relu(), ["joined, relu, sub"]),
    "biases": (lambda x, g, u: F.linear(x, g, u[0]).relu() * F.linear(x, u, g[1]), ["joined, bias, relu, mul"]),
    "a bias that is also captured": (
        lambda x, g, u: (x @ g - (b := g[0])) * F.linear(x, u, b),
        ["joined, bias, sub, mul"],
    ),
    "one weight twice": (lambda x, g, u: (x @ g).relu() * (x @ g.T), ["joined, relu, mul"]),
    "three": (lambda x, g, u: (x @ g) * (x @ u) * (x @ u.T), ["joined, mul", "mul"]),
    "a reduction": (lambda x, g, u: ((x @ g) * (x @ u)).sum(1), ["joined, mul, sum"]),
    "other inputs": (lambda x, g, u: (x @ g) * (x.T @ u), ["mul"]),
    "other rows": (lambda x, g, u: (x[:8] @ g) * (x[8:] @ u), ["mul"]),
    "other widths": (lambda x, g, u: (x @ g[:, :1]) * (x @ u), ["mul"]),
    "results that never meet": (lambda x, g, u: ((x @ g).relu(), (x @ u).tanh()), ["relu", "tanh"]),
    "a weight made of the first": (lambda x, g, u: (a := x @ g) * (x @ a.cumsum(0)), ["mul"]),
    "a capture made of the first": (lambda x, g, u: (a := x @ g) * (x @ u + a.T @ u), ["mm_plus_mm, mul"]),
    "rows that meet": (lambda x, g, u: (x @ g).T * (x @ u), ["mul"]),
}


@pytest.mark.parametrize("name", TWINS)
def test_products_are_joined_where_they_share_an_input_and_meet(name):
    function, regions = TWINS[name]

    assert fused(check(function, *randn((16, 16), (16, 16), (16, 16)))) == regions


def test_each_layers_own_cast_of_the_input_counts_as_that_input():
    def function(x, gate, up):
        with torch.autocast("cpu"):
            return F.linear(x, gate).relu() * F.linear(x, up)

    inputs = randn((2, 5, 16), (24, 16), (24, 16))
    module, report = rewritten(function, *inputs)

    assert fused(report) == ["joined, relu, mul"]
    assert module.code.count("prims.convert_element_type") == 3
    assert_near(module(*inputs), function(*(x.double() for x in inputs)), 1e-2)


@pytest.mark.parametrize(("card", "is_joined"), [("h100", True), ("a100", True), ("b200", False)])
def test_gate_and_up_stay_apart_where_joining_costs_the_copy_engine(card, is_joined):
    with FakeTensorMode():
        inputs = randn((16384, 1024), (4096, 1024), (4096, 1024), (1024, 4096), dtype=torch.bfloat16)

    report = rewritten(mlp, *inputs, policy=Policy(card))[1]

    assert ("joined, neg" in report, "could not use the copy engine" in report) == (is_joined, not is_joined)


def test_rope_keeps_the_strides_that_attention_expects():
    assert "cat" in fused(check(rope, *randn((2, 48, 16), (64, 16), (48, 16), (48, 16))))[0]


CASES = {
    "sum of two": (lambda x, w, r: (x @ w + r @ w.T).relu(), ["mm_plus_mm, relu"]),
    "one product twice": (lambda x, w, r: (y := x @ w) + y, ["add"]),
    "a term that is returned": (lambda x, w, r: ((y := x @ w), y + r @ w.T), ["add"]),
    "one weight for both": (lambda x, w, r: F.silu((y := (x @ w).chunk(2, 1))[0]) * y[1], ["neg, exp, add, div, mul"]),
    "bias": (lambda x, w, r: torch.addmm(r[0], x, w).tanh(), ["bias, tanh"]),
    "batched": (lambda x, w, r: (x.view(2, 8, 16) @ r.view(2, 16, 8)).relu(), ["relu"]),
    "values that others need": (lambda x, w, r: ((y := x @ w), (z := y.relu()), z * r), ["relu, mul"]),
    "a reduction": (lambda x, w, r: (x @ w * r).sum(0), ["mul, sum"]),
    "a constant": (lambda x, w, r: torch.where(r > 0, x @ w, torch.full((), 2.0)), ["gt, full, where"]),
    "a cycle": (lambda x, w, r: ((y := (x @ w).relu()), y + y.cumsum(0)), ["relu"]),
    "rows that meet": (lambda x, w, r: ((y := (x @ w).relu()), y + y.T), ["relu"]),
    "a whole row fed back": (lambda x, w, r: (x @ w).softmax(-1), []),
    "alpha": (lambda x, w, r: torch.addmm(r, x, w, alpha=2).relu(), []),
    "empty": (lambda x, w, r: (x[:0] @ w).relu(), []),
    "float64": (lambda x, w, r: (x.double() @ w.double()).relu(), []),
    "a write in place": (lambda x, w, r: ((y := r.clone()).mul_(2), (x @ w) + y), []),
}


@pytest.mark.parametrize("name", CASES)
def test_regions_are_grown_where_they_are_safe(name):
    function, regions = CASES[name]

    assert fused(check(function, *randn((16, 16), (16, 16), (16, 16)))) == regions


def test_only_the_models_own_casts_round():
    x, w = torch.tensor([[256.0, 1.0]] * 32).bfloat16(), torch.ones(2, 32).bfloat16()
    kept = rewritten(lambda x, w: F.silu(x @ w) - 256, x, w)[0]
    rounded = rewritten(lambda x, w: (x @ w).float().bfloat16() - 256, x, w)[0]

    assert (kept(x, w).unique().item(), rounded(x, w).unique().item()) == (1, 0)


STEPS = {
    "product": lambda x, y: x @ y / 4,
    "add": torch.add,
    "twins": lambda x, y: (x @ y).tanh() * (x @ y.T),
    "gate": lambda x, y: F.silu(x) * y,
    "transpose": lambda x, y: x.T - y,
    "halves": lambda x, y: torch.cat([x[:, 4:], y[:, :4]], 1),
    "centre": lambda x, y: x - y.mean(1, keepdim=True),
    "row": lambda x, y: x * y[2],
    "scan": lambda x, y: x.cumsum(1) + y,
}


@settings(max_examples=15)
@given(
    st.lists(st.tuples(st.sampled_from(list(STEPS)), st.integers(1, 3), st.integers(1, 4)), max_size=8), st.randoms()
)
def test_any_graph_keeps_its_values(steps, random):
    kept = [random.random() < 0.3 for _ in steps]

    def function(x, w, r):
        values = [x, r, r @ w, x @ w]
        for name, first, second in steps:
            values.append(STEPS[name](values[-first], values[-second]))
        return [value for value, keep in zip(values[4:], kept, strict=True) if keep] + [values[-1].tanh()]

    inputs = randn((8, 8), (8, 8), (8, 8))
    assert_near(rewritten(function, *inputs)[0](*inputs), function(*(x.double() for x in inputs)))


@pytest.mark.parametrize(("rows", "graphed", "regions"), [(16384, False, 2), (8, False, 0), (8, True, 2)])
def test_a_card_fuses_only_what_is_expected_to_gain(rows, graphed, regions):
    with FakeTensorMode():
        inputs = randn((rows, 1024), (4096, 1024), (4096, 1024), (1024, 4096), dtype=torch.bfloat16)

    report = rewritten(mlp, *inputs, policy=Policy("h100", graphed=graphed))[1]

    assert (len(fused(report)), report.count("\n  left")) == (regions, 0 if regions else 3)
    assert ("no gain is expected" in report) == (not regions)


def test_one_graph_trains_at_every_size():
    reports = []
    fast = torch.compile(mlp, backend=without_codegen(reports), dynamic=True, fullgraph=True)
    for rows in (5, 9):
        inputs = [x.requires_grad_() for x in randn((2, rows, 16), (24, 16), (24, 16), (16, 24))]
        exact = [x.detach().double().requires_grad_() for x in inputs]
        got, want = fast(*inputs), mlp(*exact)
        assert_near([got, torch.autograd.grad(got, inputs, got)], [want, torch.autograd.grad(want, exact, want)])

    forward, backward = map(fused, reports)
    assert (len(forward), len(backward)) == (2, 3)
    assert forward[0].startswith("joined")


def test_a_backward_under_autocast_keeps_the_dtypes_of_its_graph(device):
    inputs = [x.requires_grad_() for x in randn((2, 5, 16), (24, 16), (24, 16), (16, 24), device=device)]
    exact = [x.detach().double().requires_grad_() for x in inputs]
    module, report = rewritten(lambda *x: torch.autograd.grad(mlp(*x).sum(), x), *inputs)

    with torch.no_grad(), torch.autocast(device.type, torch.bfloat16):
        got = OursAlone(module).run(*inputs)

    assert fused(report)
    assert_near(got, torch.autograd.grad(mlp(*exact).sum(), exact))


class OursAlone(torch.fx.Interpreter):
    """Autocast reaches only our op, as in Inductor's code, whose own kernels do not heed it."""

    def call_function(self, target, args, kwargs):
        is_ours = target is torch.ops.gemmsmith.product.default
        with contextlib.nullcontext() if is_ours else torch._C._DisableAutocast():
            return target(*args, **kwargs)


def test_the_kernels_compute_a_region(card, values_only):
    inputs = randn((2, 48, 64), (128, 64), (128, 64), (64, 128), device=card.device, dtype=torch.bfloat16)

    assert len(fused(check(mlp, *inputs, tolerance=1e-2))) == 2


def tiny(name):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    decoder = {"intermediate_size": 128, "num_key_value_heads": 1, "vocab_size": 50, "use_cache": False}
    fields = {
        "llama": decoder,
        "qwen2": decoder,
        "qwen3": {**decoder, "head_dim": 32},
        "gpt2": {"vocab_size": 50, "use_cache": False, "bos_token_id": 0, "eos_token_id": 0},
        "bert": {"intermediate_size": 128, "vocab_size": 50},
        "vit": {"intermediate_size": 128, "image_size": 16, "patch_size": 4},
    }
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(name, **sizes, **fields[name]))
    return model.eval(), torch.randn(3, 3, 16, 16) if name == "vit" else torch.randint(50, (3, 16))


def step(model, run, x):
    y = run(x).last_hidden_state
    seed = torch.linspace(-1, 1, y.numel(), device=y.device).sin().view_as(y)
    grads = torch.autograd.grad(y, list(model.parameters()), seed.to(y.dtype), materialize_grads=True)
    return [y, *grads]


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["llama", "qwen2", "qwen3", "gpt2", "bert", "vit"])
def test_unchanged_models_infer_and_train(name):
    model, x = tiny(name)
    exact, reports = copy.deepcopy(model).double(), []
    fast = torch.compile(model, backend=without_codegen(reports))

    want = step(exact, exact, x.double() if x.is_floating_point() else x)
    assert_near(step(model, fast, x), want)
    with torch.no_grad():
        assert_near(fast(x).last_hidden_state, want[0])
    assert len(reports) == 3 and all(map(fused, reports))


@pytest.mark.thorough
@pytest.mark.parametrize("dynamic", [False, True])
def test_inductor_trains_llama_in_bf16(device, dynamic, capsys):
    model, x = tiny("llama")
    model, x = model.to(device, torch.bfloat16), x.to(device)
    exact = copy.deepcopy(model).double()
    fast = torch.compile(model, backend="gemmsmith", dynamic=dynamic, options={"always": True, "report": True})

    for ids in (x, x[:2, :11].clone())[: 1 + dynamic]:
        assert_near(step(model, fast, ids), step(exact, exact, ids), 3e-2)
    assert len(fused(capsys.readouterr().out)) >= 5


@pytest.mark.thorough
@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
def test_a_gated_layer_trains_under_autocast_as_the_cost_model_decides(device, mode, capsys):
    rows, hidden, inner = (8192, 1024, 4096) if device.type == "cuda" else (24, 16, 32)
    shapes = (2, rows, hidden), (inner, hidden), (inner, hidden), (hidden, inner)

    def layer(x, *weights):
        with torch.autocast(device.type, torch.bfloat16):
            return mlp(x, *weights)

    options = {**(torch._inductor.list_mode_options(mode) if mode else {}), "report": True}
    fast = torch.compile(layer, backend="gemmsmith", options=options, fullgraph=True)
    for _ in range(3):  # a CUDA graph is warmed up, recorded and replayed
        torch.compiler.cudagraph_mark_step_begin()
        inputs = [x.requires_grad_() for x in randn(*shapes, device=device)]
        exact, seed = [x.detach().double().requires_grad_() for x in inputs], torch.randn_like(inputs[0])
        got, want = fast(*inputs), mlp(*exact)
        assert_near(got, want, 2e-2)
        assert_near(torch.autograd.grad(got, inputs, seed), torch.autograd.grad(want, exact, seed.double()), 2e-2)
    assert "joined" in capsys.readouterr().out


def test_inductor_runs_the_op_and_reports_each_time(device, capsys):
    x, w = randn((16, 16), (16, 16), device=device, dtype=torch.bfloat16)
    for _ in range(2):
        torch.compiler.reset()
        fast = torch.compile(lambda x, w: (x @ w).relu(), backend="gemmsmith", options={"always": True, "report": True})
        assert_near(fast(x, w), (x.double() @ w.double()).relu(), 1e-2)
        assert fused(capsys.readouterr().out) == ["relu"]


@pytest.mark.parametrize(
    ("options", "message"), [({"target": "h1"}, "The targets are"), ({"report": 1}, "True or False"), ({"x": 1}, "'x'")]
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises(Exception, match=message):
        torch.compile(torch.relu, backend="gemmsmith", options=options)(torch.ones(1))


def test_the_entry_point_is_the_one_that_importing_registers():
    project = (Path(__file__).parent.parent / "pyproject.toml").read_text(encoding="utf-8")
    group, name, target = re.search(r'\[project.entry-points.(\w+)\]\n(\w+) = "(.*)"', project).groups()

    assert EntryPoint(name, target, group).load() is ENTRY.load() is torch._dynamo.lookup_backend(name)
    assert group == ENTRY.group


@pytest.mark.thorough
@pytest.mark.parametrize("imports", ["gemmsmith, torch._dynamo", "torch._dynamo, gemmsmith"])
def test_importing_registers_the_back_end_before_dynamo_or_after(imports):
    code = f"import {imports}; from torch._dynamo.backends.registry import _BACKENDS as b; b['gemmsmith'].load()"

    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
