"""Pins what programs may rely on. `public.txt` may gain lines, and a line may gain optional arguments, but no more.

To print the surface as it is now: scripts/python tests/test_public.py
"""

import argparse
import dataclasses
import enum
import importlib
import inspect
import pkgutil
from pathlib import Path

import gemmsmith as gs
from gemmsmith import _cli, compat
from gemmsmith._explain.report import Kernel, Report
from gemmsmith._models import report
from gemmsmith._request import Options
from gemmsmith._torch import DispatchMode

MODULES = ["gemmsmith", *(f"gemmsmith.compat.{name}" for name in ("gpumode", "inductor", "torchao"))]
RESULTS = {
    "explain()": Report,
    "explain().kernels[0]": Kernel,
    "quantize_()": report.Report,
    "quantize_().rows[0]": report.Row,
}


def signature(function):
    found = inspect.signature(function)
    bare = [parameter.replace(annotation=parameter.empty) for parameter in found.parameters.values()]
    bare = [p.replace(default=p.default.__name__) if inspect.isfunction(p.default) else p for p in bare]
    return found.replace(parameters=bare, return_annotation=found.empty)


def members(name, kind):
    fields = [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    own = kind.__members__ if issubclass(kind, enum.Enum) else {*vars(kind), *fields}
    for member in sorted(member for member in own if not member.startswith("_")):
        value = getattr(kind, member, None)
        yield f"{name}.{member}{signature(value) if inspect.isfunction(value) or inspect.ismethod(value) else ''}"


def names(module):
    for name in sorted(module.__all__):
        value, full = getattr(module, name), f"{module.__name__}.{name}"
        if inspect.isclass(value):
            made = signature(value) if dataclasses.is_dataclass(value) or "__init__" in vars(value) else ""
            bases = [base.__name__ for base in value.__bases__ if base not in (object, DispatchMode)]
            yield f"{full}{made}" + f" is a {', '.join(bases)}" * bool(bases)
            yield from members(full, value)
        else:
            yield f"{full}{signature(value) if callable(value) else ''}"


def flags(parser):
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command in action.choices.values():
                yield from flags(command)
        elif action.dest != "help":
            yield f"{parser.prog} {' '.join(action.option_strings) or action.dest.upper()}"


def surface():
    for module in MODULES:
        yield from names(importlib.import_module(module))
    yield from members("a product's option", Options)
    for name, kind in RESULTS.items():
        yield from members(name, kind)
    yield from flags(_cli.make_parser())


def test_the_public_names_signatures_and_flags_are_as_pinned():
    assert list(surface()) == Path(__file__).with_name("public.txt").read_text(encoding="utf-8").splitlines()


def test_every_other_module_is_private():
    found = {module.name for module in pkgutil.iter_modules(gs.__path__, "gemmsmith.")}
    found |= {module.name for module in pkgutil.iter_modules(compat.__path__, "gemmsmith.compat.")}

    assert {name for name in found if "._" not in name} == {*MODULES[1:], "gemmsmith.compat"}


if __name__ == "__main__":
    print(*surface(), sep="\n")
