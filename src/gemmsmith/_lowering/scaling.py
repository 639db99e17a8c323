"""Puts the scales that are the same all along the sum at the start of a program."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from gemmsmith._epilogue.builder import Builder, Origin, preceded
from gemmsmith._epilogue.groups import group_ids
from gemmsmith._ir import Program, Ref

aten = torch.ops.aten


def scaled(
    program: Program,
    dtype: torch.dtype,
    slot: int,
    by_row: Sequence[Tensor],
    by_column: Sequence[Tensor],
    routing: Sequence[Tensor],
) -> Program:
    """The program for a product of codes that is typed `dtype`. The three lists are more inputs, from `slot` on.

    Scales broadcast to the product. Where `routing` has the offsets of ragged rows, those `by_column` have a row for
    each group. Where it also has sources, those `by_row` have a row for each of `a`'s, or just one.
    """
    acc = program.nodes[0]
    assert acc.dtype is not None
    builder = Builder(acc.shape, dtype)
    builder.origin = Origin("scales", None)
    given = [builder.input(at, tuple(t.shape), t.dtype) for at, t in enumerate((*by_row, *by_column, *routing), slot)]
    factors, indices = given[: len(by_row) + len(by_column)], given[len(by_row) + len(by_column) :]
    rows = acc.shape[:1]

    def looked_up(table: int, index: int) -> int:
        node = builder.nodes[table]
        return builder.add("op", (Ref(table), (Ref(index),)), (*rows, node.shape[1]), node.dtype, aten.index.Tensor)

    def group_of_each_row() -> int:
        return builder.add("op", (Ref(indices[0]), *rows), rows, torch.int32, group_ids)

    value = builder.cast(0, torch.float32)
    for place, factor in enumerate(factors):
        if routing and place >= len(by_row):
            factor = looked_up(factor, group_of_each_row())
        elif len(routing) > 1 and len(by_row[place]) > 1:
            factor = looked_up(factor, indices[1])
        if len(acc.shape) < len(shape := builder.nodes[factor].shape):  # axes of size 1, which the product lacks
            factor = builder.reshape(factor, shape[-len(acc.shape) :])
        factor = builder.cast(factor, torch.float32)
        value = builder.add("op", (Ref(value), Ref(factor)), acc.shape, torch.float32, aten.mul.Tensor)
    if routing:  # a row in no group has a sum of zero, but its scales may be NaN
        is_real = builder.add("op", (Ref(group_of_each_row()), 0), rows, torch.bool, aten.ge.Scalar)
        mask, zero = (
            builder.reshape(is_real, (*rows, 1)),
            builder.add("op", ((), 0), (), torch.float32, aten.full.default),
        )
        value = builder.add("op", (Ref(mask), Ref(value), Ref(zero)), acc.shape, torch.float32, aten.where.self)
    builder.cast(value, acc.dtype)
    return preceded(program, builder.nodes)
