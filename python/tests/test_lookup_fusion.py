"""Fused lookups equal unfused ones and TensorFlow's, errors included."""

import functools
import itertools

import numpy as np
import pytest
import tensorflow as tf
from cases.table import DEEP, LARGE, changed, coo, integers, normal, shuffled
from harness import (
    TARGETS,
    assert_agrees,
    assert_outputs,
    named,
    operators_in,
    oracle,
    stock,
    to_tflite,
    trace,
    tuned,
)
from hypothesis import given, settings
from hypothesis import strategies as st

import tvm_sparse_ext as tse
from tvm_sparse_ext.backend import pipeline, targets
from tvm_sparse_ext.tools import inspection

ROWS = 12
TABLE = normal(ROWS, 5)
POISONED = changed(changed(TABLE, (0, 1), np.nan), (3, 2), np.inf)


def safe(table=TABLE, weighted=False, **options):
    def lookup(indices, ids, weights, shape):
        sparse_weights = tf.SparseTensor(indices, weights, shape) if weighted else None
        return tf.nn.safe_embedding_lookup_sparse(
            tf.constant(table), tf.SparseTensor(indices, ids, shape), sparse_weights, **options
        )

    return lookup


def plain(weighted=False, **options):
    def lookup(indices, ids, weights, shape):
        sparse_weights = tf.SparseTensor(indices, weights, shape) if weighted else None
        return tf.nn.embedding_lookup_sparse(
            tf.constant(TABLE), tf.SparseTensor(indices, ids, shape), sparse_weights, **options
        )

    return lookup


def concatenated(*inputs):
    first, second = safe()(*inputs), safe(normal(ROWS, 19), True, combiner="sum")(*inputs)
    return tf.concat([first, tf.ones([inputs[3][0], 2]), second], 1), safe(combiner="sqrtn")(
        *inputs
    )


def sharded(indices, ids, _weights, shape):
    shards = [tf.constant(rows) for rows in np.array_split(TABLE, 5)]
    return tf.nn.safe_embedding_lookup_sparse(shards, tf.SparseTensor(indices, ids, shape))


def sparse_matmul(indices, _ids, weights, shape):
    """How Keras multiplies a sparse input by a dense kernel."""
    filled, _ = tf.sparse.fill_empty_rows(tf.SparseTensor(indices, weights, shape), 0.0)
    return tf.nn.embedding_lookup_sparse(
        tf.constant(POISONED), filled.with_values(filled.indices[:, 1]), filled, combiner="sum"
    )


LOOKUPS = {
    **{f"safe {c}": safe(POISONED, combiner=c) for c in ("sum", "mean", "sqrtn")},
    **{f"weighted {c}": safe(POISONED, True, combiner=c) for c in ("sum", "mean", "sqrtn")},
    "default id": safe(POISONED, default_id=3),
    "weighted default id": safe(TABLE, True, combiner="sqrtn", default_id=7),
    "max_norm": safe(max_norm=1.5),
    "fast": safe(allow_fast_lookup=True),
    "sharded": sharded,
    "wide": safe(normal(ROWS, 300)),
    "rank 3": safe(combiner="sqrtn"),
    "plain": plain(combiner="mean"),
    "plain weighted": plain(True, combiner="mean"),
    "concatenated": concatenated,
    "sparse matmul": sparse_matmul,
}
UNFUSED = {
    "unique",
    "nonzero",
    "gather",
    "gather_nd",
    "sparse_fill_empty_rows",
    "sparse_reshape",
    "segment_reduce",
    "where",
    "concat",
}


def rank_of(name):
    return 3 if name == "rank 3" else 2


def traced(function, rank=2):
    return trace(
        function, ([None, rank], "int64"), ([None], "int64"), ([None], "float32"), ([rank], "int64")
    )


@functools.cache
def concrete(name):
    return traced(LOOKUPS[name], rank_of(name))


@functools.cache
def imported(name):
    return tse.from_tensorflow(concrete(name))


@functools.cache
def builds(name, target):
    model = tuned(imported(name), target)
    return [model, stock(imported(name))] if target == "llvm" else [model]


def optimized(mod):
    with targets.host_target():
        return operators_in(pipeline.optimize()(mod))


def check(name, target, *inputs):
    inputs = named(*inputs)
    expected = oracle(concrete(name), *inputs.values())
    for run in builds(name, target):
        assert_agrees(run, inputs, expected)


@pytest.mark.parametrize("name", LOOKUPS)
def test_becomes_one_kernel(name):
    operators = optimized(imported(name))
    assert operators.count("embedding_bags") == 1 and not UNFUSED.intersection(operators)


@pytest.mark.parametrize("name", ["weighted sqrtn", "max_norm", "rank 3", "sparse matmul"])
def test_fuses_from_tflite_too(name):
    operators = optimized(tse.from_tflite(to_tflite(concrete(name))))
    assert operators.count("embedding_bags") == 1 and not UNFUSED.intersection(operators)


