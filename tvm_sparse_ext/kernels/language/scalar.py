"""Functions of scalars whose edge cases differ between TensorFlow and stock TVM."""

import functools
import math
from collections.abc import Callable, Sequence

import tvm
from tvm import tirx

from ...ir.scalars import (
    Expr,
    all_of,
    any_of,
    const,
    dtype_of,
    equal,
    is_float,
    negate,
    select,
    static,
)
from ...ir.targets import on_gpu
from ...ir.workarounds import rounded_product, same_bits, wrapping

FUNCTIONS: dict[str, Callable[..., Expr]] = {}


def listed(function: Callable[..., Expr]) -> Callable[..., Expr]:
    """Adds a function to `FUNCTIONS`, under its own name."""
    FUNCTIONS[function.__name__] = function
    return function


def result_dtype(function: str, dtype: str) -> str:
    return "bool" if function == "not_equal" or function.startswith("is_") else dtype


def like(value: float, model: Expr) -> Expr:
    """A constant with the dtype of `model`."""
    return const(value, dtype_of(model))


def working_dtype(dtype: str) -> str:
    """The type that arithmetic on `dtype` is done in."""
    return "float32" if is_float(dtype) and tvm.DataType(dtype).bits < 32 else dtype


def widen(value: Expr) -> Expr:
    return value.astype(working_dtype(dtype_of(value)))


def is_nan(x: Expr) -> Expr:
    if not is_float(dtype_of(x)):
        return const(False, "bool")
    if on_gpu():
        return tirx.isnan(widen(x))
    # By its bits, since TVM takes apart a vector for `isnan`.
    bits = tvm.DataType(working_dtype(dtype_of(x))).bits
    magnitude = tirx.reinterpret(f"int{bits}", tirx.abs(widen(x)))
    return magnitude > like(0x7F8 << 20 if bits == 32 else 0x7FF << 52, magnitude)


def _wrapping(function: Callable[..., Expr], *operands: Expr) -> Expr:
    """Integer arithmetic as in TensorFlow. TVM and LLVM assume that theirs never overflows."""
    dtype = dtype_of(operands[0])
    unsigned = dtype if dtype.startswith("u") else f"u{dtype}"
    result = function(*(same_bits(x, unsigned) for x in operands))
    return same_bits(result if on_gpu() else wrapping(result, unsigned), dtype)


@listed
def add(x: Expr, y: Expr) -> Expr:
    return x + y if is_float(dtype_of(x)) else _wrapping(tirx.Add, x, y)


@listed
def multiply(x: Expr, y: Expr) -> Expr:
    """A product that is rounded before anything is added to it, so that `a*a - a*a` is 0."""
    return rounded_product(x, y) if is_float(dtype_of(x)) else _wrapping(tirx.Mul, x, y)


def flushed(x: Expr) -> Expr:
    """`x`, or zero for a denormal. Arithmetic sees to that; choices and the C library do not."""
    return multiply(x, like(1, x)) if is_float(dtype_of(x)) else x


@listed
def negative(x: Expr) -> Expr:
    return -x if is_float(dtype_of(x)) else add(~x, like(1, x))


@listed
def subtract(x: Expr, y: Expr) -> Expr:
    return x - y if is_float(dtype_of(x)) else ~add(~x, y)


@listed
def absolute(x: Expr) -> Expr:
    return tirx.abs(x) if is_float(dtype_of(x)) else select(x < like(0, x), negative(x), x)


@listed
def not_equal(x: Expr, y: Expr) -> Expr:
    """Whether two values differ. TVM's own is false for NaN, and does not compile for bool."""
    if dtype_of(x) == "bool":
        return x ^ y
    return any_of(is_nan(x), is_nan(y), negate(equal(widen(x), widen(y))))


def nan_maximum(x: Expr, y: Expr) -> Expr:
    return select(any_of(x > y, is_nan(x)), x, y)


