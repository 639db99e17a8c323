// The second kernel of a reduction that spans tiles: it folds the partial results, in a fixed order.
#pragma once
#include "combiners.cuh"
#include "ptx.cuh"

// A block takes `width` neighbouring results, and shares each one's partial results among its threads.
struct Folder {
  u32 width, x_in_block = threadIdx.x % width, share = threadIdx.x / width, shares = THREADS / width;

  // The result is whole only where `share` is 0.
  template <class Op>
  DEVICE typename Op::Value fold(const typename Op::Value* partials, i64 stride, u32 count) const {
    using State = typename Op::State;
    State state = Op::lift(Op::identity());
#pragma unroll 8
    for (u32 i = share; i < count; i += shares) state = Op::merge(state, Op::lift(partials[i * stride]));
    for (u32 left = shares / 2; left > 0; left /= 2) {
      if (share >= left && share < 2 * left) shared<State>(threadIdx.x * 8) = state;
      __syncthreads();
      if (share < left) state = Op::merge(state, shared<State>((threadIdx.x + left * width) * 8));
    }
    __syncthreads();
    return Op::result(state);
  }
};
