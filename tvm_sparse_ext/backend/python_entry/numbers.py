"""Converts numbers in two steps: to a wide type, int64 or float64, and from that to an input's.

Both steps say whether they were exact. They may say no in doubtful cases, which Python then judges.
"""

from collections.abc import Callable

import numpy as np
from tvm import tirx

from ...ir.scalars import Expr, all_of, any_of, as_expr, const, dtype_of, equal, is_float
from ...runtime.native.abi import TYPES
from ..code import Code, Routine

NUMBERS = TYPES[: TYPES.index("bfloat16")]
"""The types that NumPy itself has."""

INT64, FLOAT64 = TYPES.index("int64"), TYPES.index("float64")


def wide_type(type: Expr) -> Expr:
    floats = [equal(type, number) for number, dtype in enumerate(TYPES) if is_float(dtype)]
    return tirx.Select(any_of(*floats), const(FLOAT64), const(INT64))


def _stored(dtype: str) -> str:
    return "uint8" if dtype == "bool" else dtype


def widened(c: Code, value: Expr, wide: str) -> tuple[Expr, Expr]:
    """The value as int64 or float64, and whether that is exact."""
    dtype = dtype_of(value)
    if is_float(dtype):
        value = c.let(value.astype("float64" if dtype == "float64" else "float32"))
        if wide == "float64":
            return value.astype(wide), as_expr(True)
        # A larger float stands for several integers.
        most = const(2.0 ** (np.finfo(dtype).nmant + 1), dtype_of(value))
        is_small = c.let(all_of(value < most, value > -most))
        whole = c.let(tirx.Select(is_small, value, const(0, dtype_of(value))).astype(wide))
        return whole, all_of(is_small, equal(whole.astype(dtype_of(value)), value))
    whole = c.let(value.astype("int64"))
    exact = whole >= 0 if dtype == "uint64" else as_expr(True)
    if wide == "float64" and dtype.endswith("64"):
        exact = all_of(exact, whole < const(2**53), whole > const(-(2**53)))
    return whole.astype(wide), exact


def _narrowed(c: Code, value: Expr, dtype: str) -> tuple[Expr, Expr]:
    narrow = c.let(value.astype(_stored(dtype)))
    if is_float(dtype):
        size, most = c.let(tirx.abs(value)), const(float(np.finfo(dtype).max), "float64")
        return narrow, ~all_of(size > most, size <= const(np.finfo("float64").max, "float64"))
    if dtype == "bool":
        return narrow, equal(value >> 1, 0)
    if dtype == "uint64":
        return narrow, value >= 0
    return narrow, equal(narrow.astype("int64"), value)


def _in_vectors(
    c: Code, source: Expr, target: Expr, count: Expr, types: tuple[str, str], convert: Callable
) -> None:
    """Converts aligned neighbours, and ends the routine with whether that was exact."""
    old, new = (
        c.view(address.astype("uint64"), [count], _stored(dtype))
        for address, dtype in zip((source, target), types, strict=True)
    )
    lost = c.cell(const(0, "int32"))
    with c.loop(0, count) as i:
        value, exact = convert(c, c.let(old[i]), types[1])
        c.store(new, i, value)
        lost.set(lost.peek() | (~exact).astype("int32"))
    c.give(equal(lost.get(), 0))


@Routine
def widen(
    c: Code,
    type: Expr,
    source: Expr,
    step: Expr,
    wide: Expr,
    target: Expr,
    stride: Expr,
    count: Expr,
) -> None:
    """Converts `count` numbers to the `wide` type. It reads every `step` bytes and writes every
    `stride`."""
    for dtype in NUMBERS:
        size = np.dtype(dtype).itemsize
        for to in ("int64", "float64"):
            with c.if_(all_of(equal(type, TYPES.index(dtype)), equal(wide, TYPES.index(to)))):
                is_plain = all_of(
                    equal(step, size), equal(stride, 8), equal(source & (size - 1), 0)
                )
                if dtype != "float16" and is_float(dtype) == is_float(to):  # the common pairs
                    with c.if_(is_plain):
                        _in_vectors(c, source, target, count, (dtype, to), widened)
                all_exact = c.cell(True)
                with c.loop(0, count) as i:
                    value, exact = widened(c, c.read(source + i * step, _stored(dtype)), to)
                    c.write(target + i * stride, value, to)
                    all_exact.set(all_of(all_exact.peek(), exact))
                c.give(all_exact.get())


@Routine
def narrow(c: Code, source: Expr, type: Expr, target: Expr, count: Expr) -> None:
    for dtype in NUMBERS:
        if dtype not in ("int64", "float64", "float16"):
            with c.if_(equal(type, TYPES.index(dtype))):
                wide = "float64" if is_float(dtype) else "int64"
                _in_vectors(c, source, target, count, (wide, dtype), _narrowed)
