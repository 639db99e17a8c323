"""Loads a binary onto a device, and launches it through Triton's driver."""

from __future__ import annotations

import ctypes
import json
import tempfile
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from triton.compiler import CompiledKernel
from triton.tools.tensor_descriptor import TensorDescriptor

from gemmsmith._backends.triton import compiler
from gemmsmith._backends.triton.choose import Kernel
from gemmsmith._backends.triton.folder import with_any_folder
from gemmsmith._backends.triton.parameters import Descriptor, Pointer
from gemmsmith._ir import Number
from gemmsmith._torch import current_stream

_loaded: dict[tuple[int, compiler.Binary], Any] = {}  # never unloaded, since a CUDA graph may hold the kernel
_thread = threading.local()


@dataclass
class _Base:
    """All that Triton asks of the tensor behind a descriptor."""

    dtype: torch.dtype
    address: int = 0

    def data_ptr(self) -> int:
        return self.address


def _load(kernel: Kernel, device: int) -> Any:
    binary = kernel.binary
    assert binary is not None
    if (device, binary) not in _loaded:
        with tempfile.TemporaryDirectory() as folder:  # Triton takes a compiled kernel only from files
            metadata, image = Path(folder, "kernel.json"), Path(folder, f"kernel.{binary.extension}")
            metadata.write_text(binary.metadata)
            image.write_bytes(binary.image)
            files = {path.name: str(path) for path in (metadata, image)}
            made = CompiledKernel(compiler.specialised(kernel.source), files, json.loads(binary.metadata)["hash"])
        _loaded.setdefault((device, binary), made)
    return _loaded[device, binary]


def _bind_thread(device: int) -> None:
    """A thread that has made no CUDA call has no context, and the driver describes no tensor without one."""
    torch.cuda.set_device(device)
    _thread.device = device


class Launch:
    """A kernel with its arguments laid out. A call fills in the addresses and numbers."""

    def __init__(self, kernel: Kernel, device: int) -> None:
        self._device = device
        with torch.cuda.device(device):
            _bind_thread(device)
            self._run = with_any_folder(lambda: _load(kernel, device)[(*kernel.source.grid, 1)], is_reused=True)
        self._arguments: list[Any] = []
        self._pointers: list[tuple[int, int, int]] = []
        self._bases: list[tuple[_Base, int, int]] = []
        self._numbers: dict[int, Number] = {}
        for place, parameter in enumerate(kernel.source.parameters):
            value: Any = parameter.value
            if isinstance(value, Pointer):
                self._pointers.append((place, value.tensor, value.offset))
            elif isinstance(value, Number):
                self._numbers[place] = value
            elif isinstance(value, Descriptor):
                base = _Base(value.start.dtype)
                self._bases.append((base, value.start.tensor, value.start.offset))
                value = TensorDescriptor(base, list(value.shape), list(value.strides), list(value.block))
            self._arguments.append(value)
        self._lock = threading.Lock()  # the driver has copied the arguments by the time a launch returns

    def pack_numbers(self, values: Sequence[float]) -> list[tuple[int, float]]:
        # ctypes wraps integers and takes a huge float to infinity, as PyTorch's casts do.
        return [
            (place, (ctypes.c_float(values[n.slot]) if n.kind is float else ctypes.c_int64(int(values[n.slot]))).value)
            for place, n in self._numbers.items()
        ]

    def __call__(self, addresses: Sequence[int], numbers: Sequence[tuple[int, float]]) -> None:
        if torch.cuda.current_device() != self._device:
            with torch.cuda.device(self._device):
                return self(addresses, numbers)
        if getattr(_thread, "device", None) != self._device:
            _bind_thread(self._device)
        arguments = self._arguments
        with self._lock:
            for place, tensor, offset in self._pointers:
                arguments[place] = addresses[tensor] + offset
            for base, tensor, offset in self._bases:
                base.address = addresses[tensor] + offset
            for place, number in numbers:
                arguments[place] = number
            self._run(*arguments, stream=current_stream(self._device))
