"""Arithmetic sequences."""

import numpy as np

from ... import op
from ...ir.scalars import is_float
from ..context import Context
from ..values import Value
from .arithmetic import cast, compute, divide, with_number


def range_lengths(c: Context, start: Value, limit: Value, delta: Value) -> Value:
    """The length of a range, as int64. One that points away from its limit is empty."""
    c.require_all(with_number(c, "NotEqual", delta, 0), "the step must not be zero")
    if is_float(start.dtype):
        steps = compute(c, "Ceil", divide(c, compute(c, "Sub", limit, start), delta))
        c.require_all(with_number(c, "Less", steps, 2**31), "the range is too long")
        return cast(c, with_number(c, "Maximum", steps, 0), DstT="int64")
    start, limit, delta = (cast(c, x, DstT="int64") for x in (start, limit, delta))
    rounded_up = c.apply(
        op.elementwise,
        *c.broadcast(compute(c, "Sub", start, limit), delta),
        function="floor_divide",
    )
    return with_number(c, "Maximum", compute(c, "Neg", rounded_up), 0)


def arithmetic(c: Context, start: Value, delta: Value, steps: Value) -> Value:
    """The numbers `start + steps * delta`."""
    steps = cast(c, steps, DstT=start.dtype)
    if not (delta.is_constant and np.all(delta.elements == 1)):
        steps = compute(c, "Mul", steps, delta)
    if start.is_constant and not np.any(start.elements):
        return steps
    return compute(c, "AddV2", start, steps)
