"""Tracks which traced tensors share memory, so that a write through one view shows in all the others."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from gemmsmith._epilogue.builder import Builder, Origin, Shape, leaves, mapped, resized
from gemmsmith._epilogue.lines import refusal
from gemmsmith._ir import Ref
from gemmsmith._torch import Op, schema

aten = torch.ops.aten

_RESHAPES = {"view", "_unsafe_view", "_reshape_alias", "squeeze", "unsqueeze", "alias"}
_SPLITS = {"split", "split_with_sizes", "unsafe_split", "unsafe_split_with_sizes"}
# Their schemas do not admit that they return views.
UNDECLARED_VIEWS = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"}
_INVERSES = {
    "view_as_real": aten.view_as_complex.default,
    "view_as_complex": aten.view_as_real.default,
    "_conj": aten._conj.default,
    "_neg_view": aten._neg_view.default,
}


@dataclass(eq=False, slots=True)
class Memory:
    """What a tensor and all of its views share."""

    node: int  # the present contents
    shape: Shape
    strides: Shape
    offset: int
    device: torch.device  # where eager PyTorch would have it
    captured: bool


class Step(NamedTuple):
    """How a view is made from its parent."""

    kind: Literal["reshape", "permute", "expand", "slice", "bitcast", "detach", "op"]
    shape: Shape
    dtype: torch.dtype
    detail: tuple[Any, ...] = ()


@dataclass(eq=False, slots=True)
class Value:
    """A traced tensor: all of `memory`, or a view of `parent`."""

    memory: Memory
    parent: Value | None = None
    step: Step | None = None
    origin: Origin | None = None
    node: int = -1
    made_from: int = -1  # `node` holds while this is `memory.node`

    def chain(self) -> list[tuple[Value, Step]]:
        """Each step from this view up to its memory, with the parent that it applies to."""
        found, value = [], self
        while value.parent is not None and value.step is not None:
            found.append((value.parent, value.step))
            value = value.parent
        return found


def view(value: Value, steps: list[Step], origin: Origin) -> Value:
    for step in steps:
        value = Value(value.memory, value, step, origin)
    return value


def views(
    value: Value, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any], made: Any, origin: Origin
) -> list[Value]:
    """The value of each tensor in `made`, which is what the view op returned."""
    name, source = schema(op).name, args[0]
    if name == "as_strided":
        whole = value.chain()[-1][0] if value.parent else value
        return [view(whole, _strided(value.memory, made, origin), origin)]
    bound = schema(op).bind(args, kwargs)
    if name in _SPLITS or name == "unbind":
        dim, start, found = bound["dim"] % source.ndim, 0, []
        for part in made:
            size = 1 if name == "unbind" else part.shape[dim]
            found.append(view(value, _part(source, part, dim, start, size), origin))
            start += size
        return found
    if isinstance(made, Tensor):
        return [view(value, _steps(op, source, made, bound), origin)]
    return [
        view(value, [Step("op", tuple(part.shape), part.dtype, (op, _rest(bound), position))], origin)
        for position, part in enumerate(made)
    ]


def _steps(op: Op, source: Tensor, made: Tensor, bound: dict[str, Any]) -> list[Step]:
    name, shape, dtype = schema(op).name, tuple(made.shape), made.dtype
    if dtype != source.dtype or op is aten.view.dtype:
        if dtype.itemsize == source.dtype.itemsize:
            return [Step("bitcast", shape, dtype)]
    elif name in _RESHAPES:
        return [Step("reshape", shape, dtype)]
    elif name == "expand":
        return [Step("expand", shape, dtype)]
    elif name == "detach":
        return [Step("detach", shape, dtype)]
    elif name == "permute":
        return [Step("permute", shape, dtype, tuple(d % len(shape) for d in bound["dims"]))]
    elif name in ("t", "transpose"):
        dims = list(range(len(shape)))
        if len(dims) > 1:
            first, second = bound.get("dim0", 0), bound.get("dim1", 1)
            dims[first], dims[second] = dims[second], dims[first]
        return [Step("permute", shape, dtype, tuple(dims))]
    elif name == "slice":
        dim = bound["dim"] % source.ndim
        start = slice(bound["start"], None).indices(source.shape[dim])[0]
        return [Step("slice", shape, dtype, (dim, start, bound["step"]))]
    elif name == "select":
        dim = bound["dim"] % source.ndim
        return _part(source, made, dim, bound["index"] % source.shape[dim], 1)
    return [Step("op", shape, dtype, (op, _rest(bound), None))]


def _rest(bound: dict[str, Any]) -> tuple[Any, ...]:
    return tuple(mapped(lambda argument: argument, list(bound.values())[1:]))


def _part(source: Tensor, made: Tensor, dim: int, start: int, size: int) -> list[Step]:
    cut = Step("slice", resized(tuple(source.shape), dim, size), made.dtype, (dim, start, 1))
    return [cut] if made.ndim == source.ndim else [cut, Step("reshape", tuple(made.shape), made.dtype)]


def _strided(memory: Memory, made: Tensor, origin: Origin) -> list[Step]:
    """Strides refer to the layout that eager PyTorch would have, so the elements are first put in that order."""
    order = tuple(sorted(range(len(memory.shape)), key=lambda d: -memory.strides[d]))
    ordered = tuple(memory.shape[d] for d in order)
    count, offset = math.prod(ordered), int(made.storage_offset()) - memory.offset
    dense = all(ordered[i] == 1 or memory.strides[d] == math.prod(ordered[i + 1 :]) for i, d in enumerate(order))
    last = offset + sum((size - 1) * stride for size, stride in zip(made.shape, made.stride(), strict=True))
    if not dense or offset < 0 or (made.numel() and last >= count):
        raise refusal(
            origin.line,
            "uses as_strided on memory that the tensor does not cover",
            "Make that view outside the epilogue and pass it in.",
        )
    shape = tuple(made.shape)
    return [
        Step("permute", ordered, made.dtype, order),
        Step("reshape", (count,), made.dtype),
        Step("op", shape, made.dtype, (aten.as_strided.default, (shape, made.stride(), offset), None)),
    ]


def read(builder: Builder, value: Value) -> int:
    """The node for what `value` holds now. A view's nodes are made on demand, and again after a write."""
    contents, stale = value.memory.node, []
    while value.parent is not None and value.made_from != contents:
        stale.append(value)
        value = value.parent
    node = contents if value.parent is None else value.node
    origin = builder.origin
    for value in reversed(stale):
        assert value.step is not None and value.origin is not None
        builder.origin = value.origin
        node = _apply(builder, value.step, node)
        value.node, value.made_from = node, contents
    builder.origin = origin
    return node


