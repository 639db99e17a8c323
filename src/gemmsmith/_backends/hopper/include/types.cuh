// Storage types, and conversions between them and the types that registers carry.
#pragma once

#define DEVICE __device__ __forceinline__

using i8 = signed char;
using i16 = short;
using i64 = long long;
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

struct bf16 { u16 bits; };
struct f16 { u16 bits; };
struct e4m3 { u8 bits; };
struct e5m2 { u8 bits; };

// Two neighbours in memory, `low` first.
template <class T>
struct alignas(2 * sizeof(T)) Pair {
  T low, high;
};

// A division takes 150 cycles, and a short kernel would spend a tenth of its time on them. This is exact below 2^31.
struct Divisor {
  u32 value, multiplier, shift;

  DEVICE u32 quotient(u32 n) const { return (u32(u64(n) * multiplier >> 32) + n) >> shift; }
  DEVICE u32 remainder(u32 n) const { return n - quotient(n) * value; }
};

template <class A, class B> constexpr bool is_same = false;
template <class A> constexpr bool is_same<A, A> = true;

template <bool First, class A, class B> struct Chosen { using Type = A; };
template <class A, class B> struct Chosen<false, A, B> { using Type = B; };
template <bool First, class A, class B> using Either = typename Chosen<First, A, B>::Type;
struct None {};

template <class To, class From>
DEVICE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

// A host compiler is given its own versions of these, so that all else can be tested without a GPU.
#ifdef __CUDACC__
// In each packed cvt, the first source becomes the high half.
DEVICE u32 cvt_bf16x2(float low, float high) {
  u32 bits;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  return bits;
}

DEVICE u32 cvt_f16x2(float low, float high) {
  u32 bits;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  return bits;
}

DEVICE u16 cvt_e4m3x2(float low, float high) {
  u16 bits;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(bits) : "f"(high), "f"(low));
  return bits;
}

DEVICE u16 cvt_e5m2x2(float low, float high) {
  u16 bits;
  asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(bits) : "f"(high), "f"(low));
  return bits;
}

DEVICE u32 cvt_f16x2_from_e4m3x2(u16 codes) {
  u32 bits;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(bits) : "h"(codes));
  return bits;
}

DEVICE float cvt_f32_from_f16(u16 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}
#endif

DEVICE float widen(float x) { return x; }
DEVICE float widen(double x) { return float(x); }
DEVICE float widen(bf16 x) { return bit_cast<float>(u32(x.bits) << 16); }
DEVICE float widen(f16 x) { return cvt_f32_from_f16(x.bits); }
DEVICE float widen(e4m3 x) { return cvt_f32_from_f16(u16(cvt_f16x2_from_e4m3x2(x.bits))); }
DEVICE float widen(e5m2 x) { return cvt_f32_from_f16(u16(x.bits << 8)); }
DEVICE bool widen(bool x) { return x; }
DEVICE int widen(i8 x) { return x; }
DEVICE int widen(u8 x) { return x; }
DEVICE int widen(i16 x) { return x; }
DEVICE int widen(u16 x) { return x; }
DEVICE int widen(int x) { return x; }
DEVICE i64 widen(u32 x) { return x; }
DEVICE i64 widen(i64 x) { return x; }

template <class T, class Carried>
DEVICE void widen_pair(Pair<T> pair, Carried& low, Carried& high) {
  if constexpr (is_same<T, bf16>) {
    const u32 bits = bit_cast<u32>(pair);
    low = bit_cast<float>(bits << 16);
    high = bit_cast<float>(bits & 0xffff0000);
  } else if constexpr (is_same<T, e4m3>) {
    widen_pair(bit_cast<Pair<f16>>(cvt_f16x2_from_e4m3x2(bit_cast<u16>(pair))), low, high);
  } else {
    low = widen(pair.low);
    high = widen(pair.high);
  }
}

// Rounds to nearest even. As in PyTorch, e4m3 saturates, the other floats overflow to infinity, and integers wrap.
template <class T, class Carried>
DEVICE Pair<T> narrow_pair(Carried low, Carried high) {
  if constexpr (is_same<T, bf16>) {
    return bit_cast<Pair<T>>(cvt_bf16x2(low, high));
  } else if constexpr (is_same<T, f16>) {
    return bit_cast<Pair<T>>(cvt_f16x2(low, high));
  } else if constexpr (is_same<T, e4m3>) {
    return bit_cast<Pair<T>>(cvt_e4m3x2(low, high));
  } else if constexpr (is_same<T, e5m2>) {
    // The instruction can only saturate. Infinity is the next code up.
    constexpr float overflow = 61440.0f;
    const u32 carry = (fabsf(low) >= overflow ? 0x1 : 0) + (fabsf(high) >= overflow ? 0x100 : 0);
    return bit_cast<Pair<T>>(u16(cvt_e5m2x2(low, high) + carry));
  } else {
    return {T(low), T(high)};
  }
}

template <class T, class Carried>
DEVICE T narrow(Carried x) {
  return narrow_pair<T>(x, Carried(0)).low;
}

// The nearest value that a T can hold, still as a float.
template <class T>
DEVICE float round_to(float x) {
  if constexpr (is_same<T, bf16>) {
    return bit_cast<float>(cvt_bf16x2(0.0f, x));  // above sixteen zeros, a bf16 is already a float
  } else {
    return widen(narrow<T>(x));
  }
}
