"""Reads the features of serialized examples."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ... import op
from ...errors import UnsupportedOpError
from ...ir.scalars import Dim, static
from ...ir.values import read_sizes
from ...op.example import STEPS, feature_rule
from ...op.operands import expect
from ..context import Context
from ..string_values import as_spans, from_spans, together
from ..values import Value
from .arithmetic import cast, compute
from .shapes import window
from .tables import indexed

Shape = Sequence[int | None]


class Feature(NamedTuple):
    name: bytes
    dtype: str
    #: The shape of a dense feature. Its first size may be open.
    shape: Shape | None = None
    default: Value | None = None

    @property
    def is_padded(self) -> bool:
        return self.shape is not None and len(self.shape) > 0 and self.shape[0] is None

    @property
    def length(self) -> int:
        return math.prod(size for size in self.shape or () if size is not None)

    def rule(self) -> list[int]:
        if self.default is None:
            return feature_rule(self.dtype, None, False)
        if self.is_padded:
            return feature_rule(self.dtype, -self.length, False)
        return feature_rule(self.dtype, self.length, static(self.default.size) == 0)

    def demand(self) -> str:
        """What an error says of a record that breaks this feature's rule."""
        amount = "" if self.shape is None else f"{self.length} "
        if self.is_padded:
            amount = f"a multiple of {amount}"
        name = self.name.decode(errors="backslashreplace")
        if self.dtype == STEPS:
            return f"does not have the feature list {name!r}"
        return f"does not have {amount}{self.dtype} values for the feature {name!r}"


def feature_names(*keys: Value) -> list[bytes]:
    if not all(key.is_constant for key in keys):
        raise UnsupportedOpError("with feature names known only at run time")
    return [name for key in keys for name in np.asarray(key.elements).flat]


class Records:
    """Checks the records for some features, which may then be read. `part` is as for the kernel."""

    def __init__(
        self, c: Context, records: Value, features: list[Feature], part: str = "example"
    ) -> None:
        expect(
            records.dtype == "string" and records.rank <= 1,
            "the records must be a vector of strings",
        )
        expect(0 < len({f.name for f in features}) == len(features), "the features must differ")
        self.c, self.lead = c, list(records.shape)
        self.data, spans = as_spans(c, records)
        order, table = indexed(np.array([f.name for f in features], object))
        stored = [features[i] for i in order]
        self.places = {feature.name: place for place, feature in enumerate(stored)}
        rules = Value.of_array(np.array([f.rule() for f in stored], "int64"))
        spans, demands = c.reshape(spans, [records.size]), [f.demand() for f in stored]
        self.spans, self.starts, sizes = c.apply(
            op.locate_features, self.data, spans, table, rules, demands, part=part, node=c.node
        )
        c.tokens.append(c.tensor(sizes))
        self.sizes, _ = read_sizes(c.bb, c.tensor(sizes), "values")
        c.note_sizes(self.sizes)

    def _find(self, feature: Feature) -> tuple[Value, Dim, Dim]:
        """A feature's place, the number of its values, and its longest list."""
        place = self.places[feature.name]
        return self.c.scalar(place, "int64"), self.sizes[2 * place], self.sizes[2 * place + 1]

    def sparse(self, feature: Feature) -> list[Value]:
        c, (place, count, longest) = self.c, self._find(feature)
        indices, values = c.apply(
            op.sparse_feature, self.data, self.spans, self.starts, place, count, feature.dtype
        )
        return [
            indices if self.lead else window(c, indices, [0, 1], [count, 1]),
            from_spans(c, self.data, values) if feature.dtype == "string" else values,
            Value.of_elements([*self.lead, longest], "int64"),
        ]

    def steps(self, feature: Feature) -> tuple[Value, Value, Dim]:
        """The steps of a feature list: the record and the number of each, the steps themselves,
        and the most that a record has."""
        place, count, longest = self._find(feature)
        indices, spans = self.c.apply(
            op.sparse_feature, self.data, self.spans, self.starts, place, count, STEPS
        )
        return indices, from_spans(self.c, self.data, spans), longest

    def splits(self, feature: Feature, dtype: str) -> Value:
        c, batch = self.c, self.spans.shape[1]
        first = self.places[feature.name] * batch
        own, base = (window(c, self.starts, [first], [c.name_size(n)]) for n in (batch + 1, 1))
        return cast(c, compute(c, "Sub", own, base), DstT=dtype)

    def dense(self, feature: Feature) -> Value:
        c, (place, _, longest) = self.c, self._find(feature)
        data, default = self.data, feature.default
        assert default is not None and feature.shape is not None
        if feature.dtype == "string":  # with the records first, their spans stay as they are
            data, (_, default) = together(c, [from_spans(c, data, self.spans), default])
        width: Dim = feature.length
        shape: list[Dim] = list(feature.shape)
        allowed = [1] if feature.is_padded else [0, width]
        expect(static(default.size) in allowed, "a default must have the shape of its feature")
        if default.size:
            default = c.reshape(default, [default.size])
        else:
            default = c.reshape(c.scalar(0, default.dtype), [1])
        if feature.is_padded:
            width, shape[0] = longest, c.name_size(longest // max(feature.length, 1))
        rows = c.apply(
            op.dense_feature, self.data, self.spans, place, default, width, feature.dtype
        )
        if feature.is_padded and feature.length > 1:
            rows = c.relabel(rows, [rows.shape[0], shape[0] * feature.length])
        values = c.reshape(rows, [*self.lead, *shape])
        return from_spans(c, data, values) if feature.dtype == "string" else values
