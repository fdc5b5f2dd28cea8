"""Inputs that are on a GPU already."""

from typing import Any

import numpy as np

from ...errors import InvalidInputError
from ..native.abi import CUDA_DEVICE
from ..signature import TensorSpec
from .arrays import check_shape

_DEFAULT_STREAM = 1  # DLPack's number for it


def is_on_gpu(value: Any) -> bool:
    if type(value) is np.ndarray or not hasattr(value, "__dlpack_device__"):
        return False
    if hasattr(value, "__arrow_c_array__"):  # which may raise for a type that DLPack lacks
        return False
    return bool(value.__dlpack_device__()[0] == CUDA_DEVICE)


def ordered(spec: TensorSpec, value: Any, number: int, stream: int) -> Any:
    """The tensor as one of tvm-ffi's, which work on this stream may read. Its library has the
    stream wait for whatever is still writing it."""
    import tvm_ffi

    if value.__dlpack_device__()[1] != number or spec.dtype == "string":
        raise unfit(spec, number)
    tensor = tvm_ffi.from_dlpack(value.__dlpack__(stream=stream or _DEFAULT_STREAM))
    check_shape(spec, tensor)
    if str(tensor.dtype) != spec.dtype or not tensor.is_contiguous():
        raise unfit(spec, number)
    return tensor


def unfit(spec: TensorSpec, number: int) -> InvalidInputError:
    return InvalidInputError(
        f"input {spec.name!r} is on a device, "
        f"so it must be contiguous {spec.dtype} on cuda:{number}"
    )
