"""Arithmetic on sparse tensors."""

from ... import op
from ...ir.scalars import all_of, any_of, as_expr, describe, equal, is_float, product, select
from ...op.checks import equal_shapes
from ...op.operands import expect
from ..context import Context
from ..library.arithmetic import cast, compute, divide, select_v2, with_number
from ..library.indexing import bincount, flat_positions, gather, positions, scatter, segment_count
from ..library.shapes import column, flatten, permute, vector
from ..library.sparse import SPARSE_RANKS, reorder, require_in_bounds, sparse
from ..registry import converter
from ..values import Value


@converter("SparseTensorDenseMatMul", sizes=[2], ranks={**SPARSE_RANKS, 3: 2})
def sparse_dense_matmul(
    c: Context,
    indices: Value,
    values: Value,
    shape: Value,
    b: Value,
    *,
    adjoint_a: bool = False,
    adjoint_b: bool = False,
) -> Value:
    a = sparse(c, indices, values, shape)
    expect(len(a.shape) == b.rank == 2, "the operands must be matrices")
    outer, inner = (1, 0) if adjoint_a else (0, 1)
    b = permute(c, b, [1, 0]) if adjoint_b else b
    c.require(*equal_shapes("the dense operand", b.shape, [a.shape[inner], b.shape[1]]))
    working = "float32" if b.dtype == "float16" else b.dtype
    picked = gather(c, cast(c, b, DstT=working), column(c, a.indices, inner))
    scaled = compute(
        c, "Mul", picked, c.reshape(cast(c, a.values, DstT=working), [*a.values.shape, 1])
    )
    [rows] = c.new_shape([a.shape[outer]])
    return cast(c, scatter(c, scaled, column(c, a.indices, outer), rows), DstT=b.dtype)


@converter("SparseTensorDenseAdd", sizes=[2], ranks=SPARSE_RANKS)
def sparse_dense_add(c: Context, indices: Value, values: Value, shape: Value, b: Value) -> Value:
    a = sparse(c, indices, values, shape)
    c.require(*equal_shapes("the dense operand", b.shape, a.shape))
    sums = scatter(c, a.values, flat_positions(c, a.indices, b.shape), c.name_size(b.size))
    return compute(c, "AddV2", b, c.reshape(sums, b.shape))


@converter("SparseAdd", sizes=[2, 5])
def sparse_add(c: Context, *operands: Value) -> list[Value]:
    a, b, threshold = sparse(c, *operands[:3]), sparse(c, *operands[3:6]), operands[6]
    expect(threshold.rank == 0, "the threshold must be a scalar")
    c.require(*equal_shapes("the second operand", b.shape, a.shape))
    from_a, from_b = c.apply(op.merge_rows, a.indices, b.indices)
    zero = c.scalar(0, a.values.dtype)
    in_a, in_b = (with_number(c, "GreaterEqual", slots, 0) for slots in (from_a, from_b))
    of_a = c.apply(op.pick, a.values, from_a, zero)
    of_b = c.apply(op.pick, b.values, from_b, zero)
    sums = compute(c, "AddV2", of_a, of_b)
    # As in C, the magnitude of a short integer is an int32, so that of -128 is not negative.
    working = "int32" if sums.dtype in ("int8", "int16") else sums.dtype
    magnitudes = compute(c, "Abs", cast(c, sums, DstT=working))
    large = compute(c, "GreaterEqual", magnitudes, cast(c, threshold, DstT=working))
    kept = positions(
        c,
        select_v2(
            c, compute(c, "LogicalAnd", in_a, in_b), large, compute(c, "LogicalOr", in_a, in_b)
        ),
    )
    # An entry of both has the same index twice, and no index is below the lowest int64.
    lowest = c.scalar(-(2**63), "int64")
    indices = (
        c.apply(op.pick, x.indices, gather(c, slots, kept), lowest)
        for x, slots in ((a, from_a), (b, from_b))
    )
    return [compute(c, "Maximum", *indices), gather(c, sums, kept), vector(a.shape)]


