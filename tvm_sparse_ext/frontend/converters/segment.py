"""Segment reductions."""

import re
from collections.abc import Sequence

from ... import op
from ...ir.scalars import Dim, any_of, equal, product, static
from ...op.operands import expect
from ..context import Context
from ..registry import converter
from ..values import Value
from .elementwise import cast, compute, select_v2, with_number
from .gather import (
    flatten,
    iota,
    one_hot,
    positions_or_none,
    row_major,
    rows_for,
    skips_bad_indices,
    unique,
)
from .reduction import reduce

_FEW_COLUMNS = range(1, 9)  # comparing each bin with so few is faster than scattering


def _combiner(c: Context) -> str:
    return re.split("Segment|WithNum", c.op)[1].lower()


def segment_count(c: Context, ids: Value) -> Dim:
    def count() -> Dim:
        [segments] = c.sizes(c.apply(op.segment_count, ids, node=c.node))
        return c.name_size(segments)

    return c.shared(("segments", ids), count) if ids.covered_rows is None else ids.covered_rows


@converter("SegmentSum", "SegmentMean", "SegmentProd", "SegmentMax", "SegmentMin", ranks={1: 1})
def segment(c: Context, data: Value, ids: Value) -> Value:
    count = segment_count(c, ids)
    return c.apply(op.segment_reduce, data, ids, count, combiner=_combiner(c), node=c.node)


@converter(
    *(
        f"SparseSegment{name}{form}"
        for name in ("Sum", "Mean", "SqrtN")
        for form in ("", "WithNumSegments")
    ),
    ignores=["sparse_gradient"],
    sizes=[3],
    ranks={1: 1, 2: 1, 3: 0},
)
def sparse_segment(
    c: Context, data: Value, indices: Value, ids: Value, segments: Value | None = None
) -> Value:
    count = segment_count(c, ids) if segments is None else c.new_shape([c.size(segments)])[0]
    return c.apply(op.segment_reduce, data, ids, count, indices, combiner=_combiner(c), node=c.node)


def scatter(
    c: Context, data: Value, ids: Value, count: Dim, combiner: str = "sum", order: str = "valid"
) -> Value:
    """Combines the rows of `data` by ids that come in any order."""
    return c.apply(op.segment_reduce, data, ids, count, combiner=combiner, order=order, node=c.node)


@converter(*(f"UnsortedSegment{name}" for name in ("Sum", "Prod", "Max", "Min")), sizes=[2])
def unsorted_segment(c: Context, data: Value, ids: Value, segments: Value) -> Value:
    data, ids = rows_for(c, data, cast(c, ids, DstT="int32") if ids.dtype == "int16" else ids)
    return scatter(c, data, ids, c.new_shape([c.size(segments)])[0], _combiner(c), "any")


def flat_positions(c: Context, indices: Value, shape: Sequence[Dim]) -> Value:
    """The row-major position of each index, after checking its bounds."""
    indices = c.with_shape(indices, [indices.shape[0], len(shape)], "the indices")
    return row_major(c, c.apply(op.in_bounds, indices, list(shape), node=c.node), shape)


@converter("ScatterNd", sizes=[2])
def scatter_nd(
    c: Context, indices: Value, updates: Value, shape: Value, *, bad_indices_policy: str = ""
) -> Value:
    if updates.dtype == "bool":  # their sum is whether any is true
        counts = cast(c, updates, DstT="int64")
        counts = scatter_nd(c, indices, counts, shape, bad_indices_policy=bad_indices_policy)
        return cast(c, counts, DstT="bool")
    sizes = c.new_shape(c.sizes(shape))
    indices = c.reshape(indices, [*indices.shape, 1]) if indices.rank == 1 else indices
    depth = static(indices.shape[-1]) if indices.rank else None
    expect(
        depth is not None and 0 < depth <= len(sizes),
        "the indices' width must be static and fit the shape",
    )
    lead = indices.rank - 1
    updates = c.with_shape(updates, [*indices.shape[:lead], *sizes[depth:]], "the updates")
    skips = skips_bad_indices(bad_indices_policy)
    locate = positions_or_none if skips else flat_positions
    places, rows = locate(c, flatten(c, indices, lead), sizes[:depth]), product(sizes[:depth])
    updates, order = flatten(c, updates, lead), "any" if skips else "valid"
    return c.reshape(scatter(c, updates, places, c.name_size(rows), order=order), sizes)


@converter("UniqueWithCounts")
def unique_with_counts(c: Context, x: Value, *, out_idx: str = "int32") -> list[Value]:
    values, numbers = unique(c, x, out_idx=out_idx)
    ones = c.broadcast_to(c.scalar(1, out_idx), x.shape)
    return [values, numbers, scatter(c, ones, numbers, values.shape[0])]


def _require_counts(c: Context, values: Value) -> None:
    c.require_all(with_number(c, "GreaterEqual", values, 0), "the values must not be negative")


def bincount(
    c: Context,
    values: Value,
    rows: Value | None,
    row_count: Sequence[Dim],
    size: Value,
    weights: Value,
    binary: bool,
) -> Value:
    """Counts `values` below `size`, in one histogram or in one for each of `rows`."""
    shape = c.new_shape([*row_count, c.size(size)])
    _require_counts(c, values)
    values, bins = cast(c, values, DstT="int64"), Value.of_elements(shape[-1], "int64")
    places = values if rows is None else compute(c, "AddV2", compute(c, "Mul", rows, bins), values)
    places = select_v2(c, compute(c, "Less", values, bins), places, c.scalar(-1, "int64"))
    one, given = c.scalar(1, weights.dtype), weights.size
    if binary or static(given) == 0:
        addends = c.broadcast_to(one, values.shape)
    else:
        fits = any_of(equal(given, 0), equal(given, values.size))
        c.require(fits, ["there are ", given, " weights for ", values.size, " values"])
        addends = c.apply(
            op.pick, flatten(c, weights, weights.rank), iota(c, c.name_size(values.size)), one
        )
    addends, places = (flatten(c, x, x.rank) for x in (addends, places))
    counts = scatter(c, addends, places, c.name_size(product(shape)), order="any")
    return c.reshape(compute(c, "Minimum", counts, one) if binary else counts, shape)


@converter("Bincount", "DenseBincount", sizes=[1])
def dense_bincount(
    c: Context, x: Value, size: Value, weights: Value, *, binary_output: bool = False
) -> Value:
    expect(c.op == "Bincount" or x.rank <= 2, "the input must have rank 2 at most")
    if c.op == "Bincount" or x.rank < 2:
        return bincount(c, x, None, [], size, weights, binary_output)
    if (static(x.shape[1]) or 0) in _FEW_COLUMNS and (binary_output or static(weights.size) == 0):
        _require_counts(c, x)
        hot = one_hot(c, x, size, *(c.scalar(n, weights.dtype) for n in (1, 0)))
        return reduce(c, hot, "max" if binary_output else "sum", [1])
    rows = c.reshape(iota(c, x.shape[0]), [x.shape[0], 1])
    return bincount(c, x, rows, x.shape[:1], size, weights, binary_output)
