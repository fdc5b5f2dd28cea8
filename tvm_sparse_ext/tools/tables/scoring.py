"""Runs a model over a table, and says which row it refuses."""

import bisect
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from ...errors import InvalidInputError
from ...runtime.model import Model
from ...runtime.signature import Signature
from ..garbage import without_collecting
from ..outputs import replacing
from ..terminal import row_bar
from . import format_of
from .reading import open_table
from .source import Request
from .writing import Write, output_column, output_field, parquet_writer

BATCH_SIZE = 8192


@contextmanager
def table_writer(path: Path | None, schema: pa.Schema) -> Iterator[Write]:
    """Without a path it prints CSV."""
    with replacing(path) if path else nullcontext(sys.stdout.buffer) as file:
        if path and format_of(path) == "parquet":
            writer = parquet_writer(file, schema)
        else:
            from .csv_writing import csv_writer  # which needs a slow import

            writer = csv_writer(file, schema, path)
        with writer as write:
            yield write
        file.flush()


def _fixed_batch_size(signature: Signature) -> int | None:
    """What the model has been saved with, as TFLite's often are."""
    parts = {part for whole in signature.composites for part in whole.parts}
    dense = [spec for spec in signature.used_inputs if spec.name not in parts]
    for spec in dense:
        if not spec.shape:
            raise InvalidInputError(f"input {spec.name!r} is {spec}, so a table cannot hold it")
    return next((spec.shape[0] for spec in dense if spec.shape[0]), None)


def _with_outputs(
    kept: Sequence[pa.Array], outputs: Mapping[str, np.ndarray], rows: int, schema: pa.Schema
) -> pa.RecordBatch:
    columns = list(kept)
    for field in list(schema)[len(kept) :]:
        if (array := outputs[field.name]).shape[:1] != (rows,):
            raise InvalidInputError(
                f"output {field.name!r} has the shape {list(array.shape)} for {rows} rows, so a "
                "table cannot hold it"
            )
        columns.append(output_column(field.name, array, field.type))
    return pa.RecordBatch.from_arrays(columns, schema=schema)


def _schema(signature: Signature, kept: Sequence[pa.Field] = ()) -> pa.Schema:
    return pa.schema([*kept, *map(output_field, signature.outputs)])


def write_outputs(path: Path, signature: Signature, outputs: Mapping[str, np.ndarray]) -> None:
    """Writes the outputs of one call as a table."""
    schema, first = _schema(signature), next(iter(outputs.values()))
    with table_writer(path, schema) as write:
        write(
            _with_outputs([], _with_all_axes(signature, outputs), len(np.atleast_1d(first)), schema)
        )


def _with_all_axes(
    signature: Signature, outputs: Mapping[str, np.ndarray]
) -> dict[str, np.ndarray]:
    """A `Squeeze` without axes drops that of the rows too, when there is one row."""
    ranks = {spec.name: len(spec.shape) for spec in signature.outputs}
    return {
        name: array[None] if array.ndim < ranks[name] and 0 in signature.squeezed[name] else array
        for name, array in outputs.items()
    }


def first_rows(signature: Signature, path: Path) -> dict[str, Any]:
    """The inputs of a table's first batch."""
    request = Request(signature, [], _fixed_batch_size(signature) or BATCH_SIZE)
    with open_table(path, request) as source:
        for chunk in source.chunks:
            return source.convert(chunk).inputs
    raise InvalidInputError(f"{path} has no rows")


def score_table(
    model: Model,
    path: Path,
    output: Path | None,
    keep: Sequence[str] = (),
    batch_size: int | None = None,
    encoding: str | None = None,
) -> None:
    signature = model.signature
    fixed = _fixed_batch_size(signature)
    request = Request(signature, list(dict.fromkeys(keep)), batch_size or fixed or BATCH_SIZE)
    with open_table(path, request, encoding) as source:
        schema, done = _schema(signature, source.kept), 0

        @without_collecting()
        def score(chunk: Any) -> pa.RecordBatch | None:
            batch = source.convert(chunk)
            if not batch.rows:
                return None
            outputs = _with_all_axes(signature, model(batch.inputs))
            return _with_outputs(batch.kept, outputs, batch.rows, schema)

        with table_writer(output, schema) as write, row_bar(source.total) as advance:
            for chunk in source.chunks:
                try:
                    scored = score(chunk)
                except InvalidInputError as error:
                    if fixed and fixed > 1:  # then every part of the chunk fails
                        rows = f"{source.unit}s {done + 1} to {done + len(chunk)}"
                        raise InvalidInputError(f"{rows} of {path}: {error}") from None
                    place, reason = _first_refused(score, chunk, error)
                    row = f"{source.unit} {done + place + 1}"
                    raise InvalidInputError(f"{row} of {path}: {reason}") from None
                if scored is not None:
                    write(scored)
                done += len(chunk)
                advance(len(chunk))


def _first_refused(
    score: Callable[[Any], Any], chunk: Any, whole: Exception
) -> tuple[int, Exception]:
    """The row with which the chunk starts to fail, and why."""

    def failure(rows: Any) -> Exception | None:
        try:
            score(rows)
        except InvalidInputError as error:
            return error
        return None

    places = range(len(chunk) - 1)
    place = bisect.bisect_left(places, True, key=lambda x: failure(chunk[: x + 1]) is not None)
    # A row may be fine alone, and yet not be as wide as those before it.
    return place, failure(chunk[place : place + 1]) or failure(chunk[: place + 1]) or whole
