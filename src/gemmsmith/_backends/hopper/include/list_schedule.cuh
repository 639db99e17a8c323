// Which of a list's tiles a cluster does.
#pragma once
#include "geometry.cuh"
#include "list.cuh"

// The longest jobs come first, and every other round is dealt backwards, so that the clusters' totals are nearly equal.
template <class Member>
struct ListSchedule {
  const List<Member>& list;
  u32 index = blockIdx.x / CLUSTER, run = list.run_of(index);
  u32 step = 2 * (gridDim.x / CLUSTER - index) - 1;

  DEVICE bool done() const { return index >= list.jobs; }

  DEVICE void advance() {
    index += step, step = 2 * (gridDim.x / CLUSTER) - step;
    if (!done()) run = list.run_of(index, run);
  }

  DEVICE const Member& params() const { return list.members[list.runs[run].member]; }
  DEVICE Tile tile() const { return locate_tile(params().shape, index - list.runs[run].shift, blockIdx.x % CLUSTER); }
  DEVICE Terms terms() const { return {}; }
  DEVICE int start() const { return 0; }
  DEVICE int depth() const { return params().shape.depth; }
  DEVICE bool finishes() const { return true; }
};

// These take the place of what mainloop.cuh and epilogue.cuh do with the argument of a single product.
template <bool ByWarp, class Member>
DEVICE auto schedule_for(const List<Member>& list) { return ListSchedule<Member>{list}; }

template <class Member>
DEVICE const Member& params_of(const List<Member>&, const ListSchedule<Member>& schedule) { return schedule.params(); }

template <class Member>
DEVICE const Member& first_params(const List<Member>& list) { return ListSchedule<Member>{list}.params(); }

template <class Member>
DEVICE bool is_wanted(const List<Member>&) { return true; }
