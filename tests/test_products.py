"""The product itself: sizes, layouts, batches, dtypes and configs."""

import pytest
import torch
from epilogues import add, swiglu
from harness import ON_HOPPER, assert_close
from hypothesis import given, settings
from hypothesis import strategies as st

import gemmsmith as gs


def transposed(t):
    return t.mT.contiguous().mT


def tile(block_m, block_n, pingpong, cluster_m=1, cluster_n=1):
    return dict(block_m=block_m, block_n=block_n, pingpong=pingpong, cluster_m=cluster_m, cluster_n=cluster_n)


CONFIGS = [
    tile(128, 256, False, cluster_m=2),
    tile(256, 128, False, cluster_n=2),
    tile(256, 160, False),
    tile(128, 48, False, cluster_m=2),
    tile(128, 192, True, cluster_m=2),
    tile(128, 176, True, cluster_n=2),
    tile(192, 128, True, cluster_n=2),
    tile(64, 16, True),
    tile(64, 96, True, cluster_m=2) | {"stages": 2, "band": 1},
]
each_config = pytest.mark.parametrize("config", CONFIGS, ids=lambda c: "-".join(str(int(v)) for v in c.values()))


@each_config
@pytest.mark.parametrize("order", ["nt", "tn"])
@pytest.mark.thorough(order=["nt"], config=CONFIGS[1::2])
@pytest.mark.thorough(order=["tn"], config=CONFIGS[::2])
@pytest.mark.thorough(config=[CONFIGS[2], CONFIGS[3], CONFIGS[6]])
def test_every_config_on_more_and_less_than_a_tile(hopper, config, order):
    for m, n, k in ((776, 584, 200), (8, 16, 520)):
        x, w = hopper.operands(m, n, k)
        a, b = (x, w.T) if order == "nt" else (transposed(x), w.T.contiguous())
        hopper.check(gs.matmul, a, b, config=config)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("order", ["nn", "nt", "tn", "tt"])
@pytest.mark.thorough(machine=["hopper"], order=["nn", "tn"], dtype=[torch.float16])
@pytest.mark.thorough(machine=["hopper"], order=["nt", "tt"], dtype=[torch.bfloat16])
def test_operand_orders(machine, order, dtype):
    a, b = machine.randn(200, 136, dtype=dtype), machine.randn(136, 264, dtype=dtype)
    machine.check(gs.matmul, *(transposed(t) if flag == "t" else t for t, flag in zip((a, b), order, strict=True)))


@pytest.mark.parametrize(
    "shape", [(1, 1, 1), (1, 300, 77), (130, 1, 64), (65, 257, 1), (3, 5, 7), (0, 8, 8), (8, 0, 8), (8, 8, 0)], ids=str
)
@pytest.mark.usefixtures("values_only")
def test_awkward_sizes(machine, shape):
    m, n, k = shape
    machine.check(gs.linear, *machine.operands(m, n, k), add, machine.randn(m, n), bias=machine.randn(n))


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((3, 70, 40), (3, 40, 72)),
        ((2, 3, 70, 40), (40, 72)),
        ((70, 40), (3, 40, 72)),
        ((2, 1, 70, 40), (1, 3, 40, 72)),
        ((2, 1, 2, 9, 40), (1, 3, 1, 40, 24)),
        ((3, 1, 40), (3, 40, 72)),
        ((40,), (3, 40, 72)),
        ((3, 70, 40), (40,)),
        ((40,), (40,)),
        ((0, 70, 40), (40, 72)),
    ],
    ids=str,
)
@pytest.mark.usefixtures("values_only")
def test_batches_broadcast_as_in_torch(machine, left, right):
    a, b = machine.randn(*left), machine.randn(*right)
    machine.check(gs.matmul, a, b, add, machine.randn(*(a.float() @ b.float()).shape))


@pytest.mark.usefixtures("values_only")
def test_attention_heads_need_no_copy(card):
    q, k = (card.randn(2, 50, 3, 64).transpose(1, 2) for _ in range(2))
    card.check(gs.matmul, q, k.mT, lambda acc, mask: acc / 8 + mask, card.randn(2, 1, 1, 50))
    assert "copy made" not in str(gs.explain(gs.matmul, q, k.mT))


@pytest.mark.usefixtures("values_only")
def test_unaligned_views_straight_after_aligned_ones(machine):
    def view(rows, columns, start):
        return machine.randn(rows * columns + 1)[start : start + rows * columns].view(rows, columns)

    for starts in ((0, 0, 0, 0), (1, 0, 0, 0), (0, 1, 0, 0), (0, 0, 1, 0), (0, 0, 0, 1)):
        x, w, r, out = (
            view(*shape, start) for shape, start in zip(((72, 64), (80, 64), (72, 80), (72, 80)), starts, strict=True)
        )
        assert machine.check(gs.linear, x, w, add, r, out=out) is out


