"""Random calls of every kind give float64's values, write nothing beside their results, and repeat bit for bit."""

import contextlib
import functools
import math

import pytest
import torch
from harness import Machine
from random_products import KINDS, Drawer
from torch.utils._pytree import tree_leaves

import gemmsmith as gs

pytestmark = [pytest.mark.usefixtures("values_only"), pytest.mark.filterwarnings("ignore::gemmsmith.FusionWarning")]

GUARD = 4096  # bytes, before and after
POISON = 0xFF  # NaN in every float
REPEATS = 1000


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames:
        count = metafunc.config.getoption("--soak") or (4 * len(KINDS) if torch.cuda.is_available() else 2)
        backend = metafunc.definition.get_closest_marker("backend").args[0]
        metafunc.parametrize("seed", range(count if backend == "hopper" else math.ceil(count / 4)))


def fitted(product, backend, config):
    """The call with as many of the fields as a kernel can meet, and its results."""
    while True:
        call = functools.partial(product.call, backend=backend, config=dict(config) or None)
        try:
            return call, tree_leaves(call())
        except ValueError as error:
            if not any(name in str(error) for name in config):
                raise
            config.popitem()


def guarded(like, padding):
    """A tensor of poison amid more of it, with `padding` elements after each row, and all of those bytes."""
    shape = (*like.shape[:-1], like.shape[-1] + padding) if like.ndim else (1,)
    whole = torch.full((2 * GUARD + math.prod(shape) * like.itemsize,), POISON, dtype=torch.uint8, device=like.device)
    padded = whole[GUARD:-GUARD].view(like.dtype).view(shape)
    return padded[..., : like.shape[-1]] if like.ndim else padded[0], whole


def bits(tensor):
    return tensor.view({1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.itemsize])


@contextlib.contextmanager
def drawn(machine, kind, seed):
    draw = Drawer(machine, seed, scale=8 if machine.device.type == "cuda" and seed % 3 else 1)
    with torch.no_grad():
        product, config = KINDS[kind](draw), draw.config()
        try:
            yield draw, product, *fitted(product, machine.backend, config)
        except Exception as error:
            raise AssertionError(f"{error}\n{kind}: {product.text}\nconfig={config}") from error


def check(machine, seed):
    with drawn(machine, list(KINDS)[seed % len(KINDS)], seed) as (draw, product, call, got):
        product.check(got)
        if product.packed:
            padding = draw.pick(0, 0, 0, 1, 8)
            outs, wholes = zip(*(guarded(y, padding) for y in got), strict=True)
            call(out=product.packed(outs))
            product.check(outs)
            for out, whole in zip(outs, wholes, strict=True):
                bits(out).fill_(POISON if out.itemsize == 1 else -1)
                assert whole.min() == POISON, "it wrote outside a result"


@pytest.mark.backend("hopper")
def test_hopper(hopper, seed):
    check(hopper, seed)


@pytest.mark.backend("triton")
def test_triton(seed):
    with Machine("triton") as triton:
        check(triton, seed)


@pytest.mark.parametrize("kind", KINDS)
def test_the_bits_repeat_while_another_stream_keeps_the_card_busy(real_card, kind):
    other, load = torch.cuda.Stream(), real_card.randn(2048, 2048)
    with drawn(real_card, kind, seed=1) as (_, _, call, first):
        differ = torch.zeros((), dtype=torch.bool, device=real_card.device)
        other.wait_stream(torch.cuda.current_stream())
        for turn in range(REPEATS):
            with torch.cuda.stream(other):
                gs.matmul(load[: 256 << turn % 4], load) if turn % 2 else load.softmax(0)
            for y, same in zip(tree_leaves(call()), first, strict=True):
                differ |= (bits(y) != bits(same)).any()
        torch.cuda.synchronize()
        assert not differ


def test_changing_shapes_and_closures_hold_no_device_memory(real_card, pytestconfig):
    x, w = real_card.operands(256, 64, 64)

    def serve(count):
        for turn in range(count):
            gs.linear(x[: 2 + turn % 255], w, lambda acc, shift=w[0] + 1, factor=turn / 7: acc * factor + shift)
        return torch.cuda.memory_allocated()

    assert serve(300) == serve(100_000 if pytestconfig.getoption("--soak") else 3000)


def test_a_call_works_after_one_that_ran_out_of_memory(real_card):
    x, w = real_card.operands(2**20, 2**20, 8)

    with pytest.raises(torch.OutOfMemoryError):
        gs.linear(x, w, torch.relu)

    real_card.check(gs.linear, x[:300], w[:200], torch.relu)
