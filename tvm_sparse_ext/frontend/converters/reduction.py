"""Reductions along axes, and softmax."""

import functools
import operator
from collections.abc import Callable, Sequence

import numpy as np
from tvm import tirx

from ... import op
from ...ir.scalars import Dim, as_expr, maximum, minimum, product, static
from ...op.operands import expect
from ..context import Context
from ..registry import converter
from ..values import Value, object_array
from .elementwise import cast, compute, reciprocal, with_number

_ON_HOST: dict[str, Callable[..., Dim]] = {
    "sum": operator.add,
    "prod": operator.mul,
    "max": maximum,
    "min": minimum,
    "all": tirx.all,
    "any": tirx.any,
}


@converter("Sum", "Mean", "Prod", "Max", "Min", "All", "Any", folds=True)
def reduction(c: Context, x: Value, axes: Value, *, keep_dims: bool = False) -> Value:
    along = [c.axis(axis, x.rank) for axis in c.integers(axes, "axes")]
    expect(len(set(along)) == len(along), f"the axes {along} repeat")
    return reduce(c, x, c.op.lower(), along, keep_dims)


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
    shifted = compute(c, "Sub", x, reduce(c, x, "max", [x.rank - 1], keep=True))
    powers = compute(c, "Exp", shifted)
    return shifted, powers, reduce(c, powers, "sum", [x.rank - 1], keep=True)


@converter("Softmax")
def softmax(c: Context, x: Value) -> Value:
    _, powers, total = _exponentials(c, x)
    return compute(c, "Mul", powers, reciprocal(c, total))


@converter("LogSoftmax")
def log_softmax(c: Context, x: Value) -> Value:
    shifted, _, total = _exponentials(c, x)
    return compute(c, "Sub", shifted, compute(c, "Log", total))


@converter(
    *("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3"),
    ignores=["exponential_avg_factor"],  # it acts on the later outputs, which are refused
)
def batch_norm(
    c: Context, x: Value, *vectors: Value, epsilon: float, data_format: str, is_training: bool
) -> Value:
    """Gives only the first output. Keras normalises layers with the training form."""
    channel = 1 if data_format.startswith("NC") else x.rank - 1
    others = [axis for axis in range(x.rank) if axis != channel]
    used = (
        c.with_shape(v, [x.shape[channel]], "each vector")
        for v in vectors[: 2 if is_training else 4]
    )
    scale, offset, *moments = (
        c.reshape(v, [x.shape[channel], *[1] * (x.rank - 1 - channel)]) for v in used
    )
    wide = cast(c, x, DstT=scale.dtype)
    centred = compute(
        c, "Sub", wide, moments[0] if moments else reduce(c, wide, "mean", others, keep=True)
    )
    variance = (
        moments[1]
        if moments
        else reduce(c, compute(c, "Square", centred), "mean", others, keep=True)
    )
    factor = compute(
        c, "Mul", compute(c, "Rsqrt", with_number(c, "AddV2", variance, epsilon)), scale
    )
    return cast(c, compute(c, "AddV2", compute(c, "Mul", centred, factor), offset), DstT=x.dtype)
