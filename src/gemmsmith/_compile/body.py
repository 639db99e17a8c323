"""Reads the graph that Dynamo made of one call: which inputs are the product's, and what the epilogue does."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from gemmsmith import _dynamo
from gemmsmith._call import autocast
from gemmsmith._compile import encode
from gemmsmith._compile.recipe import SIGNATURES, acc_shape
from gemmsmith._compile.replay import Json
from gemmsmith._epilogue.lines import line_at
from gemmsmith._quantized.tensor import QuantizedTensor
from gemmsmith._request import Request, request
from gemmsmith._torch import has_own_dispatch, is_distributed


def accumulator(name: str, operands: Sequence[Any], bias: Any, options: dict[str, Any]) -> Tensor:
    """Stands for the product while Dynamo traces the epilogue, and marks its place in the graph. It never runs."""
    operands = autocast(operands)[0]
    try:
        dtype = example_request(name, operands, bias, options).dtype
    except (TypeError, ValueError) as error:
        # Dynamo takes this as a reason to break the graph, and the eager call raises the error itself.
        raise NotImplementedError(str(error)) from error
    if any(map(is_distributed, (*operands, bias))):
        from gemmsmith._sharding import example  # imports DTensor, which takes a second

        if (
            placed := example.acc(SIGNATURES[name], operands, bias, acc_shape(SIGNATURES[name], operands), dtype)
        ) is not None:
            return placed
    acc = torch.zeros(acc_shape(SIGNATURES[name], operands), dtype=dtype, device=operands[0].device)
    trained = [tensor for tensor in (*operands, bias) if tensor is not None and tensor.requires_grad]
    return acc + trained[0].sum().to(dtype) if trained else acc


torch.compiler.allow_in_graph(accumulator)


def example_request(name: str, operands: Sequence[Any], bias: Any, options: dict[str, Any]) -> Request:
    """The product at the sizes now being compiled for. Other options are checked when it runs, as in an eager call."""
    typed = {"out_dtype": dtype} if isinstance(dtype := options.get("out_dtype"), torch.dtype) else {}
    described = [layout(tensor) for tensor in (*operands, bias)]

    def check() -> Request:
        *sides, addend = (made() for made in described)
        return request(SIGNATURES[name], sides, None, (), addend, typed)

    return _dynamo.outside(check)


def layout(value: Any) -> Any:
    """A function that makes a plain value like a symbolic one. A tensor's memory is never touched."""
    if not isinstance(value, Tensor):
        number = _dynamo.example(value)
        return lambda: number
    if has_own_dispatch(value) and not isinstance(value, QuantizedTensor) and not _dynamo.is_stand_in(value):
        raise TypeError(f"Only plain, dense tensors can be used, not a {type(value).__name__}.")
    shape, strides = ([_dynamo.example(n) for n in sizes] for sizes in (value.shape, value.stride()))
    dtype, device, trained = value.dtype, "cpu" if value.is_cpu else "meta", value.requires_grad
    return lambda: torch.empty_strided(shape, strides, dtype=dtype, device=device, requires_grad=trained)


@dataclass(frozen=True)
class Body:
    """Inputs are given by their places among the graph's placeholders."""

    name: str
    operands: tuple[int, ...]
    bias: int | None
    options: dict[str, Any]
    # What the epilogue takes after acc, in this order.
    tensors: tuple[int, ...]
    sizes: tuple[int, ...]
    floats: tuple[int, ...]
    graph: Json | None  # None if it is `unwritable`
    unwritable: encode.Unwritable | None


def read(module: fx.GraphModule, inputs: Sequence[Any]) -> Body:
    nodes = encode.placeholders(module)
    (acc,) = (node for node in module.graph.nodes if node.target is accumulator)
    name, operands, bias, options = acc.args
    tensors: list[int] = []
    sizes: list[int] = []
    floats: list[int] = []
    for place, (node, value) in enumerate(zip(nodes, inputs, strict=True)):
        if not set(node.users) - {acc}:
            continue
        if isinstance(value, Tensor):
            is_float = value.is_cpu and value.ndim == 0 and value.dtype == torch.float64 and not value.requires_grad
            (floats if is_float and encode.is_read_as_number(module, node) else tensors).append(place)
        else:
            (floats if isinstance(value, float | torch.SymFloat) else sizes).append(place)
    graph, unwritable = None, None
    try:
        graph = encode.graph(module, [acc, *(nodes[place] for place in (*tensors, *sizes, *floats))])
        _widen_captures(graph, [1 + at for at, place in enumerate(tensors) if type(inputs[place]) is QuantizedTensor])
    except encode.Unwritable as error:
        graph, unwritable = None, error.with_traceback(None)
    else:
        _drop_copies(graph, 1 + len(tensors) + len(sizes) + len(floats))
    product = name, tuple(map(nodes.index, operands)), bias and nodes.index(bias), options
    return Body(*product, tuple(tensors), tuple(sizes), tuple(floats), graph, unwritable)


def _widen_captures(graph: Json, quantized: list[int]) -> None:
    """The op is given the values of `quantized` captures, so to dequantize one is to copy it."""
    for step in graph["steps"] if quantized else ():
        name, args, kwargs, line = step
        if name == ".dequantize":
            if kwargs or len(args) > 1 or args[0]["value"] not in quantized:
                raise encode.Unwritable("dequantize", line and line_at(*line))
            step[0] = ".clone"
        elif name == "quantized_outputs" and args[-1]["value"] in quantized:
            raise encode.Unwritable("a quantized capture as a result")


def _drop_copies(graph: Json, inputs: int) -> None:
    """Returns what each result is a clone of. The tracer drops the clones, as nothing needs them then."""
    if not graph["steps"]:
        return
    copies = [graph["steps"][result["value"] - inputs] for result in graph["result"]["tuple"]]
    assert all(name == ".clone" for name, *_ in copies)
    graph["result"] = {"tuple": [args[0] for _, args, *_ in copies]}
