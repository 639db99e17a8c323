"""One call, from its arguments to its results. A call like an earlier one is a key, a look-up and a launch."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, get_default_dtype, is_grad_enabled

from gemmsmith import _autograd, _outs, _target, _warn
from gemmsmith._backends import reference
from gemmsmith._epilogue import captures
from gemmsmith._epilogue.plan import Unfused
from gemmsmith._epilogue.trace import NeedsValues, is_tracing
from gemmsmith._ir import VIEWS, Trace, held
from gemmsmith._overlap import overlaps
from gemmsmith._prepare import Prepared, prepare, traced
from gemmsmith._problem import ALIGNMENT
from gemmsmith._request import FLOATS, MATMUL, Request, Signature, check_tensor, request
from gemmsmith._run import KernelRunner, TorchRunner, finish
from gemmsmith._torch import any_autocast, dispatch_mode_count, in_forward_ad, no_autocast

MAX_CACHED = 4096  # calls, and runners

# It takes a, b, the captures, the bias and the tensors of `out`; their addresses; and the `out` option itself.
Ready = Callable[[Sequence[Tensor], list[int], Any], Any]
Cached = TypeVar("Cached")

_ready: dict[Hashable, Ready] = {}  # by all that a call's trace depends on
_runners: dict[Hashable, tuple[Prepared, KernelRunner | TorchRunner]] = {}  # by program, whatever its numbers
_lock = threading.Lock()


def call(
    signature: Signature, a: Any, b: Any, epilogue: Any, args: tuple[Any, ...], bias: Any, options: dict[str, Any]
) -> Any:
    if dispatch_mode_count() and is_tracing():
        return _inside_epilogue(request(signature, a, b, epilogue, args, bias, options))
    modes: Any = None
    if any_autocast():
        a, b, modes = autocast(a, b)
    try:
        reads, captured = (args, ()) if epilogue is None else captures.read(epilogue, args)
        tensors = [a, b, *captured] if bias is None else [a, b, *captured, bias]
        chosen = _options_key(options, tensors) if options else None
        addresses = [tensor.data_ptr() for tensor in tensors]
        layouts = [
            (t.shape, t.stride(), t.dtype, t.device, t.requires_grad, type(t), address % ALIGNMENT)
            for t, address in zip(tensors, addresses)  # noqa: B905
        ]
        kind = (signature.transposed, bias is None, chosen, *layouts)
        key = (reads, modes, is_grad_enabled(), in_forward_ad(), get_default_dtype(), kind)
        ready = _ready.get(key)
    except (AttributeError, TypeError, RuntimeError):
        _name_the_fault(request(signature, a, b, epilogue, args, bias, options))
        raise
    if ready is not None:
        return ready(tensors, addresses, options.get("out") if options else None)
    checked = request(signature, a, b, epilogue, args, bias, options)
    return _first_call(checked, captured, tensors, addresses, kind, None if reads is None else key)


def autocast(a: Any, b: Any) -> tuple[Any, Any, Hashable]:
    """The operands as `F.linear` would cast them, and the dtype in force."""
    kind = a.device.type if isinstance(a, Tensor) else None
    if kind is None or not torch.amp.is_autocast_available(kind) or not torch.is_autocast_enabled(kind):
        return a, b, "elsewhere"
    dtype = torch.get_autocast_dtype(kind)
    a, b = (x.to(dtype) if isinstance(x, Tensor) and x.dtype in FLOATS else x for x in (a, b))
    return a, b, dtype


def _options_key(options: Mapping[str, Any], tensors: list[Tensor]) -> Hashable:
    """Also appends the tensors of `out`. Types are in the key because 1 equals True, and only one of them is valid."""
    parts: list[Hashable] = []
    for name, value in options.items():
        if name == "out" and value is not None:
            outs = value if isinstance(value, tuple | list) else (value,)
            tensors += [out for out in outs if out is not None]
            value = tuple(out is None for out in outs)
        elif name == "config" and isinstance(value, Mapping):
            value = tuple((field, type(entry), entry) for field, entry in value.items())
        parts.append((name, type(options[name]) is bool, isinstance(options[name], Mapping), value))
    return tuple(parts)


def _name_the_fault(checked: Request) -> None:
    """Raises a clear error for what kept a key from being made, if `request` has not."""
    for out in checked.outs:
        if out is not None:
            check_tensor("out", out)
    for field, value in (checked.options.config or {}).items():
        if not isinstance(value, Hashable):
            raise ValueError(f"config: {field}={value!r} is not possible. It must be a number.")
    for tensor in captures.read(checked.epilogue, checked.args)[1] if checked.epilogue else ():
        check_tensor("a captured tensor", tensor)


def _remember(cache: dict[Hashable, Cached], key: Hashable, value: Cached) -> None:
    with _lock:
        if len(cache) >= MAX_CACHED:
            del cache[next(iter(cache))]
        cache[key] = value


def _first_call(
    checked: Request,
    captured: Sequence[Tensor],
    tensors: list[Tensor],
    addresses: list[int],
    kind: Hashable,
    key: Hashable,
) -> Any:
    try:
        found = traced(checked, captured)
    except NeedsValues as needs:
        return _with_values(checked, captured, needs)
    known = len(captured) + (checked.bias is not None)
    if key is None:
        assert checked.epilogue is not None
        _warn.retracing(captures.doubt(checked.epilogue, checked.args))
    elif len(found.inputs) - found.constants > known:
        key = None
        _warn.retracing(f"{found.program.nodes[-1].line}: it reads a tensor by a path that cannot be followed.")
    _outs.check_fit(
        checked, [(found.program.nodes[i].shape, found.program.nodes[i].dtype) for i in found.program.outputs]
    )

    if _needs_gradient(checked, found):
        return _with_gradient(checked, found)
    ready = _make_ready(checked, found, known, kind)
    if key is not None:
        _remember(_ready, key, ready)
    return ready(tensors, addresses, checked.options.out)


def _runner(checked: Request, found: Trace, known: int, kind: Hashable) -> tuple[Prepared, KernelRunner | TorchRunner]:
    others = [(t.stride(), t.device, t.data_ptr() % ALIGNMENT) for t in found.inputs[known:]]
    key = (found.program, kind, *others)
    if (made := _runners.get(key)) is None:
        prepared = prepare(checked, found, _target.of_device(checked.a.device))
        made = prepared, (KernelRunner if prepared.backend == "hopper" else TorchRunner)(checked, prepared)
        _remember(_runners, key, made)
    return made


def _make_ready(checked: Request, found: Trace, known: int, kind: Hashable) -> Ready:
    """What is returned holds on to no tensor of the user's."""
    prepared, runner = _runner(checked, found, known, kind)
    notice = _warn.Notice(prepared.plan.unfused) if prepared.plan and prepared.plan.unfused else None
    signature, numbers, container, others = checked.signature, found.numbers, found.container, found.inputs[known:]
    if isinstance(runner, KernelRunner) and runner.is_bare and not checked.outs:
        slots = [runner.nodes[i].args[0] for i in runner.plan.loaded]
        if all(slot < known and found.inputs[slot].device == runner.device for slot in slots):
            return _bare_launch(runner, [0, 1, *(2 + slot for slot in slots)], numbers, container)

    def run(tensors: Sequence[Tensor], _: list[int], out: Any) -> Any:
        a, b, inputs = tensors[0], tensors[1], [*tensors[2 : 2 + known], *others]
        if notice:
            notice.give()
        if out is None:
            return _contained(runner(a, b, inputs, numbers), container)
        outs = (out,) if isinstance(out, Tensor) else out
        _outs.check_memory(signature, a, b, outs)
        if not (isinstance(runner, KernelRunner) and prepared.writes_out):
            return _contained(_outs.deliver(runner(a, b, inputs, numbers), outs), container)
        written = [(place, out) for place, out in enumerate(outs) if out is not None]
        for slot, capture in enumerate(inputs):
            for place, target in written:
                same = target.data_ptr() == capture.data_ptr()
                if not (same and runner.updates_in_place(place, slot)) and overlaps(target, capture):
                    inputs[slot] = _snapshot(capture)
        results = runner(a, b, inputs, numbers, outs)
        torch.autograd.graph.increment_version([target for _, target in written])
        return _contained(results, container)

    return run


