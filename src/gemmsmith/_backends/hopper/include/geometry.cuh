// Where things are: tiles in the product, elements in a thread, bytes in shared memory. Plain arithmetic only.
#pragma once
#include "types.cuh"

// The PARTS columns of acc that meet in the epilogue are a *group*. With no gate, a group is a column.
constexpr int TILE_GROUPS = BLOCK_N / PARTS;
constexpr int CLUSTER = CLUSTER_M * CLUSTER_N;
// The rows of one consumer warpgroup, in *slabs* of 64: one wgmma each.
constexpr int SLABS = CONSUMER_ROWS / 64;
// A warp's epilogue takes *steps* of 16 rows by STEP_GROUPS groups. Reductions join SPAN steps in a *span*.
constexpr int SLAB_STEPS = TILE_GROUPS / STEP_GROUPS;
constexpr int STEPS = SLABS * SLAB_STEPS;
constexpr int ELEMENTS = STEP_GROUPS / 2;

// The tensor cores sum int8 exactly.
using Accumulated = Either<INTEGER_SUMS, int, float>;
using Sums = Accumulated[SLABS][BLOCK_N / 2];

// A tensor of scales or zero points. A *line* is a row of A or a column of B. Strides are in elements.
struct ScaleShape {
  Divisor sharing;  // the operand's lines that share one of these
  int lines, blocks;
  u32 group_stride, line_stride, block_stride;
};

struct ScaleShapes { ScaleShape scales[2]; };

struct Shape : Either<SCALED, ScaleShapes, None> {
  int rows;  // of one product of the batch
  int depth, first_depth;  // in stages: of all pairs of operands, and of the first
  int run;  // how many neighbouring columns belong to one part
  u32 down, across;  // clusters of tiles in one product
  Divisor in_product, in_band, band, last_band;  // how many of those each holds, and the heights of bands
  Divisor inner_batch;
  u32 batched;  // two bits for each operand, set unless it is broadcast along the inner, or the outer, batch
  u32 read_once;  // a bit for A, and one for B
  u32 jobs, unsplit;  // the first `unsplit` jobs are a cluster of tiles each, and the rest a share of one's sum
  Divisor splits;
  u32 share_depth, deeper_shares;  // the first few shares take one stage more, and the last takes what is left
  u32 helpers;  // the shares that each add up a slice of the others, for the last
  int prefetched;  // stages
  int groups, terms;  // of a ragged product: its offsets, and the length of its operands' summed axis
  u32 source_pitch;  // in bytes, of the rows that are gathered
  int width;  // the groups of a tile that are in use
};

DEVICE int tile_width(const Shape& shape) { return FLIPPED ? shape.width : TILE_GROUPS; }

// With ragged rows, `batch` is the number of a group of rows, or -1 past the last, and rows count through all groups.
struct Tile {
  int batch, row, group;
  int end;  // of the rows
};

// The terms of a sum.
struct Terms {
  int end, count;
};

// A swapped tile may have fewer rows than its consumers could take.
DEVICE int clipped(int row, int end) { return BLOCK_M < CONSUMER_ROWS * (PINGPONG ? 1 : CONSUMERS) ? min(row + BLOCK_M, end) : end; }

// Clusters run down a band before they move sideways, so that those in flight share operands in L2. Bands go left and
// right in turn, so that each starts on the columns of B that were used last.
DEVICE Tile place_tile(const Shape& shape, u32 within, u32 all_down, u32 rank, auto divide_by_last_band) {
  const u32 band = shape.in_band.quotient(within), rest = shape.in_band.remainder(within), top = band * shape.band.value;
  const u32 steps = top + shape.band.value > all_down ? divide_by_last_band(rest, all_down - top) : shape.band.quotient(rest);
  const u32 down = top + rest - steps * min(shape.band.value, all_down - top), across = band % 2 ? shape.across - 1 - steps : steps;
  return {0, int(down * CLUSTER_M + rank % CLUSTER_M) * BLOCK_M, int(across * CLUSTER_N + rank / CLUSTER_M) * tile_width(shape), shape.rows};
}

DEVICE Tile locate_tile(const Shape& shape, u32 index, u32 rank) {
  Tile tile = place_tile(shape, shape.in_product.remainder(index), shape.down, rank, [&](u32 rest, u32) { return shape.last_band.quotient(rest); });
  tile.batch = shape.in_product.quotient(index), tile.end = clipped(tile.row, tile.end);
  return tile;
}

// The column of B that position `at` of a tile holds. The parts of a gate are loaded as strips, side by side, which puts
// the columns of a group in one thread. Interleaved pairs are in one thread as they are.
DEVICE int b_column(const Shape& shape, int first_group, int at) {
  if (PARTS == 1 || INTERLEAVED) return first_group * PARTS + at;
  const int part = at / TILE_GROUPS, group = first_group + at % TILE_GROUPS;
  return RUN ? (group / max(RUN, 1) * PARTS + part) * RUN + group % max(RUN, 1) : part * shape.run + group;
}

// wgmma gives a thread two rows, 8 apart, and of every 8 columns two neighbours. These place element `e` of a step.
DEVICE int element_half(int e) { return e / 2 % 2; }

DEVICE int element_row(int lane, int e) { return lane / 4 + 8 * element_half(e); }

DEVICE int element_group(int lane, int e) {
  return e / 4 * 8 + (INTERLEAVED ? e % 2 * 4 + lane % 4 : lane % 4 * 2 + e % 2);
}

// The accumulator register that holds one part of an element, for a step counted within its slab.
DEVICE int element_register(int step, int part, int e) {
  if (INTERLEAVED) return (step * ELEMENTS + e / 4 * 4 + e % 2 * 2 + element_half(e)) * 2 + part;
  return part * TILE_GROUPS / 2 + step * ELEMENTS + e;
}

// The copy engine's swizzle for rows of 16 to 128 bytes. It spreads the rows' 16-byte pieces over all banks.
template <int RowBytes>
DEVICE u32 swizzled(int row, int byte) { return row * RowBytes + (byte ^ (row * RowBytes >> 3 & (RowBytes - 16))); }
