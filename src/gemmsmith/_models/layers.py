"""Puts quantized weights into a model's layers, and has those run our products.

A layer stays the same object, with its hooks and attributes. Its class becomes a subclass of what it was, so peft and
transformers still know it. Weights are given and returned as `[.., N, K]`, whichever way the layer holds them.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gemmsmith._formats import FLOATS, Format, as_format
from gemmsmith._moe.entry import moe
from gemmsmith._products import linear, matmul
from gemmsmith._quantized.entry import quantize
from gemmsmith._quantized.tensor import QuantizedTensor
from gemmsmith._torch import is_held


class Activations(NamedTuple):
    """How a layer quantizes its input. With no `scale`, scales are found at each call. See `gemmsmith.quantize`."""

    format: Format | str
    scale: Tensor | None = None
    zero_point: Tensor | None = None


class Layer(nn.Module):
    """Comes before the layer's own class."""

    bases: tuple[type[Layer], type[nn.Module]]
    activations: Format | None = None

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickle cannot find the class by its name."""
        return _blank, self.bases, self.__getstate__()

    def __repr__(self) -> str:
        """Conv1D has one of its own."""
        return nn.Module.__repr__(self)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """PyTorch moves a tensor subclass by a swap, which fails while an earlier output's graph holds the weight."""
        for name, weight in self._parameters.items():
            if isinstance(weight, QuantizedTensor) and not weight.requires_grad and is_held(weight):
                self._parameters[name] = nn.Parameter(weight, requires_grad=False)
        return super()._apply(fn, recurse)

    def extra_repr(self) -> str:
        weights = list(weights_of(self).values())
        notes = [super().extra_repr() or ", ".join(str(list(weight.shape)) for weight in weights)]
        formats = (weight.format if isinstance(weight, QuantizedTensor) else weight.dtype for weight in weights)
        notes.append(f"weights={' and '.join(dict.fromkeys(map(str, formats)))}")
        if (given := activations_of(self)) is not None:
            notes.append(f"activations={given.format}{'' if given.scale is None else ' (static)'}")
        return ", ".join(notes)


class Dense(Layer):
    weight: Tensor
    bias: Tensor | None
    input_scale: Tensor | None
    input_zero_point: Tensor | None

    def _input(self, x: Tensor) -> Tensor:
        """A scale that rows share spans all the tokens of a batch."""
        if self.activations is None:
            return x
        rows = x.reshape(-1, x.shape[-1])
        return quantize(rows, self.activations, scale=self.input_scale, zero_point=self.input_zero_point)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """A cast of the model rounds no scale."""
        scale = self.input_scale
        super()._apply(fn, recurse)
        if scale is not None and self.input_scale is not None and self.input_scale.dtype != scale.dtype:
            self.input_scale = scale.to(self.input_scale.device)
        return self


class Linear(Dense):
    def forward(self, input: Tensor) -> Any:
        if self.activations is None:
            return linear(input, self.weight, bias=self.bias)
        return linear(self._input(input), self.weight, bias=self.bias).view(*input.shape[:-1], self.weight.shape[0])


class Conv1D(Dense):
    def forward(self, x: Tensor) -> Any:
        if self.activations is None:
            return matmul(x, self.weight, bias=self.bias)
        return matmul(self._input(x), self.weight, bias=self.bias).view(*x.shape[:-1], self.weight.shape[1])


class OwnForward(Dense):
    """A subclass of a linear layer that computes something of its own. PyTorch's products in it run our kernels."""

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        return super().forward(x if self.activations is None else self._input(x).view(x.shape), *args, **kwargs)


