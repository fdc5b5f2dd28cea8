"""Relax values and types. With `tir_utils`, the home of version-sensitive TVM calls."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import relax

from .signature import TensorSpec
from .tir_utils import Dim, Expr, as_expr, dtype_of, nodes_in, plain, static, symbol, symbols_in

COPY, GET_ITEM = "vm.builtin.copy", "vm.builtin.tuple_getitem"
_ALIGNMENT = 64  # what stock kernels assume
_LARGE_BYTES = 1 << 22
_TOO_LARGE_TO_COPY = 1 << 30


def tensor_type(shape: Sequence[Dim], dtype: str) -> relax.TensorType:
    return relax.TensorType(shape_expr(shape), dtype)


def shape_expr(shape: Sequence[Dim]) -> relax.ShapeExpr:
    return relax.ShapeExpr([as_expr(dim) for dim in shape])


def known_shape(ty: Any) -> list[Dim] | None:
    """The sizes of a tensor type or the values of a shape type, where they all have names."""
    values = ty.values if isinstance(ty, relax.ShapeType) else ty.shape and ty.shape.ty.values
    return None if values is None else [plain(dim) for dim in values]


def shape_of(value: Expr) -> list[Dim]:
    """The sizes of a tensor or the values of a shape, with fresh symbols for unknown ones."""
    shape = known_shape(value.ty)
    return [symbol("size") for _ in range(value.ty.ndim)] if shape is None else shape


def constant(array: np.ndarray) -> Expr:
    if array.nbytes < _LARGE_BYTES or array.dtype.isbuiltin != 1:
        return relax.const(tvm.runtime.tensor(np.require(array, requirements="C")))
    in_place = array.flags.carray and not array.ctypes.data % _ALIGNMENT
    if in_place and array.nbytes >= _TOO_LARGE_TO_COPY:
        return relax.const(tvm.runtime.from_dlpack(array))
    # NumPy asks for huge pages and TVM does not, which matters to lookups in a large table.
    memory = np.empty(array.nbytes + _ALIGNMENT, np.uint8)
    aligned = np.ndarray(array.shape, array.dtype, memory, -memory.ctypes.data % _ALIGNMENT)
    aligned[...] = array
    return relax.const(tvm.runtime.from_dlpack(aligned))


def is_constant(value: Expr) -> bool:
    return isinstance(value, tvm.ir.GenericConst) and isinstance(value.ty, relax.TensorType)


def constants_in(values: Sequence[Expr]) -> set[Expr]:
    """The constants among these values and their operands."""
    operands = (
        x.args if isinstance(x, relax.Call) else x.fields
        for x in values
        if isinstance(x, relax.Call | relax.Tuple)
    )
    return set(filter(is_constant, values)).union(*map(constants_in, operands))


def constant_array(value: Expr) -> np.ndarray:
    """The elements of a constant, without a copy where NumPy has the type."""
    tensor = value.value
    return np.from_dlpack(tensor) if np.dtype(str(tensor.dtype)).isbuiltin == 1 else tensor.numpy()


def read_sizes(bb: relax.BlockBuilder, vector: Expr, name: str) -> tuple[list[Dim], Expr | None]:
    """The elements of a shape or of a short integer vector as scalars on the host, and the
    variable whose binding names them, if that takes one."""
    if isinstance(vector.ty, relax.ShapeType):
        return shape_of(vector), None
    if is_constant(vector) or static(shape_of(vector)[0]) == 0:
        return (constant_array(vector).tolist() if is_constant(vector) else []), None
    sizes: list[Dim] = [symbol(name) for _ in range(int(shape_of(vector)[0]))]
    return sizes, bb.match_cast(bb.emit(relax.op.tensor_to_shape(vector)), relax.ShapeType(sizes))


def fields(bb: relax.BlockBuilder, value: Expr) -> list[Expr]:
    """The members of a tuple, or the value alone."""
    if not isinstance(value.ty, tvm.ir.TupleType):
        return [value]
    return [bb.emit(relax.TupleGetItem(value, i)) for i in range(len(value.ty.fields))]


def python_value(attribute: Any) -> Any:
    """An operator's attribute as the plain value that it was made from."""
    if isinstance(attribute, str):
        return str(attribute)
    if isinstance(attribute, Sequence):
        return tuple(python_value(item) for item in attribute)
    return attribute


