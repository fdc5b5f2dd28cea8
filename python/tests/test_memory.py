"""What a process holds after results, requests and models have gone."""

import numpy as np
import pytest
import tensorflow as tf
from cases.table import normal
from harness import run_script, trace

import tvm_sparse_ext as tse

PRELUDE = """
def megabytes():
    return int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGESIZE") >> 20
def call(count, model=model):
    return model(x0=np.int32(count))["output_0"]
call(1); start = megabytes()
"""


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """It has 32 MB of weights, and two intermediates as large as its result."""
    table, folder = tf.constant(normal(8_000_000)), tmp_path_factory.mktemp("memory")

    def function(count):
        return tf.gather(table, tf.cumsum(tf.cumsum(tf.ones([count], tf.int32)) % 2) % 8_000_000)

    tse.compile(trace(function, ([], "int32"))).save(folder)
    return folder


def numbers(saved, script):
    result = run_script(saved, PRELUDE, script)
    assert result.stderr == ""
    return list(map(int, result.stdout.split()))


@pytest.mark.parametrize(("count", "results"), [(32, 100_000), (2500, 4000), (10**6, 10)])
def test_a_result_takes_the_memory_of_its_size(saved, count, results):
    script = f"kept = [call({count}) for _ in range({results})]; print(megabytes() - start)"
    [held] = numbers(saved, script)
    assert held <= 15 + results * (4 * count + 250) * 1.05 / 2**20


def test_one_huge_request_gives_its_memory_back(saved):
    script = "y = call(30_000_000); print(megabytes() - start); del y; print(megabytes() - start)"
    with_result, without = numbers(saved, script)
    assert 100 < with_result < 130 and without < 5


def test_large_requests_keep_their_memory_only_while_they_come(saved):
    script = """
        for _ in range(3): call(10_000_000)
        print(megabytes() - start)
        for _ in range(100): call(5)
        print(megabytes() - start)"""
    during, after = numbers(saved, script)
    assert during > 70 and after < 5


def test_a_dropped_model_is_unloaded_and_its_outputs_stay(saved):
    script = f"""
        files = len(os.listdir("/proc/self/fd"))
        outputs = [call(1_000_000, tse.load({str(saved)!r}))[:3] for _ in range(3)]
        outputs += [call(3, tse.load({str(saved)!r})) for _ in range(30)]
        libraries = {{line.split()[4] for line in open("/proc/self/maps") if "model.so" in line}}
        print(len(libraries), len(os.listdir("/proc/self/fd")) - files, megabytes() - start)
        assert all(np.array_equal(output, call(3)) for output in outputs)"""
    libraries, files, held = numbers(saved, script)
    assert (libraries, files) == (1, 0) and held < 25


def test_results_never_share_memory_with_later_calls(saved):
    model = tse.load(saved)
    sizes = [3, 600, 100_000, 90_000, 600, 3, 100_000]
    results = [model(x0=size)["output_0"] for size in sizes]
    copies = [result.copy() for result in results]
    for size in sizes:
        model(x0=size)["output_0"][:] = np.nan
    assert all(map(np.array_equal, results, copies))
