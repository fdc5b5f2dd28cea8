"""The saved form of a model: a folder with a manifest, its code and its weights."""

import hashlib
import json
import mmap
import os
import re
import secrets
import shutil
import zlib
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from ..errors import Error, InvalidModelError
from .host import Platform
from .provenance import Provenance
from .signature import Signature, numpy_dtype

FORMAT = "tvm-sparse-ext"
FORMAT_VERSION = 2
MANIFEST, C_HEADER, C_LIBRARY = "manifest.json", "tvm_sparse.h", "libtvm_sparse.so"
LOADER, LOADER_TYPES = "tvm-sparse.mjs", "tvm-sparse.d.mts"

ALIGNMENT = 64  # so that an embedding row touches no more cache lines than it must
READ_BYTES = 1 << 28
"""Weights up to this size are read into memory, where no change to their file can reach them."""

_FORMAT_1_CHECKED_BYTES = 1 << 20
_CODE = {"library": "so", "runtime": "so", "kernels": "bin"}
_DATA_FILE = re.compile(r"(library|runtime|kernels|weights)-[0-9a-f]{16}\.(so|bin|wasm)")
#: Files for a user's program, which the manifest does not list.
_COMPANIONS = C_HEADER, C_LIBRARY, LOADER, LOADER_TYPES
_NO_CONTENT = re.compile(
    "|".join([r"\.saving-[0-9a-f]{16}", *map(re.escape, ["lost+found", *_COMPANIONS])])
)


@dataclass(frozen=True)
class Artefact:
    """One compiled signature, and any others that share its weights."""

    signature: Signature
    platform: Platform
    library: bytes
    weights: list[np.ndarray]
    #: The compiled CUDA kernels, whose source the library holds.
    kernels: bytes = b""
    #: What runs a library that is one native program. Without it, the library is for TVM's VM.
    runtime: bytes = b""
    provenance: Provenance = field(default_factory=Provenance)
    #: The numbers of the weights that this library reads, unless that is all of them in order.
    uses: list[int] | None = None
    #: The other signatures. Each has the same `weights`, and no others of its own.
    others: tuple["Artefact", ...] = ()

    @property
    def own_weights(self) -> list[np.ndarray]:
        return self.weights if self.uses is None else [self.weights[i] for i in self.uses]

    def with_first(self, other: "Artefact") -> "Artefact":
        """The same artefact, with one of its `others` as the signature that a call runs."""
        rest = (x for x in self.others if x is not other)
        return replace(other, others=(replace(self, others=()), *rest))


def weight_layout(weights: Sequence[np.ndarray]) -> tuple[list[int], int]:
    """The offset of each weight in their file, and its size, which is never zero."""
    offsets, size = [], 0
    for array in weights:
        offsets.append(size)
        size += array.nbytes + -array.nbytes % ALIGNMENT
    return offsets, max(size, ALIGNMENT)


def own_layout(weights: Sequence[np.ndarray], uses: Sequence[int] | None) -> tuple[list[int], int]:
    """The offsets of the weights that one library reads, and where the last of them ends."""
    if uses is None:
        return weight_layout(weights)
    offsets, size = weight_layout(weights[: max(uses, default=-1) + 1])
    return [offsets[number] for number in uses], size


def save(artefact: Artefact, folder: Path) -> None:
    """Whatever stops this, an artefact that was there stays whole until the new one is."""
    folder = folder.resolve()
    # Inside, since the parent may be read-only, or on another disk than a mounted folder.
    staging = folder / f".saving-{_token()}"
    try:
        check_destination(folder)
        staging.mkdir(parents=True)
        names = _write_files(artefact, staging)
        # New files have new names, so the switch happens when the manifest, the last, arrives.
        for name in names:
            (staging / name).replace(folder / name)
        # Only what the earlier manifest names is removed, as another save may be under way.
        earlier = (folder / MANIFEST).read_text() if (folder / MANIFEST).exists() else ""
        (staging / MANIFEST).replace(folder / MANIFEST)
        for match in _DATA_FILE.finditer(earlier):
            (folder / match[0]).unlink(missing_ok=True)
        for name in _COMPANIONS:
            if (staging / name).exists():
                (staging / name).replace(folder / name)
            else:
                (folder / name).unlink(missing_ok=True)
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


