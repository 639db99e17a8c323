"""`grouped_matmul`: its values and gradients, whatever the groups, the epilogue and the spare rows."""

import itertools

import paper
import pytest
import torch
import torch.nn.functional as F
from epilogues import add, clamped_gate, interleaved_rope, interleaved_swiglu, rope, swiglu, swiglu_backward
from gradient_checks import column_major, trainable
from grouped_checks import Each, check, expected, marked, offsets_of
from harness import ON_HOPPER, Machine, assert_close
from hypothesis import given, settings
from hypothesis import strategies as st

import gemmsmith as gs
from gemmsmith._backends import grouped, reference

ON_GPU = torch.cuda.is_available()
BF16, FP32 = torch.bfloat16, torch.float32
SIZES, T, N, K = [9, 0, 70, 1], 104, 64, 40
G, USED = len(SIZES), sum(SIZES)
thorough = pytest.mark.thorough


def rows(machine, *shape, **options):
    """With NaN in the spare ones."""
    made = machine.randn(T, *shape, **options)
    made[USED:] = torch.nan
    return made


def experts(machine, dtype=BF16):
    b = machine.randn(G, N, K, dtype=dtype, scale=K**-0.5).mT
    b[1] = torch.nan
    return rows(machine, K, dtype=dtype), b, offsets_of(machine, SIZES)


def learning(args, dtype):
    def leaf(t):
        return t.to(torch.promote_types(t.dtype, dtype)).requires_grad_() if t.is_floating_point() else t

    return [Each(leaf(x.tensor)) if isinstance(x, Each) else leaf(x) for x in args]


def head_norm(acc, gain):
    return F.rms_norm(acc.unflatten(-1, (-1, 16)), (16,), eps=1e-3).flatten(-2) * gain


def block_scales(acc):
    blocks = acc.unflatten(-1, (-1, 32))
    peaks = blocks.abs().amax(-1, keepdim=True)
    return (blocks / peaks).flatten(-2), peaks[..., 0]


def ids(machine, *shape, bound):
    return torch.randint(bound, shape, device=machine.device)


# Each makes an epilogue and its arguments.
FUSED = {
    "bare": lambda m: (None,),
    "not zero at zero": lambda m: (lambda acc: (acc.exp(), 1 / (acc * acc + 1), acc),),
    "captures": lambda m: (lambda acc, r, s, c: F.gelu(acc * s + c) + r, rows(m, N), rows(m, 1), m.randn(N)),
    "residual": lambda m: (add, rows(m, N)),
    "per group": lambda m: (lambda acc, s, v: (acc * s).tanh() * v, Each(m.randn(G, 1)), Each(m.randn(G, N))),
    "a number per group": lambda m: (lambda acc, s: acc * s[:, None], Each(m.randn(G))),
    "per group and head": lambda m: (lambda acc, s: acc.unflatten(-1, (2, -1)) * s, Each(m.randn(G, 2, 1))),
    "per group, twice": lambda m: (lambda acc, v: (acc + v) * v[:, :1], Each(m.randn(G, N))),
    "swiglu": lambda m: (swiglu,),
    "interleaved": lambda m: (interleaved_swiglu,),
    "clamped": lambda m: (clamped_gate,),
    "rope": lambda m: (rope, rows(m, 1, 8), rows(m, 1, 8)),
    "interleaved rope": lambda m: (interleaved_rope, rows(m, 1, 8), rows(m, 1, 8)),
    "a gate's backward": lambda m: (lambda *x: torch.cat(swiglu_backward(*x), -1), rows(m, N), rows(m, N)),
    "split": lambda m: (lambda acc: (acc + 1).split([32, 16, 16], -1),),
    "head norm": lambda m: (head_norm, Each(m.randn(G, N))),
    "block scales": lambda m: (block_scales,),
    "row sums": lambda m: (lambda acc: (acc.logsumexp(-1), acc.square().mean(-1, keepdim=True)),),
    "column sums": lambda m: (lambda acc: (acc + 1, acc.exp().sum(0), acc.square().sum()),),
    "column peaks": lambda m: (lambda acc: ((acc - 9).logsumexp(0), (acc + 9).amin(0)),),
}
CHOOSING = {
    "picks": lambda m: (lambda acc, i: (acc.argmax(-1), acc.gather(-1, i), acc > -9), ids(m, T, 1, bound=N)),
    "picks of rows": lambda m: (lambda acc: (acc - 9).argmax(0),),
    "table": lambda m: (lambda acc, table, i: acc + table[i], m.randn(7, N), ids(m, T, bound=7)),
}
UNFUSED = {
    "per group, returned": lambda m: (lambda acc, v: (acc, v.exp()), Each(m.randn(G, 8))),
    "a capture, returned": lambda m: (lambda acc, r: (acc * r, r, r.cos(), acc.new_ones(len(acc), 2)), rows(m, N)),
    "summed against a capture": lambda m: (lambda acc, r: torch.einsum("tn,tn->n", acc + 1, r), rows(m, N)),
    "sort": lambda m: (lambda acc: (acc + 1).sort(-1).values,),
    "scan of rows": lambda m: (lambda acc: acc.sigmoid().cumsum(0),),
    "softmax of rows": lambda m: (lambda acc: acc.softmax(0),),
    "product": lambda m: (lambda acc, w: (acc + 1) @ w, m.randn(N, 8, scale=0.1)),
    "gram matrix": lambda m: (lambda acc: (acc + 1).T @ acc.cos(),),
}


