"""The operators that stand beside sparse ones in real models."""

import numpy as np
import tensorflow as tf

from .dense import SPECIAL, each
from .table import INF, LARGE, NAN, bad, case, f32, fixed, i32, i64, integers, normal, raw, sizes

case(
    "UnsortedSegment",
    each(*(f"UnsortedSegment{name}" for name in ("Sum", "Prod", "Max", "Min"))),
    (normal(5, 3), i32([2, 0, -1, 2, 0]), i32(4)),
    (normal(5, 3), i32([0, 0, 1, 3, 3]), i32(4)),
    (f32([[NAN], [1], [-INF], [INF]]), i32([0, 0, 1, 2]), i32(3)),
    (normal(0, 3), i32([]), i32(2)),
    (normal(2, 3, dtype="bfloat16"), i32([2, 0]), i32(4)),
    (np.sign(normal(LARGE, 2)), integers(-5, 999, LARGE, dtype="int32"), i32(999)),
    (normal(2, 0), i32([0, 9]), i32(2)),
    bad(normal(2, 3), i32([0, 4]), i32(4)),
    bad(normal(2, 3), i32([0]), i32(4)),
    bad(normal(0, 3), i32([]), i32(-1)),
    (integers(-9, 9, 2, 3, dtype="int32"), i64([[1, 0, 1], [2, 1, 1]]), i32(4)),
)
case(
    "gather, scale and reduce",
    lambda x, source, target, w: [
        reduce(tf.gather(x, source) * w[:, None], target, 6)
        for reduce in (tf.math.unsorted_segment_sum, tf.math.unsorted_segment_max)
    ],
    (fixed(normal(4, 3)), i64([3, 0, 0, 1]), i64([0, 0, 2, 5]), normal(4)),
    (fixed(normal(4, 3)), i64([3, 0, 0, 1]), i64([5, -1, 2, 5]), normal(4)),
    bad(fixed(normal(4, 3)), i64([3, 4, 0, 1]), i64([5, -1, 2, 5]), normal(4)),
    bad(fixed(normal(4, 3)), i64([3, 0, 0, 1]), i64([6, 0, 2, 5]), normal(4)),
)
case("UniqueWithCounts", each("UniqueWithCounts"), i64([4, 1, 4, 2, 1]), i64([]))
case(
    "ListDiff",
    each("ListDiff"),
    (i32([1, 2, 3, 2, 5]), i32([3, 9, 1, 1])),
    (i32([1]), i32([])),
    (i32([]), i32([1])),
    (i32([]), i32([])),
    (f32([NAN, 0.0, INF, 2, NAN]), f32([NAN, -0.0, INF])),
    bad(i32([[1]]), i32([1])),
)
case(
    "DynamicPartition",
    lambda x, labels: tf.dynamic_partition(x, labels, 3),
    (normal(5, 2), i32([2, 0, 2, 0, 0])),
    (normal(0, 2), i32([])),
    bad(normal(2, 2), i32([0, 3])),
    bad(normal(2, 2), i32([0])),
    (normal(2, 2), i32([[0, 1], [1, 1]])),
)
case(
    "DynamicStitch",
    lambda i, j, x, y: [
        op(indices=[i, j], data=[x, y]) for op in (raw.DynamicStitch, raw.ParallelDynamicStitch)
    ],
    (i32([3, 0]), i32([[1], [2]]), normal(2, 3), normal(2, 1, 3)),
    (i32([]), i32([], 0, 1), normal(0, 3), normal(0, 1, 3)),
    bad(i32([-1, 0]), i32([[1], [2]]), normal(2, 3), normal(2, 1, 3)),
    bad(i32([3, 0]), i32([[1], [2]]), normal(2, 3), normal(2, 1, 2)),
)
case(
    "Bucketize",
    lambda x: raw.Bucketize(input=x, boundaries=[-1, 0, 0, 1.5]),
    SPECIAL,
    f32([]),
    i64([[-1, 0], [1, 2]]),
)
case(
    "bounds",
    each("UpperBound", "LowerBound"),
    (f32([[0, 1, 1, 5], [-INF, 0, 0, 0]]), f32([[1, 9, -1], [0, NAN, -INF]])),
    (f32([], 1, 0), f32([[1]])),
    (f32([[-2, 0, 5]]).astype("bfloat16"), f32([[-3, -1, 1]]).astype("bfloat16")),
    bad(f32([[0], [1]]), f32([[1]])),
)
case(
    "OneHot",
    lambda x, depth: [tf.one_hot(x, depth, 2.0, -1.0, axis) for axis in (-1, 0)],
    (i64([[0, 2], [-1, 3]]), i32(3)),
    (i64([], 0, 2), i32(0)),
    bad(i64([[0]]), i32(-1)),
)
case(
    "Bincount",
    lambda x, size, w: [
        raw.Bincount(arr=x, size=size, weights=w),
        *(raw.DenseBincount(input=x, size=size, weights=w, binary_output=b) for b in (False, True)),
    ],
    (i32([[1, 1, 7], [0, 2, 2]]), i32(3), normal(2, 3)),
    (i32([[1, 1, 7], [0, 2, 2]]), i32(3), normal(0, 0)),
    bad(i32([[1, -1]]), i32(3), normal(1, 2)),
    bad(i32([[1, 1]]), i32(-1), normal(1, 2)),
    (i32([]), i32(2), normal(0)),
)
case(
    "Cumsum",
    lambda x: [tf.cumsum(x, -1), tf.cumsum(x, 0, exclusive=True, reverse=True)],
    normal(3, 4),
    normal(0, 2),
    integers(-9, 9, LARGE, dtype="int32"),
)
case(
    "ScatterNd",
    tf.scatter_nd,
    (fixed(i64([[1, 0], [0, 2], [1, 0]])), normal(3, 2), sizes(2, 3, 2)),
    bad(fixed(i64([[1, 0], [0, 3], [1, 0]])), normal(3, 2), sizes(2, 3, 2)),
    bad(fixed(i64([[1, 0], [0, 2], [1, 0]])), normal(3, 1), sizes(2, 3, 2)),
)
TIES = integers(-3, 3, 2, 3, 400).astype("float32")
case(
    "TopKV2",
    lambda x: tf.math.top_k(x, 3),
    TIES,
    normal(0, 2, 5),
    bad(normal(1, 1, 2)),
    i64([[5, -(2**63), 9, 5]]),
    *(TIES.astype(dtype) for dtype in ("float64", "bfloat16")),
)
case(
    "TopKV2/run-time k",
    tf.math.top_k,
    (TIES, i32(150)),
    (TIES, i32(0)),
    (TIES.astype("float64"), i32(150)),
    bad(TIES, i32(401)),
    bad(TIES, i32(-1)),
)
case(
    "ArgMax",
    lambda x: [tf.argmax(x, 1), tf.argmin(x, -1, tf.int32)],
    TIES,
    bad(normal(2, 0, 1)),
    f32([[1, NAN, 3, 0]]),
)
case(
    "Range",
    tf.range,
    *((i32(a), i32(b), i32(c)) for a, b, c in [(0, 100, 1), (7, -3, -4), (2, 2, 1)]),
    bad(i32(0), i32(5), i32(0)),
    bad(i32(5), i32(0), i32(1)),
    (f32(0.5), f32(2), f32(0.4)),
    bad(f32(2), f32(0), f32(1)),
)
case(
    "Pad",
    lambda x, amounts: [
        tf.pad(x, amounts),
        tf.pad(x, amounts, constant_values=7.0),
        tf.reverse(x, [-1]),
    ],
    (normal(2, 3), fixed(i32([[1, 0], [2, 3]]))),
    (normal(0, 3), fixed(i32([[1, 0], [0, 0]]))),
    bad(normal(2, 3), fixed(i32([[-1, 0], [0, 0]]))),
)
case(
    "more maths",
    each(
        *"Ceil Elu Erf Erfc Expm1 Floor IsFinite IsInf IsNan LeakyRelu Log1p".split(),
        *"Rint Round Selu Sign Softplus Softsign".split(),
    ),
    SPECIAL[:12],
    normal(9, dtype="float64"),
)
case("Reciprocal", each("Reciprocal", "Inv"), normal(9), f32([0, INF]))
case("trigonometry", each("Sin", "Cos", "Tan"), normal(9))
case("ClipByValue", each("ClipByValue"), (SPECIAL, f32(-1), f32(2)))
case("MulNoNan", each("MulNoNan"), (SPECIAL[:10, None], SPECIAL[None, :10]))
case(
    "bits and remainders",
    each("BitwiseAnd", "BitwiseOr", "BitwiseXor", "Mod", "TruncateMod"),
    (i32([[7], [-7]]), i32([[2, -3]])),
)
case("LogSoftmax", tf.nn.log_softmax, normal(3, 5) * 20, normal(0, 5))
for equation, *shapes in [
    ("abc,cde->abde", (2, 3, 4), (4, 2, 5)),
    ("aecd,abcd->acbe", (2, 3, 4, 5), (2, 6, 4, 5)),
    ("...ij,...jk->...ik", (2, 1, 3, 4), (5, 4, 2)),
    ("ab,c->ca", (2, 3), (4,)),
    ("abc->ca", (2, 3, 4)),
]:
    case(
        f"Einsum/{equation}",
        lambda *x, e=equation: raw.Einsum(inputs=x, equation=e),
        tuple(normal(*s) for s in shapes),
    )
