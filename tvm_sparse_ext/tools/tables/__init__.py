"""Scores tables in files, a batch of rows at a time. It needs the extra `serve`."""

from pathlib import Path

STANDARD_INPUT = "-"
FORMATS = {
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    **dict.fromkeys((".jsonl", ".ndjson"), "jsonl"),
}
COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}


def format_of(path: Path) -> str | None:
    """The kind of table that a name stands for, if any."""
    name = path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path
    return FORMATS.get(name.suffix.lower())


def is_table(path: Path) -> bool:
    return str(path) == STANDARD_INPUT or path.is_dir() or format_of(path) is not None
