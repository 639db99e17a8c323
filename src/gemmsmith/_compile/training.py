"""The two ops of a call that needs gradients. Both run the eager `Step`.

The backward has only what was saved, so both are told the shapes of all inputs, after the epilogue's own sizes.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from gemmsmith import _warn
from gemmsmith._autograd import Step
from gemmsmith._bounded import Bounded
from gemmsmith._call import formats_key, multiplier, traced_with_backward, work_of
from gemmsmith._compile import ops, saved
from gemmsmith._compile.recipe import Input, Recipe
from gemmsmith._prepare import Work
from gemmsmith._problem import ALIGNMENT
from gemmsmith._request import Options, request
from gemmsmith._tables import scope
from gemmsmith._torch import no_autocast

_CHANGED = (
    "At these sizes the epilogue's backward needs other values than at those it was compiled for. Compile this call "
    "with dynamic=False."
)


class _Ready(NamedTuple):
    step: Step
    constants: Sequence[Tensor]  # the inputs that the epilogue makes itself
    notice: _warn.Notice | None


_forwards: Bounded[_Ready] = Bounded()  # by recipe, numbers and layouts
backwards: Bounded[_Ready] = Bounded()  # by recipe and numbers; any layout's step will do


def prepare(
    recipe: Recipe, tensors: Sequence[Tensor], sizes: Sequence[int], alone: bool = True
) -> tuple[_Ready, Work, Options]:
    """Also returns what a list needs to run the forward of one that is not `alone`."""
    training = recipe.training
    assert training is not None
    with torch.inference_mode(False), torch.enable_grad(), no_autocast():
        leaves = [t.detach().requires_grad_(like.trained) for t, like in zip(tensors, training.inputs, strict=False)]
        operands, args, bias = recipe.unpack([*leaves, *tensors[len(leaves) :]], sizes)
        checked = request(recipe.signature, operands, recipe.epilogue, args, bias, recipe.options)
        captured = [value for value in args if isinstance(value, Tensor)]
        found = traced_with_backward(checked, captured)
    if found.joint is None or (nodes := saved.find(found.joint, [entry.name for entry in training.saved])) is None:
        raise RuntimeError(_CHANGED)
    found = replace(found, joint=replace(found.joint, saved=nodes))
    work = work_of(checked, found)
    step = Step(recipe.signature, operands, found, work, multiplier(checked.options), alone)
    if [(entry.kind, entry.place) for entry in step.saved] != [(entry.kind, entry.place) for entry in training.saved]:
        raise RuntimeError(_CHANGED)
    constants = found.inputs[len(found.inputs) - found.constants :]
    return (
        _Ready(step, constants, _warn.Notice(step.unfused) if alone and step.unfused else None),
        work,
        checked.options,
    )


def numbers_key(recipe: Recipe, floats: Sequence[Tensor], sizes: Sequence[int]) -> Hashable:
    return recipe, *sizes, *[number.item().hex() for number in floats]  # type: ignore[union-attr]


def _forward(recipe: Recipe, tensors: list[Tensor], sizes: list[int]) -> list[Tensor]:
    """Returns the results, and then the values that only the backward reads."""
    assert recipe.training is not None
    count = len(recipe.training.inputs)
    numbers, inputs = numbers_key(recipe, tensors[count:], sizes), tensors[:count]
    key = scope.stamp, numbers, *[(t.stride(), t.device, t.data_ptr() % ALIGNMENT) for t in inputs]
    key += formats_key(inputs[:4])
    if (ready := _forwards.get(key)) is None:
        ready = scope.remembered(_forwards, key, lambda: prepare(recipe, tensors, sizes)[0])
        backwards.remember(numbers, ready)
    if ready.notice:
        ready.notice.give()
    return ops.fresh(ready.step.forward([*inputs, *ready.constants]), inputs)


def fake_forward(recipe: Recipe, tensors: list[Tensor], sizes: list[int]) -> list[Tensor]:
    assert recipe.training is not None
    results, log = ops.fake_run(recipe, tensors, sizes)
    return results + [tensors[0].new_empty(log.shape(shape), dtype=dtype) for shape, dtype in recipe.training.extras]


def _split(recipe: Recipe, sizes: list[int]) -> tuple[list[int], list[int], list[int]]:
    """The forward's sizes, which results have a gradient, and which inputs want theirs from the op."""
    assert recipe.training is not None
    end = len(sizes) - len(recipe.training.inputs)
    return sizes[: end - len(recipe.results)], sizes[end - len(recipe.results) : end], sizes[end:]


def _shaped(recipe: Recipe, sizes: list[int]) -> list[tuple[Input, list[int]]]:
    assert recipe.training is not None
    rest = iter(sizes[recipe.sizes :])
    return [(like, list(itertools.islice(rest, like.rank))) for like in recipe.training.inputs]


def _empty(like: Input, shape: list[int]) -> Tensor:
    if like.column_major:
        return torch.empty((*shape[:-2], shape[-1], shape[-2]), dtype=like.dtype, device=like.device).mT
    return torch.empty(shape, dtype=like.dtype, device=like.device)


def _backward(recipe: Recipe, tensors: list[Tensor], sizes: list[int]) -> list[Tensor]:
    """Takes the saved tensors but for constants, the operands' partners, the results' gradients, and the floats."""
    training = recipe.training
    assert training is not None
    sizes, arrived, wanted = _split(recipe, sizes)
    floats = tensors[len(tensors) - len(recipe.floats) :]
    numbers = numbers_key(recipe, floats, sizes)
    if (ready := backwards.get(numbers)) is None:  # it has been forgotten since the forward ran
        blanks = [_empty(like, shape) for like, shape in _shaped(recipe, sizes)]
        ready = backwards.remember(numbers, prepare(recipe, [*blanks, *floats], sizes, alone=False)[0])

    given, known = iter(tensors), len(training.inputs) - len(recipe.signature.operands)
    kept = [
        ready.constants[entry.place - known] if entry.kind == "input" and entry.place >= known else next(given)
        for entry in training.saved
    ]
    kept += itertools.islice(given, len(ready.step.partners))
    with no_autocast():
        found = ready.step.backward(kept, [next(given) if has_gradient else None for has_gradient in arrived])

    flipped, gradients = [], []
    for place, like in enumerate(training.inputs):
        if wanted[place]:
            if (gradient := found[place]) is None:
                gradient = _empty(*_shaped(recipe, sizes)[place]).zero_()
            gradients.append(gradient.mT if like.column_major else gradient)
            flipped.append(like.column_major)
    return [g.mT if flip else g for g, flip in zip(ops.fresh(gradients, tensors), flipped, strict=True)]


def _fake_backward(recipe: Recipe, tensors: list[Tensor], sizes: list[int]) -> list[Tensor]:
    sizes, _, wanted = _split(recipe, sizes)
    return [_empty(like, shape) for like, shape in itertools.compress(_shaped(recipe, sizes), wanted)]


forward = ops.define("product_forward", _forward, fake_forward)
backward = ops.define("product_backward", _backward, _fake_backward)
