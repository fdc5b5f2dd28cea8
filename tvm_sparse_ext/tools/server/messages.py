"""The protocol buffers of TensorFlow Serving's interface, with only the fields that we use.

Its own Python package needs TensorFlow. These live in a pool apart, so both can be in a process.
"""

from typing import Any

from google.protobuf import any_pb2, descriptor_pb2, descriptor_pool, message_factory, wrappers_pb2

#: TensorFlow's number and name for each of our types, and the field that lists such values.
DATA_TYPES = {
    "float32": (1, "DT_FLOAT", "float_val"),
    "float64": (2, "DT_DOUBLE", "double_val"),
    "int32": (3, "DT_INT32", "int_val"),
    "uint8": (4, "DT_UINT8", "int_val"),
    "int16": (5, "DT_INT16", "int_val"),
    "int8": (6, "DT_INT8", "int_val"),
    "string": (7, "DT_STRING", "string_val"),
    "int64": (9, "DT_INT64", "int64_val"),
    "bool": (10, "DT_BOOL", "bool_val"),
    "bfloat16": (14, "DT_BFLOAT16", "half_val"),
    "uint16": (17, "DT_UINT16", "int_val"),
    "float16": (19, "DT_HALF", "half_val"),
    "uint32": (22, "DT_UINT32", "uint32_val"),
    "uint64": (23, "DT_UINT64", "uint64_val"),
}

_ENUMS = {
    "DataType": {"DT_INVALID": 0} | {name: number for number, name, _ in DATA_TYPES.values()},
    "State": {"UNKNOWN": 0, "LOADING": 20, "AVAILABLE": 30, "END": 50},
    "Code": {"OK": 0, "INVALID_ARGUMENT": 3},
}

# Each field is its number, its type and its name. `*` marks a list, and `{}` a map from strings.
_TENSOR_FIELDS = [
    *("1 DataType dtype", "4 bytes tensor_content", "5 *float float_val", "6 *double double_val"),
    *("7 *int32 int_val", "8 *bytes string_val", "10 *int64 int64_val", "11 *bool bool_val"),
    *("13 *int32 half_val", "16 *uint32 uint32_val", "17 *uint64 uint64_val"),
]
_MESSAGES = {
    "Dim": ["1 int64 size", "2 string name"],
    "TensorShapeProto": ["2 *Dim dim", "3 bool unknown_rank"],
    "TensorProto": ["2 TensorShapeProto tensor_shape", *_TENSOR_FIELDS],
    # These two read a map of tensors several times quicker: as a list, with shapes left as bytes.
    "InputTensor": ["2 bytes tensor_shape", *_TENSOR_FIELDS],
    "Input": ["1 string key", "2 InputTensor value"],
    "TensorInfo": ["1 string name", "2 DataType dtype", "3 TensorShapeProto tensor_shape"],
    "SignatureDef": ["1 {}TensorInfo inputs", "2 {}TensorInfo outputs", "3 string method_name"],
    "SignatureDefMap": ["1 {}SignatureDef signature_def"],
    "ModelSpec": [
        *("1 string name", "2 google.protobuf.Int64Value version"),
        *("3 string signature_name", "4 string version_label"),
    ],
    "PredictRequest": [
        "1 ModelSpec model_spec",
        "2 *Input inputs",
        "3 *string output_filter",
    ],
    "PredictResponse": ["1 {}TensorProto outputs", "2 ModelSpec model_spec"],
    "GetModelMetadataRequest": ["1 ModelSpec model_spec", "2 *string metadata_field"],
    "GetModelMetadataResponse": ["1 ModelSpec model_spec", "2 {}google.protobuf.Any metadata"],
    "GetModelStatusRequest": ["1 ModelSpec model_spec"],
    "StatusProto": ["1 Code error_code", "2 string error_message"],
    "ModelVersionStatus": ["1 int64 version", "2 State state", "3 StatusProto status"],
    "GetModelStatusResponse": ["1 *ModelVersionStatus model_version_status"],
}

PACKAGE = "tensorflow.serving"
_Field = descriptor_pb2.FieldDescriptorProto


def _add_field(message: Any, declaration: str) -> None:
    number, kind, name = declaration.split()
    field = message.field.add(name=name, number=int(number), label=_Field.LABEL_OPTIONAL)
    if kind.startswith(("*", "{}")):
        field.label = _Field.LABEL_REPEATED
    if kind.startswith("{}"):
        entry = message.nested_type.add(name=f"{name.title().replace('_', '')}Entry")
        entry.options.map_entry = True
        _add_field(entry, "1 string key")
        _add_field(entry, f"2 {kind[2:]} value")
        kind = entry.name
    kind = kind.removeprefix("*")
    if kind.islower():
        field.type = _Field.Type.Value(f"TYPE_{kind.upper()}")
    else:
        field.type, field.type_name = (
            _Field.TYPE_ENUM if kind in _ENUMS else _Field.TYPE_MESSAGE,
            kind,
        )


def _classes() -> dict[str, Any]:
    pool = descriptor_pool.DescriptorPool()
    file = descriptor_pb2.FileDescriptorProto(
        name="serving.proto", package=PACKAGE, syntax="proto3"
    )
    for module in (any_pb2, wrappers_pb2):
        pool.AddSerializedFile(module.DESCRIPTOR.serialized_pb)
        file.dependency.append(module.DESCRIPTOR.name)
    for name, values in _ENUMS.items():
        file.enum_type.add(name=name, value=[{"name": k, "number": v} for k, v in values.items()])
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for declaration in fields:
            _add_field(message, declaration)
    types = pool.AddSerializedFile(file.SerializeToString()).message_types_by_name
    return {name: message_factory.GetMessageClass(types[name]) for name in _MESSAGES}


CLASSES = _classes()
