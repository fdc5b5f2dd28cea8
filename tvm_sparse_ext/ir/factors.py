"""Sizes as products of a number and symbols, such as `batch * 20`."""

from collections import Counter
from typing import NamedTuple

import tvm
from tvm import tirx

from .scalars import Dim, Expr, product, same, simplify, static


class Factors(NamedTuple):
    number: int
    symbols: Counter[Expr]


def factors_of(size: Dim) -> Factors | None:
    """The factors of a size, or None if it is no such product."""
    if (number := static(size)) is not None:
        return Factors(number, Counter())
    if tvm.ir.is_prim_var(size):
        return Factors(1, Counter([size]))
    if isinstance(size, tirx.Mul):
        left, right = factors_of(size.a), factors_of(size.b)
        if left is not None and right is not None:
            return Factors(left.number * right.number, left.symbols + right.symbols)
    return None


def quotient(size: Dim, divisor: Dim) -> Dim | None:
    """What `divisor` must be multiplied by to give `size` for every input, if there is such."""
    whole, part = factors_of(size), factors_of(divisor)
    if whole is None or part is None:
        if static(divisor) == 1:
            return size
        return 1 if same(size, divisor) else None
    if not whole.number:
        return 0
    if part.number <= 0 or whole.number % part.number or part.symbols - whole.symbols:
        return None
    return simplify(
        product([*(whole.symbols - part.symbols).elements(), whole.number // part.number])
    )
