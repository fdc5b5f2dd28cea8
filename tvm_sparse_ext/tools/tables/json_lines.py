"""Reads JSON Lines. The model's inputs give Arrow their types, so that it guesses none."""

import itertools
import re
from collections.abc import Iterator
from typing import Any, BinaryIO

import jiter
import pyarrow as pa
import pyarrow.json

from ...errors import InvalidInputError
from .source import BLOCK_BYTES, Batch, Column, Request, Source, arrow_type

_BYTE_ORDER_MARK = b"\xef\xbb\xbf"


def _chunks(stream: BinaryIO, size: int) -> Iterator[list[bytes]]:
    lines = iter(lambda: stream.readline(BLOCK_BYTES), b"")
    while chunk := list(itertools.islice(lines, size)):
        yield chunk


def _objects(lines: list[bytes]) -> Iterator[dict[str, Any]]:
    for number, line in enumerate(lines, 1):
        if line.strip():
            try:
                row = jiter.from_json(line)
            except ValueError as error:
                reason = str(error).partition(" at line")[0]
                raise InvalidInputError(f"line {number} is not JSON in UTF-8: {reason}") from None
            if not isinstance(row, dict):
                raise InvalidInputError(f"line {number} is not an object with a key for each input")
            yield row


def _input_type(column: Column, example: Any) -> pa.DataType:
    kind = arrow_type(column.dtype)
    for _ in range(0 if column.is_single and not isinstance(example, list) else column.depth):
        kind = pa.list_(kind)
    return kind


def _kept_type(name: str, lines: list[bytes]) -> pa.DataType:
    try:
        kind = pa.array(row.get(name) for row in _objects(lines)).type
    except (pa.ArrowException, OverflowError) as error:
        raise InvalidInputError(f"column {name!r} has no one type: {error}") from None
    return pa.string() if kind == pa.null() else kind


def read_json_lines(stream: BinaryIO, request: Request) -> Source:
    chunks = _chunks(stream, request.batch_size)
    first = next(chunks, [b""])
    first[0] = first[0].removeprefix(_BYTE_ORDER_MARK)
    example = next(_objects(first), None)
    if example is None:
        example = dict.fromkeys([*request.signature.whole_names, *request.keep])
    # A kept key may be left out where it has no value.
    absent = set(request.keep) - example.keys()
    later = absent and absent & {key for row in _objects(first) for key in row}
    columns = request.columns([*example, *later])
    types = {name: _input_type(column, example.get(name)) for name, column in columns.items()}
    types |= {name: _kept_type(name, first) for name in request.keep if name not in types}
    options = pyarrow.json.ParseOptions(pa.schema(types), unexpected_field_behavior="ignore")

    def convert(lines: list[bytes]) -> Batch:
        if max(map(len, lines)) >= BLOCK_BYTES:
            raise InvalidInputError(f"it is longer than {BLOCK_BYTES} bytes")
        text = b"".join([*lines, b"\n"])
        try:
            reading = pyarrow.json.ReadOptions(block_size=BLOCK_BYTES)
            table = pyarrow.json.read_json(pa.BufferReader(text), reading, options)
            table.validate(full=True)  # that the strings are UTF-8
        except pa.ArrowInvalid as error:
            raise InvalidInputError(_reason(error, lines[-1], types)) from None
        kept = [table[name].combine_chunks() for name in request.keep]
        return Batch({name: table[name] for name in columns}, kept, len(table))

    kept = [pa.field(name, types[name]) for name in request.keep]
    return Source(itertools.chain([first], chunks), convert, kept, unit="line")


def _reason(error: Exception, line: bytes, types: dict[str, pa.DataType]) -> str:
    """Arrow does not always say which column it has failed on, so each is read alone."""

    def fails(schema: dict[str, pa.DataType]) -> bool:
        options = pyarrow.json.ParseOptions(pa.schema(schema), unexpected_field_behavior="ignore")
        try:
            pyarrow.json.read_json(pa.BufferReader(line), parse_options=options).validate(full=True)
        except pa.ArrowInvalid:
            return True
        return False

    reason = re.sub(r" in row \d+$", "", str(error))
    culprits = (name for name, kind in types.items() if fails({name: kind}))
    name = None if fails({}) else next(culprits, None)
    return reason if name is None else f"column {name!r} must be {types[name]}: {reason}"
