"""Functions of float32 in arithmetic alone, so that loops over them vectorise."""

import math
from collections.abc import Callable

from tvm import tirx

from ..tir_utils import (
    Expr,
    all_of,
    equal,
    select,
)
from .scalar import is_finite, is_nan, like, maximum, minimum, polynomial

_LN2_HIGH, _LN2_LOW = 0.693359375, -2.12194440e-4  # a multiple of the first is exact in float32


def exp(x: Expr) -> Expr:
    """Within 2 ulp."""
    bounded = minimum(maximum(x, like(-104, x)), like(89, x))
    power = tirx.floor(select(is_nan(x), like(0, x), bounded) * math.log2(math.e) + 0.5)
    rest = bounded - power * _LN2_HIGH - power * _LN2_LOW
    series = polynomial(rest, [1 / math.factorial(n) for n in range(8)])
    # In two factors, since 2^power alone overflows or underflows before the result does.
    whole = power.astype("int32")
    for part in (whole >> 1, whole - (whole >> 1)):
        series = series * tirx.reinterpret("float32", (part + 127) << 23)
    return series


def log(x: Expr) -> Expr:
    is_tiny = x < like(2.0**-126, x)
    # Less the bits of the root of a half, so that the fraction lies on both sides of 1.
    bits = tirx.reinterpret("int32", select(is_tiny, x * like(2.0**24, x), x)) & 0x7FFFFFFF
    whole = (bits - 0x3F3504F3) >> 23
    fraction = tirx.reinterpret("float32", ((bits - 0x3F3504F3) & 0x7FFFFF) + 0x3F3504F3)
    power = whole.astype("float32") - select(is_tiny, like(24, x), like(0, x))
    ratio = (fraction - like(1, x)) / (fraction + like(1, x))
    series = ratio * polynomial(ratio * ratio, [2 / n for n in range(1, 11, 2)])
    ordinary = series + power * _LN2_LOW + power * _LN2_HIGH
    special = select(equal(x, like(0, x)), like(-math.inf, x), tirx.sqrt(x))  # NaN or infinity
    return select(all_of(x > like(0, x), is_finite(x)), ordinary, special)


def sigmoid(x: Expr) -> Expr:
    return like(1, x) / (like(1, x) + exp(-x))


def tanh(x: Expr) -> Expr:
    size = tirx.abs(x)
    far = like(1, x) - like(2, x) / (exp(size + size) + like(1, x))
    # Near zero that difference cancels.
    near = x * polynomial(x * x, [1, -1 / 3, 2 / 15, -17 / 315, 62 / 2835, -1382 / 155925])
    return select(size < like(0.35, x), near, select(x < like(0, x), -far, far))


VECTOR_FORMS: dict[str, Callable[[Expr], Expr]] = {
    "exp": exp,
    "log": log,
    "sigmoid": sigmoid,
    "tanh": tanh,
}
"""For float32. TVM's own go one element at a time on a CPU, and are approximate on a GPU."""
