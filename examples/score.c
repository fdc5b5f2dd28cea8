/* Scores three rows of ids with the model of docs/quick-start.md.
 *
 *   cc score.c -Imodel.tvm -Lmodel.tvm -ltvm_sparse -Wl,-rpath,"$PWD/model.tvm" -o score
 *   ./score model.tvm
 */
#include <stdio.h>

#include "tvm_sparse.h"

static int fail(char* error) {
  fprintf(stderr, "%s\n", error ? error : "out of memory");
  tse_free_error(error);
  return 1;
}

int main(int argc, char** argv) {
  tse_model* model;
  char* error;
  if (tse_open(argc > 1 ? argv[1] : "model.tvm", 0, 0, &model, &error)) return fail(error);

  for (int64_t i = 0; i < tse_input_count(model); i++) {
    const tse_spec* spec = tse_input(model, i);
    printf("%s: %s of rank %d\n", spec->name, tse_type_name(spec->type), (int)spec->rank);
  }

  /* The rows [3, 7], [] and [999], as a sparse tensor. */
  const int64_t indices[3][2] = {{0, 0}, {0, 1}, {2, 0}}, ids[] = {3, 7, 999}, shape[] = {3, 2};
  const tse_tensor inputs[] = {
      {"ids", TSE_INT64, 2, (int64_t[]){3, 2}, indices, NULL},
      {"ids_1", TSE_INT64, 1, (int64_t[]){3}, ids, NULL},
      {"ids_2", TSE_INT64, 1, (int64_t[]){2}, shape, NULL},
  };
  tse_tensor* outputs;
  tse_status status = tse_run(model, inputs, 3, &outputs, &error);
  if (status == TSE_OK) {
    const float* scores = outputs[0].data;
    for (int64_t row = 0; row < outputs[0].shape[0]; row++) printf("%.6f\n", scores[row]);
  }
  tse_free_outputs(outputs);
  tse_close(model);
  return status == TSE_OK ? 0 : fail(error);
}
