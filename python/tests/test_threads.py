"""The thread pool, with default settings, each time in a process of its own."""

import os
import shutil
import subprocess

import pytest
import tensorflow as tf
from harness import run_script, trace

import tvm_sparse_ext as tse

PRELUDE = """
import glob, sys, threading, time
x = {"x0": np.linspace(0, 1, 400_000, dtype="float32")}
def workers():
    names = (open(path).read() for path in glob.glob("/proc/self/task/*/comm"))
    return sum(name == "tvm-sparse\\n" for name in names)
def call(model=model):
    assert np.allclose(model(x)["output_0"], np.tanh(x["x0"]), atol=1e-6)
def settled():
    time.sleep(0.3)  # for new workers to have named themselves
    return workers()
"""
CORES = len(os.sched_getaffinity(0))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("threads")
    tse.compile(trace(tf.tanh, ([None], "float32"))).save(folder)
    return folder


def printed(saved, script, launcher=(), **environment):
    result = run_script(saved, PRELUDE, script, launcher=launcher, **environment)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout.split()


def test_many_models_and_many_short_lived_callers_share_one_pool(saved):
    script = f"""
        models = [tse.load({str(saved)!r}, threads=3) for _ in range(5)]
        call(models[0])
        threads = [threading.Thread(target=call, args=[m]) for m in models * 20]
        for thread in threads: thread.start()
        for thread in threads: thread.join()
        print(settled())"""
    assert printed(saved, script) == ["2"]


def test_idle_workers_sleep(saved):
    script = """
        call(); settled()
        tasks = [p for p in glob.glob("/proc/self/task/*") if "sparse" in open(p + "/comm").read()]
        print(*(open(task + "/stat").read().split()[2] for task in tasks))"""
    assert printed(saved, script, TVM_NUM_THREADS="3") == ["S", "S"]


@pytest.mark.parametrize(
    ("option", "variable", "expected"),
    [(None, "4", 3), (2, "4", 1), (1, "", 0), (None, "junk", None), (None, "0", None)],
)
def test_the_number_of_threads(saved, option, variable, expected):
    script = f"call(tse.load({str(saved)!r}, threads={option})); print(settled())"
    [count] = printed(saved, script, TVM_NUM_THREADS=variable)
    assert int(count) == expected or (expected is None and int(count) < CORES)


@pytest.mark.parametrize("threads", [0, -1, 1.5, "2"])
def test_a_bad_number_of_threads(saved, threads):
    with pytest.raises(tse.Error, match="threads must be a positive integer"):
        tse.load(saved, threads=threads)


def test_the_default_follows_affinity(saved):
    launcher = ["taskset", "-c", str(min(os.sched_getaffinity(0)))]
    assert printed(saved, "call(); print(settled())", launcher, TVM_NUM_THREADS="") == ["0"]


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/a/b", {"cpu.max": "max 100000", "a/b/cpu.max": "50000 100000"}, 1),
        ("0::/a/b", {"a/cpu.max": "100000 100000", "a/b/cpu.max": "max 100000"}, 1),
        ("0::/a/b", {"c/cpu.max": "100000 100000", "a/b/cpu.max": "150000 100000"}, 2),
        ("0::/elsewhere", {"cpu.max": "100000 100000"}, 1),
        ("4:cpu,cpuacct:/a", {"cpu/a/cpu.cfs_quota_us": "9", "cpu/a/cpu.cfs_period_us": "10"}, 1),
        ("4:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "10"}, CORES),
    ],
)
def test_the_default_follows_the_process_s_own_cgroup(saved, tmp_path, membership, files, cores):
    for name, text in {**files, "membership": f"9:pids:/other\n{membership}"}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    # In a mount namespace of its own, these files stand for the kernel's.
    mounts = 'mount --bind "$0" /sys/fs/cgroup && mount --bind "$0/membership" /proc/$$/cgroup'
    launcher = [
        "unshare",
        "--map-root-user",
        "--mount",
        "sh",
        "-c",
        f'{mounts} && exec "$@"',
        tmp_path,
    ]
    if not shutil.which("unshare") or subprocess.call([*launcher, "true"]):
        pytest.skip("cannot mount a folder in a namespace")
    [count] = printed(saved, "call(); print(settled())", launcher, TVM_NUM_THREADS="")
    assert int(count) == min(cores, CORES) - 1


def test_forking_while_other_threads_call(saved):
    script = """
        def serve():
            while True: call()
        for _ in range(3): threading.Thread(target=serve, daemon=True).start()
        for _ in range(10):
            if not (child := os.fork()):
                thread = threading.Thread(target=call); thread.start(); thread.join()
                sys.exit(len(os.listdir("/proc/self/task")) < 3)  # it has a pool of its own
            print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)"""
    # The parent then exits during its threads' calls.
    environment = {"TVM_NUM_THREADS": "3", "PYTHONWARNINGS": "ignore"}
    assert printed(saved, script, **environment) == ["0"] * 10


def test_a_call_does_not_wait_for_workers_that_cannot_start(saved):
    script = """
        import resource
        size = int(open("/proc/self/statm").read().split()[0]) * os.sysconf("SC_PAGESIZE")
        resource.setrlimit(resource.RLIMIT_AS, (size + 2**28, -1))  # too little for a stack
        call(); print(settled())"""
    launcher = ["sh", "-c", 'ulimit -s 1048576 && exec "$@"', "sh"]
    assert printed(saved, script, launcher, TVM_NUM_THREADS="3") == ["0"]


def test_other_threads_run_during_a_call(saved):
    script = """
        sys.setswitchinterval(1000)  # so only a call that lets go of the GIL lets the other run
        go, ran = threading.Event(), []
        threading.Thread(target=lambda: go.wait() and ran.append(1)).start()
        go.set()
        for _ in range(5000):
            if not ran: model(x)
        print(len(ran))"""
    assert printed(saved, script) == ["1"]
