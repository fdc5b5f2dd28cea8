"""SparseReshape, SparseFillEmptyRows, MatrixSetDiag and SparseToDense."""

import numpy as np
import tensorflow as tf

from .table import (
    DEEP,
    LARGE,
    VALUE_DTYPES,
    bad,
    case,
    changed,
    coo,
    f32,
    fixed,
    i32,
    i64,
    normal,
    raw,
    shuffled,
    sizes,
)


def reshape(indices, shape, new_shape):
    return raw.SparseReshape(input_indices=indices, input_shape=shape, new_shape=new_shape)


TWO = i64([[0, 1], [1, 2]])
NONE = i64([], 0, 2)
case(
    "SparseReshape",
    reshape,
    (TWO, sizes(2, 3), sizes(3, -1)),
    (i64([[0, 5]]), sizes(2, 3), sizes(3, 2)),
    (i64([[0, 5]]), sizes(2, 3), sizes(2, -1)),
    (i64([[5, 0]]), sizes(2, 3), sizes(3, 2)),
    (i64([[-1, 0]]), sizes(2, 3), sizes(3, 2)),
    *(bad(TWO, sizes(2, 3), sizes(*new)) for new in ([-1, -1], [-2, 3], [4, -1], [4, 2], [0, 3])),
    (NONE, sizes(0, 3), sizes(-1, 2)),
    (NONE, sizes(0, 3), sizes(7, 0)),
    bad(NONE, sizes(0, 3), sizes(0, -1)),
    bad(i64([[0, 0]]), sizes(0, 3), sizes(3, 0)),
    (i64([[0, 0]]), sizes(0, 3), sizes(0, 3)),
    bad(TWO, sizes(-2, -3), sizes(3, 2)),
    bad(TWO, sizes(2**32, 2**31), sizes(2**31, 2**32)),
    (i64([[2**20 - 1, 2**20 - 3], [2**11, 5]]), sizes(2**20, 2**20), sizes(-1, 2**33)),
    (i64([[2**31 - 1, 2**31 - 2], [0, 2**31 - 1]]), sizes(3**19, 3**20), sizes(3**9, -1)),
    (coo(LARGE, 9000, 77), sizes(9000, 77), sizes(-1, 33)),
)
case(
    "SparseReshape/ranks",
    reshape,
    (i64([[0, 0]]), sizes(1, 1), sizes()),
    (i64([], 1, 0), sizes(), sizes(1, 1)),
    (coo(9, 2, 3, 4), sizes(2, 3, 4), sizes(-1)),
    (coo(9, 24), sizes(24), sizes(2, 1, -1, 2, 3)),
    (coo(9, 4, 64), sizes(4, 64), sizes(*[2, 1] * 8)),
    bad(i64([], 0, 3), sizes(2, 3), sizes(3, 2)),
    bad(TWO, sizes(2, 3), i64(6)),
)
case(
    "SparseReshape/open ranks",
    reshape,
    (coo(9, 2, 3, 4), i64([2, 3, 4]), i64([4, -1])),
    (i64([[0, 5], [-1, 0]]), i64([2, 3]), i64([2, 3])),
    (i64([[0, 5], [-1, 0]]), i64([2, 3]), i64([3, 1, 2])),
    bad(TWO, i64([6]), i64([3, 2])),
)
case(
    "SparseReshape/symbolic",
    lambda indices, shape: reshape(indices, shape, [shape[0] * shape[1], shape[2]]),
    (coo(9, 2, 3, 4), sizes(2, 3, 4)),
    bad(coo(9, 2, 3, 4), sizes(-2, -3, 4)),
    bad(coo(9, 2, 3, 4), sizes(2, 0, 4)),
)


def fill(indices, values, shape, default):
    return raw.SparseFillEmptyRows(
        indices=indices, values=values, dense_shape=shape, default_value=default
    )


def filling(indices, *shape, default=None):
    return (
        i64(indices),
        np.arange(1, len(indices) + 1) * 10,
        sizes(*shape),
        i64(-1) if default is None else default,
    )


