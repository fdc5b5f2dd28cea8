"""`tvm_sparse.h`: the examples as users build them, and each function through ctypes."""

import ctypes
import json
import os
import platform
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from c_calls import WORD, CModel, Refused, tensors_of
from cases.table import normal
from harness import assert_outputs, edit_manifest, named, oracle, trace

import tvm_sparse_ext as tse
from tvm_sparse_ext.runtime import artefact
from tvm_sparse_ext.runtime.native import abi

EXAMPLES = Path(__file__).parents[2] / "examples"
ROWS = [[3, 7], [], [999]]


def needs(program):
    return pytest.mark.skipif(shutil.which(program) is None, reason=f"no {program}")


def output_of(*command, **options):
    return subprocess.run(command, check=True, capture_output=True, text=True, **options).stdout


@pytest.fixture(scope="module")
def scorer(tmp_path_factory):
    """The model of the quick start."""
    table = tf.constant(normal(1000, 16))

    def serve(ids):
        return {
            "score": tf.sigmoid(tf.reduce_sum(tf.nn.safe_embedding_lookup_sparse(table, ids), 1))
        }

    folder = tmp_path_factory.mktemp("scorer") / "model.tvm"
    spec = tf.SparseTensorSpec([None, None], tf.int64)
    tse.compile(tf.function(serve).get_concrete_function(spec)).save(folder)
    return folder


def words(text, numbers, _ignored):
    buckets = tf.strings.to_hash_bucket_fast(text, 100)
    return [tf.reverse(text, [0]), buckets, tf.squeeze(numbers * 2), numbers, tf.range(5000) + 1]


WORDS = named(np.array([[b"ab", b""], [b"\0\xff", "é".encode()]], object), normal(3, 1), 0)


@pytest.fixture(scope="module")
def worder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("worder")
    specs = ([None, 2], "string"), ([None, 1], "float32"), ([], "int64")
    tse.compile(trace(words, *specs)).save(folder)
    return folder


def scores_as_text(scorer):
    return [f"{score:.6f}" for score in tse.load(scorer)(ids=ROWS)["score"]]


@pytest.fixture(scope="module")
def c_example(scorer):
    options = f"-I{scorer} -L{scorer} -ltvm_sparse -Wl,-rpath,{scorer} -Wall -Wextra -Werror"
    output_of(
        "cc", "-std=c99", EXAMPLES / "score.c", *options.split(), "-o", scorer.parent / "score"
    )
    return scorer.parent / "score"


@needs("cc")
def test_the_c_example(scorer, c_example):
    declared = ["ids: int64 of rank 2", "ids_1: int64 of rank 1", "ids_2: int64 of rank 1"]
    assert output_of(c_example, scorer).splitlines() == [*declared, *scores_as_text(scorer)]


@needs("valgrind")
def test_the_c_example_leaks_nothing(scorer, worder, c_example):
    if any("avx512" in name for name in tse.load(scorer)._artefact.platform.cpu_features):
        pytest.skip("Valgrind has no AVX-512")
    command = ["valgrind", "-q", "--leak-check=full", "--error-exitcode=99", c_example]
    # The second is refused its inputs, and the third is no model.
    for folder, code in ((scorer, 0), (worder, 1), (scorer.parent, 1)):
        assert subprocess.run([*command, folder], capture_output=True).returncode == code


@needs("go")
def test_the_go_example(scorer, tmp_path):
    flags = {"CGO_CFLAGS": f"-I{scorer}", "CGO_LDFLAGS": f"-L{scorer} -Wl,-rpath,{scorer}"}
    environment = {**os.environ, **flags, "GOCACHE": str(tmp_path), "CGO_ENABLED": "1"}
    *scores, error = output_of(
        "go", "run", EXAMPLES / "score.go", scorer, env=environment
    ).splitlines()
    assert scores == scores_as_text(scorer) and "index 1000 is not in [0, 1000)" in error


