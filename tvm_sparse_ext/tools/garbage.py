"""Keeps Python's collector away from parsed JSON."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def without_collecting() -> Iterator[None]:
    """It has no cycles, and looking for them takes several times as long as parsing does."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
