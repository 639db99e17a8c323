"""Reports on one product."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from gemmsmith import _grouped, _outs
from gemmsmith._call import autocast, needs_gradient, without_quantized_vectors, work_of
from gemmsmith._epilogue import gradient
from gemmsmith._epilogue.plan import SPANS_TILES
from gemmsmith._explain import backward, steps, wording
from gemmsmith._explain.report import Kernel, Report, sources, text_of
from gemmsmith._products import linear, matmul, mm_plus_mm
from gemmsmith._request import GROUPED, LINEAR, MATMUL, MM_PLUS_MM, Request, Signature, request
from gemmsmith._two_steps import two_steps

SIGNATURES: dict[Any, Signature] = {
    matmul: MATMUL,
    linear: LINEAR,
    mm_plus_mm: MM_PLUS_MM,
    _grouped.grouped_matmul: GROUPED,
}


FOLDING = (
    "A norm's scale is one number a row, so you can fold it into the next product, and then both fuse whole:",
    "  h, squares = gs.linear(x, w1, lambda acc: (acc * gain, acc.float().square().mean(-1, keepdim=True)))",
    "  y = gs.linear(h, w2, lambda acc: (acc * (squares + eps).rsqrt()).to(acc.dtype))",
)


TWO_STEPS = (
    "The epilogue reduces across rows, which tiles that start at any row cannot do.",
    "So the product is stored unrounded, and another kernel runs the epilogue.",
)


def bind(op: Callable[..., Any], /, *args: Any, **options: Any) -> tuple[Request, Sequence[Tensor]]:
    """The call, and its operands as the user gave them."""
    signature = SIGNATURES[op]
    count = len(signature.operands)
    given = [*args, *(options.pop(name, None) for name in (*signature.operands, "epilogue")[len(args) :])]
    operands = without_quantized_vectors(autocast(given[:count])[0])
    epilogue, args, bias = given[count], tuple(given[count + 1 :]), options.pop("bias", None)
    if signature.grouped:
        a, b, offsets = operands
        operands, epilogue, args, bias = _grouped.arguments(a, b, offsets, epilogue, args, bias)
    return request(signature, operands, epilogue, args, bias, options), operands


def explain(checked: Request, operands: Sequence[Tensor], target: str | None) -> Report:
    device, card = checked.device, steps.card_for(checked.device, target)

    _outs.check_memory(checked.signature, checked.operands, [out for out in checked.outs if isinstance(out, Tensor)])
    checked, found, notes, unfused = steps.trace(checked)
    work, numbers = work_of(checked, found), found.numbers
    joint = found.joint if needs_gradient(checked, found) else None
    if joint:
        forward = gradient.forward(joint)
        work, numbers = work._replace(program=forward.program), tuple(found.joint_numbers[i] for i in forward.numbers)
    kernels: list[Kernel] = []
    given = work._replace(numbers=numbers)
    work, lowered = steps.lowered(given, checked.signature.operands, card, kernels, "forward")
    first, second = two_steps(work, card) or (work, None)
    prepared, chosen_by, account = steps.selected(first, card, device)
    plain = last = prepared
    if second:
        last, _, rest_account = steps.selected(second, card, device)
        plain = last
    if joint:  # what it takes to save a value is not the user's concern
        plain = steps.in_torch([given._replace(program=found.program)], card)[0]
    unfused += [entry.name for entry in plain.plan.unfused] if plain.plan else []

    sections = {
        "Problem": wording.problem(checked, prepared, card),
        **({"Quantized operands": lowered} if lowered else {}),
        "Analysis": [*wording.analysis(work.program, numbers), *notes],
        "Plan": [*wording.plan(prepared), *(TWO_STEPS if second else ())],
    }
    selection = [*account, f"Back end: {prepared.backend}, because {prepared.why}."]
    sections |= sources(prepared, kernels, "forward")
    if second:
        labels = [*["a captured tensor"] * len(work.inputs), "the product"]
        sections["After the product"] = [
            *wording.analysis(second.program, numbers, labels),
            *wording.plan(last),
            *rest_account,
        ]
        sections |= sources(last, kernels, "forward")
    elif prepared.plan and any(entry.reason == SPANS_TILES for entry in prepared.plan.unfused):
        sections["Plan"] += FOLDING
    sections |= wording.chosen(prepared, checked, chosen_by, selection)
    if joint:
        sections |= backward.sections_of(checked, operands, found, card, kernels)
    return Report(prepared.backend, chosen_by, kernels, unfused, text_of(sections))
