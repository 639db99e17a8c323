// Walks a warp's share of a tile in steps, and runs the generated epilogue on each.
#pragma once
#include "captures.cuh"
#include "pipeline.cuh"
#include "store.cuh"

using Parts = float[PARTS][ELEMENTS];

// Registers cannot be indexed. An epilogue too long to unroll finds its step's accumulators by branching.
template <int First, int Count>
DEVICE void select_step(int step, const float (&acc)[SLABS][BLOCK_N / 2], Parts& parts) {
  if constexpr (Count > 1) {
    if (step < First + Count / 2) select_step<First, Count / 2>(step, acc, parts);
    else select_step<First + Count / 2, Count - Count / 2>(step, acc, parts);
  } else {
#pragma unroll
    for (int i = 0; i < PARTS * ELEMENTS; ++i) {
      const float value = acc[First / SLAB_STEPS][element_register(First % SLAB_STEPS, i / ELEMENTS, i % ELEMENTS)];
      parts[i / ELEMENTS][i % ELEMENTS] = UNROLL ? value : copy_here(value);
    }
  }
}

template <class Epilogue>
DEVICE void request_step(Epilogue& epilogue, const auto& p, Tile tile, const Thread& thread, int number) {
  if (number < STEPS) epilogue.captures([&](auto& capture) { capture.request(p, Step(tile, thread, number), thread); });
  commit_copies();  // even an empty group counts, so the wait is the same at every step
}

template <class Epilogue>
DEVICE void start_epilogue(Epilogue& epilogue, const auto& p, Tile tile, const Thread& thread) {
  epilogue.captures([&](auto& capture) { capture.start(p, tile, thread); });
}

// Captures are fetched a step to each stage of the main loop. All at once, from every block, they would starve it.
template <class Epilogue>
DEVICE void look_ahead(Epilogue& epilogue, const auto& p, Tile tile, const Thread& thread, int number) {
  if constexpr (LOAD_BYTES > 0) {
    if (number < LOAD_STEPS) request_step(epilogue, p, tile, thread, number);
    else if (number < STEPS) epilogue.captures([&](auto& capture) { capture.prefetch(p, Step(tile, thread, number), thread); });
  }
}

template <class Epilogue>
DEVICE void finish_epilogue(Epilogue& epilogue, const auto& p, Tile tile, Thread& thread, int looked_ahead,
                            const float (&acc)[SLABS][BLOCK_N / 2]) {
#pragma unroll 1
  for (int number = looked_ahead; LOAD_BYTES > 0 && number < STEPS; ++number) look_ahead(epilogue, p, tile, thread, number);
  if constexpr (VECTOR_BYTES > 0) {
    if (!PINGPONG) sync_consumer(thread.consumer());  // the last tile's vectors are read; taking a turn says that too
    epilogue.captures([&](auto& capture) { capture.stage(thread); });
    sync_consumer(thread.consumer());
  }
#pragma unroll(UNROLL ? STEPS : 1)
  for (int number = 0; number < STEPS; ++number) {
    if constexpr (LOAD_BYTES > 0) {
      await_copies<LOAD_STEPS - 1>();
      __syncwarp();
    }
    Parts parts;
    select_step<0, STEPS>(number, acc, parts);
    epilogue.step(p, Step(tile, thread, number), thread, parts);
    if constexpr (LOAD_BYTES > 0) {
      __syncwarp();
      request_step(epilogue, p, tile, thread, number + LOAD_STEPS);
    }
  }
}
