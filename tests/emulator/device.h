// What a kernel sees in place of CUDA's built-ins and ptx.cuh. runtime.cpp defines what is only declared here.
#pragma once

#define __global__
#define __grid_constant__
#define __launch_bounds__(...)
#define __cluster_dims__(...)

using u32 = unsigned int;
using u64 = unsigned long long;

// Axes run from the innermost. A box is swizzled over the width of its rows.
struct alignas(128) TensorMap {
  char* base;
  u64 sizes[5], strides[5];
  u32 box[5], rank, itemsize;
};

namespace emulator {
struct Dim { u32 x, y, z; };
enum class Type { bf16, f16, s8, e4m3, e5m2 };
// The left operand is a descriptor, or else four registers.
struct Left {
  u64 descriptor = 0;
  u32 registers[4] = {};
  Left(u64 given) : descriptor(given) {}
  Left(const u32 (&given)[4]) : registers{given[0], given[1], given[2], given[3]} {}
};
struct Product { void* d; Left a; u64 b; int keep, columns; Type a_type, b_type; bool a_transposed, b_transposed; };
void copy_by_lane(u32 to, const void* from, int bytes, int size);
struct Corner { int rank, at[5]; };
enum Queue { COPIES, STORES };
constexpr u32 SHARED_START = 1024;  // the system keeps a block's first kilobyte

Dim thread_index(), block_index(), block_size(), grid_size();
int lane();
char* shared(u32 offset, u32 bytes, u32 alignment);
u64 shuffle(u32 mask, u64 bits, int source);
u32 multiply_add_pairs(u32 a, u32 b, u32 c, bool is_bf16);
void load_box(u32 to, const TensorMap& map, u32 barrier, Corner corner, u32 blocks);
void store_box(const TensorMap& map, u32 from, Corner corner);
void store_matrix(u32 to, const u32 (&pairs)[4], bool transposed), load_matrix(u32 from, u32 (&pairs)[4], bool transposed);
void commit(Queue queue), await(Queue queue, u32 pending), await_products(u32 pending), wgmma(Product product);
}  // namespace emulator

#define threadIdx emulator::thread_index()
#define blockIdx emulator::block_index()
#define blockDim emulator::block_size()
#define gridDim emulator::grid_size()

template <class A, class B> constexpr auto min(A a, B b) { return a < b ? a : b; }
template <class A, class B> constexpr auto max(A a, B b) { return a > b ? a : b; }

void __syncwarp(u32 mask = ~0u), __syncthreads();
u32 __ballot_sync(u32 mask, bool vote);
template <class T> T atomicAdd(T* to, T value) { return (*to += value) - value; }  // fibers never switch within it
inline int __popc(u32 bits) { return __builtin_popcount(bits); }

template <class T>
T __shfl_sync(u32 mask, T value, int source, int width = 32) {
  union { u64 bits; T value; } both{};
  both.value = value;
  both.bits = emulator::shuffle(mask, both.bits, (emulator::lane() & -width) | (source & (width - 1)));
  return both.value;
}

template <class T>
T __shfl_xor_sync(u32 mask, T value, int flipped) { return __shfl_sync(mask, value, emulator::lane() ^ flipped); }

inline u32 __match_any_sync(u32 mask, int value) {
  u32 equal = 0;
  for (int lane = 0; lane < 32; ++lane) equal |= u32(__shfl_sync(mask, value, lane) == value) << lane;
  return equal;
}

inline u32 shared_address(u32 offset) { return emulator::SHARED_START + offset; }
template <class T> T& shared(u32 offset) { return *reinterpret_cast<T*>(emulator::shared(offset, sizeof(T), alignof(T))); }

