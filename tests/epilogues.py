"""Epilogues as people write them."""

import torch
import torch.nn.functional as F


def swiglu(acc):
    gate, up = acc.chunk(2, dim=-1)
    return F.silu(gate) * up


def interleaved_swiglu(acc):
    return F.silu(acc[..., ::2]) * acc[..., 1::2]


def clamped_gate(acc):
    pairs = acc.unflatten(-1, (-1, 2))
    gate, up = pairs[..., 0].clamp(max=1.5), pairs[..., 1].clamp(-1.5, 1.5)
    return (up + 1) * gate * torch.sigmoid(1.702 * gate)


def bias_gelu(acc, bias):
    return F.gelu(acc + bias, approximate="tanh")


def add(acc, other):
    return acc + other


def swiglu_backward(grad, gate, up):
    sigmoid = gate.sigmoid()
    return grad * up * sigmoid * (1 + gate * (1 - sigmoid)), grad * gate * sigmoid


def rope(acc, cos, sin):
    low, high = acc.unflatten(-1, (-1, 2 * cos.shape[-1])).chunk(2, dim=-1)
    return torch.cat((low * cos - high * sin, high * cos + low * sin), dim=-1).flatten(-2)


def interleaved_rope(acc, cos, sin):
    even, odd = acc.unflatten(-1, (-1, cos.shape[-1], 2)).unbind(-1)
    return torch.stack((even * cos - odd * sin, odd * cos + even * sin), dim=-1).flatten(-3)
