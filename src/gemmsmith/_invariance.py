"""The switch for batch invariance, which each thread has one of."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager


class _State(threading.local):
    """Not a `ContextVar`: Dynamo guards an attribute, so a graph serves only the mode that it was traced in."""

    def __init__(self) -> None:
        self.on = False


state = _State()


@contextmanager
def batch_invariant() -> Iterator[None]:
    """Inside `with batch_invariant():`, a row's result has the same bits whatever other rows the call has.

    Like `torch.no_grad()`, it holds for this thread alone, nests, and decorates a function. A backward pass follows
    the mode of its forward call, wherever it runs.
    """
    with switched(True):
        yield


@contextmanager
def switched(on: bool) -> Iterator[None]:
    outer, state.on = state.on, on
    try:
        yield
    finally:
        state.on = outer
