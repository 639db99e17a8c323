"""Hopper kernels that compute the transposed product, and clusters of four blocks."""

import pytest
import torch
import torch.nn.functional as F
from harness import Machine, assert_close
from hypothesis import given, settings
from hypothesis import strategies as st

import gemmsmith as gs
from gemmsmith._backends.hopper import nvrtc

pytestmark = pytest.mark.backend("hopper")

SMALL = {"flipped": True, "block_m": 64, "pingpong": False, "cluster_m": 1, "cluster_n": 1, "split_k": 1}


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


@pytest.fixture
def roomy():
    with Machine("hopper", multiprocessors=9) as ready:
        yield ready


def test_any_sizes_and_any_width(hopper, values_only):
    @settings(max_examples=25)
    @given(st.integers(2, 300), st.integers(1, 30), st.integers(1, 20), st.sampled_from([80, 96, 112, 128]))
    def check(m, n, k, width):
        hopper.check(gs.linear, *hopper.operands(m, 8 * n, 8 * k), config={**SMALL, "block_n": width})

    check()


@pytest.mark.thorough(block_m=[192, 256])
@pytest.mark.parametrize(
    ("block_m", "block_n", "pingpong", "cluster_m", "cluster_n", "split_k"),
    [(128, 208, False, 1, 2, 1), (64, 48, True, 2, 1, 2), (192, 32, True, 4, 1, 1), (256, 144, False, 2, 2, 2)],
)
def test_every_schedule_with_captures_of_every_kind(roomy, block_m, block_n, pingpong, cluster_m, cluster_n, split_k):
    def epilogue(acc, by_row, residual, factor):
        return F.gelu(acc * by_row) * factor + residual, acc

    config = dict(zip(list(SMALL)[1:], (block_m, pingpong, cluster_m, cluster_n, split_k), strict=True))
    config |= {"flipped": True, "block_n": block_n}
    captures = roomy.randn(250, 1), roomy.randn(250, 264), roomy.randn()

    roomy.check(gs.linear, *roomy.operands(250, 264, 200), epilogue, *captures, bias=roomy.randn(264), config=config)


def test_a_row_major_b_and_a_lone_row(hopper, values_only):
    b = hopper.randn(72, 136, dtype=torch.float16)
    for rows in (1, 37):
        hopper.check(gs.matmul, hopper.randn(rows, 72, dtype=torch.float16), b, config={**SMALL, "block_n": 32})


def test_it_accumulates_in_place_and_writes_nothing_beside(hopper, values_only):
    (x, w), whole = hopper.operands(100, 72, 64), hopper.randn(120, 96)
    total, want = whole[10:110, 8:80], whole.double()
    want[10:110, 8:80] += x.double() @ w.double().T

    hopper.linear(x, w, lambda acc: acc + total, out=total, config={**SMALL, "block_n": 48})

    assert_close(whole, want)


@pytest.mark.parametrize("cluster", [(2, 2), (4, 1), (1, 4)])
@pytest.mark.parametrize("is_k_major", [True, False])
def test_clusters_of_four(roomy, values_only, cluster, is_k_major):
    a, b = (
        (roomy.randn(200, 136), roomy.randn(328, 136).T)
        if is_k_major
        else (roomy.randn(136, 200).T, roomy.randn(136, 328))
    )
    config = {"block_m": 64, "block_n": 64, "cluster_m": cluster[0], "cluster_n": cluster[1], "split_k": cluster[0]}

    roomy.check(gs.matmul, a, b, config=config)


def test_four_widths_are_one_kernel(monkeypatch):
    monkeypatch.setattr(nvrtc, "version", lambda: None)
    calls = [(meta(width + 500, 512), meta(1024, 512), width) for width in (208, 224, 240, 256)]

    config = {**SMALL, "stages": 4}
    found = {gs.explain(gs.linear, x, w, config={**config, "block_n": n}).kernels[0].source for x, w, n in calls}

    assert len(found) == 1


def test_a_batch_invariant_split_has_all_its_shares_at_every_row_count(monkeypatch):
    monkeypatch.setattr(nvrtc, "version", lambda: None)

    with gs.batch_invariant():
        reports = [gs.explain(gs.linear, meta(m, 2**18), meta(256, 2**18), config={"split_k": 64}) for m in (2, 256)]

    configs = [report.kernels[0].config for report in reports]
    assert all(one["cluster_m"] * one["cluster_n"] <= 2 and one["split_k"] == 64 for one in configs)


def test_a_pinned_tile_counts_rows_unless_it_says_otherwise():
    x, w = meta(392, 4096), meta(12288, 4096)

    assert gs.explain(gs.linear, x, w).kernels[0].config["flipped"]
    assert not gs.explain(gs.linear, x, w, config={"block_m": 128}).kernels[0].config["flipped"]


@pytest.mark.parametrize(
    "epilogue",
    [lambda acc: acc.sum(-1), lambda acc: acc[:, :64] * acc[:, 64:], lambda acc: acc.float(), lambda acc: acc[:, :64]],
)
def test_what_cannot_be_flipped_is_refused_by_name(epilogue):
    with pytest.raises(ValueError, match="flipped=True needs"):
        gs.explain(gs.linear, meta(100, 64), meta(128, 64), epilogue, config={"flipped": True})
