"""Hash tables that serving only reads. The reader has found their contents."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ... import op
from ...errors import InvalidModelError, UnsupportedOpError
from ...op.operands import expect
from ..context import Context
from ..library.arithmetic import Term, compute
from ..library.tables import indexed
from ..library.text import equal_strings
from ..registry import converter
from ..string_values import as_spans, from_spans, together
from ..values import Kind, Table, Value

Contents = Callable[[], tuple[np.ndarray, np.ndarray]]

# The reader has found the contents by these.
_FOUND_BY = ["container", "shared_name", "use_node_name_sharing", "value_dtype"]


@converter(
    *("HashTable", "HashTableV2", "MutableHashTable", "MutableHashTableV2"),
    *("MutableHashTableOfTensors", "MutableHashTableOfTensorsV2"),
    ignores=[*_FOUND_BY, "key_dtype", "value_shape"],
    total=True,
)
def hash_table(c: Context, *, contents: Contents | None = None) -> Value:
    if contents is None:
        raise UnsupportedOpError("that nothing initialises, or that loading changes")
    return c.shared(contents, lambda: Table("resource", (), contents=_distinct(c, *contents())))


@converter(
    "MutableDenseHashTableV2",
    ignores=[*_FOUND_BY, "initial_num_buckets", "max_load_factor"],
    strings=True,
)
def dense_table(
    c: Context, *markers: Value, value_shape: Sequence[int], contents: Contents | None = None
) -> Value:
    """A dense table. Its contents are its buckets, where two keys mark the empty and deleted."""
    if contents is None or not all(x.is_constant and x.rank == 0 for x in markers):
        raise UnsupportedOpError("whose keys are vectors, or that loading changes")
    keys, values = contents()
    keys, values = keys.ravel(), values.reshape(keys.size, *value_shape)
    is_used = np.logical_and(*(keys != x.elements for x in markers))
    return Table("resource", (), contents=[keys[is_used], values[is_used]], reserved=markers)


def _distinct(c: Context, keys: np.ndarray, values: np.ndarray) -> list[np.ndarray]:
    if keys.ndim != 1 or keys.shape != values.shape[:1]:
        raise InvalidModelError(f"{c.node}: its keys and values are not vectors of one length")
    listed = keys.tolist()
    if len(set(listed)) == len(listed):
        return [keys, values]
    places: dict[Any, int] = {}
    for place, key in enumerate(listed):
        if np.any(values[places.setdefault(key, place)] != values[place]):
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
    """The value of each key, or else the default, which is one value or one for each key."""

    def build() -> tuple[list[Value], Value]:
        order, index = indexed(table.contents[0])
        return index, Value.of_array(table.contents[1][order])

    index, values = c.shared(("index", table), build)
    is_text = keys.dtype == "string"
    fits = default.dtype == values.dtype and is_text == (table.contents[0].dtype == object)
    expect(fits, "the keys and the default must have the table's types")
    for marker in table.reserved:
        is_marker = equal_strings(c, keys, marker) if is_text else compute(c, "Equal", keys, marker)
        c.require_all(
            compute(c, "LogicalNot", is_marker), "a key is the table's empty or deleted key"
        )
    places = c.apply(op.find_keys, index, list(as_spans(c, keys)) if is_text else [keys])
    data = None
    if values.dtype == "string":
        data, (values, default) = together(c, [values, default])
    if default.rank < values.rank:
        found = c.apply(
            op.pick, values, places, c.with_shape(default, values.shape[1:], "the default")
        )
    else:
        rows = Term(c, c.apply(op.pick, values, places, c.scalar(0, values.dtype)))
        is_known = Term(c, c.reshape(places, [*places.shape, *[1] * (values.rank - 1)])) >= 0
        found = rows.where(is_known, c.with_shape(default, rows.value.shape, "the default")).value
    return from_spans(c, data, found) if data else found
