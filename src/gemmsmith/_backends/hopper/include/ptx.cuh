// The PTX that the kernels use. Shared memory is addressed by offset from the start of the block's share.
#pragma once
#include "types.cuh"

struct alignas(128) TensorMap { u64 opaque[16]; };

extern __shared__ __align__(1024) char shared_memory[];

DEVICE u32 shared_address(u32 offset) { return u32(__cvta_generic_to_shared(shared_memory)) + offset; }

template <class T>
DEVICE T& shared(u32 offset) { return *reinterpret_cast<T*>(shared_memory + offset); }

// True in one lane, the same one each time. Unlike `lane == 0`, it lets ptxas keep the lane's work in uniform registers.
DEVICE bool elected() {
  u32 chosen;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}" : "=r"(chosen));
  return chosen;
}

// Stops the kernel with an error, by a store to address 0. After a real `trap`, ptxas ignores what setmaxnreg grants.
DEVICE void trap() { asm volatile("st.global.u32 [%0], 0;" ::"l"(0ull)); }

template <int Count>
DEVICE void shrink_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Count)); }

template <int Count>
DEVICE void grow_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Count)); }

// Under dependent launch a kernel starts before the one ahead of it has ended. It may touch no global memory until here.
DEVICE void await_previous_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

// The next kernel may start once some thread of every block has been here.
DEVICE void admit_next_kernel() { asm volatile("griddepcontrol.launch_dependents;"); }

// Barriers.

DEVICE void sync_threads(int barrier, int threads) { asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory"); }

DEVICE void signal_threads(int barrier, int threads) { asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory"); }

// Relaxed: it orders no memory, and so does not wait for stores in flight.
DEVICE void sync_cluster() { asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory"); }

DEVICE void init_barrier(u32 barrier, u32 count) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1; fence.mbarrier_init.release.cluster;"
               ::"r"(shared_address(barrier)), "r"(count) : "memory");
}

DEVICE bool try_barrier(u32 barrier, u32 parity) {
  u32 done;
  asm volatile("{.reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
               : "=r"(done) : "r"(shared_address(barrier)), "r"(parity) : "memory");
  return done;
}

DEVICE void expect_bytes(u32 barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(barrier)), "r"(bytes) : "memory");
}

DEVICE void arrive(u32 barrier) { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(barrier)) : "memory"); }

DEVICE void arrive_in_block(u32 barrier, u32 rank) {
  asm volatile("{.reg .b32 r; mapa.shared::cluster.u32 r, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [r];}"
               ::"r"(shared_address(barrier)), "r"(rank) : "memory");
}

// The word's four bytes count on that block's barrier.
DEVICE void send_to_block(u32 to, u32 barrier, u32 rank, u32 word) {
  asm volatile("{.reg .b32 t, b; mapa.shared::cluster.u32 t, %0, %2; mapa.shared::cluster.u32 b, %1, %2;"
               "st.async.shared::cluster.mbarrier::complete_tx::bytes.u32 [t], %3, [b];}"
               ::"r"(shared_address(to)), "r"(shared_address(barrier)), "r"(rank), "r"(word) : "memory");
}

// Flags between blocks.

DEVICE void store_release(u64* to, u64 value) { asm volatile("st.release.gpu.global.u64 [%0], %1;" ::"l"(to), "l"(value) : "memory"); }

DEVICE u64 load_acquire(const u64* from) {
  u64 value;
  asm volatile("ld.acquire.gpu.global.u64 %0, [%1];" : "=l"(value) : "l"(from) : "memory");
  return value;
}

// The copy engine (TMA).

DEVICE void prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory"); }

// What is read only once should leave L2 first. All else gets the encoding of no hint at all, which createpolicy cannot
// make: its evict_normal costs up to 40% where many blocks read the same lines.
DEVICE u64 cache_policy(bool is_read_once) {
  u64 first;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(first));
  return is_read_once ? first : 1ull << 60;
}

// With `Multicast`, the box lands in those `blocks` of the cluster whose bits are set, and counts on the barrier of each.
template <bool Multicast>
DEVICE void load_box(u32 to, const TensorMap& map, u32 barrier, u16 blocks, u64 policy, int x, int y, int z, int w) {
  if constexpr (Multicast)
    asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
                 ".L2::cache_hint [%0], [%1, {%3, %4, %5, %6}], [%2], %7, %8;"
                 ::"r"(shared_address(to)), "l"(&map), "r"(shared_address(barrier)), "r"(x), "r"(y), "r"(z), "r"(w),
                 "h"(blocks), "l"(policy) : "memory");
  else
    asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 ".L2::cache_hint [%0], [%1, {%3, %4, %5, %6}], [%2], %7;"
                 ::"r"(shared_address(to)), "l"(&map), "r"(shared_address(barrier)), "r"(x), "r"(y), "r"(z), "r"(w),
                 "l"(policy) : "memory");
}

// L2 is coherent, so this is safe even while an earlier kernel still writes the tensor.
DEVICE void prefetch_box(const TensorMap& map, u64 policy, int x, int y, int z, int w) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global.L2::cache_hint [%0, {%1, %2, %3, %4}], %5;"
               ::"l"(&map), "r"(x), "r"(y), "r"(z), "r"(w), "l"(policy));
}

