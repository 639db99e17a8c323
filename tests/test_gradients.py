"""Gradients are those of the user's own function in float64, and cost no more memory than eager PyTorch's."""

import gc
import subprocess
import sys
import warnings
import weakref
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from epilogues import add, bias_gelu, swiglu
from harness import double
from test_fusion import FUSED, K, M, N
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import gemmsmith as gs
from gemmsmith import _call

BF16, FP32 = torch.bfloat16, torch.float32
# Of the gradient's norm. A 16-bit one is rounded where it is saved, in the gradient of acc, and at the end.
TOLERANCE = {BF16: 8e-3, torch.float16: 1e-3, FP32: 2e-5, torch.float64: 2e-5}

pytestmark = pytest.mark.filterwarnings("error::gemmsmith.RetraceWarning")


def trainable(*tensors):
    return [t.detach().requires_grad_(t.is_floating_point()) for t in tensors]


def eager(op, operands, epilogue=None, *args, bias=None):
    if op is gs.linear:
        acc = operands[0] @ (operands[1] if operands[1].ndim == 1 else operands[1].mT)
    else:
        acc = sum(map(torch.matmul, operands[::2], operands[1::2]))
    acc = acc if bias is None else acc + bias
    return acc if epilogue is None else epilogue(acc, *args)


def assert_near(got, want, tolerance):
    assert (got is None) == (want is None)
    if got is not None:
        assert got.shape == want.shape
        assert (got.double() - want).norm() <= tolerance * want.double().norm() + 1e-6


def check(machine, operands, epilogue=None, *args, op=gs.linear, bias=None, used=None, fused=True, slack=1, **options):
    """Compares values and gradients. `used` are the outputs that get a gradient. Returns the gradients."""
    given = [*operands, *args, bias]
    exact = [t if t is None else double(t.detach()).requires_grad_(t.requires_grad) for t in given]
    count, tolerance = len(operands), TOLERANCE[operands[0].dtype] * slack
    want = tree_leaves(eager(op, exact[:count], epilogue, *exact[count:-1], bias=exact[-1]))
    with warnings.catch_warnings():
        warnings.simplefilter("error" if fused else "ignore", gs.FusionWarning)
        got = tree_leaves(op(*operands, epilogue, *args, bias=bias, backend=machine.backend, **options))
        assert [y.requires_grad for y in got] == [y.requires_grad for y in want]
        for y, expected in zip(got, want, strict=True):
            assert_near(y, expected, tolerance)
        used = [i for i, y in enumerate(got) if y.requires_grad] if used is None else used
        seeds = [machine.randn(*got[i].shape).to(got[i]) for i in used]
        places = [i for i, t in enumerate(given) if t is not None and t.requires_grad]
        found = torch.autograd.grad([got[i] for i in used], [given[i] for i in places], seeds, allow_unused=True)
    expected = torch.autograd.grad(
        [want[i] for i in used],
        [exact[i] for i in places],
        [seed.to(want[i]) for seed, i in zip(seeds, used, strict=True)],
        allow_unused=True,
    )
    for gradient, reference in zip(found, expected, strict=True):
        assert_near(gradient, reference, tolerance)
    return found


def saved_bytes(function, *tensors):
    """What autograd holds beyond `tensors` themselves."""
    storages = {}

    def pack(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor), warnings.catch_warnings():
        warnings.simplefilter("ignore", gs.FusionWarning)
        result = function(*tensors)
    for tensor in tensors:
        storages.pop(tensor.untyped_storage().data_ptr(), None)
    del result
    return sum(storages.values())


def heads(acc):
    return acc.unflatten(-1, (-1, 64))


def block_scaled(acc):
    scale = heads(acc).float().abs().amax(-1, keepdim=True)
    return (heads(acc) / scale).flatten(1).to(acc.dtype), scale


def targets(acc):
    return torch.arange(len(acc), device=acc.device) * 7 % acc.shape[1]


