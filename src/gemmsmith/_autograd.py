"""Calls that need gradients. Their products are ours, forward and backward, and their epilogues run in PyTorch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gemmsmith._ir import Trace, held
from gemmsmith._request import Request
from gemmsmith._run import finish
from gemmsmith._torch import no_autocast

Multiply = Callable[[Tensor, Tensor, torch.dtype], Tensor]


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, dtype: torch.dtype, multiply: Multiply, backward: Multiply) -> Tensor:
        ctx.save_for_backward(a if ctx.needs_input_grad[1] else None, b if ctx.needs_input_grad[0] else None)
        ctx.shapes, ctx.dtype, ctx.multiply = (a.shape, b.shape), a.dtype, backward
        return multiply(a, b, dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        a, b = ctx.saved_tensors
        grad = grad.to(ctx.dtype)

        def summed(left: Tensor, right: Tensor, shape: torch.Size) -> Tensor:
            if left.shape[:-2] == right.shape[:-2] and len(shape) == 2 < left.ndim:  # one sum over the whole batch
                left, right = left.mT.flatten(0, -2).T, right.flatten(0, -2)
            whole = (
                shape[:-2] == max(left.shape[:-2], right.shape[:-2], key=len)
                and shape[:-2] == grad.shape[: len(shape) - 2]
            )
            product: Tensor = ctx.multiply(left, right, ctx.dtype if whole else torch.float32)
            return product.sum_to_size(shape).to(ctx.dtype)

        with no_autocast():
            grad_a = None if b is None else summed(grad, b.mT, ctx.shapes[0])
            grad_b = None if a is None else summed(a.mT, grad, ctx.shapes[1])
        return grad_a, grad_b, None, None, None


class _Substitute(torch.autograd.Function):
    """Has the value of one tensor and the gradient of another."""

    @staticmethod
    def forward(ctx: Any, graph: Tensor, value: Tensor) -> Tensor:
        return value.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


def product(request: Request, dtype: torch.dtype, forward: Multiply, backward: Multiply) -> Tensor:
    result: Tensor = _Product.apply(*request.operands, dtype, forward, backward)
    return result.reshape(request.shape)


def differentiable(request: Request, found: Trace, forward: Multiply, backward: Multiply) -> Sequence[Tensor]:
    program, device = found.program, request.device
    acc = product(request, held(request.dtype) if len(program.nodes) > 1 else request.dtype, forward, backward)
    with torch.set_grad_enabled(not found.own_gradient):
        values = finish(program, range(1, len(program.nodes)), {0: acc}, found.inputs, found.numbers, device)
    if not found.own_gradient:
        return values
    # The program does not hold the user's own backward, so the function itself builds the graph.
    assert request.epilogue is not None
    graphs = request.epilogue(
        (acc if request.bias is None else acc + request.bias).to(request.dtype, copy=True), *request.args
    )
    graphs = [graphs] if isinstance(graphs, Tensor) else graphs
    if any(node.op and torch.Tag.nondeterministic_seeded in node.op.tags for node in program.nodes):
        return graphs  # the two runs drew different numbers
    return [_Substitute.apply(graph, value.detach()) for graph, value in zip(graphs, values, strict=True)]
