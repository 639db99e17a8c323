"""A traced epilogue, run by the reference back end, gives what the function itself gives."""

import collections
import gc
import random
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from gemmsmith._backends.reference import evaluate, product
from gemmsmith._epilogue.builder import MAX_NODES
from gemmsmith._epilogue.trace import NeedsValues, is_tracing, trace
from gemmsmith._errors import EpilogueError
from gemmsmith._ir import held

CPU, CUDA = torch.device("cpu"), torch.device("cuda", 0)
BF16 = torch.bfloat16
M, N = 6, 16


def random_tensor(*shape, dtype=torch.float32, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def traced(epilogue, *args, shape=(M, N), dtype=BF16, device=CPU, **options):
    known = [argument for argument in args if isinstance(argument, torch.Tensor)]
    return trace(epilogue, args, known, shape, dtype, device, **options)


def outputs(found, acc):
    """The outputs as they are held, before the rounding that storing them would add."""
    values = {0: acc}
    evaluate(found.program, range(1, len(found.program.nodes)), values, found.inputs, found.numbers, CPU)
    return [values[output] for output in found.program.outputs]


def run(epilogue, acc, *args, dtype=BF16):
    (result,) = outputs(traced(epilogue, *args, shape=tuple(acc.shape), dtype=dtype), acc)
    return result


def as_tuple(result):
    return (result,) if isinstance(result, torch.Tensor) else tuple(result)


def ops(found):
    return [str(node.op).split(".")[1] for node in found.program.nodes if node.kind == "op"]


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


@pytest.mark.parametrize(
    "epilogue",
    [
        lambda acc, s: s - acc * s / s,
        lambda acc, s: torch.add(acc, acc, alpha=s),
        lambda acc, s: F.leaky_relu(acc, s),
        lambda acc, s: F.softplus(acc, s, 20 * s),
        lambda acc, s: F.layer_norm(F.rms_norm(acc, (N,), eps=s), (N,), eps=s),
        lambda acc, s: torch.where(acc > s, acc.clamp(-s, s), s).masked_fill_(acc < 0, s),
        lambda acc, s: acc * torch.tensor(s) + torch.full_like(acc, s) + acc.clone().fill_(s),
    ],
)
def test_a_new_number_gives_an_equal_program(epilogue):
    acc = random_tensor(M, N)
    traces = {s: traced(epilogue, s) for s in (0.01, 1.0, 2.5)}  # the first two are defaults of some of these ops

    assert len({found.program for found in traces.values()}) == 1
    for s, found in traces.items():
        torch.testing.assert_close(outputs(found, acc)[0], epilogue(acc, s))


def test_an_exponent_is_part_of_the_program():
    assert len({traced(lambda acc, p: acc**p, p).program for p in (2, 3)}) == 2


def test_inputs_are_the_known_then_the_met_then_the_constants():
    unused, used, hidden = (random_tensor(N, seed=seed) for seed in range(3))

    def epilogue(acc, unused, used):
        return acc * torch.tensor([2.0]) + hidden + used

    found = traced(epilogue, unused, used)

    assert [id(tensor) for tensor in found.inputs[:3]] == [id(unused), id(used), id(hidden)]
    assert (len(found.inputs), found.constants) == (4, 1)
    torch.testing.assert_close(outputs(found, torch.ones(M, N))[0], (2 + hidden + used).expand(M, N))


@pytest.mark.parametrize("epilogue", [None, lambda acc: acc])
def test_bias_is_added_unrounded_and_leaves_the_dtype(epilogue):
    bias = torch.full((N,), 257.0)

    found = trace(epilogue, (), [bias], (M, N), BF16, CPU, bias)

    assert found.program.nodes[found.program.outputs[0]].dtype == BF16
    assert {(node.name, node.line) for node in found.program.nodes[2:]} == {("bias", None)}
    assert outputs(found, torch.zeros(M, N))[0].unique().tolist() == [257]


def test_nodes_name_the_users_call_and_line_and_dead_ones_go():
    def epilogue(acc):
        acc.exp()
        return F.softmax(acc, -1)

    (_, node) = traced(epilogue).program.nodes

    assert (node.name, node.line.file, node.line.text) == ("softmax", __file__, "return F.softmax(acc, -1)")
    assert node.args[1] == 1


@pytest.mark.parametrize("kind", [tuple, list, collections.namedtuple("Pair", "a b")._make, torch.return_types.max])
def test_the_container_rebuilds_what_was_returned(kind):
    rebuilt = traced(lambda acc: kind([acc, -acc])).container([1, 2])

    assert (type(rebuilt), list(rebuilt)) == (type(kind([1, 2])), [1, 2])


def test_the_products_device_can_be_named_with_no_gpu():
    def epilogue(acc, scale):
        assert (acc.device, acc.is_cuda, (acc + 1).device, scale.device) == (CUDA, True, CUDA, CPU)
        ones = torch.ones(N, device="cuda") * torch.ones(N).cuda() * torch.tensor([1.0], device=acc.device)
        ones = ones * torch.as_tensor(torch.ones(N), device=acc.device)
        with torch.device("cuda"):
            return acc.to("cuda:0") * scale * ones + torch.arange(N)

    found = traced(epilogue, torch.tensor(3.0), device=CUDA)

    torch.testing.assert_close(outputs(found, torch.ones(M, N))[0], (3.0 + torch.arange(N)).expand(M, N))


def test_an_output_on_another_device_is_moved_last():
    last = traced(lambda acc: acc.cpu() * 2, device=CUDA).program.nodes[-1]

    assert (last.op, last.kwargs) == (torch.ops.aten._to_copy.default, (("device", CPU),))


@pytest.mark.parametrize(
    "function",
    [
        *(torch.square, torch.exp, torch.exp2, torch.sum, torch.mean, torch.arcsin, torch.special.log1p, F.softplus),
        *(torch.linalg.norm, torch.linalg.vector_norm, F.silu, F.normalize),
        lambda x: F.rms_norm(x, (8,)),
        lambda x: torch.special.softmax(x, -1),
        lambda x: torch.linalg.vecdot(x, x.float()),
    ],
)
def test_dtypes_follow_cuda_autocast(function):
    cuda, dtype = torch.device("cuda", 0), torch.get_autocast_dtype("cuda")
    torch.set_autocast_enabled("cuda", True)  # the context manager does nothing without a GPU
    try:
        program = trace(function, (), [], (4, 8), dtype, cuda).program
        with FakeTensorMode():
            want = function(torch.empty(4, 8, dtype=dtype, device=cuda))
    finally:
        torch.set_autocast_enabled("cuda", False)

    assert program.nodes[program.outputs[0]].dtype == want.dtype


def test_a_module_class_is_told_from_an_instance():
    with pytest.raises(EpilogueError, match=r"Pass an instance: GELU\(\)"):
        trace(torch.nn.GELU, (), [], (4, 8), BF16, torch.device("cpu"))


def test_products_in_an_epilogue_follow_autocast():
    acc, w = random_tensor(M, N), random_tensor(N, N)

    with torch.autocast("cpu", BF16):
        found = traced(lambda acc, w: acc @ w, w)
        (result,) = outputs(found, acc)

    assert found.program.nodes[-1].dtype == BF16
    torch.testing.assert_close(result, acc @ w)


def test_random_ops_draw_when_run_and_not_when_traced():
    def epilogue(acc):
        torch.rand_like(acc)
        return F.dropout(acc, 0.3) + torch.randn(N) + F.rrelu(acc, training=True)

    acc, state = random_tensor(M, N), torch.get_rng_state()
    found = traced(epilogue)
    assert torch.equal(torch.get_rng_state(), state)

    (result,) = outputs(found, acc)

    torch.set_rng_state(state)
    torch.testing.assert_close(result, epilogue(acc))


@torch.library.custom_op("gemmsmith_test::both_signs", mutates_args=())
def both_signs(x: torch.Tensor, scale: float) -> tuple[torch.Tensor, torch.Tensor]:
    return x * scale, -x


@both_signs.register_fake
def _(x, scale):
    return torch.empty_like(x), torch.empty_like(x)


@torch.library.custom_op("gemmsmith_test::double_", mutates_args=["x"])
def double_(x: torch.Tensor) -> None:
    x.mul_(2)


@torch.library.custom_op("gemmsmith_test::no_meta_kernel", mutates_args=())
def no_meta_kernel(x: torch.Tensor) -> torch.Tensor:
    return x.sum(0)


def test_custom_ops_get_the_nominal_dtype_and_may_mutate():
    def epilogue(acc):
        double_(acc[:, :4])
        return both_signs(acc, 0.5)

    acc = random_tensor(M, N)

    torch.testing.assert_close(outputs(traced(epilogue), acc), list(epilogue(acc.to(BF16))), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("epilogue", "name"),
    [
        (lambda acc: (acc * 2)[acc > 0] + 1, "getitem"),
        (lambda acc: acc[F.dropout(acc) > 0], "getitem"),
        (lambda acc: acc.flatten()[acc.flatten().relu().nonzero()], "nonzero"),
        (lambda acc: acc.sum() * acc.detach().round().unique(return_counts=True)[1], "unique"),
    ],
)
def test_shapes_that_depend_on_values_need_the_product(epilogue, name):
    with pytest.raises(NeedsValues) as raised:
        traced(epilogue)
    assert (raised.value.name, raised.value.line.file) == (name, __file__)

    acc = random_tensor(M, N).requires_grad_()
    values = {0: acc}
    torch.manual_seed(0)
    (output,) = (found := traced(epilogue, values=values, evaluate=evaluate)).program.outputs

    torch.manual_seed(0)
    expected = epilogue(acc)
    assert (found.program.nodes[output].shape, found.program.nodes[output].dtype) == (expected.shape, BF16)
    torch.testing.assert_close(values[output], expected)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), acc) for y in (values[output], expected)))


