"""The structure and the arithmetic of sparse tensors."""

import numpy as np
import tensorflow as tf

from .table import (
    INF,
    LARGE,
    NAN,
    bad,
    case,
    changed,
    coo,
    f32,
    fixed,
    i32,
    i64,
    integers,
    normal,
    raw,
    shuffled,
    sizes,
)


def entries(indices, *shape, values=None):
    indices = i64(indices, -1, len(shape)) if len(indices) else i64([], 0, len(shape))
    return (
        indices,
        1 + np.arange(len(indices), dtype="float32") if values is None else f32(values),
        sizes(*shape),
    )


def parts(sparse):
    return sparse.indices, sparse.values, sparse.dense_shape


SOME, NONE = entries(coo(9, 4, 5), 4, 5), entries([], 4, 5)
MIXED = entries(shuffled(coo(9, 4, 5)), 4, 5)
MANY = entries(shuffled(coo(LARGE, 3000, 70_000)), 3000, 70_000)

case(
    "SparseReorder",
    lambda i, v, s: raw.SparseReorder(input_indices=i, input_values=v, input_shape=s),
    SOME,
    MIXED,
    NONE,
    MANY,
    entries([[1, 1], [0, 2], [1, 1], [0, -1], [-(2**40), 9]], 2, 3),
    bad(SOME[0], f32([1]), SOME[2]),
)
case(
    "SparseConcat",
    lambda *x: raw.SparseConcat(indices=x[::3], values=x[1::3], shapes=x[2::3], concat_dim=-1),
    (*SOME, *MIXED),
    (*NONE, *SOME),
    (*NONE, *NONE),
    bad(*SOME, *entries([], 3, 5)),
    bad(*NONE, *SOME[:2], sizes(4, 0)),
)
case(
    "SparseSlice",
    lambda i, v, s, start, size: raw.SparseSlice(
        indices=i, values=v, shape=s, start=start, size=size
    ),
    (*MIXED, sizes(1, 1), sizes(2, 9)),
    (*MIXED, sizes(9, 0), sizes(2, 5)),
    (*MIXED, sizes(-1, 0), sizes(2, 5)),
    (*NONE, sizes(0, 0), sizes(2, 2)),
    bad(*MIXED, sizes(0, 0), sizes(-1, 2)),
)
case(
    "SparseSplit",
    lambda i, v, s: raw.SparseSplit(split_dim=1, indices=i, values=v, shape=s, num_split=3),
    SOME,
    MIXED,
    NONE,
    bad(*entries([], 4, 2)),
    bad(*SOME[:2], sizes(2, 5)),
)


def derived(i, v, s):
    x = tf.SparseTensor(i, v, s)
    ids = x.with_values(tf.cast(v, tf.int64))
    tensors = [
        tf.sparse.transpose(x, [1, 0]),
        tf.sparse.retain(x, v > 3),
        tf.sparse.from_dense(tf.sparse.to_dense(x)),
        tf.sparse.reset_shape(x),
        tf.sparse.expand_dims(x, 1),
    ]
    return [*map(parts, tensors), tf.sparse.to_indicator(ids, 12)]


case("tf.sparse functions", derived, *((fixed(x[0]), *x[1:]) for x in (SOME, NONE)))

for adjoint_a, adjoint_b in [(False, False), (True, False), (False, True), (True, True)]:
    depth = 4 if adjoint_a else 5
    dense = fixed(normal(*[depth, 3][:: -1 if adjoint_b else 1]))
    case(
        f"SparseTensorDenseMatMul/{adjoint_a}/{adjoint_b}",
        lambda i, v, s, b, x=adjoint_a, y=adjoint_b: raw.SparseTensorDenseMatMul(
            a_indices=i, a_values=v, a_shape=s, b=b, adjoint_a=x, adjoint_b=y
        ),
        (*SOME, dense),
        (*MIXED, dense),
        (*NONE, dense),
        (
            *entries([[1, 1], [1, 1], [0, 0]], 4, 5, values=[1, 2, 0]),
            fixed(changed(changed(dense, (0, 0), INF), (2, 2), INF)),
        ),
        bad(*entries([[0, 5]], 4, 5), dense),
        bad(*entries([[-1, 0]], 4, 5), dense),
        bad(*entries([[0, 0]], 6, 6), dense),
    )
