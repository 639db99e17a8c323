"""A traced epilogue, run by the reference back end, gives what the function itself gives."""

import random

import pytest
import torch
import torch.nn.functional as F
from tracing import BF16, CPU, CUDA, M, N, as_tuple, ops, outputs, random_tensor, run, traced

from gemmsmith._backends.reference import evaluate, product
from gemmsmith._ir import held


def swiglu(acc, w):
    gate, up = acc.chunk(2, dim=-1)
    return F.silu(gate) * up


def rope(acc, w):
    x, y = acc[..., ::2], acc[..., 1::2]
    return torch.stack([x * w[:8] - y * w[8:], x * w[8:] + y * w[:8]], -1).flatten(-2)


def fills_halves(acc, w):
    out = torch.empty_like(acc)
    out[..., :8] = acc[..., 8:] * w[:8]
    out[..., 8:] = -acc[..., :8]
    return out


def fills_alternate_columns(acc, w):
    out = acc.new_empty(acc.shape)
    out[..., ::2] = acc[..., 1::2] * 2
    out[..., 1::2] = -acc[..., ::2]
    return out


def writes_through_views(acc, w):
    before, alias = acc + 0, acc.t()
    acc[:, :8].mul_(2)
    acc[1] += w
    acc[2:4, 3] = 5
    return before, alias, acc


def writes_through_irregular_views(acc, w):
    acc.diagonal(1).mul_(3)
    acc.expand(2, M, N)[1, 2].add_(w)
    acc[:, 2::5] = 1.5
    acc.unfold(1, 2, 4).neg_()
    return acc


def masks(acc, w):
    acc[acc < 0] = 0.25
    acc[:, w > 0] = -1
    return acc


def writes_by_index(acc, w):
    acc[[0, 2], 1:3] = w[:2]
    acc[:, torch.tensor([5, 7])] *= 2
    return acc


def uses_out(acc, w):
    total = acc.new_empty(0)
    torch.sum(acc, -1, out=total)
    torch.mul(acc[:, :8], w[:8], out=acc[:, 8:])
    torch.ones(N, out=acc[0])
    return acc, total


def reshapes_in_place(acc, w):
    alias = acc[:]
    acc.unsqueeze_(0).transpose_(1, 2).mul_(2)
    return acc, alias


def reshape_copies_only_when_it_must(acc, w):
    copy, alias = acc.t().reshape(-1), acc.reshape(-1)
    acc.add_(1)
    return copy, alias


EPILOGUES = {
    **{
        name: lambda acc, w, name=name: getattr(F, name)(acc)
        for name in [
            *("relu", "relu6", "elu", "selu", "celu", "leaky_relu", "rrelu", "glu", "gelu", "logsigmoid", "mish"),
            *("hardshrink", "tanhshrink", "softsign", "softplus", "softshrink", "hardsigmoid", "hardswish"),
            *("hardtanh", "normalize"),
        ]
    },
    **{
        function.__name__: function
        for function in [
            *(swiglu, rope, fills_halves, fills_alternate_columns, writes_through_views, masks, writes_by_index),
            *(writes_through_irregular_views, uses_out, reshapes_in_place, reshape_copies_only_when_it_must),
        ]
    },
    "identity": lambda acc, w: acc,
    "capture alone": lambda acc, w: (w, 1 + w),
    "numbers": lambda acc, w: (1 - acc) / 3 + 2**acc - torch.add(acc, w, alpha=0.5) ** 2,
    "where": lambda acc, w: torch.where(acc - w > 0, acc.clamp(-0.5, 0.7), 0.1),
    "prelu": lambda acc, w: F.prelu(acc, w),
    "relu in place": lambda acc, w: F.relu(acc.add_(w), inplace=True),
    "norms": lambda acc, w: (F.rms_norm(acc, (N,), w, 1e-5), F.layer_norm(acc, (N,), w, w)),
    "softmax": lambda acc, w: (acc.softmax(-1), acc.log_softmax(0), acc.logsumexp(-1)),
    "reductions": lambda acc, w: (acc.sum(), acc.mean(0), acc.view(M, 4, 4).abs().amax(-1, True), acc.var(-1)),
    "several results": lambda acc, w: (*acc.max(-1), *acc.topk(3), acc.sort(0).values),
    "splits": lambda acc, w: (*acc.split([4, 0, 12], -1), *acc.unbind(0), acc.narrow(1, -5, 3), acc[-1, -9:-1:3]),
    "permuted result": lambda acc, w: (acc.t() * 2).t().view(-1),
    "cat promotes": lambda acc, w: torch.cat([acc, (acc > 0)[:, :3], acc[:, :0]], -1),
    "slice of cat": lambda acc, w: torch.cat([acc, acc * 2, acc * 3], 1)[:, 9:40][:, 2:],
    "gathers": lambda acc, w: (acc[:, [3, 1]], acc.gather(1, acc.argmax(1, True)), acc[:, w.argmax()]),
    "factories": lambda acc, w: acc * torch.arange(N, device=acc.device) + torch.full_like(acc, 2) + acc.new_ones(1),
    "constants": lambda acc, w: acc * acc.new_tensor([[0.5]] * M) + torch.tensor(2.0),
    "product": lambda acc, w: acc @ torch.outer(w, w),
    "pad and repeat": lambda acc, w: F.pad(acc, (1, 2), value=3.0).repeat(2, 1, 2).roll(1, -1).flip(1),
    "as_strided": lambda acc, w: (acc.t() + 1).as_strided((3, 4), (5, 2), 7),
    "vmap": lambda acc, w: torch.vmap(lambda row: row.softmax(0) * w)(acc),
    "loss": lambda acc, w: F.cross_entropy(acc, torch.arange(M, device=acc.device), reduction="none"),
}
every_epilogue = pytest.mark.parametrize("epilogue", EPILOGUES.values(), ids=EPILOGUES)


