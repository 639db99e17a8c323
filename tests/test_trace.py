"""What a trace records, what it refuses, and that it leaves the caller's state alone."""

import collections
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import fresh
import pytest
import torch
import torch.nn.functional as F
from test_trace_values import masks, rope, swiglu, writes_through_views
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from tracing import BF16, CPU, CUDA, M, N, ops, outputs, random_tensor, run, traced

from gemmsmith._backends.reference import evaluate
from gemmsmith._epilogue.builder import MAX_NODES
from gemmsmith._epilogue.trace import NeedsValues, is_tracing, trace
from gemmsmith._errors import EpilogueError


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
    assert fresh.run(script) == "[]\n"
