"""Reports on a layer of experts."""

from __future__ import annotations

from dataclasses import replace

from gemmsmith import _grouped
from gemmsmith._explain import product, steps, wording
from gemmsmith._explain.report import Kernel, Report, kernel_of, kernels_of, text_of
from gemmsmith._moe import rehearsal
from gemmsmith._prepare import Work
from gemmsmith._two_steps import two_steps


def explain(call: rehearsal.Call, target: str | None) -> Report:
    """A report on each step of `moe`. Its fields, but for the kernels, describe the first product."""
    device = call.tensors.x.device
    card = steps.card_for(device, target)
    summary, notes = rehearsal.rehearse(call, card)
    sections, kernels, reports = {"Problem": summary}, list[Kernel](), list[Report]()
    for title, stage, step in notes:
        lines = sections.setdefault(title, [])
        if isinstance(step, rehearsal.Product):
            reports.append(product.explain(*product.bind(_grouped.grouped_matmul, *step.args, **step.options), target))
            lines += str(reports[-1]).splitlines()
            kernels += reports[-1].kernels
            continue
        if isinstance(step, Work):
            step, lowered = steps.lowered(step, ("the input", "the weight"), card, kernels, stage)
            lines += lowered
        for work in (two_steps(step, card) or (step,)) if isinstance(step, Work) else ():
            prepared, chosen_by, account = steps.selected(work, card, device)
            unfused = [entry.name for entry in prepared.plan.unfused] if prepared.plan else []
            reports.append(Report(prepared.backend, chosen_by, [], unfused, ""))
            lines += [wording.sizes(prepared.problem)] * bool(work.operands)
            lines += [*wording.plan(prepared), *account, f"Back end: {prepared.backend}, because {prepared.why}."]
            for kernel in kernels_of(prepared, stage):
                lines.append(f".kernels[{len(kernels)}]: {kernel.name}, config={kernel.config}")
                kernels.append(kernel)
        if not isinstance(step, Work):
            lines.append(f".kernels[{len(kernels)}]: {step.source.name}")
            kernels.append(kernel_of(step, stage))
    kernels.sort(key=lambda kernel: kernel.stage == "backward")
    return replace(reports[0], kernels=kernels, _text=text_of(sections))
