"""The conformance table: TensorFlow functions, each with rows of inputs."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

CASES = {}
raw = tf.raw_ops
NAN, INF = float("nan"), float("inf")


class Fixed(np.ndarray):
    """An input whose shape stays static in the dynamic variant, as that of a shape vector does."""


class Bad(tuple):
    """A row that TensorFlow refuses."""


@dataclass
class Case:
    function: Any
    rows: list


def case(name, function, *rows):
    assert name not in CASES
    CASES[name] = Case(function, [row if isinstance(row, tuple) else (row,) for row in rows])


def bad(*inputs):
    return Bad(inputs)


def i64(values, *shape):
    return np.array(values, np.int64).reshape(shape or np.shape(values))


def i32(values, *shape):
    return i64(values, *shape).astype(np.int32)


def f32(values, *shape):
    return np.array(values, np.float32).reshape(shape or np.shape(values))


def fixed(array):
    return np.asarray(array).view(Fixed)


def sizes(*values, dtype=np.int64):
    return fixed(np.array(values, dtype))


def normal(*shape, dtype=np.float32):
    return np.random.default_rng([len(shape), *shape]).normal(size=shape).astype(dtype)


def integers(low, high, *shape, dtype=np.int64):
    return np.random.default_rng([high - low, *shape]).integers(low, high, shape).astype(dtype)


def coo(count, *shape):
    """Sorted, distinct indices."""
    cells = np.sort(np.random.default_rng(count).choice(np.prod(shape), count, replace=False))
    return np.stack(np.unravel_index(cells, shape), axis=1)


def shuffled(array):
    return np.random.default_rng(0).permutation(array)


def changed(array, index, value):
    array = array.copy()
    array[index] = value
    return array


LARGE = 150_000
"""Enough entries for every kernel to run in parallel."""

DEEP = LARGE * 3 // 4
"""A position that a worker thread handles."""

VALUE_DTYPES = [
    *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)),
    *("float16", "bfloat16", "float32", "float64", "bool"),
]
