"""Inside `gs.batch_invariant()`, a row has the same bits whatever other rows the call has."""

import contextlib
import json
import threading

import pytest
import torch
import torch.nn.functional as F
from epilogues import swiglu
from harness import assert_close
from pointwise_cases import CASES
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._pytree import tree_leaves

import gemmsmith as gs
from gemmsmith._backends.hopper import nvrtc
from gemmsmith._cli import main

pytestmark = pytest.mark.filterwarnings("ignore::gemmsmith.FusionWarning")


def batches(machine):
    """A row count, and slices of it that start and end in awkward places."""
    few = [slice(0, 1), slice(69, 70), slice(61, 68), slice(3, 67)]
    if machine.device.type == "cuda":
        return 4096, [*few, slice(4095, 4096), slice(100, 116), slice(1001, 1257), slice(7, 1030)]
    return 140, few


def assert_invariant(call, by_row, parts):
    """`call` takes the tensors of `by_row`, and returns tensors that have their rows."""
    with gs.batch_invariant():
        whole = tree_leaves(call(*by_row))
        for part in parts:
            for got, want in zip(tree_leaves(call(*(t[part].clone() for t in by_row))), whole, strict=True):
                assert torch.equal(got, want[part]), part


def norm_sums(acc, r):
    h = acc + r
    return h, h.square().sum(-1), h.logsumexp(-1), h.unflatten(-1, (-1, 8)).mean(-1)


# In fp32, which hides no difference in rounding.
FUSED = {"plain": lambda acc, r: acc, "swiglu": lambda acc, r: swiglu(acc + r), "reductions": norm_sums}
TAILS = {
    "softmax": lambda acc, r: acc.softmax(-1),
    "layer_norm": lambda acc, r: F.gelu(F.layer_norm(acc + r, acc.shape[-1:])),
    "variance": lambda acc, r: (*torch.var_mean(acc, -1), F.normalize(acc, dim=-1)),
    "cumsum": lambda acc, r: (acc.cumsum(-1), (1 + acc / 100).cumprod(-1)),
    "product": lambda acc, r: (acc @ torch.ones_like(acc[0]), F.linear(acc, acc.new_ones(5, acc.shape[1]).cumsum(1))),
    "head": lambda acc, r: acc + r.log_softmax(-1).sigmoid(),
}


def check_epilogue(machine, epilogue, n, k, dtype=torch.bfloat16):
    rows, parts = batches(machine)
    (x, w), r = machine.operands(rows, n, k, dtype), machine.randn(rows, n, dtype=torch.float32)
    assert_invariant(lambda x, r: machine.linear(x, w, epilogue, r, out_dtype=torch.float32), (x, r), parts)
    with gs.batch_invariant():
        got = machine.linear(x, w, epilogue, r, out_dtype=torch.float32)
    for one, want in zip(*map(tree_leaves, (got, epilogue(x.double() @ w.double().T, r.double()))), strict=True):
        assert_close(one, want)


@pytest.mark.parametrize("name", FUSED)
@pytest.mark.usefixtures("values_only")
def test_a_row_has_the_same_bits_in_any_batch(machine, name):
    check_epilogue(machine, FUSED[name], 304, 520)


@pytest.mark.parametrize("name", FUSED)
@pytest.mark.parametrize("shape", [(4096, 4096), (16, 7168), (512, 16384), (128256, 256)], ids=str)
def test_at_sizes_that_invite_a_split_sum(real_card, name, shape):
    rows, parts = batches(real_card)
    (x, w), r = real_card.operands(rows, *shape), real_card.randn(rows, shape[0], dtype=torch.float32)
    assert_invariant(lambda x, r: real_card.linear(x, w, FUSED[name], r, out_dtype=torch.float32), (x, r), parts)


@pytest.mark.parametrize("name", TAILS)
def test_what_is_left_to_pytorch(plain, name):
    check_epilogue(plain, TAILS[name], 333, 40, torch.float32)


@pytest.mark.usefixtures("values_only")
def test_a_tail_after_a_kernel(card):
    check_epilogue(card, lambda acc, r: (acc + r.sort(-1)[0].sigmoid()).cumsum(-1).sigmoid(), 56, 64)


@pytest.mark.parametrize(("n", "k"), [(1, 2051), (33, 2051), (40001, 8)])
def test_many_threads_on_the_cpu(n, k):
    x, w = torch.randn(70, k), torch.randn(n, k)
    torch.set_num_threads(5)
    try:
        assert_invariant(lambda x: gs.linear(x, w, lambda acc: (F.silu(acc), acc.sum(-1))), (x,), [slice(69, 70)])
    finally:
        torch.set_num_threads(1)


