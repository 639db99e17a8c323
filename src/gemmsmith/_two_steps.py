"""Takes apart a product of ragged rows whose epilogue reduces across rows. Its tiles start at any row, so it cannot."""

from __future__ import annotations

from dataclasses import replace

import torch

from gemmsmith._epilogue.builder import preceded
from gemmsmith._epilogue.decompose import decompose
from gemmsmith._epilogue.plan import Plan
from gemmsmith._epilogue.reductions import Fold, folds
from gemmsmith._epilogue.shapes import META
from gemmsmith._ir import Node, Program, Ref, held
from gemmsmith._prepare import Settings, Work, backend_for, prepare
from gemmsmith._problem import UNCODED, is_grouped
from gemmsmith._target import Target


def two_steps(work: Work, target: Target) -> tuple[Work, Work] | None:
    """The bare product as it is held, and the program with that as its last input. None where one kernel will do."""
    if not is_grouped(work.operands) or work.operands[1].ndim != 3:
        return None
    if not any(node.kind == "reduce" for node in decompose(work.program).program.nodes):
        return None
    whole = prepare(work._replace(settings=Settings("torch", codings=work.settings.codings)), target)
    backend = backend_for(work.settings.backend, whole.problem, target)[0]
    if backend == "torch" or whole.plan is None or not _reduces_across_rows(whole.plan, whole.problem.rows):
        return None
    acc = work.program.nodes[0]
    assert acc.dtype is not None
    bare = Program((replace(acc, dtype=held(acc.dtype)),), (0,))
    product = torch.empty(acc.shape, dtype=held(acc.dtype), device=META)
    program, settings = (
        _reading_acc(work.program, len(work.inputs)),
        work.settings._replace(config=(), codings=UNCODED, formats=(None, None), unscaled=0),
    )
    return (
        work._replace(program=bare, inputs=(), outs=(), numbers=(), settings=work.settings._replace(unscaled=0)),
        work._replace(program=program, operands=(), inputs=(*work.inputs, product), settings=settings),
    )


def _reduces_across_rows(plan: Plan, rows: int) -> bool:
    return any(
        any(part.key.gaps("row", rows) for part in segment.spreads)
        or any(isinstance(fold.source, Fold) and fold.source.rows > 1 for fold in folds(segment.values))
        for segment in plan.segments
    )


def _reading_acc(program: Program, slot: int) -> Program:
    acc = program.nodes[0]
    assert acc.dtype is not None
    first = [acc, Node("input", (slot,), acc.shape, held(acc.dtype), name="input")]
    if held(acc.dtype) != acc.dtype:
        first.append(Node("cast", (Ref(1), False), acc.shape, acc.dtype, name="acc"))
    return preceded(program, first)
