"""Models on a GPU: what a call costs, streams, devices, memory, and what is missing."""

import ctypes
import gc
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import c_calls
import cuda_standin
import numpy as np
import pack_bundle
import pytest
import tensorflow as tf
import tvm
import tvm_ffi
import wide_models
from cuda_standin import counting, counts_of_a_call
from harness import (
    assert_close,
    assert_outputs,
    named,
    needs_cuda,
    on_gpu,
    on_host,
    relax_module,
    run_script,
    save,
    stock,
    trace,
    tuned,
)
from test_loops import count_to, on_a_small_stack
from test_operators import CHAINED, chain, tensor, unknown

import tvm_sparse_ext as tse
from tvm_sparse_ext import api
from tvm_sparse_ext.backend import build, pipeline, targets
from tvm_sparse_ext.runtime.loading import model_of
from tvm_sparse_ext.tools import cli
from tvm_sparse_ext.tools.reference import reference_model

pytestmark = needs_cuda
needs_standin = pytest.mark.skipif(not cuda_standin.is_active(), reason="it asks the stand-in")
TABLE = np.arange(40, dtype="float32").reshape(10, 4)
SIDE_STREAM = 0x1230  # the stand-in takes any number


def positive_rows(ids):
    """It has a check, and a size that depends on data."""
    return tf.gather(TABLE, tf.boolean_mask(ids, ids > 0))


def on_the_vm(source, device=0):
    """As the cuda models of earlier releases are, and those of some hand-written modules."""
    mod, target = api.import_model(source), targets.resolve("cuda")
    signature = api.signature_of(mod)
    lowered = build.lower_for_vm(pipeline.optimize(target)(mod), signature, target)
    return model_of(build.vm_artefact(lowered, signature, target), device=device)


@pytest.fixture(scope="module", params=["program", "vm"])
def saved(request, tmp_path_factory):
    function, folder = trace(positive_rows, ([None], "int64")), tmp_path_factory.mktemp("saved")
    (tse.compile(function, "cuda") if request.param == "program" else on_the_vm(function)).save(
        folder
    )
    return folder


def rows_of(model, ids):
    return on_host(model(x0=ids))["output_0"].tolist()


# What a call costs


@pytest.fixture(scope="module")
def dlrm(exported):
    folder, workload = exported("dlrm")
    model = tse.compile(folder, "cuda")
    return model, workload, reference_model(folder, model.signature)


def costs(model, inputs):
    counts = counts_of_a_call(model, inputs)
    return counts["launches"], counts["allocations"], counts["waits"]


@needs_standin
def test_what_dlrm_costs(dlrm):
    model, workload, _ = dlrm
    assert costs(model, workload.inputs(40)) == (6, 0, 1)
    with counting() as counts:
        model(workload.inputs(30, seed=1))
    # The inputs and the lookups' table go up, and the output and the status word come down.
    assert [counts[name] for name in ("uploads", "downloads", "allocations")] == [2, 2, 0]


@needs_standin
def test_what_80_columns_cost(tmp_path):
    workload = wide_models.ranker([50] * 80, wide_models.cycle([4, 7, 8, 10, 16, 24, 33, 48], 80))
    workload.export(str(tmp_path))
    model, inputs = tse.compile(tmp_path, "cuda"), workload.inputs(2)
    on_device = {name: on_gpu(array) for name, array in inputs.items()}
    assert costs(model, inputs) == (5, 0, 1)
    assert costs(model, on_device) == (6, 0, 1)
    assert_outputs(on_host(model(on_device)), reference_model(tmp_path, model.signature)(inputs))


def test_sizes_on_the_device_may_change_at_any_call(dlrm):
    model, workload, reference = dlrm

    def call(batch, width=20, rows=None):
        inputs = workload.inputs(batch) | {"tag_2": np.array([rows or batch, width])}
        outputs = model({name: on_gpu(array) for name, array in inputs.items()})
        assert_outputs(on_host(outputs), reference(inputs))

    for batch in (3, 4, 5, 6):
        call(batch)
    with pytest.raises(tse.InvalidInputError):
        call(6, rows=7)
    with pytest.raises(tse.InvalidInputError):
        call(6, width=-1)
    for width in (21, 22, 20):
        call(6, width)


