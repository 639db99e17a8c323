"""Writes Dynamo's graph of an epilogue in the form that replay.py reads."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from gemmsmith import _dynamo
from gemmsmith._compile.replay import CONSTANTS, Json, functions
from gemmsmith._epilogue.lines import LIBRARIES, line_at
from gemmsmith._ir import Line
from gemmsmith._torch import Op, is_operator_namespace

_FRAME = re.compile(r'^\s*File "(.*)", line (\d+), in ', re.MULTILINE)


class Unwritable(Exception):
    """The graph holds something that has no name outside this process."""

    def __init__(self, name: str, line: Line | None = None) -> None:
        super().__init__(name)
        self.name, self.line = name, line


def graph(module: fx.GraphModule, inputs: Sequence[fx.Node]) -> Json:
    """The graph as a function of `inputs`. It may read no other placeholder."""
    places: dict[fx.Node, Json] = {node: {"value": place} for place, node in enumerate(inputs)}
    steps: list[Json] = []
    for node in module.graph.nodes:
        if node in places or node.op in ("placeholder", "output"):
            continue
        try:
            if node.op == "get_attr":
                places[node] = {"graph": _inner(getattr(module, node.target))}
                continue
            line = line_of(node)
            name, args, kwargs = _name(node), argument(list(node.args), places), argument(node.kwargs, places)["dict"]
        except Unwritable as error:
            raise Unwritable(error.name, error.line or line_of(node)) from None
        places[node] = {"value": len(inputs) + len(steps)}
        steps.append([name, args, kwargs, line and [line.file, line.number]])
    return {"steps": steps, "result": argument(module.graph.output_node().args[0], places)}


def argument(value: Any, places: Mapping[fx.Node, Json]) -> Json:
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, fx.Node):
        return places[value]
    if isinstance(value, list | tuple):
        items = [argument(item, places) for item in value]
        return items if isinstance(value, list) else {"tuple": items}
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        return {"dict": {key: argument(item, places) for key, item in value.items()}}
    if isinstance(value, slice):
        return {"slice": argument([value.start, value.stop, value.step], places)}
    if isinstance(value, CONSTANTS):
        return {"torch": str(value).removeprefix("torch.")}
    if isinstance(value, torch.device):
        return {"device": str(value)}
    if isinstance(value, complex):
        return {"complex": [value.real, value.imag]}
    if value is ...:
        return {"ellipsis": None}
    raise Unwritable(f"a value of type {type(value).__name__}")


def line_of(node: fx.Node) -> Line | None:
    """The innermost of the user's lines behind a node."""
    frames = [(file, int(n)) for file, n in _FRAME.findall(node.stack_trace or "") if not file.startswith(LIBRARIES)]
    return line_at(*frames[-1]) if frames else None


def placeholders(module: fx.GraphModule) -> list[fx.Node]:
    return [node for node in module.graph.nodes if node.op == "placeholder"]


def is_read_as_number(module: fx.GraphModule, node: fx.Node) -> bool:
    """Whether the graph calls `item` on an input. That is how Dynamo passes a float that may change."""

    def inside(function: fx.Node) -> Iterable[bool]:
        forward = getattr(module, function.all_input_nodes[0].target)  # type: ignore[arg-type]
        pairs = zip(function.args[2:], placeholders(forward), strict=True)
        return (is_read_as_number(forward, inner) for outer, inner in pairs if outer is node)

    return any(
        user.target == "item" or (_dynamo.SPELLINGS.get(user.target) == "function" and any(inside(user)))
        for user in node.users
    )


def _inner(value: Any) -> Json:
    if not isinstance(value, fx.GraphModule):
        raise Unwritable(f"a constant {type(value).__name__}")
    return graph(value, placeholders(value))


def _name(node: fx.Node) -> str:
    target = node.target
    if node.op == "call_method":
        return f".{target}"
    if name := _names().get(id(target)):
        return name
    if isinstance(target, Op) or is_operator_namespace(target):
        return f"ops.{target}"
    name = getattr(target, "__name__", str(target))
    if getattr(torch.Tensor, name, None) is target:
        return f".{name}"
    raise Unwritable(name)


@functools.cache
def _names() -> dict[int, str]:
    spellings = {**_dynamo.SPELLINGS, getattr: "getattr"}
    return {id(f): name for name, f in functions().items()} | {id(f): name for f, name in spellings.items()}
