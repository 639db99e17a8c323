"""`gs.moe`: its values and gradients on every back end, its routing, and how it composes."""

import weakref

import paper
import pytest
import torch
import torch.nn.functional as F
from experts import assert_near, check, gpt_oss, layer, oracle, squared_relu, swiglu, trained
from harness import Machine, assert_compiles_cleanly
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

import gemmsmith as gs
from gemmsmith._backends.hopper import routing as hopper_routing
from gemmsmith._moe import composed
from gemmsmith._moe.arguments import Tensors
from gemmsmith._moe.engine import Engine
from gemmsmith._moe.routing import Routing
from gemmsmith._prepare import Settings
from gemmsmith._request import Options

pytestmark = pytest.mark.filterwarnings("error::gemmsmith.FusionWarning")
ON_GPU = torch.cuda.is_available()


def stored_transposed(made):
    return made | {name: made[name].mT.contiguous().mT for name in ("w_in", "w_out")}


def step(made, run=gs.moe, **options):
    """The result, and then every gradient."""
    made, leaves = trained(made)
    result = run(**made, **options)
    return result, *torch.autograd.grad(result, leaves, torch.ones_like(result))


def assert_same(got, want):
    assert all(torch.equal(mine, right) for mine, right in zip(got, want, strict=True))


def test_a_layer_of_experts_as_in_qwen(machine, values_only):
    made = layer(machine)

    check(made, names=[], backend=machine.backend)
    check(made, backend=machine.backend)


@pytest.mark.thorough(machine=["hopper"])
def test_a_gpt_oss_layer_gets_gradients_laid_out_as_its_weights(machine, values_only):
    made = stored_transposed(layer(machine, biases=True))
    made["expert_ids"], made["expert_weights"] = made["expert_ids"].int(), made["expert_weights"].float()

    check(made, gpt_oss, backend=machine.backend)

    _, _, _, d_in, d_out, *_ = step(made, activation=gpt_oss, backend=machine.backend)
    assert (d_in.stride(), d_out.stride()) == (made["w_in"].stride(), made["w_out"].stride())


@pytest.mark.thorough(machine=["hopper"])
def test_an_ungated_layer_of_odd_widths_and_strides(machine, values_only):
    made = layer(machine, width=37, inner=21, parts=1, top_k=3, dtype=torch.float16)
    for name in ("x", "expert_ids", "expert_weights"):
        made[name] = made[name].repeat(1, 2)[:, 1 : 1 + made[name].shape[1]]

    check(made, squared_relu, backend=machine.backend)


def test_a_frozen_layer_gathers_the_gradient_inside_its_product(card, values_only):
    check(layer(card), names=["x"], out_dtype=torch.float32)


@given(
    sizes=st.tuples(*(st.integers(0, most) for most in (9, 4, 18, 5, 5))),
    dtype=st.sampled_from([torch.float32, torch.float32, torch.bfloat16]),
    biases=st.booleans(),
    wanted=st.lists(st.booleans(), min_size=6, max_size=6),
)
@settings(max_examples=10 if ON_GPU else 25)
def test_any_sizes_and_any_choice_of_gradients(plain, sizes, dtype, biases, wanted):
    torch.manual_seed(0)
    made = layer(plain, *sizes, biases=biases, dtype=dtype)
    names = [name for name, want in zip((n for n in made if n != "expert_ids"), wanted, strict=False) if want]
    if dtype != torch.float32:  # in a sum of a few terms that cancel, rounding may be all that is left
        made = {name: t if name == "expert_ids" else t.abs() for name, t in made.items()}

    check(made, names=names)


def test_slots_that_name_no_expert_read_nothing(machine, values_only):
    made = layer(machine)
    ids = made["expert_ids"]
    ids[0], ids[1], ids[2] = -1, 2**32, 3
    want = step(made, backend=machine.backend)

    made["expert_weights"][(ids < 0) | (ids >= 5)] = torch.nan
    made["x"][:2], made["w_in"][1], made["w_out"][1] = torch.nan, torch.nan, torch.nan
    got = result, d_x, d_weights, d_in, d_out = step(made, backend=machine.backend)

    assert_same(got, want)
    assert not any(t.any() for t in (result[:2], d_x[:2], d_weights[:2], d_in[1], d_out[1]))


