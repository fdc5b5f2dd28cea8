"""Element-wise operators, reductions and matrix products."""

import numpy as np
import tensorflow as tf
from tensorflow.python.framework import op_def_registry

from .table import INF, NAN, bad, case, changed, f32, fixed, i32, integers, normal, raw

SPECIAL = f32([NAN, INF, -INF, 0.0, -0.0, 1e-4, -0.3, 0.5, 1.5, -2.5, 7, -20, 80, -80, 100, -120])
EMPTY = f32([])


def each(*names):
    """One function that applies each of these operators to the same operands."""

    def apply(name, operands):
        arguments = op_def_registry.get(name).input_arg
        return getattr(raw, name)(**{a.name: x for a, x in zip(arguments, operands, strict=True)})

    return lambda *operands: [apply(name, operands) for name in names]


case(
    "unary",
    each(*"Neg Square Sqrt Rsqrt Log Abs Tanh Sigmoid Relu Relu6".split()),
    SPECIAL,
    EMPTY,
    normal(200_000) * 4,
    normal(9, dtype="float64"),
    normal(9, dtype="float16"),
)
case("Exp", each("Exp"), SPECIAL[:-4], f32([88.7]), f32([-87]), f32([89, -200]), normal(999))
PAIRS = SPECIAL[:, None], SPECIAL[None]
case(
    "binary",
    each(*"Add AddV2 Sub Mul RealDiv Div DivNoNan Maximum Minimum SquaredDifference".split()),
    (SPECIAL[:10, None], SPECIAL[None, :10]),
    (normal(3, 4), normal(1, 4)),
    (normal(1, 1), normal(3, 4)),
    (normal(0, 4), normal(1, 4)),
    bad(normal(2, 4), normal(3, 4)),
)
case(
    "Pow",
    lambda x, y: (x**y, x**2, x**3),
    (np.abs(normal(5)), normal(5)),
    (SPECIAL[:11], f32([0, -2, 3, -1, -1, 2, 3, NAN, -INF, 0.5, -3])),
)
case("GELU", lambda x: tf.nn.gelu(x, approximate=True), normal(99) * 3, SPECIAL[:10])
COMPARISONS = each(*"Equal NotEqual Less LessEqual Greater GreaterEqual".split())
case("comparisons", COMPARISONS, PAIRS, (integers(-2, 2, 5, 1), integers(-2, 2, 1, 6)))
# Not `~c` itself, which TensorFlow turns into the opposite comparison when it serves a graph.
case("negated comparisons", lambda x, y: [~(c | c) for c in COMPARISONS(x, y)], PAIRS)
TRUTHS = np.array([[False], [True]]), np.array([[False, True]])
case(
    "logical",
    lambda x, y: [*each("LogicalAnd", "LogicalOr", "Equal", "NotEqual")(x, y), ~x],
    TRUTHS,
)
case(
    "integer division",
    each("FloorDiv", "FloorMod", "TruncateDiv", "Div"),
    (i32([[7], [-7], [0], [2**31 - 1]]), i32([[2, -2, 7, -1]])),
    bad(i32([[7]]), i32([[2, 0]])),
    (i32([], 0, 1), i32([[0]])),
    (np.array([[200]], "uint8"), np.array([[7]], "uint8")),
)
case("float division", each("FloorDiv", "FloorMod"), (f32([[7.5], [-7.5]]), f32([[2, -2, 0.5]])))
case(
    "AddN",
    lambda x, y: tf.add_n([x, y, x]),
    (normal(2, 3), normal(2, 3)),
    bad(normal(2, 3), normal(1, 3)),
)
case(
    "BiasAdd",
    lambda x, b: (tf.nn.bias_add(x, b), raw.BiasAdd(value=x, bias=b, data_format="NCHW")),
    (normal(2, 3, 3), normal(3)),
    bad(normal(2, 3, 3), normal(1)),
)
case(
    "Cast",
    lambda x: [tf.cast(x, dtype) for dtype in ("bool", "int8", "int64", "float16", "float64")],
    f32([0, -0.0, 1.9, -1.9, 100]),
    i32([0, 1, -1, 300]),
    np.array([True, False]),
)
case(
    "Cast/Truncate",
    lambda x: [
        tf.cast(raw.Cast(x=x, DstT=dtype, Truncate=True), "float64") - tf.cast(x, "float64")
        for dtype in ("float32", "float16", "bfloat16")
    ],
    *(
        np.append(normal(64) * 99, SPECIAL[:5]).astype(dtype)
        for dtype in ("float32", "float64", "float16")
    ),
)
case("Cast/NaN", lambda x: tf.cast(x, tf.bool), SPECIAL)
case(
    "Select",
    lambda condition, x, y: raw.Select(condition=condition, x=x, y=y),
    (np.array([True, False]), normal(2, 3), -normal(2, 3)),
    bad(np.array([True]), normal(2, 3), normal(2, 3)),
    bad(np.array([True, False]), normal(2, 3), normal(2, 1)),
    (np.array(False), normal(2), -normal(2)),
    (normal(2, 3) > 0, normal(2, 3), -normal(2, 3)),
)
case(
    "SelectV2",
    each("SelectV2"),
    (normal(2, 1) > 0, normal(1, 3), f32(5)),
    bad(normal(2, 2) > 0, normal(1, 3), f32(5)),
)

REDUCTIONS = [tf.reduce_sum, tf.reduce_mean, tf.reduce_prod, tf.reduce_max, tf.reduce_min]
for axes in ([0], [-1], [0, 2], [0, 1, 2]):
    case(
        f"reductions/{axes}",
        lambda x, axes=axes: [reduce(x, axes, keepdims=len(axes) == 2) for reduce in REDUCTIONS],
        normal(3, 4, 5),
        np.where(normal(3, 2, 70) > 2, NAN, 1).astype("float32"),
        normal(0, 2, 0),
        np.sign(normal(300, 2, 300)),
    )
