"""Draws a benchmark as a bar chart. Only this file needs matplotlib."""

from pathlib import Path

from gemmsmith._cli.errors import UsageError
from gemmsmith._cli.results import BARE, COMPILED, EAGER, OURS, Benchmark, three_digits

_FORMATS = (".png", ".svg", ".pdf")
_COLOURS = {OURS: "#d9541e", EAGER: "#9db8d6", COMPILED: "#3d6a9e", BARE: "#c9c9c9"}


def check(path: Path) -> None:
    """Raises now if `save` could not draw this chart later."""
    if path.suffix.lower() not in _FORMATS:
        raise UsageError(f"--chart {path}: the name must end in one of {', '.join(_FORMATS)}")
    try:
        import matplotlib  # noqa: F401
    except ImportError as error:
        raise UsageError("--chart needs matplotlib: pip install matplotlib") from error


def save(benchmark: Benchmark, path: Path) -> None:
    from matplotlib.figure import Figure

    results = benchmark.results
    names = [name for name in _COLOURS if name != COMPILED or benchmark.compile_mode]
    names = [name for name in names if name != BARE or not benchmark.has_layers]
    labels = {EAGER: "eager PyTorch", BARE: f"{benchmark.bare_name}, no epilogue"}
    scale, unit = (1, "TFLOP/s") if benchmark.device.type == "cuda" else (1000, "GFLOP/s")
    thickness = 0.8 / len(names)

    figure = Figure(figsize=(8.5, 1.6 + 0.19 * len(names) * len(results)), layout="constrained")
    axes = figure.subplots()
    for slot, name in enumerate(names):
        places = [row - 0.4 + (slot + 0.5) * thickness for row in range(len(results))]
        speeds = [scale * (result.tflops(name) or 0.0) for result in results]
        bars = axes.barh(places, speeds, thickness, color=_COLOURS[name], label=labels.get(name, name))
        texts = [three_digits(speed) if speed else "no result" for speed in speeds]
        if name == OURS:
            leads = [result.speedup(EAGER, COMPILED) for result in results]
            texts = [f"{text}  ({lead:.2f}x)" if lead else text for text, lead in zip(texts, leads, strict=True)]
        axes.bar_label(bars, texts, padding=3, fontsize=8, fontweight="bold" if name == OURS else "normal")

    cases = [f"{result.case.work}\n{result.case.shape}" for result in results]
    axes.set_yticks(range(len(results)), cases, fontsize=9, parse_math=False)
    axes.set_ylim(len(results) - 0.5, -0.5)
    axes.margins(x=0.16)
    axes.tick_params(axis="y", length=0)
    axes.spines[["top", "right"]].set_visible(False)
    rival = "the faster of eager and torch.compile" if benchmark.compile_mode else "eager"
    axes.set_xlabel(f"{unit}, higher is better. In brackets: speed-up over {rival}.", fontsize=9)
    axes.set_title("\n".join(filter(None, (benchmark.title, benchmark.caveat))), loc="left", fontsize=10)
    figure.legend(loc="outside lower center", ncols=len(names), frameon=False, fontsize=9)
    figure.savefig(path, dpi=150)
