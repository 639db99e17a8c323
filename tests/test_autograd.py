"""A product works with the rest of autograd: the user's own functions, hooks, modes and second derivatives."""

import gc
import warnings
import weakref
from functools import partial
from unittest import mock

import fresh
import pytest
import torch
import torch.nn.functional as F
from epilogues import add, swiglu
from gradient_checks import BF16, FP32, assert_near, check, column_major, trainable
from harness import double
from test_fusion import K, M, N
from torch.utils.checkpoint import checkpoint

import gemmsmith as gs
from gemmsmith import _call, _run
from gemmsmith._bounded import Bounded

pytestmark = pytest.mark.filterwarnings("error::gemmsmith.RetraceWarning")


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


class Scale(torch.autograd.Function):
    """Its gradients are not its derivatives."""

    @staticmethod
    def forward(ctx, x, scale):
        ctx.save_for_backward(x, scale)
        return x * scale

    @staticmethod
    def backward(ctx, gradient):
        x, scale = ctx.saved_tensors
        return gradient.clamp(-0.5, 0.5) * scale, 3 * (gradient * x).sum(0)


class Auxiliary(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, loss):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient, torch.ones(gradient.shape[-1], dtype=gradient.dtype, device=gradient.device)


class Branching(Reverse):
    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2 if gradient.abs().max() > 0 else gradient


def partly_without_gradient(acc, scale):
    with torch.no_grad():
        size = acc.abs() + 1
    return acc * scale / size


def hooked(acc, scale):
    scaled = acc * scale
    scaled.register_hook(torch.neg)
    return scaled.sin()


OWN = {
    "function": lambda acc, scale: (acc, Reverse.apply(acc), acc * Reverse.apply(scale)),
    "function of a capture": lambda acc, scale: Scale.apply(acc, scale).tanh(),
    "a capture that is never read": lambda acc, scale: Auxiliary.apply(acc, scale),
    "no_grad": partly_without_gradient,
    "detach": lambda acc, scale: (acc * acc.detach() * scale.detach() + scale, acc.detach()),
}
UNTRACEABLE = {
    "a backward that branches": lambda acc, scale: Branching.apply(acc * scale).sin(),
    "hook": hooked,
    "values": lambda acc, scale: (acc * scale)[acc > 0].sin(),
    "values and a function": lambda acc, scale: Reverse.apply(acc * scale)[acc > 0],
}


@pytest.mark.filterwarnings("ignore::gemmsmith.RetraceWarning")
@pytest.mark.parametrize("name", OWN | UNTRACEABLE)
@pytest.mark.usefixtures("values_only")
def test_the_users_own_gradient_is_respected(plain, name):
    x, w, scale = trainable(*plain.operands(9, 16, 8, FP32), plain.randn(16, dtype=FP32))
    for _ in range(2):
        check(plain, (x, w), (OWN | UNTRACEABLE)[name], scale, fused=name in OWN)
    assert bool(gs.explain(gs.linear, x, w, (OWN | UNTRACEABLE)[name], scale).unfused) == (name in UNTRACEABLE)


reverse, scaled = Reverse.apply, Scale.apply
BOUND = {
    "acc": lambda acc, scale: reverse(acc) * scale,
    "a view of a capture": lambda acc, scale: scaled(acc, scale[:]),
    "a capture": lambda acc, scale: scaled(acc, scale).tanh(),
    "a capture alone": lambda acc, scale: acc * reverse(scale),
    "a capture that is never read": Auxiliary.apply,
}


@pytest.mark.parametrize("name", BOUND)
@pytest.mark.usefixtures("values_only")
def test_an_apply_that_was_bound_beforehand_keeps_its_gradient(plain, name):
    x, w, scale = trainable(*plain.operands(9, 16, 8, FP32), plain.randn(16, dtype=FP32))
    fused = torch.__version__ < "2.14" or not name.startswith("a capture")
    before = dict(vars(torch.autograd.Function))

    for _ in range(2):
        check(plain, (x, w), BOUND[name], scale, fused=fused)

    assert bool(gs.explain(gs.linear, x, w, BOUND[name], scale).unfused) != fused
    assert vars(torch.autograd.Function) == before


