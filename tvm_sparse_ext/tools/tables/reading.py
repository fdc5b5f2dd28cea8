"""Opens a table in a file, a folder or a pipe with the reader for its kind."""

import io
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa

from ...errors import Error, InvalidInputError
from . import COMPRESSIONS, STANDARD_INPUT, format_of
from .parquet import parts_in, read_parquet
from .source import Request, Source


@contextmanager
def _naming_failures(path: Path) -> Iterator[None]:
    try:
        yield
    except InvalidInputError:
        raise
    except (OSError, ValueError, pa.ArrowException) as error:
        reason = getattr(error, "strerror", None) or str(error).strip()[:300]
        raise InvalidInputError(f"cannot read {path}: {reason}") from None


@contextmanager
def open_table(path: Path, request: Request, encoding: str | None = None) -> Iterator[Source]:
    def guarded(chunks: Iterator[Any]) -> Iterator[Any]:
        with _naming_failures(path):
            yield from chunks

    with ExitStack() as stack:
        with _naming_failures(path):
            source = _open(path, request, encoding, stack)
        source.chunks = guarded(source.chunks)
        yield source


def _open(path: Path, request: Request, encoding: str | None, stack: ExitStack) -> Source:
    kind, is_standard = format_of(path), str(path) == STANDARD_INPUT
    if not is_standard and path.is_dir():
        return read_parquet(parts_in(path), request)
    if not is_standard and kind == "parquet" and path.is_file():
        return read_parquet([path], request)
    file = io.FileIO(0 if is_standard else path, closefd=not is_standard)
    stream: Any = stack.enter_context(io.BufferedReader(file))
    if compression := COMPRESSIONS.get(path.suffix.lower()):
        stream = pa.CompressedInputStream(pa.PythonFile(stream, "r"), compression)
    if encoding:
        try:
            stream = pa.transcoding_input_stream(pa.input_stream(stream), encoding, "utf-8")
        except LookupError:
            raise Error(f"there is no encoding named {encoding!r}") from None
    stream = io.BufferedReader(stream) if compression or encoding else stream
    kind = kind or _kind_by_content(stream.peek())
    if kind == "parquet":  # whose index is at its end
        copy = Path(stack.enter_context(tempfile.TemporaryDirectory()), "table")
        with copy.open("wb") as target:
            shutil.copyfileobj(stream, target)
        return read_parquet([copy], request)
    # Only now, since Arrow's functions on text take as long to import as 200,000 rows to score.
    from .delimited import read_csv
    from .json_lines import read_json_lines

    return (read_csv if kind == "csv" else read_json_lines)(stream, request)


def _kind_by_content(start: bytes) -> str:
    if start.startswith(b"PAR1"):
        return "parquet"
    return "jsonl" if start.decode("utf-8-sig", "replace").lstrip().startswith("{") else "csv"
