// The ways in which a captured tensor reaches the epilogue's registers.
#pragma once
#include "window.cuh"

// What a capture may do, in the order that it happens. Each kind hides those that it needs.
struct Capture {
  DEVICE void start(const auto& p, Tile tile, const Thread& thread) {}  // before the tile's products
  DEVICE void stage(const Thread& thread) {}  // after them
  DEVICE void request(const auto& p, Step step, const Thread& thread) {}  // LOAD_STEPS steps ahead
  DEVICE void request_bulk(const auto& p, Step step, const Thread& thread) {}  // the same, by one lane
  DEVICE void fetch(const auto& p, Step step, const Thread& thread) {}
};

// One value for each row, or else for each group. The warpgroup loads them before the products, which hide the wait.
template <class Place, bool ByRow, int At>
struct Vector : Capture {
  using Type = typename Place::Type;
  using Value = Carried<Type>;
  static constexpr int LENGTH = ByRow ? CONSUMER_ROWS : TILE_GROUPS, EACH = (LENGTH + 127) / 128;

  Type loaded[EACH];
  Value values[1][ELEMENTS];

  DEVICE static u32 offset(const Thread& thread, int i) { return VECTORS_AT + thread.consumer() * VECTOR_BYTES + At + i * sizeof(Value); }

  DEVICE void start(const auto& p, Tile tile, const Thread& thread) {
#pragma unroll
    for (int round = 0; round < EACH; ++round) {
      const int i = min(round * 128 + thread.in_consumer(), LENGTH - 1);
      loaded[round] = ByRow ? *nearest_row<Place>(p, tile, tile.row + thread.consumer_row() + i)
                            : row_start<Place>(p, tile, 0)[nearest_column<Place>(p, tile.group + i)];
    }
  }

  DEVICE void stage(const Thread& thread) {
#pragma unroll
    for (int round = 0; round < EACH; ++round)
      if (const int i = round * 128 + thread.in_consumer(); i < LENGTH) shared<Value>(offset(thread, i)) = widen(loaded[round]);
  }

  DEVICE void fetch(const auto& p, Step step, const Thread& thread) {
#pragma unroll
    for (int e = 0; e < ELEMENTS; e += 2) {
      const auto column = [&](int e) { return offset(thread, step.group_in_tile + element_group(thread.lane, e)); };
      Pair<Value> pair;
      if constexpr (ByRow) pair.low = pair.high = shared<Value>(offset(thread, step.row_in_consumer + element_row(thread.lane, e)));
      else if constexpr (INTERLEAVED) pair = {shared<Value>(column(e)), shared<Value>(column(e + 1))};
      else pair = shared<Pair<Value>>(column(e));
      values[0][e] = pair.low, values[0][e + 1] = pair.high;
    }
  }
};

template <class Place, int At> using RowVector = Vector<Place, true, At>;
template <class Place, int At> using ColumnVector = Vector<Place, false, At>;

// A matrix with aligned rows. Each warp loads its own windows, LOAD_STEPS ahead.
template <class Place, int At>
struct Staged : Capture, Window<Place> {
  DEVICE static u32 buffer(Step step, const Thread& thread) {
    return LOADS_AT + (thread.warp * LOAD_STEPS + step.number % LOAD_STEPS) * LOAD_BYTES + At;
  }

  DEVICE void fetch(const auto& p, Step step, const Thread& thread) { this->read(buffer(step, thread), thread.lane); }
};

DEVICE u32 load_barrier(const Thread& thread, int step) { return LOAD_BARRIERS_AT + 8 * (thread.warp * LOAD_STEPS + step % LOAD_STEPS); }

// Evenly spaced rows come by the copy engine. They may repeat, as a sequence's positions do through a batch.
template <class Place, int At, int Map>
struct BulkMatrix : Staged<Place, At> {
  DEVICE void request_bulk(const auto& p, Step step, const Thread& thread) {
    const int x = max(step.group - Place::first(p), 0);
    load_window(this->buffer(step, thread), p.maps[Map], load_barrier(thread, step.number), Place::column(p, x),
                Place::row_in_map(p, step.row), Place::BATCHED ? step.batch : 0);
  }
};

// Rows that may be anywhere are copied by four lanes each, so that a thread needs pointers to its own two rows alone.
template <class Place, int At>
struct GatheredMatrix : Staged<Place, At> {
  using Buffer = Window<Place>;
  static constexpr int GROUP_BYTES = Buffer::ROW_BYTES / STEP_GROUPS;

  DEVICE void request(const auto& p, Step step, const Thread& thread) {
    const int x = step.group - Place::first(p);
    if (x < 0 || x >= Place::count(p)) return;
    const int bytes = min(Place::count(p) - x, STEP_GROUPS) * GROUP_BYTES;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = thread.lane / 4 + 8 * half;
      const char* from = reinterpret_cast<const char*>(nearest_row<Place>(p, step, step.row + row) + Place::column(p, x));
#pragma unroll
      for (int piece = 0; piece < Buffer::ROW_BYTES; piece += 64)
        if (const int byte = piece + thread.lane % 4 * 16; byte < bytes)
          copy_16_bytes(this->buffer(step, thread) + swizzled<Buffer::ROW_BYTES>(row, byte), from + byte, min(bytes - byte, 16));
    }
  }
};

// Anything else is read element by element, when it is needed.
template <class Place>
struct Scattered : Capture {
  Carried<typename Place::Type> values[1][ELEMENTS];

  DEVICE void fetch(const auto& p, Step step, const Thread& thread) {
#pragma unroll
    for (int e = 0; e < ELEMENTS; ++e) {
      const auto row = nearest_row<Place>(p, step, step.row + element_row(thread.lane, e));
      values[0][e] = widen(row[nearest_column<Place>(p, step.group + element_group(thread.lane, e))]);
    }
  }
};
