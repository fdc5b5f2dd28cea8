"""Element-wise operators. Those on small integers also work on symbolic sizes."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from tvm import relax, tirx

from ... import op
from ...errors import UnsupportedOpError
from ...ir.scalars import Expr, as_expr, dtype_of, equal, is_float, maximum, minimum, negate, select
from ...ir.workarounds import signed
from ...op.operands import expect
from ..context import Context
from ..registry import EVERY, converter
from ..string_values import as_spans
from ..values import HOST_DTYPES, Value, object_array

R = relax.op


def _ours(function: str) -> Callable[..., Expr]:
    return functools.partial(op.elementwise, function=function)


def _wrapping(stock: Callable[..., Expr], function: str) -> Callable[..., Expr]:
    """Stock operators leave integer overflow undefined, and models hash with it."""
    return lambda *xs: (stock if is_float(dtype_of(xs[0])) else _ours(function))(*xs)


def _widened(stock: Callable[..., Expr], function: str) -> Callable[..., Expr]:
    """Stock operators round each step of a 16-bit function, and some lose float64's digits."""
    return lambda x: (stock if dtype_of(x) == "float32" else _ours(function))(x)


_not_equal = _ours("not_equal")
_add, _multiply = _wrapping(R.add, "add"), _ours("multiply")


def _logical_not(x: Expr) -> Expr:
    # Once fused, TVM rewrites `not (a < b)` to `b <= a`, which differs for NaN.
    return _not_equal(x, relax.const(True))


def _equal(x: Expr, y: Expr) -> Expr:
    return R.logical_not(_not_equal(x, y)) if dtype_of(x) == "bool" else R.equal(x, y)


# operator: (on tensors, on host scalars)
_ARITHMETIC: dict[str, tuple[Callable[..., Expr], Callable[..., Expr] | None]] = {
    "Add": (_add, operator.add),
    "AddV2": (_add, operator.add),
    "Sub": (_wrapping(R.subtract, "subtract"), operator.sub),
    "Mul": (_multiply, operator.mul),
    "Neg": (_wrapping(R.negative, "negative"), operator.neg),
    "Maximum": (_ours("maximum"), maximum),
    "Minimum": (_ours("minimum"), minimum),
    "DivNoNan": (_ours("divide_no_nan"), None),
    "Square": (lambda x: _multiply(x, x), None),
    "Sqrt": (R.sqrt, None),
    "Abs": (_wrapping(R.abs, "absolute"), None),
    **{
        name: (_widened(getattr(R, name.lower()), name.lower()), None)
        for name in "Exp Log Rsqrt Sigmoid Tanh".split()
    },
    "Relu": (_ours("relu"), None),
    "Relu6": (_ours("relu6"), None),
    **{
        name: (_ours(name.lower()), None)
        for name in "Elu Erf Erfc Expm1 Log1p Round Sign Softplus Tan".split()
    },
    **{name: (getattr(R, name.lower()), None) for name in "Ceil Cos Floor Sin".split()},
    "Rint": (_ours("round"), None),
    "MulNoNan": (_ours("multiply_no_nan"), None),
    "BitwiseAnd": (R.bitwise_and, None),
    "BitwiseOr": (R.bitwise_or, None),
    "BitwiseXor": (R.bitwise_xor, None),
}
_PREDICATES: dict[str, tuple[Callable[..., Expr], Callable[..., Expr] | None]] = {
    "Equal": (_equal, equal),
    "NotEqual": (_not_equal, lambda x, y: negate(equal(x, y))),
    "Less": (R.less, operator.lt),
    "LessEqual": (R.less_equal, operator.le),
    "Greater": (R.greater, operator.gt),
    "GreaterEqual": (R.greater_equal, operator.ge),
    "IsFinite": (_ours("is_finite"), None),
    "IsInf": (_ours("is_infinite"), None),
    "IsNan": (_ours("is_nan"), None),
    "LogicalAnd": (R.logical_and, tirx.all),
    "LogicalOr": (R.logical_or, tirx.any),
    "LogicalNot": (_logical_not, negate),
}
_DIVISIONS: dict[str, tuple[str, Callable[..., Expr]]] = {
    "FloorDiv": ("floor_divide", tirx.floordiv),
    "FloorMod": ("floor_mod", tirx.floormod),
    "Mod": ("truncate_mod", tirx.truncmod),
    "TruncateMod": ("truncate_mod", tirx.truncmod),
    "TruncateDiv": ("truncate_divide", tirx.truncdiv),
}
#: The casts for which TensorFlow heeds `Truncate`.
_TRUNCATING = {
    ("float64", "float32"),
    ("float64", "float16"),
    ("float32", "float16"),
    ("float32", "bfloat16"),
}


