"""One product of DTensors, as ordinary calls on their local tensors."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gemmsmith._compile.replay import Replay
from gemmsmith._epilogue.builder import Shape
from gemmsmith._epilogue.bundles import Bundled
from gemmsmith._epilogue.plan import Unfused
from gemmsmith._epilogue.trace import NeedsValues, trace
from gemmsmith._ir import Trace, held
from gemmsmith._request import MATMUL, Request, Signature
from gemmsmith._sharding import layout, local, tensors
from gemmsmith._sharding.follow import SUMMED
from gemmsmith._sharding.layout import Layout, Placed
from gemmsmith._sharding.local import Cuts, Grid
from gemmsmith._sharding.tensors import Mesh
from gemmsmith._torch import schema

Run = Callable[..., Any]  # it takes what `call` does
BARE = Replay({"steps": [], "result": {"tuple": [{"value": 0}]}})


class LeftToPyTorch(Exception):
    """The epilogue's program does not say all that it does."""

    def __init__(self, unfused: Unfused) -> None:
        self.unfused = unfused

    def refusal(self) -> Exception:
        """For where PyTorch cannot take over."""
        return NotImplementedError(
            f"{self.unfused.line}: {self.unfused.name} cannot run where ragged rows capture a DTensor: "
            f"{self.unfused.reason}. Capture its full_tensor(), or pass it as an argument."
        )


@dataclass(frozen=True)
class Plan:
    """What one rank does. It holds no tensor."""

    signature: Signature
    layout: Layout
    shape: Shape  # of acc
    dtype: torch.dtype
    epilogue: Replay
    inputs: list[tuple[int, Cuts]]  # its arguments, by their slots in the trace
    acc: Cuts  # as the epilogue takes it
    join: Callable[[Sequence[Tensor]], Sequence[Tensor]]  # the user's results, from the program's outputs
    results: list[Cuts]
    container: Any


def traced(checked: Request, captured: Sequence[Tensor], device: torch.device, trains: bool) -> Trace:
    """The epilogue at the whole tensors' shapes. Its inputs are the captures, then the bias, then any others."""
    known = [*captured, *([] if checked.bias is None else [checked.bias])]
    product = checked.shape, checked.dtype, device, checked.bias
    try:
        with torch.set_grad_enabled(trains):
            found = trace(checked.epilogue, checked.args, known, *product, distributed=True)
    except NeedsValues as needs:
        raise LeftToPyTorch(Unfused(needs.name, needs.line, "its result's shape is not known until it runs")) from None
    for node in found.program.nodes:
        if node.op is not None and schema(node.op).is_random:
            raise LeftToPyTorch(Unfused(node.name, node.line, "DTensor decides which ranks draw the same numbers"))
    if found.own_gradient:
        reason = "part of it has a gradient of its own, which may mix the shards of a DTensor"
        raise LeftToPyTorch(Unfused("the epilogue", found.program.nodes[-1].line, reason))
    return found


def plan(
    signature: Signature,
    operands: Sequence[Placed],
    found: Trace,
    inputs: Sequence[Placed],
    grid: Grid,
    device: torch.device,
) -> Plan:
    nodes, outputs, container = found.program.nodes, found.program.outputs, found.container
    chosen = layout.choose(signature, operands, found, inputs, grid.sizes)
    assert nodes[0].dtype is not None
    acc = nodes[0].shape, nodes[0].dtype
    if outputs == (0,):  # a sum over ranks can wait, as it does in PyTorch
        return Plan(signature, chosen, *acc, BARE, [], chosen.product, list, [chosen.product], container)
    graph, read = local.graph(found, chosen.splits, grid, device)
    results = [local.cuts_of(output, chosen.splits) for output in outputs]
    join: Any = list
    if isinstance(container, Bundled):
        results = [results[start] for _, start, _ in container.joins]
        join, container = copy.copy(container), container.container
        join.container = list
    return Plan(signature, chosen, *acc, Replay(graph), read, local.cuts_of(0, chosen.splits), join, results, container)


def run(
    plan: Plan, call: Run, mesh: Mesh, operands: Sequence[Tensor], inputs: Sequence[Tensor], options: Mapping[str, Any]
) -> list[Tensor]:
    product, signature, bias = plan.layout.product, plan.signature, None
    operands = [tensors.local(x, mesh, cuts, product) for x, cuts in zip(operands, plan.layout.operands, strict=True)]
    args = tuple(tensors.local(inputs[slot], mesh, cuts, plan.acc) for slot, cuts in plan.inputs)
    if plan.acc != product:
        # The product crosses ranks unrounded. It then is the bias of a product with no terms, which runs the epilogue.
        (acc,) = call(signature, operands, BARE, (), None, {**options, "out_dtype": held(plan.dtype)})
        bias = tensors.local(tensors.spread(acc, mesh, product, plan.shape), mesh, plan.acc, plan.acc)
        sides = (*bias.shape[:-1], 0), (0, *bias.shape[-1:])
        signature, operands = MATMUL, [torch.empty(side, dtype=operands[0].dtype, device=acc.device) for side in sides]
        options = {name: value for name, value in options.items() if name not in ("backend", "config", "tuned")}
    results = plan.join(call(signature, operands, plan.epilogue, args, bias, dict(options)))
    pairs = zip(results, plan.results, strict=True)
    return [tensors.spread(result, mesh, cuts, _whole_shape(plan, result, cuts)) for result, cuts in pairs]


def _whole_shape(plan: Plan, result: Tensor, cuts: Cuts) -> list[int]:
    """An axis keeps the size that it has in acc, unless its shards are known to be equal."""
    shape = list(result.shape)
    for cut, axis, split in zip(cuts, plan.acc, plan.layout.splits, strict=True):
        if cut is not None and cut != SUMMED and axis is not None:
            size = plan.shape[axis]
            shape[cut] = size if isinstance(size, torch.SymInt) or size % split.ways else result.shape[cut] * split.ways
    return shape
