"""A case for every pointwise rule: a function, inputs to try it on, and how close its result must be.

inputs = case.inputs(shape, dtype)
case.check(run(case.function, *inputs), inputs)  # all on the CPU
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
import torch.nn.functional as F

aten = torch.ops.aten
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2

_SIZES = (0.0, 1e-40, 1e-30, 1e-6, 0.1, 0.5, 1.0, 2.0, 2.5, 3.0, 6.0, 20.0, 200.0, 1e4, 1e30, 3e38, math.inf)
SPECIALS = (math.nan, *_SIZES, *(-size for size in _SIZES))


@dataclass(frozen=True)
class Domain:
    """Random values, and awkward ones that are always tried. With no `dtype`, it takes that of the run."""

    draw: Callable
    specials: tuple = SPECIALS
    dtype: torch.dtype | None = None
    scalar: bool = False  # a 0-d tensor


def _uniform(low, high):
    return lambda count, generator: torch.empty(count, dtype=torch.float64).uniform_(low, high, generator=generator)


def _magnitudes(low, high):
    """Either sign, with exponents spread evenly."""
    return lambda count, generator: (
        _uniform(low, high)(count, generator).exp2() * _uniform(-1, 1)(count, generator).sign()
    )


def integers(dtype, bound=None):
    limits = torch.iinfo(dtype)
    specials = {0, 1, -1, 2, -2, 3, 7, -7, 8, 31, 32, 63, 64, limits.min + 1, limits.max, limits.max - 1}
    specials = tuple(sorted(x for x in specials if limits.min <= x <= limits.max))

    def draw(count, generator):
        if bound:
            return torch.randint(-bound, bound, (count,), generator=generator)
        bits = torch.randint(-(2**63), 2**63 - 1, (count,), generator=generator)
        return bits >> torch.randint(64 - limits.bits, 64, (count,), generator=generator)

    return Domain(draw, specials, dtype)


def scalar(value, dtype):
    return Domain(lambda count, generator: torch.tensor([value], dtype=dtype), (), dtype, scalar=True)


REAL = Domain(_magnitudes(-10, 3.5))
WIDE = Domain(_magnitudes(-140, 127))
UNIT = Domain(_uniform(-1, 1))
NEAR_ONE = Domain(lambda count, generator: 1 + _magnitudes(-20, 0)(count, generator))
PLAIN = Domain(_uniform(-4, 4), (0.0, 1.0, -1.0, math.nan))
FINITE = Domain(_uniform(-100, 100), (0.0, -0.0, 0.5, -0.5, 1.0, -1.0, 2.5))
HALVES = Domain(lambda count, generator: (_uniform(-40, 40)(count, generator)).round() / 2)
EDGES = Domain(_magnitudes(-26, 17), (*SPECIALS, 448.0, 464.0, 465.0, 57344.0, 61439.0, 61440.0, 65519.0, 65520.0))
MASK = Domain(lambda count, generator: torch.rand(count, generator=generator) < 0.5, (False, True), torch.bool)
INT8, UINT8, INT16, INT32, INT64 = map(integers, (torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64))
SMALL = Domain(integers(torch.int32, 9).draw, (), torch.int32)


def _typed(domain, dtype):
    return replace(domain, dtype=dtype)


def _extreme(x):
    """Subnormal, or so large that its reciprocal is."""
    return (abs(x) > 0) & (abs(x) < 2.0**-126) | (abs(x) > 2.0**126) & (abs(x) < math.inf)


def _moderate(domain):
    return replace(domain, specials=tuple(x for x in domain.specials if not _extreme(x)))


@dataclass(frozen=True)
class Case:
    name: str
    function: Callable
    domains: tuple[Domain, ...]
    exact: bool = False  # in fp32 it must give eager PyTorch's very values
    floor: float = 1e-36  # errors are relative to the result, or to this where terms of this size cancel
    signed_zeros: bool = True  # false where PyTorch's own devices disagree, or the sign is an accident
    limit: float | None = None  # the expected result is that for inputs clamped to this size

    def inputs(self, shape, dtype=torch.float32):
        """Tensors that open with combinations of special values, in up to half their elements."""
        count, generator = math.prod(shape), torch.Generator().manual_seed(0)
        combinations = list(itertools.product(*(domain.specials or (None,) for domain in self.domains)))
        order = torch.randperm(len(combinations), generator=generator)[: count // 2].tolist()
        tensors = []
        for position, domain in enumerate(self.domains):
            values = domain.draw(count, generator)
            if domain.specials:
                values[: len(order)] = torch.tensor([combinations[i][position] for i in order], dtype=values.dtype)
            tensors.append(values.to(domain.dtype or dtype).reshape(() if domain.scalar else shape))
        return tensors

    def check(self, actual, inputs, fast_math=False, tolerance=None):
        """`actual` must agree with the function in float64, or else in float32, as where that overflows on the way."""
        single, double = (self._in(dtype, inputs) for dtype in (torch.float32, torch.float64))
        assert actual.shape == single.shape
        if not actual.dtype.is_floating_point:
            right = actual == single
        else:
            in_fp32 = all(
                domain.dtype or x.dtype == torch.float32 for x, domain in zip(inputs, self.domains, strict=True)
            )
            exact = self.exact and in_fp32 and not fast_math and tolerance is None
            right = self._close(actual, single, 0 if exact else tolerance, fast_math)
            if not self.exact:
                right |= self._close(actual, double, tolerance, fast_math)
            if self.signed_zeros and not fast_math:
                agreed = (single.double() == 0) & (double.double() == 0)
                right &= ~agreed | (actual.double().signbit() == single.double().signbit())
        if fast_math:  # it flushes subnormals
            for x in inputs:
                right |= x.is_floating_point() & _extreme(x.double())
        wrong = (~right).flatten().nonzero().flatten().tolist()
        rows = [[x.expand(actual.shape).flatten()[i].item() for x in (*inputs, actual, single)] for i in wrong[:6]]
        assert not wrong, f"{self.name}: {len(wrong)} wrong, such as (inputs, actual, expected) {rows}"

    def _in(self, dtype, inputs):
        widened = [x if domain.dtype else x.to(dtype) for x, domain in zip(inputs, self.domains, strict=True)]
        return self.function(*(x.clamp(-self.limit, self.limit) if self.limit else x.clone() for x in widened))

    def _close(self, actual, expected, tolerance, fast_math):
        limits, floor = torch.finfo(actual.dtype), self.floor
        if tolerance is None:
            tolerance = 8 * limits.eps if actual.dtype == torch.float32 else 0.55 * limits.eps
        if fast_math:
            tolerance, floor = tolerance + 4e-3, max(floor, 1.0)
        rounded, actual, expected = expected.to(actual.dtype).double(), actual.double(), expected.double()
        # Cancellation happens in fp32, whatever is stored.
        slack = floor * (tolerance if fast_math else min(tolerance, 2e-5)) + limits.tiny * limits.eps * (tolerance > 0)
        near = ((actual - expected).abs() <= tolerance * expected.abs() + slack) & expected.isfinite()
        return near | (actual == rounded) | (actual.isnan() & expected.isnan())


CASES: list[Case] = []


def case(name, function, *domains, **options):
    CASES.append(Case(name, function, domains or (REAL,), **options))


exact = partial(case, exact=True)


def _nonzero(y):
    return y | (y == 0)


# Arithmetic
exact("add", torch.add, REAL, REAL)
exact("sub", torch.sub, REAL, REAL)
exact("mul", torch.mul, WIDE, WIDE)
exact("div", torch.div, _moderate(REAL), _moderate(REAL))
case("div_wide", torch.div, WIDE, WIDE)
exact("div_number", lambda x: x / 3)
exact("reciprocal", torch.reciprocal)
exact("neg", torch.neg)
exact("abs", torch.abs)
exact("rsub", lambda x: 2.5 - x)
case("alpha", lambda x, y: torch.add(x, y, alpha=0.3) + torch.sub(x, y, alpha=2), PLAIN, PLAIN, floor=4)
case("rsub_alpha", lambda x, y: torch.rsub(x, y, alpha=3), PLAIN, PLAIN, floor=4)
case("addcmul", lambda x, y, z: torch.addcmul(x, y, z, value=0.7), PLAIN, PLAIN, PLAIN, floor=4)
case("addcdiv", lambda x, y, z: torch.addcdiv(x, y, z, value=0.7), PLAIN, PLAIN, PLAIN, floor=4)
case("lerp", torch.lerp, PLAIN, PLAIN, UNIT, floor=4, signed_zeros=False)
case("lerp_number", lambda x, y: torch.lerp(x, y, 0.75), PLAIN, PLAIN, floor=4)
for _mode in ("trunc", "floor"):
    exact(f"div_{_mode}", partial(torch.div, rounding_mode=_mode), HALVES, HALVES)
exact("floor_divide", lambda x: x // 0.1, FINITE)
exact("floor_of_quotient", lambda x, y: (x * y / y).floor(), HALVES, HALVES)
exact("fraction_of_product", lambda x, y: x * y - (x * y).floor(), FINITE, FINITE)
# PyTorch's vectorised CPU fmod gives NaN where the quotient overflows.
exact("remainder", torch.remainder, _moderate(HALVES), FINITE)
exact("remainder_of_number", lambda x: 7 % x, FINITE)
exact("fmod", torch.fmod, FINITE, _moderate(HALVES))
for _exponent in (0, 1, 2, 3, 4, 7, 8, 9, -1, -2, -3, 0.5, -0.5, 1.5, 2.0):
    case(f"pow_{_exponent}", lambda x, exponent=_exponent: x**exponent)
case("pow_tensor", torch.pow, REAL, HALVES)
case("pow_base", lambda x: 2.5**x)
exact("square", torch.square)
exact("floor_of_root", lambda x: (x * x).sqrt().floor(), _moderate(HALVES))
case("ldexp", torch.ldexp, REAL, SMALL)

# Rounding, signs, limits
for _name in ("floor", "ceil", "round", "trunc", "frac", "sign", "sgn", "signbit"):
    exact(_name, getattr(torch, _name), HALVES, signed_zeros=_name != "frac")
exact("round_decimals", lambda x: x.round(decimals=2) + x.round(decimals=-1), FINITE)
exact("nan_to_num", torch.nan_to_num, _typed(REAL, torch.float32))
exact("nan_to_num_given", lambda x: x.nan_to_num(1.0, 2.0, -3.0))
exact("copysign", torch.copysign, REAL, FINITE)
exact("heaviside", torch.heaviside, HALVES, REAL)
for _name in ("maximum", "minimum", "max", "min", "fmax", "fmin", "clamp_min", "clamp_max"):
    exact(_name, getattr(torch, _name), REAL, REAL, signed_zeros=False)
exact("clamp", lambda x: x.clamp(-1, 2.5))
exact("clamp_crossed", lambda x: x.clamp(2, -1))
exact("clamp_one_side", lambda x: x.clamp(min=0.5) + x.clamp(max=0.25))
exact("clamp_tensors", torch.clamp, REAL, REAL, REAL, signed_zeros=False)

# Functions
for _name in ("exp", "exp2", "expm1", "erf", "sinh", "cosh", "deg2rad", "rad2deg"):
    case(_name, getattr(torch, _name))
for _name in ("sqrt", "rsqrt", "log", "log2", "log10", "log1p", "atan", "asinh", "acosh", "sin", "cos", "tan"):
    case(_name + "_near_one", getattr(torch, _name), NEAR_ONE)
    case(_name + "_wide", getattr(torch, _name), WIDE)
for _name in ("asin", "acos", "atanh", "erfinv", "log1p"):
    case(_name, getattr(torch, _name), UNIT)
case("erfc", torch.erfc, PLAIN)
case("exp_subnormal", torch.exp, Domain(_uniform(-104, -80), ()), floor=1e-38)
case("sinc", torch.sinc, PLAIN, floor=1)
case("atan2", torch.atan2, REAL, REAL)
case("hypot", torch.hypot, WIDE, WIDE)
case("logaddexp", torch.logaddexp, REAL, REAL, floor=1, signed_zeros=False)
case("logaddexp2", torch.logaddexp2, REAL, REAL, floor=1, signed_zeros=False)
case("logit", torch.logit, UNIT, floor=1)
case("logit_eps", partial(torch.logit, eps=0.125), UNIT, floor=1)
case("xlogy", torch.xlogy, PLAIN, REAL)
case("xlog1py", torch.special.xlog1py, PLAIN, REAL)

# Comparisons, logic and choice
for _name in ("eq", "ne", "lt", "le", "gt", "ge", "logical_and", "logical_or", "logical_xor"):
    exact(_name, getattr(torch, _name), HALVES, HALVES)
for _name in ("isnan", "isinf", "isfinite", "isposinf", "isneginf", "logical_not"):
    exact(_name, getattr(torch, _name))
    exact(_name + "_int", getattr(torch, _name), INT32)
exact("where", torch.where, MASK, REAL, REAL)
exact("where_numbers", lambda x: torch.where(x > 0.5, 1.5, -math.inf))
exact("masked_fill", lambda x, mask: x.masked_fill(mask, -math.inf), REAL, MASK)
exact("masked_fill_tensor", torch.masked_fill, REAL, MASK, scalar(3, torch.int64))
exact("bool_bits", lambda a, b, c: (a & ~b) | (b ^ c), MASK, MASK, MASK)
exact("bool_arithmetic", lambda a, b, c: torch.maximum(a * b, c.sign()) + torch.minimum(a, c), MASK, MASK, MASK)

# Integers wrap at every step
for _domain in (INT8, UINT8, INT16, INT32, INT64):
    _type = str(_domain.dtype).removeprefix("torch.")
    exact(f"{_type}_wraps", lambda x, y: ((x + y) >> 1) ^ ((x * y) >> 2) ^ ((x - y) >> 3) ^ (-x >> 4), _domain, _domain)
    exact(f"{_type}_bits", lambda x, y: ((~x >> 1) & y) | (x ^ 5), _domain, _domain)
    exact(f"{_type}_shifts", lambda x, n: ((x << n) >> 1) ^ (x >> n), _domain, integers(_domain.dtype, 70))
    exact(f"{_type}_floor_divide", lambda x, y: x // _nonzero(y), _domain, _domain)
    exact(f"{_type}_remainder", lambda x, y: x % _nonzero(y), _domain, _domain)
    exact(f"{_type}_limits", lambda x, y: x.abs().clamp(3, 100) + x.sign() + x.relu().minimum(y), _domain, _domain)
exact("int_div_trunc", lambda x, y: torch.div(x, _nonzero(y), rounding_mode="trunc"), INT64, INT64)
exact("int_fmod", lambda x, y: torch.fmod(x, _nonzero(y)), INT32, INT32)
exact("int_pow", lambda x, n: x**n + x**3 + x**11 + 2 ** n.abs(), INT32, SMALL)
exact("int_rounding", lambda x: x.floor() + x.ceil() + x.round() + x.trunc() + x.nan_to_num() + x.signbit(), INT32)
exact("named_shifts", lambda x: torch.bitwise_left_shift(x, 3) + torch.bitwise_right_shift(x, 2), INT32)

# Promotion
exact("int_true_divide", torch.div, INT32, INT16)
case("int_functions", lambda x: x.exp() + x.sigmoid() + x.abs().sqrt(), SMALL)
exact("int_times_float", lambda x: x * 0.5, INT64)
exact("mixed_signs", torch.add, INT8, UINT8)
exact("mixed_signs_compared", torch.lt, INT8, UINT8)
exact("int_compared_with_float", lambda x: x < 2.5, SMALL)
exact("int_compared_in_float", torch.eq, INT32, _typed(Domain(_uniform(0, 9), (2.0**31,)), torch.float32))
exact("long_compared_exactly", lambda x: x == 2**63 - 2, INT64)
exact("number_is_weak", lambda x: (x + 100) >> 1, INT8)
exact("number_wraps_to_compare", lambda x: x < 300, UINT8)
exact("zero_dim_is_weak", lambda x, y: (x + y) >> 1, INT8, scalar(100, torch.int64))
exact("zero_dim_wraps_to_compare", torch.lt, INT8, scalar(200, torch.int64))
exact("zero_dim_double", lambda x, y: x * y, REAL, scalar(0.75, torch.float64))
exact("bool_plus_number", lambda mask: mask + 2, MASK)
exact("bool_times_float", torch.mul, MASK, REAL)
exact("int_clamped_by_float", lambda x: x.clamp(-2.5, 3), SMALL)

# Casts and bit views
for _dtype in (torch.bfloat16, torch.float16, E4M3, E5M2):
    _type = str(_dtype).removeprefix("torch.")
    _bits = torch.int16 if _dtype.itemsize == 2 else torch.uint8
    _limit = 448 if _dtype == E4M3 else None  # we always saturate; PyTorch 2.11 gives NaN
    exact(f"to_{_type}", lambda x, dtype=_dtype: x.to(dtype), _typed(EDGES, torch.float32), limit=_limit)
    exact(f"through_{_type}", lambda x, dtype=_dtype: x.to(dtype).float(), _typed(EDGES, torch.float32), limit=_limit)
    exact(f"from_{_type}", lambda x: x.float(), _typed(EDGES, _dtype))
    exact(f"bits_of_{_type}", lambda x, dtype=_dtype, bits=_bits: x.float().to(dtype).view(bits), FINITE)
    exact(f"bits_as_{_type}", lambda x, dtype=_dtype: x.view(dtype).float(), integers(_bits, 2**15))
for _dtype in (torch.int8, torch.uint8, torch.int16, torch.uint16, torch.int32, torch.uint32, torch.int64, torch.bool):
    _type = str(_dtype).removeprefix("torch.")
    exact(f"float_to_{_type}", lambda x, dtype=_dtype: (x if dtype.is_signed else x.abs()).to(dtype), FINITE)
    exact(f"long_through_{_type}", lambda x, dtype=_dtype: x.to(dtype).float(), INT64)
exact("rounding_error", lambda x: x.float() - x.float().bfloat16().float(), FINITE)
exact("float_to_bool_specials", lambda x: x.bool())
exact("double_to_float", lambda x: x.float(), _typed(REAL, torch.float64))
exact("power_of_two_below", lambda x: (x.float().view(torch.int32) & 0x7F800000).view(torch.float32), WIDE)
exact("signed_view", lambda x: x.view(torch.int8) >> 1, UINT8)
exact("quantize", lambda x: (x.float() / 0.5).round().clamp(-128, 127).to(torch.int8), FINITE)

# Copies and fills
exact("clone", lambda x: aten.alias(x.clone().detach()))
exact("copy", lambda x, y: torch.empty_like(x).copy_(y), REAL, SMALL)
exact("fills_like", lambda x: torch.zeros_like(x) + torch.ones_like(x) * torch.full_like(x, 2.5))
exact("fills_new", lambda x: x.new_zeros(x.shape) + x.new_ones(1) * x.new_full((), -3))
exact("fills", lambda x: x + torch.zeros(1, device=x.device) + torch.ones((), device=x.device))
exact("full", lambda x: x + torch.full((), 2**40 + 1, device=x.device), SMALL)
exact(
    "fill",
    lambda x, y: x.clone().fill_(2) + x.clone().zero_() + x.new_empty(x.shape).fill_(y),
    REAL,
    scalar(5, torch.int32),
)

exact("functional_fills", lambda x, y: aten.fill(x, 2) + aten.zero(x) + aten.copy(x, y), REAL, SMALL)

# Activations
ACTIVATIONS = {
    **{name: getattr(F, name) for name in ("relu", "relu6", "hardtanh", "elu", "selu", "celu", "leaky_relu", "rrelu")},
    **{name: getattr(F, name) for name in ("gelu", "silu", "mish", "softplus", "softsign", "logsigmoid")},
    **{name: getattr(F, name) for name in ("softshrink", "hardshrink", "tanhshrink", "hardsigmoid", "hardswish")},
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "threshold": lambda x: F.threshold(x, 0.5, -2.0),
    "hardtanh_given": lambda x: F.hardtanh(x, -2.0, 0.5),
    "elu_given": lambda x: F.elu(x, 0.5),
    "celu_given": lambda x: F.celu(x, 2.5),
    "leaky_relu_given": lambda x: F.leaky_relu(x, 1.5),
    "rrelu_given": lambda x: F.rrelu(x, 0.25, 0.5),
    "softplus_given": lambda x: F.softplus(x, 2.0, 6.0),
    "softshrink_given": lambda x: F.softshrink(x, 2.0),
}
_FLOORS = {"gelu": 1, "gelu_tanh": 1e-2, "tanhshrink": 1}
for _name, _function in ACTIVATIONS.items():
    _signed = _name not in ("gelu", "relu", "relu6", "softshrink", "softshrink_given", "logsigmoid", "tanhshrink")
    case(_name, _function, floor=_FLOORS.get(_name, Case.floor), signed_zeros=_signed)
case("prelu", F.prelu, REAL, Domain(lambda count, generator: torch.tensor([0.25]), (), scalar=True))
case("swiglu", lambda gate, up: F.silu(gate) * up, REAL, PLAIN)
case("soft_cap", lambda x: 30 * torch.tanh(x / 30))

# What autograd calls for their gradients
_GRADIENTS = {
    "threshold": lambda g, x: aten.threshold_backward(g, x, 0.5),
    "hardtanh": lambda g, x: aten.hardtanh_backward(g, x, -1.0, 2.5),
    "leaky_relu": lambda g, x: aten.leaky_relu_backward(g, x, 0.25, False),
    "prelu_input": lambda g, x: aten._prelu_kernel_backward(g, x, g)[0],
    "prelu_slope": lambda g, x: aten._prelu_kernel_backward(g, x, g)[1],
    "rrelu": lambda g, x: aten.rrelu_with_noise_backward(g, x, x, 0.25, 0.5, False, False),
    "elu": lambda g, x: aten.elu_backward(g, 0.5, 1.5, 2.0, False, x),
    "elu_result": lambda g, x: aten.elu_backward(g, 0.5, 1.5, 2.0, True, x),
    "gelu": aten.gelu_backward,
    "gelu_tanh": partial(aten.gelu_backward, approximate="tanh"),
    "silu": aten.silu_backward,
    "mish": aten.mish_backward,
    "softplus": lambda g, x: aten.softplus_backward(g, x, 2.0, 6.0),
    "logsigmoid": lambda g, x: aten.log_sigmoid_backward(g, x, aten.log_sigmoid_forward(x)[1]),
    "softshrink": lambda g, x: aten.softshrink_backward(g, x, 0.5),
    "hardshrink": lambda g, x: aten.hardshrink_backward(g, x, 0.5),
    "hardsigmoid": aten.hardsigmoid_backward,
    "hardswish": aten.hardswish_backward,
    "sigmoid": aten.sigmoid_backward,
    "tanh": aten.tanh_backward,
    "logit": aten.logit_backward,
    "logit_eps": lambda g, x: aten.logit_backward(g, x, 0.125),
}
# At NaN, PyTorch's own vectorised and scalar loops disagree on these.
_UNSETTLED = ("hardtanh", "elu", "elu_result", "softshrink", "hardshrink", "hardswish", "logit_eps")
for _name, _function in _GRADIENTS.items():
    _domain = replace(REAL, specials=SPECIALS[1:]) if _name in _UNSETTLED else REAL
    case(_name + "_backward", _function, PLAIN, _domain, floor=4, signed_zeros=False)
