"""Counts of values as a sparse tensor, which `tf.sparse.bincount` and sparse Keras layers give."""

from collections.abc import Sequence

from ... import op
from ...ir.scalars import Dim, all_of, any_of, as_expr, equal, maximum
from ...op.operands import expect
from ..context import Context
from ..library.arithmetic import Term, cast
from ..library.indexing import gather, positions, require_counts, scatter, unique
from ..library.ragged import Rows
from ..library.reductions import reduce
from ..library.shapes import column, flatten, iota, pack, vector
from ..library.sparse import require_in_bounds, sparse
from ..registry import converter
from ..values import Value

_MOST_ROWS = 2**31 - 1


def _counted(
    c: Context,
    values: Value,
    weights: Value,
    rows: Sequence[Value],
    row_count: Sequence[Dim],
    minlength: int = -1,
    maxlength: int = -1,
    binary_output: bool = False,
) -> list[Value]:
    """The counts of the values as a sparse tensor. `rows` holds the row of each value, and
    `row_count` the number of rows. Both are empty if the result is a vector."""
    require_counts(c, values)
    fits = all_of(weights.rank == values.rank, *map(equal, weights.shape, values.shape))
    c.require(any_of(equal(weights.size, 0), fits), ["the weights must have the values' shape"])
    values = cast(c, flatten(c, values, values.rank), DstT="int64")
    is_kept = Term(c, values) < maxlength if maxlength >= 0 else Term(c, values) >= 0
    kept = positions(c, is_kept.value)
    cells = gather(c, pack(c, *rows, values, axis=1), kept)
    order = c.apply(op.sort_order, cells)
    cells, one = gather(c, cells, order), c.scalar(1, weights.dtype)
    runs = c.apply(op.run_ids, cells, len(rows) + 1)
    [count] = unique(c, runs)[0].shape
    addends = c.apply(op.pick, flatten(c, weights, weights.rank), gather(c, kept, order), one)
    counts = c.broadcast_to(one, [count]) if binary_output else scatter(c, addends, runs, count)
    width: Dim = maxlength
    if maxlength < 0:
        width = maximum(maximum(c.size(reduce(c, values, "max", [0])), 0) + 1, minlength)
    return [scatter(c, cells, runs, count, "max"), counts, vector([*row_count, c.simplify(width)])]


@converter("DenseCountSparseOutput")
def dense_counts(
    c: Context,
    values: Value,
    weights: Value,
    *,
    minlength: int = -1,
    maxlength: int = -1,
    binary_output: bool,
) -> list[Value]:
    expect(values.rank in (1, 2), "the values must be a vector or a matrix")
    rows, row_count = [], values.shape[:-1]
    if row_count:
        c.require(as_expr(row_count[0]) > 0, ["there must be a row"])
        numbers = c.reshape(iota(c, row_count[0]), [*row_count, 1])
        rows = [flatten(c, c.broadcast_to(numbers, values.shape), 2)]
    return _counted(c, values, weights, rows, row_count, minlength, maxlength, binary_output)


@converter("RaggedCountSparseOutput")
def ragged_counts(
    c: Context,
    splits: Value,
    values: Value,
    weights: Value,
    *,
    minlength: int = -1,
    maxlength: int = -1,
    binary_output: bool,
) -> list[Value]:
    rows = Rows(c, splits, c.name_size(values.size))
    c.require(as_expr(rows.count) > 0, ["there must be a row"])
    return _counted(
        c, values, weights, [rows.ids], [rows.count], minlength, maxlength, binary_output
    )


@converter("SparseCountSparseOutput", sizes=[2])
def sparse_counts(
    c: Context,
    indices: Value,
    values: Value,
    shape: Value,
    weights: Value,
    *,
    minlength: int = -1,
    maxlength: int = -1,
    binary_output: bool,
) -> list[Value]:
    x = sparse(c, indices, values, shape)
    expect(bool(x.shape), "the sparse tensor must not be a scalar")
    require_in_bounds(c, x)
    rows, row_count = ([column(c, x.indices, 0)], x.shape[:1]) if x.shape[1:] else ([], [])
    for count in map(as_expr, row_count):
        c.require(all_of(count > 0, count < _MOST_ROWS), ["there cannot be ", count, " rows"])
    return _counted(c, x.values, weights, rows, row_count, minlength, maxlength, binary_output)
