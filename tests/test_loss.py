"""`linear_cross_entropy` against PyTorch's own loss in float64."""

from unittest import mock

import fresh
import pytest
import torch
import torch.nn.functional as F
from torch.profiler import ProfilerActivity, profile
from torch.utils.checkpoint import checkpoint

import gemmsmith as gs
from gemmsmith import _inner, _loss_chunks, _run
from gemmsmith._loss_logits import _exponentials

pytestmark = pytest.mark.filterwarnings("error::gemmsmith.FusionWarning", "error::gemmsmith.RetraceWarning")

EVERYTHING = {"label_smoothing": 0.1, "softcap": 3.0, "z_loss": 0.01}
# Of a gradient's norm: a 16-bit one is rounded as logits, as a gradient of logits, and for each of two chunks.
TOLERANCE = {torch.float32: 1e-5, torch.bfloat16: 5e-3, torch.float16: 1e-3}


def eager(x, weight, target, bias=None, softcap=None, z_loss=0.0, ignore_index=-100, reduction="mean", **options):
    logits = F.linear(x, weight, bias).reshape(-1, len(weight))
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    if softcap is not None:
        logits = softcap * torch.tanh(logits / softcap)
    counted = target.flatten() != ignore_index
    loss = F.cross_entropy(logits, target.flatten().long(), ignore_index=ignore_index, reduction=reduction, **options)
    if z_loss:
        extra = z_loss * logits.logsumexp(-1).square() * counted
        loss = loss + {"none": extra, "sum": extra.sum(), "mean": extra.sum() / counted.sum()}[reduction]
    return loss.view(target.shape) if reduction == "none" else loss


def problem(machine, rows=(70,), vocabulary=203, hidden=24, dtype=torch.float32, size=2.0):
    """x, weight, target and bias. Every fifth row is ignored."""
    x = machine.randn(*rows, hidden, dtype=dtype)
    weight = machine.randn(vocabulary, hidden, dtype=dtype, scale=size * hidden**-0.5)
    target = torch.randint(vocabulary, rows, device=machine.device)
    target.view(-1)[1::5] = -100
    return x, weight, target, machine.randn(vocabulary, dtype=dtype)


def step(function, x, weight, target, bias=None, incoming=None, dtype=None, **options):
    """The loss, then the gradients."""
    x, weight, bias = (t if t is None else t.detach().to(dtype or t.dtype).requires_grad_() for t in (x, weight, bias))
    loss = function(x, weight, target, bias=bias, **options)
    incoming = torch.ones_like(loss) if incoming is None else incoming.to(loss)
    return loss.detach(), *torch.autograd.grad(loss, [t for t in (x, weight, bias) if t is not None], incoming)


def error(got, want):
    return float((got.double() - want).norm() / want.norm())


def check(x, weight, target, bias=None, incoming=None, function=gs.linear_cross_entropy, **options):
    loss, *gradients = step(function, x, weight, target, bias, incoming, **options)
    exact_loss, *exact = step(eager, x, weight, target, bias, incoming, torch.float64, **options)
    with torch.no_grad():
        evaluated = function(x, weight, target, bias=bias, **options)

    for found in (loss, evaluated):
        torch.testing.assert_close(found, exact_loss.float(), rtol=2e-5, atol=2e-5)
    for got, want, tensor in zip(gradients, exact, (x, weight, bias), strict=False):
        assert (got.dtype, got.shape) == (tensor.dtype, tensor.shape)
        assert error(got, want) < TOLERANCE[x.dtype]


def unwritten_memory_as_nan():
    new_empty = torch.Tensor.new_empty

    def poisoned(*args, **options):
        tensor = new_empty(*args, **options)
        return tensor.fill_(torch.nan) if tensor.is_floating_point() else tensor

    return mock.patch.object(torch.Tensor, "new_empty", poisoned)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("options", [{}, *({name: value} for name, value in EVERYTHING.items()), EVERYTHING], ids=str)
def test_loss_and_gradients_match_pytorch(plain, reduction, options):
    x, weight, target, bias = problem(plain, (3, 190))
    incoming = plain.randn(*(target.shape if reduction == "none" else ()), dtype=torch.float32)

    check(x, weight, target, bias, incoming, reduction=reduction, **options)


@pytest.mark.parametrize(
    ("dtype", "options"), [(torch.bfloat16, {}), (torch.float16, EVERYTHING)], ids=["bf16", "fp16"]
)
@pytest.mark.thorough(dtype=[torch.bfloat16])
def test_the_kernels_take_two_uneven_chunks_of_an_odd_vocabulary(card, dtype, options, request):
    if not options:  # with no GPU, only the fuller epilogues pass through NVRTC
        request.getfixturevalue("values_only")
    x, weight, target, bias = problem(card, (530,), 331, 64, dtype)

    with unwritten_memory_as_nan():
        check(x, weight, target, bias if options else None, torch.tensor(300.0), **options)