MANY = coo(LARGE, 120_000, 9)
case(
    "SparseFillEmptyRows",
    fill,
    filling([[0, 1], [2, 0]], 4, 3),
    filling([[2, 2], [0, 1], [2, 0], [0, 0]], 3, 3),
    filling([[1, 0], [0, 0]], 2, 2),
    filling([[1, 1], [1, 1]], 2, 3),
    filling(NONE, 2, 3),
    filling(NONE, 2, 0),
    filling(NONE, 0, 3),
    filling([[0, 99], [0, -5]], 2, 3),
    filling([[0, 99], [0, -5]], 2, -3),
    filling([[0, 1], [2, 0]], 4, 2**62),
    bad(*filling([[0, 0], [-1, 0]], 2, 3)),
    bad(*filling([[0, 0], [2, 0]], 2, 3)),
    bad(*filling([[0, 0], [1, 0]], 0, 3)),
    bad(*filling(NONE, -1, 3)),
    bad(TWO, i64([1, 2, 3]), sizes(2, 3), i64(0)),
    filling(MANY, 120_007, 9),
    filling(shuffled(MANY), 120_007, 9),
    bad(*filling(changed(MANY, (DEEP, 0), 120_007), 120_007, 9)),
)
case(
    "SparseFillEmptyRows/ranks",
    fill,
    filling([[1]], 3),
    filling(coo(7, 6, 2, 3), 6, 2, 3),
    (TWO, i64([1, 2]), i64([4, 3]), i64(0)),
    bad(*filling([[0, 0, 0]], 2, 3)),
    bad(TWO, i64([[1], [2]]), sizes(2, 3), i64(0)),
    bad(*filling(TWO, 2, 3, default=i64([0]))),
)


def to_dense(validate):
    def function(indices, shape, values, default):
        return raw.SparseToDense(
            sparse_indices=indices,
            output_shape=shape,
            sparse_values=values,
            default_value=default,
            validate_indices=validate,
        )

    return function


