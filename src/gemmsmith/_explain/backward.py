"""The sections of a report that cover the backward."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain, compress
from typing import Any

import torch
from torch import Tensor

from gemmsmith import _target
from gemmsmith._autograd import backward_settings, wanted_operands
from gemmsmith._backends.hopper import describe as hopper
from gemmsmith._backends.triton import describe as triton
from gemmsmith._call import multiplier, traced, work_of
from gemmsmith._epilogue import gradient
from gemmsmith._epilogue.shapes import META
from gemmsmith._explain import steps, wording
from gemmsmith._explain.report import Kernel, kernels_of, sources
from gemmsmith._ir import ACC, Program, Trace
from gemmsmith._lowering.describe import like
from gemmsmith._prepare import Work
from gemmsmith._product_gradients import OFFSETS, Operand, group_sums, operand_gradients
from gemmsmith._request import Request, request


def sections_of(
    checked: Request,
    operands: Sequence[Tensor],
    found: Trace,
    card: _target.Target,
    kernels: list[Kernel],
    with_products: bool = True,
) -> dict[str, list[str]]:
    """The sections on the backward, for a dense gradient of every output. Its kernels are added to `kernels`."""
    joint, names = found.joint, checked.signature.operands
    assert joint is not None
    forward, wanted = gradient.forward(joint), wanted_operands(operands, found)
    arrived = tuple(seed is not None for seed in joint.seeds)
    split = gradient.backward(joint, arrived, operands[0].dtype, checked.operands[1].shape[-1])
    nodes, outputs = forward.program.nodes, forward.program.outputs
    slots = {node.args[0]: i for i, node in enumerate(nodes) if node.kind == "input"}
    biases = {ref for node in nodes if node.name == "bias" for ref in node.refs()}

    def label(slot: int) -> str:
        if slot not in slots:
            return "a captured tensor"
        return "bias" if slots[slot] in biases else f"the forward's %{slots[slot]}"

    def blank(index: int) -> Tensor:
        return _blank(forward.program, index)

    tensors, labels, lines = [], [], []
    for entry in forward.saved:
        is_input = entry.kind == "input"
        tensors.append(like(found.inputs[entry.place]) if is_input else blank(outputs[entry.place]))
        labels.append(label(entry.place) if is_input else f"the forward's %{outputs[entry.place]}")
        how = "captured" if is_input else "returned" if entry.place < len(arrived) else "stored for this alone"
        lines.append(f"{wording.sized(labels[-1], tensors[-1])}, {how}")
    extra = sum(blank(i).nbytes for i in outputs[len(arrived) :])
    lines += [
        f"{wording.sized(names[place ^ 1], operands[place ^ 1])}, an operand" for place, w in enumerate(wanted) if w
    ]
    sections = {"Saved for the backward": [*lines, f"That is {extra} bytes beyond the call's arguments and results."]}

    tensors += map(blank, outputs[: len(arrived)])
    labels += [f"the gradient of output {place}" for place in range(len(arrived))]
    inputs, read = [tensors[place] for place in split.inputs], [labels[place] for place in split.inputs]
    settings = backward_settings(work_of(checked, found).settings)
    lines, numbers = [], [found.joint_numbers[slot] for slot in split.numbers]
    sections["Backward"] = lines
    if split.program.outputs:
        work = Work(split.program, (), inputs, META, settings, numbers=numbers)
        prepared, _, account = steps.selected(work, card, checked.device)
        lines += [*wording.analysis(split.program, numbers, read), *wording.plan(prepared), *account]
        lines.append(f"Back end: {prepared.backend}, because {prepared.why}.")
        sections |= sources(prepared, kernels, "backward")
    else:
        lines.append("The epilogue's backward needs no kernel.")
    results = [*read, *(f"%{i}" for i in split.program.outputs)]
    for target, place, _ in split.gradients:
        summed = ", summed over each group's rows" if target in joint.by_group else ""
        lines.append(f"The gradient of {'acc' if target == ACC else label(target)} is {results[place]}{summed}.")
    values, sums = [*inputs, *(_blank(split.program, i) for i in split.program.outputs)], []
    for target, place, _ in split.gradients:
        if target in joint.by_group:
            sums.append((label(target), values[place], found.inputs[target].dtype))
    if with_products and (any(wanted) or sums):
        sections["Products of the backward"] = _products(checked, operands, wanted, sums, card, kernels)
    return sections


def _blank(program: Program, index: int) -> Tensor:
    return torch.empty(program.nodes[index].shape, dtype=program.nodes[index].dtype, device=META)


def _products(
    checked: Request,
    operands: Sequence[Tensor],
    wanted: Sequence[Operand | None],
    sums: Sequence[tuple[str, Tensor, torch.dtype]],
    card: _target.Target,
    kernels: list[Kernel],
) -> list[str]:
    """`sums` has the name, terms and dtype of each gradient that is summed over groups."""
    names = chain((name for name, _, _ in sums), compress(checked.signature.operands, wanted))
    lines: list[str] = []

    def describe(*arguments: Any) -> Tensor:
        product = request(*arguments)
        sides = "the first factor", "the second factor"
        work, lowered = steps.lowered(work_of(product, traced(product, ())), sides, card, kernels, "backward")
        prepared, _, account = steps.selected(work, card, checked.device)
        lines.append(f"The gradient of {next(names)}: {wording.sizes(prepared.problem)}")
        lines.extend(f"  {line}" for line in (*lowered, *account))
        if prepared.choice and prepared.task:
            lines.append(f"  .kernels[{len(kernels)}]: {hopper.summary(prepared.choice.chosen)}")
            lines.extend(f"  {line}" for line in hopper.traffic(prepared.task))
        elif prepared.triton:
            lines.append(f"  .kernels[{len(kernels)}]: {triton.summary(prepared.triton.config)}")
            lines.extend(f"  {line}" for line in triton.traffic(prepared.triton))
        else:
            lines.append(f"  Back end: {prepared.backend}, because {prepared.why}.")
        kernels.extend(kernels_of(prepared, "backward"))
        return torch.empty(product.shape, dtype=product.dtype, device=META)

    multiply, operands = multiplier(checked.options, describe), list(map(like, operands))
    for _, terms, dtype in sums:
        group_sums(terms, operands[OFFSETS], dtype, multiply)
    d_acc = torch.empty(checked.shape, dtype=operands[0].dtype, device=META)
    operand_gradients(checked.signature, d_acc, operands, wanted, multiply)
    return lines
