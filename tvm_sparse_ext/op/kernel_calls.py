"""How legalizations call kernels."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import tvm
from tvm import relax, te, topi
from tvm.relax.utils import gen_call_tir_inputs

from ..ir.functions import SCHEDULED
from ..ir.scalars import Expr, dtype_of, symbol, symbols_in
from ..ir.targets import on_gpu
from ..ir.values import shape_of, tensor_type
from ..kernels.language.loop_nests import reschedule

_INJECTIVE, _OPAQUE = 2, 8  # FuseOps' patterns
_scheduled_later = ContextVar("scheduled_later", default=False)


@contextmanager
def scheduled_later() -> Iterator[None]:
    """Promises that ScheduleKernels will run, so TE stages may stay fusable on a GPU too.
    It is not an argument because TVM calls the legalizations."""
    token = _scheduled_later.set(True)
    try:
        yield
    finally:
        _scheduled_later.reset(token)


def call_kernel(
    bb: relax.BlockBuilder,
    compute: Callable[..., Any],
    *operands: Any,
    name: str = "",
    **options: Any,
) -> Expr:
    """Calls a TE function as `bb.call_te` does, and tells stock passes what they may do with it."""
    stages = []

    def traced(*arguments: Any, **keywords: Any) -> Any:
        results = compute(*arguments, **keywords)
        stages.append((results if isinstance(results, list | tuple) else [results])[0].op)
        return results

    function, arguments, types = gen_call_tir_inputs(traced, *operands, **options)
    [stage] = stages
    scalars = [x for x in arguments if tvm.ir.is_prim_expr(x)]
    by_hand = isinstance(stage, te.ExternOp)
    if not by_hand and on_gpu() and not _scheduled_later.get():
        # TVM's own schedules launch an empty grid, which is an error, for an empty tensor.
        function, by_hand = reschedule(function), True
    if by_hand:
        function = function.with_attrs({"op_pattern": _OPAQUE, SCHEDULED: True})
    elif set(symbols_in(scalars)) - set(symbols_in([*types, *(x.ty for x in arguments)])):
        function = function.with_attr("op_pattern", _OPAQUE)  # FuseTIR fails on such a scalar
    elif _scheduled_later.get() or _is_injective(stage):
        # FuseOps ignores the tag, and takes a stage for opaque if an index has a symbolic size.
        # ScheduleKernels can take reductions as part of a chain too.
        function = function.with_attr("op_pattern", _INJECTIVE)
    return relax.call_tir(bb.add_func(function, name or compute.__name__), arguments, types)


def call_for_any_sizes(
    bb: relax.BlockBuilder, compute: Callable[..., Any], whole: Sequence[Expr], each: Sequence[Expr]
) -> Expr:
    """Calls `compute(*whole, *each)`, which gives an element for each of those of the last ones.
    Its kernel knows no sizes, so that a long one is compiled once for all of a model's features."""

    def stand_in(tensor: Expr, sizes: Sequence[Expr]) -> Expr:
        return relax.Var("operand", tensor_type(sizes, dtype_of(tensor)))

    shape = [symbol("size") for _ in range(each[0].ty.ndim)]
    general = [stand_in(x, [symbol("size") for _ in range(x.ty.ndim)]) for x in whole]
    call = call_kernel(bb, compute, *general, *(stand_in(x, shape) for x in each))
    result = tensor_type(shape_of(each[0]), call.ty_args[0].dtype)
    return relax.call_tir(call.args[0], [*whole, *each], result)


def _is_injective(stage: Any) -> bool:
    is_alone = not any(isinstance(x.op, te.ComputeOp) for x in stage.input_tensors)
    return stage.tag == topi.tag.INJECTIVE and is_alone


def emit_kernel(bb: relax.BlockBuilder, compute: Callable[..., Any], *operands: Any) -> Expr:
    return bb.emit(call_kernel(bb, compute, *operands))
