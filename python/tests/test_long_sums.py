"""Long sums do not drift. The reference is float64, since some of TensorFlow's own sums do."""

import functools

import numpy as np
import pytest
import tensorflow as tf
from cases.table import normal
from harness import TARGETS, assert_close, named, trace, tuned
from hypothesis import given, settings
from hypothesis import strategies as st

import tvm_sparse_ext as tse
from tvm_sparse_ext.kernels.language.long_sums import RUN

COUNT = 1_000_000
TENTH = np.float32(0.1)
TOTAL = COUNT * float(TENTH)


def assert_all_near(outputs, expected):
    assert outputs.keys() == expected.keys()
    for name, result in outputs.items():
        np.testing.assert_allclose(result, expected[name], 1e-5, err_msg=name)


@pytest.mark.parametrize("length", [None, COUNT, 4000])
def test_reductions_and_softmax(length):
    def function(x):
        columns, logits = (
            tf.transpose(tf.tile(x, [4, 1])),
            tf.concat([x[:, 1:] * 0, x[:, :1] * 23], 1),
        )
        return {
            "row": tf.reduce_sum(x, 1),
            "column": tf.reduce_sum(columns, 0),
            "mean": tf.reduce_mean(columns),
            "softmax": tf.nn.softmax(logits)[:, 0],
            "log softmax": tf.nn.log_softmax(logits)[:, 0],
        }

    count = length or COUNT
    outputs = tse.compile(trace(function, ([1, length], "float32")))(x0=np.full((1, count), TENTH))
    share = 1 / (count - 1 + np.exp(2.3))
    expected = {"row": count / 10, "column": count / 10, "mean": 0.1}
    assert_all_near(outputs, {**expected, "softmax": share, "log softmax": np.log(share)})


@pytest.mark.parametrize("target", TARGETS)
def test_segments_sparse_tensors_and_bags(target):
    table = tf.constant(np.full((3, 20), TENTH))

    def function(values, indices, turns):
        rows, ids = indices[:, 0], indices[:, 1] % 3
        x = tf.SparseTensor(indices, values, [1, COUNT])
        bag = functools.partial(tf.nn.safe_embedding_lookup_sparse, table, x.with_values(ids))
        return {
            "segment": tf.math.segment_sum(values, rows),
            "segment mean": tf.math.segment_mean(values, rows),
            "few entries": tf.math.unsorted_segment_sum(values, rows, 5 * COUNT)[0],
            "unsorted": tf.math.unsorted_segment_sum(values, turns, 2),
            "scatter": tf.scatter_nd(turns[:, None], tf.tile(values[:, None], [1, 3]), [2, 3]),
            "sparse": tf.sparse.reduce_sum(x, 1),
            "sparse matmul": tf.sparse.sparse_dense_matmul(x, tf.ones([COUNT, 2])),
            "bag": bag(combiner="sum"),
            "weighted mean": bag(x, combiner="mean"),
        }

    specs = ([None], "float32"), ([None, 2], "int64"), ([None], "int32")
    inputs = np.full(COUNT, TENTH), np.argwhere(np.ones((1, COUNT))), np.int32(np.arange(COUNT) % 2)
    expected = dict.fromkeys(["segment", "few entries", "sparse", "sparse matmul", "bag"], TOTAL)
    expected |= {
        "segment mean": 0.1,
        "weighted mean": 0.1,
        "unsorted": TOTAL / 2,
        "scatter": TOTAL / 2,
    }
    assert_all_near(tuned(trace(function, *specs), target)(named(*inputs)), expected)


@functools.cache
def segment_sums(target):
    def function(x, ids):
        table = tf.constant(normal(7, 12))
        return [
            tf.math.unsorted_segment_sum(x, ids, 5),
            tf.math.unsorted_segment_sum(tf.gather(table, ids) * x[:, :1], ids, 5),
        ]

    return tuned(trace(function, ([None, None], "float32"), ([None], "int32")), target)


AROUND_A_RUN = st.sampled_from([0, 1, RUN - 1, RUN, RUN + 1, 2 * RUN, 2 * RUN + 1, 5 * RUN - 1])


@pytest.mark.parametrize("target", TARGETS)
@settings(max_examples=40)
@given(
    lengths=st.lists(AROUND_A_RUN, min_size=5, max_size=5),
    width=st.sampled_from([1, 3, 300]),
    shuffle=st.booleans(),
)
def test_every_entry_counts_once_wherever_a_run_ends(target, lengths, width, shuffle):
    rng = np.random.default_rng(lengths)
    ids = np.repeat(np.arange(5, dtype="int32"), lengths)
    ids = rng.permutation(ids) if shuffle else ids
    x = rng.integers(1, 9, (len(ids), width)).astype("float32")
    expected = np.zeros((5, width), "float32")
    np.add.at(expected, ids, x)
    sums, bags = segment_sums(target)(named(x, ids)).values()
    np.testing.assert_array_equal(sums, expected)
    assert_close(bags, normal(7, 12)[:5] * expected[:, :1])
