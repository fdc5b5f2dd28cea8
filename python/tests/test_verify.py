"""`verify` and `bench`: artefacts, invented inputs, and finding where a score goes wrong."""

import dataclasses
import json
import re

import numpy as np
import pytest
import tensorflow as tf
from harness import save, to_tflite
from signature_model import IDS, save_two_heads

import tvm_sparse_ext as tse
from tvm_sparse_ext.frontend.convert import CONVERTERS
from tvm_sparse_ext.tools.cli import main
from tvm_sparse_ext.tools.verify.invention import invent_inputs
from tvm_sparse_ext.tools.verify.original import Original


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return save_two_heads(tmp_path_factory.mktemp("source"))


@pytest.fixture(scope="module")
def retrained(tmp_path_factory):
    return save_two_heads(tmp_path_factory.mktemp("retrained"), bias=0.5)


@pytest.fixture(scope="module")
def saved(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    tse.compile(source, signature="all").save(folder)
    return folder


@pytest.fixture
def command(capfd):
    def run(*arguments):
        status = main(list(map(str, arguments)))
        return status, "".join(capfd.readouterr())

    return run


@pytest.fixture
def wrong_tanh(monkeypatch):
    """A converter with a fault."""
    right = CONVERTERS["Tanh"]

    def wrong(c, x):
        return right.function(c, right.function(c, x))

    monkeypatch.setitem(CONVERTERS, "Tanh", dataclasses.replace(right, function=wrong))


def test_an_artefact_is_checked_in_each_signature(command, saved, source):
    status, text = command("verify", saved, "--reference", source)
    assert status == 0 and text.count("'score' matches TensorFlow") == 2
    assert "signature 'cvr'" in text and "invented" in text and "fingerprint" not in text
    status, text = command("bench", saved, "--reference", source, "--signature", "cvr")
    assert status == 0 and text.count("speed-up") == 1
    assert "--reference" in command("verify", saved)[1]
    assert "cannot change" in command("verify", saved, "--reference", source, "--tables=int8")[1]


def test_an_artefact_of_other_weights(command, saved, source, retrained, tmp_path):
    (request := tmp_path / "in.json").write_text(json.dumps({"instances": IDS}))
    status, text = command("verify", saved, "--reference", retrained, "--inputs", request)
    assert status == 1 and "compiled from other files" in text
    assert "first part at BiasAdd node 'biased', which reads other weights" in text
    ours, theirs = (tse.compile(x)(ids=IDS)["score"] for x in (source, retrained))
    row = np.abs(ours - theirs).argmax()
    assert f"worst row is {row}, with {ours[row]!s} where" in text and f"'ids': {IDS[row]}" in text


def test_two_sources_part_where_their_weights_do(command, source, retrained):
    status, text = command("verify", source, "--reference", retrained)
    assert status == 1 and "first part at BiasAdd node 'biased'" in text


@pytest.mark.parametrize("form", ["saved model", "artefact", "tflite"])
def test_a_faulty_converter_is_found(command, source, wrong_tanh, tmp_path, form):
    arguments = [source]
    if form == "artefact":
        tse.compile(source).save(tmp_path)
        arguments = [tmp_path, "--reference", source]
    elif form == "tflite":
        (tmp_path / "model.tflite").write_bytes(to_tflite(source))
        arguments = [tmp_path / "model.tflite"]
    status, text = command("verify", *arguments)
    assert status == 1 and re.search("first part at Tanh node '[^']*squashed", text), text


def test_an_artefact_with_a_fault_that_has_been_mended(
    command, source, tmp_path, monkeypatch, wrong_tanh
):
    tse.compile(source).save(tmp_path)
    monkeypatch.undo()
    status, text = command("verify", tmp_path, "--reference", source)
    assert status == 1 and "Compile it again" in text


def test_a_fault_inside_a_loop_is_narrowed_to_that(command, wrong_tanh, tmp_path):
    def serve(x):
        return {"y": tf.exp(tf.map_fn(tf.tanh, tf.sin(x), name="rows"))}

    status, text = command("verify", save(tmp_path, serve, tf.TensorSpec([None, 2])))
    verdict = text.splitlines()[-1]
    assert status == 1 and "While node 'rows/while'" in verdict and "Exp node" not in verdict


def test_narrow_tables_of_an_artefact(command, source, retrained, tmp_path):
    tse.compile(source, tables="int8").save(tmp_path)
    status, text = command("verify", tmp_path, "--reference", source)
    assert status == 0 and "'score' with int8 tables: largest error" in text
    status, text = command("verify", tmp_path, "--reference", retrained)
    assert status == 1 and "'biased'" in text


def test_tensors_inside_functions(command, source, wrong_tanh, tmp_path):
    assert command("verify", source, "--output-tensor", "biased")[0] == 0
    assert command("verify", source, "--output-tensor", "squashed")[0] == 1
    cut = "--input-tensor", "pooled", "--output-tensor", "biased"
    assert command("verify", source, *cut)[0] == 0
    assert command("compile", source, *cut, "-o", tmp_path)[0] == 0
    status, text = command("verify", tmp_path, "--reference", source)
    assert status == 0 and "'biased' matches" in text


def test_a_name_in_several_functions_is_given_in_full(command, tmp_path):
    inner = tf.function(lambda x: tf.exp(x, name="grown"))
    folder = save(tmp_path, lambda x: {"y": inner(inner(x))}, tf.TensorSpec([None]))
    status, text = command("verify", folder, "--output-tensor", "grown")
    names = re.findall(r"'(\S+/grown)'", text)
    assert status == 1 and len(names) == 2
    assert command("verify", folder, *(f"--output-tensor={name}" for name in names))[0] == 0


def invented(folder):
    return invent_inputs(tse.compile(folder), Original(folder).graph()[0])


def test_invented_ids_reach_into_each_table(tmp_path):
    small, large = tf.Variable(tf.ones([5, 4])), tf.Variable(tf.ones([5000, 4]))
    words = [b"north", b"south"]
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(words, [1, 2]), 0)

    def serve(a, b, word):
        return {"y": tf.gather(small, a) + tf.gather(large, b) + tf.gather(small, table[word])}

    specs = [tf.TensorSpec([None], dtype) for dtype in ("int32", "int64", "string")]
    inputs = invented(save(tmp_path, serve, *specs, small=small, large=large, table=table))
    assert 2 <= inputs["a"].max() < 5 and 1000 < inputs["b"].max() < 5000
    assert set(inputs["word"]) > set(words)


def test_invented_records_have_the_features(command, tmp_path):
    table = tf.Variable(tf.random.normal([100, 4]))
    features = {"ids": tf.io.VarLenFeature(tf.int64), "age": tf.io.FixedLenFeature([4], tf.float32)}

    def serve(records):
        parsed = tf.io.parse_example(records, features)
        return {"y": tf.nn.safe_embedding_lookup_sparse(table, parsed["ids"]) + parsed["age"]}

    folder = save(tmp_path, serve, tf.TensorSpec([None], tf.string), table=table)
    assert (
        tf.io.parse_example(invented(folder)["records"], features)["ids"].values.numpy().max() > 30
    )
    assert command("verify", folder)[0] == 0


def test_inputs_that_cannot_be_invented(command, tmp_path):
    def serve(x):
        with tf.control_dependencies([tf.debugging.assert_equal(x, 12345.0)]):
            return {"y": x + 1}

    status, text = command("verify", save(tmp_path, serve, tf.TensorSpec([None])))
    assert status == 1 and "cannot invent inputs that the model takes, so give --inputs" in text
