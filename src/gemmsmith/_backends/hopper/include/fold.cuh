// Reductions within a tile. Terms always meet in the same order, so the same call gives the same bits.
#pragma once
#include "combiners.cuh"
#include "window.cuh"

template <class State>
DEVICE State swap_lanes(State state, int flipped) {
  if constexpr (sizeof(State) == 8) return bit_cast<State>(__shfl_xor_sync(~0u, bit_cast<u64>(state), flipped));
  else return __shfl_xor_sync(~0u, state, flipped);
}

// The compiler cannot know that this changes nothing, so it keeps nothing that it has computed from `value` before.
DEVICE Accumulated disguised(Accumulated value, u32 zero) { return bit_cast<Accumulated>(bit_cast<u32>(value) ^ zero); }

// Combines `Terms` values for each element, over aligned blocks of `Rows` (a power of two) by `Groups`. It holds the
// blocks of `Steps` steps. `Clipped` says that a block may reach past the groups that count.
template <class Op, int Terms, int Rows, int Groups, int Steps, bool Clipped>
struct Fold {
  using Value = typename Op::Value;
  using State = typename Op::State;
  static constexpr int HALVES = Rows < 16 ? 2 : 1;
  static constexpr int BLOCKS = Groups == 1 ? Steps * ELEMENTS / 2 : (Steps * STEP_GROUPS + Groups - 1) / Groups;

  Value values[Terms][ELEMENTS];
  State states[HALVES][BLOCKS];

  DEVICE void start() {
#pragma unroll
    for (int i = 0; i < HALVES * BLOCKS; ++i) states[i / BLOCKS][i % BLOCKS] = Op::lift(Op::identity());
  }

  // Registers cannot be indexed, and an element's block may depend on the lane. So this names each block that element
  // `e` of step `s` could be in, and says whether it is.
  DEVICE static void blocks_of(int s, int lane, int e, auto visit) {
    if constexpr (Groups == 1) {
      visit(s * ELEMENTS / 2 + e / 4 * 2 + e % 2, true);
    } else {
      const int eight = s * STEP_GROUPS + e / 4 * 8, low = eight / Groups, high = (eight + 7) / Groups;
#pragma unroll
      for (int block = low; block <= high; ++block)
        visit(block, low == high || (s * STEP_GROUPS + element_group(lane, e)) / Groups == block);
    }
  }

  // Padding is dropped here, after the user's arithmetic, which may have made something of its zeros.
  DEVICE void drop_padding(Step step, int lane, int first, int count) {
    const bool past_rows = Rows > 1 && step.row + 16 > step.end;
    if (!past_rows && !(Clipped && (step.group < first || step.group + STEP_GROUPS > first + count))) return;
    __syncwarp();  // keeps this a branch, which is hardly ever taken, and not a select for every element
#pragma unroll
    for (int i = 0; i < Terms * ELEMENTS; ++i) {
      const int e = i % ELEMENTS;
      const bool in_rows = Rows == 1 || step.row + element_row(lane, e) < step.end;
      const bool in_groups = !Clipped || u32(step.group + element_group(lane, e) - first) < u32(count);
      values[i / ELEMENTS][e] = in_rows && in_groups ? values[i / ELEMENTS][e] : Op::identity();
    }
  }

