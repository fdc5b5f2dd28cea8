"""Sorts what a caller passes into a value for each of a model's flat inputs."""

import itertools
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ...errors import InvalidInputError
from ..signature import Composite, Signature
from .columns import complete, holds_rows
from .composites import is_ragged_tensor, split


def is_needed(signature: Signature, names: Iterable[Any]) -> list[bool]:
    """Whether each is the name of one of the model's inputs, with or without `:0`."""
    known = {name.removesuffix(":0") for name in signature.input_names}
    return [isinstance(name, str) and name.removesuffix(":0") in known for name in names]


def _columns_of(signature: Signature, table: Any) -> dict[str, Any]:
    """Those that the model takes, of an Arrow table or batch or of a data frame."""
    names = list(table.column_names if hasattr(table, "column_names") else table.columns)
    needed = list(itertools.compress(names, is_needed(signature, names)))
    if len(set(needed)) < len(needed):
        [(name, _)] = Counter(needed).most_common(1)
        raise InvalidInputError(f"the table has several columns named {name!r}")
    return {name: table[name] for name in needed}


def merge(signature: Signature, inputs: Any, named: Mapping[str, Any]) -> dict[str, Any]:
    """The inputs of a call, from a mapping or a table and from keywords."""
    if hasattr(type(inputs), "columns"):
        inputs = _columns_of(signature, inputs)
    if not hasattr(inputs, "keys"):
        raise InvalidInputError(f"inputs go by name, in a mapping, not a {type(inputs).__name__}")
    if twice := sorted(named.keys() & set(inputs.keys())):
        raise InvalidInputError(f"input {twice[0]!r} is given twice")
    return {**inputs, **named}


def flatten(signature: Signature, given: Mapping[str, Any]) -> dict[str, Any]:
    """The inputs under their flat names, all present and none unknown."""
    specs = {spec.name: spec for spec in signature.inputs}
    known = signature.input_names
    spelled = {name.removesuffix(":0"): name for name in known}
    rest = {
        name if name in known else spelled.get(str(name).removesuffix(":0"), name): value
        for name, value in given.items()
    }
    if len(rest) < len(given):
        twice = [name for name in spelled if name in given and f"{name}:0" in given]
        raise InvalidInputError(f"{_names(twice)} given twice, with and without ':0'")
    whole = [c for c in signature.composites if c.name in rest and _is_whole(c, rest, signature)]
    flat: dict[str, Any] = {}
    for composite in whole:
        parts = split(composite, rest.pop(composite.name), specs)
        flat.update(zip(composite.parts, parts, strict=True))
    if twice := sorted(flat.keys() & rest.keys()):
        raise InvalidInputError(f"{_names(twice)} given both alone and as part of a whole tensor")
    flat.update(rest)
    unknown = [name for name in flat if name not in specs and name not in signature.unused]
    missing = [name for name in specs if name not in flat and name not in signature.unused]
    if unknown or missing:
        problem = f"{_names(unknown)} unknown" if unknown else f"{_names(missing)} missing"
        raise InvalidInputError(f"{problem}; the model takes {', '.join(map(repr, specs))}")
    return flat


def _names(names: Sequence[Any]) -> str:
    listed = ", ".join(map(repr, names))
    return f"input {listed} is" if len(names) == 1 else f"inputs {listed} are"


def is_never_flat(value: Any) -> bool:
    """Whether the value, under a composite's name, can only be that whole tensor."""
    is_array = hasattr(value, "__array__") or hasattr(value, "__dlpack__")
    return is_ragged_tensor(value) or not (is_array or isinstance(value, list | tuple))


def looks_whole(name: str, value: Any) -> bool:
    """Whether the value can be a whole sparse or ragged tensor."""
    is_sequence = isinstance(value, list | tuple)
    return is_sequence or is_never_flat(value) or holds_rows(complete(name, value))


def _is_whole(composite: Composite, given: Mapping[str, Any], signature: Signature) -> bool:
    """A composite's name may be a flat name too: that of its own first part, or of another's."""
    value = given[composite.name]
    owner = next((c for c in signature.composites if composite.name in c.parts), None)
    if owner is not None and all(p in given or p in signature.unused for p in owner.parts):
        return is_never_flat(value)
    return looks_whole(composite.name, value)
