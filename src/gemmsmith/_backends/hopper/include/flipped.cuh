// A *flipped* kernel computes the transpose of the product, so its steps lie across the rows of the tensors in memory.
// Matrices turn as they pass through shared memory. Only so many of a tile's columns are in use: `shape.width`.
#pragma once
#include "captures.cuh"

// Where this lane's row of four 8 x 8 matrices starts, in a window that has a row of `RowBytes` for each group.
template <int RowBytes>
DEVICE u32 flipped_offset(int lane, int block, int first) {
  return swizzled<RowBytes>(block * 16 + lane / 16 * 8 + lane % 8, 2 * (first + lane / 8 % 2 * 8));
}

template <class Place, int At, int Map>
struct FlippedMatrix : Staged<Place, At> {
  DEVICE void request_bulk(const auto& p, Step step, const Thread& thread) {
    load_window(this->buffer(step, thread), p.maps[Map], load_barrier(thread, step.number), step.row, step.group, 0);
  }

  DEVICE void fetch(const auto& p, Step step, const Thread& thread) {
#pragma unroll
    for (int block = 0; block < STEP_GROUPS / 16; ++block) {
      u32 pairs[4];
      load_matrix<true>(this->buffer(step, thread) + flipped_offset<32>(thread.lane, block, 0), pairs);
      this->unpack(block, pairs);
    }
  }
};

// A warp's own rows would be 32 bytes long in memory, so the four of a consumer fill one window, and each sends a quarter.
template <class Place, int At, int Map>
struct FlippedOutput : Window<Place> {
  DEVICE void stage(u32 slot, const Thread& thread) {
#pragma unroll
    for (int block = 0; block < STEP_GROUPS / 16; ++block) {
      u32 pairs[4];
      this->pack(block, pairs);
      store_matrix<true>(slot + 4 * At + flipped_offset<128>(thread.lane, block, thread.warp % 4 * 16), pairs);
    }
  }

  DEVICE void send(const auto& p, Step step, u32 slot, int first) {
    store_box(p.maps[Map], slot + 4 * At + first * 128, step.row - step.row_in_consumer % 64, step.group + first, 0);
  }
};

DEVICE void store_flipped(const auto& p, Step step, Thread& thread, auto&... outputs) {
  const u32 slot = STORES_AT + (thread.consumer() * STORE_SLOTS + thread.store_slot++ % STORE_SLOTS) * 4 * STORE_BYTES;
  if (elected()) await_stores<STORE_SLOTS - 1>();
  sync_consumer(thread.consumer());
  (outputs.stage(slot, thread), ...);
  publish_to_copy_engine();
  sync_consumer(thread.consumer());
  if (elected()) {
    const int first = thread.warp % 4 * (STEP_GROUPS / 4);
    if (step.group_in_tile + first < p.shape.width) (outputs.send(p, step, slot, first), ...);
    commit_stores();
  }
}
