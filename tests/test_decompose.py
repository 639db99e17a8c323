"""A decomposed program gives what the function gives, and holds only nodes that the planner has rules for."""

import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from gemmsmith._backends.reference import evaluate
from gemmsmith._epilogue.decompose import decompose
from gemmsmith._epilogue.lower import is_pointwise
from gemmsmith._epilogue.trace import trace
from gemmsmith._ir import VIEWS, held

aten = torch.ops.aten
CPU = torch.device("cpu")
M, N = 7, 12
IDS = torch.tensor([3, 0, 11, 5, 5, 1, 7])
IGNORED = torch.tensor([3, -100, 11, 5, -100, 0, 7])
WEIGHT = torch.arange(1, N + 1) / 8


def sample(shape=(M, N), seed=0):
    """Distinct values that bf16 holds exactly."""
    order = torch.randperm(math.prod(shape), generator=torch.Generator().manual_seed(seed))
    return ((order - len(order) // 2 + 0.5) / 16).view(shape)


def awkward():
    x = sample().round()
    x[0, 4] = x[0, 9] = math.nan
    x[1, 2] = x[1, 6] = math.inf
    x[2, 1] = -math.inf
    x[3] = -math.inf
    x[4] = 0
    return x


def flat(result):
    return [result] if isinstance(result, torch.Tensor) else list(result)


def traced(function, shape=(M, N), dtype=torch.float32):
    return trace(function, (), [], tuple(shape), dtype, CPU)


def run(found, decomposed, x):
    program, values = decomposed.program, {0: x}
    numbers = (*found.numbers, *decomposed.numbers)
    evaluate(program, range(len(program.nodes)), values, found.inputs, numbers, CPU, range(len(program.nodes)))
    for position, node in enumerate(program.nodes):
        if node.dtype is not None:
            assert values[position].shape == node.shape
            assert values[position].dtype in (node.dtype, held(node.dtype))
    return [values[output] for output in program.outputs]


def whole_ops(program):
    plain = (*VIEWS, "acc", "input", "cat", "reduce", "iota")
    left = [node for node in program.nodes if node.kind not in plain and not is_pointwise(node, program)]
    return [str(node.op).split(".")[1] for node in left if node.kind == "op"]


def reductions(function, **options):
    return [
        node.args[1:3] for node in decompose(traced(function, **options).program).program.nodes if node.kind == "reduce"
    ]


def check(function, x, dtype=torch.float32, whole=(), exact=None):
    found = traced(function, x.shape, dtype)
    decomposed = decompose(found.program)
    program = decomposed.program
    expected = flat((exact or function)(x.double() if x.is_floating_point() else x))

    assert whole_ops(program) == list(whole)
    assert {0, *program.outputs, *(r for node in program.nodes for r in node.refs())} == set(range(len(program.nodes)))
    assert [program.nodes[i].dtype for i in program.outputs] == [
        found.program.nodes[i].dtype for i in found.program.outputs
    ]
    for got, want in zip(run(found, decomposed, x), expected, strict=True):
        torch.testing.assert_close(got.double(), want.double(), rtol=2e-5, atol=2e-5, equal_nan=True)


def rows(x):
    return torch.arange(x.shape[0], device=x.device)


def like(tensor, x):
    return tensor.to(x.dtype)


def cases(**functions):
    return [pytest.param(function, id=name) for name, function in functions.items()]


def strided_write(x, step=4):
    y = x.clone()
    y[:, 1::step] = x[:, :3] * 2
    y[:, 2:6] *= 3
    return y


# The gradients of these are decomposed too.
SMOOTH = cases(
    sum=lambda x: (x.sum(), x.sum(0), x.sum(-1, keepdim=True), x.sum([]), x.sum(None, keepdim=True), x.sum((1, 0))),
    sum_of_groups=lambda x: x.view(M, 3, 4).sum((0, -1)),
    sum_of_sum=lambda x: x.sum(-1).sum(),
    sum_of_scalar=lambda x: (x.sum().sum(0), x[0, 0].amax(-1), x[0, 0].softmax(0)),
    nansum=lambda x: (x.nansum(), x.nansum(1), x.nanmean(0)),
    mean=lambda x: (x.mean(), x.mean(0), x.mean(-1, keepdim=True), x[:1].mean(0)),
    amax=lambda x: (x.amax(), x.amax(0), x.amin(-1, keepdim=True), x.max(), x.min()),
    max_dim=lambda x: (*x.max(1), *x.min(0, keepdim=True), *x[:, :1].max(1)),
    logsumexp=lambda x: (x.logsumexp(1), x.logsumexp((0, 1), keepdim=True), x[:1].logsumexp(0)),
    var=lambda x: (x.var(), x.var(1, correction=0), x.std(0, keepdim=True), x.std(-1, correction=2.5)),
    norms=lambda x: [torch.linalg.vector_norm(x, p, 1) for p in (1, 2, 3, 0.5, -1, math.inf, -math.inf)],
    norm=lambda x: (x.norm(), x.norm(1, 0, True), x[:, :1].norm(3, 1), F.normalize(x), aten.norm.Scalar(x)),
    softmax=lambda x: (x.softmax(1), x.softmax(0), x.view(M, 3, 4).softmax(-1), x[:, :1].softmax(1)),
    log_softmax=lambda x: (x.log_softmax(1), x.log_softmax(-2)),
    safe_softmax=lambda x: aten._safe_softmax(x, -1),
    layer_norm=lambda x: (F.layer_norm(x, (N,), x[5], x[6], 0.1), F.layer_norm(x.view(M, 3, 4), (3, 4))),
    rms_norm=lambda x: F.rms_norm(x, (N,), x[5], 1e-3),
    group_norm=lambda x: (F.group_norm(x, 3, x[5], x[6]), F.group_norm(x.view(M, 4, 3), 2)),
    mse_loss=lambda x: [F.mse_loss(x[:, :6], x[:, 6:], reduction=r) for r in ("none", "mean", "sum")],
    gather=lambda x: (x.gather(1, IDS[:, None]), x.T.gather(0, IDS[None]), x.take_along_dim(IDS[:, None], -1)),
    gather_shifted=lambda x: (2 * (x - x.amax(1, keepdim=True))).gather(1, IDS[:, None]),
    gather_viewed=lambda x: x.view(1, M, N).log_softmax(-1).view(M, N).gather(1, IDS[:, None]),
    gather_across=lambda x: x.log_softmax(0).gather(1, IDS[:, None]),
    index_by_row=lambda x: (x[rows(x), IDS], x[rows(x), IDS - N], x.T[IDS.int(), rows(x)], x[rows(x), IDS[:1]]),
    index_by_row_3d=lambda x: x.view(M, 3, 4)[rows(x)[:, None], torch.arange(3), IDS[:, None] % 4],
    index_by_range=lambda x: (x[:, torch.arange(1, N, 2)], x.index_select(0, torch.arange(2, 5))),
    cross_entropy=lambda x: [F.cross_entropy(x, IGNORED, reduction=r) for r in ("none", "mean", "sum")],
    cross_entropy_weighted=lambda x: F.cross_entropy(x, IDS, like(WEIGHT, x), ignore_index=5),
    cross_entropy_of_one=lambda x: [F.cross_entropy(x[5], IDS[0], reduction=r) for r in ("none", "mean")],
    cross_entropy_3d=lambda x: F.cross_entropy(x.view(M, 4, 3), IDS[:, None].expand(M, 3) % 4, reduction="none"),
    triangles=lambda x: (x.tril(), x.triu(2), x.view(M, 3, 4).tril(-1)),
    pad=lambda x: (F.pad(x, (1, 2)), F.pad(x, (-2, 3, 1, -1), value=1.5), F.pad(x, (-N, 2)), F.pad(x, (0, 0))),
    repeat=lambda x: (x.repeat(1, 2), x.repeat(2, 1, 3), x.repeat_interleave(2, 1), x[0, 0].repeat(3)),
    roll=lambda x: (x.roll(1, 1), x.roll((-2, 15), (0, -1)), x.roll(5), x.roll(N, 1)),
    flip=lambda x: (x.view(M, 6, 2).flip(-1), x.view(M, 3, 4).flip(1, 2), x.flip(())),
    slices=lambda x: (x[:, 2:5], x[:, ::2], x[:, 1::2], x[:, 1::5], x[:, -7:-1:3], x[2:], x[:, -1], x[3]),
    slice_scatter=lambda x: (x.slice_scatter(x[:, :3], 1, -5, -2), x.slice_scatter(x[:, :4], -1, 1, None, 3)),
    select_scatter=lambda x: (x.select_scatter(x[:, 0], -1, -2), x.select_scatter(x[6], 0, 0)),
    strided_write=strided_write,
    scatter=lambda x: (x.scatter(1, IDS[:, None], 2.0), x.scatter(1, IDS[:, None], x[:, :1])),
    scatter_add=lambda x: x.scatter_add(-1, IDS[:, None], x[:, :1]),
    index_put=lambda x: [x.index_put((rows(x), IDS), x[:, 0], accumulate) for accumulate in (False, True)],
    glu=lambda x: (F.glu(x), F.glu(x[:6], 0)),
    parts=lambda x: (x.chunk(2, 1)[0], x.split([5, 7], 1)[1], x.view(M, 6, 2).unbind(-1)[0]),
    joined=lambda x: (torch.cat([x, x * 2], 1), torch.stack([x, -x], -1), x * x[5] + x[:, :1]),
)
FORWARD_ONLY = cases(
    argmax=lambda x: (x.argmax(), x.argmax(1), x.argmin(0, keepdim=True), x.T.argmin(), x.argmax(keepdim=True)),
    argmax_of_one=lambda x: (x[:, :1].argmax(1), x[:, :1].argmax(), x[0, 0].argmin(), *x[0, 0].max(0)),
    prod=lambda x: (x.prod(1), x.prod(0, keepdim=True), x[4:, :3].prod()),
    aminmax=lambda x: (*x.aminmax(), *x.aminmax(dim=-1, keepdim=True)),
    truth=lambda x: (x.any(), x.any(1), x.all(0, keepdim=True), x.all((0, 1)), x.any(()), (x > 0).all(1)),
    count=lambda x: (x.count_nonzero(), x.count_nonzero(1), x.count_nonzero(()), torch.linalg.vector_norm(x, 0)),
    bools=lambda x: ((x > 0).sum(1), (x > 0).amax(0), *(x > 0).max(1), (x > 0).sum(1, dtype=torch.bool)),
    no_freedom=lambda x: (x[:, :1].var(1), x.var(1, correction=N + 1)),
    arange=lambda x: (x + torch.arange(N), torch.arange(5, 5 + M), torch.arange(9, -3, -2, dtype=torch.int32)),
    arange_of_floats=lambda x: (torch.arange(0.5, 3, 0.25), torch.arange(4.0), torch.arange(0, 8, 2, dtype=x.dtype)),
    write_with_a_short_last_step=lambda x: strided_write(x, 5),
    one_hot=lambda x: x * F.one_hot(IDS, N),
)


@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
@pytest.mark.parametrize("function", SMOOTH + FORWARD_ONLY)
def test_values_are_those_of_the_function(function):
    check(function, sample())
    check(function, awkward())


@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
@pytest.mark.parametrize("function", SMOOTH + FORWARD_ONLY)
def test_nothing_is_rounded(function):
    check(function, sample() * 1.001, torch.bfloat16)


@pytest.mark.parametrize("function", SMOOTH)
def test_gradients_are_decomposed_too(function):
    def gradient(x):
        x = x.detach().requires_grad_()
        outputs = [y for y in flat(function(x)) if y.requires_grad]
        return torch.autograd.grad(
            outputs, x, [torch.arange(y.numel(), dtype=y.dtype).view(y.shape).cos() for y in outputs]
        )

    check(gradient, sample())


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.int32, torch.int64])
@pytest.mark.parametrize(
    "function",
    cases(
        sums=lambda x: (x.sum(1), x.sum(0, dtype=x.dtype), x.nansum(), x[:, :3].prod(1), x.count_nonzero(0)),
        as_floats=lambda x: (x.mean(1, dtype=torch.float32), x.logsumexp(1), x.sum(dtype=torch.float32)),
        extremes=lambda x: (*x.max(1), x.amin(0), x.argmin(), x.any(1), x.all(0)),
        moves=lambda x: (x.gather(1, IDS[:, None]), F.pad(x, (1, 1), value=3), x.tril(), x.scatter(1, IDS[:, None], 1)),
    ),
)
def test_integers(function, dtype):
    check(function, (sample() * 40).long().to(dtype), dtype)


