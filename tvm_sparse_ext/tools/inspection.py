"""What a model compiles to, and where its time goes."""

import statistics
from collections.abc import Mapping
from typing import Any

import numpy as np
import tvm
from tvm import relax
from tvm.target import Target

from ..api import signature_of
from ..backend import pipeline
from ..ir.scalars import dtype_of, static
from ..ir.values import known_shape, shape_of
from ..op.embedding_bag import EMBEDDING_BAGS, Lookup, bags_of
from ..runtime.inputs.arrays import as_arguments
from ..runtime.vm.tvm_runtime import to_tensor
from ..transform.fuse_lookups import unfused_lookups
from . import timing

_KERNEL_SECONDS = 0.02


def _calls(mod: tvm.IRModule) -> list[relax.Call]:
    values = (binding.value for block in mod["main"].body.blocks for binding in block.bindings)
    return [value for value in values if isinstance(value, relax.Call)]


def _show_type(ty: Any) -> str:
    if isinstance(ty, tvm.ir.TupleType):
        return ", ".join(map(_show_type, ty.fields))
    sizes = ("?" if static(size) is None else str(size) for size in known_shape(ty) or ())
    return f"{ty.dtype.dtype}[{', '.join(sizes)}]"


def describe_kernels(mod: tvm.IRModule, target: Target) -> dict[str, list[str]]:
    """Lines that list the fused lookups, what stayed outside them and why, and the kernels."""
    simplified = pipeline.simplify(target)(mod)
    optimized = pipeline.optimize(target)(mod)
    lowered = pipeline.write_kernels(target)(optimized)
    calls = [call for call in _calls(optimized) if EMBEDDING_BAGS.matches(call)]
    columns = [column for call in calls for bags in bags_of(call) for column in bags.columns]
    kernels = [call for call in _calls(lowered) if call.op == tvm.ir.Op.get("relax.call_tir")]
    return {
        "fused lookups": [
            f"{c.pooling.combiner} over {dtype_of(c.table)}{shape_of(c.table)}: {c.pooling.id_node}"
            for c in columns
            if isinstance(c, Lookup)
        ],
        "not fused": [
            f"{node}: {why}" for node, why in unfused_lookups(simplified["main"]).items()
        ],
        "kernels": [f"{call.args[0].name_hint} -> {_show_type(call.ty)}" for call in kernels],
    }


def time_kernels(
    mod: tvm.IRModule, target: Target, inputs: Mapping[str, np.ndarray]
) -> list[tuple[str, float]]:
    """Each kernel call in order, with its median seconds when repeated alone on its operands."""
    times = []

    def observe(function: Any, name: str, before: bool, _result: Any, *arguments: Any) -> int:
        if before and not name.startswith(("vm.", "shape_func", "main", "compute_symbolic")):
            durations = timing.time_block(lambda a: function(*a), [arguments], _KERNEL_SECONDS)
            times.append((name, statistics.median(durations)))
        return relax.VMInstrumentReturnKind.NO_OP

    device = tvm.device_from_target(target)
    with tvm.transform.PassContext(disabled_pass=["WholeProgram"]):  # so the VM sees each call
        executable = relax.build(mod, target, relax_pipeline=pipeline.NAME)
    machine = relax.VirtualMachine(executable, device)
    machine.set_instrument(observe)
    arrays: list[np.ndarray] = []
    for spec in signature_of(mod).inputs:
        unused = spec.name not in inputs
        arrays += as_arguments(
            spec,
            np.zeros([n or 0 for n in spec.shape], spec.dtype) if unused else inputs[spec.name],
        )
    machine["main"](*(to_tensor(array, device) for array in arrays))
    return times