def test_a_rank_with_no_rows_to_run_gives_zeros(machine, values_only):
    made = layer(machine)
    made["expert_ids"].fill_(-1)

    assert not any(t.any() for t in step(made, backend=machine.backend))


def routing(machine, ids, dtype=torch.bfloat16):
    return Routing(Engine(machine.device, Options()), Settings(), ids, dtype)


@pytest.mark.parametrize(
    ("tokens", "top_k", "experts"),
    [(1, 1, 1), (33, 3, 31), (256, 8, 32), (683, 3, 600), (900, 7, 2), *([(300001, 8, 2048)] * ON_GPU)],
)
def test_the_sort_is_stable(hopper, tokens, top_k, experts):
    ids = torch.randint(-2, experts + 2, (tokens, top_k)).to(hopper.device)
    flat = [expert if 0 <= expert < experts else experts for expert in ids.flatten().tolist()]
    slots = sorted(range(len(flat)), key=flat.__getitem__)

    found = offsets, order, sources, places = routing(hopper, ids).sort(experts)(ids)

    assert order.tolist() == slots
    assert sources.tolist() == [slot // top_k for slot in slots]
    assert offsets.tolist() == torch.tensor(flat).bincount(minlength=experts + 1).cumsum(0)[:-1].tolist()
    assert places.flatten()[order].tolist() == [row if flat[slot] < experts else -1 for row, slot in enumerate(slots)]
    assert_same(found, composed.sort(ids, experts))


@pytest.mark.parametrize(("top_k", "width"), [(1, 8), (3, 1000), (11, 24)])
def test_rows_are_summed_exactly(hopper, top_k, width):
    places = torch.randint(-1, 9, (131, top_k), dtype=torch.int32).to(hopper.device)
    rows, weights = hopper.integers(9, width, dtype=torch.float16), hopper.integers(131, top_k, dtype=torch.float32)

    got = routing(hopper, places, rows.dtype).combine("", width, weights.dtype, rows.dtype)(rows, places, weights)

    assert torch.equal(got.float(), (F.pad(rows, (0, 0, 0, 1))[places] * weights[..., None]).sum(1))


def test_more_experts_than_the_sort_counts(card, values_only):
    check(layer(card, tokens=5, experts=2049, width=8, inner=8), names=[])


def meta_layer(tokens, width, inner, gradients=False):
    shapes = {"x": (tokens, width), "expert_weights": (tokens, 8), "w_in": (128, 2 * inner, width)}
    shapes["w_out"] = 128, width, inner
    made = {
        name: torch.empty(s, dtype=torch.bfloat16, device="meta", requires_grad=gradients) for name, s in shapes.items()
    }
    return made | {"expert_ids": torch.empty(tokens, 8, dtype=torch.int64, device="meta")}


def test_decoding_takes_four_kernels():
    report = gs.explain(gs.moe, **meta_layer(128, 2048, 768))

    assert [kernel.name.split("_")[1] for kernel in report.kernels] == ["sort", "bf16", "bf16", "combine"]
    assert (report.backend, report.unfused) == ("hopper", [])
    assert_compiles_cleanly(report)


def test_explain_lists_the_kernels_that_a_step_launches():
    import emulator

    with emulator.as_hopper() as launches:
        made = layer(Machine("torch"))
        made = {name: t.cpu() for name, t in made.items()}
        step(made)
        report = gs.explain(gs.moe, **trained(made)[0])

    assert [(k.name, k.config) for k in report.kernels] == [(source.name, source.config) for source in launches]
    assert [kernel.stage for kernel in report.kernels[3:5]] == ["forward", "backward"]
    assert "PyTorch" not in str(report)
    assert_compiles_cleanly(report)


def test_the_backward_keeps_only_the_first_product_and_the_routing(plain):
    made, _ = trained(layer(plain))
    kept = []

    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        gs.moe(**made)

    extra = [t for t in kept if not any(t is argument for argument in made.values())]
    assert [(t.shape, t.dtype) for t in extra if t.is_floating_point()] == [((74, 64), torch.bfloat16)]
    assert sum(t.nbytes for t in extra if not t.is_floating_point()) == 4 * (5 + 3 * 74)


def test_an_activation_follows_its_captures(plain):
    made, scale = layer(plain, dtype=torch.float32), plain.randn(32, dtype=torch.float32)
    for limit in (0.5, 2.0):
        scale.add_(1)
        check(made, lambda z, limit=limit: swiglu(z.clamp(max=limit)) * scale)


def test_an_activation_may_ask_a_weight_for_its_size(plain):
    made, _ = trained(layer(plain))
    w_out = made["w_out"]

    def activation(z):
        return F.silu(z[:, : w_out.shape[2]]) * z[:, w_out.shape[2] :]

    assert_same(step(made, activation=activation), step(made))


def test_an_activation_may_change_its_argument_and_its_dtype(plain):
    check(
        layer(plain, parts=1, biases=True),
        lambda z: F.silu(z.mul_(2), inplace=True).to(torch.promote_types(z.dtype, torch.float32)),
    )


def test_an_activation_with_parameters_is_trained_too(plain):
    made, slope = layer(plain, parts=1, biases=True, dtype=torch.float32), plain.randn(32, dtype=torch.float32)
    made["expert_weights"][made["expert_ids"] < 0] = torch.nan
    slope.requires_grad_()

    def activation(z):
        return torch.tanh(z * slope)

    check(made, activation)

    x, ids, weights, w_in, w_out, *biases = (t if t is made["expert_ids"] else t.double() for t in made.values())
    (want,) = torch.autograd.grad(oracle(x, ids, weights, w_in, w_out, activation, *biases).sum(), slope)
    (got,) = torch.autograd.grad(gs.moe(**made, activation=activation).sum(), slope)
    assert_near(got, want.double(), torch.float32)
    assert "parameters of its own" in str(gs.explain(gs.moe, **made, activation=activation, backend="torch"))


def test_slots_that_name_no_expert_reach_no_reduction_across_rows(plain):
    made = layer(plain, biases=True)
    made["expert_ids"][made["expert_ids"] == 4] = -1

    def scaled(z):
        return swiglu(z / z.abs().amax())

    want = gs.moe(**made, activation=scaled)
    made["bias_in"][4] = torch.nan

    assert torch.equal(gs.moe(**made, activation=scaled), want)
    with paper.without_compilers():
        assert {kernel.stage for kernel in gs.explain(gs.moe, **made, activation=scaled).kernels} == {"forward"}


@pytest.mark.parametrize("norm", [F.rms_norm, F.layer_norm, lambda z, _: z.softmax(-1), lambda z, _: z.T.cumsum(0).T])
def test_columns_that_meet_keep_the_layer_whole(plain, norm):
    report = gs.explain(gs.moe, **layer(plain, parts=1), activation=lambda z: norm(z, (32,)), backend="torch")

    assert "because of the activation" not in str(report)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.thorough(compiled=[True])
def test_a_random_activation_has_the_gradient_of_its_own_draw(plain, fresh_compiler, compiled):
    made, (w_out,) = trained(layer(plain, dtype=torch.float32), ["w_out"])
    run = torch.compile(gs.moe, fullgraph=True, backend="aot_eager") if compiled else gs.moe

    with pytest.warns(gs.FusionWarning, match="dropout"):
        result = run(**made, activation=lambda z: F.dropout(swiglu(z)))

    (gradient,) = torch.autograd.grad(result.square().sum(), w_out)
    torch.testing.assert_close((gradient * w_out).sum(), 2 * result.square().sum())  # it is linear in w_out
    assert not torch.allclose(result, gs.moe(**made))


def test_what_does_not_fuse_is_named_and_still_right(plain):
    with pytest.warns(gs.FusionWarning, match="test_moe.py.*cumsum"):
        check(layer(plain, dtype=torch.float32), lambda z: swiglu(z).cumsum(-1))


def test_autocast_gives_each_gradient_its_own_dtype(plain):
    made = layer(plain, biases=True, dtype=torch.float32)
    narrow = made | {name: made[name].bfloat16() for name in ("x", "w_in", "w_out")}

    got = step(made, torch.autocast(plain.device.type, torch.bfloat16)(gs.moe))

    assert [t.dtype for t in got] == [torch.bfloat16, *[torch.float32] * 6]
    assert_same([t.float() for t in got], [t.float() for t in step(narrow)])


def test_modes_and_hooks_change_no_bit(plain):
    made = stored_transposed(layer(plain))
    want = step(made)

    with torch.inference_mode():
        assert torch.equal(gs.moe(**made), want[0])
    assert_same(step(made, lambda **given: checkpoint(gs.moe, *given.values(), use_reentrant=False)), want)
    assert_same(step(made, lambda **given: checkpoint(gs.moe, *given.values(), use_reentrant=False).add_(0)), want)
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: t.clone(memory_format=torch.contiguous_format), lambda t: t
    ):
        for got, right in zip(step(made), want, strict=True):
            assert_near(got, right.double(), torch.bfloat16)


