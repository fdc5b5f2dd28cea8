"""The tuned pipeline: `relax.build(mod, target, relax_pipeline="tvm_sparse")`."""

import threading

import tvm
from tvm import relax
from tvm.relax import transform as stock
from tvm.target import Target

from .. import op, transform
from ..ir.targets import in_gpu_program, is_wasm
from ..ir.values import fields
from ..kernels.dense import arithmetic as dense
from ..limits import DEFAULT_MEMORY_LIMIT
from ..op.kernel_calls import call_kernel, scheduled_later
from ..transform import BlockRows
from ..transform.rewriting import in_one_block
from .targets import host_target, runs_programs
from .whole_program import WholeProgram

NAME = op.PIPELINE
_LEFT_TO_PROGRAMS = [f"relax.sparse.{name}" for name in ("loop", "row", "write_rows", "map_rows")]
_one_at_a_time = threading.RLock()  # TOPI keeps the tag of the stage that it writes in a global


def _for_target(target: Target | None, phase: tvm.transform.Pass) -> tvm.transform.Pass:
    """The phase, run inside its target, since kernels are written for the current one. By
    default that is the current one, which `relax.build` sets, or else this machine's CPU."""

    def transform(mod: tvm.IRModule, _context: object) -> tvm.IRModule:
        with _one_at_a_time, target or Target.current(allow_none=True) or host_target():
            return tvm.transform.Sequential([phase])(mod)  # which heeds `disabled_pass`

    return tvm.transform.module_pass(transform, opt_level=0, name=f"{phase.info.name}_for_target")


def optimize(target: Target | None = None, tables: str = "float32") -> tvm.transform.Pass:
    """The passes on operators. Constants are still part of the module after these."""
    passes = [
        transform.MergeShards(),
        transform.FindNarrowTables(),
        transform.SimplifySparse(),
        transform.FoldConstants(),
        transform.FuseOneHot(),
        transform.FuseLookups(),
        transform.GroupLookups(),
        transform.UnifySizes(),
        transform.SimplifyDense(),
        transform.StackColumns(),
        transform.SimplifyDense(),
        transform.JoinColumns(),
        transform.NarrowTables(tables),
        transform.HoistProjections(),
        transform.ViewRows(),
        transform.MergeMatmuls(),
        transform.PackMatmuls(),
        transform.FuseRetrieval(),
        transform.SinkWindows(),
        transform.SimplifyDense(),
        transform.FoldConstants(),
    ]
    return _for_target(target, in_one_block(passes, "tvm_sparse.optimize"))


@tvm.transform.module_pass(opt_level=0, name="Legalize")
def _legalize(mod: tvm.IRModule, _context: object) -> tvm.IRModule:
    # A reshape stays a view, and `after` a barrier that keeps checks alive and in order.
    # A native program runs loops and their reads and writes itself.
    kept = ["relax.reshape", "relax.sparse.after", *_LEFT_TO_PROGRAMS]
    if in_gpu_program():  # where the host writes these, and so need not read them back
        kept.append("relax.sparse.from_scalars")
    passes = [
        stock.LegalizeOps({"relax.concat": _concat}, [*kept, "relax.sparse.check_sizes"]),
        in_one_block([transform.ForwardAliases(), transform.MergeChecks()], "tvm_sparse.tidy"),
        stock.LegalizeOps(skip_ops=kept),
    ]
    with scheduled_later():
        return tvm.transform.Sequential(passes)(mod)


@tvm.transform.module_pass(opt_level=0, name="FuseShortChains")
def _fuse_ops(mod: tvm.IRModule, context: tvm.transform.PassContext) -> tvm.IRModule:
    # Inlining a chain of stages recurses, and gains little past this length.
    config = {"relax.FuseOps.max_depth": 32, **context.config}
    with tvm.transform.PassContext(context.opt_level, config=config):
        return stock.FuseOps()(mod)


def block_rows(target: Target | None = None) -> tvm.transform.Pass:
    """The pass on operators that only a native program gains by."""

    def transform(mod: tvm.IRModule, _context: object) -> tvm.IRModule:
        is_native = runs_programs(Target.current()) or is_wasm()
        return tvm.transform.Sequential([BlockRows()])(mod) if is_native else mod

    return _for_target(target, tvm.transform.module_pass(transform, 0, "tvm_sparse.block_rows"))


def write_kernels(
    target: Target | None = None, memory_limit: int = DEFAULT_MEMORY_LIMIT
) -> tvm.transform.Pass:
    """The phase from operators to calls of scheduled kernels."""
    passes = [
        relax.backend.DispatchSortScan(),
        _legalize,
        stock.AnnotateTIROpPattern(),
        _fuse_ops,
        stock.FuseTIR(),
        transform.ScheduleKernels(memory_limit),
    ]
    return _for_target(target, tvm.transform.Sequential(passes, name="tvm_sparse.write_kernels"))


def lower_calls(
    target: Target | None = None, memory_limit: int = DEFAULT_MEMORY_LIMIT
) -> tvm.transform.Pass:
    """The phase from calls of kernels to what the VM runs."""
    passes = [
        stock.LegalizeOps(skip_ops=["relax.reshape", "relax.sparse.after"]),
        stock.ToNonDataflow(),
        stock.RemovePurityChecking(),
        transform.FlushDenormals(),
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
    return _for_target(target, tvm.transform.Sequential(passes, name="tvm_sparse.lower_calls"))


def get_pipeline(
    target: Target | None = None, memory_limit: int = DEFAULT_MEMORY_LIMIT
) -> tvm.transform.Pass:
    """All the phases, for the VM."""
    phases = [
        optimize(target),
        block_rows(target),
        write_kernels(target, memory_limit),
        # On a CPU this leaves the VM one call, and the last phase next to nothing.
        _for_target(target, WholeProgram(memory_limit)),
        lower_calls(target, memory_limit),
    ]
    return tvm.transform.Sequential(phases, name=NAME)


def _concat(bb: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
    parts = call.args[0]
    tensors = parts.fields if isinstance(parts, relax.Tuple) else fields(bb, parts)
    return call_kernel(bb, dense.concat, list(tensors), int(call.attrs.axis) % call.ty.ndim)
