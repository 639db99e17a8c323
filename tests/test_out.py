"""Writing into the caller's tensors."""

import pytest
import torch
from epilogues import add, swiglu

import gemmsmith as gs

pytestmark = pytest.mark.usefixtures("values_only")


def test_none_in_a_tuple_is_allocated(machine):
    out = machine.randn(128, 70).T
    results = machine.check(gs.linear, *machine.operands(70, 128, 64), lambda acc: (swiglu(acc), acc), out=(None, out))
    assert results[1] is out


def test_outs_may_lie_between_one_anothers_rows(machine):
    room = machine.randn(70, 192)
    room[:, :64], w = machine.operands(70, 64, 64)[0], machine.operands(70, 64, 64)[1]
    machine.check(gs.linear, room[:, :64], w, lambda acc: (acc, -acc), out=(room[:, 64:128], room[:, 128:]))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_accumulates_in_place(machine, dtype):
    total = machine.randn(300, 264, dtype=dtype)
    for _ in range(2):
        assert machine.check(gs.linear, *machine.operands(300, 264, 64), add, total, out=total) is total


@pytest.mark.parametrize(
    "read", [lambda t: t.T, lambda t: t[0], lambda t: t[:, :1]], ids=["transposed", "row", "column"]
)
def test_out_may_overlap_a_capture_in_any_way(machine, read):
    total = machine.randn(264, 264)
    machine.check(gs.linear, *machine.operands(264, 264, 64), lambda acc, t: acc + read(t), total, out=total)
    machine.check(gs.linear, *machine.operands(264, 264, 64), add, read(total), out=total)


def test_out_after_an_unfused_tail(machine):
    r, second = machine.randn(20, 32), machine.randn(20, 32)
    machine.check(
        gs.linear, *machine.operands(20, 32, 64), lambda acc, r: (acc.cumsum(1), r), r, out=(r, second), fused=False
    )


def test_out_counts_as_written(machine):
    out, scale = machine.randn(20, 32), machine.randn(32).requires_grad_()
    loss = (out * scale).sum()
    machine.linear(*machine.operands(20, 32, 64), out=out)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


def test_overlap_is_checked_on_warm_calls_too(machine):
    x, w = machine.operands(64, 64, 64)
    machine.linear(x, w, out=torch.empty_like(x))
    before = x.clone()
    with pytest.raises(ValueError, match="out overlaps x"):
        machine.linear(x, w, out=x)
    assert torch.equal(x, before)
