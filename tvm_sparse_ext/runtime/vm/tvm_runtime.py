"""TVM's runtime library, used without the `tvm` package, which would load the compiler too."""

import ctypes
import functools
import importlib.metadata
import importlib.util
import threading
import types
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import tvm_ffi
from tvm_ffi.libinfo import load_lib_ctypes

from ...cuda_toolkit import INSTALL
from ...errors import NO_CUDA_DEVICE, Error, register_with_tvm
from .. import cuda_driver
from ..libraries import library_file
from ..signature import numpy_dtype

_NUMPY = np.lib.NumpyVersion(np.__version__)
_CUDA_RELEASE = 13  # that TVM's wheel is built with
_POOLED_ALLOCATOR = 2
_EXISTS = 0  # kExist
COMPILE_CALLBACK = "tvm_callback_cuda_compile"
_callback_lock = threading.Lock()

register_with_tvm(tvm_ffi)
member = tvm_ffi.get_global_func("ffi.ArrayGetItem")
"""`array[i]`, in a fifth of the time."""


def tvm_version() -> str:
    return importlib.metadata.version("apache-tvm")


@functools.cache
def _load_library(name: str) -> None:
    spec = importlib.util.find_spec("tvm")
    if spec is None or spec.origin is None:
        raise Error("TVM's runtime is not installed")
    load_lib_ctypes("tvm", name, "RTLD_GLOBAL", extra_lib_paths=[Path(spec.origin).parent / "lib"])


@functools.cache
def global_function(name: str) -> Any:
    _load_library("tvm_runtime")
    return tvm_ffi.get_global_func(name)


def _open_library(library: bytes) -> Any:
    """The library as a module, which is unloaded with its last user."""
    with library_file("model.so", library) as path:
        return tvm_ffi.load_module(path, keep_module_alive=False)


def start_machine(library: bytes, device: tvm_ffi.Device) -> Any:
    """A virtual machine for an exported library."""
    _load_library("tvm_runtime")
    try:
        module = _open_library(library)
    except (OSError, RuntimeError) as error:
        raise Error(f"cannot load the model's code through a temporary folder: {error}") from None
    machine = module["vm_load_executable"]()
    host = tvm_ffi.device("cpu")
    devices = [device] if device == host else [device, host]
    machine["vm_initialization"](
        *(n for d in devices for n in (d.dlpack_device_type(), d.index, _POOLED_ALLOCATOR))
    )
    return machine


def load_cuda_runtime() -> None:
    """Loads TVM's CUDA runtime. That finds NVIDIA's where the system keeps libraries, but not in
    the extra."""
    _load_library("tvm_runtime")
    cuda_driver.require_release(_CUDA_RELEASE)
    with suppress(OSError, RuntimeError):
        return _load_library("tvm_runtime_cuda")
    try:
        from cuda.pathfinder import load_nvidia_dynamic_lib

        load_nvidia_dynamic_lib("cudart")
        _load_library("tvm_runtime_cuda")
    except (ImportError, OSError, RuntimeError) as error:
        raise Error(f"TVM needs CUDA {_CUDA_RELEASE}'s runtime; {INSTALL}: {error}") from None


def cuda_device(number: int) -> tvm_ffi.Device:
    """The GPU, or an error that says what is missing."""
    load_cuda_runtime()
    device = tvm_ffi.device("cuda", number)
    if not global_function("runtime.GetDeviceAttr")(device.dlpack_device_type(), number, _EXISTS):
        raise Error(NO_CUDA_DEVICE % (number, "TVM does not find it"))
    return device


@contextmanager
def compiled_kernels(binary: bytes) -> Iterator[None]:
    """While a library loads, answers its request to compile its CUDA source with `binary`."""
    with _callback_lock:
        earlier = tvm_ffi.get_global_func(COMPILE_CALLBACK, allow_missing=True)
        tvm_ffi.register_global_func(COMPILE_CALLBACK, lambda _source: binary, override=True)
        try:
            yield
        finally:
            if earlier is None:
                tvm_ffi.remove_global_func(COMPILE_CALLBACK)
            else:
                tvm_ffi.register_global_func(COMPILE_CALLBACK, earlier, override=True)


def synchronize(device: tvm_ffi.Device, stream: int = 0) -> None:
    global_function("runtime.Device_StreamSync")(device, stream)


def is_native(dtype: str) -> bool:
    """Whether NumPy can pass this type by DLPack, which it cannot for bfloat16 and float8."""
    return dtype != "string" and numpy_dtype(dtype).isbuiltin == 1


def read_only_tensor(array: np.ndarray) -> Any:
    """A tensor on the memory of an array that cannot be written, such as mapped weights."""
    if _NUMPY >= "2.1.0":
        return tvm_ffi.from_dlpack(array.__dlpack__(max_version=(1, 0)))
    # Earlier releases export only writable arrays. No kernel writes to its inputs.
    interface = {**array.__array_interface__, "data": (array.ctypes.data, False)}
    writable = np.asarray(types.SimpleNamespace(__array_interface__=interface, owner=array))
    return tvm_ffi.from_dlpack(writable)


array_view = np.from_dlpack if _NUMPY >= "2.2.5" else lambda x: np.from_dlpack(x).copy()
"""A tensor on the host as a writable array. Earlier releases of NumPy give read-only views."""


def squeezed(tensor: Any, axes: Sequence[int]) -> Any:
    """An array or a device tensor without those of `axes` that have size 1."""
    shape = [size for axis, size in enumerate(tensor.shape) if size != 1 or axis not in axes]
    if isinstance(tensor, np.ndarray):
        return tensor.reshape(shape)
    return global_function("vm.builtin.reshape")(tensor, tvm_ffi.Shape(shape))


def to_tensor(array: np.ndarray, device: tvm_ffi.Device) -> Any:
    """A copy of a contiguous array of any type."""
    dtype = tvm_ffi.dtype(array.dtype.name)
    tensor = global_function("runtime.TVMTensorAllocWithScope")(
        tvm_ffi.Shape(array.shape), dtype, device, None
    )
    _copy_bytes("runtime.TVMTensorCopyFromBytes", tensor, array)
    return tensor


def to_array(tensor: Any) -> np.ndarray:
    """A copy of a tensor of any type, from any device."""
    array = np.empty(tensor.shape, str(tensor.dtype))
    _copy_bytes("runtime.TVMTensorCopyToBytes", tensor, array)
    return array


def _copy_bytes(function: str, tensor: Any, array: np.ndarray) -> None:
    if array.size:
        global_function(function)(tensor, ctypes.c_void_p(array.ctypes.data), array.nbytes)
