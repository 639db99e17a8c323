"""Writes the kernel that runs an epilogue, after a product or by itself."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator
from dataclasses import replace

import torch

from gemmsmith._backends.hopper import wgmma
from gemmsmith._backends.hopper.arguments import Arguments, TensorMap
from gemmsmith._backends.hopper.config import Config, boxes, clusters, depth, scale_run, wgmma_widths
from gemmsmith._backends.hopper.emit_epilogue import EpilogueWriter
from gemmsmith._backends.hopper.feed import operands_type
from gemmsmith._backends.hopper.partials import Buffer
from gemmsmith._backends.hopper.schedule import Schedule, band_height, needs_workspace, runs, schedule
from gemmsmith._backends.hopper.source import Source, assemble
from gemmsmith._backends.hopper.staging import TICKET_BYTES, Staging, window_bytes
from gemmsmith._backends.hopper.task import Task
from gemmsmith._problem import ALIGNMENT

MAX_JOBS = 2**31 - 1  # a `Divisor` is exact up to here
FEW_ROWS = 16  # of a group, which take a short box
FAR = 2**30
FEED_HEADERS = {"plain": "plain", "promoted": "plain scales promoted", "swapped": "scales decode swapped"}
EPILOGUE_HEADERS = "types math ptx address geometry window captures store combiners fold epilogue"


def emit(task: Task, config: Config, staging: Staging, buffers: dict[int, Buffer]) -> Source:
    tensors = task.problem.operands + len(task.layouts) + len(buffers) + needs_workspace(config, task)
    dealt = schedule(config, task)
    if dealt.jobs > MAX_JOBS:
        raise ValueError(
            f"With block_m={config.block_m}, block_n={config.block_n} and split_k={config.split_k}, this product has "
            f"{dealt.jobs} tiles and shares of tiles, and a kernel can count {MAX_JOBS}. Compute it in parts."
        )
    arguments = Arguments(tensors, _shape(task, config, dealt), _operand_maps(task, config))
    epilogue = EpilogueWriter(task, config, staging, buffers, arguments).write()
    constants = _epilogue_constants(task, config, staging)
    blocks = dealt.clusters * config.cluster
    if task.problem.pairs:
        dtype, kind = wgmma.PTX_TYPES[task.problem.pairs[0].a.dtype], task.feed.kind
        manner = kind if kind != "plain" else "pingpong" if config.pingpong else "cooperative"
        name = f"gemmsmith_{dtype}_{config.block_m}x{config.held_n}_{manner}" + "_flipped" * config.flipped
        threads, run = 128 * (1 + config.consumers), f"run_product<{operands_type(task.problem, task.feed)}, Epilogue>"
        bounds = f"__launch_bounds__({threads}, 1)"
        bounds += f" __cluster_dims__({config.cluster}, 1, 1)" * (config.cluster > 1)
        headers = f"pipeline operands copying {FEED_HEADERS[kind]} schedule tickets ragged split mainloop"
        headers += " flipped" * config.flipped
        preamble = wgmma.definition(task, config)
        if task.member:
            name, headers = f"{name}_list", f"list list_schedule {headers}"
        constants += _product_constants(task, config, staging, tensors - 1)
    else:
        name, threads, run = "gemmsmith_pointwise", 256, "run_pointwise<Epilogue>"
        bounds, headers, preamble = f"__launch_bounds__({threads})", "pointwise", ""
    entry = [
        f'extern "C" __global__ {bounds}',
        f"void {name}(const __grid_constant__ {'List<Params>' if task.member else 'Params'} params) {{",
        f"  {run}(params);",
        "}",
    ]
    body = [*arguments.declaration(), "", *epilogue, "", *entry]
    texts = assemble(constants, f"{EPILOGUE_HEADERS} {headers}", body, preamble)
    launch = blocks, threads, config.cluster, staging.shared_bytes
    return Source(name, *texts, arguments, config.fields, *launch, runs(config, task))


def _epilogue_constants(task: Task, config: Config, staging: Staging) -> list[dict[str, int]]:
    operands, bulk = task.operands, task.by_path("BulkMatrix", "FlippedMatrix")
    return [
        {
            "BLOCK_M": config.block_m,
            "BLOCK_N": config.held_n,
            "CLUSTER_M": config.cluster_m,
            "CLUSTER_N": config.cluster_n,
        },
        {"CONSUMERS": config.consumers, "CONSUMER_ROWS": config.consumer_rows},
        {"PINGPONG": bool(config.pingpong), "INTERLEAVED": operands.interleaved, "UNROLL": staging.unroll},
        {
            "PARTS": operands.columns.parts,
            "RUN": operands.repeating_run,
            "STEP_GROUPS": staging.step_groups,
            "SPAN": staging.span,
        },
        {"STORES_AT": staging.stores_at, "STORE_SLOTS": staging.store_slots, "STORE_BYTES": staging.store_bytes},
        {"LOADS_AT": staging.loads_at, "LOAD_STEPS": staging.load_steps, "LOAD_BYTES": staging.load_bytes},
        {
            "BULK_LOAD_BYTES": sum(window_bytes(access, staging.step_groups) for access in bulk),
            "LOAD_BARRIERS_AT": staging.load_barriers_at,
        },
        {"RINGS_AT": staging.rings_at, "RING_BYTES": staging.ring_bytes},
        {"VECTORS_AT": staging.vectors_at, "VECTOR_BYTES": staging.vector_bytes},
        {"EXCHANGE_AT": staging.exchange_at, "EXCHANGE_BYTES": staging.exchange_bytes},
        {"ONLY_IF": -1 if task.only_if is None else task.problem.operands + list(task.layouts).index(task.only_if)},
        {"RAGGED_ROWS": task.problem.has_ragged_rows, "LISTED": task.demand.listed},
        {"FLIPPED": bool(config.flipped), "SWAPPED": task.feed.is_swapped, "SCALED": bool(task.problem.scales)},
        {"INTEGER_SUMS": any(pair.a.dtype == torch.int8 for pair in task.problem.pairs)},
        {"COPYING_WARPS": 2 * task.demand.copies, "PRODUCER_REGISTERS": task.demand.producer_registers},
        {"WATCHDOG": os.environ.get("GEMMSMITH_WATCHDOG") == "1"},
    ]


def _product_constants(task: Task, config: Config, staging: Staging, workspace: int) -> list[dict[str, int]]:
    (a_box, b_box), ragged = boxes(config, task.demand), task.problem.ragged
    widths = wgmma_widths(config, task.demand)
    return [
        {"BLOCK_K": config.block_k, "PAIRS": len(task.problem.pairs), "A_BOX": a_box, "B_BOX": b_box},
        {"A_K_MAJOR": task.operands.a.k_major, "B_K_MAJOR": task.operands.b.k_major, "GATHERS": task.demand.gathers},
        {"A_ITEMSIZE": task.operands.a.itemsize, "PANELS": config.line_bytes[0] // 128},
        {"LEAST_N": widths[0], "WGMMA_N": widths[-1], "WIDTH_STEP": widths.step},
        {"TRANSPOSED_AT": staging.transposed_at},
        {"JOINED": task.problem.second_half is not None},
        *(_scale_constants(task, config) if task.feed.kind != "plain" else ()),
        {"STAGES": config.stages, "STAGE_BYTES": config.stage_bytes, "BARRIERS_AT": staging.barriers_at},
        {"STAGGER": config.stagger, "WORKSPACE": workspace},
        {"SPLIT": config.split_k > 1, "RAGGED_DEPTH": task.demand.ragged == "depth"},
        {"WIDE_OFFSETS": ragged is not None and ragged.dtype == torch.int64},
        {"FEW_ROWS": FEW_ROWS, "TICKET_AT": staging.queue_at, "QUEUE_AT": staging.queue_at + TICKET_BYTES},
    ]


def _scale_constants(task: Task, config: Config) -> list[dict[str, int]]:
    problem, (operands, first, _) = task.problem, config.stage_parts
    start = problem.operands - len(problem.scales)
    places = {"FIRST_SCALES": min(start, problem.operands - 1), "SECOND_SCALES": problem.operands - 1}
    return [
        {"SCALE_TERMS": task.feed.scale_terms, "SCALE_RUN": scale_run(config, task.demand)},
        places | {"FIRST_SCALES_AT": operands, "SECOND_SCALES_AT": operands + first},
    ]


def _scale_shapes(task: Task) -> Iterator[int]:
    """The fields of two `ScaleShape`, or of none."""
    problem, layouts = task.problem, iter(task.problem.scales)
    for place, is_there in enumerate(task.feed.scale_bytes if problem.scales else ()):
        side = int(task.feed.is_swapped or place)
        sharing, terms = problem.codings[side].block or (1, 1)
        lines = problem.n if side else task.operands.a.size
        yield from (*divisor(sharing), -(-lines // sharing), -(-task.operands.a.k // terms))
        yield from next(layouts).strides if is_there else (0, 0, 0)


def _shape(task: Task, config: Config, dealt: Schedule) -> tuple[int, ...]:
    problem, operands = task.problem, task.operands
    down, across = clusters(config, task)
    strides = [stride for side in operands.sides for stride in side.batch_strides[::-1]]
    batched = sum(bool(stride) << bit for bit, stride in enumerate(strides))
    depths = depth(config, task), depth(config, task, 1)
    band, run = band_height(config, task), operands.b.size // operands.columns.parts if problem.pairs else 0
    run = 0 if problem.second_half else run  # each half counts its own columns
    ragged = (
        (problem.ragged.groups, operands.a.k, operands.a.itemsize * operands.a.pitch * task.demand.gathers)
        if problem.ragged
        else (0, 0, 0)
    )
    order = map(divisor, (down * across, band * across, band, down % band or band, operands.batch[1]))
    shares = (*divisor(dealt.splits), *divmod(dealt.divided, dealt.splits), dealt.helpers)
    return (
        *_scale_shapes(task),
        *(problem.m, *depths, run, down, across),
        *itertools.chain(*order),
        *(batched, dealt.read_once, dealt.jobs, dealt.unsplit, *shares, dealt.prefetched, *ragged),
        config.block_n,
    )


def divisor(value: int) -> tuple[int, int, int]:
    """The fields of a `Divisor`: a multiplier of 33 bits, less its leading one, and a shift."""
    shift = (value - 1).bit_length()
    return value, (1 << 32 + shift) // value + 1 - (1 << 32), shift


def _operand_maps(task: Task, config: Config) -> list[TensorMap]:
    operands = task.operands
    maps = []
    for tensor, operand in enumerate(operands.sides):
        side = min(tensor, 1) if task.problem.second_half else tensor % 2
        box, sharing = boxes(config, task.demand)[side], (config.cluster_n, config.cluster_m)[side]
        if config.flipped and side:
            box = config.block_n // sharing
        itemsize, line = operand.itemsize, min(config.line_bytes[side], 128) // operand.itemsize
        batch = [
            (size, itemsize * stride) if stride else (1, ALIGNMENT)
            for size, stride in zip(operands.batch[::-1], operand.batch_strides[::-1], strict=True)
        ]
        sizes = (operand.k, operand.size) if operand.k_major else (operand.size, operand.k)
        sides_of_box = (line, box) if operand.k_major else (box, line // sharing)
        if task.demand.ragged == "depth":  # see Loader
            sizes, batch = (
                (operand.size, FAR),
                [(2 * FAR - 1, 2 * operand.pitch), (2 * FAR - 1, 2**64 // FAR - 2 * operand.pitch)],
            )
        strides = (itemsize * operand.pitch, *(stride for _, stride in batch))
        extents = (*sizes, *(size for size, _ in batch))
        maps.append(TensorMap(tensor ^ config.flipped, 0, itemsize, extents, strides, (*sides_of_box, 1, 1)))
        if tensor % 2 and task.problem.has_ragged_rows:
            a = maps[-2] = replace(maps[-2], is_used=not task.demand.gathers)
            maps.append(replace(a, box=(a.box[0], FEW_ROWS, 1, 1)))
        elif tensor % 2:
            a, left = maps[-2], task.problem.m % maps[-2].box[1] * operands.a.k_major
            maps[-2] = replace(a, is_used=not left or task.problem.m > left)
            maps.append(replace(a, box=(a.box[0], left or 1, 1, 1), is_used=left > 0))
    return maps
