"""SparseToDense."""

from typing import Any

from tvm import relax

from ..ir.scalars import Dim, Expr, dtype_of, is_expr, static
from ..ir.values import shape_of, tensor_type
from ..kernels.sparse import sparse_to_dense as kernels
from .checks import equal_shapes, require, valid_shape, with_sizes
from .definition import Operator
from .kernel_calls import call_kernel, emit_kernel
from .operands import (
    INDEX_DTYPES,
    as_shape,
    as_tensor,
    best_known,
    expect,
    expect_equal,
    shape_length,
    shape_values,
    tensor_shape,
)

SPARSE_TO_DENSE = Operator(
    "sparse_to_dense",
    "sparse_indices: Tensor, output_shape: Shape, sparse_values: Tensor, default_value: Tensor",
)


@SPARSE_TO_DENSE.builder
def sparse_to_dense(
    sparse_indices: Expr,
    output_shape: Any,
    sparse_values: Expr,
    default_value: Any = 0,
    validate_indices: bool = True,
    *,
    node: str = "",
) -> relax.Call:
    """Makes a dense tensor from a sparse one in COO format.

    `sparse_indices` is int32 or int64: `[entries, rank]`, or a scalar or `[entries]` for an output
    of rank 1. `output_shape` is an integer vector, a Relax shape or a list. `sparse_values` is
    `[entries]`, or a scalar for all. With `validate_indices` the indices must be sorted and
    distinct; without, the last duplicate wins. Bounds are always checked. `node` names the call in
    its errors.

    Example: `[[0, 1], [1, 2]]` in `[2, 3]` with values `[7, 8]` gives `[[0, 7, 0], [0, 0, 8]]`.
    """
    if not is_expr(default_value):
        default_value = as_tensor(default_value, dtype_of(sparse_values))
    operands = sparse_indices, as_shape(output_shape), sparse_values, default_value
    return SPARSE_TO_DENSE(*operands, validate_indices=bool(validate_indices), node=node)


def _entries_and_width(indices: Expr) -> list[Dim]:
    shape = tensor_shape(indices, "sparse_indices", [0, 1, 2], INDEX_DTYPES)
    return shape + [1] * (2 - len(shape))


def _output_rank(indices: Expr, output_shape: Expr) -> int:
    width = _entries_and_width(indices)[1]
    length = shape_length(output_shape, "output_shape", INDEX_DTYPES)
    expect_equal(width, length, "each index must have one coordinate for each size of output_shape")
    rank = static(best_known(width, length))
    expect(rank is not None, "sparse_indices or output_shape must fix the rank of the output")
    return rank or 0


@SPARSE_TO_DENSE.relation
def _relation(
    indices: Expr, output_shape: Expr, values: Expr, default: Expr, **_attributes: Any
) -> relax.TensorType:
    shape = shape_values(output_shape, _output_rank(indices, output_shape))
    for count in tensor_shape(values, "sparse_values", [0, 1]):
        expect_equal(
            count, _entries_and_width(indices)[0], "there must be one value for each index"
        )
    tensor_shape(default, "default_value", [0], [dtype_of(values)])
    expect(all((static(size) or 0) >= 0 for size in shape), "output_shape must not be negative")
    return tensor_type(shape, dtype_of(values))


@SPARSE_TO_DENSE.legalization
def _legalize(
    bb: relax.BlockBuilder,
    indices: Expr,
    output_shape: Expr,
    values: Expr,
    default: Expr,
    validate_indices: bool,
    node: str = "",
) -> Expr:
    rank = _output_rank(indices, output_shape)
    entries, width = _entries_and_width(indices)
    if static(length := shape_length(output_shape, "output_shape", INDEX_DTYPES)) is None:
        checked = require(bb, output_shape, [equal_shapes("output_shape", [length], [rank])], node)
        output_shape = bb.match_cast(checked, tensor_type([rank], dtype_of(output_shape)))
    indices, shape = with_sizes(bb, indices, output_shape, "size")
    requirements = [
        equal_shapes("each index", [width], [rank]),
        *(equal_shapes("sparse_values", [count], [entries]) for count in shape_of(values)),
        valid_shape(shape),
    ]
    places = emit_kernel(bb, kernels.dense_places, require(bb, indices, requirements, node), shape)
    return call_kernel(
        bb, kernels.scatter_values, places, shape, values, default, validate_indices, node
    )
