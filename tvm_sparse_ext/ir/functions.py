"""TIR functions: kernels, subroutines, and the statements that passes look for in them."""

from collections.abc import Sequence
from typing import Any

import tvm
from tvm import tirx

from .scalars import Expr, const

SCHEDULED = "tirx.is_scheduled"


def kernel_with_body(function: tirx.PrimFunc, body: tirx.Stmt) -> tirx.PrimFunc:
    block = tvm.s_tir.SBlock([], [], [], "root", body)
    return function.with_body(tvm.s_tir.SBlockRealize([], True, block))


def kernel_function(
    parameters: Sequence[Expr], body: tirx.Stmt, result: Any = None
) -> tirx.PrimFunc:
    attributes = {"s_tir": True, "tirx.noalias": True, SCHEDULED: True}
    function = tirx.PrimFunc(list(parameters), body, result).with_attrs(attributes)
    return kernel_with_body(function, body)


def never_inlined(name: str, body: tirx.Stmt) -> tirx.Stmt:
    """The body as a function of its own that LLVM does not inline. TVM marks each buffer as other
    memory than the rest, so it is unsafe to inline a kernel."""
    return tirx.AttrStmt(0, "compute_scope", tvm.ir.StringImm(name), body)


def pointer_variable(dtype: str) -> Expr:
    return tirx.Var("data", tvm.ir.PointerType(tvm.ir.PrimType(dtype), "global"))


def in_each_worker(body: tirx.Stmt) -> tirx.Stmt:
    """Every thread runs `body`, and takes its share of the one parallel loop that is in there."""
    return tirx.AttrStmt(0, "pragma_parallel_launch_point", const(1, "int32"), body)


def is_throw(statement: tirx.Evaluate) -> bool:
    """Whether the statement leaves the kernel with an error."""
    call = statement.value
    return isinstance(call, tvm.ir.Call) and call.op.same_as(tirx.tvm_throw_last_error().op)
