"""Reports what a call would do, and why, without running it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, compress
from typing import Any, Literal

import torch
from torch import Tensor

from gemmsmith import _flex, _grouped, _list_call, _outs, _target
from gemmsmith._autograd import backward_settings, wanted_operands
from gemmsmith._backends.hopper.choose import Choice
from gemmsmith._backends.hopper.rank import Candidate
from gemmsmith._backends.hopper.task import Task
from gemmsmith._backends.triton import describe as triton
from gemmsmith._call import (
    autocast,
    backward_options,
    multiplier,
    needs_gradient,
    traced,
    traced_with_backward,
    untraced,
    without_quantized_vectors,
    work_of,
)
from gemmsmith._epilogue import captures, gradient
from gemmsmith._epilogue.columns import ColumnMap
from gemmsmith._epilogue.plan import SPANS_TILES
from gemmsmith._epilogue.shapes import META
from gemmsmith._epilogue.trace import NeedsValues
from gemmsmith._ir import ACC, Node, Number, Program, Ref, Trace, held
from gemmsmith._list_autograd import gradient_pair
from gemmsmith._list_members import is_list, members
from gemmsmith._lowering import describe as lowering
from gemmsmith._lowering.describe import like
from gemmsmith._lowering.paths import is_quantized
from gemmsmith._lowering.routes import Lowered, lower
from gemmsmith._moe import rehearsal
from gemmsmith._moe.entry import moe
from gemmsmith._prepare import Prepared, Settings, Work, prepare
from gemmsmith._problem import Problem
from gemmsmith._product_gradients import OFFSETS, Operand, group_sums, operand_gradients
from gemmsmith._products import linear, matmul, mm_plus_mm
from gemmsmith._quantized.tensor import QuantizedTensor
from gemmsmith._request import GROUPED, LINEAR, MATMUL, MM_PLUS_MM, Request, Signature, request
from gemmsmith._tables import lookup
from gemmsmith._tuner import online
from gemmsmith._two_steps import two_steps

SIGNATURES: dict[Any, Signature] = {
    matmul: MATMUL,
    linear: LINEAR,
    mm_plus_mm: MM_PLUS_MM,
    _grouped.grouped_matmul: GROUPED,
}
Stage = Literal["forward", "backward"]
SHOWN_CANDIDATES = 6
REASONS = {"table": "It is the first of the table's configs that fits.", "tuned": "It won the race."}
FOLDING = (
    "A norm's scale is one number a row, so you can fold it into the next product, and then both fuse whole:",
    "  h, squares = gs.linear(x, w1, lambda acc: (acc * gain, acc.float().square().mean(-1, keepdim=True)))",
    "  y = gs.linear(h, w2, lambda acc: (acc * (squares + eps).rsqrt()).to(acc.dtype))",
)
TWO_STEPS = (
    "The epilogue reduces across rows, which tiles that start at any row cannot do.",
    "So the product is stored unrounded, and another kernel runs the epilogue.",
)
PATHS = {
    "RowVector": "one value a row, staged in shared memory",
    "ColumnVector": "one value a column, staged in shared memory",
    "BulkMatrix": "loaded ahead into shared memory by the copy engine",
    "GatheredMatrix": "copied ahead into shared memory, row by row",
    "Scattered": "read element by element, which is slow",
    "BulkOutput": "stored by the copy engine",
    "ShiftedOutput": "stored by the threads in whole sectors, as its rows are not 16-byte aligned",
    "CoarseOutput": "stored once for each block that is reduced",
    "ScatteredOutput": "stored element by element, as its rows are not dense",
}


@dataclass(frozen=True)
class Kernel:
    """One kernel of a call. `registers` and `spill_bytes` are per thread, and None where there is no compiler."""

    name: str
    source: str = field(repr=False)
    config: dict[str, Any]
    registers: int | None
    spill_bytes: int | None
    stage: Stage


@dataclass(frozen=True, repr=False)
class Report:
    """What `explain` found. Print it to read all of it.

    `kernels` are in the order they run: the forward's, and then, where gradients are needed, the backward's. The other
    fields describe the forward. `chosen_by` is "config", "table", "tuned" or "heuristic".
    """

    backend: str
    chosen_by: str
    kernels: list[Kernel]
    unfused: list[str]
    _text: str

    def __repr__(self) -> str:
        return self._text


def explain(op: Callable[..., Any], *args: Any, target: str | None = None, **options: Any) -> Report:
    """Says how `op(*args, **options)` would run, where `op` is one of the products, such as `linear`.

    Meta tensors will do. If any tensor requires a gradient, the report covers the backward too.
    `target` is one of h100, h200, a100, l4, b200, rtx5090 and mi300x. By default it is the operands' GPU, or else h100.
    """
    if op is _flex.flex_gemm:
        op, args, options = _flex.translated(*args, **options)
    if not any(op is product for product in (*SIGNATURES, moe)):
        raise TypeError(
            f"op must be gemmsmith's matmul, linear, mm_plus_mm, grouped_matmul, moe or flex_gemm, not {op!r}."
        )
    if target is not None and target not in list(_target.TARGETS):
        raise ValueError(f"target={target!r} is not known. The targets are {', '.join(_target.TARGETS)}.")
    if op is moe:
        return _layer(rehearsal.bind(*args, **options), target)
    if op is _grouped.grouped_matmul and is_list(*(*args, options.get("a"), options.get("b"))[:2]):
        return _list(_bind_list(*args, **options), target)
    checked, operands = _bind(op, *args, **options)
    device, card = checked.device, _card(checked.device, target)

    _outs.check_memory(checked.signature, checked.operands, [out for out in checked.outs if isinstance(out, Tensor)])
    checked, found, notes, unfused = _traced(checked)
    work, numbers = work_of(checked, found), found.numbers
    joint = found.joint if needs_gradient(checked, found) else None
    if joint:
        forward = gradient.forward(joint)
        work, numbers = work._replace(program=forward.program), tuple(found.joint_numbers[i] for i in forward.numbers)
    kernels: list[Kernel] = []
    given = work._replace(numbers=numbers)
    work, lowered = _lowered(given, checked.signature.operands, card, kernels, "forward")
    first, second = two_steps(work, card) or (work, None)
    prepared, chosen_by, account = _selected(first, card, device)
    plain = last = prepared
    if second:
        last, _, rest_account = _selected(second, card, device)
        plain = last
    if joint:  # what it takes to save a value is not the user's concern
        plain = _in_torch([given._replace(program=found.program)], card)[0]
    unfused += [entry.name for entry in plain.plan.unfused] if plain.plan else []

    sections = {
        "Problem": _problem(checked, prepared, card),
        **({"Quantized operands": lowered} if lowered else {}),
        "Analysis": [*_analysis(work.program, numbers), *notes],
        "Plan": [*_plan(prepared), *(TWO_STEPS if second else ())],
    }
    selection = [*account, f"Back end: {prepared.backend}, because {prepared.why}."]
    sections |= _sources(prepared, kernels, "forward")
    if second:
        labels = [*["a captured tensor"] * len(work.inputs), "the product"]
        sections["After the product"] = [*_analysis(second.program, numbers, labels), *_plan(last), *rest_account]
        sections |= _sources(last, kernels, "forward")
    elif prepared.plan and any(entry.reason == SPANS_TILES for entry in prepared.plan.unfused):
        sections["Plan"] += FOLDING
    sections |= _chosen(prepared, checked, chosen_by, selection)
    if joint:
        sections |= _backward(checked, operands, found, card, kernels)
    return Report(prepared.backend, chosen_by, kernels, unfused, _text(sections))


def _chosen(prepared: Prepared, checked: Request, chosen_by: str, selection: list[str]) -> dict[str, list[str]]:
    sections = {}
    if prepared.choice is not None:
        sections["Candidates"] = _candidates(prepared.choice)
        selection += _selection(prepared.choice, checked, REASONS.get(chosen_by))
    elif prepared.triton is not None:
        sections["Candidates"] = triton.candidates(prepared.triton)
        selection += triton.selection(prepared.triton, REASONS.get(chosen_by))
    if checked.options.batch_invariant:
        selection.append("It is batch-invariant: nothing that orders a sum depends on the number of rows.")
    return sections | {"Selection": selection}


def _bind_list(
    a: Any, b: Any, offsets: Any = None, epilogue: Any = None, *args: Any, bias: Any = None, **options: Any
) -> list[Request]:
    given, options = members(a, b, offsets, epilogue, args, bias, options)
    if not given:
        raise ValueError("The lists are empty, so there is nothing to explain.")
    return _list_call.requests(_list_call.autocast(given)[0], options)


def _list(given: Sequence[Request], target: str | None) -> Report:
    """A report on a list, whose largest member stands for the others where they are alike."""
    device, card = given[0].device, _card(given[0].device, target)
    traces = [_traced(one) for one in given]
    works = [work_of(checked, found) for checked, found, _, _ in traces]
    unfused = [name for *_, names in traces for name in names]
    for one in _in_torch(works, card):
        unfused += [entry.name for entry in one.plan.unfused] if one.plan else []
    trained = {
        i: found for i, (checked, found, _, _) in enumerate(traces) if found.joint and needs_gradient(checked, found)
    }
    for place, found in trained.items():
        assert found.joint
        forward = gradient.forward(found.joint)
        works[place] = works[place]._replace(
            program=forward.program, numbers=[found.joint_numbers[i] for i in forward.numbers]
        )
    kernels, sources, selections = list[Kernel](), dict[str, list[str]](), []
    sections = {"Problem": [f"grouped_matmul on {card.name}: a list of {len(works)}"]}
    for places, work, lowered in _lowered_list(works, card, kernels, "forward"):
        selections.append((work, places, selected := _selected(work, card, device)))
        sections["Problem"] += _members(selected.prepared, places, len(kernels))
        if lowered:
            sections.setdefault("Quantized operands", []).extend(lowered)
        sources |= _sources(selected.prepared, kernels, "forward")
    work, places, (prepared, chosen_by, account) = max(selections, key=lambda one: one[2].prepared.problem.n)
    turn = next(turn for turn, one in enumerate(work.members) if one.operands is work.operands)
    largest = places[turn]
    sections[f"Analysis of member {largest}"] = [*_analysis(work.program, work.numbers), *traces[largest][2]]
    sections[f"Plan of member {largest}"] = _plan(prepared.members[turn])
    sections |= sources
    sections |= _chosen(
        prepared, given[0], chosen_by, [*account, f"Back end: {prepared.backend}, because {prepared.why}."]
    )

    sides: tuple[list[Any], ...] = [], []
    for place, found in trained.items():
        checked = traces[place][0]
        own = _backward(checked, checked.operands, found, card, kernels, with_products=False)
        if place == largest or largest not in trained:
            sections |= own
        d_acc = torch.empty(checked.shape, dtype=checked.operands[0].dtype, device=META)
        for side, operand in enumerate(wanted_operands(checked.operands, found)):
            if operand:
                pair = gradient_pair(d_acc, like(checked.operands[1 - side]), operand, side)
                sides[side].append((pair, None, (), None, None))
    for name, pairs in zip("ab", sides, strict=True):
        if pairs:
            products = _list_call.requests(pairs, backward_options(given[0].options))
            works, lines = [work_of(one, traced(one, ())) for one in products], list[str]()
            for places, work, lowered in _lowered_list(works, card, kernels, "backward"):
                made, _, account = _selected(work, card, device)
                lines += [*_members(made, places, len(kernels)), *lowered, *account]
                kernels += _listed(made, "backward")
            sections[f"The gradients of {name}"] = lines
    return Report(prepared.backend, chosen_by, kernels, list(dict.fromkeys(unfused)), _text(sections))


def _in_torch(works: Sequence[Work], card: _target.Target) -> list[Prepared]:
    """Each one's plan, with no kernel."""
    plain = [work._replace(settings=Settings("torch")) for work in works]
    groups = [_lowered(work, "abcd", _target.Target("cpu"), [], "forward")[0] for work in plain]
    return [prepare(work, card) for work in groups]


