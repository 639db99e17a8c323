// A sum that several blocks share. Each warp hands its accumulators, through global memory, to its twin in the last one.
//
// Shares are added in a fixed order, so the result is repeatable. No block waits for ever on one with a higher number,
// which may not have started, so the blocks need not all be resident at once.
#pragma once
#include "window.cuh"

template <class Operands>
struct Shares {
  using Accumulator = typename Operands::Accumulator;
  struct alignas(16) Four { Accumulated values[4]; };
  static constexpr int SLAB_FOURS = (SWAPPED ? BLOCK_M : BLOCK_N) / 8, FOURS = sizeof(Accumulator) / sizeof(Four);
  // One warp's share is a line for its flags, and then its accumulators.
  static constexpr int BYTES = 128 + FOURS * 32 * sizeof(Four);
  static constexpr int GIVEN = 0, HELPED = 1;
  static constexpr int PATIENCE = 128;  // in looks at a flag, of about half a microsecond
  // The loads in flight are as many as the registers allow: a run of one share's, or all of several shares'.
  static constexpr int ROOM = (CONSUMER_REGISTERS - 4 * FOURS - 32) / 4;
  static constexpr int RUN_FOURS = [] {
    int run = ROOM < 1 ? 1 : ROOM < SLAB_FOURS ? ROOM : SLAB_FOURS;
    while (SLAB_FOURS % run) --run;
    return run;
  }();
  static constexpr int TOGETHER = ROOM < 2 * FOURS ? 1 : ROOM < 4 * FOURS ? 2 : 4;

  char* first;
  u32 count, helpers, lane;
  int rows_left;

  DEVICE Shares(void* workspace, const auto& schedule, Tile tile, const Thread& thread)
      : count(schedule.shape.splits.value - 1), helpers(schedule.shape.helpers), lane(thread.lane) {
    const u32 warp = (schedule.split_tile() * CLUSTER + blockIdx.x % CLUSTER) * TILE_WARPS + thread.warp % TILE_WARPS;
    first = static_cast<char*>(workspace) + u64(warp) * count * BYTES;
    rows_left = Operands::rows_left(tile, thread);
  }

  DEVICE u64* flag(u32 share, int which) const { return reinterpret_cast<u64*>(first + u64(share) * BYTES) + which; }
  DEVICE Four& four(u32 share, int i) const { return reinterpret_cast<Four*>(flag(share, 16))[i * 32 + lane]; }
  DEVICE bool is_inside(int i) const { return rows_left > i / SLAB_FOURS * 64; }

  // A flag's last bit is an answer.
  DEVICE static bool is_raised(const u64* flag) { return (load_acquire(flag) ^ mark(flag)) < 2; }

  // Of up to 64 shares. All lanes get one answer, which keeps the warp in step and its main loop in uniform registers.
  DEVICE bool all_are_given() const {
    const bool low = is_raised(flag(min(lane, count - 1), GIVEN));
    const bool high = count <= 32 || is_raised(flag(min(lane + 32, count - 1), GIVEN));
    return !__ballot_sync(~0u, !low || !high);
  }

  DEVICE void raise(u64* flag, bool answer) const {
    __syncwarp();
    if (lane == 0) store_release(flag, mark(flag) ^ answer);
  }

  DEVICE void give(u32 share, const Accumulator& acc) const {
#pragma unroll
    for (int i = 0; i < FOURS; ++i) {
      const Accumulated* values = &acc[i / SLAB_FOURS][i % SLAB_FOURS * 4];
      if (is_inside(i)) four(share, i) = {values[0], values[1], values[2], values[3]};
    }
    raise(flag(share, GIVEN), true);
    if (share < helpers) help(share);
  }

  // One multiprocessor reads a 128 x 128 share in half a microsecond. Where there are many, each helper adds up a slice.
  DEVICE void help(u32 helper) const {
    int looks = 0;
#pragma unroll 1
    while (looks < PATIENCE && !all_are_given()) ++looks;
    const bool all_given = looks < PATIENCE;
    __syncwarp();
    if (all_given) add_slice<ROOM < 1 ? 1 : ROOM < 32 ? ROOM : 32>(helper);
    raise(flag(helper, HELPED), all_given);
  }

  // The total replaces the first share. Where helpers outnumber the fours, each takes some of the lanes.
  template <int InFlight>
  DEVICE void add_slice(u32 helper) const {
#pragma unroll 1
    for (int i = helper % FOURS; i < FOURS; i += helpers) {
      const bool is_mine = is_inside(i) && lane * max(helpers / FOURS, 1u) / 32 == helper / FOURS;
      Four total = {};
#pragma unroll 1
      for (u32 share = 0; share < count; share += InFlight) add<InFlight, 1>(total.values, share, is_mine ? count : 0, i);
      if (is_mine) four(0, i) = total;
    }
  }

  // Adds `Fours` of each of `Count` shares, or of as many as there are before `end`.
  template <int Count, int Fours>
  DEVICE void add(Accumulated* sums, u32 share, u32 end, int first_four) const {
    Four given[Count * Fours] = {};
#pragma unroll
    for (int i = 0; i < Count * Fours; ++i)
      if (share + i / Fours < end) given[i] = four(share + i / Fours, first_four + i % Fours);
    __syncwarp();  // or the compiler would wait for each load before it starts the next
#pragma unroll
    for (int i = 0; i < Count * Fours * 4; ++i) sums[i % (Fours * 4)] += given[i / 4].values[i % 4];
  }

  DEVICE void gather(Accumulator& acc) const {
    await([&] { return all_are_given(); });
    u32 gave_up = 0;
    if (helpers) {
      const u64* mine = flag(min(lane, helpers - 1), HELPED);
      u64 answer;
      await([&] { return !__ballot_sync(~0u, (answer = load_acquire(mine) ^ mark(mine)) > 1); });
      gave_up = __ballot_sync(~0u, !answer);
    }
    __syncwarp();
#pragma unroll
    for (u32 share = 0; share < 64; share += 32)
      if (share + lane < count) *flag(share + lane, GIVEN) = *flag(share + lane, HELPED) = 0;
#pragma unroll 1
    for (u32 helper = 0; gave_up && helper < helpers; ++helper)
      if (gave_up >> helper & 1) add_slice<1>(helper);

    const u32 shares = helpers ? 1 : count;
#pragma unroll 1
    for (u32 share = 0; share < shares; share += TOGETHER)
#pragma unroll
      for (int i = 0; i < FOURS; i += RUN_FOURS)
        add<TOGETHER, RUN_FOURS>(&acc[i / SLAB_FOURS][i % SLAB_FOURS * 4], share, is_inside(i) ? shares : 0, i);
  }
};
