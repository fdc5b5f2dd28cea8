"""Sizes TVM's thread pool, which by default takes half the machine whatever the process may use."""

import math
import os
import threading
from pathlib import Path

from .tvm_runtime import global_function

_ALL_CORES = 1  # kBig

# TVM would pin the workers of every process to the same first cores, allowed or not.
os.environ.setdefault("TVM_BIND_THREADS", "0")


class _State(threading.local):
    #: The size of this thread's pool, or zero before it has one.
    pool = 0
    #: Whether it was last set up for a call that has the cores to itself.
    alone: bool | None = None


state = _State()
"""TVM keeps a pool for each calling thread."""

calls: list[None] = []
"""An item for each call in progress. A list, because appending and popping are atomic."""


def usable_cores() -> int:
    """The cores that affinity and a container's quota leave to this process."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    quota_files = [["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]]
    for names in quota_files:
        try:
            words = " ".join(Path("/sys/fs/cgroup", name).read_text() for name in names).split()
            quota, period = map(int, words)
        except (OSError, ValueError):  # no such controller, or "max"
            continue
        if quota > 0:
            return min(cores or 1, math.ceil(quota / period))
    return cores or 1


def thread_count() -> int:
    setting = os.environ.get("TVM_NUM_THREADS", "")
    return int(setting) if setting.isdecimal() and int(setting) > 0 else usable_cores()


def prepare() -> None:
    """Gives the calling thread all the cores, or only itself while other calls are running."""
    state.alone = len(calls) <= 1
    state.pool = state.pool or (thread_count() if state.alone else 1)
    threads = state.pool if state.alone else 1
    global_function("runtime.config_threadpool")(_ALL_CORES, threads, ["0"] * threads)


def _after_fork() -> None:
    calls.clear()
    # The child has the pool but not its threads, and would wait for them for ever.
    if state.pool:
        state.pool = 1
        prepare()


os.register_at_fork(after_in_child=_after_fork)
