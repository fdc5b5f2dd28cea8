"""Gathers and scatters on values."""

from collections.abc import Sequence

import numpy as np

from ... import op
from ...ir.scalars import Dim, any_of, as_expr, equal, negate, outside, product, static
from ...op.operands import expect
from ..context import Context
from ..string_values import as_spans, from_spans
from ..values import Value
from .arithmetic import cast, compute, select_v2, with_number
from .reductions import reduce
from .shapes import flatten, iota, permute, window


def gather(c: Context, x: Value, indices: Value, axis: int = 0, batch_dims: int = 0) -> Value:
    small = x.fits_on_host and indices.fits_on_host and not batch_dims and axis < x.rank
    if small and indices.is_constant and (arrays := c.on_host(x, indices)):
        inside = np.all((arrays[1] >= 0) & (arrays[1] < x.shape[axis]))
        expect(bool(inside), f"an index of {arrays[1]} is not in [0, {x.shape[axis]})")
        return Value.of_elements(arrays[0].take(arrays[1], axis), x.dtype)
    is_counted = indices.rank == 0 and indices.elements is not None and not indices.is_constant
    if is_counted and axis == 0 < x.rank:  # as in a loop, so it takes no kernel to check it
        index, (rows, *row) = c.size(indices), x.shape
        fits = any_of(negate(outside(as_expr(index), rows)), equal(product(row), 0))
        c.require(fits, ["index ", index, " is not in [0, ", rows, ")"])
        return c.reshape(window(c, x, [index, *[0] * len(row)], [1, *row]), row)
    return c.apply(op.gather, x, indices, axis, batch_dims, node=c.node)


def skips_bad_indices(policy: str) -> bool:
    expect(policy in ("", "DEFAULT", "ERROR", "IGNORE"), f"{policy!r} is no bad_indices_policy")
    return policy == "IGNORE"


def row_major(c: Context, indices: Value, shape: Sequence[Dim]) -> Value:
    """The position in `shape` of each row of coordinates. Nothing is checked."""
    return c.apply(op.weighted_index, indices, [product(shape[a + 1 :]) for a in range(len(shape))])


def positions_or_none(c: Context, indices: Value, shape: Sequence[Dim]) -> Value:
    """`row_major`, with -1 for a row that is out of bounds."""
    indices = cast(c, indices, DstT="int64")
    below = compute(c, "Less", indices, Value.of_elements(list(shape), "int64"))
    inside = compute(c, "LogicalAnd", with_number(c, "GreaterEqual", indices, 0), below)
    places = row_major(c, indices, shape)
    return select_v2(c, reduce(c, inside, "all", [1]), places, c.scalar(-1, "int64"))


def where(c: Context, x: Value) -> Value:
    return c.apply(op.nonzero, x, node=c.node)


def unique(c: Context, x: Value, *, out_idx: str = "int32") -> list[Value]:
    if x.dtype != "string":
        return c.apply(op.unique, x, out_idx, node=c.node)
    data, spans = as_spans(c, x)
    distinct, places = c.apply(op.unique, spans, out_idx, data, node=c.node)
    return [from_spans(c, data, distinct), places]


def positions(c: Context, mask: Value) -> Value:
    """The positions at which a vector is true."""
    found = where(c, mask)
    return c.reshape(found, found.shape[:1])


def one_hot(
    c: Context, indices: Value, depth: Value, on: Value, off: Value, *, axis: int = -1
) -> Value:
    shape = c.new_shape([*indices.shape, c.size(depth)])
    order = list(range(indices.rank))
    order.insert(c.axis(axis, indices.rank + 1), indices.rank)
    return permute(c, c.apply(op.one_hot, indices, shape[-1], on, off), order)


def segment_count(c: Context, ids: Value) -> Dim:
    def count() -> Dim:
        [segments] = c.sizes(c.apply(op.segment_count, ids, node=c.node))
        return c.name_size(segments)

    return c.shared(("segments", ids), count) if ids.covered_rows is None else ids.covered_rows


def scatter(
    c: Context, data: Value, ids: Value, count: Dim, combiner: str = "sum", order: str = "valid"
) -> Value:
    """Combines the rows of `data` by ids that come in any order."""
    return c.apply(op.segment_reduce, data, ids, count, combiner=combiner, order=order, node=c.node)


def flat_positions(c: Context, indices: Value, shape: Sequence[Dim]) -> Value:
    """The row-major position of each index, after checking its bounds."""
    indices = c.with_shape(indices, [indices.shape[0], len(shape)], "the indices")
    return row_major(c, c.apply(op.in_bounds, indices, list(shape), node=c.node), shape)


def require_counts(c: Context, values: Value) -> None:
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
    require_counts(c, values)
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