def attributes_of(call: relax.Call) -> dict[str, Any]:
    if not isinstance(call.attrs, tvm.ir.DictAttrs):
        return {}
    return {str(key): python_value(value) for key, value in call.attrs.items()}


def tensor_spec(name: str, tensor: Expr) -> TensorSpec:
    return TensorSpec(name, dtype_of(tensor), tuple(map(static, shape_of(tensor))))


@contextmanager
def function_scope(bb: relax.BlockBuilder, name: str, parameters: list[Expr]) -> Iterator[None]:
    """`bb.function`, which on an error leaves a block open and later prints a warning."""
    with bb.function(name, parameters):
        try:
            yield
        except Exception:
            bb._end_block()
            raise


def variables_in(value: Expr) -> list[Expr]:
    """The Relax variables that a binding's value reads, once for each time that it does."""
    if isinstance(value, tvm.ir.Var):
        return [] if tvm.ir.is_prim_expr(value) else [value]
    if isinstance(value, relax.Call | relax.Tuple):
        operands = [value.op, *value.args] if isinstance(value, relax.Call) else value.fields
        return [variable for operand in operands for variable in variables_in(operand)]
    if isinstance(value, relax.TupleGetItem):
        return variables_in(value.tuple_value)
    return (
        [x for x in relax.analysis.free_vars(value) if not tvm.ir.is_prim_expr(x)]
        if isinstance(value, relax.If | relax.Function)
        else []
    )


def bound_value(binding: relax.Binding, variable: Expr, value: Expr) -> relax.Binding:
    """A binding of the same kind."""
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
    result = function.body.body if result is None else result
    body = relax.SeqExpr(list(blocks), result)
    same_type = tvm_ffi.structural_equal(result.ty, function.body.body.ty)
    ty = function.ret_ty if same_type else relax.analysis.erase_to_well_defined(result.ty)
    relax.expr._update_type(body, ty)
    parameters = function.params if parameters is None else parameters
    return relax.Function(list(parameters), body, ty, function.is_pure, function.attrs)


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


def packed_functions(mod: tvm.IRModule) -> set[str]:
    """The names of the functions outside the module that it calls."""
    functions = [f for f in mod.functions.values() if isinstance(f, relax.Function)]
    return {str(f.global_symbol) for f in nodes_in(functions, relax.ExternFunc)}


def callee_name(value: Expr) -> str:
    """The operator or the packed function that a value is a call of, or else nothing."""
    callee = value.op if isinstance(value, relax.Call) else None
    if isinstance(callee, relax.ExternFunc):
        return str(callee.global_symbol)
    return callee.name if isinstance(callee, tvm.ir.Op) else ""


def add_kernel(mod: tvm.IRModule, name: str, function: Any) -> Expr:
    """Relax may call it on operands of any type, since it checks them itself."""
    variable = tvm.ir.GlobalVar(f"{name}_{len(mod.functions)}_")
    relax.expr._update_type(variable, relax.FuncType.opaque_func(ret=tvm.ir.TupleType([])))
    mod[variable] = function
    return variable


def without_unused_kernels(mod: tvm.IRModule) -> tvm.IRModule:
    """DeadCodeElimination would also remove checks, and the calls that write results."""
    used: set[Expr] = set()
    pending = [
        name
        for name, f in mod.functions_items()
        if isinstance(f, relax.Function) or "global_symbol" in f.attrs
    ]
    while pending:
        if (name := pending.pop()) not in used:
            used.add(name)
            pending += nodes_in(mod[name], tvm.ir.GlobalVar)
    return tvm.IRModule(
        {n: f for n, f in mod.functions_items() if n in used}, mod.attrs, mod.global_infos
    )
