"""Draws a call of any kind, with its formats, sizes, strides, epilogue and config, and knows its values in float64."""

import functools
import itertools
import random
from collections.abc import Callable
from typing import NamedTuple

import experts
import grouped_checks
import quantized_checks
import random_epilogues
import torch
import torch.nn.functional as F
from epilogues import interleaved_swiglu, swiglu
from harness import assert_close, double
from quantized_checks import BF16, FP16, NAMED, exact
from torch.utils._pytree import tree_leaves

import gemmsmith as gs

EPILOGUES = {
    "none": None,
    "gelu": F.gelu,
    "swiglu": swiglu,
    "interleaved": interleaved_swiglu,
    "saved": lambda acc: (swiglu(acc), acc),
    "squares": lambda acc: (acc.relu(), acc.float().square().mean(-1)),
}
EIGHT_BIT = [("int8", "int8"), ("fp8", "fp8"), ("fp8_tensor", "fp8"), ("fp8_1x128", "fp8_128x128")]
FIELDS = {
    "hopper": {
        "block_m": (16, 32, 48, 64, 96, 128, 192, 256),
        "block_n": range(16, 257, 16),
        "block_k": (64, 128, 256),
        "pingpong": (False, True),
        "cluster_m": (1, 2, 4),
        "cluster_n": (1, 2, 4),
        "stages": (2, 3, 4),
        "band": (1, 3, 8),
        "split_k": (1, 2, 3, 7),
        "split_all": (False, True),
        "flipped": (False, True),
    },
    "triton": {
        "block_m": (16, 32, 64, 128),
        "block_n": (32, 64, 128),
        "block_k": (32, 64, 128),
        "split_k": (1, 2, 5),
        "stages": (1, 2, 3),
        "persistent": (False, True),
    },
}


class Product(NamedTuple):
    text: str
    call: Callable  # takes the options
    check: Callable  # takes the results, as a list
    packed: Callable | None = tuple  # makes `out` from tensors for the results. None if it takes none