def test_a_dtype_argument_does_not_round():
    def function(x, dtype=torch.bfloat16):
        return x.sum(1, dtype=dtype), x.mean(dtype=dtype), x.prod(0, dtype=dtype), aten._safe_softmax(x, 1, dtype)

    check(function, sample() * 1.001, exact=lambda x: function(x, torch.float64))


def test_means_beside_variances():
    check(lambda x: (*torch.var_mean(x, 1), *torch.std_mean(x, (0, 1), correction=0, keepdim=True)), sample())


def test_a_large_offset_costs_no_accuracy():
    check(lambda x: (x.softmax(1), x.log_softmax(1)), torch.full((M, N), -1e9))
    check(lambda x: (x.var(1), F.layer_norm(x, (16,))), sample((M, 16)) + 4096)


def test_label_smoothing():
    check(lambda x: F.cross_entropy(x, IGNORED, label_smoothing=0.1), sample())


@pytest.mark.parametrize(
    ("function", "whole"),
    [
        (lambda x: x[:, :0].sum(1), ["sum"]),
        (lambda x: x.sum(1, dtype=torch.float64), ["sum"]),
        (lambda x: x.double().max(1), ["max"]),
        (lambda x: x.flip(1), ["flip"]),
        (lambda x: x.gather(1, IDS[:, None].expand(M, 2)), ["gather"]),
        (lambda x: x.gather(1, IDS[:3, None]), ["gather"]),
        (lambda x: x[torch.arange(3), IDS[:3]], ["index"]),
        (lambda x: x[torch.arange(M - 1, -1, -1), IDS], ["index"]),
        (lambda x: x[rows(x)[:, None], IDS], ["index"]),
        (lambda x: x[:, torch.arange(-2, 2)], ["index"]),
        (lambda x: x[:, torch.arange(5, 1, -1)], ["index"]),
        (lambda x: x.scatter(1, IDS[:, None], x), ["scatter"]),
    ],
)
def test_what_has_no_simple_form_stays_whole(function, whole):
    check(function, sample(), whole=whole)