def nan_minimum(x: Expr, y: Expr) -> Expr:
    return select(any_of(x < y, is_nan(x)), x, y)


@listed
def relu(x: Expr) -> Expr:
    return select(x <= like(0, x), like(0, x), x)


@listed
def relu6(x: Expr) -> Expr:
    return select(x > like(6, x), like(6, x), relu(x))


@listed
def divide_no_nan(x: Expr, y: Expr) -> Expr:
    return select(equal(y, like(0, y)), like(0, x), x / y)


def c_function(name: str, *operands: Expr) -> Expr:
    """A function of the C library, which CUDA has too."""
    dtype = dtype_of(operands[0])
    suffix = "f" if dtype == "float32" else ""
    return tirx.call_pure_extern(dtype, name + suffix, *operands)


def _divide(x: Expr, y: Expr) -> tuple[Expr, Expr]:
    """The truncated quotient and remainder of integers, without the traps of 0 and MIN / -1."""
    zero, one, dtype = like(0, x), like(1, x), dtype_of(y)
    if static(y) is None:
        # Under `select(y != 0, ...)` TVM would drop the guard below, although both sides run.
        y = tirx.reinterpret(dtype, y.astype(dtype[1:] if dtype[0] == "u" else f"u{dtype}"))
    negates = const(False, "bool") if dtype_of(x).startswith("u") else equal(y, like(-1, y))
    safe = select(any_of(equal(y, zero), negates), one, y)
    return select(negates, negative(x), tirx.truncdiv(x, safe)), tirx.truncmod(x, safe)


def _rounded_up(remainder: Expr, y: Expr) -> Expr:
    """Whether truncating a quotient has rounded it up, given the remainder and the divisor."""
    zero = like(0, y)
    return all_of(negate(equal(remainder, zero)), not_equal(remainder < zero, y < zero))


@listed
def truncate_divide(x: Expr, y: Expr) -> Expr:
    return tirx.trunc(x / y) if is_float(dtype_of(x)) else _divide(x, y)[0]


@listed
def floor_divide(x: Expr, y: Expr) -> Expr:
    if is_float(dtype_of(x)):
        return tirx.floor(x / y)
    quotient, remainder = _divide(x, y)
    return quotient - _rounded_up(remainder, y).astype(dtype_of(x))


@listed
def floor_mod(x: Expr, y: Expr) -> Expr:
    remainder = c_function("fmod", x, y) if is_float(dtype_of(x)) else _divide(x, y)[1]
    return select(_rounded_up(remainder, y), remainder + y, remainder)


@listed
def truncate_mod(x: Expr, y: Expr) -> Expr:
    return c_function("fmod", x, y) if is_float(dtype_of(x)) else _divide(x, y)[1]


@listed
def multiply_no_nan(x: Expr, y: Expr) -> Expr:
    return select(equal(y, like(0, y)), like(0, x), multiply(x, y))


@listed
def sign(x: Expr) -> Expr:
    zero = like(0, x)
    rest = select(is_nan(x), x, zero)
    return select(x > zero, like(1, x), select(x < zero, zero - like(1, x), rest))


@listed
def is_finite(x: Expr) -> Expr:
    return tirx.abs(x) <= tirx.max_value(dtype_of(x))


@listed
def is_infinite(x: Expr) -> Expr:
    return equal(tirx.abs(x), like(math.inf, x))


@listed
def expm1(x: Expr) -> Expr:
    if dtype_of(x) != "float32":
        return c_function("expm1", x)
    near = x * polynomial(x, [1 / math.factorial(n) for n in range(1, 9)])
    return select(tirx.abs(x) < like(0.5, x), near, tirx.exp(x) - like(1, x))


@listed
def elu(x: Expr) -> Expr:
    return select(x < like(0, x), expm1(x), x)


@listed
def softplus(x: Expr) -> Expr:
    return relu(x) + log1p(tirx.exp(-tirx.abs(x)))


