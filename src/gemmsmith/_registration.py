"""Names our back end to `torch.compile` where no installed entry point does, without importing Dynamo."""

from __future__ import annotations

import importlib.util
import sys
from importlib.machinery import ModuleSpec
from importlib.metadata import EntryPoint
from types import ModuleType
from typing import Any

from gemmsmith._torch import BACKEND_REGISTRY, known_backends

ENTRY = EntryPoint("gemmsmith", "gemmsmith._fuse.backend:compile_graph", "torch_dynamo_backends")


def _register(registry: ModuleType) -> None:
    known_backends(registry).setdefault(ENTRY.name, ENTRY)


class _Watcher:
    """Waits for Dynamo's registry to be imported."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != BACKEND_REGISTRY:
            return None
        sys.meta_path.remove(self)
        spec: Any = importlib.util.find_spec(name)
        execute = spec.loader.exec_module

        def execute_and_register(module: ModuleType) -> None:
            execute(module)
            _register(module)

        spec.loader.exec_module = execute_and_register
        return spec  # type: ignore[no-any-return]


if BACKEND_REGISTRY in sys.modules:
    _register(sys.modules[BACKEND_REGISTRY])
else:
    sys.meta_path.insert(0, _Watcher())
