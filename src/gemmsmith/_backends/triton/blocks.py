"""Shows a tile in a shape in which the terms that are reduced together lie along whole axes."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch

from gemmsmith._backends.triton.expression import constant
from gemmsmith._epilogue.reducers import Combiner


@dataclass(frozen=True)
class Blocks:
    shape: tuple[int, ...]
    axes: tuple[int, ...]  # in the order they are reduced
    how: Combiner

    @staticmethod
    def of(tile: tuple[int, int], block: tuple[int, int], how: Combiner, in_fixed_order: bool) -> Blocks:
        """Along a long axis, the order of terms follows a layout that Triton chooses. Two terms have only one."""
        by_pairs = in_fixed_order and how not in ("Max", "Min")
        shape: list[int] = []
        axes: list[int] = []
        for size, together in zip(tile, block, strict=True):
            shape += [size // together] * (together < size or size == 1)
            sizes = [2] * (together.bit_length() - 1) if by_pairs else [together] * (together > 1)
            axes = [*range(len(shape), len(shape) + len(sizes)), *axes]
            shape += sizes
        return Blocks(tuple(shape), tuple(axes), how)

    def __str__(self) -> str:
        return f'{self.shape}, {self.axes}, "{self.how}"'

    def fold(self, tile: str) -> str:
        return f"fold({tile}, {self})" if self.axes else tile


def identity(how: Combiner, dtype: torch.dtype) -> str:
    if dtype.is_floating_point:
        lowest, highest = -math.inf, math.inf
    else:
        lowest, highest = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    return constant({"Sum": 0, "Prod": 1, "Min": highest}.get(how, lowest), dtype)