def test_an_op_with_no_meta_kernel_needs_the_product_even_if_errors_are_caught():
    def epilogue(acc):
        try:
            return no_meta_kernel(acc)
        except Exception:
            return acc

    with pytest.raises(NeedsValues, match="no_meta_kernel"):
        traced(epilogue)

    values = {0: torch.ones(M, N)}
    with torch.inference_mode():
        (output,) = traced(epilogue, values=values, evaluate=evaluate).program.outputs

    torch.testing.assert_close(values[output], torch.full((N,), M, dtype=BF16))


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def clips_out_of_sight(acc):
    acc.data.clamp_(-1, 1)
    return acc


def hooks(acc):
    acc.register_hook(torch.neg)
    return acc


@pytest.mark.parametrize("epilogue", [Reverse.apply, torch.no_grad()(torch.exp), clips_out_of_sight, hooks])
def test_a_gradient_that_replay_would_get_wrong_is_flagged(epilogue):
    assert traced(epilogue).own_gradient
    with torch.no_grad():
        assert not traced(epilogue).own_gradient


def test_detach_stops_the_gradient():
    acc = random_tensor(M, N).requires_grad_()

    result = run(lambda acc: acc + (acc.round() - acc).detach(), acc)

    assert torch.equal(torch.autograd.grad(result.sum(), acc)[0], torch.ones(M, N))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_the_epilogue_sees_the_callers_grad_mode(mode):
    with mode():
        enabled = torch.is_grad_enabled()
        found = traced(lambda acc: acc.sin() if torch.is_grad_enabled() else acc.cos())
        assert torch.is_grad_enabled() == enabled

    assert ops(found) == ["sin" if enabled else "cos"]