def _bare_launch(runner: KernelRunner, places: list[int], numbers: Sequence[Any], container: Any) -> Ready:
    """The usual case, with nothing in it that is not needed."""
    launch, packed, results = runner.launch, runner.launch.pack_numbers(numbers), runner.results

    def run_one(tensors: Sequence[Tensor], addresses: list[int], _: None) -> Any:
        result = tensors[0].new_empty(shape, dtype=dtype)
        launch([*map(addresses.__getitem__, places), result.data_ptr()], packed)
        return result

    def run_several(tensors: Sequence[Tensor], addresses: list[int], _: None) -> Any:
        made = [tensors[0].new_empty(shape, dtype=dtype) for shape, dtype in results]
        launch([*map(addresses.__getitem__, places), *map(Tensor.data_ptr, made)], packed)
        return container(made)

    shape, dtype = results[0]
    return run_one if container is None else run_several


def _snapshot(tensor: Tensor) -> Tensor:
    """A copy with the same strides and alignment."""
    skipped = tensor.data_ptr() % ALIGNMENT // tensor.itemsize
    length = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    copy = tensor.new_empty(skipped + length)
    copy[skipped:] = tensor.detach().as_strided((length,), (1,))
    return copy.as_strided(tensor.shape, tensor.stride(), skipped)


