"""What NVIDIA's real compilers make of the kernels. It needs no GPU."""

import re
import subprocess
import sys

import cuda_standin
import numpy as np
import pytest
import tensorflow as tf
from cases import CASES
from cases.table import Bad
from harness import trace
from test_conformance import imported, is_chosen, row_types
from test_models import WORKLOADS
from test_narrow_tables import LOOKUPS, SPEC, TABLE

import tvm_sparse_ext as tse
from tvm_sparse_ext import api, cuda_toolkit
from tvm_sparse_ext.backend import build, gpu_code, pipeline, targets

pytestmark = pytest.mark.skipif(not cuda_standin.can_build(), reason="no CUDA toolkit")
CUDA = targets.resolve("sm_90")


@pytest.fixture(autouse=True)
def real_nvcc(monkeypatch):
    monkeypatch.setenv("PATH", cuda_standin.real_environment()["PATH"])


@pytest.fixture
def quick_nvcc(monkeypatch):
    """Most of its time is spent on optimising, which finds no errors."""
    if "--Ofast-compile" in subprocess.check_output(
        [cuda_toolkit.nvcc_path(), "--help"], text=True
    ):
        monkeypatch.setenv("NVCC_APPEND_FLAGS", "--Ofast-compile=max")


def kernels_of(mod, tables="float32"):
    optimized = pipeline.optimize(CUDA, tables)(mod)
    return build.lower_to_program(optimized, api.signature_of(mod), CUDA)[0].kernels


def source_of(kernels):
    return gpu_code.lower_kernels(list({x.symbol: x for x in kernels}.values()), CUDA)[1]


def assert_kernels_compile(mods):
    """In one run of nvcc, which takes longer to start than to compile a small case."""
    source = source_of(kernel for mod in mods for kernel in kernels_of(mod))
    assert cuda_toolkit.compile_source(source, "sm_90")


def run_nvcc(folder, source, *options):
    (folder / "kernels.cu").write_text(source)
    command = [cuda_toolkit.nvcc_path(), "--ftz=true", *options, "kernels.cu"]
    return subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True).stderr


@pytest.mark.parametrize("part", range(6))
def test_nvcc_compiles_every_kernel(part, quick_nvcc):
    names = np.array_split(list(CASES), 6)[part].tolist()
    by_dtypes = {
        (name, row_types(row, "dynamic")[1]): row_types(row, "dynamic")
        for name in names
        for row in CASES[name].rows
        if not isinstance(row, Bad) and is_chosen(name, row, "dynamic", "tuned", "nvcc")
    }
    assert_kernels_compile(imported(name, *types) for (name, _), types in by_dtypes.items())


@pytest.mark.parametrize("part", range(2))
def test_nvcc_compiles_the_workloads(exported, part, quick_nvcc):
    assert_kernels_compile(tse.from_tensorflow(exported(name)[0]) for name in WORKLOADS[part::2])


def test_nvcc_compiles_infinities_and_nans_of_bfloat16():
    function = trace(lambda x: (tf.reduce_max(x), tf.reduce_mean(x)), ([None], "bfloat16"))
    assert_kernels_compile([tse.from_tensorflow(function)])


def test_nvcc_compiles_narrow_tables(quick_nvcc):
    def module(lookup):
        return tse.from_tensorflow(
            trace(lambda ids: lookup(lambda x: tf.gather(TABLE, x), ids), SPEC)
        )

    mods = list(map(module, LOOKUPS.values()))
    kernels = (x for mod in mods for kind in ("float16", "int8") for x in kernels_of(mod, kind))
    assert cuda_toolkit.compile_source(source_of(kernels), "sm_90")


