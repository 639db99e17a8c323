// A quantized B against a 16-bit A. Only wgmma's left operand can come from registers, so the two are *swapped*: each
// consumer decodes *sheets* of 64 columns of B, and multiplies them by all the tile's rows. The finished sum is
// transposed through shared memory, and from there on is like any other.
#pragma once
#include "decode.cuh"
#include "operands.cuh"

template <class Half, class Code, class Scale, class Zero, int Rows = BLOCK_M>
struct SwappedOperands : LoadedOperands<IS_PACKED<Code> ? BLOCK_K / 2 : BLOCK_K> {
  using Loaded = LoadedOperands<IS_PACKED<Code> ? BLOCK_K / 2 : BLOCK_K>;
  using A = typename Loaded::A;
  using Decode = Decoder<Half, Code, Scale, Zero>;
  using OfScales = Scales<Scale, BLOCK_N, 1, FIRST_SCALES_AT>;
  using OfZeros = Scales<Zero, BLOCK_N, 1, SECOND_SCALES_AT>;
  using Staged = StagedScales<OfScales, OfZeros, false>;

  static constexpr int SHEETS = BLOCK_N / 128, LINE = Loaded::B::LINE;
  // One wgmma takes all the rows that are multiplied, which are fewer than the tile's where that is short.
  static constexpr int MOST_SLABS = 1, FEWEST_SLABS = 1;
  using Accumulator = float[SHEETS][Rows / 2];
  template <int Fewer> using Narrowed = SwappedOperands<Half, Code, Scale, Zero, Fewer>;
  static constexpr bool HAS_ROOM = BLOCK_M * SHEETS <= 128;  // the sums leave registers to spare
  // While the tensor cores work on one batch of slices, the next is decoded. A stage has an even number of batches.
  static constexpr int BATCH = BLOCK_K > 64 && HAS_ROOM ? 4 : 2, IN_FLIGHT = 1;
  static constexpr int AHEAD = HAS_ROOM ? BLOCK_K / 16 : 4;

  DEVICE static int first_row(const Thread&) { return 0; }
  DEVICE static int rows_left(Tile, const Thread&) { return 1 << 30; }  // every register may hold a sum

  template <int Slabs>
  DEVICE static void each_sum(Accumulator& acc, auto visit) {
#pragma unroll
    for (int i = 0; i < SHEETS * Rows / 2; ++i) visit(acc[i / (Rows / 2)][i % (Rows / 2)]);
  }

  // Were the first product to overwrite them, they would count as live through the last tile's epilogue.
  DEVICE static void start(Accumulator& acc) {
    if constexpr (LEAST_N == WGMMA_N) each_sum<MOST_SLABS>(acc, [](float& sum) { pin(sum = 0); });
  }

  // A thread's two rows of wgmma's left operand are neighbouring columns of B, so one load brings both their scales.
  DEVICE static int first_column(const Thread& thread, int sheet) { return (thread.consumer() * SHEETS + sheet) * 64 + thread.warp % 4 * 16; }

  template <class Staged, class Type>
  DEVICE static Pair<Type> pair_of(u32 buffer, u32 slice, int column) {
    if constexpr (is_same<Type, None>) return {};
    else return shared<Pair<Type>>(buffer + Staged::offset(slice * 16 / SCALE_TERMS, column));
  }

  // What a thread reads of one sheet for AHEAD slices, all at once, so that it waits for shared memory only once.
  struct Fetched {
    // The four lanes that share two columns each convert one of four scales.
    static constexpr bool BY_QUAD = Decode::TAKES_UNIT && SCALE_TERMS == 16;
    static constexpr int SLICES = BY_QUAD ? 4 : SCALE_TERMS / 16 < AHEAD ? SCALE_TERMS / 16 : AHEAD;  // for each scale here
    u32 words[AHEAD / 4][4];  // of 64 terms: for each 32 of them, each of the two columns
    Pair<Scale> scales[AHEAD / SLICES];
    Pair<Zero> zeros[AHEAD / SLICES];
    Decode decode;
    u32 quad_scales;

    DEVICE void fetch(u32 buffer, int first, int column, int lane) {
#pragma unroll
      for (int i = 0; i < AHEAD / SLICES; ++i) {
        const int slice = first + i * SLICES + BY_QUAD * (lane % 4), own = column + lane / 4 * 2;
        scales[i] = pair_of<OfScales, Scale>(buffer, slice, own), zeros[i] = pair_of<OfZeros, Zero>(buffer, slice, own);
      }
#pragma unroll
      for (int i = 0; IS_PACKED<Code> && i < AHEAD / 4; ++i)
        load_matrix(buffer + A::BYTES + swizzled<LINE>(column + lane % 8 * 2 + lane / 8 % 2, (first + 4 * i) * 8 + lane / 16 * 16), words[i]);
    }

