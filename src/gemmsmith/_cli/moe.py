"""A mixture-of-experts layer as a case to race, and the same layer in plain PyTorch."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import gemmsmith as gs
from gemmsmith._cli.case import DTYPES, Call, Case, Inputs

POPULARITY = 0.3  # the spread of the experts' mean logits: some get several times as many tokens as others


@dataclass(frozen=True)
class MoeCase(Case):
    """M tokens of width N, and SwiGLU experts of inner width K. `args` are the ids, their weights, and `w_out`."""

    experts: int = 1
    top_k: int = 1

    @property
    def work(self) -> str:
        return f"moe top {self.top_k} of {self.experts}" + " step" * self.backward

    @property
    def flops(self) -> int:
        return 3 * self.top_k * super().flops

    def inputs(self, device: torch.device) -> Inputs:
        def normal(*sizes: int) -> Tensor:
            return torch.randn(sizes, dtype=DTYPES[self.dtype], device=device)

        tokens, width, inner, experts = self.shape.m, self.shape.n, self.shape.k, self.experts
        logits, ids = (normal(tokens, experts).float() + POPULARITY * normal(experts)).topk(self.top_k)
        x = normal(tokens, width)
        w_in, w_out = (
            normal(experts, 2 * inner, width).mul_(width**-0.5),
            normal(experts, width, inner).mul_(inner**-0.5),
        )
        return Inputs(x, w_in, None, (ids, logits.softmax(-1).to(x.dtype), w_out))

    def fused(self, inputs: Inputs) -> Any:
        return gs.moe(*_arguments(inputs), **self.options)

    def explain(self, inputs: Inputs, **target: str) -> Any:
        backend: dict[str, Any] = {"backend": "torch"} if inputs.x.is_cpu else {}
        return gs.explain(gs.moe, *_arguments(inputs), **{**backend, **self.options, **target})

    def eager(self, inputs: Inputs) -> Any:
        return self._layer(inputs, lambda rows, weight, ends: F.grouped_mm(rows, weight.mT, offs=ends), lambda acc: acc)

    def exact(self, inputs: Inputs, disturb: Callable[[Tensor], Tensor]) -> Any:
        def multiply(rows: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
            return torch.cat(list(map(F.linear, rows.tensor_split(ends[:-1].tolist()), weight.unbind())))

        return self._layer(inputs, multiply, disturb)

    def _layer(self, inputs: Inputs, multiply: Callable[..., Tensor], disturb: Callable[[Tensor], Tensor]) -> Tensor:
        """The fastest way that PyTorch offers: sort the slots, gather, multiply by groups, and undo the sort."""
        x, ids, weights, w_in, w_out = _arguments(inputs)
        slots = ids.flatten()
        order = slots.argsort()
        ends = slots.new_zeros(len(w_in)).index_add_(0, slots, torch.ones_like(slots)).cumsum(0, dtype=torch.int32)
        hidden = self.finish(disturb(multiply(x[order // self.top_k], w_in, ends)), ())
        places = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=x.device))
        return (multiply(hidden, w_out, ends)[places.view(ids.shape)] * weights[..., None]).sum(1)


def _arguments(inputs: Inputs) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    ids, weights, w_out = inputs.args
    return inputs.x, ids, weights, inputs.weight, w_out


def saved_bytes(step: Call, inputs: Inputs) -> int:
    """The memory that autograd holds from the forward to the backward, beyond the inputs' own."""
    sizes = {}

    def note(tensor: Tensor) -> Tensor:
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        step(inputs)
    given = {tensor.untyped_storage().data_ptr() for tensor in inputs.tensors}
    return sum(size for address, size in sizes.items() if address not in given)
