"""Feature columns: string inputs, vocabularies, the Example parser, and one-hot fusion."""

import functools
import gzip
import json
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest
import tensorflow as tf
from cases.strings import RECORDS, WORDS, parse, text
from cases.table import changed, normal
from google.protobuf.message import DecodeError
from harness import assert_agrees, assert_outputs, named, operators_in, oracle, trace
from hypothesis import given, settings
from hypothesis import strategies as st

import tvm_sparse_ext as tse
from tvm_sparse_ext.backend import pipeline, targets
from tvm_sparse_ext.runtime.inputs.records import read_records
from tvm_sparse_ext.tools import cli
from tvm_sparse_ext.tools.reference import reference_model

v1 = tf.compat.v1
STRINGS = ([None], "string")


@functools.cache
def echo():
    return tse.compile(trace(lambda x: x[::-1], STRINGS))


@given(st.lists(st.one_of(st.binary(), st.text())))
def test_any_strings_survive(items):
    expected = [x if isinstance(x, bytes) else x.encode() for x in reversed(items)]
    assert echo()(x0=items)["output_0"].tolist() == expected


@pytest.mark.parametrize(
    "form",
    [
        tuple,
        np.array,
        lambda x: np.char.encode(x),
        lambda x: np.array(x, np.dtypes.StringDType()),
        tf.constant,
        pa.array,
        lambda x: pa.array(["cut", *x, "off"], pa.large_string())[1:-1],
        lambda x: pa.chunked_array([x[:1], x[1:]]),
    ],
)
def test_strings_in_any_form(form):
    assert echo()(x0=form(["a", "", "é"]))["output_0"].tolist() == ["é".encode(), b"", b"a"]


@pytest.mark.parametrize("value", [[1], ["a", None], [["a"]], ["\ud800"], pa.array(["a", None])])
def test_other_things_are_refused_by_name(value):
    with pytest.raises(tse.InvalidInputError, match="'x0'"):
        echo()(x0=value)


def test_the_command_takes_and_gives_text_and_base64(tmp_path, capfd):
    echo().save(tmp_path / "model")
    (tmp_path / "in.json").write_text('{"instances": ["é", {"b64": "/wA="}]}', "utf-8")
    assert cli.main(["run", str(tmp_path / "model"), "--inputs", str(tmp_path / "in.json")]) == 0
    assert json.loads(capfd.readouterr().out) == {"outputs": {"output_0": [{"b64": "/wA="}, "é"]}}


def test_record_files(tmp_path):
    with tf.io.TFRecordWriter(str(tmp_path / "part-0")) as writer:
        for word in WORDS:
            writer.write(word)
    data = (tmp_path / "part-0").read_bytes()
    (tmp_path / "zipped").write_bytes(gzip.compress(data))
    assert read_records(tmp_path / "part-0") == read_records(tmp_path / "zipped") == list(WORDS)
    for damaged in (data[:-1], data.replace(b"longer", b"Longer")):
        (tmp_path / "damaged").write_bytes(damaged)
        with pytest.raises(tse.InvalidInputError, match="record 5 of"):
            read_records(tmp_path / "damaged")


def save_with_vocabulary(folder, content, **columns):
    (folder / "words.txt").write_bytes(content)
    options = {"key_index": -2, "value_index": -1, **columns}
    root = tf.Module()
    root.table = tf.lookup.StaticHashTable(
        tf.lookup.TextFileInitializer(
            str(folder / "words.txt"), key_dtype=tf.string, value_dtype=tf.int64, **options
        ),
        -1,
    )
    serve = tf.function(lambda x: {"y": root.table[x]}, [tf.TensorSpec([None], tf.string)])
    tf.saved_model.save(root, str(folder / "model"), serve)
    (folder / "words.txt").unlink()
    return folder / "model"


@pytest.mark.parametrize(
    ("content", "columns"),
    [
        (b"\xef\xbb\xbfa\r\nb c\r\n\xff\r\nlast", {}),
        (b"7,a\n-3,last\n7,a\n", {"key_index": 1, "value_index": 0, "delimiter": ","}),
        (b"a\nb c\nlast\n", {"vocab_size": 2, "value_index_offset": 5}),
    ],
)
def test_a_vocabulary_file_is_read_as_tensorflow_reads_it(tmp_path, content, columns):
    folder = save_with_vocabulary(tmp_path, content, **columns)
    model, inputs = (
        tse.compile(folder),
        {"x": text(b"a", b"\xef\xbb\xbfa", b"b c", b"\xff", b"last")},
    )
    assert_outputs(model(inputs), reference_model(folder, model.signature)(inputs))


