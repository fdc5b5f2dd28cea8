"""Matrix products and diagonals."""

from ... import op
from ...ir.scalars import all_of, any_of, describe, equal, maximum, product, select
from ...op.diagonal import band_ends
from ...op.operands import expect
from ..context import Context
from ..library.arithmetic import cast, compute, select_v2
from ..library.reductions import matrix_product
from ..library.shapes import flatten, iota
from ..registry import EVERY, converter
from ..values import Value


@converter("MatMul", ignores=["grad_a", "grad_b"], ranks={0: 2, 1: 2})
def matmul(
    c: Context, x: Value, y: Value, *, transpose_a: bool = False, transpose_b: bool = False
) -> Value:
    expect(x.rank == y.rank == 2, "the operands must be matrices")
    return matrix_product(c, x, y, transpose_a, transpose_b)


@converter("BatchMatMul", "BatchMatMulV2", "BatchMatMulV3", ignores=["grad_x", "grad_y"])
def batch_matmul(
    c: Context, x: Value, y: Value, *, adj_x: bool = False, adj_y: bool = False, Tout: str = ""
) -> Value:
    if Tout:
        x, y = cast(c, x, DstT=Tout), cast(c, y, DstT=Tout)
    if c.op == "BatchMatMul":
        y = c.with_shape(y, [*x.shape[:-2], *y.shape[-2:]], "the right operand")
    return matrix_product(c, x, y, adj_x, adj_y)


def diagonals(c: Context, k: Value | None) -> list[int]:
    expect(k is None or k.dtype == "int32", "k must be int32")
    return [0] if k is None else c.integers(k, "k")


@converter("MatrixSetDiag", "MatrixSetDiagV2", "MatrixSetDiagV3", moves=EVERY)
def matrix_set_diag(
    c: Context, x: Value, diagonal: Value, k: Value | None = None, *, align: str = "LEFT_LEFT"
) -> Value:
    # Only V3 has `align`. Its default differs from this one, but the reader fills that in.
    return c.apply(op.matrix_set_diag, x, diagonal, diagonals(c, k), align, node=c.node)


@converter("MatrixDiagPart", "MatrixDiagPartV2", "MatrixDiagPartV3")
def matrix_diag_part(
    c: Context,
    x: Value,
    k: Value | None = None,
    padding: Value | None = None,
    *,
    align: str = "LEFT_LEFT",
) -> Value:
    band, padding = diagonals(c, k), padding or c.scalar(0, x.dtype)
    return c.apply(op.matrix_diag_part, x, padding, band, align, node=c.node)


@converter("MatrixDiag", "MatrixDiagV2", "MatrixDiagV3", sizes=[2, 3])
def matrix_diag(c: Context, diagonal: Value, *rest: Value, align: str = "LEFT_LEFT") -> Value:
    low, high = band_ends(diagonals(c, rest[0] if rest else None))
    packed = 1 if low == high else 2  # the axes that hold the diagonals
    expect(diagonal.rank >= packed, f"the diagonals must have rank {packed} or more")
    given = [c.size(size) for size in rest[1:3]] or [-1, -1]
    least = [diagonal.shape[-1] - min(high, 0), diagonal.shape[-1] + max(low, 0)]
    is_open = [equal(size, -1) for size in given]
    sizes = [
        c.simplify(select(all_of(*is_open), maximum(*least), select(flag, own, size)))
        for flag, own, size in zip(is_open, least, given, strict=True)
    ]
    large_enough = all_of(*(size >= own for size, own in zip(sizes, least, strict=True)))
    message = ["the diagonals do not fit a matrix of ", *describe(sizes)]
    c.require(all_of(large_enough, any_of(*map(equal, sizes, least))), message)
    padding = rest[3] if rest else c.scalar(0, diagonal.dtype)
    expect(padding.rank == 0, "the padding must be a scalar")
    matrices = c.broadcast_to(padding, c.new_shape([*diagonal.shape[:-packed], *sizes]))
    return c.apply(op.matrix_set_diag, matrices, diagonal, (low, high), align, node=c.node)


@converter("MatrixBandPart", sizes=[1, 2])
def matrix_band_part(c: Context, x: Value, lower: Value, upper: Value) -> Value:
    expect(x.rank >= 2, "the input must have rank 2 or more")
    rows, columns = x.shape[-2:]
    below, above = c.size(lower), c.size(upper)
    message = ["a band of ", *describe([below, above]), " exceeds ", *describe([rows, columns])]
    c.require(all_of(below <= rows, above <= columns), message)
    offsets = compute(c, "Sub", iota(c, columns), c.reshape(iota(c, rows), [rows, 1]))
    ends = select(below < 0, -rows, -below), select(above < 0, columns, above)
    first, last = (Value.of_elements(c.simplify(end), "int64") for end in ends)
    inside = compute(
        c,
        "LogicalAnd",
        compute(c, "GreaterEqual", offsets, first),
        compute(c, "LessEqual", offsets, last),
    )
    return select_v2(c, inside, x, c.scalar(0, x.dtype))


@converter("Diag")
def diag(c: Context, x: Value) -> Value:
    expect(x.rank > 0, "the diagonal must not be a scalar")
    return c.reshape(matrix_diag(c, flatten(c, x, x.rank)), [*x.shape, *x.shape])


@converter("DiagPart")
def diag_part(c: Context, x: Value) -> Value:
    expect(x.rank > 0 and x.rank % 2 == 0, "the input must have an even rank")
    half = x.shape[: x.rank // 2]
    square = c.reshape(
        c.with_shape(x, [*half, *half], "the input"), [c.name_size(product(half))] * 2
    )
    return c.reshape(c.relabel(matrix_diag_part(c, square), square.shape[:1]), half)
