"""Products of quantized operands: which path they take, and that each gives the product of the dequantized values."""

import gc
import math
import re
import weakref

import grouped_checks
import pytest
import test_fusion
import test_reductions
import torch
import torch.nn.functional as F
from epilogues import swiglu
from harness import ON_HOPPER
from hypothesis import given, settings
from hypothesis import strategies as st
from paper import without_compilers
from quantized_checks import (
    BF16,
    FP16,
    FP32,
    NAMED,
    act_order,
    assert_near,
    check,
    exact,
    not_on_triton,
    operand,
    operands,
    weight,
)

import gemmsmith as gs

pytestmark = [pytest.mark.filterwarnings("error::gemmsmith.FusionWarning"), pytest.mark.usefixtures("values_only")]

E8M0, E4M3 = torch.float8_e8m0fnu, torch.float8_e4m3fn
CUSTOM = [
    gs.Format("e5m2"),
    gs.Format("e5m2", (1, 128), BF16),
    gs.Format("e4m3", (128, 128), E8M0),
    gs.Format("e4m3", (8, -1), E8M0),
    gs.Format("e4m3", (-1, 64), FP16),
    gs.Format("int8", (1, -1), None, "int"),
    gs.Format("int8", (-1, -1), FP32, "int"),
    gs.Format("int8", (1, 32), FP32, "float"),
    gs.Format("int4", (1, -1)),
    gs.Format("int4", (1, 64), FP16, "float"),
    gs.Format("int4", (4, 32), None, "int"),
    gs.Format("int4", (1, 48), None),
    gs.Format("e2m1", (1, -1), E4M3),
    gs.Format("e2m1", (16, 16), E4M3),
]
WEIGHT_ONLY = [(None, name) for name in ("int4", "nvfp4", "mxfp4", "int8", "fp8_128x128")]
DIRECT = [*WEIGHT_ONLY, ("int8", "int8"), ("fp8", "fp8"), ("fp8_1x128", "fp8_128x128")]
PAIRS = [*DIRECT, ("nvfp4", "nvfp4")]
FEW = [(None, "int4"), ("fp8", "fp8"), ("fp8_1x128", "fp8_128x128"), ("nvfp4", "nvfp4")]

weights = st.sampled_from([*NAMED, *CUSTOM])
eight_bit = st.sampled_from([*NAMED[:5], *CUSTOM[:4]])
pairs = st.tuples(st.none() | weights, weights) | st.tuples(eight_bit, eight_bit)
depths = st.sampled_from([256, 1, 16, 33, 128, 200])
widths = st.sampled_from([144, 1, 2, 32, 130])


def each(cases):
    return pytest.mark.parametrize("formats", cases, ids=lambda pair: f"{pair[0]}-{pair[1]}")


def check_experts(machine, x, w, sizes, epilogue=None, bias=None):
    offsets = grouped_checks.offsets_of(machine, sizes)
    wide = exact(x).requires_grad_(x.requires_grad)
    (want,) = grouped_checks.expected(wide, exact(w).mT, offsets, epilogue, bias=bias)
    got = gs.grouped_matmul(x, w.mT, offsets, epilogue, bias=bias, backend=machine.backend)
    assert_near(got, want, x.dtype)
    assert not got[sum(sizes) :].any()
    if x.requires_grad:
        seed = torch.randn_like(got)
        assert_near(torch.autograd.grad(got, x, seed)[0], torch.autograd.grad(want, wide, seed.double())[0], x.dtype, 2)


def check_list(machine, given, epilogue=None, **options):
    xs, ws = zip(*given, strict=True)
    got = gs.grouped_matmul(xs, [w.T for w in ws], None, epilogue, backend=machine.backend, **options)
    for mine, x, w in zip(got, xs, ws, strict=True):
        assert_near(mine, (epilogue or torch.clone)(exact(x) @ exact(w).T), x.dtype)
    return got


@settings(max_examples=250 if ON_HOPPER else 100)
@given(
    pairs,
    st.sampled_from([(7,), (), (0,), (1,), (130,), (2, 5), (2, 128)]),
    widths,
    depths,
    st.sampled_from([BF16, FP16, FP32]),
    st.booleans(),
)
def test_any_two_formats_meet(decoder, formats, rows, n, k, dtype, has_bias):
    x, w = operand(decoder, formats[0], *rows, k, dtype=dtype), weight(decoder, formats[1], n, k, dtype=dtype)

    assert check(decoder, (x, w), bias=decoder.randn(n, dtype=dtype) if has_bias else None).dtype == dtype


