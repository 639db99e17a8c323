"""The part of a call that Dynamo traces."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import guard_scalar

from gemmsmith import _dynamo
from gemmsmith._call import call
from gemmsmith._compile import lists, lower
from gemmsmith._compile.body import accumulator
from gemmsmith._compile.replay import summed
from gemmsmith._epilogue.by_group import ByGroup
from gemmsmith._invariance import state
from gemmsmith._list_call import call_list
from gemmsmith._list_members import Member
from gemmsmith._quantized import graph
from gemmsmith._quantized.tensor import QuantizedTensor
from gemmsmith._request import MATMUL, Signature
from gemmsmith._torch import is_distributed


def captured(
    signature: Signature,
    operands: Sequence[Any],
    epilogue: Any,
    args: tuple[Any, ...],
    bias: Any,
    options: dict[str, Any],
) -> Any:
    """What `call` returns, as one node of the graph."""
    settings, out = fixed_options(options), options.get("out")
    if not (not args if epilogue is None else callable(epilogue)):
        _dynamo.graph_break(msg="gemmsmith: epilogue must be a function. Pass a bias by name, as bias=.")
        return _eager(signature, operands, epilogue, args, bias, options)
    if isinstance(epilogue, ByGroup) and is_distributed(operands[0]):
        from gemmsmith._sharding import tensors

        # The groups' ids, which come from the offsets, are traced as they index DTensors.
        args = (tensors.replicated(tensors.whole(args[0]), operands), *args[1:])
    result = _product(_body, signature, operands, epilogue, args, bias, settings)
    result = _like(result, [graph.arriving(r) for r in _listed(result)])
    if out is None:
        return result
    if fault := _fault(_listed(result), _listed(out)):
        _dynamo.graph_break(msg=f"gemmsmith: {fault}")
        return _eager(signature, operands, epilogue, args, bias, options)
    return _written(result, out)


def captured_list(members: list[Member], options: dict[str, Any]) -> list[Any]:
    """What `call_list` returns, as one node of the graph."""
    if not members:
        return []
    _, epilogue, args, _, _ = members[0]
    fault = None if (not args if epilogue is None else callable(epilogue)) else "epilogue must be a function."
    for (a, b), *_ in members:
        if not all(isinstance(x, Tensor) and x.ndim == 2 for x in (a, b)):
            fault = "the lists must hold matrices."
    if not fault and any(is_distributed(x) for member in members for x in member[0]):
        return [captured(MATMUL, *member[:4], {**options, "out": member[4]}) for member in members]
    if not fault:
        results = _list(_list_body, [(*member[:4], None) for member in members], fixed_options(options))
        pairs = [(result, member[4]) for result, member in zip(results, members, strict=True)]
        for result, out in pairs:
            fault = fault or (None if out is None else _fault(_listed(result), _listed(out)))
        if not fault:
            return [result if out is None else _written(result, out) for result, out in pairs]
    _dynamo.graph_break(msg=f"gemmsmith: {fault}")
    return list(_eager_list(members, options))


def _written(result: Any, out: Any) -> Any:
    pairs = zip(_listed(result), _listed(out), strict=True)
    return _like(result, [r if given is None else given.copy_(r) for r, given in pairs])


def fixed_options(options: dict[str, Any]) -> dict[str, Any]:
    """All but `out`, as constants of the graph."""
    settings = {name: _fixed(value) for name, value in options.items() if name != "out"}
    return {"batch_invariant": state.on, **settings}  # reading it here puts a guard on it


def _fault(results: list[Tensor], outs: list[Any]) -> str | None:
    """What is wrong with `out`. Where the graph may break, the eager call then raises its own, fuller error."""
    if len(outs) != len(results):
        return "out must have an entry for each result."
    for result, out in zip(results, outs, strict=True):
        if isinstance(result, QuantizedTensor):
            return "out cannot be used where the epilogue returns a quantized tensor."
        if out is None:
            continue
        if not isinstance(out, Tensor):
            return "out must be a tensor or a tuple of tensors."
        if out.shape != result.shape or out.dtype != result.dtype or out.device != result.device:
            return "out must have the shape, dtype and device of its result."
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (out, *results)):
            return "out cannot be used where a gradient is needed."
    return None


def _fixed(value: Any) -> Any:
    """An option with its numbers made constants: they choose the kernel."""
    if isinstance(value, Mapping):
        return {field: _fixed(entry) for field, entry in value.items()}
    return guard_scalar(value) if isinstance(value, int | float) else value


def _body(
    signature: Signature,
    operands: Sequence[Any],
    epilogue: Any,
    args: tuple[Any, ...],
    bias: Any,
    settings: dict[str, Any],
) -> Any:
    acc = accumulator(signature.name, tuple(operands), bias, settings)
    if epilogue is None and bias is None and is_distributed(acc):
        return acc  # a copy would sum a partial one
    result = acc if epilogue is None else epilogue(_settled(acc), *args)
    results = _listed(result)
    if not results or not all(isinstance(r, Tensor) for r in results):
        _dynamo.graph_break(msg="gemmsmith: the epilogue must return a tensor, or a flat tuple of tensors.")
    # The op's results are contiguous and share no memory. These copies tell Dynamo so, and are never made.
    return _like(result, [graph.leaving(_settled(r)) for r in results])


def _settled(tensor: Tensor) -> Tensor:
    """The rest of the graph is traced with the placements found here, and a result cannot be made partial again."""
    return summed(tensor) if is_distributed(tensor) else tensor


def _list_body(members: list[Member], settings: dict[str, Any]) -> list[Any]:
    return [_body(MATMUL, operands, epilogue, args, bias, settings) for operands, epilogue, args, bias, _ in members]


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, (tuple, list)) else [value]


def _like(result: Any, results: list[Any]) -> Any:
    """`results`, in the container that the epilogue chose."""
    if isinstance(result, (Tensor, graph.Outputs)):
        return results[0]
    return type(result)(*results) if hasattr(result, "_make") else type(result)(results)


def _run(body: Any, *arguments: Any) -> Any:
    """Where Dynamo could not trace the epilogue, and may break the graph, the call is an eager one."""
    return lower.run(body, arguments) if isinstance(body, fx.GraphModule) else call(*arguments)


def _run_list(body: Any, *arguments: Any) -> Any:
    return lists.run(body, arguments) if isinstance(body, fx.GraphModule) else call_list(*arguments)


_eager_list = torch.compiler.disable(call_list)
_list = _dynamo.graph_operator("gemmsmith_list", torch.compiler.disable(_run_list))
_eager = torch.compiler.disable(call)
_product = _dynamo.graph_operator("gemmsmith_product", torch.compiler.disable(_run))
