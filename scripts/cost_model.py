"""Measures and fits the Hopper cost model, `src/gemmsmith/_backends/hopper/cost.py`.

    scripts/python scripts/cost_model.py sweep FILE       on a Hopper card: times many configs of random products
    scripts/python scripts/cost_model.py fit FILE ...     anywhere, with SciPy: prints the constants that fit best
    scripts/python scripts/cost_model.py learn FILE ...   anywhere: writes the weights of `correction.py`
    scripts/python scripts/cost_model.py check            on an H100: tunes products, and compares the untuned choice
    scripts/python scripts/cost_model.py race             on an H100: races the untuned choice against cuBLAS

Products are layers of public models, with random row counts, and in a sweep also long sums. Fit and check with
different seeds. After any change to the constants, learn again. A file's name starts with its card's. Beside this
file, `h100_times.json` holds sweeps with seeds 1 and 3, and `h200_times.json` one with seed 2.
"""

import argparse
import copy
import dataclasses
import functools
import itertools
import json
import multiprocessing
import os
import random
import re
import statistics
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

import gemmsmith as gs
from gemmsmith import _timing
from gemmsmith._backends.hopper import choose, correction, cost, nvrtc, rank
from gemmsmith._backends.hopper.config import CHOICES, Config, oriented
from gemmsmith._backends.hopper.describe import summary
from gemmsmith._backends.hopper.staging import stagings
from gemmsmith._call import traced, work_of
from gemmsmith._cli import epilogues
from gemmsmith._epilogue.captures import read
from gemmsmith._prepare import prepare
from gemmsmith._request import MATMUL, request
from gemmsmith._tables.calls import Call
from gemmsmith._target import TARGETS
from gemmsmith._tuner.search import search
from gemmsmith._tuner.trial import Trial, rotated

H100, GPU = TARGETS["h100"], torch.device("cuda", 0)
# Hidden size, the MLP's inner size, and the width of q, k and v together.
MODELS = [
    *((384, 1536, 1152), (512, 2048, 1536), (768, 3072, 2304), (896, 4864, 1152), (1024, 4096, 3072)),
    *((1152, 6912, 1536), (1280, 5120, 3840), (1536, 8960, 2048), (1600, 6400, 4800), (2048, 5632, 2560)),
    *((2048, 8192, 3072), (2304, 9216, 4096), (2560, 9728, 6144), (3072, 8192, 9216), (3584, 18944, 4608)),
    *((4096, 11008, 12288), (4096, 12288, 6144), (5120, 13824, 7168), (7168, 2048, 1536), (8192, 28672, 10240)),
]
EPILOGUES = ("none",) * 12 + ("swiglu", "gelu_tanh", "residual")
MOST_TERMS = 3e11  # about a millisecond
NETWORKS, WIDTH, STEPS = 3, 40, 1000
PARTS = 5  # of the products, each held out in turn


class Product(NamedTuple):
    m: int
    n: int
    k: int
    layout: str
    epilogue: str

    def __str__(self):
        return f"{self.m}x{self.n}x{self.k} {self.layout} {self.epilogue}"

    def work(self):
        def empty(*shape, is_transposed=False):
            made = torch.empty(shape[::-1] if is_transposed else shape, dtype=torch.bfloat16, device="meta")
            return made.T if is_transposed else made

        sides = zip(((self.m, self.k), (self.k, self.n)), self.layout, strict=True)
        operands = [empty(*shape, is_transposed=order == "t") for shape, order in sides]
        function, args = epilogues.BUILT_IN[self.epilogue].function, ()
        if self.epilogue == "residual":
            args = (empty(self.m, self.n),)
        checked = request(MATMUL, operands, function, args, None, {})
        return work_of(checked, traced(checked, read(function, args)[1] if function else ()))


def products(count, seed):
    draw, found = random.Random(seed), {}
    while len(found) < count:
        hidden, inner, attention = draw.choice(MODELS)
        n, k = draw.choice(
            [(hidden, hidden), (attention, hidden), (inner, hidden), (2 * inner, hidden), (hidden, inner)]
        )
        rows = 2 ** draw.uniform(*draw.choice([(0, 8), (7, 11), (8, 14)]))
        m = max(round(rows / (step := draw.choice([1, 8, 128]))), 1) * step
        epilogue = draw.choice(EPILOGUES)
        layout = draw.choice(["nt"] * 6 + ["nn", "tn"]) if epilogue == "none" else "nt"
        if layout == "tn":  # a weight's gradient
            m, n, k = n, k, max(m, 256)
        if m * n * k <= MOST_TERMS:
            found[Product(m, n, k, layout, epilogue)] = None
    return list(found)


