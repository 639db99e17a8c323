"""Few rows and long sums: short tiles, and sums that several blocks share."""

import re

import pytest
import torch
from epilogues import bias_gelu, rope, swiglu
from harness import Machine, assert_close
from hypothesis import given
from hypothesis import strategies as st

import gemmsmith as gs
from gemmsmith._backends.hopper import nvrtc, rank
from gemmsmith._backends.hopper.emit import divisor
from gemmsmith._backends.triton import compiler


def squares(acc, residual):
    total = acc + residual
    return total, total.float().square().sum(-1), total.float().amax(0)


def head_norm(acc):
    heads = acc.unflatten(-1, (-1, 32))
    return (heads * (heads.square().mean(-1, keepdim=True) + 1e-6).rsqrt()).flatten(-2)


EPILOGUES = {
    "gelu": (bias_gelu, lambda m, n: [(n,)]),
    "swiglu": (swiglu, lambda m, n: []),
    "rope": (rope, lambda m, n: [(m, 1, 16)] * 2),
    "squares": (squares, lambda m, n: [(m, n)]),
    "head norm": (head_norm, lambda m, n: []),
}
CASES = [
    (1, "gelu", dict(block_m=64, pingpong=False, block_n=32)),
    (7, "squares", dict(block_m=64, pingpong=False, block_n=16, split_k=3)),
    (16, "swiglu", dict(block_m=64, pingpong=False, block_n=64, cluster_n=2, split_k=2)),
    (29, "rope", dict(block_m=64, block_n=64, split_k=4)),
    (70, "head norm", dict(block_m=64, block_n=96, pingpong=False, cluster_m=2, split_k=2)),
    (130, "squares", dict(block_m=128, block_n=64, pingpong=False, split_k=3)),
    (300, "squares", dict(block_m=128, block_n=128, pingpong=True, cluster_m=1, cluster_n=1, split_k=2)),
    (300, "gelu", dict(block_m=128, block_n=128, pingpong=True, cluster_m=1, cluster_n=1, split_k=4, split_all=False)),
    (300, "swiglu", dict(block_m=128, block_n=256, pingpong=False, cluster_m=1, split_k=2, split_all=False)),
]


@pytest.mark.parametrize(("rows", "name", "config"), CASES, ids=[f"{rows} {name}" for rows, name, _ in CASES])
@pytest.mark.thorough(rows=[1, 29])
def test_short_tiles_and_shared_sums_fuse(hopper, rows, name, config, request):
    if rows not in (1, 70, 130) and name != "swiglu":  # with no GPU, the others stand for these in NVRTC
        request.getfixturevalue("values_only")
    epilogue, shapes = EPILOGUES[name]
    captures = [hopper.randn(*shape) for shape in shapes(rows, 352)]
    for _ in range(2):  # the second call finds the first one's workspace
        hopper.check(gs.linear, *hopper.operands(rows, 352, 424), epilogue, *captures, config=config)


@pytest.mark.parametrize("k", [8, 72, 330])
@pytest.mark.usefixtures("values_only")
def test_more_shares_than_the_sum_has_stages(hopper, k):
    hopper.check(gs.linear, *hopper.operands(40, 48, k), config={"block_m": 64, "block_n": 48, "split_k": 64})


@pytest.mark.parametrize("rows", [64, 50])
def test_many_shares_are_added_up_in_slices(rows):
    with Machine("hopper", multiprocessors=12) as hopper:
        config = {"block_m": 64, "block_n": 256, "pingpong": False, "cluster_m": 1, "cluster_n": 1, "split_k": 11}
        hopper.check(gs.linear, *hopper.operands(rows, 256, 1500), config=config)


