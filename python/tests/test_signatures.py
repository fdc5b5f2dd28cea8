"""Several signatures in one model, and what a manifest says of its source."""

import ctypes
import gc
import json
import pickle
import shutil
import weakref

import numpy as np
import pytest
import tensorflow as tf
from harness import TARGETS, assert_outputs, edit_manifest, needs_cuda, trace
from signature_model import IDS, TABLE_BYTES, expected, save_two_heads

import tvm_sparse_ext as tse
from tvm_sparse_ext.runtime.native import model as native
from tvm_sparse_ext.tools.cli import main


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return save_two_heads(tmp_path_factory.mktemp("source"))


@pytest.fixture(scope="module")
def saved(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    tse.compile(source, signature="all").save(folder)
    return folder


def assert_right(model, source):
    for key, signature in model.signatures.items():
        assert_outputs(signature(ids=IDS), expected(source, key))


@pytest.mark.parametrize("target", TARGETS)
def test_signatures_share_their_weights(source, target, tmp_path):
    model = tse.compile(source, target, signature=["cvr", "serving_default"])
    assert list(model.signatures) == ["cvr", "serving_default"]
    assert_outputs(model(ids=IDS), expected(source, "cvr"))
    model.save(tmp_path)
    [weights] = tmp_path.glob("weights-*")
    assert TABLE_BYTES < weights.stat().st_size < 1.1 * TABLE_BYTES
    for each in (model, tse.load(tmp_path), pickle.loads(pickle.dumps(model))):
        assert_right(each, source)
        tables = [max(x._artefact.own_weights, key=np.size) for x in each.signatures.values()]
        assert tables[0] is tables[1]


@needs_cuda
def test_a_gpu_has_one_copy_for_as_long_as_any_signature_needs_it(source):
    model = tse.compile(source, "cuda", signature="all")
    assert_right(model, source)
    cvr = model.signatures["cvr"]
    assert [size for _, size, _ in native._uploads].count(TABLE_BYTES) == 1
    del model
    gc.collect()
    assert_outputs(cvr(ids=IDS), expected(source, "cvr"))


def test_all_starts_with_the_default(saved, source):
    assert list(tse.load(saved).signatures) == ["serving_default", "cvr"]
    assert list(tse.compile(source).signatures) == ["serving_default"]
    unnamed = tse.compile(trace(tf.negative, ([None], "float32")), signature="all")
    assert unnamed.signatures == {"serving_default": unnamed}


def test_saving_a_signature_makes_it_the_first(saved, source, tmp_path):
    for _ in range(2):  # and leaves no file of the earlier save
        tse.load(saved).signatures["cvr"].save(tmp_path)
    assert len(list(tmp_path.iterdir())) == len(list(saved.iterdir()))
    assert_outputs(tse.load(tmp_path)(ids=IDS), expected(source, "cvr"))
    assert_right(tse.load(tmp_path), source)


def test_a_model_goes_without_the_collector(saved):
    model = tse.load(saved)
    alive = [weakref.ref(x) for x in model.signatures.values()]
    del model
    assert [x() for x in alive] == [None, None]


def test_tflite_signatures(source):
    converter = tf.lite.TFLiteConverter.from_saved_model(str(source), ["serving_default", "cvr"])
    model = tse.compile(converter.convert(), signature="all")
    assert list(model.signatures) == ["serving_default", "cvr"]
    assert_right(model, source)


@pytest.mark.parametrize(
    ("signature", "message"),
    [([], "names no signature"), (["cvr", "ctr"], "signature 'ctr': .* choose one of")],
)
def test_wrong_names(source, signature, message):
    with pytest.raises(tse.InvalidModelError, match=message):
        tse.compile(source, signature=signature)
    with pytest.raises(tse.InvalidModelError, match="a module has one signature"):
        tse.from_tensorflow(source, signature=signature)


@pytest.mark.parametrize("change", [list.reverse, list.pop, lambda uses: uses.append(99)])
def test_a_manifest_that_names_other_weights_is_refused(saved, tmp_path, change):
    folder = shutil.copytree(saved, tmp_path / "model")
    edit_manifest(lambda manifest: change(manifest["others"][0]["uses"]))(folder)
    with pytest.raises(tse.InvalidModelError, match="damaged"):
        tse.load(folder).signatures["cvr"](ids=IDS)


def test_c_opens_a_signature_by_name(saved, source):
    library = ctypes.CDLL(str(saved / "libtvm_sparse.so"))
    word, model, error = ctypes.c_int64, ctypes.c_void_p(), ctypes.c_char_p()

    def open_signature(name):
        ends = ctypes.byref(model), ctypes.byref(error)
        return library.tse_open_signature(bytes(saved), name, word(1), word(0), *ends)

    ids, outputs = np.array(IDS), ctypes.POINTER(native.abi.Tensor)()
    name = ctypes.create_string_buffer(b"ids")
    int64, shape = native.abi.TYPES.index("int64"), (word * 2)(*ids.shape)
    tensor = native.abi.Tensor(ctypes.addressof(name), int64, 2, shape, ids.ctypes.data)
    for key, name_in_c in (("cvr", b"cvr"), ("serving_default", None)):
        assert open_signature(name_in_c) == 0
        assert (
            library.tse_run(model, ctypes.byref(tensor), word(1), ctypes.byref(outputs), None) == 0
        )
        scores = np.frombuffer(ctypes.string_at(outputs[0].data, 4 * len(ids)), "float32")
        assert_outputs({"score": scores}, expected(source, key))
        library.tse_free_outputs(outputs)
        library.tse_close(model)
    assert open_signature(b"cv") == 2 and error.value.endswith(b"has no signature 'cv'")


def test_the_command(source, saved, tmp_path, capfd):
    (request := tmp_path / "in.json").write_text(json.dumps({"inputs": IDS}))
    assert main(["run", str(saved), "--inputs", str(request), "--signature", "cvr"]) == 0
    printed = capfd.readouterr().out
    assert_outputs(
        {"score": np.float32(json.loads(printed)["outputs"]["score"])}, expected(source, "cvr")
    )
    request.write_text(json.dumps({"inputs": IDS, "signature_name": "cvr"}))
    assert main(["run", str(saved), "--inputs", str(request)]) == 0
    assert capfd.readouterr().out == printed
    assert (
        main(["run", str(saved), "--inputs", str(request), "--signature", "serving_default"]) == 1
    )


def test_inspect_lists_signatures_and_provenance(source, saved, tmp_path, capfd):
    def inspect(path):
        assert main(["inspect", str(path)]) == 0
        text = capfd.readouterr().out
        assert "signatures (2):\n  'serving_default'\n  'cvr'\n" in text
        return text

    fingerprint = inspect(source).rpartition("fingerprint: ")[2].strip()
    text = inspect(saved)
    assert len(fingerprint) == 64 and f"fingerprint of the source: {fingerprint}\n" in text
    assert f"tvm-sparse-ext: {tse.__version__}" in text and "outputs of 'cvr'" in text
    assert fingerprint in inspect(shutil.copytree(source, tmp_path / "moved"))
    assert fingerprint not in inspect(save_two_heads(tmp_path / "retrained", bias=1.0))
