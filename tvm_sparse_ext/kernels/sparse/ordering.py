"""Sorting, searching and merging."""

from collections.abc import Callable

from tvm import te, tirx

from ...ir.scalars import (
    Buffer,
    Dim,
    Expr,
    all_of,
    any_of,
    as_index,
    const,
    equal,
    maximum,
    minimum,
    negate,
    product,
    select,
    unravel,
)
from ..language.primitives import Primitives
from ..language.scalar import is_nan, widen
from ..language.stage import injective, opaque
from .top_k import ordered_bits

_SEARCH_GROUP = 32
_SIGN_BIT = -(2**63)
_MERGE_RUN = 256


def _before(left: Buffer, i: Expr, right: Buffer, j: Expr, columns: int) -> Expr:
    """Whether row i of one matrix sorts before row j of another, by their first columns."""
    result = const(False, "bool")
    for column in reversed(range(columns)):
        a, b = left[i, column], right[j, column]
        result = any_of(a < b, all_of(equal(a, b), result))
    return result


def _first_unsorted(k: Primitives, rows: Buffer) -> Expr:
    width = int(rows.shape[1])
    return k.find(rows.shape[0], lambda i: _before(rows, i, rows, maximum(i - 1, 0), width))[0]


def sort_order(keys: te.Tensor) -> te.Tensor:
    """The positions of the rows of an int64 matrix in stable, row-major sorted order."""
    count, width = keys.shape

    def body(k: Primitives, keys: Buffer, out: Buffer) -> None:
        k.map([count], lambda i: k.store(out, i, i))
        with k.if_(_first_unsorted(k, keys) < count), k.loop(0, width) as step:
            column = k.let(width - 1 - step)
            bits = k.highest_bit(count, lambda i: keys[i, column])
            order, moved = k.sorted_order(
                count, lambda i: keys[out[i], column] ^ const(_SIGN_BIT), bits
            )
            k.map([count], lambda i: k.store(moved, i, out[order[i]]))
            k.map([count], lambda i: k.store(out, i, moved[i]))

    return opaque("sort_order", [keys], [([count], "int64")], body)[0]


def run_ids(rows: te.Tensor, columns: int) -> te.Tensor:
    """Numbers the runs of sorted rows that agree in their first `columns`."""
    count = rows.shape[0]

    def body(k: Primitives, rows: Buffer, out: Buffer) -> None:
        def ends_run(i: Expr) -> Expr:
            return _before(rows, i, rows, minimum(i + 1, count - 1), columns).astype("int64")

        k.scan(count, ends_run, lambda i, earlier: k.store(out, i, earlier))

    return opaque("run_ids", [rows], [([count], "int64")], body)[0]


def merge_rows(left: te.Tensor, right: te.Tensor) -> list[te.Tensor]:
    """Merges two sorted matrices, pairing equal rows one to one. For each of as many slots as
    they have rows, gives the row that each contributes, or -1. Some slots stay unused."""
    (lefts, width), rights = left.shape, right.shape[0]
    columns = int(width)

    def body(
        k: Primitives, left: Buffer, right: Buffer, from_left: Buffer, from_right: Buffer
    ) -> None:
        is_sorted = all_of(*(_first_unsorted(k, x) >= x.shape[0] for x in (left, right)))
        # TensorFlow's result for unsorted rows is whatever its single pass makes of them.
        pieces = k.let(select(is_sorted, lefts // _MERGE_RUN + 1, 1))

        def boundary(piece: Expr) -> list[Expr]:
            ends = [k.cell(select(piece > 0, size, 0)) for size in (lefts, rights)]
            with k.if_(all_of(piece > 0, piece * _MERGE_RUN < lefts, piece < pieces)):
                for end, rows in zip(ends, (left, right), strict=True):
                    is_before = _is_before(rows, left, piece * _MERGE_RUN, columns)
                    end.set(k.partition_point(0, rows.shape[0], is_before))
            return [end.get() for end in ends]

        def merge(piece: Expr) -> None:
            (first_i, first_j), (end_i, end_j) = boundary(piece), boundary(piece + 1)
            i, j = k.cell(first_i), k.cell(first_j)
            with k.loop(first_i + first_j, end_i + end_j) as slot:
                a, b = i.get(), j.get()
                takes = [k.cell(a < end_i), k.cell(b < end_j)]
                with k.if_(all_of(a < end_i, b < end_j)):
                    takes[0].set(negate(_before(right, b, left, a, columns)))
                    takes[1].set(negate(_before(left, a, right, b, columns)))
                for take, cursor, out in zip(takes, (i, j), (from_left, from_right), strict=True):
                    k.store(out, slot, select(take.get(), cursor.get(), -1))
                    cursor.add(take.get().astype("int64"))

        k.map([pieces], merge, cost=8 * _MERGE_RUN)

    return opaque("merge_rows", [left, right], [([lefts + rights], "int64")] * 2, body)


def _is_before(rows: Buffer, other: Buffer, pivot: Expr, columns: int) -> Callable[[Expr], Expr]:
    return lambda i: _before(rows, i, other, pivot, columns)


def search_sorted(bounds: te.Tensor, values: te.Tensor, right: bool) -> te.Tensor:
    """For each row of `values`, how many of that row's bounds lie below each, or also at it."""

    def body(k: Primitives, bounds: Buffer, values: Buffer, out: Buffer) -> None:
        def is_before(row: Expr, place: Expr, column: Expr) -> Expr:
            bound, value = k.let(widen(bounds[row, place])), k.let(widen(values[row, column]))
            return any_of(bound <= value, is_nan(value), is_nan(bound)) if right else bound < value

        def search(row: Expr, group: Expr) -> None:
            """Runs a group of searches in step, so that no branch depends on the data."""
            first, rest = k.let(group * _SEARCH_GROUP), k.cell(bounds.shape[1])
            end = k.let(tirx.min(first + _SEARCH_GROUP, values.shape[1]))
            with k.loop(first, end) as column:
                k.store(out, [row, column], 0)
            with k.while_(rest.peek() > 0):
                half = k.let((rest.get() + 1) >> 1)
                with k.loop(first, end) as column:
                    low = k.let(out[row, column])
                    before = k.let(is_before(row, low + half - 1, column))
                    k.store(out, [row, column], low + select(before, half, 0))
                rest.set(rest.get() >> 1)

        grid = [values.shape[0], (values.shape[1] + _SEARCH_GROUP - 1) // _SEARCH_GROUP]
        k.map([product(grid)], lambda i: search(*map(k.let, unravel(i, grid))), 16 * _SEARCH_GROUP)

    return opaque("search_sorted", [bounds, values], [(values.shape, "int64")], body)[0]


def descending_keys(data: te.Tensor) -> te.Tensor:
    """Keys that make `sort_order` sort each row of a matrix from its largest element down."""
    length = maximum(data.shape[1], 1)

    def key(i: Expr, column: Expr) -> Expr:
        return select(
            equal(column, 0),
            i // length,
            ~as_index(ordered_bits(data[i // length, i % length].asobject())),
        )

    return injective("descending_keys", [product(data.shape), 2], key)


def remainders(positions: te.Tensor, length: Dim) -> te.Tensor:
    """Row-major positions in a matrix with rows of `length`, as columns of their own rows."""
    return injective("remainders", positions.shape, lambda row, i: positions[row, i] - row * length)
