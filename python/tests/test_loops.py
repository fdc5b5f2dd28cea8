"""Loops and conditionals beyond the conformance table: their limits, forms and costs."""

import threading

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from cases import CASES, loops
from cases.table import i32, integers, normal
from harness import (
    BUILDS,
    TARGETS,
    assert_agrees,
    assert_outputs,
    named,
    needs_cuda,
    oracle,
    served,
    trace,
    tuned,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from tensorflow.python.ops import control_flow_util
from test_conformance import expected_rows
from tvm import relax

import tvm_sparse_ext as tse
from tvm_sparse_ext.backend import pipeline
from tvm_sparse_ext.ir.scalars import nodes_in
from tvm_sparse_ext.tools import cli

v1 = tf.compat.v1


def count_to(n):
    return tf.while_loop(lambda i, _: tf.not_equal(i, n), lambda i, x: (i + 1, x + 2), (0, 0.0))


def on_a_small_stack(function):
    results = []
    threading.stack_size(1 << 20)
    try:
        thread = threading.Thread(target=lambda: results.append(function()))
        thread.start()
    finally:
        threading.stack_size(0)
    thread.join()
    return results[0]


@pytest.mark.parametrize(
    ("build", "target", "rounds"),
    [
        ("tuned", "llvm", 3_000_000),
        ("stock", "llvm", 30_000),
        pytest.param("tuned", "cuda", 5_000, marks=needs_cuda),
    ],
)
def test_a_long_loop_takes_little_stack(build, target, rounds):
    model = BUILDS[build](tse.from_tensorflow(trace(count_to, ([], "int32"))), target)
    outputs = on_a_small_stack(lambda: model(named(i32(rounds))))
    assert [outputs["output_0"], outputs["output_1"]] == [rounds, 2 * rounds]


def test_a_loop_that_never_ends_is_stopped():
    model = tse.compile(trace(count_to, ([], "int32")))
    with pytest.raises(tse.InvalidInputError, match="While.*step limit of 10,000,000"):
        model(x0=-1)
    assert model(x0=3)["output_1"] == 6


@pytest.mark.parametrize("build", BUILDS)
def test_the_step_limit_can_be_set(build):
    model = BUILDS[build](tse.from_tensorflow(trace(count_to, ([], "int32")), step_limit=5))
    assert model(named(i32(5)))["output_0"] == 5
    with pytest.raises(tse.InvalidInputError, match="step limit of 5 rounds"):
        model(named(i32(6)))


def test_the_step_limit_as_an_option(tmp_path):
    function, path = trace(count_to, ([], "int32")), tmp_path / "model.pb"
    with pytest.raises(tse.InvalidModelError, match="step_limit must be"):
        tse.compile(function, step_limit=-1)
    path.write_bytes(function.graph.as_graph_def().SerializeToString())
    assert cli.main(["compile", str(path), "-o", str(tmp_path / "out"), "--step-limit", "2"]) == 0
    with pytest.raises(tse.InvalidInputError, match="step limit of 2 rounds"):
        tse.load(tmp_path / "out")(x0=3)


@pytest.mark.parametrize("relax_pipeline", [None, "tvm_sparse"])
def test_a_list_of_millions_is_written_in_place(relax_pipeline):
    """Copying it in each round would move terabytes."""

    def evens(n):
        def body(i, found):
            return i + 1, tf.cond(i % 2 == 0, lambda: found.write(i // 2, i), lambda: found)

        empty = tf.TensorArray("int32", 0, dynamic_size=True)
        return tf.while_loop(lambda i, _: i < n, body, (0, empty))[1].stack()

    mod = tse.from_tensorflow(trace(evens, ([], "int32")))
    model = BUILDS["stock"](mod, relax_pipeline=relax_pipeline) if relax_pipeline else tuned(mod)
    assert_outputs(model(named(i32(4_000_000))), {"output_0": np.arange(0, 4_000_000, 2, "int32")})


def test_a_variable_that_grows_meets_the_memory_limit():
    def doubling(x):
        return tf.while_loop(lambda _: True, lambda x: [tf.concat([x, x], 0)], [x])

    model = tse.compile(trace(doubling, ([None], "float32")), memory_limit=1 << 20)
    with pytest.raises(tse.InvalidInputError, match="memory limit"):
        model(x0=[1])


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", ["While", "While/nested", "While/uneven items", "scan"])
def test_the_frames_of_tensorflow_1(monkeypatch, name, target):
    function, first = loops.PLAIN[name], CASES[name].rows[0]
    expected = expected_rows(name)
    monkeypatch.setattr(control_flow_util, "ENABLE_CONTROL_FLOW_V2", False)
    with tf.Graph().as_default() as graph:
        inputs = [v1.placeholder(x.dtype, [None] * x.ndim, f"x{i}") for i, x in enumerate(first)]
        results = tf.nest.flatten(function(*inputs))
        outputs = [tf.identity(y, f"output_{i}").op.name for i, y in enumerate(results)]
    assert {"Enter", "TensorArrayV3"} <= {operation.type for operation in graph.get_operations()}
    model = tuned(graph.as_graph_def(), target, outputs=outputs)
    for row, wanted in zip(CASES[name].rows, expected, strict=True):
        assert_agrees(model, named(*row), wanted)


@pytest.mark.parametrize("control_flow_v2", [False, True])
def test_a_conditional_with_three_results_runs_its_branch_once(monkeypatch, control_flow_v2):
    monkeypatch.setattr(control_flow_util, "ENABLE_CONTROL_FLOW_V2", control_flow_v2)
    with tf.Graph().as_default() as graph:
        x = v1.placeholder(tf.float32, [None], "x")
        test = x[0] > 0
        first = tf.cond(test, lambda: [(y := tf.cumsum(x)), y * 2, y[:1]], lambda: [x, x, x])
        tf.identity(tf.cond(test, lambda: tf.concat(first, 0), lambda: -first[2]), "y")
    mod = tse.from_tensorflow(graph.as_graph_def(), outputs=["y"])
    assert (len(nodes_in(mod["main"], relax.If)), mod.script().count("sparse.cumsum")) == (2, 1)
    model = tse.compile(mod)
    assert [model(x=x)["y"].tolist() for x in ([1, 2], [-1, 2])] == [[1, 3, 2, 6, 1], [1, -2]]


def test_unsupported_operators_are_listed_inside_unless_nothing_reads_them():
    def function(x, reads):
        def body(i, y, unread):
            return i + 1, tf.cond(i > 0, lambda: y + 1, lambda: y), tf.linalg.cholesky(unread)

        start = tf.linalg.inv(x) if reads == "refused operand" else x
        _, y, other = tf.while_loop(lambda i, *_: i < 3, body, (0, start, x))
        return y + other if reads else y

    def compiled(reads):
        return tse.compile(trace(lambda x: function(x, reads), ([1, 1], "float32")))

    assert compiled(None)(x0=[[1]])["output_0"] == 3
    with pytest.raises(tse.UnsupportedOpError, match=r"Cholesky \(1x\): 'while/"):
        compiled("both")
    with pytest.raises(tse.UnsupportedOpError, match="(?s)Cholesky.*MatrixInverse"):
        compiled("refused operand")


def test_a_tensor_inside_a_loop_cannot_be_an_output():
    with pytest.raises(tse.InvalidModelError, match="inside a conditional or a loop"):
        tse.from_tensorflow(trace(count_to, ([], "int32")), outputs=["while/add_1"])


def test_an_accumulator_that_starts_empty():
    def fibonacci(n):
        def body(x):
            return [
                tf.concat(
                    [x, tf.cond(n > 0, lambda: tf.reduce_sum(x[-2:]) + 1, lambda: x[0])[None]], 0
                )
            ]

        start = [tf.zeros([0], "int32")]
        return tf.while_loop(lambda x: tf.size(x) < n, body, start, [tf.TensorShape([None])])

    assert tse.compile(trace(fibonacci, ([], "int32")))(x0=5)["output_0"].tolist() == [
        1,
        2,
        4,
        7,
        12,
    ]


STEPS = {
    "keep": lambda a, b, c: (a, b, c),
    "rotate": lambda a, b, c: (b, c, a),
    "share": lambda a, b, c: (a, a, c),
    "grow": lambda a, b, c: (tf.concat([a, c[:70]], 0), b, c),
    "mix": lambda a, b, c: (a, b * 3 + tf.reduce_sum(a), c[1:]),
    "choose": lambda a, b, c: tf.cond(
        tf.reduce_sum(b) % 2 > 0, lambda: (c, b + 1, c), lambda: (a, b, b)
    ),
    "nest": lambda *xs: tuple(open_loop(2, lambda a, b, c: (b + 1, a, c), xs)),
}


def open_loop(rounds, step, variables):
    shapes = [tf.TensorShape([]), *[tf.TensorShape([None])] * 3]
    body = lambda i, *xs: [i + 1, *step(*xs)]  # noqa: E731
    return tf.while_loop(lambda i, *_: i < rounds, body, [0, *variables], shapes)[1:]


@settings(max_examples=12)
@given(names=st.lists(st.sampled_from(list(STEPS)), min_size=1, max_size=4))
def test_variables_that_share_and_swap_memory(names):
    def step(*variables):
        for name in names:
            variables = STEPS[name](*variables)
        return variables

    def function(x, rounds):
        y = x * 2
        return [*open_loop(rounds, step, (x, y, y[::-1])), y]

    model = tse.compile(trace(function, ([None], "int64"), ([], "int32")))
    for length, rounds in ((100, 5), (3, 0), (700, 4), (0, 2), (100, 1)):
        inputs = integers(0, 9, length), i32(rounds)
        assert_agrees(model, named(*inputs), oracle(function, *inputs))


def test_the_input_projection_leaves_the_loop():
    function = trace(
        lambda x: tf.scan(lambda h, row: tf.tanh(row @ loops.CELL + h @ loops.CELL), x),
        ([None, None, 4], "float32"),
    )
    optimized = pipeline.optimize()(tse.from_tensorflow(function))
    products = [f.script().count("packed_matmul") for f in optimized.functions.values()]
    assert products == [1, 1]
    for x in (normal(5, 3, 4), normal(1, 0, 4)):
        assert_agrees(tse.compile(function), named(x), oracle(function, x))


@pytest.mark.parametrize("library", [keras, tf_keras], ids=["keras3", "keras2"])
def test_masked_stacked_and_bidirectional_layers(tmp_path, library):
    layers, ids = library.layers, library.Input([None], dtype="int32", name="ids")
    x = layers.Embedding(20, 6, mask_zero=True)(ids)
    x = layers.Bidirectional(layers.LSTM(5, return_sequences=True))(x)
    x = layers.GRU(4, return_sequences=True, reset_after=False)(x)
    model = library.Model(ids, {"steps": x, "last": layers.GRU(3, go_backwards=True)(x)})
    model.export(str(tmp_path))
    ours, theirs = tuned(tmp_path), served(tmp_path)
    for shape in ((1, 1), (3, 7), (40, 33)):
        batch = integers(0, 20, *shape, dtype="int32")
        assert_outputs(ours(ids=batch), theirs(ids=batch))
    with pytest.raises(tse.InvalidInputError, match="index 20 is not in"):
        ours(ids=[[20]])