@settings(max_examples=80)
@given(pairs, st.sampled_from([[9, 0, 30], [0, 0, 0], [1], [140, 3]]), st.integers(0, 3), widths, depths)
def test_any_two_formats_meet_in_ragged_rows(decoder, formats, sizes, spare, n, k):
    x, w = operand(decoder, formats[0], sum(sizes) + spare, k), weight(decoder, formats[1], len(sizes), n, k)

    check_experts(decoder, x, w, sizes)


@settings(max_examples=60)
@given(
    pairs,
    st.sampled_from([((3,), (3,)), ((), (2,)), ((2, 1), (3,)), ((2,), (1,)), ((), (1, 1))]),
    st.booleans(),
    st.booleans(),
)
def test_batches_broadcast_and_either_side_may_lie_across_its_blocks(decoder, formats, batches, a_across, b_across):
    a = operand(decoder, formats[0], *batches[0], *((160, 9) if a_across else (9, 160)))
    b = operand(decoder, formats[1], *batches[1], *((160, 20) if b_across else (20, 160)), scale=0.1)

    check(decoder, (a.mT if a_across else a, b if b_across else b.mT), op=gs.matmul)


@settings(max_examples=40)
@given(
    st.lists(
        st.tuples(pairs | st.just((None, None)), st.sampled_from([5, 0, 1]), widths, depths), min_size=1, max_size=4
    )
)
def test_members_of_a_list_may_differ_in_format(decoder, members):
    check_list(decoder, [operands(decoder, *member) for member in members], F.relu)


TABLE = {name: (test_fusion.M, epilogue, shapes) for name, (epilogue, *shapes) in test_fusion.FUSED.items()}
TABLE |= {
    f"reduction: {name}": (test_reductions.M, epilogue, shapes)
    for name, (epilogue, _, *shapes) in test_reductions.FUSED.items()
}
ON_KERNELS = ["all captures", "interleaved gate, saved", "rope", "uneven split", "heads first"]
ON_KERNELS += [f"reduction: {name}" for name in ("residual and scale", "column mean", "gate in blocks", "4 rows")]


def check_fuses(machine, formats, name):
    m, epilogue, shapes = TABLE[name]
    x = operand(machine, formats[0], m, 256, dtype=FP16, scale=0.4)  # exp must not overflow
    w = weight(machine, formats[1], test_fusion.N, 256, dtype=FP16)
    check(machine, (x, w), epilogue, *(machine.randn(*shape, dtype=FP16) for shape in shapes), slack=4)


@pytest.mark.parametrize("name", TABLE)
def test_what_fuses_after_a_dense_product_fuses_after_scales(decoder, name):
    check_fuses(decoder, ("int8", "int8"), name)


@each(FEW[:2])
@pytest.mark.parametrize("name", ON_KERNELS)
@pytest.mark.thorough
def test_kernels_of_codes_run_each_kind_of_epilogue(card, formats, name):
    check_fuses(card, formats, name)


def test_the_loss_takes_a_quantized_head(plain):
    x, w = operands(plain, (None, "int4"), 9, 40, 128)
    target, wide = torch.arange(9, device=plain.device), exact(x).requires_grad_()

    gs.linear_cross_entropy(x.requires_grad_(), w, target, reduction="none").sum().backward()

    F.cross_entropy(wide @ exact(w).T, target, reduction="sum").backward()
    assert_near(x.grad, wide.grad, slack=2)


def test_other_operands_are_widened(plain):
    (x, w), (y, v) = operands(plain, ("int8", "int4"), 9, 40, 128), operands(plain, (None, "fp8"), 9, 40, 32)
    offsets = grouped_checks.offsets_of(plain, [50, 0, 70])

    check(plain, (x, w.T, y, v.T), op=gs.mm_plus_mm)
    check(plain, (x, exact(w).to(BF16)))
    check(plain, (x, w[3]))
    check(plain, (x.view(-1), operand(plain, "int8", 9 * 128, scale=0.03)))
    got = gs.grouped_matmul(x, w.T, offsets, backend=plain.backend)
    assert_near(got, *grouped_checks.expected(exact(x), exact(w).T, offsets))


@each(PAIRS)
@pytest.mark.thorough(formats=[pair for pair in PAIRS if pair not in FEW])
def test_kernels_take_a_gate_with_a_bias_and_give_gradients(machine, formats):
    x, w = operands(machine, (None, formats[1]), 70, 256, 384)
    x = gs.quantize(x.requires_grad_(), formats[0]) if formats[0] else x.requires_grad_()

    check(machine, (x, w), swiglu, bias=machine.randn(256).requires_grad_(), slack=1.5)


