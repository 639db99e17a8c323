"""The op that says which group a row is in. A kernel needs no memory for it: it has the offsets, or knows its tile."""

from __future__ import annotations

import torch
from torch import Tensor


def ends(offsets: Tensor, total: int) -> Tensor:
    """Where each group ends, in int64. An offset that falls makes an empty group, and none may pass `total`."""
    return offsets.long().clamp(0, total).cummax(0).values


def _ids(offsets: Tensor, rows: int) -> Tensor:
    found = torch.searchsorted(
        ends(offsets, rows), torch.arange(rows, device=offsets.device), right=True, out_int32=True
    )
    return found.masked_fill_(found == len(offsets), -1)


_library = torch.library.Library("gemmsmith", "FRAGMENT")
_library.define("group_ids(Tensor offsets, SymInt rows) -> Tensor")
_library.impl("group_ids", _ids, "CompositeExplicitAutograd")
_library.impl("group_ids", lambda offsets, rows: offsets.new_empty(rows, dtype=torch.int32), "Meta")

# (offsets, rows): for each row, the first group whose offset lies past it, or else -1. A kernel takes dense offsets.
group_ids = torch.ops.gemmsmith.group_ids.default
