"""Every pointwise rule: built by g++ it gives PyTorch's answer, and built by NVRTC it is lean."""

import math

import pytest
import torch
import torch.nn.functional as F
from pointwise_cases import ACTIVATIONS, CASES, E4M3, E5M2, INT64, WIDE, Case
from scalar_host import Library, Lowered, headers, lowered, run, traced

from gemmsmith._backends.hopper import nvrtc
from gemmsmith._backends.hopper.expression import STORAGE, carried, statements
from gemmsmith._epilogue import scalar
from gemmsmith._epilogue.lower import is_pointwise, operands
from gemmsmith._epilogue.rules import RULES
from gemmsmith._ir import Line, Number

BF16 = torch.bfloat16
# The inputs' dtype, the dtype that accuracy is chosen for, fast_math, and the relative error allowed.
# "unrounded" shows the error of code for 16-bit stores, which must stay far below fp16's half ulp of 2.4e-4.
MODES = {
    "fp32": (torch.float32, None, False, None),
    "unrounded": (torch.float32, BF16, False, 2e-5),
    "fast": (torch.float32, BF16, True, 2e-5),
    "bf16": (BF16, None, False, None),
}


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("GEMMSMITH_CACHE_DIR", str(tmp_path))


@pytest.fixture(scope="module")
def programs():
    """For each case and mode: the inputs, what they lower to, and its C++."""
    built = {}
    for case in CASES:
        inputs = {dtype: case.inputs((4096,), dtype) for dtype in (torch.float32, BF16)}
        codes = {dtype: lowered(case.function, tensors) for dtype, tensors in inputs.items()}
        for mode, (dtype, stored, fast_math, _) in MODES.items():
            code = codes[dtype]
            if stored is None or code.outputs[0].dtype == torch.float32:
                built[case.name, mode] = inputs[dtype], code, code.body(stored and [stored], fast_math)
    return built


@pytest.fixture(scope="module")
def library(programs, tmp_path_factory):
    return Library([body for _, _, body in programs.values()], tmp_path_factory.mktemp("lowering"))


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_generated_code_agrees_with_pytorch(case, programs, library):
    for mode, (_, _, fast_math, tolerance) in MODES.items():
        if (case.name, mode) in programs:
            inputs, code, body = programs[case.name, mode]
            (actual,) = library.run(body, code)
            assert actual.dtype == case.function(*inputs).dtype
            case.check(actual, inputs, fast_math, tolerance)


def test_cases_reach_every_primitive_and_rule(programs):
    assert len({case.name for case in CASES}) == len(CASES)
    used = {value.op for _, code, _ in programs.values() for value in scalar.walk(code.outputs)}
    assert used == {x for x in vars(scalar).values() if isinstance(x, scalar.Primitive)} - {
        scalar.FOLD
    }  # not pointwise

    called = set()
    for case in CASES:
        nodes = traced(case.function, programs[case.name, "fp32"][0]).program.nodes
        called |= {node.op.overloadpacket.__name__ for node in nodes if node.op}
    functions = {name.split(".")[0].split("[")[0]: rule.function for name, rule in RULES.items()}
    assert all(hasattr(torch.ops.aten, name) for name in functions)
    reached = {functions[name] for name in called}
    assert [name for name, function in functions.items() if function not in reached] == ["mish_backward"]


def test_mish_backward_which_only_real_devices_keep_whole(tmp_path):
    (case,) = (case for case in CASES if case.name == "mish_backward")
    inputs = case.inputs((4096,))
    value = RULES["mish_backward"].function(*(scalar.leaf(i, torch.float32) for i in range(2)))
    code = Lowered([value], inputs, (4096,))

    case.check(Library([code.body()], tmp_path).run(code.body(), code)[0], inputs)


