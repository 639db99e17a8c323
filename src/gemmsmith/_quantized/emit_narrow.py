"""Writes the kernel that quantizes, and the one before it that measures where a scale spans a whole matrix."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import torch

from gemmsmith._backends.triton.parameters import STORAGE, Parameters, Pointer
from gemmsmith._backends.triton.source import Source, indent
from gemmsmith._formats import E4M3, E8M0, ELEMENTS, Format, block_shape, has_outer_scale
from gemmsmith._ir import Number
from gemmsmith._quantized import emit
from gemmsmith._quantized.definition import LARGEST_E4M3, LEAST_OUTER, LEAST_SCALE
from gemmsmith._quantized.emit import Stack, power_of_two
from gemmsmith._quantized.parts import RUN
from gemmsmith._target import Target

IN_REGISTERS = 32768  # the most elements of a tile
MOST_SHARES = 512  # partial results for one matrix. Every tile of it reads them all.
_INFINITY = 'float("inf")'


class Axis(NamedTuple):
    """A tile holds `blocks` blocks of `size`. If the one block of the axis is `cut` into tiles, `size` is a tile's."""

    blocks: int
    size: int
    cut: bool = False

    @property
    def padded(self) -> int:
        return power_of_two(self.size)

    @property
    def held(self) -> int:
        return self.blocks * self.padded

    def tiles(self, length: int) -> int:
        return -(-length // (self.blocks * self.size))


@dataclass(frozen=True)
class Narrowing:
    """The kernels' tensors are those of `stacks`, in order, and then the scratch memory."""

    format: Format
    shape: tuple[int, int, int]
    stacks: dict[str, Stack]  # x, given_scale, given_zero, codes, scales, zero_points, outer: those that there are
    number: bool  # the scale is given as a number
    target: Target

    @property
    def is_given(self) -> bool:
        return self.number or "given_scale" in self.stacks

    @property
    def is_fixed(self) -> bool:
        """Whether the blocks' own scales are given."""
        return self.is_given and not has_outer_scale(self.format)

    @property
    def needs_blocks(self) -> bool:
        """Codes that cannot say NaN leave it to the scale, so that even a given one depends on the whole block."""
        return not (self.is_fixed and ELEMENTS[self.format.element].dtype.is_floating_point)


def tiling(job: Narrowing) -> tuple[Axis, Axis] | None:
    """None for the rare blocks that no kernel takes."""
    format, (_, height, depth) = job.format, job.shape
    sizes = block_shape(format, job.shape)
    wanted = emit.ONE_ROW if height == 1 else emit.TILE
    # A block as long as its axis is a power of two to the kernel, so that few kernels serve all lengths.
    whole = [size >= length for size, length in zip(sizes, (height, depth), strict=True)]
    rows, columns = (power_of_two(size) if is_whole else size for size, is_whole in zip(sizes, whole, strict=True))
    if max(height, depth) > emit.LONGEST or (format.bits == 4 and columns % RUN and RUN % columns):
        return None
    width = wanted[1] if rows <= wanted[0] else wanted[1] // 2  # tall blocks make large enough tiles
    across = Axis(max(1, width // power_of_two(columns)), columns)
    if whole[1]:
        across = Axis(1, max(columns, RUN))
    down = Axis(1 if height == 1 else max(1, wanted[0] * wanted[1] // across.held // power_of_two(rows)), rows)
    fits = down.held * across.held <= IN_REGISTERS
    if fits and (job.needs_blocks or not any(whole)):
        return down, across
    if job.needs_blocks and (not all(whole) or has_outer_scale(format)):
        return None
    across = Axis(1, wanted[1], True) if whole[1] else across
    down = Axis(1, wanted[0], True) if whole[0] else Axis(max(1, wanted[0] // power_of_two(rows)), rows)
    return (down, across) if down.held * across.held <= IN_REGISTERS else None


def write(job: Narrowing, down: Axis, across: Axis) -> tuple[list[Source], int]:
    """The kernels, and how many floats of scratch memory they need."""
    matrices, height, depth = job.shape
    if has_outer_scale(job.format) and not job.is_given:
        measured = ["finite"]
    else:
        measured = _statistics(job) if job.needs_blocks and (down.cut or across.cut) else []
    if not measured:
        return [_Writer(job, down, across).quantize([], 0)], 0
    first = [Axis(1, size) for size in (emit.ONE_ROW if height == 1 else emit.TILE)]
    tiles = first[0].tiles(height) * first[1].tiles(depth)
    shares = min(tiles, MOST_SHARES, max(1, 4 * job.target.multiprocessors // matrices))
    sources = [_Writer(job, *first).measure(measured, shares), _Writer(job, down, across).quantize(measured, shares)]
    return sources, matrices * shares * len(measured)


def _statistics(job: Narrowing) -> list[str]:
    return ["peak"] if job.is_fixed or job.format.zero_point == "none" else ["high", "low"]


def _term(statistic: str, format: Format) -> str:
    """What an element adds. Those outside the matrix are loaded as zeros, which only a float zero point would feel."""
    if statistic == "peak":
        return "tl.abs(x)"
    if statistic == "finite":
        return f"tl.where(tl.abs(x) < {_INFINITY}, tl.abs(x), 0.0)"
    return f"tl.where(tl.reshape(inside, SHAPE), x, {_neutral(statistic)})" if format.zero_point == "float" else "x"


def _neutral(statistic: str) -> str:
    return _INFINITY if statistic == "low" else f"-{_INFINITY}"


def _fold(statistic: str) -> str:
    return "lowest" if statistic == "low" else "highest"


class _Writer:
    def __init__(self, job: Narrowing, down: Axis, across: Axis) -> None:
        self.job, self.down, self.across, self.parameters = job, down, across, Parameters()
        _, height, depth = job.shape
        self.height = self.parameters.integer("height", height)
        self.depth = self.parameters.integer("depth", depth, 16, 8, 4)
        self.tiles_across = self.parameters.integer("tiles_across", across.tiles(depth))
        self.tiles = self.parameters.integer("tiles", down.tiles(height) * across.tiles(depth))

    def source(self, name: str, body: list[str], programs: int) -> Source:
        down, across = self.down, self.across
        constants = {"SHAPE": (down.blocks, down.padded, across.blocks, across.padded)}
        return emit.source(name, constants, self.parameters, body, programs, down.held * across.held, self.job.target)

    def address(self, name: str, row: str, column: str, words: bool = False) -> str:
        stack, is_vector = self.job.stacks[name], name in ("x", "codes")
        pointer = Pointer(list(self.job.stacks).index(name), torch.int32 if words else stack.dtype)
        terms = [self.parameters.pointer(f"{name}_at", pointer, stack.misalignment if is_vector else None)]
        strides = [stride // 4 for stride in stack.strides[:2]] + [1] if words else stack.strides
        for axis, (index, value) in enumerate(zip(("matrix", row, column), strides, strict=True)):
            stride = emit.stride(self.parameters, f"{name}_stride{axis}", value, is_vector)
            terms.append(f"{index}.to(tl.int64) * {stride}")
        return " + ".join(terms)

    def load(self, by_runs: bool = False) -> list[str]:
        """`by_runs` gives each thread whole runs, which it can weave with no shuffle, and so fewer blocks to scale."""
        down, across = self.down, self.across
        lines = [
            f"down, across = tile // {self.tiles_across}, tile % {self.tiles_across}",
            f"row = spaced(down, {down.blocks}, {down.size}, {down.padded})[:, None]",
            f"column = spaced(across, {across.blocks}, {across.size}, {across.padded})[None, :]",
            f"inside = (row < {self.height}) & (column < {self.depth})",
        ]
        if not by_runs:
            return [
                *lines,
                f"x = tl.reshape(tl.load({self.address('x', 'row', 'column')}, inside, 0.0).to(tl.float32), SHAPE)",
            ]
        lines.append(f"eight = across * {across.held} + quarters({across.held // RUN})")
        for j in range(4):
            row, column = "row[:, :, None]", f"(eight + {8 * j})"
            inside = f"({row} < {self.height}) & ({column} < {self.depth})"
            lines.append(f"x{j} = tl.load({self.address('x', row, column)}, {inside}, 0.0).to(tl.float32)")
        return [*lines, "x = tl.reshape(whole_runs(x0, x1, x2, x3), SHAPE)"]

    def scratch(self) -> str:
        return self.parameters.pointer("shares_at", Pointer(len(self.job.stacks), torch.float32))

    def measure(self, measured: list[str], shares: int) -> Source:
        count, format = self.parameters.integer("shares", shares), self.job.format
        loop = [f"{s} = {'smaller' if s == 'low' else 'larger'}({s}, {_term(s, format)})" for s in measured]
        body = [
            f"matrix, share = tl.program_id(0) // {count}, tl.program_id(0) % {count}",
            *(f"{statistic} = tl.full(SHAPE, {_neutral(statistic)}, tl.float32)" for statistic in measured),
            f"for tile in range(share, {self.tiles}, {count}):",
            *indent([*self.load(), *loop]),
            f"mine = {self.scratch()} + matrix.to(tl.int64) * {count} * {len(measured)} + share",
            "mine += tl.zeros((1, 1, 1, 1), tl.int32)",
            *(f"tl.store(mine + {at} * {count}, {_fold(s)}({s}))" for at, s in enumerate(measured)),
        ]
        return self.source("measure", body, self.job.shape[0] * shares)

    def quantize(self, measured: list[str], shares: int) -> Source:
        job, down, across = self.job, self.down, self.across
        body = [f"matrix, tile = tl.program_id(0) // {self.tiles}, tl.program_id(0) % {self.tiles}"]
        body += self.load(by_runs=job.format.bits == 4 and across.size == across.padded)
        for name, axis, length, spread in (
            ("down", down, self.height, ":, None, None, None"),
            ("across", across, self.depth, "None, None, :, None"),
        ):
            first = "0" if axis.cut else f"{name} * {axis.blocks}"
            body += [
                f"block_{name} = ({first} + tl.arange(0, {axis.blocks}))[{spread}]",
                f"has_{name} = block_{name} * {axis.size} < {length}",
            ]
        owns = "".join(f" & ({name} == 0)" for name, axis in (("down", down), ("across", across)) if axis.cut)
        body += ["has_block = has_down & has_across", f"owns_block = has_block{owns}"]
        if measured:
            count = self.parameters.integer("shares", shares)
            body += [
                f"share = tl.arange(0, {MOST_SHARES})[None, None, None, :]",
                f"theirs = {self.scratch()} + matrix.to(tl.int64) * {count} * {len(measured)} + share",
            ]
            for at, s in enumerate(measured):
                shared = f"tl.load(theirs + {at} * {count}, share < {count}, {_neutral(s)})"
                body.append(f"{s} = one({_fold(s)}({shared})) + tl.zeros(has_block.shape, tl.float32)")
        unmeasured = [s for s in _statistics(job) if s not in measured and job.needs_blocks]
        body += [f"{s} = {_fold(s)}({_term(s, job.format)})" for s in unmeasured]
        body += [*self.wanted(), *self.scales(), *self.codes()]
        matrices, height, depth = job.shape
        return self.source("quantize", body, matrices * down.tiles(height) * across.tiles(depth))

    def of_block(self, name: str) -> str:
        return self.address(name, "block_down", "block_across")

    def wanted(self) -> list[str]:
        """The scale that each block would like, and the outer one."""
        job, element = self.job, ELEMENTS[self.job.format.element]
        lines, ones = [], "tl.full(has_block.shape, 1.0, tl.float32)"

        def divided(value: str, number: float) -> str:
            return f"rounded_divide({value}, {ones} * {number})"

        given = ""
        if job.number:
            given = f"{self.parameters.number(Number(0, float))} * {ones}"
        elif job.is_given:
            given = f"tl.load({self.of_block('given_scale')}, has_block, 1.0).to(tl.float32)"
        if has_outer_scale(job.format):
            outer = given or divided("finite", element.peak * LARGEST_E4M3)
            first = "(block_across == 0)" + " & (block_down == 0)" * (job.stacks["outer"].strides[1] == 0)
            lines += [
                f"outer = larger(valid({outer}), real({LEAST_OUTER}))",
                f"tl.store({self.of_block('outer')}, outer, has_block & {first})",
            ]
        if job.is_fixed:
            return [f"wanted = {given}"]
        if job.format.zero_point == "none":
            return [*lines, f"wanted = {divided('peak', element.peak)}"]
        if job.format.zero_point == "int":
            lines.append("low, high = smaller(low, real(0.0)), larger(high, real(0.0))")
        return [*lines, f"wanted = {divided('high * 0.5 - low * 0.5', (2**element.bits - 1) / 2)}"]

    def scales(self) -> list[str]:
        """Stores the scales and zero points, and leaves `scaled` and `zero`."""
        job, format, element = self.job, self.job.format, ELEMENTS[self.job.format.element]
        dtype = job.stacks["scales"].dtype

        def rounded(wanted: str) -> str:
            if dtype in (E4M3, torch.uint8):
                return f"e4m3_scale({wanted}, outer)" if dtype == E4M3 else f"e8m0_scale({wanted})"
            return f"float_scale({wanted}, {LEAST_SCALE[dtype]}, tl.{STORAGE[dtype].name})"

        lines = [f"scale = {rounded('wanted')}", f"step = {'from_e4m3(scale) * outer' if dtype == E4M3 else 'scale'}"]
        if job.is_fixed and job.needs_blocks:
            lines.append("scale = " + rounded(f'tl.where(peak < {_INFINITY}, wanted, float("nan"))'))
        lines.append(f"tl.store({self.of_block('scales')}, scale.to(tl.{STORAGE[dtype].name}), owns_block)")
        if format.zero_point != "none":
            assert element.codes is not None
            low, high = element.codes
            if job.is_fixed:
                zero = f"tl.load({self.of_block('given_zero')}, has_block, 0)"
            elif format.zero_point == "float":
                zero = f"(low + step * {2.0 ** (element.bits - 1)})"
            else:
                zero = f"(whole(rounded_divide(low * -1.0, step), {low}.0, {low}, {high}) - 12582912.0)"
            lines += [
                f"zero = {zero}.to(tl.{STORAGE[job.stacks['zero_points'].dtype].name})",
                f"tl.store({self.of_block('zero_points')}, zero, owns_block)",
            ]
        x = "x - zero.to(tl.float32)" if format.zero_point == "float" else "x"
        is_bounded = not job.is_given and format.zero_point != "float"
        scaled = "over_e8m0(x, step)" if format.scale_dtype == E8M0 else f"over({x}, step, {is_bounded})"
        return [*lines, f"scaled = {scaled}"]

    def codes(self) -> list[str]:
        job, down, across = self.job, self.down, self.across
        zero = "zero.to(tl.float32)" if job.format.zero_point == "int" else float(ELEMENTS[job.format.element].middle)
        lines = [f'code = to_code(scaled, {zero}, "{job.format.element}")']
        if not job.needs_blocks:
            lines.append(f"code = tl.where(tl.abs(x) < {_INFINITY}, code, 0x7F).to(tl.uint8)")
        lines.append(f"code = tl.reshape(code, ({down.held}, {across.held}))")
        if job.format.bits == 8:
            return [*lines, f"tl.store({self.address('codes', 'row', 'column')}, code, inside)"]
        words = (1, across.held // 8, across.held // 8)
        if across.size != across.padded:
            words = (across.blocks, across.size // 8, across.padded // 8)
        length = self.parameters.integer("words", -(-job.shape[2] // RUN) * (RUN // 8), 4)
        return [
            *lines,
            f"word = spaced(across, {', '.join(map(str, words))})[None, :]",
            f"woven = weave(tl.where(inside, code, 0), {down.held}, {across.held // RUN})",
            f"tl.store({self.address('codes', 'row', 'word', True)}, woven, (row < {self.height}) & (word < {length}))",
        ]
