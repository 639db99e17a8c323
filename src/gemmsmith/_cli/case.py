"""One product as the command line describes it, and the tensors and calls that it stands for."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import gemmsmith as gs
from gemmsmith._cli.epilogues import BUILT_IN, Epilogue
from gemmsmith._cli.errors import UsageError

DTYPES = {
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "fp32": torch.float32,
    "int32": torch.int32,
    "int64": torch.int64,
    "bool": torch.bool,
}


@dataclass(frozen=True)
class Shape:
    m: int
    n: int
    k: int
    batch: tuple[int, ...] = ()  # empty, or one size

    def __str__(self) -> str:
        return "x".join(map(str, (*self.batch, self.m, self.n, self.k)))

    @property
    def flops(self) -> int:
        return 2 * math.prod((*self.batch, self.m, self.n, self.k))


class Inputs(NamedTuple):
    x: Tensor  # [M, K], or [B, M, K]
    weight: Tensor  # [N, K], or [B, N, K]
    bias: Tensor | None
    args: tuple[Tensor, ...]
    quantized: tuple[Tensor, ...] = ()  # what gemmsmith gets in place of x and the weight, which have their values

    @property
    def tensors(self) -> list[Tensor]:
        return [tensor for tensor in (self.x, self.weight, self.bias, *self.args) if tensor is not None]

    @property
    def floats(self) -> list[Tensor]:
        """Those that get gradients."""
        return [tensor for tensor in self.tensors if tensor.is_floating_point()]

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in (*(self.quantized or self[:2]), *self.tensors[2:]))

    def with_floats(self, change: Callable[[Tensor], Tensor]) -> "Inputs":
        args = tuple(change(arg) if arg.is_floating_point() else arg for arg in self.args)
        return Inputs(change(self.x), change(self.weight), None if self.bias is None else change(self.bias), args)


Call = Callable[[Inputs], Any]


@dataclass(frozen=True)
class Case:
    shape: Shape
    epilogue: Epilogue
    bias: bool = False
    dtype: str = "bf16"
    layout: str = "nt"
    options: Mapping[str, Any] = field(default_factory=dict)  # keyword arguments of the gemmsmith call
    backward: bool = False  # a training step: the call, then the gradients of all its inputs
    formats: tuple[str | None, str | None] = (None, None)  # of x and of the weight

    def __post_init__(self) -> None:
        self.arg_types()  # a bad --arg shows now, not midway through a race

    @property
    def work(self) -> str:
        """What follows the product, such as `bias+gelu`."""
        steps = ["bias"] * self.bias + [self.epilogue.name] * (self.epilogue.function is not None)
        formats = f" {self.formats[0] or self.dtype} x {self.formats[1] or self.dtype}" * any(self.formats)
        return ("+".join(steps) or "plain") + formats + " step" * self.backward

    @property
    def flops(self) -> int:
        return self.shape.flops * (3 if self.backward else 1)

    def __str__(self) -> str:
        return f"{self.shape} {self.work}"

    def arg_types(self) -> list[tuple[tuple[int, ...], torch.dtype]]:
        return [_arg_type(text, self.shape, self.dtype) for text in self.epilogue.args]

    def inputs(self, device: torch.device) -> Inputs:
        """Random inputs, scaled so that the product's values are standard normal."""
        shape, dtype = self.shape, DTYPES[self.dtype]
        x = _random((*shape.batch, shape.m, shape.k), dtype, device)
        weight = _random((*shape.batch, shape.n, shape.k), dtype, device, std=shape.k**-0.5)
        made = Inputs(
            x if self.layout[0] == "n" else x.mT.contiguous().mT,
            weight if self.layout[1] == "t" else weight.mT.contiguous().mT,
            _random((shape.n,), dtype, device) if self.bias else None,
            tuple(_random(*arg_type, device) for arg_type in self.arg_types()),
        )
        if not any(self.formats):
            return made
        quantized = tuple(
            gs.quantize(t, name) if name else t for t, name in zip((x, weight), self.formats, strict=True)
        )
        x, weight = (t.dequantize() if name else t for t, name in zip(quantized, self.formats, strict=True))
        return made._replace(x=x, weight=weight, quantized=quantized)

    def fused(self, inputs: Inputs) -> Any:
        op, a, b = self._op(inputs)
        return op(a, b, self.epilogue.function, *inputs.args, bias=inputs.bias, **self.options)

    def explain(self, inputs: Inputs, **target: str) -> Any:
        op, a, b = self._op(inputs)
        options = {**self.options, **target}
        if inputs.x.device.type == "cpu":  # left to itself, gs.explain plans these for an H100
            options.setdefault("backend", "torch")
        return gs.explain(op, a, b, self.epilogue.function, *inputs.args, bias=inputs.bias, **options)

    def eager(self, inputs: Inputs) -> Any:
        acc = product(inputs.x, inputs.weight, inputs.bias)
        if "out_dtype" in self.options:
            acc = acc.to(self.options["out_dtype"])
        return self.finish(acc, inputs.args)

    def exact(self, inputs: Inputs, disturb: Callable[[Tensor], Tensor]) -> Any:
        """For inputs in float64. The product passes through `disturb`."""
        return self.finish(disturb(product(inputs.x, inputs.weight, inputs.bias)), inputs.args)

    def finish(self, acc: Tensor, args: tuple[Tensor, ...]) -> Any:
        return acc if self.epilogue.function is None else self.epilogue.function(acc, *args)

    def whole(self, forward: Call) -> Call:
        """What is raced: `forward`, and in a training step its backward too."""
        return (lambda inputs: step(forward, inputs)) if self.backward else forward

    def _op(self, inputs: Inputs) -> tuple[Any, Tensor, Tensor]:
        x, weight = inputs.quantized or (inputs.x, inputs.weight)
        return (gs.matmul, x, weight.mT) if self.shape.batch else (gs.linear, x, weight)


