"""Writes a reader: straight-line Python that finds an epilogue's captures again, or sees that they changed shape."""

from __future__ import annotations

import itertools
import keyword
import struct
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

from torch import Tensor

from gemmsmith import _torch
from gemmsmith._epilogue import trusted

Reading = tuple[Hashable | None, Sequence[Tensor]]
Reader = Callable[[object, tuple[Any, ...]], Reading | None]  # None where the captures are not those it was made for

_MAX_LINES = 5000
_serial_numbers = itertools.count()


class Doubt(Exception):
    """What the epilogue reads cannot be proved. The message completes "the epilogue ..."."""


@dataclass(frozen=True, eq=False)
class Ref:
    """A value as it is now, and the reader's variable that holds it on later calls."""

    variable: str
    value: Any

    def __str__(self) -> str:
        return self.variable


class Guards:
    """A reader under construction. It holds the user's objects; the finished reader holds none."""

    def __init__(self) -> None:
        self.lines: dict[str, None] = {}  # an ordered set
        self.namespace: dict[str, Any] = {"pack": struct.pack}
        self.by_expression: dict[str, Ref] = {}
        self.by_identity: dict[int, Ref] = {}
        self.look_alikes: dict[Hashable, list[Ref]] = {}  # objects that no guard tells apart yet
        self.key_terms: list[str] = []
        self.tensors: list[Ref] = []

    def require(self, condition: str) -> None:
        self.lines[f"if not ({condition}): return None"] = None

    def require_absent(self, name: str, namespace: Ref) -> None:
        self.require(f"{name!r} not in {namespace}" if namespace.value else f"not {namespace}")

    def constant(self, value: object) -> str:
        """An expression for `value`, which the reader keeps alive."""
        name = f"c{id(value):x}"
        self.namespace[name] = value
        return name

    def weak(self, value: object) -> str:
        """An expression for `value`, or None once it has died."""
        name = f"w{id(value):x}"
        self.namespace[name] = weakref.ref(value)
        return f"{name}()"

    def hold(self, expression: str, value: object) -> Ref:
        """Puts part of the interpreter's machinery, such as a function's globals, in a variable with no guard."""
        if expression not in self.by_expression:
            if len(self.lines) > _MAX_LINES:
                raise Doubt("can reach too many objects")
            ref = self.by_expression[expression] = Ref(f"v{len(self.by_expression)}", value)
            self.lines[f"{ref} = {expression}"] = None
        return self.by_expression[expression]

    def bind(self, expression: str, value: Any) -> Ref:
        """Puts a value that the epilogue can see in a variable, and guards what it is. Each object has one Ref."""
        if expression in self.by_expression:
            return self.by_expression[expression]
        kind = type(value)
        is_builtin = kind is BuiltinFunctionType and isinstance(value.__self__, ModuleType)
        if value is None or value is ... or value is NotImplemented or is_builtin or trusted.is_pure(value):
            ref = self.hold(expression, value)
            self.require(f"{ref} is {self.constant(value)}")
            return ref
        if id(value) in self.by_identity:
            ref = self.by_expression[expression] = self.by_identity[id(value)]
            self.require(f"{expression} is {ref}")
            return ref
        ref = self.hold(expression, value)
        self.require(f"type({ref}) is {self.constant(kind) if trusted.is_library(kind) else self.weak(kind)}")
        if term := trusted.key_term(value):
            self.key_terms.append(term.format(ref))
            return ref
        self.by_identity[id(value)] = ref
        if issubclass(kind, type) or kind in trusted.NATIVE_METHODS:
            self.require(f"{ref} is {self.weak(value) if issubclass(kind, type) else self.constant(value)}")
        elif kind is FunctionType:
            self.require(f"{ref}.__code__ is {self.constant(value.__code__)}")
            self.look_alikes.setdefault(id(value.__code__), []).append(ref)
        else:
            self.look_alikes.setdefault(id(kind), []).append(ref)
        if issubclass(kind, Tensor):
            if (_torch.has_own_dispatch(value) or _torch.has_own_functions(value)) and not _torch.is_distributed(value):
                raise Doubt(f"reads a {kind.__qualname__}, a kind of tensor that defines its own operations")
            self.tensors.append(ref)
        return ref

    def attribute(self, owner: Ref, name: str) -> Ref:
        """Binds an attribute. The caller has checked that reading it runs none of the user's code."""
        return self.bind(dotted(owner, name), getattr(owner.value, name))

    def finish(self, proved: bool) -> Reader:
        """Compiles the reader. One that is not `proved` recognises the same doubt again, and returns no key."""
        for refs in self.look_alikes.values():
            if len(refs) > 4:
                self.require(f"len({{{', '.join(f'id({ref})' for ref in refs)}}}) == {len(refs)}")
            else:
                for one, other in itertools.combinations(refs, 2):
                    self.require(f"{one} is not {other}")
        key, tensors = _tuple([next(_serial_numbers), *self.key_terms]), _tuple(self.tensors)
        body = [*self.lines, f"return {key}, {tensors}" if proved else "return None, ()"]
        source = ["def reader(epilogue, args):", "  try:", *(f"    {line}" for line in body)]
        source += ["  except Exception:", "    return None"]  # a name, cell or item is no longer there
        exec(compile("\n".join(source), "<gemmsmith reader>", "exec"), self.namespace)
        reader: Reader = self.namespace.pop("reader")
        return reader


def dotted(owner: object, name: str) -> str:
    """The expression for an attribute. Any string can name one, and the parser would normalise non-ASCII letters."""
    if name.isascii() and name.isidentifier() and not keyword.iskeyword(name):
        return f"{owner}.{name}"
    return f"getattr({owner}, {name!r})"


def _tuple(items: Sequence[object]) -> str:
    return f"({''.join(f'{item}, ' for item in items)})"
