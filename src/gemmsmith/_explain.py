"""Reports what a call would do, and why, without running it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import torch

from gemmsmith import _outs, _target
from gemmsmith._backends.hopper.choose import Candidate, Choice
from gemmsmith._backends.hopper.task import Task
from gemmsmith._call import autocast, traced, work_of
from gemmsmith._epilogue import captures
from gemmsmith._epilogue.columns import ColumnMap
from gemmsmith._epilogue.trace import NeedsValues
from gemmsmith._ir import Node, Number, Ref, Trace, held
from gemmsmith._prepare import Prepared, prepare
from gemmsmith._products import linear, matmul, mm_plus_mm
from gemmsmith._request import LINEAR, MATMUL, MM_PLUS_MM, Request, Signature, request

SIGNATURES: dict[Any, Signature] = {matmul: MATMUL, linear: LINEAR, mm_plus_mm: MM_PLUS_MM}
SHOWN_CANDIDATES = 6
PATHS = {
    "RowVector": "one value a row, staged in shared memory",
    "ColumnVector": "one value a column, staged in shared memory",
    "Matrix": "copied ahead into shared memory",
    "Scattered": "read element by element, which is slow",
    "BulkOutput": "stored by the copy engine",
    "ShiftedOutput": "stored by the threads in whole sectors, as its rows are not 16-byte aligned",
    "ScatteredOutput": "stored element by element, as its rows are not dense",
}


@dataclass(frozen=True)
class Kernel:
    """One kernel of a call. `registers` and `spill_bytes` are per thread, and None where there is no compiler."""

    name: str
    source: str = field(repr=False)
    config: dict[str, Any]
    registers: int | None
    spill_bytes: int | None


@dataclass(frozen=True, repr=False)
class Report:
    """What `explain` found. Print it to read all of it."""

    backend: str
    chosen_by: str
    kernels: list[Kernel]
    unfused: list[str]
    _text: str

    def __repr__(self) -> str:
        return self._text


def explain(op: Callable[..., Any], *args: Any, target: str | None = None, **options: Any) -> Report:
    """Says how `op(*args, **options)` would run, where `op` is `matmul`, `linear` or `mm_plus_mm`. Meta tensors will do.

    `target` is one of h100, h200, a100, l4, b200, rtx5090 and mi300x. By default it is the operands' GPU, or else h100.
    """
    if not any(op is product for product in SIGNATURES):
        raise TypeError(f"op must be gemmsmith's matmul, linear or mm_plus_mm, not {op!r}.")
    if target is not None and target not in list(_target.TARGETS):
        raise ValueError(f"target={target!r} is not known. The targets are {', '.join(_target.TARGETS)}.")
    checked = _bind(op, *args, **options)
    device = checked.device
    card = _target.of_device(device) if target is None and device.type == "cuda" else _target.TARGETS[target or "h100"]

    key, captured = captures.read(checked.epilogue, checked.args) if checked.epilogue else ((), ())
    notes, unfused = [], []
    if key is None and checked.epilogue:
        notes.append(f"It is traced on every call: {captures.doubt(checked.epilogue, checked.args)}")
    try:
        found = traced(checked, captured)
    except NeedsValues as needs:
        notes.append(
            f"{needs.line}: the shape of {needs.name} depends on values, so all of the epilogue runs in PyTorch."
        )
        unfused.append(needs.name)
        checked = _bare(checked)
        found = traced(checked, ())
    nodes = found.program.nodes
    _outs.check_fit(checked, [(nodes[i].shape, nodes[i].dtype) for i in found.program.outputs])
    if torch.is_grad_enabled() and any(t.requires_grad for t in (*checked.operands, *found.inputs)):
        notes.append("This is the call under torch.no_grad(). With gradients, the epilogue runs in PyTorch.")
    prepared = prepare(work_of(checked, found), card)
    unfused += [entry.name for entry in prepared.plan.unfused] if prepared.plan else []

    sections = {
        "Problem": _problem(checked, prepared, card),
        "Analysis": [*_analysis(found), *notes],
        "Plan": _plan(prepared),
    }
    kernels, selection = [], [f"Back end: {prepared.backend}, because {prepared.why}."]
    if (choice := prepared.choice) is not None:
        for kernel in choice.kernels:
            source, binary = kernel.source, kernel.binary
            counts = (binary.registers, binary.spill_bytes) if binary else (None, None)
            title = f"Source of {source.name} (.kernels[{len(kernels)}].source adds the headers)"
            sections[title] = source.own_text.splitlines()
            kernels.append(Kernel(source.name, source.text, dict(source.config), *counts))
        sections["Candidates"] = _candidates(choice)
        selection += _selection(choice, checked)
    sections["Selection"] = selection
    text = "\n\n".join(
        "\n".join([title, *(f"  {line}".rstrip() for line in lines)]) for title, lines in sections.items()
    )
    return Report(
        prepared.backend, "config" if kernels and checked.options.config else "heuristic", kernels, unfused, text
    )


def _bind(op: Callable[..., Any], /, *args: Any, **options: Any) -> Request:
    signature = SIGNATURES[op]
    count = len(signature.operands)
    given = [*args, *(options.pop(name, None) for name in (*signature.operands, "epilogue")[len(args) :])]
    operands, _ = autocast(given[:count])
    return request(signature, operands, given[count], tuple(given[count + 1 :]), options.pop("bias", None), options)


def _bare(checked: Request) -> Request:
    options = replace(checked.options, out=None)
    return replace(checked, dtype=held(checked.dtype), epilogue=None, args=(), bias=None, options=options)


def _type(dtype: torch.dtype | None, shape: Any) -> str:
    return "several" if dtype is None else f"{str(dtype).removeprefix('torch.')}{list(shape)}"


def _problem(checked: Request, prepared: Prepared, card: _target.Target) -> list[str]:
    problem, signature = prepared.problem, checked.signature
    batch = f"a batch of {problem.batches}, each " if problem.batches > 1 else ""
    depth = " + ".join(str(pair.k) for pair in problem.pairs)
    lines = [f"{signature.name} on {card.name}: {batch}M={problem.m}, N={problem.n}, K={depth}"]
    for place, (name, x) in enumerate(zip(signature.operands, checked.operands, strict=True)):
        x = x.mT if place and signature.transposed else x
        lines.append(f"{name}: {_type(x.dtype, x.shape)}, strides {list(x.stride())}")
    return lines


def _analysis(found: Trace) -> Iterator[str]:
    def argument(value: Any) -> str:
        if isinstance(value, tuple):
            return f"[{', '.join(map(argument, value))}]"
        return (
            f"%{value.node}"
            if isinstance(value, Ref)
            else repr(found.numbers[value.slot] if isinstance(value, Number) else value)
        )

    def operation(node: Node) -> str:
        if node.kind in ("acc", "input"):
            return "acc" if node.kind == "acc" else "a captured tensor"
        given = [*map(argument, node.args), *(f"{name}={argument(value)}" for name, value in node.kwargs)]
        return f"{str(node.op).split('.')[1] if node.op else node.kind}({', '.join(given)})"

    for i, node in enumerate(found.program.nodes):
        yield f"{f'%{i}: {_type(node.dtype, node.shape)} = {operation(node)}':72} {node.line or ''}"
    yield f"Returns {', '.join(f'%{i}' for i in found.program.outputs)}."


def _plan(prepared: Prepared) -> list[str]:
    plan = prepared.plan
    if plan is None:
        return ["The product is empty."]
    lines = [_columns(plan.columns, prepared.problem.n)]
    if prepared.task:
        lines += _traffic(prepared.task)
    for when, nodes in (("Before", plan.head), ("After", plan.tail)):
        if nodes:
            lines.append(f"{when} the product, PyTorch computes {', '.join(f'%{i}' for i in nodes)}.")
    for entry in plan.unfused:
        lines.append(f"Not fused: {entry.name}, at {entry.line}" + (f": {entry.reason}." if entry.reason else "."))
    if not plan.unfused:
        lines.append("Everything is fused." if prepared.task else "A kernel could fuse everything.")
    return lines


def _columns(columns: ColumnMap, count: int) -> str:
    if columns.parts == 1:
        return "Each column of acc stands alone."
    if columns.run == 1:
        return f"Every {columns.parts} neighbouring columns of acc meet in one thread."
    within = "" if columns.run * columns.parts == count else f", within every {columns.run * columns.parts},"
    return f"{columns.parts} columns of acc that lie {columns.run} apart{within} meet in one thread."


def _traffic(task: Task) -> Iterator[str]:
    for name, operand in zip("ABCD", task.operands.sides, strict=False):
        major = "K" if operand.k_major else "M" if name in "AC" else "N"
        copied = f", from a copy made at each call because {operand.copy.reason}" if operand.copy else ""
        yield f"Operand {name} is loaded {major}-major{copied}."
    yield from dict.fromkeys(f"%{access.node} is {PATHS[access.path]}." for access in task.reads + task.writes)


def _describe(candidate: Candidate) -> str:
    config = candidate.config
    schedule = "ping-pong" if config.pingpong else "cooperative"
    return f"{config.block_m}x{config.block_n} {schedule}, cluster {config.cluster_m}x{config.cluster_n}, {config.stages} stages"


def _candidates(choice: Choice) -> list[str]:
    lines = [f"{'config':48}{'tiles':>8}{'waves':>7}{'estimate':>13}  bound by"]
    for candidate in choice.candidates[:SHOWN_CANDIDATES]:
        guess = candidate.estimate
        lines.append(
            f"{_describe(candidate):48}{guess.tiles:8}{guess.waves:7}{guess.microseconds:10.1f} us  {guess.bound}"
        )
    if len(choice.candidates) > SHOWN_CANDIDATES:
        lines.append(f"and {len(choice.candidates) - SHOWN_CANDIDATES} slower ones")
    return lines


def _selection(choice: Choice, checked: Request) -> Iterator[str]:
    pinned = checked.options.config
    among = f"of those that meet config={dict(pinned)}" if pinned else "of all candidates"
    yield f"Chosen: {_describe(choice.chosen)}. The cost model gives it the least time {among}."
    for candidate in choice.spilled:
        yield f"Passed over, as it ran out of registers: {_describe(candidate)}."
    yield f"config={asdict(choice.chosen.config)}"
    binary = choice.kernels[0].binary
    usage = f"{binary.spill_bytes} bytes spilled" if binary else "not compiled, as NVRTC is not installed"
    yield f"{choice.chosen.staging.shared_bytes} bytes of shared memory; {usage}."
