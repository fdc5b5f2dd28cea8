"""ParseExample and ParseSequenceExample, in all their versions."""

import itertools
from collections.abc import Collection, Sequence

import numpy as np

from ... import op
from ...ir.scalars import Dim
from ...op.example import STEPS
from ..context import Context
from ..library.arithmetic import Term, cast
from ..library.indexing import gather
from ..library.lists import zeros
from ..library.ragged import neighbours
from ..library.records import Feature, Records, Shape, feature_names
from ..library.shapes import column, iota, pack, vector
from ..library.text import as_bytes
from ..registry import converter
from ..string_values import moved
from ..values import Value


@converter("ParseExampleV2", ignores=["num_sparse"], ranks={0: 1}, strings=True)
def parse_example_v2(
    c: Context,
    records: Value,
    _names_for_errors: Value,
    sparse_keys: Value,
    dense_keys: Value,
    ragged_keys: Value,
    *defaults: Value,
    sparse_types: Sequence[str] = (),
    dense_shapes: Sequence[Shape] = (),
    ragged_value_types: Sequence[str] = (),
    ragged_split_types: Sequence[str] = (),
) -> list[Value]:
    sparse = _features(feature_names(sparse_keys), sparse_types)
    dense = _dense_features(feature_names(dense_keys), dense_shapes, defaults)
    ragged = _features(feature_names(ragged_keys), ragged_value_types)
    return _read(c, records, "example", sparse, dense, ragged, ragged_split_types)


def _features(names: Sequence[bytes], dtypes: Sequence[str]) -> list[Feature]:
    return [Feature(*pair) for pair in zip(names, dtypes, strict=True)]


def _dense_features(
    names: Sequence[bytes], shapes: Sequence[Shape], defaults: Sequence[Value]
) -> list[Feature]:
    triples = zip(names, shapes, defaults, strict=True)
    return [Feature(name, default.dtype, shape, default) for name, shape, default in triples]


def _by_part(groups: Sequence[Sequence[Value]]) -> list[Value]:
    """The first value of each group, then the second of each, and so on."""
    return [value for alike in zip(*groups, strict=True) for value in alike]


def _read(
    c: Context,
    records: Value,
    part: str,
    sparse: list[Feature],
    dense: list[Feature],
    ragged: Sequence[Feature] = (),
    split_types: Sequence[str] = (),
) -> list[Value]:
    if part == "context" and not (sparse or dense or ragged):
        return []
    parsed = Records(c, records, [*sparse, *dense, *ragged], part)
    return [
        *_by_part(list(map(parsed.sparse, sparse))),
        *map(parsed.dense, dense),
        *(parsed.sparse(feature)[1] for feature in ragged),
        *map(parsed.splits, ragged, split_types),
    ]


@converter("ParseExample", ranks={0: 1}, strings=True)
def parse_example(
    c: Context,
    records: Value,
    names: Value,
    *operands: Value,
    sparse_types: Sequence[str] = (),
    dense_shapes: Sequence[Shape] = (),
) -> list[Value]:
    first, end = len(sparse_types), len(sparse_types) + len(dense_shapes)
    dense = _dense_features(feature_names(*operands[first:end]), dense_shapes, operands[end:])
    return _read(
        c, records, "example", _features(feature_names(*operands[:first]), sparse_types), dense
    )


@converter("ParseSingleExample", ignores=["num_sparse"], ranks={0: 0}, strings=True)
def parse_single_example(
    c: Context,
    record: Value,
    *defaults: Value,
    sparse_keys: Sequence[str],
    dense_keys: Sequence[str],
    sparse_types: Sequence[str],
    dense_shapes: Sequence[Shape],
) -> list[Value]:
    dense = _dense_features(list(map(as_bytes, dense_keys)), dense_shapes, defaults)
    return _read(
        c, record, "example", _features(list(map(as_bytes, sparse_keys)), sparse_types), dense
    )


