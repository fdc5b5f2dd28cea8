"""Reads the loop nests that TE and FuseTIR produce back into stages."""

from collections.abc import Callable
from dataclasses import dataclass

import tvm
import tvm_ffi
from tvm import s_tir, tirx

from ...ir.scalars import (
    Buffer,
    Dim,
    Expr,
    dtype_of,
    loads_in,
    product,
    same_shape,
    static,
    substitute,
)

_REDUCTION_AXIS = 2


@dataclass(eq=False)
class Stage:
    """`output[axes] = value`, or with `steps` a reduction whose value reads `output[axes]`."""

    output: Buffer
    axes: list[Expr]
    value: Expr
    steps: dict[Expr, Dim]
    initial: Expr | None

    @property
    def size(self) -> Dim:
        return product([*self.output.shape, *self.steps.values()])


def _read_stage(statement: tirx.Stmt) -> Stage | None:
    while isinstance(statement, tirx.For) and statement.kind == tirx.ForKind.SERIAL:
        statement = statement.body
    if not isinstance(statement, s_tir.SBlockRealize) or static(statement.predicate) != 1:
        return None
    block, store = statement.block, statement.block.body
    if not isinstance(store, tirx.BufferStore) or any(
        static(v.dom.min) != 0 for v in block.iter_vars
    ):
        return None
    spatial = {v.var: v.dom.extent for v in block.iter_vars if v.iter_type != _REDUCTION_AXIS}
    steps = {v.var: v.dom.extent for v in block.iter_vars if v.iter_type == _REDUCTION_AXIS}
    axes = [i if isinstance(i, tirx.Var) else tirx.Var("unit", "int64") for i in store.indices]
    if not same_shape([spatial.get(axis, 1) for axis in axes], store.buffer.shape):
        return None
    if bool(steps) != isinstance(block.init, tirx.BufferStore):
        return None
    unused = {v: tirx.const(0, dtype_of(v)) for v in spatial if v not in set(axes)}
    return Stage(
        store.buffer,
        axes,
        substitute(store.value, unused),
        steps,
        block.init.value if steps else None,
    )


def read_stages(function: tirx.PrimFunc) -> list[Stage] | None:
    """The stages of a kernel, or None if it is written by hand or scheduled already."""
    if not isinstance(function.body, s_tir.SBlockRealize):
        return None
    root = function.body.block
    whole = (
        [function.body] if isinstance(root.body, tirx.BufferStore) else tirx.stmt_list(root.body)
    )
    stages = [stage for statement in whole if (stage := _read_stage(statement))]
    return stages if len({stage.output for stage in stages}) == len(whole) else None


def combiner_of(stage: Stage) -> Callable[[Expr, Expr], Expr] | None:
    """How two partial results combine, if the stage is `total = f(total, term)`."""
    reads = [x for x in loads_in(stage.value) if not x.source.same_as(stage.output)]
    if isinstance(stage.value, tirx.Add | tirx.Mul | tirx.Max | tirx.Min):
        first = stage.value.a
        is_total = isinstance(first, tvm.ir.TensorLoad) and first.source.same_as(stage.output)
        return type(stage.value) if is_total else None
    if not all(tvm_ffi.structural_equal(x, reads[0]) for x in reads):
        return None

    def combine(total: Expr, term: Expr) -> Expr:
        def load(read: Expr) -> Expr:
            return total if read.source.same_as(stage.output) else term

        return tvm_ffi.structural_map(stage.value, (tvm.ir.TensorLoad, load))

    return combine if reads and dtype_of(reads[0]) == dtype_of(stage.value) else None
