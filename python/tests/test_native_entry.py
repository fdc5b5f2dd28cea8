"""The compiled entry reads callers' values as `runtime.inputs` does, and mostly without Python."""

import functools
import itertools
import pickle
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import tensorflow as tf
from harness import trace
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import tvm_sparse_ext as tse
from tvm_sparse_ext.backend.python_entry.numbers import NUMBERS
from tvm_sparse_ext.runtime.inputs.names import flatten
from tvm_sparse_ext.runtime.native import plan

SHAPES = [(), (None,), (None, 1), (None, None), (None, None, None)]


@functools.cache
def echo(dtype):
    """It gives back its inputs, one of each shape."""
    return tse.compile(trace(lambda *xs: list(xs), *((shape, dtype) for shape in SHAPES)))


@functools.cache
def whole_echo(kind, dtype):
    if kind == "sparse":
        spec, parts = (
            tf.SparseTensorSpec([None, None], dtype),
            lambda x: [x.indices, x.values, x.dense_shape],
        )
    else:
        spec = tf.RaggedTensorSpec([None, None], dtype, row_splits_dtype=tf.int32)
        parts = lambda x: [x.values, x.row_splits]  # noqa: E731
    return tse.compile(tf.function(lambda x: parts(x)).get_concrete_function(spec))


def outcome(function):
    try:
        return [
            (
                x.dtype,
                x.shape,
                x.tolist() if x.dtype == object else np.where(x != x, 1, x).tobytes(),
            )
            for x in function()
        ]
    except tse.InvalidInputError as error:
        return str(error)


def assert_reads_as_python_does(model, inputs):
    def in_python():
        flat = flatten(model.signature, inputs)
        return [plan.plain_array(spec, flat[spec.name]) for spec in model.signature.inputs]

    assert outcome(lambda: model(inputs).values()) == outcome(in_python)


def with_one(dtype, place, value):
    filler = b"" if dtype == "string" else 0
    kind = object if dtype == "string" else dtype
    inputs = {f"x{i}": np.full([1] * len(shape), filler, kind) for i, shape in enumerate(SHAPES)}
    return {**inputs, f"x{place}": value}


def misaligned(x):
    if x.dtype == object or not x.itemsize:
        return x
    return np.frombuffer(b"." + x.tobytes(), x.dtype, x.size, 1).reshape(x.shape)


def in_arrow(x):
    """A slice of a column, so that it has an offset."""
    if not x.ndim or x.dtype == "float16":
        return x
    column = pa.array(
        np.concatenate([x[:1], x]).ravel().tolist()
        if x.dtype.kind in "OSU"
        else np.concatenate([x[:1], x]).ravel()
    )
    for axis in reversed(range(1, x.ndim)):
        count = (len(x[:1]) + len(x)) * int(np.prod(x.shape[1:axis]))
        if axis == 1 and x.shape[1]:
            column = pa.FixedSizeListArray.from_arrays(column, x.shape[1])
        else:
            column = pa.ListArray.from_arrays(
                np.arange(count + 1, dtype="int32") * x.shape[axis], column
            )
    return column[len(x[:1]) :]


FORMS = {
    "as it is": lambda x: x,
    "unpickled": lambda x: pickle.loads(pickle.dumps(x)),
    "Fortran": lambda x: np.array(x, order="F"),
    "reversed": lambda x: np.flip(np.flip(x).copy())[...] if x.ndim else x,
    "strided": lambda x: np.stack([x, x], -1)[..., 0],
    "misaligned": misaligned,
    "lists": lambda x: x.tolist(),
    "rows": lambda x: list(x) if x.ndim else x[()],
    "tuple": lambda x: tuple(x.tolist()) if x.ndim else x,
    "objects": lambda x: x.astype(object),
    "Arrow": in_arrow,
}
SLOW_FORMS = {
    "swapped": lambda x: x.astype(x.dtype.newbyteorder()),
    "pandas": lambda x: pd.Series(list(x)) if x.ndim and x.dtype != "float16" else x,
}
ANY_FORM = st.sampled_from([*FORMS.values(), *SLOW_FORMS.values()])
EDGES = [0, 1, 2, -1, 127, 128, 255, 256, 2**15, 2**24, 2**31, 2**32, 2**53, 2**63 - 1, -(2**63)]


@st.composite
def numbers(draw, shape):
    dtype = np.dtype(draw(st.sampled_from(NUMBERS)))
    if draw(st.booleans()):
        return draw(arrays.arrays(dtype, shape))
    items = st.sampled_from(EDGES[: draw(st.sampled_from([2, 5, 15]))])
    with np.errstate(all="ignore"):
        return draw(arrays.arrays("int64", shape, elements=items)).astype(dtype)


TEXT = st.text(max_size=4) | st.text("a\0é€😀\ud800", max_size=3)


@st.composite
def texts(draw, shape):
    items = draw(st.sampled_from([TEXT, st.binary(max_size=4)]))
    count = int(np.prod(shape))
    x = np.array(draw(st.lists(items, min_size=count, max_size=count)), object).reshape(shape)
    return np.array(x.tolist()).reshape(shape) if x.size and draw(st.booleans()) else x


def drawn_form(data, x):
    try:
        return data.draw(ANY_FORM)(x)
    except (UnicodeError, pa.ArrowException):  # Arrow holds no lone surrogate
        return x


