"""The Triton kernels of grouped products, given offsets that a call on the CPU would refuse, and gathered rows."""

import itertools
import re

import pytest
import torch
from epilogues import swiglu
from gradient_checks import column_major
from grouped_checks import expected, poison
from harness import Machine, assert_close, double
from hypothesis import given, settings
from hypothesis import strategies as st
from sass import disassembled
from torch.utils._pytree import tree_leaves

from gemmsmith import _run, _target
from gemmsmith._backends.triton import compiler
from gemmsmith._epilogue.groups import group_ids
from gemmsmith._epilogue.trace import trace
from gemmsmith._prepare import Settings, Work, prepare
from gemmsmith._problem import Problem

triton = pytest.importorskip("triton")
pytestmark = pytest.mark.backend("triton")
ON_GPU = torch.cuda.is_available()
SMALL = {"block_m": 16, "block_n": 64, "block_k": 32}


@pytest.fixture
def card():
    with Machine("triton") as ready:
        yield ready


@pytest.fixture(params=["gpu"] if ON_GPU else ["b200", "mi300x"])
def any_card(request):
    """With no GPU, one that has the copy engine and one that has not."""
    with Machine("triton", request.param) as ready:
        yield ready


def work_of(operands, epilogue=lambda acc: acc, *args, **config):
    problem, device = Problem.of(operands) if operands else None, (operands or args)[0].device
    shape = (*problem.batch, problem.m, problem.n) if problem else args[0].shape
    dtype = torch.int32 if operands and operands[0].dtype == torch.int8 else torch.float32
    found = trace(epilogue, args, args, shape, dtype, device)
    options = Settings("triton", tuple(config.items()))
    return Work(found.program, operands, found.inputs, device, options, numbers=found.numbers)


def run(*arguments, **config):
    work = work_of(*arguments, **config)
    runner = _run.runner(work)
    assert not runner.unfused
    return runner(work.operands, work.inputs, work.numbers)


def product(a, b, offsets, sources=None):
    return expected(a if sources is None else a[sources], b, offsets)[0]


def check(operands, epilogue=lambda acc: acc, *args, **config):
    wanted = tree_leaves(epilogue(product(*operands) if operands else None, *map(double, args)))
    poison(*wanted)
    for got, want in zip(run(operands, epilogue, *args, **config), wanted, strict=True):
        assert_close(got, want)


def ends(card, values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype, device=card.device)


def biased_gate(acc, bias, offsets):
    ids = group_ids(offsets, len(acc))
    return torch.where(ids[:, None] >= 0, swiglu(acc + bias[ids]), 0)


def layer(acc, bias, offsets, scale):
    hidden, ids = biased_gate(acc, bias, offsets) * scale, group_ids(offsets, len(acc))
    return hidden + ids[:, None], torch.where(ids >= 0, hidden.logsumexp(-1), 0)


CONFIGS = {
    "default": {},
    "small": {"block_m": 64, "block_n": 128, "persistent": True},
    "large": {"block_m": 128, "block_n": 256, "slices": 2},
}


@pytest.mark.parametrize("name", CONFIGS)
@pytest.mark.thorough(name=["large"])
@pytest.mark.thorough(any_card=["b200"], name=["default"])
@pytest.mark.thorough(any_card=["mi300x"], name=["small"])
def test_ragged_rows_with_a_bias_a_gate_and_reductions(any_card, name):
    a, b, offsets = any_card.randn(180, 72), any_card.randn(4, 272, 72, scale=0.1).mT, ends(any_card, [9, 9, 150, 166])
    a[166:], b[1] = torch.nan, torch.nan
    check((a, b, offsets), layer, any_card.randn(4, 272), offsets, any_card.randn(180, 1), **CONFIGS[name])


@pytest.mark.parametrize("name", CONFIGS)
@pytest.mark.thorough(name=["small"])
@pytest.mark.thorough(any_card=["b200"], name=["large"])
@pytest.mark.thorough(any_card=["mi300x"], name=["default"])
def test_ragged_depth_with_a_gate_and_reductions(any_card, name):
    def epilogue(acc, old):
        return swiglu(acc) + old, acc.square().sum((1, 2)), acc.amax(1)

    a, b, offsets = any_card.randn(100, 24).T, any_card.randn(100, 48, scale=0.1), ends(any_card, [7, 7, 90])
    a[:, 90:], b[90:] = torch.nan, torch.nan
    check((a, b, offsets), epilogue, any_card.randn(3, 24, 24), **CONFIGS[name])


