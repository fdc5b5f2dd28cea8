"""Sorting, searching and merging."""

from typing import Any

from tvm import relax

from ..ir.scalars import Dim, Expr, dtype_of, same, static
from ..ir.targets import on_gpu
from ..ir.values import shape_expr, shape_of, tensor_type
from ..kernels.sparse import ordering as kernels
from ..kernels.sparse import retrieval, top_k
from .definition import Operator, kernel_operator
from .indexing import window
from .kernel_calls import call_kernel, emit_kernel
from .operands import expect, tensor_shape

SORT_ORDER = Operator("sort_order", "indices: Tensor")
RUN_IDS = Operator("run_ids", "indices: Tensor")
MERGE_ROWS = Operator("merge_rows", "left: Tensor, right: Tensor")
SEARCH_SORTED = Operator("search_sorted", "bounds: Tensor, values: Tensor")
TOP_POSITIONS = Operator("top_positions", "data: Tensor, count: Scalar")

_FEW = 120  # beyond this, a GPU sorts all the rows sooner than one thread keeps each one's heap


def _index_rows(indices: Expr) -> Dim:
    count, width = tensor_shape(indices, "indices", [2], ["int64"])
    expect(static(width) is not None, "the width of the indices must be static")
    return count


@SORT_ORDER.builder
def sort_order(indices: Expr) -> relax.Call:
    """The positions of COO `indices` in row-major order. Duplicates keep theirs."""
    return SORT_ORDER(indices)


@RUN_IDS.builder
def run_ids(indices: Expr, columns: int) -> relax.Call:
    """Numbers, from 0, the runs of sorted COO `indices` that agree in their first `columns`."""
    return RUN_IDS(indices, columns=columns)


@SORT_ORDER.relation
@RUN_IDS.relation
def _one_for_each_row(indices: Expr, **_attributes: int) -> Any:
    return tensor_type([_index_rows(indices)], "int64")


@MERGE_ROWS.builder
def merge_rows(left: Expr, right: Expr) -> relax.Call:
    """Merges sorted COO indices into slots. Gives, for each side, its entry in each slot or -1."""
    return MERGE_ROWS(left, right)


@MERGE_ROWS.relation
def _merge_type(left: Expr, right: Expr) -> list[Any]:
    slots = _index_rows(left) + _index_rows(right)
    expect(shape_of(left)[1] == shape_of(right)[1], "the indices must be equally wide")
    return [tensor_type([slots], "int64")] * 2


@SEARCH_SORTED.builder
def search_sorted(bounds: Expr, values: Expr, right: bool) -> relax.Call:
    """For two matrices, how many of each row's bounds lie below each value, or also at it."""
    return SEARCH_SORTED(bounds, values, right=right)


@SEARCH_SORTED.relation
def _search_type(bounds: Expr, values: Expr, right: bool) -> Any:
    shape = tensor_shape(values, "values", [2], [dtype_of(bounds)])
    expect(same(tensor_shape(bounds, "bounds", [2])[0], shape[0]), "the rows must be as many")
    return tensor_type(shape, "int64")


SORT_ORDER.is_kernel(kernels.sort_order)
RUN_IDS.is_kernel(kernels.run_ids)
MERGE_ROWS.is_kernel(kernels.merge_rows)
SEARCH_SORTED.is_kernel(kernels.search_sorted)


@TOP_POSITIONS.builder
def top_positions(data: Expr, count: Dim) -> relax.Call:
    """The columns of the `count` largest elements of each row. It must have that many."""
    return TOP_POSITIONS(data, count)


@TOP_POSITIONS.relation
def _top_type(data: Expr, count: Expr) -> Any:
    return tensor_type([tensor_shape(data, "data", [2])[0], count], "int64")


@TOP_POSITIONS.legalization
def _legalize_top(bb: relax.BlockBuilder, data: Expr, count: Expr) -> Expr:
    if not on_gpu() or ((known := static(count)) is not None and known <= _FEW):
        return call_kernel(bb, top_k.top_positions, data, count)
    rows, length = shape_of(data)
    order = bb.emit(sort_order(emit_kernel(bb, kernels.descending_keys, data)))
    first = bb.emit(
        window(relax.op.reshape(order, shape_expr([rows, length])), [0, 0], [rows, count], [1, 1])
    )
    return call_kernel(bb, kernels.remainders, first, length)


def _retrieved_type(
    left: Expr, panels: Expr, _columns: Expr, count: Expr, *_bias: Expr
) -> list[Any]:
    rows, _ = tensor_shape(left, "left", [2], [dtype_of(panels)])
    return [tensor_type([rows, count], dtype) for dtype in (dtype_of(left), "int64")]


top_products = kernel_operator(
    retrieval.top_products,
    "left: Tensor, panels: Tensor, columns: Scalar, count: Scalar, *bias: Tensor",
    _retrieved_type,
)
