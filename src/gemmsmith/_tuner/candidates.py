"""Which configs are worth timing: first many tiles that the cost model likes, then variations of the fastest."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import asdict
from typing import Any

from gemmsmith._backends.hopper.rank import Ranking
from gemmsmith._backends.triton import choose as triton
from gemmsmith._backends.triton.config import MAX_SPLITS
from gemmsmith._backends.triton.rank import POINTWISE_FIELDS
from gemmsmith._prepare import Prepared
from gemmsmith._tables.table import Config

Fields = dict[str, Any]

# In one round. Sixteen cores compile so many in two or three seconds.
MOST = {"hopper": 24, "triton": 8}
VARIED = {"hopper": 3, "triton": 1}  # how many of the fastest
BY_ESTIMATE = 12
SLOWEST = 1.5  # times the best estimate: the model is never so wrong
TRITON_TILES = ((128, 64), (64, 64), (256, 128), (64, 256), (32, 128), (32, 64), (16, 128))


def config_of(prepared: Prepared) -> Config:
    """What pins the same kernel."""
    fields: Fields = {}
    if prepared.choice:
        fields = prepared.choice.chosen.config.fields
    elif prepared.triton:
        fields = asdict(prepared.triton.config)
    if not prepared.problem.pairs and fields:
        fields = {name: fields[name] for name in (("block_n",) if prepared.choice else POINTWISE_FIELDS)}
    return Config.of(prepared.backend, fields)


def identity(prepared: Prepared) -> Hashable:
    """Equal for configs that launch the same thing, as two bands do that both pass the last row."""
    if prepared.choice:
        source = prepared.choice.kernels[0].source
        return source.own_text, source.arguments.pack_sizes(), source.blocks
    return config_of(prepared)


def tiles(default: Prepared, pinned: Fields) -> list[Config]:
    fields = dict(config_of(default).fields)
    if not default.problem.pairs:
        found = _pointwise(fields)
    elif default.triton:
        found = _triton_tiles(default.triton)
    else:
        assert default.choice and default.choice.ranking
        found = _hopper_tiles(default.choice.ranking)
    return _allowed(default.backend, found, pinned)


def variations(fastest: Sequence[Prepared], pinned: Fields) -> list[Config]:
    """`fastest` are in order, and of one back end."""
    backend = fastest[0].backend
    if not fastest[0].problem.pairs:
        return []
    vary = _hopper_variations if backend == "hopper" else _triton_variations
    each = (vary(dict(config_of(one).fields), one) for one in fastest[: VARIED[backend]])
    pinned = {**pinned, "split_k": 1} if fastest[0].problem.ragged or fastest[0].members else pinned
    return _allowed(backend, itertools.chain(*each), pinned)


def _allowed(backend: str, found: Iterator[Fields], pinned: Fields) -> list[Config]:
    own = (one for one in found if all(one.get(name, value) == value for name, value in pinned.items()))
    return list(dict.fromkeys(Config.of(backend, one) for one in own))[: MOST[backend]]


def _pointwise(default: Fields) -> Iterator[Fields]:
    if "warps" not in default:
        yield from ({"block_n": width} for width in (32, 64, 96, 128, 192, 256))
        return
    rows, width = default["block_m"], default["block_n"]
    for block_m, block_n, warps in ((rows, width, 4), (2 * rows, width, 8), (rows // 2, width, 4), (16, 2 * width, 8)):
        yield {"block_m": block_m, "block_n": block_n, "warps": warps}


def _hopper_tiles(ranking: Ranking) -> Iterator[Fields]:
    """The best estimates, and then the best of each schedule and cluster, which is where the model errs most."""
    kinds, least = set(), None
    for place, candidate in enumerate(ranking.all()):
        config, least = candidate.config, least or candidate.microseconds
        if candidate.microseconds > SLOWEST * least:
            return
        cluster = (config.cluster_m, config.cluster_n) if config.cluster < 4 else None
        kind = config.flipped, config.block_m, config.block_k, config.pingpong, cluster, config.split_k > 1
        if place < BY_ESTIMATE or kind not in kinds:
            yield config.fields
        kinds.add(kind)


def _hopper_variations(fields: Fields, prepared: Prepared) -> Iterator[Fields]:
    assert prepared.task and prepared.choice
    band, stages, split = fields["band"], fields["stages"], fields["split_k"]
    yield from ({**fields, "band": other} for other in (2 * band, band // 2) if other)
    yield from ({**fields, "stages": other} for other in (stages - 1, min(stages, 4)) if 2 < other < stages)
    # The others' stages are left to the model, as sharing sums changes how many are best.
    free = {name: value for name, value in fields.items() if name != "stages"}
    splits = (1, split // 2, split - 1, 2 * split) if split > 1 else (2, 4)
    yield from ({**free, "split_k": other} for other in splits if 4 * other <= prepared.task.depth)
    for cluster_m, cluster_n in ((1, 1), (2, 1), (1, 2), (2, 2)):
        if (cluster_m, cluster_n) != (fields["cluster_m"], fields["cluster_n"]):
            yield {**fields, "cluster_m": cluster_m, "cluster_n": cluster_n}


def _triton_tiles(choice: triton.Choice) -> Iterator[Fields]:
    least = choice.candidates[0].microseconds
    yield from (asdict(one.config) for one in choice.candidates if one.microseconds <= 2 * SLOWEST * least)
    rows = min(choice.config.block_m, max(choice.task.problem.m, 16))
    for block_m, block_n in TRITON_TILES:
        if rows / 2 <= block_m <= 2 * rows:
            yield {"block_m": block_m, "block_n": block_n, **choice.pinned}


def _triton_variations(fields: Fields, _: Prepared) -> Iterator[Fields]:
    stages, block_k, split = fields["stages"], fields["block_k"], fields["split_k"]
    changes: list[Fields] = [{"stages": stages + 1}, {"stages": stages - 1}, {"warps": 4 if fields["warps"] > 4 else 8}]
    changes += [{"block_k": block_k // 2}, {"block_k": 2 * block_k}]
    if split > 1:
        changes += [{"split_k": split // 2}, {"split_k": min(2 * split, MAX_SPLITS)}]
    else:
        changes.append({"persistent": not fields["persistent"]})
    return ({**fields, **change} for change in changes)