def _apply(builder: Builder, step: Step, x: int) -> int:
    source = builder.nodes[x]
    match step.kind:
        case "reshape":
            return builder.reshape(x, step.shape)
        case "permute":
            return builder.permute(x, step.detail)
        case "expand":
            return builder.expand(x, step.shape)
        case "slice":
            dim, start, stride = step.detail
            return builder.slice(x, dim, start, step.shape[dim], stride)
        case "bitcast":
            return builder.bitcast(x, step.dtype)
        case "detach":
            if source.op is aten.detach.default:
                return x
            return builder.add("op", (Ref(x),), step.shape, step.dtype, aten.detach.default)
    op, rest, position = step.detail
    if position is None:
        dtype = step.dtype if _changes_elements(step) else source.dtype
        return builder.add("op", (Ref(x), *rest), step.shape, dtype, op)
    parts = builder.add("op", (Ref(x), *rest), (), None, op)
    return builder.add("item", (Ref(parts), position), step.shape, source.dtype)


def _changes_elements(step: Step) -> bool:
    return step.kind == "op" and (step.detail[0] is aten.view.dtype or schema(step.detail[0]).name in _INVERSES)


def write(builder: Builder, value: Value, node: int) -> None:
    """Makes `value` hold `node`, by working out what its whole memory then holds."""
    chain, contents = value.chain(), node
    # These steps may show an element twice, or in a pattern that no slice describes.
    irregular = [
        i
        for i, (parent, step) in enumerate(chain)
        if (step.kind == "op" and not _changes_elements(step))
        or (step.kind == "expand" and math.prod(step.shape) != math.prod(builder.nodes[read(builder, parent)].shape))
    ]
    if irregular:
        top = irregular[-1]
        contents = _scatter(builder, read(builder, chain[top][0]), [step for _, step in chain[top::-1]], contents)
        chain = chain[top + 1 :]
    for parent, step in chain:
        contents = _undo(builder, step, read(builder, parent), contents)
    value.memory.node = contents
    if not irregular:
        value.node, value.made_from = node, contents


