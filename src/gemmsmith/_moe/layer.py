"""A layer's forward and backward. Between them it keeps the first product's result, z, and how the rows were sorted."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gemmsmith._autograd import backward_settings, refuse_transforms
from gemmsmith._bounded import Bounded
from gemmsmith._call import settings_of
from gemmsmith._formats import Format
from gemmsmith._moe import programs
from gemmsmith._moe.arguments import COUNT, Tensors
from gemmsmith._moe.engine import Engine, Step
from gemmsmith._moe.routing import Combine, Gather, Routing, dense
from gemmsmith._problem import ALIGNMENT
from gemmsmith._product_gradients import Multiply, Operand, group_sums
from gemmsmith._quantized.tensor import QuantizedTensor
from gemmsmith._request import Options
from gemmsmith._torch import no_autocast

MAX_BACKWARDS = 16  # layouts of the saved tensors, which a hook may have changed


def keeps_hidden(format: Format | None, trained: Sequence[Any]) -> bool:
    """Whether a backward reads quantized hidden rows. `trained` has an entry for each of the first five `Tensors`."""
    _, _, weights, _, w_out, *_ = trained
    return format is not None and bool(weights or w_out)


class Layer:
    """For tensors laid out as these are. It keeps none of them alive.

    Its methods take the fields of `Tensors`, and then the activation's captures.
    """

    def __init__(self, engine: Engine, tensors: Tensors, activation: programs.Activation, options: Options) -> None:
        x, ids, weights, w_in, w_out, _, _ = tensors
        self.engine, self.activation, self.settings = engine, activation, settings_of(options)
        self.trains, self.dtype, self.widths = activation.joint is not None, x.dtype, (x.shape[1], w_out.shape[1])
        self.wanted = [None if t is None or not t.requires_grad else Operand.of(t) for t in tensors]
        self.format = activation.format
        self.keeps_hidden = self.trains and keeps_hidden(self.format, self.wanted)
        self.routing = Routing(engine, self.settings, ids, x.dtype)
        self.sort = self.routing.sort(len(w_in))
        self.first = Step(engine, "First product", activation.first, self.settings, warns=True)
        self.second = Step(engine, "Second product", programs.second(tensors), self.settings)
        self.result = weights.dtype, options.out_dtype or x.dtype
        self.folded: Bounded[Step] = Bounded(MAX_BACKWARDS)

    def __call__(self, tensors: Sequence[Any], *_: Any) -> Tensor:
        result: Tensor = _Trained.apply(self, *tensors) if self.trains else self.forward(tensors)[0]
        return result

    def forward(self, tensors: Sequence[Any]) -> list[Tensor]:
        """The result, and then what the backward takes as `kept`."""
        x, ids, weights, w_in, w_out, bias_in, bias_out, *captured = tensors
        offsets, _, tokens, places = routed = self.sort(ids.contiguous())
        inputs = (offsets, *captured) if bias_in is None else (offsets, bias_in, *captured)
        x = x if self.format is None else self.engine.quantized("Quantizing x", x, self.format)
        hidden, *z = self.activation.container(self.first((x, w_in.mT, offsets, tokens), inputs))
        if self.format is not None and not isinstance(hidden, QuantizedTensor):
            hidden = self.engine.quantized("Quantizing the hidden rows", hidden, self.format)
        (rows,) = self.second((hidden, w_out.mT, offsets), () if bias_out is None else (offsets, bias_out))
        if self.keeps_hidden:
            z.insert(0, hidden.dequantize())
        del hidden
        return [self.combine(rows, places, weights.contiguous()), *z, *routed]

    def backward(self, tensors: Sequence[Any], kept: Sequence[Tensor], seed: Tensor) -> list[Tensor | None]:
        """The gradient of each field of `Tensors`. Each large value is dropped as soon as it has been read."""
        x, ids, weights, w_in, w_out, bias_in, bias_out, *captured = tensors
        wants_x, _, wants_weights, wants_in, wants_out, wants_bias_in, wants_bias_out = self.wanted
        saved, (offsets, order, tokens, places) = kept[:-4], (t.contiguous() for t in kept[-4:])
        product, seed, flat_weights = self.engine.multiplier, dense(seed, self.dtype), weights.contiguous().view(-1)
        d_x = d_weights = d_in = d_out = d_bias_in = d_bias_out = None

        # A product of ragged depth cannot gather, and the other is faster where it need not.
        d_rows = self.gather_seed(seed, tokens) if wants_out or wants_bias_out else None
        operands = (seed, w_out, offsets, tokens) if d_rows is None else (d_rows, w_out, offsets)
        d_z, hidden, sums = self._fold(operands, (flat_weights, order, *saved, *captured))
        if d_rows is not None and wants_out:
            d_out = _weight_gradient(d_rows, hidden, offsets, wants_out, product("The gradient of w_out"))
        if d_rows is not None and wants_bias_out:
            row = flat_weights.index_select(0, order).to(self.dtype)[None]
            d_bias_out = product("The gradient of bias_out")(row, d_rows, offsets, out_dtype=bias_out.dtype)[:, 0]
        del d_rows, operands, hidden

        if wants_weights:
            found = sums[places]
            if bias_out is not None and len(bias_out):
                multiply = product("The part of bias_out in the gradient of expert_weights")
                by_expert = multiply(seed, bias_out.to(self.dtype).mT, out_dtype=torch.float32)
                found += by_expert.gather(1, ids.clamp(0, len(bias_out) - 1).long())
            d_weights = found.masked_fill_(places < 0, 0).to(weights.dtype)
        if wants_bias_in:
            d_bias_in = group_sums(d_z, offsets, bias_in.dtype, product("The gradient of bias_in"))
        if wants_in:
            x = x if self.format is None else self.engine.quantized("Quantizing x again", x, self.format).dequantize()
            d_in = _weight_gradient(d_z, self.gather_x(x, tokens), offsets, wants_in, product("The gradient of w_in"))
        if wants_x:
            d_x = self.combine_gradient(product("The gradient of the rows of x")(d_z, w_in, offsets), places, None)
        return [d_x, None, d_weights, d_in, d_out, d_bias_in, d_bias_out]

    def _fold(self, operands: Sequence[Tensor], inputs: Sequence[Tensor]) -> list[Any]:
        """The results of `programs.folded`, with None for those that nobody wants."""
        x, _, weights, w_in, w_out, bias_in, _ = self.wanted
        wanted = [bool(x or w_in or bias_in), bool(w_out), bool(weights)]
        if not any(wanted):
            return [None] * len(wanted)
        key = tuple([(t.stride(), t.data_ptr() % ALIGNMENT) for t in (*operands, *inputs)])
        if (step := self.folded.get(key)) is None:
            traced = programs.folded(self.activation, inputs[0].dtype, wanted, self.keeps_hidden)
            step = Step(self.engine, "The activation's backward", traced, backward_settings(self.settings))
            self.folded.remember(key, step)
        results = iter(step(operands, inputs))
        return [next(results) if is_wanted else None for is_wanted in wanted]

    @functools.cached_property
    def combine(self) -> Combine:
        return self.routing.combine("Weighted sum", self.widths[1], *self.result)

    @functools.cached_property
    def gather_seed(self) -> Gather:
        return self.routing.gather("Rows of the result's gradient", self.widths[1])

    @functools.cached_property
    def gather_x(self) -> Gather:
        return self.routing.gather("Rows of x", self.widths[0])

    @functools.cached_property
    def combine_gradient(self) -> Combine:
        return self.routing.combine("The gradient of x", self.widths[0], None, self.dtype)


def _weight_gradient(d_rows: Tensor, rows: Tensor, offsets: Tensor, like: Operand, multiply: Multiply) -> Tensor:
    return multiply(rows.mT, d_rows, offsets).mT if like.column_major else multiply(d_rows.mT, rows, offsets)


class _Trained(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layer: Layer, *tensors: Tensor | None) -> Tensor:
        result, *kept = layer.forward(tensors)
        ctx.layer, ctx.count = layer, len(tensors)
        ctx.save_for_backward(*tensors, *kept)
        return result.detach()  # autograd forbids writes to a result that is a view

    @staticmethod
    def backward(ctx: Any, seed: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise NotImplementedError(
                "moe has no second derivative, so its backward cannot run with create_graph=True."
            )
        refuse_transforms([seed])
        saved = ctx.saved_tensors
        with no_autocast():
            gradients = ctx.layer.backward(saved[: ctx.count], saved[ctx.count :], seed)
        return None, *gradients, *[None] * (ctx.count - COUNT)
