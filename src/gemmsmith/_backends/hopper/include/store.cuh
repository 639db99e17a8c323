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
template <class Place, int At, int Map>
struct BulkOutput : Window<Place> {
  DEVICE void stage(u32 slot, const Thread& thread) { this->write(slot + At, thread.lane); }

  DEVICE void send(const auto& p, Step step, u32 slot) {
    const u32 x = step.group - Place::first(p);
    if (x < u32(Place::count(p))) store_box(p.maps[Map], slot + At, Place::column(p, x), step.row, step.batch);
  }
};

// The fence is the dear part, so several outputs share a slot and a fence.
DEVICE void store_in_bulk(const auto& p, Step step, Thread& thread, auto&... outputs) {
  const u32 slot = claim_store_slot(thread);
  (outputs.stage(slot, thread), ...);
  publish_to_copy_engine();
  __syncwarp();
  if (elected()) {
    (outputs.send(p, step, slot), ...);
    commit_stores();
  }
}

// Dense rows that start anywhere, as with 50257 columns. Stores that fill only part of a 32-byte sector are slow. So
// each row is staged in a ring two steps long, shifted as it is in memory, and leaves in whole sectors; what is left
// over goes with the next step.
template <class Place, int At>
struct ShiftedOutput : Window<Place> {
  using Type = typename Place::Type;
  struct alignas(16) Piece { u32 words[4]; };
  static constexpr int ROW = Window<Place>::ROW_BYTES, RING = 2 * ROW, SECTOR = ROW < 32 ? ROW : 32, GROUP = ROW / STEP_GROUPS;

  DEVICE void store(const auto& p, Step step, Thread& thread) {
    const int x = step.group - Place::first(p), left = Place::count(p) - x;
    if (left <= 0 || x + STEP_GROUPS <= 0) return;
    const u32 buffer = RINGS_AT + thread.warp * RING_BYTES + At;
    char* starts[2];
    const auto shift = [&](int half) { return int(reinterpret_cast<u64>(starts[half]) % SECTOR); };
    const auto staged = [&](int half, int byte) {
      return (buffer + swizzled<RING>(thread.lane / 4 + 8 * half, 0)) ^ (step.number % 2 * ROW + byte) % RING;
    };
#pragma unroll
    for (int half = 0; half < 2; ++half)
      starts[half] = reinterpret_cast<char*>(nearest_row<Place>(p, step.batch, step.row + thread.lane / 4 + 8 * half)) + i64(x) * GROUP;
    __syncwarp();
#pragma unroll
    for (int i = 0; i < Place::WAYS * ELEMENTS; i += 2) {
      const int e = i / Place::WAYS, next = (i + 1) / Place::WAYS, half = element_half(e);
      const Pair<Type> pair = narrow_pair<Type>(this->values[0][e], this->values[Place::WAYS - 1][next]);
      shared<Type>(staged(half, shift(half) + element_group(thread.lane, e) * GROUP)) = pair.low;
      shared<Type>(staged(half, shift(half) + element_group(thread.lane, next) * GROUP + (Place::WAYS - 1) * sizeof(Type))) = pair.high;
    }
    __syncwarp();

    // The bytes that may be written now, counted from the step's first.
    const int begin = -min(x, step.group_in_tile > 0 ? STEP_GROUPS : 0) * GROUP, end = min(left, STEP_GROUPS) * GROUP;
    const bool is_last = step.group_in_tile + STEP_GROUPS == TILE_GROUPS || left <= STEP_GROUPS;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (step.row + thread.lane / 4 + 8 * half >= p.shape.rows) continue;
#pragma unroll 1
      for (int byte = thread.lane % 4 * 16; byte < (is_last ? ROW + SECTOR : ROW); byte += 64) {
        const int from = byte - shift(half);
        if (from >= begin && from + 16 <= end) {
          *reinterpret_cast<Piece*>(starts[half] + from) = shared<Piece>(staged(half, byte));
        } else {
#pragma unroll 1
          for (int at = max(from, begin); at < min(from + 16, end); at += sizeof(Type))
            *reinterpret_cast<Type*>(starts[half] + at) = shared<Type>(staged(half, at + shift(half)));
        }
      }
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
