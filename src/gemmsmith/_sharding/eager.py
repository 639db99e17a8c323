"""An eager call whose tensors are DTensors, or are still on their way from a collective."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from gemmsmith import _warn
from gemmsmith._bounded import Bounded
from gemmsmith._compile.replay import Replay, summed
from gemmsmith._epilogue import captures, shapes
from gemmsmith._request import MATMUL, NO_OUT, Signature, options_of, request
from gemmsmith._sharding import product, tensors
from gemmsmith._sharding.layout import Placed
from gemmsmith._sharding.product import LeftToPyTorch, Plan, Run
from gemmsmith._sharding.tensors import Mesh
from gemmsmith._torch import is_distributed

_plans: Bounded[Plan] = Bounded()
_single: WeakKeyDictionary[Replay, Replay] = WeakKeyDictionary()  # the same graph, which returns no tuple


def call(
    run: Run,
    signature: Signature,
    operands: Sequence[Any],
    epilogue: Any,
    args: tuple[Any, ...],
    bias: Any,
    options: dict[str, Any],
) -> Any:
    """`run` is the call for plain tensors, and takes the other arguments."""
    out = options_of(signature.name, options, "bias").out
    settings = {name: value for name, value in options.items() if name != "out"}
    (reads, captured), every = _read(epilogue, args), [*operands, bias]
    tensors.check_operands((*signature.operands, "bias"), every, [*captured, *_listed(out)])
    mesh = tensors.mesh_of([*every, *captured])
    given = signature, operands, epilogue, args, bias, settings
    if reads is not None and (mesh is None or signature.grouped) and not _closes_over_any(epilogue, args):
        result = _repeated(run, *given)
    else:
        try:
            plan, inputs = _planned(mesh, *given)
        except LeftToPyTorch as left:
            result = _in_pytorch(run, left, *given)
        else:
            results = product.run(plan, run, mesh, operands, inputs, settings)
            result = results[0] if plan.container is None else plan.container(results)
    return result if out is None else written(result, out)


def _closes_over_any(epilogue: Any, args: tuple[Any, ...]) -> bool:
    """Whether it reads a distributed tensor that replacing its arguments would not replace."""
    return any(map(is_distributed, _read(epilogue, tuple(shapes.like(a) if is_distributed(a) else a for a in args))[1]))


def _read(epilogue: Any, args: tuple[Any, ...]) -> tuple[Hashable, Sequence[Tensor]]:
    return captures.read(epilogue, args) if callable(epilogue) else ((), ())


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, tuple | list) else [value]


def _like(result: Any, results: list[Tensor]) -> Any:
    return results[0] if isinstance(result, Tensor) else getattr(type(result), "_make", type(result))(results)


def _repeated(
    run: Run,
    signature: Signature,
    operands: Sequence[Any],
    epilogue: Any,
    args: tuple[Any, ...],
    bias: Any,
    settings: dict[str, Any],
) -> Any:
    """Every rank computes it all, with the user's own function."""
    sides, given = list(map(tensors.whole, operands)), tuple(map(tensors.whole, args))
    result = run(signature, sides, epilogue, given, tensors.whole(bias), settings)
    return _like(result, [tensors.replicated(one, operands) for one in _listed(result)])


