"""Reads and rewrites the bindings of Relax functions."""

from collections.abc import Callable, Sequence

import tvm
import tvm_ffi
from tvm import relax

from .scalars import Expr, nodes_in

CALLBACK = "tse.callback"
"""Marks a function that is public only to be left alone."""

_member = tvm_ffi.get_global_func("ffi.ArrayGetItem")


def variables_in(value: Expr) -> list[Expr]:
    """The Relax variables that a binding's value reads, once for each time that it does."""
    found: list[Expr] = []
    _add_variables(value, found)
    return found


def _add_variables(value: Expr, found: list[Expr]) -> None:
    # Every pass spends much of its time here, and `isinstance` is slow on TVM's classes.
    kind = type(value)
    if kind is relax.DataflowVar or (kind is relax.Var and not tvm.ir.is_prim_expr(value)):
        found.append(value)
    elif kind is relax.Call and not tvm.ir.is_prim_expr(value):
        _add_variables(value.op, found)
        for operand in members(value.args):
            _add_variables(operand, found)
    elif kind is relax.Tuple:
        for operand in members(value.fields):
            _add_variables(operand, found)
    elif kind is relax.TupleGetItem:
        _add_variables(value.tuple_value, found)
    elif kind is relax.If or kind is relax.Function:
        found += (x for x in relax.analysis.free_vars(value) if not tvm.ir.is_prim_expr(x))


def members(array: Sequence[Expr]) -> list[Expr]:
    """`list(array)`, in a third of the time."""
    return [_member(array, place) for place in range(len(array))]


def bound_value(binding: relax.Binding, variable: Expr, value: Expr) -> relax.Binding:
    """A binding of `variable` to `value`, which is a `match_cast` if `binding` is one."""
    if isinstance(binding, relax.MatchCast):
        return relax.MatchCast(variable, value, binding.ty)
    return relax.VarBinding(variable, value)


def map_operands(binding: relax.Binding, replace: Callable[[Expr], Expr]) -> relax.Binding:
    """Replaces the leaves of a binding's value by others of the same type."""

    def visit(value: Expr) -> Expr:
        if isinstance(value, relax.Tuple):
            return relax.BlockBuilder().normalize(relax.Tuple(list(map(visit, value.fields))))
        if isinstance(value, relax.TupleGetItem):
            return relax.BlockBuilder().normalize(
                relax.TupleGetItem(visit(value.tuple_value), value.index)
            )
        if isinstance(value, relax.Call) and not tvm.ir.is_prim_expr(value):
            operands = list(map(visit, value.args))
            return relax.Call(value.op, operands, value.attrs, value.ty_args, ret_ty=value.ty)
        return replace(value)

    return bound_value(binding, binding.var, visit(binding.value))


def map_calls(function: relax.Function, rewrite: Callable[[relax.Call], Expr]) -> relax.Function:
    """Rewrites the call of each binding, those in branches too."""

    @relax.expr_functor.mutator
    class Mutator(relax.PyExprMutator):
        def visit_call_(self, call: relax.Call) -> Expr:
            return rewrite(self.visit_expr_post_order(call))

    return Mutator().visit_expr(function)


def with_blocks(
    function: relax.Function,
    blocks: Sequence[relax.BindingBlock],
    parameters: Sequence[Expr] | None = None,
    result: Expr | None = None,
) -> relax.Function:
    """The function with these blocks as its body, and optionally other parameters or result."""
    result = function.body.body if result is None else result
    body = relax.SeqExpr(list(blocks), result)
    same_type = tvm_ffi.structural_equal(result.ty, function.body.body.ty)
    ty = function.ret_ty if same_type else relax.analysis.erase_to_well_defined(result.ty)
    relax.expr._update_type(body, ty)
    parameters = function.params if parameters is None else parameters
    return relax.Function(list(parameters), body, ty, function.is_pure, function.attrs)


def packed_functions(mod: tvm.IRModule) -> set[str]:
    """The names of the functions outside the module that it calls."""
    functions = [f for f in mod.functions.values() if isinstance(f, relax.Function)]
    return {str(f.global_symbol) for f in nodes_in(functions, relax.ExternFunc)}


def callee_name(value: Expr) -> str:
    """The name of the operator or the packed function that a value calls, or else ""."""
    callee = value.op if isinstance(value, relax.Call) else None
    if isinstance(callee, relax.ExternFunc):
        return str(callee.global_symbol)
    return callee.name if isinstance(callee, tvm.ir.Op) else ""


def without_unused_functions(mod: tvm.IRModule) -> tvm.IRModule:
    """The module without the functions that no entry point reaches. DeadCodeElimination would also
    remove checks."""
    used: set[Expr] = set()
    pending = [
        name
        for name, f in mod.functions_items()
        if "global_symbol" in f.attrs and CALLBACK not in f.attrs
    ]
    while pending:
        if (name := pending.pop()) not in used:
            used.add(name)
            pending += nodes_in(mod[name], tvm.ir.GlobalVar)
    return tvm.IRModule(
        {n: f for n, f in mod.functions_items() if n in used}, mod.attrs, mod.global_infos
    )
