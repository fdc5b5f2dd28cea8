"""Hash tables whose contents are known during import."""

import numpy as np

from ...op.strings import build_index, constant_keys
from ..string_values import constant_spans
from ..values import Value


def indexed(keys: np.ndarray) -> tuple[np.ndarray, list[Value]]:
    """The order that a table keeps these distinct keys in, and that table, for `find_keys`."""
    if keys.dtype != object:
        order, starts = build_index(keys.astype("int64"))
        return order, [Value.of_array(starts), Value.of_array(keys[order].astype("int64"))]
    data, spans = (np.asarray(x.elements) for x in constant_spans(keys))
    hashes = constant_keys(data, spans)
    order, starts = build_index(hashes)
    return order, [Value.of_array(x) for x in (starts, hashes[order], data, spans[order])]
