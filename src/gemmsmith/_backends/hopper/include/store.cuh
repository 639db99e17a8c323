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

struct alignas(16) Piece {
  u32 words[4];

  template <class Type>
  DEVICE Type element(int byte) const {
    const u64 bits = (u64(words[byte / 8 * 2 + 1]) << 32 | words[byte / 8 * 2]) >> byte % 8 * 8;
    Type value;
    memcpy(&value, &bits, sizeof(Type));
    return value;
  }
};

// Aligned rows go through the copy engine, which clips them at the tensor's edges, but only to a whole 16 bytes. The
// lanes store what an `Uneven` row has beyond that, and the window in which a group of ragged rows ends.
template <class Place, int At, int Map, bool Uneven>
struct BulkOutput : Window<Place> {
  static constexpr int PIECES = Window<Place>::ROW_BYTES / 16, PIECE = STEP_GROUPS / PIECES;

  DEVICE static bool is_cut(Step step) { return RAGGED_ROWS && step.row + 16 > step.end; }

  DEVICE void stage(const auto& p, Step step, u32 slot, const Thread& thread) {
    this->write(slot + At, thread.lane);
    const int x = step.group - Place::first(p), whole = Place::count(p) / PIECE * PIECE;
    if (is_cut(step)) {
      __syncwarp();
      const int piece = thread.lane % PIECES;
#pragma unroll 1
      for (int row = thread.lane / PIECES; u32(x + piece * PIECE) < u32(whole) && step.row + row < step.end; row += 32 / PIECES)
        reinterpret_cast<Piece*>(row_start<Place>(p, step, step.row + row) + Place::column(p, x))[piece] =
            shared<Piece>(slot + At + swizzled<16 * PIECES>(row, 16 * piece));
    }
    if (!Uneven || u32(whole - x) >= u32(STEP_GROUPS)) return;
    __syncwarp();
    const int row = thread.lane % 16;
    if (step.row + row >= step.end) return;
    const auto to = row_start<Place>(p, step, step.row + row) + Place::column(p, whole);
#pragma unroll 1
    for (int i = thread.lane / 16; i < (Place::count(p) - whole) * Place::WAYS; i += 2)
      to[i] = shared<typename Place::Type>(slot + At + this->offset(row, (whole - x) * Place::WAYS + i));
  }

  DEVICE void send(const auto& p, Step step, u32 slot) {
    const u32 x = step.group - Place::first(p);
    if (x < u32(Place::count(p)) && !is_cut(step))
      store_box(p.maps[Map], slot + At, Place::column(p, x), step.row, RAGGED_ROWS ? 0 : step.batch);
  }
};

// The fence is the dear part, so several outputs share a slot and a fence.
DEVICE void store_in_bulk(const auto& p, Step step, Thread& thread, auto&... outputs) {
  const u32 slot = claim_store_slot(thread);
  (outputs.stage(p, step, slot, thread), ...);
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
      starts[half] = reinterpret_cast<char*>(nearest_row<Place>(p, step, step.row + thread.lane / 4 + 8 * half)) + i64(x) * GROUP;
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
      if (step.row + thread.lane / 4 + 8 * half >= step.end) continue;
#pragma unroll 1
      for (int byte = thread.lane % 4 * 16; byte < (is_last ? ROW + SECTOR : ROW); byte += 64) {
        const int from = byte - shift(half);
        const Piece piece = shared<Piece>(staged(half, byte));
        if (from >= begin && from + 16 <= end) {
          *reinterpret_cast<Piece*>(starts[half] + from) = piece;
        } else if (from + 16 > begin && from < end) {
#pragma unroll
          for (int at = 0; at < 16; at += sizeof(Type))
            if (u32(from + at - begin) < u32(end - begin)) *reinterpret_cast<Type*>(starts[half] + from + at) = piece.template element<Type>(at);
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
    const int rows = min(16, step.end - step.row);
#pragma unroll
    for (int start = 0; start < Buffer::COLUMNS; start += LANES) {
      const int column = start + thread.lane % LANES, x = step.group + column / Place::WAYS - Place::first(p);
      if (x < 0 || x >= Place::count(p)) continue;
      const i64 distance = Place::column(p, x) + column % Place::WAYS;
#pragma unroll 4
      for (int row = thread.lane / LANES; row < rows; row += 32 / LANES)
        row_start<Place>(p, step, step.row + row)[distance] =
            shared<typename Place::Type>(buffer + Buffer::offset(row, column));
    }
    if (elected()) commit_stores();
  }
};
