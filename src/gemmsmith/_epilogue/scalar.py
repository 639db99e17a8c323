"""What is computed for one element: a graph of scalar values, and the primitives that it is built from."""

from __future__ import annotations

import enum
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Literal

import torch

from gemmsmith._ir import Line, Number

NARROW_FLOATS = (torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float8_e5m2)

# The type of register that holds a value of each dtype. float64 can be read, but nothing is computed in it.
CARRIER = {
    **dict.fromkeys((*NARROW_FLOATS, torch.float32, torch.float64), torch.float32),
    **dict.fromkeys((torch.int8, torch.uint8, torch.int16, torch.uint16, torch.int32), torch.int32),
    **dict.fromkeys((torch.uint32, torch.int64), torch.int64),
    torch.bool: torch.bool,
}

_line: ContextVar[Line | None] = ContextVar("line", default=None)


class Unsupported(TypeError):
    """An operation has no scalar form for these dtypes or options."""


class Accuracy(enum.IntEnum):
    """How well a value must be computed, given where it goes."""

    FAST = 0  # the user allows errors that show
    HALF = 1  # errors must vanish in a 16-bit float
    SINGLE = 2  # a few ulp of fp32
    EXACT = 3  # the last bit may decide a step: +, -, *, / and sqrt round as in eager PyTorch


@dataclass(frozen=True, eq=False)
class Primitive:
    """An operation that every kernel back end spells. Calling it gives a `Value`.

    A spelling is a format string over the operands. It may also name the result's `{carried}`, `{unsigned}` and
    `{storage}` types, the storage type of the first operand as `{source}`, and the `{accuracy}` asked for.
    """

    name: str
    meaning: Callable[..., torch.Tensor] | None  # on tensors of the carried dtypes; None where it turns on a dtype
    cuda: str | None = None  # for float operands
    cuda_integer: str | None = None  # for integer and bool operands
    slots: float = 1  # instructions issued, at Accuracy.HALF
    special: float = 0  # those among them that go to the special-function unit
    predicate: bool = False  # the result is a bool
    # What errors in the operands do: pass through, move the result by a whole step, or get rounded away.
    errors: Literal["pass", "step", "vanish"] = "pass"
    cuda_exact: str | None = None  # replaces `cuda` at Accuracy.EXACT

    def __call__(self, *operands: Operand) -> Value:
        carrier = next(CARRIER[x.dtype] for x in operands if isinstance(x, Value))
        if (self.cuda if carrier.is_floating_point else self.cuda_integer) is None:
            raise Unsupported(f"{self.name} is not defined for {carrier}")
        args = tuple(as_value(x, carrier) for x in operands)
        return Value(self, args, torch.bool if self.predicate else carrier)

    def __repr__(self) -> str:
        return self.name


@dataclass(frozen=True, eq=False, repr=False)
class Value:
    """One scalar. `==` is identity, as for any object: `equal` compares values."""

    op: Primitive
    args: tuple[Value, ...]
    dtype: torch.dtype  # as PyTorch types it; it is carried as CARRIER[dtype]
    source: Hashable = None  # what a leaf stands for, or a constant's number
    line: Line | None = field(default_factory=_line.get)

    def __repr__(self) -> str:
        return f"Value({self.op}, {self.dtype}, source={self.source!r})"

    def __add__(self, other: Operand) -> Value:
        return add(self, other)

    def __radd__(self, other: Operand) -> Value:
        return add(other, self)

    def __sub__(self, other: Operand) -> Value:
        return subtract(self, other)

    def __rsub__(self, other: Operand) -> Value:
        return subtract(other, self)

    def __mul__(self, other: Operand) -> Value:
        return self if literal(other) == 1 else multiply(self, other)

    def __rmul__(self, other: Operand) -> Value:
        return self * other

    def __truediv__(self, other: Operand) -> Value:
        return self if literal(other) == 1 else divide(self, other)

    def __rtruediv__(self, other: Operand) -> Value:
        return divide(other, self)

    def __neg__(self) -> Value:
        return negate(self)

    def __abs__(self) -> Value:
        return absolute(self)

    def __lt__(self, other: Operand) -> Value:
        return less(self, other)

    def __le__(self, other: Operand) -> Value:
        return at_most(self, other)

    def __gt__(self, other: Operand) -> Value:
        return less(other, self)

    def __ge__(self, other: Operand) -> Value:
        return at_most(other, self)

    def __and__(self, other: Operand) -> Value:
        return bit_and(self, other)

    def __or__(self, other: Operand) -> Value:
        return bit_or(self, other)

    def __xor__(self, other: Operand) -> Value:
        return bit_xor(self, other)

    def __invert__(self) -> Value:
        return self ^ (True if self.dtype == torch.bool else -1)


