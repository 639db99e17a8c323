"""Lets Triton work where its own cache folder is read-only or full. It passes all that it builds through there."""

from __future__ import annotations

import atexit
import functools
import shutil
import tempfile
import threading
from collections.abc import Callable
from typing import TypeVar

from gemmsmith import _cache

Result = TypeVar("Result")

_redirecting = threading.Lock()  # Triton's setting holds for the whole process


def with_any_folder(step: Callable[[], Result], is_reused: bool) -> Result:
    """Runs `step`, and if it cannot write, again in a temporary folder. That is a loss if its files are reused."""
    from triton import knobs

    try:
        return step()
    except OSError as error:
        with _redirecting, knobs.cache.scope():
            usual, knobs.cache.dir = knobs.cache.dir, _temporary()
            result = step()
        if is_reused:
            _cache.warn_once(f"Triton's cache in {usual}", error, "builds its launchers", "TRITON_CACHE_DIR")
        return result


@functools.cache
def _temporary() -> str:
    """It stays until exit, since another thread may have seen the setting."""
    folder = tempfile.mkdtemp(prefix="gemmsmith-triton-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder
