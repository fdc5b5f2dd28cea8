"""Operators on ragged tensors, which are flat values under one or more vectors of row splits."""

from collections.abc import Sequence

from ... import op
from ...ir.scalars import Dim, all_of, as_expr, describe, equal, product, select
from ...op.checks import equal_shapes
from ...op.operands import expect
from ..context import Context
from ..library.arithmetic import cast, compute, select_v2
from ..library.indexing import bincount, gather
from ..library.ragged import Rows, rows_of_lengths, splits_of_ids
from ..library.ranges import arithmetic, range_lengths
from ..library.shapes import flatten, iota, pack, vector
from ..library.sparse import sparse_fill_empty_rows
from ..registry import EVERY, LAST, SECOND, converter
from ..values import Value


def _levels(c: Context, nested_splits: Sequence[Value], values: Value) -> list[Rows]:
    expect(values.rank > 0, "the values must not be a scalar")
    levels, items = [], values.shape[0]
    for splits in reversed(nested_splits):
        levels.append(Rows(c, splits, items))
        items = levels[-1].count
    return levels[::-1]


@converter("RaggedTensorToSparse", moves=SECOND)
def ragged_to_sparse(c: Context, *operands: Value) -> list[Value]:
    values, levels = operands[-1], _levels(c, operands[:-1], operands[-1])
    coordinates = [levels[0].ids, levels[0].columns()]
    for level in levels[1:]:
        coordinates = [*(gather(c, outer, level.ids) for outer in coordinates), level.columns()]
    for axis in range(1, values.rank):
        column = iota(c, values.shape[axis])
        coordinates = [*(c.reshape(x, [*x.shape, 1]) for x in coordinates), column]
    flat = [flatten(c, c.broadcast_to(x, values.shape), values.rank) for x in coordinates]
    shape = [levels[0].count, *(level.longest() for level in levels), *values.shape[1:]]
    return [pack(c, *flat, axis=1), flatten(c, values, values.rank), vector(shape)]


@converter("RaggedTensorToTensor", sizes=[0], moves=EVERY)
def ragged_to_tensor(
    c: Context,
    shape: Value,
    values: Value,
    default: Value,
    *partitions: Value,
    row_partition_types: Sequence[str],
) -> Value:
    nested: list[Value] = []
    rows: Dim = 0
    for kind, partition in zip(row_partition_types, partitions, strict=True):
        if kind == "FIRST_DIM_SIZE":
            [rows] = c.new_shape([c.size(partition)])
        elif kind == "VALUE_ROWIDS":
            nested.append(splits_of_ids(c, partition, rows))
            rows = partition.shape[0]
        else:
            nested.append(partition)
    levels = _levels(c, nested, values)
    rank = len(levels) + values.rank
    wanted = c.sizes(shape)
    valid = (as_expr(n) >= -1 if shape.rank else equal(n, -1) for n in wanted)
    c.require(all_of(*valid), ["the shape ", *describe(wanted), " is not valid"])
    wanted = wanted if shape.rank else [-1] * rank
    expect(len(wanted) == rank, f"the shape must have {rank} sizes")
    natural = [  # functions, since finding the longest row takes a kernel
        lambda: levels[0].count,
        *(level.longest for level in levels),
        *(lambda n=n: n for n in values.shape[1:]),
    ]
    sizes = c.new_shape(
        [
            n if c.proves(as_expr(n) >= 0) else c.simplify(select(as_expr(n) < 0, own(), n))
            for n, own in zip(wanted, natural, strict=True)
        ]
    )
    # For each cell, level by level: the item that it holds, or -1.
    items, missing, zero = iota(c, sizes[0]), c.scalar(-1, "int64"), c.scalar(0, "int64")
    for level, size in zip(levels, sizes[1:], strict=False):
        items, columns = c.reshape(items, [*items.shape, 1]), iota(c, size)
        starts, lengths = (c.apply(op.pick, x, items, zero) for x in level.bounds())
        items = select_v2(
            c, compute(c, "Less", columns, lengths), compute(c, "AddV2", starts, columns), missing
        )
    inner = sizes[len(levels) + 1 :]
    if not c.same_shape(inner, values.shape[1:]):
        expect(default.rank == 0, "a shape that crops or pads the values needs a scalar default")
        values = c.apply(op.pad, values, [0] * values.rank, [values.shape[0], *inner], default)
    expect(default.rank <= len(inner), "the default has more axes than a value")
    c.require(*equal_shapes("the default", c.common_shape(default.shape, inner), inner))
    return c.apply(op.pick, values, items, default)


@converter("RaggedFillEmptyRows", sizes=[2], moves=SECOND)
def ragged_fill_empty_rows(
    c: Context, ids: Value, values: Value, rows: Value, default: Value
) -> list[Value]:
    expect(ids.rank == 1, "the row ids must be a vector")
    indices = c.shared(("column", ids), lambda: c.reshape(ids, [*ids.shape, 1]))
    shape = c.shared(("rows", rows), lambda: vector([c.size(rows)]))
    filled, *rest = sparse_fill_empty_rows(c, indices, values, shape, default)
    new_ids = c.shared(("ids", filled), lambda: c.reshape(filled, filled.shape[:1]))
    new_ids.covered_rows = filled.covered_rows
    return [new_ids, *rest]


@converter("RaggedRange")
def ragged_range(c: Context, *operands: Value, Tsplits: str = "int64") -> list[Value]:
    expect(all(x.rank <= 1 for x in operands), "the operands must be scalars or vectors")
    shape = next((x.shape for x in operands if x.rank), (1,))
    start, limit, delta = (
        c.with_shape(x, shape, "each vector") if x.rank else c.broadcast_to(x, shape)
        for x in operands
    )
    rows = rows_of_lengths(c, range_lengths(c, start, limit, delta))
    values = arithmetic(c, gather(c, start, rows.ids), gather(c, delta, rows.ids), rows.columns())
    return [cast(c, rows.splits, DstT=Tsplits), values]


# The ragged rank of the result follows from the operands.
@converter("RaggedGather", ignores=["OUTPUT_RAGGED_RANK"], moves=LAST)
def ragged_gather(c: Context, *operands: Value, Tsplits: str = "int64") -> list[Value]:
    *nested, values, indices = operands
    results = [
        compute(
            c,
            "Mul",
            iota(c, c.name_size(product(indices.shape[:axis]) + 1)),
            Value.of_elements(indices.shape[axis], "int64"),
        )
        for axis in range(1, indices.rank)
    ]
    items = flatten(c, indices, indices.rank)
    for level in _levels(c, nested, values):
        starts, lengths = (gather(c, x, items) for x in level.bounds())
        picked = rows_of_lengths(c, lengths)
        items = compute(c, "AddV2", gather(c, starts, picked.ids), picked.columns())
        results.append(picked.splits)
    kept = results if indices.rank else results[1:]  # a scalar index drops the outermost level
    return [*(cast(c, splits, DstT=Tsplits) for splits in kept), gather(c, values, items)]


@converter("RaggedBincount", sizes=[2])
def ragged_bincount(
    c: Context,
    splits: Value,
    values: Value,
    size: Value,
    weights: Value,
    *,
    binary_output: bool = False,
) -> Value:
    [rows] = _levels(c, [splits], values)
    return bincount(c, values, rows.ids, [rows.count], size, weights, binary_output)
