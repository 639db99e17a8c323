"""A Llama block in four fused products, checked against eager PyTorch and float64.

An RMSNorm is a gain for each column and a scale for each row. The scale commutes with the product that follows, so the
norm needs no pass of its own: one product returns the rows' sums of squares, and the next applies the scale.
"""

import sys
import warnings
from types import SimpleNamespace

import torch
import torch.nn.functional as F

import gemmsmith as gs

HEAD = 128
EPSILON = 1e-5


def rope(x, cos, sin):
    low, high = x.unflatten(-1, (-1, HEAD)).chunk(2, dim=-1)
    return torch.cat((low * cos - high * sin, high * cos + low * sin), dim=-1).flatten(-2)


def split_and_rotate(acc, widths, cos, sin):
    q, k, v = acc.split(widths, dim=-1)
    return rope(q, cos, sin), rope(k, cos, sin), v


def swiglu(acc):
    gate, up = acc.chunk(2, dim=-1)
    return F.silu(gate) * up


def attend(*qkv):
    q, k, v = (x.unflatten(-1, (-1, HEAD)).transpose(1, 2) for x in qkv)
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2).flatten(-2)


def eager_block(x, p, widths):
    h = F.rms_norm(x, x.shape[-1:], p.attention_gain, EPSILON)
    x = x + F.linear(attend(*split_and_rotate(F.linear(h, p.qkv), widths, p.cos, p.sin)), p.output)
    h = F.rms_norm(x, x.shape[-1:], p.mlp_gain, EPSILON)
    return x + F.linear(swiglu(F.linear(h, p.gate_up)), p.down)


def add_and_start_norm(acc, skip, gain):
    total = acc + skip
    return total, total * gain, total.float().square().mean(-1, keepdim=True)


def finish_norm_and_gate(acc, mean_square):
    return swiglu(acc * torch.rsqrt(mean_square + EPSILON)).to(acc.dtype)


def fused_block(x, p, widths):
    h = F.rms_norm(x, x.shape[-1:], p.attention_gain, EPSILON)  # in a stack, the block before starts this one too
    q, k, v = gs.linear(h, p.qkv, split_and_rotate, widths, p.cos, p.sin)
    x, h, mean_square = gs.linear(attend(q, k, v), p.output, add_and_start_norm, x, p.mlp_gain)
    h = gs.linear(h, p.gate_up, finish_norm_and_gate, mean_square)
    return gs.linear(h, p.down, lambda acc: acc + x)


def main():
    warnings.simplefilter("error", gs.FusionWarning)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    batch, length, width, hidden = (4, 1024, 4096, 14336) if device == "cuda" else (2, 48, 512, 896)
    widths = (width, width // 4, width // 4)
    torch.manual_seed(0)

    def weight(rows, columns):
        return torch.randn(rows, columns, device=device) / columns**0.5

    frequencies = 500000.0 ** (-torch.arange(0, HEAD, 2, device=device) / HEAD)
    angles = torch.arange(length, device=device)[:, None, None] * frequencies
    tensors = {
        "attention_gain": 0.5 + torch.rand(width, device=device),
        "mlp_gain": 0.5 + torch.rand(width, device=device),
        "qkv": weight(sum(widths), width),
        "output": weight(width, width),
        "gate_up": weight(2 * hidden, width),
        "down": weight(width, hidden),
        "cos": angles.cos(),
        "sin": angles.sin(),
    }
    x = torch.randn(batch, length, width, device=device).bfloat16()

    def run(block, dtype):
        parameters = SimpleNamespace(**{name: tensor.bfloat16().to(dtype) for name, tensor in tensors.items()})
        return block(x.to(dtype), parameters, widths)

    exact = run(eager_block, torch.float64)
    fused_error, eager_error = (
        float((run(block, torch.bfloat16) - exact).norm() / exact.norm()) for block in (fused_block, eager_block)
    )
    print(f"Llama block in bf16 on {device}: {batch} sequences of {length}, width {width}, hidden width {hidden}")
    print(f"Relative error against float64: gemmsmith {fused_error:.2e}, eager PyTorch {eager_error:.2e}")
    if not fused_error <= eager_error:  # gemmsmith rounds once per product, and eager after every op
        sys.exit("WRONG: the fused block should be at least as accurate as the eager one.")
    print("OK")


if __name__ == "__main__":
    main()
