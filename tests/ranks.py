"""The cases of test_sharding.py, which every rank runs. It prints how each ended, as JSON.

    ranks.py STORE RANK RANKS CASE...

The oracle is the same function in one process, in float64, with PyTorch's products.
"""

import copy
import datetime
import itertools
import json
import os
import random
import sys
import traceback
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.experimental import implicit_replication
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import gemmsmith as gs

R, P, S0, S1, S2 = Replicate(), Partial(), Shard(0), Shard(1), Shard(2)
MESHES = {}


def mesh(*shape):
    shape = shape or (dist.get_world_size(),)
    if shape not in MESHES:
        MESHES[shape] = init_device_mesh("cpu", shape, mesh_dim_names=("dp", "tp")[-len(shape) :])
    return MESHES[shape]


def place(tensor, placement, on=None):
    """The terms of a partial tensor differ between ranks."""
    on, wanted = on or mesh(), placement if isinstance(placement, tuple) else (placement,)
    made = distribute_tensor(tensor, on, [R if p == P else p for p in wanted], src_data_rank=None)
    part = made.to_local()
    for p, ranks, rank in zip(wanted, on.shape, on.get_coordinate(), strict=True):
        part = part * (rank + 1) / sum(range(ranks + 1)) if p == P else part
    return DTensor.from_local(part, on, wanted, shape=tensor.shape, stride=made.stride())


def listed(results):
    return [results] if isinstance(results, torch.Tensor) else list(results)


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def close(got, want, tolerance=1e-4):
    torch.testing.assert_close(whole(got).double(), want.double(), rtol=tolerance, atol=tolerance)


class Eager:
    """PyTorch's products, under our names."""

    @staticmethod
    def matmul(a, b, epilogue=None, *args, bias=None):
        acc = a @ b if bias is None else a @ b + bias
        return epilogue(acc, *args) if epilogue else acc

    @staticmethod
    def linear(x, w, *rest, bias=None):
        return Eager.matmul(x, w.t(), *rest, bias=bias)

    @staticmethod
    def mm_plus_mm(a, b, c, d, *rest):
        return Eager.matmul(a, b, *rest, bias=c @ d)

    @staticmethod
    def flex_gemm(op, args, epilogue, gemm_kwargs):
        return epilogue(op(*args, **gemm_kwargs))

    @staticmethod
    def linear_cross_entropy(x, w, target, bias, **options):
        return F.cross_entropy(F.linear(x, w, bias).movedim(-1, 1), target, **options)


def check(function, tensors, placements, *, on=None, collectives=None, gives=None, oracle=Eager, compiled=None):
    """`function` takes the library, and then tensors: of these shapes, or these themselves."""
    tensors = [torch.randn(t) if isinstance(t, tuple) else t for t in tensors]
    given = [place(t, p, on).requires_grad_(t.is_floating_point()) for t, p in zip(tensors, placements, strict=True)]
    exact = [
        t.to(torch.float64 if oracle is Eager else t.dtype, copy=True) if t.is_floating_point() else t for t in tensors
    ]
    want = listed(function(oracle, *(t.requires_grad_(t.is_floating_point()) for t in exact)))
    if collectives is None:
        got = listed((compiled or function)(gs, *given))
    else:
        with CommDebugMode() as seen:
            got = listed((compiled or function)(gs, *given))
        assert seen.get_total_counts() == collectives, seen.get_comm_counts()
    assert all(isinstance(one, DTensor) for one in got)
    if gives is not None:
        assert [one.placements[-1] for one in got] == gives, [one.placements for one in got]
    for one, right in zip(got, want, strict=True):
        close(one, right)
    seeds = [torch.randn(one.shape) for one in want]
    for results in (got, want):
        sum((whole(one) * seed).sum() for one, seed in zip(results, seeds, strict=True)).backward()
    for one, right in zip(given, exact, strict=True):
        if right.grad is not None:
            close(one.grad, right.grad)


def swiglu(acc):
    gate, up = acc.chunk(2, dim=-1)
    return F.silu(gate) * up


def head_norm(acc):
    return F.rms_norm(acc.view(len(acc), -1, 4), (4,)).flatten(1)


