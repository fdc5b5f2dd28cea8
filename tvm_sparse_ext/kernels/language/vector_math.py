"""Functions of float32 in arithmetic alone, so that loops over them vectorise."""

import math
from collections.abc import Callable

from tvm import tirx

from ...ir.scalars import Expr, all_of, equal, select
from ...ir.targets import is_wasm
from .scalar import is_finite, is_nan, like, polynomial

Keep = Callable[[Expr], Expr]
"""Computes a value that is used several times, and gives what stands for it."""

_LN2_HIGH, _LN2_LOW = 0.693359375, -2.12194440e-4  # a multiple of the first is exact in float32
_ROUNDER = 1.5 * 2**23 + 127  # a sum with this is whole, and ends in the bits of 127 plus the rest
# Minimax fits: of exp(r) for |r| up to half of log(2), and of tanh(x) / x in x^2 for |x| up to 9.
_EXP = [1, 1, 0.499999934, 0.166665203, 0.0416683918, 0.00836875607, 0.00138145176]
_TANH_TOP = [1, 0.133839803, 0.00349899616, 2.06612641e-05, 1.34198244e-08]
_TANH_BOTTOM = [1, 0.467173018, 0.0258902067, 0.000329103852, 7.80473031e-07]


def _in_place(value: Expr) -> Expr:
    return value


def _within(x: Expr, low: float, high: float, keep: Keep) -> Expr:
    """`x`, kept between two bounds. NaN stays NaN, and each choice is one instruction."""
    capped = keep(select(like(high, x) < x, like(high, x), x))
    return keep(select(capped < like(low, x), like(low, x), capped))


def _split_exp(x: Expr, highest: float, keep: Keep) -> tuple[Expr, Expr]:
    """The exponential as a number near 1, and a power of two that has had the rounder added."""
    bounded = _within(x, -88, highest, keep)
    rounded = keep(bounded * math.log2(math.e) + like(_ROUNDER, x))
    power = tirx.abs(rounded) - like(_ROUNDER, x)  # or else TVM would cancel the rounder
    return polynomial(keep(bounded - power * _LN2_HIGH - power * _LN2_LOW), _EXP), rounded


def _two_to(rounded: Expr) -> Expr:
    """Two to a power from `_split_exp`, of 127 at most. A power of -127 gives zero."""
    return tirx.reinterpret("float32", tirx.reinterpret("int32", rounded) << 23)


def exp(x: Expr, keep: Keep = _in_place) -> Expr:
    """The exponential, within 2 ulp, and zero where it would be denormal."""
    series, rounded = _split_exp(x, 89, keep)
    # 2^128 alone overflows before the result does, so that is 2^127 times 2.
    capped = tirx.min(rounded, like(_ROUNDER + 127, x))
    return series * _two_to(capped) * (tirx.abs(rounded) - capped + like(1, x))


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
    series, rounded = _split_exp(keep(-x), 88, keep)  # beyond which the result is denormal
    result = like(1, x) / (series * _two_to(rounded) + like(1, x))
    # Other targets flush that to zero themselves.
    return select(x < like(-87.5, x), like(0, x), result) if is_wasm() else result


def tanh(x: Expr, keep: Keep = _in_place) -> Expr:
    bounded = _within(x, -10, 10, keep)  # where the fit is safely past 1, so the result is just 1
    square = keep(bounded * bounded)
    ratio = bounded * polynomial(square, _TANH_TOP) / polynomial(square, _TANH_BOTTOM)
    return _within(keep(ratio), -1, 1, keep)


def to_bfloat16(x: Expr) -> Expr:
    """A float32 rounded to bfloat16, and still a float32. TVM computes bfloat16 as float32, and
    rounds only to store."""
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