@every_epilogue
@pytest.mark.parametrize("dtype", [BF16, torch.float32], ids=str)
def test_values_are_float64s_and_types_are_eagers(epilogue, dtype):
    acc, w = random_tensor(M, N), random_tensor(N, dtype=dtype, seed=1)
    found = traced(epilogue, w, dtype=dtype)

    results = outputs(found, acc)

    nodes = [found.program.nodes[output] for output in found.program.outputs]
    eager = as_tuple(epilogue(acc.to(dtype, copy=True), w))
    assert [(node.shape, node.dtype) for node in nodes] == [(tensor.shape, tensor.dtype) for tensor in eager]
    for result, expected in zip(results, as_tuple(epilogue(acc.double(), w.double())), strict=True):
        torch.testing.assert_close(result.double(), expected.double(), rtol=2e-5, atol=2e-5)
    assert torch.equal(acc, random_tensor(M, N))
    assert not found.own_gradient


@pytest.mark.parametrize("name", sorted(EPILOGUES.keys() - {"uses_out"}))
def test_gradients_are_float64s(name):
    def gradients(function, dtype):
        leaves = [random_tensor(M, N, dtype=dtype).requires_grad_(), random_tensor(N, dtype=dtype).requires_grad_()]
        results = [result for result in as_tuple(function(leaves[0] * 1, leaves[1])) if result.requires_grad]
        loss = sum((result * random_tensor(result.numel(), seed=2).view(result.shape)).sum() for result in results)
        return torch.autograd.grad(loss, leaves, materialize_grads=True)

    found = gradients(lambda acc, w: outputs(traced(EPILOGUES[name], w, dtype=torch.float32), acc), torch.float32)

    expected = gradients(EPILOGUES[name], torch.float64)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4, check_dtype=False)


@every_epilogue
def test_the_program_is_the_same_on_cuda_and_in_inference_mode(epilogue):
    w = random_tensor(N, dtype=BF16)
    with torch.inference_mode():
        variants = [(torch.nn.Parameter(w), CPU), (w.clone(), CPU), (w.to("meta"), CUDA)]

    programs = set()
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        with mode():
            programs |= {traced(epilogue, capture, device=device).program for capture, device in variants}

    assert len(programs) == 1


def random_view(rng, x):
    dim = rng.randrange(x.ndim)
    size = x.shape[dim]
    start, step, other = rng.randrange(size), rng.randint(1, 3), rng.randrange(x.ndim)
    return rng.choice(
        [
            lambda: x.transpose(dim, other),
            lambda: x.movedim(dim, 0),
            lambda: x[(*[slice(None)] * dim, slice(start, None, step))],
            lambda: x[(*[slice(None)] * dim, slice(None, start + 1, step))],
            lambda: x.select(dim, start).unsqueeze(-1),
            lambda: x.chunk(step, dim)[-1],
            lambda: x.unflatten(dim, (2, -1)) if size % 2 == 0 else x.unsqueeze(dim),
            lambda: x.reshape(-1),
            lambda: x.contiguous(),
            lambda: x.diagonal(0, dim, other) if dim != other else x.detach(),
            lambda: x.expand(2, *x.shape)[1],
            lambda: x.view(torch.int64).view(torch.float64),
            lambda: torch.cat([x, -x], dim),
            lambda: x * 2,
        ]
    )()


@pytest.mark.parametrize("seed", range(10))
def test_random_chains_of_views_and_writes_match_eager(seed):
    def epilogue(acc, case):
        rng, pool = random.Random(case), [acc]
        for _ in range(14):
            x = rng.choice(pool[-4:] if rng.random() < 0.7 else pool)
            if rng.random() < 0.65:
                pool.append(random_view(rng, x))
            else:
                scalar, ramp = rng.choice(pool).sum(), torch.arange(x.numel()).view(x.shape)
                write, operand = rng.choice(
                    [(x.mul_, 2), (x.add_, ramp), (x.copy_, ramp), (x.fill_, 3), (x.sub_, scalar)]
                )
                write(operand)
        return pool

    acc = torch.arange(144.0, dtype=torch.float64).view(4, 3, 12)
    for case in range(40 * seed, 40 * seed + 40):
        results = outputs(traced(epilogue, case, shape=acc.shape, dtype=acc.dtype), acc)

        torch.testing.assert_close(results, epilogue(acc.clone(), case), msg=f"case {case}")


