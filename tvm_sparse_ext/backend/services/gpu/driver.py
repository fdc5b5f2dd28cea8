"""NVIDIA's driver, which is loaded when a model needs it. Its functions give 0, or an error."""

from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import Structure
from typing import Any

from ....errors import CUDA_DRIVER
from ....ir.scalars import Expr, select
from ....runtime.native.abi import Word, fields
from ...code import At, Code, Routine, Variable
from ..records import GpuWork

OUT_OF_MEMORY, NON_BLOCKING = 2, 1  # CUDA_ERROR_OUT_OF_MEMORY, CU_STREAM_NON_BLOCKING

_PLAIN = """cuInit cuDriverGetVersion cuGetErrorString cuDeviceGet cuDeviceGetCount
    cuDevicePrimaryCtxRetain cuModuleLoadData cuModuleUnload cuModuleGetFunction cuLaunchKernel
    cuStreamCreate cuStreamSynchronize cuMemFreeHost cuMemsetD8Async""".split()
_REVISED = """cuCtxPushCurrent cuCtxPopCurrent cuStreamDestroy cuMemAlloc cuMemFree cuMemAllocHost
    cuMemcpyHtoDAsync cuMemcpyDtoHAsync cuMemcpyDtoDAsync""".split()
_SYMBOLS = {name: name for name in _PLAIN} | {name: f"{name}_v2" for name in _REVISED}
_RTLD_NOW = 2


class _Functions(Structure):
    _fields_ = fields(*_SYMBOLS)


FUNCTIONS = Variable("tse.cuda", _Functions)


@Routine
def load(c: Code) -> None:
    """Loads the driver, and says whether it could. Otherwise `dlerror` says why not."""
    library, functions = c.invoke("dlopen", CUDA_DRIVER, _RTLD_NOW), c.variable(FUNCTIONS)
    c.give_unless(library)
    for name, symbol in _SYMBOLS.items():
        address = c.invoke("dlsym", library, symbol)
        setattr(functions, name, address)
        c.give_unless(address)
    c.give(True)


def call(c: Code, name: str, *arguments: Any) -> Expr:
    return c.invoke(getattr(c.variable(FUNCTIONS), name), *arguments, result="int32")


def note(work: At[GpuWork], error: Expr) -> None:
    """Keeps a call's first error for its next wait, so that launches and copies need no test."""
    work.error = select(work.error > 0, work.error, error)


def enqueue(c: Code, work: At[GpuWork], name: str, *arguments: Any) -> None:
    note(work, call(c, name, *arguments, work.stream))


def describe(c: Code, error: Expr) -> Expr:
    text = c.new(Word)
    call(c, "cuGetErrorString", error, text)
    return c.let(select(c.is_set(text[0]), text[0], c.word("an unknown error")))


@contextmanager
def on_device(c: Code, context: Expr) -> Iterator[None]:
    """Makes the context current. The caller's own is restored afterwards, so the routine must not
    end in here."""
    failed = call(c, "cuCtxPushCurrent", context)
    yield
    with c.unless(failed):
        call(c, "cuCtxPopCurrent", c.new(Word))
