// The ring of stages through which the producer hands operands to the consumers.
#pragma once
#include "window.cuh"

// A place in the ring. The producer and each consumer warp keep their own.
struct Ring {
  u32 stage = 0, parity = 0;

  // One thread for each stage calls this. A stage is empty when every warp that reads it, in any block, has said so.
  DEVICE static void init(u32 stage) {
    init_barrier(full(stage), 1 + 32 * COPYING_WARPS);
    init_barrier(empty(stage), TILE_WARPS * CLUSTER);
  }

  DEVICE static u32 full(u32 stage) { return BARRIERS_AT + 8 * stage; }
  DEVICE static u32 empty(u32 stage) { return BARRIERS_AT + 8 * (STAGES + stage); }
  DEVICE u32 buffer() const { return stage * STAGE_BYTES; }

  DEVICE void advance() {
    if (++stage == STAGES) stage = 0, parity ^= 1;
  }

  DEVICE void skip(u32 stages) {
    parity ^= (stage + stages) / STAGES % 2;
    stage = (stage + stages) % STAGES;
  }

  DEVICE void await_empty() const { await_barrier(empty(stage), parity ^ 1); }
  DEVICE void await_full() const { await_barrier(full(stage), parity); }

  DEVICE static void release(u32 stage, int lane) {
    if (SCALED || SWAPPED) __syncwarp();  // there, every lane has read the stage
    if (lane >= CLUSTER) return;
    if constexpr (CLUSTER > 1) arrive_in_block(empty(stage), lane);
    else arrive(empty(stage));
  }
};

// Under ping-pong the two consumers take turns at the tensor cores, so that each one's epilogue hides behind the other.
// Where they share a tile, the first runs ahead through its last STAGGER stages, which hides a part of each epilogue.
struct Turns {
  // In a shorter sum the first consumer could be a whole tile ahead, and signal twice.
  DEVICE static bool is_staggered(int depth) { return STAGGER > 0 && depth >= STAGES; }

  DEVICE static void fall_behind(int consumer, int k, int depth) {
    if (is_staggered(depth) && consumer == 1 && k == depth - STAGGER) sync_threads(TURN_BARRIERS, 256);
  }

  DEVICE static void take(int consumer) {
    if (PINGPONG) sync_threads(TURN_BARRIERS + consumer, 256);
  }

  DEVICE static void hand_over(int consumer, int depth) {
    if (PINGPONG) signal_threads(TURN_BARRIERS + 1 - consumer, 256);
    else if (is_staggered(depth) && consumer == 0) signal_threads(TURN_BARRIERS, 256);
  }
};
