"""Gradients are those of the user's own function in float64, and cost no more memory than eager PyTorch's."""

import gc
import subprocess
import sys
import warnings
import weakref
from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from epilogues import add, bias_gelu, swiglu
from harness import assert_compiles_cleanly, double
from test_fusion import FUSED, K, M, N, partly_rotated
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import gemmsmith as gs
from gemmsmith import _call, _run
from gemmsmith._bounded import Bounded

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


@pytest.mark.parametrize(
    ("name", "kernels"),
    [
        ("residual", 0),
        ("bias and gelu", 2),
        ("chunked gate", 1),
        ("rope", 2),
        ("residual and squares", 1),
        ("logsumexp", 1),
        ("rms per head", 2),
    ],
)
def test_the_backward_is_one_kernel_and_at_most_a_fold(card, name, kernels):
    operands, epilogue, *args = case(card, name, BF16)
    check(card, operands, epilogue, *args, slack=2 if name == "logsumexp" else 1)  # it exponentiates a rounded result

    report = gs.explain(gs.linear, *operands, epilogue, *args)
    assert "Not fused" not in str(report)
    if card.backend == "hopper":  # Triton's split sums take a second kernel
        assert_compiles_cleanly(report)
        assert sum(kernel.stage == "backward" for kernel in report.kernels) <= kernels + 2  # and two products


@pytest.mark.usefixtures("values_only")
def test_gradients_that_are_wider_than_the_product(card):
    def epilogue(acc, wide):
        return acc.view(M, 2, 64).repeat_interleave(4, dim=1), torch.cat((acc, wide.sin()), -1)

    check(card, trainable(*card.operands(M, 128, K)), epilogue, *trainable(card.randn(M, 400)))


def test_a_norm_and_a_partial_rope_fuse_in_the_backward(plain):
    def epilogue(acc, gain, cos, sin):
        return partly_rotated(F.rms_norm(acc.view(M, -1, 128), (128,), gain).flatten(1), cos, sin)

    arguments = *trainable(*plain.operands(M, N, K), plain.randn(128)), plain.randn(M, 1, 64), plain.randn(M, 1, 64)
    assert "Not fused" not in str(gs.explain(gs.linear, *arguments[:2], epilogue, *arguments[2:], backend="torch"))


@pytest.mark.parametrize(
    ("epilogue", "shapes", "saved"),
    [
        (None, [], 0),
        (lambda acc: acc * 0.5, [], 0),
        (add, [(M, N)], 0),
        (lambda acc: acc.sum(-1), [], 0),
        (lambda acc, r: (acc + r).relu(), [(M, N)], 2 * M * N),
        (bias_gelu, [(N,)], 2 * M * N),
        (swiglu, [], 2 * M * N),
        (lambda acc: F.dropout(acc, 0.5), [], M * N),
        (lambda acc: acc.float().logsumexp(-1), [], 2 * M * N + 4 * M),
    ],
)
def test_what_is_saved(plain, epilogue, shapes, saved):
    x, w, bias, *args = trainable(*plain.operands(M, N, K), plain.randn(N), *(plain.randn(*shape) for shape in shapes))

    assert saved_bytes(lambda x, w, bias, *t: plain.linear(x, w, epilogue, *t, bias=bias), x, w, bias, *args) == saved


def saved_by(function):
    """The addresses of the tensors that autograd saves, and the function's result."""
    addresses = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: (addresses.append(t.data_ptr()), t)[1], lambda t: t):
        return addresses, function()


def test_relu_saves_its_output_and_only_the_operand_that_is_needed(plain):
    (x, w), r = plain.operands(M, N, K), plain.randn(M, N)

    addresses, y = saved_by(lambda: plain.linear(x.requires_grad_(), w, lambda acc: heads(acc + r).relu().flatten(1)))

    assert sorted(addresses) == sorted([y.data_ptr(), w.data_ptr()])


