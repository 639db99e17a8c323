"""Says which values are plain data, and which functions read nothing but their arguments."""

from __future__ import annotations

import abc
import builtins
import collections
import enum
import functools
import itertools
import math
import operator
import re
import sys
import types
import typing
from typing import Any

import torch
from torch import nn

from gemmsmith import _torch

NATIVE_METHODS = (types.MethodDescriptorType, types.WrapperDescriptorType, types.ClassMethodDescriptorType)
SEQUENCES = (tuple, list, set, frozenset)
CONTAINERS = (*SEQUENCES, collections.OrderedDict, dict)
MODULE_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)
MUTATORS = re.compile(
    "append|extend|insert|remove|pop|popitem|clear|sort|reverse|setdefault|move_to_end|add|discard|(.*_)?update"
    "|__(setitem|delitem|iadd|imul|ior|init|setattr|delattr)__"
)
METACLASSES = (type, abc.ABCMeta, enum.EnumMeta, *map(type, (torch.Tensor, nn.Parameter, torch.autograd.Function)))
# Classes whose special methods read only what `objects.contents` lists, and so need not be followed.
UNDERSTOOD = {
    *(*METACLASSES, *MODULE_CONTAINERS, nn.Module, torch.Tensor, nn.Parameter),
    *(enum.Enum, enum.IntEnum, enum.Flag, enum.IntFlag, typing.Generic),
}

# How a key holds a value of each immutable type. Equality alone would confuse 0.0 with -0.0, and miss on NaN.
_KEY_TERMS: dict[type, str] = {
    float: "({0} if {0} > 0.0 or {0} < 0.0 else pack('d', {0}))",
    complex: "pack('dd', {0}.real, {0}.imag)",
    range: "repr({0})",
    torch.finfo: "{0}.dtype",
    torch.iinfo: "{0}.dtype",
    **dict.fromkeys((bool, int, str, bytes), "{0}"),
    **dict.fromkeys((torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Size), "{0}"),
}

_PURE_BUILTINS = (
    "abs all any bool callable complex dict divmod enumerate filter float format frozenset int isinstance issubclass "
    "iter len list map max min next object pow print range repr reversed round set slice sorted str sum tuple zip"
)
_IMPURE_OPERATORS = re.compile("attrgetter|methodcaller|setitem|delitem|iconcat|_.*")
_PURE = {
    id(function): function
    for function in (
        *(getattr(builtins, name) for name in _PURE_BUILTINS.split()),
        *(value for module in (math, itertools) for name, value in vars(module).items() if name[0] != "_"),
        *(value for name, value in vars(operator).items() if not _IMPURE_OPERATORS.fullmatch(name)),
        *(functools.reduce, functools.partial, tuple.__new__, typing.cast),
        *(torch.Size, torch.device, torch.dtype, torch.finfo, torch.iinfo, torch.Tensor, nn.Parameter),
        *(torch.no_grad, torch.enable_grad, torch.set_grad_enabled, torch.autocast, torch.is_tensor),
        *(torch.compiler.is_compiling, torch.jit.is_scripting),  # type: ignore[attr-defined]
        # The caller keys on these three.
        *(torch.is_grad_enabled, torch.is_autocast_enabled, torch.get_default_dtype),
    )
    if callable(function)
}

# Tensor attributes that tell apart two tensors of the same shape, strides, dtype and device.
KEYED_TENSOR_ATTRIBUTES = ("requires_grad", "is_leaf", "grad")
UNKEYED_TENSOR_ATTRIBUTES = re.compile(
    "(const_)?data_ptr|(untyped_)?storage.*|is_(pinned|shared|inference|set_to)|grad_fn|numpy|_base|_version"
)

# Native classes whose state we know how to read. Any other may hide some.
_TRANSPARENT = {
    *CONTAINERS,
    *torch.Tensor.__mro__,
    *(types.SimpleNamespace, types.ModuleType, types.FunctionType, types.MethodType, types.BuiltinFunctionType),
    *(functools.partial, slice, property, type, typing.Generic),
}
_LIBRARIES = ("torch", "abc", "collections", "enum", "functools", "typing")
_HEAP_TYPE = 1 << 9


class SelfContained:
    """A base for our own callables that never change and read nothing but their arguments."""


def declare_pure(*functions: Any) -> None:
    """For our own functions and classes that read nothing but their arguments."""
    _PURE.update({id(function): function for function in functions})


def declare_constant(kind: type, term: str) -> None:
    """For our own classes whose instances never change. `term` is as `key_term` returns it."""
    _KEY_TERMS[kind] = term


def key_term(value: object) -> str | None:
    """A template of the expression that stands for `value` in a key, or None if it is not plain data."""
    numpy = sys.modules.get("numpy")  # where it was never imported, none of its numbers exist
    if numpy and issubclass(type(value), (numpy.number, numpy.bool_)) and type(value).__module__ == "numpy":
        return "{0}.tobytes()"
    return _KEY_TERMS.get(type(value))


def is_pure(value: Any) -> bool:
    """Whether calling `value` depends only on its arguments."""
    kind = type(value)
    if id(value) in _PURE or issubclass(kind, SelfContained) or _torch.is_pure_function(value):
        return True
    if kind in NATIVE_METHODS:
        return value.__objclass__ in torch.Tensor.__mro__[:-1] and not UNKEYED_TENSOR_ATTRIBUTES.fullmatch(
            value.__name__
        )
    if kind is type:
        is_error = issubclass(value, BaseException) and is_native(value)
        return is_error or value.__module__ == nn.ReLU.__module__
    return False


def is_native(kind: type) -> bool:
    """Whether the class itself is written in C."""
    own = (each.__objclass__ is kind for each in vars(kind).values() if type(each) in NATIVE_METHODS)
    return not kind.__flags__ & _HEAP_TYPE or any(own)


def is_opaque(kind: type) -> bool:
    """Whether instances may hold state that no attribute or item shows."""
    if issubclass(kind, enum.Enum):
        return False
    return any(base not in _TRANSPARENT and is_native(base) for base in kind.__mro__)


def is_library(kind: type) -> bool:
    """Whether the class is a permanent part of PyTorch or Python, and not one that they made for the user."""
    package = str(kind.__module__).partition(".")[0]
    published = getattr(sys.modules.get(kind.__module__), "__dict__", {}).get(kind.__name__) is kind
    return not kind.__flags__ & _HEAP_TYPE or (published and package in _LIBRARIES)
