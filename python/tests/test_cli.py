"""The tvm-sparse command."""

import io
import json
import os
import pty
import shutil
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf
from harness import assert_close, save, trace

import tvm_sparse_ext as tse
from tvm_sparse_ext.runtime.inputs.files import read_inputs
from tvm_sparse_ext.tools.cli import main

COMMAND = [sys.executable, "-m", "tvm_sparse_ext"]


@pytest.fixture(scope="module")
def files(exported, tmp_path_factory):
    model, workload = exported("safe_mean")
    folder = tmp_path_factory.mktemp("cli")
    np.savez(folder / "inputs.npz", **workload.inputs(4))
    assert main(["compile", str(model), "-o", str(folder / "model.tvm")]) == 0
    return str(model), str(folder / "model.tvm"), str(folder / "inputs.npz")


def test_inspect(files, capfd):
    assert main(["inspect", files[0]]) == 0
    text = capfd.readouterr().out
    for part in (
        "'ids_1': int64[?]",
        "'ids': sparse",
        "'y': float32[?, 16]",
        "mean over float32[10000, 16]",
        "embedding_bags",
    ):
        assert part in text
    assert main(["inspect", files[1]]) == 0 and "llvm" in capfd.readouterr().out


def test_run_prints_json_or_writes_npz(files, capfd, tmp_path):
    assert main(["run", files[1], "--inputs", files[2]]) == 0
    printed = np.float32(json.loads(capfd.readouterr().out)["outputs"]["y"])
    assert main(["run", files[1], "--inputs", files[2], "-o", str(tmp_path / "out.npz")]) == 0
    assert printed.shape == (4, 16)
    assert_close(np.load(tmp_path / "out.npz")["y"], printed)
    assert main(["run", files[1], "--inputs", files[2], "-o", files[2]]) == 1


def test_run_never_writes_into_a_compiled_model(files, capfd, tmp_path):
    folder = shutil.copytree(files[1], tmp_path / "model.tvm")
    before = {path: path.read_bytes() for path in folder.iterdir()}
    (tmp_path / "link.npz").symlink_to(folder / "manifest.json")
    for path in (*before, folder / "out.npz", tmp_path / "link.npz"):
        assert main(["run", str(folder), "--inputs", files[2], "-o", str(path)]) == 1
        assert "inside the compiled model" in capfd.readouterr().err
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_a_request_may_name_the_signature_that_was_compiled(tmp_path, capfd):
    spec = tf.TensorSpec([None], name="x")
    signatures = {"serving_default": tf.negative, "other": tf.square}
    traced = {
        k: tf.function(lambda x, f=f: f(x)).get_concrete_function(spec)
        for k, f in signatures.items()
    }
    tf.saved_model.save(tf.Module(), str(tmp_path / "model"), traced)
    tse.compile(tmp_path / "model", signature="other").save(tmp_path / "model.tvm")
    files = None, str(tmp_path / "model.tvm")
    for name, status in (("other", 0), ("", 0), ("serving_default", 1)):
        request = {"signature_name": name, "instances": [3]}
        found, (out, _) = run_json(files, tmp_path, capfd, request)
        assert (found, "9.0" in out) == (status, not status)


@pytest.fixture(scope="module")
def echo():
    return tse.compile(trace(tf.identity, ([None], "string")))


@pytest.mark.parametrize("name", ["part-0", "data.tfrecord"])
@pytest.mark.parametrize("compression", ["", "GZIP", "ZLIB"])
def test_records_in_each_compression(echo, tmp_path, compression, name):
    zipped, path = io.BytesIO(), tmp_path / name
    np.savez(zipped, a=[1])
    with tf.io.TFRecordWriter(str(path), compression) as writer:
        writer.write(zipped.getvalue())
    shard = path.read_bytes()
    path.write_bytes(shard * 2)
    assert read_inputs(path, echo)[1] == {"x0": [zipped.getvalue()] * 2}
    path.write_bytes(shard[:-3])
    with pytest.raises(tse.InvalidInputError, match="^[^:]* is damaged or cut off"):
        read_inputs(path, echo)


