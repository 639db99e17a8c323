"""A product of DTensors in a compiled graph: PyTorch's collectives, around our op on the local tensors."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx
from torch.distributed.tensor import DTensor
from torch.fx.experimental.symbolic_shapes import guard_scalar

from gemmsmith import _dynamo
from gemmsmith._call import autocast
from gemmsmith._compile.body import Body, example_request, layout
from gemmsmith._compile.recipe import SIGNATURES, acc_shape
from gemmsmith._compile.replay import Replay
from gemmsmith._errors import EpilogueError
from gemmsmith._ir import Trace
from gemmsmith._request import Request
from gemmsmith._sharding import example, follow, local, tensors
from gemmsmith._sharding import product as planned
from gemmsmith._sharding.local import Cuts, Grid
from gemmsmith._sharding.product import BARE, LeftToPyTorch, Plan, Run

__all__ = ["LeftToPyTorch", "as_traced", "like", "product"]

_UNEVEN = 2**61 - 1  # a number of shards that divides no size


def product(run: Run, body: Body, given: Sequence[Any]) -> Sequence[Tensor]:
    """`given` are the fields of `Arguments`, and `run` is the call for plain stand-ins."""
    operands, bias, captured, sizes, floats = given
    signature, device, numbers = SIGNATURES[body.name], operands[0].device, (*sizes, *floats)
    tensors.check_operands((*signature.operands, "bias"), [*operands, bias], captured)
    mesh = tensors.mesh_of([*operands, bias, *captured])
    if mesh is None or signature.grouped:
        sides, args = list(map(tensors.whole, operands)), (*map(tensors.whole, captured), *numbers)
        results = run(signature, sides, Replay(body.graph), args, tensors.whole(bias), body.options)
        return [tensors.replicated(result, operands) for result in results]

    operands, narrow = autocast(operands)
    epilogue = Replay(body.graph, (device.type, narrow) if isinstance(narrow, torch.dtype) else None)
    inputs, grid = [*captured, *([] if bias is None else [bias])], tensors.grid_of(mesh)
    trains = torch.is_grad_enabled() and any(t.requires_grad for t in (*operands, *inputs))
    checked = example_request(body.name, operands, bias, body.options)
    described = list(map(layout, (*captured, *numbers)))
    checked = _dynamo.outside(lambda: replace(checked, epilogue=epilogue, args=tuple(made() for made in described)))

    def traced(call: Request) -> Trace:
        return _dynamo.outside(lambda: planned.traced(call, call.args[: len(captured)], device, trains))

    found = traced(checked)
    placed = [example.placed(t, mesh) for t in (*operands, *inputs)]
    plan = planned.plan(signature, placed[: len(operands)], found, placed[len(operands) :], grid, device)
    for slot, _ in plan.inputs:
        tensors.check_placed("A tensor that the epilogue reads", inputs[slot], mesh)
    shape = acc_shape(signature, operands)
    held = (*numbers, *(size for t in (*operands, *inputs) for size in t.shape))
    if plan.epilogue is BARE and not epilogue.graph["steps"]:
        plan = replace(plan, shape=shape)
    elif not all(type(n) in (int, float) for n in held) and _runs_as_written(plan, found, checked, shape, grid, traced):
        plan = replace(plan, shape=shape, epilogue=epilogue, inputs=sorted(plan.inputs))
        run = functools.partial(_as_written, run, len(captured), numbers)
    else:
        for number in held:
            guard_scalar(number)  # the plan's graph has its value
    return planned.run(plan, run, mesh, operands, inputs, body.options)


def _runs_as_written(
    plan: Plan, found: Trace, checked: Request, shape: Sequence[Any], grid: Grid, traced: Callable[[Request], Trace]
) -> bool:
    """Whether Dynamo's own graph, which serves any sizes, gives a shard its part of the whole program."""
    program, splits = found.program, plan.layout.splits
    for split, axis in zip(splits, plan.acc, strict=True):
        varies = axis is not None and isinstance(shape[axis], torch.SymInt)
        if varies and follow.followed(program, axis or 0, _UNEVEN) != split.cuts:
            return False
    needed = [(0, plan.acc), *local.needs(program, splits, local.constants_of(found))]
    known = len(found.inputs) - found.constants
    if plan.epilogue is BARE or len(needed) != len(program.nodes) or len(plan.inputs) != known:
        return False

    def shards(inputs: Sequence[tuple[int, Cuts]]) -> list[Tensor]:
        return [found.inputs[slot].new_empty(grid.shape(found.inputs[slot].shape, cuts)) for slot, cuts in inputs]

    parts = _dynamo.outside(lambda: shards(sorted(plan.inputs)))
    bias = None if checked.bias is None else parts.pop()
    args, acc = (*parts, *checked.args[len(parts) :]), tuple(grid.shape(checked.shape, plan.acc))
    try:
        own = traced(replace(checked, shape=acc, args=args, bias=bias))
    except (EpilogueError, IndexError, TypeError, ValueError):  # it names the whole tensor's sizes
        return False
    nodes = [replace(program.nodes[at], shape=tuple(grid.shape(program.nodes[at].shape, cuts))) for at, cuts in needed]
    return (own.program, own.numbers) == (replace(program, nodes=tuple(nodes)), found.numbers)


def _as_written(run: Run, count: int, numbers: Sequence[Any], *call: Any) -> Any:
    """Dynamo's graph takes `count` tensors and then its numbers, and leaves the bias to the product."""
    signature, operands, epilogue, args, acc, options = call
    if epilogue is BARE:
        return run(*call)
    bias = acc if len(args) == count else args[count] if acc is None else acc + args[count].to(acc.dtype)
    return run(signature, operands, epilogue, (*args[:count], *numbers), bias, options)


def as_traced(results: Sequence[Tensor], module: fx.GraphModule) -> list[Tensor]:
    """Dynamo has traced what follows with the placements that PyTorch's own ops would give."""
    returned: Any = module.graph.output_node().args[0]
    return [like(result, node) for result, node in zip(results, returned, strict=True)]


def like(tensor: Tensor, node: fx.Node) -> Tensor:
    return tensors.moved(tensor, node.meta["example_value"].placements) if isinstance(tensor, DTensor) else tensor
