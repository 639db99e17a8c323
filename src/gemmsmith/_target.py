"""The devices that kernels are made for."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Target:
    name: str
    capability: tuple[int, int] | None = None  # None for anything but an NVIDIA GPU
    multiprocessors: int = 0
    bytes_per_ns: float = 0.0  # of device memory, as a kernel sees it
    shared_bytes: int = 0  # the most that one block can have
    amd_architecture: str = ""
    lanes: int = 32  # in a warp

    @property
    def is_hopper(self) -> bool:
        return self.capability == (9, 0)

    @property
    def runs_triton(self) -> bool:
        return (self.capability or (0, 0)) >= (8, 0) or bool(self.amd_architecture)


TARGETS = {
    "h100": Target("NVIDIA H100 80GB HBM3", (9, 0), 132, 3000, 227 * 1024),
    "h200": Target("NVIDIA H200", (9, 0), 132, 4300, 227 * 1024),
    "a100": Target("NVIDIA A100-SXM4-80GB", (8, 0), 108, 1800, 163 * 1024),
    "l4": Target("NVIDIA L4", (8, 9), 58, 270, 99 * 1024),
    "b200": Target("NVIDIA B200", (10, 0), 148, 7000, 227 * 1024),
    "rtx5090": Target("NVIDIA GeForce RTX 5090", (12, 0), 170, 1600, 99 * 1024),
    "mi300x": Target("AMD Instinct MI300X", None, 304, 4300, 64 * 1024, "gfx942", 64),
}


@functools.cache
def of_device(device: torch.device) -> Target:
    if device.type != "cuda":
        return Target(device.type)
    card = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        architecture = card.gcnArchName.partition(":")[0]  # features follow the colon
        shared = (160 if architecture == "gfx950" else 64) * 1024
        return Target(card.name, None, card.multi_processor_count, 0.0, shared, architecture, card.warp_size)
    for target in TARGETS.values():
        if (target.name, target.multiprocessors) == (card.name, card.multi_processor_count):
            return target
    peak = 2 * card.memory_clock_rate * card.memory_bus_width / 8e6  # two transfers a cycle; kHz and bits
    shared = card.shared_memory_per_block_optin  # type: ignore[attr-defined]
    return Target(card.name, (card.major, card.minor), card.multi_processor_count, 0.9 * peak, shared)
