"""Runs a program as plain PyTorch ops, under the same precision rule as the kernels."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from gemmsmith._backends import invariant
from gemmsmith._epilogue.builder import leaves, mapped
from gemmsmith._epilogue.decompose import Decomposed
from gemmsmith._ir import HALF_DTYPES, Node, Number, Program, Ref, held
from gemmsmith._torch import no_autocast, schema

# These only move elements, so a large 16-bit table need not be widened first.
_MOVES = {"index", "index_select", "embedding", "gather", "clone", "detach", "_to_copy"}
# These depend on how their arguments are stored.
_ON_BITS = {"view", "nextafter"}
_ON_STRIDES = {"view", "view_as_complex", "as_strided"}
_PRODUCTS = {getattr(torch.ops.aten, name).default for name in ("mm", "bmm", "mv", "dot", "addmm", "addmv", "baddbmm")}
_SATURATING = (torch.float8_e4m3fn,)


def product(a: Tensor, b: Tensor, batch_invariant: bool = False) -> Tensor:
    """`a @ b` as it is held: unrounded fp32 for 16-bit operands, and exact int32 for int8."""
    with no_autocast():
        if a.dtype == torch.int8:
            # float64 holds every sum exactly. Going through int64 makes an overflow wrap, as in a kernel.
            return torch.matmul(a.double(), b.double()).long().int()
        if batch_invariant and a.numel() and b.numel():
            widen = a.is_cpu and a.dtype in HALF_DTYPES  # once, rather than for each block
            return invariant.product(a.float() if widen else a, b.float() if widen else b, product)
        if a.dtype not in HALF_DTYPES:
            return torch.matmul(a, b)
        with_gradient = torch.is_grad_enabled() and (a.requires_grad or b.requires_grad)
        if not a.is_cuda or with_gradient or a.numel() == 0 or b.numel() == 0:
            return torch.matmul(a.float(), b.float())
        if b.ndim == 2:
            return torch.mm(a.flatten(0, -2), b, out_dtype=torch.float32).view(*a.shape[:-1], b.shape[-1])
        batch = torch.broadcast_tensors(a[..., 0, 0], b[..., 0, 0])[0].shape
        a, b = (x.expand(*batch, -1, -1).flatten(0, -3) for x in (a, b))
        return torch.bmm(a, b, out_dtype=torch.float32).view(*batch, a.shape[-2], b.shape[-1])


def evaluate(
    program: Program,
    nodes: Iterable[int],
    values: dict[int, Any],
    inputs: Sequence[Tensor],
    numbers: Sequence[bool | int | float],
    device: torch.device,
    keep: Collection[int] = (),
    batch_invariant: bool = False,
) -> None:
    """Computes `nodes`, in order, into `values`, which holds whatever else they read but inputs.

    A 16-bit value is in its own dtype if that holds it exactly, and otherwise in fp32. A value is dropped after its
    last use, unless it is an output, is in `keep`, or is read by a node that is not listed.
    """
    if not (order := list(nodes)):
        return
    last_use = {source: position for position in order for source in program.nodes[position].refs()}
    listed, kept = set(order), {*keep, *program.outputs}
    for position, node in enumerate(program.nodes):
        if position not in listed:
            kept.update(node.refs())
    with no_autocast():
        for position in order:
            node = program.nodes[position]
            sources = set(node.refs())
            for source in (*sources, position):
                if source not in values and program.nodes[source].kind == "input":
                    values[source] = on_device(inputs[program.nodes[source].args[0]], device)
            if node.kind == "op" and batch_invariant and (apart := invariant.taken_apart(program, position)):
                values[position] = _in_parts(*apart, values, numbers, device)
            elif node.kind == "op":
                values[position] = _op(program, node, values, numbers, device, batch_invariant)
            elif node.kind == "reduce":
                values[position] = _reduce(node, values, batch_invariant)
            elif node.kind == "iota":
                values[position] = torch.arange(math.prod(node.shape), device=device).view(node.shape)
            elif node.kind not in ("acc", "input"):
                values[position] = _structural(program, node, values)
            for source in sources - kept:
                if last_use[source] == position:
                    del values[source]


def on_device(tensor: Tensor, device: torch.device) -> Tensor:
    """An input where the program runs. One that comes from the CPU does not make the host wait."""
    if tensor.device == device:
        return tensor
    if tensor.is_cpu and tensor.ndim == 0 and not tensor.requires_grad:
        return torch.full((), tensor.item(), dtype=tensor.dtype, device=device)
    # Pageable memory has been read by the time the call returns; pinned memory could still be changed under the copy.
    return tensor.to(device, non_blocking=tensor.is_cpu and not tensor.is_pinned())


def convert(x: Tensor, dtype: torch.dtype) -> Tensor:
    """`x.to(dtype)`, except that e4m3 saturates in every release of PyTorch."""
    if dtype in _SATURATING and x.dtype != dtype:
        x = x.to(torch.float64 if x.dtype == torch.float64 else torch.float32, copy=True)
        # Out of autograd's sight, because a cast passes its gradient on unchanged.
        x.detach().clamp_(torch.finfo(dtype).min, torch.finfo(dtype).max)
    return x.to(dtype)


def _widened(x: Tensor) -> Tensor:
    return x.float() if x.dtype in HALF_DTYPES else x


def _structural(program: Program, node: Node, values: dict[int, Any]) -> Tensor:
    assert node.dtype is not None
    if node.kind == "cat":
        parts = [values[part.node] for part in node.args[0]]
        return torch.cat(parts, node.args[1])  # promotes to fp32 if any part is unrounded
    source = node.args[0].node
    if node.kind == "item":
        return _conformed(leaves(values[source])[node.args[1]], node.dtype)
    x: Tensor = values[source]
    match node.kind:
        case "reshape":
            return x.reshape(node.shape)
        case "permute":
            return x.permute(node.args[1])
        case "expand":
            return _widened(x).expand(node.shape)
        case "slice":
            _, dim, start, step = node.args
            return x[(*[slice(None)] * dim, slice(start, start + node.shape[dim] * step, step))]
        case "cast":
            return convert(x, node.dtype if node.args[1] else held(node.dtype))
    return x.to(program.nodes[source].dtype).view(node.dtype)


def _in_parts(
    parts: Decomposed,
    sources: Sequence[int],
    items: Sequence[int],
    values: dict[int, Any],
    numbers: Sequence[Any],
    device: torch.device,
) -> Any:
    """The result of the op that `parts` was made from."""
    program, found = parts.program, dict[int, Any]()
    inputs, order = [values[i] for i in sources], range(1, len(program.nodes))
    evaluate(program, order, found, inputs, (*numbers, *parts.numbers), device, batch_invariant=True)
    if not items:
        return found[program.outputs[0]]
    results = {item: found[output] for item, output in zip(items, program.outputs, strict=True)}
    return [results.get(item) for item in range(max(items) + 1)]


def _reduce(node: Node, values: dict[int, Any], batch_invariant: bool) -> Tensor:
    source, reducer, dims, *ids = node.args
    x: Tensor = values[source.node]
    if reducer == "pick":
        return x.gather(dims[0], values[ids[0].node])
    x = _widened(x)
    as_tree = batch_invariant and reducer in invariant.ORDERED and x.is_floating_point() and x.numel()
    if as_tree or reducer in ("prod", "argmax", "argmin"):  # these take one dimension
        x, dims = x.movedim(dims, tuple(range(-len(dims), 0))).flatten(-len(dims)), -1
    if as_tree:
        return invariant.reduce(x, reducer).reshape(node.shape)
    options = {"dtype": x.dtype} if reducer in ("sum", "prod") else {}
    result: Tensor = getattr(torch, reducer)(x, dims, **options)
    return result.reshape(node.shape)


def _op(
    program: Program,
    node: Node,
    values: dict[int, Any],
    numbers: Sequence[Any],
    device: torch.device,
    batch_invariant: bool,
) -> Any:
    described = schema(node.op)
    name = described.name if described.is_aten else ""
    nominal = not described.is_aten or name in _ON_BITS

    def fetch(argument: Any) -> Any:
        if isinstance(argument, Number):
            return numbers[argument.slot]
        if isinstance(argument, torch.dtype):
            return argument if nominal else held(argument)
        if not isinstance(argument, Ref):
            return argument
        x = values[argument.node]
        if nominal:
            x = x.to(program.nodes[argument.node].dtype)
        elif name not in _MOVES or x.requires_grad:
            x = _widened(x)
        if name == "view_as_real":
            return x.resolve_conj()
        return x.clone(memory_format=torch.contiguous_format) if name in _ON_STRIDES else x

    kwargs = {key: mapped(fetch, value) for key, value in node.kwargs}
    if described.is_factory:
        kwargs.setdefault("device", device)
        if node.dtype is not None and name not in _MOVES:
            kwargs["dtype"] = held(node.dtype)
    args = mapped(fetch, node.args)
    if batch_invariant and node.dtype is not None and node.dtype.is_floating_point and 0 not in node.shape:
        result = _invariant_op(node, name, args, kwargs)
    else:
        result = node.op(*args, **kwargs)
    return result if node.dtype is None else _conformed(result, node.dtype)


def _invariant_op(node: Node, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if name in invariant.SCANS and node.shape:
        return invariant.scan(args[0].to(kwargs.get("dtype") or args[0].dtype), name, args[1])
    if node.op in _PRODUCTS:
        a, b = args[-2:]
        result = product(a if a.ndim > 1 else a[None], b if b.ndim > 1 else b[:, None], True).view(node.shape)
        if len(args) == 2:
            return result
        alpha, beta = kwargs.get("alpha", 1), kwargs.get("beta", 1)
        return result * alpha + args[0] * beta if beta else result * alpha
    if invariant.depends_on_place(node.op, plain=len(args) <= 2 and not kwargs):
        return invariant.pointwise(functools.partial(node.op, **kwargs), args, node.shape)
    return node.op(*args, **kwargs)


def _conformed(x: Tensor, dtype: torch.dtype) -> Tensor:
    """The default dtype, which integer division gives, may have changed since the trace."""
    return x if x.dtype in (dtype, held(dtype)) else x.to(held(dtype))