def test_each_primitive_means_what_it_spells(tmp_path):
    generator = torch.Generator().manual_seed(0)
    reals = [torch.rand(64, generator=generator) * 4 - 2 for _ in range(2)]
    integers = [torch.randint(1, 9, (64,), generator=generator) * sign for sign in (-1, 1)]
    trials = []
    for op in vars(scalar).values():
        if isinstance(op, scalar.Primitive) and op.meaning and op is not scalar.SELECT:
            for spelling, tensors in ((op.cuda, reals), (op.cuda_integer, integers)):
                if spelling:
                    inputs = tensors[: 1 + ("{1}" in spelling)]
                    value = op(*(scalar.leaf(i, x.dtype) for i, x in enumerate(inputs)))
                    trials.append((op, Lowered([value], inputs, (64,))))
    library = Library([code.body() for _, code in trials], tmp_path)
    for op, code in trials:
        (actual,) = library.run(code.body(), code)
        torch.testing.assert_close(actual, op.meaning(*code.tensors), equal_nan=True, msg=op.name)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_what_autograd_calls_for_an_activation_is_pointwise(name):
    def gradient(x, grad):
        with torch.enable_grad():
            x = x.clone().requires_grad_()
            return torch.autograd.grad(ACTIVATIONS[name](x), x, grad)[0]

    assert lowered(gradient, [torch.zeros(4), torch.ones(4)]).outputs[0].op is not scalar.LEAF


def test_division_and_roots_are_correctly_rounded(tmp_path):
    x, y = Case("wide", None, (WIDE, WIDE)).inputs((1 << 18,))
    quotient, root = run(lambda x, y: (x / y, x.sqrt()), [x, y], tmp_path)

    exact = (x.double() / y.double()).float()
    promised = ~((exact.abs() < 2**-100) & (x != 0))
    torch.testing.assert_close(quotient[promised], exact[promised], rtol=0, atol=0, equal_nan=True)
    torch.testing.assert_close(root, x.double().sqrt().float(), rtol=0, atol=0, equal_nan=True)


