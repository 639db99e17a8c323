"""`gemmsmith.quantize_`."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from gemmsmith._formats import Format, as_format
from gemmsmith._models import layers
from gemmsmith._models.choice import Choice, Filter, choose, parent_of
from gemmsmith._models.report import Noise, Report, Row
from gemmsmith._quantized.entry import quantize
from gemmsmith._quantized.tensor import QuantizedTensor


def quantize_(
    model: nn.Module,
    weights: Format | str | None = "int4",
    activations: Format | str | None = None,
    filter: Filter | None = None,
    *,
    sample: Any = None,
) -> Report:
    """Quantizes a model's layers in place, by rounding to nearest, and freezes their weights. Print the result.

    Stacked experts of transformers run through `moe` afterwards, quantized or not.

    Args:
        weights: a format. With None, nothing is quantized.
        activations: the format in which each layer quantizes its input, with scales found at each call.
        filter: `filter(name, module)` says whether to take a linear layer or stacked experts. The default takes all but
            the output head, routers and LoRA adapters.
        sample: the model's input: a tensor, a tuple of arguments or a dict of keywords. The report then also compares
            each layer's output with the original's, on the input that the original model gives that layer.
    """
    return quantize_layers(model, weights, activations, filter, sample, lambda chosen: chosen)


@torch.no_grad()
def quantize_layers(
    model: nn.Module,
    weights: Format | str | None,
    activations: Format | str | None,
    filter: Filter | None,
    sample: Any,
    track: Callable[[Sequence[Choice]], Iterable[Choice]],
) -> Report:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not a {type(model).__name__}. For a tensor, use quantize.")
    if filter is not None and not callable(filter):
        raise TypeError(f"filter must be a function of a name and a module, not a {type(filter).__name__}.")
    if weights is None and activations is not None:
        raise ValueError("activations needs a format for weights too.")
    format = None if weights is None else as_format(weights, "weights")
    inputs = None if activations is None else as_format(activations, "activations")

    chosen, before = choose(model, filter), _nbytes(model.parameters())
    if format is None:
        chosen = [choice._replace(skipped=choice.skipped or "weights=None") for choice in chosen]
    taken = {choice.name: choice.module for choice in chosen if not choice.skipped}

    def convert(name: str, module: nn.Module) -> None:
        assert format is not None
        made = [quantize(weight, format) for weight in layers.weights_of(module).values()]
        if layers.is_experts(module):
            layers.set_experts(module, "", made[0], made[1], inputs)
        elif inputs is None or isinstance(parent_of(model, name), nn.MultiheadAttention):  # which never calls it
            layers.set_dense(module, "", made[0])
        else:
            layers.set_dense(module, "", made[0], layers.Activations(inputs))

    outputs = {} if sample is None else _compare(model, taken, convert, sample)
    rows: dict[str, Row] = {}
    for name, module, skipped, sharers in track(chosen):
        old = _weights(module)
        row = Row(name, _nbytes(old), _nbytes(old), skipped=skipped)
        if not skipped:
            convert(name, module)
            row = replace(row, sqnr=_sqnr(old, _weights(module)), output_sqnr=outputs.get(name))
            for twin in (taken[other] for other in sharers if other in taken and other in rows):
                if layers.is_conv1d(twin) == layers.is_conv1d(module):
                    module.weight = twin.weight
        rows[name] = _described(row, module, sharers, taken)
    layers.route_experts(model)
    return Report(tuple(rows.values()), before, _nbytes(model.parameters()))


def _weights(module: nn.Module) -> list[Tensor]:
    return list(layers.weights_of(module).values()) or [p for p in module.parameters(recurse=False) if p.ndim > 1]


def _nbytes(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors if not nn.parameter.is_lazy(tensor))


def _sqnr(old: Sequence[Tensor], new: Sequence[Any]) -> float:
    """An expert at a time, to spare memory."""
    noise = Noise()
    for exact, near in zip(old, new, strict=True):
        for matrix, q in zip(exact, near, strict=True) if exact.ndim > 2 else [(exact, near)]:
            noise.add(matrix, q.dequantize())
    return noise.sqnr


def _described(row: Row, module: nn.Module, sharers: Sequence[str], taken: Mapping[str, nn.Module]) -> Row:
    weights, given = _weights(module), layers.activations_of(module)
    apart = [other for other in sharers if (other in taken) != (row.name in taken)]
    note = f"stays tied to {', '.join(sharers)}" if sharers else None
    if apart:
        note = f"was tied to {', '.join(apart)}, and now has a weight of its own"
    return replace(
        row,
        nbytes=_nbytes(weights),
        format=next((weight.format for weight in weights if isinstance(weight, QuantizedTensor)), None),
        activations=None if given is None else as_format(given.format),
        note=note,
    )


def _compare(
    model: nn.Module, taken: Mapping[str, nn.Module], convert: Callable[[str, nn.Module], None], sample: Any
) -> dict[str, float]:
    """Runs the original model once. Each layer that it calls is answered by a quantized copy, which is then dropped."""
    noises: dict[str, Noise] = defaultdict(Noise)

    def hook(name: str, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        twin = copy.copy(module)
        twin._parameters, twin._buffers = dict(module._parameters), dict(module._buffers)
        convert(name, twin)
        if isinstance(output, Tensor):
            noises[name].add(output, type(twin).forward(twin, *args, **kwargs))

    with contextlib.ExitStack() as stack:
        for module in model.modules():  # dropout would disturb the inputs, and batch norms would learn from the sample
            stack.callback(setattr, module, "training", module.training)
            module.training = False
        for name, module in taken.items():
            added = module.register_forward_hook(functools.partial(hook, name), with_kwargs=True, prepend=True)
            stack.callback(added.remove)
        if isinstance(sample, Mapping):
            model(**sample)
        else:
            model(*sample if isinstance(sample, tuple) else (sample,))
    return {name: noise.sqnr for name, noise in noises.items()}
