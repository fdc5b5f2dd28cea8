"""Random inputs, valid or not, give TensorFlow's result or its refusal."""

import functools

import numpy as np
import pytest
import scipy.special
import tensorflow as tf
from cases import core
from harness import TARGETS, assert_agrees, named, oracle, trace, tuned
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

pytestmark = pytest.mark.parametrize("target", TARGETS)
INDICES, VECTOR, SCALAR = ([None, 2], "int64"), ([None], "int64"), ([], "int64")


@functools.cache
def compiled(function, target, *specs):
    concrete = trace(function, *((None, dtype) for _, dtype in specs))
    return tuned(concrete, target, shape={f"x{i}": shape for i, (shape, _) in enumerate(specs)})


def check(function, target, specs, *inputs):
    run = compiled(function, target, *((tuple(shape), dtype) for shape, dtype in specs))
    inputs = named(*inputs)
    assert_agrees(run, inputs, oracle(function, *inputs.values()))


def indices(low, high, width=2):
    return arrays(
        np.int64, st.tuples(st.integers(0, 12), st.just(width)), elements=st.integers(low, high)
    )


@given(
    data=st.data(),
    factors=st.lists(st.integers(0, 7) | st.integers(1, 2**15), min_size=4, max_size=4),
)
def test_reshape(target, data, factors):
    a, b, c, d = data.draw(st.permutations(factors))
    new = data.draw(st.sampled_from([[a, b * c, d], [-1, b, c * d], [a * b, -1, d], [a, b, c]]))
    old = [factors[0] * factors[1], factors[2] * factors[3]]
    entries = data.draw(indices(-3, 9) | indices(0, max(min(old) - 1, 0)))
    check(core.reshape, target, [INDICES, ([2], "int64"), ([3], "int64")], entries, old, new)


@given(
    entries=arrays(np.int64, (8, 2), elements=st.integers(-(2**63), 2**63 - 1)),
    size=st.integers(1, 2**62) | st.integers(0, 62).map(lambda power: 2**power),
)
def test_reshape_divides_any_index_by_any_size(target, entries, size):
    specs = [INDICES, ([2], "int64"), ([3], "int64")]
    check(core.reshape, target, specs, entries, [size, 1], [1, 1, size])


@given(entries=indices(0, 6) | indices(-1, 9), rows=st.integers(0, 9))
def test_fill_empty_rows(target, entries, rows):
    check(
        core.fill,
        target,
        [INDICES, VECTOR, ([2], "int64"), SCALAR],
        entries,
        np.arange(len(entries)),
        [rows, 4],
        -1,
    )


TO_DENSE = {validate: core.to_dense(validate) for validate in (False, True)}


@given(entries=indices(0, 4) | indices(-1, 5), validate=st.booleans(), ordered=st.booleans())
def test_to_dense(target, entries, validate, ordered):
    entries = np.unique(entries, axis=0) if ordered else entries
    check(
        TO_DENSE[validate],
        target,
        [INDICES, ([2], "int64"), VECTOR, SCALAR],
        entries,
        [5, 5],
        np.arange(len(entries)),
        -1,
    )


SET_DIAG = {
    (k, align): core.set_diag(list(k), align)
    for k, align in [((-2, 0), "RIGHT_RIGHT"), ((-1, 3), "LEFT_RIGHT"), ((1, 2), "RIGHT_LEFT")]
}


@given(band=st.sampled_from(list(SET_DIAG)), rows=st.integers(0, 6), columns=st.integers(0, 6))
def test_set_diag(target, band, rows, columns):
    (low, high), _ = band
    length = max(min(rows + min(high, 0), columns - max(low, 0)), 0)
    diagonals = 1 + np.arange((high - low + 1) * length).reshape(high - low + 1, length)
    check(
        SET_DIAG[band],
        target,
        [([None, None], "int64")] * 2,
        np.zeros((rows, columns), int),
        diagonals,
    )


@given(
    values=arrays(
        np.int64, st.integers(0, 40), elements=st.integers(-4, 4) | st.integers(-(2**63), 2**63 - 1)
    )
)
def test_unique(target, values):
    check(tf.unique, target, [VECTOR], values)


def smooth(x):
    return (
        tf.exp(x),
        tf.sigmoid(x),
        tf.tanh(x),
        tf.math.erf(x),
        tf.math.log1p(abs(x)),
        tf.math.log(abs(x)),
    )


def test_vector_functions_are_accurate(target):
    x = np.concatenate([np.linspace(-87, 88, 200_001), np.geomspace(1e-30, 1, 9999)]).astype(
        "float32"
    )
    results = compiled(smooth, target, ((None,), "float32"))(named(x))
    exact = x.astype("float64")
    wanted = [np.exp(exact), 1 / (1 + np.exp(-exact)), np.tanh(exact), scipy.special.erf(exact)]
    wanted += [np.log1p(abs(exact)), np.log(abs(exact))]
    for result, expected in zip(results.values(), wanted, strict=True):
        np.testing.assert_allclose(result, expected, rtol=6e-7)
