"""Gives the kernels on a CPU TensorFlow's floating-point mode."""

from typing import Any

import tvm
from tvm import tirx

from ..ir.targets import on_gpu, target_architecture
from ..kernels.language.float_mode import flushing_denormals


def FlushDenormals() -> tvm.transform.Pass:
    """Makes kernels read and write denormal numbers as zero, and leave the caller's mode alone.

    Before::

        parallel for i: y[i] = exp(x[i])

    After::

        flush(); in each worker: { flush(); parallel for i: y[i] = exp(x[i]); restore() }; restore()

    A whole program switches once for all its kernels, without this pass. On a GPU it is nvcc's job.
    """

    def transform(function: tirx.PrimFunc, _mod: tvm.IRModule, _context: Any) -> tirx.PrimFunc:
        if on_gpu():
            return function
        return flushing_denormals(function, target_architecture())

    return tirx.transform.prim_func_pass(transform, opt_level=0, name="FlushDenormals")
