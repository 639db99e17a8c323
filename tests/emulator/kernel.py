"""Compiles a kernel's CUDA source with g++, and runs it on the emulated GPU."""

import ctypes
import functools
import hashlib
import re
import struct
import subprocess
import tempfile
import threading
from importlib import resources
from pathlib import Path

from gemmsmith import _cache

HERE = Path(__file__).parent
SHIM = HERE.parent / "host_shim.h"
COMMON_FLAGS = ("-std=c++20", "-fPIC", "-ffp-contract=off", "-fno-strict-aliasing")
# A fortified longjmp refuses to change stacks.
RUNTIME_FLAGS = ("-O2", "-U_FORTIFY_SOURCE", "-fno-semantic-interposition")
KERNEL_FLAGS = (
    "-O0",
    "-nostdinc++",  # C++'s <math.h> takes longer to compile than a kernel does
    "-fno-exceptions",
    "-fvisibility=hidden",
    # Every access through a pointer calls the runtime, which checks it.
    "-fsanitize=kernel-address",
    "--param=asan-instrumentation-with-call-threshold=0",
)
PRELUDE = '#include "../host_shim.h"\n#include "device.h"\n'  # compiled once, for all kernels
WGMMA = re.compile(
    r"asm volatile\([^()]*wgmma\.mma_async\S*m64n(\d+)k\d+\.\w+\.(\w+)\.(\w+)[^()]*"
    r"keep(?:, 1, 1(?:(, \d, \d)|, 0)?)?;.*?\);",
    re.S,
)
EMULATED_WGMMA = r"emulator::wgmma({d, a, b, keep, \1, emulator::Type::\2, emulator::Type::\3 \4});"

_lock = threading.Lock()  # the runtime's state is global


class KernelError(RuntimeError):
    """The kernel trapped, deadlocked or broke a rule of the hardware."""


@functools.cache
def _toolchain():
    """What a build depends on, beside its source and flags."""
    version = subprocess.run(["g++", "--version"], capture_output=True, check=True).stdout
    return version, [path.read_text() for path in (SHIM, HERE / "device.h", HERE / "machine.h")]


def _build(source, flags, suffix):
    name = hashlib.sha256(repr((source, flags, _toolchain())).encode()).hexdigest()
    path = _cache.folder() / "emulator" / (name + suffix)
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            code, draft = Path(folder, "code"), Path(folder, "draft")
            code.write_text(source, encoding="utf-8")
            command = ["g++", *COMMON_FLAGS, "-pipe", "-I", HERE, "-x", "c++", *flags, code, "-o", draft]
            done = subprocess.run(command, capture_output=True, encoding="utf-8")
            if done.returncode:
                raise RuntimeError(f"g++ failed. Does device.h lack something new in ptx.cuh?\n{done.stderr[:4000]}")
            draft.replace(path)
    return path


def _library(source, flags, mode=ctypes.RTLD_LOCAL):
    return ctypes.CDLL(str(_build(source, ("-shared", *flags), ".so")), mode)


@functools.cache
def _emulate():
    emulate = _library((HERE / "runtime.cpp").read_text(), RUNTIME_FLAGS, ctypes.RTLD_GLOBAL).emulate
    emulate.restype = ctypes.c_char_p
    return emulate


def _prelude():
    """A header beside its precompiled form. Where g++ refuses that, it reads the plain one."""
    header = _build(PRELUDE, (*KERNEL_FLAGS, "-c", "-x", "c++-header"), ".h.gch").with_suffix("")
    if not header.exists():
        with tempfile.TemporaryDirectory(dir=header.parent) as folder:
            (draft := Path(folder, "draft")).write_text(PRELUDE, encoding="utf-8")
            draft.replace(header)
    return header


@functools.cache
def _ptx():
    """The header as it stands in a kernel's source."""
    text = (resources.files("gemmsmith._backends.hopper") / "include" / "ptx.cuh").read_text(encoding="utf-8")
    return re.sub(r"^#(pragma once|include .*)\n", "", text, flags=re.MULTILINE).rstrip()


