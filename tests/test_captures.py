"""`captures.read` proves ordinary code and doubts the rest, keeps nothing alive, and is quick."""

import collections
import collections.abc
import concurrent.futures
import functools
import gc
import math
import operator
import os
import random
import threading
import time
import timeit
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from captured import ACC, Box, Scale, snapshot, vector
from torch import nn

from gemmsmith._epilogue import captures
from gemmsmith._epilogue.captures import doubt, read

SCALE = 2.0


def local_imports(acc):
    import math as m

    import torch.nn.functional as functional
    from torch import tanh

    return functional.gelu(tanh(acc)) * m.pi


def writes_into_acc(acc):
    acc[:, :2] = 0
    gate, up = acc.chunk(2, dim=-1)
    print(f"{acc.shape}")
    if gate.shape != up.shape:
        raise ValueError(f"cannot halve {acc.shape}")
    return torch.cat((gate, up), -1).clamp(max=torch.finfo(acc.dtype).max)


@torch.library.custom_op("captures_test::double", mutates_args=())
def double(x: torch.Tensor) -> torch.Tensor:
    return x * 2


@pytest.mark.parametrize(
    "epilogue",
    [
        *(torch.relu, F.gelu, F.silu, torch.Tensor.tanh, torch.special.erf, operator.neg, abs),
        *(torch.ops.aten.relu, torch.ops.aten.relu.default, double, functools.partial(F.gelu, approximate="tanh")),
        *(nn.Identity(), nn.Dropout(), nn.RMSNorm(4), nn.Linear(4, 4), nn.Softmax(-1), nn.GLU(), nn.Hardtanh()),
        lambda acc: torch.ops.aten.add.Tensor(acc, torch.ops.captures_test.double(acc)),
        lambda acc: acc * math.sqrt(SCALE) / max(len(acc), min(acc.shape)),
        lambda acc: tuple(a * b for a, b in zip(acc.chunk(2), range(2), strict=True)),
        lambda acc: nn.SiLU()(acc) if isinstance(acc, (int, torch.Tensor)) else None,
        lambda acc: acc.split(2, -1)[0].unflatten(-1, (1, 2)).norm(dim=-1) * np.pi,
        local_imports,
        writes_into_acc,
    ],
)
def test_ordinary_code_is_proved(epilogue):
    assert snapshot(epilogue)[:2] == snapshot(epilogue)[:2]


def test_fresh_closures_and_modules_share_a_key_and_list_their_own_tensors():
    def make(bias, module):
        return lambda acc, extra: module(acc) + bias + extra

    readings = []
    for _ in range(2):
        bias, module, extra = vector(), Scale(), vector()
        key, tensors = read(make(bias, module), (extra,))
        names = {id(bias): "bias", id(module.weight): "weight", id(module.shift): "shift", id(extra): "extra"}
        readings.append((key, [names[id(tensor)] for tensor in tensors]))

    assert readings[0] == readings[1]
    assert sorted(readings[0][1]) == ["bias", "extra", "shift", "weight"]


def test_values_are_keyed_by_type_and_bits():
    def values():
        numbers = [1, 1.0, True, 0, 0.0, -0.0, False, float("nan"), 1j, complex(-0.0, 1), np.float32("nan"), np.int8(1)]
        return [*numbers, "1", b"1", None, ..., (), (1,), (1.0,), [1], {1: 1}, {1.0: 1}, range(0), range(1, 1)]

    def keys():
        return [snapshot(lambda acc, value: acc * value, (value,))[0].pop() for value in values()]

    first = keys()
    assert len(set(first)) == len(first)
    assert keys() == first


@pytest.mark.parametrize("count", [2, 6])
def test_the_key_says_which_captures_are_the_same_tensor(count):
    def epilogue(acc, *terms):
        return acc + sum(terms)

    distinct = [vector() for _ in range(count)]
    repeated = [*distinct[:-1], distinct[0]]
    readings = [snapshot(epilogue, tuple(terms)) for terms in (distinct, repeated, distinct)]

    assert readings[0][:2] == readings[2][:2]
    assert readings[0][0] != readings[1][0]
    assert readings[1][1] == [id(tensor) for tensor in distinct[:-1]]


