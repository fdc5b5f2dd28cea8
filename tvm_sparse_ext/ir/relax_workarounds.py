"""Relax constructs that get round faults in TVM 0.27's builder and passes."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import tvm
from tvm import relax

from .scalars import Dim, Expr, symbols_in
from .values import shape_expr

COPY, GET_ITEM = "vm.builtin.copy", "vm.builtin.tuple_getitem"


@contextmanager
def function_scope(bb: relax.BlockBuilder, name: str, parameters: list[Expr]) -> Iterator[None]:
    """`bb.function`, which on an error leaves a block open and later prints a warning."""
    with bb.function(name, parameters):
        try:
            yield
        except Exception:
            bb._end_block()
            raise


def opaque_shape(sizes: Sequence[Dim]) -> Expr:
    """A shape whose values no pass can see, and so none can substitute for the symbols that a
    `match_cast` gives them. FuseTIR fails on a size that is not a symbol."""
    return relax.call_pure_packed(COPY, shape_expr(sizes), ty_args=relax.ShapeType(ndim=len(sizes)))


def is_opaque_shape(value: Expr) -> bool:
    is_packed = isinstance(value, relax.Call) and value.op == tvm.ir.Op.get(
        "relax.call_pure_packed"
    )
    return is_packed and getattr(value.args[0], "global_symbol", "") == COPY


@contextmanager
def branch_scope(bb: relax.BlockBuilder) -> Iterator[Callable[[Expr], Expr]]:
    """Collects what is emitted. Gives a function from the branch's result to its body."""
    blocks = []

    def finish(result: Expr) -> Expr:
        result = bb.emit(result)
        blocks.append(bb._end_block())
        return relax.SeqExpr(blocks, result)

    bb._begin_binding_block()
    try:
        yield finish
    finally:
        if not blocks:
            bb._end_block()


def as_call(
    bb: relax.BlockBuilder, body: Expr, prepare: Callable[[relax.Function], relax.Function]
) -> Expr:
    """A branch that calls a new function with this body.

    StaticPlanBlockMemory would reuse, after an `If`, storage that only one branch allocates.
    """
    tensors = list(relax.analysis.free_vars(body))
    result = relax.TensorType(None, body.body.ty.dtype, ndim=body.body.ty.ndim)
    loose = relax.analysis.free_symbolic_vars(relax.Function(tensors, body, result))
    sizes = list(dict.fromkeys([*symbols_in([x.ty for x in tensors]), *loose]))
    parameters = [relax.Var("sizes", relax.ShapeType(sizes)), *tensors]
    function = relax.utils.copy_with_new_vars(relax.Function(parameters, body, result))
    callee = bb.add_func(prepare(function), "branch")
    with branch_scope(bb) as finish:
        return finish(callee(shape_expr(sizes), *tensors))