@needs("cc")
def test_the_header_says_what_the_library_does(scorer, tmp_path):
    header = (scorer / "tvm_sparse.h").read_text()
    declared = set(re.findall(r"\b(tse_\w+)\(", re.sub(r"/\*.*?\*/", "", header, flags=re.DOTALL)))
    symbols = output_of("nm", "-D", "--defined-only", scorer / "libtvm_sparse.so")
    for_python = {
        "tse_adopt",
        "tse_gpu_share_device",
        "tse_python_entry",
        "tse_gpu_use_device",
        "tse_gpu_tensor_entry",
    }
    assert set(re.findall(r"tse_\w+", symbols)) - declared == for_python
    facts = [f"TSE_{name.upper()} == {number}" for number, name in enumerate(abi.TYPES)]
    facts += [f"TSE_{status.name} == {status.value}" for status in abi.Status]
    for name, record, count in (("tse_tensor", abi.Tensor, 6), ("tse_spec", abi.Spec, 6)):
        fields = [field for field, _ in record._fields_[:count]]
        facts += [f"offsetof({name}, {x}) == {getattr(record, x).offset}" for x in fields]
    checks = "".join(f'_Static_assert({fact}, "");\n' for fact in facts)
    (tmp_path / "check.c").write_text(f'#include <stddef.h>\n#include "tvm_sparse.h"\n{checks}')
    output_of("cc", "-fsyntax-only", f"-I{scorer}", tmp_path / "check.c")


@needs("nm")
def test_the_libraries_need_only_libc_and_name_their_kernels(scorer):
    for library in scorer.glob("*.so"):
        needed = re.findall(r"NEEDED.*\[lib(\w+)", output_of("readelf", "-d", library))
        assert set(needed) <= {"c", "m", "pthread", "dl"}
        assert not re.search("TVM|tvm|Py", output_of("nm", "-D", "-u", library))
    symbols = output_of("nm", next(scorer.glob("library-*")))
    assert re.search(r"kernel\.embedding_bags\.[0-9a-f]{16}", symbols)
    assert "kernel.embedding_bags.parallel" in symbols


def test_listing_inputs_and_outputs(scorer, worder):
    def listed(model, which):
        count = getattr(model.library, f"tse_{which}_count")(model.model)
        get = getattr(model.library, f"tse_{which}")
        assert not get(model.model, WORD(count)) and not get(model.model, WORD(-1))
        specs = (get(model.model, WORD(i)).contents for i in range(count))
        return [
            (
                ctypes.string_at(s.name),
                s.shape[: s.rank],
                s.whole and ctypes.string_at(s.whole),
                s.part,
            )
            for s in specs
        ]

    assert listed(CModel(scorer), "input") == [
        (b"ids", [-1, 2], b"ids", 0),
        (b"ids_1", [-1], b"ids", 1),
        (b"ids_2", [2], b"ids", 2),
    ]
    assert listed(CModel(scorer), "output") == [(b"score", [-1], 0, 0)]
    assert [name for name, *_ in listed(CModel(worder), "input")] == [b"x0", b"x1"]


@pytest.mark.parametrize("rows", [0, 1, 3, 3000])
def test_strings_squeezes_and_outputs_of_every_origin(worder, rows):
    inputs = named(np.resize(WORDS["x0"], (rows, 2)), normal(rows, 1), 0)
    backwards = dict(reversed(inputs.items()))
    assert_outputs(CModel(worder)(backwards), oracle(words, *inputs.values()))


def test_two_models_from_many_threads(scorer, worder):
    first, second = CModel(scorer), CModel(worder, library_folder=scorer)
    indices, shape = np.argwhere(np.ones((3000, 4))), np.array([3000, 4])
    sparse = {"ids": indices, "ids_1": np.arange(12000) % 1000, "ids_2": shape}
    expected = tse.load(scorer)(sparse), oracle(words, *WORDS.values())

    def call(number):
        assert_outputs(first(sparse), expected[0])
        assert_outputs(second(WORDS), expected[1])
        with pytest.raises(Refused, match=f"INVALID_INPUT.*index {1000 + number} is not in"):
            first({**sparse, "ids_1": np.full(12000, 1000 + number)})

    with ThreadPoolExecutor(8) as pool:
        assert len(list(pool.map(call, range(100)))) == 100
    first.close()
    assert_outputs(second(WORDS), expected[1])


