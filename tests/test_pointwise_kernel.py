"""Programs with no product, as a backward pass runs them, and every pointwise rule through a real kernel."""

import pytest
import torch
from epilogues import swiglu_backward
from harness import assert_close, double
from pointwise_cases import CASES

from gemmsmith import _run, _target
from gemmsmith._epilogue.trace import trace
from gemmsmith._prepare import Settings, Work, prepare

M, N = 200, 192


def run(machine, function, inputs, shape):
    found = trace(lambda _, *given: function(*given), tuple(inputs), inputs, shape, torch.float32, machine.device)
    work = Work(found.program, (), found.inputs, machine.device, Settings(machine.backend))
    runner = _run.runner(work)
    assert not runner.unfused
    prepared = prepare(work, _target.of_device(machine.device))
    return runner((), found.inputs, found.numbers), (prepared.choice or prepared.triton).kernels


def gate_backward(grad, saved):
    d_acc = torch.cat(swiglu_backward(grad, *saved.chunk(2, -1)), -1)
    return d_acc, d_acc.sum(0)


def norm_backward(grad, saved, weight):
    grad, saved = grad.view(M, -1, 64), saved.view(M, -1, 64)
    scale = saved.square().mean(-1, keepdim=True).rsqrt()
    d_acc = scale * (grad * weight - saved * scale**2 * (grad * weight * saved).mean(-1, keepdim=True))
    return d_acc.flatten(1), (grad * saved * scale).sum((0, 1))


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (gate_backward, [(M, N // 2), (M, N)]),
        (lambda g, s: torch.stack(swiglu_backward(g, s[:, ::2], s[:, 1::2]), -1).flatten(1), [(M, N // 2), (M, N)]),
        (norm_backward, [(M, N), (M, N), (64,)]),
        (lambda g, w: g * w, [(M, 1), (N,)]),
        (lambda g: g.sum(0), [(M, N)]),
    ],
    ids=["gate", "interleaved gate", "norm", "vectors", "bias"],
)
def test_a_program_with_no_product(hopper, function, shapes):
    inputs = [hopper.randn(*shape) for shape in shapes]
    results, kernels = run(hopper, function, inputs, (M, N))
    want = function(*map(double, inputs))
    for got, expected in zip(results, want if isinstance(want, tuple) else [want], strict=True):
        assert_close(got, expected)
    assert all((kernel.binary.spill_bytes, kernel.binary.stack_bytes) == (0, 0) for kernel in kernels)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_every_pointwise_rule_on_the_hardware(gpu, case):
    """The CPU's tests replace the hardware's approximate instructions, so only this shows their errors."""
    inputs = case.inputs((128, 64), torch.bfloat16)
    (result,), _ = run(gpu, case.function, [tensor.to(gpu.device) for tensor in inputs], (128, 64))
    case.check(result.cpu(), inputs)
