"""Gathers, and operators that pick out a data-dependent number of elements."""

from collections.abc import Sequence

import numpy as np

from ... import op
from ...ir.scalars import Dim, product, static
from ...op.operands import expect
from ..context import Context
from ..registry import EVERY, converter
from ..values import Value
from .elementwise import cast, compute, select_v2, with_number
from .reduction import reduce
from .shapes import concatenate, permute
from .slicing import window


@converter("GatherV2", folds=True, moves=EVERY)
def gather_v2(c: Context, x: Value, indices: Value, axis: Value, *, batch_dims: int = 0) -> Value:
    batch_dims += indices.rank if batch_dims < 0 else 0
    along = c.axis(axis, x.rank)
    return gather(c, x, indices, along if along or not batch_dims else batch_dims, batch_dims)


# TensorFlow checks the indices whatever `validate_indices` says.
@converter(
    "Gather", "ResourceGather", ignores=["dtype", "validate_indices"], folds=True, moves=EVERY
)
def gather_rows(c: Context, x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    batch_dims += indices.rank if batch_dims < 0 else 0
    return gather(c, x, indices, batch_dims, batch_dims)


def gather(c: Context, x: Value, indices: Value, axis: int = 0, batch_dims: int = 0) -> Value:
    small = x.fits_on_host and indices.fits_on_host and not batch_dims and axis < x.rank
    if small and indices.is_constant and (arrays := c.on_host(x, indices)):
        inside = np.all((arrays[1] >= 0) & (arrays[1] < x.shape[axis]))
        expect(bool(inside), f"an index of {arrays[1]} is not in [0, {x.shape[axis]})")
        return Value.of_elements(arrays[0].take(arrays[1], axis), x.dtype)
    return c.apply(op.gather, x, indices, axis, batch_dims, node=c.node)


@converter("GatherNd", "ResourceGatherNd", ignores=["dtype"], moves=EVERY)
def gather_nd(c: Context, x: Value, indices: Value, *, bad_indices_policy: str = "") -> Value:
    if not skips_bad_indices(bad_indices_policy):
        return c.apply(op.gather_nd, x, indices, node=c.node)
    depth = static(indices.shape[-1]) if indices.rank else None
    expect(depth is not None and depth <= x.rank, "the indices' width must be static and fit")
    depth, lead = depth or 0, indices.rank - 1
    places = positions_or_none(c, flatten(c, indices, lead), x.shape[:depth])
    rows = c.apply(op.pick, flatten(c, x, depth), places, c.scalar(0, x.dtype))
    return c.reshape(rows, [*indices.shape[:lead], *x.shape[depth:]])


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


@converter("Where")
def where(c: Context, x: Value) -> Value:
    return c.apply(op.nonzero, x, node=c.node)


@converter("Unique", ranks={0: 1})
def unique(c: Context, x: Value, *, out_idx: str = "int32") -> list[Value]:
    return c.apply(op.unique, x, out_idx, node=c.node)


def positions(c: Context, mask: Value) -> Value:
    """Where a vector is true."""
    found = where(c, mask)
    return c.reshape(found, found.shape[:1])


def iota(c: Context, count: Dim) -> Value:
    return c.apply(op.iota, count)


def flatten(c: Context, x: Value, axes: int) -> Value:
    """The first `axes` axes as one."""
    return c.reshape(x, [c.name_size(product(x.shape[:axes])), *x.shape[axes:]])


def rows_for(c: Context, data: Value, labels: Value) -> tuple[Value, Value]:
    """`data` with a row for each label, and the labels, whose shape starts its own, flat."""
    expect(data.rank >= labels.rank, "the data has fewer axes than its indices")
    data = c.with_shape(data, [*labels.shape, *data.shape[labels.rank :]], "the data")
    return flatten(c, data, labels.rank), flatten(c, labels, labels.rank)


@converter("ListDiff")
def list_diff(c: Context, x: Value, y: Value, *, out_idx: str = "int32") -> list[Value]:
    expect(x.rank == y.rank == 1, "the operands must be vectors")
    # Values are numbered as they first appear, so those of y have the lowest numbers.
    numbers = unique(c, concatenate(c, [y, x], 0))[1]
    highest = reduce(c, window(c, numbers, [0], y.shape), "max", [0])
    kept = positions(c, compute(c, "Greater", window(c, numbers, y.shape, x.shape), highest))
    return [gather(c, x, kept), cast(c, kept, DstT=out_idx)]


@converter("DynamicPartition", moves=EVERY)
def dynamic_partition(
    c: Context, data: Value, labels: Value, *, num_partitions: int
) -> list[Value]:
    covers = data.covers
    data, labels = rows_for(c, data, labels)
    groups = c.shared(
        ("partition", labels, num_partitions),
        lambda: c.apply(op.partition, labels, num_partitions, node=c.node),
    )
    parts = [gather(c, data, members) for members in (groups if num_partitions > 1 else [groups])]
    for part in parts if covers and len(covers[0]) == 1 else ():
        part.covers = covers and (parts, covers[1])
    return parts


@converter("DynamicStitch", "ParallelDynamicStitch", moves=EVERY)
def dynamic_stitch(c: Context, *operands: Value) -> Value:
    count = len(operands) // 2
    pairs = [
        rows_for(c, data, places)
        for places, data in zip(operands[:count], operands[count:], strict=True)
    ]
    data = [c.with_shape(x, [x.shape[0], *pairs[0][0].shape[1:]], "each piece") for x, _ in pairs]
    whole = c.apply(op.stitch, [places for _, places in pairs], data, node=c.node)
    if (covers := operands[0].covers) and covers[0] == list(operands[:count]):
        return c.relabel(whole, [covers[1], *whole.shape[1:]])
    return whole


@converter("OneHot", sizes=[1], moves=EVERY)
def one_hot(
    c: Context, indices: Value, depth: Value, on: Value, off: Value, *, axis: int = -1
) -> Value:
    shape = c.new_shape([*indices.shape, c.size(depth)])
    order = list(range(indices.rank))
    order.insert(c.axis(axis, indices.rank + 1), indices.rank)
    return permute(c, c.apply(op.one_hot, indices, shape[-1], on, off), order)
