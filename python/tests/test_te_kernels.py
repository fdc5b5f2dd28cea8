"""The core operators as TE functions, built without Relax and compared with TensorFlow."""

import numpy as np
import pytest
import tensorflow as tf
import tvm
from cases.table import normal
from harness import assert_close
from tvm import te

import tvm_sparse_ext as tse

ENTRIES, ROWS, FILLED = (te.var(name, "int64") for name in ("entries", "rows", "filled"))
INDICES, VALUES = te.placeholder([ENTRIES, 2], "int64"), te.placeholder([ENTRIES], "float32")
DEFAULT = te.placeholder([], "float32")
SPARSE = tf.SparseTensor([[3, 1], [0, 2], [3, 0]], [1.0, 2.0, 3.0], [5, 3])


def built(inputs, outputs):
    """A function from inputs and the expected outputs, which give the sizes, to the outputs."""
    kernel = tvm.compile(te.create_prim_func([*inputs, *outputs]))

    def check(given, expected):
        results = [tvm.runtime.tensor(np.zeros_like(x)) for x in expected]
        kernel(*(tvm.runtime.tensor(np.array(x)) for x in given), *results)
        for result, wanted in zip(results, expected, strict=True):
            assert_close(result.numpy(), wanted)

    return check


def test_sparse_reshape():
    shapes = te.placeholder([2], "int64"), te.placeholder([3], "int64")
    check = built([INDICES, *shapes], tse.kernels.sparse_reshape(INDICES, *shapes))
    reshaped = tf.sparse.reshape(SPARSE, [3, -1, 1])
    expected = reshaped.indices, reshaped.dense_shape
    check([SPARSE.indices, [5, 3], [3, -1, 1]], expected)
    with pytest.raises(tse.InvalidInputError, match="cannot reshape 15"):
        check([SPARSE.indices, [5, 3], [4, -1, 1]], expected)


def test_sparse_fill_empty_rows():
    made = tse.kernels.sparse_fill_empty_rows(INDICES, VALUES, [ROWS, 3], DEFAULT, FILLED)
    check, given = (
        built([INDICES, VALUES, DEFAULT], made),
        [SPARSE.indices, SPARSE.values, np.float32(-1)],
    )
    expected = tf.raw_ops.SparseFillEmptyRows(
        indices=SPARSE.indices, values=SPARSE.values, dense_shape=[5, 3], default_value=-1.0
    )
    check(given, expected)
    built([INDICES], [tse.kernels.filled_entries(INDICES, [5, 3])])([SPARSE.indices], [np.int64(6)])
    with pytest.raises(tse.InvalidInputError, match="filling gives 6 entries, not 5"):
        check(given, [expected[0][:5], expected[1][:5], *expected[2:]])


@pytest.mark.parametrize(("k", "packed"), [(0, [3]), (2, [2]), ((-1, 1), [3, 3])])
def test_matrix_set_diag(k, packed):
    data, diagonal = (
        te.placeholder([ROWS, 3, 4], "float32"),
        te.placeholder([ROWS, *packed], "float32"),
    )
    result = tse.kernels.matrix_set_diag(data, diagonal, k)
    given = normal(2, 3, 4), normal(2, *packed)
    built([data, diagonal], [result])(given, [tf.linalg.set_diag(*given, k=k)])
    assert result.op.tag == "injective"


def test_sparse_to_dense():
    result = tse.kernels.sparse_to_dense(INDICES, [ROWS, 3], VALUES, DEFAULT)
    check, ordered = built([INDICES, VALUES, DEFAULT], [result]), tf.sparse.reorder(SPARSE)
    expected = [tf.sparse.to_dense(ordered, -1)]
    check([ordered.indices, ordered.values, np.float32(-1)], expected)
    with pytest.raises(tse.InvalidInputError, match="out of order"):
        check([SPARSE.indices, SPARSE.values, np.float32(-1)], expected)


@pytest.mark.parametrize(
    "call",
    [
        lambda: tse.kernels.sparse_to_dense(INDICES, [4], VALUES, DEFAULT),
        lambda: tse.kernels.sparse_to_dense(INDICES, [4, 4], te.placeholder([ROWS]), DEFAULT),
        lambda: tse.kernels.sparse_fill_empty_rows(INDICES, INDICES, [4, 4], DEFAULT, FILLED),
        lambda: tse.kernels.matrix_set_diag(te.placeholder([3, 3]), te.placeholder([2])),
        lambda: tse.kernels.matrix_set_diag(te.placeholder([3, 3]), te.placeholder([1]), k=5),
    ],
)
def test_operands_that_may_not_agree_are_refused(call):
    with pytest.raises(tse.InvalidInputError, match="must have shape|no band"):
        call()


def test_sparse_reshape_from_a_rank_that_turns_out_to_be_zero():
    rank = te.var("rank", "int64")
    inputs = [te.placeholder(shape, "int64") for shape in ([ENTRIES, rank], [rank], [2])]
    check = built(inputs, tse.kernels.sparse_reshape(*inputs))
    check([np.full((5000, 2), 5), [10, 10], [4, 25]], [np.tile([2, 5], (5000, 1)), [4, 25]])
    scalars = np.zeros((5000, 0), "int64"), np.int64([]), [1, 1]
    check(scalars, [np.zeros((5000, 2), "int64"), [1, 1]])


def test_a_band_has_two_ends():
    with pytest.raises(tse.InvalidInputError, match="one offset or two"):
        tse.kernels.matrix_set_diag(te.placeholder([4, 4]), te.placeholder([3, 4]), (-1, 99, 1))
