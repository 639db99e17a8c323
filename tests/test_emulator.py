"""The emulator runs real kernels to the right result, and notices kernels that are wrong."""

import shutil

import emulator
import pytest
import torch
import torch.nn.functional as F

import gemmsmith as gs
from gemmsmith._backends.hopper import nvrtc

pytestmark = pytest.mark.skipif(not (shutil.which("g++") and nvrtc.version()), reason="needs g++ and NVRTC")

M, N, K = 200, 304, 200
COOPERATIVE = {"block_m": 128, "block_n": 64, "pingpong": False, "cluster_m": 1, "cluster_n": 1, "stages": 3}


def random(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def swiglu(acc):
    gate, up = acc.chunk(2, -1)
    return F.silu(gate) * up


def add_both(acc, vector, matrix):
    return acc + vector + matrix


def check(a, b, epilogue=None, *args, **config):
    with emulator.as_hopper(multiprocessors=2) as launches:
        result = gs.matmul(a, b, epilogue, *args, config=COOPERATIVE | config)
    product = a.double() @ b.double()
    expected = epilogue(product, *(arg.double() for arg in args)) if epilogue else product
    assert len(launches) == 1
    torch.testing.assert_close(result.double(), expected, rtol=torch.finfo(a.dtype).eps, atol=1e-3)


def test_plain_product():
    check(random(M, K), random(N, K).T)


def test_gate():
    check(random(M, K), random(N, K).T, swiglu)


def test_captures():
    check(random(M, K), random(N, K).T, add_both, random(N), random(M, N))


def test_cluster():
    check(random(M, K), random(N, K).T, cluster_n=2)


def test_pingpong():
    check(random(M, K), random(N, K).T, pingpong=True)


@pytest.mark.parametrize("block_n", [128, 96, 48], ids=["128B swizzle", "64B swizzle", "32B swizzle"])
def test_mn_major_operands(block_n):
    check(random(K, M, dtype=torch.float16).T, random(K, N, dtype=torch.float16), block_n=block_n)
