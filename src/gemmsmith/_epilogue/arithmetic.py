"""Rules for arithmetic, comparisons, logic, copies and fills. Defaults and keyword names are ATen's."""

from __future__ import annotations

import math

import torch

from gemmsmith._epilogue import scalar
from gemmsmith._epilogue.rules import lowers
from gemmsmith._epilogue.scalar import (
    Operand,
    Unsupported,
    Value,
    as_value,
    cast,
    copysign,
    equal,
    exceeds,
    is_nan,
    literal,
    maximum,
    minimum,
    select,
)

# Beyond this, the roundings of repeated squaring add up to more than a few ulp.
_LONGEST_PRODUCT = 8

for _primitive in (
    *(scalar.exp, scalar.exp2, scalar.expm1, scalar.log, scalar.log2, scalar.log10, scalar.log1p),
    *(scalar.sin, scalar.cos, scalar.asin, scalar.acos, scalar.atan),
    *(scalar.sinh, scalar.cosh, scalar.asinh, scalar.acosh, scalar.atanh),
    *(scalar.sqrt, scalar.rsqrt, scalar.erf, scalar.erfc, scalar.erfinv),
    *(scalar.floor, scalar.ceil, scalar.trunc, copysign),
):
    lowers(_primitive.name)(_primitive)

lowers("neg")(scalar.negate)
lowers("abs")(scalar.absolute)
lowers("mul")(scalar.multiply)
lowers("maximum", "max.other")(maximum)
lowers("minimum", "min.other")(minimum)
lowers("where.self", mask=0)(select)

lowers("lt", computes_in="promoted")(Value.__lt__)
lowers("le", computes_in="promoted")(Value.__le__)
lowers("gt", computes_in="promoted")(Value.__gt__)
lowers("ge", computes_in="promoted")(Value.__ge__)
lowers("eq", computes_in="promoted")(equal)
lowers("isnan", computes_in="promoted")(is_nan)

lowers("bitwise_and", "__and__")(scalar.bit_and)
lowers("bitwise_or", "__or__")(scalar.bit_or)
lowers("bitwise_xor", "__xor__")(scalar.bit_xor)
lowers("bitwise_not")(Value.__invert__)
lowers("bitwise_left_shift", "__lshift__")(scalar.shift_left)
lowers("bitwise_right_shift", "__rshift__")(scalar.shift_right)
lowers("logical_and", computes_in="bool")(scalar.bit_and)
lowers("logical_or", computes_in="bool")(scalar.bit_or)
lowers("logical_xor", computes_in="bool")(scalar.bit_xor)
lowers("logical_not", computes_in="bool")(Value.__invert__)


@lowers("clone", "detach", "alias", "lift_fresh", "lift_fresh_copy", "scalar_tensor")
@lowers("full", "full_like", "fill", unread=(0,))
@lowers("new_full", unread=(0, 1))
@lowers("copy", unread=(0, 2))
def same(x: Value) -> Value:
    return x


@lowers("zeros", "zeros_like", "zero", "empty", "empty_like", unread=(0,))
@lowers("new_zeros", "new_empty", "empty_strided", "empty_permuted", "new_empty_strided", unread=(0, 1, 2))
def zero() -> Value:
    return as_value(0, torch.int32)


@lowers("ones", "ones_like", "new_ones", unread=(0, 1))
def one() -> Value:
    return as_value(1, torch.int32)


@lowers("add")
def add(x: Value, y: Value, alpha: Operand = 1) -> Value:
    return x + y * alpha


@lowers("sub")
def sub(x: Value, y: Value, alpha: Operand = 1) -> Value:
    return x - y * alpha


@lowers("rsub")
def rsub(x: Value, y: Value, alpha: Operand = 1) -> Value:
    return y - x * alpha


@lowers("addcmul")
def addcmul(x: Value, y: Value, z: Value, value: Operand = 1) -> Value:
    return x + y * value * z


@lowers("addcdiv")
def addcdiv(x: Value, y: Value, z: Value, value: Operand = 1) -> Value:
    return x + y / z * value


