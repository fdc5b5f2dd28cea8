"""Rewrites the plain loop nests that TE and FuseTIR produce on the parallel primitives."""

from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from ..ir.workarounds import without_alignment
from ..kernels.language.loop_nests import reschedule
from ..limits import DEFAULT_MEMORY_LIMIT


def ScheduleKernels(memory_limit: int = DEFAULT_MEMORY_LIMIT) -> tvm.transform.Pass:
    """Threads and vectorises element-wise chains and reductions, for any sizes, with no tuning.

    Before::

        for i, j: t[i, j] = x[i, j] + b[j]
        for i, j: y[i, j] = exp(t[i, j])

    After, with `exp` as arithmetic that vectorises::

        if rows * columns is small: for i, j: y[i, j] = exp(x[i, j] + b[j])
        else: parallel for chunk: for i in chunk, j: y[i, j] = exp(x[i, j] + b[j])

    Every kernel also stops assuming that its operands are aligned, which NumPy's are not.
    """

    def transform(mod: tvm.IRModule, _context: Any) -> tvm.IRModule:
        # The layers of a long model fuse into many equal kernels, which then share one schedule.
        done: dict[tvm_ffi.StructuralKey, tirx.PrimFunc] = {}
        mod = mod.clone()
        for name, function in mod.functions_items():
            if isinstance(function, tirx.PrimFunc):
                if (key := tvm_ffi.StructuralKey(function)) not in done:
                    done[key] = reschedule(without_alignment(function), memory_limit)
                mod[name] = done[key]
        return mod

    return tvm.transform.module_pass(transform, opt_level=0, name="ScheduleKernels")