@pytest.mark.thorough
def test_a_token_does_not_depend_on_its_batch(machine, values_only):
    made = layer(machine)
    few = made | {name: made[name][5:8] for name in ("x", "expert_ids", "expert_weights")}

    with gs.batch_invariant():
        whole, part = (step(some, backend=machine.backend)[:3] for some in (made, few))

    assert_same([t[5:8] for t in whole], part)


def test_out_may_be_x(plain):
    made = layer(plain)
    want = gs.moe(**made)

    assert gs.moe(**made, out=made["x"]) is made["x"]
    assert torch.equal(made["x"], want)


def test_a_cached_layer_keeps_no_tensor_alive(plain):
    made = layer(plain, tokens=11, biases=True)
    made["out"] = torch.empty_like(made["x"])
    gs.moe(**made)
    references = list(map(weakref.ref, made.values()))

    del made

    assert [reference() for reference in references] == [None] * 8


def test_a_recording_sees_the_products_of_a_warm_layer(card, values_only):
    made = layer(card)
    step(made)

    with gs.record() as workload:
        gs.moe(**made)
    with gs.record() as with_backward:
        step(made)

    assert len(workload) >= 2
    assert len(with_backward) >= len(workload) + 4


def test_tuning_races_the_products_of_both_passes(monkeypatch):
    monkeypatch.setattr(hopper_routing, "MAX_SLOTS", 0)  # a card on paper runs only generated kernels
    monkeypatch.setattr(hopper_routing, "MAX_PIECES", 0)
    made = {name: t.cpu() for name, t in layer(Machine("torch"), tokens=9).items()}

    with paper.as_h100() as card:
        check(made, names=["expert_weights"], tuned=True)

    assert len(card.races) >= 3


