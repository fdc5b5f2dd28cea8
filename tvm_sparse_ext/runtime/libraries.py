"""Lets the dynamic loader open a library that is in memory."""

import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path


@contextmanager
def library_file(name: str, library: bytes) -> Iterator[Path]:
    """A path that is new each time, because the loader remembers libraries by their paths."""
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        path = Path(folder, name)
        if sys.platform == "linux" and os.statvfs(folder).f_flag & os.ST_NOEXEC:  # as in containers
            descriptor = os.memfd_create(name)
            stack.callback(os.close, descriptor)
            path.symlink_to(f"/proc/self/fd/{descriptor}")
        path.write_bytes(library)
        yield path