@pytest.mark.parametrize("dtype", [*NUMBERS, "bfloat16", "string"])
@settings(max_examples=150)
@given(data=st.data())
def test_any_dense_value(dtype, data):
    place = data.draw(st.integers(0, len(SHAPES) - 1))
    rank = data.draw(st.sampled_from([len(SHAPES[place])] * 4 + [0, 1, 2]))
    shape = data.draw(
        arrays.array_shapes(
            min_dims=rank, max_dims=rank, min_side=0, max_side=10 if rank < 3 else 3
        )
    )
    kinds = [texts] * 5 + [numbers] if dtype == "string" else [numbers] * 9 + [texts]
    value = drawn_form(data, data.draw(data.draw(st.sampled_from(kinds))(shape)))
    assert_reads_as_python_does(echo(dtype), with_one(dtype, place, value))


ITEMS = st.sampled_from(
    [
        *EDGES,
        2**64,
        1.0,
        0.5,
        1e300,
        np.nan,
        True,
        np.int32(7),
        np.float32(2**24),
        None,
        "a",
        b"b",
        np.str_("é"),
    ]
)


@pytest.mark.parametrize("dtype", ["int64", "int32", "float32", "bool", "string"])
@given(
    value=st.recursive(ITEMS, lambda inner: st.lists(inner, max_size=3), max_leaves=6),
    place=st.integers(0, 4),
)
def test_any_nest_of_lists(dtype, value, place):
    assert_reads_as_python_does(echo(dtype), with_one(dtype, place, value))


@pytest.mark.parametrize("dtype", ["int64", "float32", "string"])
@pytest.mark.parametrize("kind", ["sparse", "ragged"])
@given(data=st.data())
def test_any_rows(kind, dtype, data):
    lengths = data.draw(st.lists(st.integers(0, 3), max_size=4))
    values = data.draw((texts if dtype == "string" else numbers)((sum(lengths),)))
    splits = np.cumsum([0, *lengths])
    rows = [values[a:b] for a, b in itertools.pairwise(splits)]
    form = data.draw(st.sampled_from(["arrays", "lists", "pandas", "Arrow"]))
    if form == "lists":
        rows = [row.tolist() for row in rows]
    elif form == "pandas":
        rows = pd.Series(rows, dtype=object)
    elif form == "Arrow" and isinstance(column := drawn_form(data, values), pa.Array):
        rows = pa.LargeListArray.from_arrays(np.append(0, splits), column)[1:]
    assert_reads_as_python_does(whole_echo(kind, dtype), {"x": rows})


@pytest.fixture
def conversions(monkeypatch):
    """The names of the inputs that Python has had to convert."""
    names, convert = [], plan.plain_array
    monkeypatch.setattr(plan, "plain_array", lambda s, x: names.append(s.name) or convert(s, x))
    monkeypatch.setattr(plan, "split", lambda *_: pytest.fail("Python has split it"))
    return names


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("dtype", "given_as"),
    [
        ("int64", "int32"),
        ("int32", "int64"),
        ("float32", "float64"),
        ("string", "U"),
        ("string", "S"),
    ],
)
def test_common_forms_need_no_conversion_in_python(conversions, form, dtype, given_as):
    x = np.arange(3000).reshape(1000, 3).astype(given_as)
    output = echo(dtype)(with_one(dtype, 3, FORMS[form](x)))["output_3"]
    assert output.tolist() == x.astype("S" if dtype == "string" else dtype).tolist()
    assert not conversions


@pytest.mark.parametrize(
    "form", [list, pa.array, pd.Series, lambda x: pa.chunked_array([x[:1], x[1:]])]
)
def test_nor_do_rows(conversions, form):
    indices, values, shape = whole_echo("sparse", "int64")(x=form([[3, 7], [], [9]])).values()
    assert (indices.tolist(), values.tolist()) == ([[0, 0], [0, 1], [2, 0]], [3, 7, 9])
    assert shape.tolist() == [3, 2] and not conversions


def test_one_odd_input_is_the_only_one_that_python_converts(conversions):
    echo("int64")(with_one("int64", 1, np.arange(3, dtype=">i8")))
    assert conversions == ["x1"]


def test_no_reference_is_kept_or_lost():
    model = echo("int64")
    for value in (np.arange(3), np.arange(3, dtype=">i4"), [1, 2], [1, "a"], pa.array([1]), None):
        inputs = with_one("int64", 1, value)
        watched = [value, inputs["x0"], np.dtype("int64"), inputs]
        calls = [lambda: model(inputs), lambda: model({**inputs, "other": 1})]  # noqa: B023
        counts = []
        for _ in range(3):
            for call in calls * 50:
                outcome(lambda call=call: call().values())
            counts.append(list(map(sys.getrefcount, watched)))
        # Other threads and caches may hold a few references to shared objects, but not a hundred.
        assert np.abs(np.subtract(counts[1], counts[2])).max() < 20


def test_a_huge_broadcast_is_refused():
    with pytest.raises(tse.InvalidInputError, match="memory"):
        echo("int64")(with_one("int64", 1, np.broadcast_to(np.int8(1), [2**50])))


def test_a_generator_is_read_once_whatever_follows_it():
    spec = tf.RaggedTensorSpec([None, None], tf.int64)
    model = tse.compile(
        tf.function(
            lambda a, b: [a.values, b.values, a.row_splits, b.row_splits]
        ).get_concrete_function(spec, spec)
    )
    outputs = model(a=(row for row in [[1, 2], [3]]), b=(range(2), [0, 2]))
    assert [x.tolist() for x in outputs.values()] == [[1, 2, 3], [0, 1], [0, 2, 3], [0, 2]]