class _FeatureLists:
    """The feature lists of SequenceExamples. Each step of one is then read as a record."""

    def __init__(
        self, c: Context, records: Value, names: Sequence[bytes], required: Collection[bytes]
    ) -> None:
        self._c, absent = c, Value.of_array(np.zeros(0, "int64"))
        self._lists = {x: Feature(x, STEPS, (), absent if x in required else None) for x in names}
        self._records = Records(c, records, list(self._lists.values()), "lists")

    def _steps(self, feature: Feature) -> tuple[Value, Records, Dim]:
        indices, steps, longest = self._records.steps(self._lists[feature.name])
        return indices, Records(self._c, steps, [feature], "step"), longest

    def _splits(self, feature: Feature, dtype: str = "int64") -> Value:
        return self._records.splits(self._lists[feature.name], dtype)

    def sparse(self, feature: Feature) -> list[Value]:
        c, lead = self._c, self._records.lead
        places, steps, longest = self._steps(feature)
        indices, values, shape = steps.sparse(feature)
        outer = gather(c, places, column(c, indices, 0))
        columns = [
            *(column(c, outer, axis) for axis in range(1 - len(lead), 2)),
            column(c, indices, 1),
        ]
        return [pack(c, *columns, axis=1), values, vector([*lead, longest, c.sizes(shape)[1]])]

    def dense(self, feature: Feature) -> list[Value]:
        """The steps, padded with zeros, and the number of them in each record."""
        c, lead = self._c, self._records.lead
        _, steps, longest = self._steps(feature)
        starts, ends = (
            Term(c, c.reshape(x, [*lead, 1])) for x in neighbours(c, self._splits(feature))
        )
        places = starts + iota(c, longest)
        picked = places.where(places < ends, -1).value
        padded = moved(
            c, steps.dense(feature), lambda x: c.apply(op.pick, x, picked, c.scalar(0, x.dtype))
        )
        return [padded, c.reshape((ends - starts).value, lead)]

    def ragged(self, feature: Feature, split_type: str) -> list[Value]:
        steps = self._steps(feature)[1]
        return [
            steps.sparse(feature)[1],
            self._splits(feature, split_type),
            steps.splits(feature, split_type),
        ]


def _read_lists(
    c: Context,
    records: Value,
    sparse: list[Feature],
    dense: list[Feature],
    optional: Collection[bytes],
    ragged: Sequence[Feature] = (),
    split_types: Sequence[str] = (),
) -> list[Value]:
    if not (names := [feature.name for feature in (*sparse, *dense, *ragged)]):
        return []
    parsed = _FeatureLists(c, records, names, {feature.name for feature in dense} - set(optional))
    groups = (
        map(parsed.sparse, sparse),
        map(parsed.dense, dense),
        map(parsed.ragged, ragged, split_types),
    )
    return [value for group in groups for value in _by_part(list(group))]


def _dense_lists(
    c: Context, names: Sequence[bytes], dtypes: Sequence[str], shapes: Sequence[Shape]
) -> list[Feature]:
    return _dense_features(names, shapes, [zeros(c, [0], dtype) for dtype in dtypes])


_COUNTS = ["Ncontext_sparse", "Ncontext_dense", "Nfeature_list_sparse", "Nfeature_list_dense"]


