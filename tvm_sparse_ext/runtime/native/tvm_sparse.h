/* The C interface to a model that tvm_sparse_ext has compiled for a CPU or for cuda.
 *
 * Link with the libtvm_sparse.so beside this file, which needs only libc, and for cuda NVIDIA's
 * driver. One copy of it opens any number of models, and they share one pool of threads. Any thread
 * may call any function, on one model too, except that tse_close must be a model's last call.
 */
#ifndef TVM_SPARSE_H
#define TVM_SPARSE_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct tse_model tse_model;

typedef int64_t tse_status;
enum {
  TSE_OK,
  TSE_INVALID_INPUT, /* The model refuses these inputs, and still works. */
  TSE_INVALID_MODEL, /* The artefact is damaged or for another machine, or fails on any input. */
  TSE_FAILED         /* Anything else, such as a system that has no file descriptor left. */
};

typedef int64_t tse_type;
enum {
  TSE_BOOL, /* a byte that is 0 or 1 */
  TSE_INT8,
  TSE_INT16,
  TSE_INT32,
  TSE_INT64,
  TSE_UINT8,
  TSE_UINT16,
  TSE_UINT32,
  TSE_UINT64,
  TSE_FLOAT16,
  TSE_FLOAT32,
  TSE_FLOAT64,
  TSE_BFLOAT16,
  TSE_FLOAT8_E4M3FN,
  TSE_FLOAT8_E5M2,
  TSE_STRING
};

/* An input or an output that a model declares. It is valid until tse_close.
 *
 * A sparse input is three inputs: its indices [entries, rank], its values [entries] and its dense
 * shape [rank]. A ragged one is its values and then its row splits, outermost first.
 */
typedef struct {
  const char* name;
  tse_type type;
  int64_t rank;
  const int64_t* shape; /* -1 where any size will do */
  const char* whole;    /* the name of the sparse or ragged input that this is part of, or NULL */
  int64_t part;         /* which part, from 0 in the order above */
} tse_spec;

/* A tensor, in row-major order without gaps, and aligned for its type.
 *
 * Strings are bytes, laid end to end in `text` without NULs between them. `data` then holds an
 * int64_t for each: the offset in `text` at which it ends. "ab", "", "c" are {2, 2, 3} and "abc".
 */
typedef struct {
  const char* name;
  tse_type type;
  int64_t rank;
  const int64_t* shape;
  const void* data;
  const char* text;
} tse_tensor;

/* A flag for tse_open: do not read the weights to compare them with their checksum. */
enum { TSE_NO_VERIFY = 1 };

/* Another: the device for a cuda model, by default 0. Inputs and outputs are on the host. */
#define TSE_DEVICE(number) ((int64_t)(number) << 32)

/* Functions that give a status take `error` last, which may be NULL. They set *error to a message
 * for tse_free_error if they fail, and to NULL if they succeed or have no memory even for that. */

/* Opens the artefact in `folder`. It holds native code: trust it as you would a program.
 * `threads` is the most that a call uses; 0 means TVM_NUM_THREADS, or else the process's cores. */
tse_status tse_open(const char* folder, int64_t threads, int64_t flags, tse_model** model,
                    char** error);

/* The same for one of several signatures that were compiled together. NULL is the first. */
tse_status tse_open_signature(const char* folder, const char* signature, int64_t threads,
                              int64_t flags, tse_model** model, char** error);

/* Frees the model's code, weights and working memory. NULL is allowed. */
void tse_close(tse_model* model);

/* The inputs that tse_run needs, and the outputs that it gives. NULL past the end. */
int64_t tse_input_count(const tse_model* model);
int64_t tse_output_count(const tse_model* model);
const tse_spec* tse_input(const tse_model* model, int64_t number);
const tse_spec* tse_output(const tse_model* model, int64_t number);

/* The most threads that a call of this model uses. */
int64_t tse_threads(const tse_model* model);

/* "float32" and the like. */
const char* tse_type_name(tse_type type);

/* Runs the model on `count` inputs, which it finds by name, does not change and does not keep.
 * Sets *outputs to an array of tse_output_count tensors, in the order of tse_output, or to NULL if
 * it fails. They stay valid until tse_free_outputs, but their names only until tse_close. */
tse_status tse_run(tse_model* model, const tse_tensor* inputs, int64_t count, tse_tensor** outputs,
                   char** error);

/* NULL is allowed in both. */
void tse_free_outputs(tse_tensor* outputs);
void tse_free_error(char* error);

#ifdef __cplusplus
}
#endif

#endif