def test_a_program_with_nothing_to_rewrite_is_returned_as_it_is():
    for function in (lambda x: F.gelu(x) * 2, lambda x: x.flip(1)):
        program = traced(function).program
        decomposed = decompose(program)

        assert decomposed.program is program
        assert decomposed.origins == tuple(range(len(program.nodes)))


def test_nodes_name_their_origin_which_can_be_kept():
    def function(x):
        weights = (x * 3).softmax(1)
        return *weights.max(0), x.mean(0) + 2

    found = traced(function)
    decomposed = decompose(found.program)
    origins = {}
    for node, origin in zip(decomposed.program.nodes, decomposed.origins, strict=True):
        assert (node.name, node.line) == (found.program.nodes[origin].name, found.program.nodes[origin].line)
        if node.kind == "reduce":
            origins[node.name] = origin

    for keep, whole in [("softmax", "_softmax"), ("max", "max"), ("mean", "mean")]:
        kept = decompose(found.program, {origins[keep]})
        assert whole_ops(kept.program) == [whole]
        torch.testing.assert_close(run(found, kept, sample()), list(function(sample())))


def test_a_new_row_count_changes_only_shapes_and_numbers():
    def function(x):
        count = x.shape[0]
        return x.mean(), x.var(0), x.tril(count - 3), torch.arange(count, 2 * count), F.mse_loss(x, x * 2)

    def outline(count):
        nodes = decompose(traced(function, (count, N)).program).program.nodes
        return [
            replace(node, shape=(), args=node.args[1:] if node.op is aten.full.default else node.args) for node in nodes
        ]

    assert outline(5) == outline(300)


