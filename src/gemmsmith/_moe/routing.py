"""Takes tokens to their experts' rows and back: by Hopper's kernels where they fit, and otherwise by plainer means."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from gemmsmith._backends.hopper import routing as hopper
from gemmsmith._moe import composed, programs
from gemmsmith._moe.engine import Engine, Step
from gemmsmith._prepare import Settings
from gemmsmith._problem import ALIGNMENT

MAX_FUSED_SLOTS = 16  # of one token, in a generated kernel: each takes its own lines and registers

Sort = Callable[[Tensor], tuple[Tensor, Tensor, Tensor, Tensor]]
Combine = Callable[[Tensor, Tensor, Tensor | None], Tensor]
Gather = Callable[[Tensor, Tensor], Tensor]


class Routing:
    """Makes each function for one layer's sizes. Rows must be `dense`, and all other tensors contiguous."""

    def __init__(self, engine: Engine, settings: Settings, ids: Tensor, dtype: torch.dtype) -> None:
        self.engine, self.settings, self.dtype = engine, settings._replace(config=(), tuned=False), dtype
        self.tokens, self.top_k = ids.shape
        self.slots, self.ids_dtype = ids.numel(), ids.dtype
        self.on_hopper = engine.target.is_hopper and settings.backend in (None, "hopper")

    def sort(self, experts: int) -> Sort:
        """As `composed.sort`."""
        if not self.on_hopper or not hopper.can_sort(self.slots, experts):
            return functools.partial(composed.sort, experts=experts)
        slots, shape = self.slots, (self.tokens, self.top_k)
        kernels, scratch = hopper.sort(slots, self.top_k, experts, self.ids_dtype)
        launches = [self.engine.launcher("Sort", kernel) for kernel in kernels]

        def run(ids: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
            offsets = ids.new_empty(experts, dtype=torch.int32)
            found = offsets, offsets.new_empty(slots), offsets.new_empty(slots), offsets.new_empty(shape)
            counts = offsets.new_empty(scratch) if scratch else offsets
            for launch in launches:
                launch(ids, *found, counts)
            return found

        return run

    def combine(self, title: str, width: int, weights: torch.dtype | None, dtype: torch.dtype) -> Combine:
        """As `composed.combine`."""
        if fast := self._kernel(title, self.tokens, self.top_k, width, weights, dtype):
            return fast
        if not 0 < self.top_k <= MAX_FUSED_SLOTS or not self.slots * width:
            return functools.partial(composed.combine, dtype=dtype)
        given = [((self.slots, width), self.dtype), ((self.tokens, self.top_k), torch.int32)]
        given += [((self.tokens, self.top_k), weights)] if weights else []

        def epilogue(_: Tensor, rows: Tensor, places: Tensor, weights: Tensor | None = None) -> Tensor:
            return composed.combine(rows, places, weights, dtype)

        step = Step(self.engine, title, programs.own(epilogue, (self.tokens, width), given), self.settings)
        return lambda rows, places, weights: step((), (rows, places) if weights is None else (rows, places, weights))[0]

    def gather(self, title: str, width: int) -> Gather:
        """`rows[tokens]`."""
        if fast := self._kernel(title, self.slots, 1, width, None, self.dtype):
            return lambda rows, tokens: fast(dense(rows, self.dtype), tokens, None)
        return lambda rows, tokens: rows.index_select(0, tokens)

    def _kernel(
        self, title: str, height: int, terms: int, width: int, weights: torch.dtype | None, dtype: torch.dtype
    ) -> Combine | None:
        if not self.on_hopper or not hopper.can_combine(height, terms, width, self.dtype):
            return None
        launch = self.engine.launcher(title, hopper.combine(height, terms, width, self.dtype, weights, dtype))

        def run(rows: Tensor, places: Tensor, weights: Tensor | None) -> Tensor:
            result = rows.new_empty((height, width), dtype=dtype)
            launch(rows, places, rows if weights is None else weights, result)
            return result

        return run


def dense(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Contiguous, aligned, and with its values in its memory, which a gradient's need not be."""
    if tensor.dtype == dtype and tensor.is_contiguous() and not tensor.is_neg():
        address = tensor.data_ptr()
        if address and not address % ALIGNMENT:
            return tensor
    return torch.empty(tensor.shape, dtype=dtype, device=tensor.device).copy_(tensor)
