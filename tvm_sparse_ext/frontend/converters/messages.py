"""DecodeProtoV2, which reads fields of any protocol buffer."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ... import op
from ...errors import UnsupportedOpError
from ...ir.scalars import as_expr
from ...op.operands import expect
from ..context import Context
from ..library.arithmetic import Term, cast, with_number
from ..library.reductions import reduce
from ..library.shapes import bitcast, iota, window
from ..library.text import Strings, as_bytes
from ..registry import converter
from ..string_values import from_spans, together
from ..values import Value

_VARINT, _FIXED_64, _WITH_LENGTH, _FIXED_32 = 0, 1, 2, 5
#: By the number of each type of field in descriptor.proto: its wire type, and the dtype it holds.
_TYPES = {
    1: (_FIXED_64, "float64"),
    2: (_FIXED_32, "float32"),
    3: (_VARINT, "int64"),
    4: (_VARINT, "uint64"),
    5: (_VARINT, "int32"),
    6: (_FIXED_64, "uint64"),
    7: (_FIXED_32, "uint32"),
    8: (_VARINT, "bool"),
    9: (_WITH_LENGTH, "string"),
    11: (_WITH_LENGTH, "string"),
    12: (_WITH_LENGTH, "string"),
    13: (_VARINT, "uint32"),
    14: (_VARINT, "int32"),
    15: (_FIXED_32, "int32"),
    16: (_FIXED_64, "int64"),
    17: (_VARINT, "int32"),
    18: (_VARINT, "int64"),
}
_ZIGZAG = (17, 18)


def described_fields(source: str, message_type: str, names: Sequence[str]) -> list[Any]:
    # TensorFlow brings this package, and no model has the operator without having needed that.
    from google.protobuf import descriptor_pb2, descriptor_pool

    pool = descriptor_pool.Default()
    if source.startswith("bytes://"):
        pool = descriptor_pool.DescriptorPool()
        for file in descriptor_pb2.FileDescriptorSet.FromString(as_bytes(source)[8:]).file:
            pool.Add(file)
    elif source != "local://":
        raise UnsupportedOpError("with descriptors in a file; give them as bytes://")
    own = pool.FindMessageTypeByName(message_type).fields_by_name
    return [own[name] if name in own else pool.FindExtensionByName(name) for name in names]


def _code(described: Any) -> list[int]:
    """A field as the kernels take it: its number, its wire type, and whether it is repeated."""
    if described.type not in _TYPES:
        raise UnsupportedOpError("of a group")
    is_repeated = isinstance(described.default_value, list)
    return [described.number, _TYPES[described.type][0], int(is_repeated)]


def _numbers(c: Context, bits: Value, described: Any) -> Value:
    dtype = _TYPES[described.type][1]
    if dtype == "bool":
        return cast(c, bits, DstT="bool")
    unsigned = Term(c, cast(c, bits, DstT=f"uint{dtype[-2:]}"))
    if described.type in _ZIGZAG:
        signs = unsigned.apply("BitwiseAnd", 1) * np.iinfo(unsigned.value.dtype).max
        unsigned = unsigned.apply("RightShift", 1).apply("BitwiseXor", signs)
    return bitcast(c, unsigned.value, dtype)


def _values(c: Context, strings: Strings, described: Any, counts: Value, dtype: str) -> Value:
    """A row for each message, as long as the longest and padded with the field's default."""
    code, width, default = _code(described), 1, described.default_value
    _, wire_type, is_repeated = code
    if is_repeated:
        width = c.name_size(c.size(with_number(c, "Maximum", reduce(c, counts, "max", [0, 1]), 1)))
        default = None
    bits = strings.apply(op.text.read_field, c.new_shape([counts.shape[0], width])[1], field=code)
    is_given, shape = Term(c, iota(c, width)) < counts, [*strings.shape, width]
    expect((dtype == "string") == (wire_type == _WITH_LENGTH), f"{described.name} is not {dtype}")
    if dtype != "string":
        numbers = Term(c, _numbers(c, bits, described))
        if default:
            numbers = numbers.where(is_given, default)
        return c.reshape(numbers.cast(dtype).value, shape)
    data = strings.data
    if default:
        text = np.array(default.encode() if isinstance(default, str) else default, object)
        data, (bits, default) = together(c, [from_spans(c, data, bits), Value.of_array(text)])
        bits = Term(c, bits).where(is_given, default).value
    return from_spans(c, data, c.reshape(bits, shape))


@converter("DecodeProtoV2", strings=True)
def decode_proto(
    c: Context,
    messages: Value,
    *,
    message_type: str,
    field_names: Sequence[str],
    output_types: Sequence[str],
    descriptor_source: str = "local://",
) -> list[Value]:
    strings = Strings(c, messages)
    described = described_fields(descriptor_source, message_type, field_names)
    c.require(as_expr(messages.size) > 0, ["there must be a message"])
    counts = strings.apply(op.text.count_fields, fields=list(map(_code, described)), node=c.node)
    c.tokens.append(c.tensor(counts))
    values = [
        _values(c, strings, own, window(c, counts, [0, place], [counts.shape[0], 1]), dtype)
        for place, (own, dtype) in enumerate(zip(described, output_types, strict=True))
    ]
    return [cast(c, c.reshape(counts, [*messages.shape, len(described)]), DstT="int32"), *values]