def _lowered(
    work: Work, names: Sequence[str], card: _target.Target, kernels: list[Kernel], stage: Stage
) -> tuple[Work, list[str]]:
    """The product of plain tensors that runs, and lines on how it comes about. Kernels that widen join `kernels`."""
    if not is_quantized(work.operands):
        return work, []
    ((group, _),) = lower([work], card, lambda some: lookup.select((two_steps(some[0], card) or some)[0], card))
    lines = list(lowering.lines(group.routes[0], work, group.works[0], names))
    return group.works[0], lines + _widening(group, [work], card, kernels, stage)


def _lowered_list(
    works: Sequence[Work], card: _target.Target, kernels: list[Kernel], stage: Stage
) -> Iterator[tuple[Sequence[int], Work, list[str]]]:
    """As `_lowered`, for each of the lists that run, with the places of its members."""
    if not any(is_quantized(work.operands) for work in works):
        yield range(len(works)), Work.of_list(works), []
        return
    for group, _ in lower(works, card, lambda some: lookup.select(Work.of_list(some), card)):
        said: dict[str, list[str]] = {}
        for place, route, work in zip(*group, strict=True):
            for line in lowering.lines(route, works[place], work, "ab"):
                said.setdefault(line, []).append(str(place))
        lines = [f"Member{'s' * (len(some) > 1)} {', '.join(some)}: {line}" for line, some in said.items()]
        yield group.places, Work.of_list(group.works), lines + _widening(group, works, card, kernels, stage)


