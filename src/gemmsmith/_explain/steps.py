"""The steps of a call, up to the point where it would launch a kernel."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from gemmsmith import _outs, _target
from gemmsmith._call import needs_gradient, traced_with_backward, untraced
from gemmsmith._epilogue import captures
from gemmsmith._epilogue.trace import NeedsValues
from gemmsmith._explain.report import Kernel, Stage, kernel_of
from gemmsmith._ir import Trace, held
from gemmsmith._lowering import describe as lowering
from gemmsmith._lowering.paths import is_quantized
from gemmsmith._lowering.routes import Lowered, lower
from gemmsmith._prepare import Prepared, Settings, Work, prepare
from gemmsmith._request import Request
from gemmsmith._tables import lookup
from gemmsmith._tuner import online
from gemmsmith._two_steps import two_steps


def card_for(device: torch.device, target: str | None) -> _target.Target:
    return _target.of_device(device) if target is None and device.type == "cuda" else _target.TARGETS[target or "h100"]


def trace(checked: Request) -> tuple[Request, Trace, list[str], list[str]]:
    """The call that kernels are given, and its trace. Then notes, and the ops that keep the epilogue out of it."""
    key, captured = captures.read(checked.epilogue, checked.args) if checked.epilogue else ((), ())
    notes = []
    if key is None and checked.epilogue:
        notes.append(f"It is traced on every call: {captures.doubt(checked.epilogue, checked.args)}")
    try:
        found = traced_with_backward(checked, captured)
    except NeedsValues as needs:
        cause, unfused = f"{needs.line}: the shape of {needs.name} depends on values", [needs.name]
    else:
        nodes = found.program.nodes
        _outs.check_fit(checked, [(nodes[i].shape, nodes[i].dtype) for i in found.program.outputs])
        if found.joint or not needs_gradient(checked, found):
            return checked, found, notes, []
        cause, unfused = f"Its backward cannot be traced ({found.obstacle})", [one.name for one in untraced(found)]
    notes.append(f"{cause}, so all of the epilogue runs in PyTorch.")
    bare = _bare(checked)
    return bare, traced_with_backward(bare, ()), notes, unfused


def _bare(checked: Request) -> Request:
    options = replace(checked.options, out=None)
    return replace(checked, dtype=held(checked.dtype), epilogue=None, args=(), bias=None, options=options)


def lowered(
    work: Work, names: Sequence[str], card: _target.Target, kernels: list[Kernel], stage: Stage
) -> tuple[Work, list[str]]:
    """The product of plain tensors that runs, and lines on how it comes about. Kernels that widen join `kernels`."""
    if not is_quantized(work.operands):
        return work, []
    ((group, _),) = lower([work], card, lambda some: lookup.select((two_steps(some[0], card) or some)[0], card))
    lines = list(lowering.lines(group.routes[0], work, group.works[0], names))
    return group.works[0], lines + _widening(group, [work], card, kernels, stage)


def lowered_list(
    works: Sequence[Work], card: _target.Target, kernels: list[Kernel], stage: Stage
) -> Iterator[tuple[Sequence[int], Work, list[str]]]:
    """As `lowered`, for each of the lists that run, with the places of its members."""
    if not any(is_quantized(work.operands) for work in works):
        yield range(len(works)), Work.of_list(works), []
        return
    for group, _ in lower(works, card, lambda some: lookup.select(Work.of_list(some), card)):
        said: dict[str, list[str]] = {}
        for place, route, work in zip(*group, strict=True):
            for line in lowering.lines(route, works[place], work, "ab"):
                said.setdefault(line, []).append(str(place))
        lines = [f"Member{'s' * (len(some) > 1)} {', '.join(some)}: {line}" for line, some in said.items()]
        yield group.places, Work.of_list(group.works), lines + _widening(group, works, card, kernels, stage)


def _widening(
    group: Lowered, works: Sequence[Work], card: _target.Target, kernels: list[Kernel], stage: Stage
) -> list[str]:
    first = len(kernels)
    kernels += (kernel_of(one, stage) for one in lowering.kernels(group, works, card))
    pairs = zip(group.places, group.routes, strict=True)
    size = sum(
        works[i].operands[place].numel() * route.dtype.itemsize for i, route in pairs for place in route.path.widened
    )
    names = " and ".join(f".kernels[{place}]" for place in range(first, len(kernels))) or "PyTorch"
    return [f"Widening takes {size:,} bytes of scratch memory, and runs in {names}."] * bool(size)


def in_torch(works: Sequence[Work], card: _target.Target) -> list[Prepared]:
    """Each one's plan, with no kernel."""
    plain = [work._replace(settings=Settings("torch")) for work in works]
    groups = [lowered(work, "abcd", _target.Target("cpu"), [], "forward")[0] for work in plain]
    return [prepare(work, card) for work in groups]


def selected(work: Work, card: _target.Target, device: torch.device) -> lookup.Selection:
    """As the call itself would choose. With `tuned=True` and tensors on the card, that takes a race."""
    found = online.select(work, card, device)
    return found._replace(account=(*lookup.miss(work, card), *found.account))
