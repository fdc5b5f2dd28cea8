"""Splits a sparse or ragged input that is given whole into the model's flat inputs."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ...errors import InvalidInputError
from ..signature import Composite, TensorSpec
from .columns import arrow_items, complete, is_arrow_list

_SPARSE_FIELDS = ("indices", "values", "dense_shape")


def is_ragged_tensor(value: Any) -> bool:
    return hasattr(value, "nested_row_splits")


def split(composite: Composite, value: Any, specs: Mapping[str, TensorSpec]) -> Sequence[Any]:
    """The parts, in their order. A tuple always is those: were it also read as rows, only the
    numbers in it could say which was meant."""
    if isinstance(value, tuple):
        return _counted(composite, value)
    if composite.kind == "ragged":
        if is_ragged_tensor(value):
            return _counted(composite, [value.flat_values, *value.nested_row_splits])
        values, lengths = _unnest(composite, value, len(composite.parts) - 1)
        return [values, *(np.concatenate([[0], np.cumsum(level)]) for level in lengths)]
    if hasattr(value, "tocoo"):
        return _from_scipy(composite, value, specs.get(composite.parts[1]))
    if isinstance(value, Mapping) and value.keys() == set(_SPARSE_FIELDS):
        return [value[field] for field in _SPARSE_FIELDS]
    if all(hasattr(value, field) for field in _SPARSE_FIELDS):
        return [getattr(value, field) for field in _SPARSE_FIELDS]
    indices = specs.get(composite.parts[0])
    return _from_rows(composite, value, (indices and indices.shape[1]) or 2)


def _counted(composite: Composite, parts: Sequence[Any]) -> Sequence[Any]:
    if len(parts) != len(composite.parts):
        raise InvalidInputError(
            f"input {composite.name!r} has {len(composite.parts)} parts, not {len(parts)}. "
            "A tuple holds the parts; rows go in a list"
        )
    return parts


def _from_scipy(composite: Composite, matrix: Any, values: TensorSpec | None) -> Sequence[Any]:
    entries = matrix.tocoo(copy=True)
    stored = entries.nnz
    entries.sum_duplicates()  # also sorts
    # To SciPy such entries are terms of a sum, which is right for weights and wrong for ids.
    if entries.nnz < stored and values is not None and "float" not in values.dtype:
        raise InvalidInputError(
            f"input {composite.name!r} has several integers in one cell; give each a cell of its "
            "own, or call sum_duplicates() if they are to be added"
        )
    coordinates = entries.coords if hasattr(entries, "coords") else (entries.row, entries.col)
    return np.stack(coordinates, axis=1), entries.data, entries.shape


def _unnest(composite: Composite, rows: Any, depth: int) -> tuple[Any, list[np.ndarray]]:
    """The innermost items of nested lists, and the lengths of the lists at each level."""
    lengths = []
    if not isinstance(rows, list):  # whose items are checked later, in one pass
        rows = complete(composite.name, rows)
    try:
        for _ in range(depth):
            rows, level = arrow_items(composite.name, rows) if is_arrow_list(rows) else _items(rows)
            lengths.append(level)
    except TypeError:
        raise InvalidInputError(
            f"input {composite.name!r} is {composite.kind}: give it whole, as lists nested "
            f"{depth + 1} deep or a {composite.kind} tensor, or give {', '.join(composite.parts)}"
        ) from None
    return rows, lengths


def _items(rows: Any) -> tuple[Any, np.ndarray]:
    rows = list(rows)  # a generator can be read only once
    kinds = set(map(type, rows))
    if any(issubclass(kind, str | bytes | bytearray | Mapping) for kind in kinds):
        raise TypeError
    lengths = np.fromiter(map(len, rows), np.int64, len(rows))
    # Joining arrays of several types could round integers.
    if kinds == {np.ndarray} and len({(row.dtype, row.shape[1:]) for row in rows}) == 1:
        return np.concatenate(rows), lengths
    return list(itertools.chain.from_iterable(rows)), lengths


def _from_rows(composite: Composite, rows: Any, rank: int) -> Sequence[Any]:
    """Each list's items go to its first columns."""
    if rank == 1:
        rows = [rows]  # as the one row of a matrix, which then loses that axis
    values, lengths = _unnest(composite, rows, max(rank - 1, 1))
    columns = [np.arange(len(lengths[0]))]
    for counts in lengths:
        starts = (counts.cumsum() - counts).repeat(counts)
        columns = [*(c.repeat(counts) for c in columns), np.arange(len(starts)) - starts]
    shape = [len(lengths[0]), *(counts.max(initial=0) for counts in lengths)]
    return np.stack(columns[-rank:], axis=1), values, np.array(shape[-rank:], np.int64)
