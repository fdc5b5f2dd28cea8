"""Lets TVM's own builds and tensors use the extra `cuda`, where TVM does not look."""

import importlib.util
import os
from contextlib import suppress
from pathlib import Path

import tvm
from tvm.support import nvcc

from .. import cuda_toolkit
from ..errors import Error
from ..runtime import cuda_driver
from ..runtime.vm.tvm_runtime import COMPILE_CALLBACK, load_cuda_runtime


def _tvm_finds_a_toolkit() -> bool:
    """Whether TVM finds a CUDA toolkit. It knows only the layouts of NVIDIA's installer and of
    conda."""
    with suppress(RuntimeError):
        return any(Path(nvcc.find_cuda_path()).glob("targets/*/include/cuda_runtime.h"))
    return False


def _compile(source: str) -> bytes:
    """Compiles TVM's CUDA source. TVM asks while it builds if there is a driver, and otherwise when
    the library is loaded."""
    if "TVM_CUDA_COMPILE_MODE" in os.environ or _tvm_finds_a_toolkit():
        return nvcc.tvm_callback_cuda_compile(source)
    target = tvm.target.Target.current(allow_none=True)
    architecture = (target and target.attrs.get("arch")) or cuda_driver.architecture()
    return cuda_toolkit.compile_source(str(source), str(architecture))


def use_the_extra() -> None:
    if importlib.util.find_spec("cuda") is None:
        return
    with suppress(Error):  # no driver
        load_cuda_runtime()
    if tvm.get_global_func(COMPILE_CALLBACK).same_as(nvcc.tvm_callback_cuda_compile):
        tvm.register_global_func(COMPILE_CALLBACK, _compile, override=True)
