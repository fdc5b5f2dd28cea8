"""Reads inputs from `.npz` files, TFRecord files, and JSON as TensorFlow Serving takes it."""

import json
import zipfile
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import InvalidInputError
from ..model import Model, choose_signature
from . import requests
from .records import is_record_file, read_records


def read_inputs(path: Path, model: Model, key: str | None = None) -> tuple[Model, dict[str, Any]]:
    """The signature that `key` or else the file names, and the inputs for it."""
    try:
        is_npz = path.suffix.lower() == ".npz"
        # Records first, since one that holds a zip file makes the whole file look like one.
        if not is_npz and is_record_file(path):
            model = choose_signature(model, key)
            return model, {requests.only_input(model.signature): read_records(path)}
        if is_npz or zipfile.is_zipfile(path):
            with np.load(path) as archive:
                return choose_signature(model, key), dict(archive)
        document = json.loads(path.read_bytes(), object_pairs_hook=_json_object)
        return _from_json(document, model, key)
    except InvalidInputError:
        raise
    except OSError as error:
        raise InvalidInputError(f"cannot read {path}: {error.strerror or error}") from None
    except (ValueError, EOFError, RecursionError, zipfile.BadZipFile) as error:
        raise InvalidInputError(f"{path} is not valid JSON or .npz: {error}") from None


def _json_object(pairs: list[tuple[str, Any]]) -> dict[str, Any] | bytes:
    members = dict(pairs)
    if len(members) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {key!r} appears twice")
    return requests.object_or_bytes(members)


def _from_json(document: Any, model: Model, key: str | None) -> tuple[Model, dict[str, Any]]:
    """Beside a request, a file may hold just its list of instances or its mapping of inputs."""
    request = {requests.ROWS: document} if isinstance(document, list) else document
    if isinstance(request, dict):
        others = {name: x for name, x in request.items() if name != requests.SIGNATURE}
        if list(others) not in ([requests.ROWS], [requests.COLUMNS]):
            is_input = requests.SIGNATURE in model.signature.input_names
            named = None if is_input else request.get(requests.SIGNATURE)
            request = {requests.SIGNATURE: named, requests.COLUMNS: request if is_input else others}
    named = requests.signature_key(request)
    if key and named and key != named:
        raise InvalidInputError(f"the request is for the signature {named!r}, not {key!r}")
    model = choose_signature(model, key or named)
    return model, requests.request_inputs(request, model.signature)
