"""Runs an epilogue on meta tensors and returns what it did, as a program."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from gemmsmith._epilogue import shapes
from gemmsmith._epilogue.backward import Backward
from gemmsmith._epilogue.builder import Builder, Origin
from gemmsmith._epilogue.bundles import Bundled
from gemmsmith._epilogue.calls import Calls
from gemmsmith._epilogue.lines import line_at, located, refusal, user_line
from gemmsmith._epilogue.recorder import NeedsValues, Recorder
from gemmsmith._epilogue.spare import RaggedBuilder
from gemmsmith._errors import EpilogueError
from gemmsmith._ir import Line, Program, Ref, Trace
from gemmsmith._torch import dispatch_modes, dispatch_state, only_dispatch_mode, views_in_force

__all__ = ["NeedsValues", "active_recorder", "is_tracing", "trace"]


def trace(
    epilogue: Callable[..., Any] | None,
    args: tuple[Any, ...],
    known: Sequence[Tensor],
    shape: tuple[int, ...],
    dtype: torch.dtype,
    device: torch.device,
    bias: Tensor | None = None,
    *,
    values: dict[int, Any] | None = None,
    evaluate: Callable[..., None] | None = None,
    acc_gradient: bool | None = None,
    ragged_rows: bool = False,
    distributed: bool = False,
) -> Trace:
    """Traces `epilogue(acc + bias, *args)` for a contiguous `acc` of `shape` and `dtype` on `device`.

    `known` are the distinct tensors that it may read, `bias` among them. They come first in `Trace.inputs`. An input
    may be on another device than the product: constants are on the CPU, and so may be what eager PyTorch allows there.

    Raises `NeedsValues` if a shape cannot be known without running an op. To finish then, pass `values={0: product}`,
    with the product as it is held, and the reference back end's `evaluate`. Nodes are then computed as they are
    needed, once each, and on return `values` holds the program's outputs.

    Unless `acc_gradient` is None, the backward is traced too: for each input that requires a gradient, and for `acc`
    if it is True. With `ragged_rows`, rows that are in no group reach no result. With `distributed`, inputs may be
    DTensors, and the program is that of their whole values.
    """
    builder = (RaggedBuilder if ragged_rows else Builder)(tuple(shape), dtype)
    builder.is_limited = True
    bias_slot = None if bias is None else [id(t) for t in known].index(id(bias))
    acc = 0 if bias is None or bias_slot is None else _add_bias(builder, bias_slot, bias)
    recorder, backward = None, None
    outputs, container, own_gradient = [acc], None, False
    if epilogue is not None or acc_gradient is not None:
        recorder = Recorder(builder, known, device)
        recorder.distributed = distributed
        with_gradient = torch.is_grad_enabled()
        # In inference mode, composite ops such as `chunk` and `to` would reach the recorder whole.
        with torch.inference_mode(False), views_in_force(), torch.set_grad_enabled(with_gradient):
            if values is not None and evaluate is not None:
                recorder.compute = _computer(recorder, values, evaluate)
            if acc_gradient is not None:
                backward = Backward(recorder, acc_gradient, bias_slot)
            with backward.watching() if backward else nullcontext():
                tensors, container = _record(recorder, epilogue or _unchanged, acc, args, backward)
                outputs = [_output(recorder, tensor) for tensor in tensors]
                own_gradient = with_gradient and recorder.without_gradient
                if backward:
                    backward.record(tensors)

    met, constants = (recorder.inputs, recorder.constants) if recorder else (known, [])
    order = [slot for slot in range(len(met)) if slot not in constants] + constants
    slots = {old: new for new, old in enumerate(order) if old != new}
    program, numbers, positions = builder.finish(outputs, slots)
    inputs = tuple(met[slot] for slot in order)
    if values is not None and evaluate is not None:
        computed = {new: values[old] for new, old in enumerate(positions) if old in values}
        values.clear()
        values.update(computed)
        evaluate(program, [i for i in range(len(positions)) if i not in computed], values, inputs, numbers, device)
    found = Trace(program, inputs, numbers, len(constants), container, own_gradient)
    return backward.added_to(found, outputs, slots) if backward else found


def _unchanged(acc: Tensor) -> Tensor:
    return acc


def is_tracing() -> bool:
    """Whether this thread is inside an epilogue that is being traced, where only plain PyTorch ops can run."""
    return active_recorder() is not None


def active_recorder() -> Recorder | None:
    return next((mode for mode in dispatch_modes() if isinstance(mode, Recorder)), None)


def _add_bias(builder: Builder, slot: int, bias: Tensor) -> int:
    shape, dtype = builder.nodes[0].shape, builder.nodes[0].dtype
    assert dtype is not None
    if bias.ndim > len(shape) or any(b not in (1, n) for b, n in zip(bias.shape[::-1], shape[::-1], strict=False)):
        raise ValueError(f"bias has shape {list(bias.shape)}, which does not broadcast to the product's {list(shape)}")
    builder.origin = Origin("bias", None)
    addend = builder.cast(builder.input(slot, tuple(bias.shape), bias.dtype), dtype)
    return builder.add("op", (Ref(0), Ref(addend)), shape, dtype, torch.ops.aten.add.Tensor)


def _record(
    recorder: Recorder, epilogue: Callable[..., Any], acc: int, args: tuple[Any, ...], backward: Backward | None
) -> tuple[list[Tensor], Any]:
    """Runs the epilogue. Returns the stand-ins for its outputs, and what puts those back in their container."""
    calls, product = Calls(recorder), recorder.builder.nodes[0]
    assert product.dtype is not None
    try:
        with only_dispatch_mode(recorder):
            stand_in = backward.start(acc) if backward else recorder.start(product.shape, product.dtype, acc)
            with calls:
                result = epilogue(stand_in, *args)
    except Exception as error:
        if recorder.stopped_by is not None and recorder.stopped_by is not error:
            raise recorder.stopped_by from None
        if calls.failure is None or calls.failure[0] is not error or isinstance(error, EpilogueError | NeedsValues):
            raise
        # PyTorch's own error keeps its type, for callers that catch it, and gains the user's line.
        message = located(calls.failure[1], "the epilogue fails here.", str(error))
        if type(error) is RuntimeError:
            raise EpilogueError(message) from error
        if type(error) in (IndexError, TypeError, ValueError):
            raise type(error)(message) from error
        raise
    finally:
        # Each of these closes a reference cycle, which would keep the caller's tensors alive until a collection.
        stopped_by, recorder.stopped_by, recorder.compute, calls.failure = recorder.stopped_by, None, None, None
    if stopped_by is not None:
        try:
            raise stopped_by
        finally:
            del stopped_by
    tensors, container = _unpack(result, epilogue)
    bundles = [b if (b := recorder.bundles.get(id(t))) and b.node == recorder.node(t) else None for t in tensors]
    if any(bundles):
        tensors = [part for t, b in zip(tensors, bundles, strict=True) for part in (b.tensors if b else [t])]
        container = Bundled(bundles, container)
    return [recorder.stand_in(tensor) for tensor in tensors], container


def _unpack(result: Any, epilogue: Callable[..., Any]) -> tuple[Sequence[Tensor], Any]:
    if isinstance(result, Tensor):
        return [result], None
    if isinstance(epilogue, type):
        raise refusal(user_line(), f"is the class {epilogue.__name__}", f"Pass an instance: {epilogue.__name__}().")
    what = "None" if result is None else f"a value of type {type(result).__name__}"
    if isinstance(result, tuple | list):
        others = [type(entry).__name__ for entry in result if not isinstance(entry, Tensor)]
        if result and not others:
            return result, getattr(type(result), "_make", type(result))
        what = f"a {type(result).__name__} that holds {f'a value of type {others[0]}' if others else 'nothing'}"
    raise refusal(_definition(epilogue), f"returns {what}", "Return a tensor, or a flat tuple of tensors.")


def _definition(epilogue: Callable[..., Any]) -> Line | None:
    code = getattr(inspect.unwrap(getattr(epilogue, "forward", epilogue)), "__code__", None)
    return user_line() if code is None else line_at(code.co_filename, code.co_firstlineno)


def _output(recorder: Recorder, tensor: Tensor) -> int:
    """Everything is computed on the product's device, so an output that belongs elsewhere is moved last."""
    node, device = recorder.node(tensor), recorder.device_of(tensor)
    if isinstance(recorder.builder, RaggedBuilder):
        node = recorder.builder.output(node)
    if device == recorder.device or recorder.device == shapes.META:
        return node
    recorder.builder.origin = Origin("to", recorder.builder.origin.line)
    move, options = torch.ops.aten._to_copy.default, (("device", device),)
    return recorder.builder.add("op", (Ref(node),), tuple(tensor.shape), tensor.dtype, move, options)


def _computer(recorder: Recorder, values: dict[int, Any], evaluate: Callable[..., None]) -> Callable[[int], Any]:
    """A function that computes all nodes up to the one it is given, as the caller would: with its gradients."""
    restore, with_gradient, builder = dispatch_state(), torch.is_grad_enabled(), recorder.builder

    def compute(last: int) -> Any:
        pending = [i for i in range(last + 1) if i not in values]
        program = Program(tuple(builder.nodes), ())
        with restore(), torch.set_grad_enabled(with_gradient):
            evaluate(program, pending, values, recorder.inputs, builder.numbers, recorder.device, range(last + 1))
        return values[last]

    return compute