SHAPES = [
    ((5, 8), (8, 16)),
    ((2, 3, 5, 8), (8, 16)),
    ((5, 8), (3, 8, 16)),
    ((3, 5, 8), (3, 8, 16)),
    ((2, 1, 5, 8), (3, 8, 16)),
    ((1, 3, 5, 8), (2, 1, 8, 1)),
    ((8,), (8, 16)),
    ((8,), (3, 8, 16)),
    ((3, 5, 8), (8,)),
    ((8,), (8,)),
    ((0, 8), (8, 16)),
    ((0, 5, 8), (8, 16)),
    ((5, 0), (0, 16)),
]


def column_major(tensor):
    return tensor.mT.contiguous().mT if tensor.ndim > 1 else tensor


@pytest.mark.parametrize("order", [torch.clone, column_major])
@pytest.mark.parametrize("op", [gs.matmul, gs.linear])
@pytest.mark.parametrize(("left", "right"), SHAPES)
def test_each_operands_gradient_has_its_shape_and_order(plain, left, right, op, order):
    a, b = (plain.randn(*shape, dtype=FP32) for shape in (left, right))
    operands = trainable(order(a), order(b.mT if op is gs.linear and b.ndim > 1 else b))

    gradients = check(plain, operands, torch.sin, op=op, bias=plain.randn(dtype=FP32).requires_grad_())

    for gradient, operand in zip(gradients, operands, strict=False):
        assert not operand.numel() or gradient.squeeze().stride() == operand.squeeze().stride()


@pytest.mark.usefixtures("values_only")
def test_batches_on_the_kernels(card):
    a, b, bias = trainable(card.randn(3, 40, 24), card.randn(3, 24, 32, scale=0.2), card.randn(3, 1, 32))
    check(card, (a, b), op=gs.matmul, bias=bias)
    x, w = trainable(card.randn(3, 50, K), card.randn(N, K))
    check(card, (x, w))
    assert "copy made" not in str(gs.explain(gs.linear, x, w))


def test_mm_plus_mm(plain):
    operands = trainable(*(plain.randn(*shape, dtype=FP32) for shape in [(3, 5, 8), (8, 16), (5, 4), (4, 16)]))
    check(plain, operands, swiglu, op=gs.mm_plus_mm, bias=plain.randn(16, dtype=FP32).requires_grad_(), slack=5)


@pytest.mark.parametrize("which", range(4))
def test_one_tensor_alone_needs_a_gradient(plain, which):
    tensors = (*plain.operands(9, 16, 8, FP32), *plain.randn(2, 16, dtype=FP32).unbind())
    x, w, scale, bias = (t.detach().requires_grad_(i == which) for i, t in enumerate(tensors))
    check(
        plain, (x, w), lambda acc, scale: (acc.tanh() * scale, scale * 2, acc.argmax(-1)), scale, bias=bias, fused=False
    )


def test_gradients_have_their_tensors_dtypes(plain):
    x, w, scale, bias = trainable(
        *plain.operands(M, N, K), plain.randn(N, dtype=torch.float16), plain.randn(N, dtype=FP32)
    )

    gradients = check(plain, (x, w), torch.mul, scale, bias=bias, out_dtype=FP32)

    assert [gradient.dtype for gradient in gradients] == [BF16, BF16, torch.float16, FP32]


def test_int8_operands_with_a_trained_scale(plain):
    x, w = plain.integers(9, 8, dtype=torch.int8), plain.integers(16, 8, dtype=torch.int8)
    scale = plain.randn(16, dtype=FP32).requires_grad_()

    plain.linear(x, w, torch.mul, scale).sum().backward()

    assert torch.equal(scale.grad, (x.float() @ w.float().T).sum(0))


@pytest.mark.parametrize("used", [[0], [1], [2], [0, 2]])
def test_an_output_with_no_gradient_adds_nothing(plain, used):
    x, w, r = trainable(*plain.operands(9, 16, 8, FP32), plain.randn(9, dtype=FP32))
    check(plain, (x, w), lambda acc, r: (acc[:, :8].relu(), acc[:, 8:] * r[:, None], acc.tanh()), r, used=used)


def test_an_unused_output_with_an_infinite_derivative_is_left_out(plain):
    x, w = trainable(*plain.operands(9, 16, 8, FP32))
    check(plain, (x, w), lambda acc: (acc.sin(), (acc * 0).sqrt()), used=[0])


