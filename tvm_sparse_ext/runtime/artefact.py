"""The saved form of a model: a folder with a manifest, a library and the large weights."""

import hashlib
import json
import os
import re
import secrets
import shutil
import zlib
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import Error, InvalidModelError
from ..signature import Signature
from .tvm_runtime import numpy_dtype

FORMAT = "tvm-sparse-ext"
FORMAT_VERSION = 1
MANIFEST = "manifest.json"

_ALIGNMENT = 64  # so that an embedding row touches no more cache lines than it must
_CHECKED_BYTES = 1 << 20
_DATA_FILE = re.compile(r"(library|kernels|weights)-[0-9a-f]{16}\.(so|bin)")
_NO_CONTENT = re.compile(r"\.saving-[0-9a-f]{16}|lost\+found")


@dataclass(frozen=True)
class Platform:
    """What a library was built for."""

    target: str
    device: str
    architecture: str
    cpu_features: list[str]
    tvm_version: str
    #: Inputs that hold only sizes, and so stay on the host.
    host_inputs: list[str]


@dataclass(frozen=True)
class Artefact:
    signature: Signature
    platform: Platform
    library: bytes
    weights: list[np.ndarray]
    #: The compiled CUDA kernels, whose source the library holds.
    kernels: bytes = b""


def save(artefact: Artefact, folder: Path) -> None:
    """Whatever stops this, an artefact that was there stays whole until the new one is."""
    token = secrets.token_hex(8)
    folder = folder.resolve()
    # Inside, since the parent may be read-only, or on another disk than a mounted folder.
    staging = folder / f".saving-{token}"
    try:
        check_destination(folder)
        staging.mkdir(parents=True)
        *names, manifest = _write_files(artefact, staging, token)
        # New files have new names, so the switch happens when the manifest, the last, arrives.
        for name in names:
            (staging / name).replace(folder / name)
        # Only what the earlier manifest names is removed, as another save may be under way.
        earlier = (folder / MANIFEST).read_text() if (folder / MANIFEST).exists() else ""
        (staging / manifest).replace(folder / MANIFEST)
        for match in _DATA_FILE.finditer(earlier):
            (folder / match[0]).unlink(missing_ok=True)
    except OSError as error:
        raise Error(f"cannot save to {folder}: {error.strerror or error}") from None
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def check_destination(folder: Path) -> None:
    """Refuses a path that holds anything but an artefact, or what a killed save has left."""
    if not folder.exists():
        return
    names = [path.name for path in folder.iterdir()] if folder.is_dir() else [""]
    is_free = all(_DATA_FILE.fullmatch(name) or _NO_CONTENT.fullmatch(name) for name in names)
    if not is_free and not is_artefact(folder):
        raise Error(f"{folder} exists and is not a compiled model, so it is left alone")


def is_artefact(folder: Path) -> bool:
    try:
        _read_manifest(folder)
    except InvalidModelError:
        return False
    return True


def _write_files(artefact: Artefact, folder: Path, token: str) -> list[str]:
    weights = f"weights-{token}.bin"
    code = {"library": (f"library-{token}.so", artefact.library)}
    if artefact.kernels:
        code["kernels"] = f"kernels-{token}.bin", artefact.kernels
    chunks: list[Any] = []
    tensors, size = [], 0
    for array in artefact.weights:
        place = {"dtype": array.dtype.name, "shape": array.shape, "offset": size}
        tensors.append({**place, "crc32": _weight_checksum(array)})
        chunks += [_bytes_of(array), bytes(-array.nbytes % _ALIGNMENT)]
        size += array.nbytes + len(chunks[-1])
    manifest = {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "signature": json.loads(artefact.signature.to_json()),
        "platform": asdict(artefact.platform),
        **{key: {"file": name, "sha256": _checksum(data)} for key, (name, data) in code.items()},
        "weights": {"file": weights, "bytes": size, "tensors": tensors},
    }
    for name, data in code.values():
        _write(folder / name, [data])
    _write(folder / weights, chunks)
    _write(folder / MANIFEST, [json.dumps(manifest, indent=1).encode()])
    return [*(name for name, _ in code.values()), weights, MANIFEST]


def _checksum(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _bytes_of(array: np.ndarray) -> memoryview:
    """Python's buffers have no bfloat16."""
    return array.reshape(-1).view(np.uint8).data


def _weight_checksum(array: np.ndarray) -> int:
    """Of all that kernels may use as positions. Of other tensors the ends, so loading is quick."""
    data = _bytes_of(array)
    if array.dtype.name in ("int32", "int64"):
        return zlib.crc32(data)
    return zlib.crc32(data[-_CHECKED_BYTES:], zlib.crc32(data[:_CHECKED_BYTES]))


def _write(path: Path, chunks: Iterable[Any]) -> None:
    with path.open("wb") as file:
        file.writelines(chunks)
        file.flush()
        os.fsync(file.fileno())


def _read_manifest(folder: Path) -> dict[str, Any]:
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
    except OSError as error:
        raise InvalidModelError(
            f"{folder} is not a compiled model: cannot read its {MANIFEST} ({error.strerror})"
        ) from None
    except ValueError as error:
        raise InvalidModelError(f"{folder / MANIFEST} is damaged: {error}") from None
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise InvalidModelError(f"{folder} is not a compiled model: its manifest is another kind")
    return manifest


def load(folder: Path) -> Artefact:
    manifest = _read_manifest(folder)
    if manifest.get("format_version") != FORMAT_VERSION:
        raise InvalidModelError(
            f"{folder} has format version {manifest.get('format_version')!r} and this release "
            f"reads version {FORMAT_VERSION}; upgrade tvm-sparse-ext"
        )
    try:
        library = _read_code(folder, manifest["library"])
        kernels = _read_code(folder, manifest["kernels"]) if "kernels" in manifest else b""
        signature = Signature.from_json(json.dumps(manifest["signature"]))
        weights = _map_weights(_data_file(folder, manifest["weights"]), manifest["weights"])
        return Artefact(signature, Platform(**manifest["platform"]), library, weights, kernels)
    except (OSError, KeyError, TypeError, ValueError) as error:
        if _read_manifest(folder) != manifest:  # a save has replaced it meanwhile
            return load(folder)
        raise InvalidModelError(f"{folder} is damaged: {error}") from None


def _read_code(folder: Path, entry: dict[str, Any]) -> bytes:
    data = _data_file(folder, entry).read_bytes()
    if _checksum(data) != entry["sha256"]:
        raise ValueError(f"{entry['file']} does not match its checksum")
    return data


def _data_file(folder: Path, entry: dict[str, Any]) -> Path:
    if not _DATA_FILE.fullmatch(entry["file"]):
        raise ValueError(f"the manifest names the file {entry['file']!r}")
    return folder / entry["file"]


def _map_weights(path: Path, entry: dict[str, Any]) -> list[np.ndarray]:
    if path.stat().st_size != entry["bytes"]:
        raise ValueError(f"the weights have {path.stat().st_size} bytes, not {entry['bytes']}")
    memory = np.memmap(path, mode="r") if entry["bytes"] else b""
    arrays = [
        np.ndarray(t["shape"], numpy_dtype(t["dtype"]), memory, t["offset"])
        for t in entry["tensors"]
    ]
    for number, (array, tensor) in enumerate(zip(arrays, entry["tensors"], strict=True)):
        if "crc32" in tensor and tensor["crc32"] != _weight_checksum(array):
            raise ValueError(f"weight {number} does not match its checksum")
    return arrays
