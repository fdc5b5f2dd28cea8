"""Calling, saving and loading a compiled model."""

import json
import pickle
import platform
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse
import tensorflow as tf
from cases.table import normal
from harness import assert_close, assert_outputs, edit_manifest, named, oracle, relax_module, trace
from tvm import relax

import tvm_sparse_ext as tse
from tvm_sparse_ext.runtime import artefact

TABLE = normal(5000, 4)
FLAT = {
    "ids": np.int64([[0, 0], [0, 1], [2, 0]]),
    "ids_1": np.int64([7, 8, 9]),
    "ids_2": np.int64([3, 2]),
}
X = normal(3, 4)
EXPECTED = np.stack([TABLE[7] + TABLE[8], np.zeros(4, "float32"), TABLE[9]]) + X


@pytest.fixture(scope="module")
def model():
    def serve(ids, x, ignored):
        return {
            "y": tf.nn.safe_embedding_lookup_sparse(tf.constant(TABLE), ids, combiner="sum") + x
        }

    specs = (
        tf.SparseTensorSpec([None, None], tf.int64),
        tf.TensorSpec([None, 4]),
        tf.TensorSpec([1]),
    )
    return tse.compile(tf.function(serve).get_concrete_function(*specs))


@pytest.fixture
def saved(model, tmp_path):
    model.save(tmp_path / "model.tvm")
    return tmp_path / "model.tvm"


@pytest.mark.parametrize(
    "ids",
    [
        tuple(FLAT.values()),
        tuple(array.tolist() for array in FLAT.values()),
        dict(zip(["indices", "values", "dense_shape"], FLAT.values(), strict=True)),
        tf.SparseTensor(*FLAT.values()),
        scipy.sparse.csc_array(np.array([[7, 8], [0, 0], [9, 0]])),
        scipy.sparse.coo_matrix(([9, 8, 7], ([2, 0, 0], [0, 1, 0]))),
        [[7, 8], [], [9]],
        [np.array([7, 8]), (), [9.0]],
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_sparse_input_given_whole(model, ids):
    assert_close(model(ids=ids, x=X)["y"], EXPECTED)


def misaligned(array, offset):
    return np.frombuffer(bytearray(offset) + array.tobytes(), array.dtype, offset=offset).reshape(
        array.shape
    )


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    "form",
    [
        lambda a: misaligned(a, 1),
        lambda a: misaligned(a, 8),
        read_only,
        lambda a: np.repeat(a, 2, axis=-1)[..., ::2],
        lambda a: a[::-1].copy()[::-1],
        np.asfortranarray,
        lambda a: a.astype(a.dtype.newbyteorder()),
        lambda a: a.tolist(),
        lambda a: a.astype("float64"),
        lambda a: a.astype("uint8") if a.dtype == "int64" else a,
        tf.constant,
    ],
)
def test_arrays_in_any_form(model, form):
    assert_close(
        model({name: form(array) for name, array in {**FLAT, "x": X}.items()})["y"], EXPECTED
    )


def test_empty_and_unused_inputs(model):
    assert model(ids=[], x=[], ignored=[1.0])["y"].shape == (0, 4)
    assert_close(model({"ids": [[], [], []]}, x=X)["y"], X)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": None}, "'x' is missing"),
        ({"z": X}, "'z' is unknown"),
        ({"x": X[:, :3].copy()}, r"'x' must be float32\[\?, 4\], not \[3, 3\]"),
        ({"x": X[0]}, r"'x' must be float32\[\?, 4\], not \[4\]"),
        ({"x": [[1, 2, 3, 4], [1]]}, "'x' is not a rectangular array"),
        ({"x": X.astype("float64") * 1e300}, "'x' holds .*does not fit float32"),
        ({"ids_1": [7, 8.5, 9]}, "'ids_1' holds 8.5"),
        ({"ids_1": [7, np.nan, 9]}, "'ids_1' holds"),
        ({"ids_1": [7, 2**63, 9]}, "'ids_1' holds"),
        ({"ids_1": np.uint64([7, 2**63, 9])}, "'ids_1' holds 9223372036854775808"),
        ({"ids_1": [7.0, 2**53 + 1, 9]}, "index 9007199254740993 is not in"),
        ({"ids_1": ["7", "8", "9"]}, "'ids_1' must be .* other than numbers"),
        ({"ids_1": [7, None, 9]}, "'ids_1' must be .* other than numbers"),
        ({"ids": [7, 8], "ids_1": None, "ids_2": None}, "'ids' is sparse"),
        ({"ids": ([[0, 0]], [1]), "ids_1": None, "ids_2": None}, "'ids' has 3 parts"),
        ({"ids": tf.SparseTensor(*FLAT.values())}, "both alone and as part of a whole"),
        ({"ids_2": np.int64([10**13, 2])}, "do not broadcast|memory limit"),
        ({"ids_2": np.int64([10**13, 2]), "x": X[:1]}, "memory limit"),
        ({"ids_2": np.int64([2**62, 4]), "x": X[:1]}, "more than 2\\^63 elements"),
    ],
)
def test_bad_inputs_are_refused_by_name_and_the_model_still_works(model, change, message):
    inputs = {
        name: value for name, value in {**FLAT, "x": X, **change}.items() if value is not None
    }
    with pytest.raises(tse.InvalidInputError, match=message):
        model(inputs)
    assert_close(model(FLAT, x=X)["y"], EXPECTED)


