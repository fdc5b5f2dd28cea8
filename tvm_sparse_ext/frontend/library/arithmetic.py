"""Element-wise arithmetic on values. That on small integers also works on symbolic sizes."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from tvm import relax, tirx

from ... import op
from ...errors import UnsupportedOpError
from ...ir.scalars import (
    Expr,
    as_expr,
    dtype_of,
    equal,
    is_expr,
    is_float,
    maximum,
    minimum,
    negate,
    select,
)
from ...ir.workarounds import signed
from ...op.operands import expect
from ..context import Context
from ..values import HOST_DTYPES, Value, object_array

R = relax.op


def scalar_function(function: str) -> Callable[..., Expr]:
    return functools.partial(op.elementwise, function=function)


def _wrapping(stock: Callable[..., Expr], function: str) -> Callable[..., Expr]:
    """The stock operator on floats, and on integers one that wraps. Stock operators leave integer
    overflow undefined, and models hash with it."""
    return lambda *xs: (stock if is_float(dtype_of(xs[0])) else scalar_function(function))(*xs)


def _widened(stock: Callable[..., Expr], function: str) -> Callable[..., Expr]:
    """The stock operator on float32, and ours on other types. Stock operators round each step of
    a 16-bit function, and some lose float64's digits."""
    return lambda x: (stock if dtype_of(x) == "float32" else scalar_function(function))(x)


_not_equal = scalar_function("not_equal")

_add, _multiply = _wrapping(R.add, "add"), scalar_function("multiply")


def _logical_not(x: Expr) -> Expr:
    # Once fused, TVM rewrites `not (a < b)` to `b <= a`, which differs for NaN.
    return _not_equal(x, relax.const(True))


def _equal(x: Expr, y: Expr) -> Expr:
    return R.logical_not(_not_equal(x, y)) if dtype_of(x) == "bool" else R.equal(x, y)


# operator: (on tensors, on host scalars)
ARITHMETIC: dict[str, tuple[Callable[..., Expr], Callable[..., Expr] | None]] = {
    "Add": (_add, operator.add),
    "AddV2": (_add, operator.add),
    "Sub": (_wrapping(R.subtract, "subtract"), operator.sub),
    "Mul": (_multiply, operator.mul),
    "Neg": (_wrapping(R.negative, "negative"), operator.neg),
    "Maximum": (scalar_function("maximum"), maximum),
    "Minimum": (scalar_function("minimum"), minimum),
    "DivNoNan": (scalar_function("divide_no_nan"), None),
    "Square": (lambda x: _multiply(x, x), None),
    "Sqrt": (R.sqrt, None),
    "Abs": (_wrapping(R.abs, "absolute"), None),
    **{
        name: (_widened(getattr(R, name.lower()), name.lower()), None)
        for name in "Exp Log Rsqrt Sigmoid Tanh".split()
    },
    "Relu": (scalar_function("relu"), None),
    "Relu6": (scalar_function("relu6"), None),
    **{
        name: (scalar_function(name.lower()), None)
        for name in """Acos Acosh Asin Asinh Atan Atan2 Atanh Cosh Elu Erf Erfc Expm1 Log1p Round
        Sign Sinh Softplus Tan""".split()
    },
    **{name: (getattr(R, name.lower()), None) for name in "Ceil Cos Floor Sin".split()},
    "Rint": (scalar_function("round"), None),
    "MulNoNan": (scalar_function("multiply_no_nan"), None),
    "LeftShift": (scalar_function("left_shift"), None),
    "RightShift": (scalar_function("right_shift"), None),
    "Invert": (R.bitwise_not, None),
    "BitwiseAnd": (R.bitwise_and, None),
    "BitwiseOr": (R.bitwise_or, None),
    "BitwiseXor": (R.bitwise_xor, None),
}

PREDICATES: dict[str, tuple[Callable[..., Expr], Callable[..., Expr] | None]] = {
    "Equal": (_equal, equal),
    "NotEqual": (_not_equal, lambda x, y: negate(equal(x, y))),
    "Less": (R.less, operator.lt),
    "LessEqual": (R.less_equal, operator.le),
    "Greater": (R.greater, operator.gt),
    "GreaterEqual": (R.greater_equal, operator.ge),
    "IsFinite": (scalar_function("is_finite"), None),
    "IsInf": (scalar_function("is_infinite"), None),
    "IsNan": (scalar_function("is_nan"), None),
    "LogicalAnd": (R.logical_and, tirx.all),
    "LogicalOr": (R.logical_or, tirx.any),
    "LogicalNot": (_logical_not, negate),
}