def test_nan_stays_in_its_group(any_card):
    a, b, offsets = any_card.randn(40, 32), any_card.randn(3, 32, 16), ends(any_card, [5, 20, 33])
    a[5:20], a[33:], b[1:] = torch.nan, torch.inf, torch.nan
    check((a, b, offsets))
    check((a.T, a, offsets))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.int8], ids=str)
@pytest.mark.parametrize("form", ["dense", "transposed", "unaligned"])
@pytest.mark.thorough(dtype=[torch.float16, torch.float32], form=["dense", "unaligned"])
@pytest.mark.thorough(dtype=[torch.float16, torch.int8], form=["transposed"])
def test_any_dtype_and_layout(card, dtype, form):
    def operand(*shape):
        if form == "unaligned":
            return card.integers(*shape[:-1], 2 * shape[-1] + 1, dtype=dtype)[..., 1::2]
        return (column_major if form == "transposed" else torch.clone)(card.integers(*shape, dtype=dtype))

    offsets = ends(card, [3, 37], torch.int64)
    check((operand(48, 32), operand(2, 32, 16), offsets))
    check((operand(16, 48), operand(48, 32), offsets))


def test_one_group_one_row_and_weights_that_groups_share(card):
    one, two = ends(card, [1]), ends(card, [0, 1])
    check((card.randn(1, 16), card.randn(1, 16, 32), one), layer, card.randn(1, 32), one, card.randn(1, 1))
    check((card.randn(4, 16), card.randn(16, 32).expand(2, -1, -1), two), biased_gate, card.randn(2, 32), two)
    check((card.randn(64, 8), card.randn(8, 32), one), block_m=64)


def test_rows_are_gathered_inside_the_product(any_card):
    a, b, offsets = any_card.randn(11, 40), any_card.randn(3, 64, 40).mT, ends(any_card, [20, 21, 45])
    sources = torch.randint(11, (50,), dtype=torch.int32, device=a.device)
    check((a, b, offsets, sources), biased_gate, any_card.randn(3, 64), offsets)


def with_ids(_, x, table, offsets):
    ids = group_ids(offsets, len(x))
    return x * table[ids], ids + 1


WILD = st.integers(-5, 50) | st.sampled_from([-(2**63), -(2**32) + 9, 2**31, 2**32 + 7, 2**63 - 1])


@settings(max_examples=200 if ON_GPU else 3)
@given(st.lists(WILD, min_size=2, max_size=5), st.sampled_from([torch.int32, torch.int64]), st.booleans())
def test_bad_offsets_are_clamped(values, dtype, persistent):
    with Machine("triton", "a100") as card:
        offsets, config = ends(card, values, torch.int64).to(dtype), {**SMALL, "persistent": persistent}
        a, table = card.randn(40, 16), card.randn(len(values), 16)
        check((a, card.randn(len(values), 16, 16), offsets), biased_gate, table, offsets, **config)
        check((a.T, a, offsets), **config)
        check((), with_ids, a, table, offsets)


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.thorough(persistent=[False])
def test_more_groups_than_one_search_takes(card, persistent):
    offsets = torch.zeros(1100, dtype=torch.int32)
    for group, end in ((3, 2), (511, 20), (512, 21), (700, 5), (1024, 30), (1099, 33)):
        offsets[group] = end
    a, b, bias, offsets = card.randn(36, 8), card.randn(1100, 8, 16), card.randn(1100, 16), offsets.to(card.device)
    check((a, b, offsets), layer, bias, offsets, card.randn(36, 1), persistent=persistent)