def _contained(results: Sequence[Tensor], container: Any) -> Any:
    return results[0] if container is None else container(results)


def _needs_gradient(checked: Request, found: Trace | None) -> bool:
    read = [found.inputs[node.args[0]] for node in found.program.nodes if node.kind == "input"] if found else []
    tensors = (checked.a, checked.b, *read, *(out for out in checked.outs if out is not None))
    if in_forward_ad() and any(torch.autograd.forward_ad.unpack_dual(t).tangent is not None for t in tensors):
        raise NotImplementedError("Forward-mode gradients are not supported. Use backward().")
    needed = is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    if needed and any(out is not None for out in checked.outs):
        raise ValueError("out cannot be used where a gradient is needed. Leave it out, or call under torch.no_grad().")
    return needed


def _multiplier(**options: Any) -> _autograd.Multiply:
    def multiply(a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
        with no_autocast():
            result: Tensor = call(MATMUL, a, b, None, (), None, {"out_dtype": dtype, **options})
        return result

    return multiply


def _multipliers(checked: Request) -> tuple[_autograd.Multiply, _autograd.Multiply]:
    """For the product itself, and for those of its backward, which have other shapes than `config` was meant for."""
    backend = checked.options.backend
    return _multiplier(backend=backend, config=checked.options.config), _multiplier(backend=backend)


def _with_gradient(checked: Request, found: Trace) -> Any:
    computed = [node for node in found.program.nodes if node.kind not in (*VIEWS, "acc", "input") and node.line]
    if computed:
        _warn.Notice([Unfused(node.name, node.line, "the call needs gradients") for node in computed]).give()
    return _contained(_autograd.differentiable(checked, found, *_multipliers(checked)), found.container)


def _with_values(checked: Request, captured: Sequence[Tensor], needs: NeedsValues) -> Any:
    """An epilogue whose shapes depend on its values is traced as it runs, after the bare product."""
    _warn.Notice([Unfused(needs.name, needs.line, "its result's shape is not known until it runs")]).give()
    _needs_gradient(checked, None)
    values = {0: _autograd.product(checked, held(checked.dtype), *_multipliers(checked))}
    found = traced(checked, captured, values=values, evaluate=reference.evaluate)
    _needs_gradient(checked, found)
    results = finish(found.program, (), values, found.inputs, found.numbers, checked.a.device)
    _outs.check_fit(checked, [(tuple(result.shape), result.dtype) for result in results])
    if checked.outs:
        _outs.check_memory(checked.signature, checked.a, checked.b, checked.outs)
        results = _outs.deliver(results, checked.outs)
    return _contained(results, found.container)


def _inside_epilogue(checked: Request) -> Any:
    """A product that another's epilogue calls is traced as part of that epilogue."""
    if checked.outs:
        raise ValueError("out cannot be used inside an epilogue.")
    a, b = (x.to(held(x.dtype)) for x in (checked.a, checked.b))
    acc = reference.product(a, b).reshape(checked.shape)
    acc = (acc if checked.bias is None else acc + checked.bias).to(checked.dtype)
    return checked.epilogue(acc, *checked.args) if checked.epilogue else acc
