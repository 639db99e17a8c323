"""The epilogues of a layer's products. No sum reads a row whose slot names no expert, so they mask none."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gemmsmith._epilogue import gradient, shapes
from gemmsmith._epilogue.builder import Builder, Origin, Shape, mapped
from gemmsmith._epilogue.by_group import ByGroup
from gemmsmith._epilogue.groups import group_ids
from gemmsmith._epilogue.rows import is_elementwise
from gemmsmith._epilogue.spare import RaggedBuilder
from gemmsmith._epilogue.trace import NeedsValues, trace
from gemmsmith._errors import EpilogueError
from gemmsmith._formats import Format, has_outer_scale
from gemmsmith._ir import ACC, Joint, Number, Program, Ref, Trace
from gemmsmith._moe.arguments import Tensors, checked_hidden
from gemmsmith._quantized.entry import quantize
from gemmsmith._torch import no_autocast, schema

HIDDEN = -2  # a target beside ACC: the activation's result, computed again


class Traced(NamedTuple):
    program: Program
    numbers: Sequence[bool | int | float]
    constants: Sequence[Tensor] = ()  # its last inputs, which it made itself


class Activation(NamedTuple):
    """`first` takes the offsets, any bias and the captures. It returns the hidden rows, and with a `joint` also z.

    z is what the activation was given, and the `acc` of `joint`, whose inputs are the captures.
    """

    first: Traced
    joint: Joint | None = None
    joint_numbers: Sequence[bool | int | float] = ()
    joint_constants: Sequence[Tensor] = ()
    format: Format | None = None  # of both products' inputs
    container: Any = list  # makes the results of `first` from its outputs. The hidden rows may be quantized


class Unfit(Exception):
    """The activation is left to the composed layer, for this reason."""


def activation_of(
    tensors: Tensors,
    activation: Callable[..., Any],
    args: tuple[Any, ...],
    captured: Sequence[Tensor],
    trains: bool,
    format: Format | None = None,
) -> Activation:
    x, rows, w_in = tensors.x, tensors.expert_ids.numel(), tensors.w_in
    product, second_weight = ((rows, w_in.shape[1]), x.dtype, x.device), (tensors.w_out.shape, x.dtype)
    own = [x.new_empty(len(w_in), dtype=torch.int32), *([] if tensors.bias_in is None else [tensors.bias_in.detach()])]

    def hidden(z: Tensor) -> Tensor:
        return checked_hidden(activation(z, *args), rows, *second_weight)

    def results(z: Tensor) -> list[Tensor]:
        made = hidden(z.clone() if trains else z)
        if format is not None and _fuses(format, made.shape[1]):
            with torch.no_grad():
                made = quantize(made, format)
        return [made, z] if trains else [made]

    try:
        # Rows that name no expert must not reach a scale that they share with others.
        masks = format is not None and (format.block[0] != 1 or has_outer_scale(format))
        found = trace(ByGroup(results, 0), (*own, None)[:2], [*own, *captured], *product, ragged_rows=masks)
    except NeedsValues as needs:
        raise Unfit(f"the shape of {needs.name} depends on values") from None
    if len(found.inputs) - found.constants > len(own) + len(captured):
        raise Unfit("it reads a tensor by a path that cannot be followed")
    if rows > 1 and _lets_rows_meet(found):
        raise Unfit("its rows meet, so those of slots that name no expert must be masked")
    if not trains:
        return Activation(_traced(found), format=format, container=found.container)
    if is_random(found.program):
        raise Unfit("it is random, so it cannot be computed again")
    try:
        backward = trace(hidden, (), captured, *product, acc_gradient=True)
    except EpilogueError as error:
        raise Unfit("its backward cannot be traced") from error
    if (joint := backward.joint) is None or not joint.targets:
        raise Unfit(f"its backward cannot be traced ({backward.obstacle or 'it passes on no gradient'})")
    if joint.targets != (ACC,):
        raise Unfit("it has parameters of its own")
    return Activation(
        _traced(found), _from_z(joint), backward.joint_numbers, _traced(backward).constants, format, found.container
    )


def _fuses(format: Format, width: int) -> bool:
    """Whether a tile of ragged rows holds whole blocks. Otherwise a kernel of its own quantizes faster."""
    lines, terms = format.block
    return lines == 1 and terms in (16, 32, 64, 128) and width % terms == 0 and not has_outer_scale(format)


def is_random(program: Program) -> bool:
    return any(node.op is not None and schema(node.op).is_random for node in program.nodes)


def _lets_rows_meet(found: Trace) -> bool:
    acc, *others = found.program.nodes
    assert acc.dtype is not None
    if not any(node.kind == "op" and not is_elementwise(node, found.program.nodes) for node in others):
        return False
    builder = RaggedBuilder(acc.shape, acc.dtype)
    inputs = [builder.input(slot, tuple(t.shape), t.dtype) for slot, t in enumerate(found.inputs)]
    builder.add("op", (Ref(inputs[0]), acc.shape[0]), acc.shape[:1], torch.int32, group_ids)
    _inlined(builder, _traced(found), inputs)
    return builder.rows_meet


def _traced(found: Trace) -> Traced:
    return Traced(found.program, found.numbers, found.inputs[len(found.inputs) - found.constants :])


def _from_z(joint: Joint) -> Joint:
    """One whose backward reads nothing but z and the captures, and gives the forward's result as well."""
    nodes, outputs = joint.program.nodes, joint.program.outputs
    inputs = (i for i, node in enumerate(nodes) if node.kind == "input" and node.args[0] not in joint.seeds)
    program = Program(nodes, (*outputs, outputs[0]))
    return replace(joint, program=program, targets=(*joint.targets, HIDDEN), saved=(0, *inputs))


