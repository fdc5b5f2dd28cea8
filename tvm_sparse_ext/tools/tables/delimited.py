"""Reads CSV. Arrow splits it into cells of text, and the model's inputs say what those mean."""

import csv
import functools
import io
from typing import Any, BinaryIO

import jiter
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from ...errors import InvalidInputError
from ...runtime.inputs.requests import with_bytes
from .source import BLOCK_BYTES, Batch, Column, Request, Rewound, Source, arrow_type, rebatched

_DELIMITERS = ",;\t|"
_LINES_BEFORE_HEADER = 20
_HEADER_BYTES = 1 << 20


def _find_header(lines: list[bytes], request: Request) -> tuple[int, str, list[str]]:
    """The line and the delimiter that give the most of the wanted columns, and all the names."""
    candidates = [
        (place, delimiter, next(csv.reader([text], delimiter=delimiter)))
        for place, line in enumerate(lines[: _LINES_BEFORE_HEADER + 1])
        if (text := line.decode("utf-8-sig", "replace")[: csv.field_size_limit()].strip("\r\n"))
        for delimiter in _DELIMITERS
    ]
    if not candidates:
        raise InvalidInputError("the table is empty: it has not even a header")
    return min(candidates, key=lambda x: (len(request.missing(_trimmed(x[2]))), x[0], -len(x[2])))


def _trimmed(names: list[str]) -> list[str]:
    return [name.strip() for name in names]


def read_csv(stream: BinaryIO, request: Request) -> Source:
    lines = stream.read(_HEADER_BYTES).splitlines(keepends=True)
    if lines and b"\0" in lines[0]:
        raise InvalidInputError(
            "the table is not UTF-8 text; if it is UTF-16, add --encoding utf-16"
        )
    place, delimiter, written = _find_header(lines, request)
    names = _trimmed(written)
    columns = request.columns(names)
    numbers = list(map(str, range(len(names))))
    rest = Rewound(b"".join(lines[place + 1 :]) or b"\n", stream)
    batches = pyarrow.csv.open_csv(
        io.BufferedReader(rest),
        # Without threads Arrow says which row has too few or too many cells.
        pyarrow.csv.ReadOptions(use_threads=False, block_size=BLOCK_BYTES, column_names=numbers),
        pyarrow.csv.ParseOptions(delimiter=delimiter, newlines_in_values=True),
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(numbers, pa.binary())),
    )
    places = {name: names.index(name) for name in [*columns, *request.keep]}
    may_be_all_empty = all(x.dtype == "string" and x.is_single for x in columns.values())

    def convert(rows: pa.RecordBatch) -> Batch:
        rows = rows if may_be_all_empty else _without_empty_rows(rows)
        # A column whose name is padded with spaces has its cells padded too.
        texts = {
            name: _text(name, rows[place], is_padded=written[place] != name)
            for name, place in places.items()
        }
        inputs = {name: _values(name, texts[name], column) for name, column in columns.items()}
        return Batch(inputs, [texts[name] for name in request.keep], len(rows))

    kept = [pa.field(name, pa.string()) for name in request.keep]
    return Source(rebatched(batches, request.batch_size), convert, kept)


def _without_empty_rows(rows: pa.RecordBatch) -> pa.RecordBatch:
    """Spreadsheets leave rows of nothing but delimiters."""
    if rows.num_columns == 1 or pc.min(pc.binary_length(rows[0])).as_py():
        return rows
    lengths = functools.reduce(pc.add, map(pc.binary_length, rows.columns))
    return rows.filter(pc.greater(lengths, 0))


def _text(name: str, cells: pa.Array, is_padded: bool) -> pa.Array:
    try:
        text = cells.cast(pa.string())
    except pa.ArrowInvalid:
        raise InvalidInputError(
            f"column {name!r} is not UTF-8; name the file's --encoding, such as cp1252"
        ) from None
    return pc.ascii_trim(text, " ") if is_padded else text


def _values(name: str, cells: pa.Array, column: Column) -> Any:
    if column.is_single and column.dtype == "string":
        return cells
    try:
        if not column.is_single or (column.depth and len(cells) and "[" in cells[0].as_py()):
            lists = list(map(jiter.from_json, cells.cast(pa.binary()).to_pylist()))
            return with_bytes(lists) if column.dtype == "string" else lists
        return _numbers(cells, arrow_type(column.dtype))
    except ValueError:
        wanted = f"a plain {column.dtype}" if column.is_single else "a list in JSON, such as [3, 7]"
        cell = cells[-1].as_py()  # only the message for a run that ends at the bad row is shown
        raise InvalidInputError(f"column {name!r} has {cell[:80]!r}, not {wanted}") from None


def _numbers(cells: pa.Array, kind: pa.DataType) -> pa.Array:
    try:
        return cells.cast(kind)
    except pa.ArrowInvalid:
        # As pandas writes integers. With more zeros the point may be one that groups thousands.
        plain = pc.replace_substring_regex(cells, r"^\s*\+?(\S*?)(\.0)?\s*$", r"\1")
        return plain.cast(kind)
