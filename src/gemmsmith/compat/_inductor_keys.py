"""The keys of TorchInductor's lookup table: `[device+]inputs[+scalars]+op`. They are parsed, never evaluated."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

import torch

from gemmsmith._errors import TableError
from gemmsmith._formats import E4M3, E5M2, Format, scales_shape
from gemmsmith._prepare import Settings
from gemmsmith._problem import broadcast
from gemmsmith._tables import document, fingerprint
from gemmsmith._tables.calls import Blank, Call
from gemmsmith._tables.key import Key

MAX_LENGTH = 2048


class Form(NamedTuple):
    inputs: tuple[int, ...]  # how many it may have
    operands: slice
    rank: int
    aten: str  # the template that calls PyTorch's own op


FORMS = {
    "mm": Form((2,), slice(2), 2, "mm"),
    "bmm": Form((2,), slice(2), 3, "bmm"),
    "int_mm": Form((2,), slice(2), 2, "_int_mm"),
    "addmm": Form((3,), slice(1, 3), 2, "addmm"),
    "baddbmm": Form((3,), slice(1, 3), 3, "baddbmm"),
    "mm_plus_mm": Form((4,), slice(4), 2, "_mm_plus_mm"),
    "scaled_mm": Form((4, 5), slice(2), 2, "_scaled_mm"),
}
_WITH_BIAS = ("addmm", "baddbmm")
_ELEMENTS = {E4M3: "e4m3", E5M2: "e5m2"}
_BLOCKS = (((-1, -1), (-1, -1)), ((1, -1), (1, -1)), ((1, 128), (128, 128)))  # of a and b, in scaled_mm
_SIZES = r"\[((?:[0-9]{1,18}(?:, [0-9]{1,18})*)?)\]"
_INPUT = re.compile(rf"torch\.(\w+), {_SIZES}, {_SIZES}")
_SCALARS = re.compile(r"\w+=[^&=]+(&\w+=[^&=]+)*")


def parse(text: object) -> Key:
    """Scalars are left out: they are numbers of an epilogue's, which choose no kernel."""
    if not isinstance(text, str) or len(text) > MAX_LENGTH:
        raise TableError(f"the key must be text of at most {MAX_LENGTH} characters.")
    device, _, rest = text.partition("((")
    inputs, _, rest = rest.partition("))+")
    scalars, _, op = rest.rpartition("+")
    found = [match for part in inputs.split("), (") if (match := _INPUT.fullmatch(part))]
    if not op or device[-1:] not in ("", "+") or len(found) != inputs.count("), (") + 1:
        raise TableError("the key must be [device+]inputs[+scalars]+op, each input as (torch.float16, [8, 4], [4, 1]).")
    if scalars and not _SCALARS.fullmatch(scalars):
        raise document.wrong("the key's scalars", scalars, "like alpha=1&beta=1")
    form = FORMS[document.one_of("the key's op", op, FORMS)]
    if len(found) not in form.inputs:
        raise TableError(f"the key has {len(found)} inputs, and {op} takes {' or '.join(map(str, form.inputs))}.")
    blanks = [_blank(*match.groups()) for match in found]
    sides = blanks[form.operands]
    lefts, rights = [side.shape for side in sides[::2]], [side.shape for side in sides[1::2]]
    if (
        any(len(side.shape) != form.rank for side in sides)
        or any(
            a[-1] != b[-2] or (a[-2], b[-1]) != (lefts[0][-2], rights[0][-1])
            for a, b in zip(lefts, rights, strict=True)
        )
        or broadcast(*(side.shape[:-2] for side in sides)) is None
    ):
        raise TableError(f"the key's sizes, {' and '.join(str(list(side.shape)) for side in sides)}, do not fit {op}.")
    formats = _formats(*blanks[:4]) if op == "scaled_mm" else (None, None)
    key = Key.of_operands([side.meta() for side in sides], Settings(formats=formats))
    return key._replace(bias=op in _WITH_BIAS or len(found) == 5, device=device[:-1] or None)