def test_every_pointwise_op_on_the_cpu():
    """PyTorch computes the elements past a tensor's last whole vector with other code."""
    x, w = torch.zeros(8, 1), torch.zeros(15, 1)
    for case in (case for case in CASES if not case.exact):
        inputs = case.inputs((8, 15))

        def call(rows, function=case.function, inputs=inputs):
            given = [t[rows] if t.ndim else t for t in inputs]
            return gs.linear(x[rows], w, lambda _, *args: function(*args), *given).double().nan_to_num(12345)

        with gs.batch_invariant():
            alone = torch.cat([call(slice(row, row + 1)) for row in range(8)])
            assert torch.equal(call(slice(None)), alone), case.name


def test_batched_and_summed_products(plain):
    a, b = plain.randn(9, 5, 301, dtype=torch.float32), plain.randn(9, 301, 3, dtype=torch.float32)
    parts = [slice(0, 1), slice(3, 8)]
    assert_invariant(plain.matmul, (a, b), parts)
    assert_invariant(lambda a: gs.mm_plus_mm(a, b[0], a, b[1], backend=plain.backend), (a,), parts)
    with gs.batch_invariant():
        assert torch.equal(plain.matmul(a[2, 3], b[0]), plain.matmul(a, b[0])[2, 3])
        plain.check(gs.matmul, a[:, None], b[:2])
        plain.check(gs.matmul, a[:0], b[0])


def gated(acc, scale):
    return swiglu(acc * scale)


@pytest.mark.usefixtures("values_only")
def test_a_rows_gradient_follows_the_mode_of_the_forward(machine):
    rows, parts = batches(machine)
    dtype = torch.float32 if machine.backend == "torch" else torch.bfloat16
    (x, w), seed = machine.operands(rows, 304, 72, dtype), machine.randn(rows, 152, dtype=dtype)
    scale = machine.randn(304, dtype=dtype).requires_grad_()

    def gradient(part):
        rows = x[part].mT.contiguous().mT.requires_grad_()
        with gs.batch_invariant():
            y = machine.linear(rows, w, gated, scale)
        return torch.autograd.grad(y, rows, seed[part])[0]

    whole = gradient(slice(None))
    for part in parts[1:3]:
        assert torch.equal(gradient(part), whole[part])


def test_the_loss_of_a_row_and_its_gradient(device):
    dtype, rows = (torch.bfloat16, 4096) if device.type == "cuda" else (torch.float32, 300)
    x, w = torch.randn(rows, 264, dtype=dtype, device=device), torch.randn(1003, 264, dtype=dtype, device=device) / 16
    target, seed = torch.randint(1003, (rows,), device=device), torch.rand(rows, device=device)

    def step(part):
        rows = x[part].clone().requires_grad_()
        with gs.batch_invariant():
            losses = gs.linear_cross_entropy(rows, w, target[part], reduction="none", label_smoothing=0.1, softcap=5.0)
        return losses, torch.autograd.grad(losses, rows, seed[part])[0]

    whole = step(slice(None))
    for part in (slice(299, 300), slice(250, 257)):
        assert all(torch.equal(got, want[part]) for got, want in zip(step(part), whole, strict=True))


class Probe:
    """A product whose bits show the mode that it ran in."""

    def __init__(self):
        self.x, self.w = torch.randn(3, 1500), torch.randn(40, 1500)
        self.results = {on: gs.linear(self.x, self.w, batch_invariant=on) for on in (False, True)}
        assert not torch.equal(*self.results.values())

    def is_on(self, run=gs.linear):
        y = run(self.x, self.w)
        (on,) = (on for on, result in self.results.items() if torch.equal(y, result))
        return on


def test_the_mode_nests_and_ends_with_its_block():
    probe = Probe()
    with gs.batch_invariant():
        with gs.batch_invariant():
            assert probe.is_on()
        assert probe.is_on()
        assert not probe.is_on(lambda x, w: gs.linear(x, w, batch_invariant=False))
    with pytest.raises(KeyError), gs.batch_invariant():
        raise KeyError
    assert not probe.is_on()
    assert probe.is_on(gs.batch_invariant()(gs.linear))
    with pytest.raises(TypeError, match="batch_invariant must be True or False"):
        gs.linear(probe.x, probe.w, batch_invariant=1)


