"""`grouped_matmul` under the rest of PyTorch, and with `explain`, tables and the tuner."""

import json

import paper
import pytest
import torch
from epilogues import swiglu
from gradient_checks import trainable
from grouped_checks import Each, check, offsets_of
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

import gemmsmith as gs
from gemmsmith import _inner, _timing
from gemmsmith._tables import audit, lookup
from gemmsmith._tuner import candidates, offline, trial
from gemmsmith.compat import inductor

pytestmark = pytest.mark.filterwarnings("error::gemmsmith.FusionWarning", "error::gemmsmith.RetraceWarning")
N, K = 48, 40
FP32 = torch.float32


def scaled_gate(acc, by_group, by_row):
    return swiglu(acc) * by_group + by_row


def layer(machine, sizes, spare=5, dtype=torch.bfloat16):
    """The arguments of a call, and its bias."""
    groups, total = len(sizes), sum(sizes) + spare
    shapes = (total, K), (groups, N, K), (groups, N), (groups, N // 2), (total, 1)
    a, weight, bias, by_group, by_row = (machine.randn(*shape, dtype=dtype, scale=0.5) for shape in shapes)
    a[sum(sizes) :] = by_row[sum(sizes) :] = torch.nan
    a, b, bias, by_group, by_row = trainable(a, weight.mT, bias, by_group, by_row)
    return (a, b, offsets_of(machine, sizes), scaled_gate, Each(by_group), by_row), bias


def call(a, b, offsets, epilogue, by_group, by_row, **options):
    return gs.grouped_matmul(a, b, offsets, epilogue, gs.per_group(by_group), by_row, **options)


def unmarked(run):
    return lambda *args, **options: run(*(getattr(arg, "tensor", arg) for arg in args), **options)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.thorough(training=[False])
def test_one_compiled_graph_serves_any_rows_and_groups(plain, fresh_compiler, training):
    counter = CompileCounterWithBackend("aot_eager")
    run = unmarked(torch.compile(call, backend=counter, fullgraph=True, dynamic=True))
    for sizes in ([9, 0, 30], [1, 70, 2], [4, 4, 0, 11, 3]):
        args, bias = layer(plain, sizes)
        if not training:
            for tensor in (*args[:2], bias, args[4].tensor, args[5]):
                tensor.requires_grad_(False)
        check(plain, *args, bias=bias, run=run, slack=2)
    assert counter.frame_count == 1


def test_bare_products_and_ragged_depth_compile(plain, fresh_compiler):
    run = torch.compile(gs.grouped_matmul, backend="aot_eager", fullgraph=True, dynamic=True)
    for sizes in ([9, 0, 30], [1, 70, 2, 5]):
        (a, b, offsets, *_), _ = layer(plain, sizes)
        check(plain, a, b, offsets, run=run)
        check(plain, *trainable(a.T, a[:, :16]), offsets, swiglu, run=run, slack=2)


def test_an_epilogue_is_not_left_to_the_compiler_which_would_let_spare_rows_through(plain, fresh_compiler):
    def running_sum(acc):
        return gs.matmul(acc + 1, acc.new_ones(N, N).triu())

    (a, b, offsets, *_), _ = layer(plain, [9, 0, 30])
    with pytest.raises(RuntimeError, match=r"torch\.compiler\.disable"):
        torch.compile(gs.grouped_matmul, backend="aot_eager")(a, b, offsets, running_sum)


def test_autocast_narrows_the_operands_and_gradients_keep_their_dtypes(plain):
    (a, b, offsets, *_), bias = layer(plain, [9, 0, 30], dtype=FP32)
    with torch.autocast(plain.device.type, torch.bfloat16):
        y = gs.grouped_matmul(a, b, offsets, swiglu, bias=bias)
    want = gs.grouped_matmul(a.bfloat16(), b.bfloat16(), offsets, swiglu, bias=bias)

    assert y.dtype == torch.bfloat16 and torch.equal(y, want)
    for pair in zip(*(torch.autograd.grad(one.sum(), (a, b, bias)) for one in (y, want)), strict=True):
        assert pair[0].dtype == FP32 and torch.equal(*pair)


def test_checkpointing_and_inference_mode(plain):
    args, bias = layer(plain, [9, 0, 30])
    run = unmarked(lambda *args, **options: checkpoint(call, *args, use_reentrant=False, **options))
    (y,), _ = check(plain, *args, bias=bias, run=run, slack=2)
    with torch.inference_mode():
        assert torch.equal(y, unmarked(call)(*args[:2], args[2].clone(), *args[3:], bias=bias))


def test_the_backward_refuses_offsets_that_were_changed(plain):
    args, bias = layer(plain, [9, 0, 30])
    y = unmarked(call)(*args, bias=bias)
    args[2].sub_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.thorough
def test_a_rows_bits_do_not_depend_on_the_other_rows(machine):
    a, b = machine.randn(700, 520), machine.randn(3, 520, 96, scale=0.05)

    def run(a, sizes):
        options = {"out_dtype": FP32, "backend": machine.backend}
        return gs.grouped_matmul(a, b, offsets_of(machine, sizes), lambda acc: (acc, acc.logsumexp(-1)), **options)

    with gs.batch_invariant():
        many, few = run(a, [300, 133, 267]), run(a[400:403], [0, 3, 0])

    assert all(torch.equal(whole[400:403], part) for whole, part in zip(many, few, strict=True))


@pytest.fixture
def card(monkeypatch):
    monkeypatch.setattr(candidates, "MOST", {"hopper": 3, "triton": 3})
    monkeypatch.setattr(offline, "device_for", lambda _: torch.device("cpu"))
    with paper.as_h100() as made:
        made.device, made.randn = torch.device("cpu"), lambda *shape, dtype, scale: torch.randn(shape).to(dtype)
        made.microseconds = lambda config: 100 + 5000 / config["block_n"]
        yield made


def test_explain_covers_the_backward(card):
    args, bias = layer(card, [90, 0, 30])
    report = gs.explain(gs.grouped_matmul, *args[:4], gs.per_group(args[4].tensor), args[5], bias=bias)
    unmarked(call)(*args, bias=bias).sum().backward()

    assert "M=125, N=48, K=40, with M cut into 3 groups" in str(report) and "from a copy" not in str(report)
    assert len(report.kernels) == len(card.launched) == 6


@pytest.mark.parametrize("backend", ["hopper", "triton"])
def test_a_training_step_is_recorded_tuned_saved_and_served(card, tmp_path, backend):
    args, bias = layer(card, [90, 0, 30])

    def step():
        unmarked(call)(*args, bias=bias, backend=backend).backward(torch.ones(125, N // 2, dtype=bias.dtype))

    with gs.record() as workload:
        step()
    workload.save(tmp_path / "calls.json")
    gs.tune(tmp_path / "calls.json", progress=False).save(tmp_path / "table.json")
    card.launched.clear()
    with gs.use_table(tmp_path / "table.json") as table:
        step()

    ops = ["ragged_rows", "pointwise", "ragged_depth", "ragged_depth", "ragged_rows", "ragged_depth"]
    assert [entry.key.op for entry in table] == ops
    for entry, launched in zip(table, card.launched, strict=True):
        assert dict(entry.configs[0].fields).items() <= launched.items()
    assert all(config.get("split_k", 1) == 1 for race in card.races for config in race)
    assert not any(finding.faults or finding.skipped for finding in audit.audit(table, paper.H100))
    with pytest.warns(UserWarning):
        assert inductor.export_table(table) == {}


def test_the_tuner_deals_out_every_row_and_gathers_real_ones(card, monkeypatch, tmp_path):
    (a, b, offsets, *_), _ = layer(card, [90, 0, 30])
    seen, sources = [], torch.zeros(400, dtype=torch.int32)
    monkeypatch.setattr(trial.Trial, "agrees", lambda self, _: seen.append(self.exact) or True)
    with gs.record() as workload, torch.no_grad():
        gs.grouped_matmul(a, b, offsets, torch.exp)
        _inner.run(swiglu, operands=(a, b, offsets, sources))
    workload.save(tmp_path / "calls.json")

    table = gs.tune(tmp_path / "calls.json", progress=False)

    assert [(entry.key.op, entry.key.m[0]) for entry in table] == [("ragged_rows", 125), ("gathered_rows", 400)]
    assert torch.equal(seen[0].operands[2], *seen[0].inputs) and seen[0].operands[2][-1] == 125
    *_, ends, sources = seen[-1].operands
    assert ends[-1] == 400 and (ends.diff() > 80).all()
    assert 0 <= sources.min() < 20 and 100 < sources.max() < 125


@pytest.mark.parametrize("capturing", [False, True])
def test_tuned_races_both_steps_of_a_sum_over_rows(card, monkeypatch, capturing):
    (a, b, offsets, *_), _ = layer(card, [90, 0, 30])
    monkeypatch.setattr(_timing, "is_capturing", lambda _: capturing)
    with torch.no_grad():
        gs.grouped_matmul(a, b, offsets, lambda acc: acc.sum(0), tuned=True)

    assert {config["product"] for race in card.races for config in race} == (set() if capturing else {True, False})
    assert [config["product"] for config in card.launched[-2:]] == [True, False]


def test_an_entry_written_by_hand_serves_only_its_op(card, tmp_path):
    a, b, offsets = torch.ones(125, K).bfloat16(), torch.ones(3, K, N).bfloat16(), torch.tensor([1, 2, 3])
    operands, config = [{"dtype": "bfloat16", "strides": [None] * 3}] * 2, {"block_m": 128, "block_n": 192}
    entry = {"op": "ragged_rows", "batch": [3], "m": [1, 999], "n": N, "k": K, "operands": operands}

    def table(*entries):
        fields = {"format": "gemmsmith table", "version": 1, "entries": [e | {"configs": [config]} for e in entries]}
        (tmp_path / "table.json").write_text(json.dumps(fields))
        return gs.Table.load(tmp_path / "table.json")

    with gs.use_table(table(entry)):
        assert config.items() <= gs.explain(gs.grouped_matmul, a, b, offsets, swiglu).kernels[0].config.items()
        assert gs.explain(gs.matmul, a, b).chosen_by == "heuristic"
    each = table(*(entry | {"op": op} for op in ("ragged_rows", "gathered_rows", "ragged_depth")))
    assert not any(finding.faults or finding.skipped for finding in audit.audit(each, paper.H100))
    with pytest.raises(gs.TableError, match="the number of groups"):
        table(entry | {"batch": []})


def test_a_choice_made_while_another_thread_used_a_table_is_not_kept(card, monkeypatch):
    x, fitting, looked_up = torch.ones(8, K).bfloat16(), lookup.fitting, []

    def interrupted(*arguments):
        if not looked_up:
            with gs.use_table(gs.Table()):
                pass
        looked_up.append(arguments)
        return fitting(*arguments)

    monkeypatch.setattr(lookup, "fitting", interrupted)
    for _ in range(3):
        gs.linear(x, x)

    assert len(looked_up) == 2