def test_verify_and_bench(files, capfd, exported):
    assert main(["verify", files[0], "--inputs", files[2]]) == 0
    assert "'y' matches TensorFlow" in capfd.readouterr().out
    assert (
        main(["verify", files[0], "--inputs", files[2], "--reference", str(exported("sharded")[0])])
        == 1
    )
    assert "'y' DIFFERS from TensorFlow" in capfd.readouterr().out
    assert main(["bench", files[0], "--inputs", files[2]]) == 0
    text = capfd.readouterr().out
    assert "speed-up" in text and "µs  embedding_bags" in text


def run_json(files, tmp_path, capfd, content):
    (tmp_path / "in.json").write_bytes(
        content if isinstance(content, bytes) else json.dumps(content).encode()
    )
    status = main(["run", files[1], "--inputs", str(tmp_path / "in.json")])
    return status, capfd.readouterr()


@pytest.mark.parametrize(
    "content",
    [
        {"instances": [{"ids": [3, 4]}, {"ids": []}]},
        {"instances": [[3, 4], []], "signature_name": "serving_default"},
        {"inputs": [[3.0, 4.0], []]},
        {"inputs": {"ids": [[0, 0], [0, 1]], "ids_1": [3, 4], "ids_2": [2, 2]}},
        {"ids": {"indices": [[0, 0], [0, 1]], "values": [3, 4], "dense_shape": [2, 2]}},
        '{\r\n"inputs": [[3, 4], []]\r\n}\r\n'.encode("utf-8-sig"),
        '{"inputs": [[3, 4], []]}'.encode("utf-16"),
    ],
    ids=range(7),
)
def test_json_as_people_save_it(files, tmp_path, capfd, content):
    clean = run_json(files, tmp_path, capfd, {"inputs": {"ids": [[3, 4], []]}})
    assert clean[0] == 0 and run_json(files, tmp_path, capfd, content) == clean


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "not valid JSON"),
        (b'{"ids": [[1]], "ids": [[2]]}', "'ids' appears twice"),
        ({"instances": [{"ids": [1]}, {"other": [1]}]}, "instance 1"),
        ({"inputs": [[10000]]}, "index 10000 is not in"),
        ({"id": [[1]]}, "'id' is unknown"),
        (3, "must be an object"),
        (b'{"inputs": [[9007199254740993.0]]}', "may have rounded it"),
        ({"instances": [[1]], "signature_name": "other"}, "for the signature 'other'"),
    ],
)
def test_bad_input_files(files, tmp_path, capfd, content, message):
    status, (out, err) = run_json(files, tmp_path, capfd, content)
    assert (status, out) == (1, "") and message in err and err.count("\n") == 1


def test_an_error_is_one_message_and_no_traceback(tmp_path):
    (tmp_path / "model.pb").write_bytes(b"\xff\xff")
    result = subprocess.run(
        [*COMMAND, "compile", "model.pb", "-o", "out"], cwd=tmp_path, capture_output=True, text=True
    )
    assert result.returncode == 1 and result.stderr.startswith("tvm-sparse: model.pb is cut off")
    assert result.stderr.count("\n") == 1 and not (tmp_path / "out").exists()


def test_a_terminal_shows_progress(files, tmp_path):
    terminal, stream = pty.openpty()
    command = [*COMMAND, "compile", files[0], "-o", tmp_path / "out"]
    with subprocess.Popen(command, stderr=stream, env={**os.environ, "TERM": "xterm"}) as process:
        os.close(stream)
        shown = b""
        try:
            while chunk := os.read(terminal, 4096):
                shown += chunk
        except OSError:  # the command has ended
            os.close(terminal)
    assert process.returncode == 0 and b"importing" in shown and b"generating code" in shown


def test_dumping_each_phase(tmp_path):
    folder = save(tmp_path / "saved", lambda x: {"y": tf.exp(x)}, tf.TensorSpec([None]))
    command = ["compile", str(folder), "-o", str(tmp_path / "model.tvm"), "--dump"]
    assert main([*command, str(tmp_path / "phases")]) == 0
    texts = {path.stem: path.read_text() for path in (tmp_path / "phases").iterdir()}
    assert texts.keys() == {"imported", "optimized", "kernels", "program"}
    assert "R.call_tir" in texts["kernels"] and "R.call_tir" not in texts["imported"]
    assert main([*command, str(tmp_path / "model.tvm/phases")]) == 1
