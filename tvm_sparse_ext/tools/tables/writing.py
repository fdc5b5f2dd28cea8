"""Writes a model's outputs as a Parquet or CSV table."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ...errors import Error, InvalidInputError
from ...runtime.signature import TensorSpec

_GROUP_BATCHES, _GROUP_BYTES = 128, 1 << 24

Write = Callable[[pa.RecordBatch], None]


def _inner_sizes(spec: TensorSpec) -> tuple[int | None, ...]:
    """Those of a cell. One number is not put in a list."""
    return () if set(spec.shape[1:]) <= {1} else spec.shape[1:]


def output_field(spec: TensorSpec) -> pa.Field:
    is_narrow = "float" in spec.dtype and spec.dtype != "float64"
    kind = pa.float32() if is_narrow else pa.type_for_alias(spec.dtype)
    for size in reversed(_inner_sizes(spec)):
        kind = pa.list_(kind, size) if size else pa.large_list(kind)
    return pa.field(spec.name, kind)


def output_column(name: str, array: np.ndarray, kind: pa.DataType, axis: int = 1) -> pa.Array:
    """An output as a column of the type that `output_field` gives."""
    if pa.types.is_fixed_size_list(kind):
        items = output_column(name, array, kind.value_type, axis + 1)
        return pa.FixedSizeListArray.from_arrays(items, kind.list_size)
    if pa.types.is_large_list(kind):
        starts = np.arange(math.prod(array.shape[:axis]) + 1) * array.shape[axis]
        items = output_column(name, array, kind.value_type, axis + 1)
        return pa.LargeListArray.from_arrays(starts, items)
    if kind == pa.string():
        try:
            return pa.array(array.ravel(), pa.binary()).cast(kind)
        except pa.ArrowInvalid:
            raise InvalidInputError(f"output {name!r} is not UTF-8 text") from None
    if kind == pa.bool_():
        return pa.array(array.ravel())
    # `pa.array` would import pandas, which is slow to start.
    numbers = np.ascontiguousarray(array, "float32" if kind == pa.float32() else None)
    return pa.Array.from_buffers(kind, numbers.size, [None, pa.py_buffer(numbers.ravel())])


def require_distinct(names: Sequence[str]) -> None:
    [(name, count)] = Counter(names).most_common(1)
    if count > 1:
        raise Error(f"two columns of the output would be named {name!r}")


@contextmanager
def parquet_writer(file: Any, schema: pa.Schema) -> Iterator[Write]:
    require_distinct(schema.names)
    waiting: list[pa.RecordBatch] = []
    size = 0
    repeating = [field.name for field in schema if field.type == pa.string()]

    def flush() -> None:
        writer.write_table(pa.Table.from_batches(waiting, schema))
        waiting.clear()

    def write(batch: pa.RecordBatch) -> None:
        nonlocal size
        waiting.append(batch)
        size += batch.nbytes
        if size >= _GROUP_BYTES or len(waiting) >= _GROUP_BATCHES:
            flush()
            size = 0

    with pq.ParquetWriter(file, schema, use_dictionary=repeating) as writer:
        yield write
        if waiting:
            flush()
