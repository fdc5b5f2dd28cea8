"""Runs a function on the rows of its operands a block at a time, which `BlockRows` arranges."""

from collections.abc import Sequence
from typing import Any

from tvm import relax

from ..ir.scalars import Dim, Expr, dtype_of
from ..ir.values import fields, shape_of, tensor_type
from .definition import Operator

MAP_ROWS = Operator(
    "map_rows", "function: Any, costs: Tuple, shapes: Tuple, sizes: Shape, *tensors: Tensor"
)


@MAP_ROWS.builder
def map_rows(
    function: Expr,
    costs: Sequence[Dim],
    shapes: Sequence[Expr],
    sizes: Expr,
    *tensors: Expr,
    row_sizes: Sequence[int],
) -> relax.Call:
    """`function(sizes, *tensors)`, which gives a tuple of tensors that have these `shapes`.

    The first of `row_sizes` is the place in `sizes` of the number of rows. The others are those of
    sizes that are that number or 1. A tensor whose shape has one of them starts with its rows, and
    each row of the results depends on the same row of such tensors alone. `costs` is about the
    cycles that a row takes, and the bytes of a row of the largest tensor on the way.

    A native program gives each thread blocks of rows. The legalization calls the function once.
    """
    return MAP_ROWS(function, costs, shapes, sizes, *tensors, row_sizes=row_sizes)


@MAP_ROWS.relation
def _relation(
    function: Expr, _costs: Expr, shapes: Expr, *_rest: Expr, row_sizes: Any
) -> list[Any]:
    pairs = zip(shapes.fields, function.ty.ret.fields, strict=True)
    return [tensor_type(shape_of(shape), ty.dtype) for shape, ty in pairs]


@MAP_ROWS.legalization
def _legalize(
    bb: relax.BlockBuilder,
    function: Expr,
    _costs: Expr,
    shapes: Expr,
    *operands: Expr,
    row_sizes: Any,
) -> Expr:
    pairs = zip(fields(bb, bb.emit(function(*operands))), shapes.fields, strict=True)
    results = [bb.match_cast(x, tensor_type(shape_of(shape), dtype_of(x))) for x, shape in pairs]
    return relax.Tuple(results) if len(results) > 1 else results[0]
