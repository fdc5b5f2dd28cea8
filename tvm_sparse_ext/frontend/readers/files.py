"""Opens model files, and says what is wrong with those that are not what they seem."""

import os
from pathlib import Path
from typing import Any

from ...errors import InvalidModelError
from ...runtime.signature import DEFAULT_KEY

MODEL_FILES = ("saved_model.pb", "saved_model.pbtxt")
_KERAS_SUFFIXES = (".keras", ".h5", ".hdf5")


def read_model_file(path: Path) -> bytes:
    if path.suffix.lower() in _KERAS_SUFFIXES:
        raise InvalidModelError(
            f"{path} is a Keras file. Export it first: "
            f"keras.saving.load_model({str(path)!r}).export('saved_model')"
        )
    try:
        data = path.read_bytes()
    except OSError as error:
        raise InvalidModelError(f"cannot read {path}: {error.strerror}") from None
    if not data:
        raise InvalidModelError(f"{path} is empty")
    if data.startswith(b"version https://git-lfs"):
        raise InvalidModelError(f"{path} is a Git LFS pointer; fetch the file with `git lfs pull`")
    return data


def saved_model_folder(source: Any) -> Path | None:
    """The folder of a SavedModel, which may be named by its `saved_model.pb`, or else None."""
    if not isinstance(source, str | os.PathLike):
        return None
    path = Path(source)
    if path.is_dir():
        return path
    return path.parent if path.name in MODEL_FILES else None


def is_tflite(data: bytes | bytearray | memoryview) -> bool:
    return data[4:8] == b"TFL3"


def choose_signature(offered: list[str], wanted: str | None) -> str:
    if not isinstance(wanted, str | None):
        raise InvalidModelError("a module has one signature; tse.compile takes several")
    if wanted is None and len(offered) == 1:
        return offered[0]
    if (wanted or DEFAULT_KEY) not in offered:
        problem = f"no signature {wanted!r}" if wanted else "no default signature"
        raise InvalidModelError(f"the model has {problem}; choose one of {sorted(offered)}")
    return wanted or DEFAULT_KEY
