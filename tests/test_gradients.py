"""Gradients are those of the user's own function in float64, and cost no more memory than eager PyTorch's."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from epilogues import add, bias_gelu, swiglu
from gradient_checks import BF16, FP32, TOLERANCE, assert_near, check, column_major, trainable
from harness import assert_compiles_cleanly, double
from test_fusion import FUSED, K, M, N, partly_rotated
from torch.utils._pytree import tree_leaves

import gemmsmith as gs

pytestmark = pytest.mark.filterwarnings("error::gemmsmith.RetraceWarning")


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
@pytest.mark.thorough(name=["residual", "rope", "residual and squares"])
def test_the_backward_is_one_kernel_and_at_most_a_fold(card, name, kernels, request):
    if name in ("residual", "residual and squares", "rms per head"):  # test_pointwise_kernel.py compiles their like
        request.getfixturevalue("values_only")
    operands, epilogue, *args = case(card, name, BF16)
    check(card, operands, epilogue, *args, slack=2 if name == "logsumexp" else 1)  # it exponentiates a rounded result

    report = gs.explain(gs.linear, *operands, epilogue, *args)
    assert "Not fused" not in str(report)
    if card.backend == "hopper":  # Triton's split sums take a second kernel
        assert sum(kernel.stage == "backward" for kernel in report.kernels) <= kernels + 2  # and two products
        if card.compiles:
            assert_compiles_cleanly(report)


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
