"""Keeps compiled kernels on disk, safe under many writers and damage.

An entry is one file: a checksum, then the bytes that were stored. It is written under a private name and published
by one rename, so a reader sees all of one writer's entry or none. Nothing is locked: processes that miss together
each do the work, and the last rename wins.
"""

import contextlib
import hashlib
import os
import warnings
from collections.abc import Callable
from pathlib import Path

_SUFFIX = ".entry"
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_warned: set[Path] = set()


def folder() -> Path:
    """Where entries live. The environment is read on every use, and the folder may not exist yet."""
    if chosen := os.environ.get("GEMMSMITH_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "gemmsmith")


def entries() -> list[Path]:
    return list(folder().glob(f"*{_SUFFIX}"))


def fetch(key: str, make: Callable[[], bytes]) -> bytes:
    """The bytes stored under `key`. If there are none, or they are damaged, `make` makes them and they are stored."""
    path = folder() / (hashlib.sha256(key.encode()).hexdigest() + _SUFFIX)
    value = _read(path)
    if value is None:
        value = make()
        try:
            _publish(path, value)
        except OSError as error:
            warn_once(f"its cache in {path.parent}", error, "compiles its kernels", "GEMMSMITH_CACHE_DIR")
    return value


def _checksum(path: Path, value: bytes) -> bytes:
    # With the name summed too, a sound entry that was copied over another counts as damaged.
    return hashlib.sha256(path.name.encode() + value).digest()


def _read(path: Path) -> bytes | None:
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    checksum, value = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
    return value if checksum == _checksum(path, value) else None


def _publish(path: Path, value: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    # Not tempfile: its files ignore the umask, and other users of a shared folder could not read them.
    draft = path.with_suffix(f".{os.urandom(8).hex()}.draft")
    try:
        # No fsync: what a crash leaves half-written fails its checksum.
        draft.write_bytes(_checksum(path, value) + value)
        draft.replace(path)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def warn_once(where: str, error: OSError, work: str, variable: str) -> None:
    """One warning serves for Triton's folder too: the two usually lie in the same home."""
    if (own := folder()) not in _warned:
        _warned.add(own)
        warnings.warn(
            f"gemmsmith cannot write to {where} ({error.strerror}), so each process {work} again. "
            f"Set {variable} to a folder that it can write to.",
            RuntimeWarning,
            stacklevel=3,
        )
