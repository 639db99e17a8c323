// Jobs that depend on offsets in device memory. One warp finds them, and hands them to the others through a queue.
#pragma once
#include "pipeline.cuh"
#include "tickets.cuh"

struct alignas(16) Job {
  Tile tile;
  Terms terms;  // with a negative count once there are no more jobs
};

// A place in the queue. Its readers are the producer, the copying warps, and the consumers' warps.
struct Queue {
  static constexpr u32 SLOTS = 4;
  u32 passed = 0;

  DEVICE static u32 full(u32 slot) { return QUEUE_AT + SLOTS * sizeof(Job) + 8 * slot; }
  DEVICE static u32 empty(u32 slot) { return full(SLOTS + slot); }

  DEVICE static void init() {
    for (u32 slot = 0; slot < SLOTS; ++slot) init_barrier(full(slot), 1), init_barrier(empty(slot), 1 + COPYING_WARPS + 4 * CONSUMERS);
  }

  DEVICE void put(const Job& job) {
    const u32 slot = passed % SLOTS;
    await_barrier(empty(slot), passed++ / SLOTS % 2 ^ 1);
    if (elected()) shared<Job>(QUEUE_AT + slot * sizeof(Job)) = job, arrive(full(slot));
  }

  // By a whole warp, or else by one thread. The shuffles tell ptxas that all lanes agree.
  template <bool ByWarp>
  DEVICE Job take() {
    const u32 slot = passed % SLOTS, at = QUEUE_AT + slot * sizeof(Job);
    await_barrier(full(slot), passed++ / SLOTS % 2);
    const int mine = ByWarp ? shared<int>(at + threadIdx.x % 8 * 4) : 0;
    const auto word = [&](int i) { return ByWarp ? __shfl_sync(~0u, mine, i) : shared<int>(at + 4 * i); };
    const Job job{{word(0), word(1), word(2), word(3)}, {word(4), word(5)}};
    if (ByWarp) __syncwarp();  // one lane arrives for all
    if (!ByWarp || elected()) arrive(empty(slot));
    if (ByWarp) __syncwarp();  // or else ptxas keeps the main loop's descriptors out of uniform registers
    return job;
  }
};

// Each lane has one of 32 neighbouring groups. What lies past the last offset is one more group.
struct Groups {
  int first = -32, start = 0, end = 0;

  DEVICE bool advance(const auto& p, int lane) {
    if ((first += 32) > p.shape.groups) return false;
    const int before = __shfl_sync(~0u, end, 31), total = RAGGED_ROWS ? p.shape.rows : p.shape.terms;
    end = first + lane < p.shape.groups ? offset(p.tensors[2], first + lane, before, total) : total;
#pragma unroll
    for (int back = 1; back < 32; back *= 2) end = max(end, __shfl_sync(~0u, end, max(lane - back, 0)));
    start = __shfl_sync(~0u, end, max(lane - 1, 0));
    if (lane == 0) start = before;
    return true;
  }

  DEVICE static int offset(const void* offsets, int group, int least, int most) {
    const i64 given = WIDE_OFFSETS ? static_cast<const i64*>(offsets)[group] : static_cast<const int*>(offsets)[group];
    return given < least ? least : given > most ? most : int(given);
  }
};

// Jobs are numbered group by group. Both blocks of a cluster find the same ones.
DEVICE void deal_jobs(const auto& p, int lane) {
  const Shape& shape = p.shape;
  Queue queue;
  await_previous_kernel();
  Tickets tickets(p.tensors[WORKSPACE], lane);
  u32 index = blockIdx.x / CLUSTER, before = 0;  // the jobs of earlier groups
  for (Groups groups; groups.advance(p, lane);) {
    constexpr u32 HEIGHT = BLOCK_M * CLUSTER_M;
    const u32 down = RAGGED_ROWS ? (groups.end - groups.start + HEIGHT - 1) / HEIGHT : groups.first + lane < shape.groups ? shape.down : 0;
    u32 jobs = down * shape.across;  // up to the end of this lane's group
#pragma unroll
    for (int back = 1; back < 32; back *= 2)
      if (const u32 earlier = __shfl_sync(~0u, jobs, max(lane - back, 0)); lane >= back) jobs += earlier;

    jobs += before;
    for (int owner; (owner = __popc(__ballot_sync(~0u, jobs <= index))) < 32; index = tickets.draw()) {
      const int start = __shfl_sync(~0u, groups.start, owner), end = __shfl_sync(~0u, groups.end, owner);
      const u32 own_down = __shfl_sync(~0u, down, owner), within = index - __shfl_sync(~0u, jobs, owner) + own_down * shape.across;
      Tile tile = place_tile(shape, within, own_down, blockIdx.x % CLUSTER, [](u32 rest, u32 height) { return rest / height; });
      tile.batch = groups.first + owner < shape.groups ? groups.first + owner : -1;
      if (RAGGED_ROWS) tile.row += start, tile.end = clipped(tile.row, end);
      if (RAGGED_ROWS && CLUSTER_M == 2) {  // the two blocks share a group's last rows evenly
        const int rank = blockIdx.x % 2, top = tile.row - rank * BLOCK_M, half = min(u32(end - top + 127) / 128 * 64, u32(BLOCK_M));
        tile.row = top + rank * half, tile.end = min(tile.row + half, end);
      }
      queue.put({tile, {end, !RAGGED_ROWS ? end - start : tile.batch < 0 ? 0 : shape.terms}});
    }
    before = __shfl_sync(~0u, jobs, 31);
  }
  queue.put({{}, {0, -1}});
  tickets.leave();
}

template <bool ByWarp>
struct RaggedSchedule {
  Queue queue;
  Job job = queue.take<ByWarp>();

  DEVICE bool done() const { return job.terms.count < 0; }
  DEVICE void advance() { job = queue.take<ByWarp>(); }
  DEVICE Tile tile() const { return job.tile; }
  DEVICE Terms terms() const { return job.terms; }
  DEVICE int start() const { return 0; }
  DEVICE int depth() const { return u32(job.terms.count + BLOCK_K - 1) / BLOCK_K; }
  DEVICE bool finishes() const { return true; }
};