def test_cross_entropy_feeds_nothing_back():
    program = decompose(traced(lambda x: F.cross_entropy(x, IGNORED, reduction="none")).program).program

    assert [node.args[1] for node in program.nodes if node.kind == "reduce"] == ["logsumexp", "pick"]
    assert [node.kind for node in program.nodes if node.shape == (M, N)] == ["acc"]


def test_a_pick_moves_inside_a_broadcast():
    program = decompose(traced(lambda x: (x - x.logsumexp(1, True)).exp().gather(1, IDS[:, None])).program).program

    assert [node.kind for node in program.nodes if node.shape == (M, N)] == ["acc"]


def test_the_gradient_of_a_pick_is_not_summed_along_the_row():
    def gradient(log_probabilities):
        grad = aten.nll_loss_backward(
            log_probabilities[:, 0], log_probabilities, IGNORED, None, 0, -100, torch.zeros(())
        )
        return aten._log_softmax_backward_data(grad, log_probabilities, 1, torch.float32)

    assert reductions(gradient) == []


def test_reductions_of_one_kind_merge_unless_the_first_is_needed():
    def both(x):
        sums = x.sum(1)
        return sums, sums.sum()

    assert reductions(lambda x: x.sum(-1).sum()) == [("sum", (0, 1))]
    assert reductions(lambda x: x.view(M, 2, 3, 2).amax(1).amax(-1).amax(0)) == [("amax", (0, 1, 3))]
    assert reductions(lambda x: x.amax(1).sum()) == [("amax", (1,)), ("sum", (0,))]
    assert reductions(both) == [("sum", (1,)), ("sum", (0,))]
    assert reductions(lambda x: x[:, :1].sum(1)) == []


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(st.data())
def test_reductions_merge_correctly_through_any_reshape(data):
    shape = data.draw(st.lists(st.sampled_from([1, 2, 3, 4]), min_size=2, max_size=4))
    first = data.draw(st.integers(0, len(shape) - 1))
    between = data.draw(st.permutations([*shape[:first], *shape[first + 1 :], 1]))
    if data.draw(st.booleans()):
        between = [between[0] * between[1], *between[2:]]
    second = data.draw(st.lists(st.integers(0, len(between) - 1), min_size=1, unique=True))
    reducer = data.draw(st.sampled_from([torch.sum, torch.amax, torch.logsumexp]))

    check(lambda x: reducer(reducer(x, first).reshape(between), second), sample(shape))


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(st.integers(-14, 11), st.integers(1, 14), st.integers(1, 6))
def test_any_slice_can_be_replaced(start, length, step):
    end = range(N)[start:].start + length

    check(lambda x: x.slice_scatter(-x[:, start:end:step], 1, start, end, step), sample())


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(st.lists(st.tuples(st.integers(1, 3), st.sampled_from([0, 1, 2, 3, 4, 6, 12])), max_size=3), st.integers(0, 11))
def test_any_strided_view_reads_and_writes_the_right_elements(dims, offset):
    view = [size for size, _ in dims], [stride for _, stride in dims], offset
    positions = torch.arange(M * N).as_strided(*view)
    distinct = positions.unique().numel() == positions.numel()

    def function(x):
        y = x.clone()
        if distinct:
            y.as_strided(*view).mul_(3)
        return x.as_strided(*view), y

    found = traced(function)

    torch.testing.assert_close(run(found, decompose(found.program), sample()), list(function(sample())))


