"""Writes the command's output files, whole or not at all."""

import secrets
import shutil
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np

from ..errors import Error
from ..runtime import artefact


def check_output(path: Path, inputs: Path) -> None:
    if path.exists() and inputs.exists() and path.samefile(inputs):
        raise Error("the outputs would overwrite the inputs")
    if inputs.is_dir() and path.resolve().is_relative_to(inputs.resolve()):
        raise Error(f"{path} would be read as a part of {inputs}; write the outputs elsewhere")
    for folder in (path.parent, path.resolve().parent):  # the name may be a link
        if artefact.is_artefact(folder):
            raise Error(
                f"{path} is inside the compiled model {folder}; write the outputs elsewhere"
            )


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` if the block ends well, and else is removed."""
    try:
        if path.exists() and not path.is_file():  # a pipe or a device
            with path.open("wb") as file:
                yield file
            return
        target = path.resolve()
        partial = target.with_name(f".writing-{secrets.token_hex(8)}")
        try:
            with partial.open("xb") as file:
                if target.exists():
                    shutil.copymode(target, partial)
                yield file
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror or error}") from None


def _storable(name: str, array: np.ndarray) -> np.ndarray:
    if array.dtype != object:
        # The format has no bfloat16 or float8, and float32 holds them exactly.
        return array if array.dtype.isbuiltin == 1 else array.astype("float32")
    if any(item.endswith(b"\0") for item in array.flat):
        raise Error(f"a string of {name!r} ends with NUL, which .npz would drop; leave out -o")
    return array.astype(bytes)


def write_npz(path: Path, outputs: Mapping[str, np.ndarray]) -> None:
    """`np.savez` cannot take an output named `file`."""
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in outputs.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, _storable(name, array))
