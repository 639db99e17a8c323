"""Writes a kernel's source: named constants, the hand-written headers, and the user's epilogue."""

from __future__ import annotations

import functools
import math
import os
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from importlib import resources
from typing import Any

import torch

from gemmsmith._backends.hopper.arguments import Arguments, TensorMap
from gemmsmith._backends.hopper.config import Config, Staging, boxes, clusters
from gemmsmith._backends.hopper.emit_epilogue import EpilogueWriter
from gemmsmith._backends.hopper.task import Task
from gemmsmith._problem import ALIGNMENT

THREADS = 384
HEADERS = "types math ptx geometry pipeline operands window captures store epilogue mainloop"


@dataclass(frozen=True)
class Source:
    name: str
    text: str
    own_text: str  # without the headers, which are the same in every kernel
    arguments: Arguments
    config: Mapping[str, Any]
    blocks: int
    threads: int
    cluster: int
    shared_bytes: int


def emit(task: Task, config: Config, staging: Staging) -> Source:
    dtype = "bf16" if task.problem.pairs[0].a.dtype == torch.bfloat16 else "f16"
    schedule = "pingpong" if config.pingpong else "cooperative"
    name = f"gemmsmith_{dtype}_{config.block_m}x{config.block_n}_{schedule}"
    arguments = Arguments(
        len(task.operands.sides) + len(task.layouts), _shape(task, config), _operand_maps(task, config)
    )
    epilogue = EpilogueWriter(task, config, staging, arguments).write()
    cluster = f" __cluster_dims__({config.cluster}, 1, 1)" if config.cluster > 1 else ""
    constants = "\n".join(_constants(task, config, staging))
    body = "\n".join(
        [
            *arguments.declaration(),
            "",
            *epilogue,
            "",
            f'extern "C" __global__ __launch_bounds__({THREADS}, 1){cluster}',
            f"void {name}(const __grid_constant__ Params params) {{",
            "  run_product<HalfOperands, DenseSchedule, Epilogue>(params);",
            "}",
        ]
    )
    text = "\n\n".join([constants, _wgmma(task, config, dtype), _headers(), body]) + "\n"
    resident = min(
        math.prod(clusters(config, task)) * task.problem.batches, task.target.multiprocessors // config.cluster
    )
    launch = resident * config.cluster, THREADS, config.cluster, staging.shared_bytes
    return Source(name, text, f"{constants}\n\n{body}\n", arguments, asdict(config), *launch)


@functools.cache
def _headers() -> str:
    folder = resources.files(__package__) / "include"
    text = "\n".join((folder / f"{name}.cuh").read_text(encoding="utf-8") for name in HEADERS.split())
    return re.sub(r"^#(pragma once|include .*)\n", "", text, flags=re.MULTILINE).rstrip()


def _constants(task: Task, config: Config, staging: Staging) -> list[str]:
    operands = task.operands
    a_box, b_box = boxes(config, task)
    # 168 registers a thread at launch, moved from the producer to the two consumers.
    producer, consumer = (24, 240) if config.accumulators > 128 else (40, 232)
    rows: list[dict[str, int]] = [
        {
            "BLOCK_M": config.block_m,
            "BLOCK_N": config.block_n,
            "BLOCK_K": config.block_k,
            "PAIRS": len(task.problem.pairs),
        },
        {"CLUSTER_M": config.cluster_m, "CLUSTER_N": config.cluster_n},
        {"PINGPONG": bool(config.pingpong), "A_K_MAJOR": operands.a.k_major, "B_K_MAJOR": operands.b.k_major},
        {"A_BOX": a_box, "B_BOX": b_box, "STAGES": config.stages, "STAGE_BYTES": config.stage_bytes},
        {"PRODUCER_REGISTERS": producer, "CONSUMER_REGISTERS": consumer},
        {"PARTS": operands.columns.parts, "RUN": operands.repeating_run, "STEP_GROUPS": staging.step_groups},
        {"INTERLEAVED": operands.interleaved, "UNROLL": staging.unroll},
        {"STORES_AT": staging.stores_at, "STORE_SLOTS": staging.store_slots, "STORE_BYTES": staging.store_bytes},
        {"LOADS_AT": staging.loads_at, "LOAD_STEPS": staging.load_steps, "LOAD_BYTES": staging.load_bytes},
        {"RINGS_AT": staging.rings_at, "RING_BYTES": staging.ring_bytes},
        {"VECTORS_AT": staging.vectors_at, "VECTOR_BYTES": staging.vector_bytes, "BARRIERS_AT": staging.barriers_at},
        {"WATCHDOG": os.environ.get("GEMMSMITH_WATCHDOG") == "1"},
    ]
    lines = []
    for row in rows:
        kind = "bool" if all(isinstance(value, bool) for value in row.values()) else "int"
        lines.append(f"constexpr {kind} {', '.join(f'{name} = {str(value).lower()}' for name, value in row.items())};")
    return lines


def _wgmma(task: Task, config: Config, dtype: str) -> str:
    count = config.block_n // 2
    rows = [range(start, start + 8) for start in range(0, count, 8)]
    registers = ',"\n      "'.join(", ".join(f"%{i}" for i in row) for row in rows)
    outputs = ",\n        ".join(", ".join(f'"+f"(d[{i}])' for i in row) for row in rows)
    transposed = ", ".join(str(int(not operand.k_major)) for operand in (task.operands.a, task.operands.b))
    return f"""\
// d = a * b + (keep ? d : 0), for 64 rows and 16 of K.
__device__ __forceinline__ void wgmma(float (&d)[{count}], unsigned long long a, unsigned long long b, int keep) {{
  asm volatile(
      "{{.reg .pred keep; setp.ne.b32 keep, %{count + 2}, 0;"
      "wgmma.mma_async.sync.aligned.m64n{config.block_n}k16.f32.{dtype}.{dtype} {{"
      "{registers}"
      "}}, %{count}, %{count + 1}, keep, 1, 1, {transposed};}}"
      : {outputs}
      : "l"(a), "l"(b), "r"(keep));
}}"""


def _shape(task: Task, config: Config) -> tuple[int, ...]:
    problem, operands = task.problem, task.operands
    down, across = clusters(config, task)
    strides = [stride for side in operands.sides for stride in side.batch_strides[::-1]]
    batched = sum(bool(stride) << bit for bit, stride in enumerate(strides))
    depths = task.depth, math.ceil(problem.pairs[0].k / config.block_k)
    stacked, along = (across, down) if config.upright else (down, across)
    order = (stacked, along, min(config.band, stacked), config.upright, down * across * problem.batches)
    return problem.m, *depths, operands.columns.run, *order, operands.batch[1], batched


def _operand_maps(task: Task, config: Config) -> list[TensorMap]:
    operands = task.operands
    maps = []
    for tensor, operand in enumerate(operands.sides):
        box, sharing = boxes(config, task)[tensor % 2], (config.cluster_n, config.cluster_m)[tensor % 2]
        batch = [
            (size, 2 * stride) if stride else (1, ALIGNMENT)
            for size, stride in zip(operands.batch[::-1], operand.batch_strides[::-1], strict=True)
        ]
        sizes = (operand.k, operand.size) if operand.k_major else (operand.size, operand.k)
        sides_of_box = (config.block_k, box) if operand.k_major else (box, config.block_k // sharing)
        strides = (2 * operand.pitch, *(stride for _, stride in batch))
        maps.append(TensorMap(tensor, 0, 2, (*sizes, *(size for size, _ in batch)), strides, (*sides_of_box, 1, 1)))
    return maps
