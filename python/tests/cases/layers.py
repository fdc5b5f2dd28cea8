"""Convolutions, pooling, losses, quantisation and other dense layers."""

import numpy as np
import tensorflow as tf

from .table import INF, NAN, bad, case, changed, f32, fixed, i32, i64, integers, normal, raw, sizes

FILTERS, IMAGE = normal(2, 3, 4, 6), normal(2, 7, 9, 4)
EXPLICIT = [[0, 0], [1, 2], [0, 3], [0, 0]]


def convolutions(x):
    return [
        tf.nn.conv2d(x, FILTERS, [1, 2, 2, 1], "SAME"),
        tf.nn.conv2d(x, FILTERS, 1, "VALID", dilations=[1, 2, 2, 1]),
        tf.nn.conv2d(x, FILTERS[:1, :1], 1, EXPLICIT),
        tf.nn.depthwise_conv2d(x, FILTERS[..., :2], [1, 2, 2, 1], "VALID"),
        tf.nn.depthwise_conv2d(x, FILTERS[..., :1], [1, 1, 1, 1], "SAME"),
    ]


case(
    "Conv2D",
    convolutions,
    *(IMAGE, IMAGE[:0], IMAGE[:, :2], normal(9, 30, 31, 4)),
    *(bad(IMAGE[:, :, :2]), bad(IMAGE[..., :3])),
)
case("Conv2D/groups", lambda x: tf.nn.conv2d(x, FILTERS[:, :, :2], 1, "SAME"), fixed(IMAGE))
case(
    "Conv2D/one axis, dilated",
    lambda x: tf.nn.convolution(
        tf.ensure_shape(x, [None, None, 4]), FILTERS[0], 1, "SAME", dilations=3
    ),
    IMAGE[0],
    IMAGE[0, :, :1],
)


def pools(x):
    return [
        tf.nn.max_pool2d(x, [2, 3], 2, "SAME"),
        tf.nn.max_pool2d(x, 4, 1, [[0, 0], [1, 2], [0, 3], [0, 0]]),
        raw.MaxPoolV2(input=x, ksize=[1, 1, 3, 1], strides=[1, 1, 2, 1], padding="VALID"),
        tf.nn.avg_pool2d(x, [3, 2], 2, "SAME"),
        tf.nn.avg_pool2d(x, 2, 1, "VALID"),
    ]


case(
    "pooling", pools, IMAGE, IMAGE[:0], changed(IMAGE, (0, 1, slice(3)), NAN), bad(IMAGE[:, :, :0])
)


def blocks(x, edges):
    batched = raw.SpaceToBatchND(input=x, block_shape=[2, 3], paddings=edges)
    square = raw.SpaceToBatch(input=x[:, :4, :4], paddings=[[0, 2], [1, 1]], block_size=2)
    return [
        batched,
        raw.BatchToSpaceND(input=batched, block_shape=[3, 2], crops=edges),
        raw.BatchToSpace(input=square, crops=[[1, 0], [0, 0]], block_size=2),
    ]


case(
    "SpaceToBatchND",
    blocks,
    (IMAGE, fixed(i32([[1, 0], [2, 1]]))),
    bad(IMAGE, fixed(i32([[0, 0], [0, 0]]))),
    bad(IMAGE, fixed(i32([[-1, 0], [0, 0]]))),
)
case(
    "MirrorPad",
    lambda x, edges: [tf.pad(x, edges, mode) for mode in ("REFLECT", "SYMMETRIC")],
    *((normal(3, 4), fixed(i32(edges))) for edges in ([[2, 1], [0, 3]], [[0, 0], [0, 0]])),
    *(bad(normal(3, 4), fixed(i32([[n, 0], [0, 0]]))) for n in (3, -1)),
)
case(
    "Roll",
    lambda x, shifts: [tf.roll(x, shifts, [1, 0, -1]), tf.roll(x, -1, 0)],
    *((normal(*shape), sizes(7, -4, 1)) for shape in ((3, 5), (0, 2), (1, 1))),
)
case(
    "ReverseSequence",
    lambda x, n: [tf.reverse_sequence(x, n, 1, 0), tf.reverse_sequence(tf.transpose(x), n, 1, 2)],
    (normal(3, 4, 2), i32([4, 0, 2])),
    (normal(0, 4, 2), i32([])),
    *(bad(normal(2, 4, 2), i32(lengths)) for lengths in ([5, 0], [-1, 0], [1])),
)
case(
    "Bitcast",
    lambda x: [tf.bitcast(x, dtype) for dtype in ("int32", "uint8", "float16", "int64")],
    *(f32([[1.5, -0.0], [-3e9, 7]]), f32([], 0, 2), bad(f32([[1, 2, 3]]))),
)
case(
    "shifts",
    lambda x, n: [tf.bitwise.left_shift(x, n), tf.bitwise.right_shift(x, n), tf.bitwise.invert(x)],
    *(
        (np.array([1, -8, 77, -1, 5]).astype(t), np.array([3, 1, 99, -1, 7]).astype(t))
        for t in ("int32", "uint8", "int64")
    ),
)
case(
    "Cumprod",
    lambda x: [tf.math.cumprod(x, 1), tf.math.cumprod(x, 0, exclusive=True, reverse=True)],
    *(normal(3, 9), f32([[0, INF, 1]]), normal(0, 2), integers(-900, 900, 2, 9, dtype="int32")),
)
SPECIAL = [0, -0.0, 1, -1, 1e-20, 1.0001, 0.9999, 88.9, -100, 1e10, 3e38, INF, -INF, NAN]
ANGLES = "asin acos atan sinh cosh asinh acosh atanh".split()
case(
    "inverse and hyperbolic",
    lambda x: [getattr(tf.math, name)(x) for name in ANGLES],
    *(np.linspace(-3, 3, 999, dtype=dtype) for dtype in ("float32", "float64")),
    *(f32([x] * 9) for x in SPECIAL if x != 88.9),
)
case(
    "Atan2",
    lambda y, x: tf.atan2(y[:, None], x),
    (f32(SPECIAL), f32(SPECIAL)),
    (normal(40), normal(41)),
)
case(
    "CheckNumerics",
    lambda x: raw.CheckNumericsV2(tensor=tf.debugging.check_numerics(x, "x"), message="again"),
    normal(3),
    f32([]),
    bad(f32([1, NAN])),
    bad(f32([-INF])),
)


