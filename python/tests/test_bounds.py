"""Inputs that could kill a process, each tried in a child: arrays beside pages that cannot be
read, and sizes at the ends of their range."""

import contextlib
import ctypes
import itertools
import mmap

import numpy as np
import pytest
import tensorflow as tf
from cases.table import normal
from harness import assert_outputs, forked_exit_code, named, oracle, trace

import tvm_sparse_ext as tse

PAGE = mmap.PAGESIZE
EXTREMES = [-(2**63), -2, -1, 0, 1, 3, 2**32, 2**62, 2**63 - 1]

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


def fenced(array, at_end):
    memory = np.frombuffer(mmap.mmap(-1, 3 * PAGE), np.uint8)
    for fence in (memory, memory[2 * PAGE :]):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(fence.ctypes.data), PAGE, 0) == 0
    start = 2 * PAGE - array.nbytes if at_end else PAGE
    placed = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    placed[...] = array
    return placed


def check_fenced(model, arrays, expected):
    for at_end in (False, True):
        assert_outputs(model(named(*(fenced(x, at_end) for x in arrays))), expected)


@pytest.mark.parametrize("is_static", [True, False])
@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda x: tf.matmul(x, x, transpose_b=True), [(2, 5, 16)]),
        (tf.matmul, [(4, 3), (3, 13)]),
        (tf.linalg.set_diag, [(20, 8), (8,)]),
        (lambda x, band: tf.linalg.set_diag(x, band, k=-3), [(9, 9), (6,)]),
    ],
)
def test_a_clamped_read_stays_clamped(function, shapes, is_static):
    arrays = [normal(*shape) for shape in shapes]
    specs = [(shape if is_static else [None] * len(shape), "float32") for shape in shapes]
    model = tse.compile(trace(function, *specs))
    assert forked_exit_code(check_fenced, model, arrays, oracle(function, *arrays)) == 0


def try_extremes(model):
    for sizes in itertools.product(EXTREMES, repeat=3):
        with contextlib.suppress(tse.InvalidInputError):
            model(named(sizes, normal(6)))


def one_more(sizes):
    """TVM knows that this is positive, which holds only once `sizes` has been checked."""
    return tf.shape(tf.zeros(sizes[:2]), tf.int64)[0] + 1


SIZED = {
    "dense": lambda s, _: tf.sparse.to_dense(tf.SparseTensor([[0, 0, 0]], [1.0], s)),
    "pad": lambda s, _: tf.pad(tf.zeros(s[:2]), [[0, 1], [1, 0]]),
    "tile": lambda s, x: tf.tile(x[None, None], s),
    "reshape": lambda s, x: tf.reshape(x, [s[0], s[1], -1]),
    "reshape by a size": lambda s, x: tf.reshape(x, [one_more(s), -1]),
    "range": lambda s, _: tf.range(0, s[2], one_more(s)),
}


@pytest.mark.parametrize("name", SIZED)
def test_extreme_sizes_give_a_result_or_an_error(name):
    model = tse.compile(trace(SIZED[name], ([3], "int64"), ([None], "float32")), memory_limit=2**20)
    assert forked_exit_code(try_extremes, model) == 0
    valid = np.array([1, 2, 3]), normal(6)
    assert_outputs(model(named(*valid)), oracle(SIZED[name], *valid))
    with pytest.raises(tse.InvalidInputError):
        model(named([2**32, 2**32, 2], normal(6)))
