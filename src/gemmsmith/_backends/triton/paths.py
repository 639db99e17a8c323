"""Which operands of codes the kernels read as they are, and how."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import torch

from gemmsmith._formats import E4M3, E5M2, E8M0, SCALE_DTYPES
from gemmsmith._ir import HALF_DTYPES
from gemmsmith._problem import UNCODED, Layout, NoDirectPath, Problem
from gemmsmith._target import Target

Path = Literal["plain", "fp8", "weight-only"]
NAMES = {torch.int8: "int8", E4M3: "e4m3", E5M2: "e5m2", E8M0: "e8m0"}
PROMOTED_TERMS = 128  # the most of fp8 that the tensor cores sum before fp32 takes over
LEAST_DEEP = 16  # terms of a weight that share a scale
WHOLE_ROW = 2**30  # stands for any block that K ends in, so that one kernel serves them all
WORD = torch.int32  # 4-bit codes are loaded as these


@dataclass(frozen=True)
class Scales:
    """One operand's. Its zero points follow its scales among the kernel's tensors."""

    place: int
    layouts: tuple[Layout, ...]  # of the scales, and of the zero points if there are any
    lines: int  # that share one
    terms: int

    @property
    def dtype(self) -> torch.dtype:
        return self.layouts[0].dtype

    @property
    def zero_points(self) -> Literal["none", "int", "float"]:
        return "none" if len(self.layouts) == 1 else "float" if self.layouts[1].dtype.is_floating_point else "int"


def scales_of(problem: Problem, side: int) -> Scales | None:
    """Of `a`, which is side 0, or of `b`."""
    coding, first = problem.codings[side], side * problem.codings[0].tensors
    if coding.block is None:
        return None
    lines, terms = coding.block
    place, layouts = problem.operands - len(problem.scales) + first, problem.scales[first : first + coding.tensors]
    return Scales(place, layouts, lines, WHOLE_ROW if problem.pairs[0].k <= min(terms, WHOLE_ROW) else terms)


def path_of(problem: Problem, target: Target) -> Path:
    """Raises `NoDirectPath` where there is none."""
    if not problem.pairs:
        return "plain"
    a, b = problem.pairs[0].a.dtype, problem.pairs[0].b.dtype
    if a == b and a not in (E4M3, E5M2) and problem.codings == UNCODED:
        return "plain"
    is_fp8 = {a, b} <= {E4M3, E5M2}
    if why := _shape_obstacle(problem) or (_fp8_obstacle(problem, target) if is_fp8 else _weight_obstacle(problem)):
        raise NoDirectPath(f"the Triton kernels cannot read these codes as they are: {why}.")
    return "fp8" if is_fp8 else "weight-only"


def _shape_obstacle(problem: Problem) -> str | None:
    if len(problem.pairs) > 1 or (problem.ragged and not problem.has_ragged_rows):
        return "they take codes neither in a sum of two products nor in groups along K"
    if problem.batch and problem.scales:
        return "they take no batch of products with blocks of scales"
    if any(coding.has_zero_points and not coding.block for coding in problem.codings):
        return "they take zero points only beside scales"
    return None


def _fp8_obstacle(problem: Problem, target: Target) -> str | None:
    if (target.capability or (0, 0)) < (8, 9):  # an MI300X's own fp8 has another bias, and NaN in place of -0
        return f"they multiply e4m3 and e5m2 on NVIDIA cards of compute capability 8.9 and up, not on {target.name}"
    for scales in filter(None, (scales_of(problem, 0), scales_of(problem, 1))):
        if scales.terms % PROMOTED_TERMS or scales.dtype != torch.float32 or scales.zero_points != "none":
            return f"fp8 meets fp8 only with float32 scales, for blocks a multiple of {PROMOTED_TERMS} terms deep"
    return None


def _weight_obstacle(problem: Problem) -> str | None:
    (pair,), (left, right), scales = problem.pairs, problem.codings, scales_of(problem, 1)
    if pair.a.dtype not in HALF_DTYPES or left != UNCODED[0]:
        return "a weight is decoded only beside plain bfloat16 or float16 activations"
    if pair.b.dtype not in ((torch.uint8,) if right.packed else (torch.int8, E4M3, E5M2)):
        return f"a weight of {pair.b.dtype} is not one that they decode"
    *strides, along_k = pair.b.strides
    if right.packed and (along_k != 1 or any(n % WORD.itemsize for n in (*strides, pair.b.misalignment))):
        return f"rows of 4-bit codes must be dense, and start on multiples of {WORD.itemsize} bytes"
    if scales and (scales.terms % LEAST_DEEP or scales.dtype not in SCALE_DTYPES):
        return f"a weight takes floating-point scales, for blocks a multiple of {LEAST_DEEP} terms deep"
    return None
