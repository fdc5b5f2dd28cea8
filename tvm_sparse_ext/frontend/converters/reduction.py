"""Reductions along axes, and softmax."""

from ...op.operands import expect
from ..context import Context
from ..library.arithmetic import cast, compute, with_number
from ..library.reductions import log_softmax, reduce, softmax
from ..registry import converter
from ..values import Value


@converter("Sum", "Mean", "Prod", "Max", "Min", "All", "Any", folds=True)
def reduction(c: Context, x: Value, axes: Value, *, keep_dims: bool = False) -> Value:
    along = [c.axis(axis, x.rank) for axis in c.integers(axes, "axes")]
    expect(len(set(along)) == len(along), f"the axes {along} repeat")
    return reduce(c, x, c.op.lower(), along, keep_dims)


converter("Softmax")(softmax)


converter("LogSoftmax")(log_softmax)


@converter(
    *("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3"),
    ignores=["exponential_avg_factor"],  # it acts on the later outputs, which are refused
)
def batch_norm(
    c: Context, x: Value, *vectors: Value, epsilon: float, data_format: str, is_training: bool
) -> Value:
    """The first output of a batch normalisation. Keras normalises layers with the training form."""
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
    if moments:
        centred, variance = compute(c, "Sub", wide, moments[0]), moments[1]
    else:
        centred = compute(c, "Sub", wide, reduce(c, wide, "mean", others, keep=True))
        variance = reduce(c, compute(c, "Square", centred), "mean", others, keep=True)
    factor = compute(
        c, "Mul", compute(c, "Rsqrt", with_number(c, "AddV2", variance, epsilon)), scale
    )
    return cast(c, compute(c, "AddV2", compute(c, "Mul", centred, factor), offset), DstT=x.dtype)
