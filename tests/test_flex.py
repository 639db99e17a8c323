"""`flex_gemm` against the PyTorch op that it names, in float64."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from harness import assert_close

import gemmsmith as gs
from gemmsmith import _call, _flex
from gemmsmith._backends.hopper import nvrtc

pytestmark = pytest.mark.filterwarnings("error::gemmsmith.FusionWarning", "error::gemmsmith.RetraceWarning")

aten = torch.ops.aten
SHAPES = {
    "mm": [(20, 16), (16, 24)],
    "addmm": [(24,), (20, 16), (16, 24)],
    "bmm": [(3, 20, 16), (3, 16, 24)],
    "baddbmm": [(3, 20, 1), (3, 20, 16), (3, 16, 24)],
}
FACTORS = [{"alpha": 0.3}, {"beta": -2}, {"alpha": 2, "beta": 0.7}, {"alpha": 0.3, "beta": 0}]
CALLS = [(name, {}) for name in SHAPES] + [(name, factors) for name in ("addmm", "baddbmm") for factors in FACTORS]


def arguments(machine, name, dtype=torch.bfloat16):
    return tuple(machine.randn(*shape, dtype=dtype) for shape in SHAPES[name])


def gated(acc):
    gate, up = acc.chunk(2, dim=-1)
    return F.silu(gate) * up


@pytest.mark.parametrize(("name", "factors"), CALLS, ids=str)
def test_it_means_the_epilogue_of_the_op(plain, name, factors):
    args, scale = arguments(plain, name), plain.randn(20, 1)
    acc = getattr(torch, name)(*(arg.double() for arg in args), **factors)

    for op in (getattr(torch, name), getattr(aten, name).default):
        got = gs.flex_gemm(op, args, lambda acc: (gated(acc) * scale, acc), gemm_kwargs=factors)

        assert [t.dtype for t in got] == [torch.bfloat16] * 2
        assert_close(got[0], gated(acc) * scale)
        assert_close(got[1], acc)


@pytest.mark.parametrize(("name", "factors"), CALLS, ids=str)
def test_gradients_reach_every_argument_and_capture(plain, name, factors):
    op, leaves = getattr(torch, name), (*arguments(plain, name, torch.float32), plain.randn(12, dtype=torch.float32))
    *args, scale = (leaf.requires_grad_() for leaf in leaves)

    got = gs.flex_gemm(op, args, lambda acc: gated(acc) * scale, gemm_kwargs=factors)

    want = gated(op(*(arg.double() for arg in args), **factors)) * scale
    for pair in zip(torch.autograd.grad(got.sum(), leaves), torch.autograd.grad(want.sum(), leaves), strict=True):
        assert_close(*pair)


@pytest.mark.parametrize(("name", "factors"), CALLS, ids=str)
def test_the_kernels_give_values_and_gradients(real_card, name, factors):
    op, args = getattr(torch, name), [arg.requires_grad_() for arg in arguments(real_card, name)]

    got = gs.flex_gemm(op, args, gated, gemm_kwargs=factors)

    want = gated(op(*(arg.double() for arg in args), **factors))
    assert_close(got.detach(), want.detach())
    for found, exact in zip(torch.autograd.grad(got.sum(), args), torch.autograd.grad(want.sum(), args), strict=True):
        assert (found - exact).norm() <= 0.02 * exact.norm()


def test_batched_products_take_several_reductions(plain):
    a, b = arguments(plain, "bmm")

    def epilogue(acc):
        return acc.view(3, 20, -1, 8).sum(-1), acc.amax(-2)

    for pair in zip(gs.flex_gemm(torch.bmm, (a, b), epilogue), epilogue(a.double() @ b.double()), strict=True):
        assert_close(*pair)


@pytest.mark.parametrize("trained", [False, True])
def test_zero_beta_reads_no_nan(plain, trained):
    _, a, b = arguments(plain, "addmm")
    poison = torch.full((20, 24), torch.nan, dtype=a.dtype, device=a.device, requires_grad=trained)

    got = gs.flex_gemm(torch.addmm, (poison, a, b), lambda acc: acc, gemm_kwargs={"beta": 0})

    assert_close(got.detach(), a.double() @ b.double())
    assert not trained or not torch.autograd.grad(got.sum(), poison)[0].any()


@pytest.mark.parametrize("factors", [{}, {"beta": 0.5}])
def test_an_fp32_input_neither_widens_nor_rounds_acc(plain, factors):
    _, a, b = arguments(plain, "addmm")
    addend = plain.randn(24, dtype=torch.float32)

    acc, wide = gs.flex_gemm(torch.addmm, (addend, a, b), lambda acc: (acc, acc.float()), gemm_kwargs=factors)

    assert acc.dtype == torch.bfloat16
    assert_close(wide, torch.addmm(addend.double(), a.double(), b.double(), **factors))


def test_new_factors_compile_nothing_and_old_ones_trace_nothing(hopper, monkeypatch):
    args, sources, build = arguments(hopper, "addmm"), set(), nvrtc.build
    monkeypatch.setattr(nvrtc, "build", lambda source, **flags: (sources.add(source), build(source, **flags))[1])

    def check(alpha, beta):
        got = gs.flex_gemm(torch.addmm, args, lambda acc: acc.relu(), gemm_kwargs={"alpha": alpha, "beta": beta})
        assert_close(got, torch.addmm(*(arg.double() for arg in args), alpha=alpha, beta=beta).relu())

    for factors in ((0.5, 0.25), (3, 1), (1, -1.5), (2.0, 2.0)):
        check(*factors)
    monkeypatch.setattr(_call, "trace", None)
    check(0.5, 0.25)

    assert len(sources) == 1


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("given", "options"),
    [
        *(({"backend": name}, {}) for name in ("TRITON", "QUACK", "NVGEMM")),
        ({"tuned": True, "fast_math": True}, {"tuned": True, "fast_math": True}),
        ({"tuned": False, "autotune": True}, {"tuned": True}),
        ({"config": {"tile_n": 64, "tile_k": None, "swap_ab": True}}, {"config": {"block_n": 64}}),
        (
            {"config": {"tile_m": 128, "pingpong": True, "cluster_m": 2, "cluster_n": 1}},
            {"config": {"block_m": 128, "pingpong": True, "cluster_m": 2, "cluster_n": 1}},
        ),
    ],
    ids=str,
)
def test_kernel_options_become_ours(plain, monkeypatch, given, options):
    monkeypatch.setattr(_flex, "matmul", lambda *args, bias, **found: found)

    assert gs.flex_gemm(torch.mm, arguments(plain, "mm"), gated, kernel_options=given) == options


def test_a_partial_config_runs_and_foreign_fields_are_named(card):
    a, b = arguments(card, "mm")

    with pytest.warns(UserWarning, match="ignores max_swizzle_size") as caught:
        got = gs.flex_gemm(torch.mm, (a, b), F.relu, kernel_options={"config": {"tile_n": 64, "max_swizzle_size": 8}})

    assert caught[0].filename == __file__
    assert_close(got, (a.double() @ b.double()).relu())
    with pytest.raises(ValueError, match="block_m=100"):
        gs.flex_gemm(torch.mm, (a, b), F.relu, kernel_options={"config": {"tile_m": 100}})


A, B = torch.ones(4, 8), torch.ones(8, 6)
ADDMM = {"gemm_op": torch.addmm, "gemm_args": (torch.ones(6), A, B)}


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"gemm_op": torch.matmul}, "unsupported GEMM op matmul"),
        ({"gemm_op": ["mm"]}, "unsupported GEMM op"),
        ({"gemm_op": F.scaled_mm}, "scale_a and scale_b"),
        ({"gemm_op": aten._grouped_mm.default}, "needs offs"),
        ({"gemm_op": F.grouped_mm, "gemm_args": (A, A)}, "cannot be multiplied"),
        ({"gemm_op": F.grouped_mm, "gemm_kwargs": {"bias": A}}, "takes offs and out_dtype"),
        ({"gemm_args": A}, "tuple"),
        ({"gemm_args": (A, B, B)}, "3 entries"),
        ({"gemm_args": (A, 2.0)}, "mat2 must be a tensor"),
        ({"gemm_args": (A.long(), B.long())}, "floating point"),
        ({"gemm_args": (A[None], B)}, "must be a matrix"),
        ({"gemm_args": (A, A)}, "cannot be multiplied"),
        ({"gemm_op": torch.bmm}, "must be a 3D tensor"),
        ({"gemm_op": torch.bmm, "gemm_args": (A[None], B.expand(2, 8, 6))}, "cannot be multiplied"),
        (ADDMM | {"gemm_args": (torch.ones(2, 4, 6), A, B)}, "does not expand"),
        (ADDMM | {"gemm_args": (torch.ones(4), A, B), "gemm_kwargs": {"beta": 0}}, "does not expand"),
        (ADDMM | {"gemm_kwargs": {"alpha": torch.tensor(2.0)}}, "must not contain tensors"),
        (ADDMM | {"gemm_kwargs": {"alpha": "2"}}, "real number"),
        ({"gemm_kwargs": {"alpha": 2}}, "mm takes none"),
        ({"epilogue_fn": 3}, "epilogue_fn"),
        ({"kernel_options": "QUACK"}, "must be a dict"),
        ({"kernel_options": {"backend": "CUTLASS"}}, "CUTLASS"),
        ({"kernel_options": {"tunes": True}}, "tunes"),
        ({"kernel_options": {"fast_math": 1}}, "True or False"),
        ({"kernel_options": {"config": 128}}, "config must be a dict"),
    ],
)
def test_a_bad_op_or_option_is_named(change, cause):
    with pytest.raises(RuntimeError, match=cause):
        gs.flex_gemm(**{"gemm_op": torch.mm, "gemm_args": (A, B), "epilogue_fn": F.relu} | change)


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((48, 16), (3, 16, 32)),
        ((24, 48), (48, 32)),
        ((3, 24, 16), (16, 48)),
        ((3, 24, 16), (3, 16, 32)),
    ],
    ids=["rows", "depth", "columns", "batch"],
)
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_it_means_the_epilogue_of_grouped_mm(plain, left, right, compiled):
    args = [torch.randint(-2, 3, shape).float().requires_grad_() for shape in (left, right)]
    if len(left) > len(right):
        warnings.simplefilter("ignore", gs.FusionWarning)
    given = {} if len(left) == len(right) == 3 else {"offs": torch.tensor([8, 32, 48], dtype=torch.int32)}
    want = gated(F.grouped_mm(*args, **given))  # on the CPU, where it takes fp32

    def call(a, b):
        keywords = {name: t.to(a.device) for name, t in given.items()}
        return gs.flex_gemm(F.grouped_mm, (a, b), gated, gemm_kwargs=keywords)

    torch.compiler.reset()
    run = torch.compile(call, backend="aot_eager", fullgraph=True) if compiled else call
    got = run(*(arg.to(plain.device) for arg in args)).cpu()

    assert_close(got, want)
    seed = torch.randn(want.shape)
    for pair in zip(torch.autograd.grad(got, args, seed), torch.autograd.grad(want, args, seed), strict=True):
        assert_close(*pair)


def test_explain_takes_it(monkeypatch):
    monkeypatch.setattr(nvrtc, "version", lambda: None)
    a, b, offsets = A.bfloat16(), B.bfloat16(), torch.tensor([4])

    dense = gs.explain(gs.flex_gemm, torch.mm, (a, b), gated, kernel_options={"config": {"tile_m": 128}})
    grouped = gs.explain(gs.flex_gemm, F.grouped_mm, (a, b[None]), gated, gemm_kwargs={"offs": offsets}, target="h200")

    assert dense.kernels == gs.explain(gs.matmul, a, b, gated, config={"block_m": 128}).kernels
    assert grouped.kernels == gs.explain(gs.grouped_matmul, a, b[None], offsets, gated, target="h200").kernels != []


@pytest.mark.parametrize(("op", "beta"), [(torch.addmm, 0.5), (aten.addmm.default, 0)], ids=["torch", "aten"])
def test_it_compiles_whole(plain, op, beta):
    args = [arg.requires_grad_() for arg in arguments(plain, "addmm", torch.float32)]
    factors, options = {"alpha": 2, "beta": beta}, {"backend": "QUACK", "config": {"tile_m": 128, "other": 1}}

    def call(*args):
        return gs.flex_gemm(op, args, gated, gemm_kwargs=factors, kernel_options=options)

    torch.compiler.reset()
    with pytest.warns(UserWarning, match="ignores other"):
        got = torch.compile(call, backend="aot_eager", fullgraph=True)(*args)

    want = gated(op(*(arg.double() for arg in args), **factors))
    assert_close(got, want)
    for pair in zip(torch.autograd.grad(got.sum(), args), torch.autograd.grad(want.sum(), args), strict=True):
        assert_close(*pair)
