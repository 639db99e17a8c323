// The instructions of device.h. Asynchronous ones poison their target at once, and act as late as their wait allows.
#include "../host_shim.h"
#include "machine.h"

namespace emulator {

Dim thread_index() { return {self->index, 0, 0}; }
Dim block_index() { return {self->block->index, 0, 0}; }
Dim block_size() { return {launch.block, 1, 1}; }
Dim grid_size() { return {launch.grid, 1, 1}; }
int lane() { return self->index % 32; }
char* shared(u32 offset, u32 bytes, u32 alignment) { return shared_in(*self->block, offset, bytes, alignment); }
u64 shuffle(u32 mask, u64 bits, int source) { return converge("shfl.sync", bits, mask)[source]; }

void commit(Queue queue) { self->queues[queue].emplace_back(); }

void await(Queue queue, u32 pending) {
  for (auto& groups = self->queues[queue]; groups.size() > pending + 1; groups.erase(groups.begin()))
    for (auto& work : groups.front()) work();
}

// Barriers.

static void meet(Rendezvous& meeting, u32 expected, bool waits, const char* name, u32 number = 0) {
  const u32 pass = meeting.passes;
  ++meeting.arrived;
  release_if_full(meeting, expected);
  if (waits) sleep_while(meeting.passes, pass, name, number);
}

static void meet_at_named(u32 barrier, u32 count, bool waits) {
  if (barrier >= 16 || count % 32) fail("there is no named barrier %u for %u threads", barrier, count);
  converge("bar");
  meet(self->block->named[barrier], count, waits, "named barrier %u", barrier);
}

static Block& peer(u32 rank) {
  if (rank >= blocks.size() || !blocks[rank].live) fail("block %u of the cluster has exited, or never was", rank);
  return blocks[rank];
}

static Barrier& barrier_in(Block& block, u32 offset) {
  const auto found = block.barriers.find(offset);
  if (found == block.barriers.end()) fail("the mbarrier at %u in block %u is not initialised", offset, block.index);
  return found->second;
}

static void update(Barrier& barrier, int arrivals, int bytes) {
  barrier.missing -= arrivals, barrier.bytes += bytes;
  if (barrier.missing < 0) fail("an mbarrier has more than its %d arrivals", barrier.count);
  if (!barrier.missing && !barrier.bytes) barrier.missing = barrier.count, barrier.parity ^= 1, ++barrier.events;
}

// The copy engine.

// Swizzles act on the bits of the address, not of the distance into a tile.
static u32 swizzle(u32 offset, u32 width) { return offset ^ (offset >> 3 & (width - 16)); }

static u32 box_bytes(const TensorMap& map) { return std::accumulate(map.box, map.box + map.rank, map.itemsize, std::multiplies()); }

// Calls `move` for each 16 bytes of a box, with their shared offset, their global address, and how many are in bounds.
static void walk_box(const TensorMap& map, u32 start, Corner corner, auto move) {
  const u32 width = map.box[0] * map.itemsize;
  const long left = long(corner.at[0]) * map.itemsize, right = map.sizes[0] * map.itemsize;
  if (corner.rank != int(map.rank)) fail("%d coordinates for a tensor map of rank %u", corner.rank, map.rank);
  if (left % 16) fail("a box starts %ld bytes into its row, which is not a multiple of 16", left);
  for (u32 row = 0, rows = box_bytes(map) / width; row < rows; ++row) {
    char* line = map.base;
    bool inside = true;
    for (u32 axis = 1, rest = row; axis < map.rank; rest /= map.box[axis++]) {
      const u64 at = long(corner.at[axis]) + rest % map.box[axis];
      inside &= at < map.sizes[axis], line += at * map.strides[axis];
    }
    for (long x = left; x < left + width; x += 16)
      move(swizzle(start + row * width + x - left, width), line + x, inside && x >= 0 ? std::clamp(right - x, 0l, 16l) : 0);
  }
}

void load_box(u32 to, const TensorMap& map, u32 offset, Corner corner, u32 blocks) {
  walk_box(map, to, corner, [](u32, char* from, int bytes) { if (bytes) check_global(from, bytes, 16, false); });
  std::vector<Block*> receivers;
  for (u32 rank = 0; blocks >> rank; ++rank)
    if (blocks >> rank & 1) receivers.push_back(&peer(rank));
  for (Block* block : blocks ? receivers : std::vector{self->block}) {
    memset(shared_in(*block, to, box_bytes(map), 128), POISON, box_bytes(map));
    Barrier& barrier = barrier_in(*block, offset);
    ++barrier.events;
    barrier.loads.push_back([=] {
      walk_box(map, to, corner, [&](u32 at, char* from, int bytes) { memcpy(memset(shared_in(*block, at, 16, 16), 0, 16), from, bytes); });
      return box_bytes(map);
    });
  }
}

void store_box(const TensorMap& map, u32 from, Corner corner) {
  if (*std::min_element(corner.at, corner.at + corner.rank) < 0) fail("a bulk store has a negative coordinate");
  if (map.sizes[0] * map.itemsize % 16) fail("a bulk store writes whole 16-byte pieces, even past the end of a row");
  shared(from, box_bytes(map), 128);
  for (u32 at = from, end = from + box_bytes(map); at < end; ++at)
    if (const Writer writer = self->block->writers[at]; writer.fences == (self - self->index)[writer.thread].fences)
      fail("a bulk store reads shared memory at %u, which thread %d wrote and did not publish", at, writer.thread);
  self->queues[STORES].back().push_back([=] {
    walk_box(map, from, corner, [](u32 at, char* to, int bytes) {
      if (bytes) check_global(to, bytes, 16, true), memcpy(to, shared(at, 16, 16), bytes);
    });
  });
}

// The tensor cores.

static bool is_byte(Type type) { return type != Type::bf16 && type != Type::f16; }

static const auto halves = [] {
  std::vector<float> table(1 << 16);
  for (u32 bits = 0; bits < table.size(); ++bits) table[bits] = cvt_f32_from_f16(bits);
  return table;
}();

static inline float value_of(unsigned short bits, Type type) {
  if (type == Type::bf16) return __builtin_bit_cast(float, u32(bits) << 16);
  if (type == Type::s8) return (signed char)bits;
  if (type == Type::e4m3) return (bits & 0x7f) == 0x7f ? NAN : 256 * halves[(bits & 0x80) << 8 | (bits & 0x7f) << 7];
  return halves[type == Type::f16 ? bits : bits << 8];
}

u32 multiply_add_pairs(u32 a, u32 b, u32 c, bool is_bf16) {
  const Type type = is_bf16 ? Type::bf16 : Type::f16;
  const auto half = [&](int at) { return fmaf(value_of(a >> at, type), value_of(b >> at, type), value_of(c >> at, type)); };
  return (is_bf16 ? cvt_bf16x2 : cvt_f16x2)(half(0), half(16));
}

// Reads `count` rows of A or columns of B from `first`, by the PTX ISA's canonical layouts. The result is [k][row].
static void read_operand(u64 descriptor, bool transposed, Type type, u32 first, u32 count, float (*values)[256]) {
  const auto field = [&](int bit) { return u32(descriptor >> bit & 0x3fff) * 16; };
  const u32 start = field(0) - SHARED_START, leading = field(16), stride = field(32), width = 256 >> (descriptor >> 62);
  if (width == 256 || descriptor & 0x3fffc000c000c000) fail("descriptor %#llx has no swizzle, a base offset or stray bits", descriptor);
  for (u32 piece = 0; piece < 2 * count; ++piece) {  // of 16 bytes
    const u32 k = transposed ? piece % 16 : piece % 2 * 8, i = transposed ? piece / 16 * 8 : piece / 2, row = first + i;
    const u32 offset = transposed ? 2 * row / width * leading + 2 * row % width + k / 8 * stride + k % 8 * width
                                  : row / 8 * stride + row % 8 * width + 2 * k;
    const auto* bits = reinterpret_cast<unsigned short*>(shared(swizzle(start + offset, width), 16, 16));
    for (u32 j = 0; j < 8; ++j) {
      if (!is_byte(type)) (transposed ? values[k][i + j] : values[k + j][i]) = value_of(bits[j], type);
      else values[2 * (k + j)][i] = value_of(bits[j] & 0xff, type), values[2 * (k + j) + 1][i] = value_of(bits[j] >> 8, type);
    }
  }
}

// One warp's 16 rows of the wgmma at `place` in its oldest group.
static void multiply(Thread* lanes, u32 place) {
  static float a[32][256], b[32][256], sums[16][256];
  const Product& product = self->products.front()[place];
  const int depth = is_byte(product.a_type) ? 32 : 16;
  if (product.a.descriptor) read_operand(product.a.descriptor, product.a_transposed, product.a_type, self->index / 32 % 4 * 16, 16, a);
  for (int i = 0; !product.a.descriptor && i < 32 * 8; ++i) {
    const int lane = i / 8, r = i % 8 / 2;
    a[lane % 4 * 2 + r / 2 * 8 + i % 2][lane / 4 + r % 2 * 8] =
        value_of(lanes[lane].products.front().at(place).a.registers[r] >> i % 2 * 16, product.a_type);
  }
  read_operand(product.b, product.b_transposed, product.b_type, 0, product.columns, b);
  for (int row = 0; row < 16; ++row)
    for (int column = 0; column < product.columns; column += 8) {
      float sum[8] = {};
      for (int k = 0; k < depth; ++k)
#pragma GCC unroll 8
        for (int j = 0; j < 8; ++j) sum[j] += a[k][row] * b[k][column + j];
      memcpy(&sums[row][column], sum, sizeof sum);
    }
  for (int lane = 0; lane < 32; ++lane) {
    const Product& own = lanes[lane].products.front().at(place);
    if (own.a.descriptor != product.a.descriptor || own.b != product.b) fail("the lanes of a warp give wgmma different descriptors");
    const auto add = [&]<class Sum>(Sum* d) {
      for (int i = 0; i < product.columns / 2; ++i)
        d[i] = Sum(sums[lane / 4 + i / 2 % 2 * 8][i / 4 * 8 + lane % 4 * 2 + i % 2]) + (own.keep ? d[i] : 0);
    };
    product.a_type == Type::s8 ? add(static_cast<int*>(own.d)) : add(static_cast<float*>(own.d));
  }
}

void wgmma(Product product) {
  if (!self->may_multiply) fail("wgmma uses registers that no wgmma.fence has handed over");
  self->products.back().push_back(product);
}

// The first lane to wake works for the whole warp.
void await_products(u32 pending) {
  converge("wgmma.wait_group");
  self->may_multiply &= pending > 0;
  for (Thread* lanes = self - lane(); self->products.size() > pending + 1;) {
    for (u32 place = 0; place < self->products.front().size(); ++place) multiply(lanes, place);
    for (int lane = 0; lane < 32; ++lane) lanes[lane].products.erase(lanes[lane].products.begin());
  }
}

// Register i of a lane holds two elements of one row of the i-th 8 x 8 matrix, or of one column if it is transposed.
// Lane 8i + r has offered the address of row r.
static void each_element(const char* name, u32 own_row, bool transposed, auto visit) {
  const u64* rows = converge(name, own_row);
  for (int i = 0; i < 8; ++i) {
    const u32 down = lane() / 4, across = lane() % 4 * 2 + i % 2, row = rows[i / 2 * 8 + (transposed ? across : down)];
    shared(row, 16, 16);
    visit(i, row + 2 * (transposed ? down : across));
  }
}

void store_matrix(u32 to, const u32 (&pairs)[4], bool transposed) {
  each_element("stmatrix", to, transposed, [&](int i, u32 at) { memcpy(shared(at, 2, 2), (const char*)pairs + 2 * i, 2), note_write(at, 2); });
}

void load_matrix(u32 from, u32 (&pairs)[4], bool transposed) {
  each_element("ldmatrix", from, transposed, [&](int i, u32 at) { memcpy((char*)pairs + 2 * i, shared(at, 2, 2), 2); });
}

}  // namespace emulator