def test_a_function_given_a_closures_tensor_reaches_what_that_came_from(plain):
    x, w = plain.operands(9, 16, 8, FP32)
    source = plain.randn(16, dtype=FP32).requires_grad_()
    scale, seen = source * 2, []
    scale.register_hook(seen.append)

    plain.linear(x, w, lambda acc: Scale.apply(acc, scale)).sum().backward()

    assert len(seen) == 1
    assert_near(source.grad, 6 * (x.double() @ w.double().T).sum(0), 1e-5)


def overwrites_a_chunk(acc):
    gate, up = acc.chunk(2, -1)
    return F.silu(gate, inplace=True) * up


@pytest.mark.parametrize(
    ("epilogue", "same"), [(overwrites_a_chunk, swiglu), (lambda acc: acc.exp().mul_(2), lambda acc: acc.exp() * 2)]
)
def test_writes_that_eager_autograd_refuses(plain, epilogue, same):
    x, w = trainable(*plain.operands(9, 16, 8, FP32))
    with pytest.warns(gs.FusionWarning, match="backward cannot be traced"):
        y = plain.linear(x, w, epilogue)

    torch.testing.assert_close(*(torch.autograd.grad(z.sum(), (x, w)) for z in (y, same(F.linear(x, w)))))


def test_a_view_of_what_is_then_transposed_in_place(plain):
    def epilogue(acc):
        view = acc[:]
        acc.t_().mul_(2)
        return view

    check(plain, trainable(*plain.operands(16, 16, 8, FP32)), epilogue, fused=False)


