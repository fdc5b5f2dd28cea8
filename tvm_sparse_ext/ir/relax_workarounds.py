"""Relax constructs that get round faults in TVM 0.27's builder and passes."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import tvm
import tvm_ffi
from tvm import relax

from .bindings import CALLBACK
from .scalars import Dim, Expr, symbols_in
from .values import shape_expr

COPY, GET_ITEM = "vm.builtin.copy", "vm.builtin.tuple_getitem"


@contextmanager
def function_scope(bb: relax.BlockBuilder, name: str, parameters: list[Expr]) -> Iterator[None]:
    """`bb.function`, but closing its block on an error. Left open, that later prints a warning."""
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
def own_block(bb: relax.BlockBuilder, blocks: list[relax.BindingBlock]) -> Iterator[None]:
    """Collects what is emitted inside in a block, which it adds to `blocks`."""
    bb._begin_binding_block()
    try:
        yield
    finally:
        blocks.append(bb._end_block())


def emitted(bb: relax.BlockBuilder, emit: Callable[[], Expr]) -> Expr:
    """The body of a branch, from a function that emits it and gives its result."""
    blocks: list[relax.BindingBlock] = []
    with own_block(bb, blocks):
        result = bb.emit(emit())
    return relax.SeqExpr(blocks, result)


def erased(ty: Any) -> Any:
    """The type without its sizes."""
    if isinstance(ty, tvm.ir.TupleType):
        return tvm.ir.TupleType(list(map(erased, ty.fields)))
    if isinstance(ty, relax.ShapeType):
        return relax.ShapeType(ndim=ty.ndim)
    return relax.TensorType(None, ty.dtype, ndim=ty.ndim)


def as_function(
    body: Expr, own: Sequence[Expr] = (), fresh: Collection[Expr] = ()
) -> tuple[relax.Function, list[Expr]]:
    """A function with this body, and the first arguments to call it with: the sizes and the
    tensors that it takes from around it. It then takes `own`, which name the `fresh` sizes.

    Branches are functions too, since StaticPlanBlockMemory would reuse, after an `If`, storage
    that only one branch allocates.
    """
    free = (x for x in relax.analysis.free_vars(body) if not tvm.ir.is_prim_var(x))
    tensors = [x for x in free if x not in set(own)]
    result, given = erased(body.body.ty), [*tensors, *own]
    loose = relax.analysis.free_symbolic_vars(relax.Function(given, body, result))
    named = dict.fromkeys(symbols_in([*(x.ty for x in given), body]))
    outside = {*symbols_in([x.ty for x in given]), *loose} - set(fresh)
    sizes = [size for size in named if size in outside]
    parameters = [relax.Var("sizes", relax.ShapeType(sizes)), *given]
    function = _with_new_variables(relax.Function(parameters, body, result))
    return function, [shape_expr(sizes), *tensors]


def _with_new_variables(function: relax.Function) -> relax.Function:
    """A copy with variables of its own. `copy_with_new_vars` would take a call in a scalar
    expression for one of a Relax operator."""
    renamed: dict[Expr, Expr] = {}

    def rename(variable: Expr) -> Expr:
        if variable not in renamed:
            new = type(variable)(variable.name, copy(variable.ty))
            renamed[variable] = renamed[new] = new
        return renamed[variable]

    def copy(value: Any) -> Any:
        return tvm_ffi.structural_map(value, (tvm.ir.Var, rename), order="pre")

    return copy(function)


def add_callback(bb: relax.BlockBuilder, function: relax.Function, name: str) -> Expr:
    """Adds a function that an operator takes as an operand. It is public, because FuseTIR changes
    the parameters of private ones and mends only their direct calls."""
    added = bb.add_func(function.with_attr(CALLBACK, True), name)
    bb.update_func(added, bb.get()[added].with_attr("global_symbol", added.name_hint))
    return added