case(
    "FusedBatchNorm",
    lambda x, *v: [
        op(x=x, scale=v[0], offset=v[1], mean=v[0], variance=v[1] ** 2, is_training=training)[0]
        for op, training in (
            (raw.FusedBatchNorm, False),
            (raw.FusedBatchNormV2, False),
            (raw.FusedBatchNormV3, True),
        )
    ],
    (normal(2, 2, 3, 4), normal(4), normal(4) + 3),
)

D = f32([[1, 2, 3], [4, 5, 6], [7, 8, 9]])
case(
    "MatrixDiag",
    lambda x: [
        raw.MatrixDiag(diagonal=x),
        raw.MatrixDiagV2(diagonal=x, k=[-1, 1], num_rows=-1, num_cols=-1, padding_value=9.0),
        *(
            raw.MatrixDiagV3(diagonal=x, k=k, num_rows=r, num_cols=c, padding_value=0.0)
            for k, r, c in [(1, -1, -1), (0, 3, 5), ([-2, 0], -1, 4)]
        ),
    ],
    D,
    bad(normal(3, 2)),
)
case(
    "MatrixDiagPart",
    lambda x: [
        raw.MatrixDiagPart(input=x),
        raw.MatrixDiagPartV2(input=x, k=[-1, 1], padding_value=0.0),
        *(
            raw.MatrixDiagPartV3(input=x, k=k, padding_value=-1.0, align=a)
            for k, a in [([-1, 1], "RIGHT_LEFT"), ([-2, 0], "LEFT_RIGHT"), ([1, 1], "RIGHT_LEFT")]
        ),
    ],
    D,
    normal(5, 3),
    normal(0, 3, 4),
    bad(normal(2, 3)),
)
case(
    "MatrixBandPart",
    tf.linalg.band_part,
    *((normal(2, 3, 4), i64(a), i64(b)) for a, b in [(1, 0), (-1, 1), (0, -1)]),
    bad(normal(2, 3, 4), i64(4), i64(0)),
)


