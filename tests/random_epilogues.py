"""Draws products with random epilogues, shapes and strides, and checks them against the same function in float64.

An epilogue is drawn as source text, so that a failure shows a function that can be pasted into a test.
"""

import linecache
import math
import random
import re
import warnings
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from harness import ROUNDING, double

import gemmsmith as gs

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
GRADIENT_ROUNDING = {BF16: 8e-3, FP16: 1e-3}  # of the norm: rounded when saved, as acc's gradient, and at the end
SMOOTH = [
    "F.silu({x})",
    "F.gelu({x})",
    "F.gelu({x}, approximate='tanh')",
    "{x}.tanh()",
    "{x}.sigmoid()",
    "F.softplus({x})",
    "F.mish({x})",
    "{x}.sin()",
    "({x}.square() + 1).rsqrt()",
    "({x} * {x} + 0.5).log()",
    "{x} * 0.7 - 0.2",
    "3 * torch.tanh({x} / 3)",
    "{x}.float()",
]
# These keep a value on the grid of eighths. Their thresholds are off it, or are hit exactly.
KINKED = [
    "{x}.relu()",
    "{x}.abs()",
    "{x}.clamp(-1.25, 1.5)",
    "torch.where({x} > 0.3, {x}, -{x})",
    "{x} * ({x} < 0.8)",
    "{x}.masked_fill({x} < -0.7, 0.5)",
    "F.hardtanh({x})",
]


@dataclass(frozen=True)
class Value:
    """A variable of the epilogue, with the product's rows."""

    name: str
    width: int
    # Every dtype holds it exactly, so that a comparison falls the same way in float64, and after it was saved.
    exact: bool
    met: bool = False  # its columns have met, or been cut or reduced; a second pattern need not fuse