def test_checkpointing_does_not_count_what_a_trace_saves():
    w, first = random_tensor(N).requires_grad_(), [True]

    def block(x):
        if first:
            traced(lambda acc, w: (acc * Reverse.apply(w)).sin(), w)
            first.clear()
        return x.exp()

    checkpoint(block, w, use_reentrant=False).sum().backward()

    torch.testing.assert_close(w.grad, w.exp())


class Wrapper(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return NotImplemented


@pytest.mark.parametrize(
    ("epilogue", "message"),
    [
        (lambda acc, w: acc if acc.amax() > 1 else -acc, "branches on a tensor's value"),
        (lambda acc, w: acc if w[0] else -acc, "branches on a tensor's value"),
        (lambda acc, w: torch.cond(w[0] > 0, torch.sin, torch.cos, (acc,)), "uses cond"),
        (lambda acc, w: acc * w[0].item(), "reads a tensor's value"),
        (lambda acc, w: acc * float(acc.sum()), "reads a tensor's value"),
        (lambda acc, w: acc * w.tolist()[0], "reads a tensor's value"),
        (lambda acc, w: acc.numpy(), "reads a tensor's value"),
        (lambda acc, w: acc[:, : w.argmax()], "reads a tensor's value"),
        (lambda acc, w: torch.tensor([acc.sum()]), "reads a tensor's value"),
        (lambda acc, w: acc + acc.data_ptr(), "asks for a tensor's memory"),
        (lambda acc, w: w.add_(acc[0]), "writes to a tensor that it captured"),
        (lambda acc, w: w.data[2:].zero_(), "writes to a tensor that it captured"),
        (lambda acc, w: w.unsqueeze_(0), "writes to a tensor that it captured"),
        (lambda acc, w: torch.sum(acc, 0, out=w), "writes to a tensor that it captured"),
        (lambda acc, w: F.batch_norm(acc, w, w, training=True), "writes to a tensor that it captured"),
        (lambda acc, w: double_(w), "writes to a tensor that it captured"),
        (lambda acc, w: acc + w[:5], r"\[6, 16\] and \[5\] do not broadcast"),
        (lambda acc, w: acc[0].add_(acc), "does not fit"),
        (lambda acc, w: acc.int().mul_(0.5), "cannot be written"),
        (lambda acc, w: acc[:1].expand(M, N).add_(1), "share memory"),
        (lambda acc, w: torch.cat([acc, w]), "Cannot cat"),
        (lambda acc, w: acc.t().view(-1), "view size is not compatible"),
        (lambda acc, w: acc & acc, "fails here"),
        (lambda acc, w: acc.cuda() + w, "mixes tensors on cuda and cpu"),
        (lambda acc, w: None, "returns None"),
        (lambda acc, w: (acc, 2), "returns a tuple that holds a value of type int"),
        (lambda acc, w: {"y": acc}, "returns a value of type dict"),
    ],
)
def test_errors_give_the_cause_and_the_users_line(epilogue, message):
    w = torch.ones(N, dtype=BF16)

    with pytest.raises(EpilogueError, match=message) as raised:
        traced(epilogue, w)

    assert str(raised.value).startswith(f"{__file__}:{epilogue.__code__.co_firstlineno}: the epilogue ")
    assert "    (lambda acc, w: " in str(raised.value)
    assert torch.equal(w, torch.ones(N, dtype=BF16))
    assert not is_tracing()


def test_other_errors_keep_their_type():
    with pytest.raises(IndexError, match=rf"(?s)test_trace.py:\d+: .*index {N} is out of bounds"):
        traced(lambda acc: acc[:, N])
    with pytest.raises(KeyError, match="mine"):
        traced(lambda acc: {}["mine"])


def test_a_subclass_with_its_own_dispatch_is_refused_only_if_used():
    wrapper = torch.Tensor._make_wrapper_subclass(Wrapper, (N,))

    assert ops(traced(lambda acc, w: acc * w.shape[0], wrapper)) == ["mul"]
    with pytest.raises(EpilogueError, match="uses a Wrapper"):
        traced(lambda acc, w: acc * w, wrapper)


def test_an_endless_loop_hits_the_limit():
    def epilogue(acc):
        while True:
            acc = acc + 1

    with pytest.raises(EpilogueError, match=f"more than {MAX_NODES} operations"):
        traced(epilogue)


def test_a_compiled_function_is_traced_through_and_still_compiles_later():
    graphs = []
    compiled = torch.compile(
        lambda x: x.sin() * 2, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True
    )

    assert ops(traced(compiled)) == ["sin", "mul"]
    assert not graphs
    compiled(torch.ones(2))
    assert len(graphs) == 1


def test_outer_modes_see_nothing_of_a_trace():
    seen = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **kwargs or {})

    with Watch():
        traced(lambda acc: acc.exp() * is_tracing())
        torch.ones(1)

    assert seen == [torch.ops.aten.ones.default]


