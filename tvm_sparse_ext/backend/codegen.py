"""From TIR and LLVM IR to machine code. This is `tirx.build` taken apart, and so the place that
knows most about TVM's own pipeline."""

import functools
import re
import tempfile
from collections.abc import Sequence
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx
from tvm.target import Target

from ..ir.functions import kernel_with_body, never_inlined
from ..ir.scalars import Expr
from ..ir.targets import target_architecture
from ..kernels.language.float_mode import flushing_in_workers
from .program.kernels import THREAD_COUNT, Kernel

NEEDLESS_PASSES = [
    *("s_tir.CompactBufferAllocation", "s_tir.HoistIfThenElse", "s_tir.InjectPermutedLayout"),
    *("s_tir.RenormalizeSplitPattern", "s_tir.StmtSimplify"),
    *("tirx.CommonSubexprElim", "tirx.RemoveNoOp"),
]
"""These take most of the time, and do nothing for scheduled kernels that LLVM or nvcc does not."""

THREADS = "tse_threads"
"""What a native library's kernels call instead of `THREAD_COUNT`."""

_PLAIN_CONVENTION = 1  # any but the default makes MakePackedAPI leave a function alone


def _bound(mod: tvm.IRModule, target: Target) -> tvm.IRModule:
    return tirx.transform.BindTarget(target.with_host(target))(mod)


def lower_kernels(kernels: Sequence[Kernel], target: Target, is_native: bool) -> tvm.IRModule:
    """The kernels, ready for LLVM."""

    def without_tvm(call: Expr) -> Expr:
        is_count = bool(call.args) and getattr(call.args[0], "value", None) == THREAD_COUNT
        is_packed = call.op.name == "tirx.tvm_call_packed"
        return tirx.call_extern("int32", THREADS) if is_packed and is_count else call

    mod = tvm.IRModule()
    for kernel in kernels:
        body = flushing_in_workers(kernel.function.body, target_architecture(target))
        if is_native and kernel.counts_threads:
            body = tvm_ffi.structural_map(body, (tvm.ir.Call, without_tvm))
        function = kernel.function.with_body(body)
        if not is_native:  # where it is in one module with its caller
            function = kernel_with_body(function, never_inlined(f"kernel.{kernel.name}", body))
        attributes = {"global_symbol": kernel.symbol, "calling_conv": _PLAIN_CONVENTION}
        mod[kernel.symbol] = function.with_attrs(attributes)
    with target, tvm.transform.PassContext(disabled_pass=NEEDLESS_PASSES):
        passes, finalize, _ = tirx.get_tir_pipeline("s_tir")
        mod = finalize()(passes(_bound(mod, target)))
    return tvm.IRModule({n: f.without_attr("tirx.is_entry_func") for n, f in mod.functions_items()})


def lower_routines(mod: tvm.IRModule, target: Target) -> tvm.IRModule:
    """What `code.module_of` gives, ready for LLVM. Only divisions and the like are rewritten."""
    return tirx.transform.LowerIntrin()(_bound(mod, target))


def llvm_module(mod: tvm.IRModule, target: Target) -> Any:
    return tvm.get_global_func("target.build.llvm")(mod, target)


def object_code(module: Any) -> bytes:
    with tempfile.NamedTemporaryFile(suffix=".o") as file:
        module.write_to_file(file.name)
        return file.read()


def _parsed(text: str) -> Any:
    with tempfile.NamedTemporaryFile("w", suffix=".ll") as file:
        file.write(text)
        file.flush()
        return tvm.get_global_func("ffi.Module.load_from_file.ll")(file.name, "ll")


def _edited(text: str, pattern: str, replacement: str) -> str:
    """LLVM IR with a pattern replaced, but not in its strings, which hold a model's names."""
    found = re.compile(f'"[^"]*"|({pattern})', re.MULTILINE)
    return found.sub(lambda match: match[0] if match[1] is None else replacement, text)


def _without_debugging(module: Any) -> str:
    """The module's LLVM IR. TVM's debugging information only slows the code generator."""
    return _edited(module.inspect_source("ll"), r",? !dbg !\d+|^ *#dbg_.*\n", "")


def kernel_code(kernel: Kernel, target: Target) -> bytes:
    text = _without_debugging(llvm_module(lower_kernels([kernel], target, is_native=True), target))
    # TVM leaves the bodies of parallel loops without symbols, and they are what a profile is about.
    text = _edited(text, "^define private(?=.*@__tvm_parallel_lambda)", "define internal")
    text = _edited(text, "@__tvm_parallel_lambda", f"@kernel.{kernel.name}.parallel")
    return object_code(_parsed(text))


def routine_code(mod: tvm.IRModule, target: Target) -> bytes:
    return object_code(
        _parsed(_without_debugging(llvm_module(lower_routines(mod, target), target)))
    )


@functools.cache
def _preamble(target: str) -> str:
    """What tells TVM the target of LLVM IR that it reads."""
    resolved = Target(target)
    return (
        f'source_filename = "tvm_sparse"\ntarget triple = "{resolved.attrs["mtriple"]}"\n'
        "!llvm.module.flags = !{!0}\n"
        f'!0 = !{{i32 2, !"tvm_target", !"{escaped(target.encode())}"}}\n'
    )


def escaped(data: bytes) -> str:
    """The bytes as they go between the quotes of a string in LLVM IR."""
    return "".join(chr(byte) if bytes([byte]).isalnum() else f"\\{byte:02X}" for byte in data)


def llvm_code(text: str, target: Target) -> bytes:
    return object_code(_parsed(_preamble(str(target)) + text))
