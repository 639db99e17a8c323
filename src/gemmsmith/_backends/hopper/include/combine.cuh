// Adds up each token's TOP_K rows, weighted or not, in the order of its slots. A place of -1 adds nothing.
#pragma once
#include "ptx.cuh"

// A thread takes PIECES pieces of 16 bytes, a block's width apart, so that it has several loads in flight.
template <class Type, class Weight, class Out>
DEVICE void combine(const Type* rows, const int* places, const Weight* weights, Out* out, Divisor row_pieces, u32 pieces) {
  struct alignas(16) Piece { Pair<Type> pairs[4]; };
  struct alignas(16) Result { Pair<Out> pairs[4]; };
  constexpr int TOGETHER = TOP_K < 8 ? TOP_K : 8;
  const u32 first = blockIdx.x * PIECES * THREADS + threadIdx.x;
  float sums[PIECES][8] = {};
  await_previous_kernel();
  admit_next_kernel();
#pragma unroll 1
  for (int done = 0; done < TOP_K; done += TOGETHER) {
    Piece loaded[PIECES * TOGETHER] = {};
    float scales[PIECES * TOGETHER];
#pragma unroll
    for (int i = 0; i < PIECES * TOGETHER; ++i) {
      const u32 piece = min(first + i / TOGETHER * THREADS, pieces - 1), token = row_pieces.quotient(piece);
      const u64 slot = u64(token) * TOP_K + min(done + i % TOGETHER, TOP_K - 1);
      const int place = done + i % TOGETHER < TOP_K ? places[slot] : -1;
      const float scale = WEIGHTED ? widen(weights[slot]) : 1.0f;
      scales[i] = place >= 0 ? scale : 0.0f;
      if (place >= 0) loaded[i] = reinterpret_cast<const Piece*>(rows)[u64(place) * row_pieces.value + row_pieces.remainder(piece)];
    }
#pragma unroll
    for (int i = 0; i < PIECES * TOGETHER * 4; ++i) {
      float low, high, *sum = &sums[i / 4 / TOGETHER][i % 4 * 2];
      widen_pair(loaded[i / 4].pairs[i % 4], low, high);
      sum[0] = fmaf(scales[i / 4], low, sum[0]), sum[1] = fmaf(scales[i / 4], high, sum[1]);
    }
  }
#pragma unroll
  for (int i = 0; i < PIECES; ++i) {
    Result result;
#pragma unroll
    for (int j = 0; j < 4; ++j) result.pairs[j] = narrow_pair<Out>(sums[i][2 * j], sums[i][2 * j + 1]);
    if (first + i * THREADS < pieces) reinterpret_cast<Result*>(out)[first + i * THREADS] = result;
  }
}
