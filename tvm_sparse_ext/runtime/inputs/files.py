"""Reads inputs from `.npz` files, TFRecord files, and JSON as TensorFlow Serving takes it."""

import base64
import json
import zipfile
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import Error, InvalidInputError
from ..signature import Signature
from .records import is_record_file, read_records


def read_inputs(path: Path, signature: Signature) -> dict[str, Any]:
    try:
        is_npz = path.suffix.lower() == ".npz"
        # Records first, since one that holds a zip file makes the whole file look like one.
        if not is_npz and is_record_file(path):
            return {_only(_whole_names(signature)): read_records(path)}
        if is_npz or zipfile.is_zipfile(path):
            with np.load(path) as archive:
                return dict(archive)
        request = json.loads(path.read_bytes(), object_pairs_hook=_json_object)
    except InvalidInputError:
        raise
    except OSError as error:
        raise InvalidInputError(f"cannot read {path}: {error.strerror or error}") from None
    except (ValueError, EOFError, RecursionError, zipfile.BadZipFile) as error:
        raise InvalidInputError(f"{path} is not valid JSON or .npz: {error}") from None
    return _from_request(request, signature)


def _json_object(pairs: list[tuple[str, Any]]) -> dict[str, Any] | bytes:
    members = dict(pairs)
    if len(members) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {key!r} appears twice")
    is_bytes = members.keys() == {"b64"} and isinstance(members["b64"], str)
    return base64.b64decode(members["b64"], validate=True) if is_bytes else members


def json_string(value: bytes) -> str | dict[str, str]:
    """A string for JSON: text where it is UTF-8, and else as TensorFlow Serving writes bytes."""
    try:
        return value.decode()
    except UnicodeError:
        return {"b64": base64.b64encode(value).decode()}


def _whole_names(signature: Signature) -> list[str]:
    parts = {part for composite in signature.composites for part in composite.parts}
    alone = [s.name for s in signature.inputs if s.name not in {*parts, *signature.unused}]
    return [*alone, *(composite.name for composite in signature.composites)]


def _from_request(request: Any, signature: Signature) -> dict[str, Any]:
    names = _whole_names(signature)
    if isinstance(request, list):
        request = {"instances": request}
    if not isinstance(request, dict):
        raise InvalidInputError('the JSON must be an object with "instances" or "inputs"')
    body = dict(request)
    if "signature_name" not in names or body.keys() & {"instances", "inputs"}:
        _check_signature(body.pop("signature_name", ""), signature)
    if body.keys() == {"instances"}:
        return _from_instances(body["instances"], names)
    if body.keys() == {"inputs"}:
        return (
            body["inputs"] if isinstance(body["inputs"], dict) else {_only(names): body["inputs"]}
        )
    return body


def _check_signature(wanted: Any, signature: Signature) -> None:
    """Refuses a request that names, as TensorFlow Serving allows, another signature."""
    if wanted not in (None, "", signature.name or "serving_default"):
        own = f"as {signature.name!r}" if signature.name else "without a signature's name"
        raise InvalidInputError(
            f"the request is for the signature {wanted!r}, but the model was compiled {own}; "
            "compile that signature with --signature, or leave out signature_name"
        )


def _only(names: list[str]) -> str:
    if len(names) != 1:
        raise InvalidInputError(f"the model has several inputs, so name each one: {names}")
    return names[0]


def _from_instances(instances: Any, names: list[str]) -> dict[str, Any]:
    if not isinstance(instances, list):
        raise InvalidInputError('"instances" must be a list with an item for each example')
    if not instances:
        return {name: [] for name in names}
    if not isinstance(instances[0], dict):
        return {_only(names): instances}
    for position, instance in enumerate(instances):
        if not isinstance(instance, dict) or instance.keys() != instances[0].keys():
            raise InvalidInputError(f"instance {position} does not have the keys of instance 0")
    return {key: [instance[key] for instance in instances] for key in instances[0]}


def _storable(name: str, array: np.ndarray) -> np.ndarray:
    if array.dtype != object:
        # The format has no bfloat16 or float8, and float32 holds them exactly.
        return array if array.dtype.isbuiltin == 1 else array.astype("float32")
    if any(item.endswith(b"\0") for item in array.flat):
        raise Error(f"a string of {name!r} ends with NUL, which .npz would drop; leave out -o")
    return array.astype(bytes)


def write_outputs(path: Path, outputs: Mapping[str, np.ndarray]) -> None:
    """Writes an `.npz` file. `np.savez` cannot take an output named `file`."""
    outputs = {name: _storable(name, array) for name, array in outputs.items()}
    try:
        with zipfile.ZipFile(path, "w") as archive:
            for name, array in outputs.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array)
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror or error}") from None
