"""Reads attributes and items as Python would, without running the user's code, and guards each step."""

from __future__ import annotations

import collections
import enum
import functools
import types
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from gemmsmith import _torch
from gemmsmith._epilogue import trusted
from gemmsmith._epilogue.guards import Doubt, Guards, Ref, dotted

_MISSING: Any = object()
_FIELDS = (types.MemberDescriptorType, type(collections.namedtuple("Sample", "field").field))  # type: ignore[attr-defined]
_METHODS = (types.FunctionType, classmethod, staticmethod)
_LABELS = ("__class__", "__name__", "__qualname__", "__module__")


@dataclass(frozen=True)
class Getter:
    """The attribute is whatever `function(owner)` returns."""

    function: Ref


def defined(kind: type, name: str) -> tuple[type, Any]:
    """The first class that defines `name` for `kind`, and its entry there."""
    return next(((base, vars(base)[name]) for base in kind.__mro__ if name in vars(base)), (object, _MISSING))


def attribute(guards: Guards, owner: Ref, name: str) -> Ref | Getter | None:
    """What `owner.name` is. None if it is absent, or a native method or property that reads only `owner`."""
    value, kind = owner.value, type(owner.value)
    if _torch.is_operator_namespace(value):
        return guards.attribute(owner, name) if hasattr(value, name) else None
    if issubclass(kind, type):
        return _class_attribute(guards, owner, name)
    check_readable(value)
    base, entry = defined(kind, name)
    if issubclass(kind, torch.Tensor) and trusted.UNKEYED_TENSOR_ATTRIBUTES.fullmatch(name):
        raise Doubt(f"reads a tensor's {name}")
    if type(entry) in _FIELDS and not hasattr(value, name):  # an empty slot
        guards.require(f"not hasattr({owner}, {name!r})")
        return None
    if type(entry) in _FIELDS or (name in _LABELS and hasattr(value, name)):
        return guards.attribute(owner, name)
    if issubclass(kind, torch.Tensor) and name in trusted.KEYED_TENSOR_ATTRIBUTES:
        return guards.attribute(owner, name)
    if isinstance(entry, types.DynamicClassAttribute) and base is enum.Enum:
        return guards.attribute(owner, name)
    if type(entry) is property:
        return Getter(guards.bind(f"{dotted(f'type({owner})', name)}.fget", entry.fget))

    own = vars(value) if defined(kind, "__dict__")[1] is not _MISSING else None
    if own and name in own and not hasattr(type(entry), "__set__"):
        return guards.attribute(owner, name)
    native = base in trusted.CONTAINERS or base in torch.Tensor.__mro__[:-1] or issubclass(kind, enum.Enum)
    native = native and (type(entry) in (*trusted.NATIVE_METHODS, types.GetSetDescriptorType) or trusted.is_pure(entry))
    if entry is not _MISSING and not native and (type(entry) in _METHODS or not hasattr(type(entry), "__get__")):
        return guards.attribute(owner, name)

    if own is not None:
        guards.require_absent(name, guards.hold(f"{owner}.__dict__", own))
    if type(entry) is functools.cached_property:
        return Getter(guards.bind(f"{dotted(f'type({owner})', name)}.func", entry.func))
    if entry is not _MISSING and not native:
        raise Doubt(f"reads {kind.__name__}.{name}, which is computed out of sight")
    if base in trusted.CONTAINERS and trusted.MUTATORS.fullmatch(name):
        raise Doubt(f"may change a {kind.__name__} that it also reads")
    _require_absent_from_classes(guards, kind, name, until=base)
    return None if native else _fallback_attribute(guards, owner, name)


def contents(guards: Guards, owner: Ref) -> list[Ref]:
    """What native code can reach from `owner` without naming an attribute."""
    value, kind = owner.value, type(owner.value)
    if issubclass(kind, trusted.CONTAINERS):
        base: Any = next(base for base in trusted.CONTAINERS if issubclass(kind, base))
        views = ("__iter__",) if base in trusted.SEQUENCES else ("keys", "values")
        found = []
        for view in views:
            items = tuple(getattr(base, view)(value))
            exact = kind in (tuple, list)  # a subclass may have its own idea of its items
            held = owner if exact else guards.hold(f"tuple({guards.constant(base)}.{view}({owner}))", items)
            guards.require(f"len({held}) == {len(items)}")
            found += [guards.bind(f"{held}[{index}]", item) for index, item in enumerate(items)]
        return found
    if issubclass(kind, trusted.MODULE_CONTAINERS):
        own = guards.hold(f"{owner}.__dict__", vars(value))
        guards.require(f"len({own}) == {len(own.value)}")
        names = [*_torch.MODULE_STORES, *(name for name in own.value if name not in _bare_module_names())]
        return [guards.bind(f"{own}[{name!r}]", own.value[name]) for name in names]
    if kind is types.SimpleNamespace:  # equality compares every attribute
        return [guards.bind(f"{owner}.__dict__", vars(value))]
    if issubclass(kind, enum.EnumMeta):
        return [guards.attribute(owner, name) for name in value.__members__]
    if issubclass(kind, enum.Enum):
        return [guards.attribute(owner, "_name_"), guards.attribute(owner, "_value_")]
    if kind is slice:
        return [guards.attribute(owner, name) for name in ("start", "stop", "step")]
    return [guards.attribute(owner, name) for name in ("fget", "fset")] if kind is property else []


