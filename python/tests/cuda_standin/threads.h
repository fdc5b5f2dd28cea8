// Runs the threads of one launch, one at a time, and checks each load and store.
//
// A thread that waits for others keeps its state on a stack of its own. A warp runs as far as it can
// before the next one starts, so that a missing barrier shows in at least one of the orders.
#pragma once
#include <setjmp.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <cfenv>
#include <cstdio>
#include <cstring>
#include <map>
#include <numeric>
#include <vector>

#include "standin.h"

Place standin_place;

enum Order { FORWARD, BACKWARD, SCRAMBLED };

struct Allocation {
  size_t bytes;
  int device;
};

struct Launch {
  const KernelInfo* kernel;
  const char* name;
  Index grid, block_size;
  void** arguments;
  int device;
  Order order;
};

// The device's memory, by its addresses. It is never destroyed, since TVM frees tensors at exit.
static auto& allocations = *new std::map<uintptr_t, Allocation>;

static const Allocation* allocation_of(uintptr_t address, size_t bytes, uintptr_t* start = nullptr) {
  auto found = allocations.upper_bound(address);
  if (found == allocations.begin()) return nullptr;
  --found;
  if (start) *start = found->first;
  return address + bytes <= found->first + found->second.bytes ? &found->second : nullptr;
}

namespace threads {

constexpr size_t MOST = 1024, STACK_BYTES = 1 << 18, WARP = 32, SHARED_BYTES = 48 << 10;
constexpr int POISON = 0x7f;  // as a float or an integer, it is huge

enum State { READY, AT_SHUFFLE, AT_BARRIER, DONE };

struct Fiber {
  jmp_buf context;
  bool exists;
  State state;
  uint64_t offered;
};

struct Range {
  uintptr_t begin, end;
  bool holds(uintptr_t address, size_t bytes) const {
    return address >= begin && address + bytes <= end && address < end;
  }
};

static const Launch* launch;
static Fiber fibers[MOST];
static Fiber* running;
static jmp_buf scheduler, after_fault;
static char* stacks;
static Range recent[8];
static unsigned recent_turn;
static uint64_t offers[WARP];
static int votes, last_votes;
static auto& shared_arrays = *new std::map<int, std::vector<char>>;

static uint64_t count(Index size) { return (uint64_t)size.x * size.y * size.z; }

static Index unravel(uint64_t number, Index size) {
  return {unsigned(number % size.x), unsigned(number / size.x % size.y),
          unsigned(number / size.x / size.y)};
}

// Calls `visit` with each number below `total`, in the order of the launch.
template <class Visit>
static void in_order(uint64_t total, Visit visit) {
  uint64_t step = launch->order == FORWARD ? 1 : total - 1, number = total - 1;
  if (launch->order == BACKWARD) number = 0;
  if (launch->order == SCRAMBLED) {
    for (step = total * 5 / 8 + 1; std::gcd(step, total) > 1;) step++;
  }
  for (uint64_t done = 0; done < total; done++) {
    number += step;
    while (number >= total) number -= total;
    visit(number);
  }
}

static void pause(State state) {
  running->state = state;
  if (!_setjmp(running->context)) _longjmp(scheduler, 1);
}

static void fiber_main() {
  for (;; pause(DONE)) {
    if (launch->kernel->cooperates) {
      launch->kernel->run(launch->arguments);
      continue;
    }
    in_order(count(launch->block_size), [](uint64_t thread) {
      standin_place.thread = unravel(thread, launch->block_size);
      launch->kernel->run(launch->arguments);
    });
  }
}

static void resume(size_t thread) {
  running = &fibers[thread];
  standin_place.thread = unravel(thread, launch->block_size);
  if (_setjmp(scheduler)) return;
  if (running->exists) _longjmp(running->context, 1);
  static ucontext_t start;  // only to get onto the stack, since switching by it is slow
  getcontext(&start);
  start.uc_stack = {stacks + thread * STACK_BYTES, 0, STACK_BYTES};
  makecontext(&start, fiber_main, 0);
  running->exists = true;
  setcontext(&start);
}

// Gives the state that all these threads are in.
static State common_state(size_t first, size_t total) {
  for (size_t thread = first; thread < first + total; thread++) {
    if (fibers[thread].state != fibers[first].state) standin_fault("threads wait at different places");
  }
  return fibers[first].state;
}

static void run_warp(size_t first, size_t lanes) {
  do {
    for (size_t lane = 0; lane < lanes; lane++) offers[lane] = fibers[first + lane].offered;
    in_order(lanes, [&](size_t lane) { resume(first + lane); });
  } while (common_state(first, lanes) == AT_SHUFFLE);
}

static void run_block(uint64_t block) {
  standin_place.block = unravel(block, launch->grid);
  for (auto& [number, array] : shared_arrays) memset(array.data(), POISON, array.size());
  if (!launch->kernel->cooperates) return resume(0);
  size_t total = count(launch->block_size);
  do {
    last_votes = votes;
    votes = 0;
    in_order((total + WARP - 1) / WARP,
             [&](size_t warp) { run_warp(warp * WARP, std::min(WARP, total - warp * WARP)); });
  } while (common_state(0, total) == AT_BARRIER);
}

// Says whether the launch has ended without a fault.
static bool run(const Launch& described) {
  if (!stacks) {
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    stacks = (char*)mmap(nullptr, MOST * STACK_BYTES, PROT_READ | PROT_WRITE, flags, -1, 0);
  }
  launch = &described;
  standin_place.grid = described.grid;
  standin_place.block_size = described.block_size;
  memset(recent, 0, sizeof recent);
  shared_arrays.clear();
  static fenv_t mode;
  fegetenv(&mode);
  fesetenv(FE_DFL_ENV);
#ifdef __x86_64__
  if (described.kernel->flushes) __builtin_ia32_ldmxcsr(__builtin_ia32_stmxcsr() | 0x8040);
#else
  if (described.kernel->flushes) __builtin_aarch64_set_fpcr(__builtin_aarch64_get_fpcr() | 1 << 24);
#endif
  bool has_failed = false;
  if (_setjmp(after_fault)) {
    for (Fiber& fiber : fibers) fiber.exists = false;
    has_failed = true;
  } else {
    in_order(count(described.grid), run_block);
  }
  fesetenv(&mode);
  return !has_failed;
}

static Range range_of(uintptr_t address, size_t bytes) {
  uintptr_t start;
  const Allocation* found = allocation_of(address, bytes, &start);
  if (found && found->device != launch->device) standin_fault("it touches another device's memory");
  if (found) return {start, start + found->bytes};
  for (auto& [number, array] : shared_arrays) {
    Range range{(uintptr_t)array.data(), (uintptr_t)array.data() + array.size()};
    if (range.holds(address, bytes)) return range;
  }
  standin_fault("an access is out of bounds, or to the host's memory");
  return {};
}

static inline void check(uintptr_t address, size_t bytes, size_t alignment) {
  if (address - (uintptr_t)stacks < MOST * STACK_BYTES) return;
  if (address - (uintptr_t)&standin_place < sizeof standin_place) return;
  if (address % alignment) standin_fault("an access is misaligned");
  for (const Range& range : recent) {
    if (range.holds(address, bytes)) return;
  }
  recent[recent_turn++ % 8] = range_of(address, bytes);
}

}  // namespace threads

