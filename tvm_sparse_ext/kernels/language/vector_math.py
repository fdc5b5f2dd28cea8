"""Functions of float32 in arithmetic alone, so that loops over them vectorise."""

import math
from collections.abc import Callable

from tvm import tirx

from ...ir.scalars import Expr, all_of, equal, select
from .scalar import is_finite, is_nan, like, polynomial

Keep = Callable[[Expr], Expr]
"""Computes a value that is used several times, and gives what stands for it."""

_LN2_HIGH, _LN2_LOW = 0.693359375, -2.12194440e-4  # a multiple of the first is exact in float32
_ROUNDER = 1.5 * 2**23 + 254  # a sum with this is whole, and ends in the bits of 254 plus the rest


def _in_place(value: Expr) -> Expr:
    return value


def exp(x: Expr, keep: Keep = _in_place) -> Expr:
    """Within 2 ulp."""
    low, high = like(-104, x), like(89, x)
    bounded = keep(select(x < low, low, select(x > high, high, x)))
    rounded = keep(bounded * math.log2(math.e) + like(_ROUNDER, x))
    exponents = tirx.reinterpret("int32", rounded) & 0x1FF
    power = (exponents - 254).astype("float32")  # TVM would cancel a subtraction of the rounder
    rest = keep(bounded - power * _LN2_HIGH - power * _LN2_LOW)
    series = polynomial(rest, [1 / math.factorial(n) for n in range(8)])
    # In two factors, since 2^power alone overflows or underflows before the result does.
    for exponent in (exponents >> 1, exponents - (exponents >> 1)):
        series = series * tirx.reinterpret("float32", exponent << 23)
    return series


def log(x: Expr, keep: Keep = _in_place) -> Expr:
    is_tiny = x < like(2.0**-126, x)
    # Less the bits of the root of a half, so that the fraction lies on both sides of 1.
    bits = tirx.reinterpret("int32", select(is_tiny, x * like(2.0**24, x), x)) & 0x7FFFFFFF
    bits = keep(bits - 0x3F3504F3)
    fraction = tirx.reinterpret("float32", (bits & 0x7FFFFF) + 0x3F3504F3)
    power = (bits >> 23).astype("float32") - select(is_tiny, like(24, x), like(0, x))
    ratio = keep((fraction - like(1, x)) / (fraction + like(1, x)))
    series = ratio * polynomial(ratio * ratio, [2 / n for n in range(1, 11, 2)])
    ordinary = series + power * _LN2_LOW + power * _LN2_HIGH
    special = select(equal(x, like(0, x)), like(-math.inf, x), tirx.sqrt(x))  # NaN or infinity
    return select(all_of(x > like(0, x), is_finite(x)), ordinary, special)


def sigmoid(x: Expr, keep: Keep = _in_place) -> Expr:
    return like(1, x) / (like(1, x) + exp(-x, keep))


def tanh(x: Expr, keep: Keep = _in_place) -> Expr:
    size = tirx.abs(x)
    far = keep(like(1, x) - like(2, x) / (exp(size * like(2, x), keep) + like(1, x)))
    # Near zero that difference cancels.
    near = x * polynomial(x * x, [1, -1 / 3, 2 / 15, -17 / 315, 62 / 2835, -1382 / 155925])
    return select(size < like(0.35, x), near, select(x < like(0, x), -far, far))


def to_bfloat16(x: Expr) -> Expr:
    """Rounded, and still a float32. TVM computes bfloat16 as that, and rounds only to store."""
    bits = tirx.reinterpret("uint32", x)
    rounded = (bits + like(0x7FFF, bits) + (bits >> 16 & like(1, bits))) & like(0xFFFF0000, bits)
    return select(is_nan(x), x, tirx.reinterpret("float32", rounded))


VECTOR_FORMS: dict[str, Callable[..., Expr]] = {
    "exp": exp,
    "log": log,
    "sigmoid": sigmoid,
    "tanh": tanh,
}
"""Functions of float32 as arithmetic. TVM's are scalar on a CPU, and approximate on a GPU."""