def test_a_gradient_that_only_passes_through_is_not_copied(plain):
    x, w, r = trainable(*plain.operands(9, 16, 8), plain.randn(9, 16))
    y, _ = plain.linear(x, w, lambda acc: (acc + r, acc.exp()))
    seed = torch.ones_like(y)

    assert torch.autograd.grad(y, r, seed)[0].data_ptr() == seed.data_ptr()


@pytest.mark.usefixtures("values_only")
def test_gradients_of_any_layout(machine):
    x, w = trainable(*machine.operands(M, N, K))
    y = machine.linear(x, w, swiglu)
    exact = trainable(x.double(), w.double())
    seeds = [machine.randn(1).expand_as(y), column_major(machine.randn(*y.shape))]

    for seed in seeds:
        want = torch.autograd.grad(swiglu(F.linear(*exact)), exact, seed.double())
        for got, expected in zip(torch.autograd.grad(y, (x, w), seed, retain_graph=True), want, strict=True):
            assert_near(got, expected, TOLERANCE[BF16])


def test_a_gradient_with_no_memory(card):
    x, w = trainable(*card.operands(M, N, K))

    card.linear(x, w, swiglu).sgn().sum().backward()

    assert not x.grad.any() and not w.grad.any()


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
    "a capture that is never read": Auxiliary.apply,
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
def test_the_users_own_gradient_is_respected(plain, name):
    x, w, scale = trainable(*plain.operands(9, 16, 8, FP32), plain.randn(16, dtype=FP32))
    for _ in range(2):
        check(plain, (x, w), (OWN | UNTRACEABLE)[name], scale, fused=name in OWN)
    assert bool(gs.explain(gs.linear, x, w, (OWN | UNTRACEABLE)[name], scale).unfused) == (name in UNTRACEABLE)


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
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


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


def test_explain_shows_what_is_saved_and_the_backward():
    x, w = (torch.empty(shape, dtype=BF16, device="meta", requires_grad=True) for shape in [(M, K), (N, K)])

    report = gs.explain(gs.linear, x, w, swiglu)

    assert [kernel.stage for kernel in report.kernels] == ["forward", "backward", "backward", "backward"]
    for words in (f"{2 * M * N} bytes beyond", "silu_backward", f"The gradient of weight: M={N}, N={K}, K={M}"):
        assert words in str(report)
    with torch.no_grad():
        assert "backward" not in str(gs.explain(gs.linear, x, w, swiglu))


def test_explain_numbers_the_plan_as_it_does_the_analysis():
    x, w = (torch.empty(n, 64, dtype=BF16, device="meta") for n in (256, 512))
    text = str(gs.explain(gs.linear, x, w, lambda acc: acc.view(256, 8, 64).softmax(-1).cumsum(-1)))

    assert "%2 is stored" in text
    assert "= cumsum(%2, 2)" in text
    assert "PyTorch computes %3." in text


def test_explain_says_how_to_fold_a_norm():
    x, w = (torch.empty(shape, dtype=BF16, device="meta") for shape in [(M, K), (4096, K)])

    assert "fold it into the next product" in str(gs.explain(gs.linear, x, w, lambda acc: F.rms_norm(acc, (4096,))))


def test_explain_refuses_an_out_that_overlaps_an_operand(device):
    for x in (torch.ones(8, 8, device=device), torch.ones(8, 8, device="meta")):
        with pytest.raises(ValueError, match="out overlaps x"):
            gs.explain(gs.linear, x, torch.ones_like(x), out=x.T)


def negated(tensor):
    """A view with the values of `tensor`, over memory that holds their negatives."""
    view = torch._neg_view(-tensor)
    assert view.is_neg()
    return view


@pytest.mark.parametrize("which", range(5))
def test_tensors_with_the_negative_bit(card, which):
    tensors = [*card.operands(M, N, K), card.randn(M, N), card.randn(N), card.randn(M, N)]
    expected = card.linear(*tensors[:2], add, tensors[2], bias=tensors[3], out=tensors[4]).clone()
    tensors[4].zero_()
    x, w, r, bias, out = (negated(t) if i == which else t for i, t in enumerate(tensors))

    for _ in range(2):
        assert card.linear(x, w, add, r, bias=bias, out=out) is out
        assert torch.equal(out, expected)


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
