"""Turns the ops that reach PyTorch's dispatcher into nodes, handing meta tensors back to the epilogue."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import torch
from torch import Tensor

from gemmsmith._epilogue import shapes, views
from gemmsmith._epilogue.builder import Builder, Origin, leaves, mapped, resized
from gemmsmith._epilogue.lines import located, user_line
from gemmsmith._epilogue.mutation import pure_twin, takes_out
from gemmsmith._epilogue.stand_ins import CPU, StandIns
from gemmsmith._epilogue.views import tensors_in
from gemmsmith._ir import Line, Ref
from gemmsmith._torch import DispatchMode, Op, no_function_modes, schema

aten = torch.ops.aten

_NUMBER_TYPES = {"Tensor", "number", "float", "Optional[number]", "Optional[float]"}
_PLACEMENT = {"device", "layout", "pin_memory"}


class NeedsValues(Exception):
    """What an op returns cannot be known without running it, as for `acc[acc > 0]`."""

    def __init__(self, name: str, line: Line | None) -> None:
        super().__init__(name, line)
        self.name, self.line = name, line

    def __str__(self) -> str:
        return located(self.line, f"the shape of what {self.name} returns is not known until it runs.", "")


@dataclass(slots=True)
class Call:
    """The user's call, which the ops now arriving are part of."""

    origin: Origin
    casts: bool = False  # its casts are ones that the user wrote
    alpha: bool = False  # it was given `alpha`
    target: torch.device | None = None  # the device that it was told to put its result on
    home: torch.device | None = None  # the device of its first tensor


