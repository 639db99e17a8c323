// 16-bit operands: how a stage of them is loaded, and multiplied.
#pragma once
#include "geometry.cuh"
#include "ptx.cuh"

// One operand's share of a stage: `Size` rows of A or columns of B, 64 deep, loaded in boxes `Box` wide.
// `Shared` says that both blocks of the cluster need the same data: each then loads one half, for both.
template <bool KMajor, int Size, int Box, bool Shared>
struct Operand {
  static constexpr int BYTES = Size * 128;
  static constexpr int UNROLLED = 6;  // the corners of more boxes would not fit in the producer's registers

  // Calls `visit` with each box's offset in the stage, and its corner in the tensor.
  DEVICE static void boxes(auto place, int k, auto visit) {
    const int half = Shared ? blockIdx.x % 2 : 0;
    if constexpr (KMajor) {
      constexpr int MINE = Shared ? Size / 2 : Size;
#pragma unroll(MINE / Box <= UNROLLED ? UNROLLED : 1)
      for (int box = 0; box < MINE; box += Box) {
        const int at = half * MINE + box;
        visit(at * 128, k, place(at));
      }
    } else {
#pragma unroll(Size / Box <= UNROLLED ? UNROLLED : 1)
      for (int at = 0; at < Size; at += Box) visit(at * 128 + half * 64 * Box, place(at), k + half * 32);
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

  // The copy engine takes 9 cycles to fill a row that is out of bounds, and 1 to load one. So rows past the last of A are
  // not asked for: a second map has a box that ends with them. What a stage holds in their place is never used.
  DEVICE static u32 bytes(const Shape& shape, Tile tile) {
    return B::BYTES + (A_K_MAJOR ? min(max(shape.rows - tile.row, 0), BLOCK_M) * 128 : A::BYTES);
  }

  // `maps` are A's, B's and that second one, for each pair in turn. The second pair's stages follow the first's.
  template <bool OfA, bool OfB>
  DEVICE static void boxes(const TensorMap* maps, const Shape& shape, Tile tile, int stage_k, auto visit) {
    const int pair = PAIRS > 1 && stage_k >= shape.first_depth, k = (stage_k - pair * shape.first_depth) * BLOCK_K;
    const u32 inner = tile.batch % shape.inner_batch, outer = tile.batch / shape.inner_batch, batched = shape.batched >> 4 * pair;
    if (OfA)
      A::boxes([&](int at) { return tile.row + at; }, k, [&](u32 to, int x, int y) {
        const TensorMap& map = maps[3 * pair + (A_K_MAJOR && y + A_BOX > shape.rows ? 2 : 0)];
        if (!A_K_MAJOR || y < shape.rows) visit(to, CLUSTER_N == 2, map, x, y, batched & 1 ? inner : 0, batched & 2 ? outer : 0);
      });
    if (OfB)
      B::boxes([&](int at) { return b_column(shape, tile.group, at); }, k, [&](u32 to, int x, int y) {
        visit(A::BYTES + to, CLUSTER_M == 2, maps[3 * pair + 1], x, y, batched & 4 ? inner : 0, batched & 8 ? outer : 0);
      });
  }

  DEVICE static void load(const TensorMap* maps, const Shape& shape, Tile tile, int k, u32 buffer, u32 barrier) {
    boxes<true, true>(maps, shape, tile, k, [&](u32 to, bool for_both, const TensorMap& map, auto... corner) {
      if (for_both) load_box<true>(buffer + to, map, barrier, corner...);
      else load_box<false>(buffer + to, map, barrier, corner...);
    });
  }

  // Many requests for a line that is still on its way are slow, so the tiles that share an operand take its stages in turn.
  DEVICE static void prefetch(const TensorMap* maps, const Shape& shape, Tile tile, int start, int end) {
    const auto visit = [](u32 to, bool, const TensorMap& map, auto... corner) { prefetch_box(map, corner...); };
#pragma unroll 1
    for (int k = start + tile.group / (TILE_GROUPS * CLUSTER_N); k < end; k += shape.across) boxes<true, false>(maps, shape, tile, k, visit);
#pragma unroll 1
    for (int k = start + tile.row / (BLOCK_M * CLUSTER_M); k < end; k += shape.down) boxes<false, true>(maps, shape, tile, k, visit);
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