def own(function: Callable[..., Any], shape: Shape, given: Sequence[tuple[Shape, torch.dtype]]) -> Traced:
    """One of our own, for an fp32 `acc` of `shape`, and arguments of the `given` shapes and dtypes."""
    inputs = tuple(shapes.empty(*described) for described in given)
    with no_autocast(), torch.no_grad():
        return _traced(trace(function, inputs, inputs, shape, torch.float32, shapes.META))


def second(tensors: Tensors) -> Traced:
    """It takes the offsets and the bias, if there is one."""
    w_out, bias, dtype = tensors.w_out, tensors.bias_out, tensors.x.dtype
    given = [] if bias is None else [((len(w_out),), torch.int32), (tuple(bias.shape), bias.dtype)]

    def biased(acc: Tensor, *args: Tensor) -> Tensor:
        result: Tensor = ByGroup(None, 0)(acc, *args) if args else acc
        return result.to(dtype)

    return own(biased, (tensors.expert_ids.numel(), w_out.shape[1]), given)


def folded(activation: Activation, weights: torch.dtype, wanted: Sequence[bool], has_hidden: bool) -> Traced:
    """The epilogue of the output's gradient times `w_out`. It takes the weights, each row's slot, z and the captures.

    It gives those that are `wanted` of: the gradient of z, the weighted hidden rows, and each row's weight's gradient.
    With `has_hidden`, the hidden rows come before z. Quantized ones, made again from a rounded z, would differ.
    """
    joint = activation.joint
    assert joint is not None
    z, hidden = joint.program.nodes[0], joint.program.nodes[joint.program.outputs[0]]
    assert z.dtype is not None
    dtype, slots = z.dtype, z.shape[:1]

    def weighted(acc: Tensor, weights: Tensor, order: Tensor) -> tuple[Tensor, Tensor]:
        weight = weights[order][:, None].float()
        return acc * weight, torch.ones_like(acc) * weight  # a kernel stores only what it takes to come from acc

    def rest(acc: Tensor, hidden: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        return (hidden * weight).to(dtype), (acc * hidden).sum(-1)

    builder = Builder(hidden.shape, torch.float32)
    routed = [(slots, weights), (slots, torch.int32)]
    given = [builder.input(slot, *described) for slot, described in enumerate(routed)]
    seed, weight = _inlined(builder, own(weighted, hidden.shape, routed), given)

    nodes, split = joint.program.nodes, gradient.backward(joint, (True,), dtype, z.shape[1])
    first = 2 + has_hidden
    saved = [
        builder.input(
            first if entry.kind == "output" else first + 1 + entry.place, nodes[entry.node].shape, entry.dtype
        )
        for entry in gradient.forward(joint).saved
    ]
    values = [[*saved, builder.cast(seed, dtype)][place] for place in split.inputs]
    values += _inlined(builder, Traced(split.program, [activation.joint_numbers[i] for i in split.numbers]), values)
    found = []
    for _, place, views in split.gradients:
        value = values[place]
        for view in views:
            is_permute = view.kind == "permute"
            value = builder.permute(value, view.args[1]) if is_permute else builder.reshape(value, view.shape)
        found.append(value)
    d_z, again = found[0], builder.input(2, hidden.shape, dtype) if has_hidden else found[1]
    last = own(rest, hidden.shape, [(hidden.shape, dtype), (hidden.shape, torch.float32)])
    results = [d_z, *_inlined(builder, last, [again, weight])]
    program, numbers, _ = builder.finish(
        [node for node, is_wanted in zip(results, wanted, strict=True) if is_wanted], {}
    )
    return Traced(program, numbers, activation.joint_constants)


def _inlined(builder: Builder, traced: Traced, inputs: Sequence[int]) -> list[int]:
    """Adds a program that shares the builder's `acc`, with a node for each of its inputs. Returns its outputs."""
    moved = [0]

    def renumbered(argument: Any) -> Any:
        if isinstance(argument, Number):
            return builder.number(traced.numbers[argument.slot])
        return Ref(moved[argument.node]) if isinstance(argument, Ref) else argument

    for node in traced.program.nodes[1:]:
        if node.kind == "input":
            moved.append(inputs[node.args[0]])
            continue
        builder.origin = Origin(node.name, node.line)
        args, kwargs = mapped(renumbered, (node.args, node.kwargs))
        moved.append(builder.add(node.kind, args, node.shape, node.dtype, node.op, kwargs))
    return [moved[output] for output in traced.program.outputs]