def fold(c: Context, function: Callable[..., Expr], dtype: str, *values: Value) -> Value | None:
    """`function` of each element, if the operands are small integers on the host."""
    if not all(value.fits_on_host for value in values) or c.on_host(*values) is None:
        return None
    shape = c.common_shape(*(value.shape for value in values))
    columns = [np.broadcast_to(c.numbers(x), shape).ravel().tolist() for x in values]
    results = [c.simplify(function(*map(as_expr, items))) for items in zip(*columns, strict=True)]
    if dtype == "bool":
        results = [bool(item) if isinstance(item, int) else item for item in results]
    return Value.of_elements(object_array(results).reshape(shape), dtype)


def compute(c: Context, name: str, *values: Value) -> Value:
    """The element-wise TensorFlow operator `name`, for other converters too."""
    on_tensors, on_host = _ARITHMETIC.get(name) or _PREDICATES[name]
    expect(len({value.dtype for value in values}) == 1, "the operands must have one dtype")
    dtype = "bool" if name in _PREDICATES else values[0].dtype
    folded = on_host and fold(c, on_host, dtype, *values)
    return folded or c.apply(on_tensors, *c.broadcast(*values))


@converter(*_ARITHMETIC, *_PREDICATES, folds=True, strings=True, elementwise=True)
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
    (data, spans), (other_data, other_spans) = (as_spans(c, value) for value in values)
    shape = c.common_shape(spans.shape, other_spans.shape)
    spans, other_spans = (c.broadcast_to(x, shape) for x in (spans, other_spans))
    same = c.apply(op.equal_strings, data, spans, other_data, other_spans)
    return same if c.op == "Equal" else compute(c, "LogicalNot", same)


def choose(c: Context, test: str, x: Value, bound: float, chosen: Value, otherwise: Value) -> Value:
    """`chosen` where the comparison `test` of `x` with `bound` holds."""
    return select_v2(c, compute(c, test, x, c.scalar(bound, x.dtype)), chosen, otherwise)


def with_number(c: Context, name: str, x: Value, number: float) -> Value:
    return compute(c, name, x, c.scalar(number, x.dtype))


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


@converter("Reciprocal", "Inv", elementwise=True)
def reciprocal(c: Context, x: Value) -> Value:
    return divide(c, c.scalar(1, x.dtype), x)


@converter("ClipByValue", elementwise=True)
def clip_by_value(c: Context, x: Value, low: Value, high: Value) -> Value:
    low, high = (
        c.with_shape(bound, x.shape, "each bound") if bound.rank else bound for bound in (low, high)
    )
    return c.apply(_ours("clip"), x, low, high)


@converter("AddN", elementwise=True)
def add_n(c: Context, first: Value, *others: Value) -> Value:
    terms = [c.with_shape(other, first.shape, "each operand") for other in others]
    return functools.reduce(functools.partial(compute, c, "AddV2"), terms, first)


@converter("SquaredDifference", elementwise=True)
def squared_difference(c: Context, x: Value, y: Value) -> Value:
    return compute(c, "Square", compute(c, "Sub", x, y))


@converter("RealDiv", "Div", folds=True, elementwise=True)
def divide(c: Context, x: Value, y: Value) -> Value:
    if is_float(x.dtype):
        return c.apply(R.divide, *c.broadcast(x, y))
    return _divide(c, "TruncateDiv", x, y)


