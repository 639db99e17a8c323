"""Runs a product on one back end, and compares it with the user's own function in float64."""

import contextlib
import importlib
import warnings

import torch
from torch.utils._pytree import tree_leaves, tree_map

import gemmsmith as gs
from gemmsmith._backends.hopper import nvrtc

ON_HOPPER = torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)
# Half an ulp, with a little room for the fp32 arithmetic before it.
ROUNDING = {
    torch.bfloat16: 2**-8 * 1.02,
    torch.float16: 2**-11 * 1.05,
    torch.float32: 1e-5,
    torch.float64: 1e-5,
    torch.float8_e4m3fn: 2**-4 * 1.01,
    torch.float8_e5m2: 2**-3 * 1.01,
}
SMALLEST = {torch.float8_e4m3fn: 2**-10, torch.float8_e5m2: 2**-17}


def double(value):
    return value.double() if isinstance(value, torch.Tensor) and value.is_floating_point() else value


def assert_close(got, want, noise=2e-5):
    """`got` is `want` rounded once. `noise` is what fp32 sums may add, relative to the largest value."""
    assert got.shape == want.shape
    if not got.is_floating_point():
        assert torch.equal(got, want.to(got.dtype))
    elif got.numel():
        want = want.double()
        floor = noise * want.nan_to_num(0, 0, 0).abs().max().item() + SMALLEST.get(got.dtype, 1e-7)
        torch.testing.assert_close(got.double(), want, rtol=ROUNDING[got.dtype], atol=floor, equal_nan=True)


class Machine(contextlib.ExitStack):
    """A back end, and the device on which it runs."""

    compiles = True  # but see the fixture `values_only`

    def __init__(self, backend, card="b200", multiprocessors=4):
        """`card` is the one that Triton's interpreter stands in for, where there is no GPU."""
        super().__init__()
        self.backend, self.card, self.multiprocessors = backend, card, multiprocessors
        on_gpu = ON_HOPPER if backend == "hopper" else torch.cuda.is_available()
        self.device = torch.device("cuda", 0) if on_gpu else torch.device("cpu")

    def __enter__(self):
        if self.backend == "hopper" and not ON_HOPPER:
            import emulator

            self.enter_context(emulator.as_hopper(self.multiprocessors))
        if self.backend == "triton" and self.device.type == "cpu":
            import interpreter

            self.enter_context(interpreter.as_card(self.card))
        return self

    @property
    def launcher(self):
        """The class whose calls launch kernels."""
        return importlib.import_module(f"gemmsmith._backends.{self.backend}.launch").Launch

    def randn(self, *shape, dtype=torch.bfloat16, scale=1.0):
        return (torch.randn(shape) * scale).to(dtype).to(self.device)

    def integers(self, *shape, dtype=torch.bfloat16, bound=3):
        """Sums of these are exact, so that comparisons and casts cannot fall either way."""
        return torch.randint(-bound, bound + 1, shape).to(dtype).to(self.device)

    def operands(self, m, n, k, dtype=torch.bfloat16):
        return self.randn(m, k, dtype=dtype), self.randn(n, k, dtype=dtype, scale=max(k, 1) ** -0.5)

    def linear(self, *args, **options):
        return gs.linear(*args, backend=self.backend, **options)

    def matmul(self, *args, **options):
        return gs.matmul(*args, backend=self.backend, **options)

    def check(self, op, a, b, epilogue=None, *args, bias=None, fused=True, exact=None, **options):
        """`exact` stands in for an epilogue that cannot run in float64 as it is."""
        right = b if op is gs.matmul or b.ndim == 1 else b.mT
        acc = a.double() @ right.double() + (0 if bias is None else bias.double())
        nominal = options.get("out_dtype") or (torch.int32 if a.dtype == torch.int8 else a.dtype)
        function = epilogue or (lambda acc: acc)
        typed = tree_leaves(function(acc.to(nominal, copy=True), *args))
        want = tree_leaves(tree_map(torch.clone, (exact or function)(acc, *map(double, args))))
        poison = [torch.full((t.numel() * t.itemsize,), 255, dtype=torch.uint8, device=t.device) for t in typed]
        del poison

        with warnings.catch_warnings():
            warnings.simplefilter("error" if fused else "ignore", gs.FusionWarning)
            result = op(a, b, epilogue, *args, bias=bias, backend=self.backend, **options)
        assert [t.dtype for t in tree_leaves(result)] == [t.dtype for t in typed]
        for got, expected in zip(tree_leaves(result), want, strict=True):
            assert_close(got, expected)
        if self.backend == "hopper" and self.compiles:
            assert_compiles_cleanly(gs.explain(op, a, b, epilogue, *args, bias=bias, **options))
        return result


def assert_compiles_cleanly(report):
    for kernel in report.kernels:
        binary = nvrtc.build(kernel.source)
        assert (kernel.spill_bytes, binary.stack_bytes, binary.notes) == (0, 0, ())
