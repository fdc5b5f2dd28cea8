"""Between arrays and the `TensorProto`s of gRPC requests and replies."""

import math
from typing import Any

import numpy as np

from ...errors import InvalidInputError
from ...runtime.signature import numpy_dtype
from .messages import DATA_TYPES

_MOST_AXES = 32
_TYPES = {
    number: (numpy_dtype("object" if name == "string" else name), field)
    for name, (number, _, field) in DATA_TYPES.items()
}


def read_tensor(name: str, tensor: Any) -> np.ndarray:
    """TensorFlow would repeat the last value to fill a shape, so a few bytes could ask for any
    amount of memory. Here the data must fill it."""
    if (known := _TYPES.get(tensor.dtype)) is None:
        raise InvalidInputError(f"input {name!r} has the unsupported dtype {tensor.dtype}")
    dtype, field = known
    dims = tensor.tensor_shape.dim
    if len(dims) > _MOST_AXES:
        raise InvalidInputError(f"input {name!r} has more than {_MOST_AXES} axes")
    shape, content = [dim.size for dim in dims], tensor.tensor_content
    try:
        if content and not dtype.hasobject:
            array = np.frombuffer(content, dtype)
            array = array.view(np.uint8) != 0 if field == "bool_val" else array
        else:
            array = _listed(getattr(tensor, field), dtype, field)
        if array.size == math.prod(shape) and -1 not in shape:
            return array.reshape(shape)
    except ValueError:  # a part of a value, or a size that is negative or too large
        pass
    raise InvalidInputError(f"input {name!r} has the shape {shape}, which its data does not fit")


def _listed(values: Any, dtype: np.dtype, field: str) -> np.ndarray:
    if dtype.hasobject:
        return np.fromiter(values, object, len(values))
    if field == "half_val":  # their bits
        return np.array(values, np.int32).astype(np.uint16).view(dtype)
    # Narrow integers come as int32, and the model refuses one that does not fit its input.
    return np.array(values, np.int32 if field == "int_val" else dtype)


def write_tensor(array: np.ndarray, tensor: Any) -> None:
    """Lists the values in their type's field, where Serving's clients look for them."""
    tensor.dtype, _, field = DATA_TYPES["string" if array.dtype.hasobject else array.dtype.name]
    tensor.tensor_shape.SetInParent()
    for size in array.shape:
        tensor.tensor_shape.dim.add(size=size)
    values = array.view(np.uint16) if field == "half_val" else array
    getattr(tensor, field).extend(values.ravel().tolist())
