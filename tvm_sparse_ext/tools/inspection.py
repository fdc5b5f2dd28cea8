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
from ..ir.bindings import callee_name, variables_in
from ..ir.scalars import Expr, dtype_of, static
from ..ir.values import attributes_of, is_constant, known_shape, shape_of
from ..kernels.dense.tables import QUANTIZED, row_width
from ..op.columns import JOIN_COLUMNS, columns_of
from ..op.embedding_bag import EMBEDDING_BAGS, Lookup, bags_of
from ..op.indexing import GATHER
from ..op.loops import LOOP
from ..op.rows import MAP_ROWS
from ..runtime.inputs.arrays import as_arguments
from ..runtime.vm.tvm_runtime import to_tensor
from ..transform.matching import is_elementwise, name_of
from ..transform.rewriting import Block, noting_reasons, rewrite_blocks
from . import timing

_KERNEL_SECONDS = 0.02
_FUSING = {"", "broadcast", "permute_dims", "reduce", "widen_rows", "window"}


def _calls(mod: tvm.IRModule, function: str = "main") -> list[relax.Call]:
    values = (binding.value for block in mod[function].body.blocks for binding in block.bindings)
    return [value for value in values if isinstance(value, relax.Call)]


def _show_type(ty: Any) -> str:
    if isinstance(ty, tvm.ir.TupleType):
        return ", ".join(map(_show_type, ty.fields))
    sizes = ("?" if static(size) is None else str(size) for size in known_shape(ty) or ())
    return f"{ty.dtype.dtype}[{', '.join(sizes)}]"


def _kernel_lines(mod: tvm.IRModule, function: str, indent: str = "") -> list[str]:
    """A line for each kernel, with those of loops and of blocks of rows under a line for that."""
    lines = []
    for call in _calls(mod, function):
        if callee_name(call) == "relax.call_tir":
            lines.append(f"{indent}{call.args[0].name_hint} -> {_show_type(call.ty)}")
        elif MAP_ROWS.matches(call) or LOOP.matches(call):
            lines.append(indent + ("in a loop:" if LOOP.matches(call) else "in blocks of rows:"))
            lines += _kernel_lines(mod, call.args[0].name_hint, indent + "  ")
    return lines


def _table(table: Expr) -> str:
    stored = {"uint8": "int8", "uint16": "bfloat16"}.get(dtype_of(table), dtype_of(table))
    rows, *row = shape_of(table)
    if dtype_of(table) == QUANTIZED:
        row = [row_width(int(row[0]), QUANTIZED)]
    return f"{stored}{[rows, *row]}"


def _lookup_lines(call: relax.Call) -> list[str]:
    if EMBEDDING_BAGS.matches(call):
        columns = (x for bags in bags_of(call) for x in bags.columns if isinstance(x, Lookup))
        return [
            f"{x.pooling.combiner} over {_table(x.table)}: {x.pooling.id_node}" for x in columns
        ]
    if JOIN_COLUMNS.matches(call):
        return [
            f"rows of {_table(x.source)}: {x.node}" for x in columns_of(call) if x.ids is not None
        ]
    if callee_name(call).endswith("top_products"):
        return [f"top {call.args[3]} of {call.args[2]} candidates"]
    return []


def _note_gathers(block: Block, lookups: list[str], reasons: dict[str, str]) -> None:
    """A lookup that is not part of another operator fuses with its readers, if they are simple."""
    readers: dict[Expr, set[str]] = {}
    for binding in block.bindings:
        if not isinstance(value := binding.value, tvm.ir.Var):
            name = "" if is_elementwise(value) else name_of(value) or "the caller"
            for operand in variables_in(value):
                readers.setdefault(block.origin(operand), set()).add(name)
    for binding in block.bindings:
        if GATHER.matches(call := binding.value) and is_constant(
            table := block.origin(call.args[0])
        ):
            node, others = (
                attributes_of(call).get("node"),
                readers.get(binding.var, {"the caller"}) - _FUSING,
            )
            if table.ty.ndim < 2 or not node:
                continue
            if others:
                reasons.setdefault(
                    node, f"its rows are copied out, for {' and '.join(sorted(others))}"
                )
            else:
                lookups.append(f"rows of {_table(table)}, read in place: {node}")


def describe_kernels(
    mod: tvm.IRModule, target: Target, tables: str = "float32"
) -> dict[str, list[str]]:
    """Lines that list the fused lookups, what did not fuse and why, and the kernels."""
    with noting_reasons() as reasons:
        optimized = pipeline.optimize(target, tables)(mod)
    with noting_reasons() as ends:
        lowered = pipeline.write_kernels(target)(pipeline.block_rows(target)(optimized))
    lookups = [line for call in _calls(optimized) for line in _lookup_lines(call)]
    rewrite_blocks(optimized["main"], lambda block: _note_gathers(block, lookups, reasons))
    return {
        "fused lookups": lookups,
        "not fused": [f"{node}: {why}" for node, why in reasons.items()],
        "where blocks of rows end": [f"{node}: {why}" for node, why in ends.items()],
        "kernels": _kernel_lines(lowered, "main"),
    }


def time_kernels(
    mod: tvm.IRModule, target: Target, inputs: Mapping[str, np.ndarray], number: int = 0
) -> list[tuple[str, float]]:
    """Each kernel call in order, with its median seconds when repeated alone on its operands."""
    times = []

    def observe(function: Any, name: str, before: bool, _result: Any, *arguments: Any) -> int:
        if before and not name.startswith(("vm.", "shape_func", "main", "compute_symbolic")):
            durations = timing.time_block(
                lambda a: (function(*a), wait()), [arguments], _KERNEL_SECONDS
            )
            times.append((name, statistics.median(durations)))
        return relax.VMInstrumentReturnKind.NO_OP

    device = tvm.device_from_target(target, number)
    wait = device.sync if target.kind.name == "cuda" else lambda: None
    with tvm.transform.PassContext(disabled_pass=["WholeProgram", "BlockRows"]):  # to see each call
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