def _token() -> str:
    return secrets.token_hex(8)


def _write_files(artefact: Artefact, folder: Path) -> list[str]:
    """Gives the names of those that the manifest lists."""
    offsets, size = weight_layout(artefact.weights)
    chunks: list[Any] = []
    for array in artefact.weights:
        chunks += [bytes_of(array), bytes(-array.nbytes % ALIGNMENT)]
    chunks.append(bytes(size - sum(map(len, chunks))))
    weights = _write(folder / f"weights-{_token()}.bin", chunks)
    if size > READ_BYTES:  # it will be mapped, so `cp` over it would kill those that use it
        path = folder / weights["file"]
        path.chmod(path.stat().st_mode & ~0o222)
    tensors = [
        {"dtype": array.dtype.name, "shape": array.shape, "offset": offset}
        for array, offset in zip(artefact.weights, offsets, strict=True)
    ]
    code_files: dict[bytes, dict[str, Any]] = {}
    first, *others = (_entries(x, folder, code_files) for x in (artefact, *artefact.others))
    # `tse_open` finds entries by their keys, and reads the members of a file's in this order.
    manifest = {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "weights": weights,
        **first,
        "tensors": tensors,
        "others": others,
    }
    _write(folder / MANIFEST, [json.dumps(manifest, indent=1).encode()])
    for name, content in _companions(artefact).items():
        _write(folder / name, [content])
    return [entry["file"] for entry in (weights, *code_files.values())]


def _companions(artefact: Artefact) -> dict[str, bytes]:
    here = Path(__file__).parent
    if artefact.platform.is_wasm:
        return {name: (here / "wasm" / name).read_bytes() for name in (LOADER, LOADER_TYPES)}
    if artefact.runtime:
        return {C_HEADER: (here / "native" / C_HEADER).read_bytes(), C_LIBRARY: artefact.runtime}
    return {}


def _entries(
    artefact: Artefact, folder: Path, code_files: dict[bytes, dict[str, Any]]
) -> dict[str, Any]:
    """What the manifest says of one signature. Writes what `code_files` lacks of its code."""
    entries: dict[str, Any] = {"key_in_hex": artefact.signature.key.encode().hex()}  # for C
    for kind, suffix in _CODE.items():
        if code := getattr(artefact, kind):
            if code not in code_files:
                name = f"{kind}-{_token()}.{'wasm' if artefact.platform.is_wasm else suffix}"
                code_files[code] = _write(folder / name, [code])
            entries[kind] = code_files[code]
    return entries | {
        "platform": asdict(artefact.platform),
        "signature": json.loads(artefact.signature.to_json()),
        "provenance": asdict(artefact.provenance),
        "uses": artefact.uses,
    }


def bytes_of(array: np.ndarray) -> memoryview:
    """Python's buffers have no bfloat16."""
    return array.reshape(-1).view(np.uint8).data


def _write(path: Path, chunks: Iterable[Any]) -> dict[str, Any]:
    """Gives the file's entry for the manifest."""
    checksum = xxhash.xxh64()
    with path.open("wb") as file:
        for chunk in chunks:
            file.write(chunk)
            checksum.update(chunk)
        file.flush()
        os.fsync(file.fileno())
        return {"bytes": file.tell(), "file": path.name, "xxh64": checksum.hexdigest()}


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


