"""The GPU MODE task `nvfp4_group_gemm`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gemmsmith._grouped import grouped_matmul
from gemmsmith._quantized.call import shown

__all__ = ["custom_kernel"]

_BLOCK = (1, 16)
_TO_MEMORY = (5, 2, 4, 0, 1, 3)  # the axes of the task's reordered scales, from the outermost in memory


def custom_kernel(data: Sequence[Any]) -> list[Tensor]:
    """Writes `(a * sfa) @ (b * sfb).T` into each group's `c`, and returns the list of those.

    `data` is the task's `(abc, sf, sf_reordered, sizes)`, four lists with an entry for each group. The reordered
    scales are read, since they are on the device. Where that list is None or left out, the plain ones are.
    """
    if len(data) not in (3, 4):
        raise ValueError(f"data must be (abc, sf, sf_reordered, sizes), and has {len(data)} entries.")
    abc, blocked, sizes = data[0], data[2] if len(data) == 4 else None, data[-1]
    scales = data[1] if blocked is None else blocked
    if not len(abc) == len(scales) == len(sizes):
        raise ValueError(f"The lists have {len(abc)}, {len(scales)} and {len(sizes)} groups. They must agree.")
    one = torch.ones((), dtype=torch.float32, device=abc[0][2].device) if abc else None

    def operand(codes: Tensor, own: Tensor, layer: int, dtype: torch.dtype) -> Tensor:
        own = own[..., layer].to(codes.device) if blocked is None else own.permute(_TO_MEMORY)[layer]
        return shown(codes[..., layer], own, "e2m1", _BLOCK, one, blocked is not None, dtype)

    lefts, rights, outs = [], [], []
    for place, ((a, b, c), (of_a, of_b), (m, n, k, layers)) in enumerate(zip(abc, scales, sizes, strict=True)):
        found = [list(tensor.shape) for tensor in (a, b, c)]
        if found != [[m, k // 2, layers], [n, k // 2, layers], [m, n, layers]]:
            raise ValueError(f"Group {place} has a, b and c of {found}, which do not fit sizes {(m, n, k, layers)}.")
        for layer in range(layers):
            lefts.append(operand(a, of_a, layer, c.dtype))
            rights.append(operand(b, of_b, layer, c.dtype).T)
            outs.append(c[..., layer])
    grouped_matmul(lefts, rights, out=outs)
    return [c for _, _, c in abc]
