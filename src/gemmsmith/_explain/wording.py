"""Puts a call, its program, its plan and the choice of its kernels into words."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from gemmsmith import _target
from gemmsmith._backends.hopper import describe as hopper
from gemmsmith._backends.triton import describe as triton
from gemmsmith._epilogue.columns import ColumnMap
from gemmsmith._ir import Node, Number, Program, Ref
from gemmsmith._prepare import Prepared
from gemmsmith._problem import Problem
from gemmsmith._quantized.tensor import QuantizedTensor
from gemmsmith._request import Request

REASONS = {"table": "It is the first of the table's configs that fits.", "tuned": "It won the race."}


def typed(dtype: torch.dtype | None, shape: Any) -> str:
    return "several" if dtype is None else f"{str(dtype).removeprefix('torch.')}{list(shape)}"


def sized(name: str, tensor: Tensor) -> str:
    return f"{name}: {typed(tensor.dtype, tensor.shape)}, {tensor.nbytes} bytes"


def sizes(problem: Problem) -> str:
    if problem.ragged:
        sizes = f"M={problem.m}, N={problem.n}, K={problem.pairs[0].k}"
        return f"{sizes}, with {'M' if problem.has_ragged_rows else 'K'} cut into {problem.ragged.groups} groups"
    batch = f"a batch of {problem.batches}, each " if problem.batches > 1 else ""
    return f"{batch}M={problem.m}, N={problem.n}, K={' + '.join(str(pair.k) for pair in problem.pairs)}"


def problem(checked: Request, prepared: Prepared, card: _target.Target) -> list[str]:
    signature = checked.signature
    lines = [f"{signature.name} on {card.name}: {sizes(prepared.problem)}"]
    for place, (name, x) in enumerate(zip(signature.operands, checked.operands, strict=True)):
        x = x.mT if place and signature.transposed else x
        stored = f"quantized as {x.format}" if isinstance(x, QuantizedTensor) else f"strides {list(x.stride())}"
        lines.append(f"{name}: {typed(x.dtype, x.shape)}, {stored}")
    return lines


def analysis(program: Program, numbers: Sequence[Any], inputs: Sequence[str] | None = None) -> Iterator[str]:
    """A backward has `inputs` with names, and no `acc`."""

    def argument(value: Any) -> str:
        if isinstance(value, tuple):
            return f"[{', '.join(map(argument, value))}]"
        return (
            f"%{value.node}"
            if isinstance(value, Ref)
            else repr(numbers[value.slot] if isinstance(value, Number) else value)
        )

    def operation(node: Node) -> str:
        if node.kind in ("acc", "input"):
            return "acc" if node.kind == "acc" else inputs[node.args[0]] if inputs else "a captured tensor"
        given = [*map(argument, node.args), *(f"{name}={argument(value)}" for name, value in node.kwargs)]
        return f"{str(node.op).split('.')[1] if node.op else node.kind}({', '.join(given)})"

    for i, node in list(enumerate(program.nodes))[inputs is not None :]:
        yield f"{f'%{i}: {typed(node.dtype, node.shape)} = {operation(node)}':72} {node.line or ''}"
    yield f"Returns {', '.join(f'%{i}' for i in program.outputs)}."


def plan(prepared: Prepared) -> list[str]:
    plan = prepared.plan
    if plan is None:
        return ["The product is empty."]
    lines = [_columns(plan.columns, prepared.problem.n)]
    if prepared.task:
        lines += hopper.traffic(prepared.task)
    elif prepared.triton:
        lines += triton.traffic(prepared.triton)
    middle = "product" if prepared.problem.pairs else "kernel"
    for when, nodes in (("Before", plan.head), ("After", plan.tail)):
        if shown := [f"%{plan.origins[i]}" for i in nodes]:
            lines.append(f"{when} the {middle}, PyTorch computes {', '.join(dict.fromkeys(shown))}.")
    for entry in plan.unfused:
        where = f", at {entry.line}" if entry.line else ""
        lines.append(f"Not fused: {entry.name}{where}" + (f": {entry.reason}." if entry.reason else "."))
    if not plan.unfused:
        lines.append("A kernel could fuse everything." if prepared.backend == "torch" else "Everything is fused.")
    return lines


def _columns(columns: ColumnMap, count: int) -> str:
    if columns.parts == 1:
        return "Each column of acc stands alone."
    if columns.run == 1:
        return f"Every {columns.parts} neighbouring columns of acc meet in one thread."
    within = "" if columns.run * columns.parts == count else f", within every {columns.run * columns.parts},"
    return f"{columns.parts} columns of acc that lie {columns.run} apart{within} meet in one thread."


def chosen(prepared: Prepared, checked: Request, chosen_by: str, selection: list[str]) -> dict[str, list[str]]:
    sections = {}
    if prepared.choice is not None:
        sections["Candidates"] = hopper.candidates(prepared.choice)
        selection += hopper.selection(prepared.choice, checked.options.config, REASONS.get(chosen_by))
    elif prepared.triton is not None:
        sections["Candidates"] = triton.candidates(prepared.triton)
        selection += triton.selection(prepared.triton, REASONS.get(chosen_by))
    if checked.options.batch_invariant:
        selection.append("It is batch-invariant: nothing that orders a sum depends on the number of rows.")
    return sections | {"Selection": selection}


def members(prepared: Prepared, numbers: Sequence[int], first_kernel: int) -> Iterator[str]:
    choice = prepared.choice or prepared.triton
    served = [kernel.source.members for kernel in choice.kernels] if choice else []
    for place, member in enumerate(prepared.members):
        names = [f".kernels[{i}]" for i, places in enumerate(served, first_kernel) if place in places]
        where = " and ".join(names) or f"PyTorch, because {member.why}"
        yield f"Member {numbers[place]}: {sizes(member.problem)}, in {where}."
