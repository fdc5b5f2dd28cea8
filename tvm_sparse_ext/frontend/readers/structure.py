"""Which flat inputs belong together, from the structure that TensorFlow saved."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, Literal

from ...runtime.signature import Composite

Kind = Literal["sparse", "ragged"]
_KINDS: dict[str, Kind] = {"SPARSE_TENSOR_SPEC": "sparse", "RAGGED_TENSOR_SPEC": "ragged"}


def kind_of(type_spec: Any) -> Kind | None:
    return _KINDS.get(type_spec.TypeSpecClass.Name(type_spec.type_spec_class))


def composites(structure: Any, keys: Sequence[str], names: Sequence[str]) -> list[Composite]:
    """The sparse and ragged arguments in a function's StructuredValue. For each flat argument,
    `keys` has the model's input and `names` the function's parameter."""
    found, position = [], 0
    for label, kind, count in _leaves(structure, None):
        parts = tuple(keys[position : position + count])
        if kind and len(parts) == count:
            found.append(Composite(label or names[position], kind, parts))
        position += count
    uses = Counter(composite.name for composite in found)
    return [c if uses[c.name] == 1 else Composite(c.parts[0], c.kind, c.parts) for c in found]


def _leaves(value: Any, label: str | None) -> Iterator[tuple[str | None, Kind | None, int]]:
    """The tensor arguments, each as the key that it sits under, its kind and its flat count."""
    field = value.WhichOneof("kind")
    member = field and getattr(value, field)
    if field in ("tensor_spec_value", "bounded_tensor_spec_value"):
        yield label, None, 1
    elif field == "type_spec_value":
        kind = kind_of(member)
        yield label, kind, member.num_flat_components or _flat_count(member, kind)
    elif field in ("list_value", "tuple_value"):
        for item in member.values:
            yield from _leaves(item, label)
    elif field == "dict_value":
        for key in sorted(member.fields):
            yield from _leaves(member.fields[key], key)
    elif field == "named_tuple_value":
        for pair in member.values:
            yield from _leaves(pair.value, pair.key)


def _flat_count(type_spec: Any, kind: Kind | None) -> int:
    """The number of flat tensors of an argument, for exporters that did not record it."""
    if kind == "ragged":
        return 1 + type_spec.type_state.tuple_value.values[2].int64_value
    return 3 if kind == "sparse" else 1