@thorough
@pytest.mark.parametrize("name", [*FUSED, *CHOOSING, *UNFUSED])
def test_spare_rows_reach_no_output(machine, name):
    epilogue = (FUSED | CHOOSING | UNFUSED)[name](machine)
    check(machine, *experts(machine), *epilogue, bias=machine.randn(G, N), fused=name not in UNFUSED)


@thorough
@pytest.mark.parametrize("name", [*FUSED, "table", *UNFUSED])
def test_spare_rows_reach_no_gradient(machine, name):
    epilogue, *args = (FUSED | CHOOSING | UNFUSED)[name](machine)
    a, b, offsets = experts(machine, FP32 if machine.backend == "torch" else BF16)
    # Then acc is exact in bf16, and saving it moves no element past a peak or a clamp's bound.
    a, b, bias = trainable(a.round(), (b * 8).round() / 8, machine.integers(G, N, dtype=FP32) / 4)
    check(machine, a, b, offsets, epilogue, *learning(args, a.dtype), bias=bias, fused=name in FUSED, slack=2)


@pytest.mark.parametrize("name", [*FUSED, *CHOOSING])
def test_the_fusion_table_leaves_nothing_to_pytorch(plain, name):
    epilogue, *args = (FUSED | CHOOSING)[name](plain)
    with paper.without_compilers():
        report = gs.explain(
            gs.grouped_matmul, *experts(plain), epilogue, *marked(args), bias=plain.randn(G, N), target="h100"
        )

    assert report.unfused == [] and "PyTorch computes" not in str(report)
    assert len(report.kernels) <= (3 if name.startswith("column") or name == "picks of rows" else 2)


def test_a_layer_of_experts_trains(machine, values_only):
    a, b, offsets = experts(machine)
    a, b, bias, scale = trainable(a, b, machine.randn(G, N), rows(machine, 1))
    check(machine, a, b, offsets, lambda acc, scale: swiglu(acc) * scale, scale, bias=bias)


@thorough
@pytest.mark.parametrize("machine", ["triton", "torch", *["hopper"] * ON_HOPPER], indirect=True)
def test_the_gradient_of_an_fp32_entry_is_summed_in_fp32(machine):
    a, b, offsets = experts(machine)
    (shift,) = trainable(machine.randn(G, N, dtype=FP32))
    seed = rows(machine, N, dtype=FP32)

    gs.grouped_matmul(a, b, offsets, add, gs.per_group(shift), backend=machine.backend).backward(seed)

    assert_close(shift.grad, torch.stack([part.double().sum(0) for part in seed[:USED].split(SIZES)]))


def test_sums_over_rows_take_a_second_kernel(machine, values_only):
    check(machine, *experts(machine), lambda acc: acc.exp().sum(0))


@thorough
def test_blocks_of_rows_leave_out_the_spare_ones(machine):
    a, b, _ = experts(machine)
    offsets = offsets_of(machine, [9, 0, 60, 1])
    (acc,) = expected(a, b, offsets)
    acc[70:] = -torch.inf

    got = gs.grouped_matmul(a, b, offsets, lambda acc: acc.unflatten(0, (-1, 8)).amax(1), backend=machine.backend)

    assert_close(got, acc.unflatten(0, (-1, 8)).amax(1).nan_to_num(neginf=0))


