"""What fuses, and that the rest is still right."""

import functools
import warnings

import pytest
import torch
import torch.nn.functional as F
from epilogues import add, bias_gelu, clamped_gate, interleaved_rope, interleaved_swiglu, rope, swiglu, swiglu_backward
from harness import ON_HOPPER, assert_close

import gemmsmith as gs

M, N, K = 150, 384, 72


def three_ways(acc):
    q, k, v = acc.chunk(3, -1)
    return q * 0.125, k.tanh(), v


def uneven_split(acc, scale):
    q, k, v = acc.split([256, 64, 64], -1)
    return q, k * scale, v.relu()


def in_place(acc, bias):
    acc += bias
    acc[:, :128].mul_(2)
    return F.relu(acc, inplace=True)


def partly_rotated(acc, cos, sin, interleaved=False, head=128):
    heads, width = acc.unflatten(-1, (-1, head)), cos.shape[-1]
    x = heads[..., :width]
    if interleaved:
        partner = torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2)
    else:
        partner = torch.cat((-x[..., width // 2 :], x[..., : width // 2]), -1)
    return torch.cat((x * cos + partner * sin, heads[..., width:]), -1).flatten(-2)


def complex_rope(acc, angles):
    pairs = acc.to(torch.promote_types(acc.dtype, torch.float32)).view(M, -1, 32, 2)
    angles = angles.to(pairs.dtype)
    turned = torch.view_as_complex(pairs) * torch.polar(torch.ones_like(angles), angles)
    return torch.view_as_real(turned).flatten(1).type_as(acc)


def long_chain(acc):
    for step in range(40):
        acc = torch.sin(acc) if step == 20 else acc * 0.99 + 0.01
    return acc


# Each function, and the shapes of its arguments.
FUSED = {
    "bias and gelu": (bias_gelu, (N,)),
    "residual": (add, (M, N)),
    "row scale": (torch.mul, (M, 1)),
    "scalar tensor": (torch.mul, ()),
    "all captures": (lambda acc, a, b, c, d: (acc * a + b) * c + d, (M, 1), (N,), (1, 1), (M, N)),
    "transposed capture": (lambda acc, r: acc + r.T, (N, M)),
    "slices of a capture": (lambda acc, r: acc * r[:, :N] + r[:, N:], (M, 2 * N)),
    "per head": (lambda acc, w, g: (acc.view(M, -1, 64) * w * g[..., None]).flatten(1), (64,), (M, N // 64)),
    "per sequence": (lambda acc, g, p: acc.view(3, 50, N) * g + p, (3, 1, N), (50, N)),
    "captures alone": (lambda acc, w: acc * (1 + w), (N,)),
    "many captures": (lambda acc, *t: acc + sum(t), *[(N,)] * 10, *[(M, N)] * 9),
    "several outputs": (lambda acc: (acc, acc.relu(), acc.float().exp()),),
    "chunked gate": (swiglu,),
    "chunked gate, saved": (lambda acc, b: (swiglu(acc + b), acc + b), (N,)),
    "chunked gate with residuals": (lambda acc, r, s: swiglu(acc + r) + s, (M, N), (M, N // 2)),
    "interleaved gate": (interleaved_swiglu,),
    "interleaved gate, saved": (lambda acc, b: (clamped_gate(acc + b), acc, acc.float()), (N,)),
    "interleaved gate with residuals": (lambda acc, r, s: interleaved_swiglu(acc + r) + s, (M, N), (M, N // 2)),
    "interleaved by four": (lambda acc: (p := acc.view(M, -1, 4).unbind(-1))[0] * p[1] + p[2] * p[3],),
    "gate in blocks": (lambda acc: swiglu(acc.view(M, -1, 64)).flatten(1),),
    "gate on an unequal slice": (lambda acc: (swiglu(acc[:, :288]), acc[:, 288:]),),
    "glu": (F.glu,),
    "gate's backward": (swiglu_backward, (M, N), (M, N)),
    "cat": (lambda *t: torch.cat(swiglu_backward(*t), -1), (M, N), (M, N)),
    "stack": (lambda *t: torch.stack(swiglu_backward(*t), -1).flatten(1), (M, N), (M, N)),
    "rope": (rope, (M, 1, 64), (M, 1, 64)),
    "rope of small heads": (rope, (M, 1, 12), (M, 1, 12)),
    "interleaved rope": (interleaved_rope, (M, 1, 32), (M, 1, 32)),
    "rope of 48 in 128": (partly_rotated, (M, 1, 48), (M, 1, 48)),
    "interleaved rope of 48 in 128": (
        lambda acc, bias, cos, sin: partly_rotated(acc + bias, cos, sin, interleaved=True),
        *[(N,), (M, 1, 48), (M, 1, 48)],
    ),
    "complex rope": (complex_rope, (M, 1, 32)),
    "repeated heads": (lambda acc: acc.view(M, -1, 64).repeat_interleave(2, dim=1),),
    "three ways": (three_ways,),
    "uneven split": (uneven_split, (64,)),
    "odd slice": (lambda acc, r: acc[:, 5:105] + r, (M, 100)),
    "heads first": (lambda acc: acc.relu().view(3, 50, 6, 64).transpose(1, 2),),
    "in place": (in_place, (N,)),
    "long chain": (long_chain,),
}
# With no GPU, only these run on Hopper's kernels. Between them they have every kind of load, step and store.
COMPILED = (
    *("bias and gelu", "row scale", "transposed capture", "per sequence", "many captures", "several outputs"),
    *("chunked gate", "interleaved gate, saved", "gate in blocks", "rope of small heads", "complex rope"),
    *("interleaved rope of 48 in 128", "three ways", "odd slice", "in place"),
)


@pytest.mark.parametrize("name", FUSED)
@pytest.mark.thorough(machine=["hopper"], name=[name for name in FUSED if name not in COMPILED])
def test_fuses(machine, name):
    epilogue, *shapes = FUSED[name]
    machine.check(gs.linear, *machine.operands(M, N, K), epilogue, *(machine.randn(*shape) for shape in shapes))


PINGPONG = {"block_m": 128, "block_n": 192, "pingpong": True, "cluster_m": 2}
COOPERATIVE = {"block_m": 128, "block_n": 256, "pingpong": False, "cluster_m": 2}


@pytest.mark.parametrize("config", [PINGPONG, COOPERATIVE], ids=["pingpong", "cooperative"])
@pytest.mark.parametrize("name", ["residual", "row scale", "chunked gate, saved", "interleaved gate", "rope"])
@pytest.mark.thorough(config=[PINGPONG], name=["residual", "rope"])
@pytest.mark.thorough(config=[COOPERATIVE], name=["row scale", "chunked gate, saved", "interleaved gate"])
def test_fuses_in_large_tiles(hopper, name, config):
    epilogue, *shapes = FUSED[name]
    args = (hopper.randn(*({M: 4 * M, N: 2 * N}.get(size, size) for size in shape)) for shape in shapes)
    hopper.check(gs.linear, *hopper.operands(4 * M, 2 * N, K), epilogue, *args, config=config)


@pytest.mark.parametrize("gate", [swiglu, interleaved_swiglu])
@pytest.mark.parametrize(("width", "k_major"), [(104, False), (100, False), (101, True), (1, True)])
@pytest.mark.usefixtures("values_only")
def test_gates_of_any_width_and_order(card, gate, width, k_major):
    x, w = card.operands(70, 2 * width, 64)
    b = w.T if k_major else w.T.contiguous()
    card.check(gs.matmul, x, b, lambda acc: (gate(acc), acc), bias=card.randn(2 * width))
    if k_major or width % 8 == 0:
        assert "copy made" not in str(gs.explain(gs.matmul, x, b, gate))


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(("head", "width"), [(64, 24), (80, 20), (96, 24), (96, 96), (128, 32), (128, 96), (192, 64)])
def test_any_part_of_a_head_may_rotate(machine, head, width, interleaved):
    if machine.backend == "hopper" and not ON_HOPPER:
        pytest.skip("the emulator runs the cases of FUSED")
    tables = machine.randn(M, 1, width), machine.randn(M, 1, width)
    epilogue = functools.partial(partly_rotated, interleaved=interleaved, head=head)
    machine.check(gs.linear, *machine.operands(M, 4 * head, K), epilogue, *tables)


@pytest.mark.usefixtures("values_only")
def test_a_complex_capture_is_read_as_pairs(machine):
    def epilogue(acc, turns):
        pairs = torch.view_as_complex(acc.to(turns.real.dtype).view(M, -1, 32, 2))
        return torch.view_as_real(pairs * turns[:, None]).flatten(1).type_as(acc)

    def exact(acc, turns):
        return epilogue(acc, turns.cdouble())

    operands, table = machine.operands(M, N, K), torch.randn(M + 3, 32, dtype=torch.cfloat, device=machine.device)
    for turns in (table[:M], table[3:], table[:M].conj()):
        machine.check(gs.linear, *operands, epilogue, turns, exact=exact)


def test_mx_scales_are_made_and_read_as_e8m0(machine):
    def quantize(acc):
        blocks = acc.float().view(M, -1, 32)
        scale = torch.exp2((blocks.abs().amax(-1, keepdim=True) / 448).log2().ceil()).to(torch.float8_e8m0fnu)
        codes = (blocks / scale.float()).to(torch.float8_e4m3fn).flatten(1)
        nibbles = acc.abs().clamp(max=15).to(torch.uint8)
        return codes, scale.squeeze(-1), (nibbles[:, ::2] | nibbles[:, 1::2] << 4).view(torch.float4_e2m1fn_x2)

    x, w = machine.integers(M, 8), machine.integers(N, 8)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        results = machine.linear(x, w, quantize)
    for got, want in zip(results, quantize(x @ w.T), strict=True):
        assert got.dtype == want.dtype
        assert torch.equal(got.view(torch.uint8), want.view(torch.uint8))


def test_batched_captures(machine):
    a, b = machine.randn(3, 70, 40), machine.randn(3, 40, 128)
    captures = machine.randn(3, 1, 64), machine.randn(3, 70, 1), machine.randn(70, 64)
    machine.check(
        gs.matmul, a, b, lambda acc, u, v, w: swiglu(acc) * u * v + w, *captures, bias=machine.randn(3, 1, 128)
    )


@pytest.mark.usefixtures("values_only")
def test_a_square_product_keeps_rows_and_columns_apart(machine):
    v = machine.randn(64)
    machine.check(gs.linear, *machine.operands(64, 64, 64), lambda acc, v: acc * v + v[:, None], v)


@pytest.mark.parametrize(
    "look_up",
    [lambda t, ids: t[ids], lambda t, ids: F.embedding(ids, t[1:]), lambda t, ids: t[:, 0][ids, None]],
    ids=["index", "embedding", "one value"],
)
def test_tables_indexed_by_row(machine, look_up):
    ids = torch.randint(0 if "embedding" in look_up.__code__.co_names else -9, 9, (M,), device=machine.device)
    machine.check(
        gs.linear, *machine.operands(M, N, K), lambda acc, t, i: acc + look_up(t, i), machine.randn(10, N), ids
    )


def test_outputs_and_captures_of_any_dtype(machine):
    def epilogue(acc, mask, counts):
        kept = torch.where(mask, acc, 0.0)
        return kept > 1, kept.to(torch.int8), kept.long() + counts, kept.to(torch.float8_e4m3fn), kept.half()

    mask, counts = machine.integers(M, N) > 0, machine.integers(M, N, dtype=torch.int32)
    machine.check(gs.linear, machine.integers(M, 8), machine.integers(N, 8), epilogue, mask, counts)


@pytest.mark.usefixtures("values_only")
def test_acc_is_not_rounded_before_the_epilogue(machine):
    x = torch.tensor([[256.0, 1.0]], dtype=torch.bfloat16, device=machine.device)
    w = torch.ones(1, 2, dtype=torch.bfloat16, device=machine.device)

    assert machine.linear(x, w, lambda acc: acc - 256).item() == 1  # bf16 cannot hold 257
    assert machine.linear(x, w, lambda acc: acc.float().to(torch.bfloat16).float() - 256).item() == 0
    with pytest.warns(gs.FusionWarning):
        assert machine.linear(x, w, lambda acc: acc.cumsum(1) - 256).item() == 1


@pytest.mark.usefixtures("values_only")
def test_a_call_sees_current_values_with_one_kernel(machine):
    x, w = machine.operands(20, 64, 64)
    sources = set()
    for scale in (0.5, 3.0, 1.0, 0.0):
        r = machine.randn(20, 64)
        machine.check(gs.linear, x, w, epilogue := lambda acc: acc * scale + r)  # noqa: B023
        sources.add(gs.explain(gs.linear, x, w, epilogue).kernels[0].source)
    assert len(sources) == 1


@pytest.mark.usefixtures("values_only")
def test_a_bias_that_was_also_a_capture(machine):
    x, w = machine.operands(20, 64, 64)
    first, second = machine.randn(64), machine.randn(64)
    machine.check(gs.linear, x, w, torch.mul, first, bias=first)
    machine.check(gs.linear, x, w, torch.mul, first, bias=second)


@pytest.mark.usefixtures("values_only")
def test_a_cpu_scalar_and_a_constant(machine):
    x, w = machine.operands(20, 4, 64)
    for value in (2.0, 3.0):
        machine.check(
            gs.linear, x, w, lambda acc, s: acc * s + torch.tensor([1, 2, 3, 4], device=acc.device), torch.tensor(value)
        )


UNFUSED = {
    "cumsum": lambda acc, w: (acc * w).cumsum(-1).relu(),
    "sort": lambda acc, w: (acc.relu(), acc.sort(-1).values),
    "flip": lambda acc, w: acc * w.flip(0),
    "add": lambda acc, w: acc + acc.T,
    "matmul": lambda acc, w: acc @ w.expand(64, 64),
}


@pytest.mark.parametrize("name", UNFUSED)
@pytest.mark.usefixtures("values_only")
def test_the_rest_runs_in_pytorch_with_one_warning(machine, name):
    x, w = machine.operands(64, 64, 64)
    scale, line = machine.randn(64), UNFUSED[name].__code__.co_firstlineno
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(3):
            machine.linear(x, w, UNFUSED[name], scale)
    assert [warning.category for warning in caught] == [gs.FusionWarning]
    assert f"test_fusion.py:{line}: {name} " in str(caught[0].message)
    assert name in gs.explain(gs.linear, x, w, UNFUSED[name], scale).unfused
    machine.check(gs.linear, x, w, UNFUSED[name], scale, fused=False)
    with warnings.catch_warnings(), pytest.raises(gs.FusionWarning):
        warnings.simplefilter("error")
        machine.linear(x, w, UNFUSED[name], scale)


@pytest.mark.usefixtures("values_only")
def test_shapes_that_depend_on_values(machine):
    machine.check(gs.linear, machine.integers(9, 8), machine.integers(16, 8), lambda acc: acc[acc > 0] * 2, fused=False)


@pytest.mark.usefixtures("values_only")
def test_what_cannot_be_proved_is_traced_again(machine):
    x, w = machine.operands(8, 16, 16)
    scales = iter([2.0, 3.0])

    def epilogue(acc):
        return acc * next(scales)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        results = [machine.linear(x, w, epilogue) for _ in range(2)]
    assert [warning.category for warning in caught] == ([gs.RetraceWarning] if caught else [])
    for result, scale in zip(results, (2, 3), strict=True):
        assert_close(result, x.double() @ w.double().T * scale)


def test_a_product_inside_an_epilogue(plain):
    x, w = plain.integers(8, 16), plain.integers(16, 16)
    with pytest.warns((gs.FusionWarning, gs.RetraceWarning)):
        y = plain.linear(x, w, lambda acc: gs.linear(acc, w, torch.relu))
    assert_close(y, (x.double() @ w.double().T @ w.double().T).relu())