def test_an_op_with_no_derivative_fails_only_in_the_backward(plain):
    x, w = trainable(*plain.operands(9, 16, 8, FP32))
    with pytest.warns(gs.FusionWarning):
        y = plain.linear(x, w, lambda acc: acc // 2)
    with pytest.raises(RuntimeError, match=r"derivative for .*floor_divide is not implemented"):
        y.sum().backward()


def test_random_numbers_are_not_drawn_again(plain):
    x, w, r = trainable(*plain.operands(9, 16, 8, FP32), plain.randn(9, 16, dtype=FP32))
    with pytest.warns(gs.FusionWarning):
        y = plain.linear(x, w, lambda acc: F.dropout(r, 0.5) * torch.rand_like(acc))

    y.sum().backward()

    torch.testing.assert_close(r.grad * r, y)


def test_casts_round_the_value_and_pass_the_gradient_as_eagers_do(plain):
    def epilogue(acc):
        return acc.to(torch.float8_e4m3fn), (acc * (1 + 2**-9)).to(BF16).float().square()  # every sum is exact

    x, w = trainable(plain.integers(9, 8, dtype=FP32), plain.integers(16, 8, dtype=FP32))
    seeds = plain.integers(9, 16).to(torch.float8_e4m3fn), torch.ones(9, 16, device=plain.device)

    results = plain.linear(x, w, epilogue), epilogue(F.linear(x, w))

    torch.testing.assert_close(*(torch.autograd.grad(y, (x, w), seeds) for y in results), rtol=0, atol=0)


def test_the_largest_element_is_found_again_after_rounding(plain):
    x, w = trainable(*plain.operands(M, N, K))
    r = plain.randn(M, N).requires_grad_()

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", gs.FusionWarning)
        plain.linear(x, w, lambda acc: (acc * 1.7 + r).float().abs().amax(-1)).sum().backward()

    assert torch.equal(r.grad.abs().sum(-1), torch.ones_like(r[:, 0]))


def test_a_result_may_be_changed_in_place_unless_it_was_saved(plain):
    x, w = trainable(*plain.operands(9, 16, 8, FP32))
    torch.testing.assert_close(*(torch.autograd.grad(f(x, w).relu_().sum(), w) for f in (plain.linear, F.linear)))

    for change in (lambda y: y.mul_(2), lambda y: x.detach().mul_(2)):
        y = plain.linear(x, w, torch.relu)
        change(y)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            y.sum().backward()


def block(linear, x, w_in, w_out, bias):
    return linear(linear(x, w_in, swiglu, bias=bias), w_out, lambda acc: acc + x)


def eager_linear(x, w, epilogue, bias=None):
    return epilogue(F.linear(x, w, bias))


def block_tensors(machine, dtype):
    shapes = [(3, 50, K), (N, K), (K, N // 2), (N,)]
    return trainable(*(machine.randn(*shape, dtype=dtype, scale=0.2) for shape in shapes))


def gradients_of(function, tensors):
    tensors = trainable(*tensors)
    function(*tensors).float().square().sum().backward()
    return [tensor.grad for tensor in tensors]


def through_hooks(function, *tensors):
    with torch.autograd.graph.saved_tensors_hooks(lambda t: column_major(t.detach()), lambda t: t):
        return function(*tensors)


@pytest.mark.parametrize(
    "wrapper", [partial(checkpoint, use_reentrant=True), partial(checkpoint, use_reentrant=False), through_hooks]
)
def test_checkpointing_and_hooks(plain, wrapper):
    tensors, function = block_tensors(plain, FP32), partial(block, plain.linear)
    with mock.patch.object(_call, "_ready", Bounded()):  # so that tracing happens inside
        found = gradients_of(partial(wrapper, function), tensors)

    for got, want in zip(found, gradients_of(partial(block, eager_linear), map(double, tensors)), strict=True):
        assert_near(got, want, 1e-4)


@pytest.mark.parametrize("inside", [False, True])
def test_autocast(plain, inside):
    tensors = block_tensors(plain, FP32)
    tensors[0] = tensors[0].detach().to(BF16).requires_grad_()
    with torch.autocast(plain.device.type, BF16):
        y = block(plain.linear, *tensors)
    with torch.autocast(plain.device.type, torch.float16, enabled=inside):
        y.float().square().sum().backward()

    assert y.dtype == BF16
    for tensor, want in zip(tensors, gradients_of(partial(block, eager_linear), map(double, tensors)), strict=True):
        assert tensor.grad.dtype == tensor.dtype
        assert_near(tensor.grad, want, 2e-2)


def test_inference_mode_and_anomaly_detection(plain):
    tensors = block_tensors(plain, FP32)
    with mock.patch.object(_call, "_ready", Bounded()):
        with torch.inference_mode():
            expected = block(plain.linear, *tensors)
        with torch.autograd.set_detect_anomaly(True), warnings.catch_warnings():
            warnings.simplefilter("error", gs.FusionWarning)
            (y := block(plain.linear, *tensors)).sum().backward()

    assert torch.equal(y, expected) and not expected.requires_grad


def penalty_gradients(linear, epilogue, tensors):
    x, w, bias, scale = tensors = trainable(*tensors)
    y = linear(x, w, lambda acc: epilogue(acc, scale), bias=bias)
    first = torch.autograd.grad(y.sum() + y.square().sum(), tensors, create_graph=True, materialize_grads=True)
    return torch.autograd.grad(sum(g.square().sum() for g in first), tensors, materialize_grads=True)


@pytest.mark.parametrize(
    "epilogue",
    [lambda acc, _: acc, add, lambda acc, scale: (acc + scale).tanh(), lambda acc, scale: acc * 2 + scale.sin()],
)
def test_second_derivatives_that_are_right(plain, epilogue):
    tensors = (*plain.operands(9, 16, 8, FP32), *plain.randn(2, 16, dtype=FP32).unbind())
    exact = penalty_gradients(eager_linear, epilogue, map(double, tensors))

    for got, want in zip(penalty_gradients(plain.linear, epilogue, tensors), exact, strict=True):
        assert_near(got, want, 1e-4)


@pytest.mark.parametrize(
    "epilogue", [torch.sin, lambda acc: acc.tanh() * acc.detach(), lambda acc: Reverse.apply(acc).exp()]
)
@pytest.mark.parametrize("which", [0, 1])
def test_other_second_derivatives_are_refused(plain, epilogue, which):
    x, w = operands = trainable(*plain.operands(9, 16, 8, FP32))
    (first,) = torch.autograd.grad(plain.linear(x, w, epilogue).sum(), x, create_graph=True)

    torch.testing.assert_close(first, torch.autograd.grad(epilogue(F.linear(x, w)).sum(), x)[0])
    with pytest.raises(NotImplementedError, match="second derivative"):
        torch.autograd.grad(first.square().sum(), operands[which])


def test_a_repeated_step_is_not_traced_or_planned_again(plain):
    tensors, function = block_tensors(plain, BF16), partial(block, plain.linear)
    first = gradients_of(function, tensors)

    with mock.patch.object(_call, "trace", None), mock.patch.object(_run, "runner", None):
        torch.testing.assert_close(gradients_of(function, tensors), first, rtol=0, atol=0)


@pytest.mark.usefixtures("values_only")
def test_a_new_number_compiles_no_new_backward(plain):
    x, w = trainable(*plain.operands(M, N, K))
    sources = set()
    for scale in (0.5, 3.0):
        check(plain, (x, w), epilogue := lambda acc: (acc * scale).tanh() / scale)  # noqa: B023
        sources.add(tuple(kernel.source for kernel in gs.explain(gs.linear, x, w, epilogue).kernels))
    assert len(sources) == 1


def test_nothing_is_kept_alive(plain):
    x, w, scale = trainable(*plain.operands(9, 16, 8), plain.randn(16))
    gc.disable()
    try:
        y = plain.linear(x, w, lambda acc, scale: Scale.apply(acc, scale).relu(), scale)
        y.sum().backward(retain_graph=True)
        references = list(map(weakref.ref, (x, w, scale, y)))
        del x, w, scale, y
        assert [reference() for reference in references] == [None] * 4
    finally:
        gc.enable()


def test_a_first_step_imports_nothing_heavy():
    code = """
import sys, torch, torch.nn.functional as F, gemmsmith as gs
x, w, b = (torch.ones(shape, requires_grad=True) for shape in [(4, 8), (16, 8), (16,)])
def epilogue(acc):
    normed = F.layer_norm(F.gelu(acc), (16,), b)
    return F.silu(normed[:, ::2]) * normed.softmax(-1)[:, 1::2] + F.glu(acc) + acc.logsumexp(-1, keepdim=True)
gs.linear(x, w, epilogue, bias=b).sum().backward()
assert not {"sympy", "torch._dynamo"} & set(sys.modules)
"""
    fresh.run(code)


@pytest.mark.parametrize("warm", [True, False])
def test_cuda_graphs_capture_forward_and_backward(real_card, warm):
    """Without a warm-up, the first backward happens during the capture."""
    tensors, graph = block_tensors(real_card, BF16), torch.cuda.CUDAGraph()
    function = partial(block, real_card.linear)
    with mock.patch.object(_call, "_ready", Bounded()), mock.patch.object(_run, "_runners", Bounded()):
        if warm:
            gradients_of(function, tensors)
        with torch.cuda.graph(graph):
            captured = gradients_of(function, tensors)
    tensors[0].detach().mul_(-2)

    graph.replay()

    torch.testing.assert_close(captured, gradients_of(function, tensors), rtol=0, atol=0)


def negated(tensor):
    """A view with the values of `tensor`, over memory that holds their negatives."""
    view = torch._neg_view(-tensor)
    assert view.is_neg()
    return view


@pytest.mark.parametrize("which", range(5))
@pytest.mark.usefixtures("values_only")
@pytest.mark.thorough(which=[1, 3])
def test_tensors_with_the_negative_bit(card, which):
    tensors = [*card.operands(M, N, K), card.randn(M, N), card.randn(N), card.randn(M, N)]
    expected = card.linear(*tensors[:2], add, tensors[2], bias=tensors[3], out=tensors[4]).clone()
    tensors[4].zero_()
    x, w, r, bias, out = (negated(t) if i == which else t for i, t in enumerate(tensors))

    for _ in range(2):
        assert card.linear(x, w, add, r, bias=bias, out=out) is out
        assert torch.equal(out, expected)


@pytest.mark.usefixtures("values_only")
def test_the_negative_bit_with_gradients(card):
    x, w = trainable(*card.operands(M, N, K))
    seed = card.randn(M, N // 2)

    got = torch.autograd.grad(card.linear(negated(x), w, swiglu), (x, w), negated(seed))

    torch.testing.assert_close(got, torch.autograd.grad(card.linear(x, w, swiglu), (x, w), seed), rtol=0, atol=0)


def test_transforms_are_refused_by_name(plain):
    x, w = plain.operands(9, 16, 8, FP32)
    for run in (
        lambda: torch.vmap(lambda row: plain.linear(row, w))(x),
        lambda: torch.func.grad(lambda scale: plain.linear(x, w, torch.mul, scale).sum())(w[:, 0]),
        lambda: torch.autograd.functional.jacobian(lambda x: plain.linear(x, w, torch.sin), x, vectorize=True),
    ):
        with pytest.raises(NotImplementedError, match=r"torch\.vmap"):
            run()


def test_outputs_share_no_memory_where_eagers_do_not(plain):
    first, second = plain.linear(*plain.operands(9, 16, 8), lambda acc: (acc.float(), acc.float().view(-1)))

    assert first.data_ptr() != second.data_ptr()