def item(guards: Guards, owner: Ref, index: Ref) -> Ref | None:
    """`owner[index]` in a standard container, which spares reading the other items. Otherwise None."""
    container, key, present = owner.value, index.value, False
    if type(container) in (dict, nn.ModuleDict, nn.ParameterDict):
        present = type(key) in (int, str) and key in container
    elif type(container) in (tuple, list, nn.Sequential, nn.ModuleList, nn.ParameterList):
        present = type(key) is int and -len(container) <= key < len(container)
    return guards.bind(f"{owner}[{index}]", container[key]) if present else None


def require_no_hooks(guards: Guards, module: Ref | None) -> None:
    """Guards that a call goes straight to `forward`. None stands for a module that the epilogue makes itself."""
    hooks = {guards.constant(table): table for table in _torch.GLOBAL_MODULE_HOOKS}
    if module:
        own = guards.hold(f"{module}.__dict__", vars(module.value))
        hooks |= {f"{own}[{name!r}]": own.value[name] for name in _torch.MODULE_HOOKS}
        hooks[f"{_torch.COMPILED_CALL!r} in {own}"] = _torch.COMPILED_CALL in own.value
    if any(hooks.values()):
        guards.require(" or ".join(hooks))
        raise Doubt("calls a module that has hooks, or is compiled")
    guards.require(f"not ({' or '.join(hooks)})")


def check_readable(value: object) -> None:
    kind = type(value)
    if trusted.is_opaque(kind):
        raise Doubt(f"uses a {kind.__module__}.{kind.__qualname__}, whose state is hidden")
    if type(defined(kind, "__getattribute__")[1]) is not types.WrapperDescriptorType:
        raise Doubt(f"uses a {kind.__qualname__}, which has its own __getattribute__")
    if issubclass(kind, type) and kind not in trusted.METACLASSES:
        raise Doubt(f"uses a class with the metaclass {kind.__qualname__}")


def _class_attribute(guards: Guards, owner: Ref, name: str) -> Ref | None:
    cls = owner.value
    check_readable(cls)
    entry = defined(cls, name)[1]
    if name in _LABELS or (issubclass(cls, enum.Enum) and name in cls.__members__):
        return guards.attribute(owner, name)
    if entry is _MISSING and defined(type(cls), name)[1] is _MISSING:
        _require_absent_from_classes(guards, cls, name, until=object)
        return None
    if type(entry) in _FIELDS or isinstance(entry, (types.DynamicClassAttribute, types.GetSetDescriptorType)):
        return None
    plain = type(entry) in (*_METHODS, *trusted.NATIVE_METHODS, property) or not hasattr(type(entry), "__get__")
    if entry is _MISSING or not plain:
        raise Doubt(f"reads {cls.__name__}.{name}, which is computed out of sight")
    return guards.attribute(owner, name)


def _fallback_attribute(guards: Guards, owner: Ref, name: str) -> Ref | Getter | None:
    """An attribute that neither the object nor its class has."""
    value, kind = owner.value, type(owner.value)
    if kind is types.MethodType:
        return attribute(guards, guards.attribute(owner, "__func__"), name)
    base, hook = defined(kind, "__getattr__")
    if base is nn.Module:
        own = guards.hold(f"{owner}.__dict__", vars(value))
        for store_name in _torch.MODULE_STORES:  # several times faster than Module.__getattr__
            store = guards.hold(f"{own}[{store_name!r}]", own.value[store_name])
            if name in store.value:
                return guards.bind(f"{store}[{name!r}]", store.value[name])
            guards.require_absent(name, store)
    elif value is torch:
        pass  # its __getattr__ imports a submodule, which the guard on its absence then notices
    elif hook is not _MISSING or (issubclass(kind, types.ModuleType) and "__getattr__" in vars(value)):
        raise Doubt(f"may read {name!r} through the __getattr__ of a {kind.__qualname__}")
    return None


def _require_absent_from_classes(guards: Guards, kind: type, name: str, until: type) -> None:
    for base in kind.__mro__[: kind.__mro__.index(until)]:
        if not trusted.is_library(base) and not trusted.is_native(base):
            guards.require_absent(name, guards.hold(f"{guards.weak(base)}.__dict__", vars(base)))


@functools.cache
def _bare_module_names() -> frozenset[str]:
    return frozenset(vars(nn.Module()))
