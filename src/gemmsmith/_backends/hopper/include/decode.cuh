// From a weight's codes to 16-bit values, two at a time. Each value is rounded once, from its exact product.
#pragma once
#include "scales.cuh"

// The codes that come eight to a word. Nibbles j and j + 4 are neighbours along the sum.
struct i4 {};
struct e2m1 {};
struct e8m0 { u8 bits; };

template <class Code> constexpr bool IS_PACKED = is_same<Code, i4> || is_same<Code, e2m1>;

DEVICE float widen(e8m0 x) { return bit_cast<float>(x.bits == 255 ? 0x7fc00000 : max(u32(x.bits) << 23, 1u << 22)); }

// What one block of two columns of B needs. `Scale` and `Zero` may be None.
template <class Half, class Code, class Scale, class Zero>
struct Decoder {
  static constexpr bool IS_BF16 = is_same<Half, bf16>, IS_FP8 = is_same<Code, e4m3> || is_same<Code, e5m2>;
  static constexpr bool HAS_INTEGER_ZERO = is_same<Zero, u8> || is_same<Zero, i8>, HAS_FLOAT_ZERO = is_same<Zero, Scale> && !is_same<Zero, None>;
  // A small integer in the low bits of this is added to it: 128 in bf16, 1024 in fp16.
  static constexpr u32 BASE = IS_BF16 ? 0x4300'4300 : 0x6400'6400;
  // The bits of an e2m1 code, moved into a Half's fields, are its value over a unit of 2^126, or in fp16 of 2^14.
  // An e4m3 scale takes all of that factor that it has room for, and leaves REST for the finished sum.
  static constexpr bool TAKES_UNIT = is_same<Code, e2m1> && is_same<Scale, e4m3>;
  static constexpr float REST = !TAKES_UNIT ? 1 : IS_BF16 ? 256 : 128;
  static constexpr bool SCALES_IN_HALF = is_same<Scale, Half> || TAKES_UNIT || (is_same<Scale, e8m0> && IS_BF16);

  u32 integer_zeros, half_scales, half_zeros;  // pairs, of the two columns
  float scales[2], zeros[2];

  DEVICE static u32 in_half(Pair<Scale> given) {
    if constexpr (is_same<Scale, Half>) {
      return bit_cast<u32>(given);
    } else if constexpr (TAKES_UNIT) {
      float low, high;
      widen_pair(given, low, high);
      return multiply_pairs<Half>(bit_cast<u32>(narrow_pair<Half>(low, high)), IS_BF16 ? 0x7a80'7a80 : 0x5800'5800);
    } else {  // 2^-127 is a subnormal, and NaN gives infinity
      return larger_halves(__byte_perm(bit_cast<u16>(given), 0, 0x4140) << 7, 0x40'0040);
    }
  }

  DEVICE void start(Pair<Scale> given_scales, Pair<Zero> given_zeros) {
    if constexpr (SCALES_IN_HALF) half_scales = in_half(given_scales);
    else if constexpr (!is_same<Scale, None>) widen_pair(given_scales, scales[0], scales[1]);
    if constexpr (HAS_FLOAT_ZERO && SCALES_IN_HALF) half_zeros = in_half(given_zeros);
    else if constexpr (HAS_FLOAT_ZERO) widen_pair(given_zeros, zeros[0], zeros[1]);
    if constexpr (is_same<Zero, u8>) integer_zeros = __byte_perm(bit_cast<u16>(given_zeros), BASE, 0x5150);
    else if constexpr (is_same<Zero, i8>) integer_zeros = bit_cast<u32>(narrow_pair<Half>(float(given_zeros.low), float(given_zeros.high)));
    else integer_zeros = 0x8'0008 + BASE;
  }

  // Of packed codes, pair j of a word. Otherwise `bits` holds two codes.
  DEVICE u32 unscaled(int column, u32 bits, int j) const {
    const u32 integer_zero = twice(integer_zeros, column);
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

  DEVICE u32 operator()(int column, u32 bits, int j) const {
    const u32 values = unscaled(column, bits, j);
    if constexpr (is_same<Scale, None>) {
      return values;
    } else if constexpr (SCALES_IN_HALF) {
      const u32 scale = twice(half_scales, column);
      return HAS_FLOAT_ZERO ? multiply_add_pairs<Half>(values, scale, twice(half_zeros, column)) : multiply_pairs<Half>(values, scale);
    } else {
      const float scale = scales[column], zero = zeros[column];
      float low, high;
      if constexpr (IS_FP8) widen_pair(bit_cast<Pair<f16>>(values), low, high);
      else widen_pair(bit_cast<Pair<Half>>(values), low, high);
      if constexpr (HAS_FLOAT_ZERO) return bit_cast<u32>(narrow_pair<Half>(fmaf(low, scale, zero), fmaf(high, scale, zero)));
      else return bit_cast<u32>(narrow_pair<Half>(low * scale, high * scale));
    }
  }
};
