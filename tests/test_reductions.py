"""Reductions along either axis: local or whole, returned or fed back."""

import pytest
import torch
import torch.nn.functional as F
from epilogues import interleaved_swiglu, rope, swiglu

import gemmsmith as gs

M, N, K = 200, 384, 72


def groups(x, size):
    return x.unflatten(-1, (-1, size))


def head_norm(acc, weight):
    return F.rms_norm(groups(acc, len(weight)), weight.shape, weight, 1e-6).flatten(-2)


def block_scaled(x, size=128):
    blocks = groups(x.float(), size)
    scale = blocks.abs().amax(-1, keepdim=True).clamp(min=1e-12) / 448
    return (blocks / scale).flatten(-2), scale.squeeze(-1)


def square_block_scaled(acc):
    blocks = acc.view(-1, 128, acc.shape[1] // 128, 128)
    scale = blocks.abs().amax((1, 3), keepdim=True)
    return (blocks / scale).view_as(acc), scale.squeeze()


def row_scaled(acc, size):
    blocks = acc.view(-1, size, acc.shape[1])
    return (blocks - blocks.mean(1, keepdim=True)).view_as(acc)


def attention_inputs(acc, q_weight, k_weight, cos, sin):
    q, k, v = acc.split([256, 64, 64], -1)
    return rope(head_norm(q, q_weight), cos, sin), rope(head_norm(k, k_weight), cos, sin), v


def residual_and_scale(acc, residual):
    total = acc + residual
    return total, total.float().square().mean(-1, keepdim=True).add(1e-6).rsqrt()


# Each function, how many kernels it takes, and the shapes of its arguments.
FUSED = {
    "row sum": (lambda acc: (acc + 1).sum(-1), 2),
    "residual and scale": (residual_and_scale, 2, (M, N)),
    "row extremes": (lambda acc, b: ((acc - 9).amax(1), (b - acc + 9).amin(1, keepdim=True)), 2, (N,)),
    "logsumexp": (lambda acc: (30 * acc).float().logsumexp(-1), 2),
    "sum of a gate": (lambda acc: (swiglu(acc), swiglu(acc).sum(-1), acc.mean(-1)), 2),
    "sum of a slice": (lambda acc: (acc[:, 70:370] + 1).sum(-1), 2),
    "column mean": (lambda acc: (acc, (acc + 1).mean(0)), 2),
    "column logsumexp": (lambda acc: acc.logsumexp(0), 2),
    "columns of a cat": (lambda acc: torch.cat([acc.relu(), acc.exp()], -1).sum(0), 2),
    "all of it": (lambda acc: (acc.sigmoid().mean(), acc.abs().max()), 2),
    "over heads": (lambda acc: groups(acc.relu(), 64).sum((0, 1)), 2),
    "over sequences": (lambda acc: (acc.view(4, 50, N).sum(0), acc.view(4, 50, N).amax(1)), 2),
    "groups of 2": (lambda acc: groups(acc, 2).sum(-1), 1),
    "groups of 12": (lambda acc: block_scaled(acc, 12), 1),
    "groups of 32": (lambda acc: block_scaled(acc, 32), 1),
    "groups of 96": (lambda acc: groups(acc, 96).softmax(-1).flatten(1), 1),
    "gate in blocks": (lambda acc: block_scaled(swiglu(acc), 64), 1),
    "interleaved gate in blocks": (lambda acc: block_scaled(interleaved_swiglu(acc), 32), 1),
    "norm, then gate": (lambda acc, w: interleaved_swiglu(head_norm(acc, w)), 1, (64,)),
    "layer norm by head": (
        lambda acc, r, w, b: F.layer_norm(groups(acc + r, 128), (128,), w, b),
        1,
        (M, N),
        (128,),
        (128,),
    ),
    "attention inputs": (attention_inputs, 1, (64,), (64,), (M, 1, 32), (M, 1, 32)),
    "a short row": (lambda acc: acc[:, 30:130].log_softmax(-1), 1),
    "4 rows": (lambda acc: (row_scaled(acc, 4), acc.view(-1, 8, N).amax(1)), 1),
    "25 rows": (lambda acc: acc.view(-1, 25, N).sum(1), 2),
}
# With no GPU, only these run on Hopper's kernels. Between them they have every kind of fold.
COMPILED = (
    *("row extremes", "logsumexp", "columns of a cat", "groups of 96", "gate in blocks", "norm, then gate"),
    *("a short row", "4 rows"),
)


@pytest.mark.parametrize("name", FUSED)
@pytest.mark.thorough(machine=["hopper"], name=[name for name in FUSED if name not in COMPILED])
def test_fuses(machine, name):
    epilogue, kernels, *shapes = FUSED[name]
    args = [*machine.operands(M, N, K), epilogue, *(machine.randn(*shape) for shape in shapes)]
    machine.check(gs.linear, *args)
    if machine.backend == "hopper":
        assert len(gs.explain(gs.linear, *args).kernels) == kernels


PINGPONG = {"block_m": 128, "block_n": 128, "pingpong": True, "cluster_n": 2}
COOPERATIVE = {"block_m": 128, "block_n": 256, "cluster_m": 2}


@pytest.mark.parametrize("config", [PINGPONG, COOPERATIVE], ids=["pingpong", "cooperative"])
@pytest.mark.parametrize("name", ["residual and scale", "all of it", "attention inputs"])
@pytest.mark.thorough(config=[PINGPONG], name=["residual and scale"])
@pytest.mark.thorough(config=[COOPERATIVE], name=["all of it", "attention inputs"])
def test_fuses_in_large_tiles(hopper, name, config):
    epilogue, _, *shapes = FUSED[name]
    args = (hopper.randn(*(3 * M if size == M else size for size in shape)) for shape in shapes)
    hopper.check(gs.linear, *hopper.operands(3 * M, N, K), epilogue, *args, config=config)


@pytest.mark.parametrize(("rows", "size"), [(384, 16), (384, 64), (384, 128), (100, 100)])
@pytest.mark.usefixtures("values_only")
def test_fed_back_along_rows(machine, rows, size):
    machine.check(gs.linear, *machine.operands(rows, 72, K), row_scaled, size)


def test_square_blocks(machine):
    machine.check(gs.linear, *machine.operands(256, 384, K), square_block_scaled)


@pytest.mark.usefixtures("values_only")
def test_batched_products(machine):
    a, b = machine.randn(3, 70, 40), machine.randn(3, 40, 300)
    machine.check(gs.matmul, a, b, lambda acc: (acc.amax(-1), (acc + 1).sum(-2), acc.mean((0, 1)), acc.sum(0)))


@pytest.mark.usefixtures("values_only")
def test_positions_take_the_first_of_equals(machine):
    x, w = machine.integers(M, 4), machine.integers(777, 4)
    machine.check(gs.linear, x, w, lambda acc: (acc.argmax(-1), acc.argmin(0), *acc.min(-1), groups(acc, 7).argmax(-1)))


def test_nan_and_infinity(machine):
    odd = torch.zeros(4, 600)
    odd[0], odd[1, 300], odd[2, 17], odd[3, :590] = -torch.inf, torch.inf, torch.nan, -torch.inf

    def epilogue(acc, odd):
        x = acc + odd
        return x.logsumexp(-1), x.amax(-1), x.argmax(-1), x.argmin(-1)

    machine.check(gs.linear, machine.integers(4, 8), machine.integers(600, 8), epilogue, odd.to(machine.device))


def test_one_column_of_each_row(machine):
    target = torch.randint(777, (M,), device=machine.device)

    def loss(acc, target):
        return acc.float().logsumexp(-1) - acc.gather(1, target[:, None])[:, 0], F.cross_entropy(
            acc, target, reduction="none"
        )

    machine.check(gs.linear, *machine.operands(M, 777, K), loss, target)


@pytest.mark.parametrize(
    ("epilogue", "last_step"),
    [
        (lambda acc: acc.relu() * acc.float().square().mean(-1, keepdim=True).rsqrt(), "mul"),
        (lambda acc: (acc * 2).softmax(-1), "softmax"),
    ],
    ids=["norm", "softmax"],
)
@pytest.mark.usefixtures("values_only")
def test_only_the_last_step_of_a_long_row_is_left(machine, epilogue, last_step):
    x, w = machine.operands(20, 1000, K)
    machine.check(gs.linear, x, w, epilogue, fused=False)
    assert gs.explain(gs.linear, x, w, epilogue).unfused == [last_step]


@pytest.mark.usefixtures("values_only")
def test_a_mean_loss_stores_no_logits(machine):
    target = torch.randint(777, (M,), device=machine.device)
    operands = machine.operands(M, 777, K)
    machine.check(gs.linear, *operands, F.cross_entropy, target, fused=False)
    report = gs.explain(gs.linear, *operands, F.cross_entropy, target)
    assert [kernel.name for kernel in report.kernels][1:] == ["gemmsmith_finish"]
    assert "%0 is stored" not in str(report)


@pytest.mark.usefixtures("values_only")
def test_a_sum_of_a_returned_value_is_unrounded_and_repeatable(machine):
    x, w = machine.operands(64, 2000, K)
    results = [machine.linear(x, w, lambda acc: (acc, acc.float().sum()))[1] for _ in range(4)]
    assert all(torch.equal(result, results[0]) for result in results)
    assert (results[0] - (x.double() @ w.double().T).sum()).abs() < 1e-2  # rounded terms would be off by about 0.5


@pytest.mark.usefixtures("values_only")
def test_a_new_row_count_compiles_no_kernel():
    def sources(rows):
        x, w = (torch.empty(n, 64, dtype=torch.bfloat16, device="meta") for n in (rows, 640))
        config = {"block_m": 128, "block_n": 128, "pingpong": True, "cluster_m": 1, "cluster_n": 1, "stages": 4}
        report = gs.explain(gs.linear, x, w, lambda acc: (acc.mean(0), acc.amax(1), acc.mean()), config=config)
        return [kernel.source for kernel in report.kernels]

    assert sources(300) == sources(4099)