@converter(
    "SparseDenseCwiseMul",
    "SparseDenseCwiseDiv",
    "SparseDenseCwiseAdd",
    sizes=[2],
    ranks=SPARSE_RANKS,
)
def sparse_dense_cwise(
    c: Context, indices: Value, values: Value, shape: Value, dense: Value
) -> Value:
    x = sparse(c, indices, values, shape)
    expect(dense.rank <= len(x.shape), "the dense operand has more axes than the sparse one")
    own = [*[1] * (len(x.shape) - dense.rank), *dense.shape]
    fits = all_of(
        *(any_of(equal(n, 1), equal(n, size)) for n, size in zip(own, x.shape, strict=True))
    )
    aligned = zip(dense.shape, x.shape[len(x.shape) - dense.rank :], strict=True)
    fits = all_of(fits, *(as_expr(n) <= size for n, size in aligned))  # 1 may not become 0
    c.require(fits, ["cannot broadcast ", *describe(dense.shape), " to ", *describe(x.shape)])
    strides = [c.simplify(select(equal(n, 1), 0, product(own[a + 1 :]))) for a, n in enumerate(own)]
    places = c.apply(
        op.weighted_index, c.apply(op.in_bounds, x.indices, x.shape, node=c.node), strides
    )
    others = c.apply(op.pick, flatten(c, dense, dense.rank), places, c.scalar(0, dense.dtype))
    name = c.op.removeprefix("SparseDenseCwise")
    if name == "Div":
        return divide(c, x.values, others)
    return compute(c, name, x.values, others)


@converter("SparseReduceSum", "SparseReduceMax", sizes=[2], ranks=SPARSE_RANKS)
def sparse_reduce(
    c: Context, indices: Value, values: Value, shape: Value, axes: Value, *, keep_dims: bool = False
) -> Value:
    x = sparse(c, indices, values, shape)
    reduced = {c.axis(axis, len(x.shape)) for axis in c.integers(axes, "axes")}
    full = c.new_shape([1 if axis in reduced else size for axis, size in enumerate(x.shape)])
    if c.op.endswith("Max") and is_float(x.values.dtype):  # the order decides whether NaN wins
        x = reorder(c, x)
    is_kept = [int(axis not in reduced) for axis in range(len(full))]
    if sum(is_kept) > 1:  # an index that is out of bounds could fall on another cell
        places = flat_positions(c, compute(c, "Mul", x.indices, vector(is_kept)), full)
    else:
        places = c.apply(op.weighted_index, x.indices, is_kept)
    result = scatter(
        c,
        x.values,
        places,
        c.name_size(product(full)),
        "sum" if c.op.endswith("Sum") else "latest_max",
    )
    return c.reshape(
        result, [size for axis, size in enumerate(full) if keep_dims or axis not in reduced]
    )


@converter("SparseSoftmax", sizes=[2], ranks=SPARSE_RANKS)
def sparse_softmax(c: Context, *operands: Value) -> Value:
    x = reorder(c, sparse(c, *operands))
    expect(len(x.shape) >= 2, "the sparse tensor must have rank 2 or more")
    groups = c.apply(op.run_ids, x.indices, len(x.shape) - 1)
    count = segment_count(c, groups)

    def of_group(data: Value, combiner: str) -> Value:
        return gather(c, c.apply(op.segment_reduce, data, groups, count, combiner=combiner), groups)

    powers = compute(c, "Exp", compute(c, "Sub", x.values, of_group(x.values, "max")))
    return divide(c, powers, of_group(powers, "sum"))


@converter("SparseBincount", sizes=[2, 3])
def sparse_bincount(
    c: Context,
    indices: Value,
    values: Value,
    shape: Value,
    size: Value,
    weights: Value,
    *,
    binary_output: bool = False,
) -> Value:
    x = sparse(c, indices, values, shape)
    require_in_bounds(c, x)
    if len(x.shape) == 1:
        return bincount(c, x.values, None, [], size, weights, binary_output)
    rows = column(c, x.indices, 0)
    return bincount(c, x.values, rows, x.shape[:1], size, weights, binary_output)
