"""Spells scalar values as CUDA C++ statements, which call into include/math.cuh."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import PurePath

import torch

from gemmsmith._epilogue import scalar
from gemmsmith._epilogue.scalar import CARRIER, Accuracy, Value
from gemmsmith._ir import Line

STORAGE: dict[torch.dtype, str] = {
    torch.float64: "double",
    torch.float32: "float",
    torch.bfloat16: "bf16",
    torch.float16: "f16",
    torch.float8_e4m3fn: "e4m3",
    torch.float8_e5m2: "e5m2",
    torch.int64: "i64",
    torch.int32: "int",
    torch.int16: "i16",
    torch.int8: "i8",
    torch.uint32: "u32",
    torch.uint16: "u16",
    torch.uint8: "u8",
    torch.bool: "bool",
}

_LONGEST_COMMENT = 200


def carried(dtype: torch.dtype) -> str:
    """The C++ type of a register that holds a value of this dtype."""
    return STORAGE[CARRIER[dtype]]


def statements(
    outputs: Sequence[Value],
    spell_leaf: Callable[[Value], str],
    stored: Sequence[torch.dtype],
    fast_math: bool,
    needs: Mapping[Value, Accuracy] | None = None,
) -> tuple[list[str], list[str]]:
    """Lines that compute the outputs, and an expression for each: of its carried type, and ready for `narrow`.

    `spell_leaf` gives a leaf, or a fold, in its carried type. Variables are named v0, v1 and so on. `needs` is for
    a value that is computed in several passes, and must be the same in each.
    """
    outputs = [_before_store(output, dtype) for output, dtype in zip(outputs, stored, strict=True)]
    lines: list[str] = []
    names: dict[Value, str] = {}
    variables: dict[tuple[str, str], str] = {}
    cited = None
    needs = needs or scalar.accuracies(outputs, stored, fast_math)
    for value in scalar.walk(outputs, into_folds=False):
        if value.op is scalar.RETYPE:
            names[value] = names[value.args[0]]
            continue
        if value.op is scalar.CONSTANT:
            names[value] = _constant(value)
            continue
        is_given = value.op in (scalar.LEAF, scalar.FOLD)
        text = spell_leaf(value) if is_given else _spell(value, [names[x] for x in value.args], needs[value])
        key = carried(value.dtype), text
        if key not in variables:
            if value.line is not None and value.line != cited:
                lines.append(_comment(value.line))
                cited = value.line
            variables[key] = f"v{len(variables)}"
            lines.append(f"const {key[0]} {variables[key]} = {text};")
        names[value] = variables[key]
    return lines, [names[output] for output in outputs]


def _before_store(output: Value, dtype: torch.dtype) -> Value:
    """Leaves a final cast to the store, which makes the same one two elements at a time."""
    return output.args[0] if output.op in (scalar.ROUND, scalar.WRAP) and output.dtype == dtype else output


def _spell(value: Value, operands: list[str], accuracy: Accuracy) -> str:
    source = value.args[0].dtype
    spelling = value.op.cuda_integer
    if source.is_floating_point:
        spelling = value.op.cuda_exact if accuracy == Accuracy.EXACT and value.op.cuda_exact else value.op.cuda
    assert spelling is not None
    return spelling.format(
        *operands,
        carried=carried(value.dtype),
        unsigned="u64" if CARRIER[value.dtype] == torch.int64 else "u32",
        storage=STORAGE[value.dtype],
        source=STORAGE[source],
        accuracy=f"Accuracy::{accuracy.name.lower()}",
    )


def _constant(value: Value) -> str:
    number = scalar.literal(value)
    assert number is not None
    if value.dtype == torch.bool:
        return "true" if number else "false"
    if not value.dtype.is_floating_point:
        # The lowest integer has no literal: C++ reads its digits first, and they overflow.
        digits = f"{number + 1} - 1" if number == torch.iinfo(value.dtype).min else f"{number}"
        return digits if value.dtype == torch.int32 and number >= 0 else f"{carried(value.dtype)}({digits})"
    single = ctypes.c_float(number).value
    if math.isnan(single):
        return "math::not_a_number()"
    text = f"{_shortest(abs(single))!r}f" if math.isfinite(single) else "math::infinity()"
    return f"(-{text})" if math.copysign(1, single) < 0 else text


def _shortest(single: float) -> float:
    """The number with the fewest digits that rounds to this float32."""
    candidates = (float(f"{single:.{digits}g}") for digits in range(1, 10))
    return next(candidate for candidate in candidates if ctypes.c_float(candidate).value == single)


def _comment(line: Line) -> str:
    """One line, whatever the user's text holds. A final backslash, or its trigraph, would join the next line."""
    text = f"{PurePath(line.file).name}:{line.number}: {line.text.strip()}"[:_LONGEST_COMMENT]
    printable = "".join(character if character.isprintable() else " " for character in text)
    return "// " + printable.rstrip("\\/ ")