def test_each_thread_has_its_own_mode():
    probe, seen = Probe(), []
    compiled = torch.compile(lambda x, w: gs.linear(x, w), backend="eager", fullgraph=True)
    with gs.batch_invariant():
        assert probe.is_on(compiled)
        other = threading.Thread(target=lambda: seen.extend([probe.is_on(), probe.is_on(compiled)]))
        other.start()
        other.join()
        assert probe.is_on(compiled)
    assert seen == [False, False]


def test_a_compiled_graph_serves_only_its_own_mode():
    probe, counter = Probe(), CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(lambda x, w: gs.linear(x, w), backend=counter, fullgraph=True)
    for on in (False, True, False, True):
        with gs.batch_invariant() if on else contextlib.nullcontext():
            assert probe.is_on(compiled) == on
    assert counter.frame_count == 2


def test_the_mode_can_be_entered_inside_a_compiled_function():
    def inside(x, w):
        with gs.batch_invariant():
            return gs.linear(x, w)

    probe = Probe()
    assert probe.is_on(torch.compile(inside, backend="aot_eager", fullgraph=True))
    assert not probe.is_on()


def test_a_compiled_backward_follows_the_mode_of_its_forward():
    def step(x, w, target):
        return gs.linear_cross_entropy(gs.linear(x, w, swiglu), w[:, :300], target, reduction="none")

    x, w, target = torch.randn(70, 304), torch.randn(600, 304) / 17, torch.randint(600, (70,))
    compiled = torch.compile(step, backend="aot_eager", fullgraph=True)

    def gradient(function, rows):
        leaf = x[rows].clone().requires_grad_()
        with gs.batch_invariant():
            losses = function(leaf, w, target[rows])
        return torch.autograd.grad(losses.sum(), leaf)[0]

    assert torch.equal(gradient(compiled, slice(0, 3)), gradient(step, slice(None))[:3])


def test_explain_reports_the_mode():
    x = torch.empty(8, 64, dtype=torch.bfloat16, device="meta")
    with gs.batch_invariant():
        assert "batch-invariant" in str(gs.explain(gs.linear, x, x, target="a100", backend="torch"))
    assert "batch-invariant" not in str(gs.explain(gs.linear, x, x, target="a100", backend="torch"))


def test_bench_times_the_mode_beside_the_default(tmp_path, capsys):
    path = tmp_path / "results.json"

    assert main(["bench", "7x64x64", "-e", "swiglu", "--no-compile", "--batch-invariant", "--json", str(path)]) == 0

    times = json.loads(path.read_text())["cases"][0]["microseconds"]
    assert f"takes {times['batch-invariant'] / times['gemmsmith']:.2f} times the default's" in capsys.readouterr().out


def hopper_configs(n, epilogue, captures, **options):
    """Each kernel's config, for one row and for several."""
    for m in (1, 7, 4096):
        x, w = (torch.empty(rows, 64, dtype=torch.bfloat16, device="meta") for rows in (m, n))
        report = gs.explain(gs.linear, x, w, epilogue, *captures(m), batch_invariant=True, **options)
        yield [kernel.config for kernel in report.kernels]


def test_a_backward_sums_a_row_in_the_same_tiles_when_it_is_alone(monkeypatch):
    monkeypatch.setattr(nvrtc, "version", lambda: None)

    def captures(m):
        return torch.empty(m, 1, device="meta", requires_grad=True), torch.empty(m, 2048, device="meta")

    found = hopper_configs(2048, lambda acc, scale, r: F.gelu(acc + r) * scale, captures)

    assert len({configs[1]["block_n"] for configs in found}) == 1


@pytest.mark.parametrize("stages", [9, 16])
def test_so_does_a_product_whose_stages_leave_little_room(monkeypatch, stages):
    monkeypatch.setattr(nvrtc, "version", lambda: None)

    def captures(m):
        return [torch.empty(m, 8192, device="meta") for _ in range(3)]

    found = hopper_configs(8192, lambda acc, *r: (acc + sum(r)).sum(-1), captures, config={"stages": stages})

    assert len({configs[0]["block_n"] for configs in found}) == 1


@pytest.mark.usefixtures("values_only")
def test_a_pinned_split_has_the_same_shares_with_or_without_clusters(hopper):
    x, w = hopper.operands(7, 32, 512)
    configs = [{"block_m": 64, "block_n": 16, "split_k": 4, "cluster_m": 1, "cluster_n": size} for size in (1, 2)]

    results = [hopper.linear(x, w, config=c, out_dtype=torch.float32, batch_invariant=True) for c in configs]

    assert torch.equal(*results)
