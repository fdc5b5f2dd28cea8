"""Gathers, and operators that pick out a data-dependent number of elements."""

from ... import op
from ...ir.scalars import static
from ...op.operands import expect
from ..context import Context
from ..library.arithmetic import Term, cast
from ..library.indexing import (
    gather,
    one_hot,
    positions,
    positions_or_none,
    skips_bad_indices,
    unique,
    where,
)
from ..library.shapes import concatenate, flatten, rows_for, window
from ..registry import EVERY, converter
from ..values import Value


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


converter("Where")(where)


converter("Unique", ranks={0: 1}, strings=True)(unique)


@converter("ListDiff")
def list_diff(c: Context, x: Value, y: Value, *, out_idx: str = "int32") -> list[Value]:
    expect(x.rank == y.rank == 1, "the operands must be vectors")
    both = concatenate(c, [y, x], 0)
    firsts = window(c, c.apply(op.first_occurrences, both), y.shape, x.shape)
    # A value that y has comes first there.
    kept = positions(c, (Term(c, firsts) >= y.shape[0]).value)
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


converter("OneHot", sizes=[1], moves=EVERY)(one_hot)
