"""The names that a table gives to an epilogue and to a back end's source. Stored tables hold both."""

from __future__ import annotations

import functools
import hashlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gemmsmith._epilogue.builder import leaves
from gemmsmith._ir import VIEWS, Node, Number, Program, Ref
from gemmsmith._tables.document import dtype_name
from gemmsmith._torch import schema

PLAIN = "none"
NAME = re.compile(rf"{PLAIN}|.+:[0-9a-f]{{12}}")
SHOWN_OPS = 4
# Whether a trace holds these depends on the number of rows, on torch.compile, or on the release of PyTorch.
_UNSEEN = ("reshape", "expand", "permute", "clone", "detach", "alias")
_OF_RAGGED_ROWS = ("group_ids", "index", "ge", "full", "where")  # in every such epilogue, so they would name none
# These choose a kernel, or run it, and a tuned config is as good after they change.
_NOT_SOURCE = ("choose", "compiler", "correction", "cost", "describe", "launch", "nvrtc", "rank")
_COMMENT_LINE = re.compile(r"\s*(//|# |$)")


def epilogue(program: Program, natural: str | None) -> str:
    """Some of the ops, then a hash of how values flow through them. `natural` is the dtype of a plain product.

    Sizes, numbers, the order of captures and the user's lines are no part of it. Any change here orphans the entries
    of stored tables.
    """
    nodes = program.nodes
    hashes: list[str] = []
    is_capture: list[bool] = []

    def operand(argument: Any) -> str:
        if isinstance(argument, Ref):
            return hashes[argument.node] + (_spread(nodes[argument.node]) if is_capture[argument.node] else "")
        return "number" if isinstance(argument, Number) else argument if isinstance(argument, str) else ""

    names = []
    for node in nodes:
        name, source = _name(node), next(node.refs(), 0)
        if name in _UNSEEN or (node.kind in VIEWS and is_capture[source]):
            hashes.append(hashes[source])
            is_capture.append(is_capture[source])
            continue
        given = filter(None, map(operand, leaves([node.args, [value for _, value in node.kwargs]])))
        hashes.append(_hash(name, dtype_name(node.dtype), *given, *_details(node, program)))
        is_capture.append(node.kind == "input")
        names += [name] * (node.kind == "op")
    outputs = [hashes[i] for i in program.outputs]
    if outputs == hashes[:1] and dtype_name(nodes[0].dtype) == natural:
        return PLAIN
    shown = set(names).difference(_OF_RAGGED_ROWS if "group_ids" in names else ())
    return f"{','.join(sorted(shown)[:SHOWN_OPS]) or 'copy'}:{_hash(*outputs)}"


def from_node(program: Program, start: int) -> Program:
    """The program with that node as its product. The scales of codes are no part of an epilogue."""
    if not start:
        return program
    shape, dtype = program.nodes[start].shape, program.nodes[start].dtype
    unseen = [Node("reshape", (Ref(0),), shape, dtype)] * start
    return Program((Node("acc", (), shape, dtype), *unseen, *program.nodes[start + 1 :]), program.outputs)


def adds_tensor(program: Program) -> bool:
    """Whether a tensor is added to something made from the product, as a bias is."""
    from_acc = {0}
    for i, node in enumerate(program.nodes):
        sides = {ref in from_acc for ref in node.refs()}
        if len(sides) == 2 and _name(node) == "add":
            return True
        if True in sides:
            from_acc.add(i)
    return False


def _name(node: Node) -> str:
    return schema(node.op).name if node.op is not None else node.kind


def _spread(capture: Node) -> str:
    """What tells a bias from a residual and from a scale for each row, and holds for one row too."""
    if len(capture.shape) < 2 or not (capture.dtype and capture.dtype.is_floating_point):
        return ""
    return " by row" if capture.shape[-1] == 1 else " whole"


def _details(node: Node, program: Program) -> Iterator[str]:
    if node.kind == "slice":
        yield f"{node.args[2] > 0} {node.args[3]}"
    elif node.kind in ("cast", "item"):
        yield str(node.args[1])
    elif node.kind == "op" and node.args and isinstance(node.args[0], Ref):
        shape = program.nodes[node.args[0].node].shape
        if len(shape) - 1 in leaves(schema(node.op).bind(node.args, dict(node.kwargs)).get("dim")):
            is_group = len(shape) > len(program.nodes[0].shape)
            yield f"along {shape[-1] if is_group else 'rows'}"


def _hash(*parts: str) -> str:
    return hashlib.sha256("\n".join(parts).encode()).hexdigest()[:12]


@functools.cache
def source(backend: str) -> str:
    """A hash of the text that a back end's kernels are written from.

    One kernel's own text would not do: it varies with alignment and row count, which an entry may span.
    """
    folder = Path(__file__).parent.parent / "_backends" / backend
    files = [file for kind in ("*.py", "*.cuh") for file in folder.rglob(kind) if file.stem not in _NOT_SOURCE]
    texts = (file.read_text(encoding="utf-8") for file in sorted(files, key=Path.as_posix))
    return _hash(*(line for text in texts for line in text.splitlines() if not _COMMENT_LINE.match(line)))
