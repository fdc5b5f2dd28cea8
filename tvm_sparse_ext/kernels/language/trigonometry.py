"""The inverse and the hyperbolic functions. Those of float32 are arithmetic, so they vectorise."""

import math
from collections.abc import Callable

from tvm import tirx

from ...ir.scalars import Expr, dtype_of, equal, select
from ...ir.targets import on_gpu
from .scalar import FUNCTIONS, c_function, flushed, like, listed, log1p, multiply, polynomial


def _for_float32(function: Callable[..., Expr]) -> Callable[..., Expr]:
    """Lists the function, with that of the C library standing in for float64."""

    def either(*xs: Expr) -> Expr:
        return function(*xs) if dtype_of(xs[0]) == "float32" else c_function(function.__name__, *xs)

    FUNCTIONS[function.__name__] = either
    return function


def _bits(x: Expr) -> Expr:
    return tirx.reinterpret(dtype_of(x).replace("float", "int"), x)


def _with_sign_of(x: Expr, size: Expr) -> Expr:
    sign = _bits(x) & ~tirx.max_value(dtype_of(_bits(x)))
    return tirx.reinterpret(dtype_of(x), _bits(size) | sign)


def _either(condition: Expr, chosen: Expr, otherwise: Expr) -> Expr:
    """`select` by masks. TVM makes branches of those, and LLVM does not undo this many."""
    if on_gpu():  # where TVM cannot take the bits of a constant
        return select(condition, chosen, otherwise)
    mask = -condition.astype(dtype_of(_bits(chosen)))
    return tirx.reinterpret(dtype_of(chosen), _bits(chosen) & mask | _bits(otherwise) & ~mask)


def _angle(rise: Expr, run: Expr) -> Expr:
    """The angle of a point whose coordinates are not negative."""
    is_steep = rise > run
    low, high = _either(is_steep, run, rise), _either(is_steep, rise, run)
    # Turned back by 45 degrees where that brings it below 22.5, so that the series is short.
    is_turned = low > high * like(math.tan(math.pi / 8), low)
    half = like(0.5, low)
    top = _either(is_turned, low * half - high * half, low)
    ratio = top / _either(is_turned, low * half + high * half, high)
    small = ratio * polynomial(-ratio * ratio, [1 / n for n in range(1, 18, 2)])
    angle = small + select(is_turned, like(math.pi / 4, low), like(0, low))
    return tirx.abs(select(is_steep, like(math.pi / 2, low), like(0, low)) - angle)


def _other_side(x: Expr) -> Expr:
    """The root of `1 - x * x`."""
    return tirx.sqrt((like(1, x) - x) * (like(1, x) + x))


@_for_float32
def atan(x: Expr) -> Expr:
    return _with_sign_of(x, _angle(tirx.abs(x), like(1, x)))


@listed
def atan2(y: Expr, x: Expr) -> Expr:
    rise, run = tirx.abs(y), tirx.abs(x)
    angle = (
        _angle(rise, run)
        if dtype_of(x) == "float32"
        else c_function("atan2", flushed(rise), flushed(run))
    )
    # Two infinities are on the diagonal too, and in TensorFlow so are denormals.
    diagonal = select(equal(_bits(rise) | _bits(run), 0), like(0, x), like(math.pi / 4, x))
    angle = _either(equal(rise, run), diagonal, angle)
    return _with_sign_of(y, tirx.abs(select(_bits(x) < 0, like(math.pi, x), like(0, x)) - angle))


@_for_float32
def asin(x: Expr) -> Expr:
    return _with_sign_of(x, _angle(tirx.abs(x), _other_side(x)))


@_for_float32
def acos(x: Expr) -> Expr:
    angle = _angle(_other_side(x), tirx.abs(x))
    return select(x < like(0, x), like(math.pi, x) - angle, angle)


def _half_exp(size: Expr) -> Expr:
    """Half of the exponential. It is in two factors, to stay finite where the whole is not."""
    root = tirx.exp(size * like(0.5, size))
    return multiply(root, like(0.5, size)) * root


@_for_float32
def cosh(x: Expr) -> Expr:
    half = _half_exp(tirx.abs(x))
    return half + like(0.25, x) / half


@_for_float32
def sinh(x: Expr) -> Expr:
    half = _half_exp(tirx.abs(x))
    near = x * polynomial(x * x, [1 / math.factorial(n) for n in range(1, 10, 2)])
    return select(tirx.abs(x) < like(1, x), near, _with_sign_of(x, half - like(0.25, x) / half))


def _log_beside(size: Expr, excess: Expr) -> Expr:
    """`log(1 + excess)`, which for a large size is `log(2 * size)`."""
    is_large = size > like(1e9, size)
    logarithm = log1p(select(is_large, size, excess))
    return logarithm + select(is_large, like(math.log(2), size), like(0, size))


@_for_float32
def asinh(x: Expr) -> Expr:
    size, one = tirx.abs(x), like(1, x)
    return _with_sign_of(x, _log_beside(size, size + x * x / (one + tirx.sqrt(x * x + one))))


@_for_float32
def acosh(x: Expr) -> Expr:
    over = x - like(1, x)
    return _log_beside(x, over + tirx.sqrt(over) * tirx.sqrt(x + like(1, x)))


@_for_float32
def atanh(x: Expr) -> Expr:
    size = tirx.abs(x)
    return _with_sign_of(x, like(0.5, x) * log1p(like(2, x) * size / (like(1, x) - size)))