def _planned(
    mesh: Mesh,
    signature: Signature,
    operands: Sequence[Any],
    epilogue: Any,
    args: tuple[Any, ...],
    bias: Any,
    settings: dict[str, Any],
) -> tuple[Plan, Sequence[Tensor]]:
    """The plan, and the inputs of its trace."""
    reads, captured = _read(epilogue, args)
    inputs, device = [*captured, *([] if bias is None else [bias])], operands[0].device
    every = [*operands, *inputs]
    trains = torch.is_grad_enabled() and (reads is None or any(t.requires_grad for t in every))
    narrow = device.type != "meta" and torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type)
    key: tuple[Any, ...] = (
        reads, signature.name, bias is None, settings.get("out_dtype"), mesh, trains, narrow, torch.get_default_dtype(),
        *((t.shape, t.stride(), t.dtype, t.device, type(t), t.requires_grad, tensors.cuts_of(t, mesh)) for t in every),
    )  # fmt: skip
    if plan := _plans.get(key):
        return plan, inputs
    *sides, addend = (None if t is None else shapes.like(t) for t in (*operands, bias))
    found = product.traced(request(signature, sides, epilogue, args, addend, settings), captured, device, trains)
    others = found.inputs[len(inputs) : len(found.inputs) - found.constants]
    inputs += others
    placed = [Placed(tuple(t.shape), tensors.cuts_of(t, mesh)) for t in (*operands, *inputs)]
    plan = product.plan(
        signature, placed[: len(operands)], found, placed[len(operands) :], tensors.grid_of(mesh), device
    )
    if others:
        tensors.check_operands(signature.operands, operands, others)
    for slot, _ in plan.inputs:
        if not (signature.grouped and inputs[slot] is operands[2]):
            tensors.check_placed("A tensor that the epilogue reads", inputs[slot], mesh)
    if reads is None:
        _warn.retracing(captures.doubt(epilogue, args))
    elif others:
        _warn.retracing(f"{found.program.nodes[-1].line}: it reads a tensor by a path that cannot be followed.")
    else:
        _plans.remember(key, plan)
    return plan, inputs


def _in_pytorch(
    run: Run,
    left: LeftToPyTorch,
    signature: Signature,
    operands: Sequence[Any],
    epilogue: Any,
    args: tuple[Any, ...],
    bias: Any,
    settings: dict[str, Any],
) -> Any:
    if signature.grouped and operands[1].ndim == 3:  # PyTorch would not keep spare rows out of the results
        raise left.refusal() from None
    reason = f"{left.unfused.reason}, so all of the epilogue is rounded as PyTorch rounds it"
    _warn.Notice([replace(left.unfused, reason=reason)]).give()
    return epilogue(summed(call(run, signature, operands, None, (), bias, settings)), *args)


def lifted(epilogue: Any, args: tuple[Any, ...], like: Tensor, shape: Sequence[int]) -> tuple[Any, tuple[Any, ...]]:
    """An epilogue of one result and its arguments, with no DTensor among what they read. acc has `like`'s dtype."""
    if not _closes_over_any(epilogue, args):
        return epilogue, tuple(map(tensors.whole, args))
    sides = like.new_empty(*shape[:-1], 0), like.new_empty(0, shape[-1])
    try:
        plan, inputs = _planned(None, MATMUL, sides, epilogue, args, None, {})
    except LeftToPyTorch as left:
        raise left.refusal() from None
    if plan.container is None and plan.epilogue not in _single:
        (result,) = plan.epilogue.graph["result"]["tuple"]
        _single[plan.epilogue] = Replay({**plan.epilogue.graph, "result": result})
    return _single.get(plan.epilogue, plan.epilogue), tuple(tensors.whole(inputs[slot]) for slot, _ in plan.inputs)


def written(result: Any, out: Any) -> Any:
    """The results, in the tensors of `out`."""
    results, outs = _listed(result), _listed(out)
    if len(results) != len(outs):
        raise ValueError(f"out has {len(outs)} entries, and there are {len(results)} results.")
    pairs = [(one, given) for one, given in zip(results, outs, strict=True) if given is not None]
    for one, given in pairs:
        if isinstance(one, DTensor) != isinstance(given, DTensor):
            raise TypeError(f"out is a {type(given).__name__}, and its result is a {type(one).__name__}.")
        if given.shape != one.shape:
            raise ValueError(f"out is {list(given.shape)}, and its result is {list(one.shape)}.")
        if given.dtype != one.dtype:
            raise TypeError(f"out has dtype {given.dtype}, and its result has {one.dtype}.")
        if torch.is_grad_enabled() and (one.requires_grad or given.requires_grad):
            raise ValueError(NO_OUT)
    for one, given in pairs:
        given.copy_(one)
    return _like(result, [one if given is None else given for one, given in zip(results, outs, strict=True)])