def test_long_division_is_exact_beside_multiples_and_survives_zero(tmp_path):
    x, y = Case("longs", None, (INT64, INT64)).inputs((1 << 16,))
    divisor = y | (y == 0)
    x = torch.cat([x // divisor * divisor + step for step in (-1, 0, 1)]).clamp(min=-(2**63) + 1)
    y, divisor = y.repeat(3), divisor.repeat(3)

    (quotient,) = run(lambda x, y: x // y, [x, y], tmp_path)

    assert torch.equal(quotient[y != 0], (x // divisor)[y != 0])


def test_only_written_casts_round(tmp_path):
    def epilogue(x, y):
        total = x + y
        rounded = total.float().to(BF16)
        bits = total.view(torch.int16).view(BF16)
        return total - 256, total.to(BF16) - 256, rounded - 256, bits - 256, (total > 256).to(BF16)

    inputs = [torch.tensor([256.0], dtype=BF16), torch.ones(1, dtype=BF16)]

    assert [x.item() for x in run(epilogue, inputs, tmp_path)] == [1, 1, 0, 0, 1]  # bf16 cannot hold 257


def test_infinities_become_the_limits_of_the_nominal_dtype(tmp_path):
    x = torch.tensor([math.inf, -math.inf, math.nan], dtype=torch.float16)
    assert run(torch.nan_to_num, [x], tmp_path)[0].tolist() == [65504, -65504, 0]


def test_pairs_keep_their_order_and_every_code_survives(tmp_path):
    dtypes = (BF16, torch.float16, E4M3, E5M2, torch.int8, torch.int16)
    bodies = [
        f"""{carried(dtype)} low, high;
        widen_pair(((const Pair<{STORAGE[dtype]}>*)p[0])[i / 2], low, high);
        ((Pair<{STORAGE[dtype]}>*)p[1])[i / 2] = narrow_pair<{STORAGE[dtype]}>(low, high);
        ((float*)p[2])[i] = i % 2 ? high : low;"""
        for dtype in dtypes
    ]
    library = Library(bodies, tmp_path)
    for dtype, body in zip(dtypes, bodies, strict=True):
        x = torch.arange(256**dtype.itemsize).to(torch.int16 if dtype.itemsize == 2 else torch.uint8).view(dtype)
        for result in library.run(body, Lowered([], [x], x.shape), [dtype, torch.float32]):
            torch.testing.assert_close(result.float(), x.float(), rtol=0, atol=0, equal_nan=True)


def test_constants_are_spelled_exactly(tmp_path):
    reals = (0.1, -0.0, -2.5, 1e20, 1e-45, 16777217, 3.4028235e38, 1e39, -math.inf, math.nan)
    numbers = [(x, torch.float32) for x in reals] + [(True, torch.bool)]
    numbers += [(x, d) for d in (torch.int32, torch.int64) for x in (-3, torch.iinfo(d).min, torch.iinfo(d).max)]
    values = [scalar.as_value(*number) for number in numbers]
    code = Lowered([x if x.dtype == torch.bool else scalar.negate(-x) for x in values], [], (1,))

    results = Library([code.body()], tmp_path).run(code.body(), code)

    expected = [torch.tensor(x, dtype=torch.float64 if d.is_floating_point else d).to(d) for x, d in numbers]
    assert [repr(x.item()) for x in results] == [repr(x.item()) for x in expected]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.double(),
        lambda x: x.double() * 2,
        lambda x: x.double() > 1,
        lambda x: x.double().long(),
        lambda x: x.double().view(torch.int64),
        lambda x: x.to(torch.complex64).abs(),
        lambda x: x.max(),
        lambda x: x.max(0).values,
        lambda x: x.lgamma(),
        lambda x: x.t(),
        lambda x: torch.rand_like(x),
        lambda x: F.rrelu(x, training=True),
        lambda x: x.round(decimals=40),
    ],
)
def test_what_has_no_scalar_form_is_not_pointwise(function):
    program = traced(function, [torch.zeros(2, 2)]).program
    last = next(node for node in reversed(program.nodes) if node.op is not torch.ops.aten.detach.default)
    assert not is_pointwise(last, program)


def test_fills_do_not_read_the_tensor_that_shapes_them():
    for function in (torch.zeros_like, lambda x: torch.full_like(x, 2), lambda x: x.new_full((3,), 2), torch.neg):
        program = traced(function, [torch.zeros(2, 2)]).program
        assert len(operands(program.nodes[program.outputs[0]], program)) == (function is torch.neg)


@pytest.mark.parametrize(
    ("function", "fast_math", "accuracy"),
    [
        (lambda x: x.exp(), False, "half"),
        (lambda x: x.exp(), True, "fast"),
        (lambda x: F.elu(x.exp()).relu(), False, "half"),
        (lambda x: x.exp().float(), False, "single"),
        (lambda x: x.exp().float().to(BF16).float(), False, "half"),
        (lambda x: (y := x.exp(), y.float()), False, "single"),
        (lambda x: (x.exp() * 2).floor(), False, "exact"),
        (lambda x: x.exp() > 2, True, "exact"),
        (lambda x: x.exp().int(), False, "exact"),
    ],
)
def test_accuracy_follows_the_most_demanding_use(function, fast_math, accuracy):
    body = lowered(function, [torch.zeros(2, dtype=BF16)]).body(fast_math=fast_math)
    assert body.count("math::exp<") == body.count(f"math::exp<Accuracy::{accuracy}>") == 1


def test_equal_work_is_done_once():
    body = lowered(lambda x: F.silu(x) + x.sigmoid(), [torch.zeros(2)]).body()
    assert body.count("math::sigmoid") == 1


def test_long_chains_need_no_recursion():
    value, number = scalar.leaf("x", BF16), scalar.leaf(Number(0, float), torch.float32)
    invariant = scalar.exp(number)
    for _ in range(3000):
        value = value * value + invariant

    lines, _ = statements([value], lambda leaf: "x" if leaf.source == "x" else "n", [BF16], False)

    assert len(scalar.walk([value])) == len(lines) == 6003
    assert scalar.cost([value]) == (6000, 0)  # nothing for what is the same in every element
    assert scalar.live([value]) == 1


def test_each_run_of_statements_cites_its_line():
    def epilogue(x):
        y = F.silu(x)
        return y * y

    lines = lowered(epilogue, [torch.zeros(2)]).body().splitlines()

    first = epilogue.__code__.co_firstlineno
    assert lines[1] == f"// test_lowering.py:{first + 1}: y = F.silu(x)"
    assert lines[4] == f"// test_lowering.py:{first + 2}: return y * y"
    assert sum(line.startswith("//") for line in lines) == 2


def test_cited_text_stays_a_comment(tmp_path):
    texts = ["y = x \\", "y = x \\ \t", "y ??/", "a\nb\rc\x0cd\u2028e\0f", "{0} */ é", "x" * 170 + "\\" * 99, "\udc80"]
    value = scalar.leaf(0, torch.float32)
    for text in texts:
        with scalar.citing(Line("odd\nname.py", 1, text)):
            value = value + 1
    code = Lowered([value], [torch.zeros(1)], (1,))

    assert len(code.body().splitlines()) == 2 * len(texts) + 2
    assert Library([code.body()], tmp_path).run(code.body(), code)[0].item() == len(texts)


def kernel(bodies):
    """One kernel that runs each body, with `p` and `i` as `Lowered.body` has them."""
    blocks = "".join(f"{{\nvoid* const* p = pointers + {16 * n};\n{body}\n}}\n" for n, body in enumerate(bodies))
    return f'extern "C" __global__ void k(void* const* pointers) {{\nconst int i = threadIdx.x;\n{blocks}}}\n'


def calls_a_subroutine(binary):
    return b"$__internal" in binary.cubin


def test_no_rule_needs_a_call_or_a_stack_frame(programs):
    assert calls_a_subroutine(nvrtc.build(kernel(["*(float*)p[0] /= i;"])))
    bodies = list(dict.fromkeys(body for (_, mode), (_, _, body) in programs.items() if mode != "unrounded"))
    # ptxas is much quicker on many small kernels than on one large one.
    kernels = [kernel(bodies[n : n + 16]).replace(" k(", f" k{n}(") for n in range(0, len(bodies), 16)]

    binary = nvrtc.build(headers() + "".join(kernels))

    assert (binary.stack_bytes, binary.spill_bytes, calls_a_subroutine(binary)) == (0, 0, False)


def instructions_per_element(function, fast_math):
    """From a packed bf16 pair to a packed pair, beyond what moving the bits takes."""
    code, pairs = lowered(function, [torch.zeros(2, dtype=BF16)]), 64
    lines, (result,) = statements(code.outputs, lambda x: f"n{x.source}" if x.source else "x", [BF16], fast_math)
    body = "\n".join(lines)

    def size(work):
        source = f"""{headers()}
        extern "C" __global__ void k(u32* data, float n1, float n2, float n3) {{
          const auto f = [&](float x) {{\n{body}\nreturn {result}; }};
          #pragma unroll
          for (int i = 0; i < {pairs}; ++i) {{
            u32& bits = (data + threadIdx.x)[i * 32];
            {work}
          }}
        }}"""
        return len(nvrtc.build(source).cubin)

    work = """float low, high;
    widen_pair(bit_cast<Pair<bf16>>(bits), low, high);
    bits = bit_cast<u32>(narrow_pair<bf16>(f(low), f(high)));"""
    return (size(work) - size("bits += 1;")) / 16 / (2 * pairs)  # an instruction is 16 bytes


@pytest.mark.parametrize(
    ("name", "fast_math", "budget"),
    [("relu", False, 1), ("silu", False, 5), ("silu", True, 4), ("gelu_tanh", False, 7), ("gelu", False, 12)],
)
def test_activations_keep_to_their_instruction_budget(name, fast_math, budget):
    widening = 1
    assert budget <= instructions_per_element(ACTIVATIONS[name], fast_math) < budget + widening + 0.5
    if not fast_math:
        assert scalar.cost(lowered(ACTIVATIONS[name], [torch.zeros(2)]).outputs)[0] == pytest.approx(budget, abs=1)
