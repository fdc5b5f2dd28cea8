"""Reductions over the rows that share a segment id."""

from typing import Any

from tvm import relax

from ..ir.scalars import Dim, Expr, dtype_of, is_float
from ..ir.values import shape_of, tensor_type
from ..kernels.sparse import segment as kernels
from .checks import equal_shapes, require, valid_shape
from .definition import Operator
from .kernel_calls import call_kernel
from .operands import INDEX_DTYPES, expect, expect_equal, tensor_shape

SEGMENT_COUNT = Operator("segment_count", "segment_ids: Tensor")
SEGMENT_REDUCE = Operator(
    "segment_reduce", "data: Tensor, segment_ids: Tensor, segments: Scalar, *indices: Tensor"
)

_COMBINERS = ("sum", "mean", "sqrtn", "prod", "max", "min", "latest_max")
_ORDERS = ("sorted", "valid", "any")


@SEGMENT_COUNT.builder
def segment_count(segment_ids: Expr, *, node: str = "") -> relax.Call:
    """A vector of one int64: the last of the sorted `segment_ids` plus one, or 0 without any.

    The ids may be the first column of a matrix.
    """
    return SEGMENT_COUNT(segment_ids, node=node)


@SEGMENT_COUNT.relation
def _count_type(segment_ids: Expr, node: str = "") -> Any:
    tensor_shape(segment_ids, "segment_ids", [1, 2], INDEX_DTYPES)
    return tensor_type([1], "int64")


@SEGMENT_COUNT.legalization
def _legalize_count(bb: relax.BlockBuilder, segment_ids: Expr, node: str = "") -> Expr:
    return call_kernel(bb, kernels.segment_count, segment_ids, node)


@SEGMENT_REDUCE.builder
def segment_reduce(
    data: Expr,
    segment_ids: Expr,
    segments: Dim,
    indices: Expr | None = None,
    *,
    combiner: str,
    order: str = "sorted",
    node: str = "",
) -> relax.Call:
    """Combines row `indices[i]` of `data`, or row `i`, into row `segment_ids[i]` of the result.

    `combiner` is sum, mean, sqrtn, prod, max, min or latest_max. With an `order` of "sorted" or
    "valid" the ids are in `[0, segments)`, and a segment with no rows gives 0, or 1 for prod. With
    "any", as in TensorFlow's unsorted operators, negative ids are left out, and max and min start
    from the finite ends of the type.
    """
    optional = [] if indices is None else [indices]
    return SEGMENT_REDUCE(
        data, segment_ids, segments, *optional, combiner=combiner, order=order, node=node
    )


@SEGMENT_REDUCE.relation
def _reduce_type(
    data: Expr,
    ids: Expr,
    segments: Expr,
    indices: Expr = None,
    *,
    combiner: str,
    order: str,
    node: str = "",
) -> Any:
    shape = tensor_shape(data, "data")
    expect(len(shape) > 0, "data must not be a scalar")
    expect(combiner in _COMBINERS, f"combiner must be one of {', '.join(_COMBINERS)}")
    expect(order in _ORDERS, f"order must be one of {', '.join(_ORDERS)}")
    expect(combiner != "sqrtn" or is_float(dtype_of(data)), "sqrtn needs floating-point data")
    [count] = tensor_shape(ids, "segment_ids", [1], INDEX_DTYPES)
    rows = shape if indices is None else tensor_shape(indices, "indices", [1], INDEX_DTYPES)
    expect_equal(count, rows[0], "there must be one segment id for each row")
    return tensor_type([segments, *shape[1:]], dtype_of(data))


@SEGMENT_REDUCE.legalization
def _legalize_reduce(
    bb: relax.BlockBuilder,
    data: Expr,
    ids: Expr,
    segments: Expr,
    indices: Expr = None,
    *,
    combiner: str,
    order: str = "sorted",
    node: str = "",
) -> Expr:
    rows = shape_of(data if indices is None else indices)[:1]
    requirements = [
        equal_shapes("segment_ids", shape_of(ids), rows),
        valid_shape([segments, *shape_of(data)[1:]]),
    ]
    ids = require(bb, ids, requirements, node)
    return call_kernel(
        bb, kernels.segment_reduce, data, ids, segments, combiner, indices, order, node
    )
