"""Finds a checkpoint's tensors by their headers, and reads one when asked."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from gemmsmith._checkpoints.settings import Settings
from gemmsmith._errors import CheckpointError

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
FLOATS = ("BF16", "F16", "F32", "F64")
INTEGERS = ("I64", "I32", "I16", "I8", "U8")
_LONGEST_NAME = 1000
Shape = tuple[int, ...]


@dataclass(frozen=True)
class Entry:
    """A tensor that has not been read."""

    file: Path
    name: str
    dtype: str  # as safetensors spells it
    shape: Shape
    handle: Any
    notes: dict[str, str]  # the file's metadata

    def error(self, problem: str) -> CheckpointError:
        return CheckpointError(f"{self.file}: {self.name} {problem}")

    def checked(self, dtypes: Sequence[str], *shapes: Shape) -> Entry:
        if self.dtype not in dtypes:
            raise self.error(f"has dtype {self.dtype}, and the config calls for {' or '.join(dtypes)}.")
        if shapes and self.shape not in shapes:
            raise self.error(f"is {list(self.shape)}, and the config calls for {list(shapes[0])}.")
        return self

    def read(self, device: torch.device) -> Tensor:
        try:
            tensor: Tensor = self.handle.get_tensor(self.name)
        except (SafetensorError, OSError) as error:
            raise self.error(f"cannot be read: {error}") from error
        return tensor.to(device)


class Tensors:
    """Those of one folder. The files stay open until `stack` closes."""

    def __init__(self, folder: Path, stack: ExitStack) -> None:
        self.file = folder / SINGLE  # the one that says which tensors there are
        if self.file.is_file():
            self.entries = _entries(self.file, stack)
        elif (folder / INDEX).is_file():
            self.file = folder / INDEX
            self.entries = _indexed(Settings.read(self.file).section("weight_map"), stack)
        else:
            raise CheckpointError(f"{folder}: there is neither {SINGLE} nor {INDEX}. Only safetensors files are read.")
        self.unused = dict(self.entries)

    def missing(self, name: str) -> CheckpointError:
        return CheckpointError(f"{self.file}: {name} is missing.")

    def take(self, name: str) -> Entry:
        if name not in self.entries:
            raise self.missing(name)
        self.unused.pop(name, None)
        return self.entries[name]


def _entries(file: Path, stack: ExitStack) -> dict[str, Entry]:
    try:
        # A mapped file would stay resident beside the weights made from it, and they would change with it.
        handle = stack.enter_context(safe_open(file, "pt", backend="pread"))
        slices = {name: handle.get_slice(name) for name in handle.offset_keys()}
        shared = handle, handle.metadata() or {}
        entries = {name: Entry(file, name, s.get_dtype(), tuple(s.get_shape()), *shared) for name, s in slices.items()}
    except (SafetensorError, OSError) as error:
        raise CheckpointError(f"{file}: this is damaged, cut short or not a safetensors file: {error}") from error
    for name in entries:  # transformers takes the digits in a name for numbers
        if len(name) > _LONGEST_NAME or any(mark.isdigit() and not mark.isdecimal() for mark in name):
            raise CheckpointError(f"{file}: {name[:200]!r} is not the name of any model's tensor.")
    return entries


def _indexed(weight_map: Settings, stack: ExitStack) -> dict[str, Entry]:
    shards: dict[str, dict[str, Entry]] = {}
    entries = {}
    for name in weight_map.values:
        shard = weight_map.get(name, str)
        if shard not in shards:
            file = weight_map.file.parent / shard
            if not shard.isprintable():
                raise weight_map.refusal(name, "That is not the name of a file.")
            if not _is_inside(weight_map.file.parent, Path(shard)):
                raise weight_map.refusal(name, "That file lies outside the checkpoint's folder.")
            if not os.path.isfile(file):
                raise weight_map.error(name, f"is in {shard}, and there is no such file.")
            shards[shard] = _entries(file, stack)
        if name not in shards[shard]:
            raise weight_map.error(name, f"is said to be in {shard}, which does not hold it.")
        entries[name] = shards[shard][name]
    return entries


def _is_inside(folder: Path, shard: Path) -> bool:
    """Links are followed. A hub's cache is made of them: all lead to one store, or to the cache's `blobs`."""
    if shard.is_absolute() or ".." in shard.parts:
        return False
    folder = folder.resolve()
    homes = [folder, (folder / "config.json").resolve().parent]
    homes += [
        (up / "blobs").resolve() for at in folder.parents if at.name == "snapshots" for up in list(at.parents)[:2]
    ]
    return any(map(Path(os.path.realpath(folder / shard)).is_relative_to, homes))
