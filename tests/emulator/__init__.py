"""Runs the real generated Hopper kernels on CPU tensors, to test them without a GPU.

    with emulator.as_hopper():
        gs.linear(x, weight, epilogue)

Only ptx.cuh and the generated `wgmma` are replaced. Missing synchronisation shows as NaNs, wrong values or a
`KernelError`. It says nothing of speed, of registers, or of the PTX text itself, and its sums round as a CPU's do.
"""

import contextlib
import dataclasses
from unittest import mock

from gemmsmith import _call, _list_call, _run, _target
from gemmsmith._bounded import Bounded
from gemmsmith._moe.engine import Engine

from .kernel import KernelError, encode, run

__all__ = ["KernelError", "as_hopper", "encode", "run"]


def _extent(shape, strides, itemsize):
    return itemsize * (1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True)))


def _extents(task, choice):
    """The bytes from each of the kernels' tensors' first element to its last, and whether it is written."""
    for operand in task.operands.sides:
        lines = (operand.size, operand.k) if operand.k_major else (operand.k, operand.size)
        yield (
            _extent((*task.operands.batch, *lines), (*operand.batch_strides, operand.pitch, 1), operand.itemsize),
            False,
        )
    if ragged := task.problem.ragged:
        yield ragged.groups * ragged.dtype.itemsize, False
        yield from [(4 * task.problem.m, False)] * bool(ragged.source_rows)
    problem = task.problem
    sides = [side for side, coding in enumerate(problem.codings) for _ in range(coding.tensors)]
    for side, layout in zip(sides, problem.scales, strict=True):
        (lines, terms), size = problem.codings[side].block, (task.operands.a.size, problem.n)[side]
        shape = ragged.groups if ragged else 1, -(-size // lines), -(-task.operands.a.k // terms)
        yield _extent(shape, layout.strides, layout.dtype.itemsize), False
    for node, layout in task.layouts.items():
        shape = task.plan.program.nodes[node].shape
        yield _extent(shape, layout.strides, layout.dtype.itemsize), node in task.plan.stored
    yield from ((size, True) for size in choice.scratch)


@contextlib.contextmanager
def as_hopper(multiprocessors=4, seed=0):
    """Makes the CPU a small Hopper GPU. Gives a list, to which each launch appends its kernel's `Source`."""
    launches = []

    class Launch:
        def __init__(self, kernel, device):
            self.source, self.pack_numbers = kernel.source, kernel.source.arguments.pack_numbers

        def __call__(self, addresses, numbers):
            source = self.source
            params = bytearray(source.arguments.pack_fixed())
            for at, described in source.arguments.placed_maps():
                params[at : at + 128] = encode(described, addresses[described.tensor] * described.is_used)
            source.arguments.filler(params, 0)(*addresses, numbers)
            launches.append(source)
            run(
                source.text,
                source.name,
                bytes(params),
                [(address, *extent) for address, extent in zip(addresses, self.extents, strict=True)],
                grid=source.blocks,
                block=source.threads,
                cluster=source.cluster,
                shared_bytes=source.shared_bytes,
                dependent=True,
                seed=seed + len(launches) - 1,
            )

    class KernelRunner(_run.KernelRunner):
        def __init__(self, work, prepared):
            super().__init__(work, prepared)
            for launch in self.launches:
                members = [prepared.members[place] for place in launch.source.members] or [prepared]
                launch.extents = [extent for one in members for extent in _extents(one.task, one.choice)]

    def launcher(engine, title, kernel):
        """For the kernels that sort and combine, whose tensors are dense."""
        launch, read_only = Launch(kernel, None), 1 if "sort" in kernel.source.name else 3

        def call(*tensors):
            launch.extents = [(tensor.nbytes, place >= read_only) for place, tensor in enumerate(tensors)]
            launch([tensor.data_ptr() for tensor in tensors], b"")

        return call

    target = dataclasses.replace(_target.TARGETS["h100"], name="emulated H100", multiprocessors=multiprocessors)
    real = _target.of_device
    with (
        mock.patch.object(_target, "of_device", lambda device: target if device.type == "cpu" else real(device)),
        mock.patch.dict(_target.TARGETS, h100=target),  # so that `explain` reports the kernels that run
        mock.patch("gemmsmith._backends.hopper.launch.Launch", Launch),
        mock.patch.object(Engine, "launcher", launcher),
        mock.patch.object(_call, "_ready", Bounded()),
        mock.patch.object(_list_call, "_ready", Bounded()),
        mock.patch.multiple(_run, _runners=Bounded(), KernelRunner=KernelRunner),
    ):
        yield launches
