"""Epilogues of hundreds of ops work, and one past the limit is refused."""

import paper
import pytest
import torch
from harness import Machine, assert_close

import gemmsmith as gs
from gemmsmith._epilogue.builder import MAX_NODES
from gemmsmith._epilogue.plan import MAX_CHAINED

pytestmark = pytest.mark.filterwarnings("error::gemmsmith.FusionWarning")


def five_hundred_ops(acc, shift):
    """No step damps the ones before it, so each shows in the result."""
    for step in range(100):
        acc = (acc + acc.clamp(-1, 1) * 0.01) * (0.99 + step * 1e-4) - shift
    return acc


def assert_trains(function, machine):
    """In fp32, since rounding what is saved would move values across the clamp's corners."""
    inputs = [*machine.operands(20, 32, 16), machine.randn(32, dtype=torch.float32, scale=0.01)]
    x, w, shift = exact = [t.double().requires_grad_() for t in inputs]
    got = function(*(t.requires_grad_() for t in inputs))
    want = five_hundred_ops(x @ w.T, shift)

    assert_close(got, want.detach())
    for one, other in zip(torch.autograd.grad(got.sum(), inputs), torch.autograd.grad(want.sum(), exact), strict=True):
        assert (one - other).norm() < 2**-7 * other.norm()


@pytest.mark.parametrize("backend", ["hopper", "triton"])
def test_a_kernel_holds_500_ops(backend, values_only):
    """So long a kernel may spill a few registers, which `Machine.check` forbids."""
    with Machine(backend) as machine:
        (x, w), shift = machine.operands(20, 32, 16), machine.randn(32, scale=0.01)
        got = machine.linear(x, w, five_hundred_ops, shift)

    assert_close(got, five_hundred_ops(x.double() @ w.double().T, shift.double()))


@pytest.mark.thorough(machine=["hopper"])
def test_500_ops_have_gradients(machine, values_only):
    if machine.backend != "torch" and machine.device.type == "cuda":
        pytest.skip("its backward takes minutes to compile")
    assert_trains(lambda x, w, b: machine.linear(x, w, five_hundred_ops, b, out_dtype=torch.float32), machine)


@pytest.mark.thorough
def test_500_ops_train_under_torch_compile(fresh_compiler):
    def layer(x, w, shift):
        return gs.linear(x, w, five_hundred_ops, shift, out_dtype=torch.float32, backend="torch")

    assert_trains(torch.compile(layer, fullgraph=True, backend="aot_eager"), Machine("torch"))


def chained(acc):
    for _ in range(125):
        acc = acc - acc.amax(-1, keepdim=True) * 0.01 + 0.02
    return acc


def test_a_long_chain_of_reductions_ends_in_pytorch(plain):
    x, w = plain.operands(20, 32, 16)

    with pytest.warns(gs.FusionWarning, match=f"a chain of {MAX_CHAINED} other reductions"):
        assert_close(plain.linear(x, w, chained), chained(x.double() @ w.double().T))


def test_a_kernel_holds_only_the_start_of_a_long_chain():
    x, w = (torch.empty(rows, 16, dtype=torch.bfloat16, device="meta") for rows in (20, 32))

    with paper.without_compilers():
        (kernel,) = gs.explain(gs.linear, x, w, chained, target="h100", backend="hopper").kernels

    assert 0 < kernel.source.count(".finish(thread);") <= MAX_CHAINED


def sines(count):
    def epilogue(acc):
        for _ in range(count):
            acc = acc.sin()
        return acc

    return epilogue


def test_the_limit_holds_for_what_the_user_wrote_and_not_for_its_backward():
    x, w = torch.ones(2, 1, requires_grad=True), torch.ones(2, 1)
    with pytest.raises(gs.EpilogueError, match=f"more than {MAX_NODES} operations"):
        gs.linear(x, w, sines(MAX_NODES + 1))

    with pytest.warns(gs.FusionWarning, match="backward cannot be traced"):
        y = gs.linear(x, w, sines(MAX_NODES - 1))

    want = sines(MAX_NODES - 1)(x @ w.T)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x), torch.autograd.grad(want.sum(), x))
