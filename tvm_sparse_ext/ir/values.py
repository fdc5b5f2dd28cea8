"""Shorthand for Relax values and types."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tvm
from tvm import relax

from .large_arrays import ALIGNMENT, is_too_large, new_array
from .scalars import Dim, Expr, as_expr, plain, static, symbol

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
    """A Relax constant of the array, which shares the memory of a very large, aligned one."""
    if array.nbytes < _LARGE_BYTES or array.dtype.isbuiltin != 1:
        return relax.const(tvm.runtime.tensor(np.require(array, requirements="C")))
    in_place = array.flags.carray and not array.ctypes.data % ALIGNMENT
    if not in_place or not (array.nbytes >= _TOO_LARGE_TO_COPY or is_too_large(array.nbytes)):
        array, given = new_array(array.shape, array.dtype), array
        array[...] = given
    return relax.const(tvm.runtime.from_dlpack(array))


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
    if is_constant(vector):
        return constant_array(vector).tolist(), None
    if static(shape_of(vector)[0]) == 0:
        return [], None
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
