"""Reads CSV. Arrow splits it into cells of text, and the model's inputs say what those mean."""

import csv
import functools
import re
from collections.abc import Iterator
from typing import Any, BinaryIO

import jiter
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from ...errors import InvalidInputError
from ...runtime.inputs.requests import with_bytes
from .source import BLOCK_BYTES, Batch, Column, Request, Source, rebatched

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
    return min(
        candidates, key=lambda x: (len(request.missing(_names(x[2], request))), x[0], -len(x[2]))
    )


def _names(written: list[str], request: Request) -> list[str]:
    """The header's names without spaces around them, and in the case in which they are wanted."""
    names = [name.strip() for name in written]
    absent = {name.casefold(): name for name in request.missing(names)}
    wanted = {*request.signature.whole_names, *request.keep}
    return [name if name in wanted else absent.get(name.casefold(), name) for name in names]


def _skip_if_blank(row: Any) -> str:
    return "error" if row.text.strip() else "skip"


def _blocks(start: bytes, stream: BinaryIO) -> Iterator[bytes]:
    """The text in pieces that end with a row. Arrow's own streaming reads ahead on a thread, which
    kills the process if it is still in a Python stream at exit."""
    text = start
    while more := stream.read(BLOCK_BYTES):
        text += more
        line_end = b"\n" if b"\n" in text else b"\r"
        end = last = text.rstrip(b"\r\n").rfind(line_end)  # those may be the file's last lines
        if last < 0 and len(text) > BLOCK_BYTES:
            raise ValueError(f"a row is longer than {BLOCK_BYTES} bytes")
        quotes = text.count(b'"', 0, end)
        while end >= 0 and quotes % 2:  # that line break is inside a cell
            earlier = text.rfind(line_end, 0, end)
            end, quotes = earlier, quotes - text.count(b'"', max(earlier, 0), end)
        if end < 0 and len(text) > 2 * BLOCK_BYTES:  # the quote is a stray one, as in 5" disk
            end = last
        yield text[: end + 1]
        text = text[end + 1 :]
    if text := text.rstrip(b"\r\n"):
        yield text + b"\n"


def _batches(blocks: Iterator[bytes], delimiter: str, width: int) -> Iterator[pa.RecordBatch]:
    """Every cell is read as bytes. A row is added to each block, which an open quote would eat."""
    names, done = list(map(str, range(width))), 0
    last_row = delimiter.join("." * width).encode() + b"\n"
    parsing = pyarrow.csv.ParseOptions(
        delimiter=delimiter,
        newlines_in_values=True,
        ignore_empty_lines=width > 1,  # in a lone column such a line is an empty cell
        invalid_row_handler=_skip_if_blank,
    )
    for block in blocks:
        text = block + last_row
        try:
            table = pyarrow.csv.read_csv(
                pa.BufferReader(text),
                # Without threads Arrow says which row has too few or too many cells.
                pyarrow.csv.ReadOptions(
                    use_threads=False, block_size=len(text), column_names=names
                ),
                parsing,
                pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.binary())),
            )
        except pa.ArrowInvalid as error:
            found = re.search(r"Row #(\d+)(.*)", str(error))
            raise ValueError(f"row {done + int(found[1])}{found[2]}" if found else error) from None
        if table[-1][-1].as_py() != b".":
            raise ValueError(f"row {done + len(table)} has a quote that is not closed")
        done += len(table) - 1
        yield from table[:-1].to_batches()


def read_csv(stream: BinaryIO, request: Request) -> Source:
    lines = stream.read(_HEADER_BYTES).splitlines(keepends=True)
    if lines and b"\0" in lines[0]:
        raise InvalidInputError(
            "the table is not UTF-8 text; if it is UTF-16, add --encoding utf-16"
        )
    place, delimiter, written = _find_header(lines, request)
    names = _names(written, request)
    columns = request.columns(names)
    batches = _batches(_blocks(b"".join(lines[place + 1 :]), stream), delimiter, len(names))
    places = {name: names.index(name) for name in [*columns, *request.keep]}
    may_be_all_empty = all(x.dtype == "string" and x.is_single for x in columns.values())

    def convert(rows: pa.RecordBatch) -> Batch:
        rows = rows if may_be_all_empty else _without_empty_rows(rows)
        # A column whose name is padded with spaces has its cells padded too.
        texts = {
            name: _text(name, rows[place], is_padded=len(written[place]) > len(name))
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
        if not column.is_single or (len(cells) and "[" in cells[0].as_py()):
            lists = list(map(jiter.from_json, cells.cast(pa.binary()).to_pylist()))
            return with_bytes(lists) if column.dtype == "string" else lists
        return _numbers(cells, column.dtype)
    except ValueError:
        wanted = f"a plain {column.dtype}" if column.is_single else "a list in JSON, such as [3, 7]"
        cell = cells[-1].as_py()  # only the message for a run that ends at the bad row is shown
        raise InvalidInputError(f"column {name!r} has {cell[:80]!r}, not {wanted}") from None


def _numbers(cells: pa.Array, dtype: str) -> pa.Array:
    """In a wide type. The model then refuses a number that does not fit its own."""
    kind = (
        "float64" if "float" in dtype else {"bool": "bool", "uint64": "uint64"}.get(dtype, "int64")
    )
    try:
        return cells.cast(kind)
    except pa.ArrowInvalid:
        # As pandas writes integers. With more zeros the point may be one that groups thousands.
        plain = pc.replace_substring_regex(cells, r"^\s*\+?(\S*?)(\.0)?\s*$", r"\1")
        return plain.cast(kind)
