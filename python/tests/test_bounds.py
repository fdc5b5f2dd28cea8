"""Kernels read nothing beside their inputs, which lie here next to pages that cannot be read."""

import ctypes
import mmap
import multiprocessing

import numpy as np
import pytest
import tensorflow as tf
from cases.table import normal
from harness import assert_outputs, named, oracle, trace

import tvm_sparse_ext as tse

PAGE = mmap.PAGESIZE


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


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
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
    arguments = tse.compile(trace(function, *specs)), arrays, oracle(function, *arrays)
    child = multiprocessing.get_context("fork").Process(target=check_fenced, args=arguments)
    child.start()
    child.join()
    assert child.exitcode == 0