def long_sums(count, seed):
    """Few tiles over many terms, as in the gradient of a narrow layer, an adapter or a router."""
    draw, found = random.Random(seed), {}
    while len(found) < count:
        m, n = (draw.choice([16, 64, 64, 128, 128, 192, 256, 256, 320, 384, 512, 512, 768, 1024, 2048]) for _ in "mn")
        k = 1024 * round(2 ** draw.uniform(2.5, 7))
        if m * n <= 2**20:
            found[Product(m, n, k, draw.choice(["tn", "tn", "nt"]), "none")] = None
    return list(found)


def worth_timing(task, count):
    """The untuned choice, the `count` best estimates, and as many of the next. The first come in other bands too."""
    ranking = rank.Ranking(task, {})
    found = ranking.space.estimate(ranking.sizes)
    times, near = found.nanoseconds, {}
    for row, column in zip(*np.unravel_index(np.argsort(times, axis=None), times.shape), strict=True):
        if times[row, column] > correction.NEAR * times.min() or len(near) == 8 * count:
            break
        near[ranking._candidate(row, found, row, column).config] = None
    best, others = list(near)[:count], list(near)[count:]
    others = random.Random(0).sample(others, min(len(others), count))
    bands = [c._replace(band=band) for c in best[:2] for band in (2 * c.band, c.band // 2) if band]
    return list(dict.fromkeys([ranking.best().config, *best, *others, *bands]))


def compiled(product):
    """The kernels and scratch of each config that does not spill."""
    torch.set_num_threads(1)
    task, made = prepare(product.work(), H100).task, {}
    is_usual = (product.layout, product.epilogue) == ("nt", "none")  # the others need kernels of their own
    for config in worth_timing(task, 36 if is_usual else 6):
        choice = choose.choose(task, config.fields)
        if not choice.spilled:
            kernels = [choose.Kernel(dataclasses.replace(k.source, text=""), k.binary) for k in choice.kernels]
            launch = kernels[0].source.own_text, kernels[0].source.arguments.pack_sizes()
            made.setdefault(launch, (config, choice.chosen.staging.step_groups, kernels, choice.scratch))
    return product, list(made.values())


def sweep(options):
    with multiprocessing.get_context("fork").Pool() as pool:  # before CUDA starts
        drawn = long_sums(options.count // 4, options.seed) + products(options.count, options.seed)
        prepared = pool.map(compiled, drawn, chunksize=1)
    if not torch.cuda.is_available():
        raise SystemExit(f"{sum(len(found) for _, found in prepared)} configs are compiled. Timing them takes a GPU.")
    from gemmsmith._backends.hopper.launch import Launch

    _timing._SAMPLE_US, _timing._LEAST_ROUNDS = 800.0, 3
    rows = []
    for product, found in prepared:
        default = prepare(work := product.work(), H100)
        trial, runners = Trial(Call.of(work), default, GPU), {}
        usual = trial.load(default)
        for place, (_, _, kernels, scratch) in enumerate(found):
            runner = runners[place] = copy.copy(usual)
            runner.launches, runner.scratch = [Launch(kernel, 0) for kernel in kernels], scratch
        times = trial.race(runners, 0.0)
        timed = [[list(one[0].fields.values()), one[1], round(times[place], 3)] for place, one in enumerate(found)]
        rows.append([product, timed])
        Path(options.file).write_text(json.dumps(rows))
        print(f"{product}: {times[0]:.1f} us untuned, {min(times.values()):.1f} at best", flush=True)


class Timings:
    """All timed configs of the products that make one demand, as columns."""

    def __init__(self, demand, rows):
        self.demand, ways, sizes, cases = demand, [], [], []
        for case, (task, timed) in enumerate(rows):
            for fields, step, _ in timed:
                config = Config(**dict(zip(CHOICES, fields, strict=True)))
                ways.append(
                    (config, next(s for s in stagings(config, oriented(task, config).demand) if s.step_groups <= step))
                )
                sizes.append(cost.Sizes.of(task))
                cases.append(case)
        self.kernels, self.cases = cost.Kernels.of(ways, demand), np.array(cases)
        self.sizes = cost.Sizes(*np.array(sizes, dtype=float).T[:, :, None])
        self.splits = np.array([[config.split_k] for config, _ in ways], dtype=float)
        self.logs = np.log([1e3 * microseconds for _, timed in rows for *_, microseconds in timed])
        self.has_usual_band = self.estimate().band[:, 0] == [config.band for config, _ in ways]
        self.starts = np.flatnonzero(np.diff(self.cases, prepend=-1))
        self.losses = self.logs - np.minimum.reduceat(self.logs, self.starts)[self.cases]

    def estimate(self):
        return cost.estimate(self.kernels, self.demand, self.sizes, self.splits, False)

    def total(self, values):
        return np.add.reduceat(values, self.starts)

    def residuals(self):
        """Only the order within a product matters, and most among its best configs."""
        logs = np.log(self.estimate().nanoseconds[:, 0])
        weights = self.has_usual_band / (1 + 8 * self.losses)
        errors = logs - self.logs
        errors -= 0.85 * (self.total(weights * errors) / self.total(weights))[self.cases]
        chances = self.has_usual_band * np.exp(-(logs - np.minimum.reduceat(logs, self.starts)[self.cases]) / 0.015)
        return np.concatenate([weights * errors, 3 * self.total(chances * self.losses) / self.total(chances)])

    def regrets(self):
        logs = np.where(self.has_usual_band, self.estimate().nanoseconds[:, 0], np.inf)
        ends = itertools.pairwise([*self.starts, len(logs)])
        return [np.expm1(self.losses[start + logs[start:end].argmin()]) for start, end in ends]


def timings(rows):
    by_demand = {}
    for task, timed in rows:
        by_demand.setdefault(task.demand, []).append((task, timed))
    return [Timings(*group) for group in by_demand.items()]


def regrets_of(some):
    return [regret for one in some for regret in one.regrets()]


def report(name, regrets):
    print(f"# {name}: the best estimate is {statistics.mean(regrets):.1%} off, and {max(regrets):.1%} at worst")


def loaded(files):
    nvrtc.version = lambda: None  # nothing needs compiling
    rank.corrected = lambda found, *_: found
    return [
        (prepare(Product(*product).work(), TARGETS[file.name.partition("_")[0]]).task, timed)
        for file in map(Path, files)
        for product, timed in json.loads(file.read_text())
    ]


def fit(options):
    from scipy.optimize import least_squares

    rows = loaded(options.files)
    fitted_part = Path(cost.__file__).read_text().partition("# Not fitted")[0]
    names = re.findall(r"^([A-Z_]+) = [\d.]+", fitted_part, re.MULTILINE)
    start = np.log([getattr(cost, name) for name in names])

    def residuals(some, logs):
        vars(cost).update(zip(names, np.exp(logs), strict=True))
        return np.concatenate([*(one.residuals() for one in some), 0.03 * (logs - start)])

    def solve(some):
        residuals(some, least_squares(functools.partial(residuals, some), start, max_nfev=40).x)

    report("before", regrets_of(timings(rows)))
    solve(timings([row for place, row in enumerate(rows) if place % 4]))
    report("a quarter held out", regrets_of(timings(rows[::4])))
    solve(everything := timings(rows))
    report("fitted to all", regrets_of(everything))
    for name in names:
        print(f"{name} = {float(f'{getattr(cost, name):.3g}')}")


def learn(options):
    network = learned([Timings(task.demand, [(task, timed)]) for task, timed in loaded(options.files)])
    rounded = {name: np.round(values, 6).tolist() for name, values in network.items()}
    Path(correction.__file__).with_suffix(".json").write_text(json.dumps(rounded) + "\n")


def learned(each):
    columns = []
    for case, one in enumerate(each):
        found, usual = one.estimate(), np.nonzero(one.has_usual_band[:, None])
        inputs = correction.features(found, one.kernels, one.demand, one.sizes, one.splits, usual)
        by_config = np.log(found.nanoseconds[:, 0]), one.logs, one.losses
        columns.append((inputs, *(values[usual[0]] for values in by_config), np.full(len(inputs), case)))
    inputs, estimates, logs, losses, cases = (
        torch.tensor(np.concatenate(column)) for column in zip(*columns, strict=True)
    )
    mean, deviation = inputs.mean(0), inputs.std(0).clamp(min=1e-3)
    scaled, errors, weights = (x.float() for x in ((inputs - mean) / deviation, logs - estimates, 1 / (1 + 8 * losses)))

    def trained(rows):
        """Several networks, whose mean is one wider network. Their loss is that of `Timings.residuals`."""
        x, wanted, weight, case = scaled[rows], errors[rows, None], weights[rows, None], cases[rows]
        torch.manual_seed(0)
        shapes = (x.shape[1], NETWORKS * WIDTH), (NETWORKS * WIDTH,), (NETWORKS, WIDTH)
        first, bias, second = parameters = [(0.15 * torch.randn(shape)).requires_grad_() for shape in shapes]
        optimizer = torch.optim.Adam(parameters, 0.01)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)

        def by_case(values):
            return values.new_zeros(len(each), values.shape[1]).index_add(0, case, values)[case]

        for _ in range(STEPS):
            error = 0.1 * ((x @ first + bias).tanh().view(-1, NETWORKS, WIDTH) * second).sum(2) - wanted
            error = error - 0.85 * by_case(weight * error) / by_case(weight)
            loss = (weight * error**2).mean(0).sum() + 7e-6 * (first.square().sum() + second.square().sum())
            optimizer.zero_grad(), loss.backward(), optimizer.step(), schedule.step()
        first = first.detach().double() / deviation[:, None]
        return first, bias.detach() - mean @ first, 0.1 / NETWORKS * second.detach().double().flatten()

    held_out = estimates.clone()
    for part in range(PARTS):
        first, bias, second = trained(cases % PARTS != part)
        held_out += (cases % PARTS == part) * ((inputs @ first + bias).tanh() @ second)
    for name, guess in (("uncorrected", estimates), ("held out", held_out)):
        report(name, [losses[cases == case][guess[cases == case].argmin()].expm1().item() for case in range(len(each))])
    found = *inputs.aminmax(dim=0), *trained(cases >= 0)
    return {name: x.numpy() for name, x in zip(("least", "most", "first", "bias", "second"), found, strict=True)}


def check(options):
    gaps, seconds = [], []
    for place, product in enumerate(products(options.count, options.seed)):
        with tempfile.TemporaryDirectory() as empty:
            if place < options.cold:
                os.environ["GEMMSMITH_CACHE_DIR"], usual = empty, os.environ.get("GEMMSMITH_CACHE_DIR", "")
                nvrtc._built.cache_clear()
            started = time.perf_counter()
            outcome = search(Call.of(product.work()), GPU)
            seconds.append(time.perf_counter() - started)
            if place < options.cold:
                os.environ["GEMMSMITH_CACHE_DIR"] = usual
        gaps.append(outcome.default_microseconds / outcome.microseconds - 1)
        print(f"{product}: {outcome}, {gaps[-1]:.1%}, {seconds[-1]:.1f} s: {outcome.config}", flush=True)
    print(f"The untuned choice is {statistics.mean(gaps):.1%} slower on average, and {max(gaps):.1%} at worst.")
    print(f"From an empty cache, tuning takes up to {max(seconds[: options.cold], default=0):.1f} s.")


def race(options):
    leads = []
    for product in products(options.count, options.seed):
        work = product._replace(epilogue="none").work()
        default = prepare(work, H100)
        trial = Trial(Call.of(work), default, GPU)
        contenders = {"ours": gs.matmul, "cuBLAS": torch.matmul}
        calls = {name: lambda given, run=run: run(*given[0].operands) for name, run in contenders.items()}
        times = _timing.race(calls, rotated([trial]), GPU)
        leads.append(times["cuBLAS"] / times["ours"])
        shown = f"{times['ours']:.1f} us, lead {leads[-1]:.2f}, {summary(default.choice.chosen)}"
        print(f"{product.m}x{product.n}x{product.k} {product.layout}: {shown}", flush=True)
    mean, behind = statistics.geometric_mean(leads), sum(lead < 0.95 for lead in leads)
    print(f"The lead is {mean:.3f} in the geometric mean, and {min(leads):.2f} at worst. {behind} are under 0.95.")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    parsers = {run: commands.add_parser(run.__name__) for run in (sweep, fit, learn, check, race)}
    for run, count, seed in ((sweep, 200, 1), (check, 40, 0), (race, 100, 9)):
        parsers[run].add_argument("--count", type=int, default=count, help="of products")
        parsers[run].add_argument("--seed", type=int, default=seed)
    parsers[sweep].add_argument("file")
    for run in (fit, learn):
        parsers[run].add_argument("files", nargs="+")
    parsers[check].add_argument("--cold", type=int, default=40, help="how many products start from an empty cache")
    for run, one in parsers.items():
        one.set_defaults(run=run)
    options = parser.parse_args()
    options.run(options)


if __name__ == "__main__":
    main()
