"""Reads a variable of a checkpoint in chunks. TensorFlow's own reader takes it into memory whole.

The checkpoint's index is a LevelDB table, from each key to a `BundleEntryProto` that says where in
the data files the variable lies.
"""

import math
from collections.abc import Iterator
from pathlib import Path

import google_crc32c
import numpy as np

from ...ir import large_arrays
from .protobuf import tensorflow

_FOOTER_BYTES = 48
_CRC_OFFSET = 0xA282EAD8


def _varints(data: bytes, position: int, count: int) -> tuple[list[int], int]:
    numbers = []
    for _ in range(count):
        length = [byte < 0x80 for byte in data[position : position + 10]].index(True) + 1
        digits = enumerate(data[position : position + length])
        numbers.append(sum((byte & 0x7F) << 7 * place for place, byte in digits))
        position += length
    return numbers, position


def _entries(table: bytes, offset: int, size: int) -> Iterator[tuple[bytes, bytes]]:
    """The keys and values of one block. Each key starts with a part of the one before."""
    block = table[offset : offset + size]
    end, position, key = size - 4 * (int.from_bytes(block[-4:], "little") + 1), 0, b""
    while position < end:
        (shared, own, length), position = _varints(block, position, 3)
        key, position = key[:shared] + block[position : position + own], position + own
        yield key, block[position : position + length]
        position += length


def _index(path: Path) -> dict[bytes, bytes]:
    table = path.read_bytes()
    (_, _, *blocks), _ = _varints(table[-_FOOTER_BYTES:], 0, 4)
    handles = (_varints(handle, 0, 2)[0] for _, handle in _entries(table, *blocks))
    return {key: value for handle in handles for key, value in _entries(table, *handle)}


def read_in_chunks(prefix: Path, key: str, dtype: np.dtype) -> np.ndarray | None:
    """The variable, or None if it is stored in slices or big-endian. Raises `ValueError` if it is
    damaged."""
    messages, index = tensorflow("core.protobuf.tensor_bundle_pb2"), _index(Path(f"{prefix}.index"))
    header = messages.BundleHeaderProto.FromString(index[b""])
    entry = messages.BundleEntryProto.FromString(index[key.encode()])
    if entry.slices or header.endianness != header.LITTLE:
        return None
    path = Path(f"{prefix}.data-{entry.shard_id:05}-of-{header.num_shards:05}")
    shape = [axis.size for axis in entry.shape.dim]
    if (
        entry.size != math.prod(shape) * dtype.itemsize
        or entry.offset + entry.size > path.stat().st_size
    ):
        raise ValueError("it is cut off")
    array, checksum = large_arrays.new_array(shape, dtype), 0
    target = array.reshape(-1).view(np.uint8)
    with path.open("rb") as file:
        file.seek(entry.offset)
        for start in range(0, entry.size, large_arrays.CHUNK_BYTES):
            chunk = file.read(min(large_arrays.CHUNK_BYTES, entry.size - start))
            target[start : start + large_arrays.CHUNK_BYTES] = np.frombuffer(chunk, np.uint8)
            checksum = google_crc32c.extend(checksum, chunk)
    if ((checksum >> 15 | checksum << 17) + _CRC_OFFSET) & 0xFFFFFFFF != entry.crc32c:
        raise ValueError("its checksum does not match")
    return array
