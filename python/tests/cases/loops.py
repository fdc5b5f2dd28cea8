"""Loops, lists and conditionals."""

import numpy as np
import tensorflow as tf

from . import table
from .strings import IDS, WORDS
from .table import bad, f32, fixed, i32, i64, normal, raw

PLAIN = {}
"""The function of each case, as it is written."""


def case(name, function, *rows):
    """In a graph with open sizes, since eager loops and arrays are plain Python."""

    def in_graph(*inputs):
        specs = [tf.TensorSpec([None] * x.shape.rank, x.dtype) for x in inputs]
        return tf.function(function, input_signature=specs, autograph=False)(*inputs)

    PLAIN[name] = function
    table.case(name, in_graph, *rows)


CELL = normal(4, 4) / 2


def recurrent(x, steps):
    def body(i, h, ys):
        h = tf.tanh(x[:, i] @ CELL + h)
        return i + 1, h, ys.write(i, h)

    start = 0, tf.zeros([tf.shape(x)[0], 4]), tf.TensorArray(tf.float32, steps)
    i, h, ys = tf.while_loop(lambda i, *_: i < steps, body, start)
    return i, h, ys.stack()


case(
    "While",
    recurrent,
    (normal(2, 5, 4), i32(5)),
    (normal(0, 3, 4), i32(2)),
    (normal(70, 40, 4), i32(40)),
    bad(normal(2, 3, 4), i32(4)),
    bad(normal(2, 3, 4), i32(0)),
    bad(normal(2, 3, 4), i32(-1)),
)