ZERO, PAIR = i64(0), i64([7, 8])
BIG = coo(LARGE, 700, 600), sizes(700, 600), np.arange(LARGE), i64(-1)
for validate in (True, False):
    unordered = bad if validate else lambda *row: row
    case(
        f"SparseToDense/validate={validate}",
        to_dense(validate),
        (TWO, sizes(2, 3), PAIR, ZERO),
        unordered(i64([[1, 0], [0, 2]]), sizes(2, 3), PAIR, ZERO),
        bad(i64([[0, 3], [1, 1]]), sizes(2, 3), PAIR, ZERO),
        (NONE, sizes(2, 2), i64([]), i64(5)),
        (NONE, sizes(0, 2), i64([]), i64(5)),
        bad(NONE, sizes(-1, 2), i64([]), ZERO),
        bad(TWO, sizes(2, 3), i64([7]), ZERO),
        BIG,
        unordered(changed(BIG[0], DEEP, BIG[0][5]), *BIG[1:]),
        unordered(shuffled(BIG[0] // 2), *BIG[1:]),
        bad(changed(BIG[0], (DEEP, 1), 600), *BIG[1:]),
    )
    case(
        f"SparseToDense/vectors/validate={validate}",
        to_dense(validate),
        unordered(i64([3, 1]), sizes(4), PAIR, ZERO),
        unordered(i64([1, 1]), sizes(4), PAIR, ZERO),
        bad(i64([1, 4]), sizes(4), PAIR, ZERO),
        bad(i64([-1, 2]), sizes(4), PAIR, ZERO),
        unordered(fixed(i64([], 2, 0)), sizes(), PAIR, ZERO),
    )
case(
    "SparseToDense/ranks",
    to_dense(True),
    (i64(2), sizes(4), i64(7), ZERO),
    (i64(2), sizes(4), i64([7]), ZERO),
    (TWO, sizes(2, 3), i64(7), ZERO),
    (i32(coo(9, 2, 3, 4)), sizes(2, 3, 4, dtype=np.int32), normal(9), f32(0.5)),
    (fixed(TWO), i64([2, 3]), PAIR, ZERO),
    bad(i64([1, 2]), sizes(2, 3), i64(7), ZERO),
    bad(i64([]), sizes(2, 2), i64([]), ZERO),
    bad(i64(2), i64(4), i64(7), ZERO),
    bad(TWO, sizes(2, 3), PAIR, i64([0])),
    bad(i64([[[0, 1]]]), sizes(2, 3), i64(7), ZERO),
)


def set_diag(k, align="RIGHT_LEFT"):
    return lambda x, diagonal: raw.MatrixSetDiagV3(input=x, diagonal=diagonal, k=k, align=align)


case(
    "MatrixSetDiag",
    lambda x, diagonal: raw.MatrixSetDiag(input=x, diagonal=diagonal),
    (normal(3, 2), normal(2)),
    (normal(0, 0), normal(0)),
    (normal(0, 3), normal(0)),
    bad(normal(3, 2), normal(1)),
    bad(normal(3, 2), normal(3)),
    (normal(0, 2, 3), normal(0, 2)),
    (normal(40, 70, 60), normal(40, 60)),
    bad(normal(0, 2, 3), normal(0, 3)),
    bad(normal(4, 2, 3), normal(1, 2)),
    bad(normal(3), normal(3)),
)
case(
    "MatrixSetDiagV2",
    lambda x, diagonal: raw.MatrixSetDiagV2(input=x, diagonal=diagonal, k=[-1, 1]),
    (normal(3, 3), normal(3, 3)),
)
for align in ("RIGHT_LEFT", "LEFT_LEFT", "LEFT_RIGHT", "RIGHT_RIGHT"):
    case(
        f"MatrixSetDiagV3/{align}",
        lambda x, near, far, align=align: (
            set_diag([-1, 1], align)(x, near),
            set_diag([-5, 4], align)(x, far),
        ),
        (normal(2, 7, 7), normal(2, 3, 7), normal(2, 10, 7)),
        (normal(1, 6, 9), normal(1, 3, 6), normal(1, 10, 6)),
        bad(normal(1, 5, 5), normal(1, 3, 5), normal(1, 10, 5)),
    )
for k in (1, [1], [1, 1]):
    case(
        f"MatrixSetDiagV3/k={k}",
        set_diag(k),
        (normal(2, 3), normal(2)),
        (normal(0, 3), normal(0)),
        bad(normal(2, 3), normal(1, 2)),
    )
case(
    "MatrixSetDiagV3/above",
    set_diag([1, 3]),
    (normal(2, 4), normal(3, 2)),
    (normal(5, 4), normal(3, 3)),
)
case("MatrixSetDiagV3/below", set_diag([-3, -2], "LEFT_RIGHT"), (normal(5, 2), normal(2, 2)))
for k in (3, -2):
    case(f"MatrixSetDiagV3/bad k={k}", set_diag(k), bad(normal(2, 3), normal(2)))


def all_four(indices, values, shape, default):
    """Reshape, a data-dependent slice, fill-empty-rows, to-dense and set-diag."""
    indices, shape = reshape(indices, shape, [-1, 4])
    kept = tf.reshape(tf.where(indices[:, 1] < 3), [-1])
    indices, values, empty, _ = fill(
        tf.gather(indices, kept), tf.gather(values, kept), shape, default
    )
    dense = to_dense(True)(indices, shape, values, tf.zeros_like(default))
    return tf.linalg.set_diag(dense, dense[:4, 0]), empty


case(
    "chain",
    all_four,
    (coo(5, 2, 6), normal(5), sizes(2, 6), f32(-1)),
    (coo(300, 50, 40), normal(300), sizes(50, 40), f32(-1)),
    (NONE, normal(0), sizes(4, 2), f32(-1)),
    (NONE, normal(0), sizes(0, 2), f32(-1)),
    bad(coo(5, 3, 3), normal(5), sizes(3, 3), f32(-1)),
    bad(shuffled(coo(20, 4, 6)), normal(20), sizes(4, 6), f32(-1)),
)


def moves_values(indices, values, shape, default):
    indices, values, _, _ = fill(indices, values, shape, default)
    dense = to_dense(True)(indices, shape, values, default)
    return values, tf.linalg.set_diag(dense, values[:3])


for dtype in VALUE_DTYPES:
    values = (
        np.array([0, 1, -2, 100, -(2**40) - 1])
        .astype(dtype if dtype != "float16" else "int8")
        .astype(dtype)
    )
    case(f"dtypes/{dtype}", moves_values, (coo(5, 7, 3), values, sizes(7, 3), values[2, ...]))
