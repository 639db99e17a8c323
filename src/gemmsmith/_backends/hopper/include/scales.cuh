// Scales and zero points that vary along the sum travel with each stage. The copying warps bring them, since the copy
// engine takes neither narrow rows nor a tile that starts at any row.
#pragma once
#include "copying.cuh"

// A stage holds them at `At`, as [block of terms][run of lines]. A line is a row of A or a column of B, and a run is
// `Run` lines of the tile that share a scale. Narrow types come in 16-byte pieces, and must be dense along the lines.
template <class Type, int Lines, int Run, int At>
struct Scales {
  static constexpr int RUNS = Lines / Run, BLOCKS = BLOCK_K > SCALE_TERMS ? BLOCK_K / SCALE_TERMS : 1;
  static constexpr int PIECE = sizeof(Type) == 4 ? 1 : 16 / sizeof(Type), PIECES = RUNS / PIECE;
  // The copying threads stand in a grid this wide.
  static constexpr int THREADS = 64, ACROSS = PIECES > 32 ? 64 : PIECES > 16 ? 32 : PIECES > 8 ? 16 : 8;
  static constexpr int ROUNDS = (PIECES + ACROSS - 1) / ACROSS;

  const Type* start;
  u32 offsets[ROUNDS];
  int bytes;

  // `line_of` takes a place in the tile to a line of the operand.
  DEVICE Scales(const void* tensor, const ScaleShape& shape, int batch, int thread, auto line_of)
      : start(static_cast<const Type*>(tensor) + u64(max(batch, 0)) * shape.group_stride) {
#pragma unroll
    for (int round = 0; round < ROUNDS; ++round) {
      const int line = shape.sharing.quotient(line_of((round * ACROSS + thread % ACROSS) * PIECE * Run));
      offsets[round] = line < shape.lines ? line * shape.line_stride : 0;
      bytes = PIECE == 1 ? 4 : min(max(shape.lines - line, 0), PIECE) * sizeof(Type);
    }
  }

  // Blocks past the last are zeros, as their terms are.
  DEVICE void copy(const ScaleShape& shape, int stage, u32 buffer, int thread) const {
    const int first = BLOCKS > 1 ? stage * BLOCKS : u32(stage) / (SCALE_TERMS / BLOCK_K + (BLOCKS > 1));
#pragma unroll
    for (int i = 0; i < (BLOCKS * ACROSS + THREADS - 1) / THREADS * ROUNDS; ++i) {
      const int block = i / ROUNDS * (THREADS / ACROSS) + thread / ACROSS, piece = i % ROUNDS * ACROSS + thread % ACROSS;
      if (block >= BLOCKS || piece >= PIECES) continue;
      const bool exists = first + block < shape.blocks;
      const Type* from = start + (offsets[i % ROUNDS] + (exists ? first + block : 0) * shape.block_stride);
      if constexpr (PIECE == 1) copy_4_bytes(buffer + offset(block, piece), from, exists ? 4 : 0);
      else copy_16_bytes(buffer + offset(block, piece * PIECE), from, exists ? bytes : 0);
    }
  }

  DEVICE static u32 offset(int block, int run) { return At + (block * RUNS + run) * sizeof(Type); }
};

template <int Lines, int Run, int At>
struct Scales<None, Lines, Run, At> : Unstaged {
  using Unstaged::Unstaged;
};

// The two kinds that a kernel's stages hold, for one tile. The second is B's, and the first A's or else B's too.
template <class First, class Second, bool FirstOfA>
struct StagedScales {
  First first;
  Second second;

  DEVICE StagedScales(const auto& p, Tile tile, int thread)
      : first(p.tensors[FIRST_SCALES], p.shape.scales[0], tile.batch, thread,
              [&](int at) { return FirstOfA ? source_row(p, min(tile.row + at, tile.end - 1)) : b_column(p.shape, tile.group, at); }),
        second(p.tensors[SECOND_SCALES], p.shape.scales[1], tile.batch, thread, [&](int at) { return b_column(p.shape, tile.group, at); }) {}

  DEVICE void copy(const auto& p, int stage, u32 buffer, int thread) const {
    first.copy(p.shape.scales[0], stage, buffer, thread);
    second.copy(p.shape.scales[1], stage, buffer, thread);
  }
};