def _widening(
    group: Lowered, works: Sequence[Work], card: _target.Target, kernels: list[Kernel], stage: Stage
) -> list[str]:
    first = len(kernels)
    kernels += (_kernel(one, stage) for one in lowering.kernels(group, works, card))
    pairs = zip(group.places, group.routes, strict=True)
    size = sum(
        works[i].operands[place].numel() * route.dtype.itemsize for i, route in pairs for place in route.path.widened
    )
    names = " and ".join(f".kernels[{place}]" for place in range(first, len(kernels))) or "PyTorch"
    return [f"Widening takes {size:,} bytes of scratch memory, and runs in {names}."] * bool(size)


def _members(prepared: Prepared, members: Sequence[int], first_kernel: int) -> Iterator[str]:
    choice = prepared.choice or prepared.triton
    served = [kernel.source.members for kernel in choice.kernels] if choice else []
    for place, member in enumerate(prepared.members):
        names = [f".kernels[{i}]" for i, places in enumerate(served, first_kernel) if place in places]
        where = " and ".join(names) or f"PyTorch, because {member.why}"
        yield f"Member {members[place]}: {_sizes(member.problem)}, in {where}."


def _card(device: torch.device, target: str | None) -> _target.Target:
    return _target.of_device(device) if target is None and device.type == "cuda" else _target.TARGETS[target or "h100"]


