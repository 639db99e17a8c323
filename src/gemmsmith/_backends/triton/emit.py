"""Writes a task's kernels: the product, the sum of its shares if it is split, and the finish of its reductions."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, replace

import torch

from gemmsmith._backends import partials
from gemmsmith._backends.triton import decoding, operands
from gemmsmith._backends.triton.addresses import Addresses
from gemmsmith._backends.triton.config import Config, slice_groups, slots, tile_groups, tiles
from gemmsmith._backends.triton.emit_epilogue import SegmentWriter
from gemmsmith._backends.triton.emit_finish import emit_finish
from gemmsmith._backends.triton.parameters import STORAGE, Parameters, Pointer
from gemmsmith._backends.triton.source import Source, assemble, indent
from gemmsmith._backends.triton.task import Task
from gemmsmith._problem import ALIGNMENT, Ragged

SUMMING_ELEMENTS = 512  # in a tile of the kernel that adds shares: few, so that a small product still fills the card
LEAST_BULK_ROWS = 64  # with fewer, describing an output to the copy engine costs the host more than the card gains


def emit(task: Task, config: Config) -> tuple[list[Source], tuple[int, ...]]:
    """The kernels in the order they run, and the bytes of each buffer that passes between them."""
    last = config
    if config.split_k > 1:
        rows = max(task.least_rows, SUMMING_ELEMENTS // config.block_n)
        last = replace(config, block_m=rows, stages=1, warps=config.warps if rows == config.block_m else 4)
    buffers = partials.buffers(task.plan, task.problem, last.block_m, slice_groups(last, task), slots(last, task))
    scratch = [buffer.bytes for buffer in buffers.values()]
    if not task.problem.pairs:
        sources = [_Writer(task, config, buffers).pointwise()]
    elif task.problem.ragged:
        sources = [_Writer(task, config, buffers).grouped(task.problem.ragged)]
    elif config.split_k == 1:
        sources = [_Writer(task, config, buffers).product()]
    else:
        sources = [_Writer(task, config, buffers).share(), _Writer(task, last, buffers).total()]
        scratch.append(config.split_k * task.problem.rows * tiles(config, task)[1] * config.block_n * 4)
    return sources + ([emit_finish(task, buffers)] if task.plan.finals else []), tuple(scratch)


class _Writer:
    def __init__(self, task: Task, config: Config, buffers: dict[int, partials.Buffer]) -> None:
        self.task, self.config, self.buffers, self.parameters = task, config, buffers, Parameters()
        self.contracts = not task.batch_invariant  # which sums are contracted follows the threads' layout
        down, self.across = tiles(config, task)
        self.tiles = task.problem.batches * down * self.across
        # With ragged rows, `m` and `down` are a group's own, and the kernel finds them.
        sizes = {} if task.problem.has_ragged_rows else {"m": task.problem.m, "down": down}
        for name, value in (sizes | {"across": self.across}).items():
            self.parameters.integer(name, value)

    def pointwise(self) -> Source:
        return self.source("gemmsmith_pointwise", [*self.locate("tl.program_id(0)"), *self.epilogue(bulk=False)])

    def product(self) -> Source:
        main, epilogue = self.main_loop("0", "1"), self.epilogue(self.bulk)
        if not self.config.persistent:
            return self.source("gemmsmith_product", [*self.locate(self.task.block), *main, *epilogue])
        count, joined = self.parameters.integer("tiles", self.tiles), not self.task.has_inner_branches
        again = [
            "# Loads run a tile ahead of the epilogue, so it keeps its own count.",
            "finished += tl.num_programs(0)",
        ]
        body = [
            "finished = tl.program_id(0) - tl.num_programs(0)",
            f"for tile in tl.range(tl.program_id(0), {count}, tl.num_programs(0), flatten={joined}):",
            *indent([*self.locate("tile"), *main, *again, *self.locate("finished"), *epilogue]),
        ]
        return self.source("gemmsmith_product", body)

    def grouped(self, ragged: Ragged) -> Source:
        """A persistent block takes its tiles in order, so each search of the offsets goes on from the last."""
        offsets = self.parameters.pointer("offsets", Pointer(2, ragged.dtype), None)
        if ragged.axis == "rows":
            start, body = "passed, begin, before = 0, 0, 0", self.ragged_rows(offsets, ragged.groups)
        else:
            start, body = "passed, begin = 0, 0", self.ragged_depth(offsets)
        if not self.config.persistent:
            return self.source("gemmsmith_product", [start, "tile = tl.program_id(0)", *body])
        loop = (
            f"for tile in range(tl.program_id(0), {self.parameters.integer('tiles', self.tiles)}, tl.num_programs(0)):"
        )
        return self.source("gemmsmith_product", [start, loop, *indent(body)])

    def ragged_rows(self, offsets: str, count: int) -> list[str]:
        groups, rows = self.parameters.integer("groups", count), self.parameters.integer("rows", self.task.problem.m)
        search = f"find_rows({offsets}, {groups}, {rows}, tile // across, passed, begin, before, BLOCK_M)"
        tile = [
            "down = tl.cdiv(m - begin, BLOCK_M)",
            *self.locate("tile - before * across"),
            f"batch, row = tl.where(passed < {groups}, passed, -1), begin + row",
            "# Spare rows take one step past the end of the sum, which is all zeros whatever the operands hold.",
            "skipped = tl.where(batch < 0, tl.cdiv(a_k, BLOCK_K), 0)",
            *self.main_loop("skipped", "skipped + 1"),
            *self.epilogue(self.bulk),
        ]
        return [f"passed, begin, before, m = {search}", f"if begin < {rows}:", *indent(tile)]

    def ragged_depth(self, offsets: str) -> list[str]:
        terms = self.parameters.integer("terms", self.task.problem.pairs[0].k)
        search = [f"begin, a_k = find_terms({offsets}, {terms}, batch, passed, begin)", "passed = batch"]
        return [*self.locate("tile"), *search, *self.main_loop("0", "1", "a_k"), *self.epilogue(self.bulk)]

    def share(self) -> Source:
        body = [*self.locate("tl.program_id(0)"), *self.main_loop("tl.program_id(1)", "tl.num_programs(1)")]
        body += [self.shares("tl.program_id(1)"), "tl.store(pointers, acc, exist)"]
        return self.source("gemmsmith_share", body, self.config.split_k)

    def total(self) -> Source:
        elements = self.task.problem.rows * self.across * self.config.block_n
        stride = self.parameters.integer("share_stride", elements, ALIGNMENT, wide=True)
        splits = self.parameters.integer("splits", self.config.split_k)
        body = [
            *self.locate("tl.program_id(0)"),
            self.shares("0"),
            f"acc = add_shares(pointers, exist, {stride}, {splits})",
        ]
        return self.source("gemmsmith_total", [*body, *self.epilogue(bulk=False)])

    @property
    def accumulator(self) -> torch.dtype:
        return torch.int32 if self.task.dtype == torch.int8 else torch.float32

    @property
    def bulk(self) -> bool:
        """Whether the copy engine stores what it can of a product's tile."""
        if self.task.problem.has_ragged_rows:  # it would store past the group's end
            return False
        if self.task.problem.ragged and self.config.persistent:  # its buffer would leave no room for a second block
            return False
        return self.task.has_copy_engine and self.config.block_m >= LEAST_BULK_ROWS

    def locate(self, tile: str) -> list[str]:
        return [
            f"batch, tile_row, tile_column = locate({tile}, down, across)",
            f"row, group = tile_row * BLOCK_M, tile_column * {tile_groups(self.config, self.task)}",
        ]

    def shares(self, split: str) -> str:
        pointer = Addresses(self.task, self.parameters).scratch(len(self.buffers), self.accumulator)
        start, rows = (
            self.parameters.pointer("shares", pointer),
            self.parameters.integer("all_rows", self.task.problem.rows),
        )
        tile = "batch, m, row, tile_column, across, BLOCK_M, BLOCK_N"
        return f"pointers, exist = shares_of({start}, {split}, {rows}, {tile})"

    def main_loop(self, split: str, splits: str, depth: str | None = None) -> list[str]:
        """`depth` names the number of terms, where the kernel finds it."""
        task, sides = self.task, operands.arrange(self.config, self.task)
        lines = [f"acc = tl.zeros((BLOCK_M, BLOCK_N), tl.{STORAGE[self.accumulator].name})"]
        precision = "tf32" if task.tf32 and task.dtype == torch.float32 else "ieee"
        for a, b in zip(sides[::2], sides[1::2], strict=True):
            lines += [line for side in (a, b) for line in operands.spell(side, self.config, task, self.parameters)]
            if task.path != "plain":
                return lines + decoding.multiply(a, b, f"{split}, {splits}", self.config, task, self.parameters)
            in_vectors = any(side.way == "pointers" and side.layout.strides[-1] == 1 for side in (a, b))
            vector = ALIGNMENT // task.dtype.itemsize if in_vectors else 1
            k = depth or self.parameters.integer(f"{a.name}_k", a.k, vector)
            ways = f'"{a.way}", "{b.way}", "{precision}"'
            lines.append(f"acc = multiply(acc, {a.name}_tile, {b.name}_tile, {k}, {split}, {splits}, BLOCK_K, {ways})")
        return lines

    def epilogue(self, bulk: bool) -> list[str]:
        task, slices, columns = self.task, self.config.slices, self.task.plan.columns
        lines, body = [], [f"start = group + turn * {slots(self.config, task)}"]
        if task.problem.pairs:
            if operands.comes_in_runs(self.config, task):
                lines.append(f"acc = gather_parts(acc, {columns.run}, {columns.parts})")
            strips = slices * task.strips
            body += [f"part{part} = strip(acc, {part * slices} + turn, {strips})" for part in range(columns.parts)]
        for segment in task.plan.segments:
            writer = SegmentWriter(task, self.config, segment, self.buffers, self.parameters, bulk)
            body += writer.write()
            self.contracts &= writer.statements.contracts
        return [*lines, f"for turn in tl.static_range({slices}):", *indent(body)]

    def source(self, name: str, body: Sequence[str], splits: int = 1) -> Source:
        config = self.config
        constants = {"BLOCK_M": config.block_m, "BLOCK_N": config.block_n}
        constants |= {"BLOCK_K": config.block_k} if name in ("gemmsmith_product", "gemmsmith_share") else {}
        texts = assemble(name, constants, self.parameters, body, self.task.target)
        parameters, shown = tuple(self.parameters.listed.values()), {} if name == "gemmsmith_total" else asdict(config)
        grid = self.tiles, splits
        return Source(name, *texts, parameters, shown, grid, config.warps, config.stages, self.contracts, tuple(body))
