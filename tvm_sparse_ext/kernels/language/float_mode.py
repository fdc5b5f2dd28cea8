"""Makes a CPU kernel treat denormal numbers as zero, as TensorFlow's kernels do.

That is a mode of the processor, and each thread has its own. So a kernel switches it on when it
starts, each worker does the same around its share of a parallel loop, and all switch it back.
"""

from collections.abc import Callable

import tvm_ffi
from tvm import tirx

from ...ir.functions import in_each_worker, is_throw, kernel_with_body
from ...ir.scalars import Expr, const, dtype_of, is_float, loads_in
from .builder import Builder

_X86_FLUSH_BITS = 0x8040  # of MXCSR: flush results, and read operands as zero
_ARM_FLUSH_BIT = 1 << 24  # of FPCR

_Switch = Callable[[Builder], Callable[[], tirx.Stmt]]
"""Emits code that turns flushing on, and gives a writer of the code that restores the mode."""


def _switch_x86(k: Builder) -> Callable[[], tirx.Stmt]:
    earlier, flushing = k.stack([1], "int32"), k.stack([1], "int32")

    def load(mode: Expr) -> tirx.Stmt:
        return tirx.Evaluate(tirx.call_llvm_intrin("void", "llvm.x86.sse.ldmxcsr", mode.data))

    k.run(tirx.call_llvm_intrin("void", "llvm.x86.sse.stmxcsr", earlier.data))
    k.store(flushing, 0, earlier[0] | const(_X86_FLUSH_BITS, "int32"))
    k.emit(load(flushing))
    return lambda: load(earlier)


def _switch_arm(k: Builder) -> Callable[[], tirx.Stmt]:
    def load(mode: Expr) -> tirx.Stmt:
        return tirx.Evaluate(tirx.call_llvm_intrin("void", "llvm.aarch64.set.fpcr", mode))

    earlier = k.let(tirx.call_llvm_intrin("int64", "llvm.aarch64.get.fpcr"))
    k.emit(load(earlier | const(_ARM_FLUSH_BIT)))
    return lambda: load(earlier)


# TensorFlow flushes on no other processor either.
_SWITCHES: dict[str, _Switch] = {"x86_64": _switch_x86, "aarch64": _switch_arm}


def flushing_denormals(kernel: tirx.PrimFunc, architecture: str) -> tirx.PrimFunc:
    """The kernel, running in flush mode."""
    if not _reads_floats(kernel.body):
        return kernel
    body = flushing_in_workers(kernel.body, architecture)
    return kernel_with_body(kernel, flushing(body, architecture))


def flushing_in_workers(body: tirx.Stmt, architecture: str) -> tirx.Stmt:
    """The body with its parallel loops in flush mode. The caller switches its own thread."""

    def in_workers(loop: tirx.For) -> tirx.Stmt:
        if loop.kind == tirx.ForKind.PARALLEL and _reads_floats(loop.body):
            return in_each_worker(flushing(loop, architecture))
        return loop

    return tvm_ffi.structural_map(body, (tirx.For, in_workers))


def _reads_floats(body: tirx.Stmt) -> bool:
    return any(is_float(dtype_of(load)) for load in loads_in(body))


def flushing(body: tirx.Stmt, architecture: str) -> tirx.Stmt:
    """The statement in flush mode, which it leaves however it ends."""
    if architecture not in _SWITCHES:
        return body
    k = Builder()
    restore = _SWITCHES[architecture](k)

    def restore_first(statement: tirx.Evaluate) -> tirx.Stmt:
        return tirx.SeqStmt([restore(), statement]) if is_throw(statement) else statement

    k.emit(tvm_ffi.structural_map(body, (tirx.Evaluate, restore_first)))
    k.emit(restore())
    return k.finish()