def _text(sections: dict[str, list[str]]) -> str:
    return "\n\n".join(
        "\n".join([title, *(f"  {line}".rstrip() for line in lines)]) for title, lines in sections.items()
    )


def _layer(call: rehearsal.Call, target: str | None) -> Report:
    """A report on each step of `moe`. Its fields, but for the kernels, describe the first product."""
    device = call.tensors.x.device
    card = _card(device, target)
    summary, notes = rehearsal.rehearse(call, card)
    sections, kernels, reports = {"Problem": summary}, list[Kernel](), list[Report]()
    for title, stage, step in notes:
        lines = sections.setdefault(title, [])
        if isinstance(step, rehearsal.Product):
            reports.append(explain(_grouped.grouped_matmul, *step.args, target=target, **step.options))
            lines += str(reports[-1]).splitlines()
            kernels += reports[-1].kernels
            continue
        if isinstance(step, Work):
            step, lowered = _lowered(step, ("the input", "the weight"), card, kernels, stage)
            lines += lowered
        for work in (two_steps(step, card) or (step,)) if isinstance(step, Work) else ():
            prepared, chosen_by, account = _selected(work, card, device)
            unfused = [entry.name for entry in prepared.plan.unfused] if prepared.plan else []
            reports.append(Report(prepared.backend, chosen_by, [], unfused, ""))
            lines += [_sizes(prepared.problem)] * bool(work.operands)
            lines += [*_plan(prepared), *account, f"Back end: {prepared.backend}, because {prepared.why}."]
            for kernel in _listed(prepared, stage):
                lines.append(f".kernels[{len(kernels)}]: {kernel.name}, config={kernel.config}")
                kernels.append(kernel)
        if not isinstance(step, Work):
            lines.append(f".kernels[{len(kernels)}]: {step.source.name}")
            kernels.append(_kernel(step, stage))
    kernels.sort(key=lambda kernel: kernel.stage == "backward")
    return replace(reports[0], kernels=kernels, _text=_text(sections))


