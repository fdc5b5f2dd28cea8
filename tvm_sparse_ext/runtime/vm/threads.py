"""Sizes TVM's thread pool, which by default takes half the machine whatever the process may use."""

import math
import os
import threading
from pathlib import Path

from .. import host
from .tvm_runtime import global_function

_ALL_CORES = 1  # kBig

# TVM would pin the workers of every process to the same first cores, allowed or not.
os.environ.setdefault("TVM_BIND_THREADS", "0")


class _State(threading.local):
    #: The size of this thread's pool, or zero before it has one.
    pool = 0
    #: What it was last set up for: whether the call has the cores to itself, and its `threads=`.
    setting: tuple[bool, int | None] | None = None


state = _State()
"""TVM keeps a pool for each calling thread."""

calls: list[None] = []
"""An item for each call in progress. A list, because appending and popping are atomic."""


def usable_cores() -> int:
    """The cores that affinity and a container's quota leave to this process."""
    cores = host.core_count()
    quota_files = [["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]]
    for names in quota_files:
        try:
            words = " ".join(Path("/sys/fs/cgroup", name).read_text() for name in names).split()
            quota, period = map(int, words)
        except (OSError, ValueError):  # no such controller, or "max"
            continue
        if quota > 0:
            return min(cores, math.ceil(quota / period))
    return cores


def thread_count() -> int:
    setting = os.environ.get("TVM_NUM_THREADS", "")
    return int(setting) if setting.isdecimal() and int(setting) > 0 else usable_cores()


def prepare(most: int | None = None) -> None:
    """Gives the calling thread all the cores, or only itself while other calls are running."""
    alone = len(calls) <= 1
    state.setting = alone, most
    state.pool = state.pool or ((most or thread_count()) if alone else 1)
    threads = min(state.pool, most or state.pool) if alone else 1
    global_function("runtime.config_threadpool")(_ALL_CORES, threads, ["0"] * threads)


def _after_fork() -> None:
    calls.clear()
    # The child has the pool but not its threads, and would wait for them for ever.
    if state.pool:
        state.pool = 1
        prepare()


os.register_at_fork(after_in_child=_after_fork)