bool elected(), try_barrier(u32 barrier, u32 parity);
void trap(), await_previous_kernel(), sync_cluster(), publish_to_copy_engine(), begin_products(), commit_products();
void sync_threads(int barrier, int threads), signal_threads(int barrier, int threads);
void init_barrier(u32 barrier, u32 count), expect_bytes(u32 barrier, u32 bytes);
void arrive(u32 barrier), arrive_in_block(u32 barrier, u32 rank), send_to_block(u32 to, u32 barrier, u32 rank, u32 word);
void arrive_after_copies(u32 barrier);
inline void copy_4_bytes(u32 to, const void* from, int bytes) { emulator::copy_by_lane(to, from, bytes, 4); }
inline void copy_16_bytes(u32 to, const void* from, int bytes) { emulator::copy_by_lane(to, from, bytes, 16); }
inline void copy_ahead(u32 to, const void* from, int bytes) { copy_16_bytes(to, from, bytes); }
template <bool Transposed = false> void store_matrix(u32 to, const u32 (&pairs)[4]) { emulator::store_matrix(to, pairs, Transposed); }
template <bool Transposed = false> void load_matrix(u32 from, u32 (&pairs)[4]) { emulator::load_matrix(from, pairs, Transposed); }

template <bool Multicast>
void load_box(u32 to, const TensorMap& map, u32 barrier, u32 blocks, u64 policy, auto... at) {
  emulator::load_box(to, map, barrier, {sizeof...(at), {int(at)...}}, Multicast ? blocks : 0);
}

void load_window(u32 to, const TensorMap& map, u32 barrier, auto... at) { load_box<false>(to, map, barrier, 0, 0, at...); }

void store_box(const TensorMap& map, u32 from, auto... at) { emulator::store_box(map, from, {sizeof...(at), {int(at)...}}); }

// Clusters that wait for one another run in order, so a flag that is down will never rise.
inline void store_release(u64* to, u64 value) { *to = value; }
inline u64 load_acquire(const u64* from) { return *from; }

struct bf16;
template <class Half> constexpr bool is_bfloat = false;
template <> constexpr bool is_bfloat<bf16> = true;
template <class Half> u32 multiply_add_pairs(u32 a, u32 b, u32 c) { return emulator::multiply_add_pairs(a, b, c, is_bfloat<Half>); }
template <class Half> u32 multiply_pairs(u32 a, u32 b) { return multiply_add_pairs<Half>(a, b, 0x8000'8000); }
template <class Half> u32 subtract_pairs(u32 a, u32 b) { return multiply_add_pairs<Half>(b, is_bfloat<Half> ? 0xbf80'bf80 : 0xbc00'bc00, a); }
inline u32 twice(u32 pair, int which) { return (pair >> 16 * which & 0xffff) * 0x1'0001; }
inline u32 larger_halves(u32 a, u32 b) { return max(a & 0xffff, b & 0xffff) | max(a >> 16, b >> 16) << 16; }
inline u32 and_or(u32 value, u32 mask, u32 bits) { return (value & mask) | bits; }

inline u32 __byte_perm(u32 low, u32 high, u32 selector) {
  u32 result = 0;
  for (int i = 0; i < 4; ++i) result |= u32((u64(high) << 32 | low) >> (selector >> 4 * i & 7) * 8 & 0xff) << 8 * i;
  return result;
}

inline void commit_stores() { emulator::commit(emulator::STORES); }
inline void commit_copies() { emulator::commit(emulator::COPIES); }
template <int Pending> void await_stores() { emulator::await(emulator::STORES, Pending); }
template <int Pending> void await_copies() { emulator::await(emulator::COPIES, Pending); }
template <int Pending> void await_products() { emulator::await_products(Pending); }

// These change only speed, or the compiler's choices.
template <int Count> void shrink_registers() {}
template <int Count> void grow_registers() {}
inline u64 cache_policy(bool) { return 0; }
inline void admit_next_kernel() {}
void prefetch_box(const TensorMap&, auto...) {}
inline void prefetch_map(const TensorMap&) {}
void pin(auto&) {}
void clear(auto& value, int) { value = 0; }
auto copy_here(auto value) { return value; }
