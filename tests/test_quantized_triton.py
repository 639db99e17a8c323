"""The Triton kernels that read codes: fp8 by fp8, with blocks of scales or none, and weights decoded in registers."""

import re
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from epilogues import interleaved_swiglu, rope, swiglu
from grouped_checks import expected, poison
from harness import Machine, assert_close, double
from hypothesis import given, settings
from hypothesis import strategies as st
from sass import disassembled, early_writes
from test_grouped_triton import biased_gate, ends
from test_reductions import block_scaled
from torch.utils._pytree import tree_leaves

from gemmsmith import _list_call, _run, _target
from gemmsmith._backends.triton import compiler, describe
from gemmsmith._epilogue.trace import trace
from gemmsmith._prepare import Settings, Work, prepare
from gemmsmith._problem import Coding, NoDirectPath, Problem

triton = pytest.importorskip("triton")
pytestmark = pytest.mark.backend("triton")
ON_GPU = torch.cuda.is_available()
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
E4M3, E5M2, E8M0 = torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e8m0fnu
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], dtype=torch.float64)
FP8_NOISE = 2e-3  # of the largest value: the tensor cores keep 13 bits of a sum of 128 terms


class Kind(NamedTuple):
    element: object  # "int4", "e2m1" or a dtype
    block: tuple | None = None
    scale: torch.dtype = FP32
    zero: str | None = None


INT4, NVFP4, MXFP4 = Kind("int4", (1, 128), BF16, "int"), Kind("e2m1", (1, 16), E4M3), Kind("e2m1", (1, 32), E8M0)
FP8, ROWS, SQUARES = Kind(E4M3), Kind(E4M3, (1, 128)), Kind(E4M3, (128, 128))
PAIRS = {"int4": (Kind(BF16), INT4), "nvfp4": (Kind(BF16), NVFP4), "fp8": (FP8, FP8), "blocks": (ROWS, SQUARES)}


def woven(nibbles):
    """Padded with 15, which is far from zero in both formats."""
    nibbles = F.pad(nibbles, (0, -nibbles.shape[-1] % 32), value=15).unflatten(-1, (-1, 32))
    words = [
        sum(nibbles[..., 8 * j + 2 * q + h] << 4 * (j + 4 * h) for j in range(4) for h in range(2)) for q in range(4)
    ]
    return torch.stack([word >> 8 * byte & 255 for word in words for byte in range(4)], -1).flatten(-2).to(torch.uint8)


