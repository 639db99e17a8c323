"""The public layer."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from gemmsmith._formats import Format
from gemmsmith._moe.arguments import with_format
from gemmsmith._moe.call import call


def swiglu(acc: Tensor) -> Tensor:
    gate, up = acc.chunk(2, dim=-1)
    return F.silu(gate) * up


def moe(
    x: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    w_in: Tensor,
    w_out: Tensor,
    activation: Callable[[Tensor], Tensor] = swiglu,
    bias_in: Tensor | None = None,
    bias_out: Tensor | None = None,
    *,
    activations: Format | str | None = None,
    **options: Any,
) -> Tensor:
    """A mixture-of-experts layer: the sum of each token's experts' results, weighted as its router chose.

    Expert `e` computes `F.linear(activation(F.linear(x, w_in[e], bias_in[e])), w_out[e], bias_out[e])`.

    `x` is `[T, H]`, and `expert_ids` and `expert_weights` are `[T, top_k]`. An id outside `[0, E)` adds nothing.
    `w_in` is `[E, 2I, H]` for a gate, or else `[E, I, H]`, and `w_out` is `[E, H, I]`; transposed views will do.
    `activation` is any epilogue, and sees all experts' rows at once. The default is SwiGLU, with the gate's rows first.

    The weights may be quantized. With `activations`, so are the inputs of both products, in that format: x once, and
    the hidden rows as they are made. Gradients pass straight through that.

    The options are those of `matmul`. `out_dtype` is the result's dtype, and `config` binds both forward products.
    """
    if activations is not None:
        options = with_format(options, activations)
    run = _captured if is_dynamo_compiling() else call
    return run((x, expert_ids, expert_weights, w_in, w_out, bias_in, bias_out), activation, (), options)


def _captured(*arguments: Any) -> Tensor:
    from gemmsmith._moe.capture import captured  # imports Dynamo, which takes a second

    return captured(*arguments)
