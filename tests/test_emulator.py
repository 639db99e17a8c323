"""The emulator runs real kernels to the right result, and notices kernels that are wrong."""

import shutil
import struct

import emulator
import pytest
import torch
import torch.nn.functional as F

import gemmsmith as gs

pytestmark = [pytest.mark.skipif(not shutil.which("g++"), reason="needs g++"), pytest.mark.usefixtures("values_only")]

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


def run_plain_kernel(body):
    """Three blocks of 64 threads, and a float of `out` for each thread."""
    out = torch.zeros(3 * 64)
    text = f"""
        struct Params {{ float* out; }};
        extern "C" __global__ void kernel(const __grid_constant__ Params p) {{
          const int i = blockIdx.x * blockDim.x + threadIdx.x;
          {body}
        }}"""
    spans = [(out.data_ptr(), out.nbytes, True)]
    emulator.run(text, "kernel", struct.pack("Q", out.data_ptr()), spans, grid=3, block=64, shared_bytes=256)
    return out


def test_plain_kernel_with_a_reduction():
    out = run_plain_kernel("""
        float sum = i;
        for (int bit = 1; bit < 32; bit *= 2) sum += __shfl_xor_sync(~0u, sum, bit);
        shared<float>(threadIdx.x / 32 * 4) = sum;
        __syncthreads();
        p.out[i] = shared<float>(0) + shared<float>(4);""")
    assert torch.equal(out, torch.arange(192.0).view(3, 64).sum(1).repeat_interleave(64))


def test_a_missing_barrier_gives_nans():
    out = run_plain_kernel("shared<float>(4 * threadIdx.x) = 1; p.out[i] = shared<float>(4 * (63 - threadIdx.x));")
    assert out.isnan().any()


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("sync_threads(1, 128);", "deadlock"),
        ("p.out[i + 1] = 0;", "write of 4 bytes is out of bounds, at byte 768"),
        ("shared<float>(4 * threadIdx.x + 4) = 0;", "overrun"),
        ("if (i == 70) trap();", "block 1, thread 6: trap"),
    ],
)
def test_a_fault_is_a_python_error(body, message):
    with pytest.raises(emulator.KernelError, match=message):
        run_plain_kernel(body)
