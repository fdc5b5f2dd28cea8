"""Between arrays and the `TensorProto`s of gRPC requests and replies."""

import functools
import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from ...errors import InvalidInputError
from ...runtime.signature import numpy_dtype
from .messages import CLASSES, DATA_TYPES

_LONGEST_SHAPE = 1024  # bytes
_SHORT = 64  # NumPy reads fewer values quicker from a list
_TYPES = {
    number: (numpy_dtype("object" if name == "string" else name), field)
    for name, (number, _, field) in DATA_TYPES.items()
}
_FIELDS = {dtype: (number, field) for number, (dtype, field) in _TYPES.items()}


@functools.lru_cache(1024)
def _shape(serialised: bytes) -> tuple[tuple[int, ...], int]:
    """The sizes and their product, which is -1 if no data could fit."""
    try:
        sizes = tuple(dim.size for dim in CLASSES["TensorShapeProto"].FromString(serialised).dim)
    except DecodeError:
        return (), -1
    return sizes, math.prod(sizes) if min(sizes, default=0) >= 0 else -1


def read_tensors(inputs: Iterable[Any]) -> dict[str, np.ndarray]:
    """TensorFlow would repeat the last value to fill a shape, so a few bytes could ask for any
    amount of memory. Here the data must fill it."""
    arrays = {}
    for entry in inputs:
        name, tensor = entry.key, entry.value
        if (known := _TYPES.get(tensor.dtype)) is None:
            raise InvalidInputError(f"input {name!r} has the unsupported dtype {tensor.dtype}")
        if len(serialised := tensor.tensor_shape) > _LONGEST_SHAPE:
            raise InvalidInputError(f"input {name!r} has too many axes")
        (dtype, field), (shape, count), content = known, _shape(serialised), tensor.tensor_content
        try:
            if content and field != "string_val" and len(content) == count * dtype.itemsize:
                array = np.ndarray(shape, dtype, content)
                arrays[name] = array.view(np.uint8) != 0 if field == "bool_val" else array
            elif not content and len(values := getattr(tensor, field)) == count:
                arrays[name] = _listed(values, dtype, field).reshape(shape)
            else:
                raise ValueError
        except ValueError:  # NumPy's too, for a shape that is empty but too large
            raise InvalidInputError(
                f"input {name!r} has the shape {list(shape)}, which its data does not fit"
            ) from None
    return arrays


def _listed(values: Any, dtype: np.dtype, field: str) -> np.ndarray:
    if field == "string_val":
        return np.array(values[:], object)
    values = values[:] if len(values) < _SHORT else values
    if field == "half_val":  # their bits
        return np.array(values, np.int32).astype(np.uint16).view(dtype)
    # Narrow integers come as int32, and the model refuses one that does not fit its input.
    return np.array(values, np.int32 if field == "int_val" else dtype)


def write_tensor(array: np.ndarray, tensor: Any) -> None:
    """Lists the values in their type's field, where Serving's clients look for them."""
    tensor.dtype, field = _FIELDS[array.dtype]
    tensor.tensor_shape.SetInParent()
    for size in array.shape:
        tensor.tensor_shape.dim.add(size=size)
    values = array.view(np.uint16) if field == "half_val" else array
    getattr(tensor, field).extend(values.ravel().tolist())
