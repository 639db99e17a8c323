// How a stage of operands is loaded.
#pragma once
#include "geometry.cuh"
#include "ptx.cuh"

// One operand's share of a stage: `Size` rows of A or columns of B, `Depth` bytes of each, in boxes `Box` wide.
// `Sharers` blocks of the cluster, `Apart` from one another, need the same data: each loads one piece, for all.
template <bool KMajor, int Size, int Box, int Sharers, int Apart, int Depth>
struct Operand {
  static constexpr int BYTES = Size * Depth;
  // A line runs along K for up to 128 bytes, or else is one box wide. A deeper stage has several *panels* of lines.
  static constexpr int LINE = !KMajor ? Box * 2 : Depth < 128 ? Depth : 128;
  static constexpr int UNROLLED = 6;  // the corners of more boxes would not fit in the producer's registers
  static constexpr bool IS_SHARED = Sharers > 1;

  DEVICE static u32 piece() { return blockIdx.x / Apart % Sharers; }
  // A bit for each.
  DEVICE static u16 sharers() {
    constexpr u32 PATTERN = ((1 << Sharers * Apart) - 1) / ((1 << Apart) - 1);
    return Sharers == CLUSTER ? PATTERN : PATTERN << blockIdx.x % CLUSTER - piece() * Apart;
  }
  // Where K-major, the first line that this block loads, if so many are in use.
  DEVICE static int first(int used = Size) { return piece() * used / Sharers; }

  // Calls `visit` with each box's offset in the stage, and its corner in the tensor.
  DEVICE static void boxes(auto place, int k, int used, auto visit) {
    if constexpr (KMajor) {
      constexpr int MINE = Size / Sharers;
#pragma unroll(MINE / Box <= UNROLLED ? UNROLLED : 1)
      for (int box = 0; box < MINE; box += Box) {
        const int at = first(used) + box;
#pragma unroll
        for (int panel = 0; panel < Depth / LINE; ++panel) visit((panel * Size + at) * LINE, k + panel * 64, place(at));
      }
    } else {
      const int term = piece() * (64 / Sharers);
#pragma unroll(Size / Box <= UNROLLED ? UNROLLED : 1)
      for (int at = 0; at < Size; at += Box) visit(at * 128 + term * 2 * Box, place(at), k + term);
    }
  }

  // wgmma's descriptor, in units of 16 bytes: address, distance between boxes, distance between sets of 8 lines, swizzle.
  DEVICE static u64 descriptor(u32 buffer, int slice) {
    constexpr u32 BOXES = KMajor ? 1 : Box * 8, SWIZZLE = LINE == 128 ? 1 : LINE == 64 ? 2 : 3;
    const u32 low = buffer + slice * (KMajor ? 2 : LINE) + (BOXES << 16), high = LINE / 2 | SWIZZLE << 30;
    return u64(high) << 32 | low;
  }
};

// A stage holds `Depth` bytes of each column of B.
template <int Depth>
struct LoadedOperands {
  using A = Operand<A_K_MAJOR, BLOCK_M, A_BOX, CLUSTER_N, CLUSTER_M, 128 * PANELS>;
  using B = Operand<B_K_MAJOR, BLOCK_N, B_BOX, CLUSTER_M, 1, Depth>;

  // One tile's requests. With narrow tiles the producer has 100 cycles a stage, so what can be is worked out once.
  struct Loader {
    const TensorMap* maps;  // for each pair in turn: A's, B's, and one for the last rows of A. If JOINED, B's second half
    const Shape& shape;
    Tile tile;
    Terms terms;
    struct Side { const TensorMap* map; u32 inner, outer; };
    Side a = side(0), b = side(1), c = side(2), d = side(3);
    u64 a_policy = cache_policy(shape.read_once & 1), b_policy = cache_policy(shape.read_once & 2);
    // The copy engine takes 9 cycles to fill a row that is out of bounds, and 1 to load one. So rows past the last of A
    // are not asked for: the third map's box ends with them. What a stage holds in their place is never used.
    int columns = tile_width(shape) * PARTS;
    u32 bytes = columns * Depth + (GATHERS ? 0 : A_K_MAJOR ? loaded_rows() * 128 * PANELS : A::BYTES);

