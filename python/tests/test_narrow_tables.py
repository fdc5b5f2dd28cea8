"""Tables that are stored as int8, float16 or bfloat16, by the model or on request."""

import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf
from cases.table import integers, normal
from harness import TARGETS, assert_agrees, assert_close, named, oracle, save, trace, tuned
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from lite_files import interpreted, lite

import tvm_sparse_ext as tse
from tvm_sparse_ext.ir import large_arrays
from tvm_sparse_ext.tools import cli
from tvm_sparse_ext.transform import narrow_tables

ROWS, WIDTH = 300, 20
TABLE, IDS = normal(ROWS, WIDTH), integers(0, ROWS, 200, 3, dtype="int32")
SPEC = ([None, 3], "int32")


def pooled(rows_of, ids):
    """The mean of each row's lookups, the way that a sparse lookup takes it."""
    distinct, places = tf.unique(tf.reshape(ids, [-1]))
    return tf.sparse.segment_mean(rows_of(distinct), places, tf.range(tf.size(ids)) // 3)


def joined(rows_of, ids):
    return tf.concat([*(rows_of(ids[:, i]) for i in range(3)), tf.cast(ids, "float32")], 1)


LOOKUPS = {"gathered": lambda rows_of, ids: rows_of(ids), "pooled": pooled, "joined": joined}


def weight_bytes(model, folder):
    model.save(folder)
    return next(folder.glob("weights-*")).stat().st_size


def decoded(rows):
    scale, zero = np.split(rows[:, -8:].copy().view("<f4"), 2, 1)
    return (rows[:, :-8] - zero) * scale


def with_bad_id(bad):
    return np.int32([[0, 1, 2], [3, bad, 4]])


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("kind", ["float16", "int8"])
@pytest.mark.parametrize("name", LOOKUPS)
def test_on_request(tmp_path, name, kind, target):
    def function(table):
        table = tf.constant(table)
        return lambda ids: LOOKUPS[name](lambda own: tf.gather(table, own), ids)

    model = tuned(trace(function(TABLE), SPEC), target, tables=kind)
    is_half = kind == "float16"
    rounded = np.float32(np.float16(TABLE)) if is_half else decoded(narrow_tables._quantized(TABLE))
    assert 0 < np.abs(rounded - TABLE).max() < (2e-3 if is_half else 2e-2)
    for ids in (IDS, IDS[:1], IDS[:0], with_bad_id(-1), with_bad_id(ROWS)):
        assert_agrees(model, named(ids), oracle(function(rounded), ids))
    if target == "llvm":
        assert weight_bytes(model, tmp_path) < ROWS * (2 * WIDTH if is_half else WIDTH + 8) + 1024


CODES, SCALES = integers(-128, 128, ROWS, WIDTH, dtype="int8"), normal(ROWS, 1) / 100
STORED = {
    "float16": (np.float16(TABLE), lambda rows, _: rows),
    "bfloat16": (TABLE.astype(ml_dtypes.bfloat16), lambda rows, _: rows),
    "int8": (CODES, lambda rows, scales: rows * scales),
    "uint8": (CODES.view("uint8"), lambda rows, _: (rows - 3) * 0.25 + 1),
}


@pytest.mark.parametrize("widens_first", [False, True])
@pytest.mark.parametrize(
    ("name", "stored"),
    [
        *((name, "int8") for name in LOOKUPS),
        *zip([*LOOKUPS], ["float16", "bfloat16", "uint8"], strict=True),
    ],
)
def test_a_table_that_the_model_stores_narrow_stays_so(tmp_path, name, stored, widens_first):
    array, decode = STORED[stored]

    def function(ids):
        table, scales = tf.constant(array), tf.constant(SCALES)

        def rows_of(own):
            if widens_first:
                return tf.gather(decode(tf.cast(table, "float32"), scales), own)
            return decode(tf.cast(tf.gather(table, own), "float32"), tf.gather(scales, own))

        return LOOKUPS[name](rows_of, ids)

    model = tuned(trace(function, SPEC))
    for ids in (IDS, IDS[:0], with_bad_id(ROWS)):
        assert_agrees(model, named(ids), oracle(function, ids))
    assert weight_bytes(model, tmp_path) < array.nbytes + 8 * ROWS + 1024


@pytest.mark.parametrize("is_half", [False, True])
def test_the_table_of_a_tflite_file_stays_narrow(tmp_path, is_half):
    spec = tf.lite.TargetSpec(supported_types=[tf.float16] if is_half else [])
    settings = {"optimizations": [tf.lite.Optimize.DEFAULT], "target_spec": spec}
    file = lite(lambda ids: tf.gather(TABLE, ids) + 1, ([200, 3], "int32"), **settings)
    model = tse.compile(file)
    [ours], [theirs] = model(x0=IDS).values(), interpreted(file, {"x0": IDS}).values()
    assert_close(ours, theirs)
    assert weight_bytes(model, tmp_path) < TABLE.nbytes * (0.55 if is_half else 0.4)


@pytest.mark.parametrize("odd", [np.nan, np.inf, 1e38, "tied"])
@pytest.mark.parametrize("kind", ["float16", "int8"])
def test_a_table_that_cannot_be_narrowed_is_kept(kind, odd):
    array = TABLE.copy()
    array[1, 1] = 0 if odd == "tied" else odd

    def function(ids):
        table = tf.constant(array)
        return [tf.gather(table, ids), table][: 1 + (odd == "tied")]

    model = tse.compile(trace(function, SPEC), tables=kind)
    assert_agrees(model, named(with_bad_id(1)), oracle(function, with_bad_id(1)))


@given(arrays("float32", (3, 9), elements=st.floats(-(2.0**125), 2.0**125, width=32)))
def test_a_code_is_within_half_a_step(rows):
    steps = np.maximum(np.ptp(rows, axis=1), np.abs(rows).max(1) / 1000)[:, None] / 255
    assert np.all(np.abs(decoded(narrow_tables._quantized(rows)) - rows) <= 0.54 * steps + 1e-36)


def test_an_unknown_kind_is_refused():
    with pytest.raises(tse.InvalidModelError, match="float16 or int8, not 'int4'"):
        tse.compile("nowhere", tables="int4")


@pytest.fixture
def saved(tmp_path):
    variables = {f"other{i}": tf.Variable(normal(i + 1)) for i in range(40)}
    table = tf.Variable(TABLE)
    spec = tf.TensorSpec(*SPEC, "ids")
    return save(
        tmp_path / "saved", lambda ids: tf.gather(table, ids), spec, table=table, **variables
    )


def test_verify_reports_what_narrow_tables_cost(saved, tmp_path, capsys):
    np.savez(tmp_path / "inputs.npz", ids=IDS)
    assert (
        cli.main(["verify", str(saved), "--inputs", f"{tmp_path}/inputs.npz", "--tables", "int8"])
        == 0
    )
    exact, narrow = capsys.readouterr().out.splitlines()
    error = np.abs(decoded(narrow_tables._quantized(TABLE)) - TABLE)[IDS].max()
    assert "matches" in exact and f"with int8 tables: largest error {error:.2g}, mean" in narrow


def test_a_table_larger_than_memory_is_read_in_chunks(saved, monkeypatch):
    from tensorflow.python.training.py_checkpoint_reader import CheckpointReader

    monkeypatch.setattr(large_arrays, "memory_bytes", lambda: 4096)
    monkeypatch.setattr(large_arrays, "CHUNK_BYTES", 1000)
    monkeypatch.setattr(CheckpointReader, "get_tensor", None)
    assert_close(tse.compile(saved)(ids=IDS)["output_0"], TABLE[IDS])
    expected = decoded(narrow_tables._quantized(TABLE))[IDS]
    assert_close(tse.compile(saved, tables="int8")(ids=IDS)["output_0"], expected)
    [data] = saved.glob("variables/*.data-*")
    whole = data.read_bytes()
    data.write_bytes(whole.replace(TABLE[7].tobytes(), TABLE[8].tobytes()))
    with pytest.raises(tse.InvalidModelError, match="checksum"):
        tse.compile(saved)
    data.write_bytes(whole[:5000])
    with pytest.raises(tse.InvalidModelError, match="cut off"):
        tse.compile(saved)