def _formats(a: Blank, b: Blank, *scales: Blank) -> tuple[Format | None, Format | None]:
    """By the shapes of the scales. None where no kernel multiplies such codes as they are, so no call has that key."""
    if a.dtype in _ELEMENTS and b.dtype in _ELEMENTS and all(one.dtype == torch.float32 for one in scales):
        sizes = [_sizes(one.shape) for one in scales]
        for blocks in _BLOCKS:
            left, right = (Format(_ELEMENTS[side.dtype], block) for side, block in zip((a, b), blocks, strict=True))
            if sizes == [_sizes(one.shape) for one in _scales(left, right, a.shape[0], *b.shape)]:
                return left, right
            # `F.scaled_mm` pads b's blocks along the summed axis.
            across, down = scales_shape(right, b.shape[::-1])[::-1]
            if right.block == (128, 128) and sizes == [
                _sizes(scales_shape(left, a.shape)),
                _sizes((-(-across // 4) * 4, down)),
            ]:
                return left, right
    return None, None


def _sizes(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)


def _scales(left: Format, right: Format, m: int, k: int, n: int) -> list[Blank]:
    """As `torch._scaled_mm` takes them."""
    if left.block == right.block == (-1, -1):
        return [Blank(torch.float32, (), ())] * 2
    if left.block == right.block == (1, -1):
        return [Blank.dense(torch.float32, (m, 1)), Blank.dense(torch.float32, (1, n))]
    shapes = scales_shape(left, (m, k)), scales_shape(right, (n, k))[::-1]
    return [Blank(torch.float32, shape, (1, shape[0])) for shape in shapes]


def op_of(text: str) -> str:
    return text.rpartition("+")[2]


def spell(key: Key, for_aten: bool) -> str:
    """The key of the same product. A `ValueError` says why there is none."""
    if key.op == "pointwise":
        raise ValueError("it is no product")
    if key.m[0] != key.m[1]:
        raise ValueError("it covers a range of rows")
    if len(key.batch) > (key.op == "matmul"):
        raise ValueError("no op of Inductor's has its batch axes")
    if key.epilogue not in (None, fingerprint.PLAIN):
        key = key._replace(bias=True)
        if key.epilogue != Key.of(Call.plain(key, key.m[0]).work()).epilogue:
            raise ValueError("it is for one epilogue, and Inductor's keys name none")
    inputs = list(Call.plain(key, key.m[0]).operands)
    if any(one.format for one in key.operands):
        return "+".join([*filter(None, [key.device]), _inputs(_scaled_inputs(key, inputs[:2])), "scaled_mm"])
    is_int = inputs[0].dtype == torch.int8
    if is_int and (key.batch or key.bias or key.op != "matmul"):
        raise ValueError("Inductor has only the plain product of int8 matrices")
    if not is_int and inputs[0].dtype.itemsize == 1:
        raise ValueError("Inductor's key would need its scales")
    op = key.op if key.op != "matmul" else "int_mm" if is_int else "bmm" if key.batch else "mm"
    if key.bias:
        if key.op != "matmul":
            raise ValueError("Inductor's mm_plus_mm takes no bias")
        shape = (key.n,) if for_aten else (*key.batch, key.m[0], key.n)
        inputs.insert(0, Blank(inputs[0].dtype, shape, (*[0] * (len(shape) - 1), 1)))
        op = f"alpha=1&beta=1+{'baddbmm' if key.batch else 'addmm'}"
    return "+".join([*filter(None, [key.device]), _inputs(inputs), op])


def _scaled_inputs(key: Key, sides: list[Blank]) -> list[Blank]:
    left, right = (document.format("format", one.format) for one in key.operands)
    scales = _scales(left, right, key.m[0], key.k[0], key.n) if left and right and not key.batch else []
    if not scales or _formats(*sides, *scales) != (left, right):
        raise ValueError("Inductor's scaled_mm takes fp8 matrices with tensor, row, or 1x128 and 128x128 scales")
    return [*sides, *scales, *[Blank.dense(torch.bfloat16, (key.n,))] * key.bias]


def _inputs(inputs: Sequence[Blank]) -> str:
    return str(tuple((one.dtype, list(one.shape), list(one.strides)) for one in inputs))


def _blank(dtype: str, *lists: str) -> Blank:
    shape, strides = (tuple(map(int, text.split(", "))) if text else () for text in lists)
    if len(shape) != len(strides):
        raise TableError(f"the key has an input with sizes {list(shape)} and strides {list(strides)}.")
    return Blank(document.DTYPES[document.dtype("the key's dtype", dtype)], shape, strides)
