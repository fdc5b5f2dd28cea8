"""Reads the columns of Arrow and pandas, and masked arrays, without importing those libraries."""

import itertools
from typing import Any

import numpy as np

from ...errors import InvalidInputError

_ROWS = (list, tuple, np.ndarray)


def complete(name: str, value: Any) -> Any:
    """The value, refused if any of it is missing, since NumPy would put a number in its place.

    A column that Arrow holds comes back as one plain Arrow array.
    """
    if type(value) is np.ndarray:
        return value
    if isinstance(getattr(value, "dtype", None), np.dtype) and hasattr(value, "to_numpy"):
        return value.to_numpy()  # pandas is slow to say that it lacks an attribute
    dtype = getattr(value, "dtype", None)
    if hasattr(dtype, "pyarrow_dtype") or getattr(dtype, "storage", "") == "pyarrow":
        value = getattr(value, "array", value).__arrow_array__()
    if hasattr(value, "num_chunks"):
        value = value.chunk(0) if value.num_chunks == 1 else value.combine_chunks()
    if hasattr(value, "dictionary_decode"):
        value = value.dictionary_decode()
    if _has_missing(value):
        raise InvalidInputError(f"input {name!r} holds nulls or masked values; fill them first")
    return value


def _has_missing(value: Any) -> bool:
    if isinstance(value, list | tuple):
        kinds = set(map(type, value))
        if any(issubclass(kind, np.ma.MaskedArray) for kind in kinds):
            return any(map(np.ma.is_masked, value))
        is_nested = bool(kinds) and kinds <= {list, tuple}
        return is_nested and _has_missing(list(itertools.chain.from_iterable(value)))
    if (nulls := getattr(value, "null_count", None)) is not None:
        return bool(np.any(nulls()) if callable(nulls) else nulls)  # in Polars it is a method
    if hasattr(getattr(value, "dtype", None), "na_value"):  # else NaN is a number to pandas too
        return bool(value.isna().any())
    return isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value)


def is_arrow_list(value: Any) -> bool:
    return hasattr(value, "value_lengths")


def arrow_items(name: str, lists: Any) -> tuple[Any, np.ndarray]:
    """The items of an Arrow array of lists, end to end, and the length of each list."""
    if len(lists) and hasattr(lists, "offsets") and not hasattr(lists, "sizes"):
        offsets = lists.offsets.to_numpy()  # several times quicker than the general way
        items, lengths = lists.values[offsets[0] : offsets[-1]], offsets[1:] - offsets[:-1]
    else:
        items, lengths = lists.flatten(), lists.value_lengths().to_numpy()
    return complete(name, items), lengths.astype(np.int64, copy=False)


def holds_rows(column: Any) -> bool:
    """Whether each element of a `complete` column is a list or an array."""
    if is_arrow_list(column):
        return True
    if getattr(column, "ndim", None) != 1 or getattr(column.dtype, "char", "") != "O":
        return False
    return isinstance(next(iter(column), []), _ROWS)
