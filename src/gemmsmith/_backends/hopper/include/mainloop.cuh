// The persistent kernel: one warp loads, and one or two warpgroups multiply and run the epilogue.
// `Operands` says what a stage holds and how it is multiplied. `Schedule` says which tiles there are, and how deep.
#pragma once
#include "epilogue.cuh"
#include "pipeline.cuh"
#include "split.cuh"

template <class Operands, class Schedule>
DEVICE void produce(const auto& params, Schedule schedule) {
  using Loader = typename Operands::Loader;
  // Device memory would idle while the previous kernel ends and this one starts.
  const int start = schedule.start();
  Loader{params.maps, params.shape, schedule.tile()}.prefetch(start, start + min(schedule.depth(), params.shape.prefetched));
  await_previous_kernel();
  admit_next_kernel();
  if (!is_wanted(params)) return;

  Ring ring;
  for (; !schedule.done(); schedule.advance()) {
    const Loader loader{params.maps, params.shape, schedule.tile()};
#pragma unroll 1
    for (int k = schedule.start(), end = k + schedule.depth(); k < end; ++k, ring.advance()) {
      ring.await_empty();
      loader.load(k, ring.buffer(), Ring::full(ring.stage));
    }
  }
  // The other block's consumers arrive on this block's barriers, so it must outlive their last release.
  if (CLUSTER > 1)
    for (int stage = 0; stage < STAGES; ++stage, ring.advance()) ring.await_empty();
}

// `meanwhile(k)` runs while the tensor cores work on stage k.
template <class Operands>
DEVICE void accumulate(typename Operands::Accumulator& acc, Ring& ring, int depth, const Thread& thread, auto meanwhile) {
  u32 previous = 0;
  Turns::take(thread.consumer());
#pragma unroll 1
  for (int k = 0; k < depth; ++k, ring.advance()) {
    Turns::fall_behind(thread.consumer(), k, depth);
    ring.await_full();
    Operands::multiply(acc, ring.buffer(), thread.consumer_row(), k == 0);
    meanwhile(k);
    await_products<1>();
    if (k > 0) Ring::release(previous, thread.lane);
    previous = ring.stage;
  }
  Turns::hand_over(thread.consumer(), depth);
  await_products<0>();
#pragma unroll
  for (int i = 0; i < SLABS * BLOCK_N / 2; ++i) pin(acc[i / (BLOCK_N / 2)][i % (BLOCK_N / 2)]);
  Ring::release(previous, thread.lane);
}

// Registers cannot be indexed. An epilogue too long to unroll finds its span's accumulators by branching.
template <int First, int Count>
DEVICE void select_span(int span, const float (&acc)[SLABS][BLOCK_N / 2], Parts& parts) {
  if constexpr (Count > 1) {
    if (span < First + Count / 2) select_span<First, Count / 2>(span, acc, parts);
    else select_span<First + Count / 2, Count - Count / 2>(span, acc, parts);
  } else {
#pragma unroll
    for (int i = 0; i < SPAN * PARTS * ELEMENTS; ++i) {
      const int s = i / (PARTS * ELEMENTS), part = i / ELEMENTS % PARTS, e = i % ELEMENTS, step = First * SPAN + s;
      const float value = acc[step / SLAB_STEPS][element_register(step % SLAB_STEPS, part, e)];
      parts[s][part][e] = UNROLL || STEPS == SPAN ? value : copy_here(value);
    }
  }
}

template <class Operands, class Epilogue, class Schedule, class Params>
DEVICE void consume(const Params& params, Schedule schedule, Thread thread) {
  Ring ring;
  const auto pass_tile = [&] {
    if (!PINGPONG || schedule.done()) return;
    ring.skip(schedule.depth());
    schedule.advance();
  };
  init_epilogue(thread);
  await_previous_kernel();
  if (!is_wanted(params)) return;
  if (PINGPONG && thread.consumer() == 1) {
    Turns::hand_over(1, 0);
    pass_tile();
  }
  typename Operands::Accumulator acc;
  while (!schedule.done()) {
    const Tile tile = schedule.tile();
    Epilogue epilogue;
    start_epilogue(epilogue, params, tile, thread);
    const int depth = schedule.depth();
    const bool finishes = schedule.finishes();
    const int pace = depth >= 4 * LOAD_STEPS ? 2 : 0, turn = thread.warp % 4 >> 2 - pace;  // in a long sum, warps take turns
    accumulate<Operands>(acc, ring, depth, thread, [&](int k) {
      if (finishes && (k & (1 << pace) - 1) == turn) look_ahead(epilogue, params, tile, thread, k >> pace);
    });
    if (schedule.is_split()) {
      const Shares shares(params.tensors[WORKSPACE], schedule, tile, thread);
      if (finishes) shares.gather(acc);
      else shares.give(schedule.share(), acc);
    }
    if (finishes)
      finish_epilogue(epilogue, params, tile, thread, depth, [&](int span, Parts& parts) { select_span<0, STEPS / SPAN>(span, acc, parts); });
    schedule.advance();
    pass_tile();
  }
  if (elected()) await_stores<0>();  // shared memory must outlive the stores that read it
}

template <class Operands, class Schedule, class Epilogue, class Params>
DEVICE void run_product(const Params& params) {
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);  // tells ptxas that all lanes agree
  if (warp == 0) {
    if (elected())
      for (const TensorMap& map : params.maps) prefetch_map(map);
  } else if (elected()) {
    for (int stage = warp - 1; stage < STAGES; stage += 4 * CONSUMERS + 3) Ring::init(stage);  // lanes would take turns
  }
  __syncthreads();
  if (CLUSTER > 1) sync_cluster();

  if (warp < 4) {
    if constexpr (CONSUMERS > 1) shrink_registers<24>();  // a lone consumer starts with all that a thread can have
    if (warp == 0 && elected()) produce<Operands>(params, Schedule{params.shape});
  } else {
    if constexpr (CONSUMERS > 1) grow_registers<CONSUMER_REGISTERS>();
    consume<Operands, Epilogue>(params, Schedule{params.shape}, Thread{warp - 4, int(threadIdx.x % 32)});
  }
}