extern "C" {

void standin_fault(const char* what) {
  fprintf(stderr, "CUDA stand-in: in %s, %s\n", threads::launch->name, what);
  _longjmp(threads::after_fault, 1);
}

int standin_barrier(int vote) {
  threads::votes += vote;
  threads::pause(threads::AT_BARRIER);
  return threads::last_votes;
}

uint64_t standin_shuffle(uint64_t value, int source_lane) {
  threads::running->offered = value;
  threads::pause(threads::AT_SHUFFLE);
  return threads::offers[source_lane];
}

void* standin_shared(int number, size_t bytes) {
  if (bytes > threads::SHARED_BYTES) standin_fault("it has too much shared memory");
  return threads::shared_arrays.try_emplace(number, bytes, threads::POISON).first->second.data();
}

// What `-fsanitize=kernel-address` calls before each access.
#define CHECKS(n)                                                                     \
  void __asan_load##n##_noabort(uintptr_t address) { threads::check(address, n, n); } \
  void __asan_store##n##_noabort(uintptr_t address) { threads::check(address, n, n); }
CHECKS(1) CHECKS(2) CHECKS(4) CHECKS(8) CHECKS(16)
void __asan_loadN_noabort(uintptr_t address, size_t n) { threads::check(address, n, 1); }
void __asan_storeN_noabort(uintptr_t address, size_t n) { threads::check(address, n, 1); }
void __asan_handle_no_return() {}
}