def residual(lib, x, w, bias, r):
    return lib.linear(x, w, lambda acc: F.gelu(acc) + r, bias=bias)


def through(epilogue):
    return lambda lib, x, w, *args: lib.linear(x, w, epilogue, *args)


RESIDUAL = [(5, 7), (9, 7), (9,), (5, 9)]  # no size divides by two


def rows_and_columns_stay_where_they_are():
    check(residual, RESIDUAL, [S0, R, R, S0], collectives=0, gives=[S0])
    check(residual, RESIDUAL, [R, S0, S0, S1], collectives=0, gives=[S1])
    check(residual, RESIDUAL, [R, S0, R, R], collectives=0, gives=[S1])
    check(through(swiglu), [(3, 5, 4), (6, 4)], [S1, R], collectives=0, gives=[S1])


def a_sharded_depth_is_summed_before_the_epilogue():
    check(residual, RESIDUAL, [S1, S1, R, R], collectives=1, gives=[R])
    check(residual, RESIDUAL, [S1, S1, R, S0], collectives=1, gives=[S0])
    check(through(None), RESIDUAL[:2], [S1, S1], collectives=0, gives=[P])


def acc_crosses_ranks_unrounded():
    x, w = (place(torch.tensor([row], dtype=torch.bfloat16), S1) for row in ([256.0, 1, 1, 1], [1.0, 1, 1, 1]))
    y = gs.linear(x, w, lambda acc: acc - 256)
    assert y.dtype == torch.bfloat16 and y.full_tensor().item() == 3
    a = torch.randint(-128, 128, (3, 5), dtype=torch.int8)
    assert gs.linear(place(a, S1), place(a, S1), lambda acc: acc >> 1).full_tensor().equal(a.int() @ a.int().T >> 1)


def columns_are_gathered_only_where_shards_meet():
    check(through(swiglu), [(5, 4), (8, 4)], [R, S0], collectives=1)
    for width, collectives in ((8, 0), (12, 1)):  # three heads cannot be halved
        check(through(head_norm), [(5, 4), (width, 4)], [R, S0], collectives=collectives)
    for width, collectives in ((8, 0), (6, 1)):
        check(through(lambda acc: acc[:, ::2] * acc[:, 1::2]), [(5, 4), (width, 4)], [R, S0], collectives=collectives)
    check(through(lambda acc: (acc, acc.square().sum(-1))), [(5, 4), (7, 4)], [R, S0], collectives=0, gives=[S1, P])


def an_epilogue_sees_the_whole_tensors_sizes_and_positions():
    def masked(acc):
        rows, columns = (torch.arange(size, device=acc.device) for size in acc.shape)
        return torch.where(rows[:, None] >= columns, acc / acc.shape[-1], torch.tensor([1.0, 2, 3, 4, 5]))

    for placements in ([S0, R], [R, S0]):
        check(through(masked), [(5, 4), (5, 4)], placements, collectives=0)


def a_rank_may_have_no_rows():
    check(residual, [(1, 3), (1, 3), (1,), (1, 1)], [S0, S0, S0, S1])
    check(residual, [(2, 1), (3, 1), (3,), (2, 3)], [S1, S1, R, R])
    check(residual, [(2, 3), (5, 3), (5,), (2, 5)], [S0, R, R, S0], collectives=0)


EPILOGUES = [
    lambda acc, r, v: acc * v + r,
    lambda acc, r, v: swiglu(acc + r),
    lambda acc, r, v: (acc.mT.tanh(), (acc * r).sum(0)),
    lambda acc, r, v: acc - acc.mean(-2, keepdim=True) + v.flip(0),
    lambda acc, r, v: F.layer_norm(acc, v.shape, v) + r.detach(),
    lambda acc, r, v: (acc.logsumexp(-1), acc.max(-2).values),
    lambda acc, r, v: torch.stack([acc[..., 1::2], -acc[..., ::2]], -1).flatten(-2) * v.softmax(0),
    lambda acc, r, v: (acc + r).flatten().cumsum(0),
    lambda acc, r, v: (acc * r).reshape(-1, 2).softmax(-1) * r.sum(),
    lambda acc, r, v: F.pad(acc, (1, 1))[..., 1:, :] + r.sort(-2).values[1:, :1],
]