@pytest.mark.usefixtures("values_only")
@pytest.mark.thorough(machine=["hopper"])
def test_many_chunks_sum_the_weights_gradient_in_fp32(machine, monkeypatch):
    monkeypatch.setattr(_loss_chunks, "LOGITS_BYTES", 1)

    check(*problem(machine, (40 * 256,), 24, 8, torch.bfloat16)[:3])


@pytest.mark.parametrize("rows", [(), (1,), (2, 1, 3)], ids=str)
def test_any_leading_axes(plain, rows):
    check(*problem(plain, rows), reduction="none")


def test_views_narrow_targets_and_an_ignored_class(plain):
    x, weight, target, bias = problem(plain, (4, 20))

    check(x[:, :-1], weight.T.contiguous().T, target.clamp(min=7).int()[:, 1:], bias, ignore_index=7)


def test_a_class_masked_by_the_bias_gets_no_gradient(plain):
    x, weight, target, bias = problem(plain, dtype=torch.bfloat16)
    bias[-2], bias[-1] = -1e9, -torch.inf

    check(x, weight, target.clamp(max=200), bias)


@pytest.mark.parametrize("size", [10.0, 1e3, 1e5])
@pytest.mark.usefixtures("values_only")
def test_large_logits_give_better_gradients_than_eager(machine, size):
    inputs = problem(machine, (300,), dtype=torch.bfloat16, size=size)[:3]

    ours, theirs = step(gs.linear_cross_entropy, *inputs), step(eager, *inputs)

    for got, rival, want in zip(ours, theirs, step(eager, *inputs, dtype=torch.float64), strict=True):
        assert error(got, want) <= max(error(rival, want), 4e-3)


@pytest.mark.usefixtures("values_only")
def test_rows_of_any_loss_keep_their_own_gradients(hopper):
    x, weight, target, bias = problem(hopper, (300,), dtype=torch.bfloat16)
    x *= torch.logspace(-1, 2, 300, device=x.device, dtype=x.dtype)[:, None]
    bias[-1], target[target == 202] = -torch.inf, 0
    target[::2] = F.linear(x, weight, bias).argmax(-1)[::2]

    def with_bias(function):
        return lambda *args, **options: function(*args, **options | {"bias": bias.to(args[0].dtype)})

    loss, dx, dw = step(with_bias(gs.linear_cross_entropy), x, weight, target, reduction="sum")
    exact, exact_dx, exact_dw = step(with_bias(eager), x, weight, target, dtype=torch.float64, reduction="none")
    assert exact.max() > 300 and ((exact > 0) & (exact < 1e-8)).any()
    torch.testing.assert_close(loss, exact.sum().float())
    assert ((dx - exact_dx).norm(dim=1) <= 1e-2 * exact_dx.norm(dim=1) + 1e-12).all()
    assert error(dw, exact_dw) < TOLERANCE[x.dtype]


@pytest.mark.parametrize("wanted", [False, True])
@pytest.mark.usefixtures("values_only")
def test_the_second_try_at_exponentials_runs_only_if_wanted(hopper, wanted):
    x, weight, target, _ = problem(hopper, dtype=torch.bfloat16)
    stored, flag = x.new_full((70, 208), -1.0)[:, :203], torch.tensor(wanted, device=x.device)
    arguments = (hopper.randn(70, 1, dtype=torch.float32), target[:, None].int(), None, flag)

    _inner.run(_exponentials, *arguments, operands=(x, weight.T), outs=(stored, None, None), only_if=flag)

    assert ((stored >= 0) == wanted).all()


@pytest.mark.parametrize(("reduction", "incoming"), [("mean", 65536.0), ("sum", 0.01), ("none", 100.0)])
def test_fp16_gradients_neither_underflow_nor_overflow(plain, reduction, incoming):
    x, weight, target, _ = problem(plain, (2000,), 300, dtype=torch.float16)
    bias = torch.zeros_like(weight[:, 0])
    bias[200:] = -12  # probabilities of about 1e-8, which fp16 cannot hold
    inputs = (x, weight, target.clamp(max=199), bias, torch.full((2000,) if reduction == "none" else (), incoming))

    got = step(gs.linear_cross_entropy, *inputs, reduction=reduction)
    want = step(eager, *inputs, torch.float64, reduction=reduction)

    assert max(map(error, got, want)) < 1e-3
    assert incoming < 1 or error(got[2][200:], want[2][200:]) < 1e-2


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("rows", [0, 6])
def test_with_nothing_to_count_it_gives_what_pytorch_does(plain, reduction, rows):
    x, weight, target, bias = problem(plain, (rows,))
    inputs = (x, weight, target.fill_(-100), bias)

    want = step(eager, *inputs, reduction=reduction)

    torch.testing.assert_close(step(gs.linear_cross_entropy, *inputs, reduction=reduction), want, equal_nan=True)
    torch.testing.assert_close(gs.linear_cross_entropy(*inputs[:3], reduction=reduction), want[0], equal_nan=True)