DEVICE void load_window(u32 to, const TensorMap& map, u32 barrier, int x, int y, int z) {
  asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4, %5}], [%2];"
               ::"r"(shared_address(to)), "l"(&map), "r"(shared_address(barrier)), "r"(x), "r"(y), "r"(z) : "memory");
}

DEVICE void store_box(const TensorMap& map, u32 from, int x, int y, int z) {
  asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%2, %3, %4}], [%1];"
               ::"l"(&map), "r"(shared_address(from)), "r"(x), "r"(y), "r"(z) : "memory");
}

DEVICE void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Waits until all but this thread's last `Pending` groups of stores have read their shared memory.
template <int Pending>
DEVICE void await_stores() { asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(Pending) : "memory"); }

// The copy engine sees a thread's writes to shared memory only after this.
DEVICE void publish_to_copy_engine() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Copies by single threads.

// Reads the first `bytes` of 16, and fills the rest with zeros.
DEVICE void copy_16_bytes(u32 to, const void* from, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from), "r"(bytes) : "memory");
}

DEVICE void copy_4_bytes(u32 to, const void* from, int bytes) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(shared_address(to)), "l"(from), "r"(bytes) : "memory");
}

// As copy_16_bytes, and L2 also fetches the next line, which a later stage will ask for.
DEVICE void copy_ahead(u32 to, const void* from, int bytes) {
  asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from), "r"(bytes) : "memory");
}

// Counts as one arrival, once all the copies that this thread has started have landed.
DEVICE void arrive_after_copies(u32 barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(barrier)) : "memory");
}

DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int Pending>
DEVICE void await_copies() { asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory"); }

// Both move a 16 x 16 block of 16-bit values in the accumulator's layout. Lane l names row l % 16, half l / 16.
template <bool Transposed = false>
DEVICE void store_matrix(u32 to, const u32 (&pairs)[4]) {
  if constexpr (Transposed)
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
                 ::"r"(shared_address(to)), "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3]) : "memory");
  else
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                 ::"r"(shared_address(to)), "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3]) : "memory");
}

template <bool Transposed = false>
DEVICE void load_matrix(u32 from, u32 (&pairs)[4]) {
  if constexpr (Transposed)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3]) : "r"(shared_address(from)) : "memory");
  else
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3]) : "r"(shared_address(from)) : "memory");
}

// The tensor cores. `wgmma` itself is generated, since its operand list depends on the tile.

DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

DEVICE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int Pending>
DEVICE void await_products() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory"); }

// The compiler does not know that a wait changes the accumulators. This keeps their readers below it.
DEVICE void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
DEVICE void pin(int& value) { asm volatile("" : "+r"(value)::"memory"); }

// The same keeps the writers of wgmma's left operand above its fence.
DEVICE void pin(u32& value) { asm volatile("" : "+r"(value)); }

// A zero that ptxas could see would get a register of its own, and a tile of them would spill.
DEVICE void clear(float& value, int zero) { asm volatile("and.b32 %0, %0, %1;" : "+f"(value) : "r"(zero)); }
DEVICE void clear(int& value, int zero) { asm volatile("and.b32 %0, %0, %1;" : "+r"(value) : "r"(zero)); }

// A copy that the compiler must leave in its branch.
DEVICE float copy_here(float value) {
  float copy;
  asm volatile("mov.b32 %0, %1;" : "=f"(copy) : "f"(value));
  return copy;
}

DEVICE int copy_here(int value) { return bit_cast<int>(copy_here(bit_cast<float>(value))); }

// Arithmetic on pairs of 16-bit floats.

#define ON_PAIRS(instruction, sources, ...)                                                      \
  u32 result;                                                                                    \
  if constexpr (is_same<Half, bf16>) asm(instruction ".rn.bf16x2 %0, " sources ";" : "=r"(result) : __VA_ARGS__); \
  else asm(instruction ".rn.f16x2 %0, " sources ";" : "=r"(result) : __VA_ARGS__);               \
  return result

template <class Half> DEVICE u32 subtract_pairs(u32 a, u32 b) { ON_PAIRS("sub", "%1, %2", "r"(a), "r"(b)); }
template <class Half> DEVICE u32 multiply_pairs(u32 a, u32 b) { ON_PAIRS("mul", "%1, %2", "r"(a), "r"(b)); }
template <class Half> DEVICE u32 multiply_add_pairs(u32 a, u32 b, u32 c) { ON_PAIRS("fma", "%1, %2, %3", "r"(a), "r"(b), "r"(c)); }

// The low or the high half of a pair, in both places. ptxas folds it into the instruction that reads it.
DEVICE u32 twice(u32 pair, int which) {
  u32 result;
  if (which) asm("{.reg .b16 low, high; mov.b32 {low, high}, %1; mov.b32 %0, {high, high};}" : "=r"(result) : "r"(pair));
  else asm("{.reg .b16 low, high; mov.b32 {low, high}, %1; mov.b32 %0, {low, low};}" : "=r"(result) : "r"(pair));
  return result;
}

DEVICE u32 larger_halves(u32 a, u32 b) {
  u32 result;
  asm("max.u16x2 %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b));
  return result;
}

// With two constants, the compiler would make two instructions of it.
DEVICE u32 and_or(u32 value, u32 mask, u32 bits) {
  u32 result;
  asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(result) : "r"(value), "r"(mask), "r"(bits));
  return result;
}
