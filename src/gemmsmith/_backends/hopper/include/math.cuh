// Scalar functions for generated epilogues. None makes a call or needs a stack frame: either would serialise wgmma.
#pragma once

#include "types.cuh"

// How well a value must be computed: errors may show; they vanish in 16 bits; a few ulp; the last bit counts.
enum class Accuracy { fast, half, single, exact };

namespace math {

// A host compiler is given its own versions of these. Those marked ftz take subnormals for zero.
#ifdef __CUDACC__
#define UNARY_INSTRUCTION(name, instruction)        \
  DEVICE float name(float x) {                      \
    float y;                                        \
    asm(instruction " %0, %1;" : "=f"(y) : "f"(x)); \
    return y;                                       \
  }
UNARY_INSTRUCTION(ex2_ftz, "ex2.approx.ftz.f32")
UNARY_INSTRUCTION(lg2_ftz, "lg2.approx.ftz.f32")
UNARY_INSTRUCTION(rcp_ftz, "rcp.approx.ftz.f32")
UNARY_INSTRUCTION(rsqrt_ftz, "rsqrt.approx.ftz.f32")
UNARY_INSTRUCTION(sqrt_ftz, "sqrt.approx.ftz.f32")
UNARY_INSTRUCTION(sqrt_approx, "sqrt.approx.f32")
UNARY_INSTRUCTION(tanh_approx, "tanh.approx.f32")
#undef UNARY_INSTRUCTION

DEVICE float max_or_nan(float x, float y) {
  float larger;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(larger) : "f"(x), "f"(y));
  return larger;
}

DEVICE float min_or_nan(float x, float y) {
  float smaller;
  asm("min.NaN.f32 %0, %1, %2;" : "=f"(smaller) : "f"(x), "f"(y));
  return smaller;
}
#endif

constexpr float LOG2_E = 1.44269504f;
constexpr float LN_2 = 0.693147181f;

DEVICE float infinity() { return bit_cast<float>(0x7f800000); }
DEVICE float not_a_number() { return bit_cast<float>(0x7fc00000); }

// Both sides are computed first: a branch per element costs far more than the side that is thrown away.
DEVICE float select(bool condition, float if_true, float if_false) { return condition ? if_true : if_false; }

// Coefficients run from the constant term up.
DEVICE float polynomial(float, float constant) { return constant; }

template <class... Rest>
DEVICE float polynomial(float x, float constant, Rest... rest) {
  return fmaf(polynomial(x, rest...), x, constant);
}

// From `single` up this is correctly rounded for quotients above 2^-100, and within a few ulp below.
// The built-in division calls a subroutine for rare operands.
template <Accuracy accuracy>
DEVICE float divide(float x, float y) {
  if constexpr (accuracy == Accuracy::fast) return x * rcp_ftz(y);
  // A power of two brings y near 1, where its reciprocal can neither overflow nor be flushed.
  const u32 exponent = bit_cast<u32>(y) & 0x7f800000;
  const float scale = bit_cast<float>(0x7e800000 - (exponent < 0x7e000000 ? exponent : 0x7e000000));
  x *= scale;
  y *= scale;
  float inverse = rcp_ftz(y);
  if constexpr (accuracy == Accuracy::half) return x * inverse;
  inverse = fmaf(inverse, fminf(fmaf(-y, inverse, 1.0f), 1.0f), inverse);  // fminf drops the NaN of 0 * inf
  const float rough = x * inverse;
  const float refined = fmaf(fmaf(-y, rough, x), inverse, rough);
  return select(fabsf(refined) > 0.0f, refined, rough);  // refining spoils infinities and the sign of zero
}

// Correctly rounded from `single` up.
template <Accuracy accuracy>
DEVICE float sqrt(float x) {
  if constexpr (accuracy == Accuracy::fast) return sqrt_ftz(x);
  if constexpr (accuracy == Accuracy::half) return sqrt_approx(x);
  const bool tiny = x < 0x1p-64f;  // the residual below would underflow
  const float scaled = x * select(tiny, 0x1p64f, 1.0f);
  const float inverse = rsqrt_ftz(scaled);
  const float rough = scaled * inverse;
  const float root = fmaf(fmaf(-rough, rough, scaled), 0.5f * inverse, rough) * select(tiny, 0x1p-32f, 1.0f);
  return select(x == 0.0f || x == infinity(), x, root);
}