def test_threads_trace_at_once():
    w = random_tensor(N, dtype=BF16)
    epilogues = [swiglu, rope, writes_through_views, masks] * 10

    with ThreadPoolExecutor(4) as pool:
        programs = list(pool.map(lambda epilogue: traced(epilogue, w).program, epilogues))

    assert programs == [traced(epilogue, w).program for epilogue in epilogues]


def test_a_trace_keeps_no_capture_alive():
    w = random_tensor(N)
    alive = weakref.ref(w)

    gc.disable()
    try:
        program = traced(rope, w).program
        del w
        assert alive() is None and program.outputs
    finally:
        gc.enable()


def test_a_first_trace_imports_nothing_heavy():
    script = """
import sys, torch, torch.nn.functional as F
from gemmsmith._epilogue.trace import trace
w = torch.ones(8)
def epilogue(acc):
    a, b = F.rms_norm(acc + w, (8,)).chunk(2, -1)
    out = torch.empty_like(acc)
    out[:] = torch.cat([F.gelu(a) * b, F.dropout(a).to(acc.dtype)], -1)
    return out.mul_(2), F.glu(out).softmax(-1).amax(0), w[torch.arange(4)]
trace(epilogue, (), [w], (4, 8), torch.bfloat16, torch.device("cpu"))
print([name for name in ("sympy", "torch._dynamo", "torch._inductor") if name in sys.modules])
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout == "[]\n"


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
