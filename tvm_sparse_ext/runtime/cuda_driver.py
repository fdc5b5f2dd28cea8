"""The few things that Python asks NVIDIA's driver itself."""

import ctypes
import functools
from collections.abc import Iterator
from contextlib import contextmanager

from ..errors import CUDA_DRIVER, NO_CUDA_DRIVER, OLD_CUDA_DRIVER, Error

_MAJOR, _MINOR = 75, 76  # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_...


@functools.cache
def _driver() -> ctypes.CDLL:
    try:
        driver = ctypes.CDLL(CUDA_DRIVER)
        driver.cuDriverGetVersion.restype = ctypes.c_int  # which a stub of it lacks
    except (OSError, AttributeError) as error:
        raise Error(NO_CUDA_DRIVER % error) from None
    return driver


def architecture() -> str | None:
    """That of the first GPU, such as `sm_90`, if there is one."""
    try:
        driver, device, digits = _driver(), ctypes.c_int(), (ctypes.c_int(), ctypes.c_int())
    except Error:
        return None
    if driver.cuInit(0) or driver.cuDeviceGet(ctypes.byref(device), 0):
        return None
    for digit, attribute in zip(digits, (_MAJOR, _MINOR), strict=True):
        driver.cuDeviceGetAttribute(ctypes.byref(digit), attribute, device)
    return f"sm_{digits[0].value}{digits[1].value}"


def require_release(major: int) -> None:
    version = ctypes.c_int()
    _driver().cuDriverGetVersion(ctypes.byref(version))
    if version.value // 1000 < major:
        raise Error(OLD_CUDA_DRIVER % (version.value // 1000, version.value % 1000 // 10, major))


@contextmanager
def keeping_current_device() -> Iterator[None]:
    """TVM makes its device the current one, and leaves it so."""
    context = ctypes.c_void_p()
    _driver().cuCtxGetCurrent(ctypes.byref(context))
    try:
        yield
    finally:
        _driver().cuCtxSetCurrent(context)