template <Accuracy accuracy>
DEVICE float rsqrt(float x) {
  if constexpr (accuracy == Accuracy::fast) return rsqrt_ftz(x);
  if constexpr (accuracy == Accuracy::exact) return divide<accuracy>(1.0f, sqrt<accuracy>(x));
  return rsqrtf(x);
}

template <Accuracy accuracy>
DEVICE float exp(float x) {
  if constexpr (accuracy == Accuracy::fast) return ex2_ftz(x * LOG2_E);
  if constexpr (accuracy >= Accuracy::single) return expf(x);
  const float root = ex2_ftz(x * (0.5f * LOG2_E));  // squaring is the cheapest way to reach subnormal results
  return root * root;
}

// The hardware's error is absolute near a function's zero, so this and the next few use a series there.
template <Accuracy accuracy>
DEVICE float expm1(float x) {
  if constexpr (accuracy >= Accuracy::single) return expm1f(x);
  const float direct = ex2_ftz(x * LOG2_E) - 1.0f;
  if constexpr (accuracy == Accuracy::fast) return direct;
  return select(fabsf(x) < 0.125f, x * polynomial(x, 1.0f, 1.0f / 2, 1.0f / 6, 1.0f / 24), direct);
}

DEVICE float log_near_one(float excess, float direct) {
  return select(fabsf(excess) < 0.0625f, excess * polynomial(excess, 1.0f, -1.0f / 2, 1.0f / 3, -1.0f / 4), direct);
}

template <Accuracy accuracy>
DEVICE float log(float x) {
  if constexpr (accuracy == Accuracy::fast) return lg2_ftz(x) * LN_2;
  if constexpr (accuracy >= Accuracy::single) return logf(x);
  return log_near_one(x - 1.0f, __log2f(x) * LN_2);
}

template <Accuracy accuracy>
DEVICE float log1p(float x) {
  if constexpr (accuracy >= Accuracy::single) return log1pf(x);
  const float direct = lg2_ftz(1.0f + x) * LN_2;
  return accuracy == Accuracy::fast ? direct : log_near_one(x, direct);
}

template <Accuracy accuracy>
DEVICE float tanh(float x) {
  if constexpr (accuracy == Accuracy::fast) return tanh_approx(x);
  if constexpr (accuracy >= Accuracy::single) return tanhf(x);
  const float direct = fmaf(rcp_ftz(1.0f + ex2_ftz(x * (2 * LOG2_E))), -2.0f, 1.0f);
  return select(fabsf(x) < 0.0625f, x * polynomial(x * x, 1.0f, -1.0f / 3), direct);
}

// sigmoid(x * (linear + cubic * x^2)), with each formula's own factor folded into the two coefficients.
template <Accuracy accuracy, bool has_cubic>
DEVICE float logistic(float x, float linear, float cubic) {
  const auto argument = [&](float factor) {
    return x * (has_cubic ? fmaf(x * x, cubic * factor, linear * factor) : linear * factor);
  };
  if constexpr (accuracy == Accuracy::fast) return fmaf(tanh_approx(argument(0.5f)), 0.5f, 0.5f);
  if constexpr (accuracy == Accuracy::half) return rcp_ftz(1.0f + ex2_ftz(argument(-LOG2_E)));
  return 0.25f * rcp_ftz(fmaf(expf(argument(-1.0f)), 0.25f, 0.25f));  // the quarter keeps subnormal results
}

template <Accuracy accuracy>
DEVICE float sigmoid(float x) {
  return logistic<accuracy, false>(x, 1.0f, 0.0f);
}

// (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x^3))) / 2
template <Accuracy accuracy>
DEVICE float tanh_cdf(float x) {
  return logistic<accuracy, true>(x, 1.59576912f, 1.59576912f * 0.044715f);
}

// normal_cdf(-|x|) within 3e-7, from a minimax fit to its log2. The fit falls without end, so x needs no clamp.
DEVICE float normal_tail(float x) {
  return ex2_ftz(polynomial(fabsf(x), -1.0f, -1.15111713f, -0.459105243f, -0.0527926789f, 7.46298013e-3f,
                            -4.21110443e-4f, -7.66237718e-5f, 1.78002998e-5f, -1.13930664e-6f));
}

template <Accuracy accuracy>
DEVICE float normal_cdf(float x) {
  if constexpr (accuracy == Accuracy::fast) return tanh_cdf<accuracy>(x);
  if constexpr (accuracy >= Accuracy::single) return fmaf(erff(x * 0.707106781f), 0.5f, 0.5f);
  const float tail = normal_tail(x);
  return select(x > 0.0f, 1.0f - tail, tail);
}

