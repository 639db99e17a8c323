"""What a benchmark found, as a table and as JSON."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from rich import box
from rich.table import Table

from gemmsmith._cli.case import Case
from gemmsmith._cli.moe import MoeCase

OURS, EAGER, COMPILED, BARE = "gemmsmith", "eager", "torch.compile", "bare"
INVARIANT = "batch-invariant"


@dataclass(frozen=True)
class Result:
    """One case. A contender that took part is in exactly one of `times`, `wrong` and `failed`."""

    case: Case
    times: Mapping[str, float] = field(default_factory=dict)  # microseconds
    wrong: Mapping[str, str] = field(default_factory=dict)
    failed: Mapping[str, str] = field(default_factory=dict)
    backend: str | None = None
    configs: Sequence[Mapping[str, Any]] = ()
    unfused: Sequence[str] = ()
    input_sets: int = 0
    peak_bytes: Mapping[str, int] = field(default_factory=dict)  # beyond inputs and their gradients; on a GPU only
    saved_bytes: Mapping[str, int] = field(default_factory=dict)  # for the backward of a layer, beyond its inputs

    def tflops(self, name: str) -> float | None:
        return self.case.flops / self.times[name] / 1e6 if name in self.times else None

    def speedup(self, *rivals: str) -> float | None:
        """The time of the fastest of `rivals`, over ours."""
        theirs = [self.times[name] for name in rivals if name in self.times]
        return min(theirs) / self.times[OURS] if theirs and OURS in self.times else None


@dataclass(frozen=True)
class Benchmark:
    device: torch.device
    device_name: str
    versions: Mapping[str, str | None]
    method: str
    compile_mode: str | None  # None where torch.compile did not take part
    results: Sequence[Result]

    @property
    def title(self) -> str:
        case = self.results[0].case
        return f"{self.device_name}, {case.dtype}, layout {case.layout}, torch {self.versions['torch']}"

    @property
    def has_layers(self) -> bool:
        """A mixture of experts has no one bare product."""
        return isinstance(self.results[0].case, MoeCase)

    @property
    def bare_name(self) -> str:
        return "cuBLAS" if self.device.type == "cuda" else "matmul"

    @property
    def caveat(self) -> str | None:
        count = sum(result.backend == "torch" for result in self.results)
        if not count:
            return None
        which = "This" if count == sum(bool(result.times) for result in self.results) else "Part of this"
        return f"{which} measured gemmsmith's torch back end (plain PyTorch ops), not its GPU kernels."


def tables(benchmark: Benchmark) -> list[Table | str]:
    """Times, then the training steps' memory, each followed by an empty line."""
    names = [OURS, EAGER, COMPILED] if benchmark.compile_mode else [OURS, EAGER]
    peaks = _grid("peak memory beyond inputs\nand their gradients", [f"{name}\nGiB" for name in names])
    kept = _grid("activations saved\nfor the backward", [*(f"{name}\nMiB" for name in names), "share of\neager's"])
    for result in benchmark.results:
        if result.case.backward and (peak := result.peak_bytes):
            peaks.add_row(str(result.case), *(f"{peak[name] / 2**30:.2f}" if name in peak else "-" for name in names))
        if saved := result.saved_bytes:
            sizes = (three_digits(saved[name] / 2**20) if name in saved else "-" for name in names)
            share = f"{saved[OURS] / saved[EAGER]:.0%}" if OURS in saved and EAGER in saved else "-"
            kept.add_row(str(result.case), *sizes, share)
    return [part for grid in (_times(benchmark), peaks, kept) if grid.row_count for part in (grid, "")]


