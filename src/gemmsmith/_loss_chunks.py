"""The arithmetic of `linear_cross_entropy`: its losses and gradients, a chunk of rows at a time."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gemmsmith import _run, _target
from gemmsmith._bounded import Bounded
from gemmsmith._epilogue import captures
from gemmsmith._epilogue.trace import trace
from gemmsmith._invariance import state
from gemmsmith._ir import HALF_DTYPES, Program
from gemmsmith._prepare import Settings, Work
from gemmsmith._products import linear, matmul

LOGITS_BYTES = 2**30  # a chunk's logits
SCRATCH_BYTES = 1450 * 2**20  # those and the weight's gradient in fp32; partial reductions take the rest of 1.5 GiB
ROW_MULTIPLE = 256  # of a chunk: whole clusters of tiles
PITCH_MULTIPLE = 64  # of the logits' rows, so that the copy engine reads them as they lie

# 16-bit logits wait as fp16, which has three more bits than bf16. So shrunk, they may reach 6.7e7.
_SHRINK = 2.0**-10
_FP16_MAX = 65504.0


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


def losses(head: Head, terms: Terms) -> Tensor:
    """Each row's loss. The kernels store no logits, so they take all but the very largest problems in one product."""
    rows, vocabulary = len(head.x), len(head.weight)
    ids, live = _targets(head, terms)
    step = _chunk_rows(rows, vocabulary / 8, LOGITS_BYTES, 1) if _has_kernels(head.x) else _torch_rows(head)
    found = []
    for x, some_ids in zip(head.x.split(step), ids.split(step), strict=True):
        arguments = (some_ids, terms.softcap, terms.smoothing > 0)
        found.append(linear(x, head.weight, _reductions, *arguments, bias=head.bias, out_dtype=torch.float32))
    return _row_losses(found, live, terms, vocabulary)


def gradients(
    head: Head, terms: Terms, row_weights: Tensor, dtypes: Sequence[torch.dtype | None]
) -> tuple[Tensor, list[Tensor | None]]:
    """Each row's loss, and their weighted sum's gradient for each of x, weight and bias that has a dtype."""
    x, weight, bias, _ = head
    rows, vocabulary = len(x), len(weight)
    make = x.new_empty if rows else x.new_zeros
    dx, dw, db = (
        None if dtype is None else make(shape, dtype=dtype)
        for shape, dtype in zip((x.shape, weight.shape, (vocabulary,)), dtypes, strict=True)
    )
    if not rows:
        return x.new_empty(0, dtype=torch.float32), [dx, dw, db]

    ids, live = _targets(head, terms)
    row_weights, unit = _normalised(torch.where(live == 0, 0.0, row_weights * live), x.dtype, terms.z_loss)
    pitch = math.ceil(vocabulary / PITCH_MULTIPLE) * PITCH_MULTIPLE
    step, wide_sum = _plan(head, pitch, dw)
    buffer = x.new_empty(min(step, rows), pitch)
    dw_sum = torch.empty_like(dw, dtype=torch.float32) if dw is not None and wide_sum else dw

    found, db_parts = [], []
    for start in range(0, rows, step):
        chunk = slice(start, start + step)
        some = Head(x[chunk], weight, bias, ids[chunk])
        padded = buffer[: len(some.x)]
        d_logits = padded[:, :vocabulary]
        reduced, column_sums = _fill(padded, some, terms, row_weights[chunk, None], db is not None)
        found.append(reduced)
        db_parts += column_sums
        if dx is not None:
            _product(d_logits, weight, unit, None, dx[chunk])
        if dw is not None and dw_sum is not None:
            _product(d_logits.mT, some.x, unit, dw_sum if start else None, dw_sum if start + step < rows else dw)
    if db is not None:
        db.copy_(torch.stack(db_parts)[:, :vocabulary].sum(0) * unit)
    return _row_losses(found, live, terms, vocabulary), [dx, dw, db]


def scale(tensor: Tensor, factor: Tensor, out: Tensor) -> Tensor:
    """`tensor * factor` in one pass. PyTorch would round the factor to a 16-bit tensor's dtype."""
    if tensor.numel():
        _pointwise(_scaled, (tensor, factor, out.dtype), (out,))
    return out


def _targets(head: Head, terms: Terms) -> tuple[Tensor, Tensor]:
    """Columns that are safe to read, as [rows, 1]; and 1 for a row that counts, 0 if ignored, NaN for a bad target."""
    target, vocabulary = head.target, len(head.weight)
    ids, counted = target.clamp(0, vocabulary - 1), target != terms.ignore_index
    bad = (ids != target) & counted
    if target.is_cpu and bad.any():
        raise IndexError(
            f"target {int(target[bad][0])} is out of bounds: weight has {vocabulary} rows, "
            f"and ignore_index is {terms.ignore_index}."
        )
    return ids[:, None], counted.float().masked_fill_(bad, math.nan)


