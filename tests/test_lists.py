"""Lists of unrelated products: their values, their one launch, and all that a dense product composes with."""

import warnings
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from epilogues import add, swiglu
from harness import Machine, assert_close, assert_compiles_cleanly, double
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._pytree import tree_leaves, tree_map

import gemmsmith as gs

SIZES = [(70, 72, 136), (1, 40, 64), (0, 16, 8), (130, 136, 200), (9, 8, 0), (33, 0, 8)]  # M, N and K
SMALL = {"block_m": 64, "block_n": 64}
SCHEDULES = {
    "turns, sharing a": {"block_m": 128, "block_n": 64, "pingpong": True, "cluster_n": 2},
    "together, sharing b": {"block_m": 256, "block_n": 32, "pingpong": False, "cluster_m": 2},
}


@pytest.fixture(params=["hopper", "triton", "torch"])
def real(request, chosen_backend):
    with Machine(request.param) as ready:
        yield ready


def lists(machine, sizes, dtype=torch.bfloat16):
    pairs = [machine.operands(*one, dtype) for one in sizes]
    return [a for a, _ in pairs], [weight.T for _, weight in pairs]


def meta(sizes):
    def empty(*shape):
        return torch.empty(shape, dtype=torch.bfloat16, device="meta")

    return [empty(m, k) for m, _, k in sizes], [empty(n, k).T for _, n, k in sizes]


def exact(a, b, epilogue=None, *columns, bias=None):
    """Each of `columns` has an argument for each member."""
    products = [
        x.double() @ y.double() + (0 if bias is None else bias[g].double())
        for g, (x, y) in enumerate(zip(a, b, strict=True))
    ]
    return [epilogue(acc, *(double(one[g]) for one in columns)) if epilogue else acc for g, acc in enumerate(products)]


def check(machine, a, b, epilogue=None, *columns, bias=None, launches=1, **options):
    want = tree_map(torch.clone, exact(a, b, epilogue, *columns, bias=bias))
    arguments, options = (a, b, None, epilogue, *map(gs.per_group, columns)), {"backend": machine.backend, **options}
    with warnings.catch_warnings():
        warnings.simplefilter("error", gs.FusionWarning)
        if machine.backend == "torch":
            got = gs.grouped_matmul(*arguments, bias=bias, **options)
        else:
            with mock.patch.object(
                machine.launcher, "__call__", autospec=True, side_effect=machine.launcher.__call__
            ) as spy:
                got = gs.grouped_matmul(*arguments, bias=bias, **options)
            assert spy.call_count == launches
    assert type(got) is list
    for mine, right in zip(tree_leaves(got), tree_leaves(want), strict=True):
        assert_close(mine, right)
    if machine.backend == "hopper" and machine.compiles:
        assert_compiles_cleanly(gs.explain(gs.grouped_matmul, *arguments, bias=bias, **options))
    return got


def scaled_residual(acc, skip, rows, scale):
    return F.relu(acc) * rows * scale + skip


def test_members_of_any_sizes_share_one_launch(real):
    sizes = [*SIZES, (20, 37, 24), (5, 1, 1)]
    a, b = lists(real, sizes)
    skips, rows = [real.randn(m, n) for m, n, _ in sizes], [real.randn(m, 1) for m, _, _ in sizes]
    scales, bias = [0.5 + g for g in range(len(sizes))], [real.randn(n) for _, n, _ in sizes]

    check(real, a, b, scaled_residual, skips, rows, scales, bias=bias, config=SMALL)


@pytest.mark.parametrize("config", SCHEDULES.values(), ids=SCHEDULES)
def test_every_schedule_passes_from_member_to_member(hopper, values_only, config):
    sizes = [(300, 72, 72), (1, 200, 520), (65, 136, 8), (129, 64, 264)]
    a, b = lists(hopper, sizes)

    check(hopper, a, b, add, [hopper.randn(m, n) for m, n, _ in sizes], config=config)


def gate_and_sums(acc, scale):
    hidden = swiglu(acc) * scale
    return hidden, hidden.float().square().sum(-1), acc.float().sum(0)


def test_gates_and_reductions_take_one_more_launch(real, values_only):
    a, b = lists(real, [(70, 528, 24), (3, 560, 72)])

    got = check(real, a, b, gate_and_sums, real.randn(2), bias=None, launches=2, config=SMALL)

    assert [type(one) for one in got] == [tuple, tuple]


@settings(max_examples=6)
@given(st.lists(st.tuples(st.integers(0, 150), st.integers(1, 20), st.integers(0, 150)), min_size=1, max_size=4))
def test_random_lists_are_right(values_only, sizes):
    with Machine("hopper") as hopper:
        a, b = lists(hopper, [(m, 8 * n, k) for m, n, k in sizes])
        check(hopper, a, b, launches=any(m * k for m, _, k in sizes), config={**SMALL, "pingpong": False})


