"""Under torch.compile a product gives the bits, the kernels and the gradients that it gives eagerly."""

import collections
import functools
import math
import warnings

import pytest
import torch
import torch.nn.functional as F
from functorch.compile import make_boxed_func
from harness import ON_HOPPER, assert_close
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import gemmsmith as gs
from gemmsmith._compile import training

pytestmark = pytest.mark.usefixtures("fresh_compiler")

QUICK = pytest.mark.parametrize("backend", ["eager", "aot_eager"])
Pair = collections.namedtuple("Pair", "low high")


def compiled(function, backend="aot_eager", **options):
    return torch.compile(function, backend=backend, fullgraph=True, **options)


def assert_same(got, want):
    assert type(got) is type(want)
    torch.testing.assert_close(got, want, rtol=0, atol=0)


def trained(*tensors):
    return [tensor.requires_grad_() for tensor in tensors]


def results_and_gradients(function, *inputs):
    torch.manual_seed(1)
    results = tree_leaves(function(*inputs))
    ends = [result for result in results if result.requires_grad]
    weights = [torch.linspace(-1, 2, end.numel()).view(end.shape).to(end) for end in ends]
    leaves = [tensor for tensor in inputs if isinstance(tensor, torch.Tensor) and tensor.requires_grad]
    grads = torch.autograd.grad(ends, leaves, weights, allow_unused=True, materialize_grads=True)
    return [result.detach() for result in results], [result.requires_grad for result in results], list(grads)


def assert_trains_alike(fast, function, *inputs):
    assert_same(results_and_gradients(fast, *inputs), results_and_gradients(function, *inputs))


def swiglu(acc):
    gate, up = acc.chunk(2, dim=-1)
    return F.silu(gate) * up


def in_place(acc, r):
    acc += r
    acc[:, :3] = 0
    return acc.relu_()


def filled_in(acc, r):
    y = torch.empty_like(acc)
    y[:, ::2], y[:, 1::2] = acc[:, 1::2] * r[:, ::2], acc[:, ::2].sin()
    return y


def conjugated(acc, r):
    z, turn = (torch.view_as_complex(x.float().unflatten(-1, (-1, 2))) for x in (acc, r))
    return torch.view_as_real(z * turn.conj())


def views_of_one_another(acc, r):
    y = acc + r
    return y, y.T, y[:, 2:6], y, r


def without_gradient(acc, r):
    with torch.no_grad():
        peak = acc.abs().amax(-1, keepdim=True)
    return acc / peak + r.detach() * acc.data + r


class Rounded(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, slope):
        ctx.save_for_backward(x)
        ctx.slope = slope
        return x.round()

    @staticmethod
    def backward(ctx, grad):
        return grad * (ctx.saved_tensors[0].abs() < 1) * ctx.slope, None


EPILOGUES = {
    "residual": lambda acc, r: acc + r,
    "swiglu": lambda acc, r: swiglu(acc),
    "relu": lambda acc, r: F.relu(acc + r),
    "gate": lambda acc, r: F.gelu(acc, approximate="tanh") * r,
    "square sum": lambda acc, r: (acc + r, (acc + r).float().square().sum(-1)),
    "norm": lambda acc, r: F.rms_norm(acc, acc.shape[-1:], r[0]),
    "softmax": lambda acc, r: (acc * r).softmax(-1),
    "rounding": lambda acc, r: (acc.float() - acc.float().to(torch.bfloat16).float()) * r,
    "sizes": lambda acc, r: acc.view(acc.shape[0], 2, -1)[..., ::2] / math.sqrt(acc.shape[0]),
    "positions": lambda acc, r: acc * torch.arange(acc.shape[0], device=acc.device)[:, None],
    "largest": lambda acc, r: Pair(*(acc + r).max(-1)),
    "losses": lambda acc, r: F.cross_entropy(acc, (r[:, 0] > 0).long(), reduction="none"),
    "in place": in_place,
    "filled in": filled_in,
    "conjugated": conjugated,
    "views": views_of_one_another,
    "no_grad": without_gradient,
    "function": lambda acc, r: Rounded.apply(acc + r, 0.5) * 2,
}


