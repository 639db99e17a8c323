"""Trains a gated MLP over several processes, and checks it against one process that holds all of it.

    torchrun --standalone --nproc-per-node 2 examples/tensor_parallel.py

Gate and up are interleaved, so each rank's columns hold whole pairs, and its SwiGLU runs in its own product.
Run by `python` alone, the script has one rank.
"""

import copy
import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import gemmsmith as gs


class GatedLinear(nn.Linear):
    def forward(self, x):
        return gs.linear(x, self.weight, lambda acc: F.silu(acc[..., 0::2]) * acc[..., 1::2], bias=self.bias)


class Linear(nn.Linear):
    def forward(self, x):
        return gs.linear(x, self.weight, bias=self.bias)


def step(model, x):
    y = model(x)
    return y.detach(), *torch.autograd.grad(y.square().sum(), list(model.parameters()))


def main():
    on_gpus = torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))) if on_gpus else torch.device("cpu")
    alone = {} if "RANK" in os.environ else {"store": dist.HashStore(), "rank": 0, "world_size": 1}
    if on_gpus:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpus else "gloo", **alone)
    rank, ranks = dist.get_rank(), dist.get_world_size()
    dtype, tolerance = (torch.bfloat16, 2e-2) if on_gpus else (torch.float32, 1e-5)
    tokens, width = (4096, 1024) if on_gpus else (48, 32)

    torch.manual_seed(0)
    model = nn.Sequential(GatedLinear(width, 2 * ranks * width), Linear(ranks * width, width)).to(device, dtype)
    x = torch.randn(tokens, width).to(device, dtype)
    styles = {"0": ColwiseParallel(), "1": RowwiseParallel()}
    parallel = parallelize_module(copy.deepcopy(model), init_device_mesh(device.type, (ranks,)), styles)

    y, *gradients = step(parallel, x)
    pairs = zip([y, *(gradient.full_tensor() for gradient in gradients)], step(model, x), strict=True)
    error = max(((got.float() - want).norm() / want.float().norm()).item() for got, want in pairs)
    dist.destroy_process_group()
    if not error < tolerance:
        sys.exit(f"WRONG: rank {rank} differs from one process by {error:.1e}.")
    if rank == 0:
        print(f"{ranks} ranks on {device.type}: the result and the gradients differ from one process's by {error:.1e}")
        print("OK")


if __name__ == "__main__":
    main()
