"""Watches the calls that an epilogue makes in Python, before PyTorch breaks them into ops.

Only here can a cast that the user wrote be told from one inside `rms_norm`, and only here can a device be named that
this process cannot, or must not, touch.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gemmsmith._epilogue.autocast import autocast_dtype
from gemmsmith._epilogue.builder import Origin, leaves
from gemmsmith._epilogue.lines import user_line
from gemmsmith._epilogue.recorder import Call, Recorder
from gemmsmith._epilogue.shapes import META
from gemmsmith._epilogue.stand_ins import CPU
from gemmsmith._epilogue.views import tensors_in
from gemmsmith._ir import Line
from gemmsmith._torch import default_device, is_factory, is_transformed, unobserved

_FROM_DATA = {"tensor", "as_tensor", "asarray", "new_tensor"}
_MOVES = {"to", "type", "type_as", "cpu", "cuda"}
_CASTS = _MOVES | _FROM_DATA | {"half", "bfloat16", "float", "copy_", "fill_", "__setitem__"}
_BRANCHES = {"__bool__", "is_nonzero", "__contains__", "equal", "allclose"}
_READS = {"item", "tolist", "numpy", "__array__", "__float__", "__int__", "__index__", "__complex__"}
_ADDRESSES = {"data_ptr", "untyped_storage", "storage", "__dlpack__", "__cuda_array_interface__"}
_VIEW_PROPERTIES = {"T", "mT", "H", "mH", "real", "imag", "data"}
_SIZES = {"size", "dim", "numel", "stride", "is_contiguous", "is_floating_point", "element_size", "__len__"}
_DEVICE_QUERIES: dict[str, Callable[[torch.device], Any]] = {
    "device": lambda device: device,
    "is_cuda": lambda device: device.type == "cuda",
    "is_cpu": lambda device: device.type == "cpu",
    "is_meta": lambda device: device.type == "meta",
    "get_device": lambda device: (device.index or 0) if device.type == "cuda" else -1,
}


class Calls(TorchFunctionMode):
    """Swaps real tensors for stand-ins, and tells the recorder which call its ops belong to."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder = recorder
        self.failure: tuple[Exception, Line | None] | None = None  # the last error out of a torch call

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        recorder, kwargs = self.recorder, kwargs or {}
        name = getattr(func, "__name__", "")
        is_property = name == "__get__"
        if is_property:
            name = getattr(func.__self__, "__name__", None) or func.__self__.fget.__name__
        if name in _DEVICE_QUERIES and args and (recorder.is_traced(args[0]) or is_transformed(args[0])):
            return _DEVICE_QUERIES[name](recorder.device_of(args[0]))
        if args and (name in _SIZES or (is_property and name not in _VIEW_PROPERTIES and name not in _ADDRESSES)):
            if isinstance(args[0], Tensor) and not recorder.is_traced(args[0]) and not is_transformed(args[0]):
                recorder.slot(args[0])
            return func(*args, **kwargs)
        if torch.is_inference_mode_enabled():
            # Composite ops would reach the recorder whole.
            with torch.inference_mode(False), torch.no_grad():
                return self.__torch_function__(func, types, args, kwargs)
        origin = Origin(_plain_name(name), user_line())
        outer, recorder.call = recorder.call, Call(origin, casts=name in _CASTS, alpha="alpha" in kwargs)
        recorder.builder.origin = origin
        try:
            return self._call(recorder.call, name, func, args, kwargs)
        except Exception as error:
            self.failure = error, origin.line
            raise
        finally:
            recorder.call = outer

    def _call(self, call: Call, name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        recorder = self.recorder
        if name in _BRANCHES or name in _READS:
            recorder.refuse_read(branches=name in _BRANCHES)
        if name in _ADDRESSES:
            recorder.refuse(
                "asks for a tensor's memory",
                "There is none until the kernel runs. Wrap the code that needs it with torch.library.custom_op.",
            )
        if name == "dequantize" and recorder.widened and recorder.is_traced(args[0]):
            recorder.refuse(
                "dequantizes a plain tensor", "A view or an index of a quantized capture gives its values already."
            )
        if name == "__set__" and not recorder.is_traced(args[0]) and not is_transformed(args[0]):
            recorder.refuse_mutation()
        if name == "__set__" and func.__self__.__name__ == "data":
            recorder.refuse("assigns to a tensor's .data", "Give the new value a name of its own, or use copy_.")
        args = self._swap(args)
        kwargs = {key: self._swap(value) for key, value in kwargs.items() if key != "pin_memory"}
        if args and isinstance(args[0], Tensor):
            call.home = recorder.device_of(args[0])
        if name in _MOVES:
            return self._move(call, name, args, kwargs)
        if name == "data":
            return args[0].detach()
        if name in ("register_hook", "retain_grad"):
            # Only the function itself can give these a gradient to see.
            recorder.without_gradient, recorder.obstacle = True, f"it calls {name}"
            with unobserved():
                return func(torch.empty_strided((), (), requires_grad=True, device=META), *args[1:])
        if name in ("__getitem__", "__setitem__"):
            return self._index(func, *args)
        if kwargs.get("device") is not None or is_factory(func):
            inherited = call.home if name in _FROM_DATA else None
            device = kwargs.get("device")
            call.target = self._device((inherited or default_device()) if device is None else device)
            kwargs["device"] = META
        if name in _FROM_DATA:
            data = leaves([args[1:] if name == "new_tensor" else args, kwargs.get("data"), kwargs.get("obj")])
            if not any(isinstance(leaf, Tensor) for leaf in data):
                with unobserved():
                    made = func(*args, **{**kwargs, "device": CPU})
                return recorder.constant(made, call.target or call.home or CPU)
            if args and isinstance(args[-1], list | tuple):
                recorder.refuse_read()
            if name in ("as_tensor", "asarray") and call.home and call.target != call.home:
                return args[0].to(kwargs.get("dtype") or args[0].dtype, copy=True)  # a move, though both are meta here
        dtype = autocast_dtype(name, recorder.device.type)
        if dtype is not None and kwargs.get("dtype") is None and kwargs.get("out") is None:
            cast = functools.partial(_autocast, dtype)
            args, kwargs = _each(cast, args), {key: _each(cast, value) for key, value in kwargs.items()}
        return func(*args, **kwargs)

    def _swap(self, argument: Any) -> Any:
        return _each(self.recorder.stand_in, argument)

    def _device(self, named: Any) -> torch.device:
        """A name with no index is taken to mean the product's device: asking which is current is a CUDA call."""
        device = torch.device("cuda", named) if isinstance(named, int) else torch.device(named)
        product = self.recorder.device
        if device.type == product.type and (device.index is None or product.index is None):
            return product
        return CPU if device.type == "cpu" else device

    def _move(self, call: Call, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        """Runs `to` and its kin with the device taken out."""
        source, given = args[0], [*args[1:], *kwargs.values()]
        dtype = source.dtype
        device: Any = None
        if name == "type" and not any(given):
            legacy = torch.empty_strided((), (), dtype=dtype, device=META).type().rpartition(".")[2]
            return f"torch.cuda.{legacy}" if self.recorder.device_of(source).type == "cuda" else f"torch.{legacy}"
        if name in ("cpu", "cuda"):
            device = name
        for argument in given:
            if isinstance(argument, Tensor):
                dtype, device = argument.dtype, self.recorder.device_of(argument)
            elif isinstance(argument, torch.dtype):
                dtype = argument
            elif name == "type" and isinstance(argument, str | type):
                legacy = argument if isinstance(argument, str) else f"{argument.__module__}.{argument.__name__}"
                dtype = getattr(torch, legacy.rpartition(".")[2]).dtype
                device = "cuda" if ".cuda." in legacy else "cpu"
            elif isinstance(argument, str | torch.device) or type(argument) is int:
                device = argument
            elif not isinstance(argument, bool | torch.memory_format | None):
                raise TypeError(f"{name}() takes a device, a dtype or a tensor, not {type(argument).__name__}.")
        call.target = call.home if device is None else self._device(device)
        flags = [argument for argument in args[1:] if isinstance(argument, bool)]  # non_blocking, then copy
        copy = kwargs.get("copy", any(flags[1:])) or call.target != call.home
        return source.to(dtype, copy=copy, memory_format=kwargs.get("memory_format", torch.preserve_format))

    def _index(self, func: Any, source: Tensor, index: Any, *value: Any) -> Any:
        """Indexes with lists made into tensors here: PyTorch would put them on the meta device, and lose them."""
        if isinstance(index, list) and any(not isinstance(entry, int) for entry in index):
            index = tuple(index)
        entries = [self._index_entry(entry) for entry in (index if isinstance(index, tuple) else (index,))]
        tensors = tensors_in(entries)
        if not value and tensors and all(t.ndim == 0 and t.dtype in (torch.int32, torch.int64) for t in tensors):
            return _select(source, entries)
        return func(source, tuple(entries), *value)

    def _index_entry(self, entry: Any) -> Any:
        if isinstance(entry, Tensor) or not (isinstance(entry, list | tuple | range) or getattr(entry, "shape", None)):
            return entry
        if tensors_in(entry):
            self.recorder.refuse_read()
        with unobserved():
            made = torch.tensor(entry, device=CPU)
            return self.recorder.constant(made if made.dtype == torch.bool else made.long(), CPU)


def _select(source: Tensor, entries: list[Any]) -> Tensor:
    """Indexes by 0-d tensors without reading them, as Python's indexing would."""
    used = sum(entry is not None and entry is not ... for entry in entries)
    dim, indices = 0, {}
    for entry in entries:
        if isinstance(entry, Tensor):
            indices[dim] = entry
        dim += source.ndim - used if entry is ... else entry is None or isinstance(entry, slice | Tensor)
    source = source[tuple(slice(None) if isinstance(entry, Tensor) else entry for entry in entries)]
    for dim, index in reversed(indices.items()):
        source = source[(slice(None),) * dim + (index.reshape(1),)].squeeze(dim)
    return source


def _autocast(dtype: torch.dtype, argument: Any) -> Any:
    eligible = isinstance(argument, Tensor) and argument.is_floating_point() and argument.dtype != torch.float64
    return argument.to(dtype) if eligible else argument


def _each(function: Callable[[Any], Any], argument: Any) -> Any:
    """Applies `function` inside lists and tuples, keeping them apart: they index differently."""
    if type(argument) is list:
        return [_each(function, item) for item in argument]
    if isinstance(argument, tuple) and not isinstance(argument, torch.Size):
        return tuple([_each(function, item) for item in argument])
    return function(argument)


@functools.lru_cache(maxsize=1024)
def _plain_name(name: str) -> str:
    """`__rsub__` is "rsub", and `softmax.int` is "softmax"."""
    return name.strip("_") if name.startswith("__") else name.partition(".")[0].lstrip("_")