@needs_standin
def test_unsorted_inputs_cost_waits_only_for_a_while(dlrm):
    model, workload, reference = dlrm
    inputs = workload.inputs(9)
    unsorted = inputs | {name: inputs[name][::-1] for name in ("tag", "tag_1")}
    assert_outputs(model(unsorted), reference(unsorted))
    with counting() as counts:
        assert_outputs(model(inputs), reference(inputs))
    assert counts["waits"] > 1 and costs(model, inputs) == (6, 0, 1)


# Device tensors and streams


def test_device_inputs_give_device_outputs(saved):
    model = tse.load(saved)
    first, second = (model(x0=on_gpu([i, -1]))["output_0"] for i in (1, 2))
    assert isinstance(first, tvm_ffi.Tensor) and first.device == tvm.cuda()
    del model
    gc.collect()
    assert [on_host({"": x})[""].tolist() for x in (first, second)] == [
        [[4, 5, 6, 7]],
        [[8, 9, 10, 11]],
    ]


def test_a_device_tensor_that_does_not_fit(saved):
    model = tse.load(saved)
    with pytest.raises(tse.InvalidInputError, match="'x0' is on a device.*int64 on cuda:0"):
        model(x0=on_gpu(np.int32([1])))
    with pytest.raises(tse.InvalidInputError, match=r"'x0' must be int64\[\?\], not \[1, 1\]"):
        model(x0=on_gpu([[1]]))
    with pytest.raises(tse.InvalidInputError, match=r"index 10 is not in \[0, 10\)"):
        model(x0=on_gpu([1, 10]))
    assert rows_of(model, on_gpu([-3, 1])) == [[4, 5, 6, 7]]


def test_inputs_of_every_form_beside_device_tensors(dlrm):
    model, workload, reference = dlrm
    inputs = workload.inputs(5)
    given = {name: array.tolist() for name, array in inputs.items() if not name.startswith("user")}
    given["user"] = (on_gpu(inputs["user"]), on_gpu(inputs["user_1"]), (5, 20))
    given["dense"] = inputs["dense"].astype("float64")
    given["tag_1"] = np.broadcast_to(inputs["tag_1"], inputs["tag_1"].shape)  # read-only
    assert_outputs(on_host(model(given)), reference(inputs))


def test_a_view_that_is_not_aligned():
    def bags(table, ids):
        return tf.reduce_sum(tf.gather(table, ids), 1), table

    model = tse.compile(trace(bags, ([10, 4], "float32"), ([None, None], "int32")), "cuda")
    table = on_gpu(np.float32([0, *TABLE.ravel()]))._create_view([10, 4], relative_byte_offset=4)
    outputs = on_host(model(x0=table, x1=[[1, 2]]))
    assert_outputs(outputs, {"output_0": TABLE[1:2] + TABLE[2:3], "output_1": TABLE})


class StillBeingWritten:
    """Another library's tensor, whose elements arrive on a stream of its own."""

    def __init__(self, elements):
        self._tensor, self._source = on_gpu(np.zeros_like(elements)), on_gpu(elements)
        addresses = (ctypes.c_void_p(x.data_ptr()) for x in (self._tensor, self._source))
        size, stream = ctypes.c_size_t(elements.nbytes), ctypes.c_void_p(SIDE_STREAM)
        assert cuda_standin.driver().cuMemcpyDtoDAsync_v2(*addresses, size, stream) == 0

    def __dlpack_device__(self):
        return self._tensor.__dlpack_device__()

    def __dlpack__(self, stream=None):
        assert stream not in (None, 0), "DLPack has the consumer name its stream"
        driver, event = cuda_standin.driver(), ctypes.c_void_p()
        driver.cuEventCreate(ctypes.byref(event), 0)
        driver.cuEventRecord(event, ctypes.c_void_p(SIDE_STREAM))
        driver.cuStreamWaitEvent(ctypes.c_void_p(stream), event, 0)
        return self._tensor.__dlpack__()