def test_an_op_that_does_nothing_still_returns_memory_of_its_own():
    found = traced(lambda x: (x, x.roll(0, 1), x[None].sum(0), *x[None].aminmax(dim=0), x[:, :1].repeat(1, 3)))
    outputs = run(found, decompose(found.program), sample())

    assert len({output.untyped_storage().data_ptr() for output in outputs}) == len(outputs)
    assert all(output.is_contiguous() for output in outputs)


def test_complex_arithmetic_becomes_real():
    def function(x):
        z = torch.view_as_complex(x.view(M, -1, 2))
        turn = torch.polar(x[:, :1].abs(), x[:, 1:2])
        joined = torch.cat((z[:, :2].conj() * turn, -z[:, 2:] * x[:, :4]), 1)
        return torch.view_as_real(joined - torch.complex(x[:, :6], x[:, 6:]) + x[:, 3:9]), (z * z).imag

    check(function, sample())


def test_e8m0_is_rounded_and_read_as_pytorch_does():
    fractions = torch.tensor(
        [0, 1, 2**22 - 1, 2**22, 2**22 + 1, 3 * 2**21 - 1, 3 * 2**21, 2**23 - 1], dtype=torch.int32
    )
    x = (torch.arange(512, dtype=torch.int32)[:, None] << 23 | fractions).view(torch.float32)

    def function(x):
        scale = x.to(torch.float8_e8m0fnu)
        return scale.view(torch.uint8), scale.flatten().float()

    found = traced(function, x.shape)
    decomposed = decompose(found.program)

    assert torch.float8_e8m0fnu not in {node.dtype for node in decomposed.program.nodes}
    torch.testing.assert_close(run(found, decomposed, x), list(function(x)), rtol=0, atol=0, equal_nan=True)