case(
    "SparseTensorDenseMatMul/open",
    lambda i, v, s, b: raw.SparseTensorDenseMatMul(a_indices=i, a_values=v, a_shape=s, b=b),
    (*MIXED, normal(5, 2)),
    (*MANY, normal(70_000, 2)),
    (MIXED[0], i32(MIXED[1]), MIXED[2], integers(-5, 5, 5, 2, dtype="int32")),
)
case(
    "SparseTensorDenseAdd",
    lambda i, v, s, b: raw.SparseTensorDenseAdd(a_indices=i, a_values=v, a_shape=s, b=b),
    (*MIXED, normal(4, 5)),
    (*NONE, normal(4, 5)),
    (*entries([[1, 1], [1, 1]], 4, 5), normal(4, 5)),
    bad(*entries([[0, 5]], 4, 5), normal(4, 5)),
    bad(*SOME, normal(1, 5)),
)
ZERO = f32(0)
case(
    "SparseAdd",
    lambda a, b, c, d, e, f, t: raw.SparseAdd(
        a_indices=a, a_values=b, a_shape=c, b_indices=d, b_values=e, b_shape=f, thresh=t
    ),
    (*SOME, *entries(coo(11, 4, 5), 4, 5), ZERO),
    (*SOME, SOME[0], -SOME[1], SOME[2], ZERO),
    (*SOME, *SOME, f32(9)),
    (*(i64([[0]]), np.int8([-64]), sizes(1)) * 2, np.array(1, "int8")),
    (*entries([[0, 0], [0, 1]], 4, 5, values=[NAN, NAN]), *entries([[0, 0]], 4, 5), ZERO),
    (*entries([[2, 0], [0, 0]], 4, 5), *entries([[0, 0]], 4, 5), ZERO),
    (*entries([[1, 1]] * 700, 4, 5), *entries([[1, 1]] * 300, 4, 5), ZERO),
    (*NONE, *SOME, ZERO),
    (*NONE, *NONE, ZERO),
    (*entries(coo(9000, 200, 99), 200, 99), *entries(coo(7000, 200, 99), 200, 99), ZERO),
    bad(*SOME, *entries([], 4, 6), ZERO),
)
case(
    "SparseDenseCwise",
    lambda i, v, s, d: [
        getattr(raw, f"SparseDenseCwise{name}")(sp_indices=i, sp_values=v, sp_shape=s, dense=d)
        for name in ("Mul", "Div", "Add")
    ],
    (*MIXED, normal(4, 5)),
    (*MIXED, normal(4, 1)),
    (*NONE, normal(1, 1)),
    (*MIXED, normal(5)),
    bad(*MIXED, normal(2, 5)),
    bad(*entries([], 0, 5), normal(1, 1)),
    bad(*entries([[0, 5]], 4, 5), normal(4, 5)),
)
for axes in ([1], [-2, 0], []):
    case(
        f"SparseReduce/{axes}",
        lambda i, v, s, axes=axes: [
            op(
                input_indices=i,
                input_values=v,
                input_shape=s,
                reduction_axes=i32(axes),
                keep_dims=op is raw.SparseReduceSum,
            )
            for op in (raw.SparseReduceSum, raw.SparseReduceMax)
        ],
        MIXED,
        NONE,
        entries(
            [[0, 0], [0, 1], [2, 0], [2, 1], [3, 0], [3, 1]], 4, 5, values=[-3, -2, NAN, 1, 1, NAN]
        ),
        entries([[3, 1], [2, 1], [3, 0], [2, 0]], 4, 5, values=[NAN, 1, 1, NAN]),
        *[entries([[0, 99]], 4, 5), bad(*entries([[9, 0]], 4, 5))] * (axes == [1]),
    )
case(
    "SparseSoftmax",
    lambda i, v, s: raw.SparseSoftmax(sp_indices=i, sp_values=v, sp_shape=s),
    SOME,
    NONE,
    entries([[1, 0], [0, 0], [0, 1]], 2, 2, values=[5, 1, 1]),
    entries([[0, 0], [0, 0], [9, 0]], 2, 2, values=[1, 1, -INF]),
    entries(coo(20, 2, 3, 6), 2, 3, 6),
    bad(*entries([[1]], 2)),
)


# Small graphs that other compilers fail on.
def reshaped_product(i, v, s):
    return tf.sparse.sparse_dense_matmul(
        tf.sparse.reshape(tf.SparseTensor(i, v, s), [3, 4]), normal(4, 2)
    )


case("reshape then multiply", reshaped_product, entries(coo(5, 2, 6), 2, 6))
case(
    "constant to_dense then pad",
    lambda x: (
        x
        + tf.pad(
            tf.compat.v1.sparse_to_dense([[0, 1], [1, 0]], [2, 2], [1.0, 2.0]), [[1, 0], [0, 2]]
        )
    ),
    normal(3, 4),
)
case(
    "densify then gather",
    lambda i, v, s: tf.gather(
        normal(12, 3), tf.sparse.to_dense(tf.SparseTensor(i, tf.cast(v, tf.int32), s))
    ),
    SOME,
    NONE,
)
case(
    "times dense then sum",
    lambda i, v, s, d: tf.sparse.reduce_sum(tf.SparseTensor(i, v, s) * d, 1),
    (*SOME, normal(4, 5)),
)
case(
    "to_dense of a computed shape",
    lambda i, v: tf.compat.v1.sparse_to_dense(i, tf.reduce_max(i, 0) + 1, v),
    (fixed(SOME[0]), SOME[1]),
)
case(
    "safe lookup of nothing",
    lambda i, v, s: tf.nn.safe_embedding_lookup_sparse(
        tf.constant(normal(6, 3)), tf.SparseTensor(i, v, s)
    ),
    (i64([], 0, 2), i64([]), sizes(0, 4)),
    (i64([], 0, 2), i64([]), sizes(3, 0)),
)