@pytest.mark.parametrize("bad", [-1, 203, 2**32])
def test_a_bad_target_is_never_silent(plain, bad):
    x, weight, target, _ = problem(plain)
    target[3] = bad

    if target.is_cpu:
        with pytest.raises(IndexError, match=f"target {bad} is out of bounds"):
            gs.linear_cross_entropy(x, weight, target)
    else:
        loss, dx, dw = step(gs.linear_cross_entropy, x, weight, target)
        assert loss.isnan() and dx[3].isnan().all() and dw.isnan().any()
        assert gs.linear_cross_entropy(x, weight, target, reduction="none").isnan().nonzero().tolist() == [[3]]


@pytest.mark.parametrize(
    ("change", "kind", "cause"),
    [
        ({"x": [1.0]}, TypeError, "x must be a tensor"),
        ({"x": torch.ones(4, 9)}, ValueError, r"\[4, 9\] and weight is \[5, 8\]"),
        ({"x": torch.ones(4, 8).half()}, TypeError, "must agree"),
        ({"x": torch.ones(4, 8).double()}, TypeError, "float64"),
        ({"weight": torch.ones(8)}, ValueError, r"\[V, H\]"),
        ({"weight": torch.ones(0, 8)}, ValueError, "no rows"),
        ({"weight": torch.ones(5, 8).to_sparse()}, TypeError, "dense"),
        ({"target": torch.ones(4, 5)}, TypeError, "integers"),
        ({"target": torch.ones(4, 1, dtype=torch.int64)}, ValueError, r"must be \[4\]"),
        ({"target": torch.ones(4, dtype=torch.int64, device="meta")}, ValueError, "target is on meta"),
        ({"bias": torch.ones(4)}, ValueError, r"must be \[5\]"),
        ({"reduction": "avg"}, ValueError, "reduction='avg'"),
        ({"ignore_index": None}, TypeError, "ignore_index"),
        ({"label_smoothing": 1.5}, ValueError, "label_smoothing"),
        ({"softcap": 0}, ValueError, "softcap"),
        ({"softcap": torch.tensor(30.0)}, TypeError, "softcap"),
        ({"z_loss": float("nan")}, ValueError, "z_loss"),
    ],
)
def test_a_bad_argument_is_named(change, kind, cause):
    good = {"x": torch.ones(4, 8), "weight": torch.ones(5, 8), "target": torch.ones(4, dtype=torch.int64)}

    with pytest.raises(kind, match=cause):
        gs.linear_cross_entropy(**good | change)


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("trained", [0, 1, 2])
def test_a_frozen_tensor_costs_no_product(plain, monkeypatch, trained, reduction):
    x, weight, target, bias = problem(plain)
    want = step(eager, x, weight, target, bias, reduction=reduction)[1 + trained]
    leaf, products = (x, weight, bias)[trained].requires_grad_(), []
    monkeypatch.setattr(_loss_chunks, "matmul", lambda *a, **k: products.append(gs.matmul(*a, **k)))

    gs.linear_cross_entropy(x, weight, target, bias=bias, reduction=reduction).sum().backward()

    torch.testing.assert_close(leaf.grad, want)
    assert len(products) == (trained < 2)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_retained_graph_gives_the_same_gradients_again(plain, reduction):
    x, weight, target, _ = problem(plain)
    loss = 3 * gs.linear_cross_entropy(x, weight.requires_grad_(), target, reduction=reduction).sum()

    (first,) = torch.autograd.grad(loss, weight, retain_graph=True)
    kept = first.clone()
    first.zero_()

    assert kept.any() and torch.equal(torch.autograd.grad(loss, weight)[0], kept)
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()


