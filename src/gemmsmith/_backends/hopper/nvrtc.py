"""Compiles CUDA C++ to a Hopper binary with NVRTC, through the disk cache. Needs no GPU."""

import functools
import json
import re
from dataclasses import asdict, dataclass
from typing import Any

import torch

from gemmsmith import _cache

INSTALL_COMMAND = (
    "pip install 'cuda-bindings==12.*' nvidia-cuda-nvrtc-cu12"
    if (torch.version.cuda or "").startswith("12.")
    else "pip install 'cuda-bindings==13.*' 'nvidia-cuda-nvrtc==13.0.*'"
)
MISSING = f"Hopper kernels need NVRTC and cuda-bindings. To install them: {INSTALL_COMMAND}"

_FLAGS = ("--gpu-architecture=sm_90a", "-std=c++20", "--device-as-default-execution-space", "--ptxas-options=-v")
_COMMENT_LINE = re.compile(r"^[ \t]*//.*\n?", re.MULTILINE)
_ENTRY_FORMAT = 1  # part of the key: raise it when `_pack` changes


@dataclass(frozen=True)
class Binary:
    """A compiled kernel, and what ptxas said of it."""

    cubin: bytes
    registers: int  # per thread
    spill_bytes: int  # stored, per thread
    stack_bytes: int
    notes: tuple[str, ...]  # ptxas's C75xx lines: a serialised wgmma, an ignored setmaxnreg and so on


@functools.cache
def version() -> tuple[int, int] | None:
    """NVRTC's version, or None where it or cuda-bindings is not installed."""
    try:
        major, minor = _call("nvrtcVersion")
    except (ImportError, RuntimeError):  # cuda-bindings loads the library at the first call
        return None
    return major, minor


def build(source: str, contract: bool = True) -> Binary:
    """Compiles `source`, which includes no header, or finds it compiled in the cache.

    With `contract`, a product and a sum may become one fused operation.
    """
    compiler = version()
    if compiler is None:
        raise RuntimeError(MISSING)
    return _built(source, compiler, contract)


# Each new row count asks again for a kernel that it shares with the others, and should not wait for the disk.
@functools.lru_cache(maxsize=256)
def _built(source: str, compiler: tuple[int, int], contract: bool) -> Binary:
    # From 12.9 NVRTC has a cache of its own, kept by the driver. It initialises CUDA to reach it, which breaks a later
    # fork, and a hit skips ptxas, whose log we read.
    flags: tuple[str, ...] = (*_FLAGS, "--no-cache") if compiler >= (12, 9) else _FLAGS
    flags += () if contract else ("--fmad=false",)
    # Comments cite the user's lines. Moving an epilogue within its file must not make a new kernel.
    code = _COMMENT_LINE.sub("", source)
    key = json.dumps(["nvrtc", _ENTRY_FORMAT, compiler, flags, code])
    return _unpack(_cache.fetch(key, lambda: _pack(_compile(code, flags))))


def _bindings() -> Any:
    from cuda.bindings import nvrtc

    return nvrtc


def _call(name: str, *args: object) -> list[Any]:
    status, *values = getattr(_bindings(), name)(*args)
    if status:
        raise RuntimeError(f"{name} failed with {status.name}")
    return list(values)


def _output(program: object, kind: str) -> bytes:
    (size,) = _call(f"nvrtcGet{kind}Size", program)
    buffer = bytearray(size)
    _call(f"nvrtcGet{kind}", program, buffer)
    return bytes(buffer)


def _compile(code: str, flags: tuple[str, ...]) -> Binary:
    (program,) = _call("nvrtcCreateProgram", code.encode(), b"kernel.cu", 0, [], [])
    try:
        (status,) = _bindings().nvrtcCompileProgram(program, len(flags), [flag.encode() for flag in flags])
        log = _output(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
        if status:
            raise RuntimeError(f"NVRTC failed with {status.name} (line numbers leave out comment lines):\n{log}")
        cubin = _output(program, "CUBIN")
    finally:
        _call("nvrtcDestroyProgram", program)

    def counts(pattern: str) -> list[int]:  # one for each function that was not inlined
        return [int(count) for count in re.findall(pattern, log)]

    registers = counts(r"Used (\d+) registers")
    if not registers:  # zeros in its place would pass every check for spills
        raise RuntimeError(f"NVRTC's log reports no kernel:\n{log}")
    return Binary(
        cubin,
        registers=max(registers),
        spill_bytes=sum(counts(r"(\d+) bytes spill stores")),
        stack_bytes=sum(counts(r"(\d+) bytes stack frame")),
        notes=tuple(line.strip() for line in log.splitlines() if re.search(r"\(C75\d\d\)", line)),
    )


def _pack(binary: Binary) -> bytes:
    """One line of JSON, then the cubin."""
    fields = asdict(binary)
    del fields["cubin"]
    return json.dumps(fields).encode() + b"\n" + binary.cubin


def _unpack(packed: bytes) -> Binary:
    header, _, cubin = packed.partition(b"\n")
    fields = json.loads(header)
    return Binary(cubin, fields["registers"], fields["spill_bytes"], fields["stack_bytes"], tuple(fields["notes"]))