@st.composite
def sparse_inputs(draw, rank):
    shape = [draw(st.integers(0, 5)), *[draw(st.integers(1, 3))] * (rank - 2), 4]
    faults = draw(
        st.sampled_from(
            ["", "", "", "", "order", "order", "id", "row", "length", "pruned", "weight"]
        )
    )
    slack = faults == "row"
    index = st.tuples(*(st.integers(-slack, max(size - 1 + slack, 0)) for size in shape))
    indices = draw(st.lists(index, max_size=10 if shape[0] or slack else 0))
    indices = np.array(indices if faults == "order" else sorted(indices), np.int64).reshape(
        -1, rank
    )

    def vector(elements):
        count = (
            draw(st.sampled_from([0, 1, len(indices), len(indices) + 1]))
            if faults == "length"
            else len(indices)
        )
        return draw(st.lists(elements, min_size=count, max_size=count))

    ids = vector(st.integers(-2, -1 if faults == "pruned" else ROWS - (faults != "id")))
    special = [np.nan, np.inf] if faults == "weight" else []
    weights = vector(st.sampled_from([1.0, 0.5, 2.25, 0.0, -0.75, *special]))
    return indices, np.array(ids, np.int64), np.array(weights, np.float32), shape


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", LOOKUPS)
@settings(max_examples=120)
@given(data=st.data())
def test_same_answers(name, target, data):
    indices, ids, weights, shape = data.draw(sparse_inputs(rank_of(name)))
    check(
        name,
        target,
        indices,
        np.abs(ids) if "plain" in name and len(ids) % 4 else ids,
        weights,
        shape,
    )


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", ["safe mean", "concatenated", "rank 3", "plain"])
def test_large_inputs(name, target):
    shape = [20_000, *[2] * (rank_of(name) - 2), 20]
    indices, weights = coo(LARGE, *shape), np.abs(normal(LARGE))
    ids = integers(0 if name == "plain" else -1, ROWS, LARGE)
    ids[DEEP] = 1
    for inputs in [
        (indices, ids),
        (shuffled(indices), ids),
        (changed(indices, (DEEP, 0), 0), ids),
        (changed(indices, (DEEP, 0), -1), ids),
        (indices, changed(ids, DEEP, ROWS)),
        (indices, ids),
    ]:
        check(name, target, *inputs, weights, shape)


def test_an_id_without_an_index_is_refused_although_its_weight_is_pruned():
    check("weighted mean", "llvm", [[0, 0]], [0, 0], np.float32([0]), [1, 4])


@pytest.mark.parametrize("name", LOOKUPS)
def test_operands_of_different_lengths_give_the_same_answer_or_are_refused(name):
    rank = rank_of(name)
    for entries, ids, weights in itertools.product(range(4), repeat=3):
        for first_id in (1, -1):
            indices = np.tile(np.arange(entries)[:, None], rank)
            values = np.int64([first_id, 2, 3][:ids]), np.float32([1, 2, 3][:weights])
            inputs = named(indices, *values, np.full(rank, 3))
            expected = oracle(concrete(name), *inputs.values())
            try:
                actual = builds(name, "llvm")[0](inputs)
            except tse.InvalidInputError:
                assert expected is None or len({entries, ids, weights}) > 1
                continue
            print(entries, ids, weights, first_id)
            assert expected is not None
            assert_outputs(actual, expected)


def test_errors_name_the_node_and_the_value():
    [model, _] = builds("safe mean", "llvm")
    with pytest.raises(
        tse.InvalidInputError, match=r"node .*embedding_lookup.*index 99 is not in \[0, 12\)"
    ):
        model(named([[0, 0]], [99], np.float32([1]), [1, 4]))
    with pytest.raises(
        tse.InvalidInputError, match=r"SparseFillEmptyRows node .*row -3 is not in \[0, 1\)"
    ):
        model(named([[-3, 0]], [1], np.float32([1]), [1, 4]))


def dense_ids(ids):
    """What a feature column does with a dense tensor."""
    positions = tf.where(ids != -1)
    values = tf.cast(tf.gather_nd(ids, positions), tf.int64)
    with tf.control_dependencies([tf.debugging.assert_greater_equal(values, np.int64(-2))]):
        sparse = tf.SparseTensor(positions, tf.identity(values), tf.shape(ids, tf.int64))
    return tf.nn.safe_embedding_lookup_sparse(tf.constant(POISONED), sparse)


@functools.cache
def dense_model(target):
    mod = tse.from_tensorflow(trace(dense_ids, ([None, None], "int32")))
    assert not UNFUSED.intersection(optimized(mod))
    return tuned(mod, target)


@pytest.mark.parametrize("target", TARGETS)
@given(rows=st.integers(0, 4), columns=st.integers(0, 3), data=st.data())
def test_dense_ids_are_a_masked_gather(target, rows, columns, data):
    ids = data.draw(
        st.lists(st.integers(-3, ROWS), min_size=rows * columns, max_size=rows * columns)
    )
    ids = np.array(ids, np.int32).reshape(rows, columns)
    assert_agrees(dense_model(target), named(ids), oracle(dense_ids, ids))


def test_an_intermediate_that_is_used_elsewhere_is_kept():
    def function(indices, ids, _weights, shape):
        filled, empty = tf.sparse.fill_empty_rows(tf.SparseTensor(indices, ids, shape), 2)
        pooled = tf.nn.embedding_lookup_sparse(tf.constant(TABLE), filled, None)
        return tf.concat([pooled, pooled * 2], 1), pooled, filled.values, empty

    mod = tse.from_tensorflow(traced(function))
    assert {"embedding_bags", "sparse_fill_empty_rows"} <= set(optimized(mod))
    inputs = named([[2, 0], [0, 1]], [5, 6], np.float32([1, 1]), [4, 4])
    assert_agrees(tse.compile(mod), inputs, oracle(function, *inputs.values()))


def test_says_why_a_step_did_not_fuse():
    def function(indices, ids, weights, shape):
        kept = tf.sparse.retain(tf.SparseTensor(indices, ids, shape), ids % 2 == 0)
        return safe()(kept.indices, kept.values, weights, shape)

    mod = tse.from_tensorflow(traced(function))
    [reason] = inspection.describe_kernels(mod, targets.host_target())["not fused"]
    assert "this filter tests more than the ids and weights" in reason
    inputs = named([[0, 0], [0, 1], [1, 0]], [4, 5, 7], np.float32([1, 1, 1]), [2, 4])
    assert_agrees(tse.compile(mod), inputs, oracle(function, *inputs.values()))
