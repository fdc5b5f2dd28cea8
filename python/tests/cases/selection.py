"""Where, Unique, gathers and segment reductions."""

import numpy as np
import tensorflow as tf

from .table import (
    DEEP,
    INF,
    LARGE,
    NAN,
    bad,
    case,
    changed,
    f32,
    fixed,
    i32,
    i64,
    integers,
    normal,
    raw,
)

case(
    "Where",
    lambda x: raw.Where(condition=x),
    f32([[0, NAN, -0.0], [2, 0, -1]]),
    f32([[0, NAN, -0.0], [2, 0, -1]]).astype("bfloat16"),
    f32([[0, 0]]),
    f32([], 0, 3),
    integers(0, 3, 500, 400).astype("float32"),
    integers(0, 2, 3, 4, 5).astype(bool),
    bad(np.array(True)),
)
case(
    "Unique",
    lambda x: raw.Unique(x=x),
    i64([4, 1, 4, 2, 1]),
    i64([]),
    i64([-(2**63), 2**63 - 1, 0, -(2**63)]),
    integers(-20_000, 20_000, LARGE),
    f32([NAN, -0.0, 1, NAN, 0.0, 1]),
    np.array([-0.0, 0.0, 3, 3], "float16"),
    bad(i64(3)),
    bad(i64([[3]])),
)
case("Unique/int64", lambda x: raw.Unique(x=x, out_idx=tf.int64), i32([7, 7, -1]))

IDS = integers(0, 50, LARGE)
case(
    "GatherV2",
    lambda x, indices: raw.GatherV2(params=x, indices=indices, axis=0),
    (normal(3, 2), i64([2, 0, 2])),
    (normal(3, 2), i64([])),
    bad(normal(3, 2), i64([-1])),
    bad(normal(3, 2), i64([3])),
    (normal(3, 0), i64([7])),
    bad(normal(0, 2), i64([0])),
    (normal(50, 3), IDS),
    bad(normal(50, 3), changed(IDS, DEEP, 2**40)),
)
case(
    "GatherV2/axes",
    lambda x, i: (
        tf.gather(x, i, axis=-1),
        tf.gather(x, i, axis=2, batch_dims=1),
        tf.gather(x, 1, axis=1),
    ),
    (normal(2, 3, 4), i32([[3, 0], [1, 1]])),
    bad(normal(2, 3, 4), i32([[3, 0], [1, 4]])),
    bad(normal(3, 3, 4), i32([[3, 0], [1, 1]])),
)
case("Gather", lambda x, i: raw.Gather(params=x, indices=i), (normal(3, 2), i32([[2], [0]])))
case(
    "GatherNd",
    lambda x, indices: raw.GatherNd(params=x, indices=indices),
    (normal(3, 4, 2), fixed(i64([[2, 3], [0, 1]]))),
    bad(normal(3, 4, 2), fixed(i64([[2, 3], [0, 4]]))),
    bad(normal(3, 4, 2), fixed(i64([[2, 3], [-1, 0]]))),
    (normal(3, 4, 2), fixed(i64([], 0, 2))),
    (normal(3, 4), fixed(i32([2, 3]))),
)

SEGMENTS = np.sort(integers(0, 9000, LARGE))
for name in ("Sum", "Mean", "Prod", "Max", "Min"):
    case(
        f"Segment{name}",
        lambda data, ids, name=name: getattr(raw, f"Segment{name}")(data=data, segment_ids=ids),
        (normal(4, 3), i64([1, 1, 3, 3])),
        (f32([[NAN, 1], [2, -INF], [-INF, INF]]), i64([0, 0, 1])),
        (normal(0, 3), i64([])),
        (normal(3, 300), i64([0, 0, 1])),
        bad(normal(3, 3), i64([0, 2, 1])),
        bad(normal(2, 3), i64([-1, 0])),
        bad(normal(2, 3), i64([0])),
        (np.array([-3, -4, 9], "int32"), i32([0, 0, 2])),
    )
case(
    "SegmentSum/large",
    lambda data, ids: raw.SegmentSum(data=data, segment_ids=ids),
    (normal(LARGE, 2), SEGMENTS),
    bad(normal(LARGE, 2), changed(SEGMENTS, DEEP, 0)),
)
case(
    "SegmentMean/int8",
    lambda data, ids: raw.SegmentMean(data=data, segment_ids=ids),
    (np.array([100, 100], "int8"), i32([0, 0])),
)
for name in ("Sum", "Mean", "SqrtN"):
    case(
        f"SparseSegment{name}",
        lambda x, i, s, name=name: getattr(raw, f"SparseSegment{name}")(
            data=x, indices=i, segment_ids=s
        ),
        (f32([1, 2, 4], 3, 1), i32([0, 2, 2]), i64([1, 1, 3])),
        (normal(3, 2), i32([]), i64([])),
        (normal(50, 5), i32(IDS), SEGMENTS),
        bad(normal(50, 5), i32(changed(IDS, DEEP, 50)), SEGMENTS),
        bad(normal(3, 2), i32([0, -1]), i64([0, 0])),
        bad(normal(3, 2), i32([0, 1]), i64([1, 0])),
        bad(normal(3, 2), i32([0, 1]), i64([-1, 0])),
        bad(normal(3, 2), i32([0, 1]), i64([0])),
        (np.array([2048, 1, 1], "float16"), i64([0, 1, 2]), i32([0, 0, 0])),
    )
    case(
        f"SparseSegment{name}WithNumSegments",
        lambda x, i, s, n, name=name: getattr(raw, f"SparseSegment{name}WithNumSegments")(
            data=x, indices=i, segment_ids=s, num_segments=n
        ),
        (fixed(normal(3, 2)), i32([0, 2, 2]), i64([1, 1, 3]), i32(6)),
        (fixed(normal(3, 2)), i32([]), i64([]), i32(2)),
        bad(fixed(normal(3, 2)), i32([0, 2, 2]), i64([1, 1, 3]), i32(3)),
        bad(fixed(normal(3, 2)), i32([]), i64([]), i32(-1)),
    )