def ops_of(graphs):
    return [
        node.target.__name__.partition(".")[0]
        for g in graphs
        for node in g.graph.nodes
        if "gemmsmith" in str(node.target)
    ]


def test_a_compiled_layer_is_one_op_each_way_for_any_number_of_tokens(plain, fresh_compiler):
    from torch._dynamo.backends.common import aot_autograd
    from torch._functorch.aot_autograd import make_boxed_func

    graphs, scale = [], plain.randn(32)

    def activation(z):
        return gpt_oss(z) * scale

    backend = aot_autograd(fw_compiler=lambda graph, _: graphs.append(graph) or make_boxed_func(graph))
    compiled = torch.compile(gs.moe, fullgraph=True, backend=backend)
    for tokens in (37, 12, 50):
        made = stored_transposed(layer(plain, tokens, biases=True))
        assert_same(step(made, compiled, activation=activation), step(made, activation=activation))

    assert ops_of(graphs) == ["moe", "moe_backward"] * 2


@pytest.mark.parametrize("backend", ["eager", "inductor" if ON_GPU else "aot_eager"])
@pytest.mark.thorough(backend=["eager"])
def test_a_compiled_layer_follows_floats_and_autocast(plain, fresh_compiler, backend):
    def run(limit, **made):
        with torch.autocast(plain.device.type, torch.bfloat16):
            return gs.moe(**made, activation=lambda z: swiglu(z.clamp(max=limit)), out_dtype=torch.float32)

    compiled = torch.compile(run, fullgraph=True, dynamic=True, backend=backend)
    for tokens, limit in ((37, 0.5), (12, 2.0)):
        made = layer(plain, tokens)
        assert_same(step(made, compiled, limit=limit), step(made, run, limit=limit))


def test_a_compiled_layer_trains_the_parameters_of_its_activation(plain, fresh_compiler):
    made, slope = layer(plain, dtype=torch.float32), plain.randn(32, dtype=torch.float32).requires_grad_()

    def run():
        return gs.moe(**made, activation=lambda z: swiglu(z) * slope).square().sum()

    compiled = torch.compile(run, fullgraph=True, backend="aot_eager")

    torch.testing.assert_close(torch.autograd.grad(compiled(), slope), torch.autograd.grad(run(), slope))


