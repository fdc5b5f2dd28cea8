"""Seeded random graphs of sparse operators, on valid and invalid inputs, against TensorFlow."""

import contextlib
import os

import numpy as np
import pytest
import tensorflow as tf
from cases.table import integers
from harness import assert_agrees, named, oracle, trace

import tvm_sparse_ext as tse

SEEDS = int(os.environ.get("TVM_SPARSE_FUZZ_SEEDS", "12"))
SPECS = ([None, 2], "int64"), ([None], "float32"), ([2], "int64")
# Whole numbers, so that no rounding decides which entries a later step keeps.
TABLE = integers(-3, 4, 6, 4, dtype="float32")


def rebuilt(x, dense):
    return tf.sparse.from_dense(dense(tf.sparse.to_dense(x)))


def ids(x):
    return tf.cast(x, tf.int64)


def rows(x):
    return x.indices[:, 0]


def through_ragged(x):
    ragged = tf.RaggedTensor.from_value_rowids(x.values, rows(x), x.dense_shape[0])
    return tf.gather(ragged, tf.range(ragged.nrows())[::-1]).to_sparse()


#: From a sparse matrix to another.
STEPS = {
    "reshape": lambda x: tf.sparse.reshape(x, [-1, 2]),
    "fill": lambda x: tf.sparse.fill_empty_rows(x, 3.0)[0],
    "retain": lambda x: tf.sparse.retain(x, x.values > 1),
    "slice": lambda x: tf.sparse.slice(x, [1, 0], [3, 3]),
    "transpose": lambda x: tf.sparse.transpose(x, [1, 0]),
    "concat": lambda x: tf.sparse.concat(0, [x, x]),
    "split": lambda x: tf.sparse.split(x, 2, 1)[0],
    "add": lambda x: tf.sparse.add(x, tf.sparse.retain(x, x.values < 3)),
    "reset": tf.sparse.reset_shape,
    "ragged": through_ragged,
    "scale": lambda x: x * tf.cast(tf.range(x.dense_shape[1]), tf.float32),
    "cumsum": lambda x: x.with_values(tf.cumsum(x.values)),
    "unique": lambda x: x.with_values(tf.gather(*tf.unique(x.values)) - 2),
    "totals": lambda x: x.with_values(tf.gather(tf.sparse.reduce_sum(x, 1), rows(x))),
    "gather": lambda x: x.with_values(tf.gather(x.values, x.indices[:, 1])),
    "diagonal": lambda x: rebuilt(x, lambda d: tf.linalg.set_diag(d, tf.linalg.diag_part(d) + 1)),
    "square": lambda x: rebuilt(x, lambda d: tf.matmul(d, d, transpose_b=True)),
    "pad": lambda x: rebuilt(x, lambda d: tf.pad(d[::-1], [[0, 1], [1, 0]])),
}
#: From a sparse matrix to outputs.
ENDS = {
    "parts": lambda x: [x.indices, x.values, x.dense_shape],
    "dense": lambda x: tf.sparse.to_dense(x, -1.0),
    "safe lookup": lambda x: tf.nn.safe_embedding_lookup_sparse(tf.constant(TABLE), ids(x), x),
    "lookup": lambda x: tf.nn.embedding_lookup_sparse(TABLE, ids(x), None, combiner="sum"),
    "matmul": lambda x: tf.sparse.sparse_dense_matmul(x, tf.ones([x.dense_shape[1], 3])),
    "segments": lambda x: tf.math.segment_max(x.values, rows(x)),
    "unsorted": lambda x: tf.math.unsorted_segment_sum(x.values, x.indices[:, 1], 4),
    "scatter": lambda x: tf.reduce_max(tf.scatter_nd(x.indices, x.values, x.dense_shape), 1),
    "counts": lambda x: tf.math.bincount(tf.cast(x.values, tf.int32)),
    "top": lambda x: tf.math.top_k(x.values, 2).indices,
}


def random_graph(rng):
    """Each step takes the latest matrix or an earlier one, and so does each output."""
    steps = [(name, rng.integers(1, 3)) for name in rng.choice(list(STEPS), rng.integers(1, 5))]
    ends = list(zip(rng.choice(list(ENDS), 2), (1, rng.integers(1, 4)), strict=True))
    print(steps, ends)

    def function(*parts):
        made = [tf.SparseTensor(*parts)] * 3
        for name, back in steps:
            made.append(STEPS[name](made[-back]))
        return [ENDS[name](made[-back]) for name, back in ends]

    return trace(function, *SPECS)


def random_inputs(rng):
    """Half of them have one fault."""
    shape = rng.integers(0, 6, 2)
    indices = np.argwhere(rng.random(shape) < rng.random())
    values = rng.integers(0, 5, len(indices)).astype("float32")
    fault, axis, entry = rng.integers(12), rng.integers(2), rng.integers(max(len(indices), 1))
    if fault == 0:
        indices[entry : entry + 1, axis] = shape[axis] + rng.integers(2)
    elif fault == 1:
        indices[entry : entry + 1, axis] = -1
    elif fault == 2:
        indices = rng.permutation(indices)
    elif fault == 3 and entry:  # with one value, as TensorFlow leaves the order of duplicates open
        indices[entry], values[entry] = indices[entry - 1], values[entry - 1]
    elif fault == 4:
        values = np.resize(values, len(values) + 1) if axis else values[1:]
    elif fault == 5:
        shape[axis] = -1 - rng.integers(2)
    return indices, values, shape


@pytest.mark.parametrize("seed", range(SEEDS))
def test_a_random_graph_agrees_with_tensorflow(seed):
    rng = np.random.default_rng(seed)
    function = random_graph(rng)
    model = tse.compile(function)
    for _ in range(60):
        inputs = random_inputs(rng)
        print(*(x.tolist() for x in inputs))
        if inputs[2].min() < 0:  # these crash TensorFlow
            with contextlib.suppress(tse.InvalidInputError):
                model(named(*inputs))
        else:
            assert_agrees(model, named(*inputs), oracle(function, *inputs))