    DEVICE void decode_slice(u32 (&left)[4], u32 buffer, int slice, int column, int lane) {
      const int at = slice % AHEAD;
      if constexpr (BY_QUAD) {
        if (at % 4 == 0) quad_scales = Decode::in_half(scales[at / 4]);
        decode.half_scales = __shfl_sync(~0u, quad_scales, at % 4, 4);
      } else if (at % SLICES == 0) {
        decode.start(scales[at / SLICES], zeros[at / SLICES]);
      }
#pragma unroll
      for (int r = 0; r < 4; ++r) {
        const u32 bits = IS_PACKED<Code>
                             ? words[at / 4][at % 4 / 2 * 2 + r % 2]
                             : shared<u16>(buffer + A::BYTES + swizzled<LINE>(column + lane / 4 * 2 + r % 2, slice * 16) + r / 2 * 8 + lane % 4 * 2);
        pin(left[r] = decode(r % 2, bits, at % 2 * 2 + r / 2));
      }
    }
  };

  template <int Slabs>
  DEVICE static void multiply(Accumulator& acc, u32 buffer, const Thread& thread, bool) {
    const u32 start = (shared_address(buffer) & 0x3FFFF) / 16;
    Fetched fetched[SHEETS];
#pragma unroll
    for (int first = 0; first < BLOCK_K / 16; first += BATCH) {
      u32 left[BATCH][SHEETS][4];
#pragma unroll
      for (int sheet = 0; first % AHEAD == 0 && sheet < SHEETS; ++sheet) fetched[sheet].fetch(buffer, first, first_column(thread, sheet), thread.lane);
#pragma unroll
      for (int i = 0; i < BATCH * SHEETS; ++i)
        fetched[i % SHEETS].decode_slice(left[i / SHEETS][i % SHEETS], buffer, first + i / SHEETS, first_column(thread, i % SHEETS), thread.lane);
      begin_products();
#pragma unroll
      for (int i = 0; i < BATCH * SHEETS; ++i) {
        const int slice = first + i / SHEETS, sheet = i % SHEETS;
        wgmma(acc[sheet], left[slice - first][sheet], A::descriptor(start + slice / 4 * BLOCK_M * 8, slice % 4), true);
      }
      commit_products();
      if (first + BATCH < BLOCK_K / 16) await_products<IN_FLIGHT>();
    }
  }

  // The buffer has eight rows of 128 sums for each warp, and a line is 32 sums. No half-warp meets a bank twice.
  DEVICE static Pair<float>& transposed(u32 warp, u32 row, u32 line, u32 column) {
    return shared<Pair<float>>(TRANSPOSED_AT + warp * 4096 + line * 128 + (row * 512 + (column * 4 ^ (row + row / 4) % 4 * 32)));
  }

  // Each round frees as many registers as it fills: of one slab and one sheet, eight rows in every sixteen.
  DEVICE static void finish(const Accumulator& acc, const Thread& thread, auto epilogue) {
    const int r = thread.lane / 4, q = thread.lane % 4, last_warp = min(BLOCK_M / 16, 8) - 1;
    Sums sums;
#pragma unroll
    for (int round = 0; round < SLABS * 2 * SHEETS; ++round) {
      const int slab = round / (2 * SHEETS), half = round / SHEETS % 2, sheet = round % SHEETS;
      sync_consumers();
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        const int warp = i / 2, row = warp / 4 * CONSUMER_ROWS + slab * 64 + warp % 4 * 16 + half * 8;
        if (row >= BLOCK_M) continue;
        const float* own = &acc[sheet][row / 2 + i % 2];
        transposed(warp, 2 * q + i % 2, thread.warp / 2, thread.warp % 2 * 16 + 2 * r) = {own[0] * Decode::REST, own[2] * Decode::REST};
      }
      sync_consumers();
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        float* to = &sums[slab][(i / 8 * SHEETS + sheet) * 32 + i % 8 * 4 + 2 * half];
        const Pair<float> pair = transposed(min(thread.warp, last_warp), r, i / 4, i % 4 * 8 + 2 * q);
        to[0] = pair.low, to[1] = pair.high;
      }
    }
    epilogue(sums);
  }
};