@each(PAIRS)
@pytest.mark.thorough
@not_on_triton
def test_one_row_and_a_two_class_head_work_forward_and_backward(machine, formats):
    for m, n, k in ((1, 48, 256), (7, 2, 200)):
        x, w = operands(machine, formats, m, n, k)
        check(machine, (x.requires_grad_(), w))


@each(PAIRS)
@pytest.mark.thorough(formats=[pair for pair in PAIRS if pair not in FEW[:2]])
def test_experts_keep_their_own_scales_and_spare_rows_stay_zero(machine, formats):
    x, w = operand(machine, None, 64, 256), weight(machine, None, 3, 128, 256)
    x[39:], w[2] = math.nan, w[2] * 3
    x, w = gs.quantize(x, formats[0]) if formats[0] else x, gs.quantize(w, formats[1])

    check_experts(machine, x, w, [9, 0, 30])


@each(FEW)
@pytest.mark.thorough
@not_on_triton
def test_experts_take_a_gate_and_give_gradients(machine, formats):
    x, w = operand(machine, formats[0], 45, 256), weight(machine, formats[1], 3, 256, 256)

    check_experts(machine, x.requires_grad_(), w, [9, 0, 30], swiglu, machine.randn(3, 256))


def test_a_reduction_across_ragged_rows_sees_the_scaled_product(card):
    x, w = operand(card, "fp8", 45, 128), weight(card, "fp8", 3, 32, 128)
    offsets = grouped_checks.offsets_of(card, [9, 0, 30])

    got = gs.grouped_matmul(x, w.mT, offsets, lambda acc: acc.amax(0))

    assert_near(got, *grouped_checks.expected(exact(x), exact(w).mT, offsets, lambda acc: acc.amax(0)))


@each(FEW)
@pytest.mark.thorough(formats=FEW[:3])
def test_a_list_writes_into_outs_and_follows_its_operands(machine, formats):
    sizes = [(5, 128, 256), (0, 128, 256), (70, 256, 512), (1, 128, 256)]
    outs = [machine.randn(m, n) for m, n, _ in sizes]

    for _ in range(2):
        got = check_list(machine, [operands(machine, formats, *size) for size in sizes], out=outs)
        assert all(mine is out for mine, out in zip(got, outs, strict=True))


@pytest.mark.parametrize("config", [{"cluster_n": 1}, {"cluster_n": 2, "band": 1}, {"cluster_n": 1, "band": 2}])
def test_short_last_tiles_that_are_dealt_apart_are_still_their_members(hopper, values_only, config):
    given = [operands(hopper, (None, "int4"), m, 384, 128) for m in (200, 97, 30, 192, 300)]

    check_list(hopper, given, F.relu, config={"block_m": 96, "block_n": 128, **config})


def test_a_list_of_nvfp4_widens_all_its_activations_at_once_and_no_weight(card, widenings):
    given = [operands(card, ("nvfp4", "nvfp4"), m, 128, 256) for m in (8, 24, 3)]
    xs, ws = [x for x, _ in given], [w.T for _, w in given]

    gs.grouped_matmul(xs, ws)

    assert widenings == [[(8, 256), (24, 256), (3, 256)]]
    assert len([kernel for kernel in gs.explain(gs.grouped_matmul, xs, ws).kernels if "block_k" in kernel.config]) == 1


def test_a_list_gives_gradients(lowered):
    xs = [operand(lowered, None, m, 256).requires_grad_() for m in (5, 9)]
    ws = [weight(lowered, format, 32, 256) for format in ("int4", "fp8")]

    got = gs.grouped_matmul([xs[0], gs.quantize(xs[1], "fp8")], [w.T for w in ws])

    seeds = [torch.randn_like(y) for y in got]
    for mine, seed, w in zip(torch.autograd.grad(got, xs, seeds), seeds, ws, strict=True):
        assert_near(mine, seed.double() @ exact(w))


@pytest.mark.parametrize("x_format", [None, "int8"])
def test_act_order_weights_permute_x(card, widenings, x_format):
    x, w = operand(card, x_format, 2, 20, 256), act_order(weight(card, "int4", 3, 32, 256))
    gs.linear(x, w[1]), gs.grouped_matmul(x.view(40, 256), w.mT, grouped_checks.offsets_of(card, [9, 0, 30]))
    assert len(widenings) == 2 * bool(x_format)

    check(card, (x, w[1]))
    check_experts(card, x.view(40, 256), w, [9, 0, 30])


