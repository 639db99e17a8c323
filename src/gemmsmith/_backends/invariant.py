"""PyTorch's arithmetic, arranged so that a row has the same bits whatever other rows there are, and wherever it lies.

PyTorch picks an algorithm by a tensor's size, its alignment and the number of threads. Here it is given either blocks
of one size, or ops that IEEE 754 leaves no choice in.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from gemmsmith._epilogue.builder import mapped
from gemmsmith._epilogue.decompose import Decomposed, decompose
from gemmsmith._epilogue.shapes import is_pointwise
from gemmsmith._ir import Node, Program, Ref
from gemmsmith._problem import broadcast
from gemmsmith._torch import Op, schema

BLOCK_ROWS = 64
CPU_DEPTH = 256  # the CPU's BLAS shares a longer sum among its threads, and not alike for every row
LINE_BYTES = 256  # no BLAS tells apart alignments beyond this
CPU_ELEMENTS = 16384  # the most that a pointwise op leaves to one thread
CPU_VECTORS = 128  # elements; those past the last whole vector would go through other code, which rounds otherwise

ORDERED = ("sum", "prod", "logsumexp")  # the reducers whose result depends on the order of their terms
SCANS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {"cumsum": torch.add, "cumprod": torch.mul}
_ROUNDED_ONCE = ("add", "sub", "rsub", "mul", "div", "neg", "abs", "relu", "clone")

Multiply = Callable[[Tensor, Tensor], Tensor]


def product(a: Tensor, b: Tensor, multiply: Multiply) -> Tensor:
    """`a @ b` for operands that are not empty, where `multiply` takes two matrices."""
    batch = broadcast(a.shape[:-2], b.shape[:-2])
    assert batch is not None
    a, b = a.expand(*batch, -1, -1), b.expand(*batch, -1, -1)
    if any(b.stride()[:-2]):
        parts = [_in_blocks(a[at], b[at], multiply) for at in itertools.product(*map(range, batch))]
    else:
        parts = [_in_blocks(a.flatten(0, -2), b[(0,) * len(batch)], multiply)]
    return torch.cat(parts).view(*a.shape[:-1], b.shape[-1])


def _in_blocks(a: Tensor, b: Tensor, multiply: Multiply) -> Tensor:
    (rows, depth), step = a.shape, CPU_DEPTH if a.is_cpu else a.shape[1]
    pitch = depth + -depth % (LINE_BYTES // a.itemsize)
    padded = a.new_zeros(rows + -rows % BLOCK_ROWS, pitch)[:, :depth]
    padded[:rows] = a
    # One matrix of a batch may be aligned where the next is not.
    weight = b.mT.clone() if b.storage_offset() * b.itemsize % LINE_BYTES else b.mT
    # Transposed, a block's rows fill the lanes of whole vectors. The other way round, the CPU's BLAS leaves some of
    # them to an edge case, which sums in another order.
    blocks = [
        functools.reduce(torch.add, map(multiply, weight.split(step, 1), block.mT.split(step))).mT
        for block in padded.split(BLOCK_ROWS)
    ]
    return torch.cat(blocks)[:rows].contiguous()


def reduce(x: Tensor, reducer: str) -> Tensor:
    """One of `ORDERED` over the last axis, as a tree whose shape only that axis decides."""
    if reducer == "logsumexp":
        peak = x.detach().amax(-1, keepdim=True).nan_to_num(0.0, 0.0, 0.0)
        total = reduce(pointwise(torch.exp, (x - peak,), x.shape), "sum")
        return pointwise(torch.log, (total,), total.shape) + peak
    combine = torch.add if reducer == "sum" else torch.mul
    while (count := x.shape[-1]) > 1:
        half = count // 2
        joined = combine(x[..., :half], x[..., half : 2 * half])
        x = torch.cat([joined, x[..., -1:]], -1) if count % 2 else joined
    return x.clone()


def scan(x: Tensor, name: str, dim: int) -> Tensor:
    """One of `SCANS`, by doubling the distance that each element has covered."""
    x, reach = x.movedim(dim, -1).clone(), 1
    while reach < x.shape[-1]:
        x = torch.cat([x[..., :reach], SCANS[name](x[..., reach:], x[..., :-reach])], -1)
        reach *= 2
    return x.movedim(-1, dim)


def depends_on_place(op: Op, plain: bool) -> bool:
    """Whether this is a pointwise op that the CPU may round one way in a vector and another way outside it.

    `plain` says that it was given two arguments at most, so no `alpha` and no rounding mode.
    """
    described = schema(op)
    if described.name in _ROUNDED_ONCE and plain:
        return False
    return (is_pointwise(op) and not described.is_random) or described.name == "log_sigmoid_backward"


def pointwise(function: Callable[..., Tensor], args: Sequence[Any], shape: Sequence[int]) -> Tensor:
    """`function(*args)`, which has `shape` and is not empty. The CPU computes all of it in whole vectors."""

    def is_spread(argument: Any) -> bool:
        return isinstance(argument, Tensor) and (argument.ndim > 0 or not shape)  # a 0-d tensor promotes as a number

    def pieces(tensor: Tensor) -> Sequence[Tensor]:
        flat = tensor.expand(shape).flatten()
        return torch.split(torch.cat([flat, flat[-1:].expand(-count % CPU_VECTORS)]), CPU_ELEMENTS)

    if not any(is_spread(argument) and argument.is_cpu for argument in args):
        return function(*args)
    count = torch.Size(shape).numel()
    columns = [pieces(argument) if is_spread(argument) else itertools.repeat(argument) for argument in args]
    return torch.cat([function(*some) for some in zip(*columns, strict=False)])[:count].view(shape)


def taken_apart(program: Program, position: int) -> tuple[Decomposed, list[int], list[int]] | None:
    """An op that hides an `ORDERED` reduction, such as softmax, as a program that shows it.

    Also returns the nodes that are that program's inputs, and which of the op's results its outputs are.
    """
    node = program.nodes[position]
    sources = list(dict.fromkeys(node.refs()))
    inputs = [Node("input", (slot,), program.nodes[i].shape, program.nodes[i].dtype) for slot, i in enumerate(sources)]
    args, kwargs = mapped(
        lambda given: Ref(1 + sources.index(given.node)) if isinstance(given, Ref) else given, (node.args, node.kwargs)
    )
    nodes = [program.nodes[0], *inputs, replace(node, args=args, kwargs=kwargs)]
    items = [other for other in program.nodes if other.kind == "item" and other.args[0].node == position]
    op = Ref(len(nodes) - 1)
    nodes += [replace(item, args=(op, item.args[1])) for item in items]
    parts = _decomposed(Program(tuple(nodes), tuple(range(op.node + bool(items), len(nodes)))))
    if not any(one.kind == "reduce" and one.args[1] in ORDERED for one in parts.program.nodes):
        return None
    return parts, sources, [item.args[1] for item in items]


_decomposed = functools.lru_cache(maxsize=256)(decompose)
