"""Memory for constants, which may be larger than the machine's."""

import math
import os
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

ALIGNMENT = 64  # what stock kernels assume
CHUNK_BYTES = 1 << 22


def memory_bytes() -> int:
    """The memory of the machine, or of this process's container if that has less."""
    total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    with suppress(OSError, ValueError):
        return min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return total


def is_too_large(size: int) -> bool:
    """Whether so many bytes should lie in a file, since a model has more than one tensor."""
    return size > memory_bytes() // 4


def new_array(shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
    """An aligned array. A very large one lies in a temporary file, which goes when it does."""
    size = math.prod(shape) * dtype.itemsize
    if is_too_large(size):
        with tempfile.TemporaryFile() as file:
            os.posix_fallocate(file.fileno(), 0, size)  # or a full disk would be a crash
            return np.ndarray(shape, dtype, np.memmap(file, np.uint8, "r+", shape=size))
    # NumPy asks for huge pages and TVM does not, which matters to lookups in a large table.
    memory = np.empty(size + ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % ALIGNMENT)


def row_chunks(matrix: np.ndarray) -> list[slice]:
    """Slices that cover the rows of a matrix, each of about `CHUNK_BYTES`."""
    step = max(CHUNK_BYTES // max(matrix[:1].nbytes, 1), 1)
    return [slice(start, start + step) for start in range(0, len(matrix), step)]


def converted(matrix: np.ndarray, convert: Callable[[slice], np.ndarray]) -> np.ndarray:
    """A matrix of as many rows as `matrix`, from a function that gives any slice of them."""
    first = convert(slice(0, 1))
    result = new_array([len(matrix), first.shape[1]], first.dtype)
    for rows in row_chunks(matrix):
        result[rows] = convert(rows)
    return result
