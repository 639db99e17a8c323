// 16-bit operands: how a stage of them is loaded, and multiplied.
#pragma once
#include "geometry.cuh"
#include "ptx.cuh"

// One operand's share of a stage: `Size` rows of A or columns of B, 64 deep, loaded in boxes `Box` wide.
// `Shared` says that two blocks of the cluster need the same data: each then loads one `half`, for both `blocks`.
template <bool KMajor, int Size, int Box, bool Shared>
struct Operand {
  static constexpr int BYTES = Size * 128;

  template <class Place>
  DEVICE static void load(u32 to, const TensorMap& map, u32 barrier, Place place, int k, int inner, int outer, u32 half, u16 blocks) {
    if constexpr (KMajor) {
      constexpr int MINE = Shared ? Size / 2 : Size;
#pragma unroll
      for (int box = 0; box < MINE; box += Box) {
        const int at = (Shared ? half * MINE : 0) + box;
        load_box<Shared>(to + at * 128, map, barrier, blocks, k, place(at), inner, outer);
      }
    } else {
      const int deep = Shared ? half * 32 : 0;
#pragma unroll
      for (int at = 0; at < Size; at += Box)
        load_box<Shared>(to + at * 128 + deep * Box * 2, map, barrier, blocks, place(at), k + deep, inner, outer);
    }
  }

  // wgmma's descriptor, in units of 16 bytes: address, distance between boxes, distance between sets of 8 lines, swizzle.
  // A line is 64 values along K, or else one box wide.
  static constexpr u32 LINE = KMajor ? 128 : Box * 2;

  DEVICE static u64 descriptor(u32 buffer, int slice) {
    constexpr u32 BOXES = KMajor ? 1 : Box * 8, SWIZZLE = LINE == 128 ? 1 : LINE == 64 ? 2 : 3;
    const u32 low = buffer + slice * (KMajor ? 2 : LINE) + (BOXES << 16), high = LINE / 2 | SWIZZLE << 30;
    return u64(high) << 32 | low;
  }
};

struct HalfOperands {
  using A = Operand<A_K_MAJOR, BLOCK_M, A_BOX, CLUSTER_N == 2>;
  using B = Operand<B_K_MAJOR, BLOCK_N, B_BOX, CLUSTER_M == 2>;
  using Accumulator = float[SLABS][BLOCK_N / 2];
  static constexpr int BYTES = A::BYTES + B::BYTES;

  // `maps` are those of A and B, for each pair in turn. The second pair's stages follow the first's.
  DEVICE static void load(const TensorMap* maps, const Shape& shape, Tile tile, int stage_k, u32 buffer, u32 barrier, u32 rank) {
    const int pair = PAIRS > 1 && stage_k >= shape.first_depth, k = (stage_k - pair * shape.first_depth) * BLOCK_K;
    const u32 inner = tile.batch % shape.inner_batch, outer = tile.batch / shape.inner_batch, batched = shape.batched >> 4 * pair;
    const u32 down = rank % CLUSTER_M, across = rank / CLUSTER_M;
    const auto row = [&](int at) { return tile.row + at; };
    const auto column = [&](int at) { return b_column(shape, tile.group, at); };
    A::load(buffer, maps[2 * pair], barrier, row, k, batched & 1 ? inner : 0, batched & 2 ? outer : 0, across,
            (1 | 1 << CLUSTER_M) << down);
    B::load(buffer + A::BYTES, maps[2 * pair + 1], barrier, column, k, batched & 4 ? inner : 0, batched & 8 ? outer : 0, down,
            3 << 2 * across);
  }

  // Starts one stage's products, for the rows from `first_row`. A tile's first one overwrites the accumulator.
  DEVICE static void multiply(Accumulator& acc, u32 buffer, int first_row, bool first_stage) {
    const u32 start = (shared_address(buffer) & 0x3FFFF) / 16, a = start + first_row * 8, b = start + A::BYTES / 16;
    begin_products();
#pragma unroll
    for (int slice = 0; slice < BLOCK_K / 16; ++slice)
#pragma unroll
      for (int slab = 0; slab < SLABS; ++slab)
        wgmma(acc[slab], A::descriptor(a + slab * 512, slice), B::descriptor(b, slice), !first_stage || slice > 0);
    commit_products();
  }
};
