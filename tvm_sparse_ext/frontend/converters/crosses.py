"""Feature crosses: each combination of one value from each feature of a row."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ... import op
from ...ir.scalars import Dim, as_expr, equal
from ...ir.spans import span
from ...op.operands import expect
from ..context import Context
from ..library.arithmetic import Term, cast
from ..library.ragged import Rows, Runs
from ..library.shapes import bitcast, column, flatten, insert_axis, iota, vector
from ..library.text import Strings, constant_text, decimal, join_last_axes
from ..registry import converter
from ..string_values import as_spans, from_spans, moved, together
from ..values import Value

_ALL_BUCKETS = 2**63 - 1
_SEPARATOR = b"_X_"


class _Feature(NamedTuple):
    #: The row of each value.
    rows: Value
    values: Value
    batch: Dim
    is_dense: bool = False


def _sparse_feature(c: Context, indices: Value, values: Value, shape: Value) -> _Feature:
    expect(indices.rank == 2, "the features must have rank 2")
    indices = c.with_shape(indices, [indices.shape[0], 2], "the indices")
    values = moved(c, values, lambda x: c.with_shape(x, indices.shape[:1], "the values"))
    return _Feature(
        column(c, indices, 0), values, c.sizes(c.with_shape(shape, [2], "each shape"))[0]
    )


def _dense_feature(c: Context, x: Value) -> _Feature:
    expect(x.rank == 2, "the features must have rank 2")
    rows = c.broadcast_to(insert_axis(c, iota(c, x.shape[0]), 1), x.shape)
    return _Feature(
        flatten(c, rows, 2), moved(c, x, lambda own: flatten(c, own, 2)), x.shape[0], True
    )


def _ragged_feature(c: Context, values: Value, splits: Value) -> _Feature:
    expect(values.rank == 1, "the values must be a vector")
    rows = Rows(c, splits, values.shape[0])
    return _Feature(rows.ids, values, rows.count)


def _features(c: Context, operands: Sequence[Value], count: int) -> list[_Feature]:
    """The features in a node's operands. These are the indices, the values and the shapes of
    `count` sparse features, and then the dense ones."""
    sparse_ones = (_sparse_feature(c, *operands[i : 3 * count : count]) for i in range(count))
    return [*sparse_ones, *(_dense_feature(c, x) for x in operands[3 * count :])]


class _Cross:
    def __init__(self, c: Context, features: Sequence[_Feature]) -> None:
        self._c, self._features, first = c, features, features[0].batch
        for other in (feature.batch for feature in features[1:]):
            c.require(equal(first, other), ["the features have ", first, " and ", other, " rows"])
        [batch] = c.new_shape([first])
        self._starts, counts = c.apply(op.cross_counts, [x.rows for x in features], batch)
        self.runs = Runs(c, counts)
        c.require(as_expr(self.runs.total) < 2**31, ["there are 2^31 combinations or more"])
        self._indices = self.runs.indices()

    def hashed(self, buckets: int, key: int | None, number: Callable[[_Feature], Value]) -> Value:
        numbers = list(map(number, self._features))
        return self._c.apply(
            op.cross_hashes, numbers, self._starts, self._indices, key, buckets or _ALL_BUCKETS
        )

    def joined(self, separator: bytes) -> Value:
        c = self._c
        data, spans = together(c, [decimal(c, feature.values) for feature in self._features])
        members = c.apply(op.text.cross_members, spans, self._starts, self._indices)
        return join_last_axes(c, from_spans(c, data, members), 1, separator)

    def sparse(self, values: Value) -> list[Value]:
        return [self._indices, values, vector([self.runs.count, self.runs.longest])]


def _fingerprints(c: Context, feature: _Feature) -> Value:
    x = feature.values
    return c.apply(op.fingerprint, *as_spans(c, x)) if x.dtype == "string" else x


# The types follow from the operands and from whether the result is hashed.
@converter("SparseCross", ignores=["internal_type", "out_type"], strings=True)
def sparse_cross(
    c: Context, *operands: Value, N: int, hashed_output: bool, num_buckets: int, hash_key: int
) -> list[Value]:
    cross = _Cross(c, _features(c, operands, N))
    if hashed_output:
        return cross.sparse(
            cross.hashed(num_buckets, hash_key, functools.partial(_fingerprints, c))
        )
    return cross.sparse(cross.joined(_SEPARATOR))


@converter("SparseCrossV2", strings=True)
def sparse_cross_v2(c: Context, *operands: Value, N: int) -> list[Value]:
    cross = _Cross(c, _features(c, operands[:-1], N))
    return cross.sparse(cross.joined(constant_text(operands[-1], "a separator")))


@converter("SparseCrossHashed", strings=True)
def sparse_cross_hashed(c: Context, *operands: Value, N: int) -> list[Value]:
    *features, buckets, strong, salt = operands
    [is_strong] = c.integers(cast(c, strong, DstT="int64"), "strong_hash")
    key = c.integers(salt, "a salt")
    expect(len(key) == 2, "the salt must be two numbers")

    def number(feature: _Feature) -> Value:
        x = feature.values
        if x.dtype != "string":
            if feature.is_dense and not is_strong:
                return x
            data = flatten(c, bitcast(c, x, "uint8"), 2)  # TensorFlow hashes four bytes of each
            x = from_spans(c, data, (Term(c, iota(c, x.shape[0])) * span(8, 0) + 4).value)
        if is_strong:
            return Strings(c, x).apply(op.text.other_hash, key=key)
        return Strings(c, x).apply(op.fingerprint)

    cross = _Cross(c, _features(c, features, N))
    return cross.sparse(cross.hashed(max(*c.integers(buckets, "buckets"), 0), None, number))


@converter("RaggedCross", ignores=["out_values_type"], strings=True)
def ragged_cross(
    c: Context,
    *operands: Value,
    input_order: str,
    hashed_output: bool,
    num_buckets: int,
    hash_key: int,
    out_row_splits_type: str,
) -> list[Value]:
    ragged, count = input_order.count("R"), input_order.count("S")
    others = iter(_features(c, operands[2 * ragged :], count))
    kinds = {
        "R": (_ragged_feature(c, *operands[i : 2 * ragged : ragged]) for i in range(ragged)),
        "S": iter([next(others) for _ in range(count)]),
        "D": others,
    }
    cross = _Cross(c, [next(kinds[kind]) for kind in input_order])
    if hashed_output:
        values = cross.hashed(num_buckets, hash_key, functools.partial(_fingerprints, c))
    else:
        values = cross.joined(_SEPARATOR)
    return [values, cast(c, cross.runs.splits, DstT=out_row_splits_type)]
