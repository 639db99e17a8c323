"""Finds, on every call, the tensors that an epilogue reads and a key for all else that shapes its trace.

The first call walks what the epilogue can reach (reach.py) and compiles a reader for that structure (guards.py).
Later calls only run the reader.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType, MethodDescriptorType, MethodType
from typing import Any

from gemmsmith._epilogue.by_group import ByGroup
from gemmsmith._epilogue.guards import Guards, Reader, Reading
from gemmsmith._epilogue.reach import walk
from gemmsmith._epilogue.trusted import SelfContained

MAX_EPILOGUES = 1024
MAX_READERS_PER_EPILOGUE = 32

# By `_home`. That is only a hint, since a reader checks everything itself; so ids that are reused do no harm,
# and neither do threads that overwrite each other's entries.
_readers: dict[int, tuple[Reader, ...]] = {}


def read(epilogue: Callable[..., object], args: tuple[Any, ...]) -> Reading:
    """Returns a key, and the distinct tensors that `epilogue(acc, *args)` can read.

    Calls with equal keys trace to the same program, with the same slot for each tensor, provided that they also agree
    in grad mode, autocast, default dtype, and each tensor's shape, strides, dtype and device. The key keeps nothing
    alive. Where that cannot be proved the result is `(None, ())`, and `doubt` says why.
    """
    home = id(epilogue.__code__) if type(epilogue) is FunctionType else _home(epilogue)
    for reader in _readers.get(home, ()):
        if reading := reader(epilogue, args):
            return reading
    return _learn(home, epilogue, args)


def doubt(epilogue: Callable[..., object], args: tuple[Any, ...]) -> str:
    """Why `read` gave no key, as "model.py:41: the epilogue calls ...". This walks again, so it is slow."""
    return walk(Guards(), epilogue, args) or "what the epilogue reads was changing while it was read"


def _home(epilogue: Any) -> int:
    kind = type(epilogue)
    if kind is ByGroup:
        return ~_home(epilogue.epilogue)
    if kind is MethodType:
        return _home(epilogue.__func__)
    if kind is FunctionType:
        return id(epilogue.__code__)
    if kind is functools.partial:
        return _home(epilogue.func)
    if issubclass(kind, SelfContained):
        return id(epilogue)
    return hash(epilogue.__name__) if kind is BuiltinFunctionType or kind is MethodDescriptorType else id(kind)


def _learn(home: int, epilogue: Callable[..., object], args: tuple[Any, ...]) -> Reading:
    guards = Guards()
    reader = guards.finish(proved=walk(guards, epilogue, args) is None)
    if home not in _readers and len(_readers) >= MAX_EPILOGUES:
        _readers.clear()
    _readers[home] = (reader, *_readers.get(home, ()))[:MAX_READERS_PER_EPILOGUE]
    return reader(epilogue, args) or (None, ())
