"""Ragged tensors."""

import tensorflow as tf

from .table import bad, case, f32, fixed, i32, i64, normal, raw, sizes

SPLITS, VALUES = i64([0, 2, 2, 5]), normal(5)
case(
    "RaggedTensorToSparse",
    lambda splits, values: raw.RaggedTensorToSparse(
        rt_nested_splits=[splits], rt_dense_values=values
    ),
    (SPLITS, VALUES),
    (i64([0]), normal(0)),
    (SPLITS, normal(5, 2, 3)),
    bad(i64([1, 2, 5]), VALUES),
    bad(i64([0, 2, 4]), VALUES),
    bad(i64([0, 3, 2, 5]), VALUES),
    bad(i64([]), VALUES),
)
case(
    "RaggedTensorToSparse/nested",
    lambda outer, inner, values: raw.RaggedTensorToSparse(
        rt_nested_splits=[outer, inner], rt_dense_values=values
    ),
    (i32([0, 0, 2, 3]), i32(SPLITS), VALUES),
)


def to_tensor(*kinds):
    return lambda shape, values, default, *partitions: raw.RaggedTensorToTensor(
        shape=shape,
        values=values,
        default_value=default,
        row_partition_tensors=partitions,
        row_partition_types=kinds,
    )


case(
    "RaggedTensorToTensor",
    to_tensor("ROW_SPLITS"),
    (sizes(-1, -1), VALUES, f32(-1), SPLITS),
    (sizes(4, 2), VALUES, f32(-1), SPLITS),
    (sizes(2, 5), VALUES, f32(-1), SPLITS),
    (sizes(-1, -1), normal(0), f32(-1), i64([0])),
    (i64(-1), normal(5, 2), f32([8, 9]), SPLITS),
    bad(sizes(-2, -1), VALUES, f32(-1), SPLITS),
    bad(i64(3), normal(5, 2), f32([8, 9]), SPLITS),
)
case(
    "RaggedTensorToTensor/row ids",
    to_tensor("FIRST_DIM_SIZE", "VALUE_ROWIDS", "VALUE_ROWIDS"),
    (i64(-1), VALUES, f32(0), i64(3), i64([0, 0, 2]), i64([0, 0, 2, 2, 2])),
)
case(
    "RaggedFillEmptyRows",
    lambda ids, values, rows: raw.RaggedFillEmptyRows(
        value_rowids=ids, values=values, nrows=rows, default_value=9.0
    ),
    (i64([0, 0, 2, 2, 2]), VALUES, i64(4)),
    (i64([]), normal(0), i64(2)),
    bad(i64([0, 0, 2, 2, 4]), VALUES, i64(4)),
)
case(
    "RaggedRange",
    lambda a, b, c: raw.RaggedRange(starts=a, limits=b, deltas=c),
    (i32([0, 5, 9, 3]), i32([3, 5, 2, 0]), i32([2, 1, -3, 1])),
    (i32([]), i32([]), i32([])),
    bad(i32([0]), i32([3]), i32([0])),
    bad(i32([0, 1]), i32([3, 3, 3]), i32([1, 1])),
    (f32(0.5), f32([2, 0]), f32(0.5)),
)
case(
    "RaggedGather",
    lambda outer, inner, values, indices: raw.RaggedGather(
        params_nested_splits=[outer, inner],
        params_dense_values=values,
        indices=indices,
        OUTPUT_RAGGED_RANK=indices.shape.rank + 1,
    ),
    (i64([0, 0, 2, 3]), SPLITS, VALUES, i32([2, 0, 1, 1])),
    (i64([0, 0, 2, 3]), SPLITS, VALUES, i32([])),
    (i64([0, 0, 2, 3]), SPLITS, normal(5, 2), i32([[2, 0], [1, 1]])),
    bad(i64([0, 0, 2, 3]), SPLITS, VALUES, i32([3])),
)
case(
    "ragged lookup",
    lambda splits, ids: tf.nn.safe_embedding_lookup_sparse(
        tf.constant(normal(7, 4)), tf.RaggedTensor.from_row_splits(ids, splits, validate=False)
    ),
    (SPLITS, i64([1, -1, 6, 0, 0])),
    bad(SPLITS, i64([1, -1, 7, 0, 0])),
)
case(
    "RaggedBincount",
    lambda splits, values, weights: raw.RaggedBincount(
        splits=splits, values=values, size=i64(3), weights=weights
    ),
    (SPLITS, i64([1, 1, 0, 7, 2]), VALUES),
    (SPLITS, i64([1, 1, 0, 7, 2]), normal(0)),
    bad(SPLITS, i64([1, 1, 0, -1, 2]), VALUES),
)
case(
    "DenseBincount/few columns",
    lambda x: [
        raw.DenseBincount(
            input=tf.ensure_shape(x, [None, 3]), size=size, weights=f32([]), binary_output=binary
        )
        for size in (i64(11), i64(100))
        for binary in (False, True)
    ],
    i64([[0, 0, 10], [11, 99, 100]]),
    i64([], 0, 3),
    bad(i64([[0, -1, 0]])),
)
case(
    "SparseBincount",
    lambda i, v, s: raw.SparseBincount(
        indices=i, values=v, dense_shape=s, size=i64(3), weights=f32([]), binary_output=True
    ),
    (i64([[0, 0], [0, 1], [2, 0]]), i64([1, 1, 5]), sizes(3, 2)),
    bad(i64([[3, 0]]), i64([1]), sizes(3, 2)),
    bad(i64([[0, 2]]), i64([1]), sizes(3, 2)),
    (fixed(i64([[0], [1]])), i64([2, 0]), sizes(3)),
)


def sparse_counts(count, **operands):
    options = [(-1, -1, False), (9, -1, True), (-1, 3, False)]
    return [count(**operands, minlength=a, maxlength=b, binary_output=c) for a, b, c in options]


case(
    "RaggedCountSparseOutput",
    lambda splits, values, weights: sparse_counts(
        raw.RaggedCountSparseOutput, splits=splits, values=values, weights=weights
    ),
    (SPLITS, i64([1, 1, 2**40, 0, 0]), VALUES),
    (SPLITS, i64([1, 1, 0, 7, 2]), normal(0)),
    (i64([0, 0]), i64([]), normal(0)),
    bad(i64([0]), i64([]), normal(0)),
    bad(SPLITS, i64([1, 1, 0, -1, 2]), VALUES),
    bad(SPLITS, i64([1, 1, 0, 7, 2]), normal(2)),
)
case(
    "DenseCountSparseOutput",
    lambda x: [
        raw.DenseCountSparseOutput(values=own, weights=i32([]), binary_output=False)
        for own in (x, tf.reshape(x, [-1]))
    ],
    i32([[4, 1, 4], [0, 0, 0]]),
    i32([], 2, 0),
    bad(i32([], 0, 2)),
    bad(i32([[1, -1]])),
)
case(
    "SparseCountSparseOutput",
    lambda indices, values, shape: raw.SparseCountSparseOutput(
        indices=indices, values=values, dense_shape=shape, weights=values, binary_output=False
    ),
    (i64([[2, 0], [0, 1], [2, 3]]), i64([5, 1, 5]), sizes(3, 4)),
    (i64([], 0, 2), i64([]), sizes(1, 0)),
    bad(i64([], 0, 2), i64([]), sizes(0, 4)),
    bad(i64([[0, 4]]), i64([1]), sizes(3, 4)),
)
