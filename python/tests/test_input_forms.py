"""Inputs as callers really have them are read as they are meant, or refused by name."""

import functools

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.sparse
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

import tvm_sparse_ext as tse


@functools.cache
def echo(kind, dtype, shape=(None, None)):
    """A model that gives its input `x` back, padded with zeros or empty strings."""
    spec, densify = {
        "dense": (tf.TensorSpec, tf.identity),
        "sparse": (tf.SparseTensorSpec, tf.sparse.to_dense),
        "ragged": (tf.RaggedTensorSpec, tf.RaggedTensor.to_tensor),
    }[kind]
    function = tf.function(lambda x: {"y": densify(x)}, autograph=False)
    return tse.compile(function.get_concrete_function(spec(shape, dtype)))


def read(kind, dtype, value, shape=(None, None)):
    return echo(kind, dtype, shape)(x=value)["y"].tolist()


def arrow(rows, dtype, kind=pa.list_):
    return pa.array(rows, kind(pa.binary() if dtype == "string" else pa.type_for_alias(dtype)))


COLUMNS_OF_LISTS = {
    "Series": lambda rows, dtype: pd.Series(rows, index=range(9, 9 + len(rows)), dtype=object),
    "object array": lambda rows, dtype: pd.Series(rows, dtype=object).to_numpy(),
    "Series of arrays": lambda rows, dtype: arrow(rows, dtype).to_pandas(),
    "Series in Arrow": lambda rows, dtype: arrow(rows, dtype).to_pandas(types_mapper=pd.ArrowDtype),
    "Arrow": arrow,
    "large Arrow": lambda rows, dtype: arrow(rows, dtype, pa.large_list),
    "Arrow slice": lambda rows, dtype: arrow([None, *rows[:1], *rows, None], dtype)[1:-1][
        len(rows[:1]) :
    ],
    "Arrow chunks": lambda rows, dtype: pa.chunked_array(
        [arrow(x, dtype) for x in (rows[:1], rows[1:])]
    ),
}
ITERATORS = {
    "generator": lambda rows, dtype: (row for row in rows),
    "map": lambda rows, dtype: map(tuple, rows),
}
ITEMS = {"int64": st.integers(-(2**63), 2**63 - 1), "string": st.binary(max_size=3)}


@pytest.mark.parametrize("dtype", ITEMS)
@pytest.mark.parametrize("kind", ["sparse", "ragged"])
@given(data=st.data())
def test_rows_in_any_container(kind, dtype, data):
    rows = data.draw(st.lists(st.lists(ITEMS[dtype], max_size=3), max_size=4))
    width, zero = max(map(len, rows), default=0), b"" if dtype == "string" else 0
    expected = [row + [zero] * (width - len(row)) for row in rows]
    for name, form in (COLUMNS_OF_LISTS | ITERATORS).items():
        assert (name, read(kind, dtype, form(rows, dtype))) == (name, expected)


@pytest.mark.parametrize("dtype", ITEMS)
@given(data=st.data(), width=st.integers(0, 3))
def test_a_column_of_lists_for_a_dense_input(dtype, data, width):
    rows = data.draw(st.lists(st.lists(ITEMS[dtype], min_size=width, max_size=width), max_size=4))
    for name, form in COLUMNS_OF_LISTS.items():
        assert (name, read("dense", dtype, form(rows, dtype))) == (name, rows)


def test_arrow_lists_of_fixed_size_and_of_lists():
    assert read("dense", "int64", pa.array([[1, 2], [3, 4]], pa.list_(pa.int32(), 2))[1:]) == [
        [3, 4]
    ]
    nested = pa.array([[[1], [2, 3]], []])
    for kind in ("sparse", "ragged"):
        assert read(kind, "int64", nested, (None,) * 3) == [[[1, 0], [2, 3]], [[0, 0], [0, 0]]]


def test_a_sparse_vector_from_a_list():
    assert read("sparse", "int64", [4, 5], (None,)) == [4, 5]