  DEVICE void add(Step step, int s, int lane, int first, int count) {
    drop_padding(step, lane, first, count);
    if constexpr (Groups % STEP_GROUPS == 0) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        Value row[Terms * ELEMENTS / 2];
#pragma unroll
        for (int i = 0; i < Terms * ELEMENTS / 2; ++i) row[i] = values[i % Terms][i / Terms / 2 * 4 + 2 * half + i / Terms % 2];
        State& state = states[half % HALVES][s * STEP_GROUPS / Groups];
        state = Op::add(state, row);
      }
    } else {
#pragma unroll
      for (int i = 0; i < Terms * ELEMENTS; ++i)
        blocks_of(s, lane, i % ELEMENTS, [&](int block, bool mine) {
          State& state = states[element_half(i) % HALVES][block];
          state = Op::merge(state, Op::lift(mine ? values[i / ELEMENTS][i % ELEMENTS] : Op::identity()));
        });
    }
  }

  // A row lies in four neighbouring lanes, and 16 rows in a warp. Afterwards every thread of a block has its result.
  DEVICE void finish(const Thread& thread) {
#pragma unroll
    for (int flipped = Groups > 1 ? 1 : 4; flipped < 32 && flipped < 4 * Rows; flipped *= 2)
#pragma unroll
      for (int i = 0; i < HALVES * BLOCKS; ++i) {
        State& state = states[i / BLOCKS][i % BLOCKS];
        state = Op::merge(state, swap_lanes(state, flipped));
      }
    if constexpr (Rows > 16) {
      // The exchange is shared with other folds, of other sizes, so under ping-pong each consumer has its own half.
      const int mine = Rows > 64 ? thread.warp : thread.warp % 4, first = mine / (Rows / 16) * (Rows / 16);
      const u32 half = Rows > 64 ? 0 : thread.consumer() * EXCHANGE_BYTES / 2;
      const auto at = [&](int warp, int block) -> State& {
        return shared<State>(EXCHANGE_AT + half + ((warp * BLOCKS + block) * 4 + thread.lane % 4) * sizeof(State));
      };
      const auto sync = [&] { PINGPONG ? sync_consumer(thread.consumer()) : sync_consumers(); };
#pragma unroll
      for (int block = 0; block < BLOCKS; ++block)
        if (thread.lane < 4) at(mine, block) = states[0][block];
      sync();
#pragma unroll
      for (int block = 0; block < BLOCKS; ++block) {
        states[0][block] = at(first, block);
#pragma unroll
        for (int warp = 1; warp < Rows / 16; ++warp) states[0][block] = Op::merge(states[0][block], at(first + warp, block));
      }
      sync();
    }
  }

  DEVICE Value result(int s, int lane, int e) const {
    State state;
    bool is_set = false;
    blocks_of(s, lane, e, [&](int block, bool mine) {
      state = mine || !is_set ? states[element_half(e) % HALVES][block] : state;
      is_set = true;
    });
    return Op::result(state);
  }
};

// One value for each block of `Rows` by `Groups`. The thread with the block's first element stores it.
template <class Place, int Rows, int Groups>
struct CoarseOutput {
  Carried<typename Place::Type> values[1][ELEMENTS];

  DEVICE void store(const auto& p, Step step, const Thread& thread) {
#pragma unroll
    for (int e = 0; e < ELEMENTS; ++e) {
      const u32 row = step.row + element_row(thread.lane, e), x = step.group + element_group(thread.lane, e) - Place::first(p);
      if (row % Rows == 0 && x % Groups == 0 && row < u32(step.end) && x < u32(Place::count(p)))
        row_start<Place>(p, step, row)[Place::column(p, x)] = narrow<typename Place::Type>(values[0][e]);
    }
  }
};

// Partial results for the second kernel. A block is at most a warp high, and either within a step or whole steps wide.
template <class Place, class Op, int Rows, int Groups, bool Clipped>
struct PartialOutput : Fold<Op, Place::WAYS, Rows, Groups, 1, Clipped> {
  static constexpr int WIDTH = Groups < STEP_GROUPS ? STEP_GROUPS : Groups;

  DEVICE void store(const auto& p, Step step, const Thread& thread) {
    if (step.group_in_tile % WIDTH == 0) this->start();
    this->add(step, 0, thread.lane, Place::first(p), Place::count(p));
    if ((step.group_in_tile + STEP_GROUPS) % WIDTH != 0) return;
    this->finish(thread);
    if constexpr (Groups < STEP_GROUPS) {
      CoarseOutput<Place, Rows, Groups> output;
#pragma unroll
      for (int e = 0; e < ELEMENTS; ++e) output.values[0][e] = this->result(0, thread.lane, e);
      output.store(p, step, thread);
    } else {
      const int x = step.group + STEP_GROUPS - Groups - Place::first(p);
#pragma unroll
      for (int half = 0; half < (Rows < 16 ? 2 : 1); ++half) {
        const int row = step.row + element_row(thread.lane, 2 * half);
        if (thread.lane % 4 == 0 && row % Rows == 0 && row < step.end && x + Groups > 0 && x < Place::count(p))
          row_start<Place>(p, step, row)[Place::column(p, max(x, 0))] = this->result(0, thread.lane, 2 * half);
      }
    }
  }
};
