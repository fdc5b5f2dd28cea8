"""Turns one flat input into the typed, contiguous arrays that a model takes."""

import functools
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...errors import InvalidInputError
from .. import strings
from ..signature import TensorSpec
from .columns import arrow_items, complete, holds_rows, is_arrow_list

_ARROW_OFFSETS = {
    "string": "int32",
    "binary": "int32",
    "large_string": "int64",
    "large_binary": "int64",
}
_NUMBERS = (numbers.Real, np.bool_)


def as_arguments(spec: TensorSpec, value: Any) -> Sequence[np.ndarray]:
    """What `main` takes for one input: an array, or for strings their ends and their bytes."""
    if spec.dtype != "string":
        return [as_array(spec, value)]
    items, shape = _items_of(spec, value)
    if hasattr(items, "buffers") and str(items.type) in _ARROW_OFFSETS:
        ends, data = _arrow_strings(items)
        return _shaped(spec, ends, shape), data
    array = _shaped(spec, _to_numpy(spec, items), shape)
    try:
        ends, data = strings.pack(array.ravel().tolist())
    except (TypeError, UnicodeError) as error:
        raise InvalidInputError(
            f"input {spec.name!r} must hold str or bytes, but has {error}"
        ) from None
    return ends.reshape(array.shape), data


def as_array(spec: TensorSpec, value: Any) -> np.ndarray:
    """`value` with the type of `spec`, where that loses nothing but floating-point digits."""
    items, shape = _items_of(spec, value)
    array = _shaped(spec, _to_numpy(spec, items), shape)
    if spec.dtype == "string":
        return array
    if array.dtype != spec.dtype:
        array = _convert(spec, array, items)
    return array if array.flags.c_contiguous and array.flags.aligned else array.copy()


def _items_of(spec: TensorSpec, value: Any) -> tuple[Any, list[int] | None]:
    """The value as something that NumPy reads right, with its shape if that is now flat."""
    if type(value) is np.ndarray and not (value.ndim == 1 and holds_rows(value)):
        return value, None
    value, shape = complete(spec.name, value), None
    while is_arrow_list(value):
        shape = shape or [len(value)]
        value, lengths = arrow_items(spec.name, value)
        if len(lengths) and lengths.min() != lengths.max():
            raise InvalidInputError(f"input {spec.name!r} is not a rectangular array")
        declared = spec.shape[len(shape)] if len(shape) < len(spec.shape) else 0
        shape.append(int(lengths[0]) if len(lengths) else declared or 0)
    if shape is None and holds_rows(value):
        value = complete(spec.name, list(value))
    return value, shape


def _to_numpy(spec: TensorSpec, items: Any) -> np.ndarray:
    try:
        # NumPy's own string types would drop trailing NULs.
        return np.asarray(items, object if spec.dtype == "string" else None)
    except (ValueError, TypeError):
        raise InvalidInputError(f"input {spec.name!r} is not a rectangular array") from None


def _shaped(spec: TensorSpec, array: np.ndarray, shape: list[int] | None) -> np.ndarray:
    if shape is not None:
        array = array.reshape(shape)
    elif array.ndim == 1 < len(spec.shape):
        # An empty list cannot show its other sizes, and a column does for a matrix that has one.
        inner = [size or 0 for size in spec.shape[1:]]
        if not array.size or set(inner) == {1}:
            array = array.reshape(len(array), *inner)
    check_shape(spec, array)
    return array


def _arrow_strings(array: Any) -> tuple[np.ndarray, np.ndarray]:
    """Where each string ends, and the bytes, which are not copied."""
    if not len(array):
        return np.zeros(0, np.int64), np.zeros(0, np.uint8)
    _, offsets, data = array.buffers()
    ends = np.frombuffer(offsets, _ARROW_OFFSETS[str(array.type)])[array.offset :][: len(array) + 1]
    own_bytes = np.frombuffer(data or b"", np.uint8)[ends[0] : ends[-1]]
    return np.subtract(ends[1:], ends[0], dtype=np.int64), own_bytes


def check_shape(spec: TensorSpec, array: Any) -> None:
    sizes = zip(spec.shape, array.shape, strict=False)
    if len(array.shape) != len(spec.shape) or any(want not in (None, got) for want, got in sizes):
        raise InvalidInputError(f"input {spec.name!r} must be {spec}, not {list(array.shape)}")


def _convert(spec: TensorSpec, array: np.ndarray, original: Any) -> np.ndarray:
    if array.dtype.kind in "biu" and np.can_cast(array.dtype, spec.dtype):
        return array.astype(spec.dtype)
    is_float = "float" in spec.dtype
    if not is_float and array.dtype.kind == "f" and isinstance(original, list | tuple):
        # NumPy has rounded any large integers among them.
        array = np.array(original, object).reshape(array.shape)
    numeric = array.dtype.kind in "biuf" or "float" in array.dtype.name
    if not numeric and not (
        array.dtype == object and all(isinstance(x, _NUMBERS) for x in array.flat)
    ):
        raise InvalidInputError(f"input {spec.name!r} must be {spec}, but holds other than numbers")
    try:
        with np.errstate(all="ignore"):
            converted = array.astype(spec.dtype)
            if is_float:
                lost = np.isfinite(array.astype("float64")) & ~np.isfinite(converted)
            else:
                lost = (converted != array) | (converted.astype(array.dtype) != array)
    except (OverflowError, ValueError):
        lost = np.vectorize(functools.partial(_overflows, spec.dtype), [bool])(array)
    if np.any(lost):
        raise InvalidInputError(
            f"input {spec.name!r} holds {_shown(array[lost].flat[0])}, which does not fit "
            f"{spec.dtype}"
        )
    if not is_float:
        _require_exact(spec, array)
    return converted


def _shown(number: Any) -> str:
    is_huge = isinstance(number, int) and number.bit_length() > 256  # Python may refuse to write it
    return f"an integer of {number.bit_length()} bits" if is_huge else str(number)


def _overflows(dtype: str, number: Any) -> bool:
    try:
        np.array(number, object).astype(dtype)
    except (OverflowError, ValueError):
        return True
    return False


def _require_exact(spec: TensorSpec, array: np.ndarray) -> None:
    """Refuses a float so large that it stands for several integers, as the id may be another."""
    if array.dtype == object:
        for kind in set(map(type, array.flat)):
            if issubclass(kind, float | np.floating):
                _require_exact(spec, np.array([x for x in array.flat if type(x) is kind]))
    elif array.dtype.kind == "f":
        rounded = np.isfinite(array) & (np.abs(array) >= 2.0 ** (np.finfo(array.dtype).nmant + 1))
        if rounded.any():
            raise InvalidInputError(
                f"input {spec.name!r} holds {array[rounded].flat[0]} as {array.dtype}, which may "
                "have rounded it; give it as an integer"
            )
