"""Writes the kernel that dequantizes one tensor, or several of one format."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from gemmsmith._backends.triton.parameters import STORAGE, Parameters, Pointer
from gemmsmith._backends.triton.source import Source
from gemmsmith._formats import E4M3, E8M0, ELEMENTS, Format
from gemmsmith._quantized import emit
from gemmsmith._quantized.emit import Stack
from gemmsmith._quantized.parts import RUN
from gemmsmith._target import Target


class Widening(NamedTuple):
    """One tensor. The kernel takes the `stacks` of each in turn."""

    shape: tuple[int, int, int]
    stacks: dict[str, Stack]  # its parts, and then "values". 4-bit codes are int32 words.


def write(format: Format, woven: bool, jobs: Sequence[Widening], target: Target) -> Source:
    """All jobs have the same parts, of the same dtypes. A program first finds out which job is its own."""
    work = sum(math.prod(job.shape) for job in jobs) * math.ceil(len(jobs) / 2)  # each program looks at every job
    tile = emit.SMALL_TILE if work <= emit.SMALL_ELEMENTS else emit.TILE
    rows, columns = emit.ONE_ROW if all(job.shape[1] == 1 for job in jobs) else tile
    parameters, names = Parameters(), list(jobs[0].stacks)
    across = [-(-job.shape[2] // columns) for job in jobs]
    tiles = [-(-job.shape[1] // rows) * count for job, count in zip(jobs, across, strict=True)]
    starts = list(itertools.accumulate((job.shape[0] * n for job, n in zip(jobs, tiles, strict=True)), initial=0))
    body = ["program = tl.program_id(0)"]
    body += [f"from{at} = program >= {parameters.integer(f'start{at}', starts[at])}" for at in range(1, len(jobs))]

    def chosen(name: str, choices: Sequence[str]) -> str:
        body.append(f"{name} = {choices[0]}")
        body.extend(f"{name} = tl.where(from{at}, {one}, {name})" for at, one in enumerate(choices) if at)
        return name

    def integer(name: str, values: Sequence[int], *multiples: int) -> str:
        # One promise for all, so that fewer kernels serve.
        common = [multiple for multiple in multiples if math.gcd(*values) % multiple == 0]
        wide = max(values) > emit.LONGEST
        return chosen(name, [parameters.integer(f"{name}_{at}", n, *common, wide=wide) for at, n in enumerate(values)])

    def address(name: str, row: str, column: str) -> str:
        stacks, is_vector = [job.stacks[name] for job in jobs], name in ("codes", "values")
        aligned = 0 if is_vector and not any(stack.misalignment for stack in stacks) else None
        pointers = [Pointer(at * len(names) + names.index(name), stack.dtype) for at, stack in enumerate(stacks)]
        terms = [
            chosen(f"{name}_at", [parameters.pointer(f"{name}_{at}", p, aligned) for at, p in enumerate(pointers)])
        ]
        for axis, index in enumerate(("matrix", row, column)):
            values = [stack.strides[axis] for stack in stacks]
            step = str(values[0])
            if set(values) not in ({0}, {1}):
                step = integer(f"{name}_stride{axis}", values, *((16, 8, 4) if is_vector else ()))
            terms.append(f"({index}).to(tl.int64) * {step}")
        return " + ".join(terms)

    integer("height", [job.shape[1] for job in jobs])
    integer("depth", [job.shape[2] for job in jobs], RUN, 16, 8)
    body += [
        f"program -= tl.where(from{at}, start{at}{f' - start{at - 1}' * (at > 1)}, 0)" for at in range(1, len(jobs))
    ]
    integer("tiles", tiles)
    # Columns that surely share a scale are one *stretch*.
    tall, wide = format.block
    stretch = columns if wide == -1 else math.gcd(wide, columns)
    shape = rows, columns // stretch, stretch
    body += [
        f"matrix, tile, tiles_across = program // tiles, program % tiles, (depth + {columns - 1}) // {columns}",
        f"row = (tile // tiles_across * {rows} + tl.arange(0, {rows}))[:, None]",
        f"first = tile % tiles_across * {columns}",
        f"column = (first + tl.arange(0, {columns}))[None, :]",
        "inside = (row < height) & (column < depth)",
        f"stretch = (first + tl.arange(0, {columns // stretch}) * {stretch})[None, :]",
        "has_stretch = (row < height) & (stretch < depth)",
    ]
    if format.bits == 8:
        body.append(f"code = tl.load({address('codes', 'row', 'column')}, inside, 0)")
    else:
        body.append(f"word = (tile % tiles_across * {columns // 8} + tl.arange(0, {columns // 8}))[None, :]")
        has_word = f"(row < height) & (word < (depth + {RUN - 1}) // {RUN} * {RUN // 8})"
        words = f"tl.load({address('codes', 'row', 'word')}, {has_word}, 0)"
        body.append(f"code = nibbles({words}, {rows}, {columns // RUN}, {woven})")

    def of_block(name: str) -> str:
        indices = (
            f"{at} * 0" if n == -1 else f"{at} // {min(n, emit.LONGEST)}"
            for at, n in (("row", tall), ("stretch", wide))
        )
        return f"tl.load({address(name, *indices)}, has_stretch, 0)[:, :, None]"

    decoders = {E4M3: "from_e4m3({})", E8M0: 'code_value({}, "e8m0", tl.float32)'}
    scale = decoders.get(format.scale_dtype or torch.float32, "{}.to(tl.float32)").format(of_block("scales"))
    value = f'tl.reshape(from_code(code, "{format.element}"), {shape})'
    zero = f"{of_block('zero_points')}.to(tl.float32)" if "zero_points" in names else ""
    if middle := zero if format.zero_point == "int" else ELEMENTS[format.element].middle:
        value = f"({value} - {middle})"
    body.append(f"value = {value} * {scale}" + f" + {zero}" * (format.zero_point == "float"))
    body.append(f"value = tl.reshape(value, ({rows}, {columns}))")
    if "outer" in names:
        body.append(f"value *= tl.load({address('outer', 'row', 'row * 0')}, row < height, 0)")
    if "order" in names:
        body.append(f"column = tl.load({address('order', 'column * 0', 'column')}, column < depth, 0)")
    stored = f"value.to(tl.{STORAGE[jobs[0].stacks['values'].dtype].name})"
    body.append(f"tl.store({address('values', 'row', 'column')}, {stored}, inside)")
    return emit.source("widen", {}, parameters, body, starts[-1], rows * columns, target)
