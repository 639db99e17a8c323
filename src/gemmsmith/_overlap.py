"""Whether strided tensors share memory. Exact, so that slices which lie between one another's rows do not count."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor

from gemmsmith._problem import ALIGNMENT


def overlaps(first: Tensor, second: Tensor) -> bool:
    if first.device != second.device or not first.numel() or not second.numel():
        return False
    if first.is_meta:
        if first.untyped_storage() is not second.untyped_storage():
            return False
    elif first.data_ptr() >= _end(second) or second.data_ptr() >= _end(first):
        return False
    return bool(np.shares_memory(_addresses(first), _addresses(second)))


def overlaps_itself(tensor: Tensor) -> bool:
    if tensor.is_meta or not tensor.numel():
        return False
    # Two elements first differ along some axis. Moving both alike keeps them together, so one may be at 0 on it.
    rest = _addresses(tensor)
    for _ in range(tensor.ndim):
        if np.shares_memory(rest[:1], rest[1:]):
            return True
        rest = rest[0, ...]
    return False


def span(tensor: Tensor) -> int:
    """The elements of memory from its first to its last."""
    return 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def copy_alike(tensor: Tensor) -> Tensor:
    """A copy with the same strides and alignment."""
    skipped, length = tensor.data_ptr() % ALIGNMENT // tensor.itemsize, span(tensor)
    copy = tensor.new_empty(skipped + length)
    copy[skipped:] = tensor.detach().as_strided((length,), (1,))
    return copy.as_strided(tensor.shape, tensor.stride(), skipped)


def _end(tensor: Tensor) -> int:
    storage = tensor.untyped_storage()
    return storage.data_ptr() + storage.nbytes()


def _addresses(tensor: Tensor) -> Any:
    """An array at the tensor's addresses, which may be a GPU's: it must never be read."""
    # NumPy takes no null address, which is where every meta tensor's storage starts.
    start = 16 + int(tensor.storage_offset()) * tensor.itemsize if tensor.is_meta else tensor.data_ptr()
    interface = {
        "version": 3,
        "data": (start, True),
        "typestr": f"|V{tensor.itemsize}",
        "shape": tuple(tensor.shape),
        "strides": tuple(stride * tensor.itemsize for stride in tensor.stride()),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
