"""Loads a binary onto a device, and launches it with as little host work as can be."""

from __future__ import annotations

import ctypes
import functools
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from cuda.bindings import driver

from gemmsmith._backends.hopper.arguments import MAP_BYTES, TensorMap
from gemmsmith._backends.hopper.choose import Kernel
from gemmsmith._torch import current_stream


def _checked(result: tuple[Any, ...]) -> Any:
    status, *values = result
    if status:
        raise RuntimeError(f"CUDA driver error {status.name}: {driver.cuGetErrorString(status)[1].decode()}")
    return values[0] if values else None


@functools.cache
def _context(device: int) -> Any:
    """The device's primary context, which is the one that PyTorch uses."""
    return _checked(driver.cuDevicePrimaryCtxRetain(_checked(driver.cuDeviceGet(device))))


@contextmanager
def _on(device: int) -> Iterator[None]:
    _checked(driver.cuCtxPushCurrent(_context(device)))
    try:
        yield
    finally:
        _checked(driver.cuCtxPopCurrent())


# Never unloaded, since a CUDA graph may hold the kernel.
@functools.cache
def _load(device: int, cubin: bytes, name: str, shared_bytes: int) -> Any:
    function = _checked(driver.cuModuleGetFunction(_checked(driver.cuModuleLoadData(cubin)), name.encode()))
    limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    _checked(driver.cuFuncSetAttribute(function, limit, shared_bytes))
    return function


def _encode(described: TensorMap) -> bytes:
    """The map's bytes, for a stand-in address."""
    kinds, swizzles = driver.CUtensorMapDataType, driver.CUtensorMapSwizzle
    kind = {1: "UINT8", 2: "UINT16", 4: "UINT32", 8: "UINT64"}[described.itemsize]
    row_bytes = described.box[0] * described.itemsize
    swizzle = f"{row_bytes}B" if row_bytes > 16 else "NONE"
    fetched = 256 if described.on_cache_lines else 128  # fetching ahead of rows that straddle lines costs 10%
    encoded = _checked(
        driver.cuTensorMapEncodeTiled(
            getattr(kinds, f"CU_TENSOR_MAP_DATA_TYPE_{kind}"),
            len(described.sizes),
            1024,
            [driver.cuuint64_t(size) for size in described.sizes],
            [driver.cuuint64_t(stride) for stride in described.strides],
            [driver.cuuint32_t(size) for size in described.box],
            [driver.cuuint32_t(1) for _ in described.box],
            driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            getattr(swizzles, f"CU_TENSOR_MAP_SWIZZLE_{swizzle}"),
            getattr(driver.CUtensorMapL2promotion, f"CU_TENSOR_MAP_L2_PROMOTION_L2_{fetched}B"),
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    )
    return ctypes.string_at(encoded.getPtr(), MAP_BYTES)


class Launch:
    """A kernel with its argument laid out. A call fills in the addresses and numbers."""

    def __init__(self, kernel: Kernel, device: int) -> None:
        assert kernel.binary is not None
        source, arguments = kernel.source, kernel.source.arguments
        with _on(device):
            self._function = _load(device, kernel.binary.cubin, source.name, source.shared_bytes)
            initial = bytearray(arguments.pack_fixed())
            for at, described in arguments.placed_maps():
                initial[at : at + MAP_BYTES] = _encode(described)
        self._device, self._context = device, int(_context(device))
        self.pack_numbers = arguments.pack_numbers

        self._buffer = ctypes.create_string_buffer(len(initial) + MAP_BYTES)  # with room to align the start
        skipped = -ctypes.addressof(self._buffer) % MAP_BYTES
        start = ctypes.addressof(self._buffer) + skipped
        ctypes.memmove(start, bytes(initial), len(initial))
        self._fill = arguments.filler(self._buffer, skipped)
        self._maps = [
            (described.tensor, described.offset, driver.CUtensorMap(_ptr=start + at))
            for at, described in arguments.placed_maps()
            if described.is_used
        ]
        self._addresses: Sequence[int] = [0] * arguments.tensors
        self._parameter = ctypes.c_void_p(start)
        self._parameters = ctypes.addressof(self._parameter)
        self._lock = threading.Lock()  # the driver has copied the argument by the time a launch returns

        early = driver.CUlaunchAttribute()
        early.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        early.value.programmaticStreamSerializationAllowed = 1
        launch = self._launch = driver.CUlaunchConfig()
        launch.gridDimX, launch.gridDimY, launch.gridDimZ = source.blocks, 1, 1
        launch.blockDimX, launch.blockDimY, launch.blockDimZ = source.threads, 1, 1
        launch.sharedMemBytes, launch.attrs, launch.numAttrs = source.shared_bytes, [early], 1
        self._stream = 0

    def __call__(self, addresses: Sequence[int], numbers: bytes) -> None:
        if int(driver.cuCtxGetCurrent()[1]) != self._context:  # another device is current, or a new thread has none
            with _on(self._device):
                return self(addresses, numbers)
        stream = current_stream(self._device)
        with self._lock:
            last, self._addresses = self._addresses, ()
            for tensor, offset, tensor_map in self._maps:
                if not last or addresses[tensor] != last[tensor]:
                    _checked(driver.cuTensorMapReplaceAddress(tensor_map, addresses[tensor] + offset))
            self._addresses = addresses
            self._fill(*addresses, numbers)
            if stream != self._stream:
                self._launch.hStream, self._stream = driver.CUstream(stream), stream
            result = driver.cuLaunchKernelEx(self._launch, self._function, self._parameters, 0)
        if result[0]:
            _checked(result)
