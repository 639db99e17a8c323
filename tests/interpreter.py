"""Runs the real generated Triton kernels on CPU tensors, in Triton's interpreter, to test them without a GPU.

    with interpreter.as_card("a100"):
        gs.linear(x, weight, epilogue)

The interpreter gets bf16 and fp8 wrong, and has neither libdevice nor PTX, so PyTorch stands in for those. Every load
and store is checked to lie inside one of the call's tensors. Nothing is compiled, so this says nothing of registers,
shared memory or speed, and sums round as a CPU's do.
"""

import contextlib
import ctypes
import dataclasses
import functools
from unittest import mock

import numpy as np
import torch
import triton
import triton.language as tl
from triton.runtime import interpreter as inner

from gemmsmith import _call, _list_call, _run, _target
from gemmsmith._backends.triton import choose, compiler, launch, operands
from gemmsmith._backends.triton.parameters import Descriptor, Pointer
from gemmsmith._bounded import Bounded
from gemmsmith._problem import Layout

NARROW = {
    tl.bfloat16: (torch.bfloat16, np.uint16),
    tl.float8e4nv: (torch.float8_e4m3fn, np.uint8),
    tl.float8e5: (torch.float8_e5m2, np.uint8),
}
FP8_SUM_BITS = 13  # of fraction, that Hopper's tensor cores keep of a sum of fp8
INSTRUCTIONS = {"ex2": torch.exp2, "lg2": torch.log2, "rcp": torch.reciprocal, "tanh": torch.tanh}


def _tensor(data, dtype):
    data = np.ascontiguousarray(data)
    return tl.tensor(
        inner.TensorHandle(data, dtype), tl.block_type(dtype, list(data.shape)) if data.ndim > 1 else dtype
    )


def _by_torch(function, *operands):
    return _tensor(function(*(torch.from_numpy(x.handle.data.copy()) for x in operands)).numpy(), tl.float32)


class Libdevice:
    def fmod(self, x, y):  # PyTorch's is NaN where the quotient overflows
        return _tensor(np.fmod(x.handle.data, y.handle.data), tl.float32)

    def __getattr__(self, name):
        return functools.partial(_by_torch, getattr(torch, {"nearbyint": "round"}.get(name, name)))


def _assembly(text, _constraints, operands, *_):
    if "griddepcontrol" in text:
        return None
    if text.startswith("mov"):
        return operands[0]
    if "trap" in text:
        return _assert(operands[0] == 0, "trap")
    if text.startswith("lop3"):  # each set bit of its table is one combination of the operands' bits
        table, data = int(text.rpartition(" ")[2].rstrip(";"), 16), [x.handle.data for x in operands]
        rows = ([x if row & 4 >> i else ~x for i, x in enumerate(data)] for row in range(8) if table >> row & 1)
        return _tensor(functools.reduce(np.bitwise_or, (x & y & z for x, y, z in rows)), tl.int32)

    def flushed(x):
        return torch.where(x.abs() < 2**-126, x * 0, x) if "ftz" in text else x

    return _by_torch(lambda x: flushed(INSTRUCTIONS[text.partition(".")[0]](flushed(x))), *operands)


def _assert(condition, message):
    assert condition.handle.data.all(), message


def _widened(handle):
    if handle.dtype.scalar not in NARROW:
        return handle.data
    return torch.from_numpy(handle.data.copy()).view(NARROW[handle.dtype.scalar][0]).float().numpy()


def _cast(_, source, to, *_rounding):
    if to.scalar not in NARROW:
        return inner.TensorHandle(_widened(source).astype(inner._get_np_dtype(to)), to.scalar)
    dtype, bits = NARROW[to.scalar]
    wide = torch.from_numpy(_widened(source).astype(np.float32))
    narrow = (wide.clamp(-448, 448) if dtype.itemsize == 1 else wide).to(dtype)
    return inner.TensorHandle(narrow.contiguous().view(torch.uint8).numpy().view(bits), to.scalar)


def _dot(_, a, b, acc, precision, _imprecise):
    left, right = (_widened(x).astype(acc.data.dtype) for x in (a, b))
    if precision.name == "TF32":
        left, right = ((x.view(np.int32) & -(2**13)).view(np.float32) for x in (left, right))
    wide = np.float64  # so that a row's sum does not depend on the tile's height, as on the tensor cores
    total = (left.astype(wide) @ right.astype(wide) + acc.data).astype(acc.data.dtype)
    if a.dtype.scalar.is_fp8():
        total = (total.view(np.int32) & -(2 ** (23 - FP8_SUM_BITS))).view(np.float32)
    return inner.TensorHandle(total, acc.dtype.scalar)


