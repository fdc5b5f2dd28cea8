"""Rewrites the plain loop nests that TE and FuseTIR produce on the parallel primitives."""

from typing import Any

import tvm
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

    def transform(function: tirx.PrimFunc, _mod: tvm.IRModule, _context: Any) -> tirx.PrimFunc:
        return reschedule(without_alignment(function), memory_limit)

    return tirx.transform.prim_func_pass(transform, opt_level=0, name="ScheduleKernels")
