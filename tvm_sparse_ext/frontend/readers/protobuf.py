"""TensorFlow's protocol buffers as plain Python values."""

import functools
import importlib
import math
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from ...errors import Error, InvalidModelError
from .files import read_model_file


def tensorflow(module: str = "") -> ModuleType:
    """Imports TensorFlow, or one of its modules, on first use."""
    try:
        return importlib.import_module(f"tensorflow.{module}".rstrip("."))
    except ImportError as error:
        raise Error(
            f"reading this model needs TensorFlow ({error}); install tvm-sparse-ext[tensorflow]"
        ) from None


def parse_file(path: Path, message: Any) -> Any:
    """Fills `message` from a binary file, or from a text one named `.pbtxt`."""
    from google.protobuf import message as binary_format
    from google.protobuf import text_format

    data, kind = read_model_file(path), message.DESCRIPTOR.name
    try:
        if path.suffix.lower() == ".pbtxt":
            text_format.Parse(data.decode("utf-8-sig"), message)
        else:
            message.ParseFromString(data)
    except (
        binary_format.DecodeError,
        text_format.ParseError,
        UnicodeError,
        RecursionError,
    ) as error:
        reason = repr(str(error)[:200])
        raise InvalidModelError(f"{path} is cut off or is not a {kind}: {reason}") from None
    return message


@functools.cache
def op_definition(op: str) -> Any:
    """The OpDef, or None for an operator that TensorFlow does not know."""
    return tensorflow("python.framework.op_def_registry").get(op)


def dtype_name(code: int) -> str:
    try:
        # A quantised type is its integers.
        return tensorflow().as_dtype(code).base_dtype.name.removeprefix("q")
    except TypeError:
        raise InvalidModelError(f"the model uses an unknown dtype, number {code}") from None


def shape_list(shape: Any) -> list[int | None] | None:
    if shape.unknown_rank:
        return None
    return [None if dim.size < 0 else dim.size for dim in shape.dim]


def _listed_values(tensor: Any) -> int:
    return sum(len(items) for key, items in tensor.ListFields() if key.name.endswith("_val"))


def padded_elements(tensor: Any) -> int:
    """The number of elements that a constant of several values fills by repeating its last."""
    listed = _listed_values(tensor)
    return math.prod(dim.size for dim in tensor.tensor_shape.dim) - listed if listed > 1 else 0


def _as_array(tensor: Any) -> np.ndarray:
    array = tensorflow().make_ndarray(tensor)
    return array.view(array.dtype[0]) if array.dtype.names else array  # if it is quantised


def tensor_array(tensor: Any) -> np.ndarray:
    """A constant as an array. One that lists one value or none is a view of that value."""
    if tensor.tensor_content or _listed_values(tensor) > 1:
        return _as_array(tensor)
    scalar = type(tensor)()
    scalar.CopyFrom(tensor)
    scalar.ClearField("tensor_shape")
    return np.broadcast_to(_as_array(scalar), [dim.size for dim in tensor.tensor_shape.dim])


def _attribute(value: Any) -> Any:
    def convert(kind: str, item: Any) -> Any:
        if kind == "tensor":
            return functools.partial(tensor_array, item)
        if kind == "s":
            return item.decode(errors="surrogateescape")
        if kind == "type":
            return dtype_name(item)
        return shape_list(item) if kind == "shape" else item

    kind = value.WhichOneof("value")
    if kind == "list":
        return [convert(key.name, x) for key, items in value.list.ListFields() for x in items]
    return kind and convert(kind, getattr(value, kind))


def attributes(node_def: Any) -> dict[str, Any]:
    """A node's attributes, with the defaults that an exporter may have stripped."""
    definition = op_definition(node_def.op)
    declared = definition.attr if definition else []
    values = {a.name: a.default_value for a in declared if a.HasField("default_value")}
    values.update(node_def.attr)
    wanted = (key for key in values if not key.startswith("_") or key == "_output_shapes")
    return {key: _attribute(values[key]) for key in wanted}


def output_arguments(node_def: Any) -> list[tuple[str, str]]:
    """For each output of a node, the name of its argument in the OpDef and its dtype."""
    definition, attrs = op_definition(node_def.op), attributes(node_def)
    outputs = []
    for argument in definition.output_arg if definition else []:
        if argument.type_list_attr:
            dtypes = attrs.get(argument.type_list_attr, [])
        else:
            dtype = dtype_name(argument.type) if argument.type else attrs.get(argument.type_attr)
            dtypes = [dtype] * min(attrs.get(argument.number_attr, 1), 2**16)
        outputs += [(argument.name, dtype) for dtype in dtypes]
    return outputs


def stated_attributes(node_def: Any) -> frozenset[str]:
    """The attributes that say more than the operands' types and number, and than the defaults."""
    definition = op_definition(node_def.op)
    if definition is None:
        return frozenset()
    implied = {
        name
        for argument in definition.input_arg
        for name in (argument.type_attr, argument.type_list_attr, argument.number_attr)
    }
    defaults = {a.name: a.default_value for a in definition.attr if a.HasField("default_value")}
    return frozenset(
        key
        for key, value in node_def.attr.items()
        if not key.startswith("_") and key not in implied and value != defaults.get(key)
    )


def parameter_name(attrs: Any, default: str) -> str:
    """The name that a function's parameter had in Python."""
    return attrs["_user_specified_name"].s.decode() if "_user_specified_name" in attrs else default


def in_case(case: str, texts: list[str]) -> list[str]:
    """The texts in `lower` or `upper` case by TensorFlow's version of Unicode, not Python's."""
    with tensorflow("python.eager.context").eager_mode():
        return [
            text.decode() for text in getattr(tensorflow().strings, case)(texts, "utf-8").numpy()
        ]