def test_an_output_stays_valid_and_is_writable(model):
    first = model(FLAT, x=X)["y"]
    for _ in range(5):
        model(FLAT, x=X + 1)["y"][:] = 0
    assert_close(first, EXPECTED)


def test_pickling(model):
    assert_close(pickle.loads(pickle.dumps(model))(FLAT, x=X)["y"], EXPECTED)


def test_loading_needs_neither_tensorflow_nor_tvm(saved):
    code = f"""
import sys
import tvm_sparse_ext as tse
print(tse.load({str(saved)!r})(ids=[[9]], x=[[0, 0, 0, 0]])["y"].tolist()[0])
assert not {{"tensorflow", "tvm", "tvm_ffi", "rich", "ml_dtypes"}} & set(sys.modules)
assert "libtvm_" not in open("/proc/self/maps").read().replace("libtvm_sparse", "")
from tvm import relax
x, bb = relax.Var("x", relax.TensorType([1], "float32")), relax.BlockBuilder()
with bb.function("main", [x]):
    bb.emit_func_output(x + x)
assert tse.compile(bb.get())(x=[2])["output_0"] == 4
"""
    result = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    assert json.loads(result.stdout) == TABLE[9].tolist()


def test_every_constant_is_in_the_weights(tmp_path):
    constants = normal(5000), normal(4), np.float32(1.2345), np.int64([123456789, -987654321])

    def function(i):
        large, small, scalar, integers = map(tf.constant, constants)
        return [tf.gather(large, i) + tf.gather(small, i) - scalar, tf.gather(integers, i)]

    tse.compile(trace(function, ([None], "int32"))).save(tmp_path)
    [library], [weights] = tmp_path.glob("library-*"), tmp_path.glob("weights-*")
    for constant in constants:
        assert constant.tobytes() in weights.read_bytes()
        assert constant.tobytes()[:16] not in library.read_bytes()


def test_saving_over_a_loaded_model(saved):
    earlier = tse.load(saved)
    tse.compile(tf.function(lambda x: -x).get_concrete_function(tf.TensorSpec([1]))).save(saved)
    assert tse.load(saved)(x=[1])["output_0"] == -1 and len(list(saved.iterdir())) == 6
    assert_close(earlier(FLAT, x=X)["y"], EXPECTED)
    earlier.save(saved)
    assert_close(tse.load(saved)(FLAT, x=X)["y"], EXPECTED)