def test_a_long_list_takes_several_launches(hopper, values_only):
    a, b = lists(hopper, [(1 + g % 3, 8, 8) for g in range(60)])

    check(hopper, a, b, launches=2, config={**SMALL, "pingpong": False})


def test_a_list_has_as_many_tiles_as_a_kernel_can_count(values_only):
    config = {"block_m": 64, "block_n": 128, "cluster_m": 1, "cluster_n": 1}
    half, less = (2**16, 2**27, 64), (2**16 - 64, 128, 64)

    assert gs.explain(gs.grouped_matmul, *meta([half, (2**16, 2**27 - 128, 64), less]), config=config).kernels
    with pytest.raises(ValueError, match="This list has 2147483648 tiles"):
        gs.explain(gs.grouped_matmul, *meta([half, half]), config=config)


def test_more_partial_results_than_a_kernel_can_count(values_only):
    a, b = meta([(2**22, 2**22, 64)])
    config = {"block_m": 256, "block_n": 128}

    assert gs.explain(gs.grouped_matmul, [a[0][: 2**20]], b, None, torch.sum, config=config).kernels
    for call in (gs.grouped_matmul, a, b, None), (gs.matmul, *a, *b):
        with pytest.raises(ValueError, match="8589934592 partial results"):
            gs.explain(*call, torch.sum, config=config)


def test_a_new_length_and_new_sizes_need_no_new_kernel(values_only):
    def source(sizes):
        (kernel,) = gs.explain(
            gs.grouped_matmul, *meta(sizes), config=SCHEDULES["turns, sharing a"] | {"block_n": 48}
        ).kernels
        return kernel.source

    assert source([(80, 512, 256)] * 5) == source([(1 + 7 * g, 64 * g, 128 * g) for g in range(1, 9)])


def test_an_operand_in_another_order_is_not_copied(values_only):
    a, b = meta([(64, 256, 512)] * 3)
    b[1] = b[1].contiguous()

    report = gs.explain(gs.grouped_matmul, a, b, config=SMALL)

    assert len(report.kernels) == 2
    assert "Member 1: M=64, N=256, K=512, in .kernels[1]." in str(report)


@pytest.mark.parametrize("target", ["a100", "mi300x"])
@pytest.mark.thorough(target=["mi300x"])
def test_triton_compiles_a_list_with_two_branches(target):
    a, b = meta([(70, 72, 136), (130, 136, 200), (1, 40, 64)])

    (kernel,) = gs.explain(gs.grouped_matmul, a, b, target=target, config={"block_m": 32, "block_n": 32}).kernels

    assert kernel.spill_bytes == 0


def test_out_is_written_and_may_be_a_capture(real, values_only):
    sizes = [(70, 72, 24), (1, 40, 64), (4, 8, 0), (9, 72, 8)]
    a, b = lists(real, sizes)
    wide = torch.full((70, 80), 7.0, dtype=torch.bfloat16, device=real.device)
    skips = [real.randn(m, n) for m, n, _ in sizes]
    options = {"config": SMALL}

    outs = [wide[:, :72], None, real.randn(4, 8), real.randn(9, 72)]
    got = check(real, a, b, add, skips, out=outs, **options)
    assert [mine is out for mine, out in zip(got, outs, strict=True)] == [True, False, True, True]
    assert (wide[:, 72:] == 7).all()

    check(real, a, b, add, skips, out=skips, **options)
    skips[3] = skips[0][:9]  # which the first member overwrites
    check(real, a, b, add, skips, out=[skips[0], None, None, None], **options)


def test_a_warm_call_follows_its_tensors(real, values_only):
    for _ in range(2):
        a, b = lists(real, SIZES[:3])
        outs = [real.randn(m, n) for m, n, _ in SIZES[:3]]
        check(real, a, b, out=outs, config={**SMALL, **({"pingpong": False} if real.backend == "hopper" else {})})
        assert outs[0]._version == 1


def test_an_out_may_not_overlap_another_members_tensors(plain):
    a, b = lists(plain, [(8, 8, 8)] * 2)
    outs = [plain.randn(8, 8) for _ in a]
    gs.grouped_matmul(a, b, out=outs)

    with pytest.raises(ValueError, match=r"out\[0\] overlaps a\[1\]"):
        gs.grouped_matmul(a, b, out=[a[1], outs[1]])
    with pytest.raises(ValueError, match=r"out\[\d\] overlaps out\[\d\]"):
        gs.grouped_matmul(a, b, out=[outs[0], outs[0]])


