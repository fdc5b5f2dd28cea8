"""Reads Parquet: one file, or the parts in a folder."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from ...errors import InvalidInputError
from .source import Batch, Request, Source, rebatched

_BUFFER_BYTES = 1 << 18  # for each column, or a whole row group would be read at once


def parts_in(folder: Path) -> list[Path]:
    """Spark and Hive mark what is not data by its first character."""
    paths = (path for path in sorted(folder.rglob("*")) if path.is_file())
    parts = [x for x in paths if not any(n[0] in "._" for n in x.relative_to(folder).parts)]
    if not parts:
        raise InvalidInputError(f"{folder} has no Parquet files")
    return parts


def _open(file: Any) -> pq.ParquetFile:
    return pq.ParquetFile(file, buffer_size=_BUFFER_BYTES, pre_buffer=False)


def read_parquet(files: Sequence[Any], request: Request) -> Source:
    with _open(files[0]) as first:
        schema = first.schema_arrow
    inputs = list(request.columns(schema.names))
    names = list(dict.fromkeys([*inputs, *request.keep]))
    schema = pa.schema([schema.field(name).with_nullable(True) for name in names])

    def batches() -> Iterator[pa.RecordBatch]:
        for file in files:
            with _open(file) as part:
                if missing := request.missing(part.schema_arrow.names):
                    raise InvalidInputError(f"{file} has no column {missing[0]!r}")
                for batch in part.iter_batches(request.batch_size, columns=names):
                    yield batch if batch.schema == schema else batch.select(names).cast(schema)

    def convert(rows: pa.RecordBatch) -> Batch:
        columns = dict(zip(names, rows.columns, strict=True))
        return Batch({x: columns[x] for x in inputs}, [columns[x] for x in request.keep], len(rows))

    total = sum(pq.read_metadata(file).num_rows for file in files)
    kept = [schema.field(name) for name in request.keep]
    return Source(rebatched(batches(), request.batch_size), convert, kept, total)
