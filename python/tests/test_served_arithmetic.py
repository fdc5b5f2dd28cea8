"""Arithmetic is TensorFlow's as it serves a SavedModel: the same roundings, and no denormals."""

import ctypes
import ctypes.util
import platform
import re
import resource
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from cases.table import LARGE, normal
from harness import (
    TARGETS,
    assembly,
    assert_outputs,
    forked_exit_code,
    named,
    save,
    served,
    stock,
    to_tflite,
    trace,
    tuned,
)
from hypothesis import given, settings
from hypothesis import strategies as st

import tvm_sparse_ext as tse
from tvm_sparse_ext.backend import targets

PRICES = np.float32(np.arange(1, 2001) / 100)
VECTOR = tf.TensorSpec([None], tf.float32, "x")


def assert_same_bits(actual, expected):
    assert actual.keys() == expected.keys()
    for name in expected:
        np.testing.assert_array_equal(actual[name], expected[name], name, strict=True)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_product_is_rounded_before_it_is_added_to(dtype, target):
    def function(a, b):
        rows, others = tf.reshape(a, [-1, 16]), tf.reshape(b, [-1, 16])
        pairs = tf.stack([a, b], 1)
        return [
            a * a - b * b,
            tf.square(a) - tf.math.multiply_no_nan(b, b),
            -(b * b) + a * a,
            rows * rows - others * others,
            tf.math.squared_difference(a, 0) - b**2,
            tf.reduce_mean(pairs * pairs, 1) - tf.square(tf.reduce_mean(pairs, 1)),
        ]

    model = tuned(trace(function, *[([None], dtype)] * 2), target)
    for count in (16, 16 * 5000):
        x = normal(count, dtype=dtype)
        assert not any(result.any() for result in model(named(x, x.copy())).values())


@pytest.mark.parametrize(
    "target", [{"mcpu": "znver4"}, {"mtriple": "aarch64-linux-gnu"}], ids=["x86", "arm"]
)
def test_other_processors_add_apart_and_switch_their_mode(target):
    target = targets.resolve({"kind": "llvm", "mtriple": "x86_64-linux-gnu", **target})
    mod = tse.from_tensorflow(trace(lambda x: x * x + x, ([None], "float32")))
    code = assembly(mod, target)
    assert re.search(r"vaddps|fadd\s+v", code) and re.search(r"ldmxcsr|msr\s+FPCR", code)


def regrouped(x, variable):
    y = x[::-1]
    return {
        "constant": x / 0.1,
        "bucket": tf.cast(tf.floor(x / 0.1), tf.int32),
        "computed constant": x / tf.reduce_sum([0.3, 0.4]),
        "variable": x / variable,
        "size": x / tf.cast(tf.size(x), tf.float32),
        "floor division": x // 0.1,
        "no NaN": tf.math.divide_no_nan(x, 0.1),
        "integers": tf.cast(x * 101, tf.int32) / 49,
        "half": tf.cast(x, tf.float16) / 0.3 * 3,
        "double": tf.cast(x, tf.float64) / 0.3 * 7,
        "percent": x * 100 / 7,
        "through a call": tf.function(lambda x: x * 1.1)(x) / 7,
        "cancelling": x + 1e8 - 1e8,
        "negated": 5.3 - (3.1 - x),
        "two tensors": x * y * 0.7,
        "difference": x - y + 0.7,
        "read twice": (tripled := x * 3.3) * 1.7 + tripled,
        "cube": x**3,
    }


def test_constants_are_applied_as_the_served_graph_does(tmp_path):
    variable = tf.Variable(0.1)
    folder = save(tmp_path, lambda x: regrouped(x, variable), VECTOR, variable=variable)
    expected, mod = served(folder)(x=PRICES), tse.from_tensorflow(folder)
    assert (expected["constant"] != PRICES / np.float32(0.1)).any()
    assert_same_bits(tse.compile(mod)(x=PRICES), expected)
    assert_same_bits(stock(mod)({"x": PRICES}), expected)
    function = tf.function(lambda x: regrouped(x, variable)).get_concrete_function(VECTOR)
    assert_same_bits(tse.compile(function)(x=PRICES), expected)


STEPS = {
    "x + c": lambda x, c: x + c,
    "c + x": lambda x, c: c + x,
    "x - c": lambda x, c: x - c,
    "x * c": lambda x, c: x * c,
    "c * x": lambda x, c: c * x,
    "x / c": lambda x, c: x / c,
    "c / x": lambda x, c: c / x,
    "floor": lambda x, c: tf.floor(x),
}
CHAINS = st.lists(
    st.lists(st.sampled_from(list(STEPS)), min_size=2, max_size=5), min_size=12, max_size=12
)


@settings(max_examples=3)
@given(chains=CHAINS)
def test_chains_of_constants_give_the_served_bits(tmp_path_factory, chains):
    def function(x):
        constants, results = iter(np.random.default_rng(0).uniform(0.1, 9, 60).tolist()), {}
        for number, chain in enumerate(chains):
            y = x
            for step in chain:
                y = STEPS[step](y, next(constants))
            results[f"y{number}"] = y
        return results

    folder = save(tmp_path_factory.mktemp("chains"), function, VECTOR)
    assert_same_bits(tse.compile(folder)(x=PRICES), served(folder)(x=PRICES))