@lowers("lerp")
def lerp(start: Value, end: Value, weight: Value) -> Value:
    # Measured from the nearer end, so that weights of 0 and 1 are both exact.
    near_start = exceeds(0.5, abs(weight))
    return select(near_start, start, end) + select(near_start, weight, weight - 1) * (end - start)


@lowers("reciprocal")
def reciprocal(x: Value) -> Value:
    return 1 / x


@lowers("div", "true_divide")
def div(x: Value, y: Value, rounding_mode: str | None = None) -> Value:
    if rounding_mode is None:
        return x / y
    if rounding_mode == "floor":
        return floor_divide(x, y)
    return scalar.trunc(x / y) if x.dtype.is_floating_point else scalar.quotient(x, y)


@lowers("fmod")
def fmod(x: Value, y: Value) -> Value:
    return scalar.fmod(x, y) if x.dtype.is_floating_point else x - scalar.quotient(x, y) * y


def _overshoots(rest: Value, divisor: Value) -> Value:
    """Whether the truncated quotient that left `rest` lies above the floored one."""
    return ~equal(rest, 0) & ((rest < 0) ^ (divisor < 0))


@lowers("remainder")
def remainder(x: Value, y: Value) -> Value:
    rest = fmod(x, y)
    return select(_overshoots(rest, y), rest + y, rest)


@lowers("floor_divide")
def floor_divide(x: Value, y: Value) -> Value:
    rest = fmod(x, y)
    borrow = cast(_overshoots(rest, y), x.dtype)
    if not x.dtype.is_floating_point:
        return scalar.quotient(x, y) - borrow
    # floor(x / y) is one too many where the quotient rounds up to a whole number, as 1 / 0.1 does.
    whole = scalar.nearest((x - rest) / y - borrow)
    return select(equal(y, 0), x / y, copysign(whole, x / y))


@lowers("pow")
def power(x: Value, exponent: Value) -> Value:
    n = literal(exponent)
    if n == 0:
        return as_value(1, x.dtype)
    if n in (0.5, -0.5):
        return scalar.sqrt(x) if n == 0.5 else scalar.rsqrt(x)
    if n is not None and n in range(1, _LONGEST_PRODUCT + 1):
        return _product(x, int(n))
    if n in (-1, -2) and x.dtype.is_floating_point:
        return 1 / _product(x, int(-n))
    return scalar.power(x, exponent)


def _product(x: Value, count: int) -> Value:
    if count == 1:
        return x
    half = _product(x, count // 2)
    return half * half * x if count % 2 else half * half


@lowers("round")
def round_(x: Value, decimals: Operand = 0) -> Value:
    places = literal(decimals)
    if places is None or abs(places) > 38 or (places and not x.dtype.is_floating_point):
        raise Unsupported("rounding needs a fixed number of decimals that a float32 can scale by")
    scale = 10 ** abs(places)
    if places < 0:
        return scalar.nearest(x / scale) * scale
    return scalar.nearest(x * scale) / scale


@lowers("frac")
def frac(x: Value) -> Value:
    return x - scalar.trunc(x)


@lowers("sign", "sgn")
def sign(x: Value) -> Value:
    return select(x > 0, 1, select(x < 0, -1, as_value(0, x.dtype)))


@lowers("signbit", computes_in="promoted")
def signbit(x: Value) -> Value:
    return (copysign(1, x) if x.dtype.is_floating_point else x) < 0


@lowers("heaviside")
def heaviside(x: Value, at_zero: Value) -> Value:
    return select(equal(x, 0), at_zero, cast(x > 0, x.dtype))


@lowers("ne", computes_in="promoted")
def ne(x: Value, y: Value) -> Value:
    return ~equal(x, y)


@lowers("isposinf", computes_in="promoted")
def isposinf(x: Value) -> Value:
    return exceeds(x, torch.finfo(torch.float32).max) if x.dtype.is_floating_point else as_value(False, torch.bool)


@lowers("isneginf", computes_in="promoted")
def isneginf(x: Value) -> Value:
    return isposinf(-x)


@lowers("isinf", computes_in="promoted")
def isinf(x: Value) -> Value:
    return isposinf(abs(x))


@lowers("nan_to_num")
def nan_to_num(
    x: Value, nan: Operand | None = None, posinf: Operand | None = None, neginf: Operand | None = None
) -> Value:
    if not x.dtype.is_floating_point:
        return x
    limits = torch.finfo(x.dtype)
    finite = select(isposinf(x), limits.max if posinf is None else posinf, x)
    finite = select(isneginf(x), limits.min if neginf is None else neginf, finite)
    return select(is_nan(x), 0 if nan is None else nan, finite)


@lowers("fmax")
def fmax(x: Value, y: Value) -> Value:
    return select(exceeds(x, y) | is_nan(y), x, y)


@lowers("fmin")
def fmin(x: Value, y: Value) -> Value:
    return select(exceeds(y, x) | is_nan(y), x, y)


@lowers("clamp", "clamp_min")
def clamp(x: Value, low: Operand | None = None, high: Operand | None = None) -> Value:
    x = x if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)