@pytest.mark.parametrize("architecture", ["sm_75", "sm_90"])
def test_products_and_lookups_stay_in_registers(tmp_path, architecture):
    table, weights = np.ones([100, 64], "float32"), np.ones([64, 512], "float32")

    def function(indices, ids, shape):
        bags = tf.nn.safe_embedding_lookup_sparse(table, tf.SparseTensor(indices, ids, shape))
        return tf.tanh(tf.nn.relu(bags @ weights) @ np.ones([512, 300], "float32"))

    mod = tse.from_tensorflow(
        trace(function, ([None, 2], "int64"), ([None], "int64"), ([2], "int64"))
    )
    report = run_nvcc(
        tmp_path,
        source_of(kernels_of(mod)),
        f"-arch={architecture}",
        "--cubin",
        "--keep",
        "-Xptxas=-v",
    )
    usage = re.findall(
        r"for (\w+)\s+(\d+) bytes stack frame, (\d+) bytes spill.*\n.*Used (\d+) reg", report
    )
    ptx = dict(re.findall(r"\.entry (\w+)\((.*?)\n}", (tmp_path / "kernels.ptx").read_text(), re.S))
    [bags] = (name for name, text in ptx.items() if "bar.red.popc" in text)
    tiles = [name for name in ptx if name.startswith("packed_matmul")]
    assert len(tiles) == 4 and re.search(r"ld(\.global)?(\.nc)?\.v4\.[fb]32", ptx[bags])
    assert all(re.search(r"ld\.shared\.v4\.[fb]32", ptx[name]) for name in tiles)
    measured = {name: tuple(map(int, numbers)) for name, *numbers in usage}
    for name in (bags, *tiles):
        stack, spilled, registers = measured[name]
        assert (stack, spilled) == (0, 0) and registers <= 128, name  # for two blocks at once


def test_nvcc_neither_approximates_nor_fuses(tmp_path, monkeypatch):
    monkeypatch.setenv("NVCC_APPEND_FLAGS", f"--keep --keep-dir {tmp_path}")
    monkeypatch.setenv("TVM_SPARSE_CACHE_DIR", "")
    tse.compile(trace(lambda x, y: [x // y, x * x - y * y], *[([None], "float32")] * 2), "sm_90")
    code = next(tmp_path.glob("*.ptx")).read_text()
    assert "div.rn.ftz.f32" in code and "approx" not in code
    [negative_zero] = set(re.findall(r"mov.f32\s+(%f\d+), 0f80000000", code))
    addends = re.findall(r"fma.rn.ftz.f32.*, (%f\d+);", code)
    assert addends == [negative_zero] * 2 and "sub.ftz.f32" in code


@pytest.mark.parametrize("settings", [{}, {"CUDA_PATH": "/nowhere"}], ids=["any", "no toolkit"])
def test_the_extra_is_all_that_compiling_needs(settings):
    """Both ours and TVM's own, which uses NVRTC if it finds a toolkit."""
    script = """
import numpy as np, tvm, tvm_sparse_ext as tse
from tvm import relax
from tvm_sparse_ext import cuda_toolkit

x, bb = relax.Var("x", relax.TensorType([3, 3], "float32")), relax.BlockBuilder()
with bb.function("main", [x]):
    bb.emit_func_output(tse.op.matrix_set_diag(x, relax.const(np.ones(3, "float32"))))
tse.compile(bb.get(), "sm_90")
built = tvm.compile(bb.get(), tvm.target.Target({"kind": "cuda", "arch": "sm_90"}, host="llvm"))
[kernels] = built.mod._collect_from_import_tree(lambda module: module.kind == "cuda")
with tvm.target.Target({"kind": "cuda", "arch": "sm_90"}):
    assert tvm.get_global_func("tvm_callback_cuda_compile")(kernels.inspect_source())
print(cuda_toolkit.nvcc_path())
"""
    environment = {**settings, "PATH": "/usr/bin:/bin", "TVM_SPARSE_CACHE_DIR": ""}
    ran = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True
    )
    assert ran.stdout.endswith("nvcc\n"), ran.stdout + ran.stderr
