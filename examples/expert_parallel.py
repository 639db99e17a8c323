"""Spreads a layer's experts over processes, and checks values and gradients against one process that holds them all.

    torchrun --standalone --nproc-per-node 2 examples/expert_parallel.py

A token travels once to each rank that holds any of its experts, with all of its ids. That rank's `gs.moe` skips the
ids of other ranks, and returns one row: its part of the token's sum. Run by `python` alone, the script has one rank.
"""

import os
import sys

import torch
import torch.distributed as dist

import gemmsmith as gs

EXPERTS_PER_RANK, TOP_K = 4, 2


class AllToAll(torch.autograd.Function):
    """Sends `sent[r]` rows to rank r, and takes `received[r]` from it. Gradients go the other way."""

    @staticmethod
    def forward(ctx, rows, sent, received):
        ctx.counts = received, sent
        result = rows.new_empty(sum(received), *rows.shape[1:])
        dist.all_to_all_single(result, rows.contiguous(), received, sent)
        return result

    @staticmethod
    def backward(ctx, gradient):
        return AllToAll.apply(gradient, *ctx.counts), None, None


def parallel_moe(x, expert_ids, expert_weights, w_in, w_out):
    """`gs.moe` for this rank's tokens. `w_in` and `w_out` hold only this rank's experts, and the ids count them all."""
    ranks, held = torch.arange(dist.get_world_size(), device=x.device), len(w_in)
    goes = (expert_ids // held == ranks[:, None, None]).any(-1)  # [ranks, tokens]
    sent = goes.sum(1)
    received = torch.empty_like(sent)
    dist.all_to_all_single(received, sent)
    sent, received, tokens = sent.tolist(), received.tolist(), goes.nonzero()[:, 1]  # the exchange needs host sizes

    rows, ids, weights = (AllToAll.apply(t[tokens], sent, received) for t in (x, expert_ids, expert_weights))
    parts = gs.moe(rows, ids - dist.get_rank() * held, weights, w_in, w_out)
    parts = AllToAll.apply(parts, received, sent)

    result = torch.zeros_like(x, dtype=torch.float32)
    for some, part in zip(tokens.split(sent), parts.split(sent), strict=True):  # rank by rank, so the sum is repeatable
        result = result.index_add(0, some, part.float())
    return result.to(x.dtype)


def step(layer, seed, x, expert_ids, *others):
    """The result, and the gradients of x, the router's weights, `w_in` and `w_out`."""
    leaves = [t.detach().requires_grad_() for t in (x, *others)]
    result = layer(leaves[0], expert_ids, *leaves[1:])
    return result.detach(), *torch.autograd.grad(result, leaves, seed)


def main():
    on_gpus = torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))) if on_gpus else torch.device("cpu")
    alone = {} if "RANK" in os.environ else {"store": dist.HashStore(), "rank": 0, "world_size": 1}
    if on_gpus:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpus else "gloo", **alone)
    rank, ranks = dist.get_rank(), dist.get_world_size()
    dtype, tolerance = (torch.bfloat16, 2e-2) if on_gpus else (torch.float32, 1e-5)
    tokens, width, inner = (4096, 1024, 512) if on_gpus else (48, 32, 16)

    # Every rank makes the whole problem, and then takes its own share of the tokens and of the experts.
    torch.manual_seed(0)
    experts = ranks * EXPERTS_PER_RANK
    logits, ids = torch.randn(ranks * tokens, experts).topk(TOP_K)
    seed, x = torch.randn(2, ranks * tokens, width)
    w_in, w_out = torch.randn(experts, 2 * inner, width) / width**0.5, torch.randn(experts, width, inner) / inner**0.5
    whole = [
        t.to(device, dtype if t.is_floating_point() else None) for t in (seed, x, ids, logits.softmax(-1), w_in, w_out)
    ]

    got = step(parallel_moe, *(t.chunk(ranks)[rank] for t in whole))
    want = (t.chunk(ranks)[rank].float() for t in step(gs.moe, *whole))

    errors = torch.stack([(mine - right).norm() / right.norm() for mine, right in zip(got, want, strict=True)])
    everyone = [torch.empty_like(errors) for _ in range(ranks)]
    dist.all_gather(everyone, errors)
    dist.destroy_process_group()
    errors = torch.stack(everyone).amax(0)
    if rank == 0:
        print(f"{ranks} ranks on {device.type}, each with {tokens} tokens and {EXPERTS_PER_RANK} experts")
        for name, error in zip(("result", "d_x", "d_expert_weights", "d_w_in", "d_w_out"), errors, strict=True):
            print(f"{name:17} differs from one process's by {error:.1e}")
    if not (errors < tolerance).all():
        sys.exit("WRONG: the ranks should compute what one process does.")
    if rank == 0:
        print("OK")


if __name__ == "__main__":
    main()