def test_bias_and_per_group_take_tensors(plain):
    a, b = lists(plain, [(5, 16, 8), (7, 16, 24)])
    bias, table = plain.randn(2, 16), plain.randn(2, 16)

    check(plain, a, b, add, table, bias=bias)
    assert_close(gs.grouped_matmul(a, b, bias=bias[0])[1], exact(a, b, bias=[bias[0]] * 2)[1])
    assert gs.grouped_matmul([], []) == []


@pytest.mark.filterwarnings("ignore::gemmsmith.FusionWarning")
@pytest.mark.parametrize("epilogue", [lambda acc: acc.cumsum(0), lambda acc: acc[acc > 0]], ids=["tail", "values"])
def test_what_cannot_fuse_still_runs(card, values_only, epilogue):
    a, b = [card.integers(m, 16) for m in (3, 70)], [card.integers(24, 16).T for _ in range(2)]
    want = exact(a, b, epilogue)
    outs = [card.randn(*want[0].shape), None]

    got = gs.grouped_matmul(a, b, None, epilogue, out=outs, config=SMALL)

    assert got[0] is outs[0]
    for mine, right in zip(got, want, strict=True):
        assert_close(mine, right)


BAD = {
    "Both must be lists": lambda a, b: gs.grouped_matmul(a, b[0]),
    "b has 1 entries": lambda a, b: gs.grouped_matmul(a, b[:1]),
    "Pass the epilogue after None": lambda a, b: gs.grouped_matmul(a, b, F.relu),
    "member 1 .* summed axes differ": lambda a, b: gs.grouped_matmul(a, [b[0], b[0]]),
    "member 1 .* must be a tensor": lambda a, b: gs.grouped_matmul([a[0], None], b),
    "member 0 .* must be matrices": lambda a, b: gs.grouped_matmul([a[0][None], a[1]], b),
    "member 1 .* must agree": lambda a, b: gs.grouped_matmul([a[0], a[1].float()], [b[0], b[1].float()]),
    "member 0 .* bias is": lambda a, b: gs.grouped_matmul(a, b, bias=[a[1][0], None]),
    "member 1 .* out is": lambda a, b: gs.grouped_matmul(a, b, out=[None, a[1].clone()]),
    "out must be a list": lambda a, b: gs.grouped_matmul(a, b, out=a[0]),
    "first axis must be the 2 pairs": lambda a, b: gs.grouped_matmul(a, b, None, add, gs.per_group(a[0])),
    "has no option 'speed'": lambda a, b: gs.grouped_matmul(a, b, speed=1),
    "gradient is needed": lambda a, b: gs.grouped_matmul(
        [a[0], a[1].requires_grad_()], b, out=[a[0].new_empty(5, 16), None]
    ),
    "split_k must be 1": lambda a, b: gs.explain(gs.grouped_matmul, a, b, config={"split_k": 2}),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input_is_named(plain, message):
    with pytest.raises((TypeError, ValueError), match=message):
        BAD[message](*lists(plain, [(5, 16, 8), (7, 16, 24)]))


def gated_residual(acc, skip, gain):
    return swiglu(acc) * gain + skip


def layer(a, b, bias, skips, gain, **options):
    return gs.grouped_matmul(a, b, None, gated_residual, gs.per_group(skips), gain, bias=bias, **options)


def exact_layer(a, b, bias, skips, gain):
    return exact(a, b, gated_residual, skips, [gain] * len(a), bias=bias)


def layer_inputs(machine, sizes, dtype):
    a, b = lists(machine, sizes, dtype)
    rest = (
        [machine.randn(n, dtype=dtype) for _, n, _ in sizes],
        [machine.randn(m, n // 2, dtype=dtype) for m, n, _ in sizes],
    )
    return tree_map(torch.Tensor.requires_grad_, (a, b, *rest, machine.randn(1, dtype=dtype)))


def assert_same_gradients(function, inputs, tolerance, used=slice(None)):
    wide = tree_map(lambda t: t.detach().double().requires_grad_(t.requires_grad), inputs)
    found = []
    for run, given_ in ((function, inputs), (exact_layer, wide)):
        results = [one for one in run(*given_)[used] if one.requires_grad]
        leaves = [t for t in tree_leaves(given_) if t.requires_grad]
        loss = sum(result.float().sin().sum() for result in results)
        found.append([*results, *torch.autograd.grad(loss, leaves, allow_unused=True, materialize_grads=True)])
    for mine, right in zip(*found, strict=True):
        assert mine.shape == right.shape
        assert (mine - right).norm() <= tolerance * right.norm()


@pytest.mark.thorough(real=["triton"])
def test_gradients_reach_every_member(real, values_only):
    inputs = layer_inputs(real, [(70, 32, 24), (9, 48, 72), (0, 16, 8)], torch.float16)

    assert_same_gradients(lambda *given: layer(*given, backend=real.backend), inputs, 1e-2)


def test_members_may_be_frozen_or_unused(plain):
    inputs = layer_inputs(plain, [(7, 32, 24), (1, 48, 8), (5, 16, 0), (4, 8, 8)], torch.float32)
    for tensor in (*(one[0] for one in inputs[:4]), inputs[1][1], inputs[4]):
        tensor.requires_grad_(False)

    assert [one.requires_grad for one in layer(*inputs)] == [False, True, True, True]
    assert_same_gradients(layer, inputs, 1e-5, slice(3))


def test_the_backwards_products_are_lists(values_only):
    a, b = tree_map(torch.Tensor.requires_grad_, meta([(64, 256, 512), (200, 128, 64), (1, 64, 64)]))

    kernels = gs.explain(gs.grouped_matmul, a, b, config=SMALL).kernels

    assert [(kernel.stage, kernel.name[-4:]) for kernel in kernels] == [("forward", "list")] + [
        ("backward", "list")
    ] * 2


def test_autocast_narrows_every_pair(plain):
    a, b = lists(plain, SIZES, torch.float32)
    b[0].requires_grad_()

    with torch.autocast(plain.device.type, torch.bfloat16):
        got = gs.grouped_matmul(a, b)
    got[0].sum().backward()

    assert b[0].grad.dtype == torch.float32
    for mine, right in zip(got, exact(*tree_map(torch.Tensor.bfloat16, (a, b))), strict=True):
        assert mine.dtype == torch.bfloat16
        assert_close(mine, right)


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@pytest.mark.thorough(backend=["eager"])
def test_a_compiled_list_has_the_same_values_and_gradients(plain, fresh_compiler, backend):
    compiled = torch.compile(layer, fullgraph=True, dynamic=backend != "eager", backend=backend)

    for rows in (7, 11):
        assert_same_gradients(compiled, layer_inputs(plain, [(rows, 32, 24), (3, 48, 8)], torch.float32), 1e-5)


def test_a_compiled_list_is_one_launch(card, values_only, fresh_compiler):
    a, b = lists(card, SIZES[:2])
    outs = [card.randn(70, 72), None]
    compiled = torch.compile(
        lambda: gs.grouped_matmul(a, b, out=outs, config=SMALL), fullgraph=True, backend="aot_eager"
    )

    with mock.patch.object(card.launcher, "__call__", autospec=True, side_effect=card.launcher.__call__) as spy:
        got = compiled()

    assert spy.call_count == 1
    for mine, right in zip((outs[0], got[1]), exact(a, b), strict=True):
        assert_close(mine, right)


def test_a_cuda_graph_follows_new_values(real_card):
    a, b = lists(real_card, SIZES)
    graph = torch.cuda.CUDAGraph()
    gs.grouped_matmul(a, b, None, F.relu)
    with torch.cuda.graph(graph):
        got = gs.grouped_matmul(a, b, None, F.relu)

    a[0].normal_(), b[3].normal_()
    graph.replay()

    for mine, right in zip(got, exact(a, b, F.relu), strict=True):
        assert_close(mine, right)


@pytest.mark.parametrize("rows", [(80, 176, 128, 72, 64, 248, 96, 160), (192, 320), tuple(range(1, 400, 9))])
def test_large_lists_on_the_card(real_card, rows):
    a, b = lists(real_card, [(m, 3072, 2048 + 512 * (g % 3)) for g, m in enumerate(rows)])

    for mine, right in zip(gs.grouped_matmul(a, b, None, swiglu), exact(a, b, swiglu), strict=True):
        assert_close(mine, right)


def test_a_list_is_recorded_tuned_and_served_by_a_table(hopper, values_only, tmp_path):
    a, b = lists(hopper, SIZES[:3])
    with gs.record() as workload:
        gs.grouped_matmul(a, b, config=SMALL)
    workload.save(tmp_path / "calls.json")

    def race(calls, inputs, *_):
        for call in calls.values():
            call(inputs[0])
        return {config: 1.0 if dict(config.fields)["block_n"] == 48 else 2.0 for config in calls}

    configs = [gs._tables.table.Config.of("hopper", {"block_m": 64, "block_n": 48})]
    with (
        mock.patch.multiple("gemmsmith._timing", race=race, input_sets_needed=lambda *_: 1),
        mock.patch.multiple("gemmsmith._tuner.candidates", tiles=lambda *_: configs, variations=lambda *_: []),
    ):
        gs.tune(tmp_path / "calls.json", device=hopper.device, progress=False).save(tmp_path / "table.json")
    with gs.use_table(tmp_path / "table.json"):
        report = gs.explain(gs.grouped_matmul, a, b)
        check(hopper, a, b)

    assert (len(workload), report.chosen_by, report.kernels[0].config["block_n"]) == (1, "table", 48)
