"""The part of a layer's call that Dynamo traces."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from gemmsmith._moe import composed
from gemmsmith._moe.arguments import check_out, narrowed


def captured(given: Sequence[Any], activation: Any, args: tuple[Any, ...], options: dict[str, Any]) -> Tensor:
    result = composed.layer(narrowed(given)[0], activation, args, options)
    if (out := options.get("out")) is None:
        return result
    check_out(out, result)
    return out.copy_(result)  # type: ignore[no-any-return]