class Drawer:
    """`seed` decides everything. `scale` multiplies the largest sizes, which are a few tiles."""

    def __init__(self, machine, seed, scale=1):
        self.machine, self.seed, self.scale, self.random = machine, seed, scale, random.Random(seed)
        torch.manual_seed(seed)
        self.dtype = self.pick(BF16, BF16, FP16)
        self.name = self.pick(*EPILOGUES)
        self.epilogue = EPILOGUES[self.name]

    def pick(self, *options):
        return self.random.choice(options)

    def size(self, most, multiple=1):
        unit = max(multiple, self.pick(1, 8, 8, 64))
        return max(round(self.random.uniform(0, most * self.scale) / unit), 1) * unit

    def rows(self):
        return self.pick(1, self.random.randint(2, 64), self.size(200), self.size(200))

    def sizes(self):
        return [self.pick(0, 1, self.size(40), self.size(90)) for _ in range(self.pick(1, 3, 6))]

    def config(self):
        fields = FIELDS[self.machine.backend]
        return {name: self.pick(*fields[name]) for name in self.random.sample(list(fields), self.pick(0, 2, 4, 5))}

    def formats(self):
        return self.pick((None, self.pick(*NAMED)), self.pick(*EIGHT_BIT), (self.pick(*NAMED), self.pick(*NAMED)))

    def operand(self, format, *shape, is_weight=False):
        """A plain one may lie transposed or padded, with NaN in the gaps."""
        make = quantized_checks.weight if is_weight else quantized_checks.operand
        made = make(self.machine, format, *shape, dtype=self.dtype)
        if format:
            return made
        turn = self.pick(*[lambda t: t] * 3, lambda t: t.mT)
        return turn(F.pad(turn(made), (0, self.pick(0, 0, 1, 8)), value=torch.nan).contiguous())[
            ..., : shape[-2], : shape[-1]
        ]

    def product(self, function, operands, want, formats=(None, None), packed=tuple):
        close = functools.partial(quantized_checks.assert_near, dtype=self.dtype) if any(formats) else assert_close

        def check(got):
            for mine, right in zip(got, tree_leaves(want), strict=True):
                close(mine, right)

        shown = [(tuple(t.shape), t.stride()) for t in tree_leaves(operands) if t is not None]
        text = f"{function.__name__} of {self.dtype} {formats} {shown}, then {self.name}"
        return Product(text, functools.partial(function, *operands, self.epilogue), check, packed)

    def finished(self, acc):
        return self.epilogue(acc) if self.epilogue else acc

    def dense(self):
        case = random_epilogues.Case(self.seed, self.machine.device, max_rows=300 * self.scale)
        want = case.eager(case.uncast, double)[0]
        return Product(str(case), case.call, lambda got: random_epilogues.check_outputs(case, got, want))

    def linear(self, formats=(None, None)):
        m, n, k = self.rows(), self.size(300, 2), self.size(500)
        x, w = self.operand(formats[0], m, k), self.operand(formats[1], n, k, is_weight=True)
        return self.product(gs.linear, (x, w), self.finished(exact(x) @ exact(w).T), formats)

    def ragged_rows(self, formats=(None, None)):
        sizes, n, k = self.sizes(), self.size(200, 2), self.size(300)
        offsets = grouped_checks.offsets_of(self.machine, [*sizes, 2])
        a = self.operand(formats[0], sum(sizes) + 2 + self.pick(0, 0, 70), k)
        b = self.operand(formats[1], len(offsets), n, k, is_weight=True).mT
        want = grouped_checks.expected(exact(a), exact(b), offsets, self.epilogue)
        return self.product(gs.grouped_matmul, (a, b, offsets), want, formats)

    def ragged_depth(self):
        offsets = grouped_checks.offsets_of(self.machine, sizes := [*self.sizes(), 1])
        total = sum(sizes) + self.pick(0, 5)
        a, b = self.operand(None, self.size(150), total), self.operand(None, self.size(150, 2), total, is_weight=True).T
        return self.product(gs.grouped_matmul, (a, b, offsets), grouped_checks.expected(a, b, offsets, self.epilogue))

    def listed(self, formats=(None, None)):
        shapes = [(self.rows(), self.size(150, 2), self.size(200)) for _ in range(self.pick(1, 2, 5))]
        a = [self.operand(formats[0], m, k) for m, _, k in shapes]
        b = [self.operand(formats[1], n, k, is_weight=True).T for _, n, k in shapes]
        want = [self.finished(exact(left) @ exact(right)) for left, right in zip(a, b, strict=True)]

        def packed(tensors):
            rest = iter(tensors)
            return [tuple(itertools.islice(rest, len(one))) if isinstance(one, tuple) else next(rest) for one in want]

        return self.product(gs.grouped_matmul, (a, b, None), want, formats, packed)

    def layer(self):
        sizes = self.rows(), self.pick(2, 5, 16), self.pick(1, 2, 4), self.size(150), self.size(100)
        given = experts.layer(self.machine, *sizes, biases=self.pick(False, True), dtype=self.dtype)
        activation = self.pick(experts.swiglu, experts.gpt_oss)
        x, ids, weights, w_in, w_out, *biases = map(double, given.values())
        want = experts.oracle(x, ids, weights, w_in, w_out, activation, *biases)
        call = functools.partial(gs.moe, **given, activation=activation)
        text = f"moe of {self.dtype} {sizes}, with {activation.__name__} and {len(biases)} biases"
        return Product(text, call, lambda got: experts.assert_near(*got, want, self.dtype), None)


KINDS = {
    "any epilogue": Drawer.dense,
    "plain": Drawer.linear,
    "decoded": lambda draw: draw.linear((None, draw.pick(*NAMED))),
    "eight bits": lambda draw: draw.linear(draw.pick(*EIGHT_BIT)),
    "any formats": lambda draw: draw.linear(draw.formats()),
    "ragged rows": Drawer.ragged_rows,
    "quantized experts": lambda draw: draw.ragged_rows(draw.formats()),
    "ragged depth": Drawer.ragged_depth,
    "list": Drawer.listed,
    "quantized list": lambda draw: draw.listed(draw.formats()),
    "layer": Drawer.layer,
}
