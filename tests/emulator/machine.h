// The emulated GPU's threads and memory. Threads are fibers, and one cluster runs at a time.
#pragma once
#include <dlfcn.h>
#include <setjmp.h>
#include <signal.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <functional>
#include <map>
#include <memory>
#include <numeric>
#include <random>
#include <string>
#include <utility>
#include <vector>

#include "device.h"

namespace emulator {

constexpr u32 STACK_BYTES = 128 * 1024 + 320;  // not a power of two, or all stacks would share a few cache sets
constexpr int POISON = 0xff;  // a NaN in every float format

struct Span { const char* start; u64 bytes, writable; };
struct Launch { void (*kernel)(const void*); const void* params; Span* spans; u32 tensors, grid, block, cluster, shared_bytes, dependent, seed, in_order; };

// Asynchronous work, in commit groups. The last group is still open.
template <class Work>
struct Groups : std::vector<std::vector<Work>> {
  Groups() { this->emplace_back(); }
};

struct Rendezvous { u32 arrived, passes; };
struct Barrier { int count, missing, bytes; u32 parity, events; std::vector<std::function<int()>> loads; };
struct Writer { unsigned short thread, fences; };

struct Block {
  u32 index, live;
  std::vector<char> memory;
  std::vector<Writer> writers;  // the last one of each byte
  std::map<u32, Barrier> barriers;
  Rendezvous named[16];
};

struct Warp : Rendezvous {
  u32 live;
  const char* instruction;
  u64 offers[2][32];  // a lane may reach the next instruction while others still read this one's
};

struct Thread {
  u32 index;
  Block* block;
  Warp* warp;
  char* stack;
  jmp_buf context;
  bool started, exited, follows_previous_kernel, may_multiply;
  unsigned short fences = 1;
  const u32* watched;  // it sleeps while this equals `seen`
  u32 seen, awaited_number;
  const char* awaited;
  Groups<std::function<void()>> queues[2];
  Groups<Product> products;

  bool can_run() const { return !exited && !(watched && *watched == seen); }
};

static Launch launch;
static std::vector<Block> blocks;
static std::vector<Warp> warps;
static std::vector<Thread> threads;
static Rendezvous cluster;
static Thread* self;
static jmp_buf scheduler, abandon;
static char error[4096];

[[noreturn]] static void fail(const char* format, auto... values) {
  const int used = self ? sprintf(error, "block %u, thread %u: ", self->block->index, self->index) : 0;
  snprintf(error + used, sizeof error - used, format, values..., 0);
  _longjmp(abandon, 1);
}

// Memory.

static char* shared_in(Block& block, u32 offset, u32 bytes, u32 alignment) {
  if (u64(offset) + bytes > launch.shared_bytes) fail("%u bytes at %u overrun %u of shared memory", bytes, offset, launch.shared_bytes);
  if (offset % alignment) fail("shared memory at %u is not aligned to %u bytes", offset, alignment);
  return block.memory.data() + offset;
}

static void note_write(u32 offset, u32 bytes) {
  std::fill_n(&self->block->writers[offset], bytes, Writer{(unsigned short)self->index, self->fences});
}

static void check_global(const char* address, u64 bytes, u32 alignment, bool writes) {
  const Span* nearest = launch.spans;
  for (const Span* span = launch.spans; span < launch.spans + launch.tensors; ++span) {
    if (address >= span->start && address + bytes <= span->start + span->bytes && writes <= span->writable) {
      if (u64(address) % alignment) fail("global memory is not aligned to %u bytes", alignment);
      if (launch.dependent && !self->follows_previous_kernel) fail("global memory is used before await_previous_kernel");
      return;
    }
    if (u64(address - span->start) < u64(address - nearest->start)) nearest = span;
  }
  if (Dl_info constant; !writes && dladdr(address, &constant)) return;
  fail("%s of %llu bytes is out of bounds, at byte %td of tensor %td, which has %llu", writes ? "a write" : "a read", bytes,
       address - nearest->start, nearest - launch.spans, nearest->bytes);
}

static void check_access(const char* address, u64 bytes, u32 alignment, bool writes) {
  if (u64(address - self->stack) < STACK_BYTES) return;
  const u64 offset = address - self->block->memory.data();
  if (offset >= launch.shared_bytes) return check_global(address, bytes, alignment, writes);
  shared_in(*self->block, offset, bytes, alignment);
  if (writes) note_write(offset, bytes);
}

// g++'s address sanitizer calls these before each load and store through a pointer.
#define HOOKS(name, bytes, alignment, ...)                                                                                  \
  extern "C" void __asan_load##name##_noabort(const char* at, ##__VA_ARGS__) { check_access(at, bytes, alignment, false); } \
  extern "C" void __asan_store##name##_noabort(const char* at, ##__VA_ARGS__) { check_access(at, bytes, alignment, true); }
HOOKS(1, 1, 1) HOOKS(2, 2, 2) HOOKS(4, 4, 4) HOOKS(8, 8, 8) HOOKS(16, 16, 8) HOOKS(N, bytes, 1, u64 bytes)
extern "C" void __asan_handle_no_return() {}

// Scheduling.

static void sleep_while(const u32& word, u32 seen, const char* awaited, u32 number = 0) {
  self->watched = &word, self->seen = seen, self->awaited = awaited, self->awaited_number = number;
  if (!_setjmp(self->context)) _longjmp(scheduler, 1);
}

static void release_if_full(Rendezvous& meeting, u32 expected) {
  if (meeting.arrived && meeting.arrived >= expected) meeting.arrived = 0, ++meeting.passes;
}

// Waits for the warp's other lanes to reach the same instruction, and returns what each has offered.
static const u64* converge(const char* instruction, u64 offer = 0, u32 mask = ~0u) {
  Warp& warp = *self->warp;
  if (mask != ~0u) fail("%s is emulated for whole warps only", instruction);
  if (warp.arrived++ && warp.instruction != instruction) fail("lanes have diverged, to %s and %s", instruction, warp.instruction);
  const u32 pass = warp.passes;
  warp.instruction = instruction, warp.offers[pass % 2][self->index % 32] = offer;
  release_if_full(warp, warp.live);
  sleep_while(warp.passes, pass, instruction);
  return warp.offers[pass % 2];
}

static u32 live_in_cluster() { return std::accumulate(blocks.begin(), blocks.end(), 0u, [](u32 n, Block& b) { return n + b.live; }); }

static void thread_main() {
  launch.kernel(launch.params);
  for (auto& group : self->queues[STORES])
    if (!group.empty()) fail("it exits before its bulk stores have read their shared memory");
  self->exited = true;
  release_if_full(*self->warp, --self->warp->live);
  release_if_full(self->block->named[0], --self->block->live);
  release_if_full(cluster, live_in_cluster());
  _longjmp(scheduler, 1);
}

// Only a thread's start goes through ucontext, whose every switch is a system call.
static void resume(Thread& thread) {
  static ucontext_t start;
  self = &thread;
  if (_setjmp(scheduler)) return;
  if (std::exchange(thread.started, true)) _longjmp(thread.context, 1);
  getcontext(&start);
  start.uc_stack = {.ss_sp = thread.stack, .ss_size = STACK_BYTES};
  makecontext(&start, thread_main, 0);
  setcontext(&start);
}

[[noreturn]] static void fail_with_deadlock() {
  std::string waits;
  const Thread* last = nullptr;
  for (const Thread& thread : threads) {
    if (thread.exited || (last && last->watched == thread.watched)) continue;
    last = &thread;
    char line[160];
    sprintf(line, "\n  block %u, from thread %u: ", thread.block->index, thread.index);
    waits += line;
    sprintf(line, thread.awaited, thread.awaited_number);
    waits += line;
  }
  self = nullptr;
  fail("deadlock. Threads wait at:%s", waits.c_str());
}

static std::vector<u32> shuffled(u32 count, std::mt19937& random) {
  std::vector<u32> order(count);
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), random);
  return order;
}