def _binary(builder, left, right, op, plain=inner.InterpreterBuilder.binary_op):
    """The interpreter's own takes the bits of a bf16 for an integer."""
    if left.dtype.scalar != tl.bfloat16:
        return plain(builder, left, right, op)
    return _cast(builder, inner.TensorHandle(op(_widened(left), _widened(right)), tl.float32), tl.bfloat16)


def _fma(_, x, y, z):
    """The interpreter's own rounds the product."""
    return inner.TensorHandle((x.data.astype(np.longdouble) * y.data + z.data).astype(z.data.dtype), z.dtype.scalar)


def _splat(_, block, scalar):
    """The interpreter's own gives a comparison's result the type of its operands."""
    return inner.TensorHandle(np.full(block.shape, scalar.data.flat[0], scalar.data.dtype), scalar.dtype.scalar)


def _reduce(self, inputs):
    """By halves. The interpreter's own takes one element at a time."""
    data = [x.handle.data for x in inputs]
    while data[0].shape[self.axis] > 1:
        data = _combined(self, inputs, *zip(*(np.split(one, 2, self.axis) for one in data), strict=True))
    kept = data if self.keep_dims else [one.squeeze(self.axis) for one in data]
    return [_tensor(one, x.dtype) for one, x in zip(kept, inputs, strict=True)]


def _scan(self, inputs):
    """Of a vector, by doubling, for the same reason."""
    (x,) = inputs
    data, reach = x.handle.data.copy(), 1
    while reach < len(data):
        (data[reach:],), reach = _combined(self, inputs, [data[:-reach]], [data[reach:]]), 2 * reach
    return [self.to_tensor(data, x.dtype)]


def _combined(self, inputs, left, right):
    made = self.combine_fn.fn(*(_tensor(one, x.dtype) for one, x in zip((*left, *right), [*inputs] * 2, strict=True)))
    return [x.handle.data for x in (made if len(inputs) > 1 else [made])]


@functools.cache
def _rewritten(function):
    return inner.FunctionRewriter(function).rewrite_ast()


@functools.cache
def _entry(code, name):
    namespace = compiler.define(code)
    namespace["libdevice"] = Libdevice()
    return namespace[name]


def _argument(parameter, addresses, numbers):
    def pointer(start, kind):
        return _tensor(np.array([addresses[start.tensor] + start.offset], np.uint64), tl.str_to_ty(kind, None))

    value = parameter.value
    if isinstance(value, Descriptor):
        base = pointer(value.start, "*" + parameter.type.partition("<")[2].partition("[")[0])
        shape = [_tensor(np.array([size], np.int32), tl.int32) for size in value.shape]
        strides = [*(_tensor(np.array([stride], np.int64), tl.int64) for stride in value.strides[:-1]), tl.constexpr(1)]
        return inner.interpreter_semantic.make_tensor_descriptor(
            base, shape, strides, list(map(tl.constexpr, value.block))
        )
    if isinstance(value, Pointer):
        made = pointer(value, parameter.type)
    else:
        dtype = tl.str_to_ty(parameter.type, None)
        made = _tensor(
            np.array([value if isinstance(value, int) else numbers[value.slot]], inner._get_np_dtype(dtype)), dtype
        )
    assert parameter.multiple == 1 or made.handle.data[0] % parameter.multiple == 0, parameter
    return made


def _guarded(access, spans, halves=()):
    """`access` takes pointers first, and then a mask, after the values if it stores. `halves` span a joined B."""

    def is_within(span, pointers, mask):
        touched = pointers[mask]
        return not touched.size or (span[0] <= touched.min() and touched.max() < span[1])

    def checked(builder, pointers, *rest, **options):
        block = pointers.data, np.broadcast_to(rest[access.__name__.endswith("store")].data, pointers.data.shape)
        assert any(is_within(span, *block) for span in spans) or (
            halves and all(map(is_within, halves, *(np.split(x, 2, -1) for x in block)))
        ), "out of bounds"
        handles = [x.clone() if isinstance(x, inner.TensorHandle) else x for x in (pointers, *rest)]  # made writable
        return access(builder, *handles, **options)

    return checked


