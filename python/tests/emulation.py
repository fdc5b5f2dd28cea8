"""Runs the TIR that becomes CUDA on the CPU, one thread after another.

A race shows as a difference from TensorFlow in one of the two orders. This cannot cover TVM's
CUDA code generator and runtime, nvcc, streams, memory that is really apart, or speed.
"""

import dataclasses
import types

import numpy as np
import tvm
import tvm_ffi
from tvm import tirx

import tvm_sparse_ext as tse
from tvm_sparse_ext import api
from tvm_sparse_ext.backend import build, pipeline, targets, vm
from tvm_sparse_ext.ir.scalars import substitute
from tvm_sparse_ext.ir.workarounds import wrapping
from tvm_sparse_ext.runtime.artefact import Artefact
from tvm_sparse_ext.runtime.vm.cuda_model import CudaModel

CUDA = targets.resolve("sm_90")
CPU = tvm.target.Target({"kind": "llvm", "opt-level": 0})  # LLVM is not what is tested here
LAUNCH = "test.note_launch"
trace = types.SimpleNamespace(backwards=False, launches=0)


@tvm.register_global_func(LAUNCH, override=True)
def note_launch(blocks):
    assert 0 < blocks < 2**31, "the grid is empty or too large"
    trace.launches += 1
    return int(trace.backwards)


def accessed(statement):
    buffers = []
    visitors = [
        (tvm.ir.TensorLoad, lambda x: buffers.append(x.source)),
        (tirx.BufferStore, lambda x: buffers.append(x.buffer)),
    ]
    tvm_ffi.structural_walk(statement, visitors)
    return {buffer.name for buffer in buffers}


def check_address_spaces(function):
    """The builder names all host memory `host`. Only host code may touch it, and nothing else."""

    def strip_launch(statement):
        if statement.attr_key != "thread_extent":
            return statement
        assert "host" not in accessed(statement.body), "a kernel touches host memory"
        return tirx.Evaluate(0)

    on_host = tvm_ffi.structural_map(function.body, (tirx.AttrStmt, strip_launch))
    assert accessed(on_host) <= {"host"}, "host code touches device memory"


def serialized(function):
    def launch(statement):
        if statement.attr_key != "thread_extent" or statement.node.thread_tag != "blockIdx.x":
            return statement
        backwards, body = tirx.Var("backwards", "int32"), statement.body.body
        assert 0 < int(statement.body.value) <= 1024
        for level in (statement.body, statement):
            step, count = tirx.Var("step", "int64"), level.value
            index = tirx.Select(backwards > 0, count - 1 - step, step)
            body = substitute(body, {level.node.var: index})
            body = tirx.For(step, tirx.const(0, "int64"), count, tirx.ForKind.SERIAL, body)
        return tirx.SeqStmt([tirx.Bind(backwards, tirx.call_packed(LAUNCH, statement.value)), body])

    registers = []
    tvm_ffi.structural_walk(function.body, (tirx.AllocBuffer, lambda x: registers.append(x.buffer)))
    on_stack = {x: tirx.decl_buffer(x.shape, x.dtype, x.name, layout=None) for x in registers}
    body = tvm_ffi.structural_map(substitute(function.body, on_stack), (tirx.AttrStmt, launch))
    return function.with_body(wrapping(wrapping(body), "uint32"))  # as in C


def for_cpu(mod):
    """`mod` has been lowered for CUDA."""
    mod = mod.clone()
    for name, function in mod.functions_items():
        if isinstance(function, tirx.PrimFunc) and "tirx.is_host_func" not in function.attrs:
            check_address_spaces(function)
            mod[name] = serialized(function)
    return vm.generate(tse.transform.FlushDenormals()(mod), CPU)  # for nvcc's --ftz


def in_both_orders(run):
    """Both orders must give the same bits, or the same error."""

    def outcome(inputs, backwards):
        trace.backwards = backwards
        try:
            return run(inputs)
        except tse.InvalidInputError as error:
            return error

    def both(inputs):
        forward, reverse = outcome(inputs, False), outcome(inputs, True)
        if isinstance(forward, Exception):
            assert str(forward) == str(reverse)
            raise forward
        np.testing.assert_equal(
            *(
                {k: v.astype("float64") if v.dtype == "bfloat16" else v for k, v in x.items()}
                for x in (forward, reverse)
            )
        )
        return forward

    both.signature = getattr(run, "signature", None)
    return both


class EmulatedModel(CudaModel):
    def _find_device(self):
        return tvm_ffi.device("cpu")


def lowered_for_cuda(mod, tables="float32"):
    return build.lower_for_vm(pipeline.optimize(CUDA, tables)(mod), api.signature_of(mod), CUDA)


def emulated_model(source, tables="float32", **options):
    mod = api.import_model(source, **options)
    lowered = lowered_for_cuda(mod, tables)
    platform = dataclasses.replace(targets.vm_platform_of(CUDA, lowered.host_inputs), device="cpu")
    library = vm.link(for_cpu(lowered.mod))
    return EmulatedModel(Artefact(api.signature_of(mod), platform, library, lowered.weights))
