"""Seeded random chains of dense operators against TensorFlow. Fused, they become kernels that no
single case does, on rows of every length that is cut into vectors in its own way."""

import numpy as np
import pytest
import tensorflow as tf
from harness import WASM, assert_agrees, named, oracle, trace
from test_random_graphs import SEEDS

import tvm_sparse_ext as tse

WIDTHS = [1, 3, 8, 10, 16, 21, 33, 64, 70, None]


def width(x):
    return tf.shape(x)[2]


def through(dtype, function):
    return lambda x, y, m: tf.cast(function(tf.cast(x, dtype), tf.cast(y, dtype)), x.dtype)


def masking(function):
    return lambda x, y, m: tf.where(function(x, y, m), x, y + 1)


def reducing(function, axis):
    return lambda x, y, m: y + function(x, axis, keepdims=True)


#: From two tensors and a mask of one shape to another tensor. Values stay small whole numbers, so
#: that no rounding decides a comparison.
STEPS = {
    "arithmetic": lambda x, y, m: x * y - x,
    "extremes": lambda x, y, m: tf.maximum(x, tf.minimum(y, 1)),
    "division": lambda x, y, m: x // 3 + y % 4,
    "no nan": through("float32", lambda x, y: tf.math.divide_no_nan(x * y, y)),
    "signs": lambda x, y, m: tf.sign(x) * tf.abs(y) + tf.nn.relu(-x),
    "rounding": through("float32", lambda x, y: tf.round(x / 2) + tf.math.ceil(y / 4)),
    "functions": through("float32", lambda x, y: tf.round(3 * tf.tanh(x) + tf.nn.softplus(y))),
    "library": through("float64", lambda x, y: tf.round(3 * tf.sin(x) + tf.math.erf(y))),
    "half": through("float16", lambda x, y: tf.maximum(x + y, -x)),
    "brain float": through("bfloat16", lambda x, y: tf.where(x > y, x, -y)),
    "bytes": through("int8", lambda x, y: tf.bitwise.bitwise_xor(x, y) * 3),
    "long": through("int64", lambda x, y: x * 7 // (tf.abs(y) + 1)),
    "mask": masking(lambda x, y, m: m),
    "and": masking(lambda x, y, m: m & (x > 0) & (y <= 2)),
    "or": masking(lambda x, y, m: ~m | tf.equal(x, y)),
    "xor": masking(lambda x, y, m: tf.not_equal(m, x < y)),
    "same": masking(lambda x, y, m: tf.equal(m, tf.cast(y, tf.bool))),
    "chosen mask": masking(lambda x, y, m: tf.where(x > 1, m, y < 0)),
    "row mask": masking(lambda x, y, m: m[:, :, :1] | (x > 2)),
    "column mask": masking(lambda x, y, m: m[:, :1] & (tf.range(width(x)) % 3 > 0)),
    "any": masking(lambda x, y, m: tf.reduce_any(m & (x > 2), 2, keepdims=True)),
    "all": masking(lambda x, y, m: tf.reduce_all(m | (x > -3), 1, keepdims=True)),
    "finite": through("float32", lambda x, y: tf.where(tf.math.is_finite(x / y), x, 2.0)),
    "counted": lambda x, y, m: x + tf.cast(m, x.dtype) + tf.cast(x > y, x.dtype),
    "row sum": reducing(tf.reduce_sum, 2),
    "column sum": reducing(tf.reduce_sum, 1),
    "row max": reducing(tf.reduce_max, 2),
    "column min": reducing(tf.reduce_min, 1),
    "both max": reducing(tf.reduce_max, [1, 2]),
    "argmax": lambda x, y, m: y + tf.cast(tf.argmax(x, 2)[:, :, None] % 5, x.dtype),
    "band": lambda x, y, m: tf.linalg.band_part(x, 2, 1) + y,
    "diagonal": lambda x, y, m: tf.linalg.set_diag(x, tf.linalg.diag_part(y)),
    "reverse": lambda x, y, m: x[:, ::-1] + y[:, :, ::-1],
    "pad": lambda x, y, m: tf.pad(x, [[0, 0], [1, 0], [2, 0]])[:, :-1, :-2] + y,
    "padded mask": masking(lambda x, y, m: tf.pad(m, [[0, 0], [0, 0], [1, 0]])[:, :, :-1] & m),
    "concat": lambda x, y, m: tf.concat([x[:, :, 1:], y[:, :, :1]], 2),
    "tile": lambda x, y, m: tf.tile(x, [1, 1, 2])[:, :, ::2] + y,
    "transpose": lambda x, y, m: tf.reshape(tf.transpose(x, [0, 2, 1]), tf.shape(y)) + y,
    "gather rows": lambda x, y, m: tf.gather(x, [2, 0, 0], axis=1) + y,
    "gather columns": lambda x, y, m: tf.gather(x, tf.range(width(x)) * 5 % width(x), axis=2),
    "one hot": lambda x, y, m: (
        y + tf.one_hot(tf.cast(x[:, :, 0], tf.int32), width(x), dtype=x.dtype)
    ),
    "cumsum": lambda x, y, m: tf.cumsum(x, 1) - y,
    "matmul": through("float32", lambda x, y: tf.matmul(x, y, transpose_b=True)[:, :, :1] % 5 + y),
}


@pytest.mark.parametrize("seed", range(SEEDS))
def test_a_random_chain_agrees_with_tensorflow(seed):
    rng = np.random.default_rng(seed)
    steps = [(name, rng.integers(1, 4)) for name in rng.choice(list(STEPS), 6)]
    dtype, columns = rng.choice(["float32", "float32", "float64", "int32"]), rng.choice(WIDTHS)
    print(steps, dtype, columns)

    def chain(x, y, mask):
        made = [y, y, x]
        for name, back in steps:
            made.append(tf.clip_by_value(STEPS[name](made[-1], made[-back], mask), -9, 9))
        return made[-1], made[-3] > 0

    function = trace(chain, *(([None, 3, columns], kind) for kind in (dtype, dtype, "bool")))
    model = tse.compile(function)
    for rows in (1, 0, 2000):
        x, y, z = rng.integers(-4, 5, (3, rows, 3, columns or 19)).astype(dtype)
        assert_agrees(model, named(x, y, z > 0), oracle(function, x, y, z > 0))


def test_a_long_chain_of_integer_choices():
    def chain(x):
        for step in range(15):
            x = tf.maximum(tf.minimum(x, 50 - step), step - 50) * -1
        return x

    x = np.arange(-60, 60)
    assert_agrees(tse.compile(trace(chain, ([None], "int64"))), named(x), oracle(chain, x))


@pytest.mark.parametrize("fused_with", ["nothing", "matmul", "pad"])
def test_the_exponential_over_its_whole_range(fused_with):
    def function(x):
        if fused_with == "matmul":
            x = x @ tf.ones([1, 2])
        return tf.exp(tf.pad(x, [[0, 0], [0, 1]]) if fused_with == "pad" else x)[:, 0]

    x = np.float32([*np.linspace(-110, 88.7, 200_001), 89, np.inf, -np.inf, np.nan])
    actual = tse.compile(trace(function, ([None, 1], "float32")))(x0=x[:, None])["output_0"]
    expected = np.float32(np.exp(np.float64(x[:-4])))
    expected[expected < np.finfo("float32").tiny] = 0
    np.testing.assert_array_max_ulp(actual[:-4], expected, 2)
    np.testing.assert_array_equal(actual[-4:], [np.inf, np.inf, 0, np.nan])


@pytest.mark.parametrize("target", ["llvm", WASM])
def test_tanh_and_the_sigmoid_over_their_whole_range(target):
    x = np.float32(
        [*np.linspace(-100, 100, 200_001), *np.geomspace(1e-30, 1, 999), np.inf, -np.inf]
    )
    outputs = tse.compile(
        trace(lambda x: (tf.tanh(x), tf.sigmoid(x)), ([None], "float32")), target
    )(x0=x)
    (tanh, sigmoid), wide = outputs.values(), np.float64(x)
    np.testing.assert_allclose(tanh, np.tanh(wide), rtol=1e-6)
    np.testing.assert_allclose(sigmoid, 1 / (1 + np.exp(-wide)), rtol=1e-6, atol=1.2e-38)
    assert (
        np.array_equal(tanh[np.abs(x) > 10], np.sign(x[np.abs(x) > 10])) and np.abs(tanh).max() == 1
    )
    assert set(sigmoid[np.abs(x) > 88]) == {0, 1}