@given(st.integers(1, 2**31), st.integers(0, 2**31 - 1), st.sampled_from([0, -1]))
def test_a_kernels_divisions_are_exact(by, number, step):
    _, multiplier, shift = divisor(by)
    for n in (number, max(number // by * by + step, 0), 2**31 - 1):
        total = (n * multiplier >> 32) + n
        assert max(multiplier, total) < 2**32 and total >> shift == n // by


@pytest.mark.parametrize(
    ("shape", "splits"), [((16, 512, 8192), True), ((256, 256, 65536), True), ((4096,) * 3, False)]
)
def test_a_sum_is_shared_where_tiles_are_few(monkeypatch, shape, splits):
    monkeypatch.setattr(nvrtc, "version", lambda: None)
    m, n, k = shape
    x, w = (torch.empty(rows, k, dtype=torch.bfloat16, device="meta") for rows in (m, n))

    (usual,), (invariant,) = (gs.explain(gs.linear, x, w, batch_invariant=on).kernels for on in (False, True))

    assert (usual.config["split_k"] > 1, invariant.config["split_k"]) == (splits, 1)


def test_a_weights_gradient_is_not_held_to_the_menu(monkeypatch):
    monkeypatch.setattr(nvrtc, "version", lambda: None)
    monkeypatch.setattr(rank.Ranking, "_from_menu", None)
    grad, x = (torch.empty(40_000, width, dtype=torch.bfloat16, device="meta") for width in (128, 384))

    (kernel,) = gs.explain(gs.matmul, grad.T, x).kernels

    assert kernel.config["split_k"] > 1


@pytest.fixture
def explained(monkeypatch):
    monkeypatch.setattr(nvrtc, "version", lambda: None)
    monkeypatch.setattr(compiler, "version", lambda: None)

    def explain(m, n, k, *args, **options):
        x, w = (torch.empty(rows, k, dtype=torch.bfloat16, device="meta") for rows in (m, n))
        return str(gs.explain(gs.linear, x, w, *args, **options))

    return explain


@pytest.mark.parametrize(("backend", "shares"), [("hopper", 7), ("triton", 8)])
def test_explain_tells_how_much_memory_the_shares_take(explained, backend, shares):
    report = explained(4096, 4096, 4096, backend=backend, config={"block_m": 128, "block_n": 128, "split_k": 8})

    (found,) = re.findall(r"([\d,]+) bytes of scratch", report)
    assert int(found.replace(",", "")) == pytest.approx(shares * 4096 * 4096 * 4, rel=0.02)


@pytest.mark.parametrize(
    ("size", "config"), [(2**24, None), (2**18, {"block_m": 64, "block_n": 16, "cluster_n": 1, "split_k": 40})]
)
def test_more_jobs_than_a_kernel_can_count(explained, size, config):
    with pytest.raises(ValueError, match="a kernel can count 2147483647"):
        explained(size, size, 4096, config=config)


@pytest.mark.parametrize("invariant", [False, True])
def test_a_config_that_fits_nothing_is_blamed_on_a_pinned_field(explained, invariant):
    with pytest.raises(ValueError, match="False} fits no kernel: block_m=192 needs pingpong=True"):
        explained(7, 512, 512, swiglu, config={"block_m": 192, "pingpong": False}, batch_invariant=invariant)


@pytest.mark.usefixtures("values_only")
def test_a_share_may_cross_from_one_pair_to_the_next(hopper):
    a, b, c, d = (hopper.randn(*shape) for shape in ((2, 20, 200), (2, 200, 40), (2, 20, 136), (2, 136, 40)))
    got = gs.mm_plus_mm(a, b, c, d, backend="hopper", config={"block_m": 64, "block_n": 48, "split_k": 2})
    assert_close(got, a.double() @ b.double() + c.double() @ d.double())


@pytest.mark.parametrize("config", [None, {"split_k": 8}, {"block_m": 64, "block_n": 16, "split_k": 40}], ids=str)
def test_a_shared_sum_is_repeatable_on_several_streams_and_in_graphs(real_card, config):
    inputs = [real_card.operands(16, 512, 8192) for _ in range(6)]
    options = {"config": config, "out_dtype": torch.float32}
    wanted = [real_card.check(gs.linear, *pair, **options) for pair in inputs]
    torch.cuda.synchronize()

    graphs, results = [torch.cuda.CUDAGraph() for _ in inputs], []
    for graph, pair in zip(graphs, inputs, strict=True):
        with torch.cuda.graph(graph):
            results.append([gs.linear(*pair, **options) for _ in range(20)])
    for stream, graph, pair, found in zip([torch.cuda.Stream() for _ in inputs], graphs, inputs, results, strict=True):
        with torch.cuda.stream(stream):
            graph.replay()
            found += [gs.linear(*pair, **options) for _ in range(20)]
            graph.replay()
    torch.cuda.synchronize()
    assert all(torch.equal(got, want) for found, want in zip(results, wanted, strict=True) for got in found)
