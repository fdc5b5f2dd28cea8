"""Writes CSV in which text stays text."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from ...errors import Error
from ...runtime.inputs.requests import json_string
from ..terminal import printable
from .writing import Write, require_distinct

_MOST_SPREAD_COLUMNS = 1024
_FORMULA, _NUMBER = r"^\s*[-=+@]|^[\t\r\n]", r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"


@contextmanager
def csv_writer(file: Any, schema: pa.Schema, path: Path | None) -> Iterator[Write]:
    empty = _cells(pa.RecordBatch.from_pylist([], schema))
    names = [name for name, _ in empty]
    names = _as_text(pa.array(names if path else map(printable, names))).to_pylist()
    require_distinct(names)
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
