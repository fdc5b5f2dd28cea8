"""Keeps machine code on disk, so that what has been generated once is not generated again."""

import functools
import hashlib
import os
import tempfile
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

import tvm

FOLDER_VARIABLE = "TVM_SPARSE_CACHE_DIR"
MOST_BYTES = 1 << 29
_DIGEST_BYTES = 32


@functools.cache
def _fingerprint() -> str:
    """A hash of the code that generates code. Other layers reach that only as TIR, in the keys."""
    package = Path(__file__).parents[1]
    patterns = "*.py", "backend/**/*.py", "ir/*.py", "kernels/language/*.py", "runtime/**/*.py"
    sources = sorted(path for pattern in patterns for path in package.glob(pattern))
    return key_of([tvm.__version__, *(path.read_text("utf-8") for path in sources)])


def key_of(parts: Iterable[str]) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()


def _folder() -> Path | None:
    """The cache's folder, or None if it is turned off or cannot be had. What it holds gets run, so
    only this user may be able to write to it."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    chosen = os.environ.get(FOLDER_VARIABLE, os.path.join(home, "tvm-sparse"))
    if not chosen:
        return None
    folder = Path(chosen)
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        status = folder.stat()
    except OSError:
        return None
    return folder if status.st_uid == os.geteuid() and not status.st_mode & 0o022 else None


def cached(parts: Iterable[str], generate: Callable[[], bytes]) -> bytes:
    """What `generate` gives, which must depend on `parts` alone."""
    if (folder := _folder()) is None:
        return generate()
    path = folder / f"{key_of([_fingerprint(), *parts])}.code"
    with suppress(OSError):
        stored = path.read_bytes()
        digest, code = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
        if hashlib.sha256(code).digest() == digest:
            path.touch()
            return code
    code = generate()
    with suppress(OSError):
        with tempfile.NamedTemporaryFile(dir=folder, prefix=path.name, delete=False) as file:
            file.write(hashlib.sha256(code).digest() + code)
        os.replace(file.name, path)
    return code


def trim() -> None:
    """Removes the entries that were used longest ago, down to `MOST_BYTES`."""
    if (folder := _folder()) is None:
        return
    with suppress(OSError):  # another process may be trimming too
        entries = [(path.stat(), path) for path in folder.glob("[0-9a-f]" * 64 + ".code*")]
        excess = sum(status.st_size for status, _ in entries) - MOST_BYTES
        for status, path in sorted(entries, key=lambda entry: entry[0].st_mtime):
            if excess > 0:
                path.unlink()
                excess -= status.st_size