def test_tables_with_one_node_name_stay_apart():
    with tf.Graph().as_default() as graph:
        x, found = v1.placeholder(tf.int64, [None], "x"), []
        for name, value in (("a", 1), ("b", 20)):

            def lookup(x, name=name):
                handle = tf.raw_ops.HashTableV2(
                    key_dtype=tf.int64, value_dtype=tf.int64, shared_name=name
                )
                return tf.raw_ops.LookupTableFindV2(
                    table_handle=handle, keys=x, default_value=np.int64(0)
                )

            handle = tf.raw_ops.HashTableV2(
                key_dtype=tf.int64, value_dtype=tf.int64, shared_name=name
            )
            tf.raw_ops.InitializeTableV2(
                table_handle=handle, keys=np.int64([7]), values=np.int64([value])
            )
            found.append(tf.function(lookup, autograph=False)(x))
        tf.add(*found, name="y")
    assert tse.compile(graph.as_graph_def())(x=[7, 8])["y"].tolist() == [21, 0]


def test_bad_assets(tmp_path):
    folder = save_with_vocabulary(tmp_path, b"a\nb\n")
    asset = folder / "assets" / "words.txt"
    for content, message in [(b"a\n\nb\n", "line 2 of"), (b"a\na\n", "two values")]:
        asset.write_bytes(content)
        with pytest.raises(tse.InvalidModelError, match=message):
            tse.from_tensorflow(folder)
    asset.rename(tmp_path / "s.txt")
    with pytest.raises(tse.InvalidModelError, match="'words.txt' is missing"):
        tse.from_tensorflow(folder)
    asset.symlink_to(tmp_path / "s.txt")
    with pytest.raises(tse.InvalidModelError, match="outside the model's folder"):
        tse.from_tensorflow(folder)
    graph = folder / "saved_model.pb"
    graph.write_bytes(graph.read_bytes().replace(b"words.txt", b"../../s.t"))
    with pytest.raises(tse.InvalidModelError, match="outside the model's folder"):
        tse.from_tensorflow(folder)


def test_a_first_version_table_in_a_graph_def():
    with tf.Graph().as_default() as graph:
        x = v1.placeholder(tf.string, [None], "x")
        handle = tf.raw_ops.HashTable(key_dtype=tf.string, value_dtype=tf.int64)
        values = tf.cast(tf.range(tf.size(WORDS)), tf.int64)
        tf.raw_ops.InitializeTable(table_handle=handle, keys=WORDS, values=values)
        found = tf.raw_ops.LookupTableFind(table_handle=handle, keys=x, default_value=np.int64(-1))
        tf.add(found, tf.raw_ops.LookupTableSize(table_handle=handle), name="y")
    model, inputs = tse.compile(graph.as_graph_def()), {"x": text(b"a\0", b"new")}
    assert_outputs(model(inputs), reference_model(graph.as_graph_def(), model.signature)(inputs))


def test_a_table_that_changes_is_refused_by_name(tmp_path):
    root = tf.Module()
    root.table = tf.lookup.experimental.MutableHashTable(tf.string, tf.int64, -1)

    def serve(x):
        root.table.insert(x, tf.ones_like(x, tf.int64))
        return root.table.lookup(x)

    tf.saved_model.save(root, str(tmp_path), tf.function(serve, [tf.TensorSpec([None], tf.string)]))
    with pytest.raises(tse.UnsupportedOpError, match="LookupTableInsertV2"):
        tse.from_tensorflow(tmp_path)


@functools.cache
def parser():
    function = trace(parse, STRINGS)
    return tse.compile(function), function


def field(tag, *parts):
    content = b"".join(parts)
    return bytes([tag, len(content)]) + content


def entry(name, kind, values):
    return field(0x0A, field(0x12, field(kind, values)), field(0x0A, name))


