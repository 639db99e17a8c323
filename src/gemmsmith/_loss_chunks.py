"""The arithmetic of `linear_cross_entropy`: its losses and gradients, a chunk of rows at a time."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from gemmsmith import _inner, _target
from gemmsmith._invariance import state
from gemmsmith._ir import HALF_DTYPES
from gemmsmith._loss_logits import Head, Terms, losses_alone, through_exponentials, through_logits
from gemmsmith._products import matmul

LOGITS_BYTES = 2**30  # a chunk's logits
SCRATCH_BYTES = 1450 * 2**20  # those and the weight's gradient in fp32; partial reductions take the rest of 1.5 GiB
ROW_MULTIPLE = 256  # of a chunk: whole clusters of tiles
PITCH_MULTIPLE = 64  # of the logits' rows, so that the copy engine reads them as they lie
_FP16_MAX = 65504.0


def losses(head: Head, terms: Terms) -> Tensor:
    """Each row's loss. The kernels store no logits, so they take all but the very largest problems in one product."""
    rows, vocabulary = len(head.x), len(head.weight)
    ids, live = _targets(head, terms)
    step = _chunk_rows(rows, vocabulary / 8, LOGITS_BYTES, 1) if _has_kernels(head.x) else _torch_rows(head)
    chunks = zip(head.x.split(step), ids.split(step), strict=True)
    return _counted([losses_alone(head._replace(x=x, target=some), terms) for x, some in chunks], live)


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

    is_plain = not (terms.smoothing or terms.softcap or terms.z_loss) and db is None
    in_one_pass = is_plain and x.dtype == torch.bfloat16 and _target.of_device(x.device).is_hopper

    found, db_parts = [], []
    for start in range(0, rows, step):
        chunk = slice(start, start + step)
        some = Head(x[chunk], weight, bias, ids[chunk])
        padded = buffer[: len(some.x)]
        d_logits = padded[:, :vocabulary]
        row_losses, column_sums, factors = (
            through_exponentials(padded, some, row_weights[chunk, None])
            if in_one_pass
            else through_logits(padded, some, terms, row_weights[chunk, None], db is not None)
        )
        found.append(row_losses)
        db_parts += column_sums
        if dx is not None:
            _product(d_logits, weight, unit if factors is None else factors * unit, None, dx[chunk])
        if dw is not None and dw_sum is not None:
            scaled = some.x if factors is None else _inner.run(_scaled, some.x, factors, x.dtype)[0]
            _product(d_logits.mT, scaled, unit, dw_sum if start else None, dw_sum if start + step < rows else dw)
    if db is not None:
        db.copy_(torch.stack(db_parts)[:, :vocabulary].sum(0) * unit)
    return _counted(found, live), [dx, dw, db]


def scale(tensor: Tensor, factor: Tensor, out: Tensor) -> Tensor:
    """`tensor * factor` in one pass. PyTorch would round the factor to a 16-bit tensor's dtype."""
    if tensor.numel():
        changes = factor != 1
        _inner.run(
            _rescaled, tensor, factor, changes, out.dtype, outs=(out,), only_if=changes if out is tensor else None
        )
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


def _counted(losses: Sequence[Tensor], live: Tensor) -> Tensor:
    return torch.where(live == 0, 0.0, torch.cat(tuple(losses)) * live)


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
    return x.dtype in HALF_DTYPES and _target.of_device(x.device).multiprocessors > 0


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


def _product(a: Tensor, b: Tensor, unit: Tensor, earlier: Tensor | None, out: Tensor) -> None:
    matmul(a, b, _accumulated, unit, earlier, out.dtype, out_dtype=torch.float32, out=out)


def _accumulated(acc: Tensor, unit: Tensor, earlier: Tensor | None, dtype: torch.dtype) -> Tensor:
    return (acc * unit if earlier is None else acc * unit + earlier).to(dtype)


def _scaled(_: Tensor, tensor: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    return (tensor.float() * factor).to(dtype)


def _rescaled(_: Tensor, tensor: Tensor, factor: Tensor, changes: Tensor, dtype: torch.dtype) -> Tensor:
    return _scaled(_, tensor, torch.where(changes, factor, 1.0), dtype)