@pytest.mark.filterwarnings("ignore::gemmsmith.FusionWarning")
@pytest.mark.parametrize("name", EPILOGUES)
@pytest.mark.thorough(name=list(EPILOGUES)[1::2])
def test_new_row_counts_reuse_the_graph_and_match_eager(plain, name):
    def layer(x, w, bias, r):
        return plain.linear(x, w, EPILOGUES[name], r, bias=bias)

    counter = CompileCounterWithBackend("aot_eager")
    fast = compiled(layer, counter)
    for rows in (16, 5, 37):  # the first equals the number of columns
        x, w = plain.operands(rows, 16, 24)
        inputs = trained(x, w, plain.randn(16), plain.randn(rows, 16))
        torch._dynamo.mark_dynamic(inputs[0], 0)
        torch._dynamo.mark_dynamic(inputs[3], 0)
        assert_trains_alike(fast, layer, *inputs)
    assert counter.frame_count == 1


@pytest.mark.filterwarnings("ignore::gemmsmith.FusionWarning")
def test_a_slice_may_grow_to_the_whole_table_and_a_result_may_go_unused(plain):
    def layer(x, w, table):
        def epilogue(acc):
            return acc[..., :8].sin() * table[: acc.shape[1]] * torch.tensor(acc.shape[1]), acc.exp()

        return plain.linear(x, w, epilogue)[0]

    counter = CompileCounterWithBackend("aot_eager")
    fast = compiled(layer, counter)
    for length in (5, 12):
        inputs = trained(plain.randn(2, length, 8), plain.randn(8, 16).T, plain.randn(12, 8))
        torch._dynamo.mark_dynamic(inputs[0], 1)
        assert_trains_alike(fast, layer, *inputs)
    assert counter.frame_count <= 2  # Dynamo may tell the whole table from a part


def test_a_backward_needs_nothing_that_its_forward_cached(plain):
    def layer(x, w):
        return plain.linear(x, w, swiglu)

    inputs = trained(*plain.operands(5, 16, 8))
    total = compiled(layer)(*inputs).sum()
    training.backwards.clear()

    assert_same(torch.autograd.grad(total, inputs), torch.autograd.grad(layer(*inputs).sum(), inputs))


@pytest.mark.filterwarnings("ignore::gemmsmith.FusionWarning")
@QUICK
def test_every_epilogue_matches_eager_without_gradients(plain, backend):
    def layers(x, w, r):
        return [plain.linear(x, w, epilogue, r) for epilogue in EPILOGUES.values()]

    inputs = (*plain.operands(7, 16, 24), plain.randn(7, 16))
    with torch.inference_mode():
        got, want = compiled(layers, backend)(*inputs), layers(*inputs)

    assert_same(got, want)
    assert [type(result) for result in got] == [type(result) for result in want]


@QUICK
def test_acc_is_not_rounded_before_the_epilogue(plain, backend):
    x = torch.tensor([[256.0, 1.0]], dtype=torch.bfloat16, device=plain.device)

    y = compiled(lambda x: plain.linear(x, torch.ones_like(x), lambda acc: acc - 256), backend)(x)

    assert y.item() == 1


@QUICK
def test_all_products_with_every_size_dynamic(plain, backend):
    def products(a, b, v, i):
        q, k = a.chunk(2, dim=-1)  # views of one tensor
        return (
            plain.matmul(a, b, torch.tanh),
            plain.matmul(q, k.mT, lambda acc: acc * q.shape[-1] ** -0.5 + a[..., :1]),
            plain.matmul(v, b, out_dtype=torch.float32),
            plain.linear(a, v),
            plain.linear(i, i, lambda acc: acc >> 1),
            gs.mm_plus_mm(a, b, a[0], b, swiglu, backend=plain.backend),
        )

    counter = CompileCounterWithBackend(backend)
    fast = compiled(products, counter, dynamic=True)
    for batch, m, n, k in ((3, 5, 12, 8), (4, 9, 20, 14)):
        floats = trained(plain.randn(batch, m, k), plain.randn(k, n), plain.randn(k))
        got, want = (results_and_gradients(f, *floats, floats[1].detach().char()) for f in (fast, products))
        assert_same(got[:2], want[:2])
        torch.testing.assert_close(got[2], want[2], rtol=0.03, atol=0.25)  # their terms are added in another order
    assert counter.frame_count == 1


@QUICK
def test_modules_methods_and_partials_see_current_values(plain, backend):
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.act, self.gain = nn.Sequential(nn.PReLU(), nn.SiLU()), nn.Parameter(torch.randn(16))

        def scaled(self, acc, shift=0):
            return acc * self.gain + shift

        def forward(self, x, w):
            epilogues = self.act, self.scaled, functools.partial(self.scaled, shift=x[:, :1]), torch.Tensor.abs
            return [plain.linear(x, w, epilogue) for epilogue in epilogues]

    block, inputs = Block().to(plain.device, torch.bfloat16), plain.operands(5, 16, 8)
    fast = compiled(block, backend)
    for _ in range(2):
        block.gain = nn.Parameter(plain.randn(16))
        got, want = (results_and_gradients(lambda *_, f=f: f(*inputs), *block.parameters()) for f in (fast, block))
        assert_same(got, want)