@pytest.mark.parametrize("format", ["nvfp4", "fp8_128x128", "fp8_tensor"])
@pytest.mark.thorough(format=["fp8_128x128", "fp8_tensor"])
def test_joined_weights_keep_their_own_scales(card, format):
    gate, up = (gs.quantize(weight(card, None, 192, 256) * factor, format) for factor in (1, 2))
    x = operand(card, None, 9, 256)

    got = gs.linear(x, torch.cat([gate, up]), swiglu)

    assert_near(got, F.silu(exact(x) @ exact(gate).T) * (exact(x) @ exact(up).T), slack=1.5)


@each(PAIRS)
@pytest.mark.thorough(formats=[pair for pair in PAIRS if pair != ("nvfp4", "nvfp4")])
@not_on_triton
def test_zero_blocks_give_zeros_and_nan_is_never_lost(machine, formats):
    x, w = operands(machine, (None, None), 70, 256, 384)
    x[1], x[2, 300], w[:128], w[200, 5] = 0, math.nan, 0, math.inf

    got = machine.linear(gs.quantize(x, formats[0]) if formats[0] else x, gs.quantize(w, formats[1]))

    assert got[2].isnan().all() and got[:, 200].isnan().all()
    assert not got[3:, :128].any() and not got[:2, :128].any() and not got[1].nan_to_num().any()


@pytest.mark.thorough
def test_a_result_that_an_epilogue_quantized_feeds_the_next_product(machine):
    x, w = operands(machine, ("fp8_1x128", "fp8_128x128"), 2000, 512, 128)
    down = weight(machine, "fp8_128x128", 128, 256)

    hidden = machine.linear(x, w, lambda acc: gs.quantize(swiglu(acc), "fp8_1x128"))

    want = swiglu(exact(x) @ exact(w).T)
    assert (exact(hidden) - want).norm() < 0.03 * want.norm()
    check(machine, (hidden, down))


def test_codes_that_an_epilogue_packed_are_widened(lowered):
    x, w = operands(lowered, (None, None), 32, 128, 64)
    packed = gs.linear(x, w, lambda acc: gs.quantize(acc, "mxfp4"))

    check(lowered, (weight(lowered, None, 5, 128), packed))
    check(lowered, (packed, weight(lowered, "int4", 16, 128)))


@each(FEW)
@pytest.mark.thorough(formats=FEW[1:])
@not_on_triton
def test_out_and_out_dtype_work_and_acc_is_not_rounded(machine, formats):
    x, w = operands(machine, formats, 9, 128, 256)
    total = machine.randn(9, 128, dtype=FP32)
    want = total.double() + exact(x) @ exact(w).T

    got = machine.linear(x, w, torch.add, total, out=total, out_dtype=FP32)

    assert got is total and not torch.equal(got, got.to(BF16).float())
    assert_near(got, want)


def test_out_may_not_overlap_codes_or_scales(plain):
    x, w = operands(plain, ("fp8", "fp8"), 8, 1, 32)

    with pytest.raises(ValueError, match="out overlaps x"):
        gs.linear(x, w, out=x.scales, out_dtype=FP32)
    with pytest.raises(ValueError, match=re.escape("out[0] overlaps a[0]")):
        gs.grouped_matmul([x], [w.T], out=[x.scales], out_dtype=FP32)


def test_operands_must_agree_in_dtype_and_a_bias_must_be_plain(plain):
    x, w = operands(plain, (None, "int8"), 8, 16, 32)

    with pytest.raises(TypeError, match=r"x has dtype torch\.float16 and weight has torch\.bfloat16"):
        gs.linear(x.half(), w)
    with pytest.raises(TypeError, match="bias must be a plain"):
        gs.linear(x, w, bias=gs.quantize(plain.randn(16), "int8"))


def test_warm_calls_tell_formats_apart_and_keep_no_weight_alive(card):
    for formats in (*FEW[:2], (None, None), *FEW[:2]):
        x, w = operands(card, formats, 9, 128, 256)
        check(card, (x, w))
        check(card, (x[1], w))
    memory = weakref.ref(w.codes.untyped_storage())
    del w
    gc.collect()

    assert memory() is None


def test_a_warm_call_runs_no_op_but_an_allocation(card, monkeypatch):
    x, w = operands(card, ("fp8", "fp8"), 9, 128, 256)
    gs.linear(x, w)
    monkeypatch.setattr(card.launcher, "__call__", lambda *_: None)

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        gs.linear(x, w)

    ops = {event.name for event in profile.events() if "aten" in event.name}
    assert ops == (set() if x.is_cuda else {"aten::new_empty", "aten::empty"})  # on a GPU, it skips the dispatcher