REDUCTIONS = {
    "row sums": (lambda acc: acc.sum(-1),),
    "column means": (lambda acc, w: (acc * w).mean(0), (M, 1)),
    "everything": (lambda acc: acc.square().mean(),),
    "residual and squares": (lambda acc, r: (h := acc + r, h.float().square().sum(-1)), (M, N)),
    "amax": (lambda acc, w: (acc * w).amax(-1), (N,)),
    "amin of columns": (lambda acc: acc.amin(0),),
    "max": (lambda acc: acc.max(),),
    "max and its place": (lambda acc: tuple(acc.max(-1)),),
    "logsumexp": (lambda acc: acc.logsumexp(-1),),
    "gather": (lambda acc: acc.gather(1, targets(acc)[:, None]),),
    "cross entropy": (lambda acc: F.cross_entropy(acc, targets(acc)),),
    "variance": (lambda acc: torch.var_mean(acc, -1),),
    "norm": (lambda acc: acc.norm(dim=-1),),
    "block scales": (block_scaled,),
    "groups of rows": (lambda acc: acc.view(-1, 2, N).sum(1).tanh(),),
    "rms per head": (lambda acc, w: F.rms_norm(heads(acc), (64,), w, 1e-6).flatten(1), (64,)),
    "layer norm per head": (lambda acc, w, b: F.layer_norm(heads(acc), (64,), w, b).flatten(1), (64,), (64,)),
    "softmax per head": (lambda acc: heads(acc).softmax(-1).flatten(1),),
    "rms": (lambda acc, w: acc * (acc.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * w, (N,)),
    "log softmax": (lambda acc: acc.log_softmax(-1),),
}
OTHERS = {
    "cumsum": (lambda acc, w: (acc * w).cumsum(-1).tanh(), (N,)),
    "topk": (lambda acc: tuple(acc.topk(3)),),
    "product": (lambda acc, w: (acc @ w).sin(), (N, 8)),
    "table": (lambda acc, table: acc * table[targets(acc) % 9], (9, N)),
    "embedding": (lambda acc, table: acc + F.embedding(targets(acc) % 9, table), (9, N)),
    "log sigmoid": (F.logsigmoid,),
    "prelu": (F.prelu, (N,)),
    "rrelu": (F.rrelu,),
    "sign": (lambda acc: acc.sgn() + acc.round() + acc,),
    "maximum": (lambda acc, r: torch.maximum(acc * 3, r), (M, N)),
    "straight through": (lambda acc: acc + (acc.sin() - acc).detach(),),
    "a capture itself": (lambda acc, r: (acc.tanh(), r, r.T), (M, N)),
    "the same twice": (lambda acc: (y := acc.sin(), y, y.detach()),),
    "acc unused": (lambda acc, r: torch.ones_like(acc) * r.exp(), (M, N)),
    "masked write": (lambda acc: acc.masked_fill_(acc > 1, 0).exp(),),
}
EVERY = FUSED | REDUCTIONS | OTHERS


def case(machine, name, dtype):
    epilogue, *shapes = EVERY[name]
    args = trainable(*(machine.randn(*shape, dtype=dtype) for shape in shapes))
    return trainable(*machine.operands(M, N, K, dtype)), epilogue, *args


@pytest.mark.parametrize("name", EVERY)
def test_gradients_are_float64s(plain, name):
    check(plain, *case(plain, name, FP32), fused=name in FUSED, slack=5)


@pytest.mark.parametrize("name", EVERY)
def test_in_bfloat16_they_are_as_near_as_eagers_and_save_no_more(plain, name):
    (x, w), epilogue, *args = case(plain, name, BF16)

    def error(function, *tensors):
        tensors = trainable(*tensors)
        torch.manual_seed(0)
        results = [y for y in tree_leaves(function(*tensors)) if y.requires_grad]
        seeds = [plain.randn(*y.shape).to(y) for y in results]
        return torch.autograd.grad(results, tensors, seeds, materialize_grads=True)

    def ours(x, w, *args):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", gs.FusionWarning)
            return plain.linear(x, w, epilogue, *args)

    def theirs(x, w, *args):
        return epilogue(F.linear(x, w), *args)

    exact = error(theirs, *map(double, (x, w, *args)))
    for got, rival, want in zip(error(ours, x, w, *args), error(theirs, x, w, *args), exact, strict=True):
        assert (got - want).norm() <= 1.5 * (rival - want).norm() + TOLERANCE[BF16] * want.norm()
    assert saved_bytes(ours, x, w, *args) <= saved_bytes(theirs, x, w, *args)