def _selected(work: Work, card: _target.Target, device: torch.device) -> lookup.Selection:
    """As the call itself would choose. With `tuned=True` and tensors on the card, that takes a race."""
    found = online.select(work, card, device)
    return found._replace(account=(*lookup.miss(work, card), *found.account))


def _traced(checked: Request) -> tuple[Request, Trace, list[str], list[str]]:
    """The call that kernels are given, and its trace. Then notes, and the ops that keep the epilogue out of it."""
    key, captured = captures.read(checked.epilogue, checked.args) if checked.epilogue else ((), ())
    notes = []
    if key is None and checked.epilogue:
        notes.append(f"It is traced on every call: {captures.doubt(checked.epilogue, checked.args)}")
    try:
        found = traced_with_backward(checked, captured)
    except NeedsValues as needs:
        cause, unfused = f"{needs.line}: the shape of {needs.name} depends on values", [needs.name]
    else:
        nodes = found.program.nodes
        _outs.check_fit(checked, [(nodes[i].shape, nodes[i].dtype) for i in found.program.outputs])
        if found.joint or not needs_gradient(checked, found):
            return checked, found, notes, []
        cause, unfused = f"Its backward cannot be traced ({found.obstacle})", [one.name for one in untraced(found)]
    notes.append(f"{cause}, so all of the epilogue runs in PyTorch.")
    bare = _bare(checked)
    return bare, traced_with_backward(bare, ()), notes, unfused


def _listed(prepared: Prepared, stage: Stage) -> Iterator[Kernel]:
    choice = prepared.choice or prepared.triton
    return (_kernel(kernel, stage) for kernel in (choice.kernels if choice else ()))


def _kernel(compiled: Any, stage: Stage) -> Kernel:
    source, binary = compiled.source, compiled.binary
    registers, spill_bytes = (binary.registers, binary.spill_bytes) if binary else (None, None)
    return Kernel(source.name, source.text, dict(source.config), registers, spill_bytes, stage)


def _sources(prepared: Prepared, kernels: list[Kernel], stage: Stage) -> dict[str, list[str]]:
    """A section for each kernel, which is also added to `kernels`."""
    sections, choice = {}, prepared.choice or prepared.triton
    added = "the headers" if prepared.choice else "the functions that it calls"
    for place, source in enumerate([kernel.source for kernel in choice.kernels] if choice else (), len(kernels)):
        sections[f"Source of {source.name} (.kernels[{place}].source adds {added})"] = source.own_text.splitlines()
    kernels += _listed(prepared, stage)
    return sections


