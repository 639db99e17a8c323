"""What `explain` returns, and how kernels and sections go into it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from gemmsmith._prepare import Prepared

Stage = Literal["forward", "backward"]


@dataclass(frozen=True)
class Kernel:
    """One kernel of a call. `registers` and `spill_bytes` are per thread, and None where there is no compiler."""

    name: str
    source: str = field(repr=False)
    config: dict[str, Any]
    registers: int | None
    spill_bytes: int | None
    stage: Stage


@dataclass(frozen=True, repr=False)
class Report:
    """What `explain` found. Print it to read all of it.

    `kernels` are in the order they run: the forward's, and then, where gradients are needed, the backward's. The other
    fields describe the forward. `chosen_by` is "config", "table", "tuned" or "heuristic".
    """

    backend: str
    chosen_by: str
    kernels: list[Kernel]
    unfused: list[str]
    _text: str

    def __repr__(self) -> str:
        return self._text


def text_of(sections: dict[str, list[str]]) -> str:
    return "\n\n".join(
        "\n".join([title, *(f"  {line}".rstrip() for line in lines)]) for title, lines in sections.items()
    )


def kernel_of(compiled: Any, stage: Stage) -> Kernel:
    source, binary = compiled.source, compiled.binary
    registers, spill_bytes = (binary.registers, binary.spill_bytes) if binary else (None, None)
    return Kernel(source.name, source.text, dict(source.config), registers, spill_bytes, stage)


def kernels_of(prepared: Prepared, stage: Stage) -> Iterator[Kernel]:
    choice = prepared.choice or prepared.triton
    return (kernel_of(kernel, stage) for kernel in (choice.kernels if choice else ()))


def sources(prepared: Prepared, kernels: list[Kernel], stage: Stage) -> dict[str, list[str]]:
    """A section for each kernel, which is also added to `kernels`."""
    sections, choice = {}, prepared.choice or prepared.triton
    added = "the headers" if prepared.choice else "the functions that it calls"
    for place, source in enumerate([kernel.source for kernel in choice.kernels] if choice else (), len(kernels)):
        sections[f"Source of {source.name} (.kernels[{place}].source adds {added})"] = source.own_text.splitlines()
    kernels += kernels_of(prepared, stage)
    return sections
