"""All that the kernels must do, before any tile is chosen."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import torch

from gemmsmith._backends.triton.paths import NAMES, Path, path_of
from gemmsmith._epilogue import scalar
from gemmsmith._epilogue.elements import Load
from gemmsmith._epilogue.index import dot
from gemmsmith._epilogue.plan import Plan
from gemmsmith._epilogue.reductions import Fold, folds
from gemmsmith._epilogue.segments import loads
from gemmsmith._problem import Layout, Problem
from gemmsmith._target import Target


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


@dataclass(frozen=True)
class Task:
    target: Target
    problem: Problem
    plan: Plan
    layouts: Mapping[int, Layout]  # of each node that is loaded or stored
    fast_math: bool
    batch_invariant: bool
    tf32: bool  # fp32 operands may be cut to TF32
    writes_out: bool  # outputs are the caller's tensors, which may be captures too
    listed: bool = False  # it is a member of a list

    @property
    def block(self) -> str:
        """How a kernel spells the number of its block. A member counts from its own first."""
        return "block" if self.listed else "tl.program_id(0)"

    @property
    def dtype(self) -> torch.dtype:
        """Of the operands, or of `a` where `b` holds codes."""
        return self.problem.pairs[0].a.dtype

    @property
    def k(self) -> int:
        """Of the first product."""
        return self.problem.pairs[0].k

    @cached_property
    def path(self) -> Path:
        return path_of(self.problem, self.target)

    @property
    def element(self) -> str:
        """The name of `b`'s codes."""
        return self.problem.codings[1].packed or NAMES[self.problem.pairs[0].b.dtype]

    @property
    def is_promoted(self) -> bool:
        """Whether each step's product is added to `acc` outside the tensor cores. Scales are applied there."""
        return self.path == "fp8" and (bool(self.problem.scales) or not self.fast_math)

    def stage_bytes(self, block_m: int, block_n: int, block_k: int) -> int:
        """Of one step's operands."""
        bits = 4 if self.problem.codings[1].packed else 8 * self.problem.pairs[0].b.dtype.itemsize
        return (block_m * self.dtype.itemsize + block_n * bits // 8) * block_k

    @property
    def on_tensor_cores(self) -> bool:
        return self.dtype != torch.float32 or self.tf32

    @property
    def has_copy_engine(self) -> bool:
        """A list's blocks select their arguments, and a descriptor cannot be selected."""
        return (self.target.capability or (0, 0)) >= (9, 0) and self.on_tensor_cores and not self.listed

    @property
    def batch(self) -> tuple[int, ...]:
        """The operands' axes before their last two. With ragged rows, a tile's `batch` is its group of rows, or -1."""
        ragged = self.problem.ragged
        return (ragged.groups,) if ragged else self.problem.batch

    def is_tiles_group(self, load: Load) -> bool:
        return self.problem.has_ragged_rows and load.is_own_group(self.problem.rows)

    def differs_by_row(self, load: Load) -> bool:
        """Within a tile."""
        return any(one.address.along("row") and not self.is_tiles_group(one) for one in (load, *load.id_loads()))

    @cached_property
    def groups(self) -> int:
        """Up to the last that anything is computed from."""
        return max(segment.first + segment.count for segment in self.plan.segments)

    @cached_property
    def has_inner_branches(self) -> bool:
        """Whether a tile takes more than one loop and straight code. Triton cannot then overlap it with the next."""
        partial = any(segment.count < self.groups for segment in self.plan.segments)
        read = loads(value for segment in self.plan.segments for value in segment.values)
        searches = self.problem.ragged is not None or any(one.groups for x in read for one in (x, *x.id_loads()))
        return partial or searches or self.is_uneven or len(self.problem.pairs) > 1

    @property
    def strips(self) -> int:
        """A tile has a strip of columns for each part, and spare ones up to a power of two."""
        return power_of_two(self.plan.columns.parts)

    @cached_property
    def folds(self) -> list[Fold]:
        values = folds(value for segment in self.plan.segments for value in segment.values)
        return [value.source for value in values if isinstance(value.source, Fold)]

    @cached_property
    def joined_groups(self) -> int:
        """Every slice of a tile starts at a multiple of this, so as to cut through no reduction."""
        return math.lcm(16, *(fold.groups for fold in self.folds if not fold.ends_at))

    @property
    def is_uneven(self) -> bool:
        return self.joined_groups != power_of_two(self.joined_groups)

    @cached_property
    def least_slots(self) -> int:
        """The narrowest slice that holds every reduction whole."""
        end = max([1, *(fold.ends_at for fold in self.folds)])
        return power_of_two(math.ceil(end / self.joined_groups) * self.joined_groups)

    @cached_property
    def least_rows(self) -> int:
        return power_of_two(max([1, *(fold.rows for fold in self.folds)]))

    @cached_property
    def read_bytes(self) -> int:
        """For one row and group, from captures that differ along both."""
        each = (
            sum(
                load.dtype.itemsize
                for load in loads(segment.values)
                if load.node is not None and load.address.along("column") and self.differs_by_row(load)
            )
            for segment in self.plan.segments
        )
        return max(each)

    @cached_property
    def written_bytes(self) -> int:
        """For one row and group."""
        return max(
            sum(self.layouts[piece.node].dtype.itemsize for piece in segment.pieces if piece.grain == (1, 1))
            for segment in self.plan.segments
        )

    @cached_property
    def instructions(self) -> float:
        """For one row and group."""
        return max(scalar.cost(segment.values)[0] + 3 * len(segment.spreads) for segment in self.plan.segments)

    @cached_property
    def in_place(self) -> set[tuple[int, int]]:
        """The stored nodes and input slots that may be one tensor: each element is read by the block that stores it."""
        plan = self.plan
        if plan.head or not self.writes_out:
            return set()
        late = {one.node for load in loads(piece.value for piece in plan.finals) for one in (load, *load.id_loads())}
        pairs = {(node, i) for node in plan.stored for i in plan.loaded if i not in late}
        for segment in plan.segments:
            whole = [piece for piece in segment.pieces if piece.grain == (1, 1)]
            written = {(piece.node, dot(piece.position, self.layouts[piece.node].strides)) for piece in whole}
            for load in loads(segment.values):
                place = load.address, load.dtype.itemsize
                safe = {n for n, at in written if (at, self.layouts[n].dtype.itemsize) == place}
                pairs -= {(node, load.node) for node in plan.stored if load.lookup or load.groups or node not in safe}
                pairs -= {(node, ids.node) for node in plan.stored for ids in load.id_loads()}
        return {(node, plan.program.nodes[i].args[0]) for node, i in pairs}