@pytest.mark.parametrize("groups", [600, 70000])
def test_a_great_many_groups(card, groups):
    if not ON_GPU:
        pytest.skip("the interpreter takes too long")
    offsets = torch.randint(4, (groups,), device=card.device).cumsum(0)
    a, table = card.randn(int(offsets[-1]) + 5, 8), card.randn(groups, 8)
    check((a, card.randn(groups, 8, 8), offsets), biased_gate, table, offsets)
    check((a.T, a, offsets))
    check((), with_ids, a, table, offsets)


def test_the_groups_of_other_rows_are_searched_for(card):
    def epilogue(acc, offsets, order):
        ids = group_ids(offsets, 24)
        return acc + ids + 10 * ids[order][:, None] + 100 * ids[7], acc[:, ::2] * ids[::2] + acc[:, 1::2] * ids[1::2]

    offsets, order = ends(card, [4, 4, 13, 20]), torch.randperm(24, device=card.device)
    check((card.randn(24, 16), card.randn(4, 16, 24), offsets), epilogue, offsets, order)


def test_small_views_of_large_storage(any_card):
    room = torch.empty(2**31 + 2**20, dtype=torch.int8, device=any_card.device)  # only the pages touched are mapped
    rows, weights = room.as_strided((3, 32), (2**30 + 16, 1)), room.as_strided((3, 32, 16), (2**30 + 16, 1, 32), 32)
    for view in (rows, weights):
        view.copy_(any_card.integers(*view.shape))
    offsets = ends(any_card, [1, 2, 3])
    check((rows, weights, offsets))
    check((rows, weights, offsets, ends(any_card, [2, 0, 2])))
    check((rows.T, rows, offsets))


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def experts(groups, rows, gathered=False):
    offsets, sources = meta(groups, dtype=torch.int32), [meta(rows, dtype=torch.int32)] * gathered
    operands = meta(rows, 2048), meta(groups, 1536, 2048).mT, offsets, *sources
    return operands, lambda *given: biased_gate(*given).bfloat16(), meta(groups, 1536), offsets


def gradients(groups, rows):
    return (meta(rows, 1536).T, meta(rows, 2048), meta(groups, dtype=torch.int32)), lambda acc: acc.bfloat16()


def chosen(target, call, **config):
    return prepare(work_of(*call, **config), _target.TARGETS[target]).triton


@pytest.fixture
def uncompiled(monkeypatch):
    monkeypatch.setattr(compiler, "version", lambda: None)


@pytest.mark.parametrize("form", [experts, gradients])
def test_any_count_of_groups_and_rows_needs_a_handful_of_kernels(uncompiled, form):
    sizes = itertools.product((2, 7, 128, 600, 70000), (3, 100, 4097, 65536))
    assert len({chosen("a100", form(*size)).kernels[0].source.code for size in sizes}) <= 6


def test_tiles_suit_the_rows_that_a_group_has(uncompiled):
    assert chosen("h100", experts(8, 1024)).config.block_m >= 64
    assert chosen("h100", experts(512, 1024)).config.block_m == 16
    assert chosen("h100", experts(128, 65536)).config.block_m == 128


def test_a_grouped_sum_is_not_split(uncompiled):
    for call in (experts(4, 8), gradients(4, 65536)):
        with pytest.raises(ValueError, match=r"split_k must be 1.*grouped"):
            chosen("h100", call, split_k=2)


COMPILED = {
    "h100": experts(128, 65536),
    "a100": experts(128, 65536, gathered=True),
    "b200": gradients(128, 65536),
    "mi300x": experts(70000, 1024),
}


@pytest.mark.parametrize("target", COMPILED)
@pytest.mark.thorough(target=["a100", "b200", "mi300x"])
def test_compiles_for_each_card(target, tmp_path):
    choice = chosen(target, COMPILED[target])

    (kernel,) = choice.kernels
    assert (kernel.binary.spill_bytes, choice.passed_over) == (0, ())
    stage = (choice.config.block_m + choice.config.block_n) * choice.config.block_k * 2
    assert kernel.binary.shared_bytes >= (choice.config.stages - 1) * stage  # or the loop would not be pipelined
    if target == "h100":
        code = disassembled(kernel.binary.image, tmp_path)
        assert any("gsb0" not in one for one in re.findall(r"HGMMA.*", code))  # it marks those that are waited for