def test_functions_are_simplified_as_the_served_graph_does(tmp_path):
    def function(x):
        rows = tf.reshape(x, [-1, 2])
        return {
            "log softmax": tf.math.log(tf.nn.softmax(rows * 300)),
            "log1p": tf.math.log(1 + rows * 1e-10) * 1e10,
            "expm1": (tf.exp(rows * 2e-10) - 1) * 1e10,
            "rank unknown": tf.math.log(1 + x * 3e-10) * 1e10,
            "not less": ~(x < 1),
            "root": x**0.5,
            "largest root": tf.reduce_max(tf.sqrt(rows), 1, keepdims=True),
            "least inverse root": tf.reduce_min(tf.math.rsqrt(rows), 1),
            "place of least log": tf.argmin(tf.math.log(rows[:2]), 1),
        }

    x = np.float32([1, 2, -1, 4, -np.inf, 3, np.nan, np.nan])
    folder = save(tmp_path, function, VECTOR)
    expected = served(folder)(x=x)
    assert expected["log softmax"][0].tolist() == [-300, 0] and expected["largest root"][1] == 2
    assert_outputs(tse.compile(folder)(x=x), expected)


def test_a_rewrite_keeps_the_assertions_that_it_skips():
    def function(x):
        with tf.control_dependencies([tf.debugging.assert_positive(x, message="no price")]):
            scaled = x * 3
        return scaled / 7

    with tf.Graph().as_default() as graph:
        tf.identity(function(tf.compat.v1.placeholder(tf.float32, [None], "x")), "y")
    with pytest.raises(tse.InvalidInputError, match="no price"):
        tse.compile(graph.as_graph_def(), outputs=["y"])(x=[-1])


def test_a_tflite_model_divides_as_tflite_does():
    data = to_tflite(trace(lambda x, y: x / y * 0.7, *[([2000], "float32")] * 2))
    [result] = tse.compile(data)(x0=PRICES, x1=PRICES[::-1]).values()
    np.testing.assert_array_equal(result, PRICES / PRICES[::-1] * np.float32(0.7))


@pytest.fixture(scope="module")
def denormal_model():
    def function(x, ids):
        return {
            "product": tf.nn.relu(x * 1e-20) * 1e-20,
            "guard": tf.math.divide_no_nan(1.0, tf.exp(x - 96)),
            "matmul": tf.tile(x[:, None] * 1e-30, [1, 8]) @ np.full([8, 24], 1e-11, "float32"),
            "folded": x * tf.nn.relu(tf.constant([1e-40]) * 1e30),
            "picked": tf.gather(x, ids) - 1,
        }

    return trace(function, ([None], "float32"), ([1], "int32"))


@pytest.mark.parametrize("target", TARGETS)
def test_denormals_are_zero_on_every_thread(denormal_model, target):
    model = tuned(denormal_model, target)
    for count in (1, LARGE):
        results = model(named(np.ones(count, "float32"), np.int32([0])))
        assert {name for name, result in results.items() if result.any()} == set()


def keeps_denormals():
    return np.float32([1e-30])[0] * np.float32(1e-10) > 0


def test_the_caller_keeps_its_mode(denormal_model):
    model, x = tse.compile(denormal_model), np.ones(LARGE, "float32")
    other = stock(
        tse.from_tensorflow(trace(lambda x: x[:, None] @ tf.ones([1, 16]), ([None], "float32")))
    )

    def call():
        model(x0=x, x1=[0])
        assert keeps_denormals()
        with pytest.raises(tse.InvalidInputError):
            model(x0=x, x1=[-1])
        assert keeps_denormals()
        # Another module, which runs on the same workers.
        assert other(named(x * np.float32(1e-40)))["output_0"].all()

    call()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(call).result()


def test_the_caller_keeps_its_mode_when_a_kernel_runs_out_of_memory():
    def function(x, count):
        return tf.reduce_sum(tf.math.unsorted_segment_sum(x, [1, 0], count))

    model = tse.compile(trace(function, ([2], "float32"), ([], "int32")))

    def call():
        # There is room for the sums, but not for the kernel's scratch copy of them.
        used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + 3 * 2**29, resource.RLIM_INFINITY))
        with pytest.raises(tse.InvalidInputError, match="memory"):
            model(x0=[1, 2], x1=2**28)
        assert keeps_denormals()

    assert forked_exit_code(call) == 0


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the constant is x86's")
def test_the_caller_keeps_a_mode_of_its_own(denormal_model):
    model, libm, upward = (
        tse.compile(denormal_model),
        ctypes.CDLL(ctypes.util.find_library("m")),
        0x800,
    )

    def call():
        libm.fesetround(upward)
        model(x0=[1], x1=[0])
        return np.float32([1])[0] + np.float32(1e-20)

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(call).result() > 1