@needs_standin
@pytest.mark.parametrize("current", [0, SIDE_STREAM, SIDE_STREAM + 8])
def test_a_tensor_is_read_after_it_is_written(saved, current):
    model = tse.load(saved)
    for ids in ([2, 0], [1, 0], [2, 0]):  # the first call would wait anyway, to allocate
        given = StillBeingWritten(np.array(ids))
        with tvm_ffi.use_raw_stream(tvm.cuda(), current):
            assert rows_of(model, given) == TABLE[ids[:1]].tolist()
            assert rows_of(model, ids) == TABLE[ids[:1]].tolist()


@needs_standin
def test_a_tensor_of_tvm_ffi_is_read_on_its_current_stream(saved):
    model = tse.load(saved)
    for ids in ([2, 0], [1, 0], [2, 0]):
        given = StillBeingWritten(np.array(ids))
        with tvm_ffi.use_raw_stream(tvm.cuda(), SIDE_STREAM):
            assert rows_of(model, given._tensor) == TABLE[ids[:1]].tolist()


@pytest.mark.parametrize("options", [{}, {"relax_pipeline": "tvm_sparse"}])
def test_the_operators_under_stock_build(options):
    mod = relax_module(chain, unknown(2), unknown(1), tensor(2))
    run = stock(mod, targets.resolve("cuda"), **options)
    assert run(named([[0, 1], [1, 2]], [2, 3], [2, 3]))["output_0"].tolist() == CHAINED
    nothing = named(np.zeros((0, 2), int), np.zeros(0, int), [2, 3])
    assert run(nothing)["output_0"].tolist() == [[8, 0], [1, 8], [1, 0]]
    with pytest.raises(tse.InvalidInputError, match="row 3 is not in"):
        run(named([[0, 1], [2, 1]], [2, 3], [2, 3]))


@needs_standin
def test_under_stock_build_checks_wait_for_the_current_stream():
    mod = tse.from_tensorflow(trace(lambda ids: tf.gather(TABLE, ids), ([None], "int64")))
    run = stock(mod, targets.resolve("cuda"))
    with tvm_ffi.use_raw_stream(tvm.cuda(), SIDE_STREAM):
        with pytest.raises(tse.InvalidInputError, match="index 10 is not in"):
            run(named([1, 10]))


def test_a_long_loop_on_the_vm_takes_little_stack():
    model = on_the_vm(trace(count_to, ([], "int32")))
    assert on_a_small_stack(lambda: model(x0=3000))["output_1"] == 6000


# Devices and memory


def current_device():
    number = ctypes.c_int(-1)
    cuda_standin.driver().cuCtxGetDevice(ctypes.byref(number))
    return number.value


@needs_standin
def test_another_device_leaves_the_callers_current(saved):
    elsewhere, at_home = on_gpu([3], device=1), on_gpu([3], device=0)
    assert current_device() == 0
    model = tse.load(saved, device=1)
    assert model(x0=[3])["output_0"].tolist() == [[12, 13, 14, 15]]
    output = model(x0=elsewhere)["output_0"]
    assert (output.device, current_device()) == (tvm.cuda(1), 0)
    with pytest.raises(tse.InvalidInputError, match="on cuda:1"):
        model(x0=at_home)


def test_a_device_that_is_not_there(saved):
    with pytest.raises(tse.Error, match="has no CUDA device 99"):
        tse.load(saved, device=99)
    with pytest.raises(tse.Error, match="must be the number of a GPU"):
        tse.load(saved, device=-1)
    with pytest.raises(tse.Error, match="for a CPU, so it cannot run on device 1"):
        tse.compile(trace(tf.abs, ([], "float32")), device=1)


@needs_standin
def test_an_old_driver_is_named(saved):
    with cuda_standin.setting("driver_version", 11040):
        with pytest.raises(tse.Error, match="too old: it supports CUDA 11.4, .* needs CUDA 13"):
            tse.load(saved)


@needs_standin
def test_without_a_driver(saved):
    command = [sys.executable, "-m", "tvm_sparse_ext", "run", saved, "--inputs", "none.json"]
    ran = subprocess.run(
        command, env=cuda_standin.real_environment(), capture_output=True, text=True
    )
    assert ran.returncode and "for cuda, and this machine has no CUDA" in ran.stderr


