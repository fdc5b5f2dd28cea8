"""Top-k, retrieval and hash tables, whose fast paths depend on sizes and on the data."""

import functools

import numpy as np
import pytest
import tensorflow as tf
from cases.table import integers
from harness import assert_outputs, named, operators_in, oracle, trace
from hypothesis import given
from hypothesis import strategies as st

import tvm_sparse_ext as tse
from tvm_sparse_ext.backend import pipeline
from tvm_sparse_ext.kernels.text.vocabulary import build_index


@functools.cache
def top_k(dtype, count):
    def function(x, given):
        return tf.math.top_k(x, count or given).indices

    return tse.compile(trace(function, ([None, None], dtype), ([], "int32")))


@pytest.mark.parametrize(
    ("dtype", "count"),
    [("float32", 5), ("float32", None), ("float64", 1), ("int64", 24), ("uint32", 5), ("int8", 5)],
)
@given(length=st.integers(24, 700), kinds=st.sampled_from([1, 3, 200]), seed=st.integers(0, 99))
def test_top_k_takes_the_earliest_among_equals(dtype, count, length, kinds, seed):
    rng, is_float = np.random.default_rng(seed), "float" in dtype
    ends = [-np.inf, np.inf] if is_float else [np.iinfo(dtype).min, np.iinfo(dtype).max]
    numbers = np.concatenate(
        [np.array(ends, dtype), rng.normal(0, 50, 200).astype(int).astype(dtype)]
    )
    x = rng.choice(numbers[:kinds], (3, length))
    x[1].sort()
    taken = count or rng.integers(length + 1)
    expected = length - 1 - np.argsort(x[:, ::-1], 1, "stable")[:, ::-1][:, :taken]
    assert np.array_equal(top_k(dtype, count)(x0=x, x1=taken)["output_0"], expected)


@pytest.mark.parametrize(("depth", "candidates", "has_bias"), [(8, 9001, True), (300, 251, False)])
def test_retrieval_keeps_no_scores(depth, candidates, has_bias):
    items = integers(-3, 4, candidates, depth, dtype="float32")  # with many ties, and no rounding

    def function(x, count):
        scores = tf.matmul(x, items, transpose_b=True)
        return tuple(tf.math.top_k(scores + (items[:, 0] - 50) if has_bias else scores, count))

    traced = trace(function, ([None, depth], "float32"), ([], "int32"))
    operators = operators_in(pipeline.optimize()(tse.from_tensorflow(traced)))
    assert "top_products" in operators and "packed_matmul" not in operators
    model = tse.compile(traced)
    for rows, count in [(1, 10), (1, candidates), (2, 1), (50, 100), (500, 3), (0, 5), (3, 0)]:
        inputs = integers(-3, 4, rows, depth, dtype="float32"), np.int32(count)
        assert_outputs(model(named(*inputs)), oracle(function, *inputs))


@pytest.mark.parametrize("stride", [1, 832040, 2**32, 2971215073, -(2**44)])
def test_no_stride_piles_keys_up(stride):
    keys = np.arange(200_000) * stride
    assert np.diff(build_index(keys)[1]).max() < 12
    model = unique()
    assert np.array_equal(model(x0=np.tile(keys, 2))["output_0"], np.tile(np.arange(200_000), 2))


@functools.cache
def unique():
    return tse.compile(trace(lambda x: tf.unique(x).idx, ([None], "int64")))


LENGTHS = [*range(18), 31, 32, 33, 64, 65, 100]
WORDS = sorted({x for n in LENGTHS for x in (b"\0" * n, b"a" * n, b"\xff" * n + b"b")})


@functools.cache
def vocabulary():
    table = tf.lookup.StaticHashTable(
        tf.lookup.KeyValueTensorInitializer(WORDS, range(len(WORDS))), -1
    )
    return tse.compile(trace(table.lookup, ([None], "string")))


@given(st.lists(st.tuples(st.sampled_from(WORDS), st.integers(0, 120)), max_size=4))
def test_a_vocabulary_tells_apart_strings_that_differ_in_one_byte(choices):
    texts = [
        word[:place] + b"c" + word[place + 1 :] if place < len(word) else word
        for word, place in choices
    ]
    expected = [WORDS.index(text) if text in WORDS else -1 for text in texts]
    assert vocabulary()(x0=np.array(texts, object))["output_0"].tolist() == expected