@converter(
    "ParseSequenceExampleV2", ignores=set(_COUNTS) - {"Ncontext_dense"}, ranks={0: 1}, strings=True
)
def parse_sequence_example_v2(
    c: Context,
    records: Value,
    _names_for_errors: Value,
    *operands: Value,
    context_sparse_types: Sequence[str] = (),
    context_ragged_value_types: Sequence[str] = (),
    context_ragged_split_types: Sequence[str] = (),
    context_dense_shapes: Sequence[Shape] = (),
    feature_list_dense_types: Sequence[str] = (),
    feature_list_sparse_types: Sequence[str] = (),
    feature_list_ragged_value_types: Sequence[str] = (),
    feature_list_ragged_split_types: Sequence[str] = (),
    feature_list_dense_shapes: Sequence[Shape] = (),
) -> list[Value]:
    sparse, dense, ragged, sparse_lists, dense_lists, ragged_lists = map(
        feature_names, operands[:6]
    )
    may_miss = c.integers(cast(c, operands[6], DstT="int64"), "optional lists")
    context = _read(
        c,
        records,
        "context",
        _features(sparse, context_sparse_types),
        _dense_features(dense, context_dense_shapes, operands[7:]),
        _features(ragged, context_ragged_value_types),
        context_ragged_split_types,
    )
    return context + _read_lists(
        c,
        records,
        _features(sparse_lists, feature_list_sparse_types),
        _dense_lists(c, dense_lists, feature_list_dense_types, feature_list_dense_shapes),
        list(itertools.compress(dense_lists, may_miss)),
        _features(ragged_lists, feature_list_ragged_value_types),
        feature_list_ragged_split_types,
    )


@converter("ParseSequenceExample", ignores=_COUNTS, ranks={0: 1}, strings=True)
def parse_sequence_example(
    c: Context,
    records: Value,
    _names_for_errors: Value,
    *defaults: Value,
    feature_list_dense_missing_assumed_empty: Sequence[str],
    context_sparse_keys: Sequence[str],
    context_dense_keys: Sequence[str],
    feature_list_sparse_keys: Sequence[str],
    feature_list_dense_keys: Sequence[str],
    context_sparse_types: Sequence[str] = (),
    context_dense_shapes: Sequence[Shape] = (),
    feature_list_sparse_types: Sequence[str] = (),
    feature_list_dense_types: Sequence[str] = (),
    feature_list_dense_shapes: Sequence[Shape] = (),
) -> list[Value]:
    keys = (
        context_sparse_keys,
        context_dense_keys,
        feature_list_sparse_keys,
        feature_list_dense_keys,
    )
    sparse, dense, sparse_lists, dense_lists = (list(map(as_bytes, own)) for own in keys)
    context = (
        _features(sparse, context_sparse_types),
        _dense_features(dense, context_dense_shapes, defaults),
    )
    return _read(c, records, "context", *context) + _read_lists(
        c,
        records,
        _features(sparse_lists, feature_list_sparse_types),
        _dense_lists(c, dense_lists, feature_list_dense_types, feature_list_dense_shapes),
        list(map(as_bytes, feature_list_dense_missing_assumed_empty)),
    )


@converter("ParseSingleSequenceExample", ranks={0: 0}, strings=True)
def parse_single_sequence_example(
    c: Context,
    record: Value,
    optional: Value,
    *operands: Value,
    context_sparse_types: Sequence[str] = (),
    context_dense_shapes: Sequence[Shape] = (),
    feature_list_sparse_types: Sequence[str] = (),
    feature_list_dense_types: Sequence[str] = (),
    feature_list_dense_shapes: Sequence[Shape] = (),
) -> list[Value]:
    rest = iter(operands)
    counted = (
        context_sparse_types,
        context_dense_shapes,
        feature_list_sparse_types,
        feature_list_dense_types,
    )
    sparse, dense, sparse_lists, dense_lists = [
        feature_names(*itertools.islice(rest, len(own))) for own in counted
    ]
    context = (
        _features(sparse, context_sparse_types),
        _dense_features(dense, context_dense_shapes, list(rest)[:-1]),
    )
    results = _read(c, record, "context", *context) + _read_lists(
        c,
        record,
        _features(sparse_lists, feature_list_sparse_types),
        _dense_lists(c, dense_lists, feature_list_dense_types, feature_list_dense_shapes),
        feature_names(optional),
    )
    return results[: len(results) - len(dense_lists)]  # it gives no lengths
