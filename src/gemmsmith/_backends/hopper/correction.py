"""Corrects the cost model's estimates by small networks, for what its formulas miss.

They err most in single waves, where a time depends on which blocks ask L2 for the same lines. The weights, in
`correction.json`, are written by `scripts/cost_model.py learn`, and hold only for the present constants of `cost.py`.
"""

from __future__ import annotations

import functools
import json
from collections.abc import Mapping
from importlib import resources
from typing import Any

import numpy as np
from numpy import log, minimum

from gemmsmith._backends.hopper.cost import Array, Estimates, Kernels, Sizes
from gemmsmith._backends.hopper.demand import Demand

NEAR, NEAREST = 1.4, 288  # times the best estimate, and places after it: the network has seen no worse config
MOST = 0.25  # of a correction, in logarithms
DOUBT = 0.02  # by which a rare kind must lead: it was timed on an H200 only, and takes longer to compile


def corrected(found: Estimates, k: Kernels, demand: Demand, sizes: Sizes, split_k: Array) -> Estimates:
    # It has seen single 16-bit products with light epilogues, and nothing else.
    is_grouped, is_light = demand.ragged or demand.listed, demand.read_bytes + demand.written_bytes <= 4
    if is_grouped or demand.feed.bits != (16, 16) or demand.folds or not is_light or sizes.batches > 1:
        return found
    times, is_rare = found.nanoseconds.copy(), rare(k)[:, 0]
    times[:, 1:][times[:, 1:] == times[:, :-1]] = np.inf  # splits that are cut to the same number
    usual = times if is_rare.all() else times[~is_rare]
    times[is_rare & np.any(sizes.a_straddles | sizes.b_straddles)] = np.inf  # they were not timed with such rows
    limit = np.partition(usual, last := min(NEAREST, usual.size - 1), axis=None)[last]
    near = np.nonzero(times <= min(limit, NEAR * usual.min()))
    inputs, logs = features(found, k, demand, sizes, split_k, near), np.full_like(found.nanoseconds, MOST)
    for_all, for_rare = (output(weights, inputs) for weights in _weights())
    logs[near] = (for_all + is_rare[near[0]] * (for_rare + DOUBT)).clip(-MOST, MOST)
    return found._replace(nanoseconds=found.nanoseconds * np.exp(logs))


def rare(k: Kernels) -> Any:
    """The kinds that a second network corrects further: flipped tiles, and clusters of four."""
    return (k.flipped > 0) | (k.cluster_m * k.cluster_n > 2)


def output(weights: Mapping[str, Any], inputs: Any) -> Any:
    hidden = inputs.clip(weights["least"], weights["most"]) @ weights["first"] + weights["bias"]
    return np.tanh(hidden) @ weights["second"]


def features(
    found: Estimates, k: Kernels, demand: Demand, sizes: Sizes, split_k: Array, places: tuple[np.ndarray, ...]
) -> Array:
    """A row for each of these places among the estimates."""

    def at(values: Any) -> Array:
        return np.asarray(np.broadcast_to(values, found.nanoseconds.shape)[places])

    sizes = sizes.seen_by(k)
    total, splits, waves = at(found.nanoseconds), at(found.splits), at(found.waves)
    down, across = at(found.down), at(found.across)
    tiles_down = at(sizes.m / k.block_m)
    columns = [
        *map(at, (k.block_m, k.block_n, k.pingpong, k.cluster_m, k.cluster_n, split_k > 1)),
        *map(log, (at(k.stages), at(k.step_groups), total, splits, waves, down, across, at(sizes.depth) / splits)),
        *(waves == 1, minimum(at(found.tiles / sizes.multiprocessors) * splits, 1)),
        *(minimum(tiles_down, 1), at(k.cluster_m) - np.ceil(tiles_down) / down),
        *map(at, (1 - k.a_k_major, (1 - k.b_k_major) * 64 / k.b_box)),
        *(at(bound) / total for bound in found.bounds.values()),
        *map(at, (k.flipped, k.cluster_m * k.cluster_n > 2)),
    ]
    return np.stack(columns, axis=1, dtype=float)


@functools.cache
def _weights() -> list[dict[str, Array]]:
    stored = json.loads((resources.files(__package__) / "correction.json").read_bytes())
    return [{name: np.array(values) for name, values in network.items()} for network in stored]