class Recorder(StandIns, DispatchMode):
    """One trace. Each op goes to the method that `_handler` picks for it."""

    supports_higher_order_operators = True  # so that they get our error

    def __init__(self, builder: Builder, known: Sequence[Tensor], device: torch.device) -> None:
        super().__init__(builder, known, device)
        self.call: Call | None = None
        self.compute: Callable[[int], Any] | None = None  # gives a node's real value, where the product is known
        self.without_gradient = False
        self.obstacle: str | None = None  # why the backward cannot be traced
        self.in_backward = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not isinstance(func, Op):
            self.refuse(
                f"uses {func.__name__}, which takes functions to run",
                "A kernel has no control flow of the epilogue's own. Compute both sides and choose with torch.where.",
            )
        described = schema(func)
        if self.call is None:
            self.builder.origin = Origin(described.name, None if self.in_backward else user_line())
        if not torch.is_grad_enabled():
            self.without_gradient = True
        with no_function_modes():
            if described.name in ("lift_fresh", "lift_fresh_copy"):
                return args[0] if self.is_traced(args[0]) else self.constant(args[0], CPU)
            args = mapped(self.stand_in, args)
            kwargs = {key: mapped(self.stand_in, value) for key, value in kwargs.items()} if kwargs else {}
            return _handler(func)(self, func, args, kwargs)

    def _read(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> NoReturn:
        self.refuse_read()

    def _view(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        made = op(*args, **kwargs)
        found = views.views(self.value(args[0]), op, args, kwargs, made, self.builder.origin)
        for tensor, value in zip(leaves(made), found, strict=True):
            self.share(tensor, value)
        return made

    def _detach(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """PyTorch's factories detach what they return, which must not cut off what is written there later."""
        newest = self.builder.nodes[-1]
        is_fresh = self.value(args[0]).memory.node == len(self.builder.nodes) - 1 and newest.op is not None
        if is_fresh and schema(newest.op).is_factory and self.builder.origin.name not in ("detach", "data"):
            op = aten.alias.default
        return self._view(op, args, kwargs)

    def _view_in_place(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        """For `unsqueeze_` and its kin, which change what a tensor shows and leave its memory alone."""
        tensor, name = args[0], schema(op).name
        if self.is_capture(tensor):
            self.refuse_mutation()
        if tensor.requires_grad and not self.in_backward and self.has_views(tensor):
            # Autograd would replay those views on the tensor in its new shape.
            self.obstacle = f"it calls {name} on a tensor that has views"
        if name in ("resize_", "resize_as_") and tensor.numel() == 0:
            shape = args[1] if name == "resize_" else tuple(args[1].shape)
            made = self._op(aten.empty.memory_format, (shape,), {"dtype": tensor.dtype})
        elif name in ("resize_", "resize_as_", "set_"):
            self.refuse(f"calls {name}", "A traced tensor cannot change its storage. Use reshape or a slice.")
        else:
            twin = getattr(getattr(aten, name[:-1]), op.__name__.partition(".")[2], None) or aten.transpose.int
            made = self._view(twin, args, kwargs)
        op(*args, **kwargs)
        self.share(tensor, self.value(made))
        return tensor  # type: ignore[no-any-return]

    def _cast(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        (source,) = args
        made = op(source, dtype=kwargs.get("dtype"), memory_format=kwargs.get("memory_format"))
        device = (self.call and self.call.target) or self.device_of(source)
        if made.dtype == source.dtype and device == self.device_of(source):
            return self._op(aten.clone.default, args, {"memory_format": kwargs.get("memory_format")})  # type: ignore[no-any-return]
        node = self.builder.cast(self.node(source), made.dtype, written=bool(self.call and self.call.casts))
        return self.own(made, node, device)

    def _cat(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        tensors, dim = args[0], schema(op).bind(args, kwargs)["dim"]
        name = schema(op).name
        dtype = functools.reduce(torch.promote_types, [tensor.dtype for tensor in tensors])
        if name == "stack":
            parts = [self._view(aten.unsqueeze.default, (tensor, dim), {}) for tensor in tensors]
        else:
            parts = [tensor for tensor in tensors if tensor.shape != (0,)] or list(tensors)
        if any(part.ndim == 0 for part in parts):
            raise RuntimeError("A zero-dimensional tensor cannot be concatenated.")
        parts[0].size(dim)  # raises if dim is out of range
        dim %= parts[0].ndim
        if len({(part.ndim, resized(tuple(part.shape), dim)) for part in parts}) > 1:
            raise RuntimeError(f"Cannot {name} shapes {[list(t.shape) for t in tensors]} along dimension {dim}.")
        made = shapes.empty(resized(tuple(parts[0].shape), dim, sum(part.shape[dim] for part in parts)), dtype)
        if made.numel() == 0:
            node = self.builder.reshape(self.builder.cast(self.node(parts[0]), dtype), tuple(made.shape))
        else:
            node = self.builder.cat([self.builder.cast(self.node(p), dtype) for p in parts if p.numel()], dim)
        return self.own(made, node, self._placed(op, parts))

    def _copy(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        """For `copy_`, `fill_` and `zero_`, whose results owe nothing to what was there."""
        target, source = args[0], args[1] if len(args) > 1 else 0
        if not isinstance(source, Tensor):
            node = self.node(self._op(aten.full.default, (tuple(target.shape), source), {"dtype": target.dtype}))
        else:
            source.expand(target.shape if op is aten.copy_.default else ())  # raises if it does not fit
            node = self.builder.cast(self.node(source), target.dtype, written=bool(self.call and self.call.casts))
            node = self.builder.expand(node, tuple(target.shape))
        self._write(target, node, may_overlap=op is not aten.copy_.default)
        return target  # type: ignore[no-any-return]

    def _mutate(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        described, twin = schema(op), pure_twin(op)
        bound = described.bind(args, kwargs)
        targets = [(p, tensor) for p in described.written for tensor in tensors_in(bound[p.name])]
        if any(self.value(tensor).memory.captured for _, tensor in targets):
            self.refuse_mutation()
        if not takes_out(twin):
            # The twin need not have the same defaults.
            args = tuple(mapped(lambda a: a, bound[p.name]) for p in described.parameters if not p.keyword)
            kwargs = {key: value for key, value in kwargs.items() if not any(p.name == key for p in described.written)}
            if any(p.name == "dtype" and p.keyword for p in schema(twin).parameters) and described.written[0].out:
                kwargs.setdefault("dtype", targets[0][1].dtype)
        results = tensors_in(_handler(twin)(self, twin, args, kwargs))
        count = len(results) - len(targets)
        for (parameter, target), result in zip(targets, results[count:], strict=True):
            if not torch.can_cast(result.dtype, target.dtype):
                raise RuntimeError(f"A result of type {result.dtype} cannot be written to a tensor of {target.dtype}.")
            node = self.builder.cast(self.node(result), target.dtype)
            if result.shape == target.shape:
                self._write(target, node)
            elif parameter.out:
                self.own(target.resize_(result.shape), node, self.device_of(result))
            else:
                raise RuntimeError(f"A result of shape {list(result.shape)} does not fit in {list(target.shape)}.")
        fresh = iter(results[:count])
        if described.returns == (None,) and described.text.endswith("[]"):
            return list(fresh)
        returned = tuple(next(fresh, None) if owner is None else bound[owner] for owner in described.returns)
        return returned[0] if len(returned) == 1 else returned or None

    def _write(self, target: Tensor, node: int, may_overlap: bool = False) -> None:
        value = self.value(target)
        if value.memory.captured:
            self.refuse_mutation()
        if target.numel() == 0:
            return
        if not may_overlap and any(n > 1 and s == 0 for n, s in zip(target.shape, target.stride(), strict=True)):
            raise RuntimeError("Several elements of the tensor written to share memory. Clone it first.")
        if any(step.kind == "detach" for _, step in value.chain()):
            self.without_gradient = True  # autograd does not see such a write
        views.write(self.builder, value, node)

    def _rrelu(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        bound = schema(op).bind(args, kwargs)
        if bound["training"]:
            return self._mutate(op, args, kwargs)
        slope = (bound["lower"] + bound["upper"]) / 2
        if op is aten.rrelu_with_noise_.default:
            return self._mutate(aten.leaky_relu_.default, (args[0], slope), {})
        return self._op(aten.leaky_relu.default, (args[0], slope), {})

    def _index_put(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """`x[mask] = scalar` is a `where`, which fuses and does not synchronise."""
        target, indices, source, accumulate = schema(op).bind(args, kwargs).values()
        dim, mask = len(indices) - 1, indices[-1]
        alone = mask is not None and mask.dtype == torch.bool and all(index is None for index in indices[:-1])
        if accumulate or source.ndim or not alone or mask.shape != target.shape[dim : dim + mask.ndim]:
            return self._op(op, args, kwargs)
        mask = self._view(aten.view.default, (mask, (*mask.shape, *[1] * (target.ndim - dim - mask.ndim))), {})
        chosen = self.builder.cast(self.node(source), target.dtype)
        operands = Ref(self.node(mask)), Ref(chosen), Ref(self.node(target))
        node = self.builder.add("op", operands, tuple(target.shape), target.dtype, aten.where.self)
        return self.own(shapes.empty(target.shape, target.dtype), node, self.device_of(target))

    def _nan_to_num(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Infinities default to the limits of the nominal dtype: those of fp32 would round back to infinity."""
        source, *given = schema(op).bind(args, kwargs).values()
        if source.is_floating_point():
            limit = torch.finfo(source.dtype).max
            given = [default if g is None else g for g, default in zip(given, (0.0, limit, -limit), strict=True)]
        return self._op(op, (source, *given), {})

    def _glu(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        source, dim = schema(op).bind(args, kwargs).values()
        half, odd = divmod(source.size(dim), 2)
        if odd:
            raise RuntimeError(f"glu halves dimension {dim}, whose size {source.size(dim)} is odd.")
        value, gate = (self._view(aten.slice.Tensor, (source, dim, at, at + half), {}) for at in (0, half))
        return self._op(aten.mul.Tensor, (value, self._op(aten.sigmoid.default, (gate,), {})), {})

    def _zeros(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Autograd's zeros that have no memory."""
        return self._op(aten.zeros.default, args, kwargs)

    def _batch_norm(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """This op updates its running statistics, though its schema does not say so."""
        bound = schema(op).bind(args, kwargs)
        if bound["training"] and bound["running_mean"] is not None:
            return self._mutate(aten._native_batch_norm_legit.default, args, kwargs)
        return self._op(op, args, kwargs)

    def _op(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        device = self._placed(op, tensors_in((*args, *kwargs.values())))
        result = None
        try:
            inferred = not shapes.depends_on_values(op, args, kwargs)
            if inferred:
                result = shapes.infer(op, args, kwargs)
        except Exception as error:
            # A custom op may lack a meta kernel, or have one that cannot run here. A true error shows when it runs.
            if schema(op).is_aten and not isinstance(error, NotImplementedError):
                raise
            inferred = False
        operands, options = self._arguments(op, args, kwargs, device)
        if isinstance(result, Tensor):
            node = self.builder.add("op", operands, tuple(result.shape), result.dtype, op, options)
            return self.own(shapes.like(result) if self.is_traced(result) else result, node, device)
        node = self.builder.add("op", operands, (), None, op, options)
        if not inferred:
            return self._run(node, args, device)
        return self._items(node, result, device)

    def _items(self, node: int, results: Any, device: torch.device) -> Any:
        positions = iter(range(len(leaves(results))))

        def item(result: Any) -> Any:
            position = next(positions)
            if not isinstance(result, Tensor):
                return result
            part = self.builder.add("item", (Ref(node), position), tuple(result.shape), result.dtype)
            return self.own(shapes.like(result) if self.is_traced(result) else result, part, device)

        return mapped(item, results)

    def _run(self, node: int, args: tuple[Any, ...], device: torch.device) -> Any:
        """Learns the results of `node`, the newest, by computing them."""
        if self.compute is None:
            self.stop(NeedsValues(*self.builder.origin))
        described = self.builder.nodes[node]
        # An aten op is given 16-bit values in fp32, so its results do not show their nominal dtype.
        floats = [tensor.dtype for tensor in tensors_in(args) if tensor.is_floating_point()]
        nominal = functools.reduce(torch.promote_types, floats) if floats and schema(described.op).is_aten else None

        def describe(real: Any) -> Any:
            if not isinstance(real, Tensor):
                return real
            return shapes.empty(real.shape, nominal if nominal and real.dtype == torch.float32 else real.dtype)

        result = mapped(describe, self.compute(node))
        if not isinstance(result, Tensor):
            if any(isinstance(leaf, int | float) for leaf in leaves(result)):
                self.refuse_read()
            return self._items(node, result, device)
        self.builder.nodes[node] = replace(described, shape=tuple(result.shape), dtype=result.dtype)
        return self.own(result, node, device)

    def _placed(self, op: Op, tensors: Sequence[Tensor]) -> torch.device:
        """The device that eager PyTorch would put the result on."""
        if self.call and self.call.target:
            return self.call.target
        found = [device for t in tensors if (device := self.device_of(t)) != CPU or t.ndim]
        if not found:
            return CPU if tensors else (self.call and self.call.home) or self.device
        others = [device for device in found if device != found[0]]
        # Indices may stay on the CPU. A product on the meta device is only being explained.
        if others and schema(op).is_aten and self.device.type != "meta":
            indexes = schema(op).name in ("index", "index_put") and set(others) == {CPU}
            if not indexes:
                self.refuse(
                    f"mixes tensors on {found[0]} and {others[0]}",
                    f"The product is on {self.device}. Move what the epilogue uses there.",
                )
        return found[0]

    def _arguments(
        self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any], device: torch.device
    ) -> tuple[Any, Any]:
        """`args` and `kwargs` as a node holds them."""
        described, numbers = schema(op), _number_parameters(op)
        # The dispatcher leaves out what equals its default, which would make that value a program of its own.
        plain_sum = described.name in ("add", "sub", "rsub") and not (self.call and self.call.alpha)
        for position in range(len(args), 0 if plain_sum else len(described.parameters)):
            parameter = described.parameters[position]
            if parameter.name not in numbers or parameter.default is None or parameter.name in kwargs:
                continue
            if parameter.keyword:
                kwargs = {**kwargs, parameter.name: parameter.default}
            else:
                args = (*args, *(p.default for p in described.parameters[len(args) : position + 1]))

        def plain(argument: Any) -> Any:
            if isinstance(argument, Tensor):
                return Ref(self.node(argument))
            return device if isinstance(argument, torch.device) and argument.type == "meta" else argument

        def convert(name: str, argument: Any) -> Any:
            if isinstance(argument, Tensor):
                return Ref(self.node(argument))
            if name in numbers and isinstance(argument, (int, float)):
                return self.builder.number(argument)
            if name in ("dim", "dims") and argument is not None and _counts_own_dims(op):
                return mapped(lambda dim: dim % max(args[0].ndim, 1), argument)
            return mapped(plain, argument)

        operands = tuple([convert(p.name, argument) for p, argument in zip(described.parameters, args, strict=False)])
        if not kwargs:
            return operands, ()
        return operands, tuple(
            (p.name, convert(p.name, kwargs[p.name]))
            for p in described.parameters
            if p.name in kwargs and not (described.is_aten and (p.name in _PLACEMENT or kwargs[p.name] is None))
        )


@functools.cache
def _number_parameters(op: Op) -> frozenset[str]:
    """The parameters whose values do not shape the program: all numbers but exponents, sizes and modes."""
    described = schema(op)
    if described.name in ("arange", "range"):
        return frozenset()
    literal = {"exponent", "ord", "correction", *(["p"] if described.name.endswith(("norm", "dist")) else [])}
    return frozenset(p.name for p in described.parameters if p.type in _NUMBER_TYPES and p.name not in literal)


@functools.cache
def _counts_own_dims(op: Op) -> bool:
    """Whether `dim` is a dimension of the first argument, rather than of a result."""
    described = schema(op)
    of_result = described.name in ("unsqueeze_copy", "select_backward")
    return described.is_aten and described.parameters[0].type == "Tensor" and not of_result


_HANDLERS: dict[str, Callable[..., Any]] = {
    "_to_copy": Recorder._cast,
    "cat": Recorder._cat,
    "stack": Recorder._cat,
    "index_put": Recorder._index_put,
    "glu": Recorder._glu,
    "nan_to_num": Recorder._nan_to_num,
    "native_batch_norm": Recorder._batch_norm,
    "_efficientzerotensor": Recorder._zeros,
}


@functools.cache
def _handler(op: Op) -> Callable[..., Any]:
    described = schema(op)
    if not described.is_aten:
        return Recorder._mutate if described.written else Recorder._op
    if torch.Tag.data_dependent_output in op.tags:
        return Recorder._read
    if torch.Tag.inplace_view in op.tags:
        return Recorder._view_in_place
    if described.name in ("copy_", "fill_", "zero_"):
        return Recorder._copy
    if op in (aten.rrelu_with_noise.default, aten.rrelu_with_noise_.default):
        return Recorder._rrelu
    if described.written:
        return Recorder._mutate
    if op is aten.detach.default:
        return Recorder._detach
    if described.is_view or described.name in views.UNDECLARED_VIEWS:
        return Recorder._view
    return _HANDLERS.get(described.name, Recorder._op)