def test_patches_to_torch_are_seen(monkeypatch):
    module, box = nn.Mish(), Box(scale=2.0)

    def epilogue(acc):
        return module(acc).tanh()

    keys = snapshot(epilogue)[0]
    monkeypatch.setattr(F, "mish", lambda x, inplace: x)
    keys |= snapshot(epilogue)[0]
    monkeypatch.setattr(torch.Tensor, "tanh", lambda x: x * box.scale, raising=False)
    keys |= snapshot(epilogue)[0]
    box.scale = 3.0
    keys |= snapshot(epilogue)[0]

    assert len(keys) == 4


@pytest.mark.parametrize(
    "register",
    [
        nn.Module.register_forward_hook,
        nn.Module.register_forward_pre_hook,
        nn.Module.register_full_backward_hook,
        lambda module, hook: nn.modules.module.register_module_forward_hook(hook),
    ],
)
def test_a_module_is_in_doubt_while_it_has_a_hook(register):
    stack = nn.Sequential(nn.ReLU())
    before = snapshot(stack)
    with register(stack[0], lambda *_: None):
        assert read(stack, ())[0] is None
        assert "hooks" in doubt(stack, ())
    assert snapshot(stack) == before


def doubtful():
    box, name, array, numbers, log = Box(scale=2.0), "scale", np.ones(1), iter(range(9)), [1.0]
    counts, local, rng, calls = collections.defaultdict(int), threading.local(), random.Random(0), 0
    proxy, cached = weakref.proxy(box), functools.lru_cache(lambda: box.scale)
    generator, weight = torch.Generator(), vector()

    class Lazy:
        def __getattr__(self, name):
            return random.random()

    class Wrapped(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            return random.random()

    lazy, wrapped = Lazy(), vector().as_subclass(Wrapped)

    def counts_calls(acc):
        nonlocal calls
        calls += 1
        return acc * calls

    def stores(acc):
        box.scale += 1
        return acc * box.scale

    def stores_an_item(acc):
        log[0] = -log[0]
        return acc * log[0]

    return [
        lambda acc: acc * getattr(box, name),
        lambda acc: acc * vars(box)[name],
        lambda acc: acc * box.__dict__[name],
        lambda acc: acc * operator.attrgetter(name)(box),
        lambda acc: acc * globals()["SCALE"],
        lambda acc: acc * eval("SCALE"),
        lambda acc: acc * float("{0.scale}".format(box)),  # noqa: UP030, UP032
        lambda acc: acc * len(f"{box}"),
        lambda acc: acc * len("%s" % box),  # noqa: UP031
        lambda acc: acc * array[0],
        lambda acc: acc * np.random.rand(),
        lambda acc: acc * random.random(),
        lambda acc: acc * random.uniform(0, 1),
        lambda acc: acc * rng.random(),
        lambda acc: acc * time.time(),
        lambda acc: acc * float(os.environ.get("SCALE", 1)),
        lambda acc: acc * next(numbers),
        lambda acc: acc * log.pop(),
        lambda acc: log.append(1) or acc * len(log),
        lambda acc: acc * counts["a"],
        lambda acc: acc * local.scale,
        lambda acc: acc * proxy.scale,
        lambda acc: acc * cached(),
        lambda acc: acc * lazy.scale,
        lambda acc: acc * wrapped,
        lambda acc: acc * torch.initial_seed(),
        lambda acc: acc * torch.get_num_threads(),
        lambda acc: acc * weight.data_ptr(),
        lambda acc: acc * torch.rand(4, generator=generator),
        counts_calls,
        stores,
        stores_an_item,
    ]


@pytest.mark.parametrize("epilogue", doubtful(), ids=lambda epilogue: f"line {epilogue.__code__.co_firstlineno}")
def test_hidden_state_is_doubted_with_the_users_line(epilogue, monkeypatch):
    assert read(epilogue, ()) == (None, ())
    file, line, _ = doubt(epilogue, ()).split(":", 2)
    assert file == __file__
    assert int(line) >= doubtful.__code__.co_firstlineno

    monkeypatch.setattr(captures, "walk", None)  # the doubt is remembered
    assert read(epilogue, ()) == (None, ())


def test_a_doubt_does_not_outlast_its_cause():
    def make(function):
        return lambda acc: function(acc)

    assert read(make(time.sleep), ())[0] is None
    assert read(make(torch.relu), ())[0] is not None


def test_a_list_that_is_only_appended_to_is_not_read():
    log = []

    def epilogue(acc):
        log.append(acc.dtype)
        return acc

    before = snapshot(epilogue)
    epilogue(ACC)
    assert snapshot(epilogue) == before


def test_reading_runs_none_of_the_users_code():
    class Touchy:
        @property
        def scale(self):
            raise SystemExit

        def __bool__(self):
            raise SystemExit

        def __eq__(self, other):
            raise SystemExit

    touchy = [Touchy(), Touchy()]
    assert snapshot(lambda acc: [acc * each.scale for each in touchy])[2] == ()


def test_huge_and_cyclic_structures_end():
    huge, deep, cyclic = list(range(100_000)), [], []
    for _ in range(5000):
        deep = [deep]
    cyclic.append(cyclic)

    def epilogue(acc, items):
        return acc * len(items)

    assert [read(epilogue, (items,))[0] is None for items in (huge, deep, cyclic)] == [True, True, False]


@pytest.mark.parametrize("proved", [True, False])
def test_nothing_is_kept_alive(proved):
    class Local(Scale):
        table = vector()

        def forward(self, x):
            return super().forward(x) + self.table

    def run(module, box, bias):
        extra = math.sqrt if proved else time.sleep
        epilogue = functools.partial(lambda acc, bias: module(acc) + box.scaled(acc) + extra(bias), bias=bias)
        key = read(epilogue, ())[0]
        return key, [weakref.ref(each) for each in (module, module.weight, box, bias, epilogue, epilogue.func)]

    gc.disable()  # a tensor must be freed at once, not at the next collection
    try:
        key, references = run(Local(), Box(scale=vector()), vector())
        assert (key is not None) == proved
        assert [reference() for reference in references] == [None] * len(references)
    finally:
        gc.enable()
    table = weakref.ref(Local.table)
    del Local
    gc.collect()
    assert table() is None


def test_the_table_of_readers_is_bounded(monkeypatch):
    monkeypatch.setattr(captures, "_readers", {})
    monkeypatch.setattr(captures, "MAX_EPILOGUES", 8)
    keys = {read(eval(f"lambda acc: acc * {number}"), ())[0] for number in range(50)}
    keys |= {read(lambda acc, *terms: sum(terms), (1,) * count)[0] for count in range(50)}

    assert len(keys) == 100
    assert len(captures._readers) <= 8
    assert max(map(len, captures._readers.values())) <= captures.MAX_READERS_PER_EPILOGUE


def test_threads_get_their_own_tensors():
    def work(count):
        for _ in range(200):
            terms = [vector() for _ in range(count)]
            if snapshot(lambda acc, terms: acc + sum(terms), (terms,))[1] != [id(term) for term in terms]:
                return False
        return True

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(8)))


def test_a_warm_read_is_far_cheaper_than_the_epilogue():
    activation, residual = F.silu, vector()

    def epilogue(acc):
        return activation(acc) + residual

    def best(function):
        return min(timeit.repeat(function, number=200, repeat=20))

    assert best(lambda: read(epilogue, ())) < best(lambda: epilogue(ACC)) / 2
