"""Turns what a caller passes into the flat, typed, contiguous arrays that a model takes."""

import itertools
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .. import strings
from ..errors import InvalidInputError
from ..signature import Composite, Signature, TensorSpec

_ARROW_OFFSETS = {
    "string": "int32",
    "binary": "int32",
    "large_string": "int64",
    "large_binary": "int64",
}
_SPARSE_FIELDS = ("indices", "values", "dense_shape")


def merge(inputs: Any, named: Mapping[str, Any]) -> dict[str, Any]:
    if not hasattr(inputs, "keys"):
        raise InvalidInputError(f"inputs go by name, in a mapping, not a {type(inputs).__name__}")
    if twice := sorted(named.keys() & set(inputs.keys())):
        raise InvalidInputError(f"input {twice[0]!r} is given twice")
    return {**inputs, **named}


def flatten(signature: Signature, given: Mapping[str, Any]) -> dict[str, Any]:
    """The inputs under their flat names, all present and none unknown."""
    specs = {spec.name: spec for spec in signature.inputs}
    known = {*specs, *signature.unused, *(composite.name for composite in signature.composites)}
    spelled = {name.removesuffix(":0"): name for name in known}
    rest = {
        name if name in known else spelled.get(str(name).removesuffix(":0"), name): value
        for name, value in given.items()
    }
    whole = [c for c in signature.composites if c.name in rest and _is_whole(c, rest, signature)]
    flat: dict[str, Any] = {}
    for composite in whole:
        parts = _split(composite, rest.pop(composite.name), specs)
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


def _is_whole(composite: Composite, given: Mapping[str, Any], signature: Signature) -> bool:
    """A composite's name may be a flat name too: that of its own first part, or of another's."""
    value = given[composite.name]
    if isinstance(value, np.ndarray):
        return False
    if not isinstance(value, list | tuple):
        return _is_ragged(value) or not (
            hasattr(value, "__array__") or hasattr(value, "__dlpack__")
        )
    owner = next((c for c in signature.composites if composite.name in c.parts), None)
    return owner is None or not all(p in given or p in signature.unused for p in owner.parts)


def _is_ragged(value: Any) -> bool:
    return hasattr(value, "nested_row_splits")


def _split(composite: Composite, value: Any, specs: Mapping[str, TensorSpec]) -> Sequence[Any]:
    if composite.kind == "ragged":
        if _is_ragged(value):
            return _counted(composite, [value.flat_values, *value.nested_row_splits])
        values, lengths = _unnest(composite, value, len(composite.parts) - 1)
        return [values, *(np.cumsum([0, *level]) for level in lengths)]
    if hasattr(value, "tocoo"):
        entries = value.tocoo(copy=True)
        entries.sum_duplicates()  # also sorts
        return np.stack(entries.coords, axis=1), entries.data, entries.shape
    if isinstance(value, Mapping) and value.keys() == set(_SPARSE_FIELDS):
        return [value[field] for field in _SPARSE_FIELDS]
    if all(hasattr(value, field) for field in _SPARSE_FIELDS):
        return [getattr(value, field) for field in _SPARSE_FIELDS]
    if isinstance(value, tuple):
        return _counted(composite, value)
    indices = specs.get(composite.parts[0])
    return _from_rows(composite, value, (indices and indices.shape[1]) or 2)


def _counted(composite: Composite, parts: Sequence[Any]) -> Sequence[Any]:
    if len(parts) != len(composite.parts):
        raise InvalidInputError(
            f"input {composite.name!r} has {len(composite.parts)} parts, not {len(parts)}"
        )
    return parts


def _unnest(composite: Composite, rows: Any, depth: int) -> tuple[list[Any], list[list[int]]]:
    """The innermost items of nested lists, and the lengths of the lists at each level."""
    lengths = []
    try:
        for _ in range(depth):
            if any(isinstance(row, str | bytes | Mapping) for row in rows):
                raise TypeError
            lengths.append([len(row) for row in rows])
            rows = list(itertools.chain.from_iterable(rows))
    except TypeError:
        raise InvalidInputError(
            f"input {composite.name!r} is {composite.kind}: give it whole, as lists nested "
            f"{depth + 1} deep or a {composite.kind} tensor, or give {', '.join(composite.parts)}"
        ) from None
    return rows, lengths