DIVISIONS: dict[str, tuple[str, Callable[..., Expr]]] = {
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
    """The element-wise TensorFlow operator `name`."""
    on_tensors, on_host = ARITHMETIC.get(name) or PREDICATES[name]
    expect(len({value.dtype for value in values}) == 1, "the operands must have one dtype")
    dtype = "bool" if name in PREDICATES else values[0].dtype
    folded = on_host and fold(c, on_host, dtype, *values)
    return folded or c.apply(on_tensors, *c.broadcast(*values))


def choose(c: Context, test: str, x: Value, bound: float, chosen: Value, otherwise: Value) -> Value:
    """`chosen` where the comparison `test` of `x` with `bound` holds."""
    return select_v2(c, compute(c, test, x, c.scalar(bound, x.dtype)), chosen, otherwise)


def with_number(c: Context, name: str, x: Value, number: float) -> Value:
    return compute(c, name, x, c.scalar(number, x.dtype))


def reciprocal(c: Context, x: Value) -> Value:
    return divide(c, c.scalar(1, x.dtype), x)


def divide(c: Context, x: Value, y: Value) -> Value:
    if is_float(x.dtype):
        return c.apply(R.divide, *c.broadcast(x, y))
    return divide_rounding(c, "TruncateDiv", x, y)


def divide_rounding(c: Context, name: str, x: Value, y: Value) -> Value:
    function, on_host = DIVISIONS[name]
    if is_float(x.dtype) and name.endswith("Div"):  # the quotient is rounded to its own type first
        rounding = R.floor if name == "FloorDiv" else scalar_function("truncate")
        return c.apply(rounding, divide(c, x, y))
    safe = y.is_constant and bool(np.all(y.elements))
    if safe and (folded := fold(c, on_host, x.dtype, x, y)):
        return folded
    x, y = c.broadcast(x, y)
    if not safe and not is_float(x.dtype):
        divisors = c.broadcast_to(y, c.common_shape(x.shape, y.shape))
        nonzero = c.apply(_not_equal, divisors, c.scalar(0, y.dtype))
        c.require_all(nonzero, "division by zero")
    return c.apply(scalar_function(function), x, y)


def cast(c: Context, x: Value, *, DstT: str, Truncate: bool = False) -> Value:
    if DstT == x.dtype:
        return x
    if Truncate and (x.dtype, DstT) in _TRUNCATING:
        x = c.apply(scalar_function(f"{DstT}_digits"), x)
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


def select_v2(c: Context, condition: Value, x: Value, y: Value) -> Value:
    folded = fold(c, select, x.dtype, condition, x, y)
    return folded or c.apply(R.where, *c.broadcast(condition, x, y))


class Term:
    """A value with Python's operators, for longer formulas. The other operand may be a number or
    a size too, which gets the same dtype."""

    def __init__(self, c: Context, value: Value) -> None:
        self.c, self.value = c, value

    def _lift(self, other: Any) -> Value:
        if isinstance(other, Term):
            return other.value
        if isinstance(other, Value):
            return other
        if is_expr(other):
            return cast(self.c, Value.of_elements(other, "int64"), DstT=self.value.dtype)
        return self.c.scalar(other, self.value.dtype)

    def apply(self, name: str, *others: Any) -> "Term":
        """The element-wise TensorFlow operator of this name."""
        operands = self.value, *map(self._lift, others)
        if name == "RealDiv":
            return Term(self.c, divide(self.c, *operands))
        if name in DIVISIONS:
            return Term(self.c, divide_rounding(self.c, name, *operands))
        return Term(self.c, compute(self.c, name, *operands))

    def cast(self, dtype: str) -> "Term":
        return Term(self.c, cast(self.c, self.value, DstT=dtype))

    def where(self, condition: "Term", otherwise: Any) -> "Term":
        """This term where the condition holds, and `otherwise` elsewhere."""
        return Term(self.c, select_v2(self.c, condition.value, self.value, self._lift(otherwise)))

    def clip(self, low: Any, high: Any) -> "Term":
        return self.apply("Minimum", high).apply("Maximum", low)

    def round(self) -> "Term":
        """The nearest whole number. Halves go away from zero."""
        whole = Term(self.c, self.c.apply(R.trunc, self.value))
        return whole.where((self - whole).apply("Abs") < 0.5, whole + self.apply("Sign"))

    def __add__(self, other: Any) -> "Term":
        return self.apply("AddV2", other)

    def __sub__(self, other: Any) -> "Term":
        return self.apply("Sub", other)

    def __mul__(self, other: Any) -> "Term":
        return self.apply("Mul", other)

    def __truediv__(self, other: Any) -> "Term":
        return self.apply("RealDiv", other)

    def __floordiv__(self, other: Any) -> "Term":
        return self.apply("FloorDiv", other)

    def __mod__(self, other: Any) -> "Term":
        return self.apply("FloorMod", other)

    def __lt__(self, other: Any) -> "Term":
        return self.apply("Less", other)

    def __le__(self, other: Any) -> "Term":
        return self.apply("LessEqual", other)

    def __gt__(self, other: Any) -> "Term":
        return self.apply("Greater", other)

    def __ge__(self, other: Any) -> "Term":
        return self.apply("GreaterEqual", other)

    def __and__(self, other: Any) -> "Term":
        return self.apply("LogicalAnd", other)

    def __or__(self, other: Any) -> "Term":
        return self.apply("LogicalOr", other)

    def __neg__(self) -> "Term":
        return self.apply("Neg")
