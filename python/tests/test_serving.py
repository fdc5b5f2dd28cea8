"""A model in a server: threads, forks, memory, and other machines."""

import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf
from cases.table import LARGE, coo, integers, normal, shuffled
from harness import assert_outputs, forked_exit_code, named, oracle, run_script, trace

import tvm_sparse_ext as tse
from tvm_sparse_ext import api
from tvm_sparse_ext.backend import build, native, pipeline, targets
from tvm_sparse_ext.backend.weights import share

TABLE = normal(5000, 8)


def serve(indices, ids, shape):
    sparse = tf.SparseTensor(indices, ids, shape)
    filled = tf.sparse.fill_empty_rows(sparse, 0)[0]
    return tf.nn.safe_embedding_lookup_sparse(tf.constant(TABLE), sparse), filled.values


def request(count):
    return named(shuffled(coo(count, count, 4)), integers(-1, 5000, count), [count, 4])


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("serving") / "model.tvm"
    tse.compile(trace(serve, ([None, 2], "int64"), ([None], "int64"), ([2], "int64"))).save(folder)
    return folder


def test_many_threads_at_once(saved):
    model, requests = tse.load(saved), [request(n) for n in (1, 50, 3000, LARGE)]
    expected = [oracle(serve, *inputs.values()) for inputs in requests]

    def call(number):
        assert_outputs(model(requests[number % 4]), expected[number % 4])
        with pytest.raises(tse.InvalidInputError, match=f"index {5000 + number} "):
            model(named([[0, 0]], [5000 + number], [1, 1]))

    with ThreadPoolExecutor(8) as pool:
        assert len(list(pool.map(call, range(120)))) == 120


def test_a_forked_child_after_the_parent_has_run(saved):
    model, inputs = tse.load(saved), request(LARGE)
    expected = model(inputs)
    assert forked_exit_code(lambda: assert_outputs(model(inputs), expected)) == 0


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_stays_flat_over_a_million_calls(saved):
    script = """
        rng, requests = np.random.default_rng(0), []
        for number in range(1000):
            count = int(rng.integers(1, 400 if number % 50 == 0 else 12))
            rows = rng.integers(0, count + (number % 10 == 0), (count, 2))
            ids = rng.integers(0, 5000 + 999 * (number % 10 == 1), count)
            requests.append({"x0": rows, "x1": ids, "x2": np.array([count, count + 1])})
        sizes, failures = [], 0
        for _ in range(1000):
            for inputs in requests:
                try:
                    model(inputs)
                except tse.InvalidInputError:
                    failures += 1
            pages = int(open("/proc/self/statm").read().split()[1])
            sizes.append(pages * os.sysconf("SC_PAGESIZE"))
        print(failures, sizes[-1] - sizes[10])"""
    failures, growth = map(int, run_script(saved, script).stdout.split())
    assert failures > 50_000 and growth < 2**20


def test_loading_where_the_temporary_folder_forbids_executing(saved, tmp_path):
    mount = 'mount -t tmpfs -o noexec none "$TMPDIR" && exec "$@"'
    launcher = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, "sh"]
    environment = {**os.environ, "TMPDIR": str(tmp_path)}
    if not shutil.which("unshare") or subprocess.call([*launcher, "true"], env=environment):
        pytest.skip("cannot mount a folder in a namespace")
    tse.compile(trace(tf.negative, ([], "int32"))).save(saved.with_name("other.tvm"))
    script = f"""
        other = tse.load({str(saved.with_name("other.tvm"))!r})
        print(model(x0=[[0, 0]], x1=[7], x2=[1, 1])["output_1"], other(x0=3)["output_0"])"""
    assert run_script(saved, script, launcher=launcher, TMPDIR=str(tmp_path)).stdout == "[7] -3\n"


def test_a_kill_while_saving_leaves_the_earlier_model(saved, tmp_path):
    tse.load(saved).save(tmp_path / "model.tvm")
    script = f"""
        os.fsync = lambda _: os.kill(os.getpid(), 9)
        model.save({str(tmp_path / "model.tvm")!r})"""
    assert run_script(saved, script).returncode == -signal.SIGKILL
    assert_outputs(tse.load(tmp_path / "model.tvm")(request(9)), tse.load(saved)(request(9)))


@pytest.mark.parametrize("shape", [[10**13, 4], [2**62, 2**62], [2**63 - 1, 1], [-1, 4]])
def test_a_huge_shape_is_refused_under_a_memory_cap(saved, shape):
    script = f"""
        import resource
        resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31))
        try:
            model(x0=[[0, 0]], x1=[1], x2={shape})
        except tse.InvalidInputError:
            print(model(x0=[[0, 0]], x1=[1], x2=[1, 1])["output_1"])"""
    assert run_script(saved, script).stdout == "[1]\n"


def test_an_allocation_that_the_machine_refuses_leaks_nothing(tmp_path):
    def last(small, large):
        return tf.gather(tf.cumsum(tf.range(small)), tf.cumsum(tf.zeros([large], tf.int32))[-1])

    tse.compile(trace(last, ([], "int32"), ([], "int32"))).save(tmp_path / "model.tvm")
    script = """
        import resource
        resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31))
        for _ in range(300):
            try:
                model(x0=2**22, x1=2**30)
            except tse.InvalidInputError:
                pass
        print(model(x0=2**22, x1=5)["output_0"])"""
    assert run_script(tmp_path / "model.tvm", script).stdout == "0\n"


def test_cross_compiling_for_aarch64_gives_object_code(exported):
    target = targets.resolve(
        {"kind": "llvm", "mtriple": "aarch64-linux-gnu", "mcpu": "neoverse-n1"}
    )
    mod = tse.from_tensorflow(exported("safe_mean")[0])
    signature = api.signature_of(mod)
    program, weights = build.lower_to_program(pipeline.optimize(target)(mod), signature, target)
    units = native.model_units(program, signature, share(weights), target).values()
    for code in [*(generate() for generate in units), *native.runtime_objects("aarch64")]:
        assert code[:4] == b"\x7fELF" and code[18] == 183  # EM_AARCH64
    assert targets.platform_of(target).architecture == "aarch64"


def test_a_chain_of_20000_nodes():
    graph = tf.compat.v1.GraphDef()
    for number in range(20_001):
        node = graph.node.add(name=f"n{number}", op=["Identity", "Neg"][number % 50 == 1])
        if number:
            node.input.append(f"n{number - 1}")
    graph.node[0].op = "Placeholder"
    graph.node[0].attr["dtype"].type = tf.float32.as_datatype_enum
    model = tse.compile(graph, shape={"n0": [None]})
    assert model(n0=np.float32([1, -2]))["n20000"].tolist() == [1, -2]