@pytest.mark.parametrize(
    "column",
    [
        list,
        np.array,
        pd.Series,
        pd.Categorical,
        lambda x: pd.Series(x).convert_dtypes(),
        lambda x: pd.Series(x).convert_dtypes(dtype_backend="pyarrow"),
        pa.array,
        lambda x: pa.chunked_array([pa.array(x).dictionary_encode()]),
        lambda x: list(np.array(x)),
        np.ma.array,
    ],
)
def test_a_plain_column_for_a_matrix_of_one_column(column):
    assert read("dense", "int64", column([3, 4]), (None, 1)) == [[3], [4]]
    for words in (["ab", ""], ["ab", "é"]):
        assert read("dense", "string", column(words), (None, 1)) == [[x.encode()] for x in words]


@pytest.mark.parametrize("table", [pd.DataFrame, pa.table, pa.record_batch])
def test_a_table_of_inputs(table):
    assert echo("sparse", "int64")(table({"x": [[3, 7], []]}))["y"].tolist() == [[3, 7], [0, 0]]


def test_a_tuple_is_the_parts():
    assert read("ragged", "int64", (np.int64([3, 7, 2]), np.int64([0, 3]))) == [[3, 7, 2]]
    assert read("ragged", "int64", ([3, 7, 2], [0, 1, 3])) == [[3, 0], [7, 2]]


def test_scipy_weights_in_one_cell_are_added():
    assert read("sparse", "float32", scipy.sparse.coo_matrix(([3, 7], ([0, 0], [0, 0])))) == [[10]]


MASKED = np.ma.array([[1, -999]], mask=[[0, 1]])


@pytest.mark.parametrize(
    ("kind", "dtype", "value", "message"),
    [
        ("ragged", "int64", ([3], [7], [2]), "rows go in a list"),
        ("sparse", "int64", scipy.sparse.coo_matrix(([3, 7], ([0, 0], [0, 0]))), "in one cell"),
        ("sparse", "int64", pa.array([[1], None]), "nulls"),
        ("sparse", "float32", pa.array([[1.0, None]]), "nulls"),
        ("sparse", "int64", pd.Series([[1], None]), "is sparse"),
        ("sparse", "float32", list(MASKED), "masked"),
        ("sparse", "string", ["ab", "c"], "is sparse"),
        ("ragged", "string", pa.array([["a", None]]), "nulls"),
        ("dense", "float32", MASKED, "masked"),
        ("dense", "float32", list(MASKED), "masked"),
        ("dense", "float32", [list(row) for row in MASKED], "masked"),
        ("dense", "int64", pa.array([[1], [2, 3]]), "not a rectangular"),
        ("dense", "int64", pd.Series([[1], [2, 3]]), "not a rectangular"),
        ("dense", "int64", [[9007199254740993.0]], "may have rounded"),
        ("dense", "int64", np.float64([[2**53]]), "may have rounded"),
        ("dense", "int64", np.float32([[16777217]]), "may have rounded"),
        ("dense", "int64", np.array([[5]], "timedelta64[s]"), "other than numbers"),
        ("dense", "string", [[np.int64(5)]], "str or bytes"),
    ],
)
def test_what_could_be_misread_is_refused(kind, dtype, value, message):
    with pytest.raises(tse.InvalidInputError, match=f"'x.*{message}"):
        read(kind, dtype, value)


@pytest.mark.parametrize(
    "column",
    [
        pa.array([1.0, None]),
        pa.chunked_array([pa.array([5, None, 6]).dictionary_encode()]),
        pa.array([5, None, 6]).dictionary_encode(null_encoding="encode"),
        pd.Series([1.0, None], dtype="Float64"),
        pd.Series([1.0, None], dtype="float64[pyarrow]"),
        pd.Series([1.0, None], dtype="category"),
    ],
    ids=range(6),
)
def test_a_missing_value_is_refused(column):
    with pytest.raises(tse.InvalidInputError, match="'x' holds nulls"):
        read("dense", "float32", column, (None, 1))


def test_nan_is_a_number():
    for column in (pd.Series([np.nan]), pa.array([np.nan])):
        assert np.isnan(read("dense", "float32", column, (None, 1))).all()


def test_one_input_under_two_spellings_is_refused():
    with pytest.raises(tse.InvalidInputError, match="'x' is given twice"):
        echo("dense", "int64")({"x": [[1]], "x:0": [[2]]})
