"""A traced epilogue: a list of tensor operations with no mutation, no device and no values."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import torch

HALF_DTYPES = (torch.bfloat16, torch.float16)


def held(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which a value typed `dtype` is carried: 16-bit floats stay unrounded until they are stored."""
    return torch.float32 if dtype in HALF_DTYPES else dtype


@dataclass(frozen=True)
class Line:
    """The place in the user's code that an operation came from."""

    file: str
    number: int
    text: str

    def __str__(self) -> str:
        return f"{self.file}:{self.number}"


@dataclass(frozen=True)
class Ref:
    """An argument that is the result of `Program.nodes[node]`."""

    node: int


@dataclass(frozen=True)
class Number:
    """An argument that is the Python number `Trace.numbers[slot]`. Its value is no part of the program."""

    slot: int
    kind: type[bool | int | float]


Kind = Literal[
    "acc", "input", "reshape", "permute", "expand", "slice", "cat", "cast", "bitcast", "op", "item", "reduce", "iota"
]
Reducer = Literal["sum", "prod", "amax", "amin", "logsumexp", "argmax", "argmin", "pick"]
VIEWS = ("reshape", "permute", "expand", "slice")


@dataclass(frozen=True)
class Node:
    """One operation. Dimensions and positions in `args` are never negative, and lists are tuples.

    kind      args                      result
    acc       ()                        the product, before any bias
    input     (slot,)                   `Trace.inputs[slot]`, whatever its strides
    reshape   (x,)                      x's elements in row-major order, as `shape`
    permute   (x, dims)
    expand    (x,)                      x broadcast to `shape`
    slice     (x, dim, start, step)     `shape[dim]` elements
    cat       (xs, dim)                 none of xs is empty, and all have the node's dtype
    cast      (x, rounds)               x as `dtype`; a 16-bit float result is rounded only if `rounds`
    bitcast   (x,)                      the bits of x, rounded to its dtype, as `dtype` of the same size
    op        as in `op`'s schema       `op(*args, **dict(kwargs))`; for several results, `dtype` is None
    item      (x, position)             one of the results of x

    Two more kinds come only from `decompose`:

    reduce    (x, reducer, dims)        x reduced over the sorted `dims`, which stay with size 1. It has x's dtype, but
                                        argmax and argmin give an int64: the row-major position within `dims`
              (x, "pick", (dim,), ids)  `x.gather(dim, ids)`, where ids has the node's shape
    iota      ()                        the int64 row-major number of each element
    """

    kind: Kind
    args: tuple[Any, ...]
    shape: tuple[int, ...]
    dtype: torch.dtype | None
    op: Any = None  # an OpOverload that mutates nothing
    kwargs: tuple[tuple[str, Any], ...] = ()
    name: str = ""  # what the user called, such as "softmax"
    line: Line | None = None  # None for what the user did not write, such as adding `bias`

    def refs(self) -> Iterator[int]:
        """The nodes that this one reads."""
        pending = [value for _, value in reversed(self.kwargs)] + list(reversed(self.args))
        while pending:
            argument = pending.pop()
            if isinstance(argument, Ref):
                yield argument.node
            elif isinstance(argument, tuple):
                pending.extend(reversed(argument))


@dataclass(frozen=True)
class Program:
    """Nodes in the order they run. Node 0 is `acc`; each other node is needed by an output.

    The one exception is an unused random op, which stays if a later one would otherwise draw different numbers.
    """

    nodes: tuple[Node, ...]
    outputs: tuple[int, ...]

    def __hash__(self) -> int:
        return self._hash

    @functools.cached_property
    def _hash(self) -> int:
        return hash((self.nodes, self.outputs))


ACC = -1  # in `Joint.targets`


@dataclass(frozen=True)
class Joint:
    """An epilogue and its backward, as one program. The outputs are the user's, and then a gradient for each target."""

    program: Program
    numbers: int  # how many it has
    boundary: int  # the backward's first node
    seeds: tuple[int | None, ...]  # for each output of the user's, the input slot of its gradient, if it has one
    targets: tuple[int, ...]  # ACC, or the slot of an input
    # Differentiating the backward's nodes would be wrong: they do not show where the user's function stops a gradient.
    once: bool
    by_group: tuple[int, ...] = ()  # targets whose gradient is given for each ragged row, and is yet to be summed
    saved: tuple[int, ...] | None = None  # the nodes to save, where a compiled graph has promised them already
    batch_invariant: bool = False  # what is saved, and so rounded, must not depend on the number of rows


@dataclass(frozen=True, eq=False)
class Trace:
    """A program, with what it was traced on."""

    program: Program
    inputs: tuple[torch.Tensor, ...]  # the tensors that the tracer was told of, then any others that it met
    numbers: tuple[bool | int | float, ...]
    constants: int  # how many of `inputs`, at the end, the epilogue made itself, as by torch.tensor([...])
    container: Any  # None for a lone tensor; otherwise it builds the user's tuple from a list of the outputs
    own_gradient: bool  # part of it ran with gradients off, as in an autograd.Function: replaying it would be wrong
    joint: Joint | None = None  # if it was asked for, and the backward could be traced
    joint_numbers: tuple[bool | int | float, ...] = ()
    obstacle: str | None = None  # why the backward could not be traced
