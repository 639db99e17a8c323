"""What is particular to the Hopper kernels for ragged rows and ragged depth: their schedules, loads and stores."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from harness import assert_close

from gemmsmith import _run, _target
from gemmsmith._epilogue.groups import group_ids
from gemmsmith._epilogue.trace import trace
from gemmsmith._prepare import Settings, Work, prepare
from gemmsmith._problem import Problem

PINGPONG = {"block_m": 128, "block_n": 64, "pingpong": True}
SHARED = {"block_m": 128, "block_n": 64, "pingpong": False}
LONE = {"block_m": 64, "block_n": 32, "pingpong": False, "cluster_m": 1, "cluster_n": 1}
CONFIGS = {
    "lone": LONE,
    "turns, sharing a": {**PINGPONG, "block_m": 192, "cluster_n": 2, "band": 2},
    "together, sharing b": {**SHARED, "block_m": 256, "block_n": 96, "cluster_m": 2},
}
SIZES = [9, 0, 130, 16, 1, 0, 0, 64, 530, 17]


def run(config, operands, epilogue=None, *args):
    problem, device = Problem.of(operands), operands[0].device
    shape = (*problem.batch, problem.m, problem.n)
    found = trace(epilogue, args, args, shape, torch.bfloat16, device)
    work = Work(found.program, operands, found.inputs, device, Settings("hopper", tuple(config.items())))
    prepared = prepare(work, _target.of_device(device))
    assert not prepared.plan.unfused
    for binary in (kernel.binary for kernel in prepared.choice.kernels if kernel.binary):
        assert (binary.spill_bytes, binary.stack_bytes, binary.notes) == (0, 0, ())
    return _run.runner_of(work, prepared)(operands, found.inputs, found.numbers)


def offsets_of(machine, sizes, dtype=torch.int32):
    return torch.tensor(sizes).cumsum(0).to(machine.device, dtype)


def spans(offsets, total):
    ends = itertools.accumulate((min(end, total) for end in offsets.tolist()), max, initial=0)
    return [slice(*pair) for pair in itertools.pairwise(ends)]


def by_rows(a, b, offsets):
    acc = a.new_zeros(len(a), b.shape[-1], dtype=torch.float64)
    for rows, weight in zip(spans(offsets, len(a)), b, strict=True):
        acc[rows] = a[rows].double() @ weight.double()
    return acc


def by_depth(a, b, offsets):
    return torch.stack([a[:, terms].double() @ b[terms].double() for terms in spans(offsets, len(b))])


@pytest.mark.parametrize("config", CONFIGS.values(), ids=CONFIGS)
@pytest.mark.thorough(config=[CONFIGS["turns, sharing a"]])
def test_a_tile_of_ragged_rows_touches_only_its_group(hopper, values_only, config):
    a, b = hopper.randn(sum(SIZES) + 70, 200), hopper.randn(len(SIZES), 136, 200).mT
    a[sum(SIZES) :], a[139:155], b[1], b[4] = torch.nan, torch.nan, torch.nan, torch.nan
    offsets = offsets_of(hopper, SIZES)

    (got,) = run(config, (a, b, offsets))

    assert_close(got, by_rows(a, b, offsets))


@pytest.mark.parametrize("config", CONFIGS.values(), ids=CONFIGS)
@pytest.mark.thorough(config=[CONFIGS["together, sharing b"]])
def test_a_ragged_depth_sums_only_its_own_terms(hopper, values_only, config):
    a, b = hopper.randn(sum(SIZES) + 70, 264).T, hopper.randn(sum(SIZES) + 70, 72)
    a[:, sum(SIZES) :], b[sum(SIZES) :], a[:, 139:155], b[139:155] = [torch.nan] * 4
    offsets = offsets_of(hopper, SIZES)

    (got,) = run(config, (a, b, offsets))

    assert_close(got, by_depth(a, b, offsets))


@pytest.mark.parametrize("config", [LONE, PINGPONG, {**SHARED, "cluster_m": 2}], ids=["lone", "turns", "together"])
@pytest.mark.thorough(config=[LONE, PINGPONG])
def test_rows_are_gathered_inside_the_product(hopper, config):
    a, b = hopper.randn(50, 200)[:, :197], hopper.randn(len(SIZES), 72, 200).mT[:, :197]
    offsets = offsets_of(hopper, SIZES)
    sources = torch.randint(50, (sum(SIZES) + 5,), dtype=torch.int32).to(hopper.device)

    (got,) = run(config, (a, b, offsets, sources))

    assert_close(got, by_rows(a[sources], b, offsets))


@pytest.mark.parametrize("groups", [1, 31, 32, 33, 100])
@pytest.mark.thorough(groups=[1, 31, 32])
def test_groups_are_found_32_at_a_time(hopper, groups):
    offsets = offsets_of(hopper, torch.randint(-3, 4, (groups,)).clamp(min=0).tolist())
    a, b = hopper.randn(int(offsets[-1]) + 3, 24), hopper.randn(groups, 32, 24).mT
    left, right = hopper.randn(len(a), 264).T[:8], hopper.randn(len(a), 32)

    assert_close(run(LONE, (a, b, offsets))[0], by_rows(a, b, offsets))
    assert_close(run(LONE, (left, right, offsets))[0], by_depth(left, right, offsets))


def gated(acc, offsets, bias, scale, skip):
    ids = group_ids(offsets, len(acc))
    gate, up = (acc + bias[ids]).chunk(2, -1)
    hidden = torch.where(ids[:, None] >= 0, F.silu(gate) * up * scale[ids] + skip, 0)
    return hidden, hidden.sum(-1) + ids


@pytest.mark.parametrize("width", [160, 164])
@pytest.mark.thorough(width=[160])
def test_bad_offsets_are_clamped_in_every_kernel(hopper, values_only, width):
    offsets = torch.tensor([-5, 40, 20, -(2**40), 70, 2**32 + 80, 90], device=hopper.device)
    a, b = hopper.randn(100, 64), hopper.randn(7, 64, 2 * width, scale=0.1)
    captures = hopper.randn(7, 2 * width), hopper.randn(7, 1), hopper.randn(100, width)

    got = run(PINGPONG, (a, b, offsets), gated, offsets, *captures)

    for mine, right in zip(got, gated(by_rows(a, b, offsets), offsets, *(t.double() for t in captures)), strict=True):
        assert_close(mine, right)


def test_a_ragged_depth_takes_a_gate_of_any_width(hopper, values_only):
    a, b, offsets = hopper.randn(40, 90), hopper.randn(90, 42), torch.tensor([-1, 33, 2**35], device=hopper.device)

    (got,) = run(PINGPONG, (a, b, offsets), lambda acc: torch.mul(*acc.chunk(2, -1)))

    assert_close(got, torch.mul(*by_depth(a, b, offsets).chunk(2, -1)))


def test_grouped_sums_are_not_split(hopper):
    with pytest.raises(ValueError, match="split_k must be 1"):
        run({"split_k": 2}, (hopper.randn(8, 64), hopper.randn(1, 64, 8), offsets_of(hopper, [8])))