case(
    "reductions/integers",
    lambda x: [reduce(x, 1) for reduce in REDUCTIONS],
    integers(-9, 9, 3, 5),
    integers(-9, 9, 3, 5, dtype="uint64"),
)
case("reductions/long", tf.reduce_sum, np.abs(normal(1_000_003)))
case(
    "reductions/bool",
    lambda x: [tf.reduce_all(x, 0), tf.reduce_any(x, 1)],
    normal(3, 90) > -1.5,
    normal(0, 2) > 0,
)
case(
    "Softmax",
    tf.nn.softmax,
    normal(4, 3) * 30,
    normal(4, 3, dtype="bfloat16"),
    f32([[-INF, 0, 1], [-INF, -INF, -INF]]),
    normal(0, 3),
    normal(700, 301),
)

case(
    "MatMul",
    lambda x, y: (x @ y, tf.matmul(y, x, transpose_a=True, transpose_b=True)),
    (normal(3, 4), normal(4, 5)),
    (normal(0, 4), normal(4, 5)),
    (normal(3, 0), normal(0, 5)),
    (normal(101, 300), normal(300, 133)),
    bad(normal(3, 4), normal(1, 5)),
    (integers(-5, 5, 3, 4, dtype="int32"), integers(-5, 5, 4, 2, dtype="int32")),
    (normal(7, 9, dtype="float64"), normal(9, 11, dtype="float64")),
    *((np.ones((2, 5000), dtype), np.ones((5000, 3), dtype)) for dtype in ("float16", "bfloat16")),
)
for units in (1, 3, 16, 17, 80, 130):
    case(
        f"dense layer/{units}",
        lambda x, units=units: [
            activation(tf.ensure_shape(x, [None, 270]) @ normal(270, units) + normal(units))
            for activation in (tf.nn.relu, lambda y: y)
        ],
        normal(1, 270),
        normal(203, 270),
    )
case(
    "dense layer/activations",
    lambda x: [
        f(x @ normal(5, 4 + i) + normal(1, 4 + i))
        for i, f in enumerate((tf.sigmoid, tf.tanh, tf.nn.relu6))
    ],
    fixed(normal(9, 5)),
)
case(
    "BatchMatMulV2",
    lambda x, y: (x @ y, tf.matmul(x, x, adjoint_b=True)),
    (normal(2, 3, 4), normal(2, 4, 5)),
    (normal(1, 3, 4), normal(2, 4, 5)),
    bad(normal(3, 3, 4), normal(2, 4, 5)),
    (normal(2, 3, 4), normal(4, 5)),
)
case(
    "BatchMatMul",
    lambda x, y: (raw.BatchMatMul(x=x, y=y), raw.BatchMatMulV3(x=x, y=y, Tout=tf.float32)),
    (normal(2, 3, 4), normal(2, 4, 5)),
    bad(normal(1, 3, 4), normal(2, 4, 5)),
)
case(
    "BatchMatMulV3/Tout",
    lambda x, y: raw.BatchMatMulV3(x=x, y=y, Tout="int32" if x.dtype.is_integer else x.dtype),
    (integers(-128, 128, 2, 3, 40, dtype="int8"), integers(-128, 128, 1, 40, 5, dtype="int8")),
    (integers(0, 256, 2, 3, 4, dtype="uint8"), integers(-128, 128, 2, 4, 5, dtype="int8")),
    (normal(2, 3, 4, dtype="bfloat16"), integers(-2, 3, 2, 4, 5, dtype="int8")),
)


def overflowing(x, y):
    """What a compiler gets wrong if it takes it that integers never wrap."""
    big = x.dtype.max // 3
    results = [x * big % big, x * 4 // 4, x + 1 > x, x - 1 < x, x + y < x, (x + y) - y, x * 2 == 0]
    results += [x * 6 % 3, tf.cast(x * y, tf.float64), tf.cast(tf.cast(x, tf.int8), x.dtype)]
    if x.dtype.is_unsigned:
        return results
    pairs = tf.reshape(tf.abs(x), [-1, 2])
    return [*results, -x < 0, tf.abs(x) < 0, tf.square(x) < 0, tf.reduce_sum(pairs, 1) < 0]


def extremes(dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    x = np.array([low, high, 0, 1, high // 2 + 3, high - 1, low + 1, 77] * 5, dtype)
    return x, x[::-1].copy()


case("integer overflow", overflowing, *map(extremes, ("int64", "int32", "uint64", "uint32")))


def short_rows(x):
    """Rows of a static length are cut into vectors, which overlap where they must."""
    results = []
    for width in (8, 13, 16, 50, 64):
        rows = tf.reshape(x[: tf.size(x) // (3 * width) * 3 * width], [-1, 3, width])
        scaled = tf.where(rows > 0, tf.exp(rows), rows / tf.reduce_max(rows, 2, keepdims=True))
        results += [scaled, tf.reduce_min(scaled, 1), tf.abs(rows) @ np.abs(normal(width, 1))]
    results += [tf.linalg.band_part(rows, 2, 1), tf.where((rows > 0) & (scaled < 2), rows, 5.0)]
    return results


case("short rows", short_rows, changed(normal(60_000), 777, NAN), normal(200), EMPTY)


def narrowed(x):
    """Each step rounds, although all are fused."""
    halves = [tf.cast(x, dtype) for dtype in ("float16", "bfloat16")]
    return [tf.cast(y, "float32") - x for half in halves for y in (half, half * 3 + 1, half > 1)]


case("narrow floats", narrowed, f32([1.001, 3.14159, 1000.7, -0.3337, 1 + 2**-8, NAN, INF]), EMPTY)
