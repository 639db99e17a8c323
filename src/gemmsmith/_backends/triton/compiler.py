"""Compiles a kernel ahead of time with Triton, through the disk cache. Needs no GPU."""

from __future__ import annotations

import functools
import hashlib
import importlib.util
import json
import linecache
import re
import subprocess
import tempfile
import uuid
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from gemmsmith import _cache
from gemmsmith._backends.triton.folder import with_any_folder
from gemmsmith._backends.triton.source import Source
from gemmsmith._bounded import Bounded
from gemmsmith._target import Target

INSTALL_COMMAND = "pip install 'triton>=3.6'"
MISSING = f"This product needs Triton. To install it: {INSTALL_COMMAND}. Or pass backend='torch', which fuses nothing."
_ENTRY_FORMAT = 2  # part of the key: raise it when `_pack` changes


@dataclass(frozen=True)
class Binary:
    """A compiled kernel, and what the compiler said of it."""

    image: bytes
    extension: str
    metadata: str  # Triton's own, as JSON
    registers: int  # per thread
    spill_bytes: int  # stored, per thread
    shared_bytes: int


_built: Bounded[Binary] = Bounded(512)


@functools.cache
def version() -> str | None:
    """Triton's version, or None where it is not installed."""
    if importlib.util.find_spec("triton") is None:
        return None
    import triton

    return str(triton.__version__)


def build(source: Source, target: Target) -> Binary:
    """Compiles `source`, or finds it compiled in the cache. Its text names the parameters' types and multiples."""
    options = {
        "num_warps": source.warps,
        "num_stages": source.stages,
        "enable_fp_fusion": source.contracts,
        "enable_reflect_ftz": False,  # subnormals count, as in PyTorch
        "sanitize_overflow": False,  # integers wrap, as in PyTorch
        "debug": "tl.device_assert(" in source.code,  # without it, assertions are dropped
    }
    if "griddepcontrol.wait" in source.code:  # it may start before the kernel ahead of it has ended
        options["launch_pdl"] = True
    key = json.dumps(["triton", _ENTRY_FORMAT, version(), _architecture(target), options, source.code])
    if (binary := _built.get(key)) is not None:
        return binary
    return _built.remember(key, _unpack(_cache.fetch(key, lambda: _pack(_compile(source, target, options)))))


def define(code: str) -> dict[str, Any]:
    """Runs a kernel's text. Triton reads a function's source back, so the text is filed where `inspect` looks."""
    name = f"gemmsmith_{hashlib.sha256(code.encode()).hexdigest()[:16]}.py"
    linecache.cache[name] = (len(code), None, code.splitlines(keepends=True), name)
    namespace: dict[str, Any] = {"__name__": "gemmsmith_kernel"}
    exec(compile(code, name, "exec", dont_inherit=True), namespace)
    return namespace


def specialised(source: Source) -> Any:
    """The kernel with its parameters' types, as Triton's compiler and launcher take it."""
    from triton.compiler import ASTSource

    signature = {parameter.name: parameter.type for parameter in source.parameters}
    multiples = {
        (place,): [["tt.divisibility", parameter.multiple]]
        for place, parameter in enumerate(source.parameters)
        if parameter.multiple > 1
    }
    return ASTSource(define(source.code)[source.name], signature, {}, multiples)


def _architecture(target: Target) -> tuple[str, int | str, int]:
    if target.capability:
        return "cuda", 10 * target.capability[0] + target.capability[1], target.lanes
    return "hip", target.amd_architecture, target.lanes


def _compile(source: Source, target: Target, options: dict[str, Any]) -> Binary:
    import triton
    from triton.backends.compiler import GPUTarget

    # Triton reads its results back from its cache. Under a new key, no other process can replace them meanwhile.
    unique = specialised(source)
    unique.hash = functools.partial(str, uuid.uuid4())
    kernel = with_any_folder(
        lambda: triton.compile(unique, GPUTarget(*_architecture(target)), options), is_reused=False
    )
    if target.capability:
        extension, (registers, spill_bytes) = "cubin", _nvidia_usage(kernel)
    else:
        extension, report = "hsaco", kernel.asm["amdgcn"]
        registers, spill_bytes = (
            _most(r"\.vgpr_count:\s+(\d+)", report),
            4 * _most(r"\.vgpr_spill_count:\s+(\d+)", report),
        )
    metadata = json.dumps(kernel.metadata._asdict(), default=vars)
    return Binary(kernel.asm[extension], extension, metadata, registers, spill_bytes, kernel.metadata.shared)


def _nvidia_usage(kernel: Any) -> tuple[int, int]:
    """Registers and spilled bytes. Triton drops the assembler's log, so a kernel with a stack is assembled again."""
    import triton
    from triton.backends.nvidia.compiler import get_ptxas, sm_arch_from_capability

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.cubin").write_bytes(kernel.asm["cubin"])
        Path(folder, "kernel.ptx").write_text(kernel.asm["ptx"])
        run = functools.partial(subprocess.run, cwd=folder, capture_output=True, text=True, check=True)
        usage = run([triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", "kernel.cubin"]).stdout
        spilled, architecture = 0, kernel.metadata.target.arch
        if _most(r"STACK:(\d+)", usage):
            flags = [f"--gpu-name={sm_arch_from_capability(architecture)}", "--verbose", "-lineinfo"]
            flags += [] if kernel.metadata.enable_fp_fusion else ["--fmad=false"]
            spilled = _most(
                r"(\d+) bytes spill stores", run([get_ptxas(architecture).path, *flags, "kernel.ptx"]).stderr
            )
    return _most(r"REG:(\d+)", usage), spilled


def _most(pattern: str, report: str) -> int:
    return max(map(int, re.findall(pattern, report)))


def _pack(binary: Binary) -> bytes:
    """One line of JSON, then the image."""
    fields = asdict(binary)
    del fields["image"]
    return json.dumps(fields).encode() + b"\n" + binary.image


def _unpack(packed: bytes) -> Binary:
    header, _, image = packed.partition(b"\n")
    return Binary(image, **json.loads(header))
