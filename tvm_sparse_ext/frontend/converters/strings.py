"""Hashing, crossing and vocabularies."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ... import op
from ...errors import InvalidModelError, UnsupportedOpError
from ...ir.scalars import as_expr, equal, is_integer
from ...op.operands import expect
from ..context import Context
from ..library.ragged import rows_of_lengths
from ..library.shapes import flatten, iota, pack, window
from ..library.tables import indexed
from ..registry import converter
from ..string_values import as_spans, from_spans, together
from ..values import Kind, Table, Value


@converter("StringToHashBucketFast", strings=True, keeps_shape=True)
def hash_bucket(c: Context, x: Value, *, num_buckets: int) -> Value:
    expect(x.dtype == "string" and num_buckets > 0, "it takes strings and at least one bucket")
    return c.apply(op.fingerprint, *as_spans(c, x), num_buckets)


@converter("AsString", strings=True, keeps_shape=True)
def as_string(c: Context, x: Value, *, width: int = -1, fill: str = "") -> Value:
    if width > 0 or fill or not (is_integer(x.dtype) or x.dtype == "string"):
        raise UnsupportedOpError("on other than integers, or with padding")
    if x.dtype == "string":
        return x
    data, spans = c.apply(op.as_string, c.reshape(x, [c.name_size(x.size)]))
    return from_spans(c, data, c.reshape(spans, x.shape))


@converter("SparseCross", ignores=["internal_type"], strings=True)  # hashing has one form
def sparse_cross(
    c: Context,
    *operands: Value,
    N: int,
    hashed_output: bool,
    out_type: str = "int64",
    num_buckets: int,
    hash_key: int,
) -> list[Value]:
    if not hashed_output or out_type != "int64":
        raise UnsupportedOpError("that is not hashed")
    dense, rows, values = operands[3 * N :], [], []
    expect(all(x.rank == 2 for x in (*operands[:N], *dense)), "the features must have rank 2")
    shapes = [c.sizes(c.with_shape(x, [2], "each shape")) for x in operands[2 * N : 3 * N]]
    first, *others = (shape[0] for shape in (*shapes, *(x.shape for x in dense)))
    for other in others:
        c.require(equal(first, other), ["the features have ", first, " and ", other, " rows"])
    [batch] = c.new_shape([first])
    for indices, own in zip(operands[:N], operands[N : 2 * N], strict=True):
        count = indices.shape[0]
        indices = c.with_shape(indices, [count, 2], "the indices")
        rows.append(c.reshape(window(c, indices, [0, 0], [count, 1]), [count]))
        values.append(c.with_shape(_as_feature(c, own), [count], "the values"))
    for own in dense:
        numbers = c.reshape(iota(c, own.shape[0]), [own.shape[0], 1])
        rows.append(flatten(c, c.broadcast_to(numbers, own.shape), 2))
        values.append(flatten(c, _as_feature(c, own), 2))
    starts, counts = c.apply(op.cross_counts, rows, batch)
    crossed = rows_of_lengths(c, counts)
    c.require(as_expr(crossed.ids.size) < 2**31, ["there are 2^31 combinations or more"])
    indices = pack(c, crossed.ids, crossed.columns(), axis=1)
    hashes = c.apply(op.cross_hashes, values, starts, indices, hash_key, num_buckets or 2**63 - 1)
    return [indices, hashes, Value.of_elements([batch, crossed.longest()], "int64")]


def _as_feature(c: Context, x: Value) -> Value:
    return c.apply(op.fingerprint, *as_spans(c, x)) if x.dtype == "string" else x


@converter(
    *("HashTable", "HashTableV2"),
    # The reader has found the contents by these.
    ignores=["container", "shared_name", "use_node_name_sharing", "key_dtype", "value_dtype"],
    total=True,
)
def hash_table(c: Context, *, contents: Callable[[], Any] | None = None) -> Value:
    if contents is None:
        raise UnsupportedOpError("that nothing initialises")
    return c.shared(contents, lambda: Table("resource", (), contents=_distinct(c, *contents())))


def _distinct(c: Context, keys: np.ndarray, values: np.ndarray) -> list[np.ndarray]:
    if keys.ndim != 1 or keys.shape != values.shape:
        raise InvalidModelError(f"{c.node}: its keys and values are not vectors of one length")
    listed = keys.tolist()
    if len(set(listed)) == len(listed):
        return [keys, values]
    places: dict[Any, int] = {}
    for place, key in enumerate(listed):
        if values[places.setdefault(key, place)] != values[place]:
            raise InvalidModelError(f"{c.node}: the key {key!r} has two values")
    kept = list(places.values())
    return [keys[kept], values[kept]]


@converter("LookupTableSize", "LookupTableSizeV2", kinds=[Kind.TABLE])
def table_size(_c: Context, table: Table) -> Value:
    return Value.of_array(np.array(len(table.contents[0]), "int64"))


@converter(
    "LookupTableFind", "LookupTableFindV2", strings=True, kinds=[Kind.TABLE], keeps_shape=True
)
def table_find(c: Context, table: Table, keys: Value, default: Value) -> Value:
    def build() -> tuple[list[Value], Value]:
        order, index = indexed(table.contents[0])
        return index, Value.of_array(table.contents[1][order])

    index, values = c.shared(("index", table), build)
    expect(default.dtype == values.dtype and default.rank == 0, "the default must be one value")
    places = c.apply(
        op.find_keys, index, list(as_spans(c, keys)) if keys.dtype == "string" else [keys]
    )
    if values.dtype != "string":
        return c.apply(op.pick, values, places, default)
    data, (values, default) = together(c, [values, default])
    return from_spans(c, data, c.apply(op.pick, values, places, default))
