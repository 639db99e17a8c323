// Operands that wgmma takes from shared memory as they are. The other kinds have these same members.
#pragma once
#include "copying.cuh"
#include "operands.cuh"

template <int Width = BLOCK_N>
struct PlainOperands : LoadedOperands<128> {
  using Accumulator = Accumulated[SLABS][Width / 2];
  template <int Other> using Narrowed = PlainOperands<Other>;
  using Staged = Unstaged;  // what the copying warps bring beside them
  // A cluster's first consumer always has rows.
  static constexpr int MOST_SLABS = SLABS, FEWEST_SLABS = CONSUMER_ROWS == BLOCK_M * CLUSTER_M;
  static constexpr int IN_FLIGHT = 1;  // the groups of products that may still read the stage once the next one has begun

  // The consumer's first row in the tile, and how many rows the tile has from a thread's first on.
  DEVICE static int first_row(const Thread& thread) { return thread.consumer_row(); }
  DEVICE static int rows_left(Tile tile, const Thread& thread) { return tile.end - Step(tile, thread, 0).row - thread.lane / 4; }

  template <int Slabs>
  DEVICE static void each_sum(Accumulator& acc, auto visit) {
#pragma unroll
    for (int i = 0; i < Slabs * Width / 2; ++i) visit(acc[i / (Width / 2)][i % (Width / 2)]);
  }

  DEVICE static void start(Accumulator&) {}

  // A *slice* is what one wgmma takes of a stage: 32 bytes of each line.
  DEVICE static void multiply_slice(auto& sums, u32 buffer, int row, int column, int slice, bool keeps) {
    const u32 start = (shared_address(buffer) & 0x3FFFF) / 16;
    wgmma(sums, A::descriptor(start + row * 8, slice), B::descriptor(start + A::BYTES / 16 + column * 8, slice), keeps);
  }

  // Starts one stage's products, for the consumer's first `Slabs`. A tile's first one overwrites the accumulator.
  template <int Slabs>
  DEVICE static void multiply(Accumulator& acc, u32 buffer, const Thread& thread, bool first_stage) {
    begin_products();
#pragma unroll
    for (int i = 0; i < 4 * Slabs; ++i)
      multiply_slice(acc[i % Slabs], buffer, thread.consumer_row() + i % Slabs * 64, 0, i / Slabs, !first_stage || i >= Slabs);
    commit_products();
  }

  // Hands the finished sums, as the epilogue wants them, to a function.
  DEVICE static void finish(const Accumulator& acc, const Thread&, auto epilogue) { epilogue(acc); }
};
