"""What the `out` of a list may share memory with. Comparing every pair at each call would cost more than the kernel."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gemmsmith._outs import stored
from gemmsmith._overlap import overlaps, span
from gemmsmith._quantized.tensor import QuantizedTensor


class Role(NamedTuple):
    member: int
    name: str  # "a", "b", "out", or "" for what the epilogue reads

    def __str__(self) -> str:
        return f"{self.name}[{self.member}]"


class Memory:
    """For tensors laid out as these are. It keeps none of them alive."""

    def __init__(self, tensors: Sequence[Tensor], roles: Sequence[Role]) -> None:
        self.outs = [place for place, role in enumerate(roles) if role.name == "out"]
        # The parts of quantized operands follow the tensors that are given.
        self.quantized = [place for place, t in enumerate(tensors) if isinstance(t, QuantizedTensor)]
        self.roles = [*roles, *(roles[place] for place in self.quantized for _ in stored(tensors[place]))]
        tensors = [*tensors, *self._parts(tensors)]
        self.bytes = {
            place: span(t) * t.itemsize for place, t in enumerate(tensors) if t.numel() and place not in self.quantized
        }
        self.last: tuple[Sequence[int], dict[int, bool]] = (), {}

    def check(self, tensors: Sequence[Tensor], addresses: Sequence[int]) -> dict[int, bool]:
        """The places of the captures that some out overlaps, each with whether that is another member's."""
        if not torch.is_inference_mode_enabled():
            for place in self.outs:
                if tensors[place].is_inference():
                    raise ValueError(
                        f"{self.roles[place]} was made in inference mode, and cannot be written outside it."
                    )
        if self.quantized:
            parts = self._parts(tensors)
            tensors, addresses = [*tensors, *parts], [*addresses, *map(Tensor.data_ptr, parts)]
        seen, found = self.last
        if addresses != seen:
            found = self._overwritten(tensors, addresses)
            self.last = addresses, found
        return found

    def _parts(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [part for place in self.quantized for part in stored(tensors[place])]

    def _overwritten(self, tensors: Sequence[Tensor], addresses: Sequence[int]) -> dict[int, bool]:
        found: dict[int, bool] = {}
        reaching: list[tuple[int, int]] = []  # the ends and places of those that may reach past the next one's start
        furthest = 0
        for place in sorted(self.bytes, key=addresses.__getitem__):
            start = addresses[place]
            reaching = [one for one in reaching if one[0] > start] if start < furthest else []
            for _, earlier in reaching:
                out, other = (place, earlier) if self.roles[place].name == "out" else (earlier, place)
                writer, role = self.roles[out], self.roles[other]
                if writer.name != "out" or not overlaps(tensors[out], tensors[other]):
                    continue
                if role.name:
                    raise ValueError(
                        f"{writer} overlaps {role} in memory. Only a captured tensor may be written in place."
                    )
                found[other] = found.get(other, False) or writer.member != role.member
            reaching.append((end := start + self.bytes[place], place))
            furthest = max(furthest, end)
        return found