@pytest.mark.parametrize("shape", [(0, N), (1, N), (M, 0), (2, 1, N)], ids=str)
def test_empty_and_single_rows(shape):
    def epilogue(acc):
        acc[..., ::2] *= 2
        return torch.cat([acc, acc.relu()], -1), acc.sum(-2)

    acc = random_tensor(*shape)

    torch.testing.assert_close(outputs(traced(epilogue, shape=shape), acc), list(epilogue(acc.clone())))


@pytest.mark.parametrize("epilogue", [fills_halves, fills_alternate_columns, masks])
def test_writes_become_ops_that_fuse(epilogue):
    assert set(ops(traced(epilogue, random_tensor(N, dtype=BF16)))) <= {
        "mul",
        "neg",
        "lt",
        "gt",
        "where",
        "masked_fill",  # torch 2.16 writes a number through a mask with it
        "scalar_tensor",
    }


def stores_in_bf16(acc):
    out = torch.empty_like(acc)
    out[:] = acc.float()
    return out


@pytest.mark.parametrize(
    ("epilogue", "expected"),
    [
        (lambda acc: acc.to(BF16), 257),
        (lambda acc: acc.mul_(torch.ones(1)), 257),
        (lambda acc: acc.float().sum(-1, dtype=BF16), 257),
        (lambda acc: torch.stack([acc, acc.float()])[0], 257),
        (lambda acc: acc.float().to(BF16).float(), 256),
        (lambda acc: acc.float().bfloat16(), 256),
        (lambda acc: acc.float().type_as(acc), 256),
        (lambda acc: acc.float().type(acc.type()), 256),
        (lambda acc: acc.float().to(acc.device, acc.dtype), 256),
        (lambda acc: torch.as_tensor(acc.float(), dtype=BF16), 256),
        (lambda acc: (acc * 16 + 1).half() / 16, 257),
        (lambda acc: acc.view(torch.int16).view(BF16), 256),
        (stores_in_bf16, 256),
    ],
)
def test_only_casts_that_the_user_wrote_round(epilogue, expected):
    assert run(epilogue, torch.tensor([[257.0]])).item() == expected  # bf16 cannot hold 257


def test_bit_views_of_another_size_see_the_nominal_dtype():
    acc = random_tensor(M, N)

    assert torch.equal(run(lambda acc: acc.view(torch.uint8), acc), acc.to(BF16).view(torch.uint8))


def test_e4m3_saturates_and_keeps_nan_and_the_gradient():
    acc = torch.tensor([[1e6, -torch.inf, torch.nan, 1.06]], requires_grad=True)

    result = run(lambda acc: acc.to(torch.float8_e4m3fn).float(), acc)

    torch.testing.assert_close(result, torch.tensor([[448, -448, torch.nan, 1]]), equal_nan=True)
    assert torch.autograd.grad(result.sum(), acc)[0].tolist() == [[1, 1, 1, 1]]


def test_nan_to_num_stays_finite_once_stored():
    assert run(torch.nan_to_num, torch.tensor([[torch.inf]]), dtype=torch.float16).item() == 65504


def test_evaluate_drops_only_values_that_nothing_can_want():
    found = traced(lambda acc: acc.sin().cos().exp().tanh() + acc)
    values = {0: torch.ones(M, N)}

    evaluate(found.program, [1, 2, 3, 4], values, (), (), CPU, keep=[2])

    assert sorted(values) == [0, 2, 4]


@pytest.mark.parametrize("dtype", [BF16, torch.float16, torch.float32, torch.float64, torch.int8], ids=str)
@pytest.mark.parametrize(
    ("left", "right"),
    [((5, 301), (301, 3)), ((1, 9), (9, 1)), ((0, 4), (4, 3)), ((2, 0), (0, 3)), ((2, 1, 3, 7), (4, 7, 5))],
)
def test_the_product_is_unrounded_even_under_autocast(dtype, left, right):
    scale = 40 if dtype == torch.int8 else 1
    a, b = ((random_tensor(*shape) * scale).clamp(-128, 127).to(dtype) for shape in (left, right))

    with torch.autocast("cpu", BF16):
        result = product(a, b)

    if dtype == torch.int8:
        torch.testing.assert_close(result, (a.long() @ b.long()).int())
    else:
        torch.testing.assert_close(result, (a.double() @ b.double()).to(held(dtype)), rtol=1e-5, atol=1e-4)
