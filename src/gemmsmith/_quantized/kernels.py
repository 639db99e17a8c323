"""Quantizes and widens on a GPU. A call like an earlier one is a key, a look-up, allocations and a launch."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from gemmsmith import _target
from gemmsmith._backends.triton import compiler
from gemmsmith._backends.triton.choose import Kernel
from gemmsmith._backends.triton.source import Source
from gemmsmith._bounded import Bounded
from gemmsmith._formats import E8M0, FLOATS, Format, has_outer_scale, scales_shape
from gemmsmith._problem import ALIGNMENT, contiguous_strides
from gemmsmith._quantized import emit, emit_narrow, emit_widen
from gemmsmith._quantized.definition import outer_shape
from gemmsmith._quantized.emit import Stack, stack, three
from gemmsmith._quantized.parts import Parts, arranged, empty, layout_key
from gemmsmith._target import Target

MOST_IN_ONE_LAUNCH = 16

Narrow = Callable[[Tensor, Any, Any], Parts | None]
Widen = Callable[[Sequence[Parts]], list[Tensor] | None]
_narrows: Bounded[Narrow] = Bounded()
_widens: Bounded[Widen] = Bounded()


def narrow(x: Tensor, format: Format, scale: Tensor | float | None, zero_point: Tensor | None) -> Parts | None:
    """None where there is no kernel for the device or the blocks."""
    key: tuple[Any, ...] = format._text, x.shape, x.stride(), x.dtype, x.device, x.data_ptr() % ALIGNMENT
    if scale is not None:
        key += tuple((t.shape, t.stride(), t.dtype) if isinstance(t, Tensor) else type(t) for t in (scale, zero_point))
    run = _narrows.get(key) or _narrows.remember(key, _new_narrow(x, format, scale, zero_point))
    return run(x, scale, zero_point)


def widen(listed: Sequence[Parts], dtype: torch.dtype) -> list[Tensor] | None:
    """None where there is no kernel for the device."""
    key = dtype, *map(layout_key, listed)
    return (_widens.get(key) or _widens.remember(key, _new_widen(listed, dtype)))(listed)


def _target_of(device: torch.device) -> Target | None:
    target = _target.of_device(device)
    return target if target.runs_triton and compiler.version() is not None else None


def _launcher(source: Source, target: Target, device: torch.device) -> Any:
    from gemmsmith._backends.triton import launch  # it imports Triton's driver

    return launch.Launch(Kernel(source, compiler.build(source, target)), device.index)


def _stacks(tensors: dict[str, Tensor]) -> dict[str, Stack] | None:
    """Triton is given e8m0 as bytes."""
    found = {name: stack(t.view(torch.uint8) if t.dtype == E8M0 else t) for name, t in tensors.items()}
    return None if None in found.values() else {name: one for name, one in found.items() if one}


def narrowing(
    x: Tensor, format: Format, scale: Any, zero_point: Any, target: Target
) -> tuple[Parts, list[Source], int] | None:
    """The results on the meta device, the kernels, and the floats of their scratch. The inputs must be stacks."""
    shape = tuple(x.shape)
    made = empty(format, shape, format.scale_dtype or x.dtype, torch.device("meta"))
    if has_outer_scale(format):
        made = made._replace(outer=torch.empty(outer_shape(x, scale), dtype=torch.float32, device="meta"))
    tensors = {"x": x, **_given(x, format, scale, zero_point), **made.tensors}
    stacks = _stacks(tensors)
    assert stacks is not None
    job = emit_narrow.Narrowing(format, three(shape), stacks, isinstance(scale, float), target)
    matrices, height, depth = job.shape
    # Rows that have scales of their own may be seen as one matrix, or as a matrix each.
    rows = {n: s.strides[1 if height > 1 else 0] for n, s in stacks.items()}
    are_alike = all(matrices == 1 or s.strides[0] == rows[n] * height for n, s in stacks.items())
    jobs = [job]
    if format.block[0] == 1 and not has_outer_scale(format) and are_alike:
        tall = {n: s._replace(strides=(0, rows[n], s.strides[2])) for n, s in stacks.items()}
        many = {n: s._replace(strides=(rows[n], 0, s.strides[2])) for n, s in stacks.items()}
        count = matrices * height
        jobs = [
            replace(job, shape=(1, count, depth), stacks=tall),
            job,
            replace(job, shape=(count, 1, depth), stacks=many),
        ]
    for job in jobs:
        if axes := emit_narrow.tiling(job):
            return made, *emit_narrow.write(job, *axes)
    return None


def _given(x: Tensor, format: Format, scale: Any, zero_point: Any) -> dict[str, Tensor]:
    sizes = outer_shape(x, scale) if has_outer_scale(format) else scales_shape(format, tuple(x.shape))
    given = {"given_scale": scale, "given_zero": zero_point}
    return {name: tensor.expand(sizes) for name, tensor in given.items() if isinstance(tensor, Tensor)}


def _new_narrow(x: Tensor, format: Format, scale: Any, zero_point: Any) -> Narrow:
    target = _target_of(x.device)
    if target is None or not x.numel():
        return lambda *_: None
    given = _given(x, format, scale, zero_point)
    if stack(x) is None:
        return lambda x, *rest: narrow(x.contiguous(), format, *rest)
    if _stacks(given) is None or (isinstance(scale, Tensor) and scale.dtype not in FLOATS):

        def with_copies(x: Tensor, scale: Any, zero_point: Any) -> Parts | None:
            copies = {name: t.contiguous() for name, t in _given(x, format, scale, zero_point).items()}
            scale = copies["given_scale"].float() if "given_scale" in copies else scale
            return narrow(x, format, scale, copies.get("given_zero"))

        return with_copies
    if (planned := narrowing(x, format, scale, zero_point, target)) is None:
        return lambda *_: None
    made, sources, scratch = planned
    launches = [_launcher(source, target, x.device) for source in sources]
    buffers = [(t.shape, t.stride(), t.dtype) for t in made.tensors.values()]
    buffers += [(torch.Size([scratch]), (1,), torch.float32)] * bool(scratch)
    shape, woven, zeros, outer = made.shape, made.woven, made.zero_points is not None, made.outer is not None

    def run(x: Tensor, scale: Any, zero_point: Any) -> Parts:
        tensors = [x.new_empty_strided(sizes, strides, dtype=dtype) for sizes, strides, dtype in buffers]
        read = [t.data_ptr() for t in (scale, zero_point) if isinstance(t, Tensor)] if scale is not None else ()
        addresses = [x.data_ptr(), *read, *map(Tensor.data_ptr, tensors)]
        for launch in launches:
            launch(addresses, launch.pack_numbers((scale,)) if type(scale) is float else ())
        third = tensors[2] if len(tensors) > 2 else None
        return Parts(
            format, shape, tensors[0], tensors[1], third if zeros else None, third if outer else None, None, woven
        )

    return run


def widening(listed: Sequence[Parts], dtype: torch.dtype, target: Target) -> Source | None:
    """For tensors that are not empty, of one kind. None if some part needs a copy first."""
    jobs = []
    for parts in listed:
        stacks = _stacks(parts.tensors)
        if stacks is None:
            return None
        if parts.format.bits == 4:
            _, strides, misalignment = stacks["codes"]
            if any(n % 4 for n in (*strides[:2], misalignment)):
                return None
            stacks["codes"] = Stack(torch.int32, (strides[0] // 4, strides[1] // 4, 1), misalignment)
        shape = three(parts.shape)
        between = tuple(step if size > 1 else 0 for size, step in zip(shape, contiguous_strides(shape), strict=True))
        jobs.append(emit_widen.Widening(shape, {**stacks, "values": Stack(dtype, between, 0)}))
    return emit_widen.write(listed[0].format, listed[0].woven, jobs, target)


def _kind(parts: Parts) -> tuple[Any, ...]:
    return parts.format, parts.woven, parts.scales.dtype, parts.order is None, parts.codes.device


def launches_for(listed: Sequence[Parts]) -> Iterator[list[int]]:
    """The places of those that each launch widens."""
    kinds: dict[Any, list[int]] = {}
    for place, parts in enumerate(listed):
        if math.prod(parts.shape):
            kinds.setdefault(_kind(parts), []).append(place)
    for places in kinds.values():
        yield from (places[start : start + MOST_IN_ONE_LAUNCH] for start in range(0, len(places), MOST_IN_ONE_LAUNCH))


def _new_widen(listed: Sequence[Parts], dtype: torch.dtype) -> Widen:
    device = listed[0].codes.device
    target, shapes = _target_of(device), [parts.shape for parts in listed]
    if target is None or any(max(shape) > emit.LONGEST for shape in shapes):
        return lambda _: None
    launches = []
    for some in launches_for(listed):
        if (source := widening([listed[place] for place in some], dtype, target)) is None:
            return lambda listed: widen([arranged(parts, copy=True) for parts in listed], dtype)
        launches.append((_launcher(source, target, listed[some[0]].codes.device), some))

    def run(listed: Sequence[Parts]) -> list[Tensor]:
        made = [parts.codes.new_empty(parts.shape, dtype=dtype) for parts in listed]
        for launch, places in launches:
            tensors = [t for place in places for t in (*listed[place][2:7], made[place]) if t is not None]
            launch(list(map(Tensor.data_ptr, tensors)), ())
        return made

    return run