def test_a_failed_save_leaves_the_earlier_model(model, saved, monkeypatch):
    def full_disk(_descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(tse.Error, match="No space left"):
        model.save(saved)
    assert len(list(saved.parent.rglob("*"))) == 7
    assert_close(tse.load(saved)(FLAT, x=X)["y"], EXPECTED)


def test_saves_and_loads_at_the_same_time(model, saved):
    def save_and_load(_):
        model.save(saved)
        return tse.load(saved)(FLAT, x=X)["y"]

    with ThreadPoolExecutor(4) as pool:
        for result in pool.map(save_and_load, range(200)):
            assert_close(result, EXPECTED)


needs_x86 = pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64"), reason="it holds x86-64 code"
)


def released(version, folder):
    archive = Path(__file__).parent / f"artefacts/format-{version}.tar.xz"
    subprocess.run(["tar", "xf", archive], cwd=folder, check=True)
    return folder / "model.tvm"


@needs_x86
@pytest.mark.parametrize("version", range(1, artefact.FORMAT_VERSION + 1))
def test_an_artefact_of_each_released_format(tmp_path, version):
    tse.load(released(version, tmp_path)).save(tmp_path / "again.tvm")
    for name in ("model.tvm", "again.tvm"):
        model = tse.load(tmp_path / name)
        outputs = model(tags=[["a", "b"], ["unknown"]], ignored=[0])
        assert outputs["pooled"].tolist() == [[4424, 4426, 4428, 4430], [0, 0, 0, 0]]
        assert outputs["tags"].tolist() == [b"a", b"b", b"unknown"]
        with pytest.raises(tse.InvalidInputError, match="row 2 is not in"):
            model(tags=([[2, 0]], ["a"], [1, 1]))


@needs_x86
def test_format_1_needs_its_own_tvm(tmp_path):
    folder = released(1, tmp_path)
    code = (
        f"import sys; sys.modules['tvm_ffi'] = None; __import__('tvm_sparse_ext').load('{folder}')"
    )
    assert (
        "needs apache-tvm"
        in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    )
    edit_manifest(lambda m: m["platform"].update(tvm_version="0.19.0"))(folder)
    with pytest.raises(tse.InvalidModelError, match="compiled for TVM 0.19.0"):
        tse.load(folder)


def test_every_byte_of_the_weights_is_checked_unless_the_caller_declines(tmp_path):
    table = tf.constant(np.arange(1_000_000, dtype="float32"))
    tse.compile(trace(lambda i: tf.gather(table, i), ([], "int32"))).save(tmp_path)
    with next(tmp_path.glob("weights-*")).open("r+b") as file:
        file.seek(2_000_000)
        file.write(bytes(4))
    with pytest.raises(tse.InvalidModelError, match="checksum"):
        tse.load(tmp_path)
    assert tse.load(tmp_path, verify=False)(x0=500_000)["output_0"] == 0


def test_a_loaded_model_outlives_its_files_being_overwritten(saved):
    model = tse.load(saved)
    for path in saved.iterdir():
        path.write_bytes(b"")
    assert_close(model(FLAT, x=X)["y"], EXPECTED)


def test_large_weights_are_mapped_from_a_read_only_file(model, tmp_path, monkeypatch):
    monkeypatch.setattr(artefact, "READ_BYTES", 1000)
    for _ in range(2):
        model.save(tmp_path)
    [weights], loaded = tmp_path.glob("weights-*"), tse.load(tmp_path)
    assert (
        not weights.stat().st_mode & 0o222 and str(weights) in Path("/proc/self/maps").read_text()
    )
    assert_close(loaded(FLAT, x=X)["y"], EXPECTED)


def test_saving_touches_nothing_beside_a_folder_that_exists(model, tmp_path):
    folder = tmp_path / "mounted"
    (folder / "lost+found").mkdir(parents=True)
    before = tmp_path.stat().st_mtime_ns, folder.stat().st_ino
    for _ in range(2):
        model.save(folder)
    # Permissions would show nothing to root.
    assert (tmp_path.stat().st_mtime_ns, folder.stat().st_ino) == before
    assert_close(tse.load(folder)(FLAT, x=X)["y"], EXPECTED)


