"""Reductions and matrix products of values."""

import functools
import operator
from collections.abc import Callable, Sequence

import numpy as np
from tvm import relax, tirx

from ... import op
from ...ir.scalars import Dim, as_expr, maximum, minimum, product, static
from ...op.operands import best_known, expect
from ..context import Context
from ..values import Value, object_array
from .arithmetic import cast, compute, reciprocal
from .shapes import permute

_ON_HOST: dict[str, Callable[..., Dim]] = {
    "sum": operator.add,
    "prod": operator.mul,
    "max": maximum,
    "min": minimum,
    "all": tirx.all,
    "any": tirx.any,
}


def reduce(c: Context, x: Value, combiner: str, axes: Sequence[int], keep: bool = False) -> Value:
    kept = [size for axis, size in enumerate(x.shape) if axis not in axes]
    count = static(c.simplify(product(x.shape[axis] for axis in axes)))
    if combiner in _ON_HOST and x.fits_on_host and count and c.on_host(x):
        rows = np.moveaxis(c.numbers(x), axes, range(len(axes))).reshape(count, -1).T.tolist()
        totals = [functools.reduce(_ON_HOST[combiner], map(as_expr, row)) for row in rows]
        result = Value.of_elements(
            object_array(list(map(c.simplify, totals))).reshape(kept), x.dtype
        )
    elif count == 1:
        result = c.reshape(x, kept)
    else:
        result = c.apply(op.reduce, x, combiner=combiner, axes=axes)
    if keep:
        return c.reshape(result, [1 if axis in axes else size for axis, size in enumerate(x.shape)])
    return result


def _exponentials(c: Context, x: Value) -> tuple[Value, Value, Value]:
    """The logits less the largest of their row, their exponentials, and each row's sum of those."""
    expect(x.rank > 0, "the logits must not be a scalar")
    # It does not matter whether the largest is NaN, since the sum of that row is anyway.
    shifted = compute(c, "Sub", x, reduce(c, x, "latest_max", [x.rank - 1], keep=True))
    powers = compute(c, "Exp", shifted)
    return shifted, powers, reduce(c, powers, "sum", [x.rank - 1], keep=True)


def softmax(c: Context, x: Value) -> Value:
    _, powers, total = _exponentials(c, x)
    return compute(c, "Mul", powers, reciprocal(c, total))


def log_softmax(c: Context, x: Value) -> Value:
    shifted, _, total = _exponentials(c, x)
    return compute(c, "Sub", shifted, compute(c, "Log", total))


def matrix_product(c: Context, x: Value, y: Value, flip_x: bool, flip_y: bool) -> Value:
    expect(x.rank >= 2 and y.rank >= 2, "the operands must have rank 2 or more")
    expect(x.dtype == y.dtype, "the operands must have one dtype")
    if x.dtype in ("float16", "bfloat16"):  # the sums are float32, as in TensorFlow
        wide = matrix_product(
            c, cast(c, x, DstT="float32"), cast(c, y, DstT="float32"), flip_x, flip_y
        )
        return cast(c, wide, DstT=x.dtype)
    x, y = (
        permute(c, m, [*range(m.rank - 2), m.rank - 1, m.rank - 2]) if flip else m
        for m, flip in ((x, flip_x), (y, flip_y))
    )
    depth = best_known(x.shape[-1], y.shape[-2])
    x = c.with_shape(x, [*x.shape[:-1], depth], "the left operand")
    y = c.with_shape(y, [*y.shape[:-2], depth, y.shape[-1]], "the right operand")
    batch = c.common_shape(x.shape[:-2], y.shape[:-2])
    x, y = (c.stretch(m, [*batch, *m.shape[-2:]]) for m in (x, y))
    zero, shape = c.scalar(0, x.dtype), [*batch, x.shape[-2], y.shape[-1]]
    if static(depth) == 0:
        return c.broadcast_to(zero, shape)
    result = c.apply(op.matmul, x, y)
    if static(depth) is None:  # TVM's leaves its result uninitialised at a depth of zero
        return c.apply(relax.op.where, Value.of_elements(depth > 0, "bool"), result, zero)
    return result
