"""Runs the real generated Hopper kernels on CPU tensors, to test them without a GPU.

    with emulator.as_hopper():
        gs.linear(x, weight, epilogue)

Only ptx.cuh and the generated `wgmma` are replaced. Missing synchronisation shows as NaNs, wrong values or a
`KernelError`. It says nothing of speed, of registers, or of the PTX text itself, and its sums round as a CPU's do.
"""

import contextlib
import dataclasses
import struct
from unittest import mock

from gemmsmith import _call, _target
from gemmsmith._backends.hopper.config import clusters
from gemmsmith._backends.hopper.emit import THREADS

from .kernel import KernelError, encode, run

__all__ = ["KernelError", "as_hopper", "encode", "run"]


def _extent(shape, strides, itemsize):
    return itemsize * (1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True)))


def _extents(task):
    """The bytes from each of the kernel's tensors' first element to its last, and whether it is an output."""
    for operand in (task.operands.a, task.operands.b):
        lines = (operand.size, task.problem.k) if operand.k_major else (task.problem.k, operand.size)
        yield _extent((*task.operands.batch, *lines), (*operand.batch_strides, operand.pitch, 1), 2), False
    for node, layout in task.layouts.items():
        shape = task.plan.program.nodes[node].shape
        yield _extent(shape, layout.strides, layout.dtype.itemsize), node in task.plan.stored


@contextlib.contextmanager
def as_hopper(multiprocessors=4, seed=0):
    """Makes the CPU a small Hopper GPU. Gives a list, to which each launch appends its `Choice`."""
    launches = []

    class Launch:
        def __init__(self, task, choice, device):
            self.task, self.choice, self.pack_numbers = task, choice, choice.source.arguments.pack_numbers

        def __call__(self, addresses, numbers):
            task, source, config = self.task, self.choice.source, self.choice.chosen.config
            maps = b"".join(encode(described, addresses[described.tensor]) for described in source.arguments.maps)
            changing = struct.pack(f"<{source.arguments.tensors}Q{source.arguments.number_bytes}s", *addresses, numbers)
            down, across = clusters(config, task)
            launches.append(self.choice)
            run(
                source.text,
                source.name,
                maps + changing + source.arguments.pack_sizes(),
                [(address, *extent) for address, extent in zip(addresses, _extents(task), strict=True)],
                grid=min(down * across * task.problem.batches, multiprocessors // config.cluster) * config.cluster,
                block=THREADS,
                cluster=config.cluster,
                shared_bytes=self.choice.chosen.staging.shared_bytes,
                dependent=True,
                seed=seed + len(launches) - 1,
            )

    target = dataclasses.replace(_target.TARGETS["h100"], name="emulated H100", multiprocessors=multiprocessors)
    real = _target.of_device
    with (
        mock.patch.object(_target, "of_device", lambda device: target if device.type == "cpu" else real(device)),
        mock.patch("gemmsmith._backends.hopper.launch.Launch", Launch),
        mock.patch.multiple(_call, _ready={}, _runners={}),
    ):
        yield launches
