"""The tuned pipeline: `relax.build(mod, target, relax_pipeline="tvm_sparse")`."""

import tvm
from tvm import relax
from tvm.relax import transform as stock

from . import transform
from .kernels import dense
from .op.kernel_calls import call_kernel, scheduled_later
from .relax_utils import fields
from .transform.lower_calls import DEFAULT_MEMORY_LIMIT

NAME = "tvm_sparse"


@tvm.transform.module_pass(opt_level=0, name="ToDataflow")
def _to_dataflow(mod: tvm.IRModule, _context: object) -> tvm.IRModule:
    """The passes work on dataflow blocks. TVM's conversion drops `match_cast`s that equate two
    sizes, so a module that has such blocks already is spared it."""
    functions = [f for f in mod.functions.values() if isinstance(f, relax.Function)]
    blocks = [block for function in functions for block in function.body.blocks]
    has_dataflow = any(isinstance(block, relax.DataflowBlock) for block in blocks)
    return mod if has_dataflow else stock.ConvertToDataflow(1)(mod)


def optimize() -> tvm.transform.Pass:
    """The passes on operators. Constants are still part of the module after these."""
    passes = [
        _to_dataflow,
        transform.SimplifySparse(),
        transform.FoldConstants(),
        transform.FuseLookups(),
        transform.GroupLookups(),
        transform.PackMatmuls(),
        transform.FoldConstants(),
    ]
    return tvm.transform.Sequential(passes, name="tvm_sparse.optimize")


@tvm.transform.module_pass(opt_level=0, name="Legalize")
def _legalize(mod: tvm.IRModule, _context: object) -> tvm.IRModule:
    # A reshape stays a view, and `after` a barrier that keeps checks alive and in order.
    kept = ["relax.reshape", "relax.sparse.after"]
    passes = [
        stock.LegalizeOps({"relax.concat": _concat}, [*kept, "relax.sparse.check_sizes"]),
        transform.ForwardAliases(),
        transform.MergeChecks(),
        stock.LegalizeOps(skip_ops=kept),
    ]
    with scheduled_later():
        return tvm.transform.Sequential(passes)(mod)


def write_kernels() -> tvm.transform.Pass:
    """From operators to calls of scheduled kernels."""
    passes = [
        relax.backend.DispatchSortScan(),
        _legalize,
        stock.AnnotateTIROpPattern(),
        stock.FuseOps(),
        stock.FuseTIR(),
        transform.ScheduleKernels(),
    ]
    return tvm.transform.Sequential(passes, name="tvm_sparse.write_kernels")


def lower(memory_limit: int = DEFAULT_MEMORY_LIMIT) -> tvm.transform.Pass:
    """From calls of kernels to what the VM runs."""
    passes = [
        stock.ToNonDataflow(),
        stock.RemovePurityChecking(),
        transform.DropOrdering(),
        stock.CallTIRRewrite(),
        stock.LowerAllocTensor(),
        transform.BoundAllocations(memory_limit),
        stock.KillAfterLastUse(),
        stock.LowerRuntimeBuiltin(),
        stock.ComputePrimValue(),
        stock.VMShapeLower(),
        stock.AttachGlobalSymbol(),
    ]
    return tvm.transform.Sequential(passes, name="tvm_sparse.lower")


@relax.register_pipeline(NAME)
def get_pipeline(memory_limit: int = DEFAULT_MEMORY_LIMIT) -> tvm.transform.Pass:
    """All the passes, for the current target, which `relax.build` sets."""
    return tvm.transform.Sequential([optimize(), write_kernels(), lower(memory_limit)], name=NAME)


def _concat(bb: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
    parts = call.args[0]
    tensors = parts.fields if isinstance(parts, relax.Tuple) else fields(bb, parts)
    return call_kernel(bb, dense.concat, list(tensors), int(call.attrs.axis) % call.ty.ndim)
