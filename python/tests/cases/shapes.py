"""Shapes, slices, and operators that pass values on."""

import numpy as np
import tensorflow as tf

from .table import bad, case, f32, i32, i64, normal, raw, sizes

case(
    "shape arithmetic",
    lambda x: [
        *tf.shape_n([x, x], tf.int64),
        raw.Size(input=x),
        raw.Rank(input=x),
        tf.reduce_prod(tf.shape(x)[1:]) // 2 + tf.maximum(tf.shape(x)[0], 3) % 2,
        tf.where(tf.shape(x) > 2, -tf.shape(x), 0)[::-1],
        tf.cast(tf.reduce_max(tf.shape(x)), tf.float32),
    ],
    normal(2, 3, 4),
    normal(5, 0, 1),
)
case(
    "narrowed sizes",
    lambda shape: tf.fill(tf.cast(shape, tf.int32), 1.5),
    sizes(2, 3),
    sizes(2**32 + 2, 3),
    bad(sizes(2**31, 3)),
)
case(
    "Reshape",
    tf.reshape,
    (normal(2, 6), sizes(3, 4)),
    (normal(2, 6), sizes(-1, 3)),
    (normal(0, 6), sizes(0, -1)),
    (normal(0, 6), sizes(-1, 4)),
    *(bad(normal(2, 6), sizes(*shape)) for shape in ([5, 2], [-1, -1], [-1, 5], [-3, -4], [0, -1])),
    bad(normal(0, 6), sizes(2**62, 2**62)),
)
case(
    "Reshape/symbolic",
    lambda x: (tf.reshape(x, [tf.shape(x)[0], -1]), tf.reshape(x, [-1, 6]), tf.reshape(x, [-1])),
    normal(2, 3, 4),
    normal(0, 3, 4),
    bad(normal(1, 2, 4)),
)
case(
    "axes",
    lambda x: (
        tf.expand_dims(x, -1),
        tf.squeeze(x, [1]),
        tf.transpose(x, [2, 0, 1]),
        tf.ensure_shape(x, [2, None, None]),
    ),
    normal(2, 1, 3),
    bad(normal(2, 2, 3)),
    bad(normal(3, 1, 3)),
)
case("Squeeze", lambda x: tf.squeeze(x[:, None]), normal(2, 3))
case(
    "ConcatV2",
    lambda x, y: (tf.concat([x, y, x], -1), raw.Concat(concat_dim=1, values=[y, x])),
    (normal(2, 3), normal(2, 1)),
    (normal(2, 0), normal(2, 4)),
    (normal(900, 130), normal(900, 7)),
    bad(normal(2, 3), normal(3, 3)),
)
case(
    "Pack",
    lambda x, y: (tf.stack([x, y], 1), tf.stack([x, y]), *tf.unstack(x, 3, axis=1)),
    (normal(2, 3), -normal(2, 3)),
    bad(normal(2, 3), normal(1, 3)),
    bad(normal(2, 4), normal(2, 4)),
)
case(
    "Split",
    lambda x, lengths: (
        *tf.split(x, 2, axis=1),
        *raw.SplitV(value=x, size_splits=lengths, axis=0, num_split=2),
    ),
    (normal(5, 4), sizes(2, 3)),
    (normal(5, 4), sizes(-1, 5)),
    bad(normal(5, 3), sizes(2, 3)),
    bad(normal(5, 4), sizes(2, 2)),
    bad(normal(5, 4), sizes(-1, 6)),
)
case(
    "Fill",
    tf.fill,
    (sizes(2, 3), f32(1.5)),
    (sizes(0, 3), f32(1)),
    bad(sizes(2, -1), f32(1)),
    bad(sizes(2**40, 2**40), f32(1)),
)
case("filled like", lambda x: (raw.ZerosLike(x=x), raw.OnesLike(x=x)), normal(2, 3), i32([], 0, 2))
case(
    "Tile",
    tf.tile,
    (normal(2, 3), sizes(2, 3)),
    (normal(2, 1), sizes(0, 4)),
    bad(normal(2, 3), sizes(1, -1)),
    bad(normal(2, 3), sizes(2)),
)
case(
    "BroadcastTo",
    tf.broadcast_to,
    (normal(1, 3), sizes(2, 4, 3)),
    bad(normal(2, 3), sizes(2, 4, 3)),
)
case(
    "Slice",
    tf.slice,
    (normal(4, 5), sizes(1, 2), sizes(2, -1)),
    (normal(4, 5), sizes(4, 0), sizes(0, 5)),
    bad(normal(4, 5), sizes(3, 0), sizes(2, 1)),
    bad(normal(4, 5), sizes(-1, 0), sizes(1, 1)),
)
case(
    "StridedSlice",
    lambda x: (
        x[1:],
        x[:-1, ::2],
        x[::-1, -2:0:-2],
        x[..., 1],
        x[-1, None, :, None],
        x[9:],
        x[:, ..., None],
    ),
    normal(3, 6, 2),
    normal(1, 0, 2),
    bad(normal(0, 6, 2)),
    bad(normal(3, 6, 1)),
)
case(
    "StridedSlice/run-time bounds",
    lambda x, a, b: (x[a:b], x[b:a:-2], x[a]),
    *((normal(7), i64(a), i64(b)) for a, b in ((1, 5), (-3, 99), (6, -99), (0, 2**63 - 1))),
    bad(normal(7), i64(7), i64(9)),
)
case(
    "identities",
    lambda x: (
        *tf.identity_n([x, -x]),
        tf.stop_gradient(x),
        raw.PreventGradient(input=x),
        raw.Snapshot(input=x),
        raw.PlaceholderWithDefault(input=x, shape=None),
        tf.constant([1, 2]),
    ),
    normal(3),
)


def asserted(x):
    with tf.control_dependencies(
        [tf.debugging.assert_less(x, 5.0), tf.Assert(tf.size(x) > 1, ["short"])]
    ):
        return tf.identity(x)


case(
    "Assert",
    asserted,
    f32([1, 2]),
    bad(f32([1, 7])),
    bad(f32([1])),
    bad(np.r_[np.zeros(200_000, "f"), f32([9])]),
)
case(
    "SplitV/inferred",
    lambda x, splits: raw.SplitV(value=x, size_splits=splits, axis=0, num_split=3),
    (normal(4), sizes(-1, 0, 4)),
    bad(normal(4), sizes(-1, -1, 4)),
)
