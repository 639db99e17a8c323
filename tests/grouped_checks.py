"""Compares a grouped product with the user's own function in float64, run on only the rows that have a group."""

import itertools
import warnings

import torch
from gradient_checks import TOLERANCE, assert_near
from harness import assert_close, double
from torch.utils._pytree import tree_leaves

import gemmsmith as gs


class Each:
    """An argument that is per group."""

    def __init__(self, tensor):
        self.tensor = tensor


def offsets_of(machine, sizes, dtype=torch.int32):
    return torch.tensor(sizes, dtype=torch.int64).cumsum(0).to(machine.device, dtype)


def spans(offsets, total):
    """Bad offsets are clamped."""
    ends = itertools.accumulate((min(end, total) for end in offsets.tolist()), max, initial=0)
    return [slice(*pair) for pair in itertools.pairwise(ends)]


def expected(a, b, offsets, epilogue=None, *args, bias=None):
    """An argument or a result is taken to have rows if its first axis is as long as theirs."""
    epilogue, args = epilogue or (lambda acc: acc), [x if isinstance(x, Each) else double(x) for x in args]
    a, b, bias = a.double(), b.double(), double(bias)
    parts = spans(offsets, len(a if b.ndim == 3 else b))
    if b.ndim == 2:
        acc = torch.stack([a[:, part] @ b[part] for part in parts])
        return tree_leaves(epilogue(acc if bias is None else acc + bias, *args))
    ids = torch.cat([a.new_full((part.stop - part.start,), group, dtype=int) for group, part in enumerate(parts)])
    acc = torch.cat([a[part] @ weight for part, weight in zip(parts, b, strict=True)])
    if bias is not None:
        acc = acc + (bias if bias.ndim == 1 else bias[ids])
    args = [
        double(x.tensor)[ids] if isinstance(x, Each) else x[: len(ids)] if x.shape[:1] == a.shape[:1] else x
        for x in args
    ]
    return [
        torch.cat([y, y.new_zeros(len(a) - len(y), *y.shape[1:])]) if y.shape[:1] == ids.shape else y
        for y in tree_leaves(epilogue(acc, *args))
    ]


def marked(args):
    return [gs.per_group(x.tensor) if isinstance(x, Each) else x for x in args]


def poison(*tensors):
    """Leaves NaN in memory that the allocator will hand out next."""
    [torch.full((t.numel() * size,), 255, dtype=torch.uint8, device=t.device) for t in tensors for size in (2, 4)]


def check(machine, a, b, offsets, epilogue=None, *args, bias=None, fused=True, slack=1, run=None, **options):
    """Compares values, and the gradients of whatever requires one. Returns both. Spare rows get NaN for a gradient."""
    given = [a, b, bias, *(x.tensor if isinstance(x, Each) else x for x in args)]
    exact = [t if t is None else double(t.detach()).requires_grad_(t.requires_grad) for t in given]
    rest = [Each(t) if isinstance(x, Each) else t for x, t in zip(args, exact[3:], strict=True)]
    want = expected(*exact[:2], offsets, epilogue, *rest, bias=exact[2])
    places = [i for i, t in enumerate(given) if t is not None and t.requires_grad]
    with warnings.catch_warnings():
        warnings.simplefilter("error" if fused else "ignore", gs.FusionWarning)
        warnings.simplefilter("error", gs.RetraceWarning)
        poison(*want)
        options |= {"bias": bias, "backend": machine.backend}
        got = tree_leaves((run or gs.grouped_matmul)(a, b, offsets, epilogue, *marked(args), **options))
        used = spans(offsets, len(a))[-1].stop if b.ndim == 3 else None
        for mine, right in zip(got, want, strict=True):
            assert_close(mine.detach(), right.detach())
            assert used is None or mine.shape[:1] != a.shape[:1] or not mine[used:].float().any()
        if not places:
            return got, ()
        assert [y.requires_grad for y in got] == [y.requires_grad for y in want]
        ends = [i for i, y in enumerate(got) if y.requires_grad]
        seeds = [machine.randn(*got[i].shape).to(got[i]) for i in ends]
        for seed in seeds:
            if used is not None and seed.shape[:1] == a.shape[:1]:
                seed[used:] = torch.nan
        poison(*(given[i] for i in places))
        found = torch.autograd.grad([got[i] for i in ends], [given[i] for i in places], seeds)
    right = torch.autograd.grad([want[i] for i in ends], [exact[i] for i in places], list(map(double, seeds)))
    for place, mine, theirs in zip(places, found, right, strict=True):
        assert mine.dtype == given[place].dtype
        assert_near(mine, theirs, TOLERANCE[a.dtype] * slack)
        if used is not None and place != 2 and mine.shape[:1] == a.shape[:1] != offsets.shape:
            assert not mine[used:].any()
    return got, found
