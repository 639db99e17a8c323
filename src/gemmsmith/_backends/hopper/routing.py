"""The kernels around a mixture of experts' products: the sort of its slots, and the sum of each token's rows."""

from __future__ import annotations

import math
from collections.abc import Mapping

import torch

from gemmsmith._backends.hopper import nvrtc
from gemmsmith._backends.hopper.arguments import Arguments
from gemmsmith._backends.hopper.choose import Kernel
from gemmsmith._backends.hopper.emit import divisor
from gemmsmith._backends.hopper.expression import STORAGE
from gemmsmith._backends.hopper.source import Source, assemble
from gemmsmith._ir import HALF_DTYPES
from gemmsmith._problem import ALIGNMENT

MAX_EXPERTS = 2048  # each warp counts them all in shared memory
MAX_SLOTS = 2**30
SORT_WARPS, SORT_BLOCKS, LEAST_RUN = 16, 64, 128
COMBINE_THREADS = 256
MAX_PIECES = 2**31  # of a result: what a `Divisor` can divide


def can_sort(slots: int, experts: int) -> bool:
    return 0 < slots <= MAX_SLOTS and 0 < experts <= MAX_EXPERTS


def can_combine(tokens: int, top_k: int, width: int, dtype: torch.dtype) -> bool:
    """Rows must be whole 16-byte pieces."""
    row_pieces, rest = divmod(width * dtype.itemsize, ALIGNMENT)
    return dtype in HALF_DTYPES and not rest and top_k > 0 and 0 < tokens * row_pieces <= MAX_PIECES


def sort(slots: int, top_k: int, experts: int, dtype: torch.dtype) -> tuple[list[Kernel], int]:
    """The kernels, and how many int32 of scratch they need.

    Their tensors are dense: the ids; then, in int32, the offsets, each sorted row's slot, its token, each slot's
    sorted row or -1, and the scratch.
    """
    run = max(32 * math.ceil(slots / (32 * SORT_WARPS * SORT_BLOCKS)), LEAST_RUN)
    blocks, kernels = math.ceil(slots / (SORT_WARPS * run)), []
    for step in ("publish_counts", "place")[blocks == 1 :]:
        arguments = Arguments(6, (), [])
        fields = [f"({STORAGE[dtype]}*)p.tensors[0]", *(f"(int*)p.tensors[{place}]" for place in range(1, 6))]
        fields += map(arguments.count, (slots, top_k, experts, run))
        call = f"Sort<{STORAGE[dtype]}>{{{', '.join(fields)}}}.{step}()"
        shared_bytes = 4 * (SORT_WARPS + 2) * (experts + 1)
        kernels.append(_kernel("sort", {"WARPS": SORT_WARPS}, call, arguments, blocks, 32 * SORT_WARPS, shared_bytes))
    return kernels, blocks * (experts + 1) * (blocks > 1)


def combine(
    tokens: int, top_k: int, width: int, dtype: torch.dtype, weights: torch.dtype | None, result: torch.dtype
) -> Kernel:
    """Its tensors are dense: the rows, the places, the weights, and the result."""
    arguments, row_pieces, pieces = Arguments(4, (), []), width * dtype.itemsize // ALIGNMENT, max(4 // top_k, 1)
    kinds = (dtype, torch.int32, weights or dtype, result)
    fields = [f"({STORAGE[kind]}*)p.tensors[{place}]" for place, kind in enumerate(kinds)]
    fields += [f"{{{', '.join(map(arguments.count, divisor(row_pieces)))}}}", arguments.count(tokens * row_pieces)]
    constants = {"THREADS": COMBINE_THREADS, "PIECES": pieces, "TOP_K": top_k, "WEIGHTED": int(weights is not None)}
    blocks = math.ceil(tokens * row_pieces / (pieces * COMBINE_THREADS))
    return _kernel("combine", constants, f"combine({', '.join(fields)})", arguments, blocks, COMBINE_THREADS, 0)


def _kernel(
    header: str,
    constants: Mapping[str, int],
    call: str,
    arguments: Arguments,
    blocks: int,
    threads: int,
    shared_bytes: int,
) -> Kernel:
    name = f"gemmsmith_{header}"
    entry = [
        f'extern "C" __global__ __launch_bounds__({threads})',
        f"void {name}(const __grid_constant__ Params p) {{ {call}; }}",
    ]
    texts = assemble([constants], f"types ptx {header}", [*arguments.declaration(), "", *entry])
    source = Source(name, *texts, arguments, {}, blocks, threads, 1, shared_bytes)
    return Kernel(source, nvrtc.build(source.text) if nvrtc.version() else None)
