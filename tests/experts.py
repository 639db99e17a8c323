"""Mixture-of-experts layers to test, and a loop over experts in float64 to compare them with."""

import warnings

import torch
import torch.nn.functional as F
from harness import double

import gemmsmith as gs


def swiglu(z):
    gate, up = z.chunk(2, -1)
    return F.silu(gate) * up


def gpt_oss(z):
    gate, up = z[..., ::2].clamp(max=7.0), z[..., 1::2].clamp(-7.0, 7.0)
    return (up + 1) * (gate * torch.sigmoid(1.702 * gate))


def squared_relu(z):
    return F.relu(z).square()


def oracle(x, ids, weights, w_in, w_out, activation=swiglu, bias_in=None, bias_out=None):
    result = x.new_zeros(len(x), w_out.shape[1]) + sum(
        t[:0].sum() for t in (x, weights, w_in, w_out, bias_in, bias_out) if t is not None
    )
    for expert, (first, second) in enumerate(zip(w_in, w_out, strict=True)):
        tokens, slots = (ids == expert).nonzero(as_tuple=True)
        hidden = activation(F.linear(x[tokens], first, None if bias_in is None else bias_in[expert]))
        rows = F.linear(hidden, second, None if bias_out is None else bias_out[expert])
        result = result.index_add(0, tokens, rows * weights[tokens, slots, None])
    return result


def layer(machine, tokens=37, experts=5, top_k=2, width=64, inner=32, parts=2, biases=False, dtype=torch.bfloat16):
    """The arguments, by name. Expert 1 is never chosen, some ids name no expert, and some tokens name one twice."""
    ids = torch.randint(-1, experts + 2, (tokens, top_k))
    made = {
        "x": machine.randn(tokens, width, dtype=dtype),
        "expert_ids": ids.masked_fill(ids == 1, 0).to(machine.device),
        "expert_weights": machine.randn(tokens, top_k, dtype=dtype),
        "w_in": machine.randn(experts, parts * inner, width, dtype=dtype, scale=max(width, 1) ** -0.5),
        "w_out": machine.randn(experts, width, inner, dtype=dtype, scale=max(inner, 1) ** -0.5),
    }
    if biases:
        made["bias_in"] = machine.randn(experts, parts * inner, dtype=dtype)
        made["bias_out"] = machine.randn(experts, width, dtype=dtype)
    return made


def assert_near(got, want, dtype):
    """Each of a handful of roundings adds up to half an ulp of its own value."""
    assert got.shape == want.shape
    if want.numel():
        ulp = max(torch.finfo(dtype).eps, 2e-6)
        assert (got.double() - want).norm() <= 1.5 * ulp * want.norm()
        torch.testing.assert_close(got.double(), want, rtol=ulp, atol=3 * ulp * want.abs().max().item())


def trained(given, names=None):
    """The arguments with fresh leaves, and those leaves."""
    names = [name for name in given if name != "expert_ids"] if names is None else names
    given = {name: t.detach().requires_grad_(name in names) for name, t in given.items()}
    return given, [given[name] for name in names]


def check(given, activation=swiglu, names=None, run=gs.moe, **options):
    """Values, and the gradients of `names`, by default of all."""
    (ours, leaves), (exact, exact_leaves) = (
        trained(g, names) for g in (given, {k: double(t) for k, t in given.items()})
    )
    dtype, (x, ids, weights, w_in, w_out, *biases) = given["x"].dtype, exact.values()
    want = oracle(x, ids, weights, w_in, w_out, activation, *biases)
    with warnings.catch_warnings():
        warnings.simplefilter("error", gs.RetraceWarning)
        got = run(**ours, activation=activation, **options)
    assert got.dtype == options.get("out_dtype", dtype)
    assert_near(got, want, dtype)
    if leaves:
        seed = torch.randn(got.shape).to(dtype).to(got)
        pairs = zip(
            torch.autograd.grad(got, leaves, seed), torch.autograd.grad(want, exact_leaves, seed.double()), strict=True
        )
        for leaf, (mine, right) in zip(leaves, pairs, strict=True):
            assert mine.dtype == leaf.dtype
            assert_near(mine, right, dtype)
    return got
