"""The stand-in for CUDA shows the faults that the other tests rely on it to show."""

import ctypes

import cuda_standin
import numpy as np
import pytest
from harness import on_gpu

from tvm_sparse_ext import cuda_toolkit

pytestmark = pytest.mark.skipif(not cuda_standin.is_active(), reason="it is not in use")
ILLEGAL_ADDRESS = 700
ROTATE = """__shared__ int ring[64]; ring[threadIdx.x] = x[threadIdx.x]; {}
    x[threadIdx.x] = ring[(threadIdx.x + 1) % 64];"""


def launched(body, order=cuda_standin.FORWARD):
    """The driver's error, and what 64 threads have made of the numbers up to 64."""
    driver, x = cuda_standin.driver(), on_gpu(np.arange(64, dtype="int32"))
    image = cuda_toolkit.compile_source(
        f'extern "C" __global__ void f(int* x) {{ {body} }}', "sm_90"
    )
    module, function, address = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_void_p(x.data_ptr())
    assert driver.cuModuleLoadData(ctypes.byref(module), image) == 0
    assert driver.cuModuleGetFunction(ctypes.byref(function), module, b"f") == 0
    arguments = ctypes.byref(ctypes.pointer(address))
    assert driver.cuLaunchKernel(function, 1, 1, 1, 64, 1, 1, 0, None, arguments, None) == 0
    with cuda_standin.in_order(order):
        error = driver.cuStreamSynchronize(None)
    driver.cuModuleUnload(module)
    return error, x.numpy().tolist()


@pytest.mark.parametrize("order", cuda_standin.ORDERS)
def test_a_missing_barrier_shows(order):
    rotated = [*range(1, 64), 0]
    assert launched(ROTATE.format("__syncthreads();"), order) == (0, rotated)
    assert launched(ROTATE.format(""), order)[1] != rotated


def test_a_shuffle_stays_in_its_warp():
    body = "x[threadIdx.x] = __shfl_up_sync(~0u, x[threadIdx.x], 1);"
    assert launched(body, cuda_standin.SCRAMBLED) == (0, [0, *range(31), 32, *range(32, 63)])


@pytest.mark.parametrize(
    "body",
    [
        "x[threadIdx.x + 1] = 0;",
        "*(long*)(x + 1) = 0;",
        "__shared__ int few[8]; few[threadIdx.x] = 0;",
        "if (threadIdx.x < 40) __syncthreads();",
    ],
)
def test_faults(body):
    assert launched(body)[0] == ILLEGAL_ADDRESS
