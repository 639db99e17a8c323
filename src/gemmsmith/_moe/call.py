"""One call of a layer. A call like an earlier one is a key, a look-up and the launches."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor, get_default_dtype, is_grad_enabled

from gemmsmith import _call
from gemmsmith._epilogue import captures
from gemmsmith._epilogue.trace import is_tracing
from gemmsmith._formats import Format
from gemmsmith._invariance import state
from gemmsmith._moe import composed, programs
from gemmsmith._moe.arguments import Tensors, check, check_out, format_in, narrowed
from gemmsmith._moe.engine import Engine
from gemmsmith._moe.layer import Layer
from gemmsmith._problem import ALIGNMENT
from gemmsmith._request import Options
from gemmsmith._torch import any_autocast, dispatch_mode_count, in_forward_ad, is_distributed, no_autocast


def call(given: Sequence[Any], activation: Any, args: tuple[Any, ...], options: dict[str, Any]) -> Tensor:
    """`given` are the fields of `Tensors`."""
    if dispatch_mode_count() and is_tracing():
        raise ValueError("moe cannot be called inside an epilogue. Call it first, and pass its result in.")
    modes = None
    if any_autocast():
        given, modes = narrowed(given)
    layer, tensors = ready(given, activation, args, options, modes)
    if layer is None:
        if any(map(is_distributed, tensors)):
            return _repeated(given, activation, args, options)
        result = composed.layer(Tensors(*given), activation, args, options)
    elif modes is None:
        result = layer(tensors)
    else:
        with no_autocast():
            result = layer(tensors)
    if not options or (out := options.get("out")) is None:
        return result
    check_out(out, result)
    return out.copy_(result)  # type: ignore[no-any-return]


def _repeated(given: Sequence[Any], activation: Any, args: tuple[Any, ...], options: dict[str, Any]) -> Tensor:
    """DTensors are gathered, and every rank runs the whole layer."""
    from gemmsmith._sharding import eager, tensors  # imports DTensor, which takes a second

    tensors.check_operands(Tensors._fields, given, captures.read(activation, args)[1])
    whole, settings = Tensors(*map(tensors.whole, given)), {k: v for k, v in options.items() if k != "out"}
    check(whole, activation, settings)
    activation, args = eager.lifted(activation, args, whole.x, (whole.expert_ids.numel(), whole.w_in.shape[1]))
    result = tensors.replicated(call(whole, activation, args, settings), given)
    return result if options.get("out") is None else eager.written(result, options["out"])


def ready(
    given: Sequence[Any], activation: Any, args: tuple[Any, ...], options: Mapping[str, Any], modes: Any = None
) -> tuple[Layer | None, list[Any]]:
    """The layer, or None where the composed one must do, and the tensors that it takes."""
    try:
        reads, captured = captures.read(activation, args)
        tensors = [*given, *captured]
        chosen = _call.options_key(options, []) if options else None
        key: tuple[Any, ...] = (
            reads, "moe", chosen, modes, is_grad_enabled(), in_forward_ad(), get_default_dtype(), state.on,
        )  # fmt: skip
        for t in tensors:
            key += (None,) if t is None else (
                t.shape, t.stride(), t.dtype, t.device, t.requires_grad, t.is_neg(), type(t), t.data_ptr() % ALIGNMENT,
            )  # fmt: skip
        if (known := _call._ready.get(key)) is None and (formats := _call.formats_key(given)):
            known = _call._ready.get(key := key + formats)
    except (AttributeError, TypeError, RuntimeError):
        _call.refuse_keyless(check(Tensors(*given), activation, options), activation, args, given)
        raise
    if known is None:
        if any(map(is_distributed, tensors)):
            return None, tensors
        checked = check(Tensors(*given), activation, options)
        try:
            known = build(
                Engine(given[0].device, checked), Tensors(*given), activation, args, checked, format_in(options)
            )
        except programs.Unfit:
            known = _composed
        _call._ready.remember(key, known)
    return known if isinstance(known, Layer) else None, tensors


def build(
    engine: Engine,
    tensors: Tensors,
    activation: Callable[..., Any],
    args: tuple[Any, ...],
    options: Options,
    format: Format | None,
) -> Layer:
    reads, captured = captures.read(activation, args)
    present = [t for t in (*tensors, *captured) if t is not None]
    if reads is None:
        raise programs.Unfit("what it reads cannot be followed")
    if in_forward_ad() or any(t.is_neg() for t in present):
        raise programs.Unfit("a tensor is a negated view, or may have a tangent")
    trains = is_grad_enabled() and any(t.requires_grad for t in present)
    return Layer(engine, tensors, programs.activation_of(tensors, activation, args, captured, trains, format), options)


def _composed(*_: Any) -> None:
    """Holds the place of a layer that cannot be built."""
