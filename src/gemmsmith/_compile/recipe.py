"""All that an op must know of a call besides its tensors and numbers, and the text that carries it."""

from __future__ import annotations

import functools
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gemmsmith._compile.replay import Json, Replay, decode
from gemmsmith._request import GROUPED, JOINED, LINEAR, MATMUL, MM_PLUS_MM, Signature, matrices

SIGNATURES = {signature.name: signature for signature in (MATMUL, LINEAR, MM_PLUS_MM, GROUPED, JOINED)}


class Input(NamedTuple):
    dtype: torch.dtype
    device: torch.device
    rank: int
    column_major: bool  # and so is its gradient
    trained: bool


class Saved(NamedTuple):
    name: str  # see saved.py
    kind: str  # this and `place` are as in `gradient.Saved`
    place: int


class Training(NamedTuple):
    inputs: list[Input]  # the op's tensors, but for the floats
    saved: list[Saved]
    extras: list[tuple[Json, torch.dtype]]  # the shape and dtype of each output that only the backward reads


@dataclass(frozen=True, eq=False)
class Recipe:
    """An op's tensors are the operands, the epilogue's tensors, the bias if there is one, and then the floats."""

    signature: Signature
    options: dict[str, Any]
    has_bias: bool
    epilogue: Replay
    sizes: int  # how many the epilogue takes
    floats: list[float]  # as they were at compile time, which is good enough to find shapes with
    dtype: torch.dtype  # of acc
    results: tuple[torch.dtype, ...]
    training: Training | None

    def unpack(
        self, tensors: Sequence[Tensor], sizes: Sequence[int], fake: bool = False
    ) -> tuple[Sequence[Tensor], tuple[Any, ...], Tensor | None]:
        """The operands, the epilogue's arguments, and the bias."""
        count, end = len(self.signature.operands), len(tensors) - len(self.floats)
        floats = self.floats if fake else map(Tensor.item, tensors[end:])
        args = (*tensors[count : end - self.has_bias], *sizes[: self.sizes], *floats)
        return tensors[:count], args, tensors[end - 1] if self.has_bias else None


@functools.lru_cache(maxsize=1024)
def parse(text: str) -> Recipe:
    fields = json.loads(text)
    training = None
    if given := decode(fields["training"]):
        inputs, saved = [Input(*entry) for entry in given["inputs"]], [Saved(*entry) for entry in given["saved"]]
        training = Training(inputs, saved, given["extras"])
    return Recipe(
        SIGNATURES[fields["product"]],
        decode(fields["options"]),
        fields["bias"],
        Replay(fields["epilogue"], decode(fields["autocast"])),
        fields["sizes"],
        fields["floats"],
        decode(fields["dtype"]),
        decode(fields["results"]),
        training,
    )


def acc_shape(signature: Signature, operands: Sequence[Tensor]) -> tuple[int, ...]:
    """For sizes that may be symbolic. Whether they fit together is checked when the product runs."""
    if signature.grouped:
        a, b, offsets = operands
        return (a.shape[0], b.shape[2]) if b.ndim == 3 else (offsets.shape[0], a.shape[0], b.shape[1])
    if signature is JOINED:
        return (*operands[0].shape[:-1], 2 * operands[1].shape[1])
    sides = matrices(signature, operands)
    rows = sides[0].shape[-2:-1] if operands[0].ndim > 1 else ()
    columns = sides[1].shape[-1:] if operands[1].ndim > 1 else ()
    return (*torch.broadcast_shapes(*(side.shape[:-2] for side in sides)), *rows, *columns)
