"""The inputs of a request in TensorFlow Serving's JSON, once that has been parsed."""

import base64
import operator
from typing import Any

from ...errors import InvalidInputError
from ..signature import Signature

ROWS, COLUMNS, SIGNATURE = "instances", "inputs", "signature_name"


def with_bytes(value: Any) -> Any:
    """The document with each `{"b64": text}` as the bytes that it stands for."""
    if type(value) is list:
        return value if {list, dict}.isdisjoint(map(type, value)) else list(map(with_bytes, value))
    if type(value) is not dict:
        return value
    return object_or_bytes({key: with_bytes(member) for key, member in value.items()})


def object_or_bytes(members: dict[str, Any]) -> dict[str, Any] | bytes:
    text = members.get("b64")
    if len(members) != 1 or type(text) is not str:
        return members
    try:
        return base64.b64decode(text + "=" * (-len(text) % 4), validate=True)
    except ValueError:
        raise InvalidInputError(f"{text[:40]!r} is given as b64, but is not base64") from None


def as_base64(value: bytes) -> dict[str, str]:
    return {"b64": base64.b64encode(value).decode()}


def json_string(value: bytes) -> str | dict[str, str]:
    """A string for JSON: text where it is UTF-8, and else as TensorFlow Serving writes bytes."""
    try:
        return value.decode()
    except UnicodeError:
        return as_base64(value)


def signature_key(request: Any) -> str | None:
    if not isinstance(request, dict):
        raise InvalidInputError(f'the JSON must be an object with "{ROWS}" or "{COLUMNS}"')
    if not isinstance(key := request.get(SIGNATURE), str | None):
        raise InvalidInputError(f'"{SIGNATURE}" must be a string')
    return key


def request_inputs(request: dict[str, Any], signature: Signature) -> dict[str, Any]:
    if (ROWS in request) == (COLUMNS in request):
        raise InvalidInputError(f'the request must have either "{ROWS}" or "{COLUMNS}"')
    if ROWS in request:
        return _from_rows(request[ROWS], signature)
    columns = request[COLUMNS]
    return columns if isinstance(columns, dict) else {only_input(signature): columns}


def only_input(signature: Signature) -> str:
    if len(names := signature.whole_names) != 1:
        raise InvalidInputError(f"the model has several inputs, so name each one: {names}")
    return names[0]


def _from_rows(rows: Any, signature: Signature) -> dict[str, Any]:
    if not isinstance(rows, list):
        raise InvalidInputError(f'"{ROWS}" must be a list with an item for each example')
    if not rows:
        return {name: [] for name in signature.whole_names}
    if not isinstance(rows[0], dict):
        return {only_input(signature): rows}
    keys = rows[0].keys()
    for position, row in enumerate(rows):
        if not isinstance(row, dict):
            raise InvalidInputError(f"instance {position} is not an object, as instance 0 is")
        if row.keys() != keys:
            name = min(row.keys() ^ keys)
            raise InvalidInputError(f"input {name!r} is in only one of instance {position} and 0")
    return {key: list(map(operator.itemgetter(key), rows)) for key in keys}
