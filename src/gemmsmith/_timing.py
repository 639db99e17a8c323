"""Times contenders against one another, so that none gains from a warm cache or a cool chip."""

import contextlib
import functools
import math
import random
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch

T = TypeVar("T")
Name = TypeVar("Name")
Run = Callable[[], object]

ROUNDS = 21
_LEAST_ROUNDS = 5
_SAMPLE_US = 2000.0  # long enough to hide the cost of starting a graph and reading the clock
_MAX_INPUT_SETS = 256


@dataclass(frozen=True)
class _Sample:
    run: Run
    calls: int


def method(device: torch.device) -> str:
    turns = f"the median of {ROUNDS} rounds, in which contenders take turns in shuffled order"
    if device.type == "cuda":
        return (
            f"CUDA-graph replays, so without launch overhead, over input sets that together fill L2 twice "
            f"({_MAX_INPUT_SETS} sets at most); {turns}"
        )
    return f"wall-clock time of warm calls on one input set; {turns}"


def input_sets_needed(nbytes: int, device: torch.device, fills: int = 2) -> int:
    """How many sets of `nbytes` fill L2 so many times. A model's layer does not find its weights there."""
    if device.type != "cuda":
        return 1
    l2_bytes = int(torch.cuda.get_device_properties(device).L2_cache_size)
    return min(math.ceil(fills * l2_bytes / nbytes), _MAX_INPUT_SETS)


def is_capturing(device: torch.device) -> bool:
    """Whether calls now go into a CUDA graph. Nothing can be timed then."""
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def race(
    contenders: Mapping[Name, Callable[[T], object]],
    input_sets: Sequence[T],
    device: torch.device,
    seconds: float = math.inf,
    rest: float = 0.0,
) -> dict[Name, float]:
    """Each contender's median time for a call, in microseconds.

    After `seconds` it settles for fewer rounds. After each turn the device idles for `rest` of the turn's length: under
    a steady load a card lowers its clock, and not alike for every turn.
    """
    with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
        capture = _capturer(device) if device.type == "cuda" else None
        samples = {name: _prepare(call, input_sets, device, capture) for name, call in contenders.items()}
        times: dict[Name, list[float]] = {name: [] for name in samples}
        order, shuffler, deadline = list(samples), random.Random(0), time.perf_counter() + seconds
        for done in range(ROUNDS):
            if done >= _LEAST_ROUNDS and time.perf_counter() > deadline:
                break
            shuffler.shuffle(order)
            for name in order:
                taken = _microseconds(samples[name].run, device)
                times[name].append(taken / samples[name].calls)
                if rest:
                    time.sleep(rest * taken / 1e6)
    return {name: statistics.median(values) for name, values in times.items()}


def _prepare(
    call: Callable[[T], object], input_sets: Sequence[T], device: torch.device, capture: Callable[[Run], Run] | None
) -> _Sample:
    def sweep(repeats: int = 1) -> None:
        for inputs in [*input_sets] * repeats:
            call(inputs)

    sweep()  # whatever compiles, tunes or loads does so here
    repeats = math.ceil(_SAMPLE_US / max(_microseconds(sweep, device), 1.0))
    run = functools.partial(sweep, repeats)
    return _Sample(capture(run) if capture else run, repeats * len(input_sets))


def _capturer(device: torch.device) -> Callable[[Run], Run]:
    """Makes graphs that share their memory, which is safe as they keep no result and run one at a time."""
    torch.cuda.empty_cache()  # the memory of earlier graphs, which nothing could free during a capture
    pool, stream = torch.cuda.graph_pool_handle(), _side_stream(device)

    def capture(run: Run) -> Run:
        graph = torch.cuda.CUDAGraph()
        # torch.cuda.graph would take longer over its own cleaning than the race does.
        with torch.cuda.stream(stream):
            graph.capture_begin(pool=pool, capture_error_mode="thread_local")
            try:
                run()
            finally:
                graph.capture_end()
        graph.replay()  # the first replay uploads the graph
        return graph.replay

    return capture


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """Always the same one, since cuBLAS keeps a workspace for each stream."""
    return torch.cuda.Stream(device)


def _microseconds(run: Run, device: torch.device) -> float:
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