@QUICK
def test_changing_numbers_are_current_and_stop_recompiling(plain, backend):
    def layer(x, w, slope, shift, count):
        offset = shift * 2 + 1
        return plain.linear(x, w, lambda acc, n: Rounded.apply(F.leaky_relu(acc, slope), slope) * n + offset, count)

    counter = CompileCounterWithBackend(backend)
    fast, inputs = compiled(layer, counter), trained(*plain.operands(5, 16, 8))
    for step in range(6):
        assert_trains_alike(fast, layer, *inputs, 0.1 + step / 7, step / 3 + 0.2, step + 2)
    assert counter.frame_count == 2


@QUICK
def test_out_is_written_and_returned(plain, backend):
    def accumulate(x, w, total):
        return plain.linear(x, w, lambda acc: (acc + total, total), out=(total, None))

    (x, w), total = plain.operands(5, 16, 8), plain.randn(16, 5).T
    before, want = total.clone(), accumulate(x, w, total.clone())
    got = compiled(accumulate, backend)(x, w, total)

    assert got[0] is total
    assert_same(got, (want[0], before))


@QUICK
def test_autocast_casts_the_operands_and_reaches_the_epilogue(plain, backend):
    def layer(x, w, small):
        return plain.linear(x, w, lambda acc: (acc.relu(), F.linear(acc.float(), small)))

    def inside(*inputs):
        with torch.autocast(plain.device.type, torch.bfloat16):
            return layer(*inputs)

    inputs = trained(plain.randn(5, 8), *(plain.randn(*s, dtype=torch.float32) for s in ((16, 8), (3, 16))))
    around = torch.autocast(plain.device.type, torch.bfloat16)(compiled(layer, backend))
    with pytest.warns(gs.FusionWarning):
        assert_trains_alike(compiled(inside, backend), inside, *inputs)
        assert_trains_alike(around, inside, *inputs)


@pytest.mark.filterwarnings("ignore::gemmsmith.FusionWarning")
@pytest.mark.parametrize("backend", ["eager", "aot_eager", "aot_eager_decomp_partition", *["inductor"] * ON_HOPPER])
def test_dropout_draws_afresh_and_backward_sees_the_same_draw(plain, backend):
    def dropped(x, w):
        return plain.linear(x, w, lambda acc: F.dropout(acc, 0.5))

    def layers(x, w):
        # PyTorch's eager back end does not restore the random state for a checkpoint.
        third = dropped(x, w) if backend == "eager" else checkpoint(dropped, x, w, use_reentrant=False)
        return dropped(x, w), dropped(x, w), third

    x, w = trained(torch.ones(32, 32, device=plain.device), torch.eye(32, device=plain.device))
    fast = compiled(layers, backend)
    results = fast(x, w)

    assert len({tuple(y.flatten().tolist()) for y in (*results, *fast(x, w))}) == 6
    for y in results:
        assert torch.equal(torch.autograd.grad(y.sum(), x, retain_graph=True)[0], y)


