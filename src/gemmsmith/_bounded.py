"""A cache whose look-up is a plain dict's."""

import threading
from collections.abc import Hashable
from typing import TypeVar

Value = TypeVar("Value")


class Bounded(dict[Hashable, Value]):
    """When full, it forgets its oldest entry."""

    def __init__(self, capacity: int = 4096) -> None:
        self._capacity, self._lock = capacity, threading.Lock()

    def remember(self, key: Hashable, value: Value) -> Value:
        with self._lock:
            if len(self) >= self._capacity:
                del self[next(iter(self))]
            self[key] = value
        return value