def test_the_loss_may_be_changed_in_place(plain):
    x, weight, target, _ = problem(plain)
    want = step(eager, x, weight, target)[1] / 4

    loss = gs.linear_cross_entropy(x.requires_grad_(), weight, target)
    loss /= 4
    loss.backward()

    torch.testing.assert_close(x.grad, want)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_second_derivative_is_refused(plain, reduction):
    x, weight, target, _ = problem(plain)
    loss = gs.linear_cross_entropy(x.requires_grad_(), weight, target, reduction=reduction).sum()
    (dx,) = torch.autograd.grad(loss, x, create_graph=True)

    with pytest.raises(NotImplementedError, match="second derivative"):
        (loss + dx.square().sum()).backward()


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_autocast_rounds_the_operands_and_gradients_keep_their_dtypes(plain, reduction):
    x, weight, target, _ = problem(plain, dtype=torch.bfloat16)

    def mixed(*args, **options):
        with torch.autocast(plain.device.type, torch.bfloat16):
            return gs.linear_cross_entropy(*args, **options)

    loss, dx, dw = step(mixed, x, weight.float() * (1 + 2**-12), target, reduction=reduction)

    assert [loss.dtype, dx.dtype, dw.dtype] == [torch.float32, torch.bfloat16, torch.float32]
    torch.testing.assert_close(
        (loss, dx, dw.bfloat16()), step(gs.linear_cross_entropy, x, weight, target, reduction=reduction), rtol=0, atol=0
    )


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_and_inference_mode(plain, reentrant):
    x, weight, target, _ = problem(plain)
    loss, dx, _ = step(eager, x, weight, target)

    checkpoint(gs.linear_cross_entropy, x.requires_grad_(), weight, target, use_reentrant=reentrant).backward()
    with torch.inference_mode():
        inferred = gs.linear_cross_entropy(x, weight, target)

    torch.testing.assert_close((inferred, x.grad), (loss, dx))


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_it_compiles_once_for_any_number_of_rows(plain, reduction):
    torch.compiler.reset()
    compiled = torch.compile(gs.linear_cross_entropy, backend="aot_eager", fullgraph=True, dynamic=True)
    check(*problem(plain, (3, 30)), function=compiled, reduction=reduction, **EVERYTHING)

    with torch.compiler.set_stance("fail_on_recompile"):
        check(*problem(plain, (5, 111)), function=compiled, reduction=reduction, **EVERYTHING)


def test_an_eager_step_does_not_import_the_compiler():
    code = """
import sys, torch, gemmsmith as gs
gs.linear_cross_entropy(torch.ones(4, 8, requires_grad=True), torch.ones(5, 8), torch.arange(4)).backward()
assert "torch._dynamo" not in sys.modules
"""
    fresh.run(code)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_no_allocation_is_near_the_size_of_the_logits(reduction):
    x, weight, target = torch.randn(4096, 8).bfloat16(), torch.randn(500, 8).bfloat16(), torch.randint(500, (4096,))

    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as watched:
        step(gs.linear_cross_entropy, x, weight, target, reduction=reduction)

    logits_bytes = 4096 * 500 * 2
    assert logits_bytes / 20 < max(event.self_cpu_memory_usage for event in watched.events()) < logits_bytes / 3


@pytest.mark.usefixtures("values_only")
def test_logits_become_their_gradient_with_no_copy(machine):
    with mock.patch.object(_run, "copy_alike", wraps=_run.copy_alike) as copy:
        check(*problem(machine, dtype=torch.bfloat16))

    copy.assert_not_called()


@pytest.mark.usefixtures("real_card")
@pytest.mark.parametrize(("rows", "dtype"), [(8192, torch.bfloat16), (16384, torch.bfloat16), (8192, torch.float16)])
def test_llamas_head_takes_at_most_one_and_a_half_gib(rows, dtype):
    x = torch.randn(rows, 2048, dtype=dtype, device="cuda")
    weight = torch.randn(128256, 2048, dtype=dtype, device="cuda").mul_(0.02)
    target = torch.randint(128256, (rows,), device="cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()

    _, dx, _ = step(gs.linear_cross_entropy, x, weight, target, reduction="sum")

    assert torch.cuda.max_memory_allocated() - before - x.nbytes - weight.nbytes <= 1.5 * 2**30
    want = step(eager, x[-64:], weight, target[-64:], dtype=torch.float32, reduction="sum")[1]
    assert error(dx[-64:], want) < TOLERANCE[dtype]


def test_a_cuda_graph_follows_its_inputs(real_card):
    inputs, later = (problem(real_card, (530,), 331, 64, torch.bfloat16)[:3] for _ in range(2))
    want = step(gs.linear_cross_entropy, *later)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = step(gs.linear_cross_entropy, *inputs)

    for tensor, value in zip(inputs, later, strict=True):
        tensor.copy_(value)
    graph.replay()

    torch.testing.assert_close(got, want, rtol=0, atol=0)
