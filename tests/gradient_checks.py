"""Compares a product's gradients with those of the user's own function in float64."""

import warnings

import torch
from harness import double
from torch.utils._pytree import tree_leaves

import gemmsmith as gs

BF16, FP32 = torch.bfloat16, torch.float32
# Of the gradient's norm. A 16-bit one is rounded where it is saved, in the gradient of acc, and at the end.
TOLERANCE = {BF16: 8e-3, torch.float16: 1e-3, FP32: 2e-5, torch.float64: 2e-5}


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


def column_major(tensor):
    return tensor.mT.contiguous().mT if tensor.ndim > 1 else tensor
