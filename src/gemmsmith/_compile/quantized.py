"""Takes quantized operands through an op as their parts. A list before the op's text says how to join them again."""

from __future__ import annotations

import functools
import json
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from gemmsmith._formats import FLOATS, parsed
from gemmsmith._quantized.parts import assembled
from gemmsmith._quantized.tensor import QuantizedTensor, wrap

MARK = "#"  # no JSON starts so


def apart(text: str, tensors: Sequence[Tensor], sizes: Sequence[Any]) -> tuple[str, Sequence[Tensor], Sequence[Any]]:
    """Each quantized tensor's depth follows the sizes, since the padding of 4-bit codes hides it."""
    plain, described, depths = list[Tensor](), [], []
    for place, q in enumerate(tensors):
        if not isinstance(q, QuantizedTensor):
            plain.append(q)
            continue
        parts, own = q._parts, q._parts.tensors.values()
        plain += own
        described.append(
            [place, len(own), parts.format._text, parts.woven, FLOATS.index(q.dtype), q._transposed, q.ndim]
        )
        depths.append(parts.shape[-1])
    return (marked(described, text), plain, [*sizes, *depths]) if described else (text, tensors, sizes)


def marked(described: list[list[Any]], text: str) -> str:
    """No line break may part the two: Inductor copies an op's text into a comment of its generated code."""
    return f"{MARK}{json.dumps(described)}{text}"


def joined(text: str, tensors: list[Tensor], sizes: list[int], is_fake: bool) -> tuple[str, list[Tensor], list[int]]:
    """The reverse. Where only shapes matter, a plain tensor stands for each."""
    text, described = read(text)
    sizes, depths = sizes[: -len(described)], sizes[-len(described) :]
    for (place, count, format, woven, dtype, transposed, rank), depth in zip(described, depths, strict=True):
        own = tensors[place : place + count]
        shape = (*own[0].shape[:-1], depth)
        if is_fake:
            made = own[0].new_empty(shape[-rank:], dtype=FLOATS[dtype])
            made = made.mT if transposed else made
        else:
            made = wrap(assembled(parsed(format), shape, own, woven), FLOATS[dtype], transposed, rank == 1)
        tensors[place : place + count] = [made]
    return text, tensors, sizes


@functools.lru_cache(maxsize=1024)
def read(text: str) -> tuple[str, list[list[Any]]]:
    described, end = json.JSONDecoder().raw_decode(text, len(MARK))
    return text[end:], described