@functools.cache
def _compile(text, name):
    _emulate()  # a kernel finds its instructions in the loaded runtime
    text = WGMMA.sub(EMULATED_WGMMA, text.replace(_ptx(), ""))
    text = re.sub(r"^[ \t]*(//|#pragma unroll).*\n", "", text, flags=re.MULTILINE)
    (argument,) = re.findall(r"__grid_constant__ (\S+)", text)
    source = f"""\
{text}
#pragma GCC visibility push(default)
extern "C" [[gnu::no_sanitize_address]] void entry(const {argument}* params) {{ {name}(*params); }}
extern "C" const int params_layout[] = {{sizeof({argument}), alignof({argument})}};
"""
    # The runtime has loaded the standard libraries, and linking with them again takes a fifth of the time.
    return _library(source, (*KERNEL_FLAGS, "-include", _prelude(), "-nostdlib"))


def encode(described, address):
    """The bytes of device.h's TensorMap, for a description that cuTensorMapEncodeTiled would accept."""
    sizes, strides, box, base = described.sizes, described.strides, described.box, address + described.offset
    rules = {
        "one size, stride and box side for each of up to 5 axes": len(sizes) == len(box) == len(strides) + 1 <= 5,
        "a base aligned to 16 bytes": base % 16 == 0,
        "sizes from 1 to 2^32": all(1 <= size <= 2**32 for size in sizes),
        "strides that are multiples of 16, below 2^40": all(0 <= s < 2**40 and s % 16 == 0 for s in strides),
        "box sides from 1 to 256": all(1 <= side <= 256 for side in box),
        "box rows as wide as a swizzle": box[0] * described.itemsize in (16, 32, 64, 128),
    }
    for rule, kept in rules.items():
        if not kept:
            raise KernelError(f"A tensor map needs {rule}: {described} at {address:#x}")
    axes = [value for values in (sizes, (0, *strides), box) for value in (*values, 0, 0, 0, 0)[:5]]
    return struct.pack("<11Q7I12x", base, *axes, len(sizes), described.itemsize)


def run(text, name, params, spans, *, grid, block, cluster=1, shared_bytes=0, dependent=False, seed=0):
    """Runs the `__global__` function `name`, which takes one `Params`, given as bytes.

    `spans` is the global memory that it may use, as (address, bytes, writable). With `dependent`, it may not do so
    before `await_previous_kernel`. The seed decides the order in which clusters, warps and lanes run. Clusters that
    share sums or draw jobs run in the order of their numbers, which is all that they may rely on.
    """
    library = _compile(text, name)
    size, alignment = (ctypes.c_int * 2).in_dll(library, "params_layout")
    if not size - alignment < len(params) <= size:
        raise KernelError(f"Params takes {size} bytes, and {len(params)} were packed")
    if size > 31 << 10:  # see PARAMETER_BYTES
        raise KernelError(f"A launch cannot take {size} bytes of parameters")
    if not (grid > 0 and grid % cluster == 0 and 0 < block <= 1024 and shared_bytes <= 227 * 1024):
        raise KernelError(f"No such launch is possible: {grid=}, {block=}, {cluster=}, {shared_bytes=}")
    buffer = ctypes.create_string_buffer(size + alignment)
    start = ctypes.addressof(buffer) + -ctypes.addressof(buffer) % alignment
    ctypes.memmove(start, params, len(params))
    table = (ctypes.c_uint64 * (3 * len(spans)))(*(value for span in spans for value in span))
    pointers = ctypes.cast(library.entry, ctypes.c_void_p).value, start, ctypes.addressof(table)
    in_order = any(f"{name} = true" in text for name in ("SPLIT", "RAGGED_ROWS", "RAGGED_DEPTH"))
    launch = struct.pack("<3Q8I", *pointers, len(spans), grid, block, cluster, shared_bytes, dependent, seed, in_order)
    with _lock:
        if error := _emulate()(launch):
            raise KernelError(f"{name} (seed {seed}): {error.decode()}")