using namespace emulator;

void trap() { fail("trap"); }
void await_previous_kernel() { self->follows_previous_kernel = true; }
void publish_to_copy_engine() { self->fences = self->fences % 0xffff + 1; }
void begin_products() { self->may_multiply = true; }
void commit_products() { self->products.emplace_back(); }
bool elected() { return converge("elect.sync"), lane() == 0; }

void __syncwarp(u32 mask) { converge("__syncwarp", 0, mask); }
u32 __ballot_sync(u32 mask, bool vote) {
  const u64* votes = converge("vote.sync", u64(vote) << lane(), mask);
  return std::accumulate(votes, votes + 32, 0u);
}
void __syncthreads() { meet(self->block->named[0], self->block->live, true, "__syncthreads"); }
void sync_cluster() { meet(cluster, live_in_cluster(), true, "the cluster barrier"); }
void sync_threads(int barrier, int threads) { meet_at_named(barrier, threads, true); }
void signal_threads(int barrier, int threads) { meet_at_named(barrier, threads, false); }

void init_barrier(u32 barrier, u32 count) { shared(barrier, 8, 8), self->block->barriers[barrier] = {int(count), int(count)}; }
void expect_bytes(u32 barrier, u32 bytes) { update(barrier_in(*self->block, barrier), 1, bytes); }
void arrive(u32 barrier) { expect_bytes(barrier, 0); }
void arrive_in_block(u32 barrier, u32 rank) { update(barrier_in(peer(rank), barrier), 1, 0); }

