"""Arrays of strings as their bytes, and the offset at which each one ends: Arrow's layout."""

import io
from collections.abc import Sequence
from typing import Any

import numpy as np


def pack(items: Sequence[Any]) -> tuple[np.ndarray, np.ndarray]:
    """The ends and the bytes of `bytes`, or of `str` as UTF-8. Raises TypeError for all else."""
    try:
        # Writable, since DLPack is quicker for such an array.
        is_text = bool(items) and isinstance(items[0], str)
        data = bytearray("".join(items), "utf-8") if is_text else bytearray().join(items)
        ends = _ends(items)
    except TypeError:
        pass
    else:
        if not items or ends[-1] == len(data):  # unless some character takes several bytes
            return ends, np.frombuffer(data, np.uint8)
    items = list(map(_as_bytes, items))
    return _ends(items), np.frombuffer(bytearray().join(items), np.uint8)


def _ends(items: Sequence[Any]) -> np.ndarray:
    return np.add.accumulate(np.fromiter(map(len, items), np.int64, len(items)))


def _as_bytes(item: Any) -> bytes:
    if not isinstance(item, str | bytes | bytearray):
        raise TypeError(f"a value of type {type(item).__name__}")
    return item.encode() if isinstance(item, str) else bytes(item)


def unpack(ends: np.ndarray, data: np.ndarray) -> np.ndarray:
    """An object array of `bytes`, as TensorFlow gives."""
    lengths = ends.flatten()
    lengths[1:] -= ends.ravel()[:-1]
    items = map(io.BytesIO(data.data).read, lengths.tolist())
    return np.fromiter(items, object, ends.size).reshape(ends.shape)
