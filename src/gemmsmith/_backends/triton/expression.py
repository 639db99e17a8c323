"""Spells scalar values as Triton statements, which call into library/functions.py."""

from __future__ import annotations

import ctypes
import math
import struct
from collections.abc import Callable, Mapping, Sequence
from pathlib import PurePath

import numpy as np
import torch

from gemmsmith._backends.triton.parameters import STORAGE
from gemmsmith._epilogue import scalar
from gemmsmith._epilogue.scalar import CARRIER, Accuracy, Primitive, Value
from gemmsmith._ir import Line

_LONGEST_COMMENT = 200
_FP8 = {torch.float8_e4m3fn: "e4m3", torch.float8_e5m2: "e5m2"}
_INFIX = {
    scalar.add: "{0} + {1}",
    scalar.subtract: "{0} - {1}",
    scalar.multiply: "{0} * {1}",
    scalar.less: "{0} < {1}",
    scalar.at_most: "{0} <= {1}",
    scalar.equal: "{0} == {1}",
    scalar.exceeds: "{0} > {1}",
    scalar.is_nan: "{0} != {0}",
}
_BITWISE = {scalar.bit_and: "{0} & {1}", scalar.bit_or: "{0} | {1}", scalar.bit_xor: "{0} ^ {1}"}
_ANY = {
    **_INFIX,
    scalar.absolute: "tl.abs({0})",
    scalar.maximum: "larger({0}, {1})",
    scalar.minimum: "smaller({0}, {1})",
}
_IN_LIBDEVICE = (
    "floor ceil trunc exp2 log log2 log10 erf erfc erfinv sin cos asin acos atan sinh cosh asinh acosh atanh"
)

INTEGER: dict[Primitive, str] = {
    **_ANY,
    **_BITWISE,
    **dict.fromkeys((scalar.floor, scalar.ceil, scalar.trunc, scalar.nearest), "{0}"),
    scalar.negate: "0 - {0}",
    scalar.quotient: "quotient({0}, {1})",
    scalar.power: "integer_power({0}, {1})",
    scalar.shift_left: "shift_left({0}, {1})",
    scalar.shift_right: "shift_right({0}, {1})",
}
# A spelling for each accuracy from FAST up. The last serves all the rest.
FLOAT: dict[Primitive, tuple[str, ...]] = {
    **{primitive: (spelling,) for primitive, spelling in _ANY.items()},
    **{getattr(scalar, name): (f"libdevice.{name}({{0}})",) for name in _IN_LIBDEVICE.split()},
    scalar.negate: ("{0} * -1.0",),  # Triton's minus subtracts from zero, which never gives -0
    scalar.divide: ("{0} * quick_inverse({1})", "half_divide({0}, {1})", "rounded_divide({0}, {1})"),
    scalar.fmod: ("libdevice.fmod({0}, {1})",),
    scalar.power: ("libdevice.pow({0}, {1})",),
    scalar.copysign: ("copysign({0}, {1})",),
    scalar.nearest: ("libdevice.nearbyint({0})",),
    scalar.sqrt: ("tl.sqrt({0})", "tl.sqrt({0})", "rounded_sqrt({0})"),
    scalar.rsqrt: (*["libdevice.rsqrt({0})"] * 3, "rounded_divide(real(1.0), rounded_sqrt({0}))"),
    scalar.exp: ("fast_exp({0})", "half_exp({0})", "libdevice.exp({0})"),
    scalar.expm1: ("half_expm1({0})", "half_expm1({0})", "libdevice.expm1({0})"),
    scalar.log1p: ("half_log1p({0})", "half_log1p({0})", "libdevice.log1p({0})"),
    scalar.sigmoid: ("fast_sigmoid({0})", "half_sigmoid({0})", "sigmoid({0})"),
    scalar.tanh: ("quick_tanh({0})", "half_tanh({0})", "libdevice.tanh({0})"),
    scalar.tanh_cdf: ("fast_tanh_cdf({0})", "half_tanh_cdf({0})", "sigmoid(gelu_cubic({0}, 1.0))"),
    scalar.normal_cdf: ("fast_tanh_cdf({0})", "half_normal_cdf({0})", "libdevice.erf({0} * 0.707106781) * 0.5 + 0.5"),
}


def widen(text: str, dtype: torch.dtype) -> str:
    """From a dtype's storage to the register that carries it."""
    if dtype in _FP8:
        return f"from_{_FP8[dtype]}({text})"
    if dtype == torch.bool:
        return f"({text} != 0)"
    return text if dtype == CARRIER[dtype] else f"{text}.to(tl.{STORAGE[CARRIER[dtype]].name})"