def saved_bytes(function, *inputs):
    storages = {}

    def pack(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        function(*inputs)
    return sum(storages.values())


@pytest.mark.filterwarnings("ignore::gemmsmith.FusionWarning")
@pytest.mark.parametrize("name", ["residual", "swiglu", "relu", "norm"])
def test_no_more_is_saved_than_eagerly(plain, name):
    def layer(x, w, r):
        return plain.linear(x, w, EPILOGUES[name], r)

    inputs = trained(*plain.operands(40, 16, 8), plain.randn(40, 16))

    assert 0 < saved_bytes(compiled(layer, dynamic=True), *inputs) <= saved_bytes(layer, *inputs)


def test_checkpointing_saves_only_the_inputs(plain):
    def mlp(x, up, down):
        return plain.linear(plain.linear(x, up, swiglu), down, lambda acc: acc.tanh())

    inputs = trained(*plain.operands(40, 32, 8), plain.randn(8, 16))
    fast = compiled(lambda *inputs: checkpoint(mlp, *inputs, use_reentrant=False))

    assert_trains_alike(fast, mlp, *inputs)
    assert saved_bytes(fast, *inputs) == sum(tensor.nbytes for tensor in inputs)


@pytest.mark.usefixtures("values_only")
def test_the_graphs_hold_our_ops_and_launch_the_eager_kernels(card, monkeypatch):
    def layer(x, w, bias):
        return card.linear(x, w, swiglu, bias=bias)

    def collect(module, _):
        called.extend(str(node.target) for node in module.graph.nodes if str(node.target).startswith("aten."))
        return make_boxed_func(module)

    called, launched, launch = [], [], card.launcher.__call__
    monkeypatch.setattr(card.launcher, "__call__", lambda self, *args: (launched.append(self), launch(self, *args))[1])
    inputs = trained(*card.operands(70, 128, 64), card.randn(128))
    want, eager = results_and_gradients(layer, *inputs), launched.copy()
    launched.clear()
    got = results_and_gradients(compiled(layer, aot_autograd(fw_compiler=collect), dynamic=True), *inputs)

    assert_same(got, want)
    assert_close(got[0][0], swiglu(F.linear(*(tensor.detach().double() for tensor in inputs))))
    assert launched == eager and len(eager) >= 4  # the forward, the epilogue's backward, two products
    assert [name for name in called if not any(free in name for free in ("view", "sym_", "detach"))] == []


def test_a_warning_cites_the_users_line(plain):
    def running_sum(acc):
        return acc.cumsum(-1)

    with pytest.warns(gs.FusionWarning, match="cumsum") as caught:
        compiled(lambda x, w: plain.linear(x, w, running_sum))(*plain.operands(5, 16, 8))

    (warning,) = (entry for entry in caught if entry.category is gs.FusionWarning)
    assert (warning.filename, warning.lineno) == (__file__, running_sum.__code__.co_firstlineno + 1)


@torch.compiler.allow_in_graph
def cubed(x):
    return x**3


@QUICK
@pytest.mark.parametrize("epilogue", [cubed, lambda acc: acc[acc > 0], lambda acc: gs.linear(acc, acc, torch.sin)])
def test_what_cannot_travel_in_the_op_runs_after_it(plain, backend, epilogue):
    def layer(x, w):
        return plain.linear(x, w, epilogue)

    inputs = trained(*plain.operands(5, 16, 8, dtype=torch.float32))
    with pytest.warns(gs.FusionWarning):
        got = results_and_gradients(compiled(layer, backend), *inputs)

    want = results_and_gradients(lambda x, w: epilogue(x @ w.T), *inputs)
    torch.testing.assert_close(got, want, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"blocks": 3}, TypeError, "no option 'blocks'"),
        ({"backend": "cublas"}, ValueError, "not available"),
        ({"out_dtype": "float32"}, TypeError, "must be a torch.dtype"),
        ({"config": {"block_q": 64}}, ValueError, "block_q"),
    ],
)
def test_bad_options_raise_the_usual_errors(plain, options, error, words):
    with pytest.raises(error, match=words):
        compiled(lambda x, w: gs.linear(x, w, swiglu, **options), dynamic=True)(*plain.operands(5, 16, 8))


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda x, w: gs.matmul(x, w), ValueError, "summed axes differ"),
        (lambda x, w: gs.linear(x, w.float()), TypeError, "must agree"),
        (lambda x, w: gs.linear(x, w, w[:, 0]), TypeError, "bias by name"),
        (lambda x, w: gs.linear(x, w, out=x.clone()), ValueError, "its result"),
        (lambda x, w: gs.linear(x, w, lambda acc: None), gs.EpilogueError, "tuple of tensors"),
    ],
)
def test_bad_calls_name_their_fault(plain, call, error, words):
    inputs = plain.operands(5, 16, 8)
    with pytest.raises(RuntimeError, match=words):
        compiled(call)(*inputs)
    with pytest.raises(error, match=words):
        torch.compile(call, backend="aot_eager")(*inputs)


def test_branching_and_writing_to_a_capture_are_refused(plain):
    x, w = plain.operands(5, 8, 8)
    with pytest.raises(gs.EpilogueError, match="branches"):
        torch.compile(lambda: gs.linear(x, w, lambda acc: acc if acc.sum() > 0 else -acc), backend="aot_eager")()
    with pytest.raises(RuntimeError, match="writes to a tensor that it captured"):
        compiled(lambda r: gs.linear(x, w, lambda acc: r.add_(acc)))(x.clone())


def test_an_epilogue_that_dynamo_cannot_trace_runs_eagerly(plain):
    def layer(x, w):
        return plain.linear(x + 1, w, torch.compiler.disable(swiglu)) * 2

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", gs.RetraceWarning)
        assert_trains_alike(torch.compile(layer, backend="aot_eager"), layer, *trained(*plain.operands(5, 16, 8)))
