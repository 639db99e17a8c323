// Sorts a layer's slots by expert, keeping their order within each. A slot is one of a token's choices.
//
// Each warp takes a run of slots. A first kernel counts each block's, unless there is only one block, and a second
// places them. Slots that name no expert go in a last bin.
#pragma once
#include "ptx.cuh"

template <class Id>
struct Sort {
  const Id* ids;
  int *offsets, *order, *tokens, *places, *counts;  // counts: [blocks, bins]
  u32 slots, top_k, experts, run;
  u32 bins = experts + 1, warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  u32 first = (blockIdx.x * WARPS + warp) * run, last = min(first + run, slots);

  // Row w says where warp w's next slot of each bin goes. The last two rows are the bins' sizes, and their starts.
  DEVICE int& cell(u32 row, u32 bin) const { return shared<int>(4 * (row * bins + bin)); }
  DEVICE u32 bin_of(u32 slot) const { return u64(i64(ids[slot])) < experts ? u32(ids[slot]) : experts; }

  // Leaves the block's own sizes, and in each warp's row what the warps before it have.
  DEVICE void count() const {
    for (u32 i = threadIdx.x; i < WARPS * bins; i += 32 * WARPS) cell(0, i) = 0;
    await_previous_kernel();
    admit_next_kernel();
    __syncthreads();
#pragma unroll 4
    for (u32 slot = first + lane; slot < last; slot += 32) atomicAdd(&cell(warp, bin_of(slot)), 1);
    __syncthreads();
    for (u32 bin = threadIdx.x; bin < bins; bin += 32 * WARPS) {
      int total = 0;
#pragma unroll
      for (int row = 0; row < WARPS; ++row) {
        const int own = cell(row, bin);
        cell(row, bin) = total, total += own;
      }
      cell(WARPS, bin) = total;
    }
  }

  DEVICE void publish_counts() const {
    count();
    for (u32 bin = threadIdx.x; bin < bins; bin += 32 * WARPS) counts[blockIdx.x * bins + bin] = cell(WARPS, bin);
  }

  DEVICE void find_starts() const {
    for (u32 bin = threadIdx.x; bin < bins; bin += 32 * WARPS) {
      int earlier = 0, total = gridDim.x > 1 ? 0 : cell(WARPS, bin);
#pragma unroll 16
      for (u32 block = 0; gridDim.x > 1 && block < gridDim.x; ++block) {
        const int theirs = counts[block * bins + bin];
        earlier += block < blockIdx.x ? theirs : 0, total += theirs;
      }
      cell(WARPS, bin) = total, cell(WARPS + 1, bin) = earlier;
    }
    __syncthreads();
    for (u32 bin = lane, before = 0; warp == 0 && bin - lane < bins; bin += 32) {
      const int size = bin < bins ? cell(WARPS, bin) : 0;
      int end = size;
#pragma unroll
      for (int back = 1; back < 32; back *= 2)
        if (const int earlier = __shfl_sync(~0u, end, max(int(lane) - back, 0)); lane >= back) end += earlier;
      if (bin < bins) cell(WARPS + 1, bin) += before + end - size;
      if (bin < experts && blockIdx.x == 0) offsets[bin] = before + end;
      before += __shfl_sync(~0u, end, 31);
    }
    __syncthreads();
  }

  DEVICE void place() const {
    count();
    find_starts();
    for (u32 slot = first + lane; slot - lane < last; slot += 32) {
      const u32 bin = slot < last ? bin_of(slot) : bins, peers = __match_any_sync(~0u, bin), ahead = __popc(peers & (1u << lane) - 1);
      const int row = slot < last ? cell(WARPS + 1, bin) + cell(warp, bin) + ahead : 0;
      __syncwarp();
      if (slot < last) {
        if (ahead == 0) cell(warp, bin) += __popc(peers);
        order[row] = slot, tokens[row] = slot / top_k, places[slot] = bin < experts ? row : -1;
      }
      __syncwarp();
    }
  }
};