def test_the_backward_saves_no_widened_weight_and_passes_straight_through_quantize(plain):
    x, w = (t.requires_grad_() for t in operands(plain, (None, None), 9, 64, 128))
    qx, qw, saved = gs.quantize(x, "fp8"), gs.quantize(w, "int4"), []

    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        y = gs.linear(qx, qw, backend=plain.backend)
    y.backward(seed := torch.randn_like(y))

    assert [type(t) for t in saved] == [gs.QuantizedTensor] * 2
    assert_near(x.grad, seed.double() @ exact(qw))
    assert_near(w.grad, seed.double().T @ exact(qx))


def test_autocast_casts_x_and_copies_no_codes(lowered, monkeypatch):
    x, w = operands(lowered, (None, "int4"), 9, 64, 128, FP32)
    monkeypatch.setattr("gemmsmith._quantized.copies.arranged", None)

    with torch.autocast(lowered.device.type, BF16):
        y = gs.linear(x.requires_grad_(), w)
    y.backward(seed := torch.randn_like(y))

    assert (y.dtype, x.grad.dtype) == (BF16, FP32)
    assert_near(y, x.double() @ exact(w).T)
    assert_near(x.grad, seed.double() @ exact(w))


@each([(None, "int4"), ("fp8", "fp8"), ("fp8_1x128", "fp8_128x128"), ("mxfp4", "mxfp4")])
@pytest.mark.thorough
def test_a_row_does_not_depend_on_the_others_where_that_is_asked_for(machine, formats):
    x, w = operands(machine, formats, 300, 128, 2048)

    with gs.batch_invariant():
        one, whole = (machine.linear(rows, w, out_dtype=FP32) for rows in (x[:1], x))

    assert torch.equal(one, whole[:1])


@each(FEW)
@pytest.mark.skipif(not ON_HOPPER, reason="needs a Hopper GPU")
def test_a_cuda_graph_follows_its_operands(real_card, formats):
    (x, w), (other_x, other_w) = (operands(real_card, formats, 9, 128, 256) for _ in range(2))
    gs.linear(x, w)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = gs.linear(x, w)

    x.copy_(other_x), w.copy_(other_w)
    graph.replay()

    assert_near(y, exact(other_x) @ exact(other_w).T)


def test_a_product_allocates_no_widened_weight(real_card):
    x, w = operands(real_card, (None, "int4"), 9, 4096, 4096)
    gc.collect()  # or what earlier tests left may be freed during the call
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()

    gs.linear(x, w)

    assert torch.cuda.memory_allocated() == before
    assert torch.cuda.max_memory_allocated() - before < w.numel()


def explained(formats, m=64, dtype=BF16, **options):
    x, w = (torch.empty(rows, 512, dtype=dtype, device="meta") for rows in (m, 256))
    x, w = (t if format is None else gs.quantize(t, format) for t, format in zip((x, w), formats, strict=True))
    with without_compilers():
        return gs.explain(gs.linear, x, w, swiglu, **options)


@each(DIRECT)
@pytest.mark.parametrize("target", ["h100", "b200"])
def test_named_formats_have_direct_paths(formats, target):
    report = explained(formats, target=target)

    assert ("Path: 8-bit" if formats[0] else "Path: weight-only") in str(report)
    assert "widened" not in str(report) and "copies" not in str(report)
    assert (report.backend, report.unfused) == ("hopper" if target == "h100" else "triton", [])


@pytest.mark.parametrize(
    ("formats", "options", "words"),
    [
        (("nvfp4", "nvfp4"), {}, "x is widened from nvfp4 to bfloat16.*no kernel multiplies e2m1.*Path: weight-only"),
        (("mxfp8", "mxfp8"), {}, "x is widened.*blocks of 1x128.*Path: weight-only"),
        ((None, gs.Format("int4", (1, 48))), {}, "weight is widened.*not of 48.*Path: a dense.*262,144 bytes"),
        ((None, "int4"), {"dtype": FP32}, "weight is widened from int4 to float32"),
        (("int8", None), {}, "x is widened.*that is plain"),
        (("fp8", "fp8"), {"backend": "torch"}, "x is widened.*weight is widened.*the torch back end"),
        (("fp8", "fp8"), {"target": "a100"}, "x is widened"),
    ],
)
def test_explain_says_what_is_widened_and_why(formats, options, words):
    assert re.search(words, str(explained(formats, **options)), re.DOTALL)


@pytest.mark.parametrize("rows", [1, 64, 1 << 16])
def test_no_row_count_widens_the_weight(rows):
    assert "widened" not in str(explained((None, "int4"), rows))