@dataclass(frozen=True)
class LossCase(Case):
    """A training step of a language model's head: M tokens, a vocabulary of N, and a hidden width of K."""

    def inputs(self, device: torch.device) -> Inputs:
        return super().inputs(device)._replace(args=(torch.randint(self.shape.n, (self.shape.m,), device=device),))

    def fused(self, inputs: Inputs) -> Any:
        return gs.linear_cross_entropy(inputs.x, inputs.weight, *inputs.args, bias=inputs.bias)

    def explain(self, inputs: Inputs, **target: str) -> Any:
        """The bare product's report, which names the back end."""
        return Case(self.shape, BUILT_IN["none"]).explain(inputs._replace(args=()), **target)


def _cross_entropy(acc: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(acc if acc.dtype == torch.float64 else acc.float(), target)


LOSS = Epilogue("loss", _cross_entropy)


def outputs_of(result: Any) -> tuple[Tensor, ...]:
    outputs = tuple(result) if isinstance(result, tuple | list) else (result,)
    if not all(isinstance(output, Tensor) for output in outputs):
        raise UsageError("the epilogue must return a tensor or a tuple of tensors")
    return outputs


def step(forward: Call, inputs: Inputs) -> tuple[Tensor, ...]:
    """The outputs, then the inputs' gradients. Each output serves as its own incoming gradient, which costs nothing."""
    with torch.enable_grad():
        leaves = inputs.with_floats(lambda tensor: tensor.detach().requires_grad_())
        outputs = outputs_of(forward(leaves))
        roots = [output for output in outputs if output.requires_grad]
        if not roots:
            raise UsageError("--backward: no output of the epilogue has a gradient")
        gradients = torch.autograd.grad(roots, leaves.floats, [root.detach() for root in roots], materialize_grads=True)
    return *(output.detach() for output in outputs), *gradients


def product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """PyTorch's product, in the calls that let cuBLAS add the bias."""
    if x.dim() == 2:
        return F.linear(x, weight, bias)
    return torch.bmm(x, weight.mT) if bias is None else torch.baddbmm(bias, x, weight.mT)


def _random(sizes: tuple[int, ...], dtype: torch.dtype, device: torch.device, std: float = 1.0) -> Tensor:
    tensor = torch.empty(sizes, dtype=dtype, device=device)
    if device.type == "meta":
        return tensor
    return tensor.normal_(std=std) if dtype.is_floating_point else tensor.random_(2)


def _arg_type(text: str, shape: Shape, default_dtype: str) -> tuple[tuple[int, ...], torch.dtype]:
    """The sizes and dtype that an --arg such as `MxN/2:fp32` has in a product of this shape."""
    spelled, colon, dtype = text.partition(":")
    if colon and dtype not in DTYPES:
        raise UsageError(f"--arg {text}: the dtype must be one of {', '.join(DTYPES)}")
    named = {"B": shape.batch, "M": (shape.m,), "N": (shape.n,), "K": (shape.k,)}
    sizes: list[int] = []
    for part in spelled.upper().split("X"):
        if re.fullmatch(r"[1-9][0-9]*", part):
            sizes.append(int(part))
        elif match := re.fullmatch(r"([BMNK])(?:/([1-9][0-9]*))?", part):
            divisor = int(match[2] or 1)
            if any(size % divisor for size in named[match[1]]):
                raise UsageError(f"--arg {text}: {part} is not a whole number for the shape {shape}")
            sizes += [size // divisor for size in named[match[1]]]
        else:
            raise UsageError(f"--arg {text}: expected sizes such as N, Mx1, MxN/2 or 4096x128, then :dtype if need be")
    return tuple(sizes), DTYPES[dtype or default_dtype]