@needs_standin
def test_the_extra_has_the_runtime_that_tvm_needs(tmp_path):
    """With a driver alone. NVIDIA's runtime then loads, though it will not take that driver."""
    (tmp_path / "libcuda.so.1").symlink_to(Path(os.environ[cuda_standin.VARIABLE], "libcuda.so.1"))
    script = """import tvm, tvm_sparse_ext.op
tvm.get_global_func("device_api.cuda")
print(open("/proc/self/maps").read())"""
    # Through the loader, so that it does not find the machine's own.
    loader = re.search(r"/\S*/ld-linux\S*", Path("/proc/self/maps").read_text())[0]
    command = [loader, "--inhibit-cache", sys.executable, "-c", script]
    mapped = subprocess.check_output(command, env={"LD_LIBRARY_PATH": tmp_path}, text=True)
    assert re.search(r"nvidia/\S*libcudart", mapped)


def ones_up_to(count):
    return tf.cumsum(tf.ones([count], "int64"))


@needs_standin
def test_running_out_of_memory_and_closing_leave_nothing():
    gc.collect()
    function = trace(ones_up_to, ([], "int32"))
    tse.compile(function, "cuda")(x0=0)  # and closing it frees the results of other tests
    gc.collect()
    with counting() as held:
        model = tse.compile(function, "cuda")
        with cuda_standin.setting("device_bytes", cuda_standin.counts().device_bytes + (1 << 20)):
            for given in (lambda x: x, on_gpu):
                with pytest.raises(tse.InvalidInputError, match="memory"):
                    model(x0=given(np.int32(1 << 20)))
                assert on_host(model(x0=given(np.int32(3))))["output_0"].tolist() == [1, 2, 3]
        del model
        gc.collect()
    assert [held[name] for name in ("device_bytes", "pinned_bytes", "modules")] == [0, 0, 0]


def test_calls_from_several_threads(saved):
    model = tse.load(saved)
    with ThreadPoolExecutor(4) as threads:
        results = threads.map(lambda i: rows_of(model, [i % 9 + 1] * i), range(1, 60))
        assert all(rows == [TABLE[i % 9 + 1].tolist()] * i for i, rows in enumerate(results, 1))


def test_from_c(exported, tmp_path):
    folder, workload = exported("wide_deep")
    tse.compile(folder, "cuda").save(tmp_path)
    inputs = workload.inputs(6)
    expected = reference_model(folder, tse.load(tmp_path).signature)(inputs)
    assert_outputs(c_calls.CModel(tmp_path)(inputs), expected)
    with pytest.raises(c_calls.Refused, match="has no CUDA device 99"):
        c_calls.CModel(tmp_path, flags=99 << 32)


def test_a_program_needs_neither_tvm_nor_the_toolkit(tmp_path):
    tse.compile(trace(positive_rows, ([None], "int64")), "cuda").save(tmp_path)
    ran = run_script(
        tmp_path,
        """
        import sys
        print(model(x0=[0, 1])["output_0"].sum(), "tvm_ffi" in sys.modules)
        print("libcudart" in open("/proc/self/maps").read())
        """,
    )
    assert ran.stdout.split() == ["22.0", "False", "False"], ran.stderr


# Kernels whose threads work together


def test_a_size_that_is_pinned_to_zero():
    specs = ([4, 3], "float32"), ([0], "int32"), ([0], "int64")
    model = tuned(trace(tf.sparse.segment_sum, *specs), "cuda")
    nothing = named(np.ones([4, 3], "float32"), np.int32([]), np.int64([]))
    assert model(nothing)["output_0"].shape == (0, 3)


def test_scans_and_counts_across_warps_tiles_and_chunks():
    def function(x):
        return tf.cumsum(x), tf.where(x > 2)

    model, rng = tuned(trace(function, ([None], "int64")), "cuda"), np.random.default_rng(0)
    for count in (0, 1, 31, 33, 256, 257, 4096, 4097, 20_000):
        x = rng.integers(-5, 9, count)
        assert_outputs(model(x0=x), {"output_0": x.cumsum(), "output_1": np.argwhere(x > 2)})