@pytest.mark.parametrize("pitch", [257, 264])
def test_nothing_is_written_beside_out(machine, pitch):
    room = torch.full((70, pitch), 7.0, dtype=torch.bfloat16, device=machine.device)
    machine.check(gs.linear, *machine.operands(61, 251, 40), out=room[1:62, :251])
    room[1:62, :251] = 7
    assert (room == 7).all()


@pytest.mark.usefixtures("values_only")
@settings(max_examples=12 if ON_HOPPER else 6)
@given(data=st.data())
def test_any_strides(card, data):
    def strided(*shape):
        steps = [data.draw(st.sampled_from([1, 1, 1, 2])) for _ in shape]
        pad, start = data.draw(st.sampled_from([0, 3, 8])), data.draw(st.sampled_from([0, 0, 1]))
        order = data.draw(st.permutations(range(len(shape))))
        room = card.randn(*(shape[d] * steps[d] + pad + start for d in order)).permute(
            [order.index(d) for d in range(len(shape))]
        )
        return room[tuple(slice(start, start + n * step, step) for n, step in zip(shape, steps, strict=True))]

    batch = data.draw(st.sampled_from([(), (), (2,)]))
    m, n, k = (data.draw(st.sampled_from([1, 8, 24, 67, 136])) for _ in range(3))
    out = strided(*batch, m, n)
    card.check(
        gs.matmul,
        strided(*batch, m, k),
        strided(*batch, k, 2 * n),
        lambda acc, r: swiglu(acc) + r,
        strided(m, n),
        out=out,
    )


@pytest.mark.usefixtures("values_only")
def test_expanded_operands(machine):
    machine.check(gs.matmul, machine.randn(1, 40).expand(30, 40), machine.randn(1, 24).expand(40, 24))


@pytest.mark.usefixtures("values_only")
def test_out_dtype_types_acc(machine):
    y = machine.check(gs.linear, *machine.operands(70, 96, 64), out_dtype=torch.float32, bias=machine.randn(96))
    assert y.dtype == torch.float32


@pytest.mark.usefixtures("values_only")
def test_bias_does_not_change_the_dtype(machine):
    y = machine.check(gs.linear, *machine.operands(70, 96, 64), bias=machine.randn(96, dtype=torch.float32))
    assert y.dtype == torch.bfloat16


def test_fp32_keeps_seven_digits(device):
    x, w = torch.randn(64, 512, device=device), torch.randn(64, 512, device=device)
    assert_close(gs.linear(x, w, torch.relu), (x.double() @ w.double().T).relu(), noise=1e-6)


@pytest.mark.parametrize("rows", [1, 33])
def test_int8_is_exact(device, rows):
    x, w = (
        torch.full((rows, 4099), 127, dtype=torch.int8, device=device),
        torch.full((3, 4099), -127, dtype=torch.int8, device=device),
    )
    y = gs.linear(x, w)
    assert y.dtype == torch.int32
    assert (y == -127 * 127 * 4099).all()  # odd, and past fp32's 2**24


@pytest.mark.usefixtures("values_only")
def test_the_same_call_gives_the_same_bits(machine):
    x, w = machine.operands(16, 512, 1024)
    first = machine.linear(x, w, swiglu)
    assert all(torch.equal(machine.linear(x, w, swiglu), first) for _ in range(5))


def test_fast_math_is_accepted(machine):
    x, w = machine.operands(70, 128, 64)
    got = machine.linear(x, w, swiglu, fast_math=True)
    torch.testing.assert_close(got.double(), swiglu(x.double() @ w.double().T), rtol=0.01, atol=0.01)


@pytest.mark.usefixtures("values_only")
def test_autocast_casts_the_operands(machine):
    x, w = machine.randn(20, 64), machine.randn(32, 64, dtype=torch.float32)
    with torch.autocast(machine.device.type, torch.bfloat16):
        y = machine.linear(x, w, swiglu)
    assert y.dtype == torch.bfloat16
    assert_close(y, swiglu(x.double() @ w.bfloat16().double().T))


@pytest.mark.parametrize("second", ["alike", "transposed", "batched"])
def test_two_products_in_one_accumulator(machine, second):
    a, b = machine.randn(150, 72), machine.randn(72, 256)
    c, d = machine.randn(*[3] * (second == "batched"), 150, 136), machine.randn(136, 256)
    c, d = map(transposed, (c, d)) if second == "transposed" else (c, d)
    y = gs.mm_plus_mm(a, b, c, d, swiglu, backend=machine.backend)
    assert_close(y, swiglu(a.double() @ b.double() + c.double() @ d.double()))
