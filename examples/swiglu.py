"""A Llama-style MLP in two fused products, checked against eager PyTorch and float64."""

import sys

import torch
import torch.nn.functional as F

import gemmsmith as gs


def swiglu(acc):
    gate, up = acc.chunk(2, dim=-1)
    return F.silu(gate) * up


def fused_mlp(x, w_gate_up, w_down):
    h = gs.linear(x, w_gate_up, swiglu)
    return gs.linear(h, w_down, lambda acc: acc + x)


def eager_mlp(x, w_gate_up, w_down):
    h = swiglu(F.linear(x, w_gate_up))
    return F.linear(h, w_down) + x


def main():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokens, width, hidden = (4096, 4096, 14336) if device == "cuda" else (128, 256, 896)
    torch.manual_seed(0)
    x = torch.randn(tokens, width, device=device).bfloat16()
    w_gate_up = (torch.randn(2 * hidden, width, device=device) / width**0.5).bfloat16()
    w_down = (torch.randn(width, hidden, device=device) / hidden**0.5).bfloat16()

    exact = eager_mlp(x.double(), w_gate_up.double(), w_down.double())
    fused_error, eager_error = (
        float((mlp(x, w_gate_up, w_down) - exact).norm() / exact.norm()) for mlp in (fused_mlp, eager_mlp)
    )

    where, backend = "the CPU", "torch"
    if device == "cuda":
        where, backend = torch.cuda.get_device_name(), gs.explain(gs.linear, x, w_gate_up, swiglu).backend
    print(f"SwiGLU MLP in bf16: {tokens} tokens, width {width}, hidden width {hidden}")
    print(f"Ran on {where}, with the {backend} back end")
    print(f"Relative error against float64: gemmsmith {fused_error:.2e}, eager PyTorch {eager_error:.2e}")
    if not fused_error <= eager_error:  # gemmsmith rounds once per product, and eager after every op
        sys.exit("WRONG: the fused MLP should be at least as accurate as the eager one.")
    print("OK. For timings, run: scripts/python -m gemmsmith bench")


if __name__ == "__main__":
    main()