@pytest.mark.parametrize(
    ("left", "right", "dtype"),
    [
        ([1030, 19], [19, 1000], "float32"),  # large tiles, ragged at each edge
        ([70, 300], [300, 65], "float32"),
        ([33, 40], [40, 7], "float64"),
        ([9, 100], [100, 3], "float32"),
        ([2, 40, 5], [2, 5, 70], "float32"),
        ([50, 6, 8], [50, 8, 6], "float32"),
    ],
)
def test_products(left, right, dtype):
    rng = np.random.default_rng(0)
    x, y = (rng.standard_normal(shape).astype(dtype) for shape in (left, right))
    bias = rng.standard_normal(right[-1]).astype(dtype)
    specs = ([None, *left[1:]], dtype), ([None, *right[1:]] if len(right) > 2 else right, dtype)
    model = tse.compile(trace(lambda x, y: tf.nn.relu(x @ y + bias), *specs), "cuda")
    for order in cuda_standin.ORDERS[: 1 if x.size * right[-1] > 10**7 else 3]:
        with cuda_standin.in_order(order):
            assert_close(model(x0=x, x1=y)["output_0"], np.maximum(x @ y + bias, 0))


@pytest.mark.parametrize("width", [1, 6, 16, 200])
def test_bags_across_blocks(width):
    table = np.random.default_rng(0).standard_normal([50, width]).astype("float32")

    def function(indices, ids, shape):
        return tf.nn.safe_embedding_lookup_sparse(table, tf.SparseTensor(indices, ids, shape))

    model = tuned(trace(function, ([None, 2], "int64"), ([None], "int64"), ([2], "int64")), "cuda")
    rng = np.random.default_rng(width)
    lengths = rng.integers(0, 4, 600) * (np.arange(600) // 150 != 1)  # whole blocks are empty
    lengths[[0, 400]] = 0, 700
    indices = np.argwhere(np.arange(700) < lengths[:, None])
    ids, shape = rng.integers(-1, 50, len(indices)), np.array([600, 700])
    for order in (slice(None), np.roll(np.arange(len(ids)), 1), rng.permutation(len(ids))):
        expected = function(indices[order], ids[order], shape).numpy()
        assert_close(model(named(indices[order], ids[order], shape))["output_0"], expected)


@pytest.mark.parametrize(
    ("dtype", "ends"), [("float32", [-np.inf, np.inf]), ("uint32", [0, 2**32 - 1])]
)
def test_top_k_of_long_rows_with_ties(dtype, ends):
    model = tuned(trace(lambda x: tuple(tf.math.top_k(x, 7)), ([None, None], dtype)), "cuda")
    for length in (7, 15, 100, 5001):
        x = np.random.default_rng(length).integers(length // 3, size=[3, length]).astype(dtype)
        x[1], x[2, 3::50] = ends
        order = np.argsort(-x.astype("float64"), 1, kind="stable")[:, :7]
        assert_close(model(x0=x)["output_1"], order.astype("int32"))


# Tools


def test_the_bench_command(tmp_path, capsys):
    folder = save(tmp_path / "saved", lambda x: {"y": x + 1}, tf.TensorSpec([None], name="x"))
    np.savez(tmp_path / "inputs.npz", x=np.ones(3, "float32"))
    arguments = ["bench", str(folder), "--target", "cuda", "--inputs", str(tmp_path / "inputs.npz")]
    assert cli.main(arguments) == 0
    assert "kernels, each alone" in capsys.readouterr().out


def test_the_bundle_runs_with_numpy_alone(tmp_path):
    only = ["--only", "chain", "strings/sparse", "plain_lookup"]
    assert pack_bundle.main([str(tmp_path / "bundle.tar.xz"), "--rows", "20", *only]) == 0
    subprocess.run(["tar", "xf", "bundle.tar.xz"], cwd=tmp_path, check=True)
    for path in Path(np.__file__).parents[1].glob("numpy*"):
        (tmp_path / "bundle/site" / path.name).symlink_to(path)
    command = [
        sys.executable,
        "-S",
        "-E",
        "bundle/run_bundle.py",
        "--entries",
        "99",
        "--batches",
        "2",
    ]
    ran = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert re.match(r"(\d\d) of \1 checks agree", ran.stdout), ran.stdout + ran.stderr
    assert "DLRM of 26 columns, batch 2" in ran.stdout, ran.stderr