@converter(*_DIVISIONS, folds=True, elementwise=True)
def rounding_divide(c: Context, x: Value, y: Value) -> Value:
    return _divide(c, c.op, x, y)


def _divide(c: Context, name: str, x: Value, y: Value) -> Value:
    function, on_host = _DIVISIONS[name]
    if is_float(x.dtype) and name.endswith("Div"):  # the quotient is rounded to its own type first
        rounding = R.floor if name == "FloorDiv" else _ours("truncate")
        return c.apply(rounding, divide(c, x, y))
    safe = y.is_constant and bool(np.all(y.elements))
    if safe and (folded := fold(c, on_host, x.dtype, x, y)):
        return folded
    x, y = c.broadcast(x, y)
    if not safe and not is_float(x.dtype):
        divisors = c.broadcast_to(y, c.common_shape(x.shape, y.shape))
        nonzero = c.apply(_not_equal, divisors, c.scalar(0, y.dtype))
        c.require_all(nonzero, "division by zero")
    return c.apply(_ours(function), x, y)


@converter("Pow", elementwise=True)
def power(c: Context, x: Value, y: Value) -> Value:
    if y.is_constant and y.rank == 0 and y.elements == 2:
        return compute(c, "Square", x)
    if not is_float(x.dtype):
        raise UnsupportedOpError("on integers")
    return c.apply(_ours("power"), *c.broadcast(x, y))


@converter("BiasAdd")
def bias_add(c: Context, x: Value, bias: Value, *, data_format: str = "NHWC") -> Value:
    expect(x.rank >= 2, "the input must have rank 2 or more")
    axis = x.rank - 1 if data_format == "NHWC" else 1
    shape = [*x.shape[:axis], *bias.shape, *x.shape[axis + 1 :]]
    x = c.with_shape(x, shape, "the input")
    return compute(c, "AddV2", x, c.reshape(bias, [*bias.shape, *[1] * (x.rank - 1 - axis)]))


@converter("Cast", folds=True, elementwise=True)
def cast(c: Context, x: Value, *, DstT: str, Truncate: bool = False) -> Value:
    if DstT == x.dtype:
        return x
    if Truncate and (x.dtype, DstT) in _TRUNCATING:
        x = c.apply(_ours(f"{DstT}_digits"), x)
    if "complex" in DstT or "string" in (DstT, x.dtype):
        raise UnsupportedOpError(f"from {x.dtype} to {DstT}")
    if x.is_constant and not (is_float(x.dtype) and "int" in DstT) and (arrays := c.to_copy(x)):
        return Value.of_array(arrays[0].astype(DstT))
    if DstT == "bool":
        return compute(c, "NotEqual", x, c.scalar(0, x.dtype))
    if DstT in HOST_DTYPES and (folded := fold(c, functools.partial(_cast, c, DstT), DstT, x)):
        return folded
    result = c.apply(R.astype, x, DstT)
    result.covered_rows = x.covered_rows if DstT in HOST_DTYPES else None
    return result


def _cast(c: Context, dtype: str, scalar: Expr) -> Any:
    # Sizes stay as they are, so that they are still known to be equal after a round trip.
    wraps = dtype == "int32" and dtype_of(scalar) != "bool" and not c.is_made_of_sizes(scalar)
    return signed(scalar, 32) if wraps else scalar.astype("int64")


@converter("SelectV2", folds=True, elementwise=True, moves=EVERY)
def select_v2(c: Context, condition: Value, x: Value, y: Value) -> Value:
    folded = fold(c, select, x.dtype, condition, x, y)
    return folded or c.apply(R.where, *c.broadcast(condition, x, y))


@converter("Select", folds=True, moves=EVERY)
def select_rows(c: Context, condition: Value, x: Value, y: Value) -> Value:
    y = c.with_shape(y, x.shape, "the second operand")
    if condition.rank == 1 and x.rank > 1:
        rows = c.with_shape(condition, x.shape[:1], "the condition")
        condition = c.reshape(rows, [x.shape[0], *[1] * (x.rank - 1)])
    elif condition.rank:
        condition = c.with_shape(condition, x.shape, "the condition")
    return select_v2(c, condition, x, y)
