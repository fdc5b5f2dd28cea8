"""Reads TFRecord files, plain or compressed with GZIP or ZLIB."""

import struct
import zlib
from pathlib import Path

import google_crc32c

from ...errors import InvalidInputError

_HEADER, _FOOTER = struct.Struct("<QI"), struct.Struct("<I")
_COMPRESSED = b"\x1f\x8b\x08", b"\x78\x01", b"\x78\x5e", b"\x78\x9c", b"\x78\xda"
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS


def _checksum(data: bytes) -> int:
    crc = google_crc32c.value(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def _is_header(data: bytes) -> bool:
    return len(data) == _HEADER.size and _HEADER.unpack(data)[1] == _checksum(data[:8])


def is_record_file(path: Path) -> bool:
    """Shards go by many names, so the content counts too."""
    if "tfrecord" in "".join(path.suffixes).lower():
        return True
    if not path.is_file():  # a pipe can be read only once
        return False
    with path.open("rb") as file:
        start = file.read(_HEADER.size)
    return _is_header(start) or start.startswith(_COMPRESSED)


def _decompress(data: bytes) -> bytes:
    """Decompresses GZIP or ZLIB. Shards that were joined end to end are several streams."""
    pieces = []
    while data:
        stream = zlib.decompressobj(_GZIP_OR_ZLIB)
        pieces.append(stream.decompress(data))
        if not stream.eof:
            raise zlib.error("it ends early")
        data = stream.unused_data
    return b"".join(pieces)


def read_records(path: Path) -> list[bytes]:
    data, position = path.read_bytes(), 0
    records: list[bytes] = []
    if data.startswith(_COMPRESSED) and not _is_header(data[: _HEADER.size]):
        try:
            data = _decompress(data)
        except zlib.error as error:
            raise InvalidInputError(f"{path} is damaged or cut off: {error}") from None
    while position < len(data):
        start = position + _HEADER.size
        whole = _is_header(header := data[position:start])
        end = start + (_HEADER.unpack(header)[0] if whole else 0)
        position = end + _FOOTER.size
        if not whole or data[end:position] != _FOOTER.pack(_checksum(data[start:end])):
            raise InvalidInputError(f"record {len(records)} of {path} is damaged or cut off")
        records.append(data[start:end])
    return records