class Experts(Layer):
    def forward(self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        w_in, w_out = self.gate_up_proj if self.has_gate else self.up_proj, self.down_proj
        if self.is_transposed:
            w_in, w_out = w_in.mT, w_out.mT
        bias_in = bias_out = None
        if self.has_bias:
            bias_in, bias_out = self.gate_up_proj_bias if self.has_gate else self.up_proj_bias, self.down_proj_bias
        activation = self._apply_gate if self.has_gate else self.act_fn
        given = hidden_states, top_k_index, top_k_weights, w_in, w_out, activation, bias_in, bias_out
        return moe(*given, activations=self.activations)


class Llama4Experts(Layer):
    """Its input holds every token once for each expert, as zeros where the router did not choose that one."""

    def forward(self: Any, hidden_states: Tensor) -> Tensor:
        rows = hidden_states.reshape(self.num_experts, -1, self.hidden_size)
        experts = torch.arange(self.num_experts, device=rows.device)[:, None]
        ids = torch.where(rows.any(-1), experts, -1).view(-1, 1)
        given = rows.flatten(0, 1), ids, rows.new_ones(ids.shape), self.gate_up_proj.mT, self.down_proj.mT
        return moe(*given, self._gate, activations=self.activations)

    def _gate(self: Any, acc: Tensor) -> Any:
        gate, up = acc.chunk(2, dim=-1)
        return self.act_fn(gate) * up


def is_conv1d(module: nn.Module) -> bool:
    """GPT-2's linear layer, whose weight is `[K, N]`. No model holds one before transformers is imported."""
    return isinstance(module, getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", ()))


def is_dense(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or is_conv1d(module)


def is_llama4_experts(module: nn.Module) -> bool:
    modeling = sys.modules.get("transformers.models.llama4.modeling_llama4")
    return isinstance(module, getattr(modeling, "Llama4TextExperts", ()))


def is_experts(module: nn.Module) -> bool:
    """Whether it holds stacked experts behind transformers' interface for them, or as Llama 4 does."""
    interface = "has_gate", "has_bias", "is_transposed", "down_proj"
    return all(hasattr(module, name) for name in interface) or is_llama4_experts(module)


def fits_moe(module: nn.Module) -> bool:
    return is_experts(module) and not getattr(module, "has_post_expert_norm", False)


def is_transposed(module: Any) -> bool:
    """Whether it holds its weights as `[.., K, N]`."""
    return getattr(module, "is_transposed", True) if is_experts(module) else is_conv1d(module)


def weight_names(module: nn.Module) -> list[str]:
    """A dense layer's one, or the two of stacked experts. Empty for any other module."""
    if is_experts(module):
        return ["gate_up_proj" if getattr(module, "has_gate", True) else "up_proj", "down_proj"]
    return ["weight"] * is_dense(module)


def weights_of(module: nn.Module) -> dict[str, Tensor]:
    held = {name: getattr(module, name) for name in weight_names(module)}
    return {name: weight.mT if is_transposed(module) else weight for name, weight in held.items()}


def activations_of(module: nn.Module) -> Activations | None:
    if not isinstance(module, Layer) or module.activations is None:
        return None
    static = (module.input_scale, module.input_zero_point) if isinstance(module, Dense) else ()
    return Activations(module.activations, *static)


def set_dense(model: nn.Module, name: str, weight: Tensor, activations: Activations | None = None) -> None:
    """Gives the Linear or Conv1D of this name a frozen weight `[N, K]`. The layer may be on the meta device."""
    module: Any = model.get_submodule(name)
    if not is_dense(module):
        raise ValueError(f"{name} is a {type(module).__name__}, not a linear layer.")
    _set_weights(module, name, weight)
    if not isinstance(module, Layer):
        owner = next(cls for cls in type(module).__mro__ if "forward" in vars(cls))
        is_stock = owner is nn.Linear or owner.__module__ == "transformers.pytorch_utils"
        _become(module, OwnForward if not is_stock else Conv1D if is_conv1d(module) else Linear)
    format, scale, zero_point = activations or (None, None, None)
    module.activations = None if format is None else as_format(format, "activations")
    module.register_buffer("input_scale", None if scale is None else scale.to(weight.device, torch.float32))
    module.register_buffer("input_zero_point", None if zero_point is None else zero_point.to(weight.device))


def set_experts(
    model: nn.Module, name: str, w_in: Tensor, w_out: Tensor, activations: Format | str | None = None
) -> None:
    """Gives stacked experts frozen weights `[E, 2I, H]` and `[E, H, I]`, with rows in the module's own order.

    `moe` finds the scales of activations at each call, so it takes no static ones.
    """
    module: Any = model.get_submodule(name)
    if not fits_moe(module):
        raise ValueError(f"{name} is a {type(module).__name__}, not stacked experts that gemmsmith.moe can run.")
    _set_weights(module, name, w_in, w_out)
    _route(module)
    module.activations = None if activations is None else as_format(activations, "activations")


def route_experts(model: nn.Module) -> None:
    """Has all stacked experts run through `moe`, with the weights that they have."""
    for module in model.modules():
        if fits_moe(module) and all(weight.dtype in FLOATS for weight in weights_of(module).values()):
            _route(module)


def _route(module: nn.Module) -> None:
    _become(module, Llama4Experts if is_llama4_experts(module) else Experts)


def _set_weights(module: nn.Module, name: str, *weights: Tensor) -> None:
    old = weights_of(module)
    for (attribute, before), weight in zip(old.items(), weights, strict=True):
        if weight.shape != before.shape:
            raise ValueError(f"{name}.{attribute} is {list(before.shape)}, and was given {list(weight.shape)}.")
    for attribute, weight in zip(old, weights, strict=True):
        setattr(module, attribute, nn.Parameter(weight.mT if is_transposed(module) else weight, requires_grad=False))


def _become(module: Any, kind: Any) -> None:
    """accelerate, which serves `device_map`, keeps the class's `forward` on the layer, so that is replaced too."""
    if not isinstance(module, Layer):
        stock = MethodType(type(module).forward, module)
        module.__class__ = _subclass(kind, module.__class__)
        kept = [name for name, value in vars(module).items() if isinstance(value, MethodType) and value == stock]
        vars(module).update(dict.fromkeys(kept, MethodType(type(module).forward, module)))


@functools.cache
def _subclass(kind: type[Layer], original: type[nn.Module]) -> type[Layer]:
    prefix = "Quantized" if issubclass(kind, Dense) else "Fused"
    return type(prefix + original.__name__, (kind, original), {"bases": (kind, original), "__module__": __name__})


def _blank(kind: Any, original: Any) -> Layer:
    return object.__new__(_subclass(kind, original))
