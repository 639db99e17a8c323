// A sum that several blocks share. Each warp hands its accumulators, through global memory, to its twin in the last one.
//
// That block adds them in a fixed order, so the result is repeatable. It waits only for blocks with lower numbers,
// which started before it, so the blocks need not all be resident at once.
#pragma once
#include "window.cuh"

struct Shares {
  struct alignas(16) Four { float values[4]; };
  static constexpr int SLAB_FOURS = BLOCK_N / 8, FOURS = SLABS * SLAB_FOURS;
  // One warp's share is a line for its flag, and then its accumulators.
  static constexpr int BYTES = 128 + FOURS * 32 * sizeof(Four);
  // A small tile's loads are too few to cover their own latency.
  static constexpr int TOGETHER = FOURS <= 4 ? 4 : FOURS <= 8 ? 2 : 1;

  char* first;
  u32 count;
  int lane, rows_left;

  DEVICE Shares(void* workspace, const auto& schedule, Tile tile, const Thread& thread) : count(schedule.shape.splits - 1), lane(thread.lane) {
    const u32 warp = (schedule.split_tile() * CLUSTER + blockIdx.x % CLUSTER) * TILE_WARPS + thread.warp % TILE_WARPS;
    first = static_cast<char*>(workspace) + u64(warp) * count * BYTES;
    rows_left = schedule.shape.rows - Step(tile, thread, 0).row - lane / 4;
  }

  DEVICE u64* flag(u32 share) const { return reinterpret_cast<u64*>(first + u64(share) * BYTES); }
  DEVICE Four& four(u32 share, int i) const { return reinterpret_cast<Four*>(flag(share) + 16)[i * 32 + lane]; }

  // The workspace is never zeroed. A flag is up when it holds 64 bits that no data does, and its reader takes it down.
  DEVICE u64 raised(u32 share) const { return 0x9e37'79b9'7f4a'7c15 ^ reinterpret_cast<u64>(flag(share)); }

  DEVICE void give(u32 share, const float (&acc)[SLABS][BLOCK_N / 2]) const {
#pragma unroll
    for (int i = 0; i < FOURS; ++i) {
      const float* values = &acc[i / SLAB_FOURS][i % SLAB_FOURS * 4];
      if (rows_left > i / SLAB_FOURS * 64) four(share, i) = {values[0], values[1], values[2], values[3]};
    }
    __syncwarp();
    if (lane == 0) store_release(flag(share), raised(share));
  }

  DEVICE void gather(float (&acc)[SLABS][BLOCK_N / 2]) const {
#pragma unroll 1
    for (u32 share = lane; share < count; share += 32) {
      await([&] { return load_acquire(flag(share)) == raised(share); });
      *flag(share) = 0;
    }
    __syncwarp();
#pragma unroll
    for (int slab = 0; slab < SLABS; ++slab) {
#pragma unroll 1
      for (u32 share = 0; share < count && rows_left > slab * 64; share += TOGETHER) {
#pragma unroll
        for (int i = 0; i < TOGETHER * SLAB_FOURS; ++i) {
          const u32 from = share + i / SLAB_FOURS;
          const Four given = four(min(from, count - 1), slab * SLAB_FOURS + i % SLAB_FOURS);
#pragma unroll
          for (int j = 0; j < 4; ++j) acc[slab][i % SLAB_FOURS * 4 + j] += i < SLAB_FOURS || from < count ? given.values[j] : 0;
        }
      }
    }
    __syncwarp();
  }
};