Operand = Value | float

LEAF = Primitive("leaf", None, slots=0)
FOLD = Primitive("fold", None)  # its operands, combined over a block of elements that its source describes
CONSTANT = Primitive("constant", None, slots=0)
RETYPE = Primitive("retype", None, slots=0)  # the same register under another dtype
SELECT = Primitive("select", torch.where, cuda_integer="{0} ? {1} : {2}")
CONVERT = Primitive("convert", None, "{carried}({0})", "{carried}({0})", special=1, errors="step")
ROUND = Primitive("round", None, "round_to<{storage}>({0})", slots=2, errors="vanish")
WRAP = Primitive("wrap", None, cuda_integer="{carried}({storage}({0}))")
_BITS = "widen(bit_cast<{storage}>(narrow<{source}>({0})))"
BITCAST = Primitive("bitcast", None, _BITS, _BITS, errors="step")

# Signed overflow is undefined in C++, and wraps in PyTorch.
add = Primitive("add", torch.add, "{0} + {1}", "{carried}({unsigned}({0}) + {unsigned}({1}))")
subtract = Primitive("subtract", torch.sub, "{0} - {1}", "{carried}({unsigned}({0}) - {unsigned}({1}))")
multiply = Primitive(
    "multiply",
    torch.mul,
    "{0} * {1}",
    "{carried}({unsigned}({0}) * {unsigned}({1}))",
    cuda_exact="__fmul_rn({0}, {1})",  # never fused into an addition, or v - floor(v) could come out negative
)
negate = Primitive("negate", torch.neg, "-{0}", "{carried}(-{unsigned}({0}))", slots=0)
absolute = Primitive("absolute", torch.abs, "fabsf({0})", "math::absolute({0})", slots=0)
divide = Primitive("divide", torch.div, "math::divide<{accuracy}>({0}, {1})", slots=7, special=1)
quotient = Primitive(
    "quotient", lambda x, y: torch.div(x, y, rounding_mode="trunc"), None, "math::quotient({0}, {1})", 25, 3
)
fmod = Primitive("fmod", torch.fmod, "fmodf({0}, {1})", slots=60, special=2, errors="step")
power = Primitive("power", torch.pow, "powf({0}, {1})", "math::power({0}, {1})", slots=70, special=2)
copysign = Primitive("copysign", torch.copysign, "copysignf({0}, {1})")

# fmaxf drops a NaN that torch.maximum keeps.
maximum = Primitive("maximum", torch.maximum, "math::max_or_nan({0}, {1})", "{0} > {1} ? {0} : {1}")
minimum = Primitive("minimum", torch.minimum, "math::min_or_nan({0}, {1})", "{0} < {1} ? {0} : {1}")

less = Primitive("less", torch.lt, "{0} < {1}", "{0} < {1}", predicate=True, errors="step")
at_most = Primitive("at_most", torch.le, "{0} <= {1}", "{0} <= {1}", predicate=True, errors="step")
equal = Primitive("equal", torch.eq, "{0} == {1}", "{0} == {1}", predicate=True, errors="step")
# Chooses between pieces of a function that meet, so that a near miss costs nothing.
exceeds = Primitive("exceeds", torch.gt, "{0} > {1}", "{0} > {1}", predicate=True)
is_nan = Primitive("is_nan", torch.isnan, "{0} != {0}", "false", predicate=True)

bit_and = Primitive("and", torch.bitwise_and, cuda_integer="{0} & {1}")
bit_or = Primitive("or", torch.bitwise_or, cuda_integer="{0} | {1}")
bit_xor = Primitive("xor", torch.bitwise_xor, cuda_integer="{0} ^ {1}")
shift_left = Primitive("shift_left", torch.bitwise_left_shift, cuda_integer="math::shift_left({0}, {1})", slots=2)
shift_right = Primitive("shift_right", torch.bitwise_right_shift, cuda_integer="math::shift_right({0}, {1})", slots=2)