def swapping(a, b, count):
    """Variables take each other's values and sizes, and one is given twice."""
    open_shapes = (tf.TensorShape([]), *[tf.TensorShape([None])] * 3)
    return tf.while_loop(
        lambda n, *_: n > 0,
        lambda n, a, b, c: (n // 2, b, tf.concat([a, c[:1] + 1], 0), b),
        (count, a, b, a),
        open_shapes,
    )


case(
    "While/sizes change",
    swapping,
    *((f32([1, 2]), normal(300), i32(count)) for count in (9, 0, 1, 2**30)),
    (f32([]), f32([]), i32(3)),
)


def nested(x):
    def row(i, found):
        def cell(j, found):
            value = tf.cond(x[j] > x[i], lambda: x[j] - x[i], lambda: x[i] * 2)
            return j + 1, tf.cond(x[j] > 0, lambda: found.write(found.size(), value), lambda: found)

        return i + 1, tf.while_loop(lambda j, _: j <= i, cell, (0, found))[1]

    found = tf.TensorArray(tf.float32, 0, dynamic_size=True, element_shape=[])
    return tf.while_loop(lambda i, _: i < tf.size(x), row, (0, found))[1].stack()


case("While/nested", nested, normal(6), f32([]), f32([-1]), normal(40))


def uneven(x):
    """Items of different shapes."""
    items = tf.TensorArray(tf.float32, tf.shape(x)[0], infer_shape=False, element_shape=[None, 2])
    items = tf.while_loop(
        lambda i, _: i < tf.shape(x)[0], lambda i, a: (i + 1, a.write(i, x[:i] * 2)), (0, items)
    )[1]
    return items.concat(), items.read(1), items.gather([2, 2])


case("While/uneven items", uneven, normal(4, 2), bad(normal(2, 2)), bad(normal(4, 3)))
case(
    "While/uneven stack",
    lambda x: tf.map_fn(lambda n: tf.range(n), x, infer_shape=False),
    *(i32([3, 3]), i32([0]), bad(i32([3, 2]))),
)
case(
    "map_fn/strings",
    lambda x: tf.map_fn(
        lambda row: (IDS[row], row[::-1]), x, fn_output_signature=("int64", "string")
    ),
    WORDS.reshape(3, 2),
)


def ragged_map(values, splits):
    rows = tf.RaggedTensor.from_row_splits(values, splits, validate=False)
    spec = tf.RaggedTensorSpec([None], tf.float32, ragged_rank=0)
    kept = tf.map_fn(lambda row: row[row > 0], rows, fn_output_signature=spec)
    return (
        kept.values,
        kept.row_splits,
        tf.map_fn(tf.reduce_sum, rows, fn_output_signature="float32"),
    )


case("map_fn/ragged", ragged_map, (normal(7), i64([0, 3, 3, 7])), (f32([]), i64([0, 0])))
case("scan", lambda x: [tf.scan(tf.add, x, reverse=True), tf.foldl(tf.multiply, x)], normal(5, 3))
case(
    "Case",
    lambda index, x: tf.switch_case(
        index, [lambda: (x[:1], "a"), lambda: (x * 2, "bc"), lambda: (tf.gather(x, [2]), "")]
    ),
    *((i32(index), f32([1, 2, 3])) for index in (0, 1, 2, -1, 7)),
    (i32(1), f32([1])),
    bad(i32(2), f32([1])),
)


def list_operators(x, indices):
    dtype = {"element_dtype": tf.float32}
    any_shape = {"element_shape": -1, **dtype}
    first = raw.TensorListFromTensor(tensor=x, element_shape=[-1])
    second = raw.TensorListSetItem(input_handle=first, index=0, item=-x[0])
    pushed = raw.EmptyTensorList(max_num_elements=-1, **any_shape)
    pushed = raw.TensorListPushBack(input_handle=pushed, tensor=x[1])
    rest, last = raw.TensorListPopBack(input_handle=second, **any_shape)
    scattered = {"tensor": x, "indices": indices}
    pieces = raw.TensorListSplit(tensor=x, element_shape=i32([-1, -1]), lengths=i64([1, 0, 2]))
    made = [
        *(first, second, pushed, rest),
        *(raw.TensorListResize(input_handle=second, size=size) for size in (1, 5)),
        raw.TensorListScatter(element_shape=-1, **scattered),
        raw.TensorListScatterV2(element_shape=-1, num_elements=6, **scattered),
        raw.TensorListScatterIntoExistingList(
            input_handle=second, tensor=x, indices=indices - indices // 4
        ),
    ]
    return [
        *(raw.TensorListStack(input_handle=x, **any_shape) for x in made),
        last,
        raw.TensorListLength(input_handle=rest),
        raw.TensorListElementShape(input_handle=first, shape_type=tf.int32),
        *raw.TensorListConcat(input_handle=pieces, element_shape=None, **dtype),
    ]


case(
    "TensorList",
    list_operators,
    (normal(3, 2), i32([4, 0, 2])),
    bad(normal(3, 2), i32([4, -1, 2])),
    bad(normal(3, 2), i32([6, 0, 2])),
)


def old_array(x, lengths):
    def new(size, **options):
        return raw.TensorArrayV3(size=size, dtype=tf.float32, clear_after_read=False, **options)

    handle, flow = new(0, dynamic_size=True)
    flow = raw.TensorArrayScatterV3(handle=handle, indices=[1, 0, 2], value=x, flow_in=flow)
    flow = raw.TensorArrayWriteV3(handle=handle, index=3, value=x[0] + 1, flow_in=flow)
    array = {"handle": handle, "flow_in": flow}
    other, flow = new(2)
    flow = raw.TensorArraySplitV3(handle=other, value=x, lengths=lengths, flow_in=flow)
    results = [
        raw.TensorArrayReadV3(index=0, dtype=tf.float32, **array),
        raw.TensorArraySizeV3(**array),
        raw.TensorArrayGatherV3(indices=[3, 1], dtype=tf.float32, **array),
        *raw.TensorArrayConcatV3(handle=other, flow_in=flow, dtype=tf.float32),
    ]
    with tf.control_dependencies(results):
        raw.TensorArrayCloseV3(handle=handle)
    return results


case(
    "TensorArrayV3",
    old_array,
    (normal(3, 2), i64([1, 2])),
    bad(normal(3, 2), i64([1, 1])),
)


def formatted(x):
    tf.Assert(x[0] > 0, [tf.strings.format("{} must start above zero", x)])
    return raw.DeepCopy(x=x)


case("StringFormat", formatted, fixed(np.int32([1])), bad(fixed(np.int32([0]))))
case(
    "Case/with an assertion",
    lambda index, x: tf.switch_case(index, [lambda: x, lambda: formatted(x)]),
    (i32(0), i32([0])),
    bad(i32(1), i32([0])),
)
