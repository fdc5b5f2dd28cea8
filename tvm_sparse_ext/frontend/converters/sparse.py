"""Operators on sparse tensors."""

from ... import op
from ...ir.scalars import as_expr, describe, equal, product, static
from ...op.reshape import countable
from ..context import Context
from ..library.sparse import shape_operand, sparse_fill_empty_rows
from ..registry import EVERY, SECOND, converter
from ..values import Value


@converter("SparseReshape", sizes=[1, 2], ranks={0: 2, 1: 1, 2: 1})
def sparse_reshape(c: Context, indices: Value, shape: Value, new_shape: Value) -> list[Value]:
    old, new = shape_operand(c, shape), shape_operand(c, new_shape)
    resolved = None
    if isinstance(old, list) and isinstance(new, list):
        c.require(*countable(old))
        c.note_sizes(old)
        old, new = c.sizes(shape), c.sizes(new_shape)
        if [static(size) for size in new[-1:]] == [-1] and c.same_shape(old[:-1], new[:-1]):
            # Feature columns reshape to [batch, -1], which TensorFlow refuses for a batch of 0.
            c.require(
                as_expr(product(new[:-1])) > 0, ["cannot infer a size next to a size of zero"]
            )
            new, new_shape = old, shape
        if all(c.proves(as_expr(size) >= 0) for size in new):
            # Nothing is left to infer, so the shape stays symbolic and costs no kernel.
            resolved = new_shape
            message = ["cannot reshape ", *describe(old), " to ", *describe(new)]
            c.require(equal(product(old), product(new)), message)
        else:
            old, new = shape, new_shape
    new_indices, computed = c.apply(op.sparse_reshape, indices, old, new, node=c.node)
    return [new_indices, resolved or computed]


converter("SparseFillEmptyRows", sizes=[2], ranks={0: 2, 1: 1, 2: 1, 3: 0}, moves=SECOND)(
    sparse_fill_empty_rows
)


@converter("SparseToDense", sizes=[1], ranks={1: 1, 3: 0}, moves=EVERY)
def sparse_to_dense(
    c: Context,
    indices: Value,
    shape: Value,
    values: Value,
    default: Value,
    *,
    validate_indices: bool = True,
) -> Value:
    sizes = shape_operand(c, shape, shape.dtype)
    if isinstance(sizes, list):
        sizes = c.new_shape(sizes)
    return c.apply(
        op.sparse_to_dense, indices, sizes, values, default, validate_indices, node=c.node
    )
