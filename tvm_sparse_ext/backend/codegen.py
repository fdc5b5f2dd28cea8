"""From TIR and LLVM IR to machine code. This is `tirx.build` taken apart, and so the place that
knows most about TVM's own pipeline."""

import functools
import os
import re
import tempfile
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx
from tvm.target import Target

from ..ir.functions import kernel_with_body, never_inlined
from ..ir.scalars import Expr
from ..ir.targets import target_architecture
from ..kernels.language.float_mode import flushing_in_workers
from ..runtime import host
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
_KEEP_CUDA_SOURCE = "TVM_COMPILE_FORCE_FALLBACK"
_environment_lock = threading.RLock()

Functions = dict[str, tirx.PrimFunc]


def _bound(mod: tvm.IRModule, target: Target) -> tvm.IRModule:
    return tirx.transform.BindTarget(target.with_host(target.host or target))(mod)


def _subroutine(kernel: Kernel, function: tirx.PrimFunc) -> tirx.PrimFunc:
    return function.with_attrs({"global_symbol": kernel.symbol, "calling_conv": _PLAIN_CONVENTION})


def _lowered(mod: tvm.IRModule, target: Target) -> tvm.IRModule:
    """The module after all the passes that are the same for the host and the device."""
    with target, tvm.transform.PassContext(disabled_pass=NEEDLESS_PASSES):
        return tirx.get_tir_pipeline("s_tir")[0](_bound(mod, target))


def finish_host(mod: tvm.IRModule, target: Target) -> tvm.IRModule:
    """Runs the host's last passes, on functions that have been lowered for `target`."""
    cpu = target.host or target
    with cpu:
        if target.host:  # a GPU has narrow floats that LLVM lacks, so they are still there
            mod = tvm.IRModule({n: f.with_attr("target", cpu) for n, f in mod.functions_items()})
            mod = tirx.transform.BF16StorageLegalize()(tirx.transform.FP8StorageLegalize()(mod))
        mod = tirx.get_tir_pipeline("s_tir")[1]()(mod)
    return tvm.IRModule({n: f.without_attr("tirx.is_entry_func") for n, f in mod.functions_items()})


def lower_kernels(
    kernels: Sequence[Kernel], target: Target, is_native: bool, is_alone: bool = False
) -> tvm.IRModule:
    """The kernels of a CPU, ready for LLVM: for TVM's runtime or ours, and for one module with
    their callers unless they are alone."""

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
        if not is_alone:
            function = kernel_with_body(function, never_inlined(f"kernel.{kernel.name}", body))
        mod[kernel.symbol] = _subroutine(kernel, function)
    return finish_host(_lowered(mod, target), target)


def split_kernels(kernels: Sequence[Kernel], target: Target) -> tuple[Functions, Functions]:
    """The host functions and the device functions of a GPU's kernels, by their symbols."""

    def lower(kernel: Kernel) -> Functions:
        # The device functions are named after this, and CUDA allows no dots.
        name = f"{kernel.name}_{kernel.digest[:16]}"
        function = _subroutine(kernel, kernel.function).with_attr("global_symbol", name)
        functions = _lowered(tvm.IRModule({name: function}), target).functions_items()
        named = {n.name_hint: f for n, f in sorted(functions, key=lambda item: item[0].name_hint)}
        return {kernel.symbol: _subroutine(kernel, named.pop(name)), **named}

    with ThreadPoolExecutor(host.core_count()) as workers:
        device = {n: f for functions in workers.map(lower, kernels) for n, f in functions.items()}
    return {kernel.symbol: device.pop(kernel.symbol) for kernel in kernels}, device


def cuda_source(device: tvm.IRModule, target: Target) -> str:
    with target, keeping_cuda_source(), tvm.transform.PassContext(disabled_pass=NEEDLESS_PASSES):
        finished = tirx.get_tir_pipeline("s_tir")[2]()(device)
        return source_of(tvm.get_global_func("target.build.cuda")(finished, target))


def source_of(cuda_module: Any) -> str:
    """The module's CUDA source, mended where TVM writes an infinity or a NaN of bfloat16 as `inff`
    or `nanf`."""
    source = re.sub(r"(_rn\(-?)inff\b", r"\1(1.0f / 0.0f)", cuda_module.inspect_source())
    return re.sub(r"(_rn\(-?)nanf\b", r"\1(0.0f / 0.0f)", source)


@contextmanager
def keeping_cuda_source() -> Iterator[None]:
    """Makes TVM leave CUDA source uncompiled. With a driver present it would compile that its own
    way, and only an environment variable stops it."""
    # One at a time, or a thread that has finished would clear it under another.
    with _environment_lock:
        earlier = os.environ.get(_KEEP_CUDA_SOURCE)
        os.environ[_KEEP_CUDA_SOURCE] = "1"
        try:
            yield
        finally:
            if earlier is None:
                del os.environ[_KEEP_CUDA_SOURCE]
            else:
                os.environ[_KEEP_CUDA_SOURCE] = earlier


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


def llvm_text(mod: tvm.IRModule, target: Target) -> str:
    """Lowered functions as optimised LLVM IR. TVM's debugging information would only slow the code
    generator."""
    return _edited(llvm_module(mod, target).inspect_source("ll"), r",? !dbg !\d+|^ *#dbg_.*\n", "")


def text_code(text: str) -> bytes:
    return object_code(_parsed(text))


def kernel_code(kernel: Kernel, target: Target) -> bytes:
    lowered = lower_kernels([kernel], target, is_native=True, is_alone=True)
    text = llvm_text(lowered, target)
    # TVM leaves the bodies of parallel loops without symbols, and they are what a profile is about.
    text = _edited(text, "^define private(?=.*@__tvm_parallel_lambda)", "define internal")
    text = _edited(text, "@__tvm_parallel_lambda", f"@kernel.{kernel.name}.parallel")
    return text_code(text)


def module_code(mod: tvm.IRModule, target: Target, more: str = "") -> bytes:
    """The object code of lowered functions, and of `more` LLVM IR."""
    return text_code(f"{llvm_text(mod, target)}\n{more}")


def routine_code(mod: tvm.IRModule, target: Target) -> bytes:
    return module_code(lower_routines(mod, target), target)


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
    return "\\" + data.hex("\\") if data else ""


def llvm_code(text: str, target: Target) -> bytes:
    return text_code(_preamble(str(target)) + text)
