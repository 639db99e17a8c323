// A warp's view of one step of the epilogue, and the buffers through which it reads and writes memory.
//
// Generated code describes each capture and output by a *place*:
//   Type                the element in memory
//   WAYS                1, or 2 where each group has two neighbouring elements
//   first(p), count(p)  the groups that it covers
//   row(p, r, batch)    a pointer to the start of row r, counted through the whole batch
//   column(p, x)        the distance from there to its x-th group
#pragma once
#include "geometry.cuh"
#include "ptx.cuh"

template <class T>
using Carried = decltype(widen(T()));

// A block starts with 168 registers a thread, and the producer's warpgroup hands over what it can spare.
constexpr int CONSUMER_REGISTERS = (3 * 168 - PRODUCER_REGISTERS) / 2;
constexpr int TILE_WARPS = PINGPONG ? 4 : 4 * CONSUMERS;

// Named barriers: two for ping-pong's turns, one for each consumer, and one for both.
constexpr int TURN_BARRIERS = 1, CONSUMER_BARRIERS = 3;

DEVICE void sync_consumer(int consumer) { sync_threads(CONSUMER_BARRIERS + consumer, 128); }
DEVICE void sync_consumers() { sync_threads(CONSUMER_BARRIERS + 2, CONSUMERS * 128); }

DEVICE void await(auto is_ready) {
  for (int tries = 0; !is_ready(); ++tries)
    if (WATCHDOG && tries > 1 << 20) trap();  // a slip in the protocol becomes an error, not a hang
}

DEVICE void await_barrier(u32 barrier, u32 parity) { await([&] { return try_barrier(barrier, parity); }); }

// The workspace is never zeroed. A raised flag holds 63 bits that no data does, and its last reader lowers it.
DEVICE u64 mark(const u64* flag) { return 0x9e37'79b9'7f4a'7c14 ^ reinterpret_cast<u64>(flag); }

struct Thread {
  int warp, lane;  // among the consumers
  u32 store_slot = 0;
  u32 load_parities = 0;  // a bit for each of the warp's LOAD_STEPS barriers

  DEVICE int consumer() const { return warp / 4; }
  DEVICE int consumer_row() const { return PINGPONG ? 0 : consumer() * CONSUMER_ROWS; }
  DEVICE int in_consumer() const { return warp % 4 * 32 + lane; }
};

struct Step {
  int number;
  int row_in_consumer, group_in_tile;
  int batch, row, group, end;

  DEVICE Step(Tile tile, const Thread& thread, int number)
      : number(number),
        row_in_consumer(number / SLAB_STEPS * 64 + thread.warp % 4 * 16),
        group_in_tile(number % SLAB_STEPS * STEP_GROUPS),
        batch(tile.batch),
        row(tile.row + thread.consumer_row() + row_in_consumer),
        group(tile.group + group_in_tile),
        end(tile.end) {}

  // A later step of the same span.
  DEVICE Step after(int steps) const {
    Step step = *this;
    step.number += steps, step.group_in_tile += steps * STEP_GROUPS, step.group += steps * STEP_GROUPS;
    return step;
  }

  DEVICE bool span_overlaps(int first, int count) const { return group + SPAN * STEP_GROUPS > first && group < first + count; }
};

// A row of the product that a tile or a step is in.
template <class Place, class Params>
DEVICE auto row_start(const Params& p, const auto& in, int row) {
  return Place::row(p, RAGGED_ROWS ? row : in.batch * in.end + row, in.batch);
}

// Tiles overhang the product. What is read for the overhang is never stored, so the nearest element will do.
template <class Place, class Params>
DEVICE auto nearest_row(const Params& p, const auto& in, int row) {
  return row_start<Place>(p, in, min(row, in.end - 1));
}

template <class Place, class Params>
DEVICE i64 nearest_column(const Params& p, int group) {
  return Place::column(p, max(0, min(group - Place::first(p), Place::count(p) - 1)));
}

// One step of a place, as 16 swizzled rows in shared memory and as each thread's values.
template <class Place>
struct Window {
  using Type = typename Place::Type;
  static constexpr int WAYS = Place::WAYS, COLUMNS = STEP_GROUPS * WAYS, ROW_BYTES = COLUMNS * sizeof(Type);
  // Whether a thread's values come as neighbours in memory, and whether those lie as stmatrix wants them.
  static constexpr bool PAIRED = WAYS == 2 || !INTERLEAVED;
  static constexpr bool MATRIX = sizeof(Type) == 2 && (WAYS == 2) == INTERLEAVED;

  Carried<Type> values[WAYS][ELEMENTS];

  DEVICE static u32 offset(int row, int column) { return swizzled<ROW_BYTES>(row, column * sizeof(Type)); }

  // Pair i is in row half i % 2, and pairs move right as i grows.
  DEVICE static int pair_element(int i) { return WAYS == 1 ? 2 * i : i / 4 * 4 + i % 2 * 2 + i / 2 % 2; }
  DEVICE auto& low(int i) { return values[0][pair_element(i)]; }
  DEVICE auto& high(int i) { return values[WAYS - 1][pair_element(i) + (WAYS == 1)]; }

  DEVICE static u32 element_offset(int lane, int e) { return offset(element_row(lane, e), element_group(lane, e) * WAYS); }
  DEVICE static u32 matrix_offset(int lane, int block) { return offset(lane % 16, block * 16 + lane / 16 * 8); }

  // A *block* is 16 columns, as four 8 x 8 matrices.
  DEVICE void pack(int block, u32 (&pairs)[4]) {
#pragma unroll
    for (int i = 0; i < 4; ++i) pairs[i] = bit_cast<u32>(narrow_pair<Type>(low(4 * block + i), high(4 * block + i)));
  }

  DEVICE void unpack(int block, const u32 (&pairs)[4]) {
#pragma unroll
    for (int i = 0; i < 4; ++i) widen_pair(bit_cast<Pair<Type>>(pairs[i]), low(4 * block + i), high(4 * block + i));
  }

  DEVICE void write(u32 buffer, int lane) {
    if constexpr (MATRIX) {
#pragma unroll
      for (int block = 0; block < COLUMNS / 16; ++block) {
        u32 pairs[4];
        pack(block, pairs);
        store_matrix(buffer + matrix_offset(lane, block), pairs);
      }
    } else if constexpr (PAIRED) {
#pragma unroll
      for (int i = 0; i < COLUMNS / 4; ++i)
        shared<Pair<Type>>(buffer + element_offset(lane, pair_element(i))) = narrow_pair<Type>(low(i), high(i));
    } else {
#pragma unroll
      for (int e = 0; e < ELEMENTS; ++e) shared<Type>(buffer + element_offset(lane, e)) = narrow<Type>(values[0][e]);
    }
  }

  DEVICE void read(u32 buffer, int lane) {
    if constexpr (MATRIX) {
#pragma unroll
      for (int block = 0; block < COLUMNS / 16; ++block) {
        u32 pairs[4];
        load_matrix(buffer + matrix_offset(lane, block), pairs);
        unpack(block, pairs);
      }
    } else if constexpr (PAIRED) {
#pragma unroll
      for (int i = 0; i < COLUMNS / 4; ++i)
        widen_pair(shared<Pair<Type>>(buffer + element_offset(lane, pair_element(i))), low(i), high(i));
    } else {
#pragma unroll
      for (int e = 0; e < ELEMENTS; ++e) values[0][e] = widen(shared<Type>(buffer + element_offset(lane, e)));
    }
  }
};
