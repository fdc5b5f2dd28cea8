"""A CUDA device for machines without one: a driver, a runtime and an nvcc that work on the CPU.

It runs the real generated source, and the real code that launches it. It cannot show nvcc's
arithmetic, a race that no order of whole threads has, or speed.
"""

import ctypes
import functools
import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
from contextlib import contextmanager, nullcontext
from pathlib import Path

from . import nvcc

VARIABLE = "CUDA_STANDIN"
ORDERS = FORWARD, BACKWARD, SCRAMBLED = range(3)
_HERE = Path(__file__).parent


def _longs(names):
    return [(name, ctypes.c_long) for name in names.split()]


class Counts(ctypes.Structure):
    _fields_ = _longs(
        """launches allocations frees uploads downloads waits pinned_bytes modules device_bytes
        launches_off_default_stream waits_off_default_stream"""
    )


class Settings(ctypes.Structure):
    _fields_ = _longs("order device_bytes driver_version")


def is_active():
    return VARIABLE in os.environ


@functools.cache
def driver():
    return ctypes.CDLL("libcuda.so.1")


def counts():
    return Counts.in_dll(driver(), "fake_counts")


@contextmanager
def counting():
    """Gives a dictionary, which afterwards has what each count has grown by."""
    before, grown = Counts.from_buffer_copy(counts()), {}
    yield grown
    grown.update((n, getattr(counts(), n) - getattr(before, n)) for n, _ in Counts._fields_)


def counts_of_a_call(model, inputs):
    """Once the model's memory has settled, and it has forgotten any irregular input."""
    for _ in range(20):
        with counting() as grown:
            model(inputs)
        if grown["allocations"] == 0 and grown["waits"] == 1:
            break
    return grown


@contextmanager
def setting(name, value):
    settings = Settings.in_dll(driver(), "standin_settings")
    earlier = getattr(settings, name)
    setattr(settings, name, value)
    try:
        yield
    finally:
        setattr(settings, name, earlier)


def in_order(order):
    """On a real device, this does nothing."""
    return setting("order", order) if is_active() else nullcontext()


def can_build():
    has_headers = importlib.util.find_spec("cuda") is not None  # from the extra of that name
    return sys.platform == "linux" and has_headers and shutil.which("g++") is not None


def build(folder):
    """Gives the variables that put a process on the stand-in."""
    from cuda.pathfinder import find_nvidia_header_directory

    from tvm_sparse_ext.cuda_toolkit import nvcc_path

    def compile_library(source, name, *more):
        flags = ["-std=c++17", "-O2", "-shared", "-fPIC", "-U_FORTIFY_SOURCE", "-I", headers]
        return ["g++", *flags, _HERE / source, f"-Wl,-soname,{name}", "-o", name, *more]

    folder, headers, real_nvcc = Path(folder), find_nvidia_header_directory("cudart"), nvcc_path()
    for header in ("device.h", "standin.h"):
        shutil.copy(_HERE / header, folder)
    (folder / "versions").write_text("libcudart.so.13 { global: cuda*; };")
    for command in [
        compile_library("driver.cc", "libcuda.so.1", "-ldl"),
        compile_library("runtime.cc", "libcudart.so.13", "-Wl,--version-script=versions"),
        ["g++", *nvcc.FLAGS, "device.h"],  # precompiles it
    ]:
        linked = ["libcuda.so.1"] if "libcudart.so.13" in command else []
        subprocess.run([*command, *linked], cwd=folder, check=True)
    script = shlex.join([sys.executable, "-IS", nvcc.__file__, str(folder), real_nvcc])
    (folder / "nvcc").write_text(f'#!/bin/sh\nexec {script} "$@"\n')
    (folder / "nvcc").chmod(0o755)
    paths = ("PATH", "LD_LIBRARY_PATH")
    return {
        VARIABLE: str(folder),
        "TVM_CUDA_COMPILE_MODE": "nvcc",  # for TVM's own pipeline
        **{name: ":".join(filter(None, [str(folder), os.environ.get(name)])) for name in paths},
    }


def activate(folder):
    """Puts this process, which must not have imported TVM, and its children on the stand-in."""
    os.environ.update(build(folder))
    for name in ("libcuda.so.1", "libcudart.so.13"):
        ctypes.CDLL(os.path.join(folder, name))


def real_environment():
    """This process's variables, without the stand-in."""
    folder = os.environ.get(VARIABLE)
    return {
        name: ":".join(part for part in value.split(":") if part != folder)
        for name, value in os.environ.items()
        if name not in (VARIABLE, "TVM_CUDA_COMPILE_MODE")
    }