def narrow(text: str, dtype: torch.dtype) -> str:
    if dtype in _FP8:
        return f"to_{_FP8[dtype]}({text})"
    return text if dtype == CARRIER[dtype] != torch.bool else f"{text}.to(tl.{STORAGE[dtype].name})"


def constant(number: float, dtype: torch.dtype) -> str:
    """With its type given, as Triton would infer one from the number's size."""
    if not dtype.is_floating_point:
        return f"tl.full((), {int(number)}, tl.{'int1' if dtype == torch.bool else STORAGE[dtype].name})"
    single = ctypes.c_float(number).value
    if single == 0 and math.copysign(1, single) < 0:  # Triton reads -0.0 as 0.0
        return f"from_bits({struct.unpack('i', struct.pack('f', single))[0]:#x})"
    return f"real({np.float32(single)!s})" if math.isfinite(single) else f'real(float("{single}"))'


def _bare_constant(value: Value) -> str | None:
    """Beside a tensor, an ordinary number takes that tensor's type, and reads better without its own."""
    number = scalar.literal(value)
    if number is None or value.dtype == torch.bool or not (1e-30 < abs(number) < 1e9 or str(number) in ("0", "0.0")):
        return None
    return str(np.float32(number) if value.dtype.is_floating_point else number)


class Statements:
    """Writes each value once, after its operands. `given` spells leaves and folds, from their operands' names."""

    def __init__(
        self, needs: Mapping[Value, Accuracy], given: Callable[[Value, Sequence[str]], str], fresh: Callable[[str], str]
    ) -> None:
        self.lines: list[str] = []
        self.contracts = True
        self._needs, self._given, self._fresh = needs, given, fresh
        self._names: dict[Value, str] = {}
        self._variables: dict[str, str] = {}
        self._cited: Line | None = None

    def let(self, text: str, stem: str = "v") -> str:
        if text.isidentifier():
            return text
        if text not in self._variables:
            self._variables[text] = self._fresh(stem)
            self.lines.append(f"{self._variables[text]} = {text}")
        return self._variables[text]

    def name(self, wanted: Value) -> str:
        for value in () if wanted in self._names else scalar.walk([wanted]):
            if value not in self._names:
                self._names[value] = self._write(value)
        return self._names[wanted]

    def stored(self, value: Value, dtype: torch.dtype) -> str:
        """The value in `dtype`'s storage. A last cast to that dtype is the same conversion, and is left out."""
        is_cast = value.op in (scalar.ROUND, scalar.WRAP) and value.dtype == dtype
        return narrow(self.name(value.args[0] if is_cast else value), dtype)

    def _write(self, value: Value) -> str:
        operands = [self._names[operand] for operand in value.args]
        if (number := scalar.literal(value)) is not None:
            return constant(number, value.dtype)
        if value.op is scalar.RETYPE:
            return operands[0]
        if value.line is not None and value.line != self._cited:
            self.lines.append(_comment(value.line))
            self._cited = value.line
        is_given = value.op in (scalar.LEAF, scalar.FOLD)
        return self.let(self._given(value, operands) if is_given else self._spell(value, operands))

    def _spell(self, value: Value, operands: list[str]) -> str:
        op, source = value.op, value.args[0].dtype
        if op is scalar.SELECT:
            return f"tl.where({', '.join(operands)})"
        if op is scalar.CONVERT:
            return (
                f"{operands[0]} != 0"
                if value.dtype == torch.bool
                else f"{operands[0]}.to(tl.{STORAGE[value.dtype].name})"
            )
        if op in (scalar.ROUND, scalar.WRAP):
            return widen(narrow(operands[0], value.dtype), value.dtype)
        if op is scalar.BITCAST:
            return widen(f"{narrow(operands[0], source)}.to(tl.{STORAGE[value.dtype].name}, bitcast=True)", value.dtype)
        if source == torch.bool and op not in _BITWISE:
            counted = INTEGER[op].format(*(f"{operand}.to(tl.int32)" for operand in operands))
            return counted if op.predicate else f"({counted}) != 0"
        if op in _INFIX and any(operand.op is not scalar.CONSTANT for operand in value.args):
            operands = [_bare_constant(operand) or name for operand, name in zip(value.args, operands, strict=True)]
        if not source.is_floating_point:
            return INTEGER[op].format(*operands)
        accuracy = self._needs.get(value, Accuracy.EXACT)
        if op is scalar.multiply and accuracy == Accuracy.EXACT:
            self.contracts = False  # or v - floor(v) could come out negative
        return FLOAT[op][: accuracy + 1][-1].format(*operands)


def _comment(line: Line) -> str:
    """One line, whatever the user's text holds."""
    text = f"{PurePath(line.file).name}:{line.number}: {line.text.strip()}"[:_LONGEST_COMMENT]
    return "# " + "".join(character if character.isprintable() else " " for character in text).rstrip()