// The highest warp of a random ranking runs. Rankings last long, so warps drift as far apart as the barriers let them.
static void run_cluster(u32 first_block, char* stacks, std::mt19937& random) {
  const u32 block_warps = (launch.block + 31) / 32;
  blocks.assign(launch.cluster, {}), warps.assign(launch.cluster * block_warps, {}), cluster = {};
  threads.assign(warps.size() * 32, {.exited = true});
  for (u32 rank = 0; rank < launch.cluster; ++rank) {
    blocks[rank] = {first_block + rank, launch.block, std::vector<char>(launch.shared_bytes, POISON), std::vector<Writer>(launch.shared_bytes)};
    for (u32 i = 0, place = rank * block_warps * 32; i < launch.block; ++i, ++place) {
      threads[place] = {i, &blocks[rank], &warps[place / 32], stacks + u64(place) * STACK_BYTES};
      ++warps[place / 32].live;
    }
  }
  const auto run_lanes = [&](u32 warp) {
    bool ran = false;
    for (u32 i = 0, first = random(), stride = random() | 1; i < 32; ++i)
      if (Thread& thread = threads[warp * 32 + (first + i * stride) % 32]; thread.can_run()) resume(thread), ran = true;
    return ran;
  };
  for (auto ranking = shuffled(warps.size(), random); live_in_cluster(); ranking = shuffled(warps.size(), random))
    for (u32 turns = 1 << random() % 12; turns && live_in_cluster(); --turns)
      if (std::none_of(ranking.begin(), ranking.end(), run_lanes)) fail_with_deadlock();
  self = nullptr;
  for (Block& block : blocks)
    for (auto& [offset, barrier] : block.barriers)
      if (!barrier.loads.empty()) fail("block %u exits with a load in flight, on the mbarrier at %u", block.index, offset);
}

// Returns an error message, or null.
extern "C" const char* emulate(const Launch* given) {
  launch = *given, self = nullptr, error[0] = 0;
  const std::unique_ptr<char[]> stacks(new char[u64(launch.block + 31) * launch.cluster * STACK_BYTES]);
  std::mt19937 random(launch.seed);
  auto order = shuffled(launch.grid / launch.cluster, random);
  if (launch.in_order) std::sort(order.begin(), order.end());

  struct sigaction ours = {}, theirs[4];
  ours.sa_handler = [](int number) { fail("%s", strsignal(number)); }, ours.sa_flags = SA_NODEFER;
  const int signals[4] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL};
  for (int i = 0; i < 4; ++i) sigaction(signals[i], &ours, &theirs[i]);
  if (!_setjmp(abandon))
    for (u32 index : order) run_cluster(index * launch.cluster, stacks.get(), random);
  for (int i = 0; i < 4; ++i) sigaction(signals[i], &theirs[i], nullptr);
  return error[0] ? error : nullptr;
}

}  // namespace emulator
