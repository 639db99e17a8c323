// Lets g++ compile types.cuh and math.cuh. The approximate instructions are given errors of about PTX's bounds.
#pragma once

#include <math.h>
#include <string.h>

#define __device__
#define __forceinline__ inline

namespace shim {

inline unsigned bits_of(float x) {
  unsigned bits;
  memcpy(&bits, &x, sizeof bits);
  return bits;
}

inline float flush(float x) { return fabsf(x) < 0x1p-126f ? copysignf(0.0f, x) : x; }

// Up or down, as the operand's bits happen to fall.
inline double wobble(float x) { return bits_of(x) * 2654435761u >> 31 ? 1.0 : -1.0; }

// The hardware does give exact results where a float can hold them, such as 1 / 2.
inline float inexact(float x, double exact, double error) {
  return float(exact) == exact ? exact : exact * (1 + error * wobble(x));
}

// The code of the nearest value of a small float format, ties to even, and at most `highest`.
inline unsigned encode(float x, int exponent_bits, int mantissa_bits, unsigned highest) {
  const int width = exponent_bits + mantissa_bits, lowest_exponent = 2 - (1 << (exponent_bits - 1));
  if (isnan(x)) return (1u << width) - 1;
  const int exponent = fmin(fmax(logb(x), lowest_exponent), 128);
  const double significand = rint(ldexp(fabs(double(x)), mantissa_bits - exponent));
  const double code = ldexp(exponent - lowest_exponent, mantissa_bits) + significand;
  return (signbit(x) ? 1u << width : 0) | unsigned(fmin(code, highest));
}

inline float decode(unsigned code, int exponent_bits, int mantissa_bits) {
  const int field = code >> mantissa_bits & ((1 << exponent_bits) - 1), bias = (1 << (exponent_bits - 1)) - 1;
  const int significand = (code & ((1 << mantissa_bits) - 1)) + (field ? 1 << mantissa_bits : 0);
  const float size = ldexp(significand, (field ? field : 1) - bias - mantissa_bits);
  return code >> (exponent_bits + mantissa_bits) ? -size : size;
}

}  // namespace shim

inline unsigned cvt_bf16x2(float low, float high) {
  return shim::encode(low, 8, 7, 0x7f80) | shim::encode(high, 8, 7, 0x7f80) << 16;
}

inline unsigned cvt_f16x2(float low, float high) {
  return shim::encode(low, 5, 10, 0x7c00) | shim::encode(high, 5, 10, 0x7c00) << 16;
}

inline unsigned short cvt_e4m3x2(float low, float high) {
  return shim::encode(low, 4, 3, 0x7e) | shim::encode(high, 4, 3, 0x7e) << 8;
}

inline unsigned short cvt_e5m2x2(float low, float high) {
  return shim::encode(low, 5, 2, 0x7b) | shim::encode(high, 5, 2, 0x7b) << 8;
}

inline unsigned cvt_f16x2_from_e4m3x2(unsigned short codes) {
  const auto value = [](unsigned code) { return (code & 0x7f) == 0x7f ? NAN : shim::decode(code, 4, 3); };
  return cvt_f16x2(value(codes & 0xff), value(codes >> 8));
}

inline float cvt_f32_from_f16(unsigned short bits) {
  if ((bits & 0x7fff) > 0x7c00) return NAN;
  return shim::decode(bits, 5, 10) * ((bits & 0x7fff) == 0x7c00 ? INFINITY : 1.0f);
}

// The C library declares some of CUDA's intrinsic names, without defining them.
#define __log2f shim_log2f
#define rsqrtf shim_rsqrtf

inline float __fmul_rn(float x, float y) {
  volatile float product = x * y;
  return product;
}

inline float __log2f(float x) { return x == 1 ? 0 : log2(double(x)) + 0x1p-22 * shim::wobble(x); }
inline float rsqrtf(float x) { return shim::inexact(x, 1 / sqrt(double(x)), 0x1p-24); }

inline float erfinvf(float x) {
  if (!(fabsf(x) < 1)) return fabsf(x) == 1 ? x * INFINITY : NAN;
  double y = 0;
  for (int step = 0; step < 30; ++step) y += (fabsf(x) - erf(y)) * exp(y * y) / M_2_SQRTPI;
  return copysign(y, x);
}

namespace math {

inline float ex2_ftz(float x) { return shim::flush(shim::inexact(x, exp2(double(x)), 0x1p-23)); }
inline float lg2_ftz(float x) { return __log2f(shim::flush(x)); }
inline float rcp_ftz(float x) { return shim::flush(shim::inexact(x, 1.0 / shim::flush(x), 0x1p-25)); }
inline float rsqrt_ftz(float x) { return rsqrtf(shim::flush(x)); }
inline float sqrt_approx(float x) { return shim::inexact(x, ::sqrt(double(x)), 0x1p-24); }
inline float sqrt_ftz(float x) { return sqrt_approx(shim::flush(x)); }
inline float tanh_approx(float x) { return shim::inexact(x, ::tanh(double(x)), 0x1p-11 * (1 - tanhf(fabsf(x)))); }

inline float max_or_nan(float x, float y) {
  if (isnan(x) || isnan(y)) return NAN;
  return x > y || (x == y && signbit(y)) ? x : y;
}

inline float min_or_nan(float x, float y) { return -max_or_nan(-x, -y); }

}  // namespace math