def load(folder: Path, verify: bool = True) -> Artefact:
    manifest = _read_manifest(folder)
    if (version := manifest.get("format_version")) not in range(1, FORMAT_VERSION + 1):
        raise InvalidModelError(
            f"{folder} has format version {version!r} and this release reads versions up to "
            f"{FORMAT_VERSION}; upgrade tvm-sparse-ext"
        )
    try:
        tensors = manifest["weights"]["tensors"] if version == 1 else manifest["tensors"]
        weights = _read_weights(folder, manifest["weights"], tensors, verify)
        others = (_read_signature(folder, x, weights) for x in manifest.get("others", ()))
        return replace(_read_signature(folder, manifest, weights), others=tuple(others))
    except (OSError, AttributeError, KeyError, TypeError, ValueError) as error:
        if _read_manifest(folder) != manifest:  # a save has replaced it meanwhile
            return load(folder, verify)
        raise InvalidModelError(f"{folder} is damaged: {error}") from None


def _read_signature(folder: Path, entries: dict[str, Any], weights: list[np.ndarray]) -> Artefact:
    code = {key: _read_code(folder, entries[key]) for key in _CODE if key in entries}
    uses = entries.get("uses")
    if not all(type(number) is int and number in range(len(weights)) for number in uses or ()):
        raise ValueError("the manifest names a weight that it does not list")
    return Artefact(
        Signature.from_json(json.dumps(entries["signature"])),
        Platform(**entries["platform"]),
        code["library"],
        weights,
        code.get("kernels", b""),
        code.get("runtime", b""),
        Provenance(**entries.get("provenance", {})),
        uses,
    )


def _data_file(folder: Path, entry: dict[str, Any]) -> Path:
    if not _DATA_FILE.fullmatch(entry["file"]):
        raise ValueError(f"the manifest names the file {entry['file']!r}")
    return folder / entry["file"]


def _check(entry: dict[str, Any], data: Any) -> None:
    kind, checksum = ("sha256", hashlib.sha256) if "sha256" in entry else ("xxh64", xxhash.xxh64)
    if checksum(data).hexdigest() != entry[kind]:
        raise ValueError(f"{entry['file']} does not match its checksum")


def _read_code(folder: Path, entry: dict[str, Any]) -> bytes:
    _check(entry, data := _data_file(folder, entry).read_bytes())
    return data


def _contents(path: Path, size: int) -> Any:
    """The file's bytes in pages of their own, which go back to the system with the model."""
    with path.open("rb") as file:
        if (found := os.fstat(file.fileno()).st_size) != size:
            raise ValueError(f"the weights have {found} bytes, not {size}")
        if size > READ_BYTES:
            return mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ)
        memory = mmap.mmap(-1, max(size, 1), access=mmap.ACCESS_COPY)
        with suppress(AttributeError, OSError):  # where the system has huge pages
            memory.madvise(mmap.MADV_HUGEPAGE)
        if file.readinto(memory) != size:
            raise ValueError("the weights are being overwritten")
        return memory


def _read_weights(
    folder: Path, entry: dict[str, Any], tensors: list[dict[str, Any]], verify: bool
) -> list[np.ndarray]:
    memory = _contents(_data_file(folder, entry), entry["bytes"])
    arrays = [np.ndarray(t["shape"], numpy_dtype(t["dtype"]), memory, t["offset"]) for t in tensors]
    if "tensors" in entry:
        for number, (array, tensor) in enumerate(zip(arrays, tensors, strict=True)):
            if verify and "crc32" in tensor and tensor["crc32"] != _format_1_checksum(array):
                raise ValueError(f"weight {number} does not match its checksum")
        return arrays
    if weight_layout(arrays) != ([t["offset"] for t in tensors], entry["bytes"]):
        raise ValueError("the manifest's tensors do not fill the weights")
    if verify:
        _check(entry, memory)
    return arrays


def _format_1_checksum(array: np.ndarray) -> int:
    """The CRC-32 of all that kernels may use as positions, and of the ends of other tensors."""
    data, ends = bytes_of(array), _FORMAT_1_CHECKED_BYTES
    if array.dtype.name in ("int32", "int64"):
        return zlib.crc32(data)
    return zlib.crc32(data[-ends:], zlib.crc32(data[:ends]))