lowers("clamp_max")(minimum)


@lowers("masked_fill", mask=1)
def masked_fill(x: Value, mask: Value, value: Value) -> Value:
    return select(mask, value, x)


@lowers("logaddexp")
def logaddexp(x: Value, y: Value) -> Value:
    return maximum(x, y) + scalar.log1p(scalar.exp(_gap(x, y)))


@lowers("logaddexp2")
def logaddexp2(x: Value, y: Value) -> Value:
    return maximum(x, y) + scalar.log1p(scalar.exp2(_gap(x, y))) * math.log2(math.e)


def _gap(x: Value, y: Value) -> Value:
    """-|x - y|, and zero between equal infinities."""
    return select(is_nan(x - y), 0, -abs(x - y))


@lowers("logit")
def logit(x: Value, eps: Value | None = None) -> Value:
    if eps is not None:
        x = select(eps < 0, x, select(exceeds(eps, x), eps, minimum(x, 1 - eps)))
    return scalar.log(x / (1 - x))


@lowers("xlogy")
def xlogy(x: Value, y: Value) -> Value:
    return select(equal(x, 0) & ~is_nan(y), 0, x * scalar.log(y))


@lowers("special_xlog1py")
def xlog1py(x: Value, y: Value) -> Value:
    return select(equal(x, 0) & ~is_nan(y), 0, x * scalar.log1p(y))


@lowers("tan")
def tan(x: Value) -> Value:
    return scalar.sin(x) / scalar.cos(x)


@lowers("sinc")
def sinc(x: Value) -> Value:
    angle = x * math.pi
    return select(equal(x, 0), 1, scalar.sin(angle) / angle)


@lowers("ldexp")
def ldexp(x: Value, exponent: Value) -> Value:
    # In two steps, since the result may be in range where 2 ** exponent is not.
    first = scalar.trunc(clamp(exponent * 0.5, -126, 127))
    return x * scalar.exp2(first) * scalar.exp2(exponent - first)


@lowers("deg2rad")
def deg2rad(x: Value) -> Value:
    return x * (math.pi / 180)


@lowers("rad2deg")
def rad2deg(x: Value) -> Value:
    return x * (180 / math.pi)


def _slope(x: Value, y: Value) -> Value:
    """The smaller magnitude over the larger: 0 for two zeros, 1 for two infinities."""
    small, large = minimum(abs(x), abs(y)), maximum(abs(x), abs(y))
    return select(is_nan(small / large), minimum(small, 1), small / large)


@lowers("atan2")
def atan2(y: Value, x: Value) -> Value:
    angle = scalar.atan(_slope(x, y))
    angle = select(exceeds(abs(y), abs(x)), math.pi / 2 - angle, angle)
    return copysign(select(signbit(x), math.pi - angle, angle), y)


@lowers("hypot")
def hypot(x: Value, y: Value) -> Value:
    length = maximum(abs(x), abs(y)) * scalar.sqrt(1 + _product(_slope(x, y), 2))
    return select(isinf(x) | isinf(y), math.inf, length)
