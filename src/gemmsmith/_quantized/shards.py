"""What FSDP sends between ranks for a weight that is sharded along its first axis."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from gemmsmith._quantized import rows
from gemmsmith._quantized.parts import Parts, arranged, as_bits


def sent(shard: Parts, whole: Sequence[int], ranks: int) -> dict[str, Tensor]:
    """Contiguous parts, by name. Each rank has a matrix's order of columns already."""
    if tuple(whole) != (shard.shape[0] * ranks, *shard.shape[1:]):
        raise NotImplementedError(
            f"A QuantizedTensor of {list(whole)} cannot be sharded as {list(shard.shape)} over {ranks} ranks. "
            "It must be sharded evenly, along its first axis."
        )
    if len(whole) == 2:
        shard = _joinable(shard)._replace(order=None)
    return {name: as_bits(tensor).contiguous() for name, tensor in shard.tensors.items()}


def _joinable(shard: Parts) -> Parts:
    block = shard.format.block[0]
    return rows.outer_by_row(rows.by_row(shard) if block == -1 or shard.shape[0] % block else shard)


def received(shard: Parts, names: Sequence[str], gathered: Sequence[Tensor]) -> Parts:
    """All the shards' parts as one. The codes stay in FSDP's buffer."""
    shard = _joinable(shard) if len(shard.shape) == 2 else shard
    tensors = {name: t.view(shard.tensors[name].dtype) for name, t in zip(names, gathered, strict=True)}
    return arranged(shard._replace(shape=(len(gathered[0]), *shard.shape[1:]), **tensors))  # type: ignore[arg-type]
