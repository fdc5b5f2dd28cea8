"""The rewrites for text and sequence models fire, and change no result."""

import numpy as np
import pytest
import sequence_models
import tensorflow as tf
from cases.table import integers, normal
from harness import assert_agrees, assert_outputs, named, operators_in, oracle, trace

import tvm_sparse_ext as tse
from tvm_sparse_ext.backend import pipeline
from tvm_sparse_ext.tools.reference import reference_model


def optimized_operators(function):
    return operators_in(pipeline.optimize()(tse.from_tensorflow(function)))


@pytest.mark.parametrize("name", sequence_models.MODELS)
def test_whole_model(tmp_path, name):
    workload = sequence_models.MODELS[name]()
    workload.export(str(tmp_path))
    model = tse.compile(tmp_path)
    reference = reference_model(tmp_path, model.signature)
    for batch in (1, 7, 130):
        inputs = workload.inputs(batch, seed=batch)
        assert_outputs(model(inputs), reference(inputs))


@pytest.mark.parametrize(("binary", "scales"), [(True, None), (False, None), (False, normal(70))])
def test_a_bag_of_words_is_never_built(binary, scales):
    weights = normal(70, 5)

    def function(ids):
        counts = tf.raw_ops.DenseBincount(
            input=ids, size=70, weights=tf.zeros([0]), binary_output=binary
        )
        return (counts if scales is None else counts * scales) @ weights

    traced = trace(function, ([None, None], "int32"))
    assert "packed_matmul" not in optimized_operators(traced)
    model = tse.compile(traced)
    for ids in ([[3, 3, 69], [70, 0, 999]], [[1, -1]], np.zeros((2, 0)), integers(0, 80, 300, 40)):
        ids = np.int32(ids)
        assert_agrees(model, named(ids), oracle(function, ids))


@pytest.mark.parametrize(("stride", "padding"), [(1, "SAME"), (3, "VALID")])
def test_a_convolution_along_one_axis_copies_no_patches(stride, padding):
    filters = normal(4, 3, 20)

    def function(x):
        return tf.nn.conv1d(x, filters, stride, padding)

    traced = trace(function, ([None, None, 3], "float32"))
    assert "patches" not in optimized_operators(traced)
    model = tse.compile(traced)
    for x in (normal(1, 4, 3), normal(0, 9, 3), normal(5, 61, 3)):
        assert_outputs(model(named(x)), oracle(function, x))


def test_a_sum_that_is_read_in_pieces_is_computed_in_those():
    bias = normal(12)

    def function(x, y):
        first, second, third = tf.split(x + y + bias, 3, axis=1)
        return tf.sigmoid(first) * tf.tanh(second) + third

    traced = trace(function, ([None, 12], "float32"), ([None, 1], "float32"))
    assert optimized_operators(traced).count("add") == 5  # of x and y, three of the bias, the last
    model = tse.compile(traced)
    for rows, others in ((3, 3), (1, 5), (5, 1), (0, 0), (2, 3)):
        x, y = normal(rows, 12), normal(others, 1)
        assert_agrees(model, named(x, y), oracle(function, x, y))