floor = Primitive("floor", torch.floor, "floorf({0})", "{0}", special=1, errors="step")
ceil = Primitive("ceil", torch.ceil, "ceilf({0})", "{0}", special=1, errors="step")
trunc = Primitive("trunc", torch.trunc, "truncf({0})", "{0}", special=1, errors="step")
nearest = Primitive("nearest", torch.round, "rintf({0})", "{0}", special=1, errors="step")

sqrt = Primitive("sqrt", torch.sqrt, "math::sqrt<{accuracy}>({0})", slots=4, special=1)
rsqrt = Primitive("rsqrt", torch.rsqrt, "math::rsqrt<{accuracy}>({0})", slots=4, special=1)
exp = Primitive("exp", torch.exp, "math::exp<{accuracy}>({0})", slots=3, special=1)
exp2 = Primitive("exp2", torch.exp2, "exp2f({0})", slots=4, special=1)
expm1 = Primitive("expm1", torch.expm1, "math::expm1<{accuracy}>({0})", slots=8, special=1)
log = Primitive("log", torch.log, "math::log<{accuracy}>({0})", slots=11, special=1)
log2 = Primitive("log2", torch.log2, "log2f({0})", slots=28)
log10 = Primitive("log10", torch.log10, "log10f({0})", slots=26)
log1p = Primitive("log1p", torch.log1p, "math::log1p<{accuracy}>({0})", slots=8, special=1)
sigmoid = Primitive("sigmoid", torch.sigmoid, "math::sigmoid<{accuracy}>({0})", slots=4, special=2)
tanh = Primitive("tanh", torch.tanh, "math::tanh<{accuracy}>({0})", slots=9, special=2)
# What each form of GELU multiplies x by. Whole, so that a back end can fold their constants.
normal_cdf = Primitive("normal_cdf", torch.special.ndtr, "math::normal_cdf<{accuracy}>({0})", slots=10, special=1)
tanh_cdf = Primitive(
    "tanh_cdf",
    lambda x: torch.sigmoid((8 / torch.pi) ** 0.5 * (x + 0.044715 * x**3)),
    "math::tanh_cdf<{accuracy}>({0})",
    slots=6,
    special=2,
)
erf = Primitive("erf", torch.erf, "math::erf<{accuracy}>({0})", slots=17, special=1)
erfc = Primitive("erfc", torch.erfc, "erfcf({0})", slots=45, special=4)
erfinv = Primitive("erfinv", torch.erfinv, "erfinvf({0})", slots=28, special=2)
sin = Primitive("sin", torch.sin, "math::sin({0})", slots=40, special=4)
cos = Primitive("cos", torch.cos, "math::cos({0})", slots=36, special=4)
asin = Primitive("asin", torch.asin, "asinf({0})", slots=26, special=1)
acos = Primitive("acos", torch.acos, "acosf({0})", slots=28, special=1)
atan = Primitive("atan", torch.atan, "atanf({0})", slots=20, special=1)
sinh = Primitive("sinh", torch.sinh, "sinhf({0})", slots=26, special=3)
cosh = Primitive("cosh", torch.cosh, "coshf({0})", slots=16, special=3)
asinh = Primitive("asinh", torch.asinh, "asinhf({0})", slots=45, special=2)
acosh = Primitive("acosh", torch.acosh, "acoshf({0})", slots=45, special=1)
atanh = Primitive("atanh", torch.atanh, "atanhf({0})", slots=38, special=1)


@contextmanager
def citing(line: Line | None) -> Iterator[None]:
    """Marks the values made inside as coming from `line`."""
    token = _line.set(line)
    try:
        yield
    finally:
        _line.reset(token)


def leaf(source: Hashable, dtype: torch.dtype) -> Value:
    """A value that the kernel supplies: an element of `acc` or of a capture, or a `Number`."""
    return Value(LEAF, (), dtype, source, None)


