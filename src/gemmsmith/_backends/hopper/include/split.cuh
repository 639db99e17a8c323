// A sum that several blocks share. Each warp hands its accumulators, through global memory, to its twin in the last one.
//
// Shares are added in a fixed order, so the result is repeatable. No block waits for ever on one with a higher number,
// which may not have started, so the blocks need not all be resident at once.
#pragma once
#include "window.cuh"

struct Shares {
  struct alignas(16) Four { float values[4]; };
  static constexpr int SLAB_FOURS = BLOCK_N / 8, FOURS = SLABS * SLAB_FOURS;
  // One warp's share is a line for its flags, and then its accumulators.
  static constexpr int BYTES = 128 + FOURS * 32 * sizeof(Four);
  static constexpr int GIVEN = 0, HELPED = 1;
  static constexpr int PATIENCE = 128;  // in looks at a flag, of about half a microsecond
  // A small tile's loads are too few to cover their own latency.
  static constexpr int TOGETHER = FOURS <= 4 ? 4 : FOURS <= 8 ? 2 : 1;

  char* first;
  u32 count, helpers;
  int lane, rows_left;

  DEVICE Shares(void* workspace, const auto& schedule, Tile tile, const Thread& thread)
      : count(schedule.shape.splits - 1), helpers(schedule.shape.helpers), lane(thread.lane) {
    const u32 warp = (schedule.split_tile() * CLUSTER + blockIdx.x % CLUSTER) * TILE_WARPS + thread.warp % TILE_WARPS;
    first = static_cast<char*>(workspace) + u64(warp) * count * BYTES;
    rows_left = schedule.shape.rows - Step(tile, thread, 0).row - lane / 4;
  }

  DEVICE u64* flag(u32 share, int which) const { return reinterpret_cast<u64*>(first + u64(share) * BYTES) + which; }
  DEVICE Four& four(u32 share, int i) const { return reinterpret_cast<Four*>(flag(share, 16))[i * 32 + lane]; }
  DEVICE bool is_inside(int i) const { return rows_left > i / SLAB_FOURS * 64; }

  // The workspace is never zeroed. A raised flag holds 63 bits that no data does, and an answer. The last block lowers it.
  DEVICE static u64 mark(const u64* flag) { return 0x9e37'79b9'7f4a'7c14 ^ reinterpret_cast<u64>(flag); }
  DEVICE static bool is_raised(const u64* flag) { return (load_acquire(flag) ^ mark(flag)) < 2; }

  DEVICE void raise(u64* flag, bool answer) const {
    __syncwarp();
    if (lane == 0) store_release(flag, mark(flag) ^ answer);
  }

  DEVICE void give(u32 share, const float (&acc)[SLABS][BLOCK_N / 2]) const {
#pragma unroll
    for (int i = 0; i < FOURS; ++i) {
      const float* values = &acc[i / SLAB_FOURS][i % SLAB_FOURS * 4];
      if (is_inside(i)) four(share, i) = {values[0], values[1], values[2], values[3]};
    }
    raise(flag(share, GIVEN), true);
    if (share < helpers) help(share);
  }

  // One multiprocessor reads a 128 x 128 share in half a microsecond. Where there are many, each helper adds up a slice.
  DEVICE void help(u32 helper) const {
    int looks = 0;
#pragma unroll 1
    for (u32 share = lane; share < count; share += 32)
      while (looks < PATIENCE && !is_raised(flag(share, GIVEN))) ++looks;
    const bool all_given = !__ballot_sync(~0u, looks == PATIENCE);
    __syncwarp();
    if (all_given) add_slice<16>(helper);
    raise(flag(helper, HELPED), all_given);
  }

  // The total replaces the first share.
  template <int InFlight>
  DEVICE void add_slice(u32 helper) const {
#pragma unroll 1
    for (int i = helper; i < FOURS && is_inside(i); i += helpers) {
      Four total = {};
#pragma unroll 1
      for (u32 share = 0; share < count; share += InFlight)
#pragma unroll
        for (int next = 0; next < InFlight; ++next) add(total.values, share + next, count, i);
      four(0, i) = total;
    }
  }

  // It loads even past the last share, since a branch would keep loads from overlapping.
  DEVICE void add(float* sums, u32 share, u32 shares, int i) const {
    const Four given = four(min(share, shares - 1), i);
#pragma unroll
    for (int j = 0; j < 4; ++j) sums[j] = share < shares ? sums[j] + given.values[j] : sums[j];
  }

  DEVICE void gather(float (&acc)[SLABS][BLOCK_N / 2]) const {
#pragma unroll 1
    for (u32 share = lane; share < count; share += 32) await([&] { return is_raised(flag(share, GIVEN)); });
    if (lane < helpers) await([&] { return is_raised(flag(lane, HELPED)); });
    const u32 gave_up = __ballot_sync(~0u, lane < helpers && *flag(lane, HELPED) == mark(flag(lane, HELPED)));
    __syncwarp();
#pragma unroll 1
    for (u32 share = lane; share < count; share += 32) *flag(share, GIVEN) = *flag(share, HELPED) = 0;
#pragma unroll 1
    for (u32 helper = 0; gave_up && helper < helpers; ++helper)
      if (gave_up >> helper & 1) add_slice<1>(helper);

    const u32 shares = helpers ? 1 : count;
#pragma unroll
    for (int slab = 0; slab < SLABS; ++slab)
#pragma unroll 1
      for (u32 share = 0; share < shares && is_inside(slab * SLAB_FOURS); share += TOGETHER)
#pragma unroll
        for (int i = 0; i < TOGETHER * SLAB_FOURS; ++i)
          add(&acc[slab][i % SLAB_FOURS * 4], share + i / SLAB_FOURS, shares, slab * SLAB_FOURS + i % SLAB_FOURS);
    __syncwarp();
  }
};
