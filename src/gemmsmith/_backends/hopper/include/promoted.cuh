// fp8 operands whose sum is *promoted*. The tensor cores keep only 13 bits of it, so each stage's 128 terms are summed by
// themselves and then added in fp32. Block scales ride on that addition, and the other consumer's products hide it.
#pragma once
#include "plain.cuh"
#include "scales.cuh"

// Each type is float, or None for an operand with no block scales.
template <class RowScale, class ColumnScale>
struct PromotedOperands : PlainOperands<> {
  using OfRows = Scales<RowScale, BLOCK_M, 1, FIRST_SCALES_AT>;
  using OfColumns = Scales<ColumnScale, BLOCK_N, SCALE_RUN, SECOND_SCALES_AT>;
  using Staged = StagedScales<OfRows, OfColumns, true>;
  static constexpr int IN_FLIGHT = 0;
  static constexpr int PASSES = BLOCK_N / WGMMA_N;  // over a slab, where registers would not hold a second whole one

  DEVICE static void start(Accumulator& acc) { each_sum<SLABS>(acc, [](float& sum) { sum = 0; }); }

  template <int Slabs>
  DEVICE static void multiply(Accumulator& acc, u32 buffer, const Thread& thread, bool) {
#pragma unroll
    for (int pass = 0; pass < Slabs * PASSES; ++pass) {
      const int slab = pass / PASSES, row = thread.consumer_row() + 64 * slab, column = pass % PASSES * WGMMA_N;
      float part[WGMMA_N / 2], scales[WGMMA_N / SCALE_RUN][2];
      begin_products();
#pragma unroll
      for (int slice = 0; slice < 4; ++slice) multiply_slice(part, buffer, row, column, slice, slice > 0);
      commit_products();
#pragma unroll
      for (int i = 0; i < WGMMA_N / SCALE_RUN * 2; ++i) {
        float& scale = scales[i / 2][i % 2] = 1;
        if constexpr (!is_same<RowScale, None>)
          scale = shared<float>(buffer + OfRows::offset(0, row + thread.warp % 4 * 16 + element_row(thread.lane, 2 * i)));
        if constexpr (!is_same<ColumnScale, None>) scale *= shared<float>(buffer + OfColumns::offset(0, column / SCALE_RUN + i / 2));
      }
      await_products<0>();
#pragma unroll
      for (float& value : part) pin(value);
#pragma unroll
      for (int i = 0; i < WGMMA_N / 2; ++i) {
        float& sum = acc[slab][column / 2 + i];
        sum = fmaf(part[i], scales[2 * i / SCALE_RUN][element_half(i)], sum);
        pin(sum);  // or the next pass's products would start first, in registers of their own
      }
    }
  }
};
