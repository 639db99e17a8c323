// From a weight's codes to 16-bit values, two at a time. Each value is rounded once, from its exact product.
#pragma once
#include "scales.cuh"

// The codes that come eight to a word. Nibbles j and j + 4 are neighbours along the sum.
struct i4 {};
struct e2m1 {};
struct e8m0 { u8 bits; };

template <class Code> constexpr bool IS_PACKED = is_same<Code, i4> || is_same<Code, e2m1>;

DEVICE float widen(e8m0 x) { return bit_cast<float>(x.bits == 255 ? 0x7fc00000 : max(u32(x.bits) << 23, 1u << 22)); }

// What one block of one row of the weight needs. `Scale` and `Zero` may be None.
template <class Half, class Code, class Scale, class Zero>
struct Decoder {
  static constexpr bool IS_BF16 = is_same<Half, bf16>, IS_FP8 = is_same<Code, e4m3> || is_same<Code, e5m2>;
  static constexpr bool HAS_INTEGER_ZERO = is_same<Zero, u8> || is_same<Zero, i8>, HAS_FLOAT_ZERO = is_same<Zero, Scale> && !is_same<Zero, None>;
  // A small integer in the low bits of this is added to it: 128 in bf16, 1024 in fp16.
  static constexpr u32 BASE = IS_BF16 ? 0x4300'4300 : 0x6400'6400;
  // The bits of an e2m1 code, moved into a Half's fields, are its value over this.
  static constexpr float E2M1_UNIT = IS_BF16 ? 0x1p126f : 0x1p14f;
  // An e4m3 scale takes all of that factor that it has room for, and leaves REST for the finished sum.
  static constexpr bool TAKES_UNIT = is_same<Code, e2m1> && is_same<Scale, e4m3>;
  static constexpr float REST = !TAKES_UNIT ? 1 : IS_BF16 ? 256 : 128;
  static constexpr bool SCALES_IN_HALF = is_same<Scale, Half> || TAKES_UNIT || (is_same<Scale, e8m0> && IS_BF16);

  u32 integer_zero, half_scale, half_zero;
  float scale, zero;

  DEVICE static u32 twice(float value) { return bit_cast<u32>(narrow_pair<Half>(value, value)); }

  DEVICE Decoder(Scale given_scale, Zero given_zero) {
    if constexpr (!is_same<Scale, None>) scale = widen(given_scale);
    if constexpr (is_same<Scale, Half>) half_scale = given_scale.bits * 0x1'0001u;
    else if constexpr (TAKES_UNIT) half_scale = twice(scale * (E2M1_UNIT / REST));
    else if constexpr (SCALES_IN_HALF) half_scale = max(given_scale.bits * 0x80'0080u, 0x40'0040u);  // NaN gives infinity
    if constexpr (HAS_FLOAT_ZERO) zero = widen(given_zero), half_zero = twice(zero);
    if constexpr (is_same<Zero, u8>) integer_zero = given_zero * 0x1'0001u + BASE;
    else if constexpr (is_same<Zero, i8>) integer_zero = twice(given_zero);
    else integer_zero = 0x8'0008 + BASE;
  }

  // Of packed codes, pair j of a word. Otherwise `bits` holds two codes.
  DEVICE u32 unscaled(u32 bits, int j) const {
    if constexpr (is_same<Code, i4>) {
      return subtract_pairs<Half>(and_or(bits >> 4 * j, 0xf'000f, BASE), integer_zero);
    } else if constexpr (is_same<Code, e2m1>) {
      const int at = j % 2 * 4;
      const u32 codes = bits >> j / 2 * 8 & 0xf'000f << at;
      const u32 moved = IS_BF16 ? codes * (0x1040 >> at) & 0x81c0'81c0 : (codes << 9 - at | codes << 12 - at) & 0x8e00'8e00;
      return TAKES_UNIT ? moved : multiply_pairs<Half>(moved, IS_BF16 ? 0x7e80'7e80 : 0x7400'7400);
    } else if constexpr (is_same<Code, i8>) {
      // bf16 has room for seven bits. The sign bit, in its place, doubles the base.
      const u32 spread = __byte_perm(bits, 0, 0x4140);
      const u32 value = subtract_pairs<Half>(and_or(spread, 0x7f'007f, BASE), and_or(spread, 0x80'0080, BASE));
      return HAS_INTEGER_ZERO ? subtract_pairs<Half>(value, integer_zero) : value;
    } else {
      const u32 halves = is_same<Code, e4m3> ? cvt_f16x2_from_e4m3x2(bits) : __byte_perm(bits, 0, 0x1404);
      float low, high;
      widen_pair(bit_cast<Pair<f16>>(halves), low, high);
      return IS_BF16 && (is_same<Scale, None> || SCALES_IN_HALF) ? cvt_bf16x2(low, high) : halves;
    }
  }

  DEVICE u32 operator()(u32 bits, int j) const {
    const u32 values = unscaled(bits, j);
    if constexpr (is_same<Scale, None>) {
      return values;
    } else if constexpr (SCALES_IN_HALF) {
      return HAS_FLOAT_ZERO ? multiply_add_pairs<Half>(values, half_scale, half_zero) : multiply_pairs<Half>(values, half_scale);
    } else {
      float low, high;
      if constexpr (IS_FP8) widen_pair(bit_cast<Pair<f16>>(values), low, high);
      else widen_pair(bit_cast<Pair<Half>>(values), low, high);
      if constexpr (HAS_FLOAT_ZERO) return bit_cast<u32>(narrow_pair<Half>(fmaf(low, scale, zero), fmaf(high, scale, zero)));
      else return bit_cast<u32>(narrow_pair<Half>(low * scale, high * scale));
    }
  }
};