def any_placements(count, meshes):
    draw = random.Random(0)
    for epilogue, shape in itertools.islice(zip(itertools.cycle(EPILOGUES), itertools.cycle(meshes)), count):
        m, n, k = draw.randint(2, 6), 2 * draw.randint(1, 4), draw.randint(1, 5)
        left, right = draw.choice([((), ()), ((3,), ()), ((), (2,)), ((2, 1), (3,))])
        shapes = [(*left, m, k), (*right, k, n), (n,), (m, n), (n,)]
        placements = [tuple(draw.choice([R, R, P, *map(Shard, range(len(s)))]) for _ in shape) for s in shapes]

        def product(lib, a, b, bias, r, v, epilogue=epilogue):
            return lib.matmul(a, b, epilogue, r, v, bias=bias)

        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", gs.FusionWarning)
                check(product, shapes, placements, on=mesh(*shape))
        except Exception as error:
            raise AssertionError(f"{EPILOGUES.index(epilogue)}: {shapes} as {placements} on {shape}") from error


def random_placements_give_one_processs_values():
    any_placements(10, [(2,), (1, 2), (2, 1)])


def many_random_placements():
    ranks = dist.get_world_size()
    any_placements(150, [(ranks,), (2, ranks // 2), (2, ranks // 2)])


def a_mesh_of_two_dimensions_cuts_two_axes():
    on = mesh(2, dist.get_world_size() // 2)
    check(residual, RESIDUAL, [(S0, R), (R, S0), (R, S0), (S0, S1)], on=on, collectives=0)
    check(residual, RESIDUAL, [(S0, S0), (R, R), (R, R), (S0, S0)], on=on, collectives=0)
    check(residual, RESIDUAL, [(S0, S1), (R, S1), (R, R), (S0, R)], on=on)


def the_other_dense_products_take_them():
    def both(lib, *operands):
        return lib.mm_plus_mm(*operands, torch.tanh)

    def flex(lib, c, a, b):
        return lib.flex_gemm(torch.addmm, (c, a, b), torch.relu, gemm_kwargs={"alpha": 2, "beta": 0.5})

    for placements in ([S0, R, S0, R], [S1, S0, R, R], [R, S1, S0, P]):
        check(both, [(5, 3), (3, 4), (5, 7), (7, 4)], placements)
    check(flex, [(4,), (5, 3), (3, 4)], [S0, R, S1], collectives=0)
    check(lambda lib, a, b: lib.matmul(a, b, torch.tanh), [(5,), (5,)], [S0, S0])
    ids = torch.tensor([2, 0, 1, 1, 2])
    check(through(lambda acc, t, i: acc + t[i]), [(5, 3), (4, 3), (3, 4), ids], [S0, R, R, S0], collectives=0)


def loss_of(reduction):
    return lambda lib, x, w, t, b: lib.linear_cross_entropy(x, w, t, bias=b, reduction=reduction, label_smoothing=0.1)


LOSS = [(3, 2, 4), (7, 4), torch.tensor([[1, -100], [-100, -100], [6, 0]]), (7,)]


def the_loss_counts_every_ranks_rows():
    check(loss_of("none"), LOSS, [S0, R, S0, R], collectives=0, gives=[S0])
    for reduction, placements in (("mean", [S0, R, S0, R]), ("mean", [R, S0, R, S0]), ("sum", [S2, S1, S1, R])):
        check(loss_of(reduction), LOSS, placements, gives=[R])
    x = place(torch.randn(3, 4), S0).requires_grad_()
    loss = gs.linear_cross_entropy(x, place(torch.randn(5, 4), R), torch.full((3,), -100))
    loss.backward()
    assert loss.full_tensor().isnan() and not x.grad.full_tensor().any()


def grouped(lib, a, b, offsets, scale, bias):
    return lib.grouped_matmul(a, b, offsets, lambda acc: acc.sigmoid() * scale, bias=bias)


def experts(lib, x, ids, weights, w_in, w_out, scale=None):
    return lib.moe(x, ids, weights, w_in, w_out, swiglu if scale is None else lambda acc: swiglu(acc) * scale)


def pairs(lib, a, b, c):
    return lib.grouped_matmul([a, c], [b, b], None, torch.tanh)


GROUPED = [(7, 4), (2, 4, 6), torch.tensor([2, 5]), (6,), (2, 6)]
EXPERTS = [(3, 4), torch.tensor([[0, 1], [1, -1], [1, 0]]), (3, 2), (2, 6, 4), (2, 4, 3)]


def groups_and_experts_are_gathered():
    check(grouped, GROUPED, [S0, S0, R, S0, S1], oracle=gs)
    check(lambda lib, a, b, at: lib.grouped_matmul(a, b, at), [(3, 7), (7, 4), GROUPED[2]], [S1, P, R], oracle=gs)
    check(pairs, [(5, 4), (4, 3), (2, 4)], [S0, R, S1], oracle=gs)
    check(experts, EXPERTS, [S0, S0, S0, S0, S2], oracle=gs)
    check(experts, [*EXPERTS, (3,)], [R, R, R, S1, S0, S0], oracle=gs)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return -gradient.sum(0, keepdim=True).expand_as(gradient)


def a_gradient_of_the_users_own_is_kept():
    with pytest.warns(gs.FusionWarning, match="gradient of its own"):
        check(through(lambda acc: Reversed.apply(acc)), [(4, 4), (6, 4)], [S0, R])


def later_calls_see_new_captures_and_placements():
    x, w, r = torch.randn(4, 6), torch.randn(8, 6), torch.randn(4, 8)
    for scale, left, right in ((2.0, S0, S0), (2.0, S0, S0), (3.0, S0, S0), (3.0, S1, S1), (3.0, S0, S1)):
        r = r + 1
        y = gs.linear(place(x, left), place(w, R), lambda acc, r=place(r, right), by=scale: acc * by + r)  # noqa: B008
        close(y, x @ w.T * scale + r)


def out_autocast_and_quantized_results_work():
    x, w, r = torch.randn(5, 64), torch.randn(32, 64), torch.randn(5, 32)
    for left, right in ((S0, R), (S1, S1)):
        out = place(r.clone(), S1)
        assert gs.linear(place(x, left), place(w, right), torch.add, out, out=out) is out
        close(out, x @ w.T + r)
        with torch.autocast("cpu"), torch.inference_mode():
            y = gs.linear(place(x, left), place(w, right), torch.tanh)
        assert y.dtype == torch.bfloat16
        close(y, (x.bfloat16().float() @ w.bfloat16().float().T).tanh(), 1e-2)
    x, w = x.round(), w.round()
    for left, right in ((S0, R), (R, S0)):
        y = gs.linear(place(x, left), place(w, right), lambda acc: gs.quantize(acc, "mxfp4"))
        assert isinstance(y.to_local(), gs.QuantizedTensor)
        close(y, gs.quantize(x @ w.T, "mxfp4").dequantize())


def misuse_is_named():
    x, w = torch.randn(4, 6), torch.randn(4, 6)
    rows, replica = place(x, S0), place(w, R)
    with pytest.raises(RuntimeError, match=r"weight is a plain tensor of \[4, 6\], mixed with DTensors"):
        gs.linear(rows, w)
    with pytest.raises(RuntimeError, match="x is a plain tensor"):
        gs.linear(x, w, lambda acc: acc + replica[:, :4])
    with pytest.raises(RuntimeError, match="the epilogue reads is a plain tensor"):
        gs.linear(rows, replica, lambda acc: acc + x[:, :4])
    with pytest.raises(RuntimeError, match="weight is a plain tensor"):
        gs.linear_cross_entropy(rows, w, torch.zeros(4, dtype=torch.int64))
    with pytest.raises(ValueError, match="must share a mesh"):
        gs.linear(rows, place(w, (R, R), mesh(1, 2)))
    with pytest.raises(ValueError, match=r"a is \[4, 6\] and b is \[4, 6\]"):
        gs.matmul(rows, replica)
    with pytest.raises(TypeError, match="out is a Tensor"):
        gs.linear(rows, replica, out=torch.empty(4, 4))
    with implicit_replication():
        close(gs.linear(rows, w, lambda acc: acc + x[:, :4]), x @ w.T + x[:, :4])


class Linear(nn.Linear):
    def __init__(self, width, height, epilogue=None):
        super().__init__(width, height)
        self.epilogue = epilogue

    def forward(self, x):
        return gs.linear(x, self.weight, self.epilogue, bias=self.bias)


class Block(nn.Module):
    """`first` and `last` are left whole, so they meet the pending tensors that the styles hand on."""

    def __init__(self, width=8, inner=16):
        super().__init__()
        self.first, self.last = Linear(width, width, torch.tanh), Linear(width, width)
        self.up, self.down = Linear(width, inner, F.gelu), Linear(inner, width)

    def forward(self, x):
        y = self.down(self.up(self.first(x)))
        return gs.linear(y, self.last.weight, lambda acc: acc * y + self.last.bias)


def quantized(format):
    model = Block(64, 256)
    for layer in model.children():
        layer.weight = nn.Parameter(gs.quantize(layer.weight.detach(), format), requires_grad=False)
    return model


def tensor_parallel(model, on=None, **options):
    return parallelize_module(model, on or mesh(), {"up": ColwiseParallel(), "down": RowwiseParallel()}, **options)


def fully_sharded(model, on=None):
    for part in (model.up, model.down, model):  # the block reads `last`'s weight without calling it
        fully_shard(part, mesh=on or mesh())
    return model


def check_model(model, spread, batches=1, steps=2):
    """Each of the `batches` goes to its own ranks, and the gradients are those of their mean."""
    parallel, own = spread(copy.deepcopy(model)), dist.get_rank() * batches // dist.get_world_size()
    for _ in range(steps):
        x = torch.randn(batches, 4, model.first.in_features, requires_grad=True)
        mine = x[own].detach().requires_grad_()
        got, want = parallel(mine), model(x)
        got.square().sum().backward()
        (want.square().sum() / batches).backward()
        close(got, want[own])
        close(mine.grad, x.grad[own] * batches)
        for one, right in zip(parallel.parameters(), model.parameters(), strict=True):
            if right.requires_grad:
                close(one.grad, right.grad)
    return parallel


def parallelize_module_gives_one_processs_gradients():
    check_model(Block(), tensor_parallel)


def sequences_may_be_sharded_between_layers():
    model, x = nn.Sequential(Linear(8, 8, torch.tanh), Linear(8, 16, F.gelu), Linear(16, 8)), torch.randn(6, 8)
    styles = {"1": ColwiseParallel(input_layouts=S0), "2": RowwiseParallel(output_layouts=S0)}
    parallel = parallelize_module(copy.deepcopy(model), mesh(), styles)
    got, want = parallel(x.chunk(2)[dist.get_rank()]), model(x)
    got.square().sum().backward()
    want.square().sum().backward()
    close(got, want.chunk(2)[dist.get_rank()])
    close(DTensor.from_local(parallel[0].weight.grad, mesh(), [P]), model[0].weight.grad)
    close(parallel[1].weight.grad, model[1].weight.grad)


def fsdp_gives_one_processs_gradients():
    check_model(Block(), fully_sharded, batches=2)


def quantized_weights_stay_quantized():
    for format in ("int4", "fp8"):
        for spread, batches in ((fully_sharded, 2), (lambda model: tensor_parallel(model, src_data_rank=None), 1)):
            parallel = check_model(quantized(format), spread, batches, steps=1)
            for layer in (parallel.up, parallel.down):
                part = layer.weight.to_local()
                assert isinstance(part, gs.QuantizedTensor) and part.numel() == 64 * 128, (format, type(part))


def fsdp_composes_with_tensor_parallelism():
    on = mesh(2, dist.get_world_size() // 2)
    check_model(Block(), lambda model: fully_sharded(tensor_parallel(model, on["tp"]), on["dp"]), batches=2)


def check_compiled(function, *arguments, backend="aot_eager", **options):
    torch.compiler.reset()
    check(function, *arguments, compiled=torch.compile(function, backend=backend, fullgraph=True), **options)


def a_compiled_product_stays_on_its_shards():
    check_compiled(residual, RESIDUAL, [R, S0, S0, S1], gives=[S1])


def dense_products_compile():
    for backend in ("eager", "aot_eager"):
        for placements in ([S0, R, R, S0], [S1, S1, R, R], [S1, S1, R, S0], [P, S0, P, S0]):
            check_compiled(residual, RESIDUAL, placements, backend=backend)
        check_compiled(through(None), RESIDUAL[:2], [S1, S1], backend=backend, gives=[P])
        check_compiled(through(swiglu), [(5, 4), (8, 4)], [R, S0], backend=backend)
        check_compiled(through(lambda acc: (acc.sum(1), acc.sum(1) * 2)), [(5, 4), (8, 4)], [R, S0], backend=backend)


def the_other_products_compile():
    def by_group(lib, a, b, scales):
        return lib.grouped_matmul(a, b, GROUPED[2], torch.mul, lib.per_group(scales))

    for backend in ("eager", "aot_eager"):
        check_compiled(loss_of("mean"), LOSS, [S0, S0, S0, R], backend=backend)
        check_compiled(grouped, GROUPED, [S0, S0, R, S0, S1], oracle=gs, backend=backend)
        check_compiled(by_group, [*GROUPED[:2], (2, 6)], [S0, S0, S0], oracle=gs, backend=backend)
        check_compiled(pairs, [(5, 4), (4, 3), (2, 4)], [S0, R, S1], oracle=gs, backend=backend)
        check_compiled(experts, EXPERTS, [S0, S0, S0, S0, S2], oracle=gs, backend=backend)
        with pytest.warns(gs.FusionWarning, match="gradient of its own"):
            warnings.simplefilter("always")
            check_compiled(through(lambda acc: Reversed.apply(acc)), [(4, 4), (6, 4)], [S0, R], backend=backend)


def a_compiled_product_takes_new_sizes_and_numbers():
    def scaled(lib, x, w, bias, r):
        return lib.linear(x, w, lambda acc: swiglu(acc) * scale + r, bias=bias)

    def sized(lib, x, w, bias, r):
        return lib.linear(x, w, lambda acc: swiglu(acc) * scale / acc.shape[0] + r, bias=bias)

    def clipped(lib, x, w, bias, r):
        return lib.linear(x, w, lambda acc: acc[:17].exp().sum(0), bias=bias / 100)

    for function, placements, most in (
        (scaled, [S0, R, R, S0], 3),
        (scaled, [S1, S1, R, R], 3),
        (scaled, [R, S0, S0, R], 3),
        (sized, [S0, R, R, S0], 6),
        (clipped, [S0, R, R, S0], 6),
    ):
        torch.compiler.reset()
        counter = CompileCounterWithBackend("aot_eager")
        compiled = torch.compile(function, backend=counter, fullgraph=True)
        for rows, scale in ((4, 0.5), (14, 0.75), (16, 1.5), (18, 2.5), (22, 2.5), (19, 1.25)):  # noqa: B007
            x = torch.randn(rows, 10) / 4
            check(function, [x, (12, 10), (12,), (rows, 6)], placements, compiled=compiled)
        assert counter.frame_count <= most, (function.__name__, placements, counter.frame_count)


def parallel_models_compile():
    def compiled(spread, **options):
        torch.compiler.reset()
        return lambda model: torch.compile(spread(model), **options)

    check_model(Block(), compiled(tensor_parallel, fullgraph=True))
    check_model(Block(), compiled(fully_sharded, backend="aot_eager"), batches=2)
    check_model(quantized("int4"), compiled(fully_sharded, backend="aot_eager"), batches=2)
    locally = lambda model: tensor_parallel(model, src_data_rank=None)  # noqa: E731
    check_model(quantized("int4"), compiled(locally, backend="aot_eager", fullgraph=True))


def main(store, rank, ranks, *cases):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    patience = datetime.timedelta(seconds=60)
    dist.init_process_group("gloo", f"file://{store}", patience, world_size=int(ranks), rank=int(rank))
    warnings.simplefilter("error", gs.RetraceWarning)
    faults = {}
    for case in cases:
        torch.manual_seed(0)
        try:
            globals()[case]()
            faults[case] = None
        except (Exception, pytest.fail.Exception):
            faults[case] = traceback.format_exc()
    dist.destroy_process_group()
    print(json.dumps(faults))


if __name__ == "__main__":
    main(*sys.argv[1:])
