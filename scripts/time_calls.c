/* Times calls through tvm_sparse.h, for bench_interfaces.py. */
#include <time.h>

#include "tvm_sparse.h"

/* The seconds that `repeats` calls take, or -1 if one fails. */
double time_calls(tse_model* model, const tse_tensor* inputs, int64_t count, int64_t repeats) {
  struct timespec start, end;
  clock_gettime(CLOCK_MONOTONIC, &start);
  for (int64_t i = 0; i < repeats; i++) {
    tse_tensor* outputs;
    if (tse_run(model, inputs, count, &outputs, NULL)) return -1;
    tse_free_outputs(outputs);
  }
  clock_gettime(CLOCK_MONOTONIC, &end);
  return (end.tv_sec - start.tv_sec) + (end.tv_nsec - start.tv_nsec) * 1e-9;
}
