"""Writes a model's outputs as a Parquet or CSV table."""

import json
import math
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from ...errors import Error, InvalidInputError
from ...runtime.inputs.requests import json_string
from ...runtime.signature import TensorSpec
from ..outputs import replacing
from ..terminal import printable
from . import format_of

_GROUP_BATCHES, _GROUP_BYTES = 128, 1 << 24
_MOST_SPREAD_COLUMNS = 1024
_FORMULA, _NUMBER = r"^\s*[-=+@]|^[\t\r\n]", r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"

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
    # `pa.array` would import pandas, which takes as long as a million rows.
    numbers = np.ascontiguousarray(array, "float32" if kind == pa.float32() else None)
    return pa.Array.from_buffers(kind, numbers.size, [None, pa.py_buffer(numbers.ravel())])


@contextmanager
def table_writer(path: Path | None, schema: pa.Schema) -> Iterator[Write]:
    """Without a path it prints CSV."""
    is_parquet = path is not None and format_of(path) == "parquet"
    with replacing(path) if path else nullcontext(sys.stdout.buffer) as file:
        with _parquet(file, schema) if is_parquet else _csv(file, schema, path) as write:
            yield write
        file.flush()


def _require_distinct(names: Sequence[str]) -> None:
    [(name, count)] = Counter(names).most_common(1)
    if count > 1:
        raise Error(f"two columns of the output would be named {name!r}")


@contextmanager
def _parquet(file: Any, schema: pa.Schema) -> Iterator[Write]:
    _require_distinct(schema.names)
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


@contextmanager
def _csv(file: Any, schema: pa.Schema, path: Path | None) -> Iterator[Write]:
    empty = _cells(pa.RecordBatch.from_pylist([], schema))
    names = [name for name, _ in empty]
    names = _as_text(pa.array(names if path else map(printable, names))).to_pylist()
    _require_distinct(names)
    flat = pa.schema(zip(names, (cells.type for _, cells in empty), strict=True))
    options = pyarrow.csv.WriteOptions(delimiter="\t" if path and path.suffix == ".tsv" else ",")
    with pyarrow.csv.CSVWriter(file, flat, write_options=options) as writer:
        yield lambda batch: writer.write(pa.record_batch([x for _, x in _cells(batch)], flat))


def _cells(batch: pa.RecordBatch) -> list[tuple[str, pa.Array]]:
    """The columns as CSV can hold them: a vector as one for each element, other lists as JSON."""
    cells = []
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        kind = column.type
        is_vector = pa.types.is_fixed_size_list(kind) and not pa.types.is_nested(kind.value_type)
        if is_vector and kind.list_size <= _MOST_SPREAD_COLUMNS:
            items = (pc.list_element(column, place) for place in range(kind.list_size))
            cells += [(f"{name}_{place}", _plain(name, x)) for place, x in enumerate(items)]
        else:
            cells.append((name, _plain(name, column)))
    return cells


def _plain(name: str, column: pa.Array) -> pa.Array:
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if pa.types.is_nested(column.type):
        texts = (None if x is None else _as_json(x) for x in column.to_pylist())
        return pa.array(texts, pa.string())
    if "string" not in str(column.type) and "binary" not in str(column.type):
        return column
    try:
        return _as_text(column.cast(pa.string()))
    except pa.ArrowInvalid:
        raise Error(f"column {name!r} is not UTF-8 text; write Parquet instead") from None


def _as_json(value: list[Any] | Mapping[str, Any]) -> str:
    def other(item: Any) -> Any:
        return json_string(item) if isinstance(item, bytes) else str(item)

    return json.dumps(value, ensure_ascii=False, default=other)


def _as_text(cells: pa.Array) -> pa.Array:
    """With an apostrophe before what a spreadsheet would run as a formula."""
    is_formula = pc.match_substring_regex(cells, _FORMULA)
    if not pc.any(is_formula).as_py():
        return cells
    is_formula = pc.and_not(is_formula, pc.match_substring_regex(cells, _NUMBER))
    return pc.if_else(is_formula, pc.utf8_replace_slice(cells, 0, 0, "'"), cells)
