"""A product whose weight lies in two tensors computes what it would with the two side by side."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from harness import assert_close

import gemmsmith as gs
from gemmsmith._call import call, traced, work_of
from gemmsmith._prepare import prepare
from gemmsmith._request import JOINED, request
from gemmsmith._target import TARGETS


def swiglu(acc):
    gate, up = acc.chunk(2, -1)
    return F.silu(gate) * up


def saving(acc):
    return swiglu(acc), *acc.chunk(2, -1)


def check(machine, a, left, right, epilogue=saving, fused=True, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("error" if fused else "ignore", gs.FusionWarning)
        got = call(JOINED, (a, left, right), epilogue, (), None, {"backend": machine.backend, **options})
    want = epilogue(a.double() @ torch.cat([left, right], 1).double())
    for pair in zip(got, want, strict=True):
        assert_close(*pair)


def operands(machine, m, n, k):
    a, left = machine.operands(m, n, k)
    return a, left.T, machine.operands(1, n, k)[1].T


@pytest.mark.thorough(sizes=[(1, 8, 8), (300, 136, 520), (33, 3, 17)])
@pytest.mark.parametrize("sizes", [(70, 40, 72), (1, 8, 8), (300, 136, 520), (33, 3, 17)])
def test_halves_of_awkward_sizes(machine, values_only, sizes):
    check(machine, *operands(machine, *sizes))


def shifted(x):
    return torch.cat([x.new_zeros(1), x.T.flatten()])[1:].view(x.T.shape).T


LAYOUTS = {
    "both row-major": (torch.Tensor.contiguous, torch.Tensor.contiguous),
    "one of each": (torch.Tensor.contiguous, torch.Tensor.detach),
    "the other of each": (torch.Tensor.detach, torch.Tensor.contiguous),
    "two pitches": (torch.Tensor.detach, lambda x: F.pad(x.T, (0, 8)).T[: len(x)]),
    "one unaligned": (torch.Tensor.detach, shifted),
}


@pytest.mark.thorough(name=["the other of each", "one unaligned"])
@pytest.mark.parametrize("name", LAYOUTS)
def test_the_halves_may_differ_in_operand_orders(machine, values_only, name):
    a, *halves = operands(machine, 70, 40, 72)

    check(machine, a, *(lay(half) for lay, half in zip(LAYOUTS[name], halves, strict=True)))


@pytest.mark.thorough
def test_rows_may_come_in_batches(machine):
    a, *halves = operands(machine, 6 * 24, 40, 72)

    check(machine, a.view(6, 24, 72)[:, :20], *halves)


CONFIGS = {
    "shared loads": {"block_m": 128, "block_n": 64, "pingpong": False, "cluster_m": 2},
    "ping-pong": {"block_m": 64, "block_n": 96, "pingpong": True, "cluster_n": 2},
    "widest": {"block_m": 128, "block_n": 256, "pingpong": False, "cluster_m": 2},
    "split": {"block_m": 64, "block_n": 32, "split_k": 2},
}


@pytest.mark.thorough(name=["ping-pong", "widest", "split"])
@pytest.mark.parametrize("order", [torch.Tensor.detach, torch.Tensor.contiguous])
@pytest.mark.parametrize("name", CONFIGS)
def test_each_strip_of_any_tile_comes_from_its_own_half(hopper, values_only, name, order):
    a, *halves = operands(hopper, 200, 136, 136)

    check(hopper, a, *map(order, halves), config=CONFIGS[name])


def test_each_call_reads_the_halves_that_it_is_given(card, values_only):
    a, left, right = operands(card, 70, 40, 72)

    for halves in ((left, right), (left, -right), (right, left), (left, left)):
        check(card, a, *halves)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("epilogue", "fused"),
    [
        (lambda acc: (acc,), True),
        (lambda acc: (swiglu(acc).float().sum(0),), True),
        (lambda acc: (acc.flip(1),), False),
    ],
)
def test_an_epilogue_need_not_be_a_gate(machine, epilogue, fused):
    check(machine, *operands(machine, 70, 40, 72), epilogue, fused)


def large_layer(card):
    a, left, right = (torch.empty(rows, 2048, dtype=torch.bfloat16, device="meta") for rows in (16384, 8192, 8192))
    checked = request(JOINED, (a, left.T, right.T), saving, (), None, {})
    return prepare(work_of(checked, traced(checked, ())), TARGETS[card])


def test_a_large_layer_compiles_with_no_spill_and_no_copy():
    made = large_layer("h100")

    (kernel,) = made.choice.kernels
    assert not any(side.copy for side in made.task.operands.sides)
    assert (kernel.binary.spill_bytes, kernel.binary.stack_bytes, kernel.binary.notes) == (0, 0, ())


@pytest.mark.thorough(name=["a100", "mi300x"])
@pytest.mark.parametrize("name", ["l4", "a100", "mi300x"])
def test_a_large_layer_compiles_for_other_cards_with_no_spill(name):
    (kernel,) = large_layer(name).triton.kernels

    assert kernel.binary.registers > 0 and kernel.binary.spill_bytes == 0


@pytest.mark.parametrize("epilogue", [swiglu, saving])
@pytest.mark.parametrize("sizes", [(16384, 8192, 2048), (65536, 2048, 768), (3, 14336, 4096), (1000, 1000, 1000)])
def test_large_layers_give_the_values_of_two_products(real_card, sizes, epilogue):
    a, left, right = operands(real_card, *sizes)

    got = call(JOINED, (a, left, right), epilogue, (), None, {"backend": real_card.backend})

    want = epilogue(a[-512:].double() @ torch.cat([left, right], 1).double())
    for mine, exact in zip(*(x if isinstance(x, tuple) else [x] for x in (got, want)), strict=True):
        assert_close(mine[-512:], exact)


def test_a_recorded_call_can_be_saved_and_prepared_again(card, values_only, tmp_path):
    with gs.record() as workload:
        check(card, *operands(card, 70, 40, 72))
    workload.save(tmp_path / "calls.json")

    (loaded,) = gs.Workload.load(tmp_path / "calls.json")

    assert [one.shape for one in loaded.operands] == [(70, 72), (72, 40), (72, 40)]
    assert str(workload).startswith("matmul 70x80x72")


def test_halves_of_one_column_go_to_triton(real_card):
    a, left, right = operands(real_card, 70, 1, 72)

    got = call(JOINED, (a, left, right), swiglu, (), None, {})

    assert_close(got, F.silu(a.double() @ left.double()) * (a.double() @ right.double()))


def test_the_tuner_races_joined_kernels(real_card):
    check(real_card, *operands(real_card, 512, 512, 512), tuned=True)


def test_what_cannot_be_joined_is_named():
    a, left = torch.ones(4, 128), torch.ones(128, 8)

    with pytest.raises(ValueError, match=r"left is \[128, 8\] and right is \[128, 4\]"):
        call(JOINED, (a, left, left[:, :4]), None, (), None, {})
    with pytest.raises(TypeError, match="cannot be quantized"):
        call(JOINED, (a, left, gs.quantize(left.T, "int8").T), None, (), None, {})
    with pytest.raises(NotImplementedError, match="no gradient"):
        call(JOINED, (a, left, left.clone().requires_grad_()), None, (), None, {})
