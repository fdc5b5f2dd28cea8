"""Segment reductions."""

import re
from collections.abc import Sequence

from ... import op
from ...errors import UnsupportedOpError
from ...ir.scalars import Dim, product, static
from ...op.operands import expect
from ..context import Context
from ..library.arithmetic import cast
from ..library.indexing import (
    bincount,
    flat_positions,
    one_hot,
    positions_or_none,
    require_counts,
    scatter,
    segment_count,
    skips_bad_indices,
    unique,
)
from ..library.reductions import reduce
from ..library.shapes import flatten, iota, rows_for
from ..registry import EVERY, converter
from ..values import Value

_FEW_COLUMNS = range(1, 9)  # comparing each bin with so few is faster than scattering


def _combiner(c: Context) -> str:
    return re.split("Segment|WithNum", c.op)[1].lower()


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


@converter(*(f"UnsortedSegment{name}" for name in ("Sum", "Prod", "Max", "Min")), sizes=[2])
def unsorted_segment(c: Context, data: Value, ids: Value, segments: Value) -> Value:
    data, ids = rows_for(c, data, cast(c, ids, DstT="int32") if ids.dtype == "int16" else ids)
    return scatter(c, data, ids, c.new_shape([c.size(segments)])[0], _combiner(c), "any")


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
    places, updates, rows = _updated_rows(c, indices, updates, sizes, bad_indices_policy)
    order = "any" if skips_bad_indices(bad_indices_policy) else "valid"
    return c.reshape(scatter(c, updates, places, rows, order=order), sizes)


def _updated_rows(
    c: Context, indices: Value, updates: Value, shape: Sequence[Dim], policy: str
) -> tuple[Value, Value, Dim]:
    """The place of each update, the updates as rows, and the number of places. The axes that the
    indices address count as one."""
    depth = static(indices.shape[-1]) if indices.rank else None
    expect(
        depth is not None and 0 < depth <= len(shape),
        "the indices' width must be static and fit the shape",
    )
    lead = indices.rank - 1
    updates = c.with_shape(updates, [*indices.shape[:lead], *shape[depth:]], "the updates")
    locate = positions_or_none if skips_bad_indices(policy) else flat_positions
    places = locate(c, flatten(c, indices, lead), shape[:depth])
    return places, flatten(c, updates, lead), c.name_size(product(shape[:depth]))


@converter("TensorScatterUpdate", moves=EVERY)
@converter("TensorScatterAdd", "TensorScatterSub", "TensorScatterMax", "TensorScatterMin")
def tensor_scatter(
    c: Context, x: Value, indices: Value, updates: Value, *, bad_indices_policy: str = ""
) -> Value:
    expect(indices.rank > 1, "the indices must have rank 2 or more")
    if static(indices.shape[-1]) is None:  # it follows from the ranks
        depth = x.rank - updates.rank + indices.rank - 1
        indices = c.with_shape(indices, [*indices.shape[:-1], depth], "the indices")
    places, updates, rows = _updated_rows(c, indices, updates, x.shape, bad_indices_policy)
    width, how = c.name_size(product(updates.shape[1:])), c.op.removeprefix("TensorScatter").lower()
    matrices = c.reshape(x, [rows, width]), c.reshape(updates, [places.size, width])
    return c.reshape(c.apply(op.scatter_rows, matrices[0], places, matrices[1], how=how), x.shape)


@converter("UniqueWithCounts", strings=True)
def unique_with_counts(c: Context, x: Value, *, out_idx: str = "int32") -> list[Value]:
    values, numbers = unique(c, x, out_idx=out_idx)
    ones = c.broadcast_to(c.scalar(1, out_idx), x.shape)
    return [values, numbers, scatter(c, ones, numbers, values.shape[0])]


@converter("Bincount", "DenseBincount", sizes=[1])
def dense_bincount(
    c: Context, x: Value, size: Value, weights: Value, *, binary_output: bool = False
) -> Value:
    expect(c.op == "Bincount" or x.rank <= 2, "the input must have rank 2 at most")
    if c.op == "Bincount" or x.rank < 2:
        return bincount(c, x, None, [], size, weights, binary_output)
    if (static(x.shape[1]) or 0) in _FEW_COLUMNS and (binary_output or static(weights.size) == 0):
        require_counts(c, x)
        hot = one_hot(c, x, size, *(c.scalar(n, weights.dtype) for n in (1, 0)))
        return reduce(c, hot, "max" if binary_output else "sum", [1])
    rows = c.reshape(iota(c, x.shape[0]), [x.shape[0], 1])
    return bincount(c, x, rows, x.shape[:1], size, weights, binary_output)


@converter("UniqueV2", "UniqueWithCountsV2", ranks={0: 1}, strings=True)
def unique_along(c: Context, x: Value, axis: Value, *, out_idx: str = "int32") -> list[Value]:
    if x.rank != 1:
        raise UnsupportedOpError("on other than a vector")
    expect(c.integers(axis, "an axis") in ([], [0], [-1]), "there is no such axis")
    results = unique_with_counts(c, x, out_idx=out_idx)
    return results[:2] if c.op == "UniqueV2" else results
