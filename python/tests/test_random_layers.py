"""Seeded random graphs of dense layers, against TensorFlow. They are made of what the passes on
dense models rewrite, along the batch axis too, where most of those must not fire."""

import contextlib
import math
import os

import numpy as np
import pytest
import tensorflow as tf
from harness import assert_agrees, named, oracle, trace

import tvm_sparse_ext as tse

SEEDS = int(os.environ.get("TVM_SPARSE_FUZZ_SEEDS", "12"))
SPECS = ([None, 4, 6], "float32"), ([None, 1, 6], "float32"), ([None, 4], "int32")
IDS = 9


class Graph:
    """Each method makes a tensor of others. All hold small whole numbers, so none is rounded."""

    def __init__(self, seed, x, y, ids):
        self.rng, self.ids, self.tensors = np.random.default_rng(seed), ids, [x, y]

    def choose(self, items):
        return items[self.rng.integers(len(items))]

    def numbers(self, *shape):
        return self.rng.integers(-2, 3, shape).astype("float32")

    def axis(self, x):
        """Mostly one of a static size."""
        static = [axis for axis, size in enumerate(x.shape) if size]
        return self.choose(static * 6 + list(range(len(x.shape))))

    def like(self, x):
        return self.choose([y for y in self.tensors if y.shape.as_list() == x.shape.as_list()])

    def pieces(self, x):
        axis = self.axis(x)
        counts = [count for count in (2, 3, 4, 6) if (x.shape[axis] or 1) % count == 0]
        return tf.split(x, self.choose(counts or [1]), axis)

    def join(self, parts):
        if self.rng.random() < 0.3 and len(parts[0].shape) < 5:
            return tf.stack(parts, self.rng.integers(len(parts[0].shape) + 1))
        return tf.concat(parts, self.rng.integers(len(parts[0].shape)))

    def arithmetic(self, x):
        constant = self.numbers(*(size or 1 for size in x.shape[self.axis(x) :]))
        others = [constant, self.like(x), self.tensors[1], tf.ones_like(x)]
        return self.choose([tf.add, tf.subtract, tf.multiply, tf.maximum])(x, self.choose(others))

    def masked(self, x):
        return tf.where(self.like(x) > 0, x, self.choose([tf.zeros_like(x), 1.0]))

    def transpose(self, x):
        return tf.transpose(x, self.rng.permutation(len(x.shape)))

    def reshape(self, x):
        size = math.prod(size or 1 for size in x.shape)
        sizes = [self.choose([n for n in range(1, 9) if size % n == 0])]
        sizes.append(self.choose([1, size // sizes[0]]))
        sizes.insert(self.choose([0, 0, 0, 1]), -1)
        return tf.reshape(x, sizes)

    def reduce(self, x):
        reduce = self.choose([tf.reduce_sum, tf.reduce_sum, tf.reduce_max])
        total = reduce(x, self.axis(x), keepdims=len(x.shape) < 3 or self.rng.random() < 0.5)
        return tf.maximum(total, -9.0)

    def dense(self, x):
        units = self.choose([1, 3, 8, 20, 40])
        y = tf.tensordot(x, self.numbers(x.shape[-1] or 0, units), 1) + self.numbers(units)
        return self.choose([tf.nn.relu, tf.identity])(y * (self.numbers(units) + 3))

    def attention(self, x):
        scores = tf.matmul(x, self.like(x), transpose_b=True)
        return self.choose([scores, tf.matmul(scores, x, transpose_a=self.rng.random() < 0.5)])

    def heads(self, x):
        parts = self.pieces(x)
        stacked = tf.concat(parts, 0)
        stacked = self.choose([stacked, tf.matmul(stacked, stacked, transpose_b=True)])
        return self.join(tf.split(stacked, len(parts), 0))

    def columns(self, x):
        parts = self.pieces(x)
        parts = self.choose([parts, parts[::-1], [self.choose(parts) for _ in range(7)]])
        width = parts[0].shape[-1] or 0
        each = self.choose(
            [
                lambda part: part,
                lambda part: tf.abs(part + self.numbers()) * parts[0],
                lambda part: tf.reduce_sum(part * part, -1, keepdims=True),
                lambda part: tf.tensordot(part, self.numbers(width, 4), 1),
                lambda _: tf.tensordot(parts[0], self.numbers(width, 2), 1),
            ]
        )
        return self.join(list(map(each, parts)))

    def lookups(self, _):
        width = self.choose([1, 4, 6])
        ids = self.choose([[self.ids], tf.split(self.ids, 4, 1)])
        parts = [tf.gather(self.numbers(IDS, width), own) for own in ids]
        return self.choose([self.join(parts), tf.concat([*parts, self.tensors[1][..., :width]], 1)])

    def other(self, x):
        axis, rank = self.axis(x), len(x.shape)
        one = [int(own == axis) for own in range(rank)]
        return self.choose(
            [
                lambda: tf.tile(x, [n + 1 for n in one]),
                lambda: tf.pad(x, [[n, 0] for n in one]),
                lambda: tf.cumsum(x, axis),
                lambda: tf.reverse(x, [axis]),
                lambda: tf.gather(x, [0, 0], axis=axis),
                lambda: tf.math.top_k(x, min(x.shape[-1] or 0, 2)).values,
                lambda: self.join([x, self.like(x)]),
            ]
        )()

    def build(self):
        steps = [self.arithmetic, self.masked, self.transpose, self.reshape, self.reduce]
        steps += [self.dense, self.attention, self.heads, self.columns, self.lookups, self.other]
        self.tensors.append(self.lookups(None))
        while len(self.tensors) < 14:
            x = self.choose([*self.tensors, *self.tensors[-1:] * 3 * len(self.tensors)])
            with contextlib.suppress(ValueError):  # the shapes do not fit
                y = self.choose(steps)(x)
                is_small = math.prod(size or 1 for size in y.shape) < 600
                if is_small and y.shape.as_list().count(None) == 1 and len(y.shape) > 1:
                    is_large = self.rng.random() < 0.5 or "MatMul" in y.op.type
                    self.tensors.append(tf.math.floormod(y, 5.0) if is_large else y)
        return [self.tensors[-1], self.choose(self.tensors[2:])]


@pytest.mark.parametrize("seed", range(SEEDS))
def test_random_layers(seed):
    function = trace(lambda *inputs: Graph(seed, *inputs).build(), *SPECS)
    model, rng = tse.compile(function), np.random.default_rng(seed)
    for rows in [
        (3, 3, 3),
        (1, 1, 1),
        (403, 403, 403),
        (150, 1, 150),
        (1, 1, 2),
        (0, 0, 0),
        (2, 3, 2),
    ]:
        x, y = (
            np.float32(rng.integers(-2, 3, (n, *spec[0][1:])))
            for n, spec in zip(rows, SPECS[:2], strict=False)
        )
        ids = rng.integers(IDS, size=(rows[2], 4), dtype="int32")
        for last in (0, IDS)[: 1 + (rows[2] > 100)]:
            ids[-1:, -1] = last
            assert_agrees(model, named(x, y, ids), oracle(function, x, y, ids))