def as_value(operand: Operand, dtype: torch.dtype) -> Value:
    """A value as it is, or a Python number as a constant that is carried as `dtype` is."""
    if isinstance(operand, Value):
        return operand
    carrier = CARRIER[dtype]
    if carrier == torch.bool:
        return Value(CONSTANT, (), carrier, bool(operand))
    if carrier.is_floating_point:
        return Value(CONSTANT, (), carrier, float(operand))
    lowest = torch.iinfo(carrier).min
    return Value(CONSTANT, (), carrier, (int(operand) - lowest) % (-2 * lowest) + lowest)


def literal(operand: Operand) -> float | None:
    """The operand's number, if that is fixed when the kernel is compiled."""
    if not isinstance(operand, Value):
        return operand
    return operand.source if operand.op is CONSTANT and isinstance(operand.source, int | float) else None


def select(condition: Value, if_true: Operand, if_false: Operand) -> Value:
    """One of two operands. Two Python numbers give a float."""
    carrier = next((CARRIER[x.dtype] for x in (if_true, if_false) if isinstance(x, Value)), torch.float32)
    return Value(SELECT, (condition, as_value(if_true, carrier), as_value(if_false, carrier)), carrier)


def cast(x: Value, dtype: torch.dtype, rounds: bool = False) -> Value:
    """x as `dtype`. It is brought into that dtype's range and precision, unless a 16-bit float and not `rounds`."""
    if CARRIER[x.dtype] != CARRIER[dtype]:
        x = Value(CONVERT, (x,), CARRIER[dtype])
    if dtype in NARROW_FLOATS and (rounds or (dtype.itemsize == 1 and x.dtype != dtype)):
        return Value(ROUND, (x,), dtype)
    if x.dtype == dtype:
        return x
    return Value(RETYPE if dtype.is_floating_point or dtype == CARRIER[dtype] else WRAP, (x,), dtype)


def bitcast(x: Value, dtype: torch.dtype) -> Value:
    """The bits of x, rounded to its own dtype, as `dtype`."""
    return Value(BITCAST, (x,), dtype)


def walk(outputs: Iterable[Value], into_folds: bool = True) -> list[Value]:
    """Every value that the outputs need, once each, after its operands."""
    done: dict[Value, None] = {}
    pending = [(output, False) for output in reversed(list(outputs))]
    while pending:
        value, ready = pending.pop()
        if ready:
            done[value] = None
        elif value not in done:
            pending.append((value, True))
            if into_folds or value.op is not FOLD:
                pending.extend((operand, False) for operand in reversed(value.args))
    return list(done)


def accuracies(outputs: Sequence[Value], stored: Sequence[torch.dtype], fast_math: bool) -> dict[Value, Accuracy]:
    """The accuracy that each value needs: that of its most demanding use."""
    needs = dict.fromkeys(walk(outputs), Accuracy.FAST)
    if not fast_math:
        for output, dtype in zip(outputs, stored, strict=True):
            needs[output] = max(needs[output], Accuracy.HALF if dtype in NARROW_FLOATS else Accuracy.SINGLE)
    for value in reversed(needs):
        need = {"pass": needs[value], "step": Accuracy.EXACT, "vanish": min(needs[value], Accuracy.HALF)}
        for operand in value.args:
            needs[operand] = max(needs[operand], need[value.op.errors])
    return needs


def _varying(outputs: Iterable[Value]) -> dict[Value, None]:
    """The values that differ from element to element. The rest are computed once, outside the loop."""
    found: dict[Value, None] = {}
    for value in walk(outputs):
        if (value.op is LEAF and not isinstance(value.source, Number)) or any(x in found for x in value.args):
            found[value] = None
    return found


def cost(outputs: Iterable[Value]) -> tuple[float, float]:
    """Roughly, the instructions issued for one evaluation, and how many go to the special-function unit."""
    values = _varying(outputs)
    # A divisor that is the same for all elements is inverted once, which leaves two products.
    costs = [(2, 0) if x.op is divide and x.args[1] not in values else (x.op.slots, x.op.special) for x in values]
    return float(sum(slots for slots, _ in costs)), float(sum(special for _, special in costs))


def live(outputs: Iterable[Value]) -> int:
    """Roughly, the most values that one evaluation holds at a time."""
    outputs = list(outputs)
    values = _varying(outputs)
    needed = {x for x in outputs if x in values}
    peak = len(needed)
    for value in reversed(values):
        needed.discard(value)
        needed.update(x for x in value.args if x in values)
        peak = max(peak, len(needed))
    return peak
