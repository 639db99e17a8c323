"""Random epilogues, shapes and strides give float64's values and gradients."""

import pytest
import torch
from harness import ON_HOPPER, Machine
from random_epilogues import Case, check


# The emulator builds each of a case's kernels for the CPU, which takes seconds.
@pytest.mark.parametrize("seed", range(64) if ON_HOPPER else (1, 4))
@pytest.mark.usefixtures("values_only")
def test_kernels(hopper, seed):
    check(Case(seed, hopper.device, max_rows=1200 if ON_HOPPER else 300), gradients=seed % 4 != 3, backend="hopper")


@pytest.mark.parametrize("seed", range(32) if torch.cuda.is_available() else (1, 4))
@pytest.mark.backend("triton")
def test_triton_kernels(seed):
    with Machine("triton") as triton:
        check(Case(seed, triton.device), gradients=seed % 4 != 3, backend="triton")


@pytest.mark.parametrize("first", range(0, 60, 10))
@pytest.mark.backend("torch")
def test_the_torch_back_end(plain, first):
    for seed in range(first, first + 10):
        check(Case(seed, plain.device), gradients=seed % 4 != 3, backend="torch")
