"""Words a lowering for `explain`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from torch import Tensor

from gemmsmith._backends.triton import compiler
from gemmsmith._backends.triton.choose import Kernel
from gemmsmith._backends.triton.source import Source
from gemmsmith._epilogue import shapes
from gemmsmith._lowering.routes import Lowered, Route
from gemmsmith._prepare import Work
from gemmsmith._quantized.kernels import launches_for, widening
from gemmsmith._quantized.parts import arranged
from gemmsmith._quantized.tensor import QuantizedTensor, wrap
from gemmsmith._target import Target

_PARTS = {"codes": "codes", "scales": "scales", "zero_points": "zero points", "outer": "outer scale", None: "rows"}


def like(x: Tensor) -> Tensor:
    """A meta tensor that is laid out, and quantized, as `x` is."""
    if not isinstance(x, QuantizedTensor):
        return shapes.like(x)
    return wrap(x._parts.mapped(shapes.like), x.dtype, x._transposed, x.ndim == 1)


def kernels(group: Lowered, works: Sequence[Work], target: Target) -> Iterator[Kernel]:
    """Those that widen operands. `works` are all that were lowered."""
    pairs = zip(group.places, group.routes, strict=True)
    widened = [like(works[member].operands[place]) for member, route in pairs for place in route.path.widened]
    listed = [x._parts for x in widened if isinstance(x, QuantizedTensor)]
    for places in launches_for(listed) if target.runs_triton else ():
        some, dtype = [listed[place] for place in places], group.routes[0].dtype
        if source := widening(some, dtype, target) or widening([arranged(p, copy=True) for p in some], dtype, target):
            yield compiled(source, target)


def compiled(source: Source, target: Target) -> Kernel:
    return Kernel(source, compiler.build(source, target) if compiler.version() else None)


def lines(route: Route, given: Work, lowered: Work, names: Sequence[str]) -> Iterator[str]:
    """`names` are those of the operands."""
    a, b, dtype = *names[:2], str(route.dtype).removeprefix("torch.")
    for place, why in route.path.widened.items():
        x = given.operands[place]
        assert isinstance(x, QuantizedTensor)
        yield f"{names[place]} is widened from {x.format} to {dtype} at each call, because {why}."
        if place == 1 and x.ndim == 3 and len(given.operands) > 2 and given.operands[2].ndim == 1:
            yield "All groups are widened at once: a few at a time would each take a pass over all rows."
    left, right = lowered.settings.formats
    if route.path.name == "dense":
        yield "Path: a dense product."
    elif route.path.name == "weight-only":
        yield f"Path: weight-only. The kernel reads {b} as {right} codes, and decodes them to {dtype}."
    else:
        is_promoted = lowered.operands[0].is_floating_point() and not lowered.settings.fast_math
        sums = ", and their sums are promoted to fp32 every 128 terms" * is_promoted
        yield f"Path: 8-bit. The tensor cores multiply {a} as {left} codes by {b} as {right} codes{sums}."
    if route.permutes is not None:
        yield f"{b} is in act-order, so the columns of {a} are permuted at each call."
    for feed in route.operands[2:]:
        if feed.part:
            yield f"The main loop applies the {_PARTS[feed.part]} of {names[feed.place]}."
    for feed in route.inputs:
        if feed.part:
            yield f"The epilogue starts with the {_PARTS[feed.part]} of {names[feed.place]}."
    for feed in (*route.operands, *route.inputs):
        if feed.copies:
            yield f"Each call copies the {_PARTS[feed.part]} of {names[feed.place]}, into a layout that kernels read."
