"""Times contenders against one another, so that none gains from a warm cache or a cool chip."""

import math
import random
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch

T = TypeVar("T")

ROUNDS = 21
_SAMPLE_US = 2000.0  # long enough to hide the cost of starting a graph and reading the clock
_MAX_INPUT_SETS = 256


@dataclass(frozen=True)
class _Sample:
    run: Callable[[], object]
    calls: int


def method(device: torch.device) -> str:
    turns = f"the median of {ROUNDS} rounds, in which contenders take turns in shuffled order"
    if device.type == "cuda":
        return (
            f"CUDA-graph replays, so without launch overhead, over input sets that together fill L2 twice "
            f"({_MAX_INPUT_SETS} sets at most); {turns}"
        )
    return f"wall-clock time of warm calls on one input set; {turns}"


def input_sets_needed(nbytes: int, device: torch.device) -> int:
    """How many sets of `nbytes` to rotate through. A model's layer does not find its weights in L2."""
    if device.type != "cuda":
        return 1
    l2_bytes = int(torch.cuda.get_device_properties(device).L2_cache_size)
    return min(math.ceil(2 * l2_bytes / nbytes), _MAX_INPUT_SETS)


def race(
    contenders: Mapping[str, Callable[[T], object]], input_sets: Sequence[T], device: torch.device
) -> dict[str, float]:
    """Each contender's median time for a call, in microseconds. A CUDA `device` must be the current one."""
    samples = {name: _prepare(call, input_sets, device) for name, call in contenders.items()}
    times: dict[str, list[float]] = {name: [] for name in samples}
    order, shuffler = list(samples), random.Random(0)
    for _ in range(ROUNDS):
        shuffler.shuffle(order)
        for name in order:
            times[name].append(_microseconds(samples[name].run, device) / samples[name].calls)
    return {name: statistics.median(values) for name, values in times.items()}


def _prepare(call: Callable[[T], object], input_sets: Sequence[T], device: torch.device) -> _Sample:
    def sweep(repeats: int = 1) -> None:
        for inputs in [*input_sets] * repeats:
            call(inputs)

    sweep()  # whatever compiles, tunes or loads does so here
    repeats = math.ceil(_SAMPLE_US / max(_microseconds(sweep, device), 1.0))
    calls = repeats * len(input_sets)
    if device.type != "cuda":
        return _Sample(lambda: sweep(repeats), calls)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        sweep(repeats)
    graph.replay()  # the first replay uploads the graph
    return _Sample(graph.replay, calls)


def _microseconds(run: Callable[[], object], device: torch.device) -> float:
    if device.type != "cuda":
        started = time.perf_counter()
        run()
        return (time.perf_counter() - started) * 1e6
    before, after = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    before.record()
    run()
    after.record()
    after.synchronize()
    return float(before.elapsed_time(after)) * 1e3
