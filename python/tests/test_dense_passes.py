"""The passes for models with dense ids fire where they should, and change no result or error."""

import numpy as np
import pytest
import tensorflow as tf
import tvm
from cases.table import integers, normal
from harness import assert_agrees, assert_outputs, named, operators_in, oracle, stock, trace

import tvm_sparse_ext as tse
from tvm_sparse_ext.backend import pipeline, targets
from tvm_sparse_ext.tools import inspection

SIZES = [11, 50, 7, 30, 12]
COLUMNS = [*[([None, 1], "int32")] * len(SIZES), ([None, 3], "float32")]


def optimized_operators(function):
    found = operators_in(pipeline.optimize()(tse.from_tensorflow(function)))
    return [name for name in found if name not in ("reshape", "after", "call_pure_packed")]


def described(function):
    return inspection.describe_kernels(tse.from_tensorflow(function), targets.host_target())


def deep_fm(*inputs):
    *ids, dense = inputs
    rows = [tf.gather(normal(n, 4), x, name=f"table{n}") for n, x in zip(SIZES, ids, strict=True)]
    fields = tf.concat(rows, 1)
    pairs = tf.reduce_sum(fields, 1) ** 2 - tf.reduce_sum(fields**2, 1)
    hidden = tf.concat([tf.reshape(tf.concat(rows, 2), [-1, 20]), dense], 1) @ normal(23, 40)
    hidden = tf.nn.relu((hidden + normal(40)) * (normal(40) + 5) + normal(1, 40))
    return (hidden @ normal(40, 4) + pairs) / 100, hidden


def columns(rows):
    return [*(integers(0, n, rows, 1, dtype="int32") for n in SIZES), normal(rows, 3)]


@pytest.fixture(scope="module", params=["tse.compile", "relax.build", "on the VM"])
def deep_fm_model(request):
    mod = tse.from_tensorflow(trace(deep_fm, *COLUMNS))
    if request.param == "tse.compile":
        return tse.compile(mod)
    with tvm.transform.PassContext(disabled_pass=["WholeProgram"] * (request.param == "on the VM")):
        return stock(mod, targets.host_target(), relax_pipeline="tvm_sparse")


@pytest.mark.parametrize("rows", [0, 1, 2, 7, 100, 5001])
def test_any_number_of_rows(deep_fm_model, rows):
    assert_outputs(deep_fm_model(named(*columns(rows))), oracle(deep_fm, *columns(rows)))


@pytest.mark.parametrize("row", [0, 2500, 5000])
def test_a_bad_id_is_named_whichever_thread_meets_it(deep_fm_model, row):
    inputs = columns(5001)
    inputs[1][row], inputs[3][-1] = 50, -1
    with pytest.raises(tse.InvalidInputError, match=r"table50.*index 50 is not in \[0, 50\)"):
        deep_fm_model(named(*inputs))
    assert_outputs(deep_fm_model(named(*columns(9))), oracle(deep_fm, *columns(9)))


def test_batches_that_differ_are_refused(deep_fm_model):
    for place in (0, 3, 5):
        inputs = columns(4)
        inputs[place] = inputs[place][:1]
        with pytest.raises(tse.InvalidInputError, match="must have shape"):
            deep_fm_model(named(*inputs))


def test_a_row_gives_the_same_bits_in_any_batch():
    model, inputs = tse.compile(trace(deep_fm, *COLUMNS)), columns(999)
    whole = model(named(*inputs))["output_0"]
    for part in (slice(0, 1), slice(5, 7), slice(900, 999)):
        assert np.array_equal(model(named(*(x[part] for x in inputs)))["output_0"], whole[part])


def test_lookups_and_normalisation_fuse():
    operators = optimized_operators(trace(deep_fm, *COLUMNS))
    assert not {"gather", "broadcast", "relu"} & set(operators)
    assert [operators.count(x) for x in ("check_sizes", "join_columns", "add")] == [1, 1, 1]
    lines = described(trace(deep_fm, *COLUMNS))
    assert len(lines["fused lookups"]) == len(SIZES) and not lines["not fused"]
    assert [line for line in lines["kernels"][1:] if line[0] != " "] == ["in blocks of rows:"]


