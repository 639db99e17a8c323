"""Lowers a product: which plain tensors its kernel gets, how each comes from an operand, and its new program."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from gemmsmith._formats import E8M0, Format
from gemmsmith._lowering import paths, scaling
from gemmsmith._lowering.paths import Name, Path
from gemmsmith._prepare import Work
from gemmsmith._problem import ALIGNMENT, Coding, NoDirectPath
from gemmsmith._quantized.parts import Parts
from gemmsmith._quantized.tensor import QuantizedTensor
from gemmsmith._target import Target

Change = Callable[[Tensor], Tensor]
Made = TypeVar("Made")
DEPTH_STEP = 64  # a block that spans the whole sum is given as a multiple of this


class Feed(NamedTuple):
    """One plain tensor. A widened operand starts as its stored matrices, `[.., N, K]`."""

    place: int  # among the operands
    part: str | None  # a field of `Parts`, if the operand stays quantized
    changes: tuple[Change, ...]
    copies: bool  # or else the changes only give a view, which starts at the same address


class Route(NamedTuple):
    """For operands laid out as those that it was made for. It holds no tensor."""

    path: Path
    dtype: torch.dtype  # that operands are widened to
    given: int  # how many operands the call has
    permutes: tuple[Change, ...] | None  # after these changes, the columns of `a` are put in the order of `b`'s codes
    operands: tuple[Feed, ...]
    inputs: tuple[Feed, ...]  # they follow the program's own


class Lowered(NamedTuple):
    """Some members of a list that one kernel can serve, or a lone product."""

    places: list[int]
    routes: list[Route]
    works: list[Work]  # with blanks for what is widened


def lower(works: Sequence[Work], target: Target, attempt: Callable[[list[Work]], Made]) -> list[tuple[Lowered, Made]]:
    """Takes each product by the most direct path for which `attempt` does not raise `NoDirectPath`."""
    refused: list[dict[Name, str]] = [{} for _ in works]
    pending, done = list(range(len(works))), []
    while pending:
        kinds: dict[Hashable, Lowered] = {}
        for place in pending:
            route, work = _lowered(works[place], target, refused[place])
            settings, dtypes = work.settings, (x.dtype for x in work.operands)
            kind = route.path.name, settings.codings, settings.formats, settings.unscaled, *dtypes
            group = kinds.setdefault(kind, Lowered([], [], []))
            group.places.append(place)
            group.routes.append(route)
            group.works.append(work)
        pending = []
        for group in kinds.values():
            try:
                done.append((group, attempt(group.works)))
            except NoDirectPath as error:
                if (name := group.routes[0].path.name) == "dense":
                    raise
                for place in group.places:
                    refused[place][name] = str(error).rstrip(".")
                pending += group.places
    return done


def changed(tensor: Tensor, changes: Sequence[Change]) -> Tensor:
    return functools.reduce(lambda made, change: change(made), changes, tensor)


class _Feeds:
    """Collects feeds, and an example of each."""

    def __init__(self, operands: Sequence[Tensor]) -> None:
        self.given, self.feeds, self.examples = operands, list[Feed](), list[Tensor]()

    def add(self, place: int, part: str | None, *changes: Change) -> Tensor:
        start = self.given[place]
        start = getattr(start._parts, part) if part and isinstance(start, QuantizedTensor) else start
        made = changed(start, changes)
        self.feeds.append(Feed(place, part, changes, made.untyped_storage() is not start.untyped_storage()))
        self.examples.append(made)
        return made


def _lowered(work: Work, target: Target, refused: Mapping[Name, str]) -> tuple[Route, Work]:
    path, given, dtype = paths.choose(work, target, refused), list(work.operands), work.operands[0].dtype
    flips: dict[int, tuple[Change, ...]] = {}
    for place in path.widened:
        x = given[place]
        assert isinstance(x, QuantizedTensor)
        given[place] = torch.empty(x._parts.shape, dtype=dtype, device=x.device)
        flips[place] = (_transposed,) * x._transposed
    if path.name != "dense":
        return _direct(work, path, given, flips.get(0, ()))
    feeds = _Feeds(given)
    for place in range(len(given)):
        feeds.add(place, None, *flips.get(place, ()))
    return Route(path, dtype, len(given), None, tuple(feeds.feeds), ()), work._replace(operands=feeds.examples)


def _direct(work: Work, path: Path, given: list[Tensor], flip: tuple[Change, ...]) -> tuple[Route, Work]:
    """`flip` turns a widened `a` into what the operand shows."""
    a, b, *routing = given
    assert isinstance(b, QuantizedTensor)
    left, right = a._parts if isinstance(a, QuantizedTensor) else None, b._parts
    permutes = None if right.order is None else flip
    if right.order is not None:
        shape = (len(routing.pop()), b.shape[-2]) if len(routing) > 1 else work.operands[0].shape
        given[0], flip = torch.empty(shape, dtype=a.dtype, device=a.device), ()
    # All rows are one matrix, but for a batch of 8-bit products, which kernels take as they do a dense one.
    is_flat = not routing and paths.has_one_weight(work)
    one, flat = ((_first,), (_flat,)) if is_flat else ((), ())
    sides = (0, left, flat), (1, right, one)

    operands, inputs = _Feeds(given), _Feeds(given)
    operands.add(0, left and "codes", *flip, *flat)
    operands.add(1, "codes", *one, _transposed)
    for place in range(len(routing)):
        operands.add(2 + place, None)
    codings = [_coding(operands, place, parts, shaped, path) if parts else Coding() for place, parts, shaped in sides]

    factors: tuple[list[Tensor], list[Tensor]] = [], []
    for (place, parts, _), coding in zip(sides, codings, strict=True):
        for part in ("scales", "outer")[coding.block is not None :]:
            if parts and (tensor := getattr(parts, part)) is not None:
                changes: list[Change] = [*one, _by_group if routing else _transposed] if place else []
                if part == "scales" and parts.format.block[0] not in (1, -1):
                    changes.insert(0, _by_line(parts))
                factors[place].append(inputs.add(place, part, *changes, *[Tensor.float] * (tensor.dtype == E8M0)))
    program = work.program
    if inputs.feeds:
        needed = routing[: 1 + any(len(scales) > 1 for scales in factors[0])]
        indices = [inputs.add(2 + place, None) for place in range(len(needed))]
        summed = torch.int32 if left and left.format.element == "int8" else torch.float32
        program = scaling.scaled(program, summed, len(work.inputs), *factors, indices)

    settings = work.settings._replace(
        codings=(codings[0], codings[1]),
        formats=(left and left.format, right.format),
        unscaled=len(program.nodes) - len(work.program.nodes),
    )
    route = Route(path, b.dtype, len(given), permutes, tuple(operands.feeds), tuple(inputs.feeds))
    lowered = work._replace(program=program, operands=operands.examples, settings=settings)
    return route, lowered._replace(inputs=(*work.inputs, *inputs.examples))


def _coding(operands: _Feeds, place: int, parts: Parts, shaped: Sequence[Change], path: Path) -> Coding:
    """Also adds the scales and zero points that the main loop reads."""
    format = parts.format
    if not paths.needs_coding(parts):
        return coding_of(format, None)
    (lines, terms), (size, depth) = format.block, parts.shape[-2:]
    if path.name != "8-bit" and not 0 < terms < depth:
        terms = -(-depth // DEPTH_STEP) * DEPTH_STEP
    changes, has_zero_points = list(shaped), parts.zero_points is not None
    # Blocks of rows do not line up once matrices are joined, or their rows are gathered.
    is_regrouped = place == 0 and (len(operands.given) > 3 or (math.prod(parts.shape[:-2]) > 1 and size % lines))
    if lines != 1 and (has_zero_points or is_regrouped):
        changes.insert(0, _by_line(parts))
        lines = 1
    if lines != 1 or path.name == "8-bit":
        changes.append(Tensor.float)
    elif has_zero_points or parts.scales.dtype != torch.float32:
        changes.append(_column_major)
    for part in ("scales", "zero_points")[: 1 + has_zero_points]:
        operands.add(place, part, *changes)
    return coding_of(format, (size if lines == -1 else lines, terms))


def coding_of(format: Format, block: Any) -> Coding:
    packed: Any = format.element if format.bits == 4 else None
    return Coding(packed, block, block is not None and format.zero_point != "none")


def _transposed(t: Tensor) -> Tensor:
    return t.mT


def _first(t: Tensor) -> Tensor:
    return t[(0,) * (t.ndim - 2)] if t.ndim > 2 else t


def _flat(t: Tensor) -> Tensor:
    return t.flatten(0, -2) if t.ndim > 2 else t


def _by_group(t: Tensor) -> Tensor:
    return t[..., 0]


def _by_line(parts: Parts) -> Change:
    """Repeats what a block of lines shares for each of them."""
    size = parts.shape[-2]
    block = size if parts.format.block[0] == -1 else min(size, parts.format.block[0])
    return lambda t: t.unsqueeze(-2).expand(*t.shape[:-1], block, -1).flatten(-3, -2)[..., :size, :]


def _column_major(t: Tensor) -> Tensor:
    """With dense lines, and all else aligned."""
    *groups, lines, blocks = t.shape
    step = ALIGNMENT // t.itemsize
    pitch = -(-lines // step) * step
    wanted = (*[blocks * pitch] * len(groups), 1, pitch)
    strides = [own if size > 1 else usual for size, own, usual in zip(t.shape, t.stride(), wanted, strict=True)]
    others = (*strides[:-2], strides[-1])
    if strides[-2] == 1 and t.data_ptr() % ALIGNMENT == 0 and all(s and s % step == 0 for s in others):
        return t.as_strided(t.shape, strides)
    return t.new_empty(*groups, blocks, pitch).mT[..., :lines, :].copy_(t)
