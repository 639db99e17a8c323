"""A kernel's text: a generated entry point, after the functions of the hand-written library that it calls."""

from __future__ import annotations

import ast
import functools
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from importlib import resources
from typing import Any

from gemmsmith._backends.triton.parameters import Parameter, Parameters
from gemmsmith._target import Target

IMPORTS = "import triton\nimport triton.language as tl\nfrom triton.language.extra import libdevice"
_COMMENT_LINE = re.compile(r"^[ \t]*#.*\n?", re.MULTILINE)
# The main loop is written once. Its form for operands of codes differs only in these names.
_FOR_CODES = {"multiply(": "multiply_codes(", "fetch(": "fetch_codes(", "tl.dot(": "add_product("}


@dataclass(frozen=True)
class Source:
    name: str
    text: str
    own_text: str  # without the library's functions
    parameters: tuple[Parameter, ...]
    config: Mapping[str, Any]
    grid: tuple[int, int]
    warps: int
    stages: int
    contracts: bool  # a product may be fused into the addition that follows it
    body: tuple[str, ...] = ()  # of the entry point, for a list to join with others
    members: tuple[int, ...] = ()  # their places in the list, in the order that it takes their tensors

    @property
    def code(self) -> str:
        """Comments cite the user's lines. Moving an epilogue within its file must not make a new kernel."""
        return _COMMENT_LINE.sub("", self.text)


def indent(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" if line else line for line in lines]


def assemble(
    name: str, constants: Mapping[str, int], parameters: Parameters, body: Sequence[str], target: Target, *more: str
) -> tuple[str, str]:
    """The whole text, and the part of it that is particular to this kernel. It may use `more` library files."""
    declared = (
        f"{one.name},  # {one.type}" + f", a multiple of {one.multiple}" * (one.multiple > 1)
        for one in parameters.listed.values()
    )
    top = "\n".join(f"{constant} = tl.constexpr({value})" for constant, value in constants.items())
    entry = "\n".join(["@triton.jit", f"def {name}(", *indent(declared), "):", *indent(body), ""])
    files = ["hardware", "functions", "folds", "tiles", "ragged", "codes", *more]
    if target.capability:
        files += ["ptx", "ptx_fp8"] if target.capability >= (8, 9) else ["ptx"]
    library = _library(*files)
    called = set(re.findall(r"(?<![.\w])(\w+)\(", _COMMENT_LINE.sub("", entry))) & library.keys()
    needed = called.union(*(_needs(function, *files) for function in called))
    functions = [text for function, (text, _) in library.items() if function in needed]
    return "\n\n\n".join([f"{IMPORTS}\n\n{top}", *functions, entry]), f"{top}\n\n{entry}"


@functools.cache
def _library(*files: str) -> dict[str, tuple[str, set[str]]]:
    """Each function's text, and the names in it. A later file replaces what an earlier one defines."""
    found = {}
    for file in files:
        text = (resources.files(__package__) / "library" / f"{file}.py").read_text(encoding="utf-8")
        for node in ast.parse(text).body:
            if isinstance(node, ast.FunctionDef):
                lines = text.splitlines()[node.decorator_list[0].lineno - 1 : node.end_lineno]
                names = {name.id for name in ast.walk(node) if isinstance(name, ast.Name)}
                own = {argument.arg for argument in node.args.args}
                found[node.name] = "\n".join(lines), names - own - {node.name}
    loop, _ = found["multiply"]
    for plain, coded in _FOR_CODES.items():
        loop = loop.replace(plain, coded)
    found["multiply_codes"] = loop, {"fetch_codes", "add_product"}
    return found


@functools.cache
def _needs(function: str, *files: str) -> frozenset[str]:
    library = _library(*files)
    called = library[function][1] & library.keys()
    return frozenset(called.union(*(_needs(other, *files) for other in called)))