def _row_losses(found: Sequence[Sequence[Tensor]], live: Tensor, terms: Terms, vocabulary: int) -> Tensor:
    lse, picked, *total = (torch.cat(parts)[:, 0] for parts in zip(*found, strict=True))
    loss = lse - picked
    if total:
        loss = (1 - terms.smoothing) * loss + terms.smoothing * (lse - total[0] / vocabulary)
    if terms.z_loss:
        loss = loss + terms.z_loss * lse.square()
    return torch.where(live == 0, 0.0, loss * live)


def _normalised(row_weights: Tensor, dtype: torch.dtype, z_loss: float) -> tuple[Tensor, Tensor]:
    """The weights in a unit that puts the logits' gradients near the top of fp16's range, and that unit.

    Most probabilities are under 1e-5, and a weight may be 1 / rows or a GradScaler's 65536.
    """
    top = 2.0 ** math.floor(14 - math.log2(1 + 2 * z_loss * _FP16_MAX)) if dtype == torch.float16 else 1.0
    unit = row_weights.abs().nan_to_num_(0.0, 0.0).amax().clamp_(min=1e-30) / top
    if state.on:  # the unit comes from all rows, and only a power of two leaves each one's bits alone
        unit = unit / torch.frexp(unit).mantissa
    return row_weights / unit, unit


def _has_kernels(x: Tensor) -> bool:
    return x.dtype in HALF_DTYPES and _target.of_device(x.device).is_hopper


def _chunk_rows(rows: int, row_bytes: float, budget: int, fewest: int) -> int:
    """The height of the fewest equal chunks that fit the budget."""
    blocks = max(math.ceil(rows / ROW_MULTIPLE), 1)
    fitting = max(int(budget / row_bytes) // ROW_MULTIPLE, 1)
    return math.ceil(blocks / max(math.ceil(blocks / fitting), fewest)) * ROW_MULTIPLE


def _torch_rows(head: Head) -> int:
    """The torch back end holds about four fp32 copies of a chunk."""
    return _chunk_rows(len(head.x), 16 * len(head.weight), LOGITS_BYTES, 8)


def _plan(head: Head, pitch: int, dw: Tensor | None) -> tuple[int, bool]:
    """The height of a chunk, and whether `dw` needs a sum in fp32: it may be rounded twice, but no more."""
    rows, kernels = len(head.x), _has_kernels(head.x)
    fewest = 2 if rows > 2 * ROW_MULTIPLE else 1
    step = _chunk_rows(rows, 2 * pitch, LOGITS_BYTES, fewest) if kernels else _torch_rows(head)
    if dw is None:
        return step, False
    wide_sum = dw.dtype in HALF_DTYPES and rows > 2 * step
    room = SCRATCH_BYTES - 4 * dw.numel()
    # Every chunk reads and writes the whole sum, so smaller chunks than this would cost much and save little.
    if kernels and (wide_sum or dw.dtype == torch.float32) and room >= LOGITS_BYTES // 3:
        step = _chunk_rows(rows, 2 * pitch, min(room, LOGITS_BYTES), fewest)
    return step, wide_sum


def _fill(
    padded: Tensor, head: Head, terms: Terms, row_weights: Tensor, with_sums: bool
) -> tuple[list[Tensor], list[Tensor]]:
    """Writes a chunk's gradient of the logits. Returns its rows' reductions, and its columns' sums if wanted.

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
    _, *sums = _pointwise(
        _logit_gradients,
        (stored, *row_terms, 1 - terms.smoothing, spread, softcap, x.dtype, with_sums),
        (padded, *[None] * with_sums),
    )
    return reduced, sums


def _product(a: Tensor, b: Tensor, unit: Tensor, earlier: Tensor | None, out: Tensor) -> None:
    matmul(a, b, _accumulated, unit, earlier, out.dtype, out_dtype=torch.float32, out=out)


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


def _accumulated(acc: Tensor, unit: Tensor, earlier: Tensor | None, dtype: torch.dtype) -> Tensor:
    return (acc * unit if earlier is None else acc * unit + earlier).to(dtype)


def _scaled(_: Tensor, tensor: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    return (tensor.float() * factor).to(dtype)


# A program, its numbers and its constants.
_programs: Bounded[tuple[Program, Sequence[bool | int | float], Sequence[Tensor]]] = Bounded()


def _pointwise(function: Callable[..., Any], args: tuple[Any, ...], outs: Sequence[Tensor | None]) -> list[Tensor]:
    """Runs an epilogue that does not read `acc`, as one kernel over the elements of `args[0]`."""
    shape, device = tuple(args[0].shape), args[0].device
    reads, tensors = captures.read(function, args)
    assert reads is not None, captures.doubt(function, args)
    key = (reads, device, *((tensor.shape, tensor.dtype) for tensor in tensors))
    if (known := _programs.get(key)) is None:
        found = trace(function, args, tensors, shape, torch.float32, device)
        known = _programs.remember(key, (found.program, found.numbers, found.inputs[len(tensors) :]))
    program, numbers, constants = known
    inputs = [*tensors, *constants]
    work = Work(program, (), inputs, device, Settings(batch_invariant=state.on), outs)
    return _run.runner(work)((), inputs, numbers, outs)
