// What the stand-in's driver shares with its runtime and with the kernels that it runs.
#pragma once
#include <stddef.h>
#include <stdint.h>

struct Index {
  unsigned x, y, z;
};

// The thread that is running.
struct Place {
  Index block, thread, grid, block_size;
};

struct KernelInfo {
  void (*run)(void** arguments);
  int argument_count;
  const int* argument_bytes;
  bool cooperates;  // it has a barrier or a shuffle, so its threads must take turns
  bool flushes;     // nvcc was told to flush denormals
};

extern "C" {
extern Place standin_place;

// For kernels.
int standin_barrier(int vote);
uint64_t standin_shuffle(uint64_t value, int source_lane);
void* standin_shared(int number, size_t bytes);
void standin_fault(const char* what);
}
