"""Results of an epilogue that a kernel stores as several tensors, as it does a quantized one."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor


class Bundle(NamedTuple):
    """What is stored in place of a stand-in that is returned while it still holds `node`."""

    node: int
    tensors: Sequence[Tensor]
    join: Callable[[Sequence[Tensor]], Tensor]  # makes the result from the stored tensors
    split: Callable[[Tensor], Sequence[Tensor]]  # the reverse, for what the function returns when it really runs


class Bundled:
    """A `Trace.container` that joins bundles first. `bundles` has an entry for each of the user's results."""

    def __init__(self, bundles: Sequence[Bundle | None], container: Any) -> None:
        ends = list(itertools.accumulate((len(bundle.tensors) if bundle else 1 for bundle in bundles), initial=0))
        self.joins = [(bundle and bundle.join, ends[at], ends[at + 1]) for at, bundle in enumerate(bundles)]
        self.splits, self.container = [bundle and bundle.split for bundle in bundles], container

    def __call__(self, outputs: Sequence[Tensor]) -> Any:
        results = [join(outputs[start:end]) if join else outputs[start] for join, start, end in self.joins]
        return results[0] if self.container is None else self.container(results)

    def split(self, results: Sequence[Tensor]) -> list[Tensor]:
        pairs = zip(self.splits, results, strict=True)
        return [tensor for split, result in pairs for tensor in (split(result) if split else [result])]
