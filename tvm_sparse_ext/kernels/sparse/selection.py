"""Where and Unique. Each has a stage that finds the size of the result and one that fills it."""

import tvm
from tvm import te, tirx

from ...ir.scalars import Buffer, Dim, Expr, dtype_of, equal, is_float, product, select, unravel
from ..language.primitives import Primitives
from ..language.scalar import is_nan, like, not_equal
from ..language.stage import opaque


def _is_set(value: Expr) -> Expr:
    return not_equal(value, like(0, value))


def count_nonzero(data: te.Tensor) -> te.Tensor:
    def body(k: Primitives, data: Buffer, size: Buffer) -> None:
        flat = k.flat(data)
        k.count(product(data.shape), lambda i: _is_set(flat[i]), size)

    return opaque("count_nonzero", [data], [([1], "int64")], body)[0]


def nonzero(data: te.Tensor, count: Dim) -> te.Tensor:
    """The sorted coordinates of the `count` elements that are not zero."""

    def body(k: Primitives, data: Buffer, out: Buffer) -> None:
        def store(position: Expr, rank: Expr) -> None:
            for axis, coordinate in enumerate(unravel(position, data.shape)):
                k.store(out, [rank, axis], coordinate)

        flat = k.flat(data)
        k.compact(product(data.shape), lambda i: _is_set(flat[i]), store)

    return opaque("nonzero", [data], [([count, len(data.shape)], "int64")], body)[0]


def _identity_key(value: Expr) -> Expr:
    """An int64 that is equal for values that TensorFlow's Unique merges, NaN aside."""
    dtype = dtype_of(value)
    if not is_float(dtype):
        return value.astype("int64")
    width = tvm.DataType(dtype).bits
    bits = tirx.reinterpret(f"int{width}", value).astype("int64")
    # TensorFlow merges the two zeros in 32 and 64 bits only.
    return select(_is_set(value), bits, 0) if width >= 32 else bits


def first_occurrences(data: te.Tensor) -> list[te.Tensor]:
    """The number of distinct values, and for each element the first position of its value."""
    count = data.shape[0]

    def body(k: Primitives, data: Buffer, size: Buffer, firsts: Buffer) -> None:
        k.first_occurrences(count, lambda i: _identity_key(data[i]), firsts)
        if is_float(str(data.dtype)):  # each NaN is distinct
            k.map([count], lambda i: k.store(firsts, i, select(is_nan(data[i]), i, firsts[i])))
        k.count(count, lambda i: equal(firsts[i], i), size)

    return opaque("first_occurrences", [data], [([1], "int64"), ([count], "int64")], body)


def unique(data: te.Tensor, firsts: te.Tensor, distinct: Dim, index_dtype: str) -> list[te.Tensor]:
    """The distinct values in order of appearance, and each element's position among them."""
    count = data.shape[0]

    def body(k: Primitives, data: Buffer, firsts: Buffer, values: Buffer, inverse: Buffer) -> None:
        ranks = k.scratch([count], index_dtype)

        def store(position: Expr, rank: Expr) -> None:
            k.store(values, rank, data[position])
            k.store(ranks, position, rank.astype(index_dtype))

        k.compact(count, lambda i: equal(firsts[i], i), store)
        k.map([count], lambda i: k.store(inverse, i, ranks[firsts[i]]))

    outputs = [([distinct], str(data.dtype)), ([count], index_dtype)]
    return opaque("unique", [data, firsts], outputs, body)


def drop_repeats(data: te.Tensor) -> te.Tensor:
    """A vector of int64 with -1 for each number that it has had before."""

    def body(k: Primitives, data: Buffer, out: Buffer) -> None:
        k.first_occurrences(data.shape[0], data.__getitem__, out)
        k.map(data.shape, lambda i: k.store(out, i, select(equal(out[i], i), data[i], -1)))

    return opaque("drop_repeats", [data], [(data.shape, "int64")], body)[0]