def _backward(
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
        lines.append(f"{_sized(labels[-1], tensors[-1])}, {how}")
    extra = sum(blank(i).nbytes for i in outputs[len(arrived) :])
    lines += [f"{_sized(names[place ^ 1], operands[place ^ 1])}, an operand" for place, w in enumerate(wanted) if w]
    sections = {"Saved for the backward": [*lines, f"That is {extra} bytes beyond the call's arguments and results."]}

    tensors += map(blank, outputs[: len(arrived)])
    labels += [f"the gradient of output {place}" for place in range(len(arrived))]
    inputs, read = [tensors[place] for place in split.inputs], [labels[place] for place in split.inputs]
    settings = backward_settings(work_of(checked, found).settings)
    lines, numbers = [], [found.joint_numbers[slot] for slot in split.numbers]
    sections["Backward"] = lines
    if split.program.outputs:
        work = Work(split.program, (), inputs, META, settings, numbers=numbers)
        prepared, _, account = _selected(work, card, checked.device)
        lines += [*_analysis(split.program, numbers, read), *_plan(prepared), *account]
        lines.append(f"Back end: {prepared.backend}, because {prepared.why}.")
        sections |= _sources(prepared, kernels, "backward")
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
        work, lowered = _lowered(work_of(product, traced(product, ())), sides, card, kernels, "backward")
        prepared, _, account = _selected(work, card, checked.device)
        lines.append(f"The gradient of {next(names)}: {_sizes(prepared.problem)}")
        lines.extend(f"  {line}" for line in (*lowered, *account))
        if prepared.choice and prepared.task:
            lines.append(f"  .kernels[{len(kernels)}]: {_describe(prepared.choice.chosen)}")
            lines.extend(f"  {line}" for line in _traffic(prepared.task))
        elif prepared.triton:
            lines.append(f"  .kernels[{len(kernels)}]: {triton.summary(prepared.triton.config)}")
            lines.extend(f"  {line}" for line in triton.traffic(prepared.triton))
        else:
            lines.append(f"  Back end: {prepared.backend}, because {prepared.why}.")
        kernels.extend(_listed(prepared, "backward"))
        return torch.empty(product.shape, dtype=product.dtype, device=META)

    multiply, operands = multiplier(checked.options, describe), list(map(like, operands))
    for _, terms, dtype in sums:
        group_sums(terms, operands[OFFSETS], dtype, multiply)
    d_acc = torch.empty(checked.shape, dtype=operands[0].dtype, device=META)
    operand_gradients(checked.signature, d_acc, operands, wanted, multiply)
    return lines


def _bind(op: Callable[..., Any], /, *args: Any, **options: Any) -> tuple[Request, Sequence[Tensor]]:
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


def _bare(checked: Request) -> Request:
    options = replace(checked.options, out=None)
    return replace(checked, dtype=held(checked.dtype), epilogue=None, args=(), bias=None, options=options)


def _type(dtype: torch.dtype | None, shape: Any) -> str:
    return "several" if dtype is None else f"{str(dtype).removeprefix('torch.')}{list(shape)}"


def _sized(name: str, tensor: Tensor) -> str:
    return f"{name}: {_type(tensor.dtype, tensor.shape)}, {tensor.nbytes} bytes"


def _sizes(problem: Problem) -> str:
    if problem.ragged:
        sizes = f"M={problem.m}, N={problem.n}, K={problem.pairs[0].k}"
        return f"{sizes}, with {'M' if problem.has_ragged_rows else 'K'} cut into {problem.ragged.groups} groups"
    batch = f"a batch of {problem.batches}, each " if problem.batches > 1 else ""
    return f"{batch}M={problem.m}, N={problem.n}, K={' + '.join(str(pair.k) for pair in problem.pairs)}"


def _problem(checked: Request, prepared: Prepared, card: _target.Target) -> list[str]:
    signature = checked.signature
    lines = [f"{signature.name} on {card.name}: {_sizes(prepared.problem)}"]
    for place, (name, x) in enumerate(zip(signature.operands, checked.operands, strict=True)):
        x = x.mT if place and signature.transposed else x
        stored = f"quantized as {x.format}" if isinstance(x, QuantizedTensor) else f"strides {list(x.stride())}"
        lines.append(f"{name}: {_type(x.dtype, x.shape)}, {stored}")
    return lines


def _analysis(program: Program, numbers: Sequence[Any], inputs: Sequence[str] | None = None) -> Iterator[str]:
    """A backward has `inputs` with names, and no `acc`."""

    def argument(value: Any) -> str:
        if isinstance(value, tuple):
            return f"[{', '.join(map(argument, value))}]"
        return (
            f"%{value.node}"
            if isinstance(value, Ref)
            else repr(numbers[value.slot] if isinstance(value, Number) else value)
        )

    def operation(node: Node) -> str:
        if node.kind in ("acc", "input"):
            return "acc" if node.kind == "acc" else inputs[node.args[0]] if inputs else "a captured tensor"
        given = [*map(argument, node.args), *(f"{name}={argument(value)}" for name, value in node.kwargs)]
        return f"{str(node.op).split('.')[1] if node.op else node.kind}({', '.join(given)})"

    for i, node in list(enumerate(program.nodes))[inputs is not None :]:
        yield f"{f'%{i}: {_type(node.dtype, node.shape)} = {operation(node)}':72} {node.line or ''}"
    yield f"Returns {', '.join(f'%{i}' for i in program.outputs)}."


def _plan(prepared: Prepared) -> list[str]:
    plan = prepared.plan
    if plan is None:
        return ["The product is empty."]
    lines = [_columns(plan.columns, prepared.problem.n)]
    if prepared.task:
        lines += _traffic(prepared.task)
    elif prepared.triton:
        lines += triton.traffic(prepared.triton)
    middle = "product" if prepared.problem.pairs else "kernel"
    for when, nodes in (("Before", plan.head), ("After", plan.tail)):
        if shown := [f"%{plan.origins[i]}" for i in nodes]:
            lines.append(f"{when} the {middle}, PyTorch computes {', '.join(dict.fromkeys(shown))}.")
    for entry in plan.unfused:
        where = f", at {entry.line}" if entry.line else ""
        lines.append(f"Not fused: {entry.name}{where}" + (f": {entry.reason}." if entry.reason else "."))
    if not plan.unfused:
        lines.append("A kernel could fuse everything." if prepared.backend == "torch" else "Everything is fused.")
    return lines


def _columns(columns: ColumnMap, count: int) -> str:
    if columns.parts == 1:
        return "Each column of acc stands alone."
    if columns.run == 1:
        return f"Every {columns.parts} neighbouring columns of acc meet in one thread."
    within = "" if columns.run * columns.parts == count else f", within every {columns.run * columns.parts},"
    return f"{columns.parts} columns of acc that lie {columns.run} apart{within} meet in one thread."


def _traffic(task: Task) -> Iterator[str]:
    for name, operand in zip("ABCD", task.operands.sides, strict=False):
        major = "K" if operand.k_major else "M" if name in "AC" else "N"
        copied = f", from a copy made at each call because {operand.copy.reason}" if operand.copy else ""
        yield f"Operand {name} is loaded {major}-major{copied}."
    moved = [(access.node, access.path) for access in task.reads + task.writes if access.node is not None]
    yield from dict.fromkeys(f"%{task.plan.origins[node]} is {PATHS[path]}." for node, path in moved)


def _describe(candidate: Candidate) -> str:
    config = candidate.config
    schedule = "ping-pong" if config.pingpong else "cooperative" if config.consumers > 1 else "one consumer"
    cluster = f"{config.cluster_m}x{config.cluster_n}"
    split = f", split {config.split_k}" if config.split_k > 1 else ""
    return f"{config.block_m}x{config.block_n} {schedule}, cluster {cluster}, {config.stages} stages{split}"


def _candidates(choice: Choice) -> list[str]:
    candidates = choice.candidates
    lines = [f"{'config':56}{'tiles':>8}{'waves':>7}{'estimate':>13}  bound by"]
    for one in candidates[:SHOWN_CANDIDATES]:
        lines.append(f"{_describe(one):56}{one.tiles:8}{one.waves:7}{one.microseconds:10.1f} us  {one.bound}")
    if len(candidates) > SHOWN_CANDIDATES:
        lines.append(f"and {len(candidates) - SHOWN_CANDIDATES} slower ones")
    return lines


def _selection(choice: Choice, checked: Request, why: str | None) -> Iterator[str]:
    pinned = checked.options.config
    is_first = choice.candidates[0] in (choice.chosen, *choice.spilled)
    among = "of all" if is_first else "of the few that serve every row count"
    among += f" with config={dict(pinned)}" if pinned else ""
    yield f"Chosen: {_describe(choice.chosen)}. {why or f'The cost model gives it the least time {among}.'}"
    for candidate in choice.spilled:
        yield f"Passed over, as it ran out of registers: {_describe(candidate)}."
    yield f"config={choice.chosen.config.fields}"
    binary = choice.kernels[0].binary
    usage = f"{binary.spill_bytes} bytes spilled" if binary else "not compiled, as NVRTC is not installed"
    yield f"{choice.chosen.staging.shared_bytes} bytes of shared memory; {usage}."
    if choice.scratch:
        yield f"Each call allocates {sum(choice.scratch):,} bytes of scratch memory."