    // Ragged rows may end anywhere, so they come in whole boxes, and the third map's has FEW_ROWS.
    DEVICE int loaded_rows() const {
      const int rows = min(max(tile.end - tile.row, 0), BLOCK_M);
      return !RAGGED_ROWS || rows == 0 ? rows : rows <= FEW_ROWS ? FEW_ROWS : u32(rows + A_BOX - 1) / A_BOX * A_BOX;
    }

    // With a ragged depth, the summed axis has FAR terms, and a group's are its last. So the copy engine gives zeros for
    // those of the next group. The two outer axes bring the address back: their strides add up to 2^64 / FAR.
    static constexpr int FAR = 1 << 30;

    DEVICE Side side(int operand) const {
      if (RAGGED_DEPTH) return {&maps[operand % 2], u32(terms.end), FAR};
      const bool is_short = RAGGED_ROWS ? tile.end - tile.row <= FEW_ROWS : tile.row + A::first() + A_BOX > tile.end;
      const bool is_last = operand % 2 == 0 && A_K_MAJOR && is_short;
      const u32 inner = shape.batched >> 2 * operand & 1, outer = shape.batched >> 2 * operand & 2;
      return {&maps[operand / 2 * 3 + (is_last ? 2 : operand % 2)], inner ? shape.inner_batch.remainder(tile.batch) : 0,
              outer ? shape.inner_batch.quotient(tile.batch) : 0};
    }

    // The second pair's stages follow the first's.
    template <bool OfA, bool OfB>
    DEVICE void boxes(int stage, auto visit) const {
      const int pair = PAIRS > 1 && stage >= shape.first_depth;
      const int k = (stage - pair * shape.first_depth) * BLOCK_K + (RAGGED_DEPTH ? FAR - terms.count : 0);
      const Side left = pair ? c : a, right = pair ? d : b;
      if (OfB)
        B::boxes([&](int at) { return b_column(shape, tile.group, at); }, SWAPPED ? stage * Depth : k, columns, [&](u32 to, int x, int y) {
          const int strip = JOINED && to >= B::BYTES / 2;
          visit(A::BYTES + to, B{}, right.map[2 * strip], b_policy, x, y, right.inner, right.outer);
        });
      if (OfA && !GATHERS)
        A::boxes([&](int at) { return tile.row + at; }, k, BLOCK_M, [&](u32 to, int x, int y) {
          if (!A_K_MAJOR || (CLUSTER == 1 && !RAGGED_ROWS) || y < tile.end)
            visit(to, A{}, *left.map, a_policy, x, y, left.inner, left.outer);
        });
    }

    DEVICE void load(int stage, u32 buffer, u32 barrier) const {
      expect_bytes(barrier, bytes);
      boxes<true, true>(stage, [&](u32 to, auto operand, const TensorMap& map, auto... policy_and_corner) {
        load_box<operand.IS_SHARED>(buffer + to, map, barrier, operand.sharers(), policy_and_corner...);
      });
    }

    // Many requests for a line that is still on its way are slow, so tiles that share an operand take its stages in turn.
    DEVICE void prefetch(int start, int end) const {
      const auto visit = [](u32, auto, const TensorMap& map, auto... policy_and_corner) { prefetch_box(map, policy_and_corner...); };
#pragma unroll 1
      for (int k = start + tile.group / (tile_width(shape) * CLUSTER_N); k < end; k += shape.across) boxes<true, false>(k, visit);
#pragma unroll 1
      for (int k = start + tile.row / (BLOCK_M * CLUSTER_M); k < end; k += shape.down) boxes<false, true>(k, visit);
    }
  };
};