def losses(logits, labels):
    soft = tf.one_hot(labels, tf.shape(logits)[1]) * 0.9
    return [
        *raw.SoftmaxCrossEntropyWithLogits(features=logits, labels=soft),
        *raw.SparseSoftmaxCrossEntropyWithLogits(features=logits, labels=labels),
        tf.nn.l2_loss(logits),
    ]


case(
    "losses",
    losses,
    (normal(3, 5) * 30, i64([4, 0, 2])),
    (normal(0, 5), i64([])),
    *(bad(normal(2, 5), i64(labels)) for labels in ([5, 0], [-1, 0], [1, 1, 1])),
)
case(
    "InTopK",
    lambda x, targets, k: [
        raw.InTopK(predictions=x, targets=targets, k=2),
        tf.math.in_top_k(targets, x, k),
    ],
    (f32([[1, 1, 1], [3, 2, 1], [1, NAN, 0], [1, 2, 3], [1, 2, 3]]), i32([2, 2, 0, 3, -1]), i32(3)),
    (normal(2, 0), i32([0, 0]), i32(1)),
    bad(normal(2, 3), i32([0]), i32(1)),
)
case(
    "LinSpace",
    lambda a, b, n: raw.LinSpace(start=a, stop=b, num=n),
    *((f32(0.1), f32(-7), i32(n)) for n in (11, 1, 2)),
    bad(f32(0), f32(1), i32(0)),
)
case(
    "AccumulateN",
    tf.function(
        lambda x, y: [
            raw.AccumulateNV2(inputs=[x, y, x], shape=[1, 3]),
            raw.ParallelConcat(values=[tf.ensure_shape(v, [1, 3]) for v in (x, y)], shape=[2, 3]),
        ],
        autograph=False,
    ),
    (normal(1, 3), -normal(1, 3) / 3),
)
case(
    "InvertPermutation",
    tf.math.invert_permutation,
    i32([2, 0, 1]),
    i32([]),
    bad(i32([0, 0])),
    bad(i32([0, 2])),
    bad(i32([-1])),
)
case(
    "BroadcastArgs",
    tf.broadcast_dynamic_shape,
    (sizes(3, 1, 0), sizes(4, 1)),
    bad(sizes(3, 1, 2), sizes(4, 3)),
)
case(
    "Diag",
    lambda x: [raw.Diag(diagonal=x), raw.DiagPart(input=x)],
    normal(3, 3),
    normal(0, 0),
    integers(0, 9, 2, 1, 2, 1),
    bad(normal(2, 3)),
)


def dequantized(x, low, high):
    x = tf.bitcast(x, "q" + x.dtype.name)
    return [
        *(
            raw.Dequantize(input=x, min_range=low[0], max_range=high[0], mode=mode)
            for mode in ("MIN_COMBINED", "MIN_FIRST", "SCALED")
        ),
        raw.Dequantize(
            input=x, min_range=low, max_range=high, mode="SCALED", narrow_range=True, axis=0
        ),
    ]


case(
    "Dequantize",
    dequantized,
    *(
        (integers(-999, 999, 2, 50, dtype=t), f32([-1.3, -9]), f32([4, 2]))
        for t in ("int8", "uint8", "int16")
    ),
)


def faked(x, low, high):
    return [
        raw.FakeQuantWithMinMaxArgs(inputs=x, min=-0.7, max=1.1, num_bits=5),
        raw.FakeQuantWithMinMaxVars(inputs=x, min=low[0], max=high[0], narrow_range=True),
        raw.FakeQuantWithMinMaxVarsPerChannel(inputs=x, min=low, max=high),
    ]


case(
    "FakeQuant",
    faked,
    (normal(500, 3), f32([-1, 0.2, -3]), f32([2, 1, -1])),
    (normal(4, 2), f32([0, 0]), f32([0, 1])),
)
