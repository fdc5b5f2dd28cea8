"""What type relations and builders ask of operands."""

from collections.abc import Collection
from typing import Any

import numpy as np
import tvm
from tvm import relax

from ..errors import InvalidInputError
from ..ir.scalars import Dim, Expr, dtype_of, equal, is_false, static, symbol
from ..ir.values import constant, constant_array, is_constant, shape_of

INDEX_DTYPES = ("int32", "int64")


def expect(condition: bool, message: str) -> None:
    if not condition:
        raise InvalidInputError(message)


def expect_equal(left: Dim, right: Dim, message: str) -> None:
    """Refuses sizes that can never be equal. Others are compared when the operator runs."""
    expect(not is_false(equal(left, right)), message)


def tensor_shape(
    operand: Expr, name: str, ranks: Collection[int] = (), dtypes: Collection[str] = ()
) -> list[Dim]:
    """The shape of a tensor operand, after checking its rank and dtype."""
    ty = operand.ty
    expect(isinstance(ty, relax.TensorType), f"{name} must be a tensor")
    expect(ty.ndim >= 0 and ty.dtype is not None, f"{name} must have a known rank and dtype")
    dtype = dtype_of(operand)
    whole_bytes = tvm.DataType(dtype).bits >= 8 and tvm.DataType(dtype).lanes == 1
    expect(whole_bytes, f"{name} must have scalar elements of whole bytes")
    expect(not ranks or ty.ndim in ranks, f"{name} must have rank {' or '.join(map(str, ranks))}")
    expect(not dtypes or dtype in dtypes, f"{name} must be {' or '.join(dtypes)}")
    return shape_of(operand)


def shape_length(operand: Expr, name: str, dtypes: Collection[str] = ("int64",)) -> Dim:
    """The number of sizes in an operand that is a Relax shape or an integer vector."""
    if isinstance(operand.ty, relax.ShapeType):
        expect(operand.ty.ndim >= 0, f"{name} must have a known length")
        return operand.ty.ndim
    return tensor_shape(operand, name, [1], dtypes)[0]


def shape_values(operand: Expr, length: int) -> list[Dim]:
    """The first sizes in such an operand, with fresh symbols for those that depend on data."""
    if isinstance(operand.ty, relax.ShapeType):
        return shape_of(operand)[:length]
    if is_constant(operand):
        return constant_array(operand).tolist()[:length]
    return [symbol("size") for _ in range(length)]


def best_known(*sizes: Dim) -> Dim:
    """One of several sizes that must be equal: a static one, if there is one."""
    return next((size for size in sizes if static(size) is not None), sizes[0])


def as_tensor(value: Any, dtype: str) -> Expr:
    """Lets a builder take a Python number or list for an operand."""
    return value if isinstance(value, tvm.ir.Expr) else constant(np.asarray(value, dtype))


def as_shape(value: Any) -> Expr:
    """Lets a builder take a list of numbers and symbols for a shape operand."""
    if isinstance(value, tvm.ir.Expr):
        return value
    return relax.ShapeExpr([size if isinstance(size, tvm.ir.Expr) else int(size) for size in value])
