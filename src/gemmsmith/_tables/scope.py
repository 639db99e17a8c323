"""The table in force and the workloads being recorded. Both hold for all threads, as autograd has its own."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, ContextDecorator
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from gemmsmith._bounded import Bounded
from gemmsmith._tables import document
from gemmsmith._tables.document import File
from gemmsmith._tables.table import Table
from gemmsmith._tables.workload import Workload

VARIABLE = "GEMMSMITH_TABLE"
T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Use:
    table: Table
    check_hash: bool = True
    warned: set[Hashable] = field(default_factory=set)


# In the key of every cache that holds a choice of kernel. So a warm call looks nothing up, a recording sees each call
# once, and the calls under a table are still warm when it is next used.
stamp: Hashable = None

_changes = 0  # of the stamp, which may come back to what it was
_uses: list[Use] = []
_recordings: list[tuple[object, Workload]] = []
_lock = threading.Lock()
_NO_TABLE = Table()


def use_table(table: Table | File | None, *, check_hash: bool = True) -> AbstractContextManager[Table]:
    """Inside `with use_table(table):`, calls in every thread take their configs from a `Table`, or a file that has one.

    It replaces any outer table and `GEMMSMITH_TABLE`; `None` means no table. A config that was tuned for other kernel
    source is skipped with a warning, unless `check_hash` is False.
    """
    if not isinstance(table, Table | str | os.PathLike | None):
        hint = " Pass Inductor's dict through gemmsmith.compat.inductor.import_table." * isinstance(table, dict)
        raise TypeError(f"table must be a Table, a path or None, not a value of type {type(table).__name__}.{hint}")
    if not isinstance(check_hash, bool):
        raise TypeError(f"check_hash must be True or False, not {check_hash!r}.")
    loaded = _NO_TABLE if table is None else table if isinstance(table, Table) else Table.load(table)
    return _Scope(_uses, Use(loaded, check_hash), loaded)


def record() -> AbstractContextManager[Workload]:
    """`with record() as workload:` notes each distinct product that any thread runs, backward ones too, for `tune`."""
    workload = Workload()
    return _Scope(_recordings, (object(), workload), workload)


def in_force() -> Use | None:
    if latest := _uses[-1:]:
        return None if latest[0].table is _NO_TABLE else latest[0]
    return _from_file(path) if (path := os.environ.get(VARIABLE)) else None


def recordings() -> list[Workload]:
    return [workload for _, workload in list(_recordings)]


def remembered(cache: Bounded[T], key: tuple[Any, ...], make: Callable[[], T]) -> T:
    """What `make` returns. `key` starts with a stamp, and the cache keeps it only if that was in force throughout."""
    with _lock:
        before = key[0], _changes
    made = make()
    with _lock:
        is_current = before == (stamp, _changes)
    return cache.remember(key, made) if is_current else made


@functools.lru_cache(maxsize=4)
def _from_file(path: str) -> Use:
    with document.within(VARIABLE):
        return Use(Table.load(path))


@dataclass(frozen=True)
class _Scope(ContextDecorator, Generic[T]):
    """No generator, which could be entered only once, and would end when it is collected."""

    active: list[Any]
    item: object
    given: T

    def __enter__(self) -> T:
        with _lock:
            self.active.append(self.item)
            _restamp()
        return self.given

    def __exit__(self, *_: object) -> None:
        """Threads may leave their scopes in any order, and this one may be nested in itself."""
        with _lock:
            del self.active[-1 - self.active[::-1].index(self.item)]
            _restamp()


def _restamp() -> None:
    global stamp, _changes
    _changes += 1
    marks = (*(use.table._stamps[use.check_hash] for use in _uses[-1:]), *(mark for mark, _ in _recordings))
    stamp = marks[0] if len(marks) == 1 else marks or None
