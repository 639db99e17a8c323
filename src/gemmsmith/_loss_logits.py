"""What `linear_cross_entropy` makes of one chunk's logits: its rows' losses, and the logits' gradient."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import softplus

from gemmsmith import _inner
from gemmsmith._ir import HALF_DTYPES
from gemmsmith._products import linear

# 16-bit logits wait as fp16, which has three more bits than bf16. So shrunk, they may reach 6.7e7.
_SHRINK = 2.0**-10
# bf16 holds exponentials from -87 to 88. A row's largest is kept within this, which leaves room for sums and inverses.
_REACH = 50.0
_LOG2_E = math.log2(math.e)


class Head(NamedTuple):
    x: Tensor  # [rows, H]
    weight: Tensor  # [V, H]
    bias: Tensor | None
    target: Tensor  # [rows], int64


class Terms(NamedTuple):
    """What the loss is made of."""

    ignore_index: int
    smoothing: float
    softcap: float | None
    z_loss: float


class Filled(NamedTuple):
    losses: Tensor  # [rows]
    column_sums: list[Tensor]  # of the gradient, if wanted
    row_factors: Tensor | None = None  # [rows, 1]: what the stored rows must still be multiplied by


def losses_alone(head: Head, terms: Terms) -> Tensor:
    x, weight, bias, ids = head
    reduced = linear(
        x, weight, _reductions, ids, terms.softcap, terms.smoothing > 0, bias=bias, out_dtype=torch.float32
    )
    return _row_losses(reduced, terms, len(weight))


def through_exponentials(padded: Tensor, head: Head, row_weights: Tensor) -> Filled:
    """Needs no second pass, for a plain loss in bf16. It stores `exp(logit - shift)`, and leaves the division by each
    row's sum to the products that read it.

    The shift comes from the target's logit, which is known beforehand. That overflows in a row whose loss is above
    100, so the product is launched again with such rows' maxima, and ends at once if there are none.
    """
    x, weight, bias, ids = head
    stored = padded[:, : len(weight)]
    columns = ids.int()

    def fill(shift: Tensor, wanted: Tensor) -> list[Tensor]:
        arguments = (shift, columns, bias, wanted)
        return _inner.run(_exponentials, *arguments, operands=(x, weight.T), outs=(stored, None, None), only_if=wanted)

    (picked,) = _inner.run(_target_logits, x, weight, ids[:, 0])
    if bias is not None:
        picked += bias[ids]
    shift = picked + _REACH
    _, peak, others = fill(shift, x.new_ones((), dtype=torch.bool))
    overflows = peak - shift > _REACH
    shift = torch.where(overflows, peak, shift)
    others = torch.where(overflows, fill(shift, overflows.any())[2], others)

    # The target's gradient is its probability less one. Summing the others gives that with no cancellation.
    stored.scatter_(1, ids, others.neg().to(stored.dtype))
    below = shift - picked
    return Filled(softplus(others.log() + below)[:, 0], [], row_weights / (others + below.neg_().exp_()))


def _target_logits(_: Tensor, x: Tensor, weight: Tensor, ids: Tensor) -> Tensor:
    return (x.float() * weight[ids]).sum(-1, keepdim=True)


def _exponentials(acc: Tensor, shift: Tensor, ids: Tensor, bias: Tensor | None, wanted: Tensor) -> tuple[Tensor, ...]:
    """Of all logits but the target's."""
    columns = torch.arange(acc.shape[-1], dtype=torch.int32, device=acc.device)
    logits = torch.where(columns == ids, -math.inf, acc if bias is None else acc + bias)
    exponentials = torch.exp2((logits - torch.where(wanted, shift, 0.0)) * _LOG2_E)
    return exponentials.bfloat16(), logits.amax(-1, keepdim=True), exponentials.sum(-1, keepdim=True)


def through_logits(padded: Tensor, head: Head, terms: Terms, row_weights: Tensor, with_sums: bool) -> Filled:
    """Stores the logits, and then turns them into their gradient in a second pass.

    Whole rows are stored faster, so the padding is computed on too. Whatever it holds, nothing reads the result.
    """
    x, weight, bias, ids = head
    softcap, smoothed = terms.softcap, terms.smoothing > 0
    stored = padded.view(torch.float16) if x.dtype in HALF_DTYPES else padded
    arguments, outs = (ids, softcap, smoothed, stored.dtype), (stored[:, : len(weight)], *[None] * (3 + smoothed))
    _, peak, *reduced = linear(x, weight, _keep_logits, *arguments, bias=bias, out_dtype=torch.float32, out=outs)

    # Moving the logsumexp as rounding moved the largest logit keeps that one's probability exact, however large it is.
    lse = reduced[0]
    rounded_peak = (peak * _SHRINK).to(stored.dtype).float() / _SHRINK
    offset = lse - _capped(peak, softcap) + _capped(rounded_peak, softcap)
    growth = 1 + 2 * terms.z_loss * lse if terms.z_loss else None
    spread = terms.smoothing / len(weight) if smoothed else None
    row_terms = (offset, growth, row_weights, ids.int())
    _, *sums = _inner.run(
        _logit_gradients,
        *(stored, *row_terms, 1 - terms.smoothing, spread, softcap, x.dtype, with_sums),
        outs=(padded, *[None] * with_sums),
    )
    return Filled(_row_losses(reduced, terms, len(weight)), sums)


def _row_losses(reduced: Sequence[Tensor], terms: Terms, vocabulary: int) -> Tensor:
    lse, picked, *total = (column[:, 0] for column in reduced)
    loss = lse - picked
    if total:
        loss = (1 - terms.smoothing) * loss + terms.smoothing * (lse - total[0] / vocabulary)
    return loss + terms.z_loss * lse.square() if terms.z_loss else loss


def _capped(logits: Tensor, softcap: float | None) -> Tensor:
    return logits if softcap is None else softcap * torch.tanh(logits / softcap)


def _reductions(acc: Tensor, ids: Tensor, softcap: float | None, with_sum: bool) -> tuple[Tensor, ...]:
    logits = _capped(acc, softcap)
    found = logits.logsumexp(-1, keepdim=True), logits.gather(-1, ids)
    return (*found, logits.sum(-1, keepdim=True)) if with_sum else found


def _keep_logits(
    acc: Tensor, ids: Tensor, softcap: float | None, with_sum: bool, dtype: torch.dtype
) -> tuple[Tensor, ...]:
    return (acc * _SHRINK).to(dtype), acc.amax(-1, keepdim=True), *_reductions(acc, ids, softcap, with_sum)


def _logit_gradients(
    _: Tensor,
    stored: Tensor,
    offset: Tensor,
    growth: Tensor | None,
    row_weights: Tensor,
    ids: Tensor,
    confidence: float,
    spread: float | None,
    softcap: float | None,
    dtype: torch.dtype,
    with_sums: bool,
) -> tuple[Tensor, ...]:
    logits = _capped(stored.float() * (1 / _SHRINK), softcap)
    d = torch.exp(logits - offset)
    if growth is not None:
        d = d * growth
    columns = torch.arange(stored.shape[-1], dtype=torch.int32, device=stored.device)
    d = torch.where(columns == ids, d - confidence, d)
    if spread is not None:
        d = d - spread
    if softcap is not None:
        d = d * (1 - (logits / softcap).square())
    d = d * row_weights
    return (d.to(dtype), d.sum(0)) if with_sums else (d.to(dtype),)
