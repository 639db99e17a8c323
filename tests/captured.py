"""Objects for epilogues to read, and what `captures.read` makes of an epilogue."""

import dataclasses
import enum
import random
import typing

import torch
from torch import nn

from gemmsmith._epilogue.captures import doubt, read

ACC = torch.linspace(-2, 2, 8).reshape(2, 4)


def vector(value=1.0):
    return torch.full((4,), value)


def snapshot(epilogue, args=()):
    key, tensors = read(epilogue, args)
    assert key is not None, doubt(epilogue, args)
    assert len({id(tensor) for tensor in tensors}) == len(tensors)
    return {key}, [id(tensor) for tensor in tensors], tensors


def setter(owner, name, value):
    return lambda: setattr(owner, name, value)


class Box:
    factor = 2.0

    def __init__(self, **attributes):
        vars(self).update(attributes)

    @property
    def doubled(self):
        return self.scale * 2

    def scaled(self, acc):
        return acc * self.scale

    @classmethod
    def by_class(cls, acc):
        return acc * cls.factor


class Scale(nn.Module):
    def __init__(self, scale=2.0):
        super().__init__()
        self.scale = scale
        self.weight = nn.Parameter(vector())
        self.register_buffer("shift", vector())

    def forward(self, x):
        if x.dim() != 2:
            raise ValueError(f"expected a matrix, not {x.shape}")
        y = (x.float() * self.weight * self.scale + self.shift).to(x.dtype)
        return y if self.training else -y


class Layer(nn.Module):
    """Its own forward cannot be proved, which must not matter to an epilogue that only reads its attributes."""

    def __init__(self):
        super().__init__()
        self.act = nn.GELU()
        self.bias = nn.Parameter(vector())
        self.config = Box(scale=2.0, log=open)

    def forward(self, x):
        return x * random.random()


@dataclasses.dataclass
class Settings:
    scale: float
    bias: torch.Tensor


class Pair(typing.NamedTuple):
    scale: float
    bias: torch.Tensor


class Mode(enum.Enum):
    UP = 1
    DOWN = 2