void send_to_block(u32 to, u32 barrier, u32 rank, u32 word) {
  memcpy(shared_in(peer(rank), to, 4, 4), &word, 4);
  update(barrier_in(peer(rank), barrier), 0, -4);
}

// It sleeps where the hardware would give up, so that a deadlock is seen as one.
bool try_barrier(u32 offset, u32 parity) {
  for (Barrier& barrier = barrier_in(*self->block, offset); barrier.parity == parity;) {
    if (barrier.loads.empty()) sleep_while(barrier.events, barrier.events, "the mbarrier at %u", offset);
    else update(barrier, 0, -barrier.loads.front()()), barrier.loads.erase(barrier.loads.begin());
  }
  return true;
}

void emulator::copy_by_lane(u32 to, const void* from, int bytes, int size) {
  if (bytes < 0 || bytes > size) fail("cp.async cannot read %d bytes of %d", bytes, size);
  if (bytes) check_global(static_cast<const char*>(from), bytes, size, false);
  void* target = memset(shared(to, size, size), POISON, size);
  self->queues[COPIES].back().push_back([=] { memcpy(memset(target, 0, size), from, bytes), note_write(to, size); });
}

void arrive_after_copies(u32 offset) {
  Barrier& barrier = barrier_in(*self->block, offset);
  ++barrier.events;
  barrier.loads.push_back([&barrier, copies = std::exchange(self->queues[COPIES].back(), {})] {
    for (auto& copy : copies) copy();
    return update(barrier, 1, 0), 0;
  });
}