def conditional(x, ids):
    def taken():
        picked = tf.gather(x, ids)
        return tf.cond(
            tf.size(ids) > 2, lambda: tf.reduce_sum(picked, keepdims=True), lambda: picked
        ), tf.size(ids)

    def other():
        with tf.control_dependencies([tf.Assert(x[0] < -1, ["too close"])]):
            return x * 2, tf.constant(0)

    return tf.cond(x[0] > 0, taken, other)


case(
    "If",
    conditional,
    (f32([1, 2]), i32([1, 1])),
    (f32([1, 2]), i32([1, 1, 0])),
    (f32([-2, 2, 3]), i32([99])),
    bad(f32([1, 2]), i32([99])),
    bad(f32([-0.5]), i32([0])),
)
WIDE_RANGE = np.concatenate(
    [np.geomspace(1e-37, 1e38, 999), np.linspace(0, 9, 999)], dtype="float32"
)
case("logarithms", each("Log", "Log1p"), WIDE_RANGE, f32([0, -0.0, -0.5, -1, -2, INF, -INF, NAN]))
case(
    "error functions",
    each("Erf", "Erfc", "Softplus"),
    np.concatenate([-WIDE_RANGE[999:], WIDE_RANGE[999:]]),
)
case(
    "bad_indices_policy",
    lambda x, indices, updates: [
        raw.GatherNd(params=x, indices=indices, bad_indices_policy="IGNORE"),
        raw.ScatterNd(
            indices=indices, updates=updates, shape=tf.shape(x), bad_indices_policy="IGNORE"
        ),
    ],
    (normal(2, 3, 2), fixed(i32([[1, 2], [0, 3], [-1, 0], [2, 0], [1, 2]])), normal(5, 2)),
    (normal(2, 3, 2), fixed(i32([[1, 2], [0, 2**31 - 1], [1, -1], [0, 0], [0, 1]])), normal(5, 2)),
    (normal(2, 3, 2), fixed(i32([], 0, 2)), normal(0, 2)),
    (normal(2, 3, 2) > 0, fixed(i32([[1, 2], [0, 3], [1, 2]])), normal(3, 2) > 0),
)
case(
    "bad_indices_policy/ERROR",
    lambda x, indices: raw.GatherNd(params=x, indices=indices, bad_indices_policy="ERROR"),
    (normal(2), fixed(i64([[1]]))),
    bad(normal(2), fixed(i64([[2]]))),
)
