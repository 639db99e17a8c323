// Walks a warp's share of a tile in steps, and runs the generated epilogue on each.
#pragma once
#include "captures.cuh"
#include "fold.cuh"
#include "store.cuh"

// A kernel may depend on a flag that an earlier one has computed.
DEVICE bool is_wanted(const auto& p) { return ONLY_IF < 0 || *static_cast<const bool*>(p.tensors[max(ONLY_IF, 0)]); }

// The accumulators of one span.
using Parts = Accumulated[SPAN][PARTS][ELEMENTS];

template <class Epilogue>
DEVICE void request_step(Epilogue& epilogue, const auto& p, Tile tile, const Thread& thread, int number) {
  const Step step(tile, thread, number);
  if (BULK_LOAD_BYTES > 0 && number < STEPS && elected()) {
    expect_bytes(load_barrier(thread, number), BULK_LOAD_BYTES);
    epilogue.captures([&](auto& capture) { capture.request_bulk(p, step, thread); });
  }
  if constexpr (LOAD_BYTES > BULK_LOAD_BYTES) {
    if (number < STEPS) epilogue.captures([&](auto& capture) { capture.request(p, step, thread); });
    commit_copies();  // even an empty group counts, so the wait is the same at every step
  }
}

DEVICE void await_span(Thread& thread, int span) {
  if constexpr (LOAD_BYTES > BULK_LOAD_BYTES) await_copies<LOAD_STEPS - SPAN>();
#pragma unroll
  for (int s = 0; BULK_LOAD_BYTES > 0 && s < SPAN; ++s) {
    const int slot = (span * SPAN + s) % LOAD_STEPS;
    await_barrier(load_barrier(thread, slot), thread.load_parities >> slot & 1);
    thread.load_parities ^= 1 << slot;
  }
  __syncwarp();  // it also keeps the compiler from holding one slab's vectors in registers for the next
}

// Once for each warp, before its first tile.
DEVICE void init_epilogue(const Thread& thread) {
  if constexpr (BULK_LOAD_BYTES > 0) {
    if (thread.lane < LOAD_STEPS) init_barrier(load_barrier(thread, thread.lane), 1);
    __syncwarp();
  }
}

template <class Epilogue>
DEVICE void start_epilogue(Epilogue& epilogue, const auto& p, Tile tile, const Thread& thread) {
  epilogue.captures([&](auto& capture) { capture.start(p, tile, thread); });
}

// Captures are fetched a step to each stage of the main loop. All at once, from every block, they would starve it.
template <class Epilogue>
DEVICE void look_ahead(Epilogue& epilogue, const auto& p, Tile tile, const Thread& thread, int number) {
  if (LOAD_BYTES > 0 && number < LOAD_STEPS) request_step(epilogue, p, tile, thread, number);
}

template <class Epilogue>
DEVICE void finish_epilogue(Epilogue& epilogue, const auto& p, Tile tile, Thread& thread, int looked_ahead, auto select) {
#pragma unroll 1
  for (int number = looked_ahead; LOAD_BYTES > 0 && number < LOAD_STEPS; ++number) look_ahead(epilogue, p, tile, thread, number);
  if constexpr (VECTOR_BYTES > 0) {
    if (!PINGPONG) sync_consumer(thread.consumer());  // the last tile's vectors are read; taking a turn says that too
    epilogue.captures([&](auto& capture) { capture.stage(thread); });
    sync_consumer(thread.consumer());
  }
#pragma unroll(UNROLL ? STEPS / SPAN : 1)
  for (int span = 0; span < STEPS / SPAN; ++span) {
    await_span(thread, span);
    // Where no reduction joins the rows of several warps, one that has none here has nothing to do.
    if (const Step step(tile, thread, span * SPAN); !(RAGGED_ROWS || ((LISTED || SWAPPED) && !EXCHANGE_BYTES)) || step.row < step.end) {
      Parts parts;
      select(span, parts);
      epilogue.span(p, step, thread, parts);
    }
    if constexpr (LOAD_BYTES > 0) {
      __syncwarp();
#pragma unroll
      for (int s = 0; s < SPAN; ++s) request_step(epilogue, p, tile, thread, span * SPAN + s + LOAD_STEPS);
    }
  }
}