@listed
def log1p(x: Expr) -> Expr:
    if dtype_of(x) != "float32":
        return c_function("log1p", x)
    near = x * polynomial(-x, [1 / n for n in range(1, 11)])
    return select(tirx.abs(x) < like(0.2, x), near, tirx.log(x + like(1, x)))


# A least-squares fit of log(erfc(z) / t) + z^2 in t = 1 / (1 + z / 2), for z up to 12.
_ERFC = [-1.2655039, 0.9998818, 0.37487161, 0.096074365, -0.19533594]
_ERFC += [0.32020333, -1.2175766, 1.5763469, -0.87095457, 0.18199331]


@listed
def erfc(x: Expr) -> Expr:
    if dtype_of(x) != "float32":
        return c_function("erfc", x)
    t = like(1, x) / (like(1, x) + tirx.abs(x) * like(0.5, x))
    tail = t * tirx.exp(polynomial(t, _ERFC) - x * x)
    return select(x < like(0, x), like(2, x) - tail, tail)


@listed
def erf(x: Expr) -> Expr:
    if dtype_of(x) != "float32":
        return c_function("erf", x)
    series = [2 / math.sqrt(math.pi) / math.factorial(n) / (2 * n + 1) for n in range(9)]
    return select(tirx.abs(x) < like(0.8, x), x * polynomial(-x * x, series), like(1, x) - erfc(x))


@listed
def tanh(x: Expr) -> Expr:
    # TVM's own loses digits to cancellation. That of float32 has a vector form.
    return tirx.tanh(x) if dtype_of(x) == "float32" else c_function("tanh", x)


@listed
def log(x: Expr) -> Expr:
    return tirx.log(flushed(x))


def _shift_count(x: Expr, count: Expr) -> Expr:
    return tirx.min(tirx.max(count, like(0, x)), like(tvm.DataType(dtype_of(x)).bits - 1, x))


@listed
def left_shift(x: Expr, count: Expr) -> Expr:
    return x << _shift_count(x, count)


@listed
def right_shift(x: Expr, count: Expr) -> Expr:
    return x >> _shift_count(x, count)


@listed
def power(x: Expr, y: Expr) -> Expr:
    # Stock builds compile CUDA with fast math, whose float32 power is NaN for a negative base.
    working = "float64" if on_gpu() else dtype_of(x)
    return c_function("pow", flushed(x).astype(working), flushed(y).astype(working))


@listed
def clip(x: Expr, low: Expr, high: Expr) -> Expr:
    """`x`, kept between two bounds. A bound that is NaN does not apply."""
    capped = select(high < x, high, x)
    return flushed(select(capped < low, low, capped))


def _with_digits(digits: int, x: Expr) -> Expr:
    """`x` with only so many bits of its fraction kept, as a truncating cast first makes it."""
    dtype = dtype_of(x)
    integer, own = ("int32", 23) if dtype == "float32" else ("int64", 52)
    kept = tirx.reinterpret(integer, x) & const(-1 << own - digits, integer)
    return select(is_nan(x), x, tirx.reinterpret(dtype, kept))


FUNCTIONS.update(
    bfloat16_digits=functools.partial(_with_digits, 7),
    float16_digits=functools.partial(_with_digits, 10),
    float32_digits=functools.partial(_with_digits, 23),
    exp=tirx.exp,
    is_nan=is_nan,
    maximum=lambda x, y: flushed(nan_maximum(x, y)),
    minimum=lambda x, y: flushed(nan_minimum(x, y)),
    round=tirx.nearbyint,
    rsqrt=tirx.rsqrt,
    sigmoid=tirx.sigmoid,
    tan=functools.partial(c_function, "tan"),
    truncate=tirx.trunc,
)


def polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    """The value of a polynomial whose constant term comes first."""
    result = like(coefficients[-1], x)
    for coefficient in reversed(coefficients[:-1]):
        result = result * x + like(coefficient, x)
    return result
