"""Trains a small language model twice, fused and in eager PyTorch, and checks that the loss curves match."""

import copy
import sys
import warnings

import torch
import torch.nn.functional as F
from torch import nn

import gemmsmith as gs

STEPS = 40


def swiglu(acc):
    gate, up = acc.chunk(2, dim=-1)
    return F.silu(gate) * up


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.RMSNorm(width)
        self.gate_up = nn.Linear(width, 6 * width)
        self.down = nn.Linear(3 * width, width, bias=False)

    def forward(self, x, fused):
        if not fused:
            return self.down(swiglu(self.gate_up(self.norm(x)))) + x
        h = gs.linear(self.norm(x), self.gate_up.weight, swiglu, bias=self.gate_up.bias)
        return gs.linear(h, self.down.weight, lambda acc: acc + x)


class Model(nn.Module):
    def __init__(self, vocabulary, width):
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(2))
        self.norm = nn.RMSNorm(width)
        self.head = nn.Linear(width, vocabulary, bias=False)

    def forward(self, tokens, target, fused):
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x, fused)
        if fused:
            return gs.linear_cross_entropy(self.norm(x), self.head.weight, target)
        return F.cross_entropy(self.head(self.norm(x)).float(), target)


def train(model, batches, fused):
    """With fp32 parameters and bf16 products. Returns each step's loss."""
    optimizer, curve = torch.optim.AdamW(model.parameters(), lr=0.3 / model.head.in_features), []
    for tokens, target in batches:
        with torch.autocast(tokens.device.type, torch.bfloat16):
            loss = model(tokens, target, fused)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        curve.append(loss.detach())
    return torch.stack(curve)


def main():
    warnings.simplefilter("error", gs.FusionWarning)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    rows, vocabulary, width = (8192, 50257, 768) if device == "cuda" else (256, 300, 64)
    torch.manual_seed(0)
    model = Model(vocabulary, width).to(device)

    # As in text, a few tokens are common and most are rare. Each has one successor, but for some noise.
    frequency = 1 / torch.arange(1, vocabulary + 1, device=device)
    tokens = torch.multinomial(frequency, STEPS * rows, replacement=True).view(STEPS, rows)
    successor = torch.randperm(vocabulary, device=device)[tokens]
    noisy = torch.rand(tokens.shape, device=device) < 0.1
    batches = list(zip(tokens, torch.where(noisy, torch.randint_like(tokens, vocabulary), successor), strict=True))

    ours, eager = (train(copy.deepcopy(model), batches, fused).tolist() for fused in (True, False))

    print(f"{STEPS} steps of {rows} tokens on {device}: vocabulary {vocabulary}, width {width}")
    print("step  gemmsmith   eager")
    for step in (*range(0, STEPS, 8), STEPS - 1):
        print(f"{step:4}  {ours[step]:9.4f}  {eager[step]:6.4f}")
    gap = float((torch.tensor(ours) / torch.tensor(eager) - 1).abs().max())
    print(f"Largest gap between the curves: {gap:.2%}")
    if not (gap < 0.01 and ours[-1] < 0.8 * ours[0]):
        sys.exit("WRONG: the loss should fall, and stay within 1% of eager's.")
    print("OK")


if __name__ == "__main__":
    main()
