"""The keys of TorchInductor's lookup table: `[device+]inputs[+scalars]+op`. They are parsed, never evaluated."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

import torch

from gemmsmith._errors import TableError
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
    sides = [_blank(*match.groups()) for match in found][form.operands]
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
    key = Key.of_operands([side.meta() for side in sides])
    return key._replace(bias=op in _WITH_BIAS or len(found) == 5, device=device[:-1] or None)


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


def _inputs(inputs: Sequence[Blank]) -> str:
    return str(tuple((one.dtype, list(one.shape), list(one.strides)) for one in inputs))


def _blank(dtype: str, *lists: str) -> Blank:
    shape, strides = (tuple(map(int, text.split(", "))) if text else () for text in lists)
    if len(shape) != len(strides):
        raise TableError(f"the key has an input with sizes {list(shape)} and strides {list(strides)}.")
    return Blank(document.DTYPES[document.dtype("the key's dtype", dtype)], shape, strides)
