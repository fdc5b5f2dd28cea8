"""TensorFlow's operators in a TFLite file: Flex ones, and custom ones that have their names."""

from typing import Any

from flatbuffers import flexbuffers

from ...errors import InvalidModelError
from ..graph import Node, Tensor
from .protobuf import attributes, op_definition, stated_attributes, tensorflow
from .tflite_tensors import DTYPES, Tensors, items


def custom_node(
    name: str, code: str, operator: Any, inputs: list[Tensor], tensors: Tensors
) -> Node:
    encoded = operator.CustomOptionsAsNumpy().tobytes() if operator.CustomOptionsLength() else b""
    definition = tensorflow().compat.v1.NodeDef(op=code)
    if code.startswith("Flex"):
        stored = flexbuffers.GetRoot(encoded).AsVector[1]
        try:
            definition.ParseFromString(bytes(stored.AsStringBytes))
        except Exception as error:
            raise InvalidModelError(f"the options of {code!r} are damaged") from error
    elif encoded and op_definition(code) is not None:
        _set_attributes(definition, flexbuffers.Loads(encoded))
    attrs = attributes(definition)
    if code in ("ParseExample", "ParseExampleV2"):
        attrs |= _example_types(attrs, items(operator, "Outputs"), len(inputs), tensors)
    return Node(name, definition.op, inputs, attrs, stated=stated_attributes(definition))


def _set_attributes(definition: Any, options: Any) -> None:
    """Sets the attributes of an operator without the prefix `Flex`. Its options are a map from
    their names to plain values."""
    make = tensorflow("python.framework.op_def_library").value_to_attr_value
    for declared in op_definition(definition.op).attr:
        if isinstance(options, dict) and declared.name in options:
            value = options[declared.name]
            value = DTYPES[value] if declared.type == "type" else value
            definition.attr[declared.name].CopyFrom(make(value, declared.type, declared.name))


def _example_types(
    attrs: dict[str, Any], outputs: list[int], inputs: int, tensors: Tensors
) -> dict[str, Any]:
    """The lists of types and shapes of a ParseExample, from its outputs. The options cannot hold
    such lists."""
    sparse = attrs.get("num_sparse", attrs.get("Nsparse", 0))
    dense = attrs.get("Ndense", inputs - 5)
    dtypes, first = list(map(tensors.dtype, outputs)), 3 * sparse + dense
    middle = (first + len(outputs)) // 2
    return {
        "sparse_types": dtypes[sparse : 2 * sparse],
        "dense_shapes": [(tensors.shape(index) or [])[1:] for index in outputs[3 * sparse : first]],
        "ragged_value_types": dtypes[first:middle],
        "ragged_split_types": dtypes[middle:],
    }
