"""Reads JSON Lines, each line as the server reads an instance.

Arrow's reader has no bytes, and refuses the NaN and Infinity that Python and Serving write.
"""

import codecs
import itertools
import operator
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, BinaryIO

import jiter
import pyarrow as pa

from ...errors import InvalidInputError
from ...runtime.inputs.requests import with_bytes
from .source import BLOCK_BYTES, Batch, Request, Source


def _chunks(stream: BinaryIO, size: int) -> Iterator[list[bytes]]:
    lines = iter(lambda: stream.readline(BLOCK_BYTES), b"")
    while chunk := list(itertools.islice(lines, size)):
        yield chunk


def _object(line: bytes) -> dict[str, Any]:
    if len(line) >= BLOCK_BYTES:
        raise InvalidInputError(f"it is longer than {BLOCK_BYTES} bytes")
    try:
        row = jiter.from_json(line, catch_duplicate_keys=True, cache_mode="keys")
    except ValueError as error:
        reason = str(error).replace(" line 1 column", " character")
        raise InvalidInputError(f"it is not a line of JSON in UTF-8: {reason}") from None
    if not isinstance(row, dict):
        raise InvalidInputError("it is not an object with a key for each input")
    return row


def _objects(lines: list[bytes]) -> Iterator[dict[str, Any]]:
    return map(_object, filter(bytes.strip, lines))


def _sample(lines: list[bytes]) -> list[dict[str, Any]]:
    """The objects before the first bad line, which is reported when it is scored."""
    rows: list[dict[str, Any]] = []
    with suppress(InvalidInputError):
        rows.extend(_objects(lines))
    return rows


def _kept(name: str, rows: list[dict[str, Any]], kind: pa.DataType | None = None) -> pa.Array:
    values = [row.get(name) for row in rows]
    try:
        found = pa.array(values)
        if kind is None or found.type == kind:
            return found
        # Told a type, Arrow would drop a fraction or a member that it has no room for.
        schemas = [pa.schema({name: each}) for each in (kind, found.type)]
        if pa.unify_schemas(schemas, promote_options="permissive") != schemas[0]:
            raise pa.ArrowInvalid(f"it starts as {kind}, and here is {found.type}")
        return pa.array(values, kind)
    except (pa.ArrowException, OverflowError) as error:
        raise InvalidInputError(f"column {name!r} has no one type: {error}") from None


def read_json_lines(stream: BinaryIO, request: Request) -> Source:
    """The first batch decides the types of the kept columns."""
    chunks = _chunks(stream, request.batch_size)
    first = next(chunks, [b""])
    first[0] = first[0].removeprefix(codecs.BOM_UTF8)
    sample = _sample(first)
    keys = list(dict.fromkeys(itertools.chain.from_iterable(sample)))
    columns = request.columns(keys or list({*request.signature.whole_names, *request.keep}))
    types = (_kept(name, sample).type for name in request.keep)
    kept = [
        pa.field(name, pa.string() if kind == pa.null() else kind)
        for name, kind in zip(request.keep, types, strict=True)
    ]

    def convert(lines: list[bytes]) -> Batch:
        rows = list(_objects(lines))
        try:
            inputs = {name: list(map(operator.itemgetter(name), rows)) for name in columns}
        except KeyError as error:
            raise InvalidInputError(f"column {error} is missing") from None
        inputs |= {k: with_bytes(x) for k, x in inputs.items() if columns[k].dtype == "string"}
        return Batch(inputs, [_kept(x.name, rows, x.type) for x in kept], len(rows))

    return Source(itertools.chain([first], chunks), convert, kept, unit="line")