UNPACKED = b"\x10\x96\x01" + field(0x1A, b"unknown") + field(
    0x0A,
    entry(b"label", 0x1A, b"\x08\x03"),
    entry(b"ids", 0x1A, b"\x08\x01\x08\xff\x01"),
    entry(b"pair", 0x12, b"\x0d\0\0\x80\x3f\x0d\0\0\0\x40"),
) + b"\x1d1234\x2112345678"  # fmt: skip


def test_unpacked_lists_and_unknown_fields():
    model, function = parser()
    assert_outputs(model(x0=[UNPACKED]), oracle(function, text(UNPACKED)))


def test_errors_give_the_position_and_the_feature():
    model, _ = parser()
    with pytest.raises(tse.InvalidInputError, match="record 2 is malformed or cut off"):
        model(x0=changed(RECORDS, 2, RECORDS[0][:-3]))
    with pytest.raises(tse.InvalidInputError, match="record 1 .* 1 int64 .* 'label'"):
        model(x0=changed(RECORDS, 1, b""))


@settings(max_examples=3000)
@given(
    record=st.sampled_from([*RECORDS, UNPACKED]),
    edits=st.lists(
        st.tuples(
            st.integers(0, 120),
            st.sampled_from([1, 1, 1, 0, 2, 99]),
            st.binary(min_size=1, max_size=1)
            | st.sampled_from([b"", b"\x0a", b"\x12", b"\x1a", b"\x08"]),
        ),
        min_size=1,
        max_size=3,
    ),
)
def test_damaged_records(record, edits):
    for place, length, new in edits:
        place %= len(record) + 1
        record = record[:place] + new + record[place + length :]
    (model, function), records = parser(), text(RECORDS[0], record)
    try:
        expected = oracle(function, records)
    except UnicodeDecodeError:  # TensorFlow's error quotes the record
        expected = None
    try:
        actual = model(x0=records)
    except tse.InvalidInputError:
        if expected is not None:  # TensorFlow's parser overlooks some lengths that overrun
            with pytest.raises(DecodeError):
                tf.train.Example.FromString(record)
    else:
        assert expected is not None
        assert_outputs(actual, expected)


@pytest.mark.parametrize("finite", [True, False])
def test_a_one_hot_before_a_matmul_is_a_lookup(finite):
    weights = normal(3 + 500 + 100, 8) if finite else changed(normal(603, 8), (9, 0), np.inf)

    def function(x, ids, bucket):
        indicator = tf.reduce_sum(tf.one_hot(ids, 500), -2)
        bucketized = tf.reshape(tf.one_hot(bucket, 100), [tf.shape(bucket)[0], 100])
        return tf.concat([x, tf.concat([indicator, bucketized], 1)], 1) @ weights

    mod = tse.from_tensorflow(
        trace(function, ([None, 3], "float32"), ([None, None], "int64"), ([None, 1], "int32"))
    )
    with targets.host_target():
        assert ("one_hot" in operators_in(pipeline.optimize()(mod))) != finite
    model = tse.compile(mod)
    for ids in (np.int64([[6, 6, -1], [499, 500, 0]]), np.zeros((2, 0), "int64")):
        inputs = named(normal(2, 3), ids, np.int32([[99], [-1]]))
        assert_agrees(model, inputs, oracle(function, *inputs.values()))


def test_the_taxi_model_in_a_process_without_tensorflow(model_dir, tmp_path):
    folder = model_dir / "tfx-taxi-widedeep"
    model, records = tse.compile(folder), folder / "eval.tfrecord.gz"
    model.save(tmp_path / "taxi")
    program = "import sys; sys.modules['tensorflow'] = None; import tvm_sparse_ext.__main__"
    command = ["run", tmp_path / "taxi", "--inputs", records, "-o", tmp_path / "out.npz"]
    subprocess.run([sys.executable, "-c", program, *command], check=True)
    inputs = {"inputs": text(*read_records(records))}
    with np.load(tmp_path / "out.npz") as saved:
        outputs = {"scores": saved["scores"], "classes": saved["classes"].astype(object)}
    assert len(outputs["scores"]) == 424
    assert_outputs(outputs, reference_model(folder, model.signature)(inputs))