@pytest.mark.parametrize("backend", ["hopper", "triton", "torch"])
def test_a_cuda_graph_follows_new_routing(gpu, backend):
    made = layer(gpu, 700, 16, 4, 256, 128)
    step(made, backend=backend)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = step(made, backend=backend)

    for name, tensor in layer(gpu, 700, 16, 4, 256, 128).items():
        made[name].copy_(tensor)
    graph.replay()

    assert_same(got, step(made, backend=backend))


@pytest.mark.parametrize(
    ("sizes", "activation"),
    [((1, 128, 8, 2048, 768), swiglu), ((4099, 32, 4, 2880, 360), gpt_oss)],
    ids=["one", "many"],
)
def test_layers_of_real_sizes_are_right_and_repeatable(gpu, sizes, activation):
    made = layer(gpu, *sizes, biases=activation is gpt_oss)
    made["x"] /= 2  # or a rounded value may fall on the other side of a clamp

    check(made, activation)

    want = step(made, activation=activation)
    for _ in range(10):
        assert_same(step(made, activation=activation), want)


def test_rows_past_2_to_the_31_elements(gpu):
    made = layer(gpu, 8, 4, 8, 2048, 64)
    many = made | {name: made[name].repeat(17500, 1) for name in ("x", "expert_ids", "expert_weights")}

    for got, want in zip(step(many)[:3], step(made), strict=False):
        assert_near(got[-8:], want.double(), torch.bfloat16)


BAD = {
    "x is \\[1, 37, 64\\]": lambda t: {"x": t.x[None]},
    "expert_ids is \\[36, 2\\]": lambda t: {"expert_ids": t.expert_ids[1:]},
    "expert_ids has dtype torch.float32": lambda t: {"expert_ids": t.expert_ids.float()},
    "expert_weights is \\[37\\]": lambda t: {"expert_weights": t.expert_weights[:, 0]},
    "expert_weights must be a tensor, not None": lambda t: {"expert_weights": None},
    "w_in is \\[5, 64, 63\\]": lambda t: {"w_in": t.w_in[..., 1:]},
    "w_out is \\[4, 64, 32\\]": lambda t: {"w_out": t.w_out[1:]},
    "w_out has torch.float32": lambda t: {"w_out": t.w_out.float()},
    "w_out is on meta": lambda t: {"w_out": t.w_out.to("meta")},
    "bias_in is \\[64\\]": lambda t: {"bias_in": t.x[0]},
    "activation must be a function": lambda t: {"activation": "silu"},
    "activation must return one tensor": lambda t: {"activation": lambda z: z.chunk(2, -1)},
    "activation returns \\[74, 64\\]": lambda t: {"activation": F.relu},
    "no option 'bias'.*bias_in": lambda t: {"bias": None},
    "block_m=\\[64\\] is not possible": lambda t: {"config": {"block_m": [64]}},
    "captured tensor must be a plain": lambda t: {"activation": t.x.to_sparse().mul},
    "out_dtype=torch.int32": lambda t: {"out_dtype": torch.int32},
    "out is \\[36, 64\\]": lambda t: {"out": t.x[1:].clone()},
    "out cannot be used where a gradient": lambda t: {"out": t.x.clone(), "x": t.x.clone().requires_grad_()},
}


@pytest.mark.parametrize("message", BAD)
def test_a_bad_argument_is_named(plain, message):
    made = layer(plain)

    with pytest.raises((TypeError, ValueError), match=message):
        gs.moe(**made | BAD[message](Tensors(*made.values(), None, None)))


@pytest.mark.parametrize(
    "message", ["expert_ids is \\[36, 2\\]", "activation returns \\[74, 64\\]", "out is \\[36, 64\\]"]
)
@pytest.mark.thorough(message=["activation returns \\[74, 64\\]", "out is \\[36, 64\\]"])
def test_a_bad_argument_is_named_under_torch_compile(plain, fresh_compiler, message):
    made = layer(plain)

    with pytest.raises(ValueError, match=message):
        torch.compile(gs.moe, backend="eager")(**made | BAD[message](Tensors(*made.values(), None, None)))


def test_a_second_derivative_is_refused(plain):
    made, leaves = trained(layer(plain))

    with pytest.raises(NotImplementedError, match="second derivative"):
        torch.autograd.grad(gs.moe(**made).sum(), leaves, create_graph=True)
