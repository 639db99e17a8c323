"""A kernel's text, put together from named constants, the hand-written headers and a generated body."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib import resources
from typing import Any

from gemmsmith._backends.hopper.arguments import Arguments, Run


@dataclass(frozen=True)
class Source:
    name: str
    text: str
    own_text: str  # without the headers, which are the same in every kernel
    arguments: Arguments
    config: Mapping[str, Any]
    blocks: int
    threads: int
    cluster: int
    shared_bytes: int
    runs: tuple[Run, ...] = ()  # what a list deals out of each member
    members: tuple[int, ...] = ()  # their places in the list, in the order that it takes their tensors


def assemble(
    constants: Sequence[Mapping[str, int]], headers: str, body: Sequence[str], preamble: str = ""
) -> tuple[str, str]:
    """The whole text, and the part of it that is particular to this kernel. Each mapping is one line of constants."""
    lines = []
    for row in constants:
        kind = "bool" if all(isinstance(value, bool) for value in row.values()) else "int"
        lines.append(f"constexpr {kind} {', '.join(f'{name} = {str(value).lower()}' for name, value in row.items())};")
    top, bottom = "\n".join(lines), "\n".join(body) + "\n"
    return "\n\n".join(filter(None, [top, preamble, _headers(headers), bottom])), f"{top}\n\n{bottom}"


@functools.cache
def _headers(names: str) -> str:
    folder = resources.files(__package__) / "include"
    text = "\n".join((folder / f"{name}.cuh").read_text(encoding="utf-8") for name in names.split())
    return re.sub(r"^#(pragma once|include .*)\n", "", text, flags=re.MULTILINE).rstrip()
