"""Matrix products and diagonals."""

from tvm import relax

from ... import op
from ...op.operands import best_known, expect
from ...tir_utils import static
from ..context import Context
from ..registry import converter
from ..values import Value
from .shapes import permute


def matrix_product(c: Context, x: Value, y: Value, flip_x: bool, flip_y: bool) -> Value:
    expect(x.rank >= 2 and y.rank >= 2, "the operands must have rank 2 or more")
    expect(x.dtype == y.dtype, "the operands must have one dtype")
    x, y = (
        permute(c, m, [*range(m.rank - 2), m.rank - 1, m.rank - 2]) if flip else m
        for m, flip in ((x, flip_x), (y, flip_y))
    )
    depth = best_known(x.shape[-1], y.shape[-2])
    x = c.with_shape(x, [*x.shape[:-1], depth], "the left operand")
    y = c.with_shape(y, [*y.shape[:-2], depth, y.shape[-1]], "the right operand")
    batch = c.common_shape(x.shape[:-2], y.shape[:-2])
    x, y = (c.stretch(m, [*batch, *m.shape[-2:]]) for m in (x, y))
    zero, shape = c.scalar(0, x.dtype), [*batch, x.shape[-2], y.shape[-1]]
    if static(depth) == 0:
        return c.broadcast_to(zero, shape)
    result = c.apply(relax.op.matmul, x, y)
    if static(depth) is None:  # TVM's leaves its result uninitialised at a depth of zero
        return c.apply(relax.op.where, Value.of_elements(depth > 0, "bool"), result, zero)
    return result


@converter("MatMul")
def matmul(
    c: Context, x: Value, y: Value, *, transpose_a: bool = False, transpose_b: bool = False
) -> Value:
    expect(x.rank == y.rank == 2, "the operands must be matrices")
    return matrix_product(c, x, y, transpose_a, transpose_b)


@converter("BatchMatMul", "BatchMatMulV2", "BatchMatMulV3")
def batch_matmul(
    c: Context, x: Value, y: Value, *, adj_x: bool = False, adj_y: bool = False
) -> Value:
    if c.op == "BatchMatMul":
        y = c.with_shape(y, [*x.shape[:-2], *y.shape[-2:]], "the right operand")
    return matrix_product(c, x, y, adj_x, adj_y)


def diagonals(c: Context, k: Value | None) -> list[int]:
    expect(k is None or k.dtype == "int32", "k must be int32")
    return [0] if k is None else c.integers(k, "k")


@converter("MatrixSetDiag", "MatrixSetDiagV2", "MatrixSetDiagV3", "BatchMatrixSetDiag")
def matrix_set_diag(
    c: Context, x: Value, diagonal: Value, k: Value | None = None, *, align: str = "LEFT_LEFT"
) -> Value:
    # Only V3 has `align`, and the reader fills in its default, which is another.
    return c.apply(op.matrix_set_diag, x, diagonal, diagonals(c, k), align, node=c.node)