class Case:
    """One call, decided by `seed` alone."""

    def __init__(self, seed, device="cpu", max_rows=300):
        self.seed, self.device = seed, device
        self.random, self.generator = random.Random(seed), torch.Generator().manual_seed(seed)
        self.lines, self.args, self.fuses = [], [], True
        self.periods, self.seams, self.heads = set(), set(), set()
        pick = self.pick
        self.dtype, self.on_grid = pick(BF16, BF16, FP16), self.chance(0.7)
        self.batch = pick((), (), (), (2,), (3,), (2, 2))
        most = max_rows // math.prod(self.batch)
        m = pick(1, 7, 64, 128, 256, self.random.randint(2, most), self.random.randint(2, most))
        self.rows = (*self.batch, m if m <= most else most)
        n = pick(64, 96, 128, 192, 256, 384, 512, 768, 8 * self.random.randint(1, 80), self.random.randint(2, 600))
        self._draw_product(n, pick(8, 64, 72, 136, self.random.randint(1, 150)))

        values = [Value("acc", n, self.on_grid)]
        for _ in range(self.random.randint(1, 5)):
            step = pick(self._pointwise, self._capture, self._capture, self._meet, self._meet, self._feed_back)
            values.append(step(values[-1]) or self._pointwise(values[-1]))
        outputs = [self._output(values[-1]), *(self._output(pick(*values)) for _ in range(pick(0, 0, 1, 1, 2)))]
        # Groups of columns that straddle one another, or a seam, need not fuse.
        self.fuses &= all(max(a, b) % min(a, b) == 0 for a in self.periods for b in self.periods)
        self.fuses &= all(seam % period == 0 for seam in self.seams for period in self.periods)
        self.fuses &= all(p % head == 0 or run % p == 0 for head, run in self.heads for p in self.periods)
        # A sum may cancel by design, and is then only as exact as its terms are.
        self.summed = [math.prod(self.rows) * n * (".sum(" in output) for output in outputs]
        names = ", ".join(["acc", *(f"c{place}" for place in range(len(self.args)))])
        body = [*self.lines, f"return {', '.join(outputs)},"]
        self.source = f"def epilogue({names}):\n" + "".join(f"    {line}\n" for line in body)
        self.epilogue = _define(self.source, f"<epilogue {seed}>")
        self.uncast = _define(re.sub(r"\.(float|half)\(\)", "", self.source), f"<uncast epilogue {seed}>")
        self.tensors = [*self.operands, self.bias, *self.args]
        for tensor in self.tensors:
            if isinstance(tensor, torch.Tensor) and tensor.is_floating_point():
                tensor.requires_grad_(self.chance(0.8))

    def __str__(self):
        described = (
            f"{t.dtype} {tuple(t.shape)}, strides {t.stride()}, offset {t.storage_offset()}, grad {t.requires_grad}"
            if isinstance(t, torch.Tensor)
            else repr(t)
            for t in self.tensors
        )
        return "\n".join(
            [f"Case({self.seed}): {self.op.__name__} of operands, bias, captures", *described, self.source]
        )

    def pick(self, *options):
        return self.random.choice(options)

    def chance(self, probability):
        return self.random.random() < probability

    def _tensor(self, shape, dtype=None, bound=8, unit=1 / 8):
        if self.on_grid:
            values = torch.randint(-bound, bound + 1, shape, generator=self.generator) * unit
        else:
            values = torch.randn(shape, generator=self.generator) * bound * unit * 0.6
        return self._laid_out(values.to(dtype or self.dtype))

    def _laid_out(self, values):
        """The values in storage that may be transposed, padded, strided or misaligned, with NaN in the gaps."""
        order, step, padding, offset = list(range(values.ndim)), 1, 0, 0
        if self.chance(0.5):
            step, padding, offset = self.pick(1, 1, 1, 2), self.pick(0, 0, 1, 8), self.pick(0, 0, 1, 8)
        if self.chance(0.25):
            order[-2:] = reversed(order[-2:])
        strides = [0] * values.ndim
        for axis in reversed(order):
            strides[axis], step, padding = step, step * values.shape[axis] + padding, 0
        storage = torch.full((offset + step,), torch.nan if values.is_floating_point() else 1, dtype=values.dtype)
        return storage.to(self.device).as_strided(values.shape, strides, offset).copy_(values).detach()

    def _draw_product(self, n, k):
        self.op = self.pick(gs.linear, gs.linear, gs.matmul, gs.matmul, gs.mm_plus_mm)
        self.operands = []
        for depth in (k, self.pick(8, 40, 67)) if self.op is gs.mm_plus_mm else (k,):
            right = (n, depth) if self.op is gs.linear else (*self.pick((), self.batch, self.batch[-1:]), depth, n)
            self.operands += [self._tensor((*self.rows, depth), bound=1, unit=1), self._tensor(right, bound=2)]
        self.bias = self._tensor((n,)) if self.op is not gs.mm_plus_mm and self.chance(0.3) else None

    def _argument(self, value):
        self.args.append(value)
        return f"c{len(self.args) - 1}"

    def _captured(self, *shape):
        # Gradients of small captures are long sums, which fp16 may not hold.
        return self._argument(self._tensor(shape, FP32 if math.prod(shape) < 8 or self.chance(0.2) else None))

    def _ids(self, count):
        return self._argument(self._laid_out(torch.randint(count, self.rows, generator=self.generator)))

    def _let(self, expression):
        self.lines.append(f"v{len(self.lines)} = {expression}")
        return f"v{len(self.lines) - 1}"

    def _divisor(self, size, *options):
        fitting = [option for option in options if size % option == 0]
        return self.pick(*fitting) if fitting else None

    def _in_groups(self, x, size):
        self.periods.add(size)
        return f"{x.name}.unflatten(-1, (-1, {size}))"

    def _pointwise(self, x):
        kinked = x.exact and self.chance(0.5)
        return replace(x, name=self._let(self.pick(*KINKED if kinked else SMOOTH).format(x=x.name)), exact=kinked)

    def _capture(self, x):
        rows, width, head = self.rows, x.width, self._divisor(x.width, 8, 32, 64)
        if head and self.chance(0.15):
            other = self._captured(*self.pick((head,), (width // head, 1), (*rows, width // head, 1), (*rows, 1, head)))
            return replace(x, name=self._let(f"({self._in_groups(x, head)} * {other}).flatten(-2)"), exact=False)
        other = self.pick(
            lambda: self._captured(width),
            lambda: self._captured(*rows, width),
            lambda: self._captured(*rows, 1),
            lambda: self._captured(*(self.pick(1, size) for size in (*rows, width))),
            lambda: self._captured(),
            lambda: self._argument(self.random.randint(1, 12) / 8),
            lambda: f"{self._captured(*rows, width + 11)}[..., 3:{width + 3}]",
            lambda: f"{self._captured(2 * width)}[1::2]",
            lambda: f"{self._captured(5, width)}[{self._ids(5)}]",
        )()
        form = self.pick("{} + {}", "{} - {}", "{} * {}", "{} * (1 + {})", "{} / (1 + {} ** 2)")
        return replace(
            x, name=self._let(form.format(x.name, other)), exact=x.exact and len(form) == 7 and "*" not in form
        )

    def _meet(self, x):
        if x.met and self.chance(0.8):
            return None
        made = self.pick(self._gate, self._gate, self._rope, self._rope, self._join, self._split)(x)
        if made is None:
            return None
        self.fuses &= not x.met
        return replace(made, met=True)

    def _gate(self, x):
        if x.width % 2:
            return None
        if self.chance(0.3):
            blocks = self._in_groups(x, self._divisor(x.width, 2, 16, 64, 128))
            parts = f"(part.flatten(-2) for part in {blocks}.chunk(2, -1))"
        else:
            parts = self.pick("{0}.chunk(2, -1)", "{0}[..., ::2], {0}[..., 1::2]").format(x.name)
        self.seams.add(x.width // 2)
        self.lines.append(f"gate, up = {parts}")
        gate = self._pointwise(replace(x, name="gate"))
        return Value(self._let(f"{gate.name} * up"), x.width // 2, False)

    def _rope(self, x):
        if not (head := self._divisor(x.width, 12, 32, 64, 96, 128)):
            return None
        turned = self.pick(head, head, head // 2, *((head // 4, 3 * head // 8) if head >= 32 else ()))
        self.heads.add((head, math.gcd(head, turned // 2)))
        heads = self._let(self._in_groups(x, head))
        part = self._let(f"{heads}[..., :{turned}]")
        partner = self.pick(
            f"torch.cat((-{part}[..., {turned // 2}:], {part}[..., :{turned // 2}]), -1)",
            f"torch.stack((-{part}[..., 1::2], {part}[..., ::2]), -1).flatten(-2)",
        )
        cos, sin = (self._captured(self.rows[-1], 1, turned) for _ in range(2))
        result = self._let(f"{part} * {cos} + {partner} * {sin}")
        whole = result if turned == head else f"torch.cat(({result}, {heads}[..., {turned}:]), -1)"
        return Value(self._let(f"{whole}.flatten(-2)"), x.width, False)

    def _join(self, x):
        self.seams.add(x.width)
        first = self._pointwise(x)
        if self.chance(0.15):
            return Value(self._let(f"{first.name}.repeat_interleave(2, -1)"), 2 * x.width, first.exact)
        if self.chance(0.15):
            wide = self._captured(*self.rows, 2 * x.width)
            return Value(self._let(f"torch.cat(({first.name}, {wide} * 0.5), -1)"), 3 * x.width, False)
        second = self._capture(x)
        form = self.pick("torch.cat(({}, {}), -1)", "torch.stack(({}, {}), -1).flatten(-2)")
        return Value(self._let(form.format(first.name, second.name)), 2 * x.width, first.exact and second.exact)

    def _split(self, x):
        unit = self._divisor(x.width, 1, 16, 64)
        if x.width < 3 * unit:
            return None
        start, end = sorted(self.random.sample(range(unit, x.width, unit), 2))
        self.seams |= {start, end}
        sizes = [start, end - start, x.width - end]
        self.lines.append(f"q, k, v = {x.name}.split({sizes}, -1)")
        parts = [
            self.pick(self._pointwise, self._capture)(replace(x, name=name, width=size))
            for name, size in zip("qkv", sizes, strict=True)
        ]
        if self.chance(0.4):
            return self.pick(*parts)
        joined = self._let(f"torch.cat(({', '.join(part.name for part in parts)}), -1)")
        return Value(joined, x.width, all(part.exact for part in parts))

    def _groups(self, x):
        """A view of `x` with aligned groups along one axis, and that axis."""
        if self.chance(0.3) and (size := self._divisor(self.rows[-1], 4, 16, 64, 128)):
            return f"{x.name}.unflatten(-2, (-1, {size}))", -2
        if size := self._divisor(x.width, 4, 12, 16, 32, 64, 96, 128, 256):
            return self._in_groups(x, size), -1
        return None

    def _feed_back(self, x):
        if self.chance(0.1):
            self.fuses = False
            return replace(x, name=self._let(f"{x.name} - {x.name}.mean({self.pick(-1, -2)}, True)"), exact=False)
        if not (found := self._groups(x)):
            return None
        g, axis = self._let(found[0]), found[1]
        self.fuses &= not x.met
        peaks = g if x.exact else f"{g}.detach()"
        form = self.pick(
            f"{g} - {g}.mean({axis}, True)",
            f"{g} * ({g}.square().mean({axis}, True) + 0.1).rsqrt()",
            f"{g}.softmax({axis})",
            f"{g} / ({peaks}.abs().amax({axis}, True) + 0.5)",
            f"F.layer_norm({g}, {g}.shape[-1:], eps=0.1)" if axis == -1 else f"{g}.log_softmax({axis})",
        )
        return Value(self._let(f"({form}).flatten({axis - 1}, {axis})"), x.width, False, met=True)

    def _output(self, x):
        if self.chance(0.55):
            return x.name + self.pick("", "", "", "", ".float()", ".half()", " > 0.3" if x.exact else "")
        whole = x.name, self.pick(-1, -1, -2, tuple(range(len(self.rows))), tuple(range(len(self.rows) + 1)))
        name, axis = (self.chance(0.35) and self._groups(x)) or whole
        peaks = name if x.exact else f"{name}.detach()"
        forms = [
            f"{name}.float().sum({axis})",
            f"{name}.mean({axis}, True)",
            f"{name}.float().square().mean({axis}).add(0.1).rsqrt()",
            f"{name}.logsumexp({axis})",
            f"{peaks}.{self.pick('amax', 'amin')}({axis})",
        ]
        if x.exact and isinstance(axis, int):
            forms += [f"{name}.argmax({axis})", f"{name}.argmin({axis})"]
        if (name, axis) == (x.name, -1) and self.chance(0.3):
            return f"{name}.gather(-1, {self._ids(x.width)}[..., None])"
        return self.pick(*forms)

    def call(self, entry=lambda op, *args, **options: op(*args, **options), **options):
        """Runs the product, or hands it to `entry`, as in `case.call(gs.explain)`."""
        bias = {} if self.bias is None else {"bias": self.bias}
        return entry(self.op, *self.operands, self.epilogue, *self.args, **bias, **options)

    def eager(self, function, convert):
        """The results in PyTorch alone, and the converted tensors that they were computed from."""
        tensors = [
            convert(t.detach()).requires_grad_(t.requires_grad) if isinstance(t, torch.Tensor) else t
            for t in self.tensors
        ]
        count = len(self.operands)
        left, right, bias = tensors[:count:2], tensors[1:count:2], tensors[count]
        acc = sum(a @ (b.T if self.op is gs.linear else b) for a, b in zip(left, right, strict=True))
        return function(acc if bias is None else acc + bias, *tensors[count + 1 :]), tensors


def _define(source, file):
    linecache.cache[file] = (len(source), None, source.splitlines(True), file)
    names = {"torch": torch, "F": F}
    exec(compile(source, file, "exec"), names)
    return names["epilogue"]


def check(case, gradients=True, **options):
    """Compares dtypes with eager PyTorch's, and values and gradients with float64's. What must fuse may not warn."""
    try:
        with warnings.catch_warnings(), torch.set_grad_enabled(gradients):
            warnings.simplefilter("error" if case.fuses else "ignore", gs.FusionWarning)
            warnings.simplefilter("error", gs.RetraceWarning)
            got = case.call(**options)
            typed, exact = case.eager(case.epilogue, torch.clone), case.eager(case.uncast, double)
            assert [(y.dtype, y.shape, y.requires_grad) for y in got] == [
                (y.dtype, y.shape, y.requires_grad) for y in typed[0]
            ]
            check_outputs(case, got, exact[0])
            if any(y.requires_grad for y in got):
                _check_gradients(case, got, typed, exact)
    except Exception as error:
        raise AssertionError(f"{error}\n{case}") from error


def check_outputs(case, got, exact):
    for y, want, summed in zip(got, exact, case.summed, strict=True):
        _check_values(y.detach(), want.detach(), terms=summed / y.numel())


def _check_values(got, want, terms):
    if got.is_floating_point():
        floor = 5e-5 * max(want.abs().max().item(), 1) + 2e-6 * math.sqrt(terms)
        torch.testing.assert_close(got.double(), want, rtol=ROUNDING[got.dtype], atol=floor)
    else:
        assert torch.equal(got, want)


def _gradients(outputs, tensors, seeds):
    wanted = [t for t in tensors if isinstance(t, torch.Tensor) and t.requires_grad]
    ys, seeds = zip(*((outputs[place], seed.to(outputs[place].dtype)) for place, seed in seeds.items()), strict=True)
    return torch.autograd.grad(ys, wanted, seeds, retain_graph=True, allow_unused=True)


def _check_gradients(case, got, typed, exact):
    """A sum may cancel by chance or by design, so the scale, and eager's own error, come from several draws."""
    used = [place for place, y in enumerate(got) if y.requires_grad]
    used = used[:1] + [place for place in used[1:] if case.chance(0.8)]
    draws = [
        {place: torch.randn(got[place].shape, generator=case.generator).to(BF16).to(got[place]) for place in used}
        for _ in range(4)
    ]
    wants, eagers = ([_gradients(*run, seeds) for seeds in draws] for run in (exact, typed))
    for place, found in enumerate(_gradients(got, case.tensors, draws[0])):
        want = wants[0][place]
        assert (found is None) == (want is None), f"gradient {place} is {found}"
        if found is not None:
            scale = max(draw[place].norm() for draw in wants)
            noise = max((eager[place] - draw[place]).norm() for eager, draw in zip(eagers, wants, strict=True))
            error, allowed = (found - want).norm(), GRADIENT_ROUNDING[case.dtype] * scale + 2 * noise + 1e-5
            assert error <= allowed, f"gradient {place}, of norm {want.norm():.3g}, is off by {error:.3g}"
