"""Ranges, running sums, searches and rankings."""

from collections.abc import Sequence

import numpy as np

from ... import op
from ...ir.scalars import all_of, as_expr, is_float, maximum, product, select
from ...ir.workarounds import divisor
from ...op.operands import expect
from ..context import Context
from ..library.arithmetic import Term, cast, compute, select_v2, with_number
from ..library.indexing import gather
from ..library.ranges import arithmetic, range_lengths
from ..library.reductions import reduce
from ..library.shapes import flatten, insert_axis, iota, window
from ..registry import converter
from ..values import HOST_SIZE, Value


@converter("Range", sizes=[0, 1, 2], folds=True)
def range_(c: Context, start: Value, limit: Value, delta: Value) -> Value:
    expect(start.rank == limit.rank == delta.rank == 0, "the operands must be scalars")
    if is_float(start.dtype):
        heading = compute(c, "Mul", compute(c, "Sub", limit, start), delta)
        c.require_all(
            with_number(c, "GreaterEqual", heading, 0), "the step leads away from the limit"
        )
        count = c.size(range_lengths(c, start, limit, delta))
    else:
        first, last, step = map(c.size, (start, limit, delta))
        rises = as_expr(step) > 0
        span, stride = (c.simplify(select(rises, x, -x)) for x in (last - first, step))
        c.require(
            all_of(span >= 0, stride > 0),
            ["no range leads from ", first, " to ", last, " by ", step],
        )
        count = c.simplify((span + stride - 1) // divisor(stride))
        if isinstance(count, int) and count <= HOST_SIZE:
            return Value.of_elements(
                [c.simplify(first + i * step) for i in range(count)], start.dtype
            )
    numbers = arithmetic(c, start, delta, iota(c, c.new_shape([count])[0]))
    if start.is_constant and delta.is_constant and (start.elements, delta.elements) == (0, 1):
        numbers.covers = [numbers], numbers.shape[0]
    return numbers


@converter("Cumsum", "Cumprod")
def cumsum(
    c: Context, x: Value, axis: Value, *, exclusive: bool = False, reverse: bool = False
) -> Value:
    return c.apply(
        op.cumsum, x, c.axis(axis, x.rank), bool(exclusive), bool(reverse), c.op == "Cumprod"
    )


@converter("UpperBound", "LowerBound")
def bound(c: Context, bounds: Value, values: Value, *, out_type: str = "int32") -> Value:
    expect(bounds.rank == values.rank == 2, "the operands must be matrices")
    values = c.with_shape(values, [bounds.shape[0], values.shape[1]], "the values")
    return cast(c, c.apply(op.search_sorted, bounds, values, c.op == "UpperBound"), DstT=out_type)


@converter("Bucketize", keeps_shape=True)
def bucketize(c: Context, x: Value, *, boundaries: Sequence[float]) -> Value:
    expect(list(boundaries) == sorted(boundaries), "the boundaries must be sorted")
    dtype = "float64" if x.dtype == "float64" else "float32"
    bounds = Value.of_array(np.array([boundaries], "float32").astype(dtype))
    values = c.reshape(cast(c, x, DstT=dtype), [1, c.name_size(x.size)])
    return cast(
        c, c.reshape(c.apply(op.search_sorted, bounds, values, True), x.shape), DstT="int32"
    )


@converter("TopKV2", ignores=["sorted"], sizes=[1])  # unsorted, any order will do
def top_k(c: Context, x: Value, k: Value, *, index_type: str = "int32") -> list[Value]:
    expect(x.rank > 0, "the input must not be a scalar")
    *batch, length = x.shape
    count = c.size(k)
    c.require(all_of(count >= 0, count <= length), ["cannot take the top ", count, " of ", length])
    count = c.name_size(count)
    rows = c.reshape(x, [c.name_size(product(batch)), length])
    columns = c.apply(op.top_positions, rows, count)
    results = gather(c, rows, columns, 1, 1), cast(c, columns, DstT=index_type)
    return [c.reshape(result, [*batch, count]) for result in results]


@converter("ArgMax", "ArgMin")
def arg_extreme(c: Context, x: Value, axis: Value, *, output_type: str = "int64") -> Value:
    along, combiner = c.axis(axis, x.rank), c.op.removeprefix("Arg").lower()
    length = x.shape[along]
    c.require(as_expr(length) > 0, ["the axis is empty"])
    x = cast(c, x, DstT="int8") if x.dtype == "bool" else x
    if is_float(x.dtype):  # NaN never wins
        worst = c.scalar(-np.inf if combiner == "max" else np.inf, x.dtype)
        x = select_v2(c, compute(c, "IsNan", x), worst, x)
    is_best = compute(c, "Equal", x, reduce(c, x, combiner, [along], keep=True))
    places = c.reshape(iota(c, length), [length, *[1] * (x.rank - 1 - along)])
    candidates = select_v2(c, is_best, places, c.scalar(np.iinfo("int64").max, "int64"))
    return cast(c, reduce(c, candidates, "min", [along]), DstT=output_type)


@converter("LinSpace", sizes=[2])
def linear_space(c: Context, start: Value, stop: Value, number: Value) -> Value:
    expect(start.rank == stop.rank == 0, "the ends must be scalars")
    c.require(as_expr(c.size(number)) > 0, ["there must be a number at least"])
    [count] = c.new_shape([c.size(number)])
    places, step = Term(c, iota(c, count)), (Term(c, stop) - start) / maximum(count - 1, 1)
    inner = Term(c, start).where(places < 1, places.cast(start.dtype) * step + start)
    return inner.where(places < maximum(count - 1, 1), stop).value


@converter("BoostedTreesBucketize")
def bucketize_each(c: Context, *operands: Value) -> list[Value]:
    """The first boundary that is not below each value, or else the last."""
    results, count = [], len(operands) // 2
    for x, bounds in zip(operands[:count], operands[count:], strict=True):
        expect(x.rank > 0 and bounds.rank == 1, "the values and the boundaries must be vectors")
        values = window(c, flatten(c, x, x.rank), [0], x.shape[:1])
        below = c.apply(op.search_sorted, *(insert_axis(c, v, 0) for v in (bounds, values)), False)
        buckets = Term(c, c.reshape(below, values.shape)).clip(0, as_expr(bounds.size) - 1)
        results.append(buckets.cast("int32").value)
    return results


@converter("InvertPermutation", ranks={0: 1}, folds=True)
def invert_permutation(c: Context, x: Value) -> Value:
    expect(x.rank == 1, "the permutation must be a vector")
    if x.is_constant:
        expect(sorted(c.elements(x).tolist()) == list(range(x.size)), "it is not a permutation")
        return Value.of_array(np.argsort(c.elements(x)).astype(x.dtype))
    return c.apply(op.invert_permutation, x, node=c.node)
