"""A retrained model gives the same library, which is not generated again."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf
from harness import assert_outputs, relax_module, save, served, trace
from tvm import relax

import tvm_sparse_ext as tse
from tvm_sparse_ext.backend import cache, codegen, linker

INPUTS = {"ids": np.int64([[1, 2], [0, 4]]), "x": np.float32([[1, -2, 3], [0, 1, 0]])}


def trained(folder, seed):
    rng = np.random.default_rng(seed)
    shapes = {"table": [5000, 4], "small": [5, 3], "kernel": [7, 8], "bias": [8], "last": [8, 1]}
    shapes |= {"one": [1], "scale": [], "gate": []}
    w = {
        name: tf.Variable(rng.normal(size=shape).astype("float32"))
        for name, shape in shapes.items()
    }

    def serve(ids, x):
        pooled = [tf.reduce_mean(tf.gather(w[name], ids), 1) for name in ("table", "small")]
        hidden = tf.nn.relu(tf.concat([pooled[0], pooled[1] * x], 1) @ w["kernel"] + w["bias"])
        logit = (hidden @ w["last"] + w["one"]) * w["scale"]
        gated = lambda: tf.gather(logit, ids[:, 0]) * w["gate"]  # noqa: E731
        return {"y": tf.cond(x[0, 0] > 0, gated, lambda: logit)}

    specs = tf.TensorSpec([None, 2], tf.int64, "ids"), tf.TensorSpec([None, 3], name="x")
    return save(folder, serve, *specs, **w)


@pytest.fixture
def generated(monkeypatch, tmp_path):
    """What has been compiled or linked, starting from an empty cache."""
    tse.compile(trace(tf.negative, ([], "int32")))  # the runtime library is once for a process
    monkeypatch.setenv(cache.FOLDER_VARIABLE, str(tmp_path / "cache"))
    calls = []
    for module, name in ((codegen, "object_code"), (linker, "link")):

        def counted(*arguments, name=name, function=getattr(module, name)):  # noqa: B008
            calls.append(name)
            return function(*arguments)

        monkeypatch.setattr(module, name, counted)
    return calls


def test_a_retrained_model_reuses_its_library(tmp_path, generated):
    first = tse.compile(trained(tmp_path / "first", 1))
    assert "link" in generated
    generated.clear()
    second = tse.compile(trained(tmp_path / "second", 2))
    assert not generated and second._artefact.library == first._artefact.library
    assert_outputs(second(INPUTS), served(tmp_path / "second")(**INPUTS))
    assert_outputs(first(INPUTS), served(tmp_path / "first")(**INPUTS))


def test_another_process_without_a_cache_writes_the_same_bytes(tmp_path):
    tse.compile(trained(tmp_path / "first", 1)).save(tmp_path / "first.tvm")
    command = [sys.executable, "-m", "tvm_sparse_ext", "compile", trained(tmp_path / "second", 2)]
    environment = {**os.environ, cache.FOLDER_VARIABLE: ""}
    subprocess.run([*command, "-o", tmp_path / "second.tvm"], check=True, env=environment)
    for pattern in ("library-*", "runtime-*"):
        [first, second] = [path.read_bytes() for path in tmp_path.glob(f"*.tvm/{pattern}")]
        assert first == second


def negated():
    return tse.compile(trace(tf.negative, ([None], "int32")))(x0=[3])["output_0"].tolist()


def test_a_damaged_entry_is_generated_again(tmp_path, generated):
    assert negated() == [-3]
    for path in (tmp_path / "cache").iterdir():
        path.write_bytes(path.read_bytes()[:-1] + b"?")
    generated.clear()
    assert negated() == [-3] and "object_code" in generated


def test_a_folder_that_others_can_write_or_that_cannot_be_made_is_not_used(
    tmp_path, generated, monkeypatch
):
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache").chmod(0o777)
    assert negated() == [-3] and not list((tmp_path / "cache").iterdir())
    (tmp_path / "file").touch()
    monkeypatch.setenv(cache.FOLDER_VARIABLE, str(tmp_path / "file/cache"))
    assert negated() == [-3]


def test_the_oldest_entries_go_and_nothing_else_does(tmp_path, monkeypatch):
    monkeypatch.setenv(cache.FOLDER_VARIABLE, str(tmp_path))
    monkeypatch.setattr(cache, "MOST_BYTES", 2500)
    (tmp_path / "notes.code").write_bytes(bytes(5000))
    for name in "abc":
        cache.cached([name], lambda: bytes(1000))
    for path in tmp_path.iterdir():
        os.utime(path, (0, 0))
    for name in "ac":
        cache.cached([name], pytest.fail)
    cache.trim()
    assert [len(cache.cached([name], bytes)) for name in "abc"] == [1000, 0, 1000]
    assert (tmp_path / "notes.code").exists()


def test_compiling_on_several_threads():
    def chain(bb, x):
        for _ in range(40):  # TOPI tags a negation by a global, which a cast must not find set
            x = bb.emit(
                relax.op.negative(relax.op.astype(relax.op.astype(x, "float64"), "float32"))
            )
        return x

    mods = [relax_module(chain, relax.TensorType([size], "float32")) for size in range(1, 7)]
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(3) as threads:
            models = list(threads.map(tse.compile, mods))
    finally:
        sys.setswitchinterval(interval)
    for size, model in enumerate(models, 1):
        assert model(x0=[2] * size)["output_0"].tolist() == [2] * size
