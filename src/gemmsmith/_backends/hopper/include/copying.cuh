// What the copy engine cannot bring, two warps copy: gathered rows of A, and scales.
#pragma once
#include "pipeline.cuh"

DEVICE int source_row(const auto& p, int row) {
  if constexpr (GATHERS) return static_cast<const int*>(p.tensors[3])[row];
  else return row;
}

// Eight lanes to each 128 bytes that a stage holds of a row.
struct GatheredRows {
  static constexpr int TOGETHER = 8, ROUNDS = GATHERS ? BLOCK_M / TOGETHER : 1;
  int rows;
  u32 sources[ROUNDS];

  DEVICE GatheredRows(const auto& p, Tile tile, int thread) : rows(tile.end - tile.row) {
#pragma unroll
    for (int round = 0; round < ROUNDS; ++round) sources[round] = source_row(p, min(tile.row + round * TOGETHER + thread / 8, tile.end - 1));
  }

  DEVICE void copy(const auto& p, int stage, u32 buffer, int thread) const {
    constexpr int PIECE = 16 / A_ITEMSIZE;
#pragma unroll
    for (int panel = 0; GATHERS && panel < PANELS; ++panel) {
      const int term = stage * BLOCK_K + panel * 64 + thread % 8 * PIECE, bytes = A_ITEMSIZE * min(max(p.shape.terms - term, 0), PIECE);
      const char* column = static_cast<const char*>(p.tensors[0]) + A_ITEMSIZE * u32(term);
      const u32 to = buffer + panel * BLOCK_M * 128 + swizzled<128>(thread / 8, thread % 8 * 16);
#pragma unroll
      for (int round = 0; round < ROUNDS; ++round) {
        if (round % 2 == 0 && round * TOGETHER >= rows) break;
        copy_ahead(to + round * TOGETHER * 128, column + u64(sources[round]) * p.shape.source_pitch, bytes);
      }
    }
  }
};

// For a stage that holds no scales.
struct Unstaged {
  DEVICE Unstaged(const auto&...) {}
  DEVICE void copy(const auto&...) const {}
};