def _from_rows(composite: Composite, rows: Any, rank: int) -> Sequence[Any]:
    """Each list's items go to its first columns."""
    values, lengths = _unnest(composite, rows, rank - 1)
    columns = [np.arange(len(rows))]
    for level in lengths:
        counts = np.array(level, np.int64)
        starts = np.repeat(np.cumsum(counts) - counts, counts)
        columns = [*(np.repeat(c, counts) for c in columns), np.arange(len(starts)) - starts]
    shape = [len(rows), *(max(level, default=0) for level in lengths)]
    return np.stack(columns, axis=1), values, shape


def as_arguments(spec: TensorSpec, value: Any) -> Sequence[np.ndarray]:
    """What `main` takes for one input: an array, or for strings their ends and their bytes."""
    if spec.dtype != "string":
        return [as_array(spec, value)]
    if hasattr(value, "combine_chunks"):
        value = value.combine_chunks()
    if hasattr(value, "buffers") and str(value.type) in _ARROW_OFFSETS:
        return _from_arrow(spec, value)
    array = as_array(spec, value)
    try:
        ends, data = strings.pack(array.ravel().tolist())
    except (TypeError, UnicodeError) as error:
        raise InvalidInputError(
            f"input {spec.name!r} must hold str or bytes, but has {error}"
        ) from None
    return ends.reshape(array.shape), data


def _from_arrow(spec: TensorSpec, array: Any) -> Sequence[np.ndarray]:
    """The bytes are not copied. A column also does for a matrix that has one."""
    if array.null_count:
        raise InvalidInputError(f"input {spec.name!r} holds nulls; fill them first")
    _, offsets, data = array.buffers()
    ends = np.frombuffer(offsets, _ARROW_OFFSETS[str(array.type)])[array.offset :][: len(array) + 1]
    first, last = (ends[0], ends[-1]) if len(array) else (0, 0)
    ends = np.subtract(ends[1:], first, dtype=np.int64).reshape(-1, *[1] * (len(spec.shape) - 1))
    check_shape(spec, ends)
    return ends, np.frombuffer(data or b"", np.uint8)[first:last]


def as_array(spec: TensorSpec, value: Any) -> np.ndarray:
    """`value` with the type of `spec`, where that loses nothing but floating-point digits."""
    try:
        # NumPy's own string types would drop trailing NULs.
        array = np.asarray(value, object if spec.dtype == "string" else None)
    except (ValueError, TypeError):
        raise InvalidInputError(f"input {spec.name!r} is not a rectangular array") from None
    if array.shape == (0,) and len(spec.shape) > 1:  # an empty list cannot show its other sizes
        array = array.reshape([0, *(size or 0 for size in spec.shape[1:])])
    check_shape(spec, array)
    if spec.dtype == "string":
        return array
    if array.dtype != spec.dtype:
        array = _convert(spec, array, value)
    return np.require(array, requirements=["C", "A"])


def check_shape(spec: TensorSpec, array: Any) -> None:
    sizes = zip(spec.shape, array.shape, strict=False)
    if len(array.shape) != len(spec.shape) or any(want not in (None, got) for want, got in sizes):
        raise InvalidInputError(f"input {spec.name!r} must be {spec}, not {list(array.shape)}")


def _convert(spec: TensorSpec, array: np.ndarray, original: Any) -> np.ndarray:
    is_float = "float" in spec.dtype
    if not is_float and array.dtype.kind == "f" and isinstance(original, list | tuple):
        array = np.array(original, object)  # NumPy has rounded any large integers among them
    numeric = array.dtype.kind in "biuf" or "float" in array.dtype.name
    if not numeric and not all(isinstance(item, numbers.Real) for item in array.flat):
        raise InvalidInputError(f"input {spec.name!r} must be {spec}, but holds other than numbers")
    try:
        with np.errstate(all="ignore"):
            converted = array.astype(spec.dtype)
            if is_float:
                lost = np.isfinite(array.astype("float64")) & ~np.isfinite(converted)
            else:
                lost = (converted != array) | (converted.astype(array.dtype) != array)
    except (OverflowError, ValueError):
        raise InvalidInputError(
            f"input {spec.name!r} holds a value that is not {spec.dtype}"
        ) from None
    if np.any(lost):
        raise InvalidInputError(
            f"input {spec.name!r} holds {array[lost].flat[0]}, which does not fit {spec.dtype}"
        )
    return converted
