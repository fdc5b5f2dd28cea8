"""SparseReshape."""

from collections.abc import Sequence
from typing import Any

from tvm import relax

from ..ir.scalars import Dim, Expr, all_of, any_of, as_expr, describe, equal, product
from ..ir.values import fields, shape_of, tensor_type
from ..ir.workarounds import product_fits
from ..kernels.dense import indexing
from ..kernels.language.messages import Requirement
from ..kernels.sparse import sparse_reshape as kernels
from .checks import equal_shapes
from .definition import Operator
from .kernel_calls import emit_kernel
from .operands import as_shape, expect_equal, shape_length, tensor_shape

SPARSE_RESHAPE = Operator(
    "sparse_reshape", "sparse_indices: Tensor, prev_shape: Shape, new_shape: Shape"
)


@SPARSE_RESHAPE.builder
def sparse_reshape(
    sparse_indices: Expr, prev_shape: Any, new_shape: Any, *, node: str = ""
) -> relax.Call:
    """Gives a sparse tensor in COO format another shape with as many elements.

    `sparse_indices` is int64 `[entries, rank]`. Each shape is an int64 vector, a Relax shape or a
    list, and one size of `new_shape` may be -1. Returns the new indices, in the same order, and
    the resolved shape. The values do not change. `node` names the call in its errors.

    Example: `[[0, 1], [1, 2]]` in `[2, 3]`, reshaped to `[3, -1]`,
    is `[[0, 1], [2, 1]]` in `[3, 2]`.
    """
    return SPARSE_RESHAPE(sparse_indices, as_shape(prev_shape), as_shape(new_shape), node=node)


@SPARSE_RESHAPE.relation
def _relation(indices: Expr, prev_shape: Expr, new_shape: Expr, node: str = "") -> list[Any]:
    entries, width = tensor_shape(indices, "sparse_indices", [2], ["int64"])
    prev_rank = shape_length(prev_shape, "prev_shape")
    expect_equal(width, prev_rank, "sparse_indices must have a column for each size of prev_shape")
    rank = shape_length(new_shape, "new_shape")
    return [tensor_type([entries, rank], "int64"), tensor_type([rank], "int64")]


@SPARSE_RESHAPE.legalization
def _legalize(
    bb: relax.BlockBuilder, indices: Expr, prev_shape: Expr, new_shape: Expr, node: str = ""
) -> Expr:
    prev_shape, new_shape = _as_vector(bb, prev_shape), _as_vector(bb, new_shape)
    entries, width = shape_of(indices)
    planned = emit_kernel(bb, kernels.reshape_plan, entries, width, prev_shape, new_shape, node)
    shape, plan = fields(bb, planned)
    # The plan has checked the width, which the shape may know better than the indices do.
    if width is not shape_of(prev_shape)[0] and not isinstance(width, int):
        indices = bb.match_cast(indices, tensor_type([entries, shape_of(prev_shape)[0]], "int64"))
    reshaped = emit_kernel(bb, kernels.reshape_indices, indices, plan, shape_of(new_shape)[0])
    return relax.Tuple([reshaped, shape])


def countable(shape: Sequence[Dim]) -> Requirement:
    """The requirement that a sparse tensor can have this shape. No memory depends on it."""
    fits = [product_fits(product(shape[:axis]), shape[axis]) for axis in range(1, len(shape))]
    condition = all_of(*(as_expr(size) >= 0 for size in shape), *fits)
    message = ["the shape ", *describe(shape), " is negative or has more than 2^63 elements"]
    return Requirement(condition, message)


def _as_vector(bb: relax.BlockBuilder, shape: Expr) -> Expr:
    if not isinstance(shape.ty, relax.ShapeType):
        return shape
    return emit_kernel(bb, indexing.from_scalars, shape_of(shape), [shape.ty.ndim], "int64")


def reshape_requirements(
    indices_shape: Sequence[Dim], shape: Sequence[Dim], changes: bool = False
) -> list[Requirement]:
    """What is left to check of a reshape from `shape` that is known to keep the element count."""
    entries, width = indices_shape
    holds = any_of(not changes, equal(entries, 0), all_of(*(as_expr(size) > 0 for size in shape)))
    return [
        equal_shapes("each index", [width], [len(shape)]),
        countable(shape),
        Requirement(holds, ["a shape with no elements cannot hold ", entries, " entries"]),
    ]
