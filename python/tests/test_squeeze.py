"""`tf.squeeze` without axes, whose result has a rank that depends on the inputs."""

import itertools

import numpy as np
import pytest
import tensorflow as tf
from cases.table import normal
from harness import TARGETS, assert_agrees, named, oracle, trace, tuned

import tvm_sparse_ext as tse


@pytest.mark.parametrize("target", TARGETS)
def test_element_wise_operators_before_an_output(target):
    def function(x, y):
        logits, other = tf.squeeze(x @ normal(3, 1)), tf.squeeze(y)
        return [
            logits,
            tf.sigmoid(logits) * 2,
            tf.where(logits > 0, logits, other),
            logits + y[:, 0],
            tf.squeeze(x) + normal(3),
            tf.stop_gradient(tf.cast(logits > 0, tf.int64)),
            tf.strings.as_string(tf.cast(logits, tf.int32)),
            tf.reshape(logits, [-1]),
            tf.squeeze(other),
        ]

    model = tuned(trace(function, ([None, 3], "float32"), ([None, 1], "float32")), target)
    for rows, others in ((1, 1), (4, 4), (0, 0), (1, 3), (3, 1)):
        inputs = normal(rows, 3), normal(others, 1)
        assert_agrees(model, named(*inputs), oracle(function, *inputs))


def test_several_open_axes_and_a_saved_model(tmp_path):
    def function(x):
        return tf.tanh(tf.squeeze(x)) * tf.squeeze(x) + normal(2)

    tse.compile(trace(function, ([None, 1, None, 2], "float32"))).save(tmp_path)
    model = tse.load(tmp_path)
    for rows, steps in itertools.product((1, 3), repeat=2):
        x = normal(rows, 1, steps, 2)
        assert_agrees(model, named(x), oracle(function, x))


@pytest.mark.parametrize(
    "reader",
    [
        lambda y, x: tf.expand_dims(y, 0),
        lambda y, x: tf.shape(y),
        lambda y, x: y + x[:, 0],
        lambda y, x: tf.cond(x[0, 0, 0] > -9, lambda: y, lambda: -y),
        lambda y, x: tf.cond(x[0, 0, 0] > -9, lambda: y, lambda: x[:, 0, :0]),
    ],
)
def test_any_other_reader_refuses_a_size_of_one(reader):
    def function(x):
        return reader(tf.squeeze(x), x)

    model, x = tse.compile(trace(function, ([None, 1, None], "float32"))), normal(3, 1, 3)
    assert_agrees(model, named(x), oracle(function, x))
    with pytest.raises(tse.InvalidInputError, match="Squeeze without axes"):
        model(x0=np.ones((3, 1, 1)))