def setting(number, **fields):
    def change(tensors):
        for name, value in fields.items():
            setattr(tensors[number], name, value(tensors) if callable(value) else value)

    return change


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (setting(1, name=lambda t: t[0].name), "'x0' is given twice"),
        (setting(1, name=lambda t: t[2].name), "'x1' is missing"),
        (setting(1, name=lambda t: t[1].name + 1), "'1' is unknown"),
        (setting(1, name=0), "input 1 has no name"),
        (setting(1, type=4), "'x1' must be float32 of rank 2, not int64 of rank 2"),
        (setting(1, type=99, rank=-1), "not unknown of rank -1"),
        (setting(1, shape=None), "'x1' has no shape"),
        (setting(1, shape=(WORD * 2)(1, 3)), r"'x1' must be float32\[\?, 1\], not \[1, 3\]"),
        (setting(1, shape=(WORD * 2)(-1, 1)), "'x1' has an impossible size"),
        (setting(0, shape=(WORD * 2)(2**62, 4)), "'x0' has an impossible size"),
        (setting(0, shape=(WORD * 2)(2**62 + 1, 4)), "'x0' has an impossible size"),
        (setting(1, data=0), "'x1' is null or not aligned"),
        (setting(1, data=lambda t: t[1].data + 1), "'x1' is null or not aligned"),
        (setting(0, text=0), "'x0' has no text"),
        (
            lambda t: ctypes.memmove(t[0].data, np.int64([3, 2]).tobytes(), 16),
            "string 1 ends before",
        ),
        (lambda t: ctypes.memmove(t[0].data + 24, np.int64(-5).tobytes(), 8), "'x0'.*(size|ends)"),
    ],
)
def test_a_bad_call_is_refused_and_the_model_still_works(worder, change, message):
    model, tensors = CModel(worder), tensors_of(WORDS)
    change(tensors)
    with pytest.raises(Refused, match=f"INVALID_INPUT: .*{message}"):
        model.run(tensors)
    assert_outputs(model(WORDS), oracle(words, *WORDS.values()))


def flip_a_bit(pattern):
    def edit(folder):
        [path] = folder.glob(pattern)
        data = bytearray(path.read_bytes())
        data[len(data) // 2] ^= 1
        path.write_bytes(data)

    return edit


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (flip_a_bit("weights-*"), "weights-.* does not match its checksum"),
        (flip_a_bit("library-*"), "library-.* does not match its checksum"),
        (lambda folder: next(folder.glob("weights-*")).write_bytes(b""), "has 0 bytes, not"),
        (lambda folder: next(folder.glob("library-*")).unlink(), "cannot read.*No such file"),
        (lambda folder: (folder / "manifest.json").unlink(), "not a compiled model.*No such"),
        (lambda folder: (folder / "manifest.json").write_text(""), "another kind"),
        (edit_manifest(lambda m: m.update(format_version=99)), "format version 99"),
        (edit_manifest(lambda m: m.pop("runtime")), "only on TVM's VM"),
        (edit_manifest(lambda m: m["library"].update(file="../other.so")), "no proper entry"),
        (edit_manifest(lambda m: m["platform"].update(system="darwin")), "compiled for darwin"),
        (edit_manifest(lambda m: m["platform"].update(architecture="riscv64")), "for riscv64"),
        (
            edit_manifest(lambda m: m["platform"].update(cpu_features=["avx2", "sve2"])),
            "a CPU with (avx2|sve2)",
        ),
    ],
)
def test_an_artefact_that_cannot_run_is_refused(scorer, tmp_path, damage, message):
    damage(folder := shutil.copytree(scorer, tmp_path / "model.tvm"))
    with pytest.raises(Refused, match=f"INVALID_MODEL: .*{message}"):
        CModel(folder, library_folder=scorer)


def test_options_and_a_manifest_that_a_tool_has_rewritten(scorer, tmp_path):
    folder = shutil.copytree(scorer, tmp_path / "model.tvm")
    manifest = json.loads((folder / artefact.MANIFEST).read_text())
    text = json.dumps(manifest, sort_keys=True, indent="\t").replace("\n", "\r\n")
    (folder / artefact.MANIFEST).write_text(text)
    flip_a_bit("weights-*")(folder)
    model = CModel(folder, threads=5, flags=1, library_folder=scorer)
    assert model.library.tse_threads(model.model) == 5


def test_opening_while_the_folder_is_saved_again(scorer, tmp_path):
    model = tse.load(scorer)
    model.save(tmp_path)

    def save_and_open(_):
        model.save(tmp_path)
        CModel(tmp_path, library_folder=scorer).close()

    with ThreadPoolExecutor(4) as pool:
        assert len(list(pool.map(save_and_open, range(60)))) == 60


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it holds x86-64 code")
def test_this_release_s_library_opens_an_artefact_of_format_2(scorer, tmp_path):
    archive = Path(__file__).parent / "artefacts/format-2.tar.xz"
    subprocess.run(["tar", "xf", archive], cwd=tmp_path, check=True)
    words, shape = np.array([b"a", b"b"], object), np.array([1, 2])
    inputs = {"tags": np.array([[0, 0], [0, 1]]), "tags_1": words, "tags_2": shape}
    outputs = CModel(tmp_path / "model.tvm", library_folder=scorer)(inputs)
    assert outputs["pooled"].tolist() == [[4424, 4426, 4428, 4430]]
