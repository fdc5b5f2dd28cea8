"""The cuda target, as far as it can be checked without a GPU. See also `emulation`."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import emulation
import numpy as np
import pack_bundle
import pytest
import tvm
import tvm_ffi
from cases import CASES
from cases.table import Bad
from harness import REAL_CUDA, assert_outputs, named, on_the_vm, relax_module, stock
from test_conformance import imported, is_chosen, row_types
from test_models import WORKLOADS
from test_operators import CHAINED, chain, tensor, unknown
from tvm import relax

import tvm_sparse_ext as tse
from tvm_sparse_ext.backend import targets, vm
from tvm_sparse_ext.tools.reference import reference_model

needs_nvcc = pytest.mark.skipif(shutil.which("nvcc") is None, reason="no nvcc")
CUDA = emulation.CUDA


def assert_compiles(executable):
    sources = executable.mod._collect_from_import_tree(lambda module: module.kind == "cuda")
    assert bool(targets.device_code(executable, CUDA)) == bool(sources)


@pytest.fixture
def quick_nvcc(monkeypatch):
    """Most of its time is spent on optimising, which finds no errors."""
    if "--Ofast-compile" in subprocess.check_output(["nvcc", "--help"], text=True):
        monkeypatch.setenv("NVCC_APPEND_FLAGS", "--Ofast-compile=max")


def assert_kernels_compile(mods):
    """In one run of nvcc, which takes longer to start than to compile a small case."""
    lowered = (f for mod in mods for f in emulation.lowered_for_cuda(mod).mod.functions.values())
    kernels = {
        tvm_ffi.structural_hash(f.without_attr("global_symbol")): f
        for f in lowered
        if isinstance(f, tvm.tirx.PrimFunc) and "tirx.is_host_func" not in f.attrs
    }
    renamed = {
        f"k{i}": f.with_attr("global_symbol", f"k{i}") for i, f in enumerate(kernels.values())
    }
    assert targets.device_code(vm.generate(tvm.IRModule(renamed), CUDA), CUDA)


@needs_nvcc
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


@needs_nvcc
@pytest.mark.parametrize("part", range(2))
def test_nvcc_compiles_the_workloads(exported, part, quick_nvcc):
    assert_kernels_compile(tse.from_tensorflow(exported(name)[0]) for name in WORKLOADS[part::2])


@needs_nvcc
@pytest.mark.parametrize("name", ["dlrm", "keras_sparse"])
def test_stock_compile_of_a_model(exported, name, monkeypatch, quick_nvcc):
    monkeypatch.setenv("TVM_COMPILE_FORCE_FALLBACK", "1")
    assert_compiles(tvm.compile(tse.from_tensorflow(exported(name)[0]), CUDA))


@pytest.mark.parametrize("target", ["emulated cuda", REAL_CUDA])
def test_the_operators_under_the_stock_pipeline(target):
    mod = relax_module(chain, unknown(2), unknown(1), tensor(2))
    if target == "cuda":
        run = stock(mod, targets.resolve("cuda"))
    else:
        executable = emulation.for_cpu(relax.get_default_pipeline(CUDA)(mod))
        run = emulation.in_both_orders(on_the_vm(executable, mod, tvm.cpu()))
    assert run(named([[0, 1], [1, 2]], [2, 3], [2, 3]))["output_0"].tolist() == CHAINED
    nothing = named(np.zeros((0, 2), int), np.zeros(0, int), [2, 3])
    assert run(nothing)["output_0"].tolist() == [[8, 0], [1, 8], [1, 0]]
    with pytest.raises(tse.InvalidInputError, match="row 3 is not in"):
        run(named([[0, 1], [2, 1]], [2, 3], [2, 3]))


@pytest.fixture
def copies():
    """The directions of the copies that kernels make between the host and the device."""
    made, names = [], [f"runtime.TVMTensorCopy{way}Bytes" for way in ("To", "From")]
    originals = [tvm_ffi.get_global_func(name) for name in names]
    for name, original, way in zip(names, originals, ("to host", "to device"), strict=True):

        def counted(*arguments, original=original, way=way):
            made.append(way)
            original(*arguments)

        tvm_ffi.register_global_func(name, counted, override=True)
    yield made
    for name, original in zip(names, originals, strict=True):
        tvm_ffi.register_global_func(name, original, override=True)


def test_dlrm_copies_one_status_and_launches_one_lookup(exported, request):
    folder, workload = exported("dlrm")
    model, inputs = emulation.emulated_model(folder), workload.inputs(40)
    model(inputs)  # binds the wrapper's own copies first, so that only the kernels' are counted
    copies = request.getfixturevalue("copies")
    model = emulation.emulated_model(folder)
    emulation.trace.launches = 0
    assert_outputs(model(inputs), reference_model(folder, model.signature)(inputs))
    assert copies == ["to device", "to host"]
    assert sorted(model._artefact.platform.host_inputs) == ["item_2", "query_2", "tag_2", "user_2"]
    # One for all four lookups; the rest are four matrix products, their epilogues and a concat.
    assert emulation.trace.launches == 14


def test_device_inputs_give_device_outputs(exported):
    folder, workload = exported("safe_mean")
    model, inputs = emulation.emulated_model(folder), workload.inputs(5)
    on_device = {name: tvm_ffi.from_dlpack(np.array(array)) for name, array in inputs.items()}
    result = model(on_device)["y"]
    assert isinstance(result, tvm_ffi.Tensor)
    assert_outputs({"y": np.from_dlpack(result)}, model(inputs))
    for wrong in (np.array(inputs["ids_1"], "int32"), np.repeat(inputs["ids_1"], 2)[::2]):
        with pytest.raises(tse.InvalidInputError, match="'ids_1' is on a device.*contiguous int64"):
            model({**on_device, "ids_1": tvm_ffi.from_dlpack(wrong)})


@needs_nvcc
@pytest.mark.skipif(tvm.cuda().exist, reason="there is a CUDA device")
def test_cross_compiling_and_running_without_a_device(exported, tmp_path):
    folder, workload = exported("safe_mean")
    model = tse.compile(folder, "sm_80")
    model.save(tmp_path / "model.tvm")
    assert next((tmp_path / "model.tvm").glob("kernels-*")).stat().st_size > 1000
    for run in (lambda: model(workload.inputs(1)), lambda: tse.load(tmp_path / "model.tvm")):
        with pytest.raises(tse.Error, match="for cuda, and this machine has no CUDA"):
            run()


def test_the_bundle_runs_with_numpy_alone(tmp_path):
    only = ["chain", "strings/sparse", "plain_lookup"]
    assert (
        pack_bundle.main([str(tmp_path / "bundle.tar.xz"), "--target", "llvm", "--only", *only])
        == 0
    )
    subprocess.run(["tar", "xf", "bundle.tar.xz"], cwd=tmp_path, check=True)
    for path in Path(np.__file__).parents[1].glob("numpy*"):
        (tmp_path / "bundle/site" / path.name).symlink_to(path)
    command = [sys.executable, "-S", "-E", "bundle/run_bundle.py", "--entries", "100000"]
    printed = subprocess.run(
        command, cwd=tmp_path, check=True, capture_output=True, text=True
    ).stdout
    assert re.match(r"(\d\d) of \1 checks agree", printed) and "26 lookups, batch 8192" in printed
