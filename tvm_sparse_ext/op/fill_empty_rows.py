"""SparseFillEmptyRows."""

from collections.abc import Sequence
from typing import Any

from tvm import relax

from ..ir.scalars import Dim, Expr, as_expr, dtype_of, is_expr, static, symbol
from ..ir.values import fields, shape_of, tensor_type
from ..kernels.dense import indexing
from ..kernels.language.messages import Requirement
from ..kernels.sparse import fill_empty_rows as kernels
from .checks import equal_shapes, require, valid_shape, with_sizes
from .definition import Operator
from .kernel_calls import emit_kernel
from .operands import (
    as_shape,
    as_tensor,
    best_known,
    expect,
    expect_equal,
    shape_length,
    shape_values,
    tensor_shape,
)

SPARSE_FILL_EMPTY_ROWS = Operator(
    "sparse_fill_empty_rows",
    "sparse_indices: Tensor, sparse_values: Tensor, dense_shape: Shape, default_value: Tensor",
)


@SPARSE_FILL_EMPTY_ROWS.builder
def sparse_fill_empty_rows(
    sparse_indices: Expr,
    sparse_values: Expr,
    dense_shape: Any,
    default_value: Any,
    *,
    node: str = "",
) -> relax.Call:
    """Gives each empty row of a sparse tensor in COO format one entry, in its first column.

    `sparse_indices` is int64 `[entries, rank]` and `sparse_values` is `[entries]`. `dense_shape`
    is an int64 vector, a Relax shape or a list. Returns the indices and the values, grouped stably
    by row; whether each row was empty; and the new position of each entry. The new number of
    entries depends on the data. `node` names the call in its errors.

    Example: `[[0, 1], [2, 0]]` with values `[10, 20]` in `[3, 3]` and a default of -1 gives
    `[[0, 1], [1, 0], [2, 0]]`, `[10, -1, 20]`, `[False, True, False]` and `[0, 2]`.
    """
    if not is_expr(default_value):
        default_value = as_tensor(default_value, dtype_of(sparse_values))
    return SPARSE_FILL_EMPTY_ROWS(
        sparse_indices, sparse_values, as_shape(dense_shape), default_value, node=node
    )


@SPARSE_FILL_EMPTY_ROWS.relation
def _relation(
    indices: Expr, values: Expr, dense_shape: Expr, default: Expr, node: str = ""
) -> list[Any]:
    entries, width = tensor_shape(indices, "sparse_indices", [2], ["int64"])
    [value_count] = tensor_shape(values, "sparse_values", [1])
    tensor_shape(default, "default_value", [0], [dtype_of(values)])
    rank = shape_length(dense_shape, "dense_shape")
    expect_equal(entries, value_count, "there must be one value for each index")
    expect_equal(width, rank, "sparse_indices must have a column for each size of dense_shape")
    expect(static(best_known(width, rank)) != 0, "dense_shape must not be empty")
    [rows] = shape_values(dense_shape, 1)
    expect((static(rows) or 0) >= 0, "the number of rows must not be negative")
    filled = symbol("filled")
    return [
        tensor_type([filled, best_known(width, rank)], "int64"),
        tensor_type([filled], dtype_of(values)),
        tensor_type([rows], "bool"),
        tensor_type([best_known(entries, value_count)], "int64"),
    ]


@SPARSE_FILL_EMPTY_ROWS.legalization
def _legalize(
    bb: relax.BlockBuilder,
    indices: Expr,
    values: Expr,
    dense_shape: Expr,
    default: Expr,
    node: str = "",
) -> Expr:
    rank = shape_length(dense_shape, "dense_shape")
    entries = best_known(shape_of(indices)[0], shape_of(values)[0])
    shape = [entries, best_known(shape_of(indices)[1], rank)]
    indices, [rows, *_] = with_sizes(bb, indices, _with_rows(bb, dense_shape, rank, node), "rows")
    requirements = _requirements(indices, values, rank, rows)
    indices = bb.match_cast(require(bb, indices, requirements, node), tensor_type(shape, "int64"))
    sizes, starts, ranks = fields(bb, emit_kernel(bb, kernels.group_rows, indices, rows, node))
    ranks, [total, _] = with_sizes(bb, ranks, sizes, "filled")
    filled = emit_kernel(
        bb, kernels.fill_rows, indices, values, default, starts, ranks, sizes, total
    )
    new_indices, new_values, reverse_map = fields(bb, filled)
    indicator = emit_kernel(bb, kernels.empty_row_indicator, starts, rows)
    return relax.Tuple([new_indices, new_values, indicator, reverse_map])


def _with_rows(bb: relax.BlockBuilder, dense_shape: Expr, rank: Dim, node: str) -> Expr:
    """A shape of static length that starts with the number of rows."""
    if static(rank) is None:
        has_rows = Requirement(as_expr(rank) > 0, ["dense_shape must not be empty"])
        dense_shape = require(bb, dense_shape, [has_rows], node)
        dense_shape = emit_kernel(bb, indexing.window, dense_shape, [0], [1], [1])
    return dense_shape


def _requirements(indices: Expr, values: Expr, rank: Dim, rows: Dim) -> list[Requirement]:
    expected = [*shape_of(values), rank]
    return [equal_shapes("sparse_indices", shape_of(indices), expected), valid_shape([rows])]


def fill_requirements(indices: Expr, values: Expr, shape: Sequence[Dim]) -> list[Requirement]:
    """All that the operator checks, other than the row of each entry."""
    return _requirements(indices, values, len(shape), shape[0])
