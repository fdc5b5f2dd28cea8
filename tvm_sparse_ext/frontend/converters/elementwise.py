"""Element-wise operators."""

import functools
from collections.abc import Sequence

from ...errors import UnsupportedOpError
from ...ir.scalars import is_float
from ...op.operands import expect
from ..context import Context
from ..library.arithmetic import (
    ARITHMETIC,
    DIVISIONS,
    PREDICATES,
    cast,
    choose,
    compute,
    divide,
    divide_rounding,
    reciprocal,
    scalar_function,
    select_v2,
    with_number,
)
from ..library.shapes import bitcast
from ..library.text import equal_strings
from ..registry import EVERY, converter
from ..values import Value


@converter(*ARITHMETIC, *PREDICATES, folds=True, strings=True, elementwise=True)
def elementwise(c: Context, *values: Value, incompatible_shape_error: bool = True) -> Value:
    if not incompatible_shape_error and all(value.rank for value in values):
        if not c.same_shape(values[0].shape, values[1].shape):
            raise UnsupportedOpError("whose result's rank depends on the operands' sizes")
    if any(value.dtype == "string" for value in values):
        return _compare_strings(c, values)
    return compute(c, c.op, *values)


def _compare_strings(c: Context, values: Sequence[Value]) -> Value:
    if c.op not in ("Equal", "NotEqual"):
        raise UnsupportedOpError("on strings")
    same = equal_strings(c, *values)
    return same if c.op == "Equal" else compute(c, "LogicalNot", same)


@converter("LeakyRelu", elementwise=True)
def leaky_relu(c: Context, x: Value, *, alpha: float = 0.2) -> Value:
    return choose(c, "Greater", x, 0, x, with_number(c, "Mul", x, alpha))


@converter("Selu", elementwise=True)
def selu(c: Context, x: Value) -> Value:
    below = with_number(c, "Mul", compute(c, "Expm1", x), 1.7580993408473768)
    return choose(c, "Less", x, 0, below, with_number(c, "Mul", x, 1.0507009873554805))


@converter("Softsign", elementwise=True)
def softsign(c: Context, x: Value) -> Value:
    return divide(c, x, with_number(c, "AddV2", compute(c, "Abs", x), 1))


converter("Reciprocal", "Inv", elementwise=True)(reciprocal)


@converter("ClipByValue", elementwise=True)
def clip_by_value(c: Context, x: Value, low: Value, high: Value) -> Value:
    low, high = (
        c.with_shape(bound, x.shape, "each bound") if bound.rank else bound for bound in (low, high)
    )
    return c.apply(scalar_function("clip"), x, low, high)


@converter("AddN", "AccumulateNV2", ignores=["shape"], elementwise=True)
def add_n(c: Context, first: Value, *others: Value) -> Value:
    terms = [c.with_shape(other, first.shape, "each operand") for other in others]
    return functools.reduce(functools.partial(compute, c, "AddV2"), terms, first)


@converter("SquaredDifference", elementwise=True)
def squared_difference(c: Context, x: Value, y: Value) -> Value:
    return compute(c, "Square", compute(c, "Sub", x, y))


converter("RealDiv", "Div", folds=True, elementwise=True)(divide)


@converter(*DIVISIONS, folds=True, elementwise=True)
def rounding_divide(c: Context, x: Value, y: Value) -> Value:
    return divide_rounding(c, c.op, x, y)


@converter("Pow", elementwise=True)
def power(c: Context, x: Value, y: Value) -> Value:
    if y.is_constant and y.rank == 0 and y.elements == 2:
        return compute(c, "Square", x)
    if not is_float(x.dtype):
        raise UnsupportedOpError("on integers")
    return c.apply(scalar_function("power"), *c.broadcast(x, y))


@converter("BiasAdd")
def bias_add(c: Context, x: Value, bias: Value, *, data_format: str = "NHWC") -> Value:
    expect(x.rank >= 2, "the input must have rank 2 or more")
    axis = x.rank - 1 if data_format == "NHWC" else 1
    shape = [*x.shape[:axis], *bias.shape, *x.shape[axis + 1 :]]
    x = c.with_shape(x, shape, "the input")
    return compute(c, "AddV2", x, c.reshape(bias, [*bias.shape, *[1] * (x.rank - 1 - axis)]))


converter("Cast", folds=True, elementwise=True)(cast)


converter("SelectV2", folds=True, elementwise=True, moves=EVERY)(select_v2)


@converter("Select", folds=True, moves=EVERY)
def select_rows(c: Context, condition: Value, x: Value, y: Value) -> Value:
    y = c.with_shape(y, x.shape, "the second operand")
    if condition.rank == 1 and x.rank > 1:
        rows = c.with_shape(condition, x.shape[:1], "the condition")
        condition = c.reshape(rows, [x.shape[0], *[1] * (x.rank - 1)])
    elif condition.rank:
        condition = c.with_shape(condition, x.shape, "the condition")
    return select_v2(c, condition, x, y)


@converter("CheckNumerics", "CheckNumericsV2", keeps_shape=True)
def check_numerics(c: Context, x: Value, *, message: str) -> Value:
    c.require_all(compute(c, "IsFinite", x), f"{message[:200]!r}: the tensor has NaN or infinity")
    return x


@converter("Bitcast")
def bitcast_(c: Context, x: Value, *, type: str) -> Value:
    return bitcast(c, x, type)