@thorough
def test_ragged_depth_takes_any_epilogue_and_has_gradients(machine):
    a, b = rows(machine, 24).T, rows(machine, N, scale=0.2)
    a, b, bias, old = trainable(a, b, machine.randn(G, 1, N), machine.randn(G, 24, N // 2))

    def epilogue(acc, old):
        return swiglu(acc) + old, acc.square().sum((1, 2))

    _, (d_a, d_b, *_) = check(machine, a, b, offsets_of(machine, SIZES), epilogue, old, bias=bias)
    assert not d_a[:, USED:].any() and not d_b[USED:].any()


@thorough
@pytest.mark.parametrize(("sizes", "total"), [([9, 0, 30], 39), ([0, 0, 0], 7), ([0, 0, 0], 0)], ids=str)
def test_empty_groups_have_gradients_of_zero_at_every_step(machine, sizes, total):
    a, b, bias, scale = trainable(*(machine.randn(*shape) for shape in ((total, K), (3, K, N), (3, N), (3, 1))))
    offsets = offsets_of(machine, sizes)
    for _ in range(2):
        _, found = check(machine, a, b, offsets, lambda acc, s: acc.sin() * s, Each(scale), bias=bias, slack=8)
        assert not any(gradient[1].any() for gradient in found[1:])
        (products,), _ = check(machine, *trainable(a.T, a), offsets)
        assert not products[1].any()


@thorough
def test_no_groups_no_columns_and_no_terms(machine):
    none, one, options = offsets_of(machine, []), offsets_of(machine, [3]), {"backend": machine.backend}
    a, b, bias = trainable(machine.randn(5, 8), machine.randn(0, 8, 4), machine.randn(0, 4))

    y = gs.grouped_matmul(a, b, none, torch.exp, bias=bias, **options)

    assert y.shape == (5, 4) and not y.any()
    for gradient, leaf in zip(torch.autograd.grad(y.sum(), (a, b, bias)), (a, b, bias), strict=True):
        assert gradient.shape == leaf.shape and not gradient.any()
    assert gs.grouped_matmul(a.T, a, none, **options).shape == (0, 8, 8)
    check(machine, *trainable(a, machine.randn(1, 8, 0)), one, torch.exp)
    check(machine, *trainable(a[:, :0], machine.randn(1, 0, 4)), one, torch.exp, bias=machine.randn(1, 4))


@thorough
def test_awkward_widths(machine):
    a, b = trainable(machine.randn(50, 1025), machine.randn(3, 1025, 37, scale=0.03))
    check(machine, a, b, offsets_of(machine, [7, 30, 11], torch.int64), torch.tanh, slack=2)
    tokens = machine.randn(16333, 21)
    check(machine, tokens[:, :9].T, tokens[:, 9:], offsets_of(machine, [5, 16000, 328]))


@thorough
@pytest.mark.parametrize(
    ("machine", "dtype"),
    [("hopper", torch.float16), *itertools.product(["triton", "torch"], [torch.float16, FP32, torch.int8])],
    indirect=["machine"],
    ids=str,
)
def test_other_dtypes(machine, dtype):
    a, b, bias = trainable(*(machine.integers(*shape, dtype=dtype) for shape in ((T, K), (G, K, N), (G, N))))
    offsets = offsets_of(machine, SIZES)

    (y,), _ = check(machine, a, b, offsets, lambda acc: acc + 1, bias=bias)
    (wide,), _ = check(machine, *trainable(a.T, a), offsets, out_dtype=FP32)

    assert (y.dtype, wide.dtype) == (torch.int32 if dtype == torch.int8 else dtype, FP32)


@settings(max_examples=30)
@given(st.lists(st.sampled_from([0, 0, 1, 2, 7, 64, 131]), min_size=1, max_size=5), st.integers(0, 70), st.data())
def test_any_groups_and_layouts(sizes, spare, data):
    with Machine("hopper" if ON_HOPPER else "triton" if ON_GPU else "torch") as machine:
        n, k = data.draw(st.sampled_from([(2, 1), (48, 24), (22, 133)]))
        lay = [data.draw(st.sampled_from([torch.clone, column_major])) for _ in "ab"]
        a, b = lay[0](machine.randn(sum(sizes) + spare, k)), lay[1](machine.randn(len(sizes), k, n, scale=k**-0.5))
        a[sum(sizes) :] = torch.nan
        offsets = offsets_of(machine, sizes, data.draw(st.sampled_from([torch.int32, torch.int64])))
        offsets = offsets.repeat_interleave(2)[::2] if data.draw(st.booleans()) else offsets
        a, b, bias, scale = trainable(a, b, machine.randn(len(sizes), n), machine.randn(len(sizes), 1))

        check(machine, a, b, offsets, lambda acc, s: swiglu(acc) + s, Each(scale), bias=bias, slack=4)
        check(machine, a.T, a.detach(), offsets)


@thorough
def test_out_takes_any_strides_and_accumulates_in_place(machine):
    a, b, offsets = experts(machine)
    total, options = machine.randn(T, 2 * N)[:, ::2], {"backend": machine.backend}
    (want,) = expected(a, b, offsets, add, total)
    assert gs.grouped_matmul(a, b, offsets, add, total, out=total, **options) is total
    assert_close(total, want)

    sums = machine.randn(G, K, K, dtype=FP32)
    (want,) = expected(a.T, a, offsets, add, sums)
    gs.grouped_matmul(a.T, a, offsets, add, sums, out=sums, **options)
    assert_close(sums, want)

    peaks = machine.randn(N)
    gs.grouped_matmul(a, b, offsets, lambda acc: acc.amax(0), out=peaks, **options)
    assert_close(peaks, expected(a, b, offsets)[0][:USED].amax(0))


def test_a_warm_call_sees_new_offsets_captures_and_marks(plain):
    a, b, table, factor = plain.randn(G, K), plain.randn(G, K, N), plain.randn(G, N), [2.0]
    for sizes, mark in (([1, 0, 2, 0], Each), ([0, 3, 0, 1], Each), ([0, 3, 0, 1], torch.clone)):
        factor[0] += 1
        check(plain, a, b, offsets_of(plain, sizes), lambda acc, t: acc * factor[0] + t, mark(table))


@settings(max_examples=20)
@given(st.lists(st.integers(-5, 30), min_size=1, max_size=5))
def test_the_torch_back_end_can_clamp_offsets_without_reading_them(ends):
    a, b, offsets = torch.randn(20, 4), torch.randn(len(ends), 4, 3), torch.tensor(ends)
    a[max(0, *ends) :] = torch.nan
    for left, right in ((a, b), (a.T, a)):
        (want,) = expected(left, right, offsets)
        grouped.selected(reference.product, left, right, offsets, acc := torch.zeros(want.shape))
        assert_close(acc, want)


A, B, ENDS = torch.ones(6, 4), torch.ones(2, 4, 3), torch.tensor([2, 5])


@pytest.mark.parametrize(
    ("args", "options", "error", "cause"),
    [
        ((A, B), {}, TypeError, "offsets must be a tensor"),
        ((A, B, [2, 5]), {}, TypeError, "offsets must be a tensor"),
        ((A, B, ENDS.float()), {}, TypeError, "int32 or int64"),
        ((A, B, ENDS[None]), {}, ValueError, "one axis"),
        ((A, B, ENDS[:1]), {}, ValueError, "2 groups"),
        ((A, B, ENDS.to("meta")), {}, ValueError, "offsets is on meta"),
        ((A, B, ENDS.flip(0)), {}, ValueError, r"offsets\[1\] is 2, below 5"),
        ((A, B, ENDS - 3), {}, ValueError, r"offsets\[0\] is -1"),
        ((A, B, ENDS + 2), {}, ValueError, "past the end of the 6 rows"),
        ((A.T, A, ENDS + 2), {}, ValueError, "past the end of the 6 terms"),
        ((A[None], B, ENDS), {}, ValueError, r"\[T, K\] and \[G, K, N\]"),
        ((A, B.mT, ENDS), {}, ValueError, "summed axes differ"),
        ((A, B.half(), ENDS), {}, TypeError, "float16"),
        ((A, B, ENDS), {"bias": torch.ones(6, 3)}, ValueError, "a row for each group"),
        ((A, B, ENDS), {"bias": 1.0}, TypeError, "bias must be a tensor"),
        ((A, B, ENDS), {"scale": 1}, TypeError, "scale"),
        ((A, B, ENDS, torch.ones(2, 3)), {}, TypeError, "bias="),
        ((A, B, ENDS, add, gs.per_group(A)), {}, ValueError, "first axis must be the 2 groups"),
        ((A.T, A, ENDS, add, gs.per_group(B)), {}, TypeError, "ragged rows"),
        ((A, B, ENDS, lambda acc, t: acc + t[0], [gs.per_group(B[:, 0])]), {}, ValueError, "an argument of its own"),
        ((A, B, ENDS, lambda acc: acc * gs.per_group(ENDS)[:, None]), {}, ValueError, "an argument of its own"),
        ((A, B, ENDS), {"bias": gs.per_group(B[:, 0])}, TypeError, "bias takes no per_group"),
    ],
)
def test_bad_arguments_are_named(args, options, error, cause):
    with pytest.raises(error, match=cause):
        gs.grouped_matmul(*args, **options)


def test_hopper_leaves_a_longer_ragged_depth_to_triton():
    a, offsets = torch.empty(2**30 + 1, 8, dtype=BF16, device="meta"), ENDS.to("meta")
    with paper.without_compilers():
        assert gs.explain(gs.grouped_matmul, a.T, a, offsets).backend == "triton"
        assert gs.explain(gs.grouped_matmul, a[1:].T, a[1:], offsets).backend == "hopper"


@pytest.fixture
def on_gpu(machine):
    if machine.device.type != "cuda":
        pytest.skip("needs a GPU that runs this back end")
    return machine


@thorough
@pytest.mark.parametrize("cluster", [{}, {"cluster_m": 2}, {"cluster_n": 2}], ids=str)
def test_blocks_that_share_loads_stay_in_one_group(on_gpu, cluster):
    a, b = on_gpu.randn(1000, 11 * 128).T, on_gpu.randn(1000, 11 * 128)
    config = {"block_m": 128, "block_n": 128, **(cluster if on_gpu.backend == "hopper" else {})}
    check(on_gpu, a, b, offsets_of(on_gpu, [100, 900]), config=config)


@thorough
def test_the_last_expert_and_the_last_row_past_two_billion_elements(on_gpu):
    if torch.cuda.mem_get_info()[0] < 24 << 30:
        pytest.skip("needs 24 GiB")
    options, few = {"backend": on_gpu.backend}, offsets_of(on_gpu, [8])

    a, b = on_gpu.randn(64 * 8, 4096), torch.empty(64, 14336, 4096, dtype=BF16, device="cuda").normal_(std=0.02).mT
    offsets = offsets_of(on_gpu, [8] * 64)
    y = gs.grouped_matmul(a, b, offsets, **options)
    assert_close(y[-8:], *expected(a[-8:], b[-1:], few))
    if on_gpu.backend == "torch":  # it holds fp32 copies
        return
    gs.grouped_matmul(y.T, a, offsets, out=b.mT, **options)
    assert_close(b.mT[-1:], *expected(y[-8:].T, a[-8:], few))
    del b

    a, b = torch.empty(1_100_000, 2048, dtype=BF16, device="cuda").normal_(), on_gpu.randn(2, 2048, 2048, scale=0.02)
    offsets = offsets_of(on_gpu, [len(a) - 8, 8])
    y = gs.grouped_matmul(a, b, offsets, add, a, **options)
    assert_close(y[-8:], *expected(a[-8:], b[-1:], few, add, a[-8:]))
    assert_close(gs.grouped_matmul(a.T, y, offsets, **options)[-1:], *expected(a[-8:].T, y[-8:], few))


@thorough
def test_a_cuda_graph_of_a_step_follows_new_offsets(on_gpu):
    a, b, bias = leaves = trainable(on_gpu.randn(T, K), on_gpu.randn(G, K, N, scale=0.2), on_gpu.randn(G, N))
    offsets, seed = offsets_of(on_gpu, SIZES), on_gpu.randn(T, N // 2)

    def step():
        y = gs.grouped_matmul(a, b, offsets, swiglu, bias=bias, backend=on_gpu.backend)
        return y.detach(), *torch.autograd.grad(y, leaves, seed)

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):  # which a read by the host would break
        results = step()
    for ends in ([0, 50, 51, T], [3, 3, 3, 3], [60, -4, 2**30, 70]):
        offsets.copy_(torch.tensor(ends))
        graph.replay()
        assert_close(results[0], *expected(a.detach(), b.detach(), offsets, swiglu, bias=bias.detach()))
        assert all(map(torch.equal, results, step()))
