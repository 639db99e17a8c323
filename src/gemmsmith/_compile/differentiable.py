"""Puts a call that needs gradients in the graph, as a forward op and a backward op."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from gemmsmith._autograd import wanted_operands
from gemmsmith._compile import saved, training
from gemmsmith._compile.replay import Json
from gemmsmith._epilogue import gradient
from gemmsmith._ir import ACC, Joint, Trace
from gemmsmith._product_gradients import Operand, partners
from gemmsmith._request import Signature


def description(joint: Joint, log: saved.ShapeLog, inputs: Sequence[Tensor], operands: Sequence[Tensor]) -> Json:
    """The fields of a recipe's `Training`. `joint` was traced through `log`, and `operands` are examples."""
    forward, names, nodes = gradient.forward(joint), saved.names(joint), joint.program.nodes
    extras = [[log.describe(nodes[entry.node]), entry.dtype] for entry in forward.saved if saved.is_extra(joint, entry)]
    flips = [Operand.of(operand).column_major for operand in operands] + [False] * (len(inputs) - len(operands))
    return {
        "inputs": [[t.dtype, t.device, t.ndim, flip, t.requires_grad] for t, flip in zip(inputs, flips, strict=True)],
        "saved": [[names[entry.node], entry.kind, entry.place] for entry in forward.saved],
        "extras": extras,
    }


@dataclass(frozen=True)
class _Call:
    text: str
    sizes: list[Any]
    joint: Joint
    wanted: Sequence[Operand | None]
    partners: Sequence[int]
    shapes: Sequence[torch.Size]  # of the inputs
    split: Callable[[tuple[bool, ...]], gradient.Backward]
    tags: dict[str, bool]
    made: Sequence[Tensor] | None  # by a list's op, in place of its own


def apply(
    text: str,
    signature: Signature,
    found: Trace,
    operands: Sequence[Tensor],
    inputs: Sequence[Tensor],
    floats: Sequence[Tensor],
    sizes: list[Any],
    tags: dict[str, bool],
    made: Sequence[Tensor] | None,
) -> Sequence[Tensor]:
    joint = found.joint
    assert joint is not None
    dtype, columns = operands[0].dtype, (1, *joint.program.nodes[0].shape)[-1]

    def split(arrived: tuple[bool, ...]) -> gradient.Backward:
        return gradient.backward(joint, arrived, dtype, columns)

    wanted = wanted_operands(operands, found)
    call = _Call(text, sizes, joint, wanted, partners(signature, wanted), [t.shape for t in inputs], split, tags, made)
    results: Sequence[Tensor] = _Product.apply(call, *inputs, *floats)
    return results


class _Product(torch.autograd.Function):
    """Only the compiler runs this, once."""

    @staticmethod
    def forward(ctx: Any, call: _Call, *tensors: Tensor) -> tuple[Tensor, ...]:
        results = call.made or training.forward(call.text, tensors, call.sizes, **call.tags)
        sources = {"output": results, "input": tensors[len(call.wanted) : len(call.shapes)]}
        entries = gradient.forward(call.joint).saved
        kept = [sources[entry.kind][entry.place] for entry in entries if entry.place < len(sources[entry.kind])]
        ctx.call = replace(call, made=None)
        ctx.save_for_backward(*kept, *(tensors[place] for place in call.partners), *tensors[len(call.shapes) :])
        ctx.floats = len(tensors) - len(call.shapes)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(results[place] for place, seed in enumerate(call.joint.seeds) if seed is None))
        return tuple(results[: len(call.joint.seeds)])

    @staticmethod
    def backward(ctx: Any, *seeds: Tensor | None) -> tuple[Tensor | None, ...]:
        call: _Call = ctx.call
        arrived = tuple(seed is not None for seed in seeds)
        split, first_seed = call.split(arrived), len(gradient.forward(call.joint).saved)
        gradients: list[Tensor | None] = [None] * len(call.shapes)
        wanted = [False] * len(call.shapes)
        for target, place, views in split.gradients:
            if target == ACC:
                wanted[: len(call.wanted)] = [operand is not None for operand in call.wanted]
                continue
            at = len(call.wanted) + target
            # A residual's gradient is the result's own. An op would have to copy it.
            is_seed = not views and place < len(split.inputs) and split.inputs[place] >= first_seed
            seed = seeds[split.inputs[place] - first_seed] if is_seed and target not in call.joint.by_group else None
            if seed is not None and statically_known_true(sym_eq(seed.shape, call.shapes[at])):
                gradients[at] = seed
            else:
                wanted[at] = True
        if any(wanted):
            kept = ctx.saved_tensors
            end = len(kept) - ctx.floats
            tensors = [*kept[:end], *(seed for seed in seeds if seed is not None), *kept[end:]]
            made = iter(
                training.backward(call.text, tensors, [*call.sizes, *map(int, (*arrived, *wanted))], **call.tags)
            )
            gradients = [next(made) if is_wanted else given for is_wanted, given in zip(wanted, gradients, strict=True)]
        return None, *gradients, *[None] * ctx.floats
