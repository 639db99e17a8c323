// An epilogue with no product before it, as in a backward pass. Each block takes one tile; several blocks share a
// multiprocessor, so that some load while others compute.
#pragma once
#include "epilogue.cuh"

template <class Epilogue, class Params>
DEVICE void run_pointwise(const Params& params) {
  Thread thread{int(__shfl_sync(~0u, threadIdx.x / 32, 0)), int(threadIdx.x % 32)};
  const Tile tile = locate_tile(params.shape, blockIdx.x, 0);
  init_epilogue(thread);
  await_previous_kernel();
  admit_next_kernel();
  if (!is_wanted(params)) return;
  Epilogue epilogue;
  start_epilogue(epilogue, params, tile, thread);
  finish_epilogue(epilogue, params, tile, thread, 0, [](int, Parts&) {});
  if (elected()) await_stores<0>();
}
