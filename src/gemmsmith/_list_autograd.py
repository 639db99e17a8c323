"""Runs a list that needs gradients as one node of autograd's graph, so that its backward's products are lists too."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

from torch import Tensor

from gemmsmith._autograd import Step, fused
from gemmsmith._list_run import ListRunner, LoweredList
from gemmsmith._prepare import Work
from gemmsmith._product_gradients import Operand

Pair = tuple[Tensor, Tensor]
MultiplyAll = Callable[[Sequence[Pair]], list[Tensor]]


class ListStep:
    """As a `Step`, whose tensors are each member's operands and inputs in turn.

    `works` are what the members' forwards run. One that needs no gradient has no step.
    """

    def __init__(
        self,
        steps: Sequence[Step | None],
        works: Sequence[Work],
        runner: ListRunner | LoweredList,
        multiply: MultiplyAll,
    ) -> None:
        self.steps, self.runner, self.multiply = steps, runner, multiply
        self.numbers = [work.numbers for work in works]
        self.bare = runner.bare([(work.operands, work.inputs, work.numbers, ()) for work in works])
        self.once = any(step.once for step in steps if step)
        self.counts = [step.results if step else len(w.program.outputs) for step, w in zip(steps, works, strict=True)]
        self.results = extra = sum(self.counts)
        self.starts = list(itertools.accumulate((2 + len(work.inputs) for work in works), initial=0))

        # The outputs are all results, and then what only the backward reads.
        self.saved, self.constant, first = [], list[int](), 0
        for step, work, count, start in zip(steps, works, self.counts, self.starts, strict=False):
            extras = len(work.program.outputs) - count
            outputs = [*range(first, first + count), *range(extra, extra + extras)]
            self.constant += [outputs[place] for place in step.constant] if step else outputs
            for entry in step.saved if step else ():
                place = outputs[entry.place] if entry.kind == "output" else start + 2 + entry.place
                self.saved.append((entry.kind, place))
            self.saved += [("input", start + place) for place in step.partners] if step else []
            first, extra = first + count, extra + extras

    def __call__(self, tensors: Sequence[Tensor]) -> list[list[Tensor]]:
        results = iter(fused(self, *tensors))
        return [list(itertools.islice(results, count)) for count in self.counts]

    def each_forward(self, tensors: Sequence[Tensor]) -> list[list[Tensor]]:
        """What each member's own step would return."""
        if self.bare:
            return self.bare(tensors, [tensor.data_ptr() for tensor in tensors])
        spans = zip(itertools.pairwise(self.starts), self.numbers, strict=True)
        made = self.runner([(tensors[i : i + 2], tensors[i + 2 : end], numbers, ()) for (i, end), numbers in spans])
        return [
            step.detached(own) if step else [result.detach() for result in own]
            for step, own in zip(self.steps, made, strict=True)
        ]

    def forward(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        made = list(zip(self.each_forward(tensors), self.counts, strict=True))
        return [t for own, count in made for t in own[:count]] + [t for own, count in made for t in own[count:]]

    def kept(self, tensors: Sequence[Tensor], results: Sequence[Tensor]) -> list[Tensor]:
        return [(results if kind == "output" else tensors)[place] for kind, place in self.saved]

    def backward(self, saved: Sequence[Tensor], seeds: Sequence[Tensor | None]) -> list[Tensor | None]:
        gradients: list[Tensor | None] = [None] * self.starts[-1]
        sides: tuple[dict[int, tuple[Pair, bool]], ...] = {}, {}
        kept, arrived = iter(saved), iter(seeds)
        for step, count, (start, end) in zip(self.steps, self.counts, itertools.pairwise(self.starts), strict=True):
            own = list(itertools.islice(arrived, count))
            values = list(itertools.islice(kept, len(step.saved) + len(step.partners) if step else 0))
            if step is None or all(seed is None for seed in own):
                continue
            d_acc, gradients[start + 2 : end] = step.epilogue_backward(values, own)
            partners = iter(values[len(step.saved) :])
            for side, operand in enumerate(step.wanted):
                if operand and d_acc is not None:
                    sides[side][start + side] = (
                        gradient_pair(d_acc, next(partners), operand, side),
                        operand.column_major,
                    )
        for products in filter(None, sides):
            made = self.multiply([pair for pair, _ in products.values()])
            for (place, (_, flipped)), product in zip(products.items(), made, strict=True):
                gradients[place] = product.mT if flipped else product
        return gradients


def gradient_pair(d_acc: Tensor, partner: Tensor, operand: Operand, side: int) -> Pair:
    """The matrices whose product is the gradient of `a` or of `b`, or its transpose if that is column-major."""
    left, right = (partner.mT, d_acc) if side else (d_acc, partner.mT)
    return (right.mT, left.mT) if operand.column_major else (left, right)
