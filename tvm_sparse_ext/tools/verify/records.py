"""Reads from a graph which features its records must have."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ...frontend.converters.messages import described_fields
from ...frontend.graph import Node, Tensor, origin

_STRING_TYPES = (9, 11, 12)  # in descriptor.proto


class Feature(NamedTuple):
    name: str
    dtype: str
    #: None if it may have any number of values.
    shape: Sequence[int | None] | None
    #: Where the parser gives its values.
    values: Tensor
    is_list: bool = False


def _names(*tensors: Tensor) -> list[str]:
    nodes = (origin(tensor).node for tensor in tensors)
    return [x.decode() for node in nodes if node.op == "Const" for x in node.attrs["value"]().flat]


def _group(
    parser: Node, prefix: str, keys: Sequence[Sequence[str]], ports: Iterator[int]
) -> list[Feature]:
    """The sparse, dense and ragged features of a context or of feature lists. Their results are
    the sparse ones' indices, values and shapes, then the dense values, then the ragged."""
    attrs, (sparse, dense, ragged) = parser.attrs, keys
    is_list, features = prefix == "feature_list_", []
    dense_types = attrs.get(f"T{prefix}dense") or attrs.get(f"{prefix}dense_types", ())

    def add(names: Sequence[str], dtypes: Sequence[str], shapes: Any = None) -> None:
        for name, dtype, shape in zip(names, dtypes, shapes or [None] * len(names), strict=False):
            features.append(Feature(name, dtype, shape, parser[next(ports)], is_list))

    def skip(count: int) -> None:
        for _ in range(count):
            next(ports)

    skip(len(sparse))
    add(sparse, attrs.get(f"{prefix}sparse_types", ()))
    skip(len(sparse))
    add(dense, dense_types, attrs.get(f"{prefix}dense_shapes"))
    skip(len(dense) if is_list else 0)  # their lengths
    add(ragged, attrs.get(f"{prefix}ragged_value_types", ()))
    skip(len(ragged))
    return features


def features_of(parser: Node) -> list[Feature] | None:
    """None unless the node parses examples."""
    operands, attrs, ports = parser.inputs, parser.attrs, iter(range(1 << 30))
    if parser.op == "ParseExampleV2":
        return _group(parser, "", [_names(x) for x in operands[2:5]], ports)
    if parser.op == "ParseExample":
        count = attrs["Nsparse"]
        names = _names(*operands[2 : 2 + count + attrs["Ndense"]])
        return _group(parser, "", [names[:count], names[count:], []], ports)
    if parser.op == "ParseSingleExample":
        return _group(parser, "", [attrs["sparse_keys"], attrs["dense_keys"], []], ports)
    if parser.op == "ParseSequenceExampleV2":
        keys = [_names(x) for x in operands[2:8]]
        context = _group(parser, "context_", keys[:3], ports)
        return context + _group(parser, "feature_list_", keys[3:], ports)
    return None


def _is_repeated(field: Any) -> bool:
    """Protobuf 7 has only the one attribute, and 4 only the other."""
    return field.is_repeated if hasattr(field, "is_repeated") else field.label == 3


def message_fields(decoder: Node) -> list[tuple[int, Tensor, bool]]:
    """For each field of strings or messages that a `DecodeProtoV2` reads: its number, its values,
    and whether it is repeated."""
    source, kind, names = (
        decoder.attrs[x] for x in ("descriptor_source", "message_type", "field_names")
    )
    return [
        (field.number, decoder[port], _is_repeated(field))
        for port, field in enumerate(described_fields(source, kind, names), 1)
        if field.type in _STRING_TYPES
    ]
