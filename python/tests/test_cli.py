"""The tvm-sparse command."""

import json
import os
import pty
import subprocess
import sys

import numpy as np
import pytest
from harness import assert_close

from tvm_sparse_ext.cli import main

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
