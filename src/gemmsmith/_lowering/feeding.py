"""Makes a lowered product's tensors at each call."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from gemmsmith._epilogue.groups import group_ids
from gemmsmith._lowering.routes import Feed, Route, changed
from gemmsmith._quantized import convert
from gemmsmith._quantized.parts import Parts

Feeder = Callable[[Sequence[Any]], list[Any]]


def feeder(members: Sequence[tuple[Route, int, int, int]], addresses_only: bool) -> Feeder:
    """A function from a list that has each member's operands, inputs and outs to the like for the lowered products.

    A member comes with its first place in that list, and its numbers of inputs and of outs. A quantized operand may
    be given transposed or not. With `addresses_only` so may any other, and no view is made.
    """
    feeds: list[Feed] = []
    for route, start, inputs, outs in members:
        operands, scales = (
            [one._replace(place=start + one.place) for one in some] for some in (route.operands, route.inputs)
        )
        others = [Feed(start + route.given + place, None, (), False) for place in range(inputs + outs)]
        feeds += (*operands, *others[:inputs], *scales, *others[inputs:])
    sources = [(feed.place, feed.part and Parts._fields.index(feed.part)) for feed in feeds]
    changes = [
        (at, change) for at, one in enumerate(feeds) if one.copies or not addresses_only for change in one.changes
    ]
    widened = [start + place for route, start, *_ in members for place in route.path.widened]
    permuted = [(start, one.given, one.permutes) for one, start, *_ in members if one.permutes is not None]
    dtype = members[0][0].dtype

    def feed(tensors: Sequence[Any]) -> list[Any]:
        if widened or permuted:
            tensors = list(tensors)
            values = convert.widen_all([tensors[place]._parts for place in widened], dtype) if widened else ()
            for place, value in zip(widened, values, strict=True):
                tensors[place] = value
            for start, count, first in permuted:
                a, b, *routing = tensors[start : start + count]
                tensors[start] = _in_order(changed(a, first), b._parts.order, *routing)
        made = [tensors[place] if part is None else tensors[place]._parts[part] for place, part in sources]
        for at, change in changes:
            made[at] = change(made[at])
        return made

    return feed


def _in_order(a: Tensor, order: Tensor, offsets: Tensor | None = None, sources: Tensor | None = None) -> Tensor:
    """The rows of the product, contiguous, each with its columns as its weight's codes have them."""
    if offsets is None:
        return a.index_select(-1, order[(0,) * (order.ndim - 1)]).contiguous()
    rows = a if sources is None else a.index_select(0, sources)
    return rows.gather(1, order[:, 0][group_ids(offsets, len(rows))]).contiguous()
