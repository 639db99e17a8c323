"""What `quantize_` did to each layer."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from gemmsmith._formats import Format


@dataclass(frozen=True)
class Row:
    """One layer. Bytes count its weights, with their scales, and no bias. Ratios of signal to noise are in decibels."""

    name: str
    original_nbytes: int
    nbytes: int
    format: Format | None = None
    activations: Format | None = None
    sqnr: float | None = None
    output_sqnr: float | None = None  # on the sample, given the original model's input to this layer
    skipped: str | None = None  # why
    note: str | None = None  # what became of a weight that was shared


@dataclass(frozen=True, repr=False)
class Report:
    """Iterate over its rows, or index it by a layer's name. Its own bytes count all of the model's parameters."""

    rows: tuple[Row, ...]
    original_nbytes: int
    nbytes: int

    def __iter__(self) -> Iterator[Row]:
        return iter(self.rows)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, name: str) -> Row:
        return {row.name: row for row in self.rows}[name]

    def __repr__(self) -> str:
        table = [("layer", "format", "bytes before", "bytes", "SQNR", "output SQNR", ""), *map(_cells, self.rows)]
        columns = [column for column in zip(*table, strict=True) if any(column[1:])]
        padded = [
            [cell.ljust(width) if column[0] in ("layer", "format", "") else cell.rjust(width) for cell in column]
            for column in columns
            for width in [max(map(len, column))]
        ]
        count = sum(row.skipped is None for row in self.rows)
        total = f"Quantized {count} of {len(self)} layers. "
        total += f"The parameters took {in_units(self.original_nbytes)}, and now take {in_units(self.nbytes)}."
        return "\n".join([*("  ".join(line).rstrip() for line in zip(*padded, strict=True)), total])


def _cells(row: Row) -> tuple[str, ...]:
    format = f"{row.format or '-'}" + (f", activations {row.activations}" if row.activations else "")
    ratios = ("" if ratio is None else f"{ratio:.1f} dB" for ratio in (row.sqnr, row.output_sqnr))
    notes = "; ".join(filter(None, (row.skipped and f"skipped: {row.skipped}", row.note)))
    return row.name or "(the model)", format, f"{row.original_nbytes:,}", f"{row.nbytes:,}", *ratios, notes


def in_units(nbytes: int) -> str:
    power = sum(nbytes >= 1024**power for power in (2, 3))
    return f"{nbytes / 1024 ** (power + 1):.1f} {'KMG'[power]}iB"


class Noise:
    """Sums the energy of signals, and of their errors."""

    def __init__(self) -> None:
        self.signal = self.noise = 0.0

    def add(self, exact: Tensor, near: Tensor) -> None:
        exact = exact.float()
        self.signal += torch.linalg.vector_norm(exact, dim=-1).double().square().sum().item()
        self.noise += torch.linalg.vector_norm(exact - near, dim=-1).double().square().sum().item()

    @property
    def sqnr(self) -> float:
        if not self.noise:
            return math.inf
        ratio = self.signal / self.noise
        return 10 * math.log10(ratio) if ratio else -math.inf