def _undo(builder: Builder, step: Step, old: int, new: int) -> int:
    """The parent `old`, once the view that `step` makes of it holds `new`."""
    shape, dtype = builder.nodes[old].shape, builder.nodes[old].dtype
    assert dtype is not None
    match step.kind:
        case "reshape" | "expand":
            return builder.reshape(new, shape)
        case "permute":
            return builder.permute(new, tuple(step.detail.index(d) for d in range(len(shape))))
        case "slice":
            return _splice(builder, old, new, *step.detail)
        case "bitcast":
            return builder.bitcast(new, dtype)
        case "detach":
            return new
    op = step.detail[0]
    if op is aten.view.dtype:
        return builder.add("op", (Ref(new), dtype), shape, dtype, op)
    return builder.add("op", (Ref(new),), shape, dtype, _INVERSES[schema(op).name])


def _splice(builder: Builder, old: int, new: int, dim: int, start: int, step: int) -> int:
    """`old` with a slice replaced, spelled with `cat` where it can be, since that fuses."""
    shape, size = builder.nodes[old].shape, builder.nodes[new].shape[dim]
    if step == 1 or size == 1:
        end = start + size
        before = [builder.slice(old, dim, 0, start)] if start else []
        after = [builder.slice(old, dim, end, shape[dim] - end)] if end < shape[dim] else []
        return builder.cat([*before, new, *after], dim)
    # Take whole groups of `step` elements: the slice is then one position in each group.
    first = start - start % step
    if first + size * step > shape[dim]:
        args = (Ref(old), Ref(new), dim, start, start + (size - 1) * step + 1, step)
        return builder.add("op", args, shape, builder.nodes[old].dtype, aten.slice_scatter.default)
    groups = builder.reshape(builder.slice(old, dim, first, size * step), resized(shape, dim, size, step))
    groups = _splice(builder, groups, builder.reshape(new, resized(shape, dim, size, 1)), dim + 1, start - first, 1)
    return _splice(builder, old, builder.reshape(groups, resized(shape, dim, size * step)), dim, first, 1)


def _scatter(builder: Builder, old: int, steps: list[Step], new: int) -> int:
    """Writes through any chain of views: the same chain, applied to positions, says where each element goes."""
    shape, dtype = builder.nodes[old].shape, builder.nodes[old].dtype
    assert dtype is not None
    count = math.prod(shape)
    positions = builder.add("op", (count,), (count,), torch.int64, aten.arange.default)
    positions = builder.reshape(positions, shape)
    for step in steps:
        if _changes_elements(step):
            raise refusal(
                builder.origin.line,
                "writes to reinterpreted elements of an overlapping or irregular view",
                "Clone the view before writing to it.",
            )
        if step.kind not in ("bitcast", "detach"):
            positions = _apply(builder, step, positions)
    args = (Ref(builder.reshape(old, (count,))), (Ref(positions),), Ref(builder.bitcast(new, dtype)))
    return builder.reshape(builder.add("op", args, (count,), dtype, aten.index_put.default), shape)


def tensors_in(argument: Any) -> list[Tensor]:
    return [leaf for leaf in leaves(argument) if isinstance(leaf, Tensor)]
