"""The kernels of a program for a GPU: their host code, which launches through the runtime library,
and their device code.

Each device function gains two first parameters: the status word, and the number of its launch,
which is zero in a careful run. A thread gives up by storing that number in the word. Later launches
then do nothing, since they may rely on what was checked. The threads of this one all go on, so that
none misses a barrier.
"""

from collections.abc import Sequence
from ctypes import sizeof
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx
from tvm.target import Target

from .. import cuda_toolkit
from ..ir.functions import pointer_variable
from ..ir.scalars import Expr, any_of, as_expr, dtype_of, equal, symbol, tensor_buffer
from ..kernels.language.builder import Builder
from ..kernels.language.gpu_host import GIVE_UP
from ..runtime.native import abi
from . import codegen
from .program.kernels import Kernel

DEVICE_CODE = "tse_device_code"

_LAUNCH_WORDS = [
    *(f"{level}Idx.{axis}" for level in ("block", "thread") for axis in "xyz"),
    "tirx.use_dyn_shared_memory",
]


def _guarded(function: tirx.PrimFunc) -> tirx.PrimFunc:
    k, pointer, number = Builder(), pointer_variable("int64"), symbol("launch")
    status = tensor_buffer([1], "int64", "status")
    k.emit(tirx.DeclBuffer(status, data=pointer))

    def give_up(statement: tirx.Evaluate) -> tirx.Stmt:
        operands = getattr(statement.value, "args", None)
        is_marker = operands and getattr(operands[0], "value", None) == GIVE_UP
        return tirx.BufferStore(status, number, [as_expr(0)]) if is_marker else statement

    first = k.let(status[0])
    with k.if_(any_of(equal(first, 0), equal(first, number))):
        k.emit(tvm_ffi.structural_map(function.body, (tirx.Evaluate, give_up)))
    parameters = [pointer, number, *function.params]
    return tirx.PrimFunc(parameters, k.finish(), function.ret_type, attrs=function.attrs)


def _launching(function: tirx.PrimFunc, device: dict[str, tirx.PrimFunc]) -> tirx.PrimFunc:
    """The host function, with an `abi.Launch` for each of TVM's calls of a device function."""

    def launch(statement: tirx.Evaluate) -> tirx.Stmt:
        name, *operands = getattr(statement.value, "args", None) or [None]
        if (callee := device.get(getattr(name, "value", ""))) is None:
            return statement
        k, count = Builder(), len(callee.params)
        tags = map(str, callee.attrs["tirx.kernel_launch_params"])
        sizes = dict(zip(tags, operands[count:], strict=True))
        shape = [sizes.get(tag, int("Idx" in tag)) for tag in _LAUNCH_WORDS]
        values = [k.text(name.value), *shape, count + 2, 0, 0, *operands[:count]]
        words = k.stack([sizeof(abi.Launch) // 8 + 2 * (count + 2)], "int64")
        for place, value in enumerate(values):
            k.store(words, place, _word(k, value))
        k.run(tirx.call_extern("int32", abi.LAUNCH, k.address(words.data)))
        return k.finish()

    return function.with_body(tvm_ffi.structural_map(function.body, (tirx.Evaluate, launch)))


def _word(k: Builder, value: Any) -> Expr:
    """The value in the first bytes of an int64."""
    value = as_expr(value)
    if not tvm.ir.is_prim_expr(value):
        value = k.address(value)
    elif "float" in dtype_of(value):
        value = tirx.reinterpret(f"uint{tvm.DataType(dtype_of(value)).bits}", value)
    return value.astype("int64")


def lower_kernels(kernels: Sequence[Kernel], target: Target) -> tuple[tvm.IRModule, str]:
    """The host functions, ready for LLVM, and the CUDA source."""
    host, device = codegen.split_kernels(kernels, target)
    host = {name: _launching(function, device) for name, function in host.items()}
    guarded = tvm.IRModule({name: _guarded(function) for name, function in device.items()})
    source = codegen.cuda_source(guarded, target) if device else ""
    return codegen.finish_host(tvm.IRModule(host), target), source


def kernel_code(kernels: Sequence[Kernel], target: Target) -> bytes:
    """One object with the host code of all, and the fat binary as `DEVICE_CODE`."""
    host, source = lower_kernels(kernels, target)
    binary = cuda_toolkit.compile_source(source, str(target.attrs["arch"])) if source else b"\0"
    data = f'@{DEVICE_CODE} = constant [{len(binary)} x i8] c"{codegen.escaped(binary)}", align 64'
    if not kernels:
        return codegen.llvm_code(data, target.host)
    return codegen.module_code(host, target.host, data)
