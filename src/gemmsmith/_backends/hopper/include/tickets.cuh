// Numbers the jobs of a ragged product as the clusters become free.
//
// Such jobs are unequal. Dealt in turn, those that share operands would drift apart in time, and each read its own copy
// from device memory.
#pragma once
#include "window.cuh"

struct Tickets {
  struct Counters { u64 flag; u32 drawn, left; };  // the flag says that the counts have been zeroed
  // In the cluster's first block, a barrier says that a ticket is wanted. In the other, that it has come.
  static constexpr u32 BARRIER = TICKET_AT, MAILBOX = TICKET_AT + 8;
  static constexpr int NOTICE = 8;  // stages: a job takes as long to find

  Counters* counters;
  int lane;
  u32 count = 0;

  DEVICE static bool is_first() { return blockIdx.x % CLUSTER == 0; }
  DEVICE static void init() { init_barrier(BARRIER, is_first() ? CLUSTER : 1); }

  // By the producer, once in each job.
  DEVICE static void ask() {
    if (is_first()) arrive(BARRIER);
  }

  // The rest is by a whole warp.
  DEVICE Tickets(void* workspace, int lane) : counters(static_cast<Counters*>(workspace)), lane(lane) {
    if (blockIdx.x > 0 || lane > 0) return;
    counters->drawn = counters->left = 0;
    store_release(&counters->flag, mark(&counters->flag));
  }

  DEVICE void await_zeros() const {
    if (count == 0) await([&] { return load_acquire(&counters->flag) == mark(&counters->flag); });
  }

  DEVICE u32 draw() {
    u32 ticket = 0;
    if (lane == 0 && is_first()) {
      await_zeros();
      await_barrier(BARRIER, count % 2);
      ticket = gridDim.x / CLUSTER + atomicAdd(&counters->drawn, 1u);
      if (CLUSTER > 1) send_to_block(MAILBOX, BARRIER, 1, ticket);
    } else if (lane == 0) {
      expect_bytes(BARRIER, sizeof ticket);
      arrive_in_block(BARRIER, 0);
      await_barrier(BARRIER, count % 2);
      ticket = shared<u32>(MAILBOX);
    }
    ++count;
    return __shfl_sync(~0u, ticket, 0);
  }

  DEVICE void leave() const {
    if (lane > 0 || !is_first()) return;
    await_zeros();
    if (atomicAdd(&counters->left, 1u) == gridDim.x / CLUSTER - 1) counters->flag = 0;
  }
};
