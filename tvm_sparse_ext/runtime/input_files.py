"""Reads inputs from `.npz` files and from JSON as TensorFlow Serving takes it."""

import json
import zipfile
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import Error, InvalidInputError
from ..signature import Signature


def read_inputs(path: Path, signature: Signature) -> dict[str, Any]:
    try:
        if zipfile.is_zipfile(path) or path.suffix.lower() == ".npz":
            with np.load(path) as archive:
                return dict(archive)
        request = json.loads(path.read_bytes(), object_pairs_hook=_without_repeats)
    except OSError as error:
        raise InvalidInputError(f"cannot read {path}: {error.strerror or error}") from None
    except (ValueError, EOFError, RecursionError, zipfile.BadZipFile) as error:
        raise InvalidInputError(f"{path} is not valid JSON or .npz: {error}") from None
    return _from_request(request, signature)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {key!r} appears twice")
    return members


def _from_request(request: Any, signature: Signature) -> dict[str, Any]:
    parts = {part for composite in signature.composites for part in composite.parts}
    alone = [s.name for s in signature.inputs if s.name not in {*parts, *signature.unused}]
    names = [*alone, *(composite.name for composite in signature.composites)]
    if isinstance(request, list):
        request = {"instances": request}
    if not isinstance(request, dict):
        raise InvalidInputError('the JSON must be an object with "instances" or "inputs"')
    body = {key: value for key, value in request.items() if key != "signature_name"}
    if body.keys() == {"instances"}:
        return _from_instances(body["instances"], names)
    if body.keys() == {"inputs"}:
        return (
            body["inputs"] if isinstance(body["inputs"], dict) else {_only(names): body["inputs"]}
        )
    return body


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


def write_outputs(path: Path, outputs: Mapping[str, np.ndarray]) -> None:
    """Like `np.savez`, which cannot take an output named `file`."""
    try:
        with zipfile.ZipFile(path, "w") as archive:
            for name, array in outputs.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    # The format has no bfloat16 or float8, and float32 holds them exactly.
                    np.save(
                        member, array if array.dtype.isbuiltin == 1 else array.astype("float32")
                    )
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror or error}") from None
