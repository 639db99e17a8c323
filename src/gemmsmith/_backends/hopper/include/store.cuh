// The ways in which an output leaves. Each warp stages and stores its own windows, so none waits for another.
#pragma once
#include "window.cuh"

// The next of the warp's STORE_SLOTS buffers, once it is free. Each use must end by committing one group of stores.
DEVICE u32 claim_store_slot(Thread& thread) {
  const u32 buffer = STORES_AT + (thread.warp * STORE_SLOTS + thread.store_slot++ % STORE_SLOTS) * STORE_BYTES;
  if (elected()) await_stores<STORE_SLOTS - 1>();
  __syncwarp();
  return buffer;
}

// Aligned rows go through the copy engine, which clips them at the edges.
template <class Place, int Map>
struct BulkOutput : Window<Place> {
  DEVICE void store(const auto& p, Step step, Thread& thread) {
    const u32 buffer = claim_store_slot(thread);
    this->write(buffer, thread.lane);
    publish_to_copy_engine();
    __syncwarp();
    if (elected()) {
      const int x = step.group - Place::first(p);
      if (x < Place::count(p)) store_box(p.outputs[Map], buffer, Place::column(p, x), step.row, step.batch);
      commit_stores();
    }
  }
};

// Any other layout is stored by the lanes, which take neighbouring columns so that their stores merge.
template <class Place>
struct ScatteredOutput : Window<Place> {
  using Buffer = Window<Place>;
  static constexpr int LANES = Buffer::COLUMNS < 32 ? Buffer::COLUMNS : 32;

  DEVICE void store(const auto& p, Step step, Thread& thread) {
    const u32 buffer = claim_store_slot(thread);
    this->write(buffer, thread.lane);
    __syncwarp();
    const int rows = min(16, p.shape.rows - step.row);
#pragma unroll
    for (int start = 0; start < Buffer::COLUMNS; start += LANES) {
      const int column = start + thread.lane % LANES, x = step.group + column / Place::WAYS - Place::first(p);
      if (x < 0 || x >= Place::count(p)) continue;
      const i64 distance = Place::column(p, x) + column % Place::WAYS;
#pragma unroll 4
      for (int row = thread.lane / LANES; row < rows; row += 32 / LANES)
        Place::row(p, step.batch * p.shape.rows + step.row + row)[distance] =
            shared<typename Place::Type>(buffer + Buffer::offset(row, column));
    }
    if (elected()) commit_stores();
  }
};