def _grid(corner: str, headings: Sequence[str]) -> Table:
    grid = Table(corner, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    grid.columns[0].overflow = "fold"
    for heading in headings:
        grid.add_column(heading, justify="right", no_wrap=True)
    return grid


def _times(benchmark: Benchmark) -> Table:
    rivals = [EAGER, COMPILED] if benchmark.compile_mode else [EAGER]
    bare = benchmark.bare_name
    headings = ["gemmsmith\nµs", "TFLOP/s", "eager\nµs", "compile\nµs", "speed-up"]
    with_bare = not benchmark.has_layers
    headings += [f"{bare}\nµs", f"vs\n{bare}"] * with_bare
    if COMPILED not in rivals:
        headings.remove("compile\nµs")
    with_invariant = any(INVARIANT in (*result.times, *result.wrong) for result in benchmark.results)
    grid = _grid("case", headings + ["invariant\nµs", "over\ndefault"] * with_invariant)
    for result in benchmark.results:
        tflops = result.tflops(OURS)
        grid.add_row(
            str(result.case),
            _time(result, OURS),
            "-" if tflops is None else three_digits(tflops),
            *(_time(result, name) for name in rivals),
            _ratio(result.speedup(*rivals)),
            *[_time(result, BARE), _ratio(result.speedup(BARE))] * with_bare,
            *[_time(result, INVARIANT), _ratio(result.speedup(INVARIANT))] * with_invariant,
        )
    return grid


def notes(benchmark: Benchmark) -> list[str]:
    """How to read the table."""
    rivals = "eager PyTorch"
    if benchmark.compile_mode:
        rivals = f"the faster of eager PyTorch and torch.compile (mode {benchmark.compile_mode})"
    rival = f"{benchmark.bare_name} is the bare product, with no bias or epilogue."
    if benchmark.has_layers:
        rival = "PyTorch sorts, gathers and calls grouped_mm."
    lines = [
        f"Speed-up is over {rivals}. {rival}",
        f"Results were checked against float64, then timed: {benchmark.method}.",
    ]
    if any(result.case.backward for result in benchmark.results):
        lines.insert(
            1, "A step is the call and the gradients of all its inputs: three products for each of the call's."
        )
    if prices := [price for result in benchmark.results if (price := result.speedup(INVARIANT))]:
        lines.append(f"Batch-invariant mode takes {sum(prices) / len(prices):.2f} times the default's time on average.")
    for result in benchmark.results:
        if result.backend == "torch" and benchmark.device.type == "cuda":
            lines.append(f"{result.case}: ran on the torch back end.")
        if result.unfused:
            lines.append(f"{result.case}: not fused: {', '.join(result.unfused)}.")
    return lines + ([benchmark.caveat] if benchmark.caveat else [])


def to_json(benchmark: Benchmark) -> str:
    record = {
        "device": benchmark.device_name,
        "versions": benchmark.versions,
        "method": benchmark.method,
        "compile_mode": benchmark.compile_mode,
        "caveat": benchmark.caveat,
        "cases": [_record(result) for result in benchmark.results],
    }
    return json.dumps(record, indent=2, default=str) + "\n"


def three_digits(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"


def _record(result: Result) -> dict[str, Any]:
    case = result.case
    return {
        "name": str(case),
        "batch": list(case.shape.batch),
        "m": case.shape.m,
        "n": case.shape.n,
        "k": case.shape.k,
        "dtype": case.dtype,
        "layout": case.layout,
        "x_format": case.formats[0],
        "weight_format": case.formats[1],
        "bias": case.bias,
        "backward": case.backward,
        "epilogue": case.epilogue.name,
        "args": case.epilogue.args,
        "options": case.options,
        "backend": result.backend,
        "configs": result.configs,
        "unfused": result.unfused,
        "input_sets": result.input_sets,
        "microseconds": result.times,
        "tflops": {name: result.tflops(name) for name in result.times},
        "speedup": result.speedup(EAGER, COMPILED),
        "peak_bytes": result.peak_bytes,
        "saved_bytes": result.saved_bytes,
        "wrong": result.wrong,
        "failed": result.failed,
    }


def _time(result: Result, name: str) -> str:
    if name in result.times:
        return f"{result.times[name]:.1f}"
    return "WRONG" if name in result.wrong else "failed" if name in result.failed else "-"


def _ratio(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}x"