def test_an_input_of_one_row_is_broadcast_in_each_block():
    def function(user, items):
        scores = tf.gather(normal(9, 24), user) * tf.gather(normal(30, 24), items)
        return tf.tanh(scores @ normal(24, 64) / 20)

    traced = trace(function, ([None], "int32"), ([None], "int32"))
    assert "in blocks of rows:" in described(traced)["kernels"]
    model, many = tse.compile(traced), integers(0, 9, 3000)
    for pair in [([3], many), (many, [3]), (many, many), ([3], []), ([9], []), ([1, 2], many)]:
        inputs = [np.int32(x) for x in pair]
        assert_agrees(model, named(*inputs), oracle(function, *inputs))


def test_endless_empty_rows_are_not_counted_through():
    def function(ids):
        return tf.nn.relu(tf.gather(normal(9, 8), ids) @ normal(8, 8)) @ normal(8, 8)

    model = tse.compile(trace(function, ([None, None], "int32")))
    assert model(x0=np.empty((2**40, 0), "int32"))["output_0"].shape == (2**40, 0, 8)


def test_inspect_says_where_blocks_end():
    def function(ids):
        hidden = tf.nn.relu(tf.gather(normal(9, 8), ids) @ normal(8, 8)) @ normal(8, 8)
        return hidden - tf.reduce_mean(hidden, 0)

    lines = described(trace(function, ([None], "int32")))
    [copied], [end] = lines["not fused"], lines["where blocks of rows end"]
    assert copied.endswith("its rows are copied out, for packed_matmul")
    assert end == "reduce: it does not treat the rows of the batch independently"


@pytest.mark.parametrize("pool", [tf.reduce_sum, tf.reduce_mean, tf.reduce_max])
def test_masked_pooling_reads_the_table_in_place(pool):
    def function(ids):
        return pool(tf.gather(normal(9, 16), ids) * tf.cast(ids > 0, "float32")[..., None], 1)

    traced, ids = trace(function, ([None, 20], "int32")), integers(0, 9, 300, 20, dtype="int32")
    lines = described(traced)
    assert "read in place" in lines["fused lookups"][0]
    assert not any("[?, 20, 16]" in kernel for kernel in lines["kernels"])
    assert_outputs(tse.compile(traced)(named(ids)), oracle(function, ids))


def test_chains_for_each_feature_become_one():
    def function(x):
        return tf.concat([tf.tanh(x[:, i : i + 1] - i) * (i + 2) for i in [4, 0, 1, 3, 1]], 1)

    traced = trace(function, ([None, 5], "float32"))
    assert optimized_operators(traced) == ["gather", "subtract", "tanh", "elementwise"]
    assert_outputs(tse.compile(traced)(named(normal(70, 5))), oracle(function, normal(70, 5)))


def test_narrow_products_of_one_input_become_one():
    def function(x):
        return [tf.nn.softmax(x @ normal(9, columns)) for columns in (3, 2, 5, 16)]

    traced = trace(function, ([None, 9], "float32"))
    assert optimized_operators(traced).count("packed_matmul") == 2
    assert_outputs(tse.compile(traced)(named(normal(70, 9))), oracle(function, normal(70, 9)))


def test_heads_are_read_in_place():
    def function(x):
        q, k, v = (tf.concat(tf.split(x @ normal(12, 12 + i)[:, :12], 4, 2), 0) for i in range(3))
        weights = tf.nn.softmax(tf.matmul(q, k, transpose_b=True) / 20)
        return tf.concat(tf.split(weights @ v, 4, 0), 2)

    traced = trace(function, ([None, 5, 12], "float32"))
    assert not {"concat", "window", "join_columns"} & set(optimized_operators(traced))
    assert not described(traced)["where blocks of rows end"]
    model = tse.compile(traced)
    for x in (normal(1, 5, 12), normal(301, 5, 12)):
        assert_outputs(model(named(x)), oracle(function, x))


def test_a_scale_that_could_overflow_is_not_folded():
    def function(x):
        return (x @ tf.fill([2, 2], 1e30)) * np.float32([1e30, 0])

    x = np.float32([[1e-30, 0], [1e30, 1]])
    assert_outputs(
        tse.compile(trace(function, ([None, 2], "float32")))(named(x)), oracle(function, x)
    )