def test_saving_again_after_a_first_save_was_killed(model, saved):
    (saved / ".saving-0123456789abcdef").mkdir()
    (saved / "manifest.json").rename(saved / ".saving-0123456789abcdef/manifest.json")
    model.save(saved)
    assert_close(tse.load(saved)(FLAT, x=X)["y"], EXPECTED)


def test_a_bfloat16_table_loads_in_a_new_process(tmp_path):
    table = tf.constant(normal(5000, 16, dtype="bfloat16"))
    tse.compile(trace(lambda ids: tf.gather(table, ids), ([None], "int32"))).save(tmp_path)
    model = f"__import__('tvm_sparse_ext').load({str(tmp_path)!r})"
    code = f"print({model}(x0=[4000])['output_0'].tolist())"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, check=True)
    assert json.loads(result.stdout) == table[4000:4001].numpy().tolist()


def test_empty_constants_are_saved_and_loaded(tmp_path):
    def function(x):
        empty = tf.constant([], shape=[2, 0])
        chosen = tf.cond(x[0] > 0, lambda: tf.gather(empty, tf.cast(x, "int32")), lambda: empty)
        return [empty, tf.abs(tf.stack([tf.constant([], tf.int32)])), tf.exp(empty) + x, chosen]

    tse.compile(trace(function, ([1], "float32"))).save(tmp_path / "imported")
    x = np.float32([1])
    assert_outputs(tse.load(tmp_path / "imported")(named(x)), oracle(function, x))
    empty = relax.const(np.zeros((2, 0), "float32"))
    mod = relax_module(lambda bb, x: bb.emit(x + empty), relax.TensorType([1], "float32"))
    tse.compile(mod).save(tmp_path / "written")
    assert tse.load(tmp_path / "written")(x0=x)["output_0"].shape == (2, 0)


def test_only_a_model_is_overwritten(model, tmp_path):
    (tmp_path / "manifest.json").write_text("{}")
    for path in (tmp_path, tmp_path / "manifest.json"):
        with pytest.raises(tse.Error, match="left alone"):
            model.save(path)
    assert (tmp_path / "manifest.json").read_text() == "{}"


def truncate(pattern):
    def edit(folder):
        [path] = folder.glob(pattern)
        path.write_bytes(path.read_bytes()[:-100])

    return edit


def overwrite_weights(folder):
    with next(folder.glob("weights-*")).open("r+b") as file:
        file.seek(40_000)
        file.write(b"damage")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (overwrite_weights, "weights-.* does not match its checksum"),
        (truncate("library-*"), "checksum"),
        (truncate("runtime-*"), "checksum"),
        (edit_manifest(lambda m: m["signature"].update(unused=[])), "not that of its library"),
        (edit_manifest(lambda m: m["signature"]["outputs"][0].update(dtype="int8")), "not that of"),
        (edit_manifest(lambda m: m["tensors"][0].update(offset=64)), "damaged"),
        (edit_manifest(lambda m: m["tensors"].pop()), "do not fill the weights"),
        (edit_manifest(lambda m: m["platform"].update(system="darwin")), "compiled for darwin"),
        (truncate("weights-*"), "the weights have"),
        (truncate("manifest.json"), "damaged"),
        (lambda folder: next(folder.glob("weights-*")).unlink(), "damaged.*No such file"),
        (lambda folder: (folder / "manifest.json").unlink(), "not a compiled model"),
        (edit_manifest(lambda m: m.update(format_version=99)), "format version 99.*upgrade"),
        (edit_manifest(lambda m: m["library"].update(file="../other.so")), "names the file"),
        (
            edit_manifest(lambda m: m["platform"].update(architecture="riscv64")),
            "compiled for riscv64",
        ),
        (
            edit_manifest(lambda m: m["platform"].update(cpu_features=["avx2", "sve2"])),
            "a CPU with (avx2|sve2)",
        ),
    ],
)
def test_an_artefact_that_cannot_run_gives_a_clear_error(saved, damage, message):
    damage(saved)
    with pytest.raises(tse.InvalidModelError, match=message):
        tse.load(saved)