class Matrix:
    """Random codes [.., lines, k], scales and zero points, which a test may edit."""

    def __init__(self, kind, *shape, device="cpu"):
        self.kind, self.scales, self.zeros = kind, None, None
        self.packed = kind.element if isinstance(kind.element, str) else None
        self.coding = Coding(self.packed, kind.block, bool(kind.zero))
        low, high = (0, 16) if self.packed else (-128, 128)
        with torch.device(device):
            if self.packed or kind.element == torch.int8:
                self.codes = torch.randint(low, high, shape, dtype=torch.int64 if self.packed else torch.int8)
            else:
                self.codes = torch.randn(shape).to(kind.element)
            if kind.block:
                flipped = (*shape[:-2], -(-shape[-1] // kind.block[1]), -(-shape[-2] // kind.block[0]))
                self.scales = (2 ** (3 * torch.rand(flipped) - 5)).to(kind.scale).mT
            if kind.zero == "int":
                self.zeros = torch.randint(low, high, flipped).to(torch.uint8 if self.packed else torch.int8).mT
            elif kind.zero:
                self.zeros = torch.randn(flipped).to(kind.scale).mT

    @property
    def stored(self):
        return woven(self.codes) if self.packed else self.codes

    def values(self, dtype=torch.float64):
        """Computed in fp32, where only a scale of fp32 rounds anything, and then rounded to `dtype`."""

        def spread(blocks):
            lines, terms = (torch.arange(n, device=codes.device) for n in codes.shape[-2:])
            return blocks.float()[..., lines // self.kind.block[0], :][..., terms // self.kind.block[1]]

        codes = (E2M1.to(self.codes.device)[self.codes] if self.packed == "e2m1" else self.codes).float()
        codes = codes - (spread(self.zeros) if self.kind.zero == "int" else 8 * (self.packed == "int4"))
        values = codes * spread(self.scales) if self.kind.block else codes
        return (values + spread(self.zeros) if self.kind.zero == "float" else values).to(dtype).double()


def matrices(card, kinds, m, n, k, *groups):
    device = getattr(card, "device", card)
    return Matrix(kinds[0], m, k, device=device), Matrix(kinds[1], *groups, n, k, device=device)


def work_of(a, b, epilogue=lambda acc: acc, *args, routing=(), fast_math=False, invariant=False, **config):
    codings = a.coding, b.coding
    operands = (a.stored, b.stored.mT, *routing, *(t for t in (a.scales, b.scales, b.zeros) if t is not None))
    problem, device = Problem.of(operands, codings), a.codes.device
    found = trace(epilogue, args, args, (*problem.batch, problem.m, problem.n), FP32, device)
    options = Settings("triton", tuple(config.items()), fast_math, invariant, codings=codings)
    return Work(found.program, operands, found.inputs, device, options, numbers=found.numbers)


def run(*arguments, **options):
    work = work_of(*arguments, **options)
    runner = _run.runner(work)
    assert not runner.unfused
    return runner(work.operands, work.inputs, work.numbers)


def product(a, b, routing=()):
    left, right = a.values(), b.values(a.codes.dtype if a.codes.itemsize == 2 else torch.float64).mT
    return expected(left[routing[1]] if routing[1:] else left, right, routing[0])[0] if routing else left @ right


def noise(a):
    return FP8_NOISE if a.codes.itemsize == 1 else 2e-5


def check(a, b, epilogue=lambda acc: acc, *args, **options):
    wanted = tree_leaves(epilogue(product(a, b, options.get("routing", ())), *map(double, args)))
    poison(*wanted)
    for got, want in zip(run(a, b, epilogue, *args, **options), wanted, strict=True):
        assert_close(got, want, noise(a))


@pytest.fixture
def card():
    with Machine("triton") as ready:
        yield ready


@pytest.fixture(params=["gpu"] if ON_GPU else ["b200", "l4"])
def any_card(request):
    """With no GPU, one that has the copy engine and one that has not."""
    with Machine("triton", request.param) as ready:
        yield ready


@pytest.fixture
def old_card():
    """With no GPU, one that has no instruction for fp8."""
    with Machine("triton", "a100") as ready:
        yield ready


WEIGHTS = {
    "int4": (BF16, INT4),
    "int4 in fp16": (FP16, Kind("int4", (1, 32), FP16, "int")),
    "int4 with no scales": (BF16, Kind("int4")),
    "int4, symmetric, other scales": (BF16, Kind("int4", (1, 64), FP16)),
    "int4, float zeros": (BF16, Kind("int4", (1, 192), BF16, "float")),
    "int4, zeros for rows": (FP16, Kind("int4", (1, 203), FP32, "int")),
    "nvfp4": (BF16, NVFP4),
    "nvfp4 in fp16": (FP16, NVFP4),
    "mxfp4": (BF16, MXFP4),
    "mxfp4 in fp16": (FP16, MXFP4),
    "int8": (BF16, Kind(torch.int8)),
    "int8, zeros": (BF16, Kind(torch.int8, (1, 64), BF16, "int")),
    "int8, float zeros": (FP16, Kind(torch.int8, (1, 32), FP16, "float")),
    "e4m3": (BF16, FP8),
    "e4m3, wide blocks": (BF16, Kind(E4M3, (24, 128))),
    "mxfp8": (BF16, Kind(E4M3, (1, 32), E8M0)),
    "e5m2": (FP16, Kind(E5M2)),
}


@pytest.mark.parametrize("name", WEIGHTS)
@pytest.mark.thorough(
    name=["int4 with no scales", "nvfp4 in fp16", "mxfp4 in fp16", "int8", "int8, float zeros", "e4m3", "mxfp8"]
)
def test_each_value_of_a_weight_is_rounded_once(old_card, name):
    dtype, kind = WEIGHTS[name]
    a, b = matrices(old_card, (Kind(dtype), kind), 203, 40, 203)
    a.codes = torch.eye(203, dtype=dtype, device=old_card.device)
    assert torch.equal(run(a, b, block_m=128, split_k=1)[0].double(), b.values(dtype).T)


@pytest.mark.parametrize("name", WEIGHTS if ON_GPU else list(WEIGHTS)[::4])
def test_a_weight_streams_past_few_rows(card, name):
    dtype, kind = WEIGHTS[name]
    check(*matrices(card, (Kind(dtype), kind), 3, 144, 192 if "for rows" in name else 400), split_k=2)


@pytest.mark.parametrize(
    "kinds",
    [(FP8, Kind(E5M2)), (Kind(E5M2, (128, 128)), FP8), (FP8, SQUARES), (ROWS, SQUARES), (ROWS, ROWS)],
    ids=["none", "a", "b", "both", "columns"],
)
@pytest.mark.thorough(any_card=["b200"], kinds=[(FP8, Kind(E5M2)), (FP8, SQUARES), (ROWS, ROWS)])
@pytest.mark.thorough(any_card=["l4"], kinds=[(Kind(E5M2, (128, 128)), FP8), (FP8, SQUARES), (ROWS, SQUARES)])
def test_fp8_with_scales_on_either_side(any_card, kinds):
    check(*matrices(any_card, kinds, 136, 144, 272))
    check(*matrices(any_card, kinds, 1, 2, 301), split_k=4)


def test_fp8_in_batches(any_card):
    check(Matrix(FP8, 3, 7, 48, device=any_card.device), Matrix(FP8, 3, 24, 48, device=any_card.device), swiglu)


def test_fp8_is_promoted_unless_fast_math(card):
    a, b = matrices(card, (FP8, FP8), 64, 16, 1024)
    for matrix in (a, b):  # 65536, and then steps that each add 2, which its 13 bits cannot show
        matrix.codes = F.pad(torch.full_like(matrix.codes[:, 128:], 0.125, dtype=FP32), (128, 0))
        matrix.codes[:, 0] = 256
        matrix.codes = matrix.codes.to(E4M3)
    options = {"block_m": 64, "split_k": 1}
    assert (run(a, b, **options)[0] == 65536 + 14).all()
    lost = 65536 + 14 - run(a, b, fast_math=True, **options)[0]
    assert 0 <= lost.min() <= lost.max() <= 14 and (lost.any() or ON_GPU)


def fused(acc, residual):
    hidden = swiglu(acc) + residual
    return hidden.bfloat16(), hidden.abs().sum(-1), acc.amax(0)


def in_thirds(acc):
    first, second, third = acc.chunk(3, -1)
    return first + second - third


@pytest.mark.parametrize("pair", ["int4", "blocks"])
@pytest.mark.thorough(any_card=["b200"], pair=["int4"])
@pytest.mark.thorough(any_card=["l4"], pair=["blocks"])
def test_columns_that_meet_take_their_scales_along(any_card, pair):
    for n in (288, 384):  # only the second has strips that each lie in one block of scales
        a, b = matrices(any_card, PAIRS[pair], 20, n, 160)
        check(a, b, fused, any_card.randn(20, n // 2), block_m=64)
    check(a, b, interleaved_swiglu, block_m=32, block_n=128)


@pytest.mark.parametrize("pair", ["int4", "blocks"])
@pytest.mark.thorough(pair=["blocks"])
def test_heads_thirds_uneven_groups_and_odd_halves(card, pair):
    a, b = matrices(card, PAIRS[pair], 5, 192, 144)
    check(a, b, rope, card.randn(5, 1, 32), card.randn(5, 1, 32))
    check(a, b, in_thirds)
    check(a, b, lambda acc: block_scaled(acc, 48)[1])
    check(*matrices(card, PAIRS[pair], 5, 134, 144), swiglu)


@pytest.mark.parametrize(("pair", "gathered"), [("int4", False), ("nvfp4", True), ("blocks", False), ("blocks", True)])
@pytest.mark.thorough(any_card=["b200"], gathered=[True])
@pytest.mark.thorough(any_card=["l4"], gathered=[False])
def test_experts(any_card, pair, gathered):
    (a, b), offsets = matrices(any_card, PAIRS[pair], 44, 160, 160, 3), ends(any_card, [20, 20, 37])
    sources = [torch.randint(37, (44,), dtype=torch.int32, device=any_card.device)] * gathered
    a.codes[37:] = torch.nan
    for scales in (b.scales[1:2], *([a.scales[37:]] if a.kind.block else [])) if b.kind.block else ():
        scales.fill_(torch.nan)
    check(a, b, biased_gate, any_card.randn(3, 160), offsets, routing=(offsets, *sources))


@pytest.mark.parametrize("pair", PAIRS)
@pytest.mark.thorough(pair=["int4", "fp8"])
def test_lists(card, pair):
    members = [matrices(card, PAIRS[pair], *sizes) for sizes in ((20, 160, 272), (1, 32, 40), (7, 64, 384))]
    works = [work_of(a, b, swiglu) for a, b in members]
    runner = _list_call.runner(works)
    results = runner([(work.operands, work.inputs, work.numbers, ()) for work in works])
    assert len(runner.launches) == 1
    for (got,), (a, b) in zip(results, members, strict=True):
        assert_close(got, swiglu(product(a, b)), noise(a))


@pytest.mark.parametrize("pair", ["int4", "blocks"])
@pytest.mark.thorough(pair=["int4"])
def test_batch_invariance(card, pair):
    a, b = matrices(card, PAIRS[pair], *((4096, 2048) if ON_GPU else (260, 128)), 272)
    residual = card.randn(len(a.codes), len(b.codes) // 2)
    whole = run(a, b, fused, residual, invariant=True)[:2]
    a.codes, a.scales = a.codes[130:133], a.scales[130:133] if a.kind.block else None
    part = run(a, b, fused, residual[130:133], invariant=True)[:2]
    assert all(torch.equal(got, want[130:133]) for got, want in zip(part, whole, strict=True))


SPOILED = [
    *((Kind(BF16), kind, "scales", torch.nan) for kind in (INT4, NVFP4, MXFP4)),
    (Kind(FP16), MXFP4, "scales", torch.nan),
    (Kind(FP16), Kind("int4", (1, 32), FP32), "scales", torch.inf),
    (Kind(BF16), Kind("int4", (1, 32), BF16, "float"), "zeros", torch.nan),
    (Kind(BF16), FP8, "codes", torch.nan),
    (Kind(BF16), Kind(E5M2), "codes", -torch.inf),
    (FP8, FP8, "codes", torch.nan),
    (ROWS, ROWS, "scales", torch.inf),
]


@pytest.mark.parametrize(("left", "right", "part", "value"), SPOILED)
def test_what_is_not_finite_reaches_its_column_and_no_other(left, right, part, value):
    with Machine("triton", "l4" if left.element == E4M3 else "mi300x") as card:
        a, b = matrices(card, (left, right), 2, 24, 136)
        spoiled = getattr(b, part).float()
        spoiled[5, -1] = value
        setattr(b, part, spoiled.to(getattr(b, part).dtype))
        (got,) = run(a, b)
    assert torch.equal(got.isfinite().cpu(), (torch.arange(24) != 5).expand(2, -1))


def test_padding_that_would_overflow_brings_no_nan(any_card):
    a, b = matrices(any_card, (Kind(FP16), Kind("int4", (1, 32), FP16)), 2, 16, 40)
    b.codes, b.scales = b.codes % 3 + 7, torch.full_like(b.scales, 30000)
    check(a, b)


def test_the_least_and_the_largest_powers_of_two(card):
    a, b = matrices(card, (Kind(BF16), MXFP4), 1, 2, 32)
    a.codes.zero_()[0, 0], b.codes.zero_()[:, 0] = 1, torch.tensor([6, 1])
    b.scales = torch.tensor([[0], [254]], dtype=torch.uint8, device=card.device).view(E8M0)
    assert run(a, b)[0].tolist() == [[2.0**-125, 2.0**126]]


@settings(max_examples=12 if ON_GPU else 4)
@given(
    st.sampled_from([*PAIRS.values(), *((Kind(dtype), kind) for dtype, kind in WEIGHTS.values())]),
    st.tuples(st.integers(1, 70), st.integers(1, 140), st.integers(1, 203)),
    st.sampled_from([{}, {"split_k": 3}, {"block_k": 32}, {"block_m": 64, "block_n": 32, "persistent": True}]),
)
def test_any_sizes(kinds, sizes, config):
    with Machine("triton") as card:
        check(*matrices(card, kinds, *sizes), **config)


@pytest.mark.parametrize("rows", [1, 64, 2050])
@pytest.mark.parametrize("pair", PAIRS)
def test_real_sizes(card, pair, rows):
    if not ON_GPU:
        pytest.skip("the interpreter takes too long")
    a, b = matrices(card, PAIRS[pair], rows, 4096, 7168)
    poison(want := product(a, b))
    assert_close(run(a, b, lambda acc: acc.bfloat16())[0], want, noise(a))


def chosen(target, kinds, *sizes, epilogue=lambda acc: acc.bfloat16(), **options):
    return prepare(work_of(*matrices("meta", kinds, *sizes), epilogue, **options), _target.TARGETS[target]).triton


@pytest.fixture
def uncompiled(monkeypatch):
    monkeypatch.setattr(compiler, "version", lambda: None)


@pytest.mark.parametrize(
    ("target", "kinds", "why"),
    [
        ("a100", (FP8, FP8), "not on NVIDIA A100"),
        ("mi300x", (ROWS, SQUARES), "not on AMD"),
        ("h100", (Kind(E4M3, (1, 32), E8M0), FP8), "float32 scales"),
        ("h100", (Kind(BF16), Kind("int4", (1, 24))), "multiple of 16 terms"),
        ("h100", (Kind(FP32), INT4), "bfloat16 or float16 activations"),
        ("h100", (Kind(torch.int8), Kind(torch.int8, (1, 128))), "bfloat16 or float16 activations"),
    ],
)
def test_what_has_no_direct_path(target, kinds, why):
    with pytest.raises(NoDirectPath, match=why):
        chosen(target, kinds, 64, 256, 256)


@pytest.mark.parametrize(("pair", "block_k"), [("int4", 16), ("fp8", 256)])
def test_an_impossible_step(pair, block_k):
    with pytest.raises(ValueError, match=f"block_k={block_k} is too"):
        chosen("h100", PAIRS[pair], 64, 256, 256, block_k=block_k)


def test_the_path_is_told(uncompiled):
    def told(pair, **options):
        return " ".join(describe.traffic(chosen("l4", PAIRS[pair], 64, 256, 256, **options)))

    assert "int4 codes are decoded to bfloat16 in registers" in told("int4")
    assert "one bfloat16 and an integer zero point for 128 terms of a column" in told("int4")
    assert "promoted to fp32 every 128 terms" in told("fp8") and "not promoted" in told("fp8", fast_math=True)
    assert "B's scales: one float32 for 128 terms of 128 columns" in told("blocks")


def test_few_rows_split_the_sum_and_any_count_needs_a_handful_of_kernels(uncompiled):
    choices = [chosen("a100", PAIRS["int4"], rows, 4096, 4096) for rows in (2, 7, 16, 33, 64, 200, 1000, 4097)]
    assert choices[0].config.split_k > 1 == choices[-1].config.split_k
    assert len({kernel.source.code for choice in choices for kernel in choice.kernels}) <= 6


TAKES_MORE_SHARED_MEMORY = pytest.mark.xfail(
    triton.__version__.startswith(("3.8.", "3.9.")),
    reason="Triton 3.8 and 3.9 take 20 KiB beyond the stages",
    raises=AssertionError,
)
COMPILED = [
    ("h100", "blocks", 4096),
    ("h200", "int4", 64),
    ("h100", "nvfp4", 4096),
    ("a100", "nvfp4", 1),
    ("l4", "fp8", 16),
    ("b200", "nvfp4", 16),
    pytest.param("rtx5090", "int4", 16, marks=TAKES_MORE_SHARED_MEMORY),
    ("mi300x", "int4", 1),
]


@pytest.mark.parametrize(("target", "pair", "rows"), COMPILED)
@pytest.mark.thorough(target=["h100", "a100", "b200", "mi300x"])
def test_compiles_for_each_card(target, pair, rows, tmp_path):
    choice = chosen(target, PAIRS[pair], rows, 4096, 4096, split_k=1)

    (kernel,) = choice.kernels
    assert (kernel.binary.spill_bytes, choice.passed_over) == (0, ())
    if target != "mi300x":  # a decoded block that passed through shared memory would take 16 KiB or more
        config = choice.config
        stages = config.stages * choice.task.stage_bytes(config.block_m, config.block_n, config.block_k)
        assert kernel.binary.shared_bytes < stages + 4096
    if target in ("h100", "h200"):
        code = disassembled(kernel.binary.image, tmp_path)
        assert any("gsb0" not in one for one in re.findall(r"[HQ]GMMA.*", code))  # it marks those that are waited for
        assert not early_writes(code)