def _run_kernel(source, addresses, numbers, extents):
    entry, builder, cls = _entry(source.code, source.name), inner.interpreter_builder, inner.InterpreterBuilder
    spans = [(address, address + extent) for address, extent in zip(addresses, extents, strict=True)]
    halves = spans[1:3] if any(parameter.name == "right" for parameter in source.parameters) else ()
    with contextlib.ExitStack() as stack:
        for function in (entry.fn, tl.standard.sum.fn):  # one sees triton.language, and the other its core
            stack.callback(inner._patch_lang(function).restore)
        for patch in (
            mock.patch.object(triton.JITFunction, "__call__", lambda self, *a, **k: _rewritten(self.fn)(*a, **k)),
            mock.patch.multiple(tl, inline_asm_elementwise=_assembly, device_assert=_assert),
            mock.patch.multiple(cls, cast_impl=_cast, create_fp_to_fp=_cast, create_dot=_dot, create_splat=_splat),
            mock.patch.multiple(cls, binary_op=_binary, create_si_to_fp=_cast),
            mock.patch.object(cls, "create_masked_load", _guarded(cls.create_masked_load, spans, halves)),
            mock.patch.object(cls, "create_masked_store", _guarded(cls.create_masked_store, spans)),
            mock.patch.object(cls, "create_fma", _fma),
            mock.patch.object(inner.ReduceOps, "generic_reduce", _reduce),
            mock.patch.object(inner.ScanOps, "generic_scan", _scan),
            mock.patch.object(builder, "options", inner.InterpreterOptions(sanitize_overflow=False)),
            mock.patch.object(tl.tensor, "__index__", lambda self: self.handle.data.item()),  # as NumPy 2.4 demands
            np.errstate(all="ignore"),
        ):
            stack.enter_context(patch)
        arguments = [_argument(parameter, addresses, numbers) for parameter in source.parameters]
        builder.set_grid_dim(*source.grid, 1)
        for place in np.ndindex(*source.grid):
            builder.set_grid_idx(*place, 0)
            entry(*arguments)


def _extents(choice):
    """The bytes from each of the kernels' tensors' first element to its last."""
    task, ragged = choice.task, choice.task.problem.ragged
    arranged = operands.arrange(choice.config, task)
    sides = [((*task.batch, x.size, x.k), x.layout) for x in arranged]
    if second := task.problem.second_half:
        sides[1:] = [((*task.batch, task.problem.n // 2, task.k), half) for half in (arranged[1].layout, second)]
    if ragged:
        sides += [((ragged.groups,), Layout(ragged.dtype, (1,)))]
        sides += [((task.problem.m,), Layout(torch.int32, (1,)))] * bool(ragged.source_rows)
    for x in (x for x in arranged if x.scales):
        blocks = (ragged.groups if ragged else 1, -(-x.size // x.scales.lines), -(-task.k // x.scales.terms))
        sides += [(blocks, layout) for layout in x.scales.layouts]
    for shape, layout in (*sides, *((task.plan.program.nodes[i].shape, x) for i, x in task.layouts.items())):
        yield layout.dtype.itemsize * (
            1 + sum((n - 1) * stride for n, stride in zip(shape, layout.strides, strict=True))
        )
    yield from choice.scratch


@contextlib.contextmanager
def as_card(name, multiprocessors=4):
    """Makes the CPU a small card like the named target."""

    class Launch:
        def __init__(self, kernel, device):
            self.source, self.pack_numbers = kernel.source, tuple

        def __call__(self, addresses, numbers):
            if self.source.name.split("_")[1] not in ("total", "finish"):
                for place in self.scratch:  # so that a partial result that is never written shows
                    ctypes.memset(addresses[place], 0xFF, self.extents[place])
            _run_kernel(self.source, addresses, numbers, self.extents)

    class KernelRunner(_run.KernelRunner):
        def __init__(self, work, prepared):
            super().__init__(work, prepared)
            for one in self.launches:
                one.extents, one.scratch = [], []
                for member in [prepared.members[place] for place in one.source.members] or [prepared]:
                    one.extents += _extents(member.triton)
                    one.scratch += range(len(one.extents) - len(member.triton.scratch), len(one.extents))

    target = dataclasses.replace(_target.TARGETS[name], name=f"interpreted {name}", multiprocessors=multiprocessors)
    real_target, real_build = _target.of_device, choose.compiler.build
    with (
        mock.patch.object(_target, "of_device", lambda device: target if device.type == "cpu" else real_target(device)),
        mock.patch.object(compiler, "build", lambda source, card: None if card is target else real_build(source, card)),
        mock.patch.object(launch, "Launch", Launch),
        mock.patch.object(_call, "_ready", Bounded()),
        mock.patch.object(_list_call, "_ready", Bounded()),
        mock.patch.multiple(_run, _runners=Bounded(), KernelRunner=KernelRunner),
    ):
        yield