template <Accuracy accuracy>
DEVICE float erf(float x) {
  if constexpr (accuracy >= Accuracy::single) return erff(x);
  const float direct = copysignf(fmaf(normal_tail(x * 1.41421356f), -2.0f, 1.0f), x);
  if constexpr (accuracy == Accuracy::fast) return direct;
  return select(fabsf(x) < 0.0625f, x * polynomial(x * x, 1.12837917f, -1.12837917f / 3), direct);
}

// x / 2pi, less the nearest whole number. sinf does this with an array on the stack.
DEVICE double turns(float x) {
  // 106 bits of 1 / 2pi. A huge x is a multiple of 2^33 or 2^69: the leading bits would add only whole turns.
  const bool large = fabsf(x) >= 0x1p56f, huge = fabsf(x) >= 0x1p92f;
  const double high = huge ? 0x1.c2757d1f534dep-70 : large ? 0x1.391054a7f09d6p-36 : 0x1.45f306dc9c883p-3;
  const double low = huge ? -0x1.f924eb53361dep-125 : large ? -0x1.70565911f924fp-93 : -0x1.6b01ec5417056p-57;
  const double wide = x;
  const double part = fma(wide, low, fma(wide, high, -rint(wide * high)));
  return part - rint(part);
}

// For up to a quarter of a turn either way.
DEVICE float sin_of_turns(double part) {
  const float angle = float(part * 6.283185307179586);
  const float square = angle * angle;
  const float fit = polynomial(square, -0.166666595f, 8.33306623e-3f, -1.98096014e-4f, 2.60577723e-6f);
  return fmaf(angle * square, fit, angle);
}

DEVICE float sin(float x) {
  const double part = turns(x);
  return select(x == 0.0f, x, sin_of_turns(fabs(part) > 0.25 ? copysign(0.5, part) - part : part));
}

DEVICE float cos(float x) { return sin_of_turns(0.25 - fabs(turns(x))); }

DEVICE u32 magnitude(int x) { return x < 0 ? -u32(x) : u32(x); }
DEVICE u64 magnitude(i64 x) { return x < 0 ? -u64(x) : u64(x); }

template <class Integer>
DEVICE Integer absolute(Integer x) {
  return Integer(magnitude(x));
}

DEVICE u32 unsigned_quotient(u32 x, u32 y) { return x / y; }

// The built-in 64-bit division is a subroutine. Here two estimates, each a little short, leave at most one to add.
DEVICE u64 unsigned_quotient(u64 x, u64 y) {
  const double divisor = double(y);
  double inverse = rcp_ftz(float(divisor));
  inverse = fma(inverse, fma(-divisor, inverse, 1.0 - 0x1p-40), inverse);
  u64 whole = u64(double(x) * inverse);
  whole += u64(double(x - whole * y) * inverse);
  return whole + (x - whole * y >= y);
}

// Rounds towards zero. Lanes past the edge of a tensor divide by zero, which must be harmless.
template <class Integer>
DEVICE Integer quotient(Integer x, Integer y) {
  const auto whole = unsigned_quotient(magnitude(x), magnitude(y) + (y == 0));
  return Integer((x < 0) != (y < 0) ? -whole : whole);
}

template <class Integer>
DEVICE Integer power(Integer base, Integer exponent) {
  if (exponent < 0 && magnitude(base) != 1) return 0;
  decltype(magnitude(base)) result = 1, square = base;
#pragma unroll 1
  for (auto bits = magnitude(exponent); bits != 0; bits >>= 1, square *= square) {
    if (bits & 1) result *= square;
  }
  return Integer(result);
}

// As in PyTorch, a count that is negative or too large shifts everything out.
template <class Integer>
DEVICE Integer shift_left(Integer x, Integer count) {
  using Unsigned = decltype(magnitude(x));
  return Unsigned(count) < 8 * sizeof(x) ? Integer(Unsigned(x) << count) : 0;
}

template <class Integer>
DEVICE Integer shift_right(Integer x, Integer count) {
  using Unsigned = decltype(magnitude(x));
  constexpr Unsigned most = 8 * sizeof(x) - 1;
  return x >> (Unsigned(count) < most ? Unsigned(count) : most);
}

}  // namespace math
